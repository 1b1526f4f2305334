"""A table taken in chunks gives what it gives in memory."""

from dataclasses import replace
from datetime import datetime
from functools import partial

import numpy as np
import polars as pl
import pytest
from streaming import assert_same_result, write_parquet_parts
from tables import assert_close, convert_to_dates, make_drifting_data, make_scenario

import upweight as uw
from upweight.cli import main
from upweight.evaluation.streaming import plan
from upweight.steps import PCA, DecayedMean, Lag, Rolling

WORKFLOW = uw.Workflow(time="t", target="y")


def backtest_both_ways(workflow, rows, chunk_rows, **options):
    streamed = uw.backtest(workflow, rows.lazy(), chunk_rows=chunk_rows, **options)
    return streamed, uw.backtest(workflow, rows, **options)


def make_shop_panel(days=150):
    parts = (
        make_drifting_data(seed, days).with_columns(shop=pl.lit(f"s{seed}")) for seed in range(3)
    )
    return convert_to_dates(pl.concat(parts).sort("t", maintain_order=True))


@pytest.mark.parametrize(
    ("seed", "decay", "classes"),
    [
        *((seed, "auto", 0) for seed in (0, 1, 2, 3, 5, 6, 7, 8)),
        *((seed, 25, 0) for seed in (9, 10, 11)),
        (13, None, 0),
        (14, uw.Window(40), 0),
        (15, "auto", 2),
        (17, "auto", 3),
        (18, 25, 3),
    ],
)
def test_streamed_backtest_equals_in_memory(seed, decay, classes):
    case = make_scenario(seed, decay, classes)
    options = {"start": case.start if seed % 2 else None, "every": case.every, "level": case.level}

    assert_same_result(
        *backtest_both_ways(case.workflow, case.data, case.data.height // (5 + seed % 9), **options)
    )


@pytest.mark.parametrize("every", [None, "1w", "1y"])
def test_streaming_carries_lags_delays_and_origins(every):
    steps = [Lag("x0", rows=2), Rolling("x1", over="20d"), PCA(components=3)]
    if every != "1y":
        steps.insert(0, Lag("y", ago="21d"))
    if every is None:
        steps.insert(0, DecayedMean("y", half_life="5d"))
    workflow = replace(WORKFLOW, group="shop", steps=steps, label_delay="9d")

    assert_same_result(*backtest_both_ways(workflow, make_shop_panel(), 20, every=every))


def test_streaming_adds_lead_buckets_for_missing_labels():
    is_lost = pl.col("t").is_between(400, 470)
    rows = make_drifting_data(row_count=600).with_columns(y=pl.when(~is_lost).then("y"))

    assert_same_result(*backtest_both_ways(WORKFLOW, rows, 40))


def test_streaming_supports_trees_and_several_workflows():
    workflows = {
        "trees": replace(WORKFLOW, model="trees", decay=50),
        "lone": replace(WORKFLOW, features="x0"),
    }

    assert_same_result(*backtest_both_ways(workflows, make_drifting_data(row_count=150), 40))


def test_baselines_follow_reference_workflow():
    prompt, rows = replace(WORKFLOW, group="shop"), make_shop_panel(60)
    actual, expected = backtest_both_ways(
        {"slow": replace(WORKFLOW, label_delay="7d"), "prompt": prompt}, rows, 40
    )

    assert_same_result(actual, expected)
    assert_close(expected.scores().tail(1), uw.backtest(prompt, rows).scores().tail(1))
    assert "The baselines use those of 'prompt'." in expected.verdict().notes[0]


def test_streaming_sorts_shuffled_directory(tmp_path):
    rows = make_shop_panel().with_columns(pl.col("t").cast(pl.Datetime("ns", "Europe/Berlin")))
    directory = write_parquet_parts(
        rows.sample(fraction=1, shuffle=True, seed=0), tmp_path / "rows"
    )
    workflow = replace(WORKFLOW, group="shop", steps=[Lag("y", rows=1)])
    actual, expected = uw.backtest(workflow, directory, chunk_rows=70), uw.backtest(workflow, rows)

    assert actual.predictions["t"].is_sorted()
    assert_close(actual.predictions.sort("t", "shop"), expected.predictions, 1e-9)
    assert_close(actual.scores(), expected.scores(), 1e-9)


@pytest.mark.parametrize("chunk_rows", [None, 30])
def test_streaming_accepts_empty_and_narrower_partitions(tmp_path, chunk_rows):
    rows = make_drifting_data().with_columns(
        pl.when(pl.col("t") < 50).then(pl.col("x0").round()).otherwise("x0").alias("x0"),
        x1=pl.when(pl.col("t") >= 50).then("x1"),
        part=pl.col("t") // 50,
    )
    narrow = rows[:50].with_columns(pl.col("x0").cast(pl.Int32), x1=None)
    for number, part in enumerate([narrow, *rows[50:].iter_slices(50), rows.clear()]):
        (tmp_path / f"part={number}").mkdir()
        part.drop("part").write_parquet(tmp_path / f"part={number}" / "0.parquet")

    actual = uw.backtest(WORKFLOW, tmp_path, chunk_rows=chunk_rows)
    assert_close(actual.predictions, uw.backtest(WORKFLOW, rows).predictions, 1e-9)


def test_streamed_segment_scores_and_coefficients_equal_in_memory():
    rows = make_shop_panel().with_columns(half=pl.col("x0") > 0)
    workflow = replace(WORKFLOW, group="shop", features=["x0", "x1"], per_group=True)
    actual, expected = backtest_both_ways(workflow, rows, 50, every="10d", level=0.8)

    for by in ("group", "lead", ["half", "shop"]):
        assert_close(actual.scores(by=by), expected.scores(by=by), 1e-9)
    assert_close(actual.coefficients(), expected.coefficients(), 1e-8)
    with pytest.raises(uw.UpweightError, match="needs every row at once"):
        actual.scores(baselines="drift")


def test_streamed_result_samples_rows_but_scores_all(monkeypatch, tmp_path):
    monkeypatch.setattr(plan, "MAX_SAMPLE_ROWS", 40)
    monkeypatch.setattr(plan, "MAX_TIME_BLOCKS", 30)
    actual, expected = backtest_both_ways(replace(WORKFLOW, group="shop"), make_shop_panel(), 100)
    actual.report(tmp_path / "report.html")

    assert len(actual.scored.actual) < 60
    assert_close(actual.scores(), expected.scores(), 1e-9)
    assert_close(actual.comparisons().select("gain"), expected.comparisons().select("gain"), 1e-9)
    assert "sample" in (tmp_path / "report.html").read_text()


def test_binned_auc_approximates_exact_auc(monkeypatch):
    monkeypatch.setattr(plan, "MAX_SAMPLE_ROWS", 40)
    actual, expected = backtest_both_ways(
        WORKFLOW, make_drifting_data(row_count=2000).with_columns(pl.col("y") > pl.col("x0")), 500
    )

    assert_close(actual.scores().head(2), expected.scores().head(2), 1e-4)


def test_streaming_warns_of_small_effective_sample():
    with pytest.warns(uw.UpweightWarning, match="effective rows"):
        uw.backtest(replace(WORKFLOW, decay=1), make_drifting_data(), chunk_rows=3)


def test_coefficient_paths_of_ragged_panel_grow_with_rows():
    rows = make_drifting_data(row_count=600).with_columns(shop=pl.col("t") % 30)
    result = uw.backtest(replace(WORKFLOW, group="shop", per_group=True), rows)

    assert result.coefficients().height == 300 * 3
    assert result.runs[0].get_coefficients(5).height == 5 * 30 * 3


@pytest.mark.parametrize(("seed", "decay", "classes"), [(0, "auto", 0), (3, 25, 0), (5, "auto", 3)])
@pytest.mark.filterwarnings("ignore:.*(seen in training|missing value):upweight.UpweightWarning")
def test_streamed_fit_and_update_equal_in_memory(seed, decay, classes):
    case = make_scenario(seed, decay, classes)
    old, new = (
        case.data.filter(side) for side in (pl.col("t") < case.start, pl.col("t") >= case.start)
    )
    later = new.tail(10).with_columns(pl.col("t") + 500)
    actual, expected = case.workflow.fit(old.lazy(), chunk_rows=15), case.workflow.fit(old)

    assert_close(actual.predict(later, case.level), expected.predict(later, case.level), 1e-9)
    actual, expected = actual.update(new.lazy(), chunk_rows=15), expected.update(new)
    assert_close(actual.predict(later, case.level), expected.predict(later, case.level), 1e-9)
    assert_close(actual.coefficients(), expected.coefficients(), 1e-8)
    assert (actual.training_row_count, actual.excluded_counts) == (
        expected.training_row_count,
        expected.excluded_counts,
    )
    with pytest.raises(uw.UpweightError, match="count twice"):
        actual.update(new.lazy(), chunk_rows=15)


def test_streaming_detects_leak_before_unlabelled_chunks():
    rows = make_drifting_data().with_columns(
        copy=2 * pl.col("y"), y=pl.when(pl.col("t") < 140).then("y")
    )

    for call in (WORKFLOW.fit, partial(uw.backtest, WORKFLOW)):
        with pytest.warns(uw.UpweightWarning, match="'copy'"):
            call(rows, chunk_rows=50)


def test_streamed_fit_supports_lags_longer_than_chunk(tmp_path):
    rows, workflow = make_shop_panel(), replace(WORKFLOW, group="shop", steps=[Lag("y", ago="30d")])
    actual = workflow.fit(write_parquet_parts(rows[:-3], tmp_path / "rows"), chunk_rows=30)
    actual.save(tmp_path / "a.fit")

    expected = workflow.fit(rows[:-3])
    assert_close(uw.load(tmp_path / "a.fit").predict(rows[-3:]), expected.predict(rows[-3:]), 1e-9)
    assert str(actual) == str(expected)


@pytest.mark.parametrize("chunk_rows", [None, 30])
@pytest.mark.parametrize("name", ["out.parquet", "out"])
def test_output_receives_predictions(tmp_path, name, chunk_rows):
    uw.backtest(
        WORKFLOW, make_drifting_data(), level=0.9, output=tmp_path / name, chunk_rows=chunk_rows
    )

    expected = uw.backtest(WORKFLOW, make_drifting_data(), level=0.9).predictions
    assert_close(pl.read_parquet(tmp_path / name), expected, 1e-9)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["out.parquet", "out"])
