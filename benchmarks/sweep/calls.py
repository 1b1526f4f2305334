"""The library's calls on a table of ten features and one row a time."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import upweight as uw
from benchmarks.core import run_polars_online
from benchmarks.forecasts import FORECASTER, simulate_table
from benchmarks.harness import has_external_peers, start_external_peer
from benchmarks.sweep import peers
from benchmarks.sweep.jobs import Job, make_workflow
from benchmarks.sweep.peers import FLOOR, extrapolate_seconds
from benchmarks.tables import get_feature_names, make_drifting_table


def make_table(row_count: int) -> pl.DataFrame:
    return make_drifting_table(row_count, 10)


def list_model_jobs(table: pl.DataFrame, convert: Callable) -> Iterator[Job]:
    from sklearn.linear_model import LogisticRegression, Ridge

    data, span = convert(table), len(table) / 10
    online = extrapolate_seconds(run_polars_online, table, 10_000)
    yield Job(
        "backtest",
        lambda: uw.backtest(make_workflow(), data).predictions,
        "polars-online",
        online,
        2,
    )
    yield Job("fit", partial(make_workflow().fit, data), "polars-online", online, 1)
    fit = make_workflow().fit(table[:1_000])
    later = convert(table.with_columns(pl.col("time") + 1_000))
    yield Job("update", partial(fit.update, later), "polars-online", online, 1)
    train, test = data[: len(table) // 2], data[len(table) // 2 :]
    yield Job(
        "evaluate",
        lambda: uw.evaluate(make_workflow(), train, test).scores(),
        "polars-online",
        online,
        1,
    )
    halving, window = (lambda ages: 0.5 ** (ages / span)), (lambda ages: 1.0 * (ages < 5 * span))
    for name, decay, weights in (
        ("half-life", span, halving),
        ("window", uw.Window(5 * span), window),
    ):
        ridge = partial(peers.fit_weighted, Ridge(), data, weights)
        yield Job(f"fit, {name}", partial(make_workflow(decay=decay).fit, data), "Ridge", ridge, 1)
    errors = partial(peers.compute_robust_errors, table, span)
    run_upweight = lambda: make_workflow(decay=span).fit(data).coefficients("HC3")  # noqa: E731
    yield Job("fit and HC3 errors", run_upweight, "statsmodels", errors, 1)
    classes = convert(table.with_columns(pl.col("y") > 0))
    logistic = partial(peers.fit_weighted, LogisticRegression(), classes, halving)
    run_upweight = partial(make_workflow(decay=span).fit, classes)
    yield Job("fit, half-life, classes", run_upweight, "LogisticRegression", logistic, 1)


def list_prediction_jobs(table: pl.DataFrame, convert: Callable) -> Iterator[Job]:
    fit, pipeline = make_workflow().fit(table[-1_000:]), peers.fit_pipeline(convert(table[:1_000]))
    new = convert(table.drop("y").with_columns(time=len(table)))
    run_peer = partial(pipeline.predict, new[get_feature_names(table)])
    yield Job("predict", partial(fit.predict, new), "Pipeline", run_peer, 1)
    yield Job(
        "predict, intervals",
        partial(fit.predict, new, 0.9),
        "Pipeline without, as floor",
        run_peer,
        FLOOR,
    )
    classes = table[-1_000:].with_columns((pl.col("y") > 0).cast(str))
    fit, pipeline = make_workflow().fit(classes), peers.fit_pipeline(convert(classes))
    run_peer = partial(pipeline.predict_proba, new[get_feature_names(table)])
    yield Job("predict, classes", partial(fit.predict, new), "Pipeline", run_peer, 1)


def list_time_series_jobs(table: pl.DataFrame, convert: Callable) -> Iterator[Job]:
    data = convert(table)
    pair = extrapolate_seconds(run_polars_online, table["time", "x0", "y"], 30_000)
    yield Job(
        "slopes", lambda: uw.slopes(data, "time", "x0", "y").history, "polars-online", pair, 1
    )
    returns = convert(table.drop("y"))
    online = extrapolate_seconds(peers.run_online_covariances, table, 10_000)
    run_upweight = lambda: uw.covariance(returns, "time").covariance()  # noqa: E731
    yield Job("covariance", run_upweight, "polars-online", online, 1)
    if not has_external_peers():
        return
    series = simulate_table(len(table) // 100, 100)
    with start_external_peer("forecast_linear", series) as (run_peer, _):
        series = convert(series)
        yield Job(
            "forecast", lambda: FORECASTER.fit(series).predict(), "mlforecast, linear", run_peer, 1
        )


def list_utility_jobs(table: pl.DataFrame, convert: Callable) -> Iterator[Job]:
    data, times, span = convert(table), table["time"].to_numpy(), len(table) / 10
    run_upweight = partial(uw.weights, data["time"], span)
    floor = lambda: 0.5 ** ((times.max() - times) / span)  # noqa: E731
    yield Job("weights", run_upweight, "NumPy floor", floor, FLOOR)
    matrix = table.to_numpy()

    def cut() -> tuple[np.ndarray, np.ndarray]:
        is_early = times < np.quantile(times, 0.75)
        return matrix[is_early], matrix[~is_early]

    yield Job("split", lambda: tuple(uw.splits.by_time(data, "time")), "NumPy floor", cut, FLOOR)
    if data is table:
        with tempfile.TemporaryDirectory() as directory:
            table.write_csv(path := Path(directory, "table.csv"))
            run_upweight, floor = partial(uw.read, path, quiet=True), partial(pl.read_csv, path)
            yield Job("read a CSV", run_upweight, "polars.read_csv as floor", floor, FLOOR)


JOB_LISTS = list_model_jobs, list_prediction_jobs, list_time_series_jobs, list_utility_jobs
