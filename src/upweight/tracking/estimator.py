"""The base class of covariance estimators, and the projection to a valid correlation matrix."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.progress import track_progress

_BATCH_ELEMENT_COUNT = 1 << 17
_MIN_COVERAGE = 1e-3


@dataclass(frozen=True)
class CovarianceBatch:
    """The estimates at several timestamps."""

    volatility: Floats  # (time, asset); NaN with under two rows, and 0 for a constant asset
    correlation: Floats  # (time, asset, asset); 0 off the diagonal for those assets

    def compute_covariances(self) -> Floats:
        return self.correlation * (self.volatility[:, :, None] * self.volatility[:, None, :])

    def compute_correlations(self) -> Floats:
        """Return the correlations, with NaN for the assets that have no positive volatility."""
        mask = np.where(self.volatility > 0, 1.0, np.nan)
        return self.correlation * mask[:, :, None] * mask[:, None, :]

    def compute_mean_correlation(self) -> Floats:
        is_varying = (self.volatility > 0).astype(np.float64)
        asset_count = is_varying.sum(axis=1)
        total = np.einsum("ti,tij,tj->t", is_varying, self.correlation, is_varying) - asset_count
        return np.asarray(
            total / np.where(asset_count > 1, asset_count * (asset_count - 1), np.nan)
        )


class CovarianceEstimator(ABC):
    """Estimates the matrix from the first k rows, resuming from the last k if that is smaller."""

    def __init__(self, asset_count: int) -> None:
        self.batch_size = max(_BATCH_ELEMENT_COUNT // asset_count**2, 1)
        self._checkpoint: dict[None, tuple[int, Floats]] = {}

    def estimate_batch(self, row_counts: Ints) -> CovarianceBatch:
        """Return the estimates from the first `row_counts[i]` rows. The counts must ascend."""
        # The state is removed while in use, so that two threads never share it.
        row_offset, state = self._checkpoint.pop(None, (0, None))
        if state is None or row_offset > row_counts[0]:
            row_offset, state = 0, self._create_state()
        batch = self._process_rows(state, row_offset, row_counts)
        self._checkpoint[None] = int(row_counts[-1]), state
        return batch

    def iter_batches(self, row_counts: Ints) -> Iterator[tuple[Ints, CovarianceBatch]]:
        """Yield `row_counts` in batches of bounded size, each with its estimates."""
        with track_progress("Covariances", len(row_counts)) as report_progress:
            for start in range(0, len(row_counts), self.batch_size):
                batch_row_counts = row_counts[start : start + self.batch_size]
                yield batch_row_counts, self.estimate_batch(batch_row_counts)
                report_progress(len(batch_row_counts))

    @abstractmethod
    def select_assets(self, columns: list[int]) -> CovarianceEstimator:
        """Return an estimator of these columns only, whose cost depends on their number."""

    @abstractmethod
    def _create_state(self) -> Floats: ...

    @abstractmethod
    def _process_rows(
        self, state: Floats, row_offset: int, row_counts: Ints
    ) -> CovarianceBatch: ...


def project_to_psd(correlations: Floats, coverage: Floats, min_eigenvalues: Floats) -> None:
    """Make each correlation matrix positive semi-definite in place.

    Pairwise estimates from different rows can be inconsistent. Negative eigenvalues of
    `correlations[i] - min_eigenvalues[i] * I` are reflected, in a metric that moves the assets with
    the least `coverage` furthest.
    """
    identity = np.eye(correlations.shape[1])
    for matrix, asset_coverage, min_eigenvalue in zip(
        correlations, coverage, min_eigenvalues, strict=True
    ):
        shifted = matrix - min_eigenvalue * identity
        try:
            np.linalg.cholesky(shifted + 1e-12 * identity)
        except np.linalg.LinAlgError:
            asset_weights = np.maximum(asset_coverage / asset_coverage.max(), _MIN_COVERAGE)
            eigenvalues, eigenvectors = np.linalg.eigh(
                shifted * np.outer(asset_weights, asset_weights)
            )
            factor = eigenvectors * np.sqrt(np.abs(eigenvalues))
            factor *= np.sqrt(1 - min_eigenvalue) / np.linalg.norm(factor, axis=1, keepdims=True)
            matrix[:] = factor @ factor.T
            np.fill_diagonal(matrix, 1.0)
