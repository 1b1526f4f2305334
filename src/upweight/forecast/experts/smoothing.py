"""The exponential smoothing expert, which also writes the base forecast and scale of a design."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints, Record, Records, pad_array
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.forecast.cases import Cases
from upweight.forecast.design import AGE, BASE, ERROR_SCALE, FIRST_FEATURE_COLUMN, SCALE, STALENESS
from upweight.forecast.experts.base import SeriesContext
from upweight.forecast.experts.smoothing_state import (
    FAST,
    LONG_FAST,
    LONG_SEASONAL_DTYPE,
    MEDIUM,
    ORIGIN_DTYPE,
    PROFILE_DTYPE,
    SEASONAL_DTYPE,
    SLOW,
    STATE_DTYPE,
    SeasonalCalendar,
    initialize_series,
    update_profile,
    update_series,
)
from upweight.forecast.frequency import get_cycle_margin
from upweight.forecast.state_access import (
    assume_nonnegative,
    find_ring_index,
    prefetch_upcoming_series,
)

_LEVEL_FEATURE_COUNT, _SEASONAL_FEATURE_COUNT, _LONG_FEATURE_COUNT = 10, 6, 7
_DRIFT_DAMPING = 0.07  # per step
_FIXED_MIX_WEIGHT = 0.2  # in BASE, of a fixed combination of smoothers; the rest is the ensemble


class SmoothingArrays(NamedTuple):
    """The per-series arrays of a `SmoothingExpert`, as a kernel argument."""

    current: Records
    origins: Records
    seasonal: Records
    long_seasonal: Records


@stored
@dataclass
class SmoothingExpert:
    """Writes a design whose features are levels, drifts and seasonal indices at several rates."""

    period: int
    long_period: int
    is_log: bool
    # The first has shape (series,), and the others (series, ring).
    current: Records = field(metadata=private_rows(lambda self: redact_labels(self).current))
    origins: Records = field(metadata=private_rows(lambda self: redact_labels(self).origins))
    seasonal: Records = field(metadata=private_rows(lambda self: redact_labels(self).seasonal))
    long_seasonal: Records = field(
        metadata=private_rows(lambda self: redact_labels(self).long_seasonal)
    )
    panel_profile: Records  # (period + 1,)

    @classmethod
    def create(cls, context: SeriesContext, is_log: bool) -> Self:
        horizon, period, long_period, _ = context
        ring_length = horizon + period + get_cycle_margin(period) + 1
        long_length = horizon + long_period + get_cycle_margin(long_period) + long_period // 16 + 2
        return cls(
            period,
            long_period,
            is_log,
            np.zeros(0, STATE_DTYPE),
            np.zeros((0, max(horizon, 2)), ORIGIN_DTYPE),
            np.zeros((0, ring_length), SEASONAL_DTYPE),
            np.zeros((0, long_length if long_period else 0), LONG_SEASONAL_DTYPE),
            np.full(period + 1, -1.0, PROFILE_DTYPE),
        )

    @property
    def feature_count(self) -> int:
        seasonal_count = _SEASONAL_FEATURE_COUNT * (self.period > 1)
        return _LEVEL_FEATURE_COUNT + seasonal_count + _LONG_FEATURE_COUNT * (self.long_period > 0)

    def resize(self, series_count: int) -> None:
        resized = (pad_array(array, series_count, *array.shape[1:]) for array in self._arrays)
        self.current, self.origins, self.seasonal, self.long_seasonal = resized

    def process_rows(
        self,
        series: Ints,
        steps: Ints,
        values: Floats,
        previous_steps: Ints,
        cases: Cases,
        design: Floats,
    ) -> None:
        """Write each case's row of `design`, and learn from the (row,) non-NaN `values`."""
        calendar, profile, is_log = (
            self._get_calendar(previous_steps),
            self.panel_profile,
            self.is_log,
        )
        _process_rows(self._arrays, profile, calendar, is_log, series, steps, values, cases, design)

    def shift_indices(self, shifts: Floats) -> None:
        """Subtract the (series, period) `shifts` from the seasonal indices and recent values."""
        _shift_indices(self._arrays, shifts)

    def write_features(
        self,
        series: Ints,
        origin: int,
        previous_steps: Ints,
        cases: Cases,
        design: Floats,
        shifts: Floats | None = None,
    ) -> None:
        """Write the design of each lead after `origin` for each of `series`, less `shifts`."""
        arrays, calendar = self._arrays, self._get_calendar(previous_steps)
        if shifts is not None or (self.current["last_step"][series] < origin).any():
            arrays = SmoothingArrays(*(array.take(series, axis=0) for array in arrays))
            series = np.arange(len(series))
        if shifts is not None:
            _shift_indices(arrays, shifts)
        indices, steps = np.array([series, np.full(len(series), origin + 1)], np.int32)
        profile, values = self.panel_profile, np.empty(0)
        _process_rows(arrays, profile, calendar, self.is_log, indices, steps, values, cases, design)

    def resize_profile(self, step_count: int) -> None:
        """Give `panel_profile` room for a cycle before the next `step_count` steps."""
        entries = self.panel_profile.view(np.float64).reshape(len(self.panel_profile), -1)
        entries = entries[entries[:, 0] >= max(entries[:, 0].max() - self.period, 0)]
        profile = np.full((self.period + 1 + step_count, entries.shape[1]), -1.0)
        profile[entries[:, 0].astype(np.int64) % len(profile)] = entries
        self.panel_profile = profile.view(PROFILE_DTYPE)[:, 0]

    def check_shapes(self, shapes: ShapeChecker) -> None:
        if (self.period, self.long_period) != shapes["seasonal_periods"]:
            raise ValueError("SmoothingExpert has other periods than its model")
        context = SeriesContext(shapes["lead_count"], self.period, self.long_period)
        expected = self.create(context, self.is_log)
        expected.resize(shapes["group_count"])
        shapes.expect_like(expected)

    def _get_calendar(self, previous_steps: Ints) -> SeasonalCalendar:
        return SeasonalCalendar(self.period, self.long_period, previous_steps)

    @property
    def _arrays(self) -> SmoothingArrays:
        return SmoothingArrays(self.current, self.origins, self.seasonal, self.long_seasonal)


