"""What is computed from a fit or a result, and the remaining entry points.

A result caches its outputs, so each is timed together with the call that returns the result. That
call alone is the floor.
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import upweight as uw
from benchmarks.core import run_polars_online
from benchmarks.forecasts import FORECASTER, simulate_table
from benchmarks.sweep import peers
from benchmarks.sweep.jobs import Job, make_workflow
from benchmarks.sweep.peers import FLOOR, extrapolate_seconds
from benchmarks.tables import get_feature_names


def list_output_jobs(
    name: str, run_floor: Callable[[], object], outputs: dict[str, Callable]
) -> Iterator[Job]:
    for output, compute in outputs.items():
        run_upweight = lambda compute=compute: compute(run_floor())  # noqa: E731
        yield Job(f"{name} and {output}", run_upweight, f"{name}, as floor", run_floor, FLOOR)


def list_result_jobs(table: pl.DataFrame, convert: Callable) -> Iterator[Job]:
    data, workflow = convert(table), make_workflow()
    outputs = {"scores": uw.Result.scores, "comparisons": uw.Result.comparisons, "verdict": repr}
    yield from list_output_jobs("backtest", partial(uw.backtest, workflow, data), outputs)
    backtest = partial(uw.backtest, workflow, convert(table.with_columns(pl.col("y") > 0)))
    outputs = {
        "calibration": uw.Result.get_calibration_table,
        "threshold": uw.Result.choose_threshold,
    }
    yield from list_output_jobs("backtest of classes", backtest, outputs)
    outputs = {
        "volatility": lambda result: result.volatility(),
        "scores": lambda result: result.scores(),
        "portfolio": lambda result: repr(result.portfolio({"x0": 0.5, "x1": 0.5})),
    }
    covariance = partial(uw.covariance, convert(table.drop("y")), "time")
    yield from list_output_jobs("covariance", covariance, outputs)
    search = extrapolate_seconds(peers.run_ruptures, table, 1_000)
    yield Job(
        "drift verdict", lambda: uw.detect_drift(workflow, data).verdict, "ruptures", search, 1
    )


def list_fit_jobs(table: pl.DataFrame, convert: Callable) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.fit")
        outputs = {
            "every table": lambda fit: [
                method()
                for method in (
                    fit.coefficients,
                    fit.summary,
                    fit.experts,
                    fit.get_outliers,
                    fit.get_live_scores,
                )
            ],
            "save and load": lambda fit: (fit.save(path), uw.load(path)),
        }
        yield from list_output_jobs("fit", partial(make_workflow().fit, convert(table)), outputs)
    new, names = convert(table.drop("y").with_columns(time=len(table))), get_feature_names(table)
    numbers = table[-1_000:]
    for name, train in (
        ("numbers", numbers),
        ("classes", numbers.with_columns((pl.col("y") > 0).cast(str))),
    ):
        fit, pipeline = make_workflow(decay=200).fit(train), peers.fit_pipeline(convert(train))
        run_peer = partial(getattr(pipeline, "predict_proba", pipeline.predict), new[names])
        yield Job(f"predict, half-life, {name}", partial(fit.predict, new), "Pipeline", run_peer, 1)
    floor = partial(pipeline[0].transform, new[names])
    yield Job("features", partial(fit.features, new), "a scaler, as floor", floor, FLOOR)


def list_estimator_jobs(table: pl.DataFrame, convert: Callable) -> Iterator[Job]:
    data, names = convert(table), get_feature_names(table)
    x, online = data[["time", *names]], extrapolate_seconds(run_polars_online, table, 10_000)
    estimator = uw.sklearn.RecencyRegressor(time="time")
    yield Job(
        "RecencyRegressor.fit", partial(estimator.fit, x, data["y"]), "polars-online", online, 1
    )
    new = convert(table.select(*names, time=len(table)).select("time", *names))
    run_upweight = partial(estimator.fit(x[-1_000:], data["y"][-1_000:]).predict, new)
    run_peer = partial(peers.fit_pipeline(data[:1_000]).predict, new[names])
    yield Job("RecencyRegressor.predict", run_upweight, "Pipeline", run_peer, 1)


def list_split_jobs(table: pl.DataFrame, convert: Callable) -> Iterator[Job]:
    from sklearn.model_selection import GroupKFold, GroupShuffleSplit

    groups = np.arange(len(table)) % 100
    data = convert(table.with_columns(group=groups))
    rows = getattr(data, "iloc", data)

    def split(splitter: GroupKFold | GroupShuffleSplit) -> list[tuple[object, object]]:
        return [(rows[a], rows[b]) for a, b in splitter.split(groups, groups=groups)]

    run_peer = partial(split, GroupShuffleSplit(1))
    run_upweight = lambda: tuple(uw.splits.by_group(data, "group"))  # noqa: E731
    yield Job("split by group", run_upweight, "GroupShuffleSplit, as floor", run_peer, FLOOR)
    run_upweight = lambda: list(map(tuple, uw.splits.group_folds(data, "group", folds=5)))  # noqa: E731
    yield Job(
        "group folds", run_upweight, "GroupKFold, as floor", partial(split, GroupKFold(5)), FLOOR
    )


def list_forecast_jobs(table: pl.DataFrame, convert: Callable) -> Iterator[Job]:
    series = simulate_table(len(table) // 100, 101)
    is_last = pl.col("month") == pl.col("month").max()
    old, new = convert(series.filter(~is_last)), convert(series.filter(is_last))
    outputs = {
        "update": lambda fit: fit.update(new).predict(),
        "explain_predictions": lambda fit: fit.explain_predictions(),
    }
    yield from list_output_jobs("forecast fit", partial(FORECASTER.fit, old), outputs)


JOB_LISTS = (
    list_result_jobs,
    list_fit_jobs,
    list_estimator_jobs,
    list_split_jobs,
    list_forecast_jobs,
)
