"""`aggregate=` gives the results of a table that was aggregated beforehand."""

from collections import defaultdict
from datetime import date, datetime, timedelta
from itertools import pairwise
from statistics import fmean

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import upweight as uw

MONDAY = datetime(2024, 1, 1)
REDUCERS = {"sum": sum, "mean": fmean, "last": lambda values: values[-1]}


@pytest.fixture(scope="module")
def transactions():
    """Twenty weeks of a busy store, and of a quiet one that opens late and has empty days."""
    rng, rows = np.random.default_rng(0), []
    for day in range(140):
        rows += [(MONDAY + timedelta(day, hours=hour), "busy") for hour in (9, 13, 17)]
        if day >= 14 and day % 5 in (0, 1):
            rows.append((MONDAY + timedelta(day, hours=11), "quiet"))
    frame = pl.DataFrame(rows, ["t", "g"], orient="row").sort("t")
    return frame.with_columns(y=rng.uniform(5, 15, len(rows)), price=rng.uniform(1, 2, len(rows)))


def compute_reference_table(transactions, aggregate, day_count):
    """Aggregate with plain Python, adding zeros for the empty steps of a sum."""
    buckets, rows = defaultdict(list), []
    for time, name, y, price in transactions.iter_rows():
        buckets[name, (time - MONDAY).days // day_count].append((y, price))
    for name in ("busy", "quiet"):
        price = None
        for index in range(140 // day_count):
            time = MONDAY + timedelta(index * day_count)
            if bucket := buckets.get((name, index)):
                values, prices = zip(*bucket, strict=True)
                rows.append((time, name, REDUCERS[aggregate](values), price := fmean(prices)))
            elif aggregate == "sum" and price is not None:
                rows.append((time, name, 0.0, price))
    return pl.DataFrame(rows, transactions.schema, orient="row")


def make_forecaster(**options):
    return uw.Forecaster("t", "y", group="g", horizon=3, season=None, features="price", **options)


def predict(fit):
    return fit.predict(fit.future().with_columns(price=1.5), level=0.8)


@pytest.mark.parametrize("aggregate", REDUCERS)
@pytest.mark.parametrize("day_count", [1, 7])
def test_fit_and_backtest_match_preaggregated_table(transactions, aggregate, day_count):
    reference = compute_reference_table(transactions, aggregate, day_count)
    shuffled = transactions.sample(fraction=1, shuffle=True, seed=0)
    forecaster = make_forecaster(step=timedelta(day_count), aggregate=aggregate)
    fit = forecaster.fit(shuffled)
    assert_frame_equal(predict(fit), predict(make_forecaster().fit(reference)))
    assert_frame_equal(
        pl.from_pandas(uw.backtest(forecaster, shuffled.to_pandas()).predictions),
        uw.backtest(make_forecaster(), reference).predictions,
        check_row_order=False,
    )
    expected = reference.filter(pl.col("t") >= MONDAY + timedelta(140 - 2 * day_count))
    for data in (None, shuffled):
        assert_frame_equal(fit.get_history(2, data), expected.drop("price"), check_row_order=False)


@pytest.mark.parametrize("aggregate", REDUCERS)
@pytest.mark.parametrize("step", ["1d", "1w"])
def test_updates_that_split_steps_equal_refit(transactions, aggregate, step, tmp_path):
    forecaster = make_forecaster(step=step, aggregate=aggregate)
    cutoffs = [MONDAY + timedelta(days) for days in (72.5, 72.6, 74.4, 99, 140)]
    fit = forecaster.fit(transactions.filter(pl.col("t") < cutoffs[0]))
    for start, end in pairwise(cutoffs):
        fit.save(tmp_path / "sales.fit")
        fit = uw.load(tmp_path / "sales.fit")
        fit = fit.update(transactions.filter(pl.col("t").is_between(start, end, "left")))
    assert_frame_equal(predict(fit), predict(forecaster.fit(transactions)))


def test_update_rejects_group_column_of_another_type(transactions):
    fit = make_forecaster(step="1d", aggregate="sum").fit(transactions[:-3])
    with pytest.raises(uw.UpweightError, match="'g' was String"):
        fit.update(transactions[-3:].with_columns(g=1))


def test_incomplete_first_and_last_steps_are_left_out_and_reported():
    days = pl.date_range(date(2024, 1, 4), date(2024, 6, 5), eager=True)  # Thursday to Wednesday
    rows = pl.DataFrame({"t": days, "y": 10})
    forecaster = uw.Forecaster("t", "y", horizon=2, step="1w", aggregate="sum")
    fit = forecaster.fit(rows)
    assert fit.predict().rows() == [(date(2024, 6, 3), 70), (date(2024, 6, 10), 70)]
    for text in str(fit), str(uw.backtest(forecaster, rows)):
        assert "the first step (4 rows)" in text
        assert "the last step (3 rows)" in text
    with pytest.raises(uw.DataError, match=r"(?s)count twice.*2024-06-05"):
        fit.update(rows[-1])


@pytest.mark.parametrize(
    ("times", "step", "expected"),
    [
        (pl.date_range(date(2021, 1, 1), date(2023, 2, 28), eager=True), "1mo", date(2023, 3, 1)),
        (
            pl.date_range(date(2019, 1, 1), date(2023, 12, 1), "1mo", eager=True),
            "1q",
            date(2024, 1, 1),
        ),
        (pl.Series(range(100)), 10, 100),
        (pl.Series(np.arange(100) / 10), 0.5, 10.0),
        (pl.date_range(date(2024, 1, 1), date(2024, 1, 31), eager=True), None, date(2024, 2, 1)),
    ],
)
def test_steps_are_labelled_by_their_start(times, step, expected):
    rows = pl.DataFrame({"t": pl.concat([times, times]), "y": 2.0})
    fit = uw.Forecaster("t", "y", horizon=1, step=step, aggregate="mean").fit(rows)
    assert fit.predict().rows() == [(expected, 2.0)]


def test_days_follow_local_time_across_dst():
    hours = pl.datetime_range(
        date(2024, 3, 1),
        date(2024, 4, 3),
        "1h",
        closed="left",
        time_zone="Europe/Berlin",
        eager=True,
    )
    forecaster = uw.Forecaster("t", "y", horizon=4, step="1d", aggregate="sum")
    history = forecaster.fit(pl.DataFrame({"t": hours, "y": 1})).get_history(4)
    assert history["y"].to_list() == [24, 23, 24, 24]
    assert history["t"].dt.hour().to_list() == [0] * 4


def test_step_with_only_null_targets_is_unknown_not_zero():
    rows = pl.DataFrame({"t": [0, 1, 1, 2, 4, 5, 6], "y": [1, 2, None, None, 4, 5, None]})
    fit = uw.Forecaster("t", "y", horizon=9, step=1, aggregate="sum").fit(rows)
    assert fit.history.rows() == [(0, 1), (1, 2), (3, 0), (4, 4), (5, 5)]
    assert fit.summary()["rows_left_out"] == 3


def test_category_takes_latest_value_of_its_step():
    display = np.random.default_rng(0).choice(["end", "none"], 100)
    rows = pl.DataFrame({"t": range(100), "display": display, "y": np.sin(np.arange(100))})
    reference = rows[1::2].with_columns(pl.col("t") - 1)
    options = {"horizon": 1, "features": "display", "season": None}
    future = pl.DataFrame({"t": [100], "display": ["end"]})
    forecaster = uw.Forecaster("t", "y", step=2, aggregate="last", **options)
    assert_frame_equal(
        forecaster.fit(rows.cast({"display": pl.Categorical})[:51])
        .update(rows[51:])
        .predict(future),
        uw.Forecaster("t", "y", **options).fit(reference).predict(future),
    )


def test_errors_recommend_only_options_that_were_not_given():
    seconds = np.sort(np.random.default_rng(0).integers(0, 10**7, 200)).tolist()
    rows = pl.DataFrame({"t": [MONDAY + timedelta(seconds=s) for s in seconds], "y": 1.0})
    for options, given, advised in [
        ({"step": "1d"}, "step=", "aggregate="),
        ({"aggregate": "sum"}, "aggregate=", "step="),
    ]:
        with pytest.raises(uw.DataError, match=advised) as caught:
            uw.Forecaster("t", "y", horizon=1, **options).fit(rows)
        assert given not in str(caught.value)
    with pytest.raises(uw.ParameterError, match="whole number of days"):
        uw.Forecaster("t", "y", horizon=1, step="1h", aggregate="sum").fit(
            rows.cast({"t": pl.Date})
        )


def test_fit_on_single_step_is_rejected():
    rows = pl.DataFrame({"t": [0, 1, 2], "y": 1.0})
    with pytest.raises(uw.DataError, match="all in one step"):
        uw.Forecaster("t", "y", horizon=1, step=10, aggregate="sum").fit(rows)
