"""The conversion of features to the input format of a retrained model.

Rows are stored in compact form: the numeric features, then one code per categorical feature, which
is NaN for a missing or unknown category.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from upweight.base import limits
from upweight.base.arrays import Floats, Ints
from upweight.base.errors import ParameterError
from upweight.base.stored import stored
from upweight.data.encoder import FeatureEncoder

type Container = Literal["codes", "dummies", "polars", "pandas"]


@stored
class InputFormat(NamedTuple):
    """How a model takes its features."""

    container: Container  # a matrix with category codes or indicator columns, or a frame
    has_text: bool = False  # whether a frame holds categories as text, not as a categorical dtype


def compact_features(x: Floats, codes: Sequence[Ints], encoder: FeatureEncoder) -> Floats:
    """Return the numeric columns of `x`, then `codes`, with NaN for unseen and very late levels."""
    if not encoder.categorical_features:
        return x
    numeric_count = len(encoder.numeric_features)
    compact = np.zeros((len(x), numeric_count + len(codes)), order="F")
    compact[:, :numeric_count] = x[:, :numeric_count]
    for index, values in enumerate(codes, numeric_count):
        is_known = (values >= 0) & (values < limits.MAX_CATEGORY_LEVELS)
        compact[:, index] = np.where(is_known, values, np.nan)
    return compact


def expand_features(compact: Floats, codes: Sequence[Ints], encoder: FeatureEncoder) -> Floats:
    """Return the encoder's columns for training rows: the inverse of `compact_features`."""
    if not encoder.categorical_features:
        return compact
    numeric_count, remaining_codes = len(encoder.numeric_features), iter(codes)
    x = np.zeros((len(compact), encoder.column_count), order="F")
    x[:, :numeric_count] = compact[:, :numeric_count]
    for feature in encoder.categorical_features:
        feature.write_indicators(np.array([next(remaining_codes) for _ in feature.signs]), x)
    return x


@stored
@dataclass(frozen=True)
class FeatureView:
    """The features as known to one training, and the format in which its model takes them."""

    input_format: InputFormat
    names: list[str]
    projection: Floats | None  # (outputs, 1 + numeric features) of the affine steps, shift first
    categories: list[list[str]]  # of each categorical feature, by code
    category_fractions: list[Floats]  # the fraction of training rows in each category

    @classmethod
    def create(
        cls,
        input_format: InputFormat,
        x: Floats,
        encoder: FeatureEncoder,
        projection: Floats | None,
    ) -> FeatureView:
        """Describe the compact training rows `x`. `projection` is (outputs, 1 + columns)."""
        names = [feature.name for feature in encoder.numeric_features]
        categories, fractions = [], []
        inputs_by_name = {
            name: each for each in encoder.categorical_features for name in each.input_names
        }
        for feature, codes in zip(inputs_by_name.values(), x.T[len(names) :], strict=True):
            counts = np.bincount(codes[~np.isnan(codes)].astype(np.int64), minlength=1)
            categories.append(feature.categories[: len(counts)] or [""])
            fractions.append(counts / max(int(counts.sum()), 1))
        if projection is not None:
            projection = projection[:, : 1 + len(names)]
            projection = projection[projection[:, 1:].any(axis=1)]
            inputs = [np.flatnonzero(row[1:]) for row in projection]
            names = [
                names[columns[0]] if len(columns) == 1 else f"PC{number}"
                for number, columns in enumerate(inputs, 1)
            ]
        names += inputs_by_name
        return cls(input_format, names, projection, categories, fractions)

    @property
    def categorical_columns(self) -> range:
        return range(len(self.names) - len(self.categories), len(self.names))

    def transform_features(self, x: Floats) -> Any:
        """Convert the compact rows `x` to `input_format`."""
        numeric, codes = np.hsplit(x, [x.shape[1] - len(self.categories)])
        if self.projection is not None:
            numeric = self.projection[:, 0] + numeric @ self.projection[:, 1:].T
        if not self.names:
            return np.zeros((len(x), 1))
        container, has_text = self.input_format
        if container == "codes":
            return np.hstack([numeric, codes]) if self.categories else numeric
        # The code len(categories) denotes any category that this training did not have.
        clipped_codes = [
            np.fmin(column, len(categories)).astype(np.int64)
            for column, categories in zip(codes.T, self.categories, strict=True)
        ]
        if container == "dummies":
            blocks = map(
                _encode_dummies,
                clipped_codes,
                self.categories,
                self.category_fractions,
                strict=True,
            )
            return np.hstack([numeric, *blocks]) if self.categories else numeric
        columns = [
            pl.Series([*names, None], dtype=pl.String if has_text else pl.Enum(sorted(names)))[
                codes
            ]
            for codes, names in zip(clipped_codes, self.categories, strict=True)
        ]
        frame = pl.DataFrame(dict(zip(self.names, [*numeric.T, *columns], strict=True)))
        return frame.to_pandas() if container == "pandas" else frame


def select_input_format(estimator: Any, has_categories: bool) -> InputFormat:
    """Choose a frame for an estimator with a `ColumnTransformer`, and a matrix for any other.

    Parameters
    ----------
    estimator
        A scikit-learn estimator, or None for the built-in trees.
    has_categories
        Whether any feature is categorical.

    Returns
    -------
    InputFormat

    Raises
    ------
    ParameterError
        If there are categorical features and columns are selected by position.
    """
    if estimator is None:
        return InputFormat("codes")
    parts = [estimator, *estimator.get_params().values()]
    transformers = [part for part in parts if type(part).__name__ == "ColumnTransformer"]
    if not transformers:
        return InputFormat("dummies")
    selectors = [columns for part in transformers for _, _, columns in part.transformers]
    if has_categories and any(np.asarray(columns).dtype.kind in "ib" for columns in selectors):
        raise ParameterError(
            "A ColumnTransformer selects columns by position, but the model gets the numeric "
            "features first and the categorical ones after them, whatever their original order.",
            parameter="model",
            hint="Select the columns by name.",
        )
    if not any(map(callable, selectors)):
        return InputFormat("polars")
    # scikit-learn's `make_column_selector` supports only pandas.
    return InputFormat("pandas", has_categories and _requires_text(selectors))


def _requires_text(selectors: list[Any]) -> bool:
    """Return whether some selector singles out the text dtype, and none the categorical dtype."""
    text = pl.Series(["a"])
    columns = {"number": [0.0], "text": text, "category": text.cast(pl.Enum(text))}
    probe = pl.DataFrame(columns).to_pandas()
    partitions = []
    for selector in selectors:
        if type(selector).__name__ == "make_column_selector":
            by_dtype = type(selector)(
                dtype_include=selector.dtype_include, dtype_exclude=selector.dtype_exclude
            )
            selected = set(by_dtype(probe))
            partitions += [selected, columns.keys() - selected]
    return {"text"} in partitions and {"category"} not in partitions


def _encode_dummies(codes: Ints, categories: list[str], fractions: Floats) -> Floats:
    """Return one indicator per category, in sorted order. An unknown category gets `fractions`."""
    table = np.vstack([np.eye(len(categories)), fractions])
    return np.asarray(table[:, np.argsort(categories)][codes])
