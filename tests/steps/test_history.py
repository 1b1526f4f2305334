"""History steps, compared with reference loops."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from upweight import UpweightError
from upweight.data.roles import Roles
from upweight.data.time_axis import TimeAxis
from upweight.steps import DecayedMean, Diff, Lag, Log, Rolling
from upweight.steps.recipe import Recipe


def plan_recipe(steps, rows, delay=None):
    roles = Roles("t", "y", ("g",) if "g" in rows.columns else (), label_delay=delay)
    return Recipe.plan(steps, roles, None, rows, TimeAxis.from_times(rows["t"]))


def compute_feature(step, delay=None, **columns):
    rows = pl.DataFrame(columns)
    return plan_recipe([step], rows, delay).transform(rows).frame.to_series(-1).to_list()


def make_unbalanced_panel(seed):
    rng = np.random.default_rng(seed)
    rows = pl.DataFrame(
        [
            {"t": t, "g": g, "x": rng.normal(), "y": rng.normal()}
            for g, first in zip("abcd", [0, 0, 25, 57], strict=True)
            for t in range(first, 60)
            if rng.random() < 0.8
        ]
    )
    masks = {name: pl.Series(rng.random(rows.height) > 0.1) for name in "xy"}
    return rows.with_columns(pl.when(is_valid).then(name) for name, is_valid in masks.items())


def compute_reference_feature(step, rows, delay):
    """Each row's feature, straight from the definition."""
    [name] = step.names
    out = []
    for t, g in rows.select("t", "g").rows():
        series = dict(rows.filter(g=g).sort("t").select("t", name).rows())
        earlier = [series[s] for s in series if s <= t][::-1] + [None] * 20
        if isinstance(step, Lag | Diff):
            lagged = [
                earlier[k * step.rows[0]] if step.rows else series.get(t - k * step.ago[0])
                for k in range(3)
            ]
            pair = lagged[1:] if name == "y" else lagged[:2]
            change = None if None in pair else pair[0] - pair[1]
            out.append(lagged[1] if isinstance(step, Lag) else change)
            continue
        end = t - (step.ago or (name == "y" and (delay or 1)))
        times = [s for s in series if s <= end]
        if isinstance(step, Rolling) and step.rows:
            times = times[-step.rows :] if len(times) >= step.rows else []
        elif isinstance(step, Rolling):
            times = [s for s in times if s > end - step.over]
        times = np.array([s for s in times if series[s] is not None])
        values = pl.Series([series[s] for s in times])
        if values.is_empty():
            out.append(None)
        elif isinstance(step, Rolling):
            out.append(getattr(values, step.statistic)())
        else:
            out.append(np.average(values, weights=0.5 ** ((t - times) / step.half_life)))
    return out


def make_history_steps(name):
    return [
        Lag(name, rows=3),
        Lag(name, ago=4),
        Diff(name, rows=3),
        Diff(name, ago=3),
        *(Rolling(name, rows=4, statistic=s) for s in ("mean", "sum", "min", "max", "std")),
        Rolling(name, over=6, statistic="std"),
        Rolling(name, over=5, ago=3),
        Rolling(name, rows=2, ago=4),
        DecayedMean(name, half_life=2.5),
        DecayedMean(name, half_life=4, ago=3),
    ]


EVERY_STEP = make_history_steps("x") + make_history_steps("y")


@pytest.mark.parametrize("delay", [None, 0, 3])
@pytest.mark.parametrize("step", EVERY_STEP, ids=repr)
def test_history_step_matches_reference_in_any_row_order(step, delay):
    rows = make_unbalanced_panel(1)
    rows = rows.with_columns(
        expected=pl.Series(compute_reference_feature(step, rows, delay), dtype=pl.Float64)
    )
    assert rows["expected"].null_count() < rows.height * 0.7

    backwards = rows.sort("g", descending=True, maintain_order=True)
    for order in (rows, backwards, rows.reverse(), rows.sample(fraction=1, shuffle=True, seed=0)):
        actual = plan_recipe([step], order, delay).transform(order).frame.to_series(-1)
        assert actual.to_list() == pytest.approx(order["expected"].to_list())


@pytest.mark.parametrize("delay", [None, 3])
@pytest.mark.parametrize("step", EVERY_STEP, ids=repr)
def test_chunked_transform_matches_single_pass_with_bounded_tail(step, delay):
    rows = make_unbalanced_panel(2).sort("t")
    steps = [step, Rolling(plan_recipe([step], rows).features[-1], rows=2)]
    recipe = plan_recipe(steps, rows, delay)
    expected, parts = recipe.transform(rows), []
    for chunk in rows.iter_slices(11):
        parts.append(recipe.transform(chunk))
        recipe = recipe.update_tail(chunk)

    assert_frame_equal(pl.concat(part.frame for part in parts), expected.frame)
    assert (np.concatenate([part.has_history for part in parts]) == expected.has_history).all()
    assert len(recipe.tail.ticks) <= 4 * 10


