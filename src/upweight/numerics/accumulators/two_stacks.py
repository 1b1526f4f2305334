"""Moments of sliding windows by two-stacks aggregation, under polynomial weights.

No row is ever subtracted, so an expired outlier leaves no rounding error. Each window is merged
from two stacks that meet at a pivot row: the older rows, added from newest to oldest, and the newer
rows, added in time order.

A row's weight is ramp ** degree, where ramp = height - age / window_length. A stack holds the
moments for each order (power of the ramp) up to the degree. Raising the ramp by a constant expands
binomially, so it only adds lower orders to higher ones.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import kernel, kernel_helper
from upweight.numerics.accumulators.base import PackedMoments, RowArrays
from upweight.numerics.moments import (
    FIRST_FEATURE,
    MIN_BLOCK_ROWS,
    MomentScratch,
    allocate_moment_scratch,
    compute_block_moments,
    get_packed_size,
    load_row,
    merge_moments,
)
from upweight.numerics.simd import VECTOR_WIDTH, allocate_vectors, broadcast, load, store


class Windows(NamedTuple):
    """Requests, sorted by model and then by time, each with the row range of its window."""

    output_index: Ints
    model_index: Ints
    reference_tick: Floats
    start: Ints
    stop: Ints


class StackScratch(NamedTuple):
    """The current stack. Its last entry is not an order, but the window being merged."""

    moments: Floats  # (order_count + 1, packed_size, lanes); every lane has the same value
    centers: Floats  # (order_count + 1, column_count)
    row_weights: Floats  # (row_count,)
    merging: MomentScratch


def allocate_stack_scratch(feature_count: int, order_count: int, row_count: int) -> StackScratch:
    """Allocate the scratch arrays of `aggregate_windows`."""
    return StackScratch(
        allocate_vectors(order_count + 1, get_packed_size(feature_count)),
        np.zeros((order_count + 1, FIRST_FEATURE + feature_count)),
        np.empty(row_count),
        allocate_moment_scratch(feature_count),
    )


@kernel
def find_window_rows(
    ticks: Floats, model_offsets: Ints, window_length: float, windows: Windows
) -> None:
    """Write each window's `start` and `stop`: its model's rows with 0 <= age < window_length."""
    start = stop = 0
    for i in range(len(windows.model_index)):
        model, reference_tick = windows.model_index[i], windows.reference_tick[i]
        start, stop = max(start, model_offsets[model]), max(stop, model_offsets[model])
        while stop < model_offsets[model + 1] and ticks[stop] <= reference_tick:
            stop += 1
        while start < stop and reference_tick - ticks[start] >= window_length:
            start += 1
        windows.start[i], windows.stop[i] = start, stop


@kernel_helper
def _get_expansion_coefficient(order: int, lower_order: int, shift: float) -> float:
    """Return the coefficient of ramp ** lower_order in (ramp + shift) ** order, for order <= 2."""
    if lower_order == order:
        return 1.0
    return order * shift if lower_order == order - 1 else shift * shift


@kernel_helper
def _add_block(
    stack: StackScratch,
    order: int,
    block: Floats,
    center: Floats,
    scale: float,
    is_single_row: bool,
) -> None:
    if scale * block.flat[0] > 0:  # an empty block would move the center away from the rows
        merge_moments(
            stack.moments[order],
            stack.centers[order],
            broadcast(1.0),
            block,
            center,
            broadcast(scale),
            is_single_row,
            len(center) - FIRST_FEATURE,
            stack.merging.deltas,
        )


@kernel_helper
def _clear_stack(stack: StackScratch) -> None:
    for i in range(stack.moments.size // VECTOR_WIDTH):
        store(stack.moments, i, 0.0)


@kernel_helper
def _copy_order(stack: StackScratch, order: int, moments: Floats, center: Floats) -> None:
    for i in range(len(moments)):
        moments[i] = stack.moments[order, i, 0]
    for j in range(len(center)):
        center[j] = stack.centers[order, j]


@kernel_helper
def _add_rows(
    stack: StackScratch,
    rows: RowArrays,
    start: int,
    stop: int,
    ramp_height: float,
    reference_tick: float,
    window_length: float,
) -> None:
    """Add rows to every order, under a ramp that has `ramp_height` at `reference_tick`."""
    x, y, weights, scratch = rows.x, rows.y, stack.row_weights, stack.merging
    for order in range(len(stack.moments) - 1):
        for i in range(start, stop):
            if order:
                age = reference_tick - rows.ticks[i]
                weights[i] *= (ramp_height * window_length - age) / window_length
            else:
                weights[i] = rows.weight[i]
        if stop - start >= MIN_BLOCK_ROWS:
            compute_block_moments(
                x, y, weights, start, stop, len(x), scratch.block, scratch.center, scratch.tile
            )
            _add_block(stack, order, scratch.block, scratch.center, 1.0, False)
        else:
            for i in range(start, stop):
                load_row(x, y, i, len(x), scratch.center)
                _add_block(stack, order, scratch.unit_row, scratch.center, weights[i], True)


@kernel
def aggregate_windows(
    rows: RowArrays,
    checkpoints: PackedMoments,
    checkpoint_ticks: Floats,
    windows: Windows,
    ramp_height: float,
    window_length: float,
    out: PackedMoments,
    stack: StackScratch,
) -> None:
    """Write the moments of each window, whose ramp has `ramp_height` at its reference tick.

    `rows` are sorted by model and time. `checkpoints` (checkpoint_count, model_count, order_count)
    belong to every window, and their ramps are zero at `checkpoint_ticks`. `out` (window_count, k)
    receives the k highest orders; k > 1 requires at most one window per model.
    """
    order_count, output_order_count = len(stack.moments) - 1, out.moments.shape[1]
    ticks, first = windows.reference_tick, 0
    while first < len(ticks):
        # Windows `first` to `last` all contain the pivot, or end or start at it.
        model, pivot, last = windows.model_index[first], windows.stop[first], first
        while (
            last + 1 < len(ticks)
            and windows.model_index[last + 1] == model
            and windows.start[last + 1] <= pivot
        ):
            last += 1

        # The older stack: the checkpoints, then the rows before the pivot.
        _clear_stack(stack)
        for index in range(len(checkpoint_ticks)):
            age = ticks[last] - checkpoint_ticks[index]
            shift = (ramp_height * window_length - age) / window_length
            blocks, centers = checkpoints.moments[index, model], checkpoints.centers[index, model]
            for order in range(order_count):
                for lower in range(order + 1):
                    scale = _get_expansion_coefficient(order, lower, shift)
                    _add_block(stack, order, blocks[lower], centers[lower], scale, False)
        for i in range(last, first - 1, -1):
            shift = (ticks[min(i + 1, last)] - ticks[i]) / window_length
            for order in range(order_count - 1, 0, -1):
                for lower in range(order):
                    scale = _get_expansion_coefficient(order, lower, shift)
                    _add_block(
                        stack, order, stack.moments[lower], stack.centers[lower], scale, False
                    )
            stop = pivot if i == last else windows.start[i + 1]
            _add_rows(stack, rows, windows.start[i], stop, ramp_height, ticks[i], window_length)
            for k in range(output_order_count):
                index, order = windows.output_index[i], order_count - output_order_count + k
                _copy_order(stack, order, out.moments[index, k], out.centers[index, k])

        # The newer stack: the rows from the pivot on, merged into each window's output.
        _clear_stack(stack)
        merged = order_count
        for i in range(first + 1, last + 1):
            start, stop, index = windows.stop[i - 1], windows.stop[i], windows.output_index[i]
            _add_rows(stack, rows, start, stop, ramp_height, ticks[last], window_length)
            moments, center = out.moments[index, 0], out.centers[index, 0]
            for j in range(len(moments)):
                store(stack.moments[merged], j, load(moments, j))
            for j in range(len(center)):
                stack.centers[merged, j] = center[j]
            shift = (ticks[last] - ticks[i]) / window_length
            for lower in range(order_count):
                scale = _get_expansion_coefficient(order_count - 1, lower, shift)
                _add_block(stack, merged, stack.moments[lower], stack.centers[lower], scale, False)
            _copy_order(stack, merged, moments, center)
        first = last + 1
