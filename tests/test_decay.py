"""The four decays, as weights on any kind of time."""

import math
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import upweight as uw

AGES = np.array([7, 0, 30, 7, 1, 10, 400])
FORMULAS = {
    "half-life": (lambda unit: 10 * unit, 0.5 ** (AGES / 10)),
    "base": (lambda unit: uw.Exponential(base=0.9, per=2 * unit), 0.9 ** (AGES / 2)),
    "power": (lambda unit: uw.PowerDecay(power=1.5, scale=4 * unit), (1 + AGES / 4) ** -1.5),
    "linear": (lambda unit: uw.LinearDecay(zero_at=30 * unit), np.maximum(1 - AGES / 30, 0)),
    "window": (lambda unit: uw.Window(10 * unit), AGES < 10),
    "none": (lambda unit: None, np.ones(len(AGES))),
}
DAY = timedelta(days=1)
DATETIMES = [datetime(2024, 4, 3) - int(age) * DAY for age in AGES]
TIMES = {
    "list of numbers": ((500 - AGES).tolist(), 1),
    "floats": (1.5 - AGES / 4, 0.25),
    "unsigned": (pl.Series(500 - AGES, dtype=pl.UInt16), 1),
    "epoch nanoseconds": (1_700_000_000_000_000_001 - AGES, 1),
    "list of dates": ([value.date() for value in DATETIMES], DAY),
    "numpy days": (np.array(DATETIMES, "datetime64[D]"), DAY),
    "numpy seconds": (np.array(DATETIMES, "datetime64[s]"), DAY),
    "polars ms": (pl.Series(DATETIMES, dtype=pl.Datetime("ms")), DAY),
    "polars zoned": (pl.Series(DATETIMES).cast(pl.Datetime("ns", "Europe/Berlin")), DAY),
    "pandas series": (pd.Series(DATETIMES), DAY),
    "pandas zoned index": (pd.DatetimeIndex(DATETIMES, tz="UTC").tz_convert("Asia/Tokyo"), DAY),
}


@pytest.mark.parametrize("kind", TIMES)
@pytest.mark.parametrize("name", FORMULAS)
def test_weights_match_formula_for_each_time_type(name, kind):
    (create_decay, expected), (times, unit) = FORMULAS[name], TIMES[kind]
    actual = uw.weights(times, create_decay(unit))

    assert actual.dtype == np.float64
    assert_allclose(actual, expected, rtol=1e-12)


def test_weights_are_one_from_now_on():
    assert_allclose(uw.weights([0, 10, 20, 30], 10, now=20), [0.25, 0.5, 1, 1])
    assert_allclose(uw.weights([date(2015, 12, 31)], "1d", now="2016-01-02"), [0.25])


def test_weights_use_elapsed_time_across_clock_change():
    mornings = pl.Series([datetime(2024, 3, 30, 9), datetime(2024, 3, 31, 9)])

    actual = uw.weights(mornings.dt.replace_time_zone("Europe/Berlin"), "1d")
    assert_allclose(actual, [0.5 ** (23 / 24), 1])


@pytest.mark.parametrize(("text", "days"), [("1mo", 30.4375), ("1y", 365.25), ("1w12h", 7.5)])
def test_calendar_units_have_fixed_lengths(text, days):
    times = [datetime(2024, 2, 1), datetime(2024, 2, 1) + days * DAY]

    assert_allclose(uw.weights(times, text), [0.5, 1])


def test_weights_are_anchored_at_latest_time():
    assert uw.weights([1, 2, 3], 1).tolist() == [0.25, 0.5, 1]
    assert_allclose(uw.weights([1, 2, 3, 4], 1), [0.125, 0.25, 0.5, 1])
    assert uw.weights([1, 2, 3], uw.Window(2)).tolist() == [0, 1, 1]
    assert uw.weights([1, 2, 3, 4], uw.Window(2)).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "decay", [uw.Exponential(base=0.8, per=3), uw.PowerDecay(2.5, 7), uw.LinearDecay(40)]
)
def test_weight_at_half_life_is_one_half(decay):
    assert uw.weights([0, decay.half_life], decay)[0] == pytest.approx(0.5)


def test_half_life_has_type_of_duration():
    assert uw.Exponential(half_life="90d").half_life == timedelta(days=90)
    assert uw.Exponential(base=0.8, per="1d").half_life / DAY == pytest.approx(3.1062837195)
    assert uw.Exponential(base=1, per="1d").half_life == math.inf


@pytest.mark.parametrize("name", [name for name in FORMULAS if name not in ("none", "half-life")])
def test_effective_size_matches_kish_formula(name):
    create_decay, weights = FORMULAS[name]
    expected = weights.sum() ** 2 / (weights**2).sum()

    assert create_decay(1).effective_size(-AGES) == pytest.approx(expected)


def test_effective_size_survives_underflow():
    assert uw.Exponential(1).effective_size([1, 2, 3], now=5000) == pytest.approx(7 / 3)


def test_weights_of_no_times_are_empty():
    assert uw.weights([], 10).shape == (0,)
