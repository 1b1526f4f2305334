"""The flags that filter, reshape or reinterpret a table."""

import io
import json
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from commands import ROLE_ARGUMENTS, ROLE_FLAGS, SALES, assert_file_equals
from numpy.testing import assert_allclose

import upweight as uw

ORDERS = SALES.with_columns(Order=pl.format("o{}", pl.int_range(pl.len()))).sample(
    fraction=1, shuffle=True, seed=0
)


def read_output(output):
    return uw.read(io.StringIO(output.out), quiet=True)


@pytest.mark.parametrize("source", ["sales.csv", "sales.parquet --chunk-rows 100"])
def test_where_matches_filter_in_python(run, source):
    SALES.write_parquet("sales.parquet")
    condition = "store <> '007' AND unit_price > 1.5 AND \"Day\" >= '2024-01-10'"
    rows = SALES.filter(
        pl.col("Store") != "007", pl.col("Unit Price") > 1.5, pl.col("Day") >= date(2024, 1, 10)
    )

    output = run(f"backtest {source} {ROLE_FLAGS} -o p.parquet --where", condition)

    assert f"Kept {rows.height} of 360 rows" in output.err
    assert_file_equals("p.parquet", uw.backtest(uw.Workflow(**ROLE_ARGUMENTS), rows).predictions)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("day > 2024-02-01", "is arithmetic"),
        ("day > 2024", "holds dates, with a number"),
        ('20240201 >= "Day"', "holds dates, with a number"),
        ("day not between 2023 and 2024", "holds dates, with a number"),
        ("stor = '12'", "Did you mean 'Store'"),
        ("units >", "cannot be evaluated"),
        ("units > 1 extra", "cannot be evaluated"),
        ("store", "cannot be evaluated"),
        ("store = 'none'", "None of the 360 rows"),
        ("", "cannot be evaluated"),
    ],
)
def test_where_rejects_invalid_condition(run, condition, message):
    assert message in run(f"fit sales.csv {ROLE_FLAGS} --where", condition, status=1).err


def test_saved_where_applies_to_update_and_predict(run):
    flagged = SALES.with_columns(flag=pl.col("Store") != "14")
    flagged.head(-4).write_csv("past.csv")
    flagged.tail(4).write_csv("today.csv")
    run(f"fit past.csv {ROLE_FLAGS} --where flag --drop flag --save a.fit")

    assert read_output(run("predict today.csv --fit a.fit"))["Store"].n_unique() == 3
    assert read_output(run("predict today.csv --fit a.fit --where true")).height == 4
    assert json.loads(run("update today.csv --fit a.fit --json").out)["rows"] == 3
    assert "flag" not in uw.load("a.fit").coefficients()["term"].str.join().item()


def test_saved_where_on_target_does_not_filter_rows_to_predict(run):
    run(f"fit sales.csv {ROLE_FLAGS} --save a.fit --where", "units > 30")
    SALES.tail(4).with_columns(Units=None).write_csv("new.csv")

    assert read_output(run("predict new.csv --fit a.fit")).height == 4


@pytest.mark.parametrize("flags", ["", "--decay 5d 50d", "--hold-out 12", "--test orders.csv"])
def test_keep_aligns_columns_with_backtest_rows(run, flags):
    ORDERS.write_csv("orders.csv")
    line = f"backtest orders.csv {ROLE_FLAGS} {flags} --drop order -o -"

    actual = read_output(run(f"{line} --keep order unit_price store"))

    assert actual.columns[:4] == ["Day", "Store", "Order", "Unit Price"]
    assert (
        actual["actual"].to_list()
        == actual.join(ORDERS, "Order", "left", maintain_order="left")["Units"].to_list()
    )
    assert actual.drop("Order", "Unit Price").equals(read_output(run(line)))


def test_keep_in_predict_does_not_overwrite_output_column(run):
    run(f"fit sales.csv {ROLE_FLAGS} --save a.fit")
    new = ORDERS.head(9).rename({"Order": "prediction"})
    new.write_csv("new.csv")

    actual = read_output(run("predict new.csv --fit a.fit --keep prediction"))

    assert actual["prediction"].equals(new["prediction"])
    assert_allclose(actual["prediction_"], uw.load("a.fit").predict(new)["prediction"])


def test_keep_in_forecast_matches_by_series_or_by_time(run):
    SALES.head(-4).with_columns(Name="shop " + pl.col("Store")).write_csv("past.csv")
    SALES.tail(4).drop("Units").write_csv("future.csv")
    line = f"forecast past.csv {ROLE_FLAGS} --horizon 1 --keep name unit_price"

    actual = read_output(run(f"{line} --features unit_price --future future.csv"))

    assert actual["Name"].to_list() == ["shop 007", "shop 12", "shop 13", "shop 14"]
    assert actual["Unit Price"].equals(SALES["Unit Price"].tail(4))
    assert "varies within a series" in run(line, status=1).err


