"""The arrays that the linear kernel reads and writes.

A half-life block is eight half-lives, one per SIMD lane, of which the last is infinite. Each
shrinkage turns a block into eight experts. A model is one set of coefficients: the pooled one, or a
group's own. A solution is a model's coefficients for every expert of a block.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.stored import ShapeChecker, stored
from upweight.numerics.moments import (
    FIRST_FEATURE,
    MomentScratch,
    allocate_moment_scratch,
    get_packed_size,
)
from upweight.numerics.schur import IndicatorBlock
from upweight.numerics.simd import VECTOR_WIDTH, allocate_vectors, grow_vectors
from upweight.online.snapshots import LIVE, SnapshotRing

# The versions of a solution are `LIVE`, `EXACT`, and then the snapshots. The live slopes may be
# stale, so a query that needs up-to-date ones has them solved into `EXACT`.
EXACT, FIRST_SNAPSHOT = 1, 2

MAX_NARROW_FEATURES = 64  # up to this many features, the live slopes change at every time
SHARD_SHIFT = 5  # the same shard has each 2 ** SHARD_SHIFT consecutive models

NOT_SOLVED = 0
COUNTERS_DTYPE = np.dtype(
    [
        ("last_time", np.float64),
        ("row_count", np.float64),
        ("unsolved_row_count", np.float64),  # rows merged since the last live factorization
        ("is_live_stale", np.int64),  # the live slopes miss some rows, or may use an old projection
        ("exact_version", np.int64),  # 1 + the projection version of `EXACT`, or `NOT_SOLVED`
    ]
)


class KernelSettings(NamedTuple):
    """The definition of a block's experts."""

    decay_rates: Floats  # (lanes,): 1 / half-life, in the unit of `KernelRows.times`
    ridge: Floats  # (shrinkage_count, lanes), in rows
    # Zero first. Infinity means the undecayed slopes with the lane's own intercept.
    shrinkages: Floats
    requires_exact: bool  # queries never read stale slopes
    min_rows_per_feature: float  # before the first prequential prediction
    keeps_factors: bool  # `factors` and `lane_losses` of `KernelScratch` persist between times
    # Once row_count * feature_count ** 3 exceeds this, even `requires_exact` reads the live slopes.
    max_exact_cost: float
    # A call only processes the models m with (m >> SHARD_SHIFT) & shard_mask == shard.
    shard: int = 0
    shard_mask: int = 0


class KernelState(NamedTuple):
    """A block's state. `column_count` is `FIRST_FEATURE + feature_count`."""

    moments: Floats  # (model_count, packed_size, lanes)
    centers: Floats  # (model_count, column_count)
    counters: NDArray[Any]  # (model_count,) of `COUNTERS_DTYPE`
    # (version_count, model_count, shrinkage_count, 1 + feature_count, lanes): the linear predictor
    # at the reference point, then the slopes
    coefficients: Floats
    reference_points: Floats  # (version_count, model_count, feature_count)
    is_warmed_up: Floats  # (version_count, model_count): 1 once past `min_rows_per_feature`


class KernelRows(NamedTuple):
    """A batch's training rows."""

    x: Floats  # (feature_count, row_count)
    y: Floats
    weight: Floats
    frequency: Floats
    model_index: Ints  # ascending within a time
    times: Floats  # (time_count,): steps or ticks
    feature_counts: Ints  # (time_count,): the features that exist so far
    previous_feature_count: int  # before the batch
    # (version_count, component_count, feature_count), with no components if there is no projection
    projections: Floats
    projection_of_time: Ints
    indicator_block: IndicatorBlock
    # (time_count or 0, packed_size + column_count): each time's block moments, then their center
    time_moments: Floats = np.empty((0, 0))


class KernelQueries(NamedTuple):
    """A batch's queries."""

    x: Floats  # (feature_count, query_count)
    model_index: Ints  # -1 for a group with no model
    available_row_count: Ints
    projection_version: Ints


class KernelOutput(NamedTuple):
    """The arrays of an `ExpertBlock`, and where a half-life block's experts are in them."""

    prequential_predictions: Floats  # (row_count, bucket_count, expert_count)
    query_predictions: Floats  # (query_count, expert_count)
    coefficients: Floats  # (query_count or 0, 1 + feature_count, expert_count)
    first_vector: int  # the first expert's column, divided by `VECTOR_WIDTH`


