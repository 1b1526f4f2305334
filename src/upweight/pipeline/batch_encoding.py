"""Turn rows and queries into the arguments of `OnlineModel.process_batch`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import polars as pl

from upweight.base.arrays import Floats, Ints, to_kernel_array
from upweight.data.encoder import EncodedBatch, FeatureEncoder
from upweight.online.base import QueryBatch, TrainingBatch
from upweight.online.timeline import Timeline
from upweight.pipeline.affine_transform import OnlineAffineTransform, select_versions
from upweight.pipeline.dataset import TrainingRows
from upweight.pipeline.level_order import sort_new_levels
from upweight.pipeline.predictions import QueryRows
from upweight.pipeline.screening import mark_imputed_rows, screen_batch
from upweight.screening.screen import Screen
from upweight.steps.affine import AffineMaps
lazy from upweight.models.convex import fill_missing_forecasts


class EncodedRange(NamedTuple):
    """The arguments of `OnlineModel.process_batch`, and what its `BatchResult` also needs."""

    batch: TrainingBatch
    queries: QueryBatch
    query_slice: slice
    labels: Floats  # before screening
    query_maps: AffineMaps | None
    features: EncodedBatch


@dataclass(frozen=True)
class BatchEncoder:
    """The parts of a learner that precede its model. They never read it, so they may run ahead."""

    timeline: Timeline
    encoder: FeatureEncoder
    screen: Screen | None
    affine_transform: OnlineAffineTransform | None
    imputed_counts: dict[str, int]
    class_labels: pl.Series | None
    fills_forecasts: bool  # whether the features are forecasts, which fill each other's nulls

    def encode_batch(
        self,
        rows: TrainingRows,
        group: Ints,
        queries: QueryRows,
        query_slice: slice,
        feature_capacity: int,
        is_compressed: bool,
    ) -> EncodedRange:
        """Advance the timeline, encoder, screen and affine maps."""
        labels = rows.y
        available, (weight, frequency) = queries.available_row_count, rows.get_weights()
        times, lead_bucket = self.timeline.process_ticks(rows.ticks, available, queries.lead)
        is_shared = queries.training_offset == 0 and len(rows) == len(available) > 0
        can_share = is_shared and not (self.screen and self.screen.has_query_limits)
        query_frame = rows.frame if can_share else queries.frame
        features = self.encoder.numeric_features
        sort_levels = partial(sort_new_levels, rows, features) if self.screen else None
        encoded = self.encoder.encode(
            rows.frame, times.row_offsets, frequency, query_frame, available, sort_levels
        )
        if self.fills_forecasts:
            fill_missing_forecasts(self.encoder, encoded)
        is_imputed = starts_feature = is_query_imputed = run_verdicts = None
        if self.screen and (len(rows) or encoded.missing_masks or self.screen.has_query_limits):
            rows = replace(rows, weight=weight, frequency=frequency)
            offsets = times.row_offsets
            is_imputed, starts_feature, is_query_imputed = mark_imputed_rows(
                self.screen, encoded, offsets, available
            )
            rows, run_verdicts = screen_batch(self.screen, rows, group, offsets, queries, encoded)
            weight = rows.get_weights()[0]
            if encoded.query_x is encoded.x and rows.is_outlier is not None:
                encoded = self.encoder.restore_queries(encoded, query_frame)
        query_maps = projection = query_versions = None
        if transform := self.affine_transform:
            maps, time_versions, query_versions = transform.update_maps(
                self.encoder, encoded.x, frequency, times.row_offsets, available
            )
            projection = transform.build_projection(maps, time_versions, self.encoder.column_count)
            query_maps = select_versions(maps, query_versions) if queries.include_terms else None
        batch = TrainingBatch(
            encoded.x,
            to_kernel_array(rows.y),
            weight,
            frequency,
            group,
            times,
            encoded.active_column_counts,
            projection,
            self.encoder,
            self.class_labels,
            feature_capacity,
            is_compressed,
            codes=encoded.codes,
            exposure=rows.exposure,
            is_outlier=rows.is_outlier,
            is_imputed=is_imputed,
            starts_feature=starts_feature,
            run_verdicts=run_verdicts,
        )
        query_batch = QueryBatch(
            encoded.query_x,
            queries.group,
            available,
            lead_bucket,
            query_versions,
            queries.scoring,
            queries.include_terms,
            queries.include_undecayed,
            codes=encoded.query_codes,
            ticks=queries.ticks,
            is_imputed=is_query_imputed,
        )
        for name, count in encoded.imputed_counts.items() if len(rows) else ():
            self.imputed_counts[name] = self.imputed_counts.get(name, 0) + count
        return EncodedRange(batch, query_batch, query_slice, labels, query_maps, encoded)
