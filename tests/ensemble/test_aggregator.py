"""The aggregator and its gate, against a plain NumPy implementation of their formulas."""

import numpy as np
import pytest
from batches import make_batch
from numpy.testing import assert_allclose

from upweight.ensemble.aggregator import Aggregator
from upweight.families.binomial import Binomial
from upweight.families.gaussian import Gaussian
from upweight.online.blocks import ExpertBlock

DISCOUNT = 2 ** (-1 / 1000)
HALF_LIVES = np.array([np.inf, *2.0 ** np.arange(15)])


class ReferenceRegrets:
    """Keeps every clipped and discounted regret, and recomputes each statistic from them."""

    def __init__(self, expert_count):
        self.history = np.zeros((0, expert_count))
        self.recent_square = np.zeros(expert_count)
        self.is_resetting = np.zeros(expert_count, dtype=bool)
        self.reset_count = 0

    @property
    def weight_sum(self):
        return np.sum(DISCOUNT ** (2 * np.arange(len(self.history))))

    @property
    def sum_squares(self):
        return np.sum(self.history**2, axis=0)

    def add_regrets(self, regrets):
        mean_square = np.maximum(self.sum_squares / max(self.weight_sum, 1), self.recent_square)
        limit = np.where(mean_square > 0, 10 * np.sqrt(mean_square), np.inf)
        regrets = np.clip(regrets, -limit, limit)
        self.history = np.vstack([DISCOUNT * self.history, regrets])
        self.recent_square += (regrets**2 - self.recent_square) / 16

    def discount_outliers(self):
        ratio = np.where(self.is_resetting, 3, 1000)
        self.is_resetting = self.sum_squares > ratio * self.recent_square * self.weight_sum
        self.history[:, self.is_resetting] *= 0.95
        self.reset_count += self.is_resetting.sum()

    def compute_weights(self):
        totals = self.history.sum(axis=0).clip(min=0)
        if not totals.any():
            return np.full(len(totals), 1 / len(totals))
        weights = totals / (self.sum_squares + np.max(self.history**2, axis=0))
        return weights / weights.sum()

    def compute_gate(self, penalty):
        if not self.history.any():
            return 0.0
        t_statistic = self.history.sum() / np.sqrt(self.sum_squares.item())
        return np.clip(t_statistic - 1 - penalty / self.weight_sum, 0, 1)


class ReferenceLeadBucket:
    """Gated MLpol at one lead bucket. Expert 0 is the baseline."""

    def __init__(self, expert_count, fold_count, family):
        self.regrets, self.gains = ReferenceRegrets(expert_count), ReferenceRegrets(1)
        self.pending_regrets, self.pending_gains = np.zeros(expert_count), np.zeros(fold_count)
        self.weights, self.gate = self.regrets.compute_weights(), 0.0
        self.family = family

    def add_timestamp(self, experts, y, weight, group):
        aggregate, baseline = experts @ self.weights, experts[:, 0]
        differences = aggregate[:, None] - experts
        self.pending_regrets += weight @ (
            2 * (aggregate - y)[:, None] * differences - 0.1 * differences**2
        )
        errors = np.column_stack([baseline - y, aggregate - y])
        fold_count = len(self.pending_gains)
        if fold_count > 1 and len(y) > 1:
            means = np.average(errors, axis=0, weights=weight)
            self.pending_gains[group.min() % fold_count] += weight.sum() * (means**2 @ [1, -1])
            errors -= means
        np.add.at(self.pending_gains, group % fold_count, weight * (errors**2 @ [1, -1]))

    def commit_observation(self):
        if self.pending_regrets.any():
            self.regrets.add_regrets(self.pending_regrets)
            if not self.family.is_bounded:
                self.regrets.discount_outliers()
                self.gains.discount_outliers()
            for gain in self.pending_gains[self.pending_gains != 0]:
                self.gains.add_regrets(np.array([gain]))
        if (self.regrets.history.sum(axis=0) > 0).any():
            self.weights = self.regrets.compute_weights()
        self.gate = self.gains.compute_gate(penalty=2 * len(self.pending_gains))
        self.pending_regrets[:] = self.pending_gains[:] = 0


