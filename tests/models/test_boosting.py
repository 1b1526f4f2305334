"""The blend's trees: the kernels against NumPy references, and the blend on simulated tables."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import upweight as uw
from upweight.ensemble.convex_regression import _solve_weights
from upweight.families.gaussian import Gaussian
from upweight.models.boosting import kernel
from upweight.models.boosting.adaptation import FAST, FULL
from upweight.models.boosting.booster import OnlineBooster
from upweight.models.boosting.features import DAY_OF_YEAR, NUMBER, WEEKDAY, find_cycles
from upweight.models.boosting.rows import TreeRows


def compute_reference_tree(bins, residuals, depth, min_size, penalty):
    """Return each row's leaf value, by an exhaustive search for every split."""
    best_gain, best_mask = residuals.sum() ** 2 / (len(bins) + penalty), None
    for column in bins.T if depth else ():
        for mask in (column <= value for value in np.unique(column)):
            sides = residuals[mask], residuals[~mask]
            gain = sum(side.sum() ** 2 / (len(side) + penalty) for side in sides)
            if min(map(len, sides)) >= min_size and gain > best_gain:
                best_gain, best_mask = gain, mask
    out = np.full(len(bins), residuals.sum() / (len(bins) + penalty))
    for mask in () if best_mask is None else (best_mask, ~best_mask):
        out[mask] = compute_reference_tree(
            bins[mask], residuals[mask], depth - 1, min_size, penalty
        )
    return out


def test_boost_trees_matches_exhaustive_search():
    rng = np.random.default_rng(0)
    bins = rng.integers(0, 20, (300, 3), dtype=np.uint8)
    y = np.sin(bins[:, 0] / 3) * bins[:, 1] + rng.normal(size=300)
    scores, expected = np.zeros(300), np.zeros(300)
    trees = kernel.TreeArrays(
        np.empty((3, kernel.SPLIT_COUNT), np.uint16),
        np.empty((3, kernel.SPLIT_COUNT), np.float32),
        np.empty((3, kernel.NODE_COUNT)),
    )
    edges = np.zeros((3, kernel.BIN_COUNT), np.float32)
    columns = np.tile(np.arange(3, dtype=np.uint16), (3, 1))
    data = kernel.BoostingInput(bins, edges, y, scores, np.arange(300), columns, 0.5, 7.5, 2.0)

    kernel.boost_trees(Gaussian(), data, kernel.create_workspace(300, 300, 3), trees)

    for _ in range(3):
        expected += 0.5 * compute_reference_tree(bins, y - expected, kernel.DEPTH, 7.5, 2.0)
    assert_allclose(scores, expected, atol=1e-4)


def run_booster(x, y):
    """Return a static booster, and its prediction for each row from the earlier ones."""
    count, booster = len(y), OnlineBooster(Gaussian(), is_static=True, has_groups=False)
    matrix = np.column_stack([x, np.zeros(count)]).astype(np.float32)
    rows = TreeRows(matrix, np.zeros(count), np.zeros(count, np.int64), y, np.ones(count))
    booster.add_rows(rows, np.arange(count + 1), (NUMBER,) * x.shape[1])
    return booster, booster.predict_points(0, rows, np.arange(count))


def test_tree_count_follows_signal_strength():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(3000, 3)), rng.normal(size=3000)
    boosters = (run_booster(x, y)[0] for y in (noise, np.sin(3 * x[:, 0]) * x[:, 1] + noise / 10))
    few, many = (len(each.models[max(each.models)].trees.values) for each in boosters)

    assert few == 16
    assert many > 100


def test_adapted_leaves_follow_local_change_between_trainings():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (3000, 1))
    y = np.sin(5 * x[:, 0]) + 0.1 * rng.normal(size=3000)
    start = max(run_booster(x, y)[0].models)
    y[start:] += x[start:, 0] > 0.5
    errors = (run_booster(x, y)[1] - y[:, None])[start + 100 :]

    assert len(errors) > 100
    assert errors[:, FULL].std() > 0.35
    assert errors[:, FAST].std() < 0.6 * errors[:, FULL].std()


