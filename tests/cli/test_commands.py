"""Each command's output equals the library's."""

import io
import json
import shlex
import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from commands import CLI, ROLE_ARGUMENTS, ROLE_FLAGS, SALES, assert_file_equals

import upweight as uw
from upweight.base.jit import kernel
from upweight.cli.messages import track_computation

COMMANDS = ["backtest", "fit", "predict", "update", "forecast", "track", "weights", "demo"]


@pytest.mark.parametrize("command_name", ["", *COMMANDS])
def test_help_shows_example(run, command_name):
    assert f"Example:\n  upweight {command_name}" in run(f"{command_name} --help").out


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", *CLI[1:], "backtest", "--help"]
    imported = subprocess.run(command, check=True, capture_output=True, text=True).stderr.split()

    assert "cyclopts" in imported
    assert not {"polars", "numpy", "numba", "sklearn"} & set(imported)


def test_linear_backtest_imports_no_unused_library(run):
    run(f"backtest sales.csv {ROLE_FLAGS}")
    line = f"-X importtime -m upweight backtest sales.csv {ROLE_FLAGS}"
    process = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True)

    assert "than with no decay" in process.stdout
    assert "Compiling" not in process.stderr
    heavy = {"numba", "sklearn", "pandas", "matplotlib", "scipy.stats", "clevercsv"}
    assert not heavy & set(process.stderr.split())


