"""One outlier has bounded influence, and honest extremes and level shifts are learned."""

import json
import subprocess
from dataclasses import replace
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from commands import CLI
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from tables import assert_close, get_estimates, make_drifting_data, solve_least_squares

import upweight as uw
from upweight.screening.screen import Screen, ScreenQueries
from upweight.screening.series import ScreenRows

TIME, GROUP = pl.col("t"), pl.col("g")
WORKFLOW = uw.Workflow("t", "y")


def build_panel(**columns):
    """Each column is a (time, group) array."""
    time, group = np.divmod(np.arange(columns["y"].size), columns["y"].shape[1])
    return pl.DataFrame({"t": time, "g": group} | {k: v.ravel() for k, v in columns.items()})


def build_series(y, **features):
    return pl.DataFrame({"t": np.arange(len(y)), **features, "y": y})


def add_to_cell(rows, name, index, amount):
    return rows.with_columns(rows[name].clone().scatter(index, rows[name][index] + amount))


def compute_rmse(fit, test, target="y"):
    return ((fit.predict(test)["prediction"] - test[target]) ** 2).mean() ** 0.5


@pytest.mark.parametrize("factor", [10, 1e4])
@pytest.mark.parametrize("row_index", [2999, 2994, 1000, 0])
def test_one_mistyped_target_has_bounded_influence(row_index, factor):
    rides, workflow = uw.datasets.chicago(), uw.Workflow("date", "ridership")
    train, test = rides[:3000], rides[3000:3014]
    corrupted = add_to_cell(
        train, "ridership", row_index, (factor - 1) * train["ridership"][row_index]
    )

    actual, expected = (
        compute_rmse(workflow.fit(d), test, "ridership") for d in (corrupted, train)
    )

    assert actual < 1.2 * expected


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model": "trees"},
        {"model": "blend"},
        {"model": Ridge()},
        {"family": "poisson"},
        {"family": "gamma"},
        {"task": "classification"},
        {"group": "g"},
        {"group": "g", "per_group": True},
        {"steps": [uw.steps.Lag("y", rows=1), uw.steps.Rolling("y", rows=7)]},
    ],
    ids=str,
)
def test_no_single_cell_raises_later_rmse_by_a_fifth(changes):
    workflow, rows = replace(WORKFLOW, **changes), make_drifting_data(1, 240, drift=0.02)
    if "family" in changes:
        rows = rows.with_columns((pl.col("y") / 4 + 2).exp().ceil())
    if is_classification := "task" in changes:
        rows = rows.with_columns(pl.col("y") > 1)
    if "group" in changes:
        rows = rows.with_columns(t=TIME // 4, g=TIME % 4)

    def compute_later_rmse(data):
        actual = uw.backtest(workflow, data, start=rows["t"][200]).predictions
        column = (
            actual.select("^probability.*$")[:, -1] if is_classification else actual["prediction"]
        )
        return ((column - rows["y"][200:].cast(float)) ** 2).mean() ** 0.5

    expected = compute_later_rmse(rows)
    for name in ["x0"] if is_classification else ["x0", "y"]:
        cells = [(0, 1e9), (5, 30), (100, 1e100), (199, 8), (199, 1e4)]
        ratios = [
            compute_later_rmse(add_to_cell(rows, name, index, size * rows[name].std())) / expected
            for index, size in cells
        ]
        assert np.mean(ratios) < 1.1, ratios
        assert max(ratios) < 1.3, ratios


def make_short_series(seed, row_count):
    rng = np.random.default_rng([seed, row_count])
    x, z, noise = rng.normal(size=(3, row_count))
    return build_series(2 * x - z + noise, x=x, z=z)


@pytest.mark.parametrize("row_count", [12, 20, 45])
@pytest.mark.parametrize(("name", "amount"), [("x", 5), ("x", 14), ("y", 12), ("y", 1e4)])
def test_one_wrong_value_in_short_series_has_bounded_influence(name, amount, row_count):
    ratios = []
    for seed in range(8):
        rows = make_short_series(seed, row_count + 50)
        train, test = rows[:row_count], rows[row_count:].with_columns(t=row_count)
        corrupted = add_to_cell(train, name, (row_count - 1) * seed // 7, amount)
        actual, expected = (compute_rmse(WORKFLOW.fit(each), test) for each in (corrupted, train))
        ratios.append(actual / expected)

    assert np.mean(ratios) < 1.2


def test_clean_short_series_rarely_loses_a_row():
    counts = [WORKFLOW.fit(make_short_series(seed, 20)).summary()["outliers"] for seed in range(60)]

    assert sum(counts) <= 2


@pytest.mark.parametrize(
    "changes", [{}, {"group": "g", "per_group": True}, {"model": Ridge()}], ids=str
)
def test_short_fit_finds_early_outlier_across_saves_as_backtest_does(changes, tmp_path):
    workflow = replace(WORKFLOW, features=["x", "z"], **changes)
    rows = add_to_cell(make_short_series(0, 31).with_columns(g=TIME % 2), "x", 2, 9)
    expected, fit = uw.backtest(workflow, rows, 5, 1).predictions, workflow.fit(rows[:4])

    for start, stop in pairwise([4, 6, 15, 30]):
        fit.save(tmp_path / "a.fit")
        fit = uw.load(tmp_path / "a.fit").update(rows[start:stop])
        assert_allclose(
            fit.predict(rows[stop])["prediction"], expected.filter(t=stop)["prediction"]
        )

    assert fit.get_outliers().select("t", "column").rows() == [(2, "x")]


def test_early_level_shift_and_rare_level_are_kept():
    rows = make_short_series(0, 40)
    shifted = rows.with_columns(pl.col("y") + 12 * (TIME >= 37))
    rare = add_to_cell(rows, "y", 20, 12).with_columns(kind=(TIME == 20).cast(pl.String))

    assert set(WORKFLOW.fit(shifted).get_outliers()["t"]) <= {37}
    assert WORKFLOW.fit(rare).get_outliers().is_empty()


def test_label_inside_target_range_is_tested_against_its_prediction():
    rows = make_drifting_data(row_count=300, drift=0.01, noise=0.1)
    index = 250 + rows["y"][250:].arg_min()

    assert WORKFLOW.fit(add_to_cell(rows, "y", index, 4)).get_outliers().rows() == [(index, "y")]


def make_regression_panel(seed, time_count, group_count, effect_scale=0.0):
    """Return x and y, each (time, group). A zero in x is 5 sigma in x, and 10 in the residual."""
    rng, shape = np.random.default_rng(seed), (time_count, group_count)
    x = rng.normal(5, 1, shape)
    y = 30 + effect_scale * rng.normal(size=group_count) + 2 * x + rng.normal(size=shape)
    return x, y + 0.15 * rng.normal(size=shape).cumsum(0)


@pytest.mark.parametrize("per_group", [False, True])
@pytest.mark.parametrize(
    ("time_count", "group_count", "effect_scale"), [(700, 1, 0), (100, 2, 0), (100, 2, 1000)]
)
def test_feature_inside_its_range_has_bounded_influence_in_groups(
    time_count, group_count, effect_scale, per_group
):
    workflow, ratios = replace(WORKFLOW, group="g", per_group=per_group), []
    for seed in range(6):
        x, y = make_regression_panel(seed, time_count + 10, group_count, effect_scale)
        train, test = (
            build_panel(x=x, y=y)
            .with_columns(is_test=time_count <= TIME)
            .partition_by("is_test", include_key=False)
        )
        corrupted = add_to_cell(train, "x", len(train) - 1, -train["x"][-1])
        actual, expected = (compute_rmse(workflow.fit(rows), test) for rows in (corrupted, train))
        ratios.append(actual / expected)

    assert np.mean(ratios) < 1.2


@pytest.mark.parametrize("group_count", [4, 40])
def test_residual_test_uses_slope_and_scale_of_each_group(group_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, group_count))
    y = 20 * rng.choice([-1, 1], group_count) * x + rng.normal(size=x.shape)
    y[:, 1] *= 100
    y[290, 2] += 15
    rows = build_panel(x=x, y=y).filter((GROUP != 3) | (TIME >= 250))  # group 3 is new
    rows = pl.concat([rows, rows.filter(g=0)]).sample(fraction=1, shuffle=True, seed=0)
    workflow = replace(WORKFLOW, group="g", per_group=True)

    fit = workflow.fit(rows)

    assert fit.get_outliers().filter(TIME >= 50).rows() == [(290, 2, "y")]
    updated = workflow.fit(rows.filter(TIME < 270)).update(rows.filter(TIME >= 270))
    assert_close(updated.get_outliers(), fit.get_outliers())


@pytest.mark.parametrize("per_group", [False, True])
def test_shift_of_one_group_loses_only_its_first_row(per_group):
    x, y = make_regression_panel(0, 320, 3)
    y[300:, 0] += 12
    rows, workflow = build_panel(x=x, y=y), replace(WORKFLOW, group="g", per_group=per_group)

    predictions = uw.backtest(workflow, rows, start=305).predictions.filter(g=0)

    assert workflow.fit(rows).get_outliers().rows() == [(300, 0, "y")]
    assert np.abs(predictions["prediction"] - y[305:, 0]).mean() < 3


@pytest.mark.parametrize("factor", [1.3, 100])
def test_mistyped_target_does_not_affect_other_groups(factor):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(207, 50))
    y = 100 + 20 * rng.normal(size=50) + x + rng.normal(size=x.shape)
    y += 0.3 * rng.normal(size=x.shape).cumsum(0) + 0.5 * rng.normal(size=(207, 1)).cumsum(0)
    panel, workflow = build_panel(x=x, y=y), replace(WORKFLOW, group="g")
    train, test = panel.filter(TIME < 200), panel.filter(TIME >= 200, GROUP > 0)

    fit = workflow.fit(add_to_cell(train, "y", 199 * 50, (factor - 1) * y[199, 0]))

    assert compute_rmse(fit, test) < 1.02 * compute_rmse(workflow.fit(train), test)
    assert (199, 0, "y") in fit.get_outliers().rows()