def redact_labels(expert: SmoothingExpert) -> SmoothingArrays:
    """Return the state with smoothed values in place of all but each series' latest label."""
    state, origins, seasonal, long_seasonal = (array.copy() for array in expert._arrays)
    series, step = np.arange(len(state)), state["last_step"].astype(np.int64)
    latest = origins[series, step % origins.shape[1]]
    # The offset is the first label, so move it to the latest.
    shift = seasonal["value"][series, step % seasonal.shape[1]]
    for records, names in (
        (state, ("mean", "long_level", "value_means")),
        (latest, ("adjusted", "ensemble_level", "levels", "mean")),
    ):
        for name in names:
            records[name].T[...] -= shift
    state["offset"] += shift
    latest["offset"] = state["offset"]
    latest["lag_1"] = latest["lag_2"] = latest["levels"][:, FAST]
    origins[:] = latest[:, None]
    seasonal["value"] = seasonal["indices"][..., MEDIUM] + latest["levels"][:, FAST, None]
    seasonal["value"][series, step % seasonal.shape[1]] = 0.0
    cycle_steps = (step[:, None] - np.arange(expert.period)) % seasonal.shape[1]
    state["cycle_sum"] = seasonal["value"][series[:, None], cycle_steps].sum(axis=1)
    long_seasonal["value"] = long_seasonal["indices"][..., LONG_FAST] + state["long_level"][:, None]
    return SmoothingArrays(state, origins, seasonal, long_seasonal)


