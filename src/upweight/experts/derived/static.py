"""The regression on features that are known at any lead: the calendar, curves and a trend."""

from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise

import numpy as np

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.stored import ShapeChecker, stored
from upweight.data.durations import DAY
from upweight.experts.derived.calendar import YEAR, Calendar
from upweight.experts.derived.dependence import Dependence
from upweight.experts.derived.layout import Layout, Points
from upweight.experts.derived.levels import HALF_LIVES
from upweight.experts.derived.regression import (
    SIGNIFICANT_SCORE,
    Block,
    BlockRanges,
    BlockRegression,
    BlockTest,
    Design,
)
from upweight.families.base import Family, Values
from upweight.online.snapshots import SnapshotRing, select_delayed_values
from upweight.online.timeline import LEAD_BUCKET_COUNT, BatchTimes

_YEAR_HARMONIC_COUNTS = 2, 6, 14
_WEEKEND = np.array([4, 5, 6])  # Friday to Sunday, which covers the weekends of most countries


def compute_harmonics(phase: Floats, first: int, last: int) -> Floats:
    """Return the sines and cosines of harmonics `first` to `last` of a `phase` in cycles."""
    waves = np.cumprod(np.broadcast_to(np.exp(2j * np.pi * phase), (last, len(phase))), axis=0)
    return np.concatenate([waves.real[first - 1 :], waves.imag[first - 1 :]])


@cache
def _tabulate_year_harmonics(first: int, last: int) -> Floats:
    return compute_harmonics(np.arange(366.0) * (DAY / YEAR), first, last)


def _get_year_harmonics(day_of_year: Ints, first: int, last: int) -> Floats:
    return _tabulate_year_harmonics(first, last).take(day_of_year, axis=1)


def multiply_columns(first: Floats, second: Floats) -> Floats:
    """Return the product of every pair of columns, for arrays of shape (columns, points)."""
    return (first[:, None] * second).reshape(len(first) * len(second), first.shape[1])


def _replace_nonfinite(values: Floats) -> Floats:
    """Return `np.nan_to_num(values)`, which is slow even if there is nothing to replace."""
    return values if np.isfinite(values).all() else np.nan_to_num(values)


def compute_hour_waves(calendar: Calendar) -> Floats:
    return compute_harmonics(calendar.hour / 24, 1, 2)


def compute_powers(x: Values, clipped: Values) -> tuple[Values, Values, Values]:
    """Return powers 2 to 4 of `x`, continued along their tangents where it is not `clipped`."""
    excess, square = x - clipped, clipped * clipped
    cube = square * (clipped + 3 * excess)
    return square + 2 * clipped * excess, cube, square * clipped * (clipped + 4 * excess)


def _compute_curves(x: Floats, clipped: Floats) -> dict[str, Floats]:
    square, *curves = compute_powers(x, clipped)
    return {"squares": square, "curves": np.concatenate(curves)}