def test_chunk_error_gives_location_and_leaves_no_output(tmp_path, name):
    rows = make_drifting_data().with_columns(
        x0=pl.when(pl.col("t") == 190).then(np.inf).otherwise("x0")
    )

    with pytest.raises(uw.UpweightError, match=r"(?s)row 15 .*chunk that starts at 't' 175"):
        uw.backtest(WORKFLOW, rows.lazy(), chunk_rows=25, output=tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_streaming_rejects_invalid_input(tmp_path):
    rows = make_drifting_data()
    directory = write_parquet_parts(rows, tmp_path / "rows")
    mixed = write_parquet_parts(rows, tmp_path / "mixed")
    rows.with_columns(t=pl.lit(datetime(2024, 1, 1))).write_parquet(mixed / "9.parquet")
    truncated, wider = (
        write_parquet_parts(rows, tmp_path / "torn"),
        write_parquet_parts(rows, tmp_path / "wider"),
    )
    (truncated / "9.parquet").touch()
    rows.with_columns(z=1).write_parquet(wider / "9.parquet")
    learned_steps = replace(WORKFLOW, steps=[PCA(components=1), Lag("PC1", rows=1)])
    for workflow, data, options, text in [
        (WORKFLOW, rows, {"chunk_rows": 0}, "positive integer"),
        (WORKFLOW, rows, {"client": "localhost"}, "dask.distributed.Client"),
        (WORKFLOW, rows.clear(), {"chunk_rows": 9}, "no rows"),
        (WORKFLOW, rows.drop("y"), {"chunk_rows": 9}, "no column 'y'"),
        (WORKFLOW, rows.with_columns(t=1), {"chunk_rows": 9}, "same 't'"),
        (WORKFLOW, rows, {"chunk_rows": 9, "start": 999}, "no rows to predict"),
        (WORKFLOW, rows.with_columns(y=pl.lit("a")), {"chunk_rows": 9}, "single class"),
        (WORKFLOW, tmp_path / "none", {}, "Parquet files"),
        (WORKFLOW, mixed, {}, r"'t' is Datetime.*9\.parquet"),
        (WORKFLOW, truncated, {}, r"9\.parquet' cannot be read"),
        (WORKFLOW, wider, {}, r"9\.parquet'.* both have 'z'"),
        (WORKFLOW, directory, {"output": directory / "out.parquet"}, "part of the input"),
        (WORKFLOW, rows, {"output": directory}, "already exists"),
        (WORKFLOW, rows, {"output": tmp_path / "out.csv"}, r"\.parquet file"),
        (learned_steps, rows, {"chunk_rows": 9}, "learns from all the rows"),
    ]:
        with pytest.raises(uw.UpweightError, match=text):
            uw.backtest(workflow, data, **options)


def test_command_line_streams_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = make_shop_panel()
    write_parquet_parts(rows[:300], tmp_path / "old")
    write_parquet_parts(rows[300:], tmp_path / "new")
    flags = "old --target Y --group shop --drop x1 --chunk-rows 40"
    workflow = replace(WORKFLOW, group="shop", features="x0")

    assert main(f"backtest {flags} --by group -o out.parquet".split()) == 0
    assert_close(
        pl.read_parquet("out.parquet"), uw.backtest(workflow, rows[:300]).predictions, 1e-9
    )
    assert main(f"fit {flags} --save a.fit".split()) == 0
    assert main(["update", "new", "--fit", "a.fit"]) == 0
    assert_close(uw.load("a.fit").coefficients(), workflow.fit(rows).coefficients(), 1e-8)
    assert main(f"backtest {flags} -o out.csv".split()) == 1
    assert ".parquet file" in capsys.readouterr().err
