"""The output and the validation of each step."""

import json
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal

import upweight as uw
from upweight.steps import (
    PCA,
    Calendar,
    Columns,
    Diff,
    DropConstant,
    Holidays,
    Lag,
    Log,
    Normalize,
    Rolling,
    Seasonal,
    Step,
)

REFERENCE = Path(__file__).parents[1] / "reference"
SMALL = pl.read_csv(REFERENCE / "weights_small.csv")
EXPECTED = json.loads((REFERENCE / "weights_small_expected.json").read_text())["preprocessing"]
DAYS = pl.DataFrame(
    {
        "t": pl.date_range(date(2024, 1, 1), date(2024, 12, 31), eager=True),
        "x": np.arange(366.0) % 11,
        "word": "a",
        "y": np.arange(366.0),
    }
)


def compute_features(rows, *steps, **options):
    workflow = uw.Workflow(time="t", target="y", steps=steps, **options)
    return uw.steps.preview(workflow, rows).drop("t")


def apply_to_times(times, step):
    return compute_features(pl.DataFrame({"t": times}).with_columns(y=0.5), step)


def find_flagged_days(step, column):
    return (
        DAYS.filter(compute_features(DAYS, step)[column] == 1)["t"].dt.strftime("%m-%d").to_list()
    )


@pytest.mark.parametrize(
    ("key", "weights"),
    [
        ("unweighted", {}),
        ("importance", {"importance": "w_importance"}),
        ("rows_repeated", {"frequency": "w_frequency"}),
    ],
)
def test_normalize_and_pca_match_r(key, weights):
    expected, names = EXPECTED[key], ["x1", "x2", "x3"]
    mean, sd = (np.array(list(expected[part].values())) for part in ("mean", "sd"))
    scaled = compute_features(SMALL, Normalize(), features=names, **weights).to_numpy()
    np.testing.assert_allclose(scaled, (SMALL[names].to_numpy() - mean) / sd, atol=1e-8)

    scores = compute_features(SMALL, Normalize(), PCA(), features=names, **weights).to_numpy()
    expected_scores = scaled @ np.array(expected["pca_after_normalize"]["loadings"])
    np.testing.assert_allclose(
        scores * np.sign(scores[0] * expected_scores[0]), expected_scores, atol=1e-8
    )


def test_pca_retains_fewest_components_for_variance():
    from sklearn.decomposition import PCA as ReferencePCA

    names = ["x1", "x2", "x3"]
    for fraction in (0.5, 0.9, 0.99):
        actual = compute_features(SMALL, PCA(variance=fraction), features=names).to_numpy()
        np.testing.assert_allclose(
            actual, ReferencePCA(fraction).fit_transform(SMALL[names]), atol=1e-8
        )
    assert compute_features(SMALL, PCA(components=2), features=names).columns == ["PC1", "PC2"]


def test_drop_constant_retains_small_variation_at_large_offset():
    rows = DAYS.with_columns(tenth=0.1, far=1e9 + pl.col("x") / 1e3)
    assert compute_features(rows, DropConstant()).columns == ["x", "word", "far"]
    assert compute_features(rows, Normalize())["tenth"].abs().max() < 1e-12


@pytest.mark.parametrize("names", [["same"], ["x1", "same"], ["x1", "same", "x2"]])
def test_preview_matches_fit_features(names):
    rows = SMALL.with_columns(same=1)
    steps = [DropConstant(), Normalize(), PCA(components=len(names))]
    workflow = uw.Workflow(time="t", target="y", features=names, steps=steps, decay=None)
    preview = uw.steps.preview(workflow, rows)

    assert preview.width == len(names)
    assert_frame_equal(preview, workflow.fit(rows).features(rows))


