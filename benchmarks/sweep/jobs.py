"""Time lists of jobs on one table, as a polars frame and as a pandas frame."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import polars as pl

import upweight as uw
from benchmarks.harness import Comparison, measure_interleaved

LARGE_ROW_COUNT = 1_000_000
make_workflow = partial(uw.Workflow, "time", "y")


class Job(NamedTuple):
    """One call, and its peer's."""

    name: str
    run_upweight: Callable[[], object]
    peer: str
    run_peer: Callable[[], object] | float  # or its seconds, if they are already measured
    target: float  # as in `Comparison`


type JobList = Callable[[pl.DataFrame, Callable], Iterable[Job]]


def measure_at_size(row_count: int, *functions: Callable[[], object]) -> list[float]:
    """Return each function's best time. Those on smaller tables have compiled every kernel."""
    is_large = row_count >= LARGE_ROW_COUNT
    return measure_interleaved(*functions, warm=not is_large, budget=4 if is_large else 0.3)


def compare_jobs(table: pl.DataFrame, job_lists: Iterable[JobList]) -> Iterator[Comparison]:
    """Each job list receives `table`, and the function that converts a frame to the library."""
    for library, convert in ("polars", lambda frame: frame), ("pandas", pl.DataFrame.to_pandas):
        for list_jobs in job_lists:
            for name, run_upweight, peer, run_peer, target in list_jobs(table, convert):
                costs = (
                    measure_at_size(len(table), run_upweight, run_peer)
                    if callable(run_peer)
                    else (*measure_at_size(len(table), run_upweight), run_peer)
                )
                yield Comparison(f"{name}, {len(table):,} rows, {library}", peer, *costs, target)