@pytest.mark.parametrize(("start", "shift"), [(900, 50), (4000, -1e4), (60, 20)])
def test_level_shift_is_followed_within_five_rows(start, shift):
    y = np.random.default_rng(0).normal(size=start + 100) + shift * (
        np.arange(start + 100) >= start
    )

    predictions = uw.backtest(WORKFLOW, build_series(y), start=start + 5).predictions

    assert_allclose(predictions["prediction"], shift, rtol=0.16)


def test_shift_of_every_group_is_followed_within_five_timestamps():
    rng = np.random.default_rng(0)
    y = (
        30 * rng.normal(size=20)
        + rng.normal(size=(330, 20))
        + 25 * (np.arange(330) >= 300)[:, None]
    )

    result = uw.backtest(replace(WORKFLOW, group="g"), build_panel(y=y), start=305)

    assert result.scores()["rmse"][0] < 2


@pytest.mark.parametrize("seed", [2, 3, 4])
def test_random_walk_prediction_stays_near_last_value(seed):
    y = 10 + np.cumsum(np.random.default_rng(seed).standard_t(4, 3000) * 0.04)

    actual = uw.backtest(WORKFLOW, build_series(y)).predictions["prediction"].to_numpy()

    assert np.abs(actual - y[1499:-1]).max() < 1.2 * np.abs(np.diff(y)).max()


