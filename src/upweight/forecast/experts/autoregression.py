"""A robust ridge autoregression per series, on recent and seasonal lags.

With v the values and l the lags after the first, the one-step forecast is

    v[t - 1] + c[0] + sum_j c[j] * (v[t - l[j]] - v[t - 1])

and longer forecasts iterate it. With one-step residuals e and impulse response g, that iteration
from k steps before t - 1 equals the one-step forecast minus sum_{j = 1..k} g[j] * e[t - j], so
walk-forward forecasts at every lead cost O(horizon) per row. Coefficients are adopted `horizon`
steps after they are solved, so no such forecast was trained on a step after its origin.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints, Records, pad_array
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.forecast.cases import Cases
from upweight.forecast.experts.base import SeriesContext
from upweight.forecast.experts.outliers import OUTLIER_FIELDS, clip_outlier
from upweight.forecast.panel import PanelRows
from upweight.numerics.simd import VECTOR_WIDTH, load_vector, store

_RIDGE = 60.0  # the inverse prior variance of a coefficient
_MIN_HALF_LIFE = 300.0  # in samples of one regression
_MIN_SAMPLES_PER_LAG = 2
_MAX_LAG = 1400
_SHORT_SERIES_PERIODS = (4, 12)  # quarters and months, whose series are too short to fit singly

_STATE_DTYPE = np.dtype(
    [
        ("last_step", "i8"),
        ("solved_count", "i8"),  # `sample_count` at the last solve
        ("adoption_step", "i8"),  # when the pending coefficients take effect; 0 if there are none
        ("has_coefficients", "i8"),
        ("noise", "f8"),  # the mean absolute one-step residual
        *OUTLIER_FIELDS,
    ]
)


class _Arrays(NamedTuple):
    """The fields of an `AutoregressionExpert`, as a kernel argument."""

    states: Records
    moments: Floats
    coefficients: Floats
    responses: Floats
    residuals: Floats
    values: Floats
    value_counts: Ints


@stored
@dataclass
class AutoregressionExpert:
    """A `SeriesExpert` with one regression per series, or one per series and cycle position."""

    lags: Ints  # ascending, from 1
    states: Records  # (series,)
    moments: Floats  # (series, position, term * padded term); the last term is the target
    coefficients: Floats  # (series, current or pending, position, lag)
    responses: Floats  # (series, position, lead)
    residuals: Floats  # (series, ring), as is `values`
    values: Floats = field(metadata=private_rows(lambda self: 0 * self.values))
    value_counts: Ints = field(metadata=private_rows(lambda self: 0 * self.value_counts))

    @classmethod
    def create(cls, context: SeriesContext) -> Self | None:
        if context.period in _SHORT_SERIES_PERIODS or context.period > _MAX_LAG:
            return None
        return cls.create_empty(select_lags(context.period), context.horizon, 1)

    @classmethod
    def create_empty(cls, lags: Ints, horizon: int, position_count: int) -> Self:
        term_count = len(lags) + 1
        return cls(
            lags,
            np.zeros(0, _STATE_DTYPE),
            np.zeros((0, position_count, term_count * _pad_to_vectors(term_count))),
            np.zeros((0, 2, position_count, len(lags))),
            np.zeros((0, position_count, horizon)),
            np.zeros((0, 1 << horizon.bit_length())),
            np.zeros((0, 1 << int(lags[-1] + horizon).bit_length())),
            np.zeros(0, np.int64),
        )

    def resize(self, series_count: int, feature_count: int) -> None:
        for name, array in self._arrays._asdict().items():
            setattr(self, name, pad_array(array, series_count, *array.shape[1:]))

    def process_rows(self, rows: PanelRows, effects: Floats, cases: Cases) -> Floats:
        forecasts, scratch = np.empty(len(cases.rows)), self._allocate_scratch()
        observations = rows.series, rows.steps, rows.y - effects
        _process_rows(self._arrays, self.lags, *observations, cases, scratch, forecasts)
        return np.asarray(forecasts + effects[cases.rows])

    def refit(self, end_step: int, elapsed_steps: int) -> None:
        """Each series is solved on its own schedule."""

    def compute_forecasts(self, series: Ints, origin: int, x: Floats, effects: Floats) -> Floats:
        forecasts = np.full(effects.shape, np.nan)
        coefficients, ring = np.empty(self.coefficients.shape[2:]), np.empty(self.values.shape[1])
        scratch = self._allocate_scratch(), coefficients, ring
        _iterate_forecasts(self._arrays, self.lags, series, origin, *scratch, forecasts)
        return np.asarray(forecasts + effects)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        if self.lags[0] != 1 or (np.diff(self.lags) <= 0).any():
            raise ValueError("AutoregressionExpert.lags must ascend from 1")
        expected = self.create_empty(self.lags, shapes["lead_count"], max(self.moments.shape[1], 1))
        expected.resize(shapes["group_count"], 0)
        shapes.expect_like(expected)

    @property
    def _arrays(self) -> _Arrays:
        return _Arrays(*(getattr(self, name) for name in _Arrays._fields))

    def _allocate_scratch(self) -> Floats:
        return np.zeros((len(self.lags) + 1, _pad_to_vectors(len(self.lags) + 1)))


def select_lags(period: int) -> Ints:
    """Return recent lags, and those around one cycle and its multiples. There are at most 23."""
    lags = [1, 2, 3, 4, period - 1, period, period + 1]
    if period == 1:
        lags += [5, 6, 7]
    elif period < 20:
        lags += [5, *(k * period + shift for k in (2, 3, 4) for shift in (0, 1))]
    elif period % 24 == 0 and 7 * period < _MAX_LAG:  # a day, which repeats weekly
        lags += [period * k // 24 for k in (8, 12, 16, 20)] + [period + 2, 2 * period, 3 * period]
        lags += [k * period + shift for k in (2, 6, 7) for shift in (0, 1)] + [7 * period - 1]
    else:
        lags += [5, 6, 8, 9, period - 2, period + 2, period + 3]
        lags += [period * k // 12 + shift for k in (3, 6, 9) for shift in (0, 1)]
    return np.unique(np.maximum(lags, 1))


def _pad_to_vectors(count: int) -> int:
    return -(-count // VECTOR_WIDTH) * VECTOR_WIDTH


@kernel
def _process_rows(
    arrays: _Arrays,
    lags: Ints,
    series: Ints,
    steps: Ints,
    observations: Floats,
    cases: Cases,
    scratch: Floats,
    out: Floats,
) -> None:
    """For each row, write the forecasts of its cases to the (case,) `out`, then learn from it."""
    position_count, horizon = arrays.responses.shape[1:]
    mask, residual_mask = arrays.values.shape[1] - 1, arrays.residuals.shape[1] - 1
    for row in range(len(series)):
        i, step, value = series[row], steps[row], observations[row]
        state, values, residuals = arrays.states[i], arrays.values[i], arrays.residuals[i]
        coefficients, terms = arrays.coefficients[i, 0], scratch[0]
        if arrays.value_counts[i] == 0 or step - state.last_step > mask:
            arrays.value_counts[i], state.last_step = 0, step - 1
            for k in range(len(values)):
                values[k] = value
        if 0 < state.adoption_step <= state.last_step:
            _adopt_coefficients(arrays, lags, i, terms)
        for missing in range(state.last_step + 1, step + 1):  # the last is overwritten below
            position = missing % position_count if position_count > 1 else 0
            expected = _predict_step(values, lags, missing, coefficients[position], terms)
            values[missing & mask], residuals[missing & residual_mask] = expected, 0.0
        value_count = arrays.value_counts[i] = arrays.value_counts[i] + step - state.last_step
        state.last_step = step

        is_ready = state.has_coefficients and value_count > lags[-1] + horizon
        forecast, lead, responses = expected, 0, arrays.responses[i, position]
        for case in range(cases.row_offsets[row], cases.row_offsets[row + 1]):
            while lead < cases.leads[case]:
                lead += 1
                forecast -= responses[lead] * residuals[(step - lead) & residual_mask]
            out[case] = forecast if is_ready else np.nan

        residual = clip_outlier(state, values, value - expected)
        change = values[step & mask] + residual - values[(step - 1) & mask]
        values[step & mask] += residual
        residuals[step & residual_mask] = residual
        if value_count > lags[-1]:
            state.sample_count += 1
            state.change += max(0.01, 1 / state.sample_count) * (abs(change) - state.change)
            state.noise += max(0.02, 1 / state.sample_count) * (abs(residual) - state.noise)
            terms[len(lags)] = change
            if state.change > 0:
                error = max(abs(residual), 0.7 * state.noise, 1e-6 * state.change)
                _add_sample(arrays.moments[i, position], terms, len(lags) + 1, 1 / error)
            _solve_if_due(arrays, i, scratch)


@inline_helper
def _predict_step(
    values: Floats, lags: Ints, step: int, coefficients: Floats, terms: Floats
) -> float:
    """Write the regressors of `step` to `terms`, and return its one-step forecast."""
    mask = len(values) - 1
    last, change, terms[0] = values[(step - 1) & mask], coefficients[0], 1.0
    for j in range(1, len(lags)):
        term = terms[j] = values[(step - lags[j]) & mask] - last
        change += coefficients[j] * term
    return float(last + change)


@inline_helper
def _add_sample(moments: Floats, terms: Floats, term_count: int, weight: float) -> None:
    """Add weight * terms * terms' to the lower triangle of the flattened `moments`."""
    vector_count = len(terms) // VECTOR_WIDTH
    for k in range(vector_count):
        weighted = weight * load_vector(terms, k)
        for j in range(k * VECTOR_WIDTH, term_count):
            index = j * vector_count + k
            store(moments, index, load_vector(moments, index) + terms[j] * weighted)