def compute_reference_predictions(batch, experts, lead_bucket, fold_count=1, family=None):
    """Return the prequential predictions, the gate at each timestamp, and the final state."""
    times, predictions, gates = batch.times, np.full(len(batch), np.nan), []
    state = ReferenceLeadBucket(experts.shape[1], fold_count, family or Gaussian())
    is_live = lead_bucket == 0 and times.is_undelayed
    starts_generation = np.diff(times.snapshot_generations[:, lead_bucket], prepend=0) > 0
    for t, rows in enumerate(np.split(np.arange(len(batch)), times.row_offsets[1:-1])):
        if starts_generation[t] and not is_live:
            state.commit_observation()
        gates.append(state.gate)
        if len(rows := rows[~np.isnan(experts[rows, 0])]):
            aggregate = experts[rows] @ state.weights
            predictions[rows] = state.gate * aggregate + (1 - state.gate) * experts[rows, 0]
            state.add_timestamp(experts[rows], batch.y[rows], batch.weight[rows], batch.group[rows])
        if is_live:
            state.commit_observation()
    return predictions, np.array(gates), state


def run_aggregator(aggregator, batch, queries, experts):
    """Return the prequential and the query predictions, with the same experts at every lead."""
    time_count, bucket_count = batch.times.snapshot_generations.shape
    block_range = 0, time_count, 0, len(queries)
    block = ExpertBlock(block_range, experts[:, None].repeat(bucket_count, axis=1), experts)
    prequential, prediction = np.empty((len(batch), bucket_count)), np.empty(len(queries))
    aggregator.process_block(batch, queries, block, prequential, prediction)
    return prequential, prediction


