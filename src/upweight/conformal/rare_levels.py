"""Widen the quantiles of a row whose group or category level has few labels, or none.

The model also predicts such a row with up to K other levels substituted. For the deviations D of
those predictions from the row's own, and the residual quantile d at probability p:

    E² = t² · (K + 1) / (K - 1) · 2 mean(D² where D has the sign of p - ½)
    quantile² = d² + 1 / (1 / E² + n / d²)

Here t is Student's quantile at p with K - 1 degrees of freedom, and n is the level's label count.
The last term is the posterior variance of a random effect. It is zero if the model ignores levels.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.special import stdtrit

from upweight.base.arrays import Floats, Ints


class RareLevelQueries(NamedTuple):
    """The queries that have a rare level."""

    indices: Ints  # (rare queries,), as is the next
    label_counts: Floats
    owners: Ints  # (substitutions,): indexes `indices`
    predictions: Floats  # (substitutions,): the owner's prediction with other levels, or NaN

    def widen_quantiles(self, quantiles: Floats, probabilities: Floats, deviations: Floats) -> None:
        """Widen the residual `quantiles`, of shape (all queries, probabilities), in place.

        `deviations` is D of the module docstring, on the scale of the residuals.
        """
        counts, lower_sums, upper_sums = (
            np.bincount(self.owners, np.nan_to_num(values), len(self.indices))[:, None]
            for values in (
                1.0 * np.isfinite(deviations),
                np.minimum(deviations, 0) ** 2,
                np.maximum(deviations, 0) ** 2,
            )
        )
        degrees, inverse = np.unique(np.maximum(counts[:, 0] - 1, 1), return_inverse=True)
        factors = stdtrit(degrees[:, None], probabilities) ** 2 * (1 + 2 / degrees[:, None])
        signs = np.sign(probabilities - 0.5)
        variances = 2 * np.where(signs > 0, upper_sums, lower_sums) / np.maximum(counts, 1)
        prior = factors[inverse] * variances
        sizes = np.maximum(signs * quantiles[self.indices], 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            precisions = np.nan_to_num(self.label_counts[:, None] / sizes**2, posinf=np.inf)
            posterior = 1 / (1 / prior + precisions)
        quantiles[self.indices] += signs * (np.sqrt(sizes**2 + posterior) - sizes)
