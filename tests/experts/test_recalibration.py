"""The recalibration experts, against weighted ridge regressions in plain NumPy."""

import numpy as np
import pytest
from batches import count_visible_times, make_batch
from numpy.testing import assert_allclose

from upweight.ensemble.ensemble import Ensemble
from upweight.experts.recalibration import (
    CalibrationRows,
    RecalibrationExperts,
    RecalibrationSource,
)
from upweight.families.binomial import Binomial
from upweight.families.gaussian import Gaussian

HALF_LIVES = [0.25, 1, 2.5, 6, 16, 48, 200, np.inf]
RESTART_TIME = 20


def compute_reference_corrections(batch, base, rows, value):
    """Return the fitted residual at the prediction `value`, with shape (kinds, half-lives)."""
    if not len(rows):
        return np.zeros((3, 8))
    steps, p = batch.times.repeat_per_row(batch.times.elapsed_steps)[rows], base[rows]
    residuals, corrections = batch.y[rows] - p, []
    variance = np.cov(p, aweights=batch.weight[rows], ddof=0)
    for half_life in HALF_LIVES:
        decay = 0.5 ** ((steps[-1] - steps) / half_life)
        weights, x = decay * batch.weight[rows], np.column_stack([np.ones(len(p)), p])
        ridge = variance * weights.sum() / (decay @ batch.frequency[rows])
        gram, moments = (x.T * weights) @ x + np.diag([0, ridge]), (x.T * weights) @ residuals
        shift, slope = moments / np.diag(gram)
        corrections.append([shift, slope * value, np.linalg.solve(gram, moments) @ [1, value]])
    return np.transpose(corrections)


@pytest.mark.parametrize("family", [Gaussian(), Binomial()])
def test_recalibration_experts_match_reference_across_restart(family):
    rng = np.random.default_rng(0)
    base, weight = rng.uniform(0.05, 0.95, 80), rng.uniform(0.5, 2, 80)
    y = (rng.uniform(size=80) < base**2).astype(float)
    batch, queries = make_batch(np.arange(80) // 2, y, weight)
    bucket_count, predictions = batch.times.snapshot_generations.shape[1], base[:, None, None]
    source = RecalibrationSource(
        CalibrationRows(predictions, y[:, None], weight, batch.frequency),
        predictions[:, None].repeat(bucket_count, axis=1),
        predictions,
        restarts={RESTART_TIME: None},
    )

    blocks = Ensemble([RecalibrationExperts(1, family)], None).iterate_blocks(
        batch, queries, source, bucket_count
    )
    actual = np.concatenate([block.prequential_predictions.copy() for block in blocks])

    for i, bucket in np.ndindex(80, bucket_count):
        time_count = count_visible_times(batch.times, i // 2, bucket)
        rows = np.arange(2 * RESTART_TIME * (time_count >= RESTART_TIME), 2 * time_count)
        expected = base[i] + compute_reference_corrections(batch, base, rows, base[i]).ravel()
        if family.is_bounded:
            expected = expected.clip(0.05 * base[i], 1 - 0.05 * (1 - base[i]))
        assert_allclose(actual[i, bucket], np.append([base[i]] * 8, expected), atol=1e-9)