@inline_helper
def _solve_if_due(arrays: _Arrays, i: int, scratch: Floats) -> None:
    """Solve for pending coefficients and decay the moments, once enough samples are new."""
    state, (position_count, horizon) = arrays.states[i], arrays.responses.shape[1:]
    elapsed = state.sample_count - state.solved_count
    half_life = max(_MIN_HALF_LIFE * position_count, state.sample_count / 16)
    is_due = elapsed >= min(max(state.sample_count / 6, 8), half_life / 3)
    if is_due and state.adoption_step == 0:
        if _solve_series(arrays, i, scratch, arrays.coefficients[i, 1]):
            state.adoption_step = state.last_step + horizon
        state.solved_count, decay = state.sample_count, 0.5 ** (elapsed / half_life)
        for moments in arrays.moments[i]:
            for k in range(len(moments)):
                moments[k] *= decay


@kernel_helper
def _solve_series(arrays: _Arrays, i: int, factor: Floats, out: Floats) -> bool:
    """Write the (position, lag) ridge solutions to `out`. Return False with too few samples."""
    state, (position_count, count), width = arrays.states[i], out.shape, factor.shape[1]
    if state.sample_count < _MIN_SAMPLES_PER_LAG * count * position_count or state.change == 0:
        return False
    noise = max(state.noise, 1e-6 * state.change)
    for position in range(position_count):
        moments, solution = arrays.moments[i, position], out[position]
        for j in range(count + 1):  # Cholesky; the last row is the forward substitution
            for k in range(min(j + 1, count)):
                total = moments[j * width + k]
                for m in range(k):
                    total -= factor[j, m] * factor[k, m]
                if k < j:
                    factor[j, k] = total * factor[k, k]
                else:
                    ridge = _RIDGE * noise if j else _RIDGE / noise
                    ridge += 1e-9 * moments[j * width + j]
                    factor[j, j] = 1 / np.sqrt(max(total, 0.0) + ridge)
        for j in range(count - 1, -1, -1):
            total = factor[count, j]
            for k in range(j + 1, count):
                total -= factor[k, j] * solution[k]
            solution[j] = total * factor[j, j]
    return True