def simulate_experts(row_count, seed=0):
    """Return labels, and 16 noisy predictions of them. The baseline is worse than most."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=row_count)
    noise = rng.normal(size=(row_count, 16)) * np.append(0.8, np.linspace(0.3, 2, 15))
    return signal + rng.normal(size=row_count), signal[:, None] + noise


@pytest.mark.parametrize("label_delay", [0.0, 3.0])
@pytest.mark.parametrize("fold_count", [1, 8])
def test_aggregator_matches_reference_at_every_lead_bucket(fold_count, label_delay):
    rng, (y, experts) = np.random.default_rng(1), simulate_experts(900)
    ticks, group = np.sort(rng.integers(0, 300, 900)), rng.integers(0, 20, 900)
    weight = rng.uniform(0.5, 2, 900)
    experts[(ticks < 3) | (ticks == 40)] = np.nan
    batch, queries = make_batch(ticks, y, weight, group=group, label_delay=label_delay)
    aggregator = Aggregator.create(16, 0, fold_count, family=Gaussian())

    prequential, prediction = run_aggregator(aggregator, batch, queries, experts)

    for bucket in range(prequential.shape[1]):
        expected, gates, state = compute_reference_predictions(batch, experts, bucket, fold_count)
        assert_allclose(prequential[:, bucket], expected, atol=1e-10)
        expected_weights = state.gate * state.weights + (1 - state.gate) * np.eye(16)[0]
        assert_allclose(aggregator.get_gated_weights(bucket), expected_weights, atol=1e-10)
        if bucket == 0:
            assert gates.max() == 1
            assert ((gates > 0) & (gates < 1)).any()
    if not label_delay:
        assert_allclose(prediction, prequential[:, 0], atol=1e-10)


@pytest.mark.parametrize(("family", "resets"), [(Gaussian(), True), (Binomial(), False)])
def test_aggregator_matches_reference_after_burst_of_outliers(family, resets):
    y, experts = simulate_experts(600)
    experts[100:130] *= 1e3
    batch, queries = make_batch(np.arange(600), y)

    aggregator = Aggregator.create(16, 0, family=family)
    aggregator.break_detector.counters["time_count"] = -np.inf  # it never leaves its warm-up

    actual, _ = run_aggregator(aggregator, batch, queries, experts)

    expected, _, state = compute_reference_predictions(batch, experts, 0, family=family)
    assert_allclose(actual[:, 0], expected, rtol=1e-8, atol=1e-9)
    assert (state.regrets.reset_count > 0) == resets


def test_gate_stays_closed_when_baseline_is_best():
    y, experts = simulate_experts(500)
    experts[:, 0] = y + 0.01 * experts[:, 0]
    batch, queries = make_batch(np.arange(500), y)

    _, actual = run_aggregator(Aggregator.create(16, 0, family=Gaussian()), batch, queries, experts)

    assert_allclose(actual, experts[:, 0], rtol=0, atol=0)


def test_gate_opens_at_expected_timestamp_under_constant_gain():
    # After n equal gains t = sqrt(n), so gate = clip(sqrt(n) - 1 - 2 / n, 0, 1).
    experts = np.tile(np.eye(8)[0], (9, 1))
    batch, queries = make_batch(np.arange(9), np.zeros(9))
    aggregator = Aggregator.create(8, 0, family=Gaussian())

    _, prediction = run_aggregator(aggregator, batch, queries, experts)

    n = np.arange(1, 9)
    assert_allclose(1 - prediction[1:], np.clip(np.sqrt(n) - 1 - 2 / n, 0, 1), atol=0.005)


def test_warm_start_matches_reference_posterior():
    y, experts = simulate_experts(200)
    batch, queries = make_batch(np.arange(200), y)
    aggregator = Aggregator.create(16, 0, family=Gaussian(), half_lives=HALF_LIVES)

    _, actual = run_aggregator(aggregator, batch, queries, experts)

    gated, state = (
        compute_reference_predictions(batch, experts, 0)[0],
        ReferenceLeadBucket(16, 1, Gaussian()),
    )
    prior, is_short = np.minimum(HALF_LIVES / 24, 1) ** 2 * (HALF_LIVES <= 512), HALF_LIVES == 1
    prior = np.append(2 / 3, prior[1:] / prior.sum() * (1 / 3 - 0.03)) + 0.03 * is_short
    posterior, cumulative, mean_loss, expected = np.eye(16)[0], np.zeros(16), 0.0, []
    for t, losses in enumerate((experts - y[:, None]) ** 2):
        expected.append(experts[t] @ (state.gate * state.weights + (1 - state.gate) * posterior))
        state.add_timestamp(experts[[t]], y[[t]], batch.weight[[t]], batch.group[[t]])
        state.commit_observation()
        mean_loss += max(1 / (t + 1), 1 / 16) * (posterior @ losses - mean_loss)
        cumulative = 2 ** (-1 / 100) * cumulative + min((t + 1) / 12, 1) * losses / mean_loss
        posterior = prior * (1 + np.abs(cumulative - cumulative[prior > 0].min()) / 32) ** -32
        posterior /= posterior.sum()
        mass = posterior @ is_short * min(2 - (t + 1) / 150, 1)
        state.weights = state.weights + mass * (posterior - state.weights)
    assert_allclose(actual, expected, atol=1e-10)
    assert not np.allclose(actual, gated)


def test_trust_region_matches_reference_radius():
    y, experts = simulate_experts(400)
    experts[200::50, 1:] += 300
    batch, queries = make_batch(np.arange(400), y)
    aggregator = Aggregator.create(16, 0, family=Gaussian(), use_trust_region=True)

    prequential, prediction = run_aggregator(aggregator, batch, queries, experts)

    state, expected = ReferenceLeadBucket(16, 1, Gaussian()), []
    squared_radius, max_gain, recent_gain, max_loss, bound = np.inf, 0, 0, 0, 0
    for t, baseline in enumerate(experts[:, 0]):
        deviation = experts[t] @ state.weights - baseline
        square = (state.gate * deviation) ** 2
        factor = (squared_radius / square) ** 2 if square > squared_radius else 1
        expected.append(baseline + factor * state.gate * deviation)
        loss = (baseline - y[t]) ** 2
        gain = min(loss - (baseline + deviation - y[t]) ** 2, max(9 * max_gain, bound))
        max_gain = max(DISCOUNT * max_gain, gain)
        recent_gain = max(2 ** (-1 / 60) * recent_gain, gain)
        max_loss = max(DISCOUNT * max_loss, min(-gain, deviation**2))
        bound = max(2 ** (-1 / 4) * bound, 2 * loss)
        squared_radius = max(9 * (recent_gain if max_loss > 9 * recent_gain else max_gain), bound)
        state.add_timestamp(experts[[t]], y[[t]], np.ones(1), np.zeros(1, dtype=int))
        state.commit_observation()
    assert_allclose([prequential[:, 0], prediction], [expected] * 2, atol=1e-9)
    assert abs(prediction[200] - experts[200, 0]) < 0.01


def test_gate_counts_deviation_common_to_all_groups_once():
    rng = np.random.default_rng(0)
    (y, experts), offsets = simulate_experts(100), rng.normal(size=500)
    ticks, group = np.arange(100).repeat(5), np.tile(np.arange(5), 100)
    panel = make_batch(ticks, y.repeat(5) + offsets, group=group)
    panel_experts = experts.repeat(5, axis=0) + offsets[:, None]
    aggregators = [Aggregator.create(16, 0, 8, family=Gaussian()) for _ in range(2)]

    _, actual = run_aggregator(aggregators[0], *panel, panel_experts)

    _, expected = run_aggregator(aggregators[1], *make_batch(np.arange(100), y), experts)
    assert_allclose(actual - offsets, expected.repeat(5), atol=1e-10)
    assert not np.allclose(expected, experts[:, 0])
