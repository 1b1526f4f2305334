"""Long runs of rows in the compressed form of `numerics.run_compression`, on several threads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.parallel import get_thread_count, map_parallel
from upweight.numerics.moments import FIRST_FEATURE, allocate_moment_scratch, get_packed_size
from upweight.numerics.run_compression import (
    MIN_RUN_ROWS,
    Runs,
    compress_runs,
    count_compressed_rows,
    expand_runs,
)

_MIN_RATIO = 2  # of a run's rows to its compressed rows
_PARTS_PER_THREAD = 2


@dataclass(frozen=True)
class CompressedRuns:
    """Rows, and their compressed form."""

    original: Runs
    compressed: Runs
    moments: Floats  # as in `compress_runs`

    @classmethod
    def from_runs(cls, rows: Runs) -> Self:
        feature_count, sizes = len(rows.x), np.diff(rows.offsets)
        size = count_compressed_rows(feature_count)
        is_long = sizes >= max(_MIN_RATIO * size, MIN_RUN_ROWS)
        offsets = np.append(0, np.where(is_long, size, sizes).cumsum())
        y, weight = np.zeros((2, offsets[-1]))
        compressed = Runs(np.empty((feature_count, len(y))), y, weight, offsets)
        moments = np.empty(
            (len(sizes), get_packed_size(feature_count) + FIRST_FEATURE + feature_count)
        )

        def compress_part(first_run: int, stop_run: int) -> None:
            scratch = allocate_moment_scratch(feature_count)
            compress_runs(
                rows, first_run, stop_run, compressed, moments, scratch.tile, scratch.block
            )

        _map_parts(compress_part, rows.offsets)
        return cls(rows, compressed, moments)

    def select_values[Array: (Floats, Ints)](self, values: Array) -> Array:
        """Return, for each compressed row, the entry of `values` at the first row of its run."""
        return values[self.original.offsets[:-1]].repeat(np.diff(self.compressed.offsets))

    def expand_values(self, values: Floats) -> Floats:
        """Convert affine functions (functions, compressed rows) to (functions, original rows)."""
        values, rows = np.ascontiguousarray(values), self.original
        out = np.empty((len(values), len(rows.y)))

        def expand_part(first_run: int, stop_run: int) -> None:
            slopes = np.empty((len(values), len(rows.x)))
            expand_runs(rows, first_run, stop_run, self.compressed, values, slopes, out)

        _map_parts(expand_part, rows.offsets)
        return out


def _map_parts(function: Callable[[int, int], None], offsets: Ints) -> None:
    """Call `function(first_run, stop_run)` in parallel, on parts with similar row counts."""
    row_bounds = np.linspace(0, offsets[-1], _PARTS_PER_THREAD * get_thread_count() + 1)
    bounds = sorted(set(offsets.searchsorted(row_bounds).tolist()))
    map_parallel(lambda index: function(*bounds[index : index + 2]), range(len(bounds) - 1))


def has_long_runs(offsets: Ints, feature_count: int) -> bool:
    """Return whether the runs' moments take at most a quarter of the memory of their rows."""
    moment_count = (len(offsets) - 1) * (get_packed_size(feature_count) + feature_count)
    return bool(0 < 4 * moment_count <= offsets[-1] * feature_count)