@kernel_helper
def _adopt_coefficients(arrays: _Arrays, lags: Ints, i: int, terms: Floats) -> None:
    """Make the pending coefficients current, with their responses and their recent residuals."""
    state, values, residuals = arrays.states[i], arrays.values[i], arrays.residuals[i]
    coefficients, pending = arrays.coefficients[i, 0], arrays.coefficients[i, 1]
    position_count, horizon = arrays.responses.shape[1:]
    state.adoption_step, state.has_coefficients = 0, 1
    for position in range(position_count):
        for j in range(len(lags)):
            coefficients[position, j] = pending[position, j]
    for position in range(position_count):
        responses = arrays.responses[i, position]
        for lead in range(horizon):
            responses[lead] = 0.0 if lead else 1.0
        for lead in range(horizon - 1):
            slopes, first_slope = coefficients[(position - lead) % position_count], 1.0
            for j in range(1, len(lags)):
                first_slope -= slopes[j]
                if lead + lags[j] < horizon:
                    responses[lead + lags[j]] += responses[lead] * slopes[j]
            responses[lead + 1] += responses[lead] * first_slope
    for step in range(state.last_step - horizon + 1, state.last_step + 1):
        expected = _predict_step(values, lags, step, coefficients[step % position_count], terms)
        residuals[step & (len(residuals) - 1)] = values[step & (len(values) - 1)] - expected


@kernel
def _iterate_forecasts(
    arrays: _Arrays,
    lags: Ints,
    series: Ints,
    origin: int,
    scratch: Floats,
    coefficients: Floats,
    path: Floats,
    out: Floats,
) -> None:
    """Solve each series on all its samples, and write its forecasts to the (lead, series) `out`."""
    mask = len(path) - 1
    for column, i in enumerate(series):
        last_step = arrays.states[i].last_step
        is_ready = arrays.value_counts[i] > lags[-1] and origin - last_step <= mask
        if is_ready and _solve_series(arrays, i, scratch, coefficients):
            for k in range(len(path)):
                path[k] = arrays.values[i, k]
            for step in range(last_step + 1, origin + len(out) + 1):
                slopes = coefficients[step % len(coefficients)]
                path[step & mask] = _predict_step(path, lags, step, slopes, scratch[0])
                if step > origin:
                    out[step - origin - 1, column] = path[step & mask]
