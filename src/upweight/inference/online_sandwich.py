"""Running sums from which sandwich standard errors are computed, without retaining rows.

With a row's weight w (decay included) and frequency n, and the gradient g and Hessian h of its loss
at its prequential prediction:

    covariance = bread^-1 meat bread^-1,  bread = sum(w h x x'),  meat = sum(w^2 / n g^2 x x')
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.parallel import map_parallel
from upweight.base.stored import ShapeChecker, stored
from upweight.families.base import Family
from upweight.numerics.accumulators.exponential import ExponentialAccumulator, Moments
from upweight.numerics.schur import NO_INDICATOR_BLOCK, IndicatorBlock

MIN_PARALLEL_SIZE = 20_000  # elements of x
MIN_HESSIAN = 1e-6


@stored
@dataclass(frozen=True)
class SandwichComponents:
    """The bread and the meat as moments, and the effective sample size, for each query."""

    bread: Moments
    meat: Moments
    effective_size: Floats

    @classmethod
    def from_moments(cls, bread: Moments, meat: Moments, squared_weights: Moments) -> Self:
        """Combine moments under `SandwichWeights`, scaling the meat up for unpredicted rows."""
        predicted_fraction = squared_weights.mean[:, 0]
        with np.errstate(divide="ignore", invalid="ignore"):
            scale = np.where(predicted_fraction > 1e-9, 1 / predicted_fraction, np.nan)
            effective_size = bread.weight_sum**2 / squared_weights.weight_sum
        meat = Moments(meat.weight_sum * scale, meat.mean, meat.scatter * scale[:, None, None])
        return cls(bread, meat, effective_size)

    def __getitem__(self, queries: slice | Ints) -> SandwichComponents:
        return SandwichComponents(
            self.bread[queries], self.meat[queries], self.effective_size[queries]
        )

    def shrink_toward(self, other: SandwichComponents, shrinkage: Floats) -> SandwichComponents:
        """Add the rows of `other`, scaled to `shrinkage` times this fit's weight sum."""
        with np.errstate(invalid="ignore"):
            scale = (shrinkage * self.bread.weight_sum / other.bread.weight_sum)[:, None, None]
        bread = replace(self.bread, scatter=self.bread.scatter + scale * other.bread.scatter)
        meat = replace(self.meat, scatter=self.meat.scatter + scale**2 * other.meat.scatter)
        return SandwichComponents(bread, meat, self.effective_size)


class SandwichWeights(NamedTuple):
    """Each row's weights, before decay."""

    bread: Floats  # w h
    meat: Floats  # w^2 / n g^2, or zero without a prediction
    squared: Floats  # (w h)^2 / n
    has_prediction: Floats  # 0 or 1


def compute_sandwich_weights(
    family: Family, y: Floats, prediction: Floats, weight: Floats, frequency: Floats
) -> SandwichWeights:
    """Weight rows for the bread and the meat.

    Parameters
    ----------
    family
        Defines the gradient and the Hessian.
    y, prediction, weight, frequency : (row_count,)
        `prediction` is NaN for a row without one, and `weight` includes `frequency`.

    Returns
    -------
    SandwichWeights
    """
    has_prediction = ~np.isnan(prediction)
    initial_mean = family.apply_inverse_link(family.compute_initial_predictor(y))
    mean = np.where(has_prediction, prediction, initial_mean)
    gradient, hessian = family.compute_gradient_hessian(y, mean)
    hessian, squared = np.maximum(hessian, MIN_HESSIAN), weight * weight / frequency
    return SandwichWeights(
        bread=weight * hessian,
        meat=squared * gradient**2 * has_prediction,
        squared=squared * hessian**2,
        has_prediction=has_prediction.astype(np.float64),
    )


@stored
@dataclass
class OnlineSandwich:
    """The sandwich sums under exponential decays."""

    bread: ExponentialAccumulator
    meat: ExponentialAccumulator
    squared_weights: ExponentialAccumulator  # the moments of `has_prediction`, with no features

    @classmethod
    def from_half_lives(cls, half_lives: Floats) -> Self:
        """Create empty sums for (block_count, lanes) half-lives, which squared weights halve."""
        return cls(*(ExponentialAccumulator(power / half_lives) for power in (1, 2, 2)))

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define_for(self.squared_weights, feature_count=0)

    def reset(self) -> None:
        """Discard all rows."""
        self.bread = ExponentialAccumulator(self.bread.decay_rates)
        self.meat = ExponentialAccumulator(self.meat.decay_rates)
        self.squared_weights = ExponentialAccumulator(self.squared_weights.decay_rates)

    def merge_sandwich(self, other: OnlineSandwich) -> None:
        """Add the rows of a sandwich with the same half-lives. Both are of a pooled model."""
        self.bread.merge_accumulator(other.bread)
        self.meat.merge_accumulator(other.meat)
        self.squared_weights.merge_accumulator(other.squared_weights)

    def update_components(
        self,
        rows: tuple[Floats, Floats, Ints],
        weights: SandwichWeights,
        times: tuple[Ints, Floats],
        requests: tuple[Ints, Ints, Ints],
        indicators: IndicatorBlock = NO_INDICATOR_BLOCK,
        feature_capacity: int = 0,
    ) -> SandwichComponents:
        """Merge a batch of rows, and read the components at requested points of it.

        Parameters
        ----------
        rows
            x, y and the model index.
        weights
            From `compute_sandwich_weights`.
        times, requests, indicators, feature_capacity
            As for `ExponentialAccumulator.update_moments`.

        Returns
        -------
        SandwichComponents
            One set per request.
        """
        x, y, model_index = rows

        def update_moments(job: tuple[ExponentialAccumulator, Floats]) -> Moments:
            accumulator, weight = job
            return accumulator.update_moments(
                (x, y, weight, model_index), times, requests, indicators, feature_capacity
            )

        jobs = [(self.bread, weights.bread), (self.meat, weights.meat)]
        bread, meat = map_parallel(update_moments, jobs, x.size > MIN_PARALLEL_SIZE)
        flag_rows = np.empty((len(y), 0)), weights.has_prediction, weights.squared, model_index
        squared_weights = self.squared_weights.update_moments(flag_rows, times, requests)
        return SandwichComponents.from_moments(bread, meat, squared_weights)
