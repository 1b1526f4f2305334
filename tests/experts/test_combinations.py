import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

from upweight.experts.linear import combinations
from upweight.experts.linear.combinations import predict_combinations
from upweight.families.binomial import Binomial
from upweight.families.gaussian import Gaussian
from upweight.numerics.column_views import ColumnViews


@pytest.mark.parametrize("row_count", [0, 1, 32, 205])
@pytest.mark.parametrize(
    ("family", "inverse_link"), [(Gaussian(), np.asarray), (Binomial(), expit)]
)
def test_predict_combinations_matches_weighted_sum_of_experts(family, inverse_link, row_count):
    rng = np.random.default_rng(0)
    x, point = np.asfortranarray(rng.normal(size=(row_count, 3))), rng.normal(size=3)
    coefficients, weights = rng.normal(size=(4, 16)), rng.dirichlet(np.full(16, 0.05), size=5)
    index = rng.integers(-1, 5, size=row_count)
    index[64:100], index[100:170] = 2, -1  # whole tiles of one combination
    expected = inverse_link(coefficients[0] + (x - point) @ coefficients[1:]) @ weights.T

    selected, last = predict_combinations(family, x, point, coefficients, weights, index, True)

    assert_allclose(selected, expected[np.arange(row_count), index], atol=1e-13)
    assert_allclose(last, expected[:, -1], atol=1e-13)


@pytest.mark.parametrize("include_last", [False, True])
@pytest.mark.parametrize("row_count", [0, 1, 205])
def test_predict_combinations_applies_softmax_to_combined_logits(row_count, include_last):
    rng = np.random.default_rng(0)
    x, point = np.asfortranarray(rng.normal(size=(row_count, 3))), rng.normal(size=3)
    coefficients, weights = 9 * rng.normal(size=(6, 4, 8)), rng.dirichlet(np.ones(8), size=5)
    index = rng.integers(-1, 5, size=row_count)
    index[64:100], index[100:170] = 2, -1
    logits = np.einsum(
        "ij,kje,ce->ick", np.c_[np.ones(row_count), x - point], coefficients, weights
    )
    expected = softmax(logits, axis=2)

    out = predict_combinations(Binomial(), x, point, coefficients, weights, index, include_last)

    expected = [expected[np.arange(row_count), index], expected[:, -1]]
    assert_allclose(out, expected[: 1 + include_last], rtol=1e-12)


def test_predict_combinations_does_not_depend_on_thread_count(monkeypatch):
    rng = np.random.default_rng(0)
    x = ColumnViews.from_arrays(list(rng.normal(size=(3, 205))), 205)
    weights, index = rng.dirichlet(np.ones(8), size=5), rng.integers(-1, 5, size=205)
    arguments = Binomial(), x, np.zeros(3), rng.normal(size=(4, 8)), weights, index, True
    expected = predict_combinations(*arguments)

    monkeypatch.setattr(combinations, "_MIN_TASK_SIZE", 1)
    monkeypatch.setenv("UPWEIGHT_THREADS", "3")

    np.testing.assert_array_equal(predict_combinations(*arguments), expected)
