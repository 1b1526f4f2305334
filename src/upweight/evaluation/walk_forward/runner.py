"""The runner for online models: a single pass that predicts at each origin and keeps learning."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from upweight.base.arrays import Ints, find_run_offsets
from upweight.base.errors import Arg, DataError, format_list, format_value
from upweight.base.parallel import run_pair
from upweight.base.progress import track_progress
from upweight.data.outputs import NO_QUANTILES, QuantileRequest
from upweight.data.target import Target
from upweight.decay import Decay
from upweight.evaluation.walk_forward.base import (
    BacktestChunk,
    Runner,
    RunnerOutput,
    RunTotals,
    format_exclusion_notes,
)
from upweight.evaluation.walk_forward.label_queue import (
    GroupedRows,
    LabelQueue,
    ReleasedRows,
    concatenate_grouped_rows,
)
from upweight.evaluation.walk_forward.origins import Origins
from upweight.experts.linear.half_life_grid import HALF_LIFE_GRID
from upweight.online.expert_losses import HalfLifeLosses, LossRecorder
from upweight.online.timeline import LEAD_BUCKET_COUNT, Timeline
from upweight.pipeline.dataset import MIN_PARALLEL_ROWS, TrainingChunk, warn_of_leakage
from upweight.pipeline.fallbacks import FallbackCounts, format_imputation_notes
from upweight.pipeline.learner import Learner
from upweight.pipeline.model_factory import ModelRequirements
from upweight.pipeline.predictions import BatchResult, Predictions, QueryRows
from upweight.pipeline.residual_log import ResidualLog
from upweight.pipeline.summary import collect_model_notes
from upweight.pipeline.training import list_untrained_groups
from upweight.pipeline.validation import check_intervals_supported
from upweight.steps.recipe import Recipe
from upweight.workflow.workflow import Workflow
lazy from upweight.evaluation.walk_forward.arrivals import ArrivalReplayer
lazy from upweight.evaluation.walk_forward.retraining import OriginRetrainer
lazy from upweight.pipeline.exact_fit import WeightedRows

_MAX_TIME_BLOCKS = 512
_RECENT_ROW_COUNT = 20_000
_NEGLIGIBLE_LOG_WEIGHT = np.log(1e-3)


class LeadBucketOverflowError(Exception):
    """A row's lead is beyond the runner's lead buckets. The backtest must restart with more."""

    def __init__(self, lead_bucket_count: int) -> None:
        super().__init__(lead_bucket_count)
        self.lead_bucket_count = lead_bucket_count


@dataclass
class WalkForwardRunner(Runner):
    """Each lead bucket costs as much as the first, so only those in use are tracked.

    For a single chunk they are derived from its leads. For several, `lead_bucket_count` is needed.
    """

    workflow: Workflow
    recipe: Recipe
    target: Target
    learner: Learner
    request: QuantileRequest = NO_QUANTILES
    lead_bucket_count: int | None = None
    queue: LabelQueue = field(default_factory=LabelQueue)
    excluded_counts: Counter[str] = field(default_factory=Counter)
    untrained_groups: list[str] = field(default_factory=list)
    recent_rows: list[GroupedRows] = field(default_factory=list)  # for the effective sample size
    retrainer: OriginRetrainer | None = None
    replayer: ArrivalReplayer | None = None  # under `label_time`

    def __post_init__(self) -> None:
        check_intervals_supported(self.request, self.target)

    @classmethod
    def from_first_chunk(
        cls,
        workflow: Workflow,
        chunk: BacktestChunk,
        request: QuantileRequest = NO_QUANTILES,
        *,
        standard_errors: bool = False,
        lead_bucket_count: int | None = None,
    ) -> Self:
        """Create a runner for the dtypes of `chunk`, without processing it."""
        recipe, target = chunk.recipe, chunk.target
        requirements = ModelRequirements(bool(request), standard_errors)
        learner = Learner.from_spec(workflow, recipe, target, chunk.training.rows, requirements)
        return cls(workflow, recipe, target, learner, request, lead_bucket_count)

    @property
    def trained_learner(self) -> Learner:
        """The learner that made the latest prediction, which may be a copy of `learner`."""
        source = self.replayer or self.retrainer
        return source.trained if source else self.learner

    def process_chunk(self, chunk: BacktestChunk) -> RunnerOutput:
        origins, first_row = chunk.origins, chunk.origins.first_row
        is_scored = self.workflow.decay == "auto" and first_row < len(chunk.table.ticks)
        training, has_history = chunk.training, chunk.queries.has_history[first_row:]
        release, recorder = run_pair(
            lambda: self.release_rows(training, origins),
            lambda: _create_loss_recorder(chunk) if is_scored else None,
            len(has_history) > MIN_PARALLEL_ROWS,
        )
        (released, all_groups), frame = release, chunk.queries.frame[first_row:]
        trains_all = len(all_groups) == len(chunk.table.ticks)
        group = all_groups[first_row:] if trains_all else self.learner.groups.get_indices(frame)
        ticks = chunk.table.ticks[first_row:]
        lead = ticks - origins.broadcast_to_rows(released.latest_ticks)
        known_counts = origins.broadcast_to_rows(released.known_counts)
        queries = QueryRows(frame, group, known_counts, lead, recorder, ticks=ticks)
        is_delayed = origins.is_sparse or self.workflow.label_delay or self.workflow.label_time
        if trains_all and len(lead) and not is_delayed:
            queries = replace(queries, training_offset=int(known_counts[0]))
        results = self.process_queries(released, queries, origins.has_interval)
        predictions = Predictions.from_batches(results, len(lead), self.target, self.request)
        is_new_group = (group < 0) | (group > origins.broadcast_to_rows(released.latest_groups))
        fallbacks = FallbackCounts.from_predictions(
            self.workflow, predictions, has_history, frame, is_new_group
        )
        half_lives = HALF_LIFE_GRID * self.trained_learner.timeline.sampling_interval
        losses = replace(recorder.losses, half_lives=half_lives) if recorder else None
        return RunnerOutput(
            predictions, RunTotals(fallbacks, losses), all_groups if trains_all else None
        )

    def train_chunk(
        self, training: TrainingChunk, origins: Origins, residual_log: ResidualLog | None = None
    ) -> None:
        """Update the state as `process_chunk` would, without predicting."""
        assert self.lead_bucket_count is not None
        self._set_lead_bucket_count(self.lead_bucket_count)
        released, _ = self.release_rows(training, origins)
        rows, group = released.rows, released.group
        if self.workflow.label_time:
            no_queries = QueryRows(rows.frame.clear(), group[:0], group[:0], rows.y[:0])
            deque(self._iterate_results(released, no_queries, origins.has_interval), 0)
        else:
            deque(self.learner.train(rows, group, residual_log=residual_log), 0)
        self.learner.encoder.row_count += training.removed_row_count

    def release_rows(self, training: TrainingChunk, origins: Origins) -> tuple[ReleasedRows, Ints]:
        """Enqueue `training`. Return the rows now known, and the group indices of `training`."""
        time, has_labels = self.workflow.time, self.queue.released_count > 0
        self.excluded_counts.update(training.excluded_counts)
        group = self.learner.register_groups(training.rows)
        self.untrained_groups = list_untrained_groups(
            self.learner, training.short_history_keys, self.untrained_groups
        )
        released = self.queue.release_rows(training.rows, group, origins)
        if len(origins.ticks) and not (has_labels or released.known_counts[0]):
            origin = origins.get_times(self.recipe.time_axis, released.rows.frame[time].dtype)[0]
            raise DataError(
                f"No label of {format_value(self.workflow.target)} can be learned from at the "
                f"first origin, {format_value(origin)}.",
                hint=t"Pass a later {Arg('start')}, or check {Arg('label_delay')} and how far "
                t"back the lags reach.",
            )
        if self.workflow.decay != "auto":
            self._keep_recent(released)
        return released, group

    def process_queries(
        self, released: ReleasedRows, queries: QueryRows, retrains: bool = False
    ) -> Iterator[BatchResult]:
        """Train on the `released` rows, answering `queries` at their origins.

        With `retrains`, a model that trains on a schedule also trains at each origin.
        """
        bucket_count = self._set_lead_bucket_count(
            self.lead_bucket_count or self._count_lead_buckets(released, queries)
        )
        with track_progress("Backtest", len(released.rows)) as advance:
            for result in self._iterate_results(released, queries, retrains):
                if (required_count := int(result.lead_bucket.max(initial=0)) + 1) > bucket_count:
                    raise LeadBucketOverflowError(required_count)
                advance(result.training_row_count)
                yield result

    def finish_run(self, last_chunk: BacktestChunk) -> tuple[list[str], tuple[str, ...]]:
        notes = format_exclusion_notes(self.excluded_counts)
        notes += format_imputation_notes(self.trained_learner.imputed_counts, "training rows")
        notes += collect_model_notes(self.trained_learner.model)
        if groups := self.untrained_groups:
            notes.append(f"These groups were too short for the steps: {format_list(groups)}.")
        notes += self._check_effective_size()
        return notes, warn_of_leakage(last_chunk.leaking_columns, self.recipe)

    def _iterate_results(
        self, released: ReleasedRows, queries: QueryRows, retrains: bool
    ) -> Iterator[BatchResult]:
        probabilities = self.request.probabilities
        if self.workflow.label_time:
            self.replayer = self.replayer or ArrivalReplayer(self.learner, self.learner)
            return self.replayer.process_rows(released, queries, probabilities, retrains)
        if retrains and self.learner.model.capabilities.is_retrained:
            self.retrainer = self.retrainer or OriginRetrainer(self.learner)
        processor = self.retrainer or self.learner
        return processor.process_rows(released.rows, released.group, queries, probabilities)

    def _set_lead_bucket_count(self, count: int) -> int:
        self.learner.timeline.lead_bucket_count = count = max(count, 2 if self.request else 1)
        return count

    def _count_lead_buckets(self, released: ReleasedRows, queries: QueryRows) -> int:
        if self.workflow.label_time:  # each origin has its own estimate of the sampling interval
            return LEAD_BUCKET_COUNT
        starts = find_run_offsets(queries.available_row_count)[:-1]
        _, buckets = Timeline(self.learner.timeline.label_delay, 1).process_ticks(
            released.rows.ticks,
            queries.available_row_count[starts],
            np.maximum.reduceat(queries.lead, starts),
        )
        return int(buckets.max(initial=0)) + 1

    def _keep_recent(self, released: ReleasedRows) -> None:
        if self.recent_rows:
            rows, group = concatenate_grouped_rows(self.recent_rows)
            self.recent_rows = [(rows[-_RECENT_ROW_COUNT:], group[-_RECENT_ROW_COUNT:])]
        times = released.rows.frame.select(self.workflow.time)
        self.recent_rows.append((released.rows.with_frame(times), released.group))

    def _check_effective_size(self) -> list[str]:
        """Warn of too few effective rows, provided that the discarded rows have no weight."""
        workflow, decay, time_axis = self.workflow, self.workflow.decay, self.recipe.time_axis
        if decay == "auto" or workflow.model != "linear":
            return []
        rows, group = concatenate_grouped_rows(self.recent_rows)
        if workflow.label_time:
            order = np.argsort(rows.ticks, kind="stable")
            rows, group = rows[order], np.unique(group[order], return_inverse=True)[1]
        if len(rows) < self.queue.released_count:
            max_age = rows.ticks[-1:] - rows.ticks[0]
            if (
                not isinstance(decay, Decay)
                or decay.compute_log_weights(max_age, time_axis) > _NEGLIGIBLE_LOG_WEIGHT
            ):
                return []
            group = np.unique(group, return_inverse=True)[1]
        weighted_rows = WeightedRows(rows, group, workflow.per_group, decay, time_axis)
        return weighted_rows.check_effective_size(self.trained_learner)


def _create_loss_recorder(chunk: BacktestChunk) -> LossRecorder:
    """Prepare to sum each half-life's loss by block of consecutive timestamps."""
    table, origins, first_row = chunk.table, chunk.origins, chunk.origins.first_row
    actual = np.array(table.encode_labels(chunk.target)[first_row:])
    weights = (chunk.queries.has_history[first_row:] & ~np.isnan(actual)).astype(np.float64)
    if (frequency := table.read_case_weights(chunk.recipe.roles)[1]) is not None:
        weights *= frequency[first_row:]
    offsets = find_run_offsets(table.ticks[first_row:])
    block_count = min(_MAX_TIME_BLOCKS, origins.total_time_count)
    time_indices = origins.previous_time_count + np.arange(len(offsets) - 1)
    time_blocks = time_indices * block_count // origins.total_time_count
    blocks, starts = time_blocks.repeat(np.diff(offsets)), find_run_offsets(time_blocks)[:-1]
    row_counts = np.zeros(block_count)
    row_counts[time_blocks[starts]] = np.add.reduceat(weights, offsets[starts])
    if chunk.target.exposure:
        exposure = chunk.target.read_exposure(table.frame)[first_row:]
        actual, weights = chunk.target.convert_to_rates(actual, weights, exposure)
    squared_error, log_loss = np.zeros((2, block_count, len(HALF_LIFE_GRID)))
    losses = HalfLifeLosses(HALF_LIFE_GRID, row_counts, squared_error, log_loss)
    return LossRecorder(losses, actual, weights, blocks, chunk.target.is_log)
