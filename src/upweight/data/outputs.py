"""The output columns of a prediction: point values, quantiles and class probabilities."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from upweight.base.arrays import Floats
from upweight.base.errors import Arg, ParameterError, Text
from upweight.data.frames import make_unique_name

type ConfidenceLevels = float | Iterable[float] | None
type Quantiles = float | Iterable[float] | None

_QUANTILE_PREFIX = "quantile_"


@dataclass(frozen=True)
class QuantileRequest:
    """The `level` and `quantiles` arguments. A level L is the pair of quantiles (1 -+ L) / 2.

    It is false if both are empty.

    >>> request = QuantileRequest.from_arguments(0.8, [0.9, 0.5])
    >>> request.probabilities
    (0.1, 0.5, 0.9)
    >>> list(request.build_columns(np.zeros((4, 3))))
    ['lower', 'upper', 'quantile_50', 'quantile_90']
    """

    levels: tuple[float, ...] = ()
    quantiles: tuple[float, ...] = ()

    @classmethod
    def from_arguments(cls, level: ConfidenceLevels = None, quantiles: Quantiles = None) -> Self:
        """Validate the user's arguments. Raise `ParameterError` for a value outside (0, 1)."""
        example = t"Pass {Arg('quantiles', [0.1, 0.95])} for the 10th and 95th percentiles."
        return cls(normalize_levels(level), _normalize_fractions("quantiles", quantiles, example))

    def __bool__(self) -> bool:
        return bool(self.levels or self.quantiles)

    @property
    def probabilities(self) -> tuple[float, ...]:
        """The distinct probabilities of all columns, ascending."""
        return tuple(sorted(set(self._get_column_probabilities().values())))

    @property
    def column_names(self) -> list[str]:
        """The keys of `build_columns`."""
        return list(self._get_column_probabilities())

    def build_columns(self, values: Floats) -> dict[str, Floats]:
        """Name the columns of `values`, which has shape (rows, probabilities)."""
        probabilities = self.probabilities
        return {
            name: values[:, probabilities.index(probability)]
            for name, probability in self._get_column_probabilities().items()
        }

    def _get_column_probabilities(self) -> dict[str, float]:
        columns: dict[str, float] = {}
        for suffix, level in zip(format_level_suffixes(self.levels), self.levels, strict=True):
            columns |= {f"lower{suffix}": (1 - level) / 2, f"upper{suffix}": (1 + level) / 2}
        columns |= {_QUANTILE_PREFIX + _format_percent(each): each for each in self.quantiles}
        # Rounding makes (1 - 0.8) / 2 equal to 0.1.
        return {name: min(max(round(p, 14), 1e-14), 1 - 1e-14) for name, p in columns.items()}


NO_QUANTILES = QuantileRequest()


def parse_quantile_name(name: str) -> float | None:
    """Return the probability of a quantile column, or None for any other column.

    >>> parse_quantile_name("quantile_25"), parse_quantile_name("lower")
    (0.25, None)
    """
    is_quantile = name.startswith(_QUANTILE_PREFIX)
    return float(name.removeprefix(_QUANTILE_PREFIX)) / 100 if is_quantile else None


def normalize_levels(level: ConfidenceLevels) -> tuple[float, ...]:
    """Return a `level` argument as distinct, ascending confidence levels.

    >>> normalize_levels([0.95, 0.8]), normalize_levels(None)
    ((0.8, 0.95), ())
    """
    example = (
        t"Pass {Arg('level', 0.9)} for 90% intervals, or several, such as "
        t"{Arg('level', [0.8, 0.95])}."
    )
    return _normalize_fractions("level", level, example)


