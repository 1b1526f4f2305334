"""The size of a report on a million rows."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

import upweight as uw
from benchmarks.harness import Comparison


def make_panel(groups: int, times: int) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(times, groups))
    slope = 1 + np.cumsum(rng.normal(scale=0.03, size=(times, groups)), axis=0)
    return pl.DataFrame(
        {
            "t": np.repeat(np.arange(times), groups),
            "store": np.tile(np.arange(groups), times),
            "x": x.ravel(),
            "y": (slope * x + rng.normal(size=x.shape)).ravel(),
        }
    )


def run_comparisons() -> Iterator[Comparison]:
    workflow = uw.Workflow(time="t", target="y", group="store", per_group=True)
    for groups, times in ((1000, 1000), (1, 1_000_000)):
        result = uw.backtest(workflow, make_panel(groups, times), level=0.9)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "report.html"
            result.report(path)
            size = path.stat().st_size / 1e6
        job = f"Report on a million rows in {groups:,} series"
        yield Comparison(job, "a budget of 2 MB", size, 2.0, target=1.0, unit="MB")