def test_lag_stays_within_group():
    lags = compute_feature(Lag("y", rows=1), t=[1, 2, 1, 2], g=list("AABB"), y=[3, 4, 70, 80])
    assert lags == [None, 3, None, 70]


def test_group_accepts_several_columns_and_nulls():
    rows = pl.DataFrame({"g": [None] * 8, "h": [True, False] * 4, "t": range(8), "y": range(8)})
    roles = Roles("t", "y", ("g", "h"))
    for order in (rows, rows.sort("h", "t")):
        recipe = Recipe.plan(
            [Lag("y", rows=1)], roles, None, order, TimeAxis.from_times(order["t"])
        )
        lags = recipe.transform(order).frame.sort("t")["y_lag_1"]
        assert lags.to_list() == [None, None, *range(6)]


def test_lag_counts_time_or_rows():
    assert compute_feature(Lag("y", ago=1), t=[1, 2, 4], y=[10, 20, 40]) == [None, 10, None]
    assert compute_feature(Lag("y", rows=1), t=[1, 2, 4], y=[10, 20, 40]) == [None, 10, 20]


def test_lag_tolerates_rounding_in_float_times():
    times = [k / 10 for k in range(-20, 50)]
    assert compute_feature(Lag("y", ago=0.3), t=times, y=range(70))[3:] == list(range(67))
    assert (
        compute_feature(Rolling("y", over=0.3, statistic="sum"), t=times, y=[1] * 70)[3:]
        == [3] * 67
    )


def test_lag_distinguishes_day_from_24_hours():
    def make_hourly_columns(first, last):
        times = pl.datetime_range(first, last, "1h", time_zone="Europe/Berlin", eager=True)
        return {"t": times, "y": times.dt.hour()}

    spring = make_hourly_columns(datetime(2024, 3, 30), datetime(2024, 3, 31, 9))
    assert compute_feature(Lag("y", ago="1d"), **spring)[-1] == 9
    assert compute_feature(Lag("y", ago="24h"), **spring)[-1] == 8
    autumn = make_hourly_columns(datetime(2024, 10, 27), datetime(2024, 10, 27, 23))
    assert compute_feature(Lag("y", ago="1h"), **autumn) == [None, 0, 1, 2, 2, *range(3, 23)]


def test_monthly_lag_follows_month_ends():
    ends = pl.date_range(date(2023, 1, 1), date(2024, 6, 1), "1mo", eager=True).dt.month_end()
    assert compute_feature(Lag("y", ago="1mo"), t=ends, y=range(18)) == [None, *range(17)]
    assert compute_feature(Lag("y", ago="1y"), t=ends, y=range(18))[12:] == list(range(6))
    sums = compute_feature(
        Rolling("x", over="2mo", statistic="sum"), t=ends, x=[1] * 18, y=range(18)
    )
    assert sums == [1] + [2] * 17


def test_lag_does_not_fill_missing_days():
    days = [date(2024, 7, day) for day in (3, 5, 8)]
    assert compute_feature(Lag("y", rows=1), t=days, y=[1, 2, 3]) == [None, 1, 2]
    assert compute_feature(Lag("y", ago=timedelta(days=2)), t=days, y=[1, 2, 3]) == [None, 1, None]


def test_decayed_mean_uses_elapsed_time_per_group():
    step = DecayedMean("x", half_life=1)
    means = compute_feature(step, t=[0, 0, 1, 2], g=list("ABBA"), x=[10, 10, 20, 20], y=[0] * 4)
    assert means == pytest.approx([10, 10, 16.666667, 18])


def test_decayed_mean_normalizes_weights():
    means = compute_feature(DecayedMean("y", half_life=1), t=[0, 1, 2], y=[2, 6, 100])
    assert means == pytest.approx([None, 2, 4.666667])


def test_rolling_is_exact_after_outlier_leaves_window():
    columns = {"t": range(5), "x": [1e17, 1, 2, 3, 4], "y": [0] * 5}
    assert compute_feature(Rolling("x", rows=3), **columns)[3:] == [2, 3]
    assert compute_feature(Rolling("x", rows=3, statistic="std"), **columns)[3:] == [1, 1]


