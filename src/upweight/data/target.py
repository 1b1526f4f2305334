"""Encode labels as floats: the value for regression, or the class index for classification."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from upweight.base import limits
from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.errors import (
    Arg,
    ColumnError,
    DataError,
    LimitError,
    Message,
    ParameterError,
    format_list,
    format_value,
)
from upweight.base.stored import stored
from upweight.data.frames import check_row_values, get_column_kind, to_float_array
from upweight.families.base import Family
from upweight.families.binomial import Binomial
from upweight.families.gaussian import Gaussian
from upweight.families.log_link import LogLinkFamily

_REGRESSION, _CLASSIFICATION = Arg("task", "regression"), Arg("task", "classification")
# A family for classes sets the task, and conflicts with regression.
_ONLY_REGRESSION = Message(t"{_REGRESSION} with no {Arg('family')}")
_MAX_NUMERIC_TEXT_CLASSES = 12


@stored
@dataclass(frozen=True)
class Target:
    """The target column and its encoding.

    Classes are indexed in order of first appearance, so a new class changes no existing index.
    A binary target (Boolean or 0/1) has both classes from the start, and cannot gain more.
    """

    name: str
    is_log: bool = False
    classes: pl.Series | None = None  # None for regression
    is_binary: bool = False
    family: Family = field(default_factory=Gaussian)
    exposure: str | None = None  # if set, models learn and predict the target per unit of it

    @classmethod
    def from_labels(
        cls,
        labels: pl.Series,
        task: str | None,
        transform: str | None,
        family: Family | None = None,
        exposure: str | None = None,
    ) -> Self:
        """Create the target from the labels known at the first origin.

        Parameters
        ----------
        labels
            The target column.
        task
            "regression", "classification", or None to infer it from `labels`.
        transform
            "log" or None.
        family
            One that suits `task`, or None for Gaussian or binomial.
        exposure
            The exposure column, for a family with the log link.

        Returns
        -------
        Target
            With no classes yet unless it is binary: `add_classes` adds them.

        Raises
        ------
        UpweightError
            If the dtype of `labels` or `transform` does not suit the task.
        """
        kind = get_column_kind(labels)
        values = to_float_array(labels) if kind == "numbers" else np.empty(0)
        is_binary = kind == "Booleans" or (
            _is_binary_or_missing(values[:100]).all()  # exits early for most regression targets
            and _is_binary_or_missing(values).all()
            and not np.isnan(values).all()
        )
        implies_classes = kind == "text" or (is_binary and not transform)
        if task == "regression" or not (task or implies_classes):
            return cls(
                labels.name, transform == "log", family=family or Gaussian(), exposure=exposure
            )
        if transform:
            raise ParameterError(
                t"{Arg('target_transform', transform)} needs numbers, and "
                t"{format_value(labels.name)} is being predicted as classes.",
                hint=t"Remove it, or pass {_ONLY_REGRESSION}.",
            )
        if kind == "text" and not task:
            _check_not_numeric_text(labels)
        if is_binary and (kind == "Booleans" or not task):
            classes = pl.Series(labels.name, [0, 1]).cast(labels.dtype)
        else:
            classes, is_binary = _normalize_labels(labels.clear()), False
        return cls(labels.name, False, classes, bool(is_binary), family or Binomial())

    @property
    def class_count(self) -> int:
        """The number of classes so far; 0 for regression."""
        return 0 if self.classes is None else len(self.classes)

    def add_classes(self, labels: pl.Series, ticks: Floats) -> Self:
        """Return a copy that also has the new classes among `labels`, ordered by first tick."""
        if self.classes is None or self.is_binary:
            return self
        observed = pl.DataFrame({"label": self._cast_labels(labels), "tick": ticks}).drop_nulls()
        distinct = observed.group_by("label").min().sort("tick", "label")["label"]
        new_classes = distinct.filter(~distinct.is_in(self.classes.implode()))
        classes = pl.concat([self.classes, new_classes])
        if len(classes) > limits.MAX_CLASSES:
            conversion = "" if classes.dtype.is_numeric() else "convert it to numbers and "
            raise LimitError(
                f"{format_value(self.name)} has {len(classes):,} classes; the limit is "
                f"{limits.MAX_CLASSES}.",
                f"It holds {format_list(classes.head(3))}.",
                column=self.name,
                hint=t"If it is a quantity, {conversion}pass {_ONLY_REGRESSION}. "
                t"Otherwise merge the rare classes.",
            )
        return replace(self, classes=classes)

    def encode_labels(self, labels: pl.Series) -> Floats:
        """Return untransformed values, or class indices. A missing label is NaN."""
        if self.classes is not None and not self.is_binary:
            indices = pl.Series(np.arange(len(self.classes), dtype=np.float64))
            encoded = self._cast_labels(labels).replace_strict(self.classes, indices, default=None)
            return encoded.cast(pl.Float64).to_numpy()
        values = to_float_array(labels)
        if self.is_log:
            check_row_values(labels, values <= 0, "zero or negative, and so has no log,", _LOG_HINT)
        is_invalid = self.family.find_invalid_targets(values)
        if is_invalid.any():
            family = Arg("family", self.family.name)
            hint = Message(t"{family} needs {self.family.target_domain}.")
            problem = self.family.invalid_target_description
            check_row_values(labels, is_invalid, problem, _BINARY_HINT if self.is_binary else hint)
        return values

    def read_exposure(self, frame: pl.DataFrame) -> Floats:
        """Return the `exposure` column of `frame`, or raise `DataError` unless it is positive."""
        assert self.exposure is not None
        values = to_float_array(column := frame[self.exposure])
        check_row_values(column, np.isnan(values), "missing", _EXPOSURE_HINT)
        check_row_values(column, values <= 0, "zero or negative", _EXPOSURE_HINT)
        return values

    def convert_to_rates(
        self, y: Floats, weight: Floats | None, exposure: Floats
    ) -> tuple[Floats, Floats]:
        """Return the labels and weights whose fit equals that with the offset log(exposure)."""
        assert isinstance(self.family, LogLinkFamily)
        factors = self.family.compute_exposure_weights(exposure)
        return y / exposure, factors if weight is None else weight * factors

    def check_multiple_classes(self, values: Floats) -> None:
        """Raise `DataError` if the encoded labels of a classification are all equal."""
        if self.classes is not None and np.nanmin(values) == np.nanmax(values):
            raise DataError(
                f"{format_value(self.name)} has the single class "
                f"{format_value(self.classes[int(np.nanmin(values))])}, so there is nothing to "
                "learn.",
                column=self.name,
                hint=t"Add rows of another class, or pass {_ONLY_REGRESSION} for a quantity.",
            )

    def get_display_order(self) -> Ints:
        """Return the class indices, ordered by class value."""
        return self._sorted_classes[0]

    def get_sorted_classes(self) -> pl.Series | None:
        return None if self.classes is None else self._sorted_classes[1]

    @cached_property
    def _sorted_classes(self) -> tuple[Ints, pl.Series]:
        assert self.classes is not None
        return self.classes.arg_sort().cast(pl.Int64).to_numpy(), self.classes.sort()

    def _cast_labels(self, labels: pl.Series) -> pl.Series:
        """Cast `labels` to the dtype of `classes`."""
        assert self.classes is not None
        normalized, expected_kind = _normalize_labels(labels), get_column_kind(self.classes)
        if get_column_kind(normalized) != expected_kind and normalized.null_count() < len(labels):
            raise ColumnError(
                f"{format_value(self.name)} held {expected_kind} before, but now its type is "
                f"{labels.dtype}.",
                f"It holds {format_list(normalized.drop_nulls().head(3))}.",
                column=self.name,
                hint="Convert it to the earlier type.",
            )
        return normalized.cast(self.classes.dtype)


_LOG_HINT = Message(t"Drop those rows, add a constant, or remove {Arg('target_transform')}.")
_EXPOSURE_HINT = Message(t"{Arg('exposure')} must be above zero. Correct or drop those rows.")
_BINARY_HINT = Message(
    t"The first labels were all 0 or 1, so the target was taken as binary. "
    t"Pass {_REGRESSION} for a quantity, or {_CLASSIFICATION} for more classes."
)


def _is_binary_or_missing(values: Floats) -> Bools:
    return np.asarray((values == 0) | (values == 1) | np.isnan(values))


def _check_not_numeric_text(labels: pl.Series) -> None:
    distinct = labels.unique().cast(pl.String).drop_nulls().sort()
    parsed = distinct.str.strip_chars().str.replace_all(",", "").cast(pl.Float64, strict=False)
    if len(distinct) > _MAX_NUMERIC_TEXT_CLASSES and parsed.count() > 0.9 * len(distinct):
        raise ColumnError(
            f"{format_value(labels.name)} holds numbers as text, which would make "
            f"{len(distinct):,} classes.",
            f"It holds {format_list(distinct.head(3))}.",
            column=labels.name,
            hint=t"Convert it to numbers, or pass {_CLASSIFICATION} if they are codes.",
        )


def _normalize_labels(labels: pl.Series) -> pl.Series:
    """Replace NaN with null, and cast categorical dtypes to String."""
    if labels.dtype.is_float():
        return labels.fill_nan(None)
    return labels.cast(pl.String) if get_column_kind(labels) == "text" else labels
