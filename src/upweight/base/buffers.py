"""Reuse the memory of large temporary arrays.

The C allocator returns a large freed block to the operating system, so the next batch would pay a
page fault for every 4 kB of it. That costs more than filling the array.
"""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from upweight.base.arrays import Floats

_MIN_SIZE, _MAX_SIZE = 2**15, 2**22  # elements; other arrays are allocated as usual
_MAX_FREE_COUNT = 6
_CACHE_LINE_BYTES = 64
_free_buffers: deque[Floats] = deque(maxlen=_MAX_FREE_COUNT)  # its operations are atomic


def allocate_reusable(*shape: int) -> Floats:
    """Return `np.empty(shape)`, whose memory is reused once no view of it remains."""
    size = math.prod(shape)
    if not _MIN_SIZE <= size <= _MAX_SIZE:
        return np.empty(shape)
    buffer = _take_buffer(size)
    # The base of this array is not an array, so it is the base of all its own views.
    array = np.frombuffer(buffer.data, count=size)
    weakref.finalize(array, _free_buffers.append, buffer).atexit = False
    return array.reshape(shape)


def allocate_aligned(*shape: int) -> Floats:
    """As `allocate_reusable`, but the array starts on a cache line."""
    size = math.prod(shape)
    buffer = allocate_reusable(size + _CACHE_LINE_BYTES // 8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES // 8
    return buffer[offset : offset + size].reshape(shape)


def _take_buffer(size: int) -> Floats:
    """Return a buffer of at most twice `size`, which bounds the waste if the array is retained."""
    with suppress(IndexError):
        for _ in range(len(_free_buffers)):
            buffer = _free_buffers.pop()
            if size <= len(buffer) <= 2 * size:
                return buffer
            _free_buffers.appendleft(buffer)
    return np.empty(size)
