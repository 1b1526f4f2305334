"""How much each row moves each coefficient of a running sandwich."""

from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats
from upweight.inference.online_sandwich import SandwichComponents


class Influence(NamedTuple):
    """A row moves the terms by slopes @ (x - mean) times its weighted gradient.

    The intercept, which is the first term, also moves by 1 / weight_sum times that gradient.
    """

    components: SandwichComponents
    slopes: Floats  # (queries, 1 + terms, columns)

    @classmethod
    def from_inverse(
        cls, components: SandwichComponents, matrix: Floats, inverse: Floats, mean: Floats
    ) -> Self:
        """Use the `inverse` scatter and the `mean` of terms that are x @ `matrix` plus a shift."""
        slopes = np.concatenate([-(mean[:, None, :] @ inverse), inverse], axis=1) @ matrix.mT
        return cls(components, slopes)

    def compute_variances(self) -> Floats:
        """Return the diagonal of bread^-1 @ meat @ bread^-1, which takes rows as independent."""
        bread, meat, slopes = self.components.bread, self.components.meat, self.slopes
        mean_influence = (slopes @ (meat.mean - bread.mean)[:, 1:, None])[:, :, 0]
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            mean_influence[:, 0] += 1 / bread.weight_sum
            centered = ((slopes @ meat.scatter[:, 1:, 1:]) * slopes).sum(axis=2)
            return np.asarray(
                np.maximum(centered + meat.weight_sum[:, None] * mean_influence**2, 0)
            )
