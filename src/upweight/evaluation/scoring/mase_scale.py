"""The denominator of MASE for each group."""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.evaluation.scoring.metrics import divide_or_nan

MAX_NAIVE_MASE_RATIO = 10.0


class MaseScales(NamedTuple):
    values: Floats  # by group; NaN for a group that never changed
    rescaled_groups: Ints


def compute_mase_scales(change_sums: Floats, naive_errors: Floats) -> MaseScales:
    """Compute each group's mean absolute change before it was first scored.

    A group with no such history takes the mean over all groups. A history can also be far
    calmer than the scored period, as before a product's launch, and that one group would then
    dominate the panel's MASE. So with m = max(1, the median group's naive MASE), a group whose
    naive MASE exceeds `MAX_NAIVE_MASE_RATIO` * m is rescaled to have a naive MASE of m.

    Parameters
    ----------
    change_sums : the sum and the count of each group's absolute changes, as (2, groups).
    naive_errors : the naive baseline's MAE in each group, NaN for a group that was not scored.

    Returns
    -------
    The scales, and the groups that were rescaled.
    """
    totals, counts = change_sums
    scales = np.where(counts > 0, divide_or_nan(totals, counts), divide_or_nan(*change_sums.sum(1)))
    scales[scales == 0] = np.nan
    naive_mase = naive_errors / scales
    defined = np.sort(naive_mase[np.isfinite(naive_mase)])
    median = max(defined[(len(defined) - 1) // 2], 1.0) if len(defined) else 1.0
    rescaled_groups = np.flatnonzero(naive_mase > MAX_NAIVE_MASE_RATIO * median)
    scales[rescaled_groups] = naive_errors[rescaled_groups] / median
    return MaseScales(scales, rescaled_groups)
