"""A natural cubic spline basis of a feature."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import ClassVar, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Floats
from upweight.base.errors import ParameterError
from upweight.base.stored import stored
from upweight.data.frames import to_float_array
from upweight.steps.base import Columns, Step

_MIN_KNOT_COUNT, _MAX_KNOT_COUNT = 3, 30
_OUTER_QUANTILE = 0.05


@stored
@dataclass(frozen=True, repr=False)
class Spline(Step):
    """Let each column's effect be a smooth curve, which is linear beyond its outer knots.

    With k knots, this adds k - 2 columns, named like "temperature_spline_1". The column itself
    stays as the linear term.

    Parameters
    ----------
    columns : str, list of str or polars selector
    knots : int or list of float
        The knots, or how many to put at evenly spaced quantiles from 5% to 95%. Quantiles come
        from the earliest training timestamps: at least 70% of them, in a count that is a power
        of sqrt(2), so that a backtest has few different sets of knots.

    Raises
    ------
    ParameterError
        If there are not 3 to 30 distinct knots.
    """

    requires_numeric: ClassVar[bool] = True
    is_piecewise_constant: ClassVar[bool] = True

    columns: Columns
    _: KW_ONLY
    knots: int | Sequence[float] = 5
    learned: tuple[tuple[float, ...], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        count = self.knots
        if isinstance(knots := self.knots, Sequence | np.ndarray):
            is_valid = all(isinstance(knot, Real) and math.isfinite(knot) for knot in knots)
            count = len(set(knots)) if is_valid else 0
        if not (isinstance(count, Integral) and _MIN_KNOT_COUNT <= int(count) <= _MAX_KNOT_COUNT):
            expected = f"{_MIN_KNOT_COUNT} to {_MAX_KNOT_COUNT} distinct numbers, or such a count"
            raise ParameterError(parameter="knots", value=self.knots, expected=expected)
        object.__setattr__(
            self,
            "knots",
            int(count) if isinstance(knots, Integral) else tuple(np.unique(knots).tolist()),
        )

    @property
    def requires_learning(self) -> bool:
        return isinstance(self.knots, int)

    def learn(self, rows: pl.DataFrame, frequency: Floats | None) -> Self:
        assert isinstance(self.knots, int)
        ranks = rows.to_series().rank("dense").to_numpy()
        is_early = ranks <= math.ceil(2 ** (int(2 * math.log2(ranks.max())) / 2))
        probabilities = np.linspace(_OUTER_QUANTILE, 1 - _OUTER_QUANTILE, self.knots)
        learned = []
        for name in self.names:
            values = to_float_array(rows[name])
            is_used = is_early & ~np.isnan(values)
            weights = None if frequency is None else frequency[is_used]
            knots = (
                np.quantile(values[is_used], probabilities, method="inverted_cdf", weights=weights)
                if is_used.any()
                else 0 * probabilities
            )
            learned.append(tuple(knots.tolist()))
        return self.changed(learned=tuple(learned))

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        outputs: dict[str, Floats] = {}
        for index, name in enumerate(self.names):
            knots = self.learned[index] if isinstance(self.knots, int) else self.knots
            basis = _compute_basis(to_float_array(rows[name]), np.array(knots, dtype=np.float64))
            outputs |= {f"{name}_spline_{j}": column for j, column in enumerate(basis, 1)}
        return pl.DataFrame(outputs, nan_to_null=True)


def _compute_basis(values: Floats, knots: Floats) -> Floats:
    """Return d_j - d_(k-1), where d_j = ((x - t_j)+^3 - (x - t_k)+^3) / (t_k - t_j).

    x is scaled so that the knots span 1. Columns that tied knots leave undefined are zero.
    """
    basis, unique = np.zeros((len(knots) - 2, len(values))), np.unique(knots)
    if len(unique) >= _MIN_KNOT_COUNT:
        x, unique = ((array - unique[0]) / np.ptp(unique) for array in (values, unique))
        gaps, inside = np.maximum(np.minimum(x, 1) - unique[:-1, None], 0), 1 - unique[:-1, None]
        # Past the last knot the cubic terms cancel, so continue along the tangent.
        terms = gaps**3 / inside + 3 * inside * np.maximum(x - 1, 0)
        basis[: len(unique) - 2] = terms[:-1] - terms[-1]
    return basis
