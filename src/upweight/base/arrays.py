"""Array types, and array utilities for every layer."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Records = NDArray[Any]  # an array with a structured dtype
type Record = Any  # one element of `Records`; a kernel reads and writes its fields as attributes

_MIN_RADIX_RUN_COUNT = 128


def find_run_offsets(*keys: Floats | Ints) -> Ints:
    """Return the offset of each run of rows with equal keys, followed by the row count.

    >>> find_run_offsets(np.array([1, 1, 4, 5, 5])).tolist()
    [0, 2, 3, 5]
    """
    is_boundary = np.empty(len(keys[0]) + 1, dtype=bool)
    is_boundary[0] = is_boundary[-1] = True
    np.not_equal(keys[0][1:], keys[0][:-1], out=is_boundary[1:-1])
    for key in keys[1:]:
        is_boundary[1:-1] |= key[1:] != key[:-1]
    return is_boundary.nonzero()[0]


def search_sorted(
    values: Floats | Ints, keys: Floats | Ints, side: Literal["left", "right"] = "left"
) -> Ints:
    """Return `np.searchsorted`, faster if `keys` is a slice of strictly ascending `values`.

    >>> search_sorted(np.array([1, 4, 5, 7]), np.array([4, 5]), "right").tolist()
    [2, 3]
    """
    start = int(np.searchsorted(values, keys[0])) if len(keys) else 0
    stop = start + len(keys)
    window = values[start : stop + 1]
    if np.array_equal(values[start:stop], keys) and (window[1:] > window[:-1]).all():
        return np.arange(start + (side == "right"), stop + (side == "right"))
    return np.searchsorted(values, keys, side)


def pad_array(array: NDArray[Any], *shape: int) -> NDArray[Any]:
    """Return `array` itself if it has this `shape`, and otherwise a zero-padded copy."""
    if array.shape == shape:
        return array
    padded = np.zeros(shape, dtype=array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def get_leading_columns(x: Floats, max_count: int) -> Floats:
    """Return the first columns of `x`, or `x` itself if it has no more, which pickle can share."""
    return x if x.shape[1] <= max_count else x[:, :max_count]


def to_kernel_array(values: NDArray[Any]) -> NDArray[Any]:
    """Return `values` as a writable C-ordered array, so that a kernel has a single signature."""
    flags = values.flags
    return values if flags.c_contiguous and flags.writeable else values.copy()


def view_read_only(values: Floats) -> Floats:
    """Return a read-only view, so that a kernel's input has a single signature without a copy."""
    values = values.view()
    values.flags.writeable = False
    return values


def factorize_indices(indices: Ints) -> tuple[Ints, Ints]:
    """Return `values` and `codes` with values[codes] == indices, in linear time.

    `values` is the range of the non-empty `indices`, or `indices` itself if that is shorter.

    >>> [each.tolist() for each in factorize_indices(np.array([4, 6, 4, 4]))]
    [[4, 5, 6], [0, 2, 0, 0]]
    """
    first, stop = int(indices.min()), int(indices.max()) + 1
    if stop - first > len(indices):
        return indices, np.arange(len(indices))
    return np.arange(first, stop), indices - first if first else indices


def argsort_indices(indices: Ints) -> Ints:
    """Return the stable sort order of non-negative indices. Short dtypes sort in linear time."""
    dtype = np.min_scalar_type(indices.max(initial=0))
    return np.argsort(indices.astype(dtype), kind="stable")


def argsort_values(values: Floats) -> Ints:
    """Return the stable sort order of finite values, in linear time if they are evenly spread.

    NumPy merges ascending runs, which is slow for many of them, as in a panel sorted by group. A
    radix sort on 16 bits first leaves it little or nothing to do.
    """
    low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
    run_count = np.count_nonzero(values[1:] < values[:-1]) + 1
    if run_count < _MIN_RADIX_RUN_COUNT or not 1e-300 < high / 2 - low / 2 < 1e300:
        return np.argsort(values, kind="stable")
    keys = np.multiply(
        values - low, 65535 / (high - low), np.empty(len(values), np.uint16), casting="unsafe"
    )
    order = np.argsort(keys, kind="stable")
    values = values.take(order)
    return order if (values[1:] >= values[:-1]).all() else order[np.argsort(values, kind="stable")]


def argsort_within_runs(run_offsets: Ints, indices: Ints) -> Ints:
    """Return the stable order that sorts the non-negative `indices` within each run."""
    order = argsort_indices(indices)
    run_index = np.arange(len(run_offsets) - 1).repeat(np.diff(run_offsets))
    return order[argsort_indices(run_index[order])]