def test_forecast_reads_one_column_per_year(run):
    rows = [
        ["Country", *range(1990, 2024)],
        ["A", *[50] * 34],
        ["B", *[70] * 34],
        ["World", *[120] * 34],
    ]
    Path("wide.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))

    output = run("forecast wide.csv --group Country --horizon 1 --where", "Country <> 'World'")

    assert_allclose(read_output(output)["prediction"], [50, 70])


@pytest.mark.parametrize(("method", "expected"), [("sum", 30), ("mean", 10), ("last", 20)])
def test_workflow_file_filters_aggregates_and_keeps(run, method, expected):
    hours = (9, 11, 13, 17)
    times = [
        datetime(2024, 1, 1, hour, day % 60) + timedelta(day) for day in range(90) for hour in hours
    ]
    amounts = np.tile([4.0, -500, 6, 20], 90)
    pl.DataFrame({"sold_at": times, "amount": amounts, "shop": "Oslo"}).write_csv("orders.csv")
    Path("flow.toml").write_text(
        f'target = "amount"\nwhere = "amount > 0"\nstep = "1d"\naggregate = "{method}"\n'
        'keep = ["shop"]\n'
    )

    actual = read_output(run("forecast orders.csv --workflow flow.toml --horizon 2"))

    assert actual["sold_at"].cast(pl.Date).to_list() == [date(2024, 3, 31), date(2024, 4, 1)]
    assert actual["shop"].to_list() == ["Oslo", "Oslo"]
    assert_allclose(actual["prediction"], expected)


@pytest.mark.parametrize(
    "condition", ["EXTRACT(month FROM day) = 2", "2 = DATE_PART('month', day)"]
)
def test_where_compares_date_part_with_number(run, condition):
    assert "Kept 116 of 360" in run("weights sales.csv --decay 9d --where", condition).err


def test_unpivot_flags_override_detection(run):
    Path("wide.csv").write_text("day,2022,2023\n2024-01-01,1,2\n")
    Path("years.csv").write_text("rank,2022,2023\n1,5,6\n")

    forced = read_output(run("weights wide.csv --decay 1 --unpivot --drop day"))
    disabled = read_output(run("weights years.csv --decay 1 --time rank --no-unpivot"))

    assert forced.select("time", "value").rows() == [(2022, 1), (2023, 2)]
    assert disabled.columns[:3] == ["rank", "2022", "2023"]


def test_granularity_selects_rows(run):
    Path("mixed.csv").write_text("period,gdp\n2022,40\n2023,44\n2023 Q1,10\n2023 Q2,11\n")
    line = "weights mixed.csv --time period --decay none"

    assert read_output(run(line))["gdp"].to_list() == [10, 11]
    assert read_output(run(f"{line} --granularity year"))["gdp"].to_list() == [40, 44]


@pytest.mark.parametrize("command", ["fit", "update"])
def test_allow_gap_accepts_stray_time(run, command):
    run(f"fit sales.csv {ROLE_FLAGS} --save a.fit")
    stray = SALES.tail(1).with_columns(Day=date(2204, 3, 31))
    (stray if command == "update" else pl.concat([SALES, stray])).write_csv("new.csv")
    line = f"{command} new.csv " + ("--fit a.fit" if command == "update" else ROLE_FLAGS)

    assert "pass --allow-gap" in run(line, status=1).err
    assert "up to 2204-03-31" in run(f"{line} --allow-gap").out


def test_holiday_period_sets_days_that_row_covers(run):
    days = pl.date_range(date(2023, 1, 1), date(2023, 12, 31), eager=True)
    is_before_holiday = days.is_between(date(2023, 6, 28), date(2023, 7, 4))
    pl.DataFrame({"day": days, "y": 10.0 * is_before_holiday}).filter(
        pl.col("day").is_between(date(2023, 6, 20), date(2023, 8, 20))
    ).write_csv("daily.csv")
    line = "fit daily.csv --target y --decay none --holidays US --json"

    daily, weekly = (json.loads(run(line + flag).out) for flag in ("", " --holiday-period 1w"))

    assert daily["summary"]["r_squared"] < 0.5
    assert weekly["summary"]["r_squared"] == pytest.approx(1)


def test_fit_prints_steps_as_flags(run):
    flags = ["--holidays US", "--lag 7d", "--log 'Unit Price'"]
    output = run(f"fit sales.csv {ROLE_FLAGS} --holidays US --lag 7d --log unit_price")

    assert ", ".join(flags) in output.out


def test_class_limit_hint_does_not_conflict_with_family(run):
    error = run(f"fit sales.csv {ROLE_FLAGS} --family binomial", status=1).err

    assert "If it is a quantity, pass --task regression with no --family." in error


def test_weights_warns_of_stray_time(run):
    pl.concat([SALES.tail(1).with_columns(Day=date(2204, 3, 31)), SALES]).write_csv("stray.csv")

    assert "beyond the rest in 1 row" in run("weights stray.csv --decay 9d").err
    assert "Warning" not in run("weights stray.csv --decay 9d --now 2024-03-31").err
