"""Quantiles, counts, explanations, checks and drift, on 17 features and 8 rows per timestamp."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import polars as pl

import upweight as uw
from benchmarks.core import run_polars_online
from benchmarks.forecasts import FORECASTER, simulate_table
from benchmarks.sweep import peers
from benchmarks.sweep.jobs import Job, make_workflow
from benchmarks.sweep.peers import FLOOR, extrapolate_seconds
from benchmarks.tables import get_feature_names, make_drifting_table, make_panel

ROWS_PER_TIME, TRAINING_ROW_COUNT = 8, 4_000
DECILES = [k / 10 for k in range(1, 10)]


def make_table(row_count: int) -> pl.DataFrame:
    return make_drifting_table(row_count // ROWS_PER_TIME, 17, ROWS_PER_TIME, seed=1)


def split_table(table: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the first rows for training, and every row's features at later times."""
    train = table.head(TRAINING_ROW_COUNT)
    return train, table.drop("y").with_columns(pl.col("time") + train["time"].max() + 1)


def list_fit_jobs(table: pl.DataFrame, convert: Callable) -> Iterator[Job]:
    train, new = map(convert, split_table(table))
    fit, pipeline = make_workflow().fit(train), peers.fit_pipeline(train)
    names = get_feature_names(table)
    offsets = np.quantile(train["y"].to_numpy() - pipeline.predict(train[names]), DECILES)
    yield Job(
        "predict, nine quantiles",
        partial(fit.predict, new, quantiles=DECILES),
        "Pipeline plus constants, as floor",
        lambda: pipeline.predict(new[names]) + offsets[:, None],
        FLOOR,
    )
    explain = partial(fit.explain_predictions, new)
    floor = lambda: convert(peers.explain_pipeline(pipeline, new[names]))  # noqa: E731
    yield Job("explain_predictions", explain, "Pipeline's terms, as floor", floor, FLOOR)
    floor = lambda: np.argwhere(np.abs(pipeline[0].transform(new[names])) > 8)  # noqa: E731
    yield Job("check_rows", partial(fit.check_rows, new), "z-scores, as floor", floor, FLOOR)


def list_count_jobs(table: pl.DataFrame, convert: Callable) -> Iterator[Job]:
    from sklearn.linear_model import PoissonRegressor

    counts = np.random.default_rng(0).poisson(np.exp(0.1 * table["y"].to_numpy()))
    table, half_life = table.with_columns(y=counts), table["time"].max() / 10
    data, workflow = convert(table), make_workflow(family="poisson")
    online = extrapolate_seconds(peers.run_river_poisson, table, 5_000)
    backtest = lambda: uw.backtest(workflow, data).predictions  # noqa: E731
    yield Job("backtest, counts", backtest, "river, one rate", online, 2)
    create_model = partial(PoissonRegressor, alpha=0, solver="newton-cholesky")
    yield Job(
        "fit, half-life, counts",
        partial(make_workflow(family="poisson", decay=half_life).fit, data),
        "PoissonRegressor",
        partial(peers.fit_weighted, create_model(), data, lambda ages: 0.5 ** (ages / half_life)),
        1,
    )
    train, new = map(convert, split_table(table))
    run_peer = partial(
        peers.fit_pipeline(train, create_model()).predict, new[get_feature_names(table)]
    )
    yield Job("predict, counts", partial(workflow.fit(train).predict, new), "Pipeline", run_peer, 1)


def list_drift_jobs(table: pl.DataFrame, convert: Callable) -> Iterator[Job]:
    data, workflow = convert(table), make_workflow()
    yield Job(
        "detect_drift",
        lambda: uw.detect_drift(workflow, data).change_points,
        "ruptures",
        extrapolate_seconds(peers.run_ruptures, table, 1_000),
        2,
    )
    online = extrapolate_seconds(run_polars_online, table, 10_000)
    yield Job("tune_decay", partial(uw.tune_decay, workflow, data), "polars-online", online, 1)


def list_panel_jobs(table: pl.DataFrame, convert: Callable) -> Iterator[Job]:
    """Predict for 25 groups whose hourly cycle and curved effect activate the structure stage."""
    hour = pl.col("time") % 24
    panel = make_panel(len(table) // 25 + 400, 6, 25, seed=2).with_columns(
        time=(3_600_000 * pl.col("time")).cast(pl.Datetime("ms")),
        y=pl.col("y") + 3 * (hour * np.pi / 12).sin() + pl.col("x0") ** 2 + pl.col("group") % 5,
        hour=hour,
    )
    train, new = convert(panel.head(10_000)), convert(panel.tail(len(table)).drop("y"))
    fit = make_workflow(group="group", features=get_feature_names(panel)).fit(train)
    run_peer = partial(peers.fit_calendar_pipeline(train).predict, new)
    yield Job("predict, hourly panel", partial(fit.predict, new), "Pipeline, splines", run_peer, 1)
    forecast = FORECASTER.fit(convert(simulate_table(len(table) // 100, 100)))
    yield Job(
        "predict_totals",
        partial(forecast.predict_totals, "series", level=0.9),
        "the forecasts to sum, as floor",
        partial(forecast.predict, level=0.9),
        FLOOR,
    )


JOB_LISTS = list_fit_jobs, list_count_jobs, list_drift_jobs, list_panel_jobs
