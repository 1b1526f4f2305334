"""Loading validates the shape of every array that a kernel indexes."""

from contextlib import suppress
from dataclasses import fields, is_dataclass

import numpy as np
import pytest
from archives import expect_error
from saved import make

import upweight as uw
from upweight.storage.shapes import validate_shapes


def iterate_dataclasses(value):
    """Yield every dataclass instance in a fit."""
    if is_dataclass(value):
        yield value
        value = [getattr(value, field.name) for field in fields(value)]
    for item in value if isinstance(value, list | tuple) else ():
        yield from iterate_dataclasses(item)


# No kernel reads these as they were loaded: NumPy checks their bounds, or rows first resize them.
UNCHECKED = {"AffineMaps", "ConvergedGlm", "Fit", "FittedEstimator", "Frequency", "Moments"}
UNCHECKED |= {"OneVsRestModel", "RetrainingSchedule", "SandwichComponents", "TrainedModels"}
UNCHECKED |= {"BlockRegression", "DependenceEstimator", "KeyedHistory", "Layout", "WarmUp"}
UNCHECKED |= {"curve_range", "feature_range", "recent_sums"}
UNCHECKED |= {"AutoregressiveRegression"}
UNCHECKED |= {"category_counts", "column_indices", "row_counts", "time_counts"}
UNCHECKED |= {"FeatureProjection", "TrainingBatch", "resume_row_counts", ("RowBlock", "x", 0)}
UNCHECKED |= {"effective_size", "mean", "scatter", "weight_sum"}
UNCHECKED |= {("HalfLifeBlock", "generations", 1), ("Aggregator", "pending_gains", 1)}
UNCHECKED |= {("GroupLevelExperts", "generations", 1), ("GroupLevelExperts", "moments", 0)}
UNCHECKED |= {("Screen", "outliers", 0), ("SeriesSet", "states", 0), ("ScoreSums", "origin", 0)}
UNCHECKED |= {("StaticGroupExperts", "moments", 2)}  # its kernel checks this bound
UNCHECKED |= {("RowScaleModel", "groups", 0), ("RowScaleModel", "terms", 1)}


@pytest.mark.parametrize("case", make.MODEL_CASES)
def test_truncated_array_fails_shape_validation(case, saved_directory):
    fit, undetected = uw.load(saved_directory / f"{case}.uw"), []
    for part in iterate_dataclasses(fit):
        arrays = {name: a for name, a in vars(part).items() if isinstance(a, np.ndarray) and a.size}
        for name, array in arrays.items():
            for axis in range(array.ndim):
                location = type(part).__name__, name, axis
                vars(part)[name] = np.delete(array, 0, axis)
                with suppress(ValueError):
                    validate_shapes(fit, {})
                    undetected += [location] * UNCHECKED.isdisjoint([location, *location[:2]])
            vars(part)[name] = array

    assert undetected == []


@pytest.mark.parametrize(
    ("class_name", "name", "change"),
    [
        ("HalfLifeBlock", "coefficients", lambda values: values[:, :, 1:]),
        ("HalfLifeBlock", "moments", lambda moments: moments.astype(np.float32)),
        ("FeatureEncoder", "numeric_features", lambda features: 2 * features),
        ("Aggregator", "baseline_index", lambda index: 10**6),
    ],
)
def test_load_rejects_inconsistent_shapes(class_name, name, change, saved_directory, tmp_path):
    fit = uw.load(saved_directory / "auto.uw")
    part = next(part for part in iterate_dataclasses(fit) if type(part).__name__ == class_name)
    object.__setattr__(part, name, change(getattr(part, name)))
    fit.save(tmp_path / "fit.uw")

    with expect_error("not a valid saved fit"):
        uw.load(tmp_path / "fit.uw")
