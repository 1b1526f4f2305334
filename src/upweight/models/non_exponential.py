"""Construction of the linear model for a window, a linear decay or a power decay."""

import math

from upweight.base import limits
from upweight.base.errors import ParameterError
from upweight.data.durations import DAY
from upweight.data.time_axis import TimeAxis
from upweight.decay import Decay, LinearDecay, PowerDecay, Window
from upweight.families.base import Family
from upweight.inference.score_sums import ScoreSums
from upweight.models.composite import ConvergedGlm
from upweight.models.glm import WeightedGlm
from upweight.models.least_squares import SandwichAccumulators, WeightedLeastSquares
from upweight.models.linear import LinearModel
from upweight.models.linear_predictors import PredictorSnapshots
from upweight.numerics.accumulators.base import MomentAccumulator
from upweight.numerics.accumulators.power_law import PowerLawAccumulator
from upweight.numerics.accumulators.sliding_window import SlidingWindowAccumulator
from upweight.online.base import OnlineModel

# The relative error of a power decay's weights, in the fit and in the meat of its sandwich.
_FIT_TOLERANCE, _MEAT_TOLERANCE = 1e-10, 1e-4


def get_power_decay_max_age(decay: PowerDecay, time_axis: TimeAxis) -> float:
    """Return the largest age, in ticks, that the accumulator of `decay` weights accurately."""
    if time_axis.is_numeric:
        return limits.MAX_POWER_DECAY_SCALES * decay.get_duration_ticks(time_axis)
    return limits.MAX_POWER_DECAY_DAYS * DAY


def build_non_exponential_model(
    decay: Decay,
    time_axis: TimeAxis,
    *,
    family: Family,
    per_group: bool,
    emit_prequential: bool,
    track_standard_errors: bool,
) -> OnlineModel:
    """Create a linear model with no rows.

    Parameters
    ----------
    decay
        A `Window`, `LinearDecay` or `PowerDecay`.
    time_axis
        Converts the decay's duration to ticks.
    family, per_group, emit_prequential, track_standard_errors
        As for `LinearModel.create`.

    Returns
    -------
    OnlineModel

    Raises
    ------
    ParameterError
        If `decay` has another type.
    """
    if not isinstance(decay, Window | LinearDecay | PowerDecay):
        raise ParameterError(
            f"The linear model does not support the decay {type(decay).__name__}.",
            parameter="decay",
            value=decay,
            hint="Use Exponential, Window, LinearDecay or PowerDecay.",
        )
    score_sums = ScoreSums.create(per_group) if track_standard_errors else None
    snapshots = PredictorSnapshots() if emit_prequential or track_standard_errors else None
    if not family.is_quadratic:
        baseline = LinearModel.create(
            math.inf,
            family=family,
            per_group=per_group,
            emit_prequential=False,
            track_standard_errors=False,
        )
        model = WeightedGlm(
            family,
            decay,
            time_axis,
            per_group,
            [snapshots] if snapshots else [],
            track_standard_errors,
            baseline,
            score_sums=score_sums,
        )
        return ConvergedGlm(model, family)
    duration = decay.get_duration_ticks(time_axis)

    def create_accumulator(exponent: int, tolerance: float) -> MomentAccumulator:
        """Accumulate moments under the decay weights raised to `exponent`."""
        if isinstance(decay, PowerDecay):
            max_age = get_power_decay_max_age(decay, time_axis)
            return PowerLawAccumulator.create(exponent * decay.power, duration, max_age, tolerance)
        return SlidingWindowAccumulator(duration, exponent * isinstance(decay, LinearDecay))

    sandwich = None
    if track_standard_errors:
        sandwich = SandwichAccumulators(
            create_accumulator(2, _MEAT_TOLERANCE), create_accumulator(2, _FIT_TOLERANCE)
        )
    return WeightedLeastSquares(
        create_accumulator(1, _FIT_TOLERANCE), per_group, snapshots, sandwich, score_sums=score_sums
    )
