"""The multinomial family, whose inverse link is the softmax over classes."""

from dataclasses import dataclass

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.stored import stored
from upweight.families.binomial import Binomial


@stored
@dataclass(frozen=True)
class Multinomial(Binomial):
    """Any number of classes. The elementwise methods describe one class's indicator."""

    name = "multinomial"

    @property
    def kernel_class(self) -> type:
        """The class whose compiled kernels this one shares."""
        return Binomial


def apply_softmax(logits: Floats, axis: int = 1) -> Floats:
    """Convert the linear predictors of the classes along `axis` to probabilities."""
    values = logits - logits.max(axis=axis, keepdims=True, initial=-np.inf)
    np.exp(values, out=values)
    values /= values.sum(axis=axis, keepdims=True)
    return values


def compute_centering_factors(class_totals: Floats) -> Floats:
    """Return the variance of a class's centered coefficient, over that of its log odds.

    With the class shares p, and K classes along the last axis, it is

        (1 - p_k) * (1 - 2 / K + p_k * sum(1 / p) / K ** 2)

    This is exact if K = 2 or the features have no effect, and otherwise an approximation.
    """
    shares, count = class_totals / class_totals.sum(axis=-1, keepdims=True), class_totals.shape[-1]
    inverse_sum = (1 / shares).sum(axis=-1, keepdims=True)
    return np.asarray((1 - shares) * (1 - 2 / count + shares * inverse_sum / count**2))
