"""The outlier rule of series experts, on a state record that has `OUTLIER_FIELDS`."""

from upweight.base.arrays import Floats, Record
from upweight.base.jit import inline_helper

_TAIL_FORGETTING_FACTOR = 0.998
_MIN_OUTLIER_RATIO, _MAX_OUTLIER_RATIO = 5.0, 12.0  # in mean absolute changes

# The expert updates the first two.
OUTLIER_FIELDS = [
    ("sample_count", "i8"),
    ("change", "f8"),  # the mean absolute difference of consecutive values
    ("tail_ratio", "f8"),  # a decayed maximum of |residual| / change
    ("outlier_residual", "f8"),  # the last residual if it was an outlier, otherwise 0
]


@inline_helper
def clip_outlier(state: Record, values: Floats, residual: float) -> float:
    """Shrink a residual past its limit to limit^3 / residual^2, or move `values` for a shift.

    The limit is twice the largest recent residual, so a series that often spikes keeps its spikes.
    """
    if state.sample_count < 8 or state.change == 0:
        return residual
    ratio, last_outlier = abs(residual) / state.change, state.outlier_residual
    limit = min(max(2 * state.tail_ratio, _MIN_OUTLIER_RATIO), _MAX_OUTLIER_RATIO)
    state.tail_ratio = max(_TAIL_FORGETTING_FACTOR * state.tail_ratio, min(ratio, limit))
    state.outlier_residual = residual if ratio > _MAX_OUTLIER_RATIO else 0.0
    if last_outlier != 0 and 0.5 < residual / last_outlier < 2:
        for k in range(len(values)):
            values[k] += residual
        state.outlier_residual = 0.0
        return 0.0
    return float(residual if ratio <= limit else (limit / ratio) ** 3 * residual)
