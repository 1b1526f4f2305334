"""Every call and command at three sizes, and unusual shapes, beside the fastest peer or a floor.

UPWEIGHT_SWEEP_SIZES selects the row counts, as in "1000,100000". Unusual shapes run only if one is
at least 100,000, and growth only if one is at least a million.
"""

import os
from collections.abc import Iterator

from benchmarks.harness import Comparison
from benchmarks.sweep import analysis, calls, commands, outputs, shapes
from benchmarks.sweep.jobs import LARGE_ROW_COUNT, compare_jobs

DEFAULT_SIZES = "1000,100000,5000000"


def run_comparisons() -> Iterator[Comparison]:
    sizes = list(map(int, (os.environ.get("UPWEIGHT_SWEEP_SIZES") or DEFAULT_SIZES).split(",")))
    for row_count in sizes:
        yield from compare_jobs(calls.make_table(row_count), calls.JOB_LISTS)
        if row_count <= LARGE_ROW_COUNT:  # an explanation has 18 rows per input row
            yield from compare_jobs(analysis.make_table(row_count), analysis.JOB_LISTS)
            yield from compare_jobs(calls.make_table(row_count), outputs.JOB_LISTS)
        yield from commands.compare_at_size(row_count)
    yield from shapes.compare_one_row()
    if max(sizes) >= 100_000:
        yield from shapes.compare_unusual_shapes()
    if max(sizes) >= LARGE_ROW_COUNT:
        yield from shapes.compare_growth()
