"""The default backtest, frame in to frame out, beside polars-online and a scikit-learn loop."""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

import upweight as uw
from benchmarks.harness import (
    Comparison,
    measure_interleaved,
    measure_peak_megabytes,
    measure_seconds,
)
from benchmarks.tables import get_feature_names, make_drifting_table, make_panel

SHAPES = {
    "wide: 5,000 rows, 40 features": (lambda: make_drifting_table(5_000, 40), 4),
    "long: 200,000 rows, 8 features": (lambda: make_drifting_table(200_000, 8), 8),
    "tall: 2 million rows, 20 features": (lambda: make_drifting_table(2_000, 20, 1_000), 50),
    "groups: 1,000 of 2,500 rows, 3 features": (lambda: make_panel(2_500, 3, 1_000), 25),
}


def run_upweight(table: pl.DataFrame) -> pl.DataFrame:
    group = "group" if "group" in table.columns else None
    workflow = uw.Workflow(time="time", target="y", group=group, per_group=bool(group))
    return uw.backtest(workflow, table).predictions


def run_polars_online(table: pl.DataFrame) -> pl.DataFrame:
    """Sixteen half-lives, averaged, with every other setting at its default."""
    return run_ewridge(table, half_life=[2.0**k for k in range(16)], emit_averaged=True)


def run_ewridge(table: pl.DataFrame, **settings: object) -> pl.DataFrame:
    """polars-online's regression on a simulated table, for each group if it has any."""
    import polars_online as po

    spec = po.spec.ewridge(
        "fit",
        targets=["y"],
        features=get_feature_names(table),
        clock="time",
        gap_cap=1e9,
        **settings,
        **({"group": "group"} if "group" in table.columns else {}),
    )
    with warnings.catch_warnings(action="ignore"):
        return table.online.fit_predict([spec])


def time_sklearn_loop(table: pl.DataFrame, sample_size: int = 12) -> float:
    """Seconds to refit eight half-lives at every origin, from a sample of the origins."""
    from sklearn.linear_model import LinearRegression

    x, y = table.drop("date", "ridership").to_numpy(), table["ridership"].to_numpy()
    origins = np.arange(len(y) // 2, len(y))

    def run_loop() -> None:
        for origin in origins[np.linspace(0, len(origins) - 1, sample_size).astype(int)]:
            for half_life in 2.0 ** np.arange(4, 12):
                weights = 0.5 ** (np.arange(origin)[::-1] / half_life)
                model = LinearRegression().fit(x[:origin], y[:origin], weights)
                model.predict(x[origin : origin + 1])

    return measure_seconds(run_loop) * len(origins) / sample_size


def run_comparisons() -> Iterator[Comparison]:
    # First, because the peer's gigabytes are freed on another thread for a while after it ends.
    chicago, workflow = uw.datasets.chicago(), uw.Workflow(time="date", target="ridership")
    upweight_cost = measure_seconds(lambda: uw.backtest(workflow, chicago).predictions)
    yield Comparison(
        "backtest, Chicago", "scikit-learn loop", upweight_cost, time_sklearn_loop(chicago), 1000
    )
    for shape, (make_table, target) in SHAPES.items():
        table = make_table()
        run_polars_online(table.head(100))
        jobs = partial(run_upweight, table), partial(run_polars_online, table)
        if len(table) < 1_000_000:
            upweight_cost, peer_cost = measure_interleaved(*jobs, budget=5)
        else:  # the peer takes too long to repeat
            upweight_cost = measure_seconds(jobs[0])
            peer_cost = measure_seconds(jobs[1], warm=False)
        yield Comparison(f"backtest, {shape}", "polars-online", upweight_cost, peer_cost, target)
    peak = measure_peak_megabytes(
        "from benchmarks.core import make_drifting_table, run_upweight\n"
        "run_upweight(make_drifting_table(2_000, 20, 1_000))"
    )
    frame = make_drifting_table(2_000, 20, 1_000).estimated_size("mb")
    yield Comparison("backtest, tall: whole process", "3 times the frame", peak, 3 * frame, 1, "MB")
