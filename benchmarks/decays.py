"""Backtests under a window, a linear decay and a power decay, and how their cost grows."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

import upweight as uw
from benchmarks.core import run_ewridge
from benchmarks.harness import Comparison, measure_peak_megabytes, measure_seconds
from benchmarks.tables import get_feature_names, make_drifting_table, make_panel

SHAPES = {
    "5,000 rows, 40 features": (lambda: make_drifting_table(5_000, 40), 250),
    "200,000 rows, 8 features": (lambda: make_drifting_table(200_000, 8), 1_000),
    "500,000 rows, 20 features, 1,000 a time": (lambda: make_drifting_table(500, 20, 1_000), 125),
    "1,000 groups of 500 rows, 3 features": (lambda: make_panel(500, 3, 1_000), 100),
}
# Each decay for a table of so many times. Its length grows with them, which is the harder case.
SCALED_DECAYS = {
    "window": lambda times: uw.Window(times / 4),
    "linear decay": lambda times: uw.LinearDecay(times / 4),
    "power decay": lambda times: uw.PowerDecay(1, times / 100),
}


def run_upweight(table: pl.DataFrame, decay: object) -> pl.DataFrame:
    group = "group" if "group" in table.columns else None
    workflow = uw.Workflow(time="time", target="y", decay=decay, group=group, per_group=bool(group))
    return uw.backtest(workflow, table).predictions


def run_polars_online(table: pl.DataFrame, length: int) -> pl.DataFrame:
    """Equal weights in the window, solved once for each time."""
    return run_ewridge(
        table,
        half_life=float("inf"),
        window_size=float(length),
        solve_every=1.0,
        snapshot_every=1.0,
    )


def run_rolling_ols(table: pl.DataFrame, length: int) -> np.ndarray:
    """One series with a row a time, from the window before the middle row on."""
    from statsmodels.regression.rolling import RollingOLS

    rows = table[len(table) // 2 - length :]
    x = rows.select(pl.lit(1.0), *get_feature_names(table)).to_numpy()
    terms = RollingOLS(rows["y"].to_numpy(), x, length).fit(params_only=True).params
    return np.einsum("ij,ij->i", x[length:], terms[length - 1 : -1])


def time_numpy_refits(table: pl.DataFrame, decay: object, sample_size: int = 10) -> float:
    """Seconds to solve the normal equations at every origin, from a sample of the origins."""
    x, y = table.select(pl.lit(1.0), *get_feature_names(table)).to_numpy(), table["y"].to_numpy()
    origins, times = np.arange(len(y) // 2, len(y)), table["time"].to_numpy()

    def run_loop() -> None:
        for origin in origins[np.linspace(0, len(origins) - 1, sample_size).astype(int)]:
            rows = slice(max(0, origin - getattr(decay, "zero_at", origin)), origin)
            ages = times[origin - 1] - times[rows]
            is_linear = isinstance(decay, uw.LinearDecay)
            weights = 1 - ages / decay.zero_at if is_linear else 1 / (1 + ages / decay.scale)
            weighted = x[rows].T * weights
            x[origin] @ np.linalg.solve(weighted @ x[rows], weighted @ y[rows])

    return measure_seconds(run_loop) * len(origins) / sample_size


def run_comparisons() -> Iterator[Comparison]:
    for shape, (make_table, length) in SHAPES.items():
        table, job = make_table(), f"window: {shape}"
        upweight_cost = measure_seconds(partial(run_upweight, table, uw.Window(length)))
        yield Comparison(
            job,
            "polars-online",
            upweight_cost,
            measure_seconds(partial(run_polars_online, table, length)),
            2,
        )
        if table["time"].is_unique().all():
            yield Comparison(
                job,
                "RollingOLS",
                upweight_cost,
                measure_seconds(partial(run_rolling_ols, table, length)),
                2,
            )
            for name, decay in ("linear", uw.LinearDecay(length)), ("power", uw.PowerDecay(1, 30)):
                upweight_cost = measure_seconds(partial(run_upweight, table, decay))
                peer_cost = time_numpy_refits(table, decay)
                yield Comparison(
                    f"{name} decay: {shape}", "NumPy refits", upweight_cost, peer_cost, 2
                )
    sizes = 200_000, 2_000_000
    for name, decay_for in SCALED_DECAYS.items():
        job, peer = f"{name}: 2 million rows", "12 times a tenth of them"
        small, large = (
            measure_seconds(partial(run_upweight, make_drifting_table(n, 8), decay_for(n)))
            for n in sizes
        )
        yield Comparison(job, peer, large, 12 * small, 1)
        code = "from benchmarks.decays import *\n"
        code += "run_upweight(make_drifting_table({0}, 8), SCALED_DECAYS[{1!r}]({0}))"
        small, large = (measure_peak_megabytes(code.format(n, name)) for n in sizes)
        yield Comparison(job, peer, large, 12 * small, 1, "MB")
