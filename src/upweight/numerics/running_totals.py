"""Running totals by key, read part of the way through a batch."""

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import kernel


def sum_earlier_rows(
    totals: Floats, keys: Ints, values: Floats, request_keys: Ints, limits: Ints, split: int
) -> Floats:
    """Add `values` to `totals` by key, and return each request's total after `limits` rows.

    `limits` ascends before `split`, and again from there. An unknown key has a total of zero.
    """
    out = np.zeros((len(limits), totals.shape[1]))
    _sum_earlier_rows(totals, keys, np.ascontiguousarray(values), request_keys, limits, split, out)
    return out


@kernel
def _sum_earlier_rows(
    totals: Floats,
    keys: Ints,
    values: Floats,
    request_keys: Ints,
    limits: Ints,
    split: int,
    out: Floats,
) -> None:
    first, second = 0, split
    for row in range(len(keys) + 1):
        while True:
            if first < split and limits[first] <= row:
                request, first = first, first + 1
            elif second < len(limits) and limits[second] <= row:
                request, second = second, second + 1
            else:
                break
            for k in range(out.shape[1] if 0 <= request_keys[request] < len(totals) else 0):
                out[request, k] = totals[request_keys[request], k]
        for k in range(out.shape[1] if row < len(keys) else 0):
            totals[keys[row], k] += values[row, k]