class KernelScratch(NamedTuple):
    """Scratch arrays for one thread."""

    system: Floats  # (packed_size, lanes), as are the next two
    second_system: Floats
    working_row: Floats  # one row's moments, with a different weight and target in each lane
    slopes: Floats  # (column_count, lanes)
    merging: MomentScratch
    factors: Floats  # (2, size, lanes): the systems of the first two shrinkages of a narrow model
    lane_losses: Floats  # (2, lanes): the second shrinkage's slow and fast mean squared errors
    update_rows: Floats  # (4, column_count, lanes): the row and the gains of each system's update


def allocate_scratch(feature_count: int) -> KernelScratch:
    """Allocate scratch arrays for up to `feature_count` features."""
    system, second_system, working_row = allocate_vectors(3, get_packed_size(feature_count))
    rows = allocate_vectors(5, FIRST_FEATURE + feature_count)
    return KernelScratch(
        system,
        second_system,
        working_row,
        slopes=rows[0],
        merging=allocate_moment_scratch(feature_count),
        factors=allocate_vectors(2, _get_factor_size(feature_count)),
        lane_losses=allocate_vectors(2),
        update_rows=rows[1:],
    )


def _get_factor_size(feature_count: int) -> int:
    """Return the size of a packed triangle over the features of a narrow model and the target."""
    return get_packed_size(min(feature_count, MAX_NARROW_FEATURES) - 1)