def test_compile_notice_is_printed_once(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    identity = kernel(lambda value: value)
    with track_computation("Test"):
        assert identity(1) == identity(1.0)

    assert capsys.readouterr().err.count("Compiling") == 1


def test_demo_prints_verdict(run):
    assert run("demo").out.startswith("Forgetting helps")


@pytest.mark.parametrize("name", ["p.csv", "p.tsv", "p.csv.gz", "p.parquet", "p.xlsx", "p.jsonl"])
def test_backtest_output_matches_library(run, name):
    output = run(f"backtest sales.csv {ROLE_FLAGS} --level 0.9 --output {name}")
    result = uw.backtest(uw.Workflow(**ROLE_ARGUMENTS), SALES, level=0.9)

    assert output.out == f"{result}\n"
    assert output.err.startswith("Read 360 rows")
    assert_file_equals(name, result.predictions)


def test_flags_and_workflow_file_match_python_arguments(run):
    steps = uw.steps
    workflow = uw.Workflow(
        **ROLE_ARGUMENTS,
        decay=uw.Exponential(base=0.9, per="1d"),
        label_delay="2d",
        steps=[steps.Lag("Units", ago="7d"), steps.Lag("Unit Price", rows=1), steps.Normalize()],
    )
    expected = uw.backtest(workflow, SALES, start="2024-03-01", every="2d").predictions
    Path("flow.toml").write_text(
        'time = "day"\ntarget = "units"\ngroup = ["store"]\ndecay = "none"\nlabel_delay = "2d"\n'
        'start = 2024-03-01\nevery = "2d"\nlag = ["7d"]\nnormalize = true\nhorizon = 3\n'
        '[[steps]]\nstep = "Lag"\ncolumns = "unit price"\nrows = 1\n'
    )
    flags = "--label-delay 2d --lag 7d --lag-rows unit_price:1 --normalize --start 2024-03-01"

    for line in (f"{ROLE_FLAGS} {flags} --every 2d", "--workflow flow.toml"):
        run(f"backtest sales.csv {line} --decay base:0.9/1d -o p.csv")
        assert_file_equals("p.csv", expected)


def test_hold_out_matches_evaluate(run):
    run(f"backtest sales.csv {ROLE_FLAGS} --hold-out 007 13 -o p.csv")
    is_test = pl.col("Store").is_in(["007", "13"])
    train, test = SALES.filter(~is_test), SALES.filter(is_test)

    assert_file_equals("p.csv", uw.evaluate(uw.Workflow(**ROLE_ARGUMENTS), train, test).predictions)


def test_json_is_only_standard_output(run):
    actual = json.loads(
        run(f"backtest sales.csv {ROLE_FLAGS} --decay 5d 50d --by store --json").out
    )

    assert actual["best"] == "decay 5d"
    assert {row["Store"] for row in actual["scores_by"]} == set(SALES["Store"])


def test_report_contains_command_line(run):
    run(line := f"backtest sales.csv {ROLE_FLAGS} --report r.html")

    assert f"upweight {line}" in Path("r.html").read_text()


def test_saved_fit_reuses_reader_options(run):
    """One day's file is ambiguous in date order, missing-value marker and the store's dtype."""
    is_missing = pl.col("Day") == date(2024, 3, 2)
    sales = SALES.with_columns(pl.when(~is_missing).then("Unit Price"))
    past, today, tomorrow = (
        sales.filter(pl.col("Day") < date(2024, 3, 1)),
        sales.filter(pl.col("Day") == date(2024, 3, 1), pl.col("Store") != "007"),
        sales.filter(is_missing, pl.col("Store") != "007").drop("Units"),
    )
    for name, rows in {"past": past, "today": today, "new": tomorrow.rename(str.upper)}.items():
        rows.write_csv(f"{name}.csv", date_format="%d/%m/%Y", null_value="-200")

    run(f"fit past.csv {ROLE_FLAGS} --decay 9d --missing -200 --save a.fit")
    run("update today.csv --fit a.fit")
    Path("p.csv").write_text(run("predict new.csv --fit a.fit").out)
    with pytest.warns(uw.UpweightWarning):
        expected = (
            uw.Workflow(**ROLE_ARGUMENTS, decay="9d")
            .fit(pl.concat([past, today]))
            .predict(tomorrow)
        )
    assert_file_equals("p.csv", expected.cast({"Store": pl.Int64}))

    saved = Path("a.fit").read_bytes()
    assert "--same-time" in run("update today.csv --fit a.fit", status=1).err
    assert Path("a.fit").read_bytes() == saved


def test_label_time_flag_matches_library(run):
    delays = pl.Series(np.random.default_rng(0).integers(0, 9, SALES.height))
    sales = SALES.with_columns(Settled=pl.col("Day") + pl.duration(days=delays))
    is_known = pl.col("Settled") < date(2024, 3, 10)
    new = SALES[-4:].with_columns(Day=date(2024, 4, 9)).drop("Units")
    tables = {"all": sales, "past": sales.filter(is_known), "later": sales.filter(~is_known)}
    for name, rows in (tables | {"new": new}).items():
        rows.write_csv(f"{name}.csv", date_format="%d/%m/%Y")
    workflow = uw.Workflow(**ROLE_ARGUMENTS, label_time="Settled")

    run(f"backtest all.csv {ROLE_FLAGS} --label-time settled --every 7d --output b.parquet")
    run(f"fit past.csv {ROLE_FLAGS} --label-time settled --save a.fit")
    run("update later.csv --fit a.fit")
    run("predict new.csv --fit a.fit --output p.parquet")

    assert_file_equals("b.parquet", uw.backtest(workflow, sales, every="7d").predictions)
    assert_file_equals("p.parquet", workflow.fit(sales).predict(new))


def test_weights_reads_standard_input(run, monkeypatch):
    text = b"t,note\n0,1\n10,2\n20,oops\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))

    output = run("weights - --time t --decay 10")
    assert output.out == "t,note,weight\n0,1,0.25\n10,2,0.5\n20,oops,1.0\n"


def test_track_matches_library(run):
    line = "track sales.csv --group store --value units --prices --json"
    risk = uw.covariance(SALES, time="Day", group="Store", value="Units", prices=True)

    assert json.loads(run(line).out)["correlation"] == risk.correlation().to_dicts()
    balance = json.loads(run(f"{line} --holdings 007=0.6 12=0.4").out)["balance"]
    assert balance == risk.portfolio({"007": 0.6, "12": 0.4}).balance.to_dicts()


def test_holdings_read_percent_returns_as_fractions(run):
    percents = np.random.default_rng(0).normal(size=(200, 2)).round(2)
    table = pl.DataFrame(percents, schema=["a", "b"]).with_columns(t=np.arange(200))
    table.with_columns(pl.col("a", "b").cast(str) + "%").write_csv("percents.csv")
    table.with_columns(pl.col("a", "b") / 100).write_csv("fractions.csv")
    actual, expected = (
        json.loads(run(f"track {name}.csv --time t --holdings a=600 b=400 --json").out)
        for name in ("percents", "fractions")
    )

    assert actual["verdict"] == expected["verdict"]
    assert actual["balance"] == [pytest.approx(row) for row in expected["balance"]]


def test_lightgbm_model_does_not_log_to_standard_output(run):
    line = f"backtest sales.csv {ROLE_FLAGS} --model LGBMRegressor --decay 20d --every 30d --json"
    process = subprocess.run([*CLI, *line.split()], check=True, capture_output=True)

    assert json.loads(process.stdout)["best"] == "LGBMRegressor"


def get_documented_blocks(language):
    page = (Path(__file__).parents[2] / "docs/how-to/command-line.md").read_text()
    return [block.split("```")[0] for block in page.split(f"```{language}\n")[1:]]


def test_documented_commands_run(run):
    sales = SALES.rename({"Day": "date", "Unit Price": "price"})
    sales.head(-8).write_csv("sales.csv")
    sales.tail(8).head(4).write_csv("today.csv")
    sales.tail(8).drop("Units").write_csv("tomorrow.csv")
    prices = sales.pivot("Store", index="date", values="Units")
    prices.rename({"007": "AAPL", "12": "AXP"}).write_csv("prices.csv")
    Path("flow.toml").write_text(get_documented_blocks("toml")[0])

    assert "Rolling" in run("fit sales.csv --workflow flow.toml").out
    for line in "".join(get_documented_blocks("sh")).splitlines():
        assert run("", *shlex.split(line)[1:]).err


def test_saved_forecaster_update_matches_library(run):
    past, later = SALES.head(-8), SALES.tail(8)
    past.write_csv("past.csv")
    later.write_csv("later.csv")
    fit = uw.Forecaster(**ROLE_ARGUMENTS, horizon=3, season=7).fit(past)

    output = run(
        f"forecast past.csv {ROLE_FLAGS} --horizon 3 --season 7 --save a.fit --report r.html"
    )
    assert_file_equals(io.StringIO(output.out), fit.predict())
    run("update later.csv --fit a.fit")
    run("predict --fit a.fit --level 0.8 -o p.csv")
    assert_file_equals("p.csv", fit.update(later).predict(level=0.8))


def test_daily_predict_and_update_match_backtest(run):
    start = date(2024, 3, 1)
    SALES.filter(pl.col("Day") < start).write_csv("past.csv")
    run(f"fit past.csv {ROLE_FLAGS} --lag 7d --save a.fit")
    daily = []
    for _, today in SALES.filter(pl.col("Day") >= start).group_by("Day", maintain_order=True):
        today.drop("Units").write_csv("new.csv")
        today.write_csv("today.csv")
        daily += json.loads(run("predict new.csv --fit a.fit --json").out)
        run("update today.csv --fit a.fit")
    run(f"backtest sales.csv {ROLE_FLAGS} --lag 7d --start {start} -o p.parquet")

    expected = pl.read_parquet("p.parquet")["prediction"]
    np.testing.assert_allclose([row["prediction"] for row in daily], expected, rtol=1e-8)
    assert len(daily) == 4 * 30


def test_forecast_saves_without_future_features(run):
    SALES[:-4].write_csv("past.csv")
    SALES[-4:].write_csv("next.csv")
    run(f"forecast past.csv {ROLE_FLAGS} --horizon 1 --features unit_price --save f.fit")
    assert len(run("predict next.csv --fit f.fit").out.splitlines()) == 5


def test_forecast_reads_features_from_unlabelled_rows(run):
    is_past = pl.col("Day") < pl.col("Day").max()
    SALES.with_columns(pl.when(is_past).then("Units")).write_csv("plan.csv")
    out = run(f"forecast plan.csv {ROLE_FLAGS} --horizon 1 --features unit_price").out
    fit = uw.Forecaster(**ROLE_ARGUMENTS, horizon=1, features="Unit Price").fit(
        SALES.filter(is_past)
    )
    assert_file_equals(io.BytesIO(out.encode()), fit.predict(SALES))


def test_duplicate_decay_runs_once(run):
    line = f"backtest sales.csv {ROLE_FLAGS} --decay 9d"
    assert run(f"{line} 9d").out == run(line).out


def test_json_formats_half_life_as_iso_8601(run):
    actual = json.loads(run(f"fit sales.csv {ROLE_FLAGS} --decay 30d --json").out)
    assert actual["summary"]["half_life"] == "P30D"


def test_daily_commands_take_commas_and_print_flags_and_rounded_numbers(run):
    SALES[:-4].write_csv("old.csv")
    SALES[-4:].with_columns(pl.lit(1234.56789).alias("Unit Price")).write_csv("new.csv")
    run(f"fit old.csv {ROLE_FLAGS} --calendar --lag 1d --decay window:60d --save a.fit")
    predictions = run("predict new.csv --fit a.fit --quantiles 0.1,0.9 0.5 --level 0.8,0.9")
    assert {"quantile_10", "quantile_50", "quantile_90"} < {*predictions.out.split()[0].split(",")}
    assert ", 1,235 is far above" in predictions.err
    summary = run("update new.csv --fit a.fit").out
    assert "--calendar" in summary and "--lag 1d" in summary
    assert not any(name in summary for name in ("Calendar(", "Lag(", "Window("))