@stored
@dataclass
class StaticRegression:
    """Predicts the deviation from the undecayed base model, with and without a linear trend.

    `versions` holds the coefficients (2, columns) of each refit that a lead bucket still reads.
    """

    regression: BlockRegression
    feature_range: Floats  # (2, numeric features): the minimum and maximum, centred
    curve_range: Floats  # `feature_range` at the last refit; curves are straight outside it
    versions: dict[int, Floats] = field(default_factory=lambda: {0: np.zeros((2, 2))})
    # (half-lives, columns): exponentially weighted sums of the design, as of `last_step`.
    recent_sums: Floats = field(default_factory=lambda: np.zeros((len(HALF_LIVES), 2)))
    last_step: float = 0.0
    delayed_versions: Ints = field(
        default_factory=lambda: np.zeros((1 + 2 * LEAD_BUCKET_COUNT, 1), dtype=np.int64)
    )
    generations: Ints = field(
        default_factory=lambda: np.zeros((1, LEAD_BUCKET_COUNT), dtype=np.int64)
    )

    @classmethod
    def create(cls, family: Family, layout: Layout) -> StaticRegression:
        # A GLM's early rows were linearized far from the solution, so they must lose weight.
        regression = BlockRegression.create(0.0 if family.is_quadratic else 1.0)
        feature_range = np.zeros((2, len(layout.feature_references)))
        return cls(regression, feature_range, feature_range + np.array([[-np.inf], [np.inf]]))

    @property
    def has_effects(self) -> bool:
        return bool(self.versions[max(self.versions)].any())

    def build_design(
        self, layout: Layout, points: Points, used_blocks: BlockRanges | None = None
    ) -> Design:
        """Return the design of `points`. Column 1 is the trend.

        With `used_blocks`, it has only those.
        """
        blocks: dict[str, Block] = {
            "intercept": np.ones((1, len(points.ticks))),
            "trend": points.ticks[None] - layout.first_tick,
            "undecayed": layout.reference - points.undecayed[None],
        }
        x = layout.center_features(points.x)
        if calendar := points.calendar:
            days = calendar.day_of_year
            for first, last in pairwise((0, *_YEAR_HARMONIC_COUNTS)):
                blocks[f"year {last}"] = partial(_get_year_harmonics, days, first + 1, last)
            if layout.has_weekdays:
                blocks["weekday"] = calendar.weekday == np.arange(1, 7)[:, None]
            if layout.has_hours:
                hours = calendar.hour.astype(np.int64) == np.arange(24)[:, None]
                waves = compute_hour_waves(calendar)
                is_weekend = calendar.weekday == _WEEKEND[:, None]
                blocks["hour"] = lambda: np.concatenate([hours[1:], waves])
                blocks["hour:weekday"] = partial(multiply_columns, hours, is_weekend)
                blocks["hour:year"] = lambda: multiply_columns(
                    waves, _get_year_harmonics(days, 1, _YEAR_HARMONIC_COUNTS[0])
                )
                blocks["hour:features"] = partial(multiply_columns, waves, x)
        blocks |= _compute_curves(x, x.clip(*self.curve_range[:, : len(x), None]))
        blocks["features"] = np.concatenate([x, points.x[len(x) :]])
        return Design.from_blocks(blocks, used_blocks)

    def find_used_blocks(self) -> BlockRanges:
        """Return the blocks that the latest coefficients use."""
        return self.regression.find_used_blocks(self.versions[max(self.versions)])

    def predict(self, design: Design) -> Floats:
        """Return the latest deviations, with and without the trend: (2, points)."""
        return design.predict(self.versions[max(self.versions)])

    def predict_recent_means(self) -> Floats:
        """Return the exponential means of the deviation with a trend, for each half-life."""
        coefficients = self.versions[max(self.versions)][0]
        sums = self.recent_sums[:, : len(coefficients)] @ coefficients
        return _replace_nonfinite(sums / self.recent_sums[:, 0])

    def predict_delayed(
        self, design: Design, times: BatchTimes, time_index: Ints
    ) -> tuple[Floats, Floats]:
        """Predict with the coefficients that each lead bucket has.

        Returns
        -------
        deviations : (2, buckets * cells + queries)
        slopes : (buckets * cells + queries,)
            Of the trend, per tick.
        """
        cell_count, latest = len(time_index), max(self.versions)
        if not cell_count:
            return self.predict(design), np.full(
                design.matrix.shape[1], self.versions[latest][0, 1]
            )
        ring = SnapshotRing.from_arrays(self.generations, self.delayed_versions)
        cell_times = times._replace(snapshot_generations=times.snapshot_generations[time_index])
        cell_versions = select_delayed_values(ring, cell_times, np.full(cell_count, latest)).T
        point = np.arange(design.matrix.shape[1])
        versions = np.append(cell_versions, np.full(len(point) - cell_count, latest))
        point = np.append(np.tile(point[:cell_count], len(cell_versions)), point[cell_count:])
        index = np.searchsorted(list(self.versions), versions)
        shape = 2, len(design.matrix)
        coefficients = np.array([pad_array(part, *shape) for part in self.versions.values()])
        return (coefficients @ design.matrix)[index, :, point].T, coefficients[index, 0, 1]

    def add_cells(
        self, x: Floats, steps: Floats, design: Design, target: Floats, weight: Floats
    ) -> None:
        """Train on the first `len(target)` points, whose centred numeric features are `x`.

        `steps` are their times, in sampling intervals.
        """
        factors = 0.5 ** ((steps[-1] - np.append(self.last_step, steps)) / HALF_LIVES[:, None])
        self.recent_sums = pad_array(self.recent_sums, len(HALF_LIVES), len(design.matrix))
        self.recent_sums *= factors[:, :1]
        self.recent_sums += (factors[:, 1:] * weight) @ design.matrix[:, : len(target)].T
        self.last_step = float(steps[-1])
        low, high = self.feature_range[:, : len(x)]
        np.fmin(low, x.min(axis=1), out=low)
        np.fmax(high, x.max(axis=1), out=high)
        if len(
            points := np.flatnonzero((x != x.clip(*self.curve_range[:, : len(x), None])).any(0))
        ):
            # Later ranges include these points, so the polynomials must be fitted to them.
            design, x = Design(design.matrix[:, : len(target)].copy(), design.blocks), x[:, points]
            for name, columns in _compute_curves(x, x).items():
                design.matrix[slice(*design.blocks[name]), points] = _replace_nonfinite(columns)
        self.regression.add_rows(design, target, weight)

    def refit(
        self,
        layout: Layout,
        dependence: Dependence,
        last_tick: float,
        min_gain: float,
        has_all_terms: bool,
    ) -> bool:
        """Select blocks and solve. Return whether any derived block is significant.

        With `has_all_terms`, the regression replaces the undecayed model instead of adding to it.
        """
        tests = {"intercept": BlockTest(), "features": BlockTest()}
        tests["trend"] = BlockTest(dependence.get_time_inflation(np.inf))
        for name, cycle_days, correlated_days in [
            ("hour", 1, 1 / 24),
            ("weekday", 7, 1),
            ("hour:weekday", 7, 1 / 24),
            ("squares", 0, 0),
            ("year 2", 365, 30),
            ("curves", 0, 0),
            ("hour:features", 1, 1 / 6),
            ("hour:year", 365, 1 / 6),
            ("year 6", 365, 12),
            ("year 14", 365, 5),
        ]:
            if not cycle_days:
                tests[name] = BlockTest(dependence.curve_inflation)
            elif layout.is_cycle_known(cycle_days, last_tick):
                inflation = dependence.get_time_inflation(correlated_days * layout.day_ticks)
                # A few large residuals can dominate the test where the features are large too.
                factor = dependence.tail_inflation**0.5 if name == "hour:features" else 1.0
                tests[name] = BlockTest(inflation, factor * SIGNIFICANT_SCORE)
        offset = "undecayed" if has_all_terms else None
        fit = self.regression.solve(tests, min_gain, offset)
        coefficients = np.zeros((2, len(fit.coefficients)))
        if fit.significant:
            coefficients[:] = fit.coefficients
        if fit.significant and "trend" in fit.accepted:
            names = {"intercept", "features"} | fit.accepted - {"trend"}
            tests = {name: test for name, test in tests.items() if name in names}
            stationary = self.regression.solve(tests, min_gain, offset)
            coefficients[1] = stationary.coefficients * bool(stationary.significant)
        in_use = sorted({0, *self.delayed_versions[:, 0].tolist()})
        new_version = {max(self.versions) + 1: coefficients}
        self.versions = {version: self.versions[version] for version in in_use} | new_version
        self.curve_range = self.feature_range.copy()
        return bool(fit.significant)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.delayed_versions, 1 + 2 * LEAD_BUCKET_COUNT, 1)
        shapes.expect(self.generations, 1, LEAD_BUCKET_COUNT)
