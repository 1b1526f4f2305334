"""Unusual shapes, single rows, and how the cost grows."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

import upweight as uw
from benchmarks.core import run_polars_online
from benchmarks.harness import (
    Comparison,
    measure_interleaved,
    measure_peak_megabytes,
    measure_seconds,
)
from benchmarks.sweep.jobs import make_workflow
from benchmarks.sweep.peers import (
    FLOOR,
    extrapolate_seconds,
    fit_pipeline,
    make_group_predictor,
    run_river_softmax,
)
from benchmarks.tables import get_feature_names, make_drifting_table, make_panel


def time_backtest(workflow: uw.Workflow, table: object) -> float:
    return measure_seconds(lambda: uw.backtest(workflow, table).predictions, warm=len(table) < 1e6)


def compare_unusual_shapes() -> Iterator[Comparison]:
    rng, table = np.random.default_rng(0), make_drifting_table(100_000, 10)
    levels = make_drifting_table(20_000, 5).with_columns(
        x=pl.Series(rng.integers(2_000, size=20_000)).cast(str)
    )
    dummies = levels.to_dummies("x", drop_first=True).cast({pl.UInt8: pl.Float64})
    irregular = table.with_columns(time=pl.Series(rng.exponential(size=len(table)).cumsum()))
    wide, short = make_drifting_table(5_000, 500), make_panel(10, 3, 100_000)
    few_groups = short.filter(pl.col("group") < 3_000)
    shapes = {
        "500 features": (make_workflow(), wide, extrapolate_seconds(run_polars_online, wide, 100)),
        "a category of 2,000 levels": (
            make_workflow(),
            levels,
            extrapolate_seconds(run_polars_online, dummies, 4),  # each row takes seconds
        ),
        "100,000 short groups": (
            make_workflow(group="group", per_group=True),
            short,
            extrapolate_seconds(run_polars_online, few_groups, len(few_groups))
            * len(short)
            / len(few_groups),
        ),
        "irregular times": (
            make_workflow(),
            irregular,
            extrapolate_seconds(run_polars_online, irregular, 30_000),
        ),
    }
    online = extrapolate_seconds(run_polars_online, table, 30_000)
    shapes["shuffled rows"] = (
        make_workflow(),
        table.sample(fraction=1, shuffle=True, seed=0),
        online,
    )
    shapes["a label delay of 1,000 steps"] = make_workflow(label_delay=1_000), table, online
    classes = table.with_columns(y=(pl.col("y").rank() * 10 // (len(table) + 1)).cast(str))
    shapes["ten classes"] = (
        make_workflow(),
        classes,
        extrapolate_seconds(run_river_softmax, classes, 5_000),
    )
    for shape, (workflow, rows, peer) in shapes.items():
        name = "river, one rate" if rows is classes else "polars-online"
        yield Comparison(f"backtest, {shape}", name, time_backtest(workflow, rows), peer, 2)
        yield from fit_and_predict(shape, workflow, rows, name, peer)


def fit_and_predict(
    shape: str, workflow: uw.Workflow, rows: pl.DataFrame, peer: str, peer_cost: float
) -> Iterator[Comparison]:
    fits: list[uw.Fit] = []
    upweight_cost = measure_seconds(lambda: fits.append(workflow.fit(rows)), warm=False)
    fit = fits[-1]
    yield Comparison(f"fit, {shape}", peer, upweight_cost, peer_cost, 1)
    new = rows.with_columns(time=pl.col("time").max() + 1)
    if workflow.per_group:
        times = measure_interleaved(partial(fit.predict, new), make_group_predictor(new))
        yield Comparison(f"predict, {shape}", "a join and NumPy, as floor", *times, FLOOR)
    else:
        pipeline, features = fit_pipeline(rows), new[get_feature_names(new)]
        predict = getattr(pipeline, "predict_proba", pipeline.predict)
        times = measure_interleaved(partial(fit.predict, new), partial(predict, features))
        yield Comparison(f"predict, {shape}", "Pipeline", *times, 1)


def compare_one_row() -> Iterator[Comparison]:
    table = make_drifting_table(1_001, 10)
    names, last = get_feature_names(table), table[-1:]
    fit = make_workflow().fit(table[:-1])
    for library, row in ("polars", last), ("pandas", last.to_pandas()):
        pipeline = fit_pipeline(row)
        upweight_cost, peer = measure_interleaved(
            partial(fit.predict, row), partial(pipeline.predict, row[names])
        )
        yield Comparison(f"predict, one row, {library}", "Pipeline", upweight_cost, peer, 1)


def compare_growth() -> Iterator[Comparison]:
    table = make_drifting_table(1_000_001, 10)
    fits = make_workflow().fit(table[:-1]), make_workflow().fit(table[-1_001:-1])
    long, short = measure_interleaved(*(partial(fit.update, table[-1:]) for fit in fits))
    yield Comparison("update, one row after a million", "after a thousand", long, short, 0.8)
    jobs = {
        "rows": ("make_drifting_table({}, 10)", 200_000),
        "groups": ("make_panel(100, 3, {})", 2_000),
    }
    for name, (table, size) in jobs.items():
        code = "from benchmarks.core import *\nrun_upweight({})"
        small, large = (
            measure_peak_megabytes(code.format(table.format(n))) for n in (size, 10 * size)
        )
        yield Comparison(f"backtest, 10 times the {name}", "10 times", large, 10 * small, 1, "MB")
    grouped = make_workflow(group="group", per_group=True)
    for name, workflow, tables in (
        (
            "rows",
            make_workflow(),
            (make_drifting_table(200_000, 10), make_drifting_table(2_000_000, 10)),
        ),
        ("groups", grouped, (make_panel(100, 3, 2_000), make_panel(100, 3, 20_000))),
    ):
        # Ten small runs beside one large one: the best of short runs would be luckier.
        small, large = measure_interleaved(
            partial(repeat_backtest, workflow, tables[0], 10),
            partial(repeat_backtest, workflow, tables[1], 1),
            budget=10,
        )
        yield Comparison(f"backtest, 10 times the {name}", "12 times", large, 1.2 * small, 1)


def repeat_backtest(workflow: uw.Workflow, table: pl.DataFrame, times: int) -> list[int]:
    return [uw.backtest(workflow, table).predictions.height for _ in range(times)]
