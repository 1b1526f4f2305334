"""Linear experts with one set of coefficients per class."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.stored import ShapeChecker, stored
from upweight.experts.linear.half_life_grid import LinearExperts
from upweight.experts.linear.multinomial_kernel import (
    run_multinomial_kernel,
    run_multinomial_newton_step,
)
from upweight.experts.linear.runner import Kernels
from upweight.experts.linear.state import HalfLifeBlock
from upweight.families.multinomial import apply_softmax
from upweight.numerics.moments import FIRST_FEATURE, TARGET

_INITIAL_ROWS = 4.0  # of a common class, whose Hessian is about 1 / 4 per row


@stored
@dataclass
class MultinomialExperts(LinearExperts):
    """Multinomial logistic regressions under exponential decays.

    A block has one row per (row, class) pair: probabilities for training rows, and linear
    predictors for queries.
    """

    @classmethod
    def from_binomial(cls, experts: LinearExperts) -> Self:
        """Convert a logistic model, giving its two classes -1/2 and +1/2 of the log odds."""
        converted = cls(**vars(experts))
        converted.class_count = 2
        if model_count := experts.model_count:
            indices = np.arange(model_count).repeat(2)
            blocks = [block.select_models(indices) for block in experts.half_life_blocks]
            for block in blocks:
                _scale_target(block, np.tile([-0.5, 0.5], model_count))
            converted.half_life_blocks = blocks
        return converted

    def check_shapes(self, shapes: ShapeChecker) -> None:
        super().check_shapes(shapes)
        shapes.define(model_count=shapes["model_count"] * self.class_count)

    def add_class(self) -> None:
        """Add a class with no slopes, and the odds of one occurrence among the rows so far.

        Its moments start as `_INITIAL_ROWS` rows with the first class's feature distribution, which
        is about the Hessian that such a class would have accumulated.
        """
        count, model_count = self.class_count, self.model_count
        self.class_count += 1
        if not model_count:
            return
        indices = (count * np.arange(model_count)[:, None] + np.arange(count + 1) % count).ravel()
        self.half_life_blocks = [block.select_models(indices) for block in self.half_life_blocks]
        added = slice(count, None, count + 1)
        for block in self.half_life_blocks:
            _scale_target(block, (np.arange(len(indices)) % (count + 1) < count).astype(np.float64))
            moments, means = block.moments[added], _get_mean_indices(block)
            row_counts, weight_sums = block.counters["row_count"][added], moments[:, :1]
            unit = _INITIAL_ROWS * weight_sums[:, :, -1:] / np.maximum(row_counts, 1)[:, None, None]
            scales = np.repeat(
                np.minimum(unit / (weight_sums + 1e-300), 1), moments.shape[1], axis=1
            )
            scales[:, means] = 1
            moments *= scales
            intercepts = -np.log1p(row_counts)
            moments[:, means[0]] = intercepts[:, None]
            block.coefficients[:, added, :, 0] = intercepts[:, None, None]

    def convert_to_means(self, query_values: Floats) -> Floats:
        return apply_softmax(query_values)

    def _get_kernels(self) -> Kernels:
        kernels = run_multinomial_kernel, run_multinomial_newton_step
        run_block, run_step = (partial(kernel, self.family, self.class_count) for kernel in kernels)
        return Kernels(run_block, run_step, self.class_count)


def _get_mean_indices(block: HalfLifeBlock) -> Ints:
    """Return the packed indices of the means of the target and of each feature."""
    rows = np.arange(TARGET, FIRST_FEATURE + block.reference_points.shape[2])
    return np.asarray(rows * (rows + 1) // 2)


def _scale_target(block: HalfLifeBlock, factors: Floats) -> None:
    """Multiply each model's working response, and its coefficients, by its entry of `factors`."""
    means = _get_mean_indices(block)
    for indices in means + TARGET, [means[0], means[0] + TARGET]:
        block.moments[:, indices] *= factors[:, None, None]
    block.coefficients *= factors[:, None, None, None]
