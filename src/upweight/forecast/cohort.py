"""Forecasts of a young series from what other series did at the same age.

For each age and lead there is one ridge regression across series: the change from that age, on the
latest value, the latest changes and the features. It runs on the values and on their logs, which
are weighted by their leave-one-out errors. Those errors also give the quantiles.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
lazy from scipy.special import stdtrit

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.stored import ShapeChecker, stored
from upweight.forecast.panel import PanelRows, to_index

_MIN_PEER_COUNT = 4
_MAX_PEER_COUNT = 2_000
_MAX_ELEMENT_COUNT = 2_000_000
_MIN_AGE_COUNT, _MAX_AGE_COUNT = 36, 120  # the ages at which a series is young: two cycles
_PENALTIES = np.geomspace(0.03, 3_000, 11)  # on standardized columns
_MAX_EXTRAPOLATION = 1.0  # of a column beyond its peers' range, in units of that range
_NORMAL_WEIGHT = 30  # of Student's t distribution beside the empirical errors, in peers


class _Regression(NamedTuple):
    """One transform's forecast for each new series, and its leave-one-out error."""

    outputs: Floats  # (series, mean + probability)
    loss: float


@stored
@dataclass(frozen=True)
class Cohort:
    """The first rows of some series, by age: the steps since the series' first row."""

    first_steps: Ints  # (series,)
    values: Floats  # (series, age, target + feature); NaN where there is no row

    @classmethod
    def create_empty(cls, horizon: int, period: int) -> Self:
        age_count = int(np.clip(2 * period, _MIN_AGE_COUNT, _MAX_AGE_COUNT)) + horizon
        return cls(np.zeros(0, np.int64), np.zeros((0, age_count, 1)))

    def add_rows(self, rows: PanelRows, first_steps: Ints, max_count: int | None = None) -> Self:
        """Return a cohort that also has `rows`, for the first `max_count` of all `first_steps`."""
        (old_count, age_count, old_width), width = self.values.shape, 1 + rows.x.shape[1]
        if max_count is None:
            max_count = min(_MAX_PEER_COUNT, _MAX_ELEMENT_COUNT // (age_count * width))
        first_steps = first_steps[: max(max_count, old_count)].copy()
        values = np.full((len(first_steps), age_count, width), np.nan)
        values[:old_count] = 0.0  # for new features, which are new categories
        values[:old_count, :, :old_width] = self.values
        rows = rows[: np.searchsorted(rows.steps, np.int32(first_steps.max(initial=0) + age_count))]
        ages = rows.steps - np.append(first_steps, -(1 << 40)).take(rows.series, mode="clip")
        kept = to_index(ages < age_count)
        cells = rows.series[kept] * np.int64(age_count) + ages[kept]
        values.reshape(-1, width)[cells] = np.column_stack([rows.y[kept], rows.x[kept]])
        return type(self)(first_steps, values)

    def compute_forecasts(
        self, new: Self, ages: Ints, x: Floats, period: int, probabilities: tuple[float, ...]
    ) -> Floats:
        """Forecast the series of another cohort.

        Parameters
        ----------
        new : the series to forecast.
        ages : each one's age at its last row.
        x : the (series, lead, feature) values of the features after that.
        period : the steps in the seasonal cycle, or 1.
        probabilities : those of the quantiles to compute, ascending.

        Returns
        -------
        A (series, lead, mean + probability) array; NaN where too few series reached that age.
        """
        (_, age_count, width), horizon = self.values.shape, x.shape[1]
        outputs = np.full((len(ages), horizon, 1 + len(probabilities)), np.nan)
        if len(self.values) < _MIN_PEER_COUNT:
            return outputs
        transforms = [_Transform.from_cohort(self, period, is_log=False)]
        if np.nanmin(self.values[..., 0]) >= 0 and np.nanmax(self.values[..., 0]) > 0:
            transforms.append(_Transform.from_cohort(self, period, is_log=True))
        values = [(each, each.apply(self), each.apply(new)) for each in transforms]
        is_present = ~np.isnan(self.values[..., 0])
        has_negatives = (new.values[..., 0] < 0).any(axis=1)
        for age in np.unique(ages[ages < age_count - horizon]).tolist():
            series = np.flatnonzero(ages == age)
            histories = [[_summarize(y, age) for y in (a, b[series])] for _, a, b in values]
            for lead in range(horizon):
                target = age + lead + 1
                peers = self._select_peers(is_present[:, age] & is_present[:, target])
                if len(peers) < _MIN_PEER_COUNT:
                    continue
                features = (
                    _encode_features(self.values[peers, age, 1:], self.values[peers, target, 1:]),
                    _encode_features(
                        new.values[series, age, 1:width], x[series, lead, : width - 1]
                    ),
                )
                steps = self.first_steps[peers] + target, new.first_steps[series] + target
                regressions = [
                    transform.fit_regression(
                        np.hstack([history[peers], features[0]]),
                        y[peers, target],
                        np.hstack([new_history, features[1]]),
                        steps,
                        probabilities,
                    )
                    for (transform, y, _), (history, new_history) in zip(
                        values, histories, strict=True
                    )
                ]
                losses = np.array([each.loss for each in regressions]) + 1e-300
                weights = (losses.min() / losses) ** 4
                mixed = np.average([each.outputs for each in regressions], 0, weights)
                outputs[series, lead] = np.where(
                    has_negatives[series, None], regressions[0].outputs, mixed
                )
        if len(transforms) > 1:
            np.maximum(outputs, 0, out=outputs, where=~has_negatives[:, None, None])
        return outputs

    def check_shapes(self, shapes: ShapeChecker) -> None:
        age_count = self.create_empty(shapes["lead_count"], shapes["period"]).values.shape[1]
        shapes.expect(self.values, len(self.first_steps), age_count, 1 + shapes["feature_count"])

    def _select_peers(self, is_complete: Bools) -> Ints:
        """Prefer series that started after the table did, since the others may be older."""
        launched = np.flatnonzero(is_complete & (self.first_steps > 1))
        return launched if len(launched) >= 2 * _MIN_PEER_COUNT else np.flatnonzero(is_complete)


class _Transform(NamedTuple):
    """The values, or log(value + offset), minus a seasonal profile that all series share."""

    offset: float | None
    profile: Floats  # (period,)

    @classmethod
    def from_cohort(cls, cohort: Cohort, period: int, *, is_log: bool) -> Self:
        y = cohort.values[..., 0]
        offset = float(np.median(y[y > 0]) * (0.3 if (y == 0).any() else 1e-3)) if is_log else None
        transform = cls(offset, np.zeros(period))
        if not 1 < period < y.shape[1]:
            return transform
        y = transform.apply(cohort)
        means = np.lib.stride_tricks.sliding_window_view(y, period, axis=1).mean(axis=2)
        ages = period // 2 + np.arange(means.shape[1])
        deviations, positions = y[:, ages] - means, (cohort.first_steps[:, None] + ages) % period
        deviations, positions = deviations[~np.isnan(means)], positions[~np.isnan(means)]
        counts = np.bincount(positions, minlength=period)
        return cls(offset, np.bincount(positions, deviations, period) / (counts + 1))

    def apply(self, cohort: Cohort) -> Floats:
        y = cohort.values[..., 0]
        y = y if self.offset is None else np.log(np.maximum(y, 0) + self.offset)
        steps = cohort.first_steps[:, None] + np.arange(y.shape[1])
        return np.asarray(y - self.profile[steps % len(self.profile)])

    def invert(self, values: Floats, steps: Ints) -> Floats:
        values = values + self.profile[steps % len(self.profile), None]
        return values if self.offset is None else np.exp(values) - self.offset

    def fit_regression(
        self,
        x: Floats,
        y: Floats,
        new_x: Floats,
        steps: tuple[Ints, Ints],
        probabilities: tuple[float, ...],
    ) -> _Regression:
        """Regress y - x[:, 0] on `x`. `steps` are those of `y` and of the forecasts."""
        changes, errors = _fit_ridge(x, y - x[:, 0], new_x)
        count, offsets = len(y), np.array(probabilities)
        weight, scale = count / (count + _NORMAL_WEIGHT), np.sqrt(np.mean(errors**2))
        offsets = weight * np.quantile(errors, offsets, method="weibull") + (
            1 - weight
        ) * scale * stdtrit(count - 1, offsets)
        skew = 0.0 if self.offset is None else np.log(np.mean(np.exp(errors - errors.mean())))
        outputs = self.invert((new_x[:, 0] + changes)[:, None] + [skew, *offsets], steps[1])
        actual, held_out = self.invert(np.column_stack([y, y - errors + skew]), steps[0]).T
        return _Regression(outputs, float(np.mean(np.abs(actual - held_out))))


def _summarize(y: Floats, age: int) -> Floats:
    """Return the value at `age`, and its differences from the means of 1, 4 and all before it."""
    columns = [y[:, age]]
    for length in dict.fromkeys(min(length, age) for length in (1, 4, age) if age):
        differences = y[:, age, None] - y[:, age - length : age]
        counts = np.maximum((~np.isnan(differences)).sum(axis=1), 1)
        columns.append(np.nansum(differences, axis=1) / counts)
    return np.column_stack(columns)


def _encode_features(at_origin: Floats, at_target: Floats) -> Floats:
    return np.hstack([at_target, at_target - at_origin])


def _fit_ridge(x: Floats, y: Floats, new_x: Floats) -> tuple[Floats, Floats]:
    """Return predictions and leave-one-out errors, averaged over penalties by those errors."""
    low, high = x.min(axis=0), x.max(axis=0)
    margin, is_varying = _MAX_EXTRAPOLATION * (high - low), high - low > 1e-9 * np.abs(high)
    mean, scale = x.mean(axis=0), np.where(is_varying, x.std(axis=0), np.inf)
    new_x = (new_x.clip(low - margin, high + margin) - mean) / scale
    u, singular_values, vt = np.linalg.svd((x - mean) / scale, full_matrices=False)
    gains = singular_values / (singular_values**2 + _PENALTIES[:, None])  # (penalty, component)
    projections, shrinkage = u.T @ (y - y.mean()), gains * singular_values
    leverages = 1 / len(y) + shrinkage @ u.T**2
    errors = (y - y.mean() - (shrinkage * projections) @ u.T) / (1 - leverages)
    losses = (errors**2).mean(axis=1) + 1e-300
    weights = (losses.min() / losses) ** (len(y) / 4)
    weights /= weights.sum()
    return y.mean() + new_x @ vt.T @ (weights @ gains * projections), weights @ errors
