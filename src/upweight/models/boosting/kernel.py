"""Histogram gradient boosting, for many small trainings.

Trees are complete and stored as heaps: node k has the children 2k + 1 and 2k + 2. A row goes right
if its value exceeds the threshold, so NaN goes left. A node without a split sends every row left.

Each row's gradient and Hessian are rounded to integers and packed into one int64. A histogram
update is then a single addition, and rounding error in the inputs cannot reorder tied splits.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.base.stored import stored
from upweight.families.base import Family

type Singles = NDArray[np.float32]
type Bins = NDArray[np.uint8]

BIN_COUNT = 64
MAX_SINGLE = 1e37
DEPTH = 6
SPLIT_COUNT = 2**DEPTH - 1
NODE_COUNT = 2 * SPLIT_COUNT + 1
_FIXED_POINT_TOTAL = 2.0**29  # the sum of the absolute gradients, and that of the Hessians
_ROW_BLOCK = 256


@stored
class TreeArrays(NamedTuple):
    columns: NDArray[np.uint16]  # (trees, SPLIT_COUNT)
    thresholds: Singles  # (trees, SPLIT_COUNT)
    values: Floats  # (trees, NODE_COUNT); an inner node has the value it would have as a leaf


class BoostingInput(NamedTuple):
    bins: Bins  # (rows, columns)
    edges: Singles  # (columns, BIN_COUNT): the upper bound of each bin
    y: Floats  # (rows,)
    scores: Floats  # (rows,): the linear predictor, to which each tree is added
    pool: Ints  # row indices, repeated in proportion to the rows' weights
    tree_columns: NDArray[np.uint16]  # (trees, sampled columns)
    learning_rate: float
    min_leaf_size: float  # in rows of average Hessian, as is the penalty
    penalty: float


class Workspace(NamedTuple):
    samples: NDArray[np.uint32]  # (2, sample size): the rows, partitioned by node at each depth
    packed: Ints  # (rows,): gradient * 2 ** 32 + Hessian
    derivatives: Floats  # (2, sample size)
    histograms: Ints  # (SPLIT_COUNT, BIN_COUNT * sampled columns), cumulative over the bins
    gains: Singles  # (BIN_COUNT * sampled columns,)
    gain_bits: NDArray[np.int32]  # a view of `gains`
    totals: Ints  # (NODE_COUNT,), packed
    ranges: Ints  # (NODE_COUNT, 2): each node's slice of `samples`
    split_bins: Bins  # (SPLIT_COUNT,)
    nodes: NDArray[np.uint32]  # (_ROW_BLOCK,)


def create_workspace(row_count: int, sample_size: int, column_count: int) -> Workspace:
    """Allocate for trees that each use `sample_size` rows and `column_count` columns."""
    gains = np.empty(BIN_COUNT * column_count, dtype=np.float32)
    return Workspace(
        np.empty((2, sample_size), dtype=np.uint32),
        np.empty(row_count, dtype=np.int64),
        np.empty((2, sample_size)),
        np.empty((SPLIT_COUNT, len(gains)), dtype=np.int64),
        gains,
        gains.view(np.int32),
        np.empty(NODE_COUNT, dtype=np.int64),
        np.empty((NODE_COUNT, 2), dtype=np.int64),
        np.empty(SPLIT_COUNT, dtype=np.uint8),
        np.empty(_ROW_BLOCK, dtype=np.uint32),
    )


@kernel
def assign_bins(x: Singles, edges: Singles, out: Bins) -> None:
    """Write out[i, j] = the number of `edges[j]` below x[i, j], by a branchless binary search."""
    for i in range(len(x)):
        for j in range(x.shape[1]):
            value, index = x[i, j], np.uint64(0)
            for step in (32, 16, 8, 4, 2, 1):
                is_above = value > edges[j, index + np.uint64(step - 1)]
                index += np.uint64(step) * np.uint64(is_above)
            out[i, j] = index


@kernel
def boost_trees(family: Family, data: BoostingInput, work: Workspace, trees: TreeArrays) -> None:
    """Fill `trees`. A node's value is -learning_rate * sum(gradient) / (sum(Hessian) + penalty).

    Each tree draws one row from each of `sample size` equal strata of `data.pool`.
    """
    sample_size, state = work.samples.shape[1], np.uint64(len(data.pool))
    stride = len(data.pool) / sample_size
    for tree in range(len(trees.values)):
        gradient_sum = hessian_sum = 0.0
        for k in range(sample_size):
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            row = data.pool[int((k + (state >> np.uint64(44)) * 2.0**-20) * stride)]
            score = data.scores[row]
            mean = family.apply_inverse_link(score)
            gradient, hessian = family.compute_gradient_hessian(data.y[row], mean)
            if not family.is_quadratic:
                hessian = family.limit_hessian(gradient, hessian, score)
            work.samples[0, k] = row
            work.derivatives[0, k], work.derivatives[1, k] = gradient, hessian
            gradient_sum += abs(gradient)
            hessian_sum += hessian
        _add_tree(data, work, trees, tree, gradient_sum, hessian_sum)


@kernel_helper
def _add_tree(
    data: BoostingInput,
    work: Workspace,
    trees: TreeArrays,
    tree: int,
    gradient_sum: float,
    hessian_sum: float,
) -> None:
    """Grow one tree on `work.derivatives`, breadth first, and add it to the scores."""
    sample_size, total = work.samples.shape[1], 0
    gradient_scale = _FIXED_POINT_TOTAL / max(gradient_sum, 1e-250)
    hessian_scale = _FIXED_POINT_TOTAL / max(hessian_sum, 1e-250)
    for k in range(sample_size):
        gradient = int(np.rint(work.derivatives[0, k] * gradient_scale))
        packed = (gradient << 32) + int(work.derivatives[1, k] * hessian_scale + 0.5)
        work.packed[work.samples[0, k]] = packed
        total += packed
    unit = _FIXED_POINT_TOTAL / sample_size
    min_hessian, penalty = data.min_leaf_size * unit, data.penalty * unit
    sampled, columns = data.tree_columns[tree], trees.columns[tree]
    work.totals[0], work.ranges[0, 0], work.ranges[0, 1] = total, 0, sample_size
    _build_histogram(data.bins, sampled, work.samples[0], work.packed, work.histograms[0])
    for depth in range(DEPTH):
        rows, child_rows = work.samples[depth % 2], work.samples[1 - depth % 2]
        for node in range(2**depth - 1, 2 ** (depth + 1) - 1):
            left, right, total = 2 * node + 1, 2 * node + 2, work.totals[node]
            start, stop, cell = work.ranges[node, 0], work.ranges[node, 1], -1
            if stop > start and total & 0xFFFFFFFF >= 2 * min_hessian:
                cell = _find_split(work.histograms[node], total, min_hessian, penalty, work)
            if cell < 0:
                columns[node], work.split_bins[node] = 0, BIN_COUNT
                trees.thresholds[tree, node] = np.inf
                for child in left, right:
                    work.totals[child], work.ranges[child, 0], work.ranges[child, 1] = total, 0, 0
                continue
            column, split_bin = sampled[cell % len(sampled)], cell // len(sampled)
            columns[node], work.split_bins[node] = column, split_bin
            trees.thresholds[tree, node] = data.edges[column, split_bin]
            work.totals[left] = work.histograms[node, cell]
            work.totals[right] = total - work.totals[left]
            if depth == DEPTH - 1:
                continue
            middle, last = start, stop - 1
            for row in rows[start:stop]:
                child_rows[np.uint64(middle)] = child_rows[np.uint64(last)] = row
                is_right = data.bins[row, column] > split_bin
                middle, last = middle + 1 - is_right, last - is_right
            work.ranges[left, 0], work.ranges[left, 1] = start, middle
            work.ranges[right, 0], work.ranges[right, 1] = middle, stop
            small, large = (left, right) if middle - start < stop - middle else (right, left)
            if (
                max(work.totals[left] & 0xFFFFFFFF, work.totals[right] & 0xFFFFFFFF)
                >= 2 * min_hessian
            ):
                small_rows = child_rows[work.ranges[small, 0] : work.ranges[small, 1]]
                part, rest = work.histograms[small], work.histograms[large]
                _build_histogram(data.bins, sampled, small_rows, work.packed, part)
                parent = work.histograms[node]
                for k in range(len(parent)):
                    rest[k] = parent[k] - part[k]
    values, factor = trees.values[tree], -data.learning_rate * hessian_scale / gradient_scale
    for node in range(NODE_COUNT):
        total = work.totals[node]
        values[node] = factor * (total >> 32) / ((total & 0xFFFFFFFF) + penalty)
    for start in range(0, len(data.scores), _ROW_BLOCK):
        block = slice(start, start + _ROW_BLOCK)
        _add_leaves(
            data.bins[block], columns, work.split_bins, values, work.nodes, data.scores[block]
        )


@kernel_helper
def _build_histogram(
    bins: Bins, sampled: NDArray[np.uint16], rows: NDArray[np.uint32], packed: Ints, out: Ints
) -> None:
    """Write `out`, flat (bins, sampled columns): the sum of `packed` up to and including a bin."""
    width = np.uint64(len(sampled))
    for k in range(len(out)):
        out[k] = 0
    for row in rows:
        value, row_bins = packed[row], bins[row]
        for j in range(width):
            out[row_bins[sampled[j]] * width + np.uint64(j)] += value
    for k in range(len(out) - len(sampled)):
        out[np.uint64(k) + width] += out[k]


@kernel_helper
def _find_split(
    histogram: Ints, total: int, min_hessian: float, penalty: float, work: Workspace
) -> int:
    """Return the cell that maximizes sum(G ** 2 / (H + penalty)) over both sides, or -1."""
    gradient, hessian = np.float32(total >> 32), np.float32(total & 0xFFFFFFFF)
    minimum, ridge, gains = np.float32(min_hessian), np.float32(penalty), work.gains
    for k in range(len(histogram)):
        left_gradient = np.float32(np.int32(histogram[k] >> 32))
        left_hessian = np.float32(np.int32(histogram[k]))
        right_gradient, right_hessian = gradient - left_gradient, hessian - left_hessian
        gain = left_gradient * left_gradient / (left_hessian + ridge)
        gain += right_gradient * right_gradient / (right_hessian + ridge)
        gains[k] = gain if (left_hessian >= minimum) & (right_hessian >= minimum) else np.float32(0)
    # Positive floats are ordered as their bits are, and an integer maximum is vectorized.
    bits, best = work.gain_bits, 0
    for k in range(len(bits)):
        best = max(best, (int(np.int64(bits[k])) << 32) - k)
    cell = -best & 0xFFFFFFFF
    return int(cell) if gains[cell] > gradient * gradient / (hessian + ridge) else -1


@inline_helper
def _add_leaves(
    x: Bins,
    columns: NDArray[np.uint16],
    thresholds: Bins,
    values: Floats,
    nodes: NDArray[np.uint32],
    out: Floats,
) -> None:
    """Add one tree's values to a block of rows, which descend together to hide memory latency."""
    for i in range(len(x)):
        nodes[i] = 1 + (x[i, columns[0]] > thresholds[0])
    for _ in range(DEPTH - 1):
        for i in range(len(x)):
            node = nodes[i]
            nodes[i] = 2 * node + 1 + (x[i, columns[node]] > thresholds[node])
    for i in range(len(x)):
        out[i] += values[nodes[i]]
