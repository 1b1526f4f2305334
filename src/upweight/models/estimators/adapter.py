"""Weighted training of a clone of any scikit-learn estimator.

scikit-learn's interface is duck-typed, so optional methods are detected with `hasattr`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
lazy from sklearn import config_context
lazy from sklearn.base import clone
lazy from sklearn.model_selection import KFold
lazy from sklearn.utils.validation import has_fit_parameter

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import Arg, EstimatorError, ParameterError, format_count, format_value
from upweight.base.stored import stored
from upweight.numerics.sample_weights import SEED, resample_rows

_SAMPLE_WEIGHT = "sample_weight"
_CLOSED_FORM = ("LinearRegression", "Ridge", "RidgeClassifier", "BayesianRidge", "GaussianNB")
_CLOSED_FORM_SOLVERS = ("auto", "cholesky", "svd")


@stored
@dataclass(frozen=True)
class FittedEstimator:
    """A trained estimator, with the mapping from its classes to class indices."""

    estimator: Any  # None if the weighted rows had a single class
    classes: Ints | None  # the class index of each of the estimator's classes; None for regression

    def predict(self, x: Any) -> Floats:
        """Return each row's value, or its probabilities up to the largest class index seen."""
        if self.classes is None:
            return self._call_predictor(self.estimator.predict, x).reshape(len(x))
        probabilities = np.zeros((len(x), int(self.classes.max()) + 1))
        if self.estimator is None:
            probabilities[:, self.classes] = 1
        elif _has_probabilities(self.estimator):
            scores = self._call_predictor(self.estimator.predict_proba, x)
            probabilities[:, self.classes] = scores / scores.sum(axis=1, keepdims=True)
        else:
            codes = self._call_predictor(self.estimator.predict, x).astype(np.int64)
            probabilities[:, self.classes] = np.eye(len(self.classes))[codes]
        return probabilities

    def _call_predictor(self, method: Callable[[Any], Any], x: Any) -> Floats:
        with _wrap_estimator_errors(self.estimator, "predicting"):
            values = np.asarray(method(_make_read_only(x)), dtype=np.float64)
            if not np.isfinite(values).all():
                raise ValueError("the predictions are not finite")
        return values

    def __deepcopy__(self, memo: object) -> Self:
        return self


def fit_estimator(
    estimator: Any,
    x: Any,
    y: Floats,
    weights: Floats,
    frequency: Floats | None = None,
    *,
    classes: Sequence[Any] | None = None,
    origin: str = "",
) -> FittedEstimator:
    """Train a seeded clone of `estimator` on weighted rows.

    Parameters
    ----------
    estimator
        A scikit-learn regressor or classifier, which is not modified.
    x
        A matrix or a frame. Rows with tied times should be in `compute_canonical_order`.
    y
        Values, or indices into `classes`.
    weights
        On any scale, including `frequency`. They are rescaled to sum to the total frequency.
    frequency
        Frequency weights, or None if all are 1.
    classes
        The class labels, or None for regression.
    origin
        Describes the rows in an error message, for example "up to 2024-01-31".

    Returns
    -------
    FittedEstimator

    Raises
    ------
    EstimatorError
        If the estimator raises an exception.
    """
    model, weight_parameter = clone_with_seed(estimator), find_weight_parameter(estimator)
    frequency = np.ones(len(y)) if frequency is None else frequency
    if not weights.all():
        rows = np.flatnonzero(weights)
        x, y, weights, frequency = x[rows], y[rows], weights[rows], frequency[rows]
    weights = weights / weights.max()
    weights *= frequency.sum() / weights.sum()
    options = {weight_parameter: weights} if weight_parameter and (weights != 1).any() else {}
    if not weight_parameter:
        rows = resample_rows(weights, frequency)
        x, y = x[rows], y[rows]
    class_indices = None
    if classes is not None:
        class_indices = np.array(sorted(np.unique(y).astype(np.int64), key=classes.__getitem__))
        if len(class_indices) == 1:
            return FittedEstimator(None, class_indices)
        y = _recode_classes(model, y, class_indices, classes)
    operation = f"fitting {format_count(len(y), 'row')} {origin}".strip()
    assume_finite = has_closed_form_solution(model) or None  # no transformer precedes it
    with (
        _wrap_estimator_errors(model, operation),
        config_context(enable_metadata_routing=False, assume_finite=assume_finite),
    ):
        model.fit(_make_read_only(x), _make_read_only(y), **options)
    return FittedEstimator(model, class_indices)


def has_closed_form_solution(estimator: Any) -> bool:
    """Return whether the fit is a function of weighted sums, and so ignores the row order."""
    estimator_type = type(estimator)
    return (
        estimator_type.__module__.startswith("sklearn.")
        and estimator_type.__name__ in _CLOSED_FORM
        and vars(estimator).get("solver", "auto") in _CLOSED_FORM_SOLVERS
    )


