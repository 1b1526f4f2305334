"""Small jobs that between them call the kernels of every model, for the `compile` command."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import polars as pl

import upweight as uw

_DAY_COUNT, _STORE_COUNT = 400, 3
_QUANTILES = [0.1, 0.9]


def _simulate_sales() -> pl.DataFrame:
    """Simulate what the experts look for, since those that find nothing never run a kernel."""
    rng = np.random.default_rng(0)
    day, store = np.divmod(np.arange(_DAY_COUNT * _STORE_COUNT), _STORE_COUNT)
    price, noise = rng.normal(size=(2, len(day)))
    level = rng.normal(size=_DAY_COUNT).cumsum()[day] + 6 * (day % 7 > 4) + 4 * store
    sales = np.abs(100 + level + 3 * np.abs(price) + noise)
    columns = {
        "day": np.datetime64("2024-01-01") + day,
        "store": store.astype(str),
        "price": np.where(rng.random(len(day)) < 0.02, np.nan, price),
        "item": rng.integers(0, 40, len(day)).astype(str),
        "sales": sales,
        "visits": sales + noise,
        "is_busy": sales + 5 * noise > np.median(sales),
        "size": np.digitize(price + noise, [-1, 1]).astype(str),
    }
    return pl.DataFrame(columns, nan_to_null=True)


def _run_workflow(target: str = "sales", **options: Any) -> None:
    options = {"group": "store", "features": ["price", "item"]} | options
    workflow, data = uw.Workflow("day", target, **options), _simulate_sales()
    quantiles = _QUANTILES if target == "sales" else None
    result = uw.backtest(workflow, data, quantiles=quantiles)
    str(result.choose_threshold() if target == "is_busy" else result)
    fit = workflow.fit(data[: -2 * _STORE_COUNT]).update(data[-2 * _STORE_COUNT : -_STORE_COUNT])
    fit.predict(data[-_STORE_COUNT:], quantiles=quantiles)
    str(fit)


def _run_forecaster(**options: Any) -> None:
    data = _simulate_sales().fill_null(0)
    forecaster = uw.Forecaster(
        "day", "sales", group="store", horizon=7, features="price", **options
    )
    fit = forecaster.fit(data)
    fit.predict(fit.future().fill_null(0), quantiles=_QUANTILES)
    str(uw.backtest(forecaster, data, level=0.8))


def _run_hourly_forecaster() -> None:
    hour = pl.datetime(2024, 1, 1) + pl.duration(hours=pl.int_range(pl.len()))
    data = pl.concat([_simulate_sales()] * 2)
    data = data.select(hour=hour, sales=pl.col("visits") + 9 * hour.dt.hour())
    uw.Forecaster("hour", "sales", horizon=24).fit(data).predict()


def _run_numeric_time() -> None:
    data = _simulate_sales().with_row_index("step")
    workflow = uw.Workflow("step", "sales", features=["price"])
    workflow.fit(data).explain_predictions(data.tail(1))
    str(uw.detect_drift(workflow, data))


def _run_tall_table() -> None:
    """Reach the kernels that only a large batch with long timestamps uses."""
    values = np.random.default_rng(0).normal(size=(80_000, 9))
    data = pl.DataFrame(values).with_columns(step=pl.int_range(pl.len()) // 4_000)
    uw.backtest(uw.Workflow("step", "column_0"), data, start=1)


def _run_large_prediction() -> None:
    """Reach the kernels that only many queries of a model per group use."""
    data = _simulate_sales()
    fit = uw.Workflow("day", "sales", group="store", features=["price"], per_group=True).fit(data)
    fit.predict(pl.concat([data] * 10))


def _run_tracking() -> None:
    data = _simulate_sales().filter(store="0").select("day", "price", "sales")
    for decay in "auto", "30d":
        str(uw.covariance(data, "day", decay))
        str(uw.slopes(data, "day", x="price", y="sales", decay=decay))


_STEPS = [
    uw.steps.Lag("sales", ago="7d"),
    uw.steps.Rolling("sales", rows=3),
    uw.steps.Rolling("sales", over="9d"),
    uw.steps.DecayedMean("sales", half_life="9d"),
]
# Neighbours in this order share few kernels, so that one process seldom waits for another.
WORKLOADS: dict[str, Callable[[], None]] = {
    "default": _run_workflow,
    "tracking": _run_tracking,
    "window": partial(_run_workflow, decay=uw.Window("90d"), features=["price"]),
    "power decay": partial(_run_workflow, decay=uw.PowerDecay(), features=["price"]),
    "forecast": partial(_run_forecaster, past_features="visits"),
    "two classes": partial(_run_workflow, "is_busy"),
    "counts": partial(_run_workflow, family="poisson"),
    "one series": partial(_run_workflow, group=None, features=["price"]),
    "per group": partial(_run_workflow, per_group=True, features=["price"], steps=_STEPS),
    "three classes": partial(_run_workflow, "size"),
    "numeric time": _run_numeric_time,
    "tall table": _run_tall_table,
    "hourly forecast": _run_hourly_forecaster,
    "blend": partial(_run_workflow, model="blend"),
    "convex": partial(_run_workflow, model="convex", features=["visits", "price"]),
    "half-life": partial(_run_workflow, decay="30d"),
    "trees": partial(_run_workflow, model="trees"),
    "two-class blend": partial(_run_workflow, "is_busy", model="blend"),
    "count blend": partial(_run_workflow, family="poisson", model="blend"),
    "two-class trees": partial(_run_workflow, "is_busy", model="trees"),
    "count trees": partial(_run_workflow, family="poisson", model="trees"),
    "large prediction": _run_large_prediction,
    "forecast blend": partial(_run_forecaster, model="blend"),
}


def run_workload(name: str) -> None:
    with warnings.catch_warnings(action="ignore", category=uw.UpweightWarning):
        WORKLOADS[name]()