def _normalize_fractions(parameter: str, argument: Quantiles, hint: Text) -> tuple[float, ...]:
    """Return the distinct values of `argument`, ascending. Each must be in (0, 1)."""
    if argument is None:
        return ()
    is_sequence = isinstance(argument, Iterable) and not isinstance(argument, str)
    fractions = {}
    for value in argument if is_sequence else [argument]:  # type: ignore[union-attr]
        number = float(value) if isinstance(value, Real) else np.nan
        if 1 < number < 100:
            hint = t"For {number:g}%, pass {Arg(parameter, round(number / 100, 12))}."
        if not 0 < number < 1:
            expected = "a number between 0 and 1"
            raise ParameterError(parameter=parameter, value=value, expected=expected, hint=hint)
        fractions[_format_percent(number)] = number
    return tuple(sorted(fractions.values()))


def format_level_suffixes(levels: tuple[float, ...]) -> list[str]:
    """Return the suffix of the "lower" and "upper" column names for each level.

    >>> format_level_suffixes((0.9,)), format_level_suffixes((0.8, 0.975))
    ([''], ['_80', '_97.5'])
    """
    return [""] if len(levels) == 1 else [f"_{_format_percent(level)}" for level in levels]


def format_probability_names(classes: pl.Series) -> list[str]:
    """Return each class's column name.

    >>> format_probability_names(pl.Series([False, True]))
    ['probability_false', 'probability_true']
    >>> format_probability_names(pl.Series([0.0, 1.0]))
    ['probability_0', 'probability_1']
    """
    names: list[str] = []
    for value in classes.to_list():
        if isinstance(value, bool):
            value = str(value).lower()
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        names.append(make_unique_name(f"probability_{value}", names))
    return names


def decode_classes(name: str, indices: Floats, classes: pl.Series) -> pl.Series:
    """Return `classes[indices]` as the column `name`, null where an index is NaN."""
    return classes.gather(pl.Series(indices, nan_to_null=True).cast(pl.UInt32)).alias(name)


def build_output_frame(
    prediction: Floats,
    bounds: Mapping[str, Floats] | None = None,
    classes: pl.Series | None = None,
    likeliest: NDArray[np.uint32] | None = None,
) -> pl.DataFrame:
    """Return "prediction", then the bounds or the class probabilities. NaN becomes null.

    With `classes`, `prediction` holds probabilities of shape (rows, classes), and `likeliest` may
    hold their `find_likeliest_classes`.
    """
    if classes is None:
        numeric = {"prediction": prediction, **(bounds or {})}
        return pl.DataFrame([_to_series(*pair) for pair in numeric.items()])
    likeliest = find_likeliest_classes(prediction) if likeliest is None else likeliest
    indices, has_nulls = pl.Series(likeliest), bool(likeliest.max(initial=0) == len(classes))
    if has_nulls:
        indices = indices.replace(len(classes), None)
    columns = [
        pl.Series(name, values, nan_to_null=has_nulls)
        for name, values in zip(format_probability_names(classes), prediction.T, strict=True)
    ]
    # `gather` would start the query engine.
    return pl.DataFrame([classes[indices].alias("prediction"), *columns])


def _to_series(name: str, values: Floats) -> pl.Series:
    """Convert NaN to null. A sum finds out faster than polars whether there is any."""
    return pl.Series(name, values, nan_to_null=math.isnan(np.einsum("i->", values)))


def find_likeliest_classes(probabilities: Floats) -> NDArray[np.uint32]:
    """Return each row's first class with the maximum probability, or the class count for NaN."""
    # np.argmax is slow along a short axis, so count the classes before the first maximum.
    first, *others = probabilities.T
    maximum = reduce(np.maximum, others, first)
    is_before_maximum = first < maximum
    indices = is_before_maximum.astype(np.min_scalar_type(probabilities.shape[1]))
    for values in others[:-1]:
        is_before_maximum &= values < maximum
        indices += is_before_maximum.view(np.uint8)
    if (is_missing := np.isnan(maximum)).any():
        indices[is_missing] = probabilities.shape[1]
    return np.asarray(indices, np.uint32)


def _format_percent(level: float) -> str:
    return f"{100 * level:.10g}"
