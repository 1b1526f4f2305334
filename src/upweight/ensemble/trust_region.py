"""A trust region on the aggregate's deviation from the baseline prediction.

Slopes with a short half-life are fitted on a narrow range of feature values. Far outside that
range, for example at a missing-value code, the deviation can exceed every past gain. Regrets are
clipped, so the expert weights do not learn from such rows.

In regression, a deviation d from the baseline is therefore replaced by d · min(1, (R / d)⁴), where
R² is the larger of:

- 9 times the largest gain of one timestamp, with a half-life of 1,000 timestamps, because
  deviations of that size have reduced the loss;
- 2 times the baseline's largest squared error at one timestamp, with a half-life of 4, because a
  structural break must be followed immediately.

After a deviation loses over 9 times the largest recent gain (half-life 60), the first bound becomes
9 times that gain per row. Only on rows outside the region does the linear stage's prediction differ
from what `coefficients()` imply. The bound costs some accuracy on heavy-tailed features, and does
not apply to group levels.
"""

import numpy as np

from upweight.base.arrays import Floats, Ints, Record, Records
from upweight.base.jit import inline_helper, kernel
from upweight.ensemble.mlpol import FORGETTING_FACTOR

_GAIN_MULTIPLIER = 9.0
_RECENT_FORGETTING_FACTOR = 2 ** (-1 / 60)
_BASELINE_FORGETTING_FACTOR = 2 ** (-1 / 4)

TRUST_REGION = np.dtype(
    [
        ("squared_radius", float),  # the largest squared deviation that is not shrunk
        # Discounted maxima over timestamps:
        ("max_gain", float),
        ("recent_max_gain", float),
        ("max_excess_loss", float),
        ("baseline_loss_bound", float),
    ]
)


def create_trust_region() -> Records:
    """Return an unbounded region, as one `TRUST_REGION` record."""
    region = np.zeros(1, TRUST_REGION)
    region["squared_radius"] = np.inf
    return region


@inline_helper
def update_trust_region(
    region: Record, baseline_loss: float, gain: float, squared_deviation: float, row_count: float
) -> None:
    """Add one timestamp's sums, and set squared_radius = max(9 * max_gain, baseline_loss_bound).

    `gain` is the baseline's squared error minus the aggregate's.
    """
    # Capped, so that one accidental gain cannot admit an extreme deviation next.
    gain = min(gain, max(_GAIN_MULTIPLIER * region.max_gain, region.baseline_loss_bound))
    region.max_gain = max(FORGETTING_FACTOR * region.max_gain, gain)
    region.recent_max_gain = max(_RECENT_FORGETTING_FACTOR * region.recent_max_gain, gain)
    # Any loss beyond the squared deviation is caused by the label.
    excess_loss = min(-gain, squared_deviation)
    region.max_excess_loss = max(FORGETTING_FACTOR * region.max_excess_loss, excess_loss)
    # This bound lets the aggregate follow a structural break immediately.
    discounted_bound = _BASELINE_FORGETTING_FACTOR * region.baseline_loss_bound
    region.baseline_loss_bound = max(discounted_bound, 2 * baseline_loss)
    # Heavy-tailed features cause rare, large deviations that are correct. Old gains therefore count
    # until a deviation causes a large loss, and after that only the recent gain per row does.
    has_large_loss = region.max_excess_loss > _GAIN_MULTIPLIER * region.recent_max_gain
    reference_gain = region.recent_max_gain / row_count if has_large_loss else region.max_gain
    region.squared_radius = max(_GAIN_MULTIPLIER * reference_gain, region.baseline_loss_bound)


@inline_helper
def get_shrinkage_factor(squared_deviation: float, squared_radius: float) -> float:
    """Return min(1, (squared_radius / squared_deviation) ** 2)."""
    is_outside = squared_deviation > squared_radius
    return (squared_radius / squared_deviation) ** 2 if is_outside else 1.0


@kernel
def shrink_to_baseline(
    prediction: Floats, baseline: Floats, offsets: Ints, squared_radii: Floats
) -> None:
    """Multiply each prediction - baseline by its shrinkage factor, in place. Shapes are (rows,).

    The rows from `offsets[k]` to `offsets[k + 1]` have the region `squared_radii[k]`.
    """
    for run in range(len(squared_radii)):
        squared_radius = squared_radii[run]
        for i in range(np.uintp(offsets[run]), np.uintp(offsets[run + 1])):
            deviation = prediction[i] - baseline[i]
            if deviation * deviation > squared_radius:
                factor = get_shrinkage_factor(deviation * deviation, squared_radius)
                prediction[i] = baseline[i] + deviation * factor
