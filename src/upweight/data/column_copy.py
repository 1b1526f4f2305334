"""Copy long columns into a design matrix, and sum them in the same pass."""

from collections.abc import Sequence

import numpy as np

from upweight.base.arrays import Floats, view_read_only
from upweight.base.jit import kernel
from upweight.base.parallel import map_parallel
from upweight.numerics.simd import VECTOR_WIDTH, broadcast, load_vector, store, sum_lanes

_TASK_SIZE = 400_000  # in elements


def copy_columns(columns: Sequence[Floats], weight: Floats, out: Floats) -> Floats:
    """Write `columns` to the column-major `out`, and return their sums, weighted unless empty."""
    sums, step = np.empty(len(columns)), max(_TASK_SIZE // len(out), 1)

    def copy_range(start: int) -> None:
        for j, values in enumerate(columns[start : start + step], start):
            sums[j] = _copy_column(view_read_only(np.ascontiguousarray(values)), weight, out[:, j])

    map_parallel(copy_range, range(0, len(columns), step))
    return sums


@kernel
def _copy_column(values: Floats, weight: Floats, out: Floats) -> float:
    vector_count, sums = len(values) // VECTOR_WIDTH, broadcast(0.0)
    for i in range(vector_count):
        vector = load_vector(values, i)
        store(out, i, vector)
        sums = sums + (load_vector(weight, i) * vector if len(weight) else vector)
    total: float = sum_lanes(sums)
    for i in range(vector_count * VECTOR_WIDTH, len(values)):
        out[i] = values[i]
        total += weight[i] * values[i] if len(weight) else values[i]
    return total
