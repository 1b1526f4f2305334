"""Under `label_time`, a label counts from its own arrival, in fits, updates and backtests."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from invariants import save_and_load
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from tables import (
    assert_close,
    convert_to_dates,
    ignore_data_warnings,
    make_drifting_data,
    make_scenario,
    solve_least_squares,
)

import upweight as uw

TIME, KNOWN_AT = pl.col("t"), pl.col("known_at")
WORKFLOW = uw.Workflow("t", "y", label_time="known_at")
CASES = {
    "series": ("auto", 0, set(), "linear"),
    "panel": ("auto", 0, {"groups", "category", "missing", "null labels", "intervals"}, "linear"),
    "per group": (25, 0, {"groups", "per_group", "ties", "frequency", "delay"}, "linear"),
    "classes": ("auto", 3, {"groups", "every", "irregular"}, "linear"),
    "estimator": (25, 0, {"groups", "every"}, Ridge()),
}


@pytest.fixture(autouse=True)
def _ignore_data_warnings():
    with ignore_data_warnings():
        yield


def add_label_times(data, max_delay=12):
    delays = np.random.default_rng(0).integers(0, max_delay, data.height)
    return data.with_columns(known_at=TIME + delays)


def make_case(name):
    decay, classes, traits, model = CASES[name]
    case = make_scenario(1, decay, classes, traits, model=model)
    workflow = replace(case.workflow, label_time="known_at")
    return replace(case, data=add_label_times(case.data), workflow=workflow)


def select_known(case, origin):
    return case.get_known_rows(origin).filter(origin >= KNOWN_AT)


def test_label_time_hides_each_label_until_it_arrives():
    rng, times = np.random.default_rng(0), np.arange(600)
    columns = {"known_at": times + rng.integers(1, 60, 600), "y": rng.normal(size=600).cumsum()}
    frame = pl.DataFrame({"t": times} | columns)
    altered = frame.with_columns(pl.col("y") + 1000 * (KNOWN_AT > 400))
    expected, actual = (
        uw.backtest(WORKFLOW, rows, start=300).predictions["prediction"]
        for rows in (frame, altered)
    )

    assert_allclose(actual[:101], expected[:101])
    assert not np.allclose(actual[101:], expected[101:])


def test_explicit_decay_weights_known_labels_by_row_time():
    data = add_label_times(make_drifting_data(), 40)
    result = uw.backtest(replace(WORKFLOW, decay=20), data, start=150)

    for origin, actual in result.predictions.select("t", "prediction").rows():
        known = data.filter(origin > TIME, origin >= KNOWN_AT)
        weights = 2 ** (known["t"].to_numpy() / 20)
        coefficients = solve_least_squares(known.select("x0", "x1"), known["y"], weights)
        assert actual == pytest.approx(coefficients @ [1, *data.select("x0", "x1").row(origin)])


@pytest.mark.parametrize("name", CASES)
def test_backtest_equals_fit_without_label_time_on_known_rows(name):
    case = make_case(name)
    predictions, workflow = case.run_backtest(), replace(case.workflow, label_time=None)

    for time in predictions["t"].unique(maintain_order=True)[::7]:
        fit = workflow.fit(select_known(case, case.get_origin(time)).drop("known_at"))
        expected = fit.predict(case.data.filter(t=time), level=case.level).select(cs.float())
        assert_close(predictions.filter(t=time).select(expected.columns), expected, 1e-7)


@pytest.mark.parametrize("name", CASES)
def test_streamed_backtest_equals_in_memory(name):
    case = make_case(name)
    expected, actual = (
        uw.backtest(case.workflow, case.data, case.start, case.every, case.level, chunk_rows=size)
        for size in (None, case.data.height // 7)
    )

    assert_close(actual.predictions, expected.predictions, 1e-7)
    assert_close(actual.scores(), expected.scores(), 1e-7)


@pytest.mark.parametrize("name", CASES)
def test_updates_by_arrival_equal_refit(name):
    case = make_case(name)
    data, origins = case.data.with_row_index(), range(case.start, case.start + 15, 3)
    parts = [data.filter(origin > TIME, origin >= KNOWN_AT) for origin in origins]
    fit = case.workflow.fit(parts[0].drop("index"), chunk_rows=parts[0].height // 3)
    for index, known in enumerate(parts[1:]):
        arrived = known.join(parts[index], "index", "anti").drop("index")
        fit = (save_and_load(fit) if index % 2 else fit).update(
            arrived, chunk_rows=(None, 5)[index == 2]
        )

    new, expected = case.data.filter(origins[-1] <= TIME), case.workflow.fit(known.drop("index"))
    assert_close(
        *(each.predict(new.drop("known_at"), case.level) for each in (fit, expected)), 1e-7
    )
    with pytest.raises(uw.DataError, match=r"(?s)'known_at' is no later.*twice"):
        fit.update(arrived)


def test_constant_label_time_equals_label_delay_under_explicit_decay():
    data = make_drifting_data()
    expected = uw.backtest(uw.Workflow("t", "y", decay=20, label_delay=5), data)
    actual = uw.backtest(replace(WORKFLOW, decay=20), data.with_columns(known_at=TIME + 5))

    assert_close(actual.predictions, expected.predictions)
    assert_close(actual.scores().drop("mase"), expected.scores().drop("mase"))
    assert_close(actual.coefficients()[:, :3], expected.coefficients()[:, :3])


@pytest.mark.parametrize("options", [{"model": "trees"}, {"model": "blend"}, {"decay": 9}], ids=str)
def test_pending_labels_change_no_prediction_or_baseline(options):
    case = make_case("panel")
    altered = case.data.with_columns(pl.col("y") + 1000 * (KNOWN_AT > 90))
    workflow, results = replace(case.workflow, **options), []
    for data in case.data, altered:
        results.append(uw.backtest(workflow, data, start=80))

    is_earlier = results[0].predictions["t"].to_numpy() <= 90
    for values in (
        [result.predictions["prediction"].to_numpy() for result in results],
        [result.scored.baselines["last value"] for result in results],
    ):
        assert_allclose(values[0][is_earlier], values[1][is_earlier])
        assert not np.allclose(*values)


def test_last_value_is_mean_of_latest_known_labels():
    case = make_case("per group")
    result = uw.backtest(case.workflow, case.data, case.start)

    mean = (pl.col("y") * pl.col("frequency")).sum() / pl.col("frequency").sum()
    for index, (time, store) in list(enumerate(result.predictions["t", "store"].rows()))[::5]:
        known = select_known(case, time)
        known = known.filter(store=store) if store in known["store"] else known
        expected = known.filter(TIME.max() == TIME).select(mean).item()
        assert result.scored.baselines["last value"][index] == pytest.approx(expected)
    with pytest.raises(uw.ParameterError, match=r"'drift'.*label_time"):
        result.scores(baselines="drift")


def test_evaluate_omits_labels_pending_at_first_test_row():
    data = add_label_times(make_drifting_data())
    train, test = data[:150], data[150:]
    expected = WORKFLOW.fit(train.filter(KNOWN_AT <= 150)).predict(test)

    assert_allclose(
        uw.evaluate(WORKFLOW, train, test).predictions["prediction"], expected["prediction"]
    )


def test_label_time_may_be_finer_than_time_and_null_without_label():
    data = add_label_times(make_drifting_data()).with_columns(y=pl.when(TIME % 9 > 0).then("y"))
    dated = convert_to_dates(data).with_columns(
        known_at=pl.when(pl.col("y").is_not_null()).then(
            datetime(2024, 1, 1) + pl.duration(days=KNOWN_AT, hours=9)
        )
    )
    expected = uw.backtest(WORKFLOW, data.with_columns(KNOWN_AT + 1)).predictions["prediction"]

    for frame in dated, dated.to_pandas():
        assert_allclose(uw.backtest(WORKFLOW, frame).predictions["prediction"], expected, 1e-7)


@pytest.mark.parametrize(
    ("known_at", "pattern"),
    [
        (
            pl.when(TIME.is_in([7, 30])).then(TIME - 1).otherwise(TIME),
            "before 't' in 2 rows.*row 169 ",
        ),
        (pl.when(TIME != 7).then(TIME), "missing where 'y' has a label, in 1 row.*row 192 "),
        (TIME.cast(pl.String), "'known_at' has the type String"),
    ],
)
def test_invalid_label_time_names_rows(known_at, pattern):
    data = make_drifting_data().with_columns(known_at=known_at).reverse()

    for run in WORKFLOW.fit, lambda rows: uw.backtest(WORKFLOW, rows):
        with pytest.raises(uw.UpweightError, match=f"(?s){pattern}"):
            run(data)


def test_label_time_is_no_feature_and_rejects_lags_of_target():
    data = add_label_times(make_drifting_data())

    assert WORKFLOW.fit(data).coefficients()["term"].to_list() == ["(Intercept)", "x0", "x1"]
    with pytest.raises(uw.ColumnError, match="the label time"):
        replace(WORKFLOW, features=["known_at"]).fit(data)
    with pytest.raises(uw.ParameterError, match="may not have arrived"):
        replace(WORKFLOW, steps=[uw.steps.Lag("y", rows=1)]).fit(data)
