"""Online updates of a trained model's leaves, which keep it current between trainings.

Each rate r has an offset for every leaf and for every group. With g and h the gradient and Hessian
at the adapted prediction, a labelled row adds r * step / trees to each of its leaves, where

    step = -weight * g / max(weight * h, the mean of weight * h in training).

This is normalized least mean squares in the space of leaves: a residual moves the predictions of
similar rows, in proportion to the number of leaves that they share.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.families.base import Family
from upweight.models.boosting.kernel import DEPTH, SPLIT_COUNT, Singles, TreeArrays
from upweight.models.boosting.rows import TreeRows

_MAX_STEP = 2.0
RATE_COUNT = 3
LEAF_COUNT = SPLIT_COUNT + 1
# The columns of a prediction: half of the trees, all of them, and then all at each rate.
OUTPUT_COUNT = 2 + RATE_COUNT
HALF, FULL, SLOW, MEDIUM, FAST = range(OUTPUT_COUNT)


class AdaptationState(NamedTuple):
    leaf_offsets: Floats  # (trees * LEAF_COUNT, RATE_COUNT)
    group_offsets: Floats  # (groups, RATE_COUNT); rows of other groups have none
    rates: Floats  # (2, RATE_COUNT): for leaves, and for groups
    mean_hessian: float
    nodes: NDArray[np.uint32]  # (trees,), scratch
    scores: Floats  # (OUTPUT_COUNT,), scratch


@kernel
def predict_adaptively(
    family: Family,
    trees: TreeArrays,
    state: AdaptationState,
    labelled: TreeRows,
    points: TreeRows,
    known_counts: Ints,
    out: Floats,
) -> None:
    """Learn from `labelled`, and predict point i from its first `known_counts[i]` rows.

    `out` receives linear predictors, and has shape (points, OUTPUT_COUNT).
    """
    point, scores, tree_count = 0, state.scores, len(state.nodes)
    for i in range(len(labelled.y) + 1):
        while point < len(out) and known_counts[point] <= i:
            _compute_scores(trees, state, points, point, out[point])
            point += 1
        if i == len(labelled.y) or not np.isfinite(labelled.offset[i]):
            continue
        _compute_scores(trees, state, labelled, i, scores)
        weight, group = labelled.weight[i], labelled.group[i]
        for rate in range(RATE_COUNT):
            mean = family.apply_inverse_link(scores[SLOW + rate])
            gradient, hessian = family.compute_gradient_hessian(labelled.y[i], mean)
            step = -weight * gradient / max(weight * hessian, state.mean_hessian)
            scores[rate] = _limit_step(family, state.rates[0, rate] * step) / tree_count
            if 0 <= group < len(state.group_offsets):
                state.group_offsets[group, rate] += _limit_step(family, state.rates[1, rate] * step)
        slow, medium, fast, offsets = scores[0], scores[1], scores[2], state.leaf_offsets
        for leaf in state.nodes:
            offsets[leaf, 0] += slow
            offsets[leaf, 1] += medium
            offsets[leaf, 2] += fast


@inline_helper
def _limit_step(family: Family, step: float) -> float:
    """Bound a step on the scale of a logarithm or of log odds."""
    return step if family.is_quadratic else min(max(step, -_MAX_STEP), _MAX_STEP)


@kernel_helper
def _compute_scores(
    trees: TreeArrays, state: AdaptationState, rows: TreeRows, index: int, out: Floats
) -> None:
    """Write one row's `OUTPUT_COUNT` linear predictors, and its leaves to `state.nodes`."""
    nodes, offsets, group = state.nodes, state.leaf_offsets, rows.group[index]
    _find_leaves(trees, rows.x[index], nodes)
    half = total = rows.offset[index]
    slow = medium = fast = 0.0
    for tree in range(len(nodes)):
        total += trees.values[tree, nodes[tree]]
        half = total if 2 * tree < len(nodes) else half
        nodes[tree] = leaf = np.uint32(tree * LEAF_COUNT + nodes[tree] - SPLIT_COUNT)
        slow += offsets[leaf, 0]
        medium += offsets[leaf, 1]
        fast += offsets[leaf, 2]
    out[HALF], out[FULL] = half, total
    out[SLOW], out[MEDIUM], out[FAST] = total + slow, total + medium, total + fast
    if 0 <= group < len(state.group_offsets):
        for rate in range(RATE_COUNT):
            out[SLOW + rate] += state.group_offsets[group, rate]


@kernel_helper
def _find_leaves(trees: TreeArrays, x: Singles, nodes: NDArray[np.uint32]) -> None:
    """Write the node at which row `x` ends in each tree. All trees descend together."""
    for tree in range(len(nodes)):
        nodes[tree] = 1 + (x[trees.columns[tree, 0]] > trees.thresholds[tree, 0])
    for _ in range(DEPTH - 1):
        for tree in range(len(nodes)):
            node = nodes[tree]
            is_right = x[trees.columns[tree, node]] > trees.thresholds[tree, node]
            nodes[tree] = 2 * node + 1 + is_right


@kernel
def sum_tree_stages(trees: TreeArrays, x: Singles, nodes: NDArray[np.uint32], out: Floats) -> None:
    """Add to out[i, s] the values for row i of stage s, one of equal parts of `trees`."""
    stage_size = len(nodes) // out.shape[1]
    for i in range(len(x)):
        _find_leaves(trees, x[i], nodes)
        for stage in range(out.shape[1]):
            total = 0.0
            for tree in range(stage * stage_size, (stage + 1) * stage_size):
                total += trees.values[tree, nodes[tree]]
            out[i, stage] += total
