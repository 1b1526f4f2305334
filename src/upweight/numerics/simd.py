"""A vector of eight float64 lanes that kernels use like a scalar, one half-life per lane.

LLVM maps the vector to the registers that the processor has. A vector array is a C-ordered float64
array whose last axis has length `VECTOR_WIDTH`; `load` and `store` index it in whole vectors.
Vectors support `+ - * /` with vectors and scalars, negation, and `np.abs`, `np.exp`, `np.log`,
`np.maximum` and `np.minimum`.

Given a tuple of two arrays, `load` and `store` move both vectors as one double-width value. Code
written for one array then runs two independent computations, which hides instruction latency.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import declare_intrinsic, inline_helper

VECTOR_WIDTH = 8
type Vector = Any  # exists only inside kernels
type ArrayOrPair = Floats | tuple[Floats, Floats]

_CACHE_LINE_BYTES = 64
_PREFETCH_ROWS = 16
_LOG_2, _SQRT_2 = math.log(2), math.sqrt(2)
_EXP2_SERIES = tuple(_LOG_2**n / math.factorial(n) for n in range(13))
_EXP2_PADE = tuple(_LOG_2**n / d for n, d in enumerate([1, 2, 9, 72, 1008, 30240]))
_ATANH_SERIES = tuple(1 / (2 * n + 1) for n in range(10))

_declare = partial(declare_intrinsic, "upweight.numerics.simd_intrinsics")
# load(array, i): vector i of a vector array; for a 1-D array, scalar i in every lane.
load = _declare("load")
# load_vector(array, i): scalars 8i to 8i + 7 of any C-ordered array.
load_vector = _declare("load_vector")
# load_unaligned(array, i): scalars i to i + 7 of any C-ordered array.
load_unaligned = _declare("load_unaligned")
# store(array, i, value): write scalars 8i to 8i + 7.
store = _declare("store")
# prefetch(array, i): hint that scalar i will be read soon. It may be out of bounds.
prefetch = _declare("prefetch")
# make_pair(a, b): the double-width value of two vectors or scalars.
make_pair = _declare("make_pair")
sum_lanes = _declare("sum_lanes")
broadcast = _declare("broadcast")
broadcast_last_lane = _declare("broadcast_last_lane")
absolute = _declare("absolute")
# select_greater(a, b, c, d): in each lane, c if a > b, else d.
select_greater = _declare("select_greater")
_round_to_integer, _power_of_two = _declare("round_to_integer"), _declare("power_of_two")
_get_exponent = _declare("get_exponent")


def allocate_vectors(*shape: int) -> Floats:
    """Return zeros of shape (*shape, VECTOR_WIDTH), aligned so that no load spans cache lines."""
    size = math.prod(shape) * VECTOR_WIDTH
    buffer = np.zeros(size + VECTOR_WIDTH)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[offset : offset + size].reshape(*shape, VECTOR_WIDTH)


def grow_vectors(array: Floats, *shape: int) -> Floats:
    """Return a vector array zero-padded to (*shape, VECTOR_WIDTH), copying only if it grows."""
    if array.shape[:-1] == shape:
        return array
    padded = allocate_vectors(*shape)
    padded[tuple(map(slice, array.shape))] = array
    return padded


@inline_helper
def prefetch_rows(row: int, x: Floats, columns: tuple[Floats | Ints, ...], keys: Ints) -> None:
    """Prefetch a later cache line of `x` (features, rows) and of each 1-D array, once per line.

    The processor does not predict reads that advance as slowly as one row per solve.
    """
    if not row % VECTOR_WIDTH:
        row += _PREFETCH_ROWS
        prefetch(keys, row)
        for column in columns:
            prefetch(column, row)
        for j in range(len(x)):
            prefetch(x[j], row)


@inline_helper
def exp2(x: Vector) -> Vector:
    """Compute 2 ** x to a relative error of 1e-15. LLVM's version calls libm once per lane."""
    x = select_greater(x, 1023.0, 1023.0, select_greater(-1023.0, x, -1023.0, x))
    integer = _round_to_integer(x)
    f, c = x - integer, _EXP2_SERIES
    square = f * f
    fourth = square * square
    # Estrin's scheme has a third of the latency of Horner's.
    value = (c[8] + c[9] * f) + square * (c[10] + c[11] * f) + fourth * c[12]
    value = (c[4] + c[5] * f) + square * (c[6] + c[7] * f) + fourth * value
    value = c[0] + (c[1] * f + square * (c[2] + c[3] * f) + fourth * value)
    return value * _power_of_two(integer)


@inline_helper
def compute_exp2_ratio(x: Vector) -> tuple[Vector, Vector]:
    """Return p and q with p / q = 2 ** x to 1e-15, in half the operations of `exp2`.

    q is near 1, and x is clipped to +-1000. It suits a caller that divides anyway.
    """
    x = np.minimum(np.maximum(x, -1000.0), 1000.0)
    integer = _round_to_integer(x)
    f, c = x - integer, _EXP2_PADE
    square = f * f
    even, odd = c[0] + square * (c[2] + square * c[4]), f * (c[1] + square * (c[3] + square * c[5]))
    return (even + odd) * _power_of_two(integer), even - odd


@inline_helper
def log(x: Vector) -> Vector:
    """Compute log(x) = e log(2) + 2 atanh((m - 1) / (m + 1)), for x = m 2 ** e with m near 1."""
    shift = select_greater(x, 1e200, -64.0, select_greater(1e-200, x, 64.0, 0.0))
    scaled = x * _power_of_two(shift)  # neither subnormal nor close to overflow
    exponent = _get_exponent(scaled * _SQRT_2)
    mantissa = scaled * _power_of_two(-exponent)
    s, c = (mantissa - 1.0) / (mantissa + 1.0), _ATANH_SERIES
    square = s * s
    fourth = square * square
    even = c[0] + fourth * (c[2] + fourth * (c[4] + fourth * (c[6] + fourth * c[8])))
    odd = c[1] + fourth * (c[3] + fourth * (c[5] + fourth * (c[7] + fourth * c[9])))
    value = (exponent - shift) * _LOG_2 + (s + s) * (even + square * odd)
    if_positive = select_greater(np.inf, x, value, x)
    return select_greater(x, 0.0, if_positive, select_greater(0.0, x, np.nan, x - np.inf))
