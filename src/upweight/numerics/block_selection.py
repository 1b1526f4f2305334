"""Forward selection and shrinkage of blocks of columns, in one Cholesky factorization."""

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import kernel

_RIDGE_ROW_COUNT = 0.01
_MIN_RIDGE = 1e-8
_MIN_PIVOT_RATIO = 30.0  # a column whose pivot is within this many ridges is collinear
_MIN_RESIDUAL_DEGREES = 8.0
_MIN_RELATIVE_RESIDUAL = 1e-12  # a smaller residual sum of squares is rounding error


@kernel
def select_blocks(
    gram: Floats,
    row_count: float,
    offsets: Ints,
    inflations: Floats,
    min_scores: Floats,
    scores: Floats,
    gains: Floats,
    coefficients: Floats,
) -> None:
    """Regress the last column on the blocks of earlier columns that are significant.

    Blocks are tested in order, each given the accepted ones. A block of rank k that reduces the
    residual sum of squares by s, leaving the residual variance v, has

        statistic = s / (v * inflation),    score = (statistic - k - 4) / sqrt(2 * k).

    It is accepted if score > min_score. Its orthogonalized coefficients are then multiplied by the
    James-Stein factor 1 - k / statistic. A block with an inflation of 0 is accepted unshrunk.

    Parameters
    ----------
    gram : (columns + 1, columns + 1)
        Weighted sums of products. It is overwritten by the Cholesky factor.
    row_count
        The effective number of rows in `gram`.
    offsets : (blocks + 1,)
        The first column of each block, then the column count.
    inflations, min_scores : (blocks,)
        An inflation is the factor by which dependent rows raise a statistic.
    scores, gains : (blocks,)
        Outputs: the score, and s over the previous residual sum of squares. Both 0 if rejected.
    coefficients : (columns,)
        Output.
    """
    target = len(coefficients)
    residual, degrees = gram[target, target], row_count
    min_residual, ridge = _MIN_RELATIVE_RESIDUAL * residual, _RIDGE_ROW_COUNT / row_count
    ridge = max(ridge, _MIN_RIDGE)
    for block in range(len(inflations)):
        rank, reduction = 0, 0.0
        for j in range(offsets[block], offsets[block + 1]):
            row, penalty = gram[j, j:], ridge * gram[j, j]
            for k in range(j):
                if gram[k, k] > 0:
                    earlier, factor = gram[k, j:], gram[k, j]
                    for i in range(len(row)):
                        row[i] -= factor * earlier[i]
            if penalty > 0 and row[0] > _MIN_PIVOT_RATIO * penalty:
                pivot = np.sqrt(row[0] + penalty)
                for i in range(len(row)):
                    row[i] /= pivot
                row[0], rank, reduction = pivot, rank + 1, reduction + row[-1] * row[-1]
            else:
                row[0] = 0.0
        shrinkage, scores[block], gains[block] = 1.0, 0.0, 0.0
        if inflations[block] > 0:
            variance = max(residual - reduction, min_residual) / (degrees - rank)
            statistic = reduction / (variance * inflations[block])
            score, shrinkage = (statistic - rank - 4) / np.sqrt(2 * rank), 0.0
            if degrees - rank >= _MIN_RESIDUAL_DEGREES and score > min_scores[block]:
                shrinkage = 1 - rank / statistic
                scores[block], gains[block] = score, reduction / residual
        if shrinkage > 0:
            residual, degrees = max(residual - reduction, min_residual), degrees - rank
        for j in range(offsets[block], offsets[block + 1]):
            gram[j, j] = gram[j, j] if shrinkage > 0 else 0.0
            coefficients[j] = shrinkage * gram[j, target]
    for j in range(target - 1, -1, -1):
        value = coefficients[j]
        for i in range(j + 1, target):
            value -= gram[j, i] * coefficients[i] if coefficients[i] else 0.0
        coefficients[j] = value / gram[j, j] if gram[j, j] > 0 else 0.0
