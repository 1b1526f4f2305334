"""The regression on what is known at the shortest lead: recent errors, labels and features."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.stored import stored
from upweight.experts.derived.calendar import YEAR
from upweight.experts.derived.dependence import Dependence
from upweight.experts.derived.features import LAG_COUNT, SEASONS, DerivedValues
from upweight.experts.derived.layout import Layout, Points
from upweight.experts.derived.regression import (
    SIGNIFICANT_SCORE,
    Block,
    BlockRanges,
    BlockRegression,
    BlockTest,
)
from upweight.experts.derived.static import compute_harmonics, multiply_columns
from upweight.families.base import Family, Values
from upweight.families.vectorized import compute_inverse_link, compute_link

# The series of `DerivedValues`: the label, and the working residuals of two models.
LABEL, STATIC_RESIDUAL, BASE_RESIDUAL = range(3)
_SERIES_COUNT = 3
RECENCY_POWERS = 1.0, 5.0
# These vary within a cell, so a regression on cell means cannot estimate their effect on a row.
_ROW_BLOCKS = "scale", "labels", "label means", "changes", "features"
SCALE_BLOCKS = "static", "stationary", "scale"
_ERRORS = "error", "errors"
_MEAN_BLOCKS = frozenset({"error means", "label means"})  # these follow a drifting level
_SEASONAL_PARTS = "error", "errors", "labels"
# Holidays are calendar effects, so the verdict counts these among the derived features.
_YEARLY_PARTS = "large errors", *_SEASONAL_PARTS
_YEARLY_BLOCKS = tuple(
    f"{name} {part}" for name in SEASONS if SEASONS[name].days > 7 for part in _YEARLY_PARTS
)
_PAIRED_BLOCKS = tuple(f"{name} errors" for name in SEASONS)  # with residuals of both models
_COLLINEAR_PRECISION = 4.0
_HOLIDAY_LOG_ODDS = -5.0  # the prior that a date has an effect, with the Occam factor of its size
_MAX_YEAR_COUNT = 15  # the effective count of an exponential mean at the rate 1 / 8
_PENALIZED = BlockTest(prior_precision=4.0)
_TESTED = BlockTest(1.0)
# The features precede their changes, which therefore get no credit for drifting slopes.
_CHANGES = frozendict(features=BlockTest(), changes=_TESTED)


def _shrink_small_means(means: Floats, variance: Floats) -> Floats:
    """Multiply `means` by the probability that they are not noise of that `variance`.

    Few dates are holidays, so one coefficient for all dates would shrink their effects too much.
    """
    return np.asarray(means / (1 + np.exp(-_HOLIDAY_LOG_ODDS - means * means / (2 * variance))))


def compute_scale_columns(
    trending: Values, stationary: Values, undecayed: Values, base: Values, reference: float
) -> tuple[Values, Values, Values, Values]:
    """Return the columns of `SCALE_BLOCKS`, from the linear predictors."""
    return trending - undecayed, stationary - base, trending - base, trending - reference


def select_labels(values: DerivedValues) -> dict[str, Floats]:
    """Return the labels that the first columns of each block compare with the prediction."""
    recent = values.recent[LABEL]
    seasonal = {f"{name} labels": series[LABEL] for name, series in values.seasonal.items()}
    return {"labels": recent[:LAG_COUNT], "label means": recent[LAG_COUNT:], **seasonal}


def has_season(blocks: BlockRanges, season: str) -> bool:
    """Return whether any of `blocks` reads the lags of `season`."""
    return any(f"{season} {part}" in blocks for part in _YEARLY_PARTS)


@stored
@dataclass
class AutoregressiveRegression:
    """Predicts four deviations from the base model.

    They are one per recency power, then two without decay for the verdict: with derived features
    only, and with autoregressive errors too. A fifth output corrects the static prediction by
    earlier years' residuals, which are known at any lead.
    """

    regression: BlockRegression = field(
        default_factory=lambda: BlockRegression.create(*RECENCY_POWERS)
    )
    coefficients: Floats = field(default_factory=lambda: np.zeros((len(RECENCY_POWERS) + 3, 0)))

    def build_blocks(
        self,
        family: Family,
        layout: Layout,
        points: Points,
        static: Floats | None,
        values: DerivedValues,
        residual_scale: float,
    ) -> dict[str, Block]:
        """Return the design's blocks, given the `static` predictions with and without a trend.

        Only the seasons in `values` have blocks. `values.recent` may be one point that all share.
        If `static` is None, the columns that read a prediction are unspecified.
        """
        trending, stationary = np.zeros((2, 1)) if static is None else static
        mean, labels = compute_inverse_link(family, trending), select_labels(values)

        def compare_labels(name: str) -> Floats:
            """Return labels - prediction on the link scale. The midpoint keeps 0 and 1 finite."""
            if static is None:
                return labels[name]
            return np.asarray(2 * (compute_link(family, (labels[name] + mean) / 2) - trending))

        errors, x = values.recent[STATIC_RESIDUAL], layout.center_features(points.x)
        scales = np.array(
            compute_scale_columns(
                trending, stationary, points.undecayed, points.base, layout.reference
            )
        )
        blocks: dict[str, Block] = {
            "intercept": np.ones((1, len(mean))),
            **dict(zip(SCALE_BLOCKS, (scales[:1], scales[1:2], scales[2:]), strict=True)),
            "error": errors[:1],
            "errors": errors[1:LAG_COUNT],
            "error means": lambda: np.concatenate(
                [errors[LAG_COUNT:], values.recent[BASE_RESIDUAL]]
            ),
            "labels": partial(compare_labels, "labels"),
            "label means": partial(compare_labels, "label means"),
            "changes": lambda: np.concatenate(x[None] - values.past_features.swapaxes(0, 1)),
            "features": x,
        }
        for name, seasonal in values.seasonal.items():
            changes = seasonal[_SERIES_COUNT:]
            if SEASONS[name].days > 7:
                year_counts = ((points.ticks - layout.first_tick) // YEAR).clip(1, _MAX_YEAR_COUNT)
                # A holiday surprises both models. A large error of only one is that model's fault.
                means, base_means = seasonal[STATIC_RESIDUAL:_SERIES_COUNT, 1:]
                means = means.clip(np.minimum(2 * base_means, 0), np.maximum(2 * base_means, 0))
                variance = residual_scale**2 / year_counts
                blocks[f"{name} large errors"] = _shrink_small_means(means, variance)
            blocks[f"{name} error"] = np.array(
                [seasonal[STATIC_RESIDUAL, 0], changes[STATIC_RESIDUAL, 0]]
            )
            blocks[f"{name} errors"] = np.concatenate(
                [
                    seasonal[STATIC_RESIDUAL, 1:],
                    changes[STATIC_RESIDUAL, 1:],
                    seasonal[BASE_RESIDUAL],
                ]
            )
            blocks[f"{name} labels"] = np.concatenate(
                [compare_labels(f"{name} labels"), changes[LABEL] * family.is_quadratic]
            )
        if layout.has_hours and points.calendar:
            phase = points.calendar.hour / 24
            blocks["hour:errors"] = lambda: multiply_columns(
                compute_harmonics(phase, 1, 6), errors[[0, 1, LAG_COUNT]]
            )
        return blocks

    def refit(
        self,
        layout: Layout,
        dependence: Dependence,
        last_tick: float,
        min_gain: float,
        has_static: bool,
    ) -> bool:
        """Select blocks and solve. Return whether any derived block is significant.

        Unless one is, or the static regression `has_static` effects, there are no coefficients.
        """
        tests = self._select_tests(layout, dependence, last_tick, min_gain)
        full = self.regression.solve(tests, min_gain)
        significant = full.significant - {"features"}
        has_holidays = not significant.isdisjoint(_YEARLY_BLOCKS)
        yearly = {name: tests[name] for name in _YEARLY_BLOCKS if has_holidays and name in tests}
        derived = dict(yearly)
        if "changes" in significant:
            derived |= {"intercept": BlockTest(), **_CHANGES}
        errors = dict.fromkeys(_ERRORS, _TESTED) | {
            name: tests[name] for name in tests if name in significant - _MEAN_BLOCKS
        }
        with_errors = self.regression.solve(derived | errors, min_gain, "stationary")
        is_significant = bool(significant or with_errors.significant)
        self.coefficients = np.zeros((len(self.coefficients), 0))
        if is_significant or has_static:
            recent = self.regression.solve(tests, min_gain, gram_index=1)
            without_errors = self.regression.solve(derived, min_gain, "stationary")
            # Last year's residuals of two models can be nearly equal for months, and then diverge.
            yearly = {
                name: test._replace(prior_precision=_COLLINEAR_PRECISION * (name in _PAIRED_BLOCKS))
                for name, test in yearly.items()
                if "error" in name
            }
            holidays = self.regression.solve(yearly, min_gain, "scale")
            holidays.coefficients[self.regression.blocks["scale"][0]] = 0.0
            fits = full, recent, without_errors, with_errors, holidays
            self.coefficients = np.array([fit.coefficients for fit in fits])
        return is_significant

    def _select_tests(
        self, layout: Layout, dependence: Dependence, last_tick: float, min_gain: float
    ) -> dict[str, BlockTest]:
        """Return the candidate blocks, in the order in which they are tested."""
        calendar = BlockTest(dependence.get_time_inflation(0.0), SIGNIFICANT_SCORE)
        tests = {"intercept": BlockTest(), "static": _PENALIZED, "scale": _PENALIZED}
        # Lagged labels contain lagged features, so changes that matter alone must come first.
        if layout.uses_features:
            fit = self.regression.solve(tests | _CHANGES, min_gain)
            tests |= _CHANGES if "changes" in fit.significant else {}
        tests |= dict.fromkeys([*_ERRORS, "labels", "error means", "label means"], _TESTED)
        for name, season in SEASONS.items():
            if layout.is_cycle_known(season.days, last_tick):
                tests |= {f"{name} {part}": calendar for part in _YEARLY_PARTS}
        tests |= {name: _TESTED for name in _CHANGES if name not in tests}
        if layout.is_cycle_known(1, last_tick):
            tests["hour:errors"] = calendar
        if layout.uses_features:
            return tests
        return {name: tests[name] for name in tests if not name.endswith(_ROW_BLOCKS)}