@pytest.mark.parametrize("degrees_of_freedom", [2.5, 4])
def test_heavy_tailed_random_walk_is_predicted_as_well_as_by_last_value(degrees_of_freedom):
    ratios = []
    for seed in range(6):
        y = np.cumsum(np.random.default_rng(seed).standard_t(degrees_of_freedom, 2000))
        actual = uw.backtest(WORKFLOW, build_series(y), start=1000).predictions["prediction"]
        ratios.append(np.linalg.norm(actual - y[1000:]) / np.linalg.norm(np.diff(y[999:])))

    assert np.mean(ratios) < 1.005


@pytest.mark.parametrize(("row_count", "max_ratio"), [(30, 1.15), (50, 1.08), (100, 1.04)])
def test_short_random_walk_is_predicted_almost_as_well_as_by_last_value(row_count, max_ratio):
    ratios, start = [], row_count // 2
    for seed in range(100, 120):
        y = np.cumsum(np.random.default_rng(seed).normal(size=row_count))
        actual = uw.backtest(WORKFLOW, build_series(y), start=start).predictions["prediction"]
        ratios.append(np.linalg.norm(actual - y[start:]) / np.linalg.norm(np.diff(y[start - 1 :])))

    assert np.mean(ratios) < max_ratio


def test_mistyped_value_of_random_walk_is_outlier():
    y = 100 + np.cumsum(np.random.default_rng(0).standard_t(4, 500))
    rows = add_to_cell(build_series(y), "y", 499, 9 * y[499])

    assert WORKFLOW.fit(rows).predict(rows[499].with_columns(t=500))["prediction"].item() == (
        pytest.approx(y[498], abs=1)
    )


