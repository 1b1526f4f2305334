"""Groups that report late train a model as if they had been on time."""

from unittest import mock

import numpy as np
import polars as pl
import pytest
from invariants import save_and_load
from tables import assert_close

import upweight as uw
from upweight.pipeline import open_rows
from upweight.pipeline.learner import Learner

TIME, IS_LATE = pl.col("t"), pl.col("g") >= 10
WORKFLOW = uw.Workflow("t", "y", group="g")


def make_panel(time_count):
    """Twenty groups, each with its own random walk."""
    rng, shape = np.random.default_rng(0), (time_count, 20)
    x, (times, groups) = rng.normal(size=shape), np.indices(shape)
    y = (
        x
        + 0.3 * (rng.normal(size=shape) + rng.normal(size=shape).cumsum(0))
        + 5 * rng.normal(size=20)
    )
    return pl.DataFrame({"t": times.ravel(), "g": groups.ravel(), "x": x.ravel(), "y": y.ravel()})


def assert_equals_refit(fit, data, new, workflow=WORKFLOW):
    assert_close(fit.predict(new, 0.9), workflow.fit(data).predict(new, 0.9), 1e-7)


def test_late_reporting_groups_predict_as_after_refit():
    panel = make_panel(251)
    fit = WORKFLOW.fit(panel.filter(TIME < 200))
    for day in range(200, 250):
        fit = fit.update(panel.filter(~IS_LATE, t=day)).update(panel.filter(IS_LATE, t=day))

    assert_equals_refit(fit, panel.filter(TIME < 250), panel.filter(t=250))


@pytest.mark.parametrize(
    "options",
    [{}, {"decay": 9}, {"decay": uw.Window(20)}, {"steps": [uw.steps.Lag("y", rows=1)]}],
    ids=str,
)
@pytest.mark.parametrize("chunk_rows", [None, 30])
def test_groups_several_timestamps_behind_equal_refit(options, chunk_rows):
    panel, workflow = make_panel(61), uw.Workflow("t", "y", group="g", **options)
    data, report_day = panel.filter(TIME < 60), TIME + 4 * IS_LATE
    fit = workflow.fit(data.filter(report_day < 54), chunk_rows=chunk_rows and 10 * chunk_rows)
    for day in range(54, 64, 2):
        rows = data.filter(report_day.is_in([day, day + 1]))
        fit = (save_and_load(fit) if day % 4 == 0 else fit).update(rows, chunk_rows=chunk_rows)

    assert_equals_refit(fit, data, panel.filter(t=60), workflow)


def test_new_group_and_more_rows_at_last_timestamp_equal_refit():
    panel = make_panel(51)
    data = panel.filter(TIME < 50, (pl.col("g") > 0) | (TIME == 49))
    fit = WORKFLOW.fit(data.filter(TIME < 49)).update(data.filter(pl.col("g") > 0, t=49))
    extra = data.tail(3).with_columns(pl.col("y") + 1)
    fit = fit.update(data.filter(g=0)).update(extra, same_time=True)

    assert_equals_refit(fit, pl.concat([data, extra]), panel.filter(t=50))


def test_silent_group_bounds_open_rows_and_replays_each_row_once():
    panel = make_panel(140)
    data = panel.filter(TIME < 139, (pl.col("g") > 0) | (TIME < 20))
    with mock.patch.multiple(open_rows, OPEN_TIME_COUNT=4, OPEN_ROW_COUNT=10):
        fit = WORKFLOW.fit(data.filter(TIME < 40))
        with mock.patch.object(Learner, "train", autospec=True, side_effect=Learner.train) as train:
            for day in range(40, 139):
                fit = fit.update(data.filter(t=day))
                assert sum(map(len, fit.open_rows.parts)) <= 2 * 4 * 19
        assert sum(len(call.args[1]) for call in train.call_args_list) <= 2 * 99 * 19
        late = panel.filter(TIME.is_between(136, 138), g=0)

        assert_equals_refit(fit.update(late), pl.concat([data, late]), panel.filter(t=139))


def test_rows_older_than_checkpoint_are_exact_under_explicit_decay():
    panel, workflow = make_panel(200), uw.Workflow("t", "y", group="g", decay=50)
    is_backfill = (pl.col("g") == 3) & (TIME > 5)
    fit = save_and_load(workflow.fit(panel.filter(~is_backfill))).update(panel.filter(is_backfill))

    assert_close(fit.predict(panel[-20:]), workflow.fit(panel).predict(panel[-20:]))


def test_late_update_aligns_compatible_dtypes_and_rejects_others():
    panel = make_panel(31).with_columns(
        kind=pl.when(pl.col("x") > 0).then(pl.lit("a")).otherwise(pl.lit("b"))
    )
    data, is_last = panel.filter(TIME < 30), IS_LATE & (TIME == 29)
    fit = WORKFLOW.fit(data.filter(~is_last).cast({"kind": pl.Enum(["a", "b"])}))
    late = data.filter(is_last)

    actual = fit.update(
        late.cast({"kind": pl.Enum(["b", "a", "c"]), "g": pl.Int8, "t": pl.Float64})
    )
    assert_equals_refit(actual, data, panel.filter(t=30))
    with pytest.raises(uw.ColumnError, match="'kind'"):
        fit.update(late.with_columns(kind=1.5))