@kernel
def _process_rows(
    arrays: SmoothingArrays,
    profile: Records,
    calendar: SeasonalCalendar,
    is_log: bool,
    series: Ints,
    steps: Ints,
    values: Floats,
    cases: Cases,
    design: Floats,
) -> None:
    """Write each row's cases to the (case, column) `design`, then learn from the row.

    Without `values`, a row's cases are instead the leads from the step before it.
    """
    is_training = len(values) > 0
    for row in range(len(series)):
        prefetch_upcoming_series(series, row, arrays.current, arrays.origins, arrays.seasonal)
        i, last_step = assume_nonnegative(series[row]), assume_nonnegative(steps[row])
        start, stop = assume_nonnegative(cases.row_offsets[row]), cases.row_offsets[row + 1]
        state = arrays.current[i]
        origins = arrays.origins[i]
        value = values[row] if is_training else 0.0
        seasonal, long_seasonal = arrays.seasonal[i], arrays.long_seasonal[i]
        if np.isnan(value) or not (is_training or state.age):
            _clear_cases(design, start, stop)
            continue
        if state.age == 0:
            initialize_series(state, seasonal, profile, calendar.period, last_step, value, is_log)
        step = last_step
        if state.last_step + 1 < last_step:
            step = assume_nonnegative(int(state.last_step) + 1)
        while True:  # each helper has one call, since it is inlined
            is_due = step == last_step
            if is_due and start < stop:
                _write_cases(
                    state,
                    origins,
                    seasonal,
                    long_seasonal,
                    calendar,
                    step,
                    is_training,
                    cases.leads,
                    start,
                    stop,
                    design,
                )
            if is_due and not is_training:
                break
            observation = value if is_due else np.nan
            update_series(state, origins, seasonal, long_seasonal, calendar, step, observation)
            if is_due:
                index = seasonal[find_ring_index(step, len(seasonal))].indices[MEDIUM]
                origin = origins[find_ring_index(step, len(origins))]
                update_profile(state, origin, index, profile, calendar.period, step, is_log)
                break
            step = assume_nonnegative(step + 1)


@kernel
def _shift_indices(arrays: SmoothingArrays, shifts: Floats) -> None:
    """Subtract the (series, period) `shifts`, whose mean is zero, from the seasonal rings."""
    period = shifts.shape[1]
    for i in range(len(shifts)):
        state, ring = arrays.current[i], arrays.seasonal[i]
        stop = int(state.last_step) + 1
        for step in range(stop - min(len(ring), int(state.age)), stop):
            entry, shift = ring[step % len(ring)], shifts[i, step % period]
            entry.value -= shift
            for k in range(3 if state.age >= period else 0):
                entry.indices[k] -= shift


@kernel_helper
def _clear_cases(design: Floats, start: int, stop: int) -> None:
    """Mark the cases `start:stop` of `design` as having no forecast."""
    for case in range(start, stop):
        for column in range(design.shape[1]):
            design[case, column] = 0.0
        design[case, BASE] = np.nan