@stored
@dataclass
class HalfLifeBlock:
    """The owner of a `KernelState`, which grows as models, features and lead buckets appear."""

    moments: Floats = field(default_factory=lambda: allocate_vectors(0, 0))
    centers: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    counters: NDArray[Any] = field(default_factory=lambda: np.zeros(0, COUNTERS_DTYPE))
    coefficients: Floats = field(default_factory=lambda: allocate_vectors(0, 0, 0, 0))
    reference_points: Floats = field(default_factory=lambda: np.zeros((0, 0, 0)))
    is_warmed_up: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    generations: Ints = field(default_factory=lambda: np.zeros((0, 0), dtype=np.int64))
    # As in `KernelScratch`, under `KernelSettings.keeps_factors`. Otherwise `factors` is empty.
    factors: Floats = field(default_factory=lambda: allocate_vectors(2, 0))
    lane_losses: Floats = field(default_factory=lambda: allocate_vectors(2))

    @classmethod
    def interleave(cls, shards: Sequence[Self]) -> Self:
        """Merge per-group blocks: model m of shard s becomes model m * len(shards) + s."""
        return cls(
            _interleave([shard.moments for shard in shards], 0, is_vector_array=True),
            _interleave([shard.centers for shard in shards], 0),
            _interleave([shard.counters for shard in shards], 0),
            _interleave([shard.coefficients for shard in shards], 1, is_vector_array=True),
            _interleave([shard.reference_points for shard in shards], 1),
            _interleave([shard.is_warmed_up for shard in shards], 1),
            _interleave([shard.generations for shard in shards], 0),
        )

    def check_shapes(self, shapes: ShapeChecker) -> None:
        model_count, feature_count = shapes["model_count"], shapes["feature_count"]
        if not model_count:  # untrained
            shapes.expect_like(HalfLifeBlock())
            return
        versions = max(len(self.coefficients), FIRST_SNAPSHOT), model_count
        solution_shape = shapes["shrinkage_count"], 1 + feature_count, VECTOR_WIDTH
        shapes.expect(self.moments, model_count, get_packed_size(feature_count), VECTOR_WIDTH)
        shapes.expect(self.centers, model_count, FIRST_FEATURE + feature_count)
        shapes.expect(self.counters, model_count)
        shapes.expect(self.coefficients, *versions, *solution_shape)
        shapes.expect(self.reference_points, *versions, feature_count)
        shapes.expect(self.is_warmed_up, *versions)
        shapes.expect(self.generations, model_count, self.generations.shape[1])
        shapes.expect(self.factors, 2, self.factors.shape[1], VECTOR_WIDTH)
        shapes.expect(self.lane_losses, 2, VECTOR_WIDTH)
        if self.counters.dtype != COUNTERS_DTYPE:
            raise ValueError(f"HalfLifeBlock.counters has dtype {self.counters.dtype}")

    def grow(
        self,
        *,
        model_count: int,
        feature_count: int,
        feature_capacity: int,
        shrinkage_count: int,
        bucket_count: int,
        snapshot_count: int,
    ) -> None:
        """Zero-pad every array to these sizes. The moments get `feature_capacity` features."""
        model_count = max(model_count, len(self.counters))
        versions = FIRST_SNAPSHOT + snapshot_count, model_count
        packed_size = get_packed_size(max(feature_count, feature_capacity))
        self.moments = grow_vectors(self.moments, model_count, packed_size)
        self.centers = pad_array(self.centers, model_count, FIRST_FEATURE + feature_count)
        self.counters = pad_array(self.counters, model_count)
        self.coefficients = grow_vectors(
            self.coefficients, *versions, shrinkage_count, 1 + feature_count
        )
        self.reference_points = pad_array(self.reference_points, *versions, feature_count)
        self.is_warmed_up = pad_array(self.is_warmed_up, *versions)
        self.generations = pad_array(self.generations, model_count, bucket_count)

    def attach_factors(self, scratch: KernelScratch) -> KernelScratch:
        """Return `scratch` with this block's persistent arrays, padded to the same sizes."""
        if not self.factors.size:
            self.counters["unsolved_row_count"] = np.inf  # forces a factorization
        self.factors = grow_vectors(self.factors, *scratch.factors.shape[:-1])
        return scratch._replace(factors=self.factors, lane_losses=self.lane_losses)

    def prepare_for_save(self) -> Self:
        """Express each snapshot at the live reference point, because its own is an earlier row."""
        shifts = self.reference_points[: LIVE + 1] - self.reference_points[FIRST_SNAPSHOT:]
        if not shifts.any():
            return self
        coefficients, points = self.coefficients.copy(), self.reference_points.copy()
        snapshots, points[FIRST_SNAPSHOT:] = coefficients[FIRST_SNAPSHOT:], points[LIVE]
        snapshots[..., 0, :] += np.einsum("vmsfl,vmf->vmsl", snapshots[..., 1:, :], shifts)
        return replace(self, coefficients=coefficients, reference_points=points)

    def select_models(self, indices: Ints) -> HalfLifeBlock:
        """Return a block with a copy of the models at `indices`."""
        moments = allocate_vectors(len(indices), self.moments.shape[1])
        version_count, _, *solution_shape, _ = self.coefficients.shape
        coefficients = allocate_vectors(version_count, len(indices), *solution_shape)
        return HalfLifeBlock(
            self.moments.take(indices, axis=0, out=moments),
            self.centers[indices],
            self.counters[indices],
            self.coefficients.take(indices, axis=1, out=coefficients),
            self.reference_points.take(indices, axis=1),
            self.is_warmed_up.take(indices, axis=1),
            self.generations[indices],
        )

    def get_kernel_state(self) -> KernelState:
        """Return the arrays in the form that kernels take."""
        return KernelState(
            self.moments,
            self.centers,
            self.counters,
            self.coefficients,
            self.reference_points,
            self.is_warmed_up,
        )

    def get_snapshot_ring(self) -> SnapshotRing:
        """Return the ring over the versioned arrays."""
        return SnapshotRing.from_arrays(
            self.generations, self.coefficients, self.reference_points, self.is_warmed_up
        )


def _interleave(
    arrays: list[NDArray[Any]], axis: int, is_vector_array: bool = False
) -> NDArray[Any]:
    """Take entries along `axis` from each array in turn, zero-padding every axis."""
    stride = len(arrays)
    shape: list[int] = np.max([array.shape for array in arrays], axis=0).tolist()
    shape[axis] = max(
        0, *((array.shape[axis] - 1) * stride + i + 1 for i, array in enumerate(arrays))
    )
    merged = allocate_vectors(*shape[:-1]) if is_vector_array else np.zeros(shape, arrays[0].dtype)
    for i, array in enumerate(arrays):
        slices = [slice(size) for size in array.shape]
        slices[axis] = slice(i, i + array.shape[axis] * stride, stride)
        merged[tuple(slices)] = array
    return merged
