"""Running coefficient errors on dependent rows: their sums, and their coverage in simulation."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy.signal import lfilter

import upweight as uw
from upweight.inference.score_sums import GROUP_FORM, ROW_FORM, ScoreRequests, ScoreRows, ScoreSums

SLOPE = 0.3


def draw_ar1(rng, *shape):
    return lfilter([1], [1, -0.9], rng.normal(size=(200 + shape[0], *shape[1:])), axis=0)[200:]


def draw_group_effects(rng):
    x, effect = rng.normal(size=(2, 1, 20))
    return np.tile(x, (60, 1)), effect + rng.normal(size=(60, 20))


# Each draws a feature and an error, as (time, group) arrays.
SIMULATIONS = {
    "independent": lambda rng: rng.normal(size=(2, 400, 1)),
    "autocorrelation": lambda rng: (draw_ar1(rng, 400, 1), draw_ar1(rng, 400, 1)),
    "autocorrelated panel": lambda rng: (draw_ar1(rng, 60, 20), draw_ar1(rng, 60, 20)),
    "shared shocks": lambda rng: rng.normal(size=(2, 60, 1)) + rng.normal(size=(2, 60, 20)),
    "group effects": draw_group_effects,
}


def make_panel(name, seed):
    x, error = SIMULATIONS[name](np.random.default_rng(seed))
    time, group = np.indices(x.shape).reshape(2, -1)
    return pl.DataFrame({"t": time, "g": group, "x": x.ravel(), "y": (SLOPE * x + error).ravel()})


def make_workflow(panel, decay):
    group = "g" if panel["g"].max() else None
    return uw.Workflow("t", "y", group=group, features=["x"], decay=decay)


def simulate_coverage(name, decay, seed_count):
    """Return the fraction of 95% intervals from running sums that hold the true slope."""
    hits = []
    for seed in range(seed_count):
        panel = make_panel(name, seed)
        fit = replace(make_workflow(panel, decay).fit(panel), weighted_rows=None)
        slope = fit.coefficients().row(1, named=True)
        hits.append(slope["lower"] < SLOPE < slope["upper"])
    return np.mean(hits)


@pytest.mark.parametrize("name", SIMULATIONS)
@pytest.mark.parametrize("decay", ["auto", None])
def test_running_intervals_cover_true_slope(name, decay, without_structure):
    assert 0.88 <= simulate_coverage(name, decay, 100) < 1


@pytest.mark.parametrize("name", SIMULATIONS)
def test_structure_stage_changes_no_interval(name, request):
    """The coverage test can therefore omit that stage, which takes most of a fit's time."""
    panel = make_panel(name, 0)
    expected = make_workflow(panel, "auto").fit(panel).coefficients()
    request.getfixturevalue("without_structure")

    assert_frame_equal(make_workflow(panel, "auto").fit(panel).coefficients(), expected)


@pytest.mark.parametrize("decay", ["auto", None, 40, uw.Window(50)])
def test_errors_are_equal_after_update_and_loading_and_in_backtest(decay, tmp_path):
    panel = make_panel("group effects", 0)
    workflow = make_workflow(panel, decay)
    workflow.fit(panel[:500]).save(tmp_path / "model.fit")
    actual = uw.load(tmp_path / "model.fit").update(panel[500:-20]).coefficients()["std_error"]
    expected = uw.backtest(workflow, panel).coefficients().filter(t=59)["std_error"]
    assert_allclose(actual, expected, rtol=1e-6)
    assert actual[1] > 0.1  # about 1 / sqrt(20), where independent rows would give 0.04


def test_score_forms_match_sums_over_rows_blocks_and_groups():
    rng = np.random.default_rng(0)
    time, group = np.arange(150) // 3, rng.integers(0, 7, 150)
    x, gradients, vector = rng.normal(size=(150, 2)), rng.normal(size=(1, 150)), rng.normal(size=4)
    ones, sums = np.ones(150), ScoreSums.create(per_group=False)

    def select_rows(rows):
        offsets = np.arange(0, len(x[rows]) + 1, 3)
        return ScoreRows(offsets, x[rows], gradients[:, rows], ones[rows], ones[rows], group[rows])

    sums.add_rows(select_rows(slice(30)))
    requests = ScoreRequests(np.array([81]), np.array([0]), vector.reshape(1, 1, 1, 4))
    actual = sums.compute_forms(select_rows(slice(30, None)), requests).values.ravel()

    scores = (np.column_stack([ones, gradients[0], gradients.T * x]) @ vector)[:111]
    blocks = [np.bincount(time[:111] // size, scores) for size in (1, 4, 16, 64)]
    pairs = [np.convolve(each, [1, 1]) for each in blocks]
    assert_allclose(actual[:GROUP_FORM], [each @ each for each in blocks + pairs])
    assert_allclose(actual[GROUP_FORM], (np.bincount(group[:111], scores) ** 2).sum())
    assert_allclose(actual[ROW_FORM], scores @ scores)


def test_slope_band_covers_under_autocorrelation():
    hits = []
    for seed in range(20):
        history = uw.slopes(make_panel("autocorrelation", seed), "t", x="x", y="y").history[200:]
        hits.append(((history["lower"] < SLOPE) & (history["upper"] > SLOPE)).mean())
    assert np.mean(hits) > 0.88
