import numpy as np
import polars as pl
import pytest

from upweight.base.buffers import allocate_reusable

SHAPE = 7, 10_007


def test_allocate_reusable_reuses_memory_of_released_array():
    address = allocate_reusable(*SHAPE).ctypes.data
    competitor = np.empty(SHAPE)  # takes the address if it went back to the allocator
    assert allocate_reusable(*SHAPE).ctypes.data == address != competitor.ctypes.data


@pytest.mark.parametrize(
    "retain", [lambda x: x.T[:, 3], lambda x: x[3].data, lambda x: pl.Series(x[3])]
)
def test_allocate_reusable_keeps_memory_while_view_exists(retain):
    array = allocate_reusable(*SHAPE)
    array.fill(1)
    view = retain(array)
    del array
    for other in [allocate_reusable(*SHAPE) for _ in range(20)]:
        other.fill(2)
    assert (np.asarray(view) == 1).all()