@inline_helper
def _write_cases(
    state: Record,
    origins: Records,
    seasonal: Records,
    long_seasonal: Records,
    calendar: SeasonalCalendar,
    step: int,
    is_one_target: bool,
    leads: Ints,
    start: int,
    stop: int,
    design: Floats,
) -> None:
    """Write the cases `start:stop`: those of the target `step`, or else of the origin before it.

    With u = 1 - drift_confidence, the ensemble's forecast at lead h is
    level + seasonal_weight * index + drift * h / (1 + 0.07 u (h + 1) / 2).
    """
    period, long_period, previous_steps = calendar
    last_step, first_step = step - 1, int(state.first_step)
    # The step at index 0 of each ring. Earlier steps get negative indices, which avoids a modulo.
    origins_start = step - find_ring_index(step, len(origins))
    ring_start = step - find_ring_index(step, len(seasonal))
    for case in range(start, stop):
        lead, out = leads[case] + 1, design[case]
        origin_step = last_step - is_one_target * (lead - 1)
        if origin_step < first_step:
            _clear_cases(design, case, stop)
            break
        matching_step = _find_matching_step(previous_steps[0], origin_step + lead, origin_step)
        origin = origins[origin_step - origins_start]
        origin_entry, entry = (
            seasonal[origin_step - ring_start],
            seasonal[matching_step - ring_start],
        )
        scale, adjusted, index = origin.scale, origin.adjusted, entry.indices[MEDIUM]
        inverse_scale, age = 1 / scale if scale > 0 else 0.0, origin_step - first_step + 1

        uncertainty = 1 - origin.drift_confidence
        damped_lead = lead / (1 + uncertainty * _DRIFT_DAMPING * (lead + 1) / 2)
        ensemble = origin.ensemble_level + origin.ensemble_seasonal_weight * index
        ensemble += origin.ensemble_drift * damped_lead
        mix = 0.45 * adjusted + 0.45 * origin.levels[FAST] + 0.1 * origin.levels[MEDIUM] + index
        mix += 0.5 * origin.drifts[SLOW] * (lead + 1)
        base = ensemble + uncertainty * _FIXED_MIX_WEIGHT * (mix - ensemble)
        out[BASE] = origin.offset + (base if scale > 0 else origin_entry.value)
        out[SCALE], out[ERROR_SCALE] = scale, origin.error_scale
        out[STALENESS], out[AGE] = origin.staleness, age

        column = FIRST_FEATURE_COLUMN
        out[column] = (ensemble - adjusted - index) * inverse_scale
        out[column + 1] = (origin.lag_1 - adjusted) * inverse_scale
        out[column + 2] = (origin.lag_2 - adjusted) * inverse_scale
        for k in range(3):
            out[column + 3 + k] = (origin.levels[k] - adjusted) * inverse_scale
            out[column + 6 + k] = origin.drifts[k] * (lead + 1) * inverse_scale
        mean_distance = (origin.mean - adjusted) * inverse_scale
        out[column + 9] = mean_distance / (1 + abs(mean_distance) / 4)  # bounded under a trend
        column += _LEVEL_FEATURE_COUNT

        if period > 1:
            factor = inverse_scale if age >= period else 0.0
            next_step = matching_step + 1 - (0 if matching_step < origin_step else period)
            neighbour_sum = seasonal[matching_step - 1 - ring_start].indices[MEDIUM]
            neighbour_sum += seasonal[next_step - ring_start].indices[MEDIUM]
            out[column] = (index - origin_entry.indices[MEDIUM]) * factor
            out[column + 1] = (entry.indices[FAST] - index) * factor
            out[column + 2] = (entry.indices[SLOW] - index) * factor
            out[column + 3] = index * factor
            out[column + 4] = (entry.value - index - adjusted) * factor
            out[column + 5] = (neighbour_sum / 2 - index) * factor if age > 2 * period else 0.0
            column += _SEASONAL_FEATURE_COUNT

        if long_period:
            ring, radius = long_seasonal, long_period // 32 + 1
            long_start = last_step - find_ring_index(last_step, len(ring))
            earlier_origin = previous_steps[1, origin_step]
            matching_step = _find_matching_step(previous_steps[1], origin_step + lead, origin_step)
            factor = inverse_scale if earlier_origin >= first_step else 0.0
            at_target, at_origin = (
                ring[matching_step - long_start],
                ring[earlier_origin - long_start],
            )
            for k in range(2):
                out[column + 2 * k] = at_target.indices[k] * factor
                out[column + 2 * k + 1] = at_origin.indices[k] * factor
            out[column + 4] = (at_target.value - at_origin.value) * factor
            first, last = first_step - long_start, origin_step - long_start
            target_mean = _average_long_index(ring, matching_step - long_start, radius, first, last)
            origin_mean = _average_long_index(
                ring, earlier_origin - long_start, radius, first, last
            )
            out[column + 5], out[column + 6] = target_mean * factor, origin_mean * factor


@inline_helper
def _find_matching_step(previous_steps: Ints, step: int, origin: int) -> int:
    """Return the latest step up to `origin` at the same position of the cycle as `step`."""
    while True:
        step = previous_steps[assume_nonnegative(step)]
        if step <= origin:
            return int(step)


@inline_helper
def _average_long_index(ring: Records, step: int, radius: int, first: int, last: int) -> float:
    """Return the mean slow long index within `radius` of ring index `step`, in (first, last]."""
    start, end = max(step - radius - 1, first), min(step + radius, last)
    total = ring[end].index_sum - ring[start].index_sum
    return float(total / (end - start)) if end > start else 0.0
