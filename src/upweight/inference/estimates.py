"""What a linear model reports about its coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from upweight.base.arrays import Bools, Floats
lazy from upweight.inference.dependence import DependenceQueries
lazy from upweight.inference.online_sandwich import SandwichComponents


@dataclass(frozen=True)
class CoefficientEstimates:
    """The linear model behind each query."""

    # (query_count, 1 + feature_count): the intercept, then the slopes. None means the least-squares
    # solution of the bread.
    estimates: Floats | None
    half_life: Floats  # (query_count,): in sampling intervals; NaN unless it was learned
    sandwich_components: SandwichComponents | None = None
    dependence: DependenceQueries | None = None  # None if rows are taken as independent
    variance_factors: Floats | None = None  # (query_count,): multiplies the sandwich's variances
    # If consecutive queries have different models: those, and no other field but `half_life`.
    parts: Sequence[CoefficientEstimates] = ()
    # A mask of the queries that this model cannot answer, and another model's estimates for all.
    fallback: tuple[Bools, CoefficientEstimates] | None = None

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the queries of `parts`."""
        return cls(None, np.concatenate([part.half_life for part in parts]), parts=parts)
