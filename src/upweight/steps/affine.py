"""Steps that are affine maps estimated from unweighted moments.

They need no rows, so a backtest re-estimates them at every origin from running moments.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import ClassVar, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats
from upweight.base.errors import Arg, ColumnError, ParameterError, format_count, format_value
from upweight.base.stored import stored
from upweight.data.frames import make_unique_name, to_float_array
from upweight.steps.base import Columns, Step, StepContext, validate_count

# A standard deviation below this fraction of a column's mean is rounding error.
_RELATIVE_TOLERANCE = 1e-14


@stored
@dataclass(frozen=True)
class AffineMaps:
    """One map per origin: `out = x @ matrix + shift`. Outputs that are not retained are zero.

    `matrix` has shape (origins, inputs, outputs). `shift` and `is_retained` have shape
    (origins, outputs).
    """

    names: list[str]
    matrix: Floats
    shift: Floats
    is_retained: Bools


@dataclass
class _Composition:
    """The composition of the maps so far, with the mean and covariance of its output."""

    names: list[str]
    matrix: Floats
    shift: Floats
    is_retained: Bools
    mean: Floats
    covariance: Floats

    def get_variances(self, indices: list[int]) -> Floats:
        return self.covariance[:, indices, indices]

    def center_columns(self, indices: list[int]) -> None:
        self.shift[:, indices] -= self.mean[:, indices]
        self.mean[:, indices] = 0

    def scale_columns(self, indices: list[int], factors: Floats) -> None:
        scales = np.ones_like(self.mean)
        scales[:, indices] = factors
        self.matrix *= scales[:, None, :]
        self.shift *= scales
        self.mean *= scales
        self.covariance *= scales[:, None, :]
        self.covariance *= scales[:, :, None]

    def project_columns(
        self, indices: list[int], loadings: Floats, names: list[str], is_retained: Bools
    ) -> None:
        """Remove the columns at `indices`, and append their linear combinations."""
        others = sorted(set(range(len(self.names))) - set(indices))
        projection = np.zeros((len(loadings), len(self.names), len(others) + len(names)))
        projection[:, others, range(len(others))] = 1
        projection[:, indices, len(others) :] = loadings * is_retained[:, None, :]
        self.names = [*(self.names[index] for index in others), *names]
        self.is_retained = np.hstack([self.is_retained[:, others], is_retained])
        self.matrix = self.matrix @ projection
        self.shift = (self.shift[:, None] @ projection)[:, 0]
        self.mean = (self.mean[:, None] @ projection)[:, 0]
        self.covariance = projection.mT @ self.covariance @ projection


def compute_affine_maps(
    steps: Sequence[AffineStep],
    names: Sequence[str],
    count: Floats,
    mean: Floats,
    covariance: Floats,
) -> AffineMaps:
    """Estimate and compose planned affine steps at each origin.

    Parameters
    ----------
    steps : sequence of AffineStep
    names : sequence of str
        The numeric features.
    count : ndarray of shape (origins,)
    mean : ndarray of shape (origins, features)
    covariance : ndarray of shape (origins, features, features)

    Returns
    -------
    AffineMaps
    """
    mean = np.nan_to_num(np.asarray(mean, dtype=np.float64))
    variances = np.diagonal(covariance, axis1=1, axis2=2)
    is_varying = (variances > (_RELATIVE_TOLERANCE * mean) ** 2) & (np.asarray(count) > 1)[:, None]
    maps = _Composition(
        list(names),
        np.tile(np.eye(len(names)), (len(mean), 1, 1)),
        np.zeros_like(mean),
        np.ones(mean.shape, dtype=bool),
        mean,
        np.where(is_varying[:, :, None] & is_varying[:, None, :], covariance, 0.0),
    )
    for step in steps:
        step._compose(maps, [maps.names.index(name) for name in step.names])
    return AffineMaps(maps.names, maps.matrix, maps.shift, maps.is_retained)


@dataclass(frozen=True, repr=False)
class AffineStep(Step):
    """An affine step. Its estimate uses frequency weights, and ignores decay and importance."""

    replaces: ClassVar[bool] = True
    requires_numeric: ClassVar[bool] = True

    columns: Columns = None
    _: KW_ONLY
    learned: AffineMaps | None = field(default=None, repr=False, compare=False)

    @property
    def output_names(self) -> list[str]:
        """Every column that the planned step can output."""
        return list(self.names)

    def plan(self, context: StepContext) -> Self:
        planned = super().plan(context)
        for name in planned.names:
            if name not in context.features:
                raise ColumnError(
                    t"{self!r} transforms features, and {format_value(name)} is not one.",
                    column=name,
                    hint=t"Add it to {Arg('features')}, or exclude it from this step.",
                )
        return planned

    def exclude_columns(self, dropped: set[str]) -> Self:
        """Return this step without the columns that an earlier step dropped."""
        return self.changed(columns=tuple(name for name in self.names if name not in dropped))

    def learn(self, rows: pl.DataFrame, frequency: Floats | None) -> Self:
        values = self._to_matrix(rows)
        weights = np.ones(len(values)) if frequency is None else frequency
        is_valid = ~np.isnan(values)
        weight_sums = weights @ is_valid
        mean = weights @ np.where(is_valid, values, 0) / np.where(weight_sums > 0, weight_sums, 1)
        centered = np.where(is_valid, values - mean, 0)
        centered -= weights @ centered / max(weights.sum(), 1)
        covariance = (centered.T * weights) @ centered / max(weights.sum() - 1, 1)
        count = np.array([weights.sum()])
        maps = compute_affine_maps([self], self.names, count, mean[None], covariance[None])
        return self.changed(learned=maps)

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        assert self.learned is not None
        values, is_retained = self._to_matrix(rows), self.learned.is_retained[0]
        matrix = self.learned.matrix[0][:, is_retained]
        output = np.nan_to_num(values) @ matrix + self.learned.shift[0][is_retained]
        output[np.isnan(values) @ (matrix != 0)] = np.nan
        names = [self.learned.names[index] for index in np.flatnonzero(is_retained)]
        return pl.DataFrame(dict(zip(names, output.T, strict=True)), nan_to_null=True)

    def _to_matrix(self, rows: pl.DataFrame) -> Floats:
        return np.column_stack([to_float_array(rows[name]) for name in self.names])

    def _compose(self, maps: _Composition, indices: list[int]) -> None:
        """Append this step's map, on the columns at `indices`, to `maps`."""
        raise NotImplementedError