def test_lag_accepts_strings_and_booleans():
    assert compute_feature(Lag("y", rows=1), t=[1, 2, 3], y=["up", "down", "up"]) == [
        None,
        "up",
        "down",
    ]
    rows = pl.DataFrame({"t": [1, 2, 3], "y": [True, False, True]})
    recipe = plan_recipe([Lag("y", rows=1)], rows).update_tail(rows[:2])
    assert recipe.transform(rows[2:].drop("y"), horizon=True).frame["y_lag_1"].to_list() == [0]


def test_null_label_clears_has_history_but_null_feature_does_not():
    rows = pl.DataFrame({"t": range(4), "x": [1, None, 3, 4], "y": [4, 6, None, 10]})
    assert plan_recipe([Lag("y", rows=1)], rows).transform(rows).has_history.tolist() == [
        0,
        1,
        1,
        0,
    ]
    assert plan_recipe([Lag("x", rows=1)], rows).transform(rows).has_history.tolist() == [
        0,
        1,
        1,
        1,
    ]


def test_duplicate_time_error_names_row():
    with pytest.raises(UpweightError, match="1 row, at t=1, g='A'"):
        compute_feature(Lag("y", rows=1), t=[1, 1, 2], g=list("AAA"), y=[5, 7, 9])


@pytest.mark.parametrize("step", [Lag("y", ago=1), Lag("y", rows=1), Rolling("y", rows=2, ago=1)])
def test_lag_shorter_than_label_delay_is_rejected(step):
    with pytest.raises(UpweightError, match="shorter than label_delay=2"):
        compute_feature(step, delay=2, t=range(5), y=range(5))


@pytest.mark.parametrize(
    "step",
    [Lag("y", ago=2), Lag("y", rows=2), Diff("y", ago=2), DecayedMean("y", half_life=1, ago=2)],
)
def test_lag_shorter_than_horizon_error_names_row(step):
    rows = pl.DataFrame({"t": range(10), "y": range(10)})
    recipe = plan_recipe([step], rows).update_tail(rows)

    assert recipe.transform(pl.DataFrame({"t": [10, 11]}), horizon=True).has_history.all()
    with pytest.raises(UpweightError, match=r"(?s)horizon.*2 rows, the first at t=12"):
        recipe.transform(pl.DataFrame({"t": range(10, 14)}), horizon=True)
    origins = np.minimum(np.arange(10.0), 7)
    with pytest.raises(UpweightError, match="1 row, at t=9"):
        plan_recipe([step], rows).transform(rows, origins, horizon=True)
    assert plan_recipe([step], rows).transform(rows, origins).frame.to_series(-1)[9] is None


def test_pending_rows_can_be_predicted_then_labelled():
    rows = pl.DataFrame({"t": range(6), "y": [0, 1, 2, 3, None, None]})
    recipe = plan_recipe([Lag("y", rows=2)], rows).update_tail(rows)
    assert recipe.transform(rows[4:], horizon=True).frame["y_lag_2"].to_list() == [2, 3]

    recipe = recipe.update_tail(rows[4:].with_columns(y=pl.Series([4, 5])))
    assert recipe.transform(pl.DataFrame({"t": [6, 7]})).frame["y_lag_2"].to_list() == [4, 5]


def test_replayed_rows_do_not_read_tail():
    rows = pl.DataFrame({"t": range(20), "y": range(20)})
    recipe = plan_recipe([Lag("y", rows=2)], rows).update_tail(rows)
    new = pl.DataFrame({"t": [0, 1, 2, 19, 20], "y": [0, 1, 2, 19, None]})
    assert recipe.transform(new[[0, 1, 2, 4]]).frame["y_lag_2"].to_list() == [None, None, 0, 18]
    with pytest.raises(UpweightError, match="at t=19"):
        recipe.update_tail(new[3:])


def test_log_error_names_invalid_row():
    rows = pl.DataFrame({"t": range(4), "g": "A", "y": [1, 0, 2, 3]})
    with pytest.raises(UpweightError, match="at t=2, g='A', y_lag_1=0"):
        plan_recipe([Lag("y", rows=1), Log("y_lag_1")], rows).transform(rows)


def test_large_panel_lags_and_means_match_polars():
    rng = np.random.default_rng(0)
    size = 250_000
    rows = pl.DataFrame({"t": range(size), "g": rng.integers(0, 900, size), "y": rng.random(size)})
    expected = rows.with_columns(
        **{f"y_lag_{k}": pl.col("y").shift(k).over("g") for k in (1, 2, 280)},
        y_mean_28=pl.col("y").shift().rolling_mean(28).over("g"),
    )
    recipe = plan_recipe([Lag("y", rows=[1, 2, 280]), Rolling("y", rows=28)], rows)
    assert_frame_equal(recipe.transform(rows).frame, expected)
