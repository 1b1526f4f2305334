"""Array utilities match NumPy's general algorithms."""

import numpy as np
import pytest

from upweight.base.arrays import argsort_values

UNIFORM = np.random.default_rng(0).random(5000)


@pytest.mark.parametrize(
    "values",
    [
        np.tile(np.arange(20.0), 250),
        UNIFORM,
        np.append(UNIFORM.round(2), 1e12),
        (2 * UNIFORM - 1) * 1.7e308,
        UNIFORM * 1e-320,
        np.empty(0),
    ],
    ids=["panel", "distinct", "ties and an outlier", "huge", "subnormal", "empty"],
)
def test_argsort_values_equals_a_stable_sort(values):
    assert argsort_values(values).tolist() == np.argsort(values, kind="stable").tolist()
