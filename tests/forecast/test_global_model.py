"""The pooled regressions accumulate the weighted moments that NumPy computes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from upweight.forecast import design as layout
from upweight.forecast.cases import CaseSampler, list_all_cases
from upweight.forecast.global_model import RAW, GlobalModel

HORIZON, ROW_COUNT = 5, 130
# The (regression's lead, samples' lead) weights of a panel whose pooled rows alternate leads.
SHARED_WEIGHTS = np.eye(HORIZON) + (np.eye(HORIZON, k=1) + np.eye(HORIZON, k=-1)) / 2
SHARED_WEIGHTS[:2] = np.eye(HORIZON)[:2]


@pytest.mark.parametrize("feature_count", [10, 16, 23])
@pytest.mark.parametrize(
    ("fraction", "lead_weights"), [(1.0, np.eye(HORIZON)), (0.25, SHARED_WEIGHTS)]
)
def test_moments_match_weighted_covariance(feature_count, fraction, lead_weights):
    rng, cases = np.random.default_rng(0), list_all_cases(ROW_COUNT, HORIZON)
    design = rng.normal(1, 2, (len(cases.rows), layout.FIRST_FEATURE_COLUMN + feature_count))
    design[:, layout.SCALE] = rng.choice([0, 1, 3], len(design))
    design[:, layout.AGE] = rng.choice([1, 9, 9], len(design))
    design[:, layout.STALENESS] = rng.choice(2, len(design))
    values, steps = rng.normal(size=(2, ROW_COUNT)), np.full(ROW_COUNT, 9, np.int32)
    model = GlobalModel.create_empty(HORIZON, feature_count, 1, 0.5)
    sampler = CaseSampler.create(np.ones((2, HORIZON)), fraction, 9, 10)
    model.process_designs({RAW: design}, cases, steps, values, np.ones(ROW_COUNT), sampler)

    is_used = (design[:, layout.SCALE] > 0) & (design[:, layout.AGE] > 1)
    x, y = design[is_used], values[RAW, cases.rows[is_used]]
    targets, features = (y - x[:, layout.BASE]) / x[:, layout.SCALE], x[:, -feature_count:]
    divisors = (1 + abs(features).max(axis=1) / 2) * abs(targets).clip(0.8)
    divisors *= (1 + x[:, layout.STALENESS]) * fraction
    for lead in range(HORIZON):
        weights = lead_weights[lead, cases.leads[is_used]] / divisors
        columns = np.column_stack([targets, features])
        expected = np.zeros((feature_count + 2, feature_count + 2))
        expected[:, 0] = weights.sum(), *np.average(columns, 0, weights)
        expected[1:, 1:] = weights.sum() * np.cov(columns.T, aweights=weights, ddof=0)
        actual = model.regressions.moments[2 * lead + RAW, :, -1]
        assert_allclose(actual, expected[np.tril_indices(len(expected))], atol=1e-9)