def test_calendar_uses_local_time():
    times = pl.Series([datetime(2023, 12, 31, 23, 30)]).dt.replace_time_zone("America/Chicago")
    assert apply_to_times(times, Calendar()).row(0) == ("Sun", "Dec", "23")
    parts = ["year", "quarter", "week", "day", "day_of_year", "minute", "weekend", "month_end"]
    assert apply_to_times(times, Calendar(parts)).row(0) == (
        2023,
        "Q4",
        "52",
        "31",
        365,
        "30",
        1,
        1,
    )


def test_holidays_flags_whole_day():
    times = [datetime(2024, 12, 25), datetime(2024, 12, 25, 15), datetime(2024, 12, 26)]
    actual = apply_to_times(times, Holidays("US", only="christmas day"))
    assert actual["holiday_christmas_day"].to_list() == [1, 1, 0]


def test_holidays_accepts_country_region_and_custom_dates():
    assert "11-28" in find_flagged_days(Holidays("United States"), "holiday")
    assert {*find_flagged_days(Holidays("DE-BY"), "holiday")} - {
        *find_flagged_days(Holidays("de"), "holiday")
    } >= {"01-06"}
    assert find_flagged_days(Holidays("US", only="each"), "holiday_labor_day") == ["09-02"]
    custom = Holidays(dates={"Big sale": [date(2024, 3, 4), "2023-01-05", "02-29"]})
    assert find_flagged_days(custom, "holiday_big_sale") == ["02-29", "03-04"]


def test_holidays_flags_substitute_day_only_if_observed():
    days = [date(2021, 12, 31), date(2022, 1, 1)]
    assert apply_to_times(days, Holidays("US"))["holiday"].to_list() == [0, 1]
    moved = apply_to_times(days, Holidays("US", only="New Year's Day", observed=True))
    assert moved.to_series().to_list() == [1, 1]


def test_seasonal_uses_local_time():
    actual = apply_to_times([0, 1, 2, 5], Seasonal(4, order=1))
    assert actual.rows() == [(0, 1), (1, 0), (0, -1), (1, 0)]
    mornings = pl.Series([datetime(2024, 1, 1, 6), datetime(2024, 7, 1, 6)])
    actual = apply_to_times(mornings.dt.replace_time_zone("Europe/Berlin"), Seasonal("1d", order=1))
    assert actual.rows() == [(1, 0), (1, 0)]


def test_selector_includes_earlier_outputs():
    actual = compute_features(DAYS, Lag("y", rows=[1, 2]), Log(cs.contains("lag"), offset=1))
    assert actual.columns == ["x", "word", "log_y_lag_1", "log_y_lag_2"]
    assert actual["log_y_lag_2"][5] == pytest.approx(np.log(4))


def test_output_never_overwrites_input_column():
    rows = DAYS.with_columns(y_lag_1=-1, PC1=-2)
    actual = compute_features(rows, Lag("y", rows=1), PCA("x"))
    assert actual.columns == ["word", "y_lag_1", "PC1", "y_lag_1_", "PC_1"]
    assert actual.row(3)[1:4] == (-1, -2, 2)


@dataclass(frozen=True, repr=False)
class Expression(Step):
    columns: Columns
    expression: object

    def apply(self, rows):
        return rows.select(output=self.expression)


@dataclass(frozen=True, repr=False)
class Center(Step):
    columns: Columns
    means: tuple = ()

    def learn(self, rows, frequency):
        means = np.average(rows.select(self.names), axis=0, weights=frequency)
        return self.changed(means=tuple(means))

    def apply(self, rows):
        return rows.select(pl.col(n) - m for n, m in zip(self.names, self.means, strict=True))