@pytest.mark.parametrize("length", [2, 20, 45])
@pytest.mark.parametrize("name", ["y", "x0"])
@pytest.mark.parametrize(
    "changes", [{}, {"group": "g"}, {"group": "g", "per_group": True}, {"family": "gamma"}], ids=str
)
def test_run_of_wrong_values_is_undone_once_it_ends(changes, name, length):
    workflow, rows = replace(WORKFLOW, **changes), make_drifting_data(1, 600, drift=0.005)
    if "family" in changes:
        rows = rows.with_columns((pl.col("y") / 8).exp())
    rows = rows.with_columns(t=TIME // 2, g=TIME % 2) if "group" in changes else rows
    train, test = rows[:500], rows[500:]
    corrupted = train.with_columns(pl.col(name) + 1000 * TIME.is_between(200, 199 + length))

    fit, expected = workflow.fit(corrupted), workflow.fit(train)

    assert compute_rmse(fit, test) < 1.1 * compute_rmse(expected, test)
    assert_allclose(get_estimates(fit, "std_error"), get_estimates(expected, "std_error"), rtol=0.5)
    assert "omits 1 run of extreme values" in str(fit)


@pytest.mark.parametrize(
    "levels",
    [
        [0] * 60 + [100] * 150 + [0] * 9,
        [0] * 200 + [100] * 50 + [*range(100, 0, -5)] + [0] * 9,
        [0] * 200 + [100] * 50 + [0] + [100] * 9,
    ],
    ids=["longer than history", "gradual return", "one low value"],
)
def test_long_level_shift_is_not_undone(levels):
    fit = WORKFLOW.fit(build_series(np.random.default_rng(0).normal(levels)))

    assert "omits" not in str(fit)


@pytest.mark.parametrize("last_time", [209, 240])
def test_fit_saved_during_run_equals_refit_and_backtest(last_time, tmp_path):
    kind = pl.when(TIME == 203).then(pl.lit("rare")).otherwise(pl.lit("usual"))
    rows = make_drifting_data(1, 260).with_columns(
        pl.col("y") + 1e4 * TIME.is_between(200, last_time), kind=kind
    )
    expected, fit = uw.backtest(WORKFLOW, rows, start=200).predictions, WORKFLOW.fit(rows[:200])

    for start, stop in pairwise([200, 201, 205, 210, 211, 235, 242, 250]):
        fit.update(rows[start:stop]).save(tmp_path / "a.fit")
        fit = uw.load(tmp_path / "a.fit")
        assert_allclose(
            fit.predict(rows[stop])["prediction"], expected.filter(t=stop)["prediction"], rtol=1e-8
        )

    assert_close(fit.coefficients(), WORKFLOW.fit(rows[:250]).coefficients(), 1e-7)


@pytest.mark.parametrize("index", [2, 100, 199])
@pytest.mark.parametrize("changes", [{}, {"group": "g"}, {"family": "poisson"}], ids=str)
def test_row_with_wrong_label_and_feature_has_bounded_influence(changes, index):
    workflow, rows = replace(WORKFLOW, **changes), make_drifting_data(1, 240, drift=0.02)
    if "family" in changes:
        rows = rows.with_columns((pl.col("y") / 4 + 2).exp().ceil())
    if "group" in changes:
        rows = rows.with_columns(t=TIME // 4, g=TIME % 4)
    train, test = rows[:200], rows[200:]

    fit = workflow.fit(add_to_cell(add_to_cell(train, "y", index, 9999), "x0", index, -500))

    assert compute_rmse(fit, test) < 1.1 * compute_rmse(workflow.fit(train), test)
    assert set(fit.get_outliers()["column"]) == {"x0", "y"}


@pytest.mark.parametrize(
    "sample",
    [
        lambda rng: rng.lognormal(0, 1.5, 2000),
        lambda rng: rng.negative_binomial(0.1, 0.05, 2000).astype(float),
        lambda rng: rng.poisson(0.01, 2000).astype(float),
        lambda rng: rng.normal(10, 1, 2000) + 40 * (rng.random(2000) < 0.01),
    ],
    ids=["lognormal", "skewed counts", "rare events", "unexplained promotions"],
)
def test_honest_extremes_keep_the_mean(sample):
    ratios = []
    for seed in range(10):
        rows = build_series(sample(np.random.default_rng(seed)))
        is_kept = ~rows["t"].is_in(WORKFLOW.fit(rows).get_outliers()["t"].implode())
        ratios.append(rows["y"].filter(is_kept).mean() / rows["y"].mean())

    assert np.mean(ratios) > 0.98


@pytest.mark.parametrize("group_count", [1, 40])
def test_rare_promotions_keep_their_effect(group_count):
    rng = np.random.default_rng(0)
    promotion = rng.random((600, group_count)) < 0.005
    y = (
        10
        + 40 * promotion * rng.uniform(0.7, 1.3, promotion.shape)
        + rng.normal(size=promotion.shape)
    )
    rows = build_panel(promotion=promotion, y=y)

    fit = replace(WORKFLOW, group="g").fit(rows)

    expected = solve_least_squares(rows["promotion"], rows["y"])
    assert get_estimates(fit)[1] == pytest.approx(expected[1], rel=0.03)


def test_explicit_decay_keeps_outliers():
    rows = add_to_cell(make_drifting_data(), "y", 100, 1e4)

    fit = replace(WORKFLOW, decay=None).fit(rows)

    assert_allclose(get_estimates(fit), solve_least_squares(rows["x0", "x1"], rows["y"]))
    assert fit.get_outliers().is_empty()


@pytest.mark.parametrize("first_row_count", [3, 23, 24, 150])
def test_outliers_are_listed_across_updates_and_saving(first_row_count, tmp_path):
    rows = add_to_cell(add_to_cell(make_drifting_data(), "y", 1, 1e6), "x1", 149, -1e3)

    WORKFLOW.fit(rows[:first_row_count]).update(rows[first_row_count:]).save(tmp_path / "a.fit")

    actual = uw.load(tmp_path / "a.fit")
    assert actual.get_outliers().rows() == [(1, "y"), (149, "x1")]
    assert actual.summary()["outliers"] == 2
    assert "2 values down-weighted: y at 1; x1 at 149" in str(actual)
    assert_close(actual.predict(rows), WORKFLOW.fit(rows).predict(rows))


def test_fit_command_lists_outliers(tmp_path):
    add_to_cell(make_drifting_data(), "y", 70, 1e4).write_csv(path := tmp_path / "rows.csv")

    output = subprocess.check_output([*CLI, "fit", path, "--time", "t", "--target", "y", "--json"])

    assert json.loads(output)["outliers"] == [{"t": 70, "column": "y"}]


def test_clean_wide_table_has_almost_no_outliers():
    counts = []
    for seed in range(5):
        x = np.random.default_rng(seed).normal(size=(50, 101))
        rows = pl.DataFrame(x[:, 1:]).with_columns(t=np.arange(50), y=x[:, 0])
        counts.append(WORKFLOW.fit(rows).summary()["outliers"])

    assert sum(counts) <= 5  # of 25,250 values


@pytest.mark.parametrize("distribution", ["normal", "exponential", "lognormal"])
def test_wide_table_keeps_clean_rows_and_loses_mistyped_one(distribution):
    counts = []
    for seed in range(10, 15):
        rng = np.random.default_rng(seed)
        x = getattr(rng, distribution)(size=(50, 100))
        x[40, 7] = 1000
        frame = pl.DataFrame(x).with_columns(t=np.arange(50), y=rng.normal(size=50))
        times = uw.Workflow("t", "y").fit(frame).get_outliers()["t"]
        assert 40 in times
        counts.append(times.n_unique() - 1)
    assert np.mean(counts) < 1


@pytest.mark.parametrize("scale", [0.5, 50.0])
def test_limit_queries_clips_to_one_range_beyond_known_rows(scale):
    rng, ones, available = np.random.default_rng(0), np.ones(30), np.arange(10, 31)
    x, query_x = rng.normal(size=(30, 1)), scale * rng.normal(size=(21, 1))
    low, high = (
        np.array([reduce(x[:count]) for count in available]) for reduce in (np.min, np.max)
    )
    expected = query_x[:, 0].clip(2 * low - high, 2 * high - low)
    screen = Screen([], [], None, [], extremes=np.full((2, 1), -np.inf))
    rows = ScreenRows(x, ones, ones, ones, np.zeros(30, int), np.arange(30.0), np.arange(31))

    screen.limit_queries(rows, ScreenQueries(query_x, np.zeros(21, int), available))

    np.testing.assert_allclose(query_x[:, 0], expected)
    assert screen.extremes[:, 0].tolist() == [x.max(), -x.min()]
