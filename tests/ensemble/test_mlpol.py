"""MLpol's weights against their closed form."""

import numba
import numpy as np
from numpy.testing import assert_allclose

from upweight.ensemble.mlpol import compute_weights, create_regret_state, update_regrets


@numba.njit
def run_mlpol(state, regrets, forgetting_factor):
    weights = np.empty(regrets.shape[1])
    for t in range(len(regrets)):
        update_regrets(state, regrets[t], forgetting_factor)
    compute_weights(state, weights)
    return weights


def test_mlpol_weights_match_discounted_regret_formula():
    regrets = np.random.default_rng(0).uniform(0.5, 1.0, (50, 8)) * [1, 2, 3, 4, 5, 6, -1, -2]
    discounted = regrets * 0.99 ** np.arange(49, -1, -1)[:, None]
    squares = discounted**2
    expected = discounted.sum(axis=0).clip(min=0) / (squares.sum(axis=0) + squares.max(axis=0))

    assert_allclose(run_mlpol(create_regret_state(8), regrets, 0.99), expected / expected.sum())


def test_mlpol_weights_are_uniform_without_positive_regret():
    assert_allclose(run_mlpol(create_regret_state(4), -np.ones((5, 4)), 1.0), 0.25)


def test_mlpol_clips_regret_to_ten_times_its_root_mean_square():
    regrets = np.ones((21, 2))
    regrets[-1] = 10, 1e9

    assert_allclose(run_mlpol(create_regret_state(2), regrets, 1.0), 0.5)
