"""Normalize, PCA and DropConstant, re-estimated at each origin from running moments."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.stored import ShapeChecker, stored
from upweight.data.encoder import FeatureEncoder
from upweight.numerics.accumulators.exponential import ExponentialAccumulator
from upweight.numerics.simd import VECTOR_WIDTH
from upweight.online.base import FeatureProjection
from upweight.steps.affine import PCA, AffineMaps, AffineStep, compute_affine_maps

# Training uses a map that is re-estimated each time the row count grows by this factor.
_REFRESH_GROWTH_FACTOR = 1.05


@stored
@dataclass
class OnlineAffineTransform:
    """The composition of a recipe's trailing affine steps, over the numeric columns."""

    steps: tuple[AffineStep, ...]
    column_indices: list[int]  # the encoder's columns of kind "numbers"
    accumulator: ExponentialAccumulator = field(
        default_factory=lambda: ExponentialAccumulator(np.zeros((1, VECTOR_WIDTH)))
    )
    row_count: float = 0.0
    # Two versions: the one that training last used, and the one estimated from all rows so far.
    maps: AffineMaps | None = None

    @classmethod
    def from_steps(cls, steps: tuple[AffineStep, ...], encoder: FeatureEncoder) -> Self:
        features = encoder.numeric_features
        return cls(steps, [j for j, feature in enumerate(features) if feature.kind == "numbers"])

    @property
    def reduces_rank(self) -> bool:
        return any(isinstance(step, PCA) for step in self.steps)

    def get_latest_maps(self) -> AffineMaps | None:
        """Return the one version that is estimated from all rows so far."""
        return self.maps and select_versions(self.maps, np.array([-1]))

    def update_maps(
        self,
        encoder: FeatureEncoder,
        x: Floats,
        frequency: Floats,
        row_offsets: Ints,
        available_row_count: Ints,
    ) -> tuple[AffineMaps, Ints, Ints]:
        """Add the rows `x`. Return the map versions, and the version per timestamp and query."""
        if not len(x):
            assert self.maps is not None
            return self.maps, row_offsets[:0], np.ones_like(available_row_count)
        row_counts = np.cumsum(np.append(self.row_count, frequency))[row_offsets]
        generations = np.floor(np.log(np.maximum(row_counts, 0.5)) / np.log(_REFRESH_GROWTH_FACTOR))
        is_refresh = np.diff(generations) > 0
        time_stops = row_offsets[1:]
        stops = np.unique(
            np.concatenate([time_stops[is_refresh], available_row_count, row_offsets[-1:]])
        )
        model_index = np.zeros(len(x), dtype=np.int64)
        columns = np.asfortranarray(x[:, self.column_indices])
        moments = self.accumulator.update_moments(
            (columns, np.zeros(len(x)), frequency, model_index),
            (row_offsets, np.zeros(len(time_stops))),
            (stops, np.zeros_like(stops), np.zeros_like(stops)),
        )
        features = [encoder.numeric_features[j] for j in self.column_indices]
        offsets = np.array([feature.offset for feature in features])
        divisor = np.maximum(moments.weight_sum - 1, 1)[:, None, None]
        estimated = compute_affine_maps(
            self.steps,
            [feature.name for feature in features],
            moments.weight_sum,
            moments.mean[:, 1:] + offsets,
            moments.scatter[:, 1:, 1:] / divisor,
        )
        previous = self.maps or estimated
        maps = AffineMaps(
            estimated.names,
            np.concatenate([previous.matrix[:1], estimated.matrix]),
            np.concatenate([previous.shift[:1], estimated.shift + offsets @ estimated.matrix]),
            np.concatenate([previous.is_retained[:1], estimated.is_retained]),
        )
        time_versions = np.maximum.accumulate((1 + np.searchsorted(stops, time_stops)) * is_refresh)
        self.row_count = float(row_counts[-1])
        self.maps = select_versions(maps, np.array([time_versions[-1], -1]))
        return maps, time_versions, 1 + np.searchsorted(stops, available_row_count)

    def build_projection(
        self, maps: AffineMaps, time_versions: Ints, column_count: int
    ) -> FeatureProjection:
        """Extend `maps` to every column: the steps' outputs first, then the others unchanged."""
        passthrough = np.setdiff1d(np.arange(column_count), self.column_indices)
        output_count = len(maps.names)
        matrices = np.zeros((len(maps.matrix), output_count + len(passthrough), column_count))
        matrices[:, :output_count, self.column_indices] = maps.matrix.mT
        matrices[:, output_count + np.arange(len(passthrough)), passthrough] = 1
        shifts = np.pad(maps.shift, ((0, 0), (0, len(passthrough))))
        return FeatureProjection(matrices, shifts, self.reduces_rank, time_versions)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define(feature_count=len(self.column_indices), model_count=1)


def select_versions(maps: AffineMaps, versions: Ints) -> AffineMaps:
    return AffineMaps(
        maps.names, maps.matrix[versions], maps.shift[versions], maps.is_retained[versions]
    )
