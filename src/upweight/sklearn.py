"""Workflows as scikit-learn estimators, for `Pipeline`, `GridSearchCV` and the rest."""

import math
from copy import deepcopy
from typing import Any, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from upweight.base.arrays import Floats
from upweight.base.errors import (
    Arg,
    DataError,
    ParameterError,
    format_value,
    warn,
)
from upweight.data.frames import check_columns_exist, is_pandas, make_unique_name, to_polars
from upweight.data.outputs import NO_QUANTILES
from upweight.decay import DecayLike
from upweight.workflow.workflow import Workflow


class _RecencyEstimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self, estimator: Any = None, time: str | int | None = None, decay: DecayLike = "auto"
    ) -> None:
        self.estimator = estimator
        self.time = time
        self.decay = decay

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        # joblib may supply read-only arrays, and the kernels are compiled for writable ones.
        super().__setstate__(deepcopy(state))

    def _fit(self, X: Any, y: Any, importance: Any, task: str) -> None:
        rows = self._to_frame(X, reset=True)
        check_consistent_length(rows, y, importance)
        features = rows.columns
        time = self._get_time_column(features)
        role_columns = {make_unique_name("y", features): pl.Series(_copy_labels(y))}
        if importance is not None:
            role_columns[make_unique_name("importance", features)] = pl.Series(
                np.array(importance, float)
            )
        target, weight, *_ = *role_columns, None
        if self.time is None:
            role_columns[time] = pl.int_range(rows.height, eager=True)
        workflow = Workflow(
            time,
            target,
            model="linear" if self.estimator is None else self.estimator,
            decay=self.decay,
            task=task,
            importance=weight,
        )
        self.fit_ = workflow.fit(rows.with_columns(**role_columns))

    def _predict(self, X: Any) -> Floats:
        check_is_fitted(self)
        rows, fit = self._to_frame(X, reset=False), self.fit_
        if self.time is None:
            # The lead is unknown, and must not depend on the other rows: use sqrt(row_count).
            last_tick = int(fit.learner.timeline.last_tick)
            rows = rows.with_columns(
                pl.lit(last_tick + math.isqrt(last_tick + 1)).alias(fit.workflow.time)
            )
        inputs = fit.select_inputs(rows)
        predicted, fallbacks = fit.predict_arrays(inputs, NO_QUANTILES, include_undecayed=False)
        for note in fallbacks.format_warnings():
            warn(note)
        return predicted.prediction

    def _to_frame(self, X: Any, reset: bool) -> pl.DataFrame:
        """A frame keeps its types, so that it may hold times and text. An array holds numbers."""
        is_frame = isinstance(X, pl.DataFrame) or is_pandas(X)
        check_options = {} if is_frame else {"dtype": np.float64, "ensure_all_finite": "allow-nan"}
        X = validate_data(self, X, reset=reset, skip_check_array=is_frame, **check_options)
        if reset and not is_frame and X.flags.f_contiguous:
            X = X.copy(order="F")  # a fit may keep its rows, and polars would share this memory
        names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(X.shape[1])])
        can_borrow = not reset  # a workflow without steps reads NaN as missing
        rows = (
            to_polars(X, keep_nan=can_borrow, borrow=can_borrow)
            if is_frame
            else pl.DataFrame(X, orient="row")
        )
        return pl.DataFrame(list(map(pl.Series.alias, rows.get_columns(), names, strict=True)))

    def _get_time_column(self, columns: list[str]) -> str:
        if self.time is None:
            return make_unique_name("row", columns)
        if isinstance(self.time, str):
            check_columns_exist(columns, [self.time])
            return self.time
        if self.time not in range(-len(columns), len(columns)):
            raise ParameterError(
                t"{Arg('time', self.time)} is not one of the {len(columns)} columns of X.",
                hint="Pass the name or index of the time column, or None if rows are in time "
                "order.",
            )
        return columns[self.time]


class RecencyRegressor(RegressorMixin, _RecencyEstimator):  # type: ignore[misc]
    """A regressor that weighs recent rows more, and learns how much more.

    Parameters
    ----------
    estimator
        A scikit-learn regressor, "trees" or "blend". By default, the linear model.
    time
        The name or position of X's time column, which is not used as a feature. By default the rows
        are taken to be in time order, one step apart.
    decay
        "auto", None, a half-life or a decay. Without `time`, a half-life counts rows.

    Attributes
    ----------
    fit_
        The `upweight.Fit`, for its `summary()`, `experts()` and `coefficients()`.

    Examples
    --------
    >>> model = RecencyRegressor(decay=1).fit([[0], [0], [0], [0]], [2, 2, 2, 9.5])
    >>> model.predict([[0]]).round(2)
    array([6.])
    """

    def fit(self, X: Any, y: Any, importance: Any = None) -> Self:
        """`importance` weighs each row, and is multiplied with the decay."""
        self._fit(X, _validate_labels(self, y, np.float64), importance, "regression")
        return self

    def predict(self, X: Any) -> Floats:
        return self._predict(X)


class RecencyClassifier(ClassifierMixin, _RecencyEstimator):  # type: ignore[misc]
    """A classifier that weighs recent rows more. Its arguments are `RecencyRegressor`'s."""

    def fit(self, X: Any, y: Any, importance: Any = None) -> Self:
        """`importance` weighs each row, and is multiplied with the decay."""
        y = _validate_labels(self, y, None)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) == 1:
            raise DataError(
                f"y has only one class, {format_value(self.classes_[0])}, so there is nothing to "
                f"tell "
                "apart.",
                hint="Add rows of another class.",
            )
        self._fit(X, y, importance, "classification")
        return self

    def predict_proba(self, X: Any) -> Floats:
        """A column for each of `classes_`."""
        return self._predict(X)

    def predict(self, X: Any) -> Any:
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]


def _copy_labels(y: Any) -> Any:
    return y.tolist() if y.dtype == object else y.copy()


def _validate_labels(model: _RecencyEstimator, y: Any, dtype: Any) -> Any:
    if y is None:
        name = type(model).__name__
        raise ParameterError(f"{name} requires y to be passed, but the target y is None.")
    return column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)
