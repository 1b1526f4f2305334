"""The state that training changes: encoder, groups, timeline, model and calibrator."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.base.parallel import map_ahead
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.conformal.base import Calibrator, ObservedRows, QuantileQueries
from upweight.data.encoder import FeatureEncoder
from upweight.data.roles import GroupIndex
from upweight.data.target import Target
from upweight.families.log_link import LogLinkFamily
from upweight.inference.estimates import CoefficientEstimates
from upweight.numerics.simd import VECTOR_WIDTH
from upweight.online.base import OnlineModel, QueryBatch, TrainingBatch
from upweight.online.blocks import BlockRange, split_into_blocks
from upweight.online.timeline import LEAD_BUCKET_COUNT, Timeline
from upweight.pipeline.affine_transform import OnlineAffineTransform
from upweight.pipeline.batch_encoding import BatchEncoder, EncodedRange
from upweight.pipeline.coefficients import TermMap
from upweight.pipeline.dataset import EMPTY_ROWS, TrainingRows, sort_by_group
from upweight.pipeline.initial_window import GroupedRows, InitialWindow, find_window_stop
from upweight.pipeline.level_counts import LevelCounts, QueryLevels, process_with_substitutions
from upweight.pipeline.level_order import sort_new_levels
from upweight.pipeline.model_factory import (
    ModelRequirements,
    build_deferred_model,
    build_model,
    has_random_effects,
)
from upweight.pipeline.predictions import BatchResult, QueryRows
from upweight.pipeline.residual_log import ResidualLog
from upweight.pipeline.spec import WorkflowSpec
from upweight.pipeline.validation import check_per_group_size, check_times
from upweight.screening.screen import Screen
from upweight.steps.recipe import Recipe
lazy from upweight.conformal.quantiles import QuantileCalibrator
lazy from upweight.conformal.symmetric import SymmetricCalibrator
lazy from upweight.models.convex import ConvexModel
lazy from upweight.models.deferred import DeferredModel
lazy from upweight.models.multiclass import find_class_boundaries
lazy from upweight.models.random_effects import MAX_DENSE_LEVELS
lazy from upweight.pipeline.live_scores import LiveScores

_BATCH_ELEMENTS = 3_000_000
_SINGLE_PASS_BATCH_ELEMENTS = 1_100_000  # for batches that are read once, while still in cache
_MIN_QUERY_BATCH_ROWS = 6_000
_MAX_DEFERRED_UPDATES = 256
_MIN_PIPELINED_ROWS = 20_000


@dataclass(frozen=True)
class DeferredRows:
    """The rows of a `DeferredModel`, retained to compute walk-forward residuals on demand."""

    spec: WorkflowSpec
    recipe: Recipe
    parts: tuple[tuple[TrainingRows, Ints], ...] = ()  # per call: the rows and their groups

    def __deepcopy__(self, _: object) -> Self:
        return self


@stored
@dataclass(frozen=True)
class InitialParts:
    """What a learner needs to train on its first rows again, until the initial window is full."""

    spec: WorkflowSpec
    recipe: Recipe
    parts: tuple[GroupedRows, ...] = ()
    untrained: Learner | None = field(default=None, metadata={"saved": False})

    def __deepcopy__(self, _: object) -> Self:
        return self

    def prepare_for_save(self) -> Self:
        """Substitute the planned steps, which have column names in place of selectors."""
        if not self.spec.steps:
            return self
        return replace(self, spec=replace(self.spec, steps=self.recipe.steps))

    def create_learner(self, target: Target) -> Learner:
        """Return an untrained learner. Only a loaded fit lacks `untrained`."""
        if self.untrained:
            return replace(deepcopy(self.untrained), target=target)
        no_rows = self.parts[0][0][:0]
        return Learner.from_spec(self.spec, self.recipe, target, no_rows, ModelRequirements())


@stored
@dataclass
class Learner:
    """Runs an `OnlineModel` over rows, batch by batch. Only training rows change its state."""

    target: Target
    encoder: FeatureEncoder
    groups: GroupIndex
    per_group: bool
    timeline: Timeline
    model: OnlineModel
    affine_transform: OnlineAffineTransform | None
    calibrator: Calibrator | None
    imputed_counts: dict[str, int] = field(default_factory=dict)
    live_scores: LiveScores | None = None  # only in a fit
    screen: Screen | None = None  # only under a learned decay
    level_counts: LevelCounts | None = None  # only for intervals, with groups or categories
    initial_window: InitialParts | None = field(default=None, metadata=private_rows())
    deferred_rows: DeferredRows | None = field(default=None, metadata={"saved": False})

    @classmethod
    def from_spec(
        cls,
        spec: WorkflowSpec,
        recipe: Recipe,
        target: Target,
        rows: TrainingRows,
        requirements: ModelRequirements | None,
    ) -> Self:
        """Create an untrained learner.

        Parameters
        ----------
        spec, recipe, target
            The workflow, its planned steps, and the target's encoding.
        rows
            The first training rows. They give the dtypes, and are validated but not trained on.
        requirements
            The outputs to maintain. None means all of them, deferred if the model allows it.

        Returns
        -------
        Learner

        Raises
        ------
        UpweightError
            If a duration or the estimator of `spec` does not suit the data.
        """
        time_axis, roles = recipe.time_axis, recipe.roles
        check_times(spec, time_axis, rows.ticks)
        delay = roles.label_delay
        delay_ticks = time_axis.parse_duration(delay, "label_delay") if delay else 0.0
        encoder, steps = create_encoder(rows.frame, recipe), recipe.affine_steps
        calibrator = deferred_rows = live_scores = level_counts = None
        model: OnlineModel | None = None
        if requirements is None and (model := build_deferred_model(spec, time_axis, target, rows)):
            lead_bucket_count, deferred_rows = 0, DeferredRows(spec, recipe)
        else:
            requirements = requirements or ModelRequirements()
            if target.classes is not None:
                requirements = replace(requirements, intervals=False)
            has_categories = bool(encoder.categorical_features)
            model = build_model(spec, time_axis, target, requirements, has_categories)
            encoder.max_dense_levels = MAX_DENSE_LEVELS if has_random_effects(spec) else None
            lead_bucket_count = 1 if model.capabilities.defers_training else LEAD_BUCKET_COUNT
            if requirements.standard_errors:
                live_scores = LiveScores(10.0 + 3 * len(recipe.features))
            if requirements.intervals:
                power = target.family.power if isinstance(target.family, LogLinkFamily) else 0.0
                calibrator = QuantileCalibrator.create(power, bool(roles.group), delay_ticks)
                level_counts = LevelCounts.from_spec(spec, has_categories)
        screen = None
        if spec.decay == "auto":
            feature_count = len(encoder.numeric_features)
            screen = Screen.create(
                feature_count, bool(roles.group), target.classes is None, target.family.is_quadratic
            )
        return cls(
            target,
            encoder,
            GroupIndex.create_empty(rows.frame, roles.group),
            spec.per_group,
            Timeline(delay_ticks, lead_bucket_count),
            model,
            OnlineAffineTransform.from_steps(steps, encoder) if steps else None,
            calibrator,
            live_scores=live_scores,
            screen=screen,
            level_counts=level_counts,
            initial_window=InitialParts(spec, recipe) if screen else None,
            deferred_rows=deferred_rows,
        )

    @property
    def can_defer_update(self) -> bool:
        """Whether the model is deferred, and can remain so for one more update."""
        return (
            self.deferred_rows is not None
            and len(self.deferred_rows.parts) <= _MAX_DEFERRED_UPDATES
            and isinstance(self.model, DeferredModel)
            and self.model.supports_incremental_update
        )

    def register_groups(self, rows: TrainingRows) -> Ints:
        """Add the new groups of `rows`, and return each row's group index."""
        previous_count = len(self.groups)
        self.groups = self.groups.add_groups(rows.frame, rows.ticks)
        group = self.groups.get_indices(rows.frame)
        if self.screen and len(self.groups) > previous_count + 1:
            if rows.arrivals is not None and self.model.capabilities.is_retrained:
                # A backtest of such a model keeps indices from before the labels have arrived.
                rows = replace(rows, y=np.zeros(len(rows)))
            order = sort_new_levels(
                rows, self.encoder.numeric_features, group[None], previous_count
            )
            if order is not None:
                indices = np.append(np.arange(previous_count), previous_count + order)
                self.groups = GroupIndex(self.groups.keys[indices])
        return group

    def train(
        self,
        rows: TrainingRows,
        group: Ints,
        *,
        is_compressed: bool = False,
        residual_log: ResidualLog | None = None,
    ) -> Iterator[BatchResult]:
        """As `process_rows`, with no queries."""
        if self.deferred_rows and isinstance(self.model, DeferredModel):
            parts = (*self.deferred_rows.parts, (rows.with_fingerprint(), group))
            self.deferred_rows = replace(self.deferred_rows, parts=parts)
            self.model.set_reference_tick(float(rows.ticks[-1]))
        queries = QueryRows(rows.frame.clear(), group[:0], group[:0], rows.y[:0])
        return self.process_rows(
            rows, group, queries, is_compressed=is_compressed, residual_log=residual_log
        )

    def process_rows(
        self,
        rows: TrainingRows,
        group: Ints,
        queries: QueryRows,
        probabilities: tuple[float, ...] = (),
        *,
        is_compressed: bool = False,
        residual_log: ResidualLog | None = None,
    ) -> Iterator[BatchResult]:
        """Train on `rows` one batch at a time, and predict each query at its origin.

        Parameters
        ----------
        rows, group
            The training rows, and their indices from `register_groups`.
        queries
            The rows to predict.
        probabilities
            Those of the quantiles to predict, ascending.
        is_compressed
            Whether `rows` only has the moments of the original rows. If so, statistics that need
            each row's residual (intervals and standard errors) are not updated.
        residual_log
            If given, it receives the residuals instead of the calibrator.

        Yields
        ------
        BatchResult

        Raises
        ------
        LimitError
            If the rows add too many columns or groups.
        """
        options: dict[str, Any] = {"is_compressed": is_compressed, "residual_log": residual_log}
        if self.initial_window and len(rows):
            return self._process_initial_rows(rows, group, queries, probabilities, options)
        return self._process_batches(rows, group, queries, probabilities, **options)

    def _process_initial_rows(
        self,
        rows: TrainingRows,
        group: Ints,
        queries: QueryRows,
        probabilities: tuple[float, ...],
        options: dict[str, Any],
    ) -> Iterator[BatchResult]:
        """Train on the initial window again wherever a query or the end finds other outliers."""
        initial = self.initial_window
        assert initial
        parts = initial.parts
        stop, is_open = find_window_stop(parts, rows)
        known_count, available = sum(len(part) for part, _ in parts), queries.available_row_count
        self.initial_window, changes = None, []
        if stop:
            parts = (*parts, (rows[np.arange(stop)], group[:stop].copy()))
            window = InitialWindow.from_parts(parts, self.encoder, self.target)
            offsets = np.union1d(available[: np.searchsorted(available, stop)], [0, stop])
            masks = window.find_outliers(known_count + offsets)
            is_changed = (masks[1:] != masks[:-1]).any(axis=(1, 2))
            changes = list(
                zip(offsets[1:][is_changed].tolist(), masks[1:][is_changed], strict=True)
            )
        if (is_open or changes) and not known_count:
            initial = replace(initial, untrained=deepcopy(self))
        start = first_query = 0
        for offset, is_outlier in [*changes, (len(rows), None)]:
            stop_query = (
                len(available) if is_outlier is None else int(np.searchsorted(available, offset))
            )
            part = (rows[start:offset], group[start:offset]) if changes else (rows, group)
            selected = queries.select(slice(first_query, stop_query), start)
            for result in self._process_batches(*part, selected, probabilities, **options):
                indices = result.query_slice
                result.query_slice = slice(first_query + indices.start, first_query + indices.stop)
                yield result
            if is_outlier is not None:
                retrained = replace(initial.create_learner(self.target), groups=self.groups)
                for part in window.clean_parts(is_outlier, known_count + offset):
                    deque(retrained._process_batches(*part, queries.select(slice(0), 0)), maxlen=0)
                assert retrained.screen
                window.record_outliers(retrained.screen, is_outlier)
                vars(self).update(vars(retrained))
            start, first_query = offset, stop_query
        self.initial_window = replace(initial, parts=parts) if is_open else None

    def _process_batches(
        self,
        rows: TrainingRows,
        group: Ints,
        queries: QueryRows,
        probabilities: tuple[float, ...] = (),
        *,
        is_compressed: bool = False,
        residual_log: ResidualLog | None = None,
    ) -> Iterator[BatchResult]:
        encoder = self.encoder
        column_count = encoder.count_columns_with(rows.frame) if len(rows) else encoder.column_count
        if self.per_group and len(rows):
            check_per_group_size(len(self.groups), column_count, self.target)
        max_rows = max_queries = self._get_max_batch_rows(column_count, len(rows))
        if len(rows) and (queries.include_terms or (self.affine_transform and len(queries.lead))):
            max_queries = max(1, max_rows // (column_count + 8))  # each query needs matrices
        elif probabilities and self.level_counts:
            max_queries = max(1, max_rows // 8)  # a query with a rare level is repeated
        has_exposure = self.target.exposure in queries.frame.columns and len(queries.lead)
        exposure = self.target.read_exposure(queries.frame) if has_exposure else None
        offsets = find_run_offsets(rows.ticks)
        adds_classes = len(rows) and self.target.class_count > 2
        boundaries = find_class_boundaries(rows.y, offsets) if adds_classes else ()
        first_row = queries.training_offset
        if self.per_group or encoder.categorical_features or boundaries or max_queries < max_rows:
            queries = replace(queries, training_offset=None)
        elif first_row is not None and len(rows) > max_rows:  # each batch predicts its own rows
            starts = np.searchsorted(offsets, np.arange(first_row, len(rows), max_rows))
            boundaries, max_queries = [*starts.tolist(), len(offsets) - 1], len(queries.lead)
        block_ranges = list(
            split_into_blocks(
                offsets, queries.available_row_count, max_rows, max_queries, boundaries
            )
        )

        batch_encoder, compresses_ahead = self._create_batch_encoder(), False

        def encode_range(block_range: BlockRange) -> EncodedRange:
            first_time, stop_time, *query_range = block_range
            row_slice = slice(int(offsets[first_time]), int(offsets[stop_time]))
            query_slice = slice(*query_range)
            part = rows[row_slice] if stop_time > first_time else EMPTY_ROWS, group[row_slice]
            encoded = batch_encoder.encode_batch(
                *(sort_by_group(*part) if self.per_group else part),
                queries.select(query_slice, row_slice.start),
                query_slice,
                column_count,
                is_compressed,
            )
            if compresses_ahead:
                _ = encoded.batch.compressed_runs  # cached, so that the model finds it ready
            return encoded

        # Models read the encoder's levels, and callers read the timeline along with the terms.
        is_independent = not (encoder.categorical_features or queries.include_terms)
        use_threads = is_independent and len(rows) > _MIN_PIPELINED_ROWS
        with closing(map_ahead(encode_range, block_ranges, use_threads)) as encoded_ranges:
            for encoded in encoded_ranges:
                result = self._run_model(encoded, bool(probabilities))
                compresses_ahead = use_threads and self.model.capabilities.reads_compressed_runs
                if exposure is not None:
                    result.scale_predictions(exposure[result.query_slice])
                if not is_compressed or residual_log is not None:
                    lead = queries.lead[result.query_slice]
                    self._observe_residuals(encoded, result, probabilities, lead, residual_log)
                yield result

    def _observe_residuals(
        self,
        encoded: EncodedRange,
        result: BatchResult,
        probabilities: tuple[float, ...],
        lead: Floats,
        residual_log: ResidualLog | None,
    ) -> None:
        """Update the live scores and the calibrator, and set `result.quantiles`."""
        # Quantiles must cover the labels that the screen replaced.
        batch, prequential = replace(encoded.batch, y=encoded.labels), result.output.prequential
        if self.live_scores and prequential.size and not batch.is_compressed:
            self.live_scores.add_rows(ObservedRows.from_batch(batch, prequential), self.target)
        if residual_log is not None:
            if prequential.size:
                observed = ObservedRows.from_batch(batch, prequential)
                residual_log.batches.append((observed, result.has_rare_level))
        elif self.calibrator and (prequential.size or probabilities):
            quantile_queries = QuantileQueries.from_batch(
                encoded.queries, probabilities, result.output.prediction, lead, result.rare_levels
            )
            observed = ObservedRows.from_batch(batch, prequential)
            observed = observed.without_residuals(result.has_rare_level)
            result.quantiles = self.calibrator.process_rows(observed, quantile_queries)

    def encode_queries(self, queries: QueryRows) -> tuple[TrainingBatch, QueryBatch]:
        """Return the arguments with which the model predicts `queries` without training."""
        arguments = queries.group[:0], queries, slice(None), self.encoder.column_count, False
        return self._create_batch_encoder().encode_batch(EMPTY_ROWS, *arguments)[:2]

    def get_terms(self, lead: float = 0.0) -> list[CoefficientEstimates]:
        """Return each linear model's estimates at `lead` ticks: one row per group, or one."""
        group = np.arange(len(self.groups) if self.per_group else 1)
        zeros, x = (
            np.zeros_like(group),
            np.zeros((len(group), self.encoder.column_count), order="F"),
        )
        empty: Floats = EMPTY_ROWS.y
        times, lead_bucket = self.timeline.process_ticks(empty, zeros, np.full(len(zeros), lead))
        no_indices = group[:0]
        batch = TrainingBatch(
            x[:0], empty, empty, empty, no_indices, times, no_indices, None, self.encoder
        )
        queries = QueryBatch(x, group, zeros, lead_bucket, include_terms=True)
        return self.model.process_batch(batch, queries).terms

    def build_term_map(self, features: list[str]) -> TermMap:
        """Return the current map from the encoder's columns to the terms that users see."""
        maps = self.affine_transform.get_latest_maps() if self.affine_transform else None
        return TermMap.from_encoder(self.encoder, features, maps)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define(
            feature_count=self.encoder.column_count,
            numeric_count=len(self.encoder.numeric_features),
            group_count=len(self.groups),
            model_count=len(self.groups) if self.per_group else 1,
            shrinkage_count=1,
            expert_count=VECTOR_WIDTH,
            lead_count=LEAD_BUCKET_COUNT,
        )

    def _get_max_batch_rows(self, column_count: int, row_count: int) -> int:
        is_single_pass = self.deferred_rows or not row_count
        element_count = _SINGLE_PASS_BATCH_ELEMENTS if is_single_pass else _BATCH_ELEMENTS
        class_size = 0 if is_single_pass else 10 * self.target.class_count
        max_rows = element_count // (column_count + 10 + class_size)
        if not row_count:  # each batch costs a few microseconds per column, and more per stage
            row_size = column_count + 1 + 2 * self.target.class_count
            return min(max(max_rows, _MIN_QUERY_BATCH_ROWS), _BATCH_ELEMENTS // row_size)
        if row_count <= max_rows or self.encoder.categorical_features:
            return max_rows
        # A model that only buffers its rows would concatenate the batches again.
        return row_count if self.model.capabilities.defers_training else max_rows

    def _create_batch_encoder(self) -> BatchEncoder:
        return BatchEncoder(
            self.timeline,
            self.encoder,
            self.screen,
            self.affine_transform,
            self.imputed_counts,
            self.target.classes,
            isinstance(self.model, ConvexModel),
        )

    def _run_model(self, encoded: EncodedRange, has_quantiles: bool) -> BatchResult:
        batch, query_batch, features = encoded.batch, encoded.queries, encoded.features
        level_counts, has_rare_level = self.level_counts, np.empty(0, dtype=bool)
        levels: list[QueryLevels] = []
        if has_quantiles and isinstance(self.calibrator, SymmetricCalibrator):
            level_counts = LevelCounts.from_known_levels(self.encoder, len(self.groups))
        if level_counts and (has_quantiles or len(batch)):
            counted = query_batch if has_quantiles else batch.create_empty_queries()
            has_rare_level, levels = level_counts.process_batch(batch, counted)
        if levels:
            output, rare_levels = process_with_substitutions(self.model, batch, query_batch, levels)
        else:
            output, rare_levels = self.model.process_batch(batch, query_batch), None
        return BatchResult(
            encoded.query_slice,
            len(batch),
            output,
            np.empty((len(query_batch), 0)),
            query_batch.lead_bucket,
            encoded.query_maps,
            features.first_query_column_count,
            features.query_imputed_counts,
            features.unseen_counts,
            has_rare_level,
            rare_levels,
        )


def create_encoder(frame: pl.DataFrame, recipe: Recipe) -> FeatureEncoder:
    """Create an encoder. Integer group columns are categorical, unless a step scales them."""
    scaled = {name for step in recipe.affine_steps for name in step.names}
    identifier_columns = set(recipe.roles.group) - scaled
    return FeatureEncoder.from_frame(frame, recipe.features, identifier_columns, recipe.opponents)
