"""Select seasonal periods: the calendar's, tested against the periodogram of the differences."""

from collections.abc import Sequence

import numpy as np

from upweight.base.arrays import Floats
from upweight.data.durations import DAY
from upweight.forecast.frequency import Frequency
from upweight.forecast.panel import PanelRows
from upweight.forecast.spec import Season

_MAX_SERIES_COUNT, _MAX_STEP_COUNT = 16, 4096
_NEIGHBOUR_COUNT = 4  # frequencies on each side that a harmonic is compared with
# A calendar period needs only weak evidence. A period found by search needs strong evidence.
_WEAK_Z_SCORE, _STRONG_Z_SCORE = 1.5, 4.2


def select_seasons(
    season: Season, frequency: Frequency, rows: PanelRows, end_step: int
) -> tuple[int, ...]:
    """Return up to two periods, in increasing order, using the steps before `end_step`.

    A single given period that is the calendar's brings the calendar's next longer period.
    """
    calendar_periods = get_calendar_periods(frequency)
    if season == "auto":
        differences = _compute_differences(rows, round_down_step(end_step))
        return _detect_periods(differences, calendar_periods)
    if isinstance(season, Sequence):
        return tuple(sorted({int(period) for period in season} - {1}))
    if season is None or season == 1:
        return ()
    return calendar_periods if calendar_periods[:1] == (season,) else (int(season),)


def round_down_step(step: int) -> int:
    """Keep the five leading bits of `step`, so that a backtest seldom repeats the detection."""
    return step - step % (1 << max(step.bit_length() - 5, 0))


def get_calendar_periods(frequency: Frequency) -> tuple[int, ...]:
    """Return the two shortest of a day, a week and a year, in steps. Intraday data has no year."""
    periods = {frequency.count_steps_per(unit) for unit in "dwy"}
    if frequency.count_steps_per("d") > 1 or frequency.step_length < DAY / 2:
        periods.discard(frequency.count_steps_per("y"))
    return tuple(sorted(period for period in periods if period > 1))[:2]


def _detect_periods(differences: Floats, calendar_periods: tuple[int, ...]) -> tuple[int, ...]:
    calendar_scores = [_compute_z_score(differences, period) for period in calendar_periods]
    if calendar_scores and calendar_scores[0] > _STRONG_Z_SCORE:
        return calendar_periods
    candidates = _find_candidate_periods(differences)
    if is_too_short := calendar_periods and differences.shape[1] < 4 * calendar_periods[0]:
        # Over a few cycles, an event with a moving date looks like a slightly different period.
        period = calendar_periods[0]
        candidates = [n for n in candidates if not 0 < abs(n - period) <= period / 10]
    scores = {n: _compute_z_score(differences, n) for n in candidates}
    best = max(scores, key=scores.__getitem__, default=1)
    # The margin keeps a multiple of a calendar period, or a neighbour of it, from replacing it.
    if scores.get(best, 0) > max([_STRONG_Z_SCORE, *(score + 1 for score in calendar_scores)]):
        return _reduce_period(differences, best)
    is_supported = max(calendar_scores, default=0) > _WEAK_Z_SCORE
    return calendar_periods if is_too_short or is_supported else ()