def test_find_cycles_accepts_weekly_pattern_but_not_drift():
    rng, days = np.random.default_rng(0), np.arange(700)
    calendar = np.column_stack([0 * days, days % 7, days % 365])
    walk, weight = rng.normal(size=700).cumsum(), np.ones(700)

    assert find_cycles(calendar[:300], walk[:300], weight[:300]) == set()
    assert find_cycles(calendar, walk + 2 * (days % 7 == 5), weight) == {WEEKDAY, DAY_OF_YEAR}


def test_convex_weights_minimize_penalized_loss():
    rng = np.random.default_rng(0)
    deviations = rng.normal(size=(200, 3))
    errors = deviations @ [0.9, 0.6, -0.4] + rng.normal(size=200)
    columns = np.column_stack([errors, deviations])
    penalty = 40 * np.mean(errors**2) + 0.05 * np.sum(deviations**2, axis=0)
    expected = minimize(
        lambda w: np.mean((errors - deviations @ w) ** 2) + penalty @ w**2 / 200,
        np.zeros(3),
        bounds=[(0, 1)] * 3,
        constraints={"type": "ineq", "fun": lambda w: 1 - w.sum()},
        tol=1e-12,
    ).x

    assert_allclose(_solve_weights(columns.T @ columns, 200)[1:], expected, atol=1e-4)


def compute_rmse_by_model(table, **options):
    workflows = {name: uw.Workflow("t", "y", model=name, **options) for name in ("linear", "blend")}
    return dict(uw.backtest(workflows, table).scores()["model", "rmse"].rows())


@pytest.mark.parametrize(("time_count", "rows_per_time"), [(60, 1), (400, 1), (8, 100)])
def test_blend_matches_linear_model_on_linear_data(time_count, rows_per_time):
    ratios = []
    for rng in map(np.random.default_rng, range(6)):
        times = np.arange(time_count).repeat(rows_per_time)
        x, shocks = rng.normal(size=(len(times), 3)), rng.normal(size=time_count)
        y = x.sum(axis=1) + 0.5 * shocks[times] + rng.normal(size=len(times))
        rmse = compute_rmse_by_model(pl.DataFrame(x).with_columns(t=times, y=y))
        ratios.append(rmse["blend"] / rmse["linear"])

    assert np.mean(ratios) < 1.01
    assert max(ratios) < 1.04


def test_blend_learns_nonlinear_function_of_last_label():
    rng, y = np.random.default_rng(0), np.zeros(2000)
    for t in range(1, 2000):
        y[t] = 2 * np.cos(2 * y[t - 1]) + 0.3 * rng.normal()
    rmse = compute_rmse_by_model(pl.DataFrame({"t": np.arange(2000), "y": y}))

    assert rmse["blend"] < 0.4 < 1.0 < rmse["linear"]


def make_weekend_interaction():
    rng, days = np.random.default_rng(0), np.arange(1500)
    x = rng.normal(size=1500)
    y = np.where(days % 7 < 2, 3 * np.abs(x), -x) + 0.3 * rng.normal(size=1500)
    times = [date(2020, 1, 4) + timedelta(day) for day in range(1500)]
    return pl.DataFrame({"t": times, "x": x, "y": y})


def test_fit_predicts_calendar_interaction_months_ahead():
    table = make_weekend_interaction()
    fit = uw.Workflow("t", "y", model="blend").fit(table[:1300])
    errors = fit.predict(table[1300:].drop("y"))["prediction"] - table["y"][1300:]

    assert errors.std() < 0.5


def test_fit_without_rows_file_keeps_static_trees(tmp_path):
    table, path = make_weekend_interaction(), tmp_path / "model.fit"
    uw.Workflow("t", "y", model="blend").fit(table[:600]).save(path)
    for other in set(tmp_path.iterdir()) - {path}:
        other.unlink()
    fit, errors = uw.load(path), []
    for row in table[600:640].iter_slices(1):
        errors.append(fit.predict(row)["prediction"].item() - row["y"].item())
        fit = fit.update(row)

    assert np.std(errors) < 0.7
    assert "more rows" in " ".join(fit.summary()["notes"])
    assert not fit.update(table[640:]).summary()["notes"]