def test_user_step_frequency_weights_equal_repeated_rows():
    options = {"features": ["x1", "x2"]}
    steps = Center("x1"), Expression("x1", pl.col("x1") ** 2), Normalize()
    repeats = np.repeat(np.arange(SMALL.height), SMALL["w_frequency"])
    weighted = compute_features(SMALL, *steps, frequency="w_frequency", **options)
    assert_frame_equal(weighted[repeats], compute_features(SMALL[repeats], *steps, **options))
    assert not weighted.equals(compute_features(SMALL, *steps, **options))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda: [Log("y")], "own row's target"),
        (lambda: [Normalize(["x", "y"])], "own row's target"),
        (lambda: [Expression("y", pl.col("y") * 2)], "own row's target"),
        (lambda: [Expression("x", pl.col("y") * 2)], "own row's target"),
        (lambda: [Lag("y", rows=1), Expression("y_lag_1", pl.last().shift(-1))], "other rows"),
        (lambda: [Expression("x", pl.col("x") - pl.col("x").mean())], "other rows"),
        (lambda: [Expression("x", pl.col("x").head(2))], "given 366 rows, and returned 2"),
        (lambda: [Lag("y", rows=0)], "the row itself"),
        (lambda: [Lag("y", ago="0d")], "not a positive"),
        (lambda: [Lag("y")], "exactly one of"),
        (lambda: [Lag("y", ago=7)], '"7d"'),
        (lambda: [Lag("Y", rows=1)], "Did you mean 'y'"),
        (lambda: [Lag("y", rows=1.5)], "whole number"),
        (lambda: [Diff("word", rows=1)], "needs numbers"),
        (lambda: [Rolling("x", rows=3, statistic="average")], "Choose from 'mean'"),
        (lambda: [Log("x")], "34 rows, the first at t=2024-01-01, x=0"),
        (lambda: [Log(cs.starts_with("z"))], "selects no column"),
        (lambda: [Log([])], "selects no column"),
        (lambda: [Log(pl.col("x") + 1)], "an expression"),
        (lambda: [PCA(variance=95)], "expected a fraction"),
        (lambda: [PCA(components=2)], "only 1 column"),
        (lambda: [Calendar("dow")], "Choose from 'weekday'"),
        (lambda: [Holidays("Germny")], "Did you mean 'Germany'"),
        (lambda: [Holidays("US-XX")], "not a region"),
        (lambda: [Holidays("US", only="Thanksgiving")], "Did you mean 'Thanksgiving Day'"),
        (lambda: [Holidays(dates=["31/12/2024"])], "not a date"),
        (lambda: [Calendar], r"Call it: Calendar\("),
    ],
)
def test_invalid_step_error_names_cause(steps, message):
    with pytest.raises(uw.UpweightError, match=message):
        compute_features(DAYS, *steps())


def test_target_in_features_is_rejected():
    with pytest.raises(uw.UpweightError, match="includes the target"):
        compute_features(DAYS, features=["x", "y"])


def test_calendar_steps_reject_numeric_time_and_unknown_year():
    with pytest.raises(uw.UpweightError, match="needs dates"):
        apply_to_times([1, 2], Calendar())
    with pytest.raises(uw.UpweightError, match="rows in 2200"):
        apply_to_times([date(2200, 12, 25)], Holidays("US"))


BUILT_IN = [
    Calendar(["weekday", "year"]),
    Holidays("US", only="Christmas Day", dates=["05-01"]),
    Seasonal("1y", order=2),
    DropConstant(),
    Normalize("x"),
    PCA(variance=0.9),
    Log("x", offset=1),
    Lag("y", ago=["1d", "1mo"]),
    Diff("y", rows=1),
    Rolling("y", over="7d", statistic="max"),
    Rolling("y", rows=3),
    uw.steps.DecayedMean("x", half_life="3d", ago="1d"),
]


@pytest.mark.parametrize("step", BUILT_IN, ids=repr)
def test_step_repr_round_trips(step):
    assert_frame_equal(
        compute_features(DAYS, eval(repr(step), vars(uw.steps))), compute_features(DAYS, step)
    )


@pytest.mark.parametrize("step", BUILT_IN, ids=repr)
def test_step_accepts_single_row(step):
    assert compute_features(DAYS[:1].with_columns(word=pl.lit("b")), step).height == 1