def _reduce_period(differences: Floats, period: int) -> tuple[int, ...]:
    """Return the shortest divisor that explains `period`, after any that explains most of it."""
    power, background, _ = _compute_harmonic_power(differences, period)
    excess = (power - background).sum(axis=0)
    fractions = {
        divisor: excess[period // divisor - 1 :: period // divisor].sum() / excess.sum()
        for divisor in range(2, period // 2 + 1)
        if period % divisor == 0
    }
    for divisor, fraction in fractions.items():
        if fraction > 0.95 or _compute_z_score(differences, period, divisor) < _STRONG_Z_SCORE - 1:
            return _reduce_period(differences, divisor)
    # A cycle of fractional length, such as a year of weeks, peaks at a nearly whole multiple.
    for cycle_count in range(min(period // 12, 8), 1, -1):
        fraction = excess[cycle_count - 1 :: cycle_count].sum() / excess.sum()
        if period % cycle_count and fraction > 0.7:
            return (round(period / cycle_count),)
    strong = [n for n, fraction in fractions.items() if fraction > 0.6 and 5 <= n <= period / 4]
    return (*strong[:1], period)


def _compute_differences(rows: PanelRows, end_step: int) -> Floats:
    """Return the latest (series, step) differences of the longest series, scaled and clipped."""
    first_step = max(end_step - _MAX_STEP_COUNT, 0)
    bounds = np.searchsorted(rows.steps, np.array([first_step, end_step], dtype=np.int32))
    rows = rows[slice(*bounds)]
    counts = np.bincount(rows.series, minlength=1)
    longest, positions = (
        np.argsort(-counts, kind="stable")[:_MAX_SERIES_COUNT],
        np.full(len(counts), -1),
    )
    positions[longest] = np.arange(len(longest))
    used = np.flatnonzero((positions >= 0).take(rows.series))
    values = np.full((len(longest), end_step - first_step), np.nan)
    values[positions[rows.series[used]], rows.steps[used] - first_step] = rows.y[used]
    differences = np.diff(values, prepend=np.nan)
    is_observed = ~np.isnan(differences)
    sizes = is_observed.sum(axis=1, keepdims=True)
    means = differences.sum(axis=1, keepdims=True, where=is_observed) / np.maximum(sizes, 1)
    differences = np.where(is_observed, differences - means, 0.0)
    scales = np.abs(differences).sum(axis=1, keepdims=True) / np.maximum(sizes, 1)
    rounding_errors = 1e-14 * np.fmax.reduce(np.abs(values), axis=1, keepdims=True, initial=0)
    is_used = ((sizes > 2) & (scales > rounding_errors))[:, 0]
    return np.asarray((differences[is_used] / scales[is_used]).clip(-6, 6))


def _find_candidate_periods(differences: Floats) -> list[int]:
    """Return the autocovariance peaks of the differences and levels, and nearby divisors."""
    size = differences.shape[1]
    if size < 8 or not len(differences):
        return []
    lags: set[int] = set()
    for values in (differences, differences.cumsum(axis=1)):
        power = np.abs(np.fft.rfft(values - values.mean(axis=1, keepdims=True), 2 * size)) ** 2
        covariance = np.fft.irfft(power.sum(axis=0))[: size // 2 + 2]
        is_peak = (covariance[1:-1] > covariance[:-2]) & (covariance[1:-1] >= covariance[2:])
        peaks = 1 + np.flatnonzero(is_peak)
        lags.update(peaks[np.argsort(-covariance[peaks])[:3]].tolist())
    periods = {round(lag / n) + shift for lag in lags for n in (1, 2, 3) for shift in (-1, 0, 1)}
    return sorted(period for period in periods if 2 <= period <= size // 2)


def _compute_z_score(differences: Floats, period: int, excluded_period: int = 1) -> float:
    """Score the power at a period's harmonics, except `excluded_period`'s, over its background."""
    if differences.shape[1] < 2 * period or not len(differences):
        return 0.0
    power, background, count = _compute_harmonic_power(differences, period)
    # Without seasonality, each statistic is a standard exponential variable.
    statistics = count * np.log1p(power / (count * background))
    statistics[:, -1] /= 2 - period % 2  # the Nyquist frequency has one degree of freedom
    statistics = statistics[:, np.arange(1, period // 2 + 1) % (period // excluded_period) > 0]
    effective_series_count = min(len(differences), 3)  # a panel's series are correlated
    return max(
        _standardize_exponential_mean(float(part.mean()), effective_series_count * part.shape[1])
        for part in (statistics, statistics[:, :1])
    )


def _compute_harmonic_power(differences: Floats, period: int) -> tuple[Floats, Floats, int]:
    """Return (series, harmonic) power, the mean at neighbouring frequencies, and their count."""
    cycle_count = differences.shape[1] // period
    power = np.abs(np.fft.rfft(differences[:, -cycle_count * period :])) ** 2 + 1e-9
    harmonics = cycle_count * np.arange(1, period // 2 + 1)
    distances = np.arange(1, min(_NEIGHBOUR_COUNT, cycle_count - 1) + 1)
    neighbours = harmonics[:, None] + np.concatenate([-distances, distances])
    neighbours = np.minimum(neighbours, cycle_count * period - neighbours)
    return power[:, harmonics], power[:, neighbours].mean(axis=2), 2 * len(distances)


def _standardize_exponential_mean(mean: float, count: int) -> float:
    """Return the Wilson-Hilferty z-score of the mean of `count` standard exponential variables."""
    return float((mean ** (1 / 3) - 1 + 1 / (9 * count)) * np.sqrt(9 * count))