def find_weight_parameter(estimator: Any) -> str | None:
    """Return the `fit` parameter that passes weights to the final predictor, or None."""
    # Matching class names avoids importing every meta-estimator module.
    base_names = {base.__name__ for base in type(estimator).__mro__}
    if "Pipeline" in base_names:
        name, final_step = estimator.steps[-1]
        return (parameter := find_weight_parameter(final_step)) and f"{name}__{parameter}"
    if "TransformedTargetRegressor" in base_names:
        regressor = estimator.regressor
        return _SAMPLE_WEIGHT if regressor is None else find_weight_parameter(regressor)
    if "BaseSearchCV" in base_names or ("RFE" in base_names and "RFECV" not in base_names):
        return find_weight_parameter(estimator.estimator)
    is_ensemble = "_BaseHeterogeneousEnsemble" in base_names
    if not (is_ensemble or has_fit_parameter(estimator, _SAMPLE_WEIGHT)):
        return None
    parameters = estimator.get_params(deep=False)
    members = [parameters.get("estimator"), parameters.get("final_estimator")]
    members += [member for _, member in parameters["estimators"]] if is_ensemble else []
    names = {find_weight_parameter(member) for member in members if hasattr(member, "fit")}
    return _SAMPLE_WEIGHT if names <= {_SAMPLE_WEIGHT} else None


def get_estimator_type(estimator: Any) -> str | None:
    """Return the `estimator_type` tag, such as "regressor", or None if `estimator` has no tags."""
    if not hasattr(estimator, "__sklearn_tags__"):
        return None
    with _wrap_estimator_errors(estimator, "reporting its tags"):
        estimator_type: str | None = estimator.__sklearn_tags__().estimator_type
    return estimator_type


def validate_estimator_task(estimator: Any, target: str, is_classification: bool) -> None:
    """Raise `ParameterError` for a regressor on classes, or a classifier on a numeric `target`."""
    estimator_type = get_estimator_type(estimator)
    if estimator_type == ("regressor" if is_classification else "classifier"):
        task, expected, values = (
            ("regression", "classifier", "classes")
            if is_classification
            else ("classification", "regressor", "a number")
        )
        raise ParameterError(
            f"{type(estimator).__name__} is a {estimator_type}, and {format_value(target)} is "
            f"being predicted as {values}.",
            parameter="model",
            hint=t"Pass {Arg('task', task)}, or choose a {expected}.",
        )


def get_estimator_notes(estimator: Any, is_classification: bool = False) -> list[str]:
    """Return the notes for a fit's summary on how `estimator` is used."""
    name, notes = type(estimator).__name__, []
    if not find_weight_parameter(estimator):
        notes.append(f"{name} takes no weights, so it was fitted on a weighted resample of rows.")
    if is_classification and not _has_probabilities(estimator):
        notes.append(f"{name} gives no probabilities, so each of its fits predicts only 0 or 1.")
    return notes


def clone_with_seed(estimator: Any) -> Any:
    """Return an untrained copy of `estimator`, with every unset `random_state` set to `SEED`."""
    with _wrap_estimator_errors(estimator, "being cloned"):
        model = clone(estimator)
    seeds: dict[str, Any] = {}
    for name, value in model.get_params().items():
        if value is None and name.rpartition("__")[2] == "random_state":
            seeds[name] = SEED
        elif type(value).__name__ == "TargetEncoder" and _has_unseeded_folds(value):
            seeds[f"{name}__cv"] = KFold(value.cv, shuffle=True, random_state=SEED)
    if seeds:
        model.set_params(**seeds)
    return model


def _has_unseeded_folds(encoder: Any) -> bool:
    """Return whether a `TargetEncoder` shuffles its folds, which only a `cv` splitter can seed."""
    parameters = encoder.get_params()
    is_default = all(
        parameters.get(name, "deprecated") == "deprecated" for name in ("shuffle", "random_state")
    )
    return is_default and isinstance(parameters.get("cv"), int)


def _has_probabilities(estimator: Any) -> bool:
    return hasattr(estimator, "predict_proba")


def _make_read_only(values: Any) -> Any:
    """Return a read-only view, so that an estimator that works in place copies the shared rows."""
    if isinstance(values, np.ndarray):
        values = values.view()
        values.flags.writeable = False
    return values


def _recode_classes(model: Any, y: Floats, class_indices: Ints, classes: Sequence[Any]) -> Any:
    """Return `y` as 0, 1, ... in sorted label order, as XGBoost needs, and rekey `class_weight`."""
    for name, value in model.get_params().items():
        if isinstance(value, dict) and name.rpartition("__")[2] == "class_weight":
            weights = [value.get(classes[index], 1) for index in class_indices]
            model.set_params(**{name: dict(enumerate(weights))})
    codes = np.zeros(int(class_indices.max()) + 1, dtype=np.int64)
    codes[class_indices] = np.arange(len(class_indices))
    return codes[y.astype(np.int64)]


@contextmanager
def _wrap_estimator_errors(estimator: Any, operation: str) -> Iterator[None]:
    """Convert any exception to an `EstimatorError` that names the estimator and `operation`."""
    try:
        yield
    except Exception as cause:
        first_line = str(cause).strip().partition("\n")[0][:300]
        raise EstimatorError(
            f"{type(estimator).__name__} failed while {operation}.",
            f"It raised {type(cause).__name__}: {first_line}",
            hint="Check its parameters, and that it supports this target and this many rows.",
        ) from cause