@stored
@dataclass(frozen=True, repr=False)
class DropConstant(AffineStep):
    """Drop numeric features that have had only one value so far.

    Parameters
    ----------
    columns : str, list of str or polars selector, optional
        The default is every numeric feature.
    """

    def _compose(self, maps: _Composition, indices: list[int]) -> None:
        is_varying = maps.get_variances(indices) > 0
        maps.scale_columns(indices, is_varying.astype(np.float64))
        maps.is_retained[:, indices] &= is_varying


@stored
@dataclass(frozen=True, repr=False)
class Normalize(AffineStep):
    """Scale numeric features to mean 0 and standard deviation 1 (divisor n - 1).

    A constant feature is only centered.

    Parameters
    ----------
    columns : str, list of str or polars selector, optional
        The default is every numeric feature.
    """

    def _compose(self, maps: _Composition, indices: list[int]) -> None:
        variances = maps.get_variances(indices)
        maps.center_columns(indices)
        maps.scale_columns(indices, np.where(variances > 0, variances, 1) ** -0.5)


@stored
@dataclass(frozen=True, repr=False)
class PCA(AffineStep):
    """Replace numeric features by their principal components, "PC1", "PC2" and so on.

    It centers but does not scale, so put `Normalize` first. Each component's largest loading is
    positive. By default all components are retained.

    Parameters
    ----------
    columns : str, list of str or polars selector, optional
        The default is every numeric feature.
    variance : float in (0, 1], optional
        Retain the fewest components that explain this fraction of the variance.
    components : int, optional
        Retain this many components.
    prefix : str
        The prefix of the output names.

    Raises
    ------
    ParameterError
        If `variance` or `components` is out of range, or both are given.

    Examples
    --------
    >>> PCA(variance=0.95)
    PCA(variance=0.95)
    """

    _: KW_ONLY
    variance: float | None = None
    components: int | None = None
    prefix: str = "PC"

    def __post_init__(self) -> None:
        variance = self.variance
        if variance is not None and self.components is not None:
            raise ParameterError("PCA takes variance or components, not both.", hint="Remove one.")
        if self.components is not None:
            validate_count("components", self.components)
        if variance is not None and not (isinstance(variance, Real) and 0 < variance <= 1):
            raise ParameterError(
                parameter="variance",
                value=variance,
                expected="a fraction in (0, 1]",
                hint="Pass 0.95 for 95%, or request a whole number of components.",
            )

    @property
    def output_names(self) -> list[str]:
        return [f"{self.prefix}{index + 1}" for index in range(self.components or len(self.names))]

    def exclude_columns(self, dropped: set[str]) -> Self:
        step = super().exclude_columns(dropped)
        return step.changed(components=self.components and min(self.components, len(step.names)))

    def plan(self, context: StepContext) -> Self:
        planned = super().plan(context)
        if self.components and self.components > len(planned.names):
            raise ParameterError(
                t"{self!r} has only {format_count(len(planned.names), 'column')} as input.",
                parameter="components",
                value=self.components,
                hint=f"Request at most {format_count(len(planned.names), 'component')}.",
            )
        while any(name in context.empty_frame.columns for name in planned.output_names):
            planned = planned.changed(prefix=make_unique_name(planned.prefix, [planned.prefix]))
        return planned

    def _compose(self, maps: _Composition, indices: list[int]) -> None:
        maps.center_columns(indices)
        eigenvalues, loadings = np.linalg.eigh(maps.covariance[:, indices][:, :, indices])
        eigenvalues, loadings = eigenvalues[:, ::-1], loadings[:, :, ::-1]
        is_retained = eigenvalues > 10 * _RELATIVE_TOLERANCE * np.maximum(eigenvalues[:, :1], 0)
        if self.variance is not None and self.variance < 1:
            cumulative = np.cumsum(eigenvalues, axis=1)
            threshold = (self.variance - _RELATIVE_TOLERANCE) * cumulative[:, -1:]
            is_retained &= cumulative - eigenvalues < threshold
        # Among loadings that tie up to rounding (any two normalized columns), use the first.
        magnitudes = np.abs(loadings)
        is_largest = magnitudes >= magnitudes.max(axis=1, keepdims=True) - 1e-9
        largest = np.take_along_axis(loadings, is_largest.argmax(axis=1, keepdims=True), axis=1)
        loadings = loadings * np.sign(largest)
        count = len(names := self.output_names)
        maps.project_columns(indices, loadings[:, :, :count], names, is_retained[:, :count])
