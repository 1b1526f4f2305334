"""One pass over the rows, in which every stage of a model forecasts a row and then learns from it.

What the series share changes only between blocks of steps. So within a block, rows are sorted by
series, which keeps each series' state in the CPU cache, and are cut into chunks. The stages form a
pipeline: they share no state, each sees the chunks in order, and each ends a block on its own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, find_run_offsets
from upweight.base.jit import kernel
from upweight.base.parallel import run_pipeline
from upweight.base.progress import track_progress
from upweight.forecast.cases import Cases, CaseSampler, compute_sampling_rates
from upweight.forecast.combiner import compute_deviations
from upweight.forecast.error_scales import PointForecasts
from upweight.forecast.global_model import LOG, RAW, TRANSFORMS
from upweight.forecast.grouping import KeyGroups
from upweight.forecast.model import ForecastModel, StepCalendar
from upweight.forecast.panel import PanelRows
from upweight.forecast.residual_model import ResidualInputs, TrainingSample
from upweight.numerics.simd import VECTOR_WIDTH, load_vector, store

_MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 16_000, 64_000  # cases
_CHUNK_SIZE_PER_LEAD = 96  # a chunk updates each lead's regression, whatever its case count
_SEGMENT_CHUNK_COUNT = 64  # the chunks whose rows are sorted together
_PIPELINE_DEPTH = 3
_MIN_PARALLEL_SIZE = 40_000  # cases
_LOG_OFFSET_FRACTION = 0.1  # of a series' first positive value
_BLOCK_SHIFT, _MAX_BLOCK_BITS = 2, 12  # a block is 1/4 to 1/2 of the history, and at most 4,096


class _BlockEnd(NamedTuple):
    end_step: int
    elapsed_steps: int


class _ChunkPlan(NamedTuple):
    """Which rows a chunk has."""

    segment: slice  # of the rows in time order
    part: slice  # of the segment's rows in series order
    sampler: CaseSampler
    full_origins: Ints  # those of the block, in its first chunk
    block_end: _BlockEnd | None  # in a block's last chunk


class _Observations(NamedTuple):
    """The rows that are neither closures nor outages, in series order."""

    rows: PanelRows
    values: Floats  # (transform, row)
    effects: Floats  # (transform, row)


@dataclass
class _Chunk:
    """A chunk's rows and cases, and what each stage has made of them."""

    rows: PanelRows
    values: Floats
    effects: Floats
    log_offsets: Floats  # (row,)
    is_nonnegative: Bools  # (row,)
    cases: Cases
    index_shifts: list[Floats]  # by transform, at the end of a block
    designs: dict[int, Floats] = field(default_factory=dict)  # by transform
    expert_forecasts: dict[int, Floats] = field(default_factory=dict)
    forecasts: Floats = field(init=False)


def process_rows(
    model: ForecastModel,
    rows: PanelRows,
    calendar: StepCalendar,
    sample: TrainingSample | None = None,
) -> None:
    """Train `model` on rows that are later than their own series' last.

    Parameters
    ----------
    model : the model to change.
    rows : the labelled rows.
    calendar : from `model.compute_calendar`.
    sample : collects the residual model's training cases. Without it there is no retraining.
    """
    if not len(rows):
        return
    plans = list(_plan_chunks(model, rows))
    if sample is not None:
        sample.horizon = model.horizon
    spans = model.first_steps, model.last_steps, model.log_offsets, model.first_negative_steps
    _update_spans(*spans, rows.series, rows.steps, rows.y)
    _rank_new_series(model, rows)
    for smoothing in model.smoothing_experts:
        smoothing.resize_profile(model.end_step - int(rows.steps[0]))
    with track_progress("Forecasting", len(rows)) as add_progress:
        _Pass(model, rows, calendar, sample, plans, add_progress).run_stages()
    for smoothing in model.smoothing_experts:
        smoothing.resize_profile(0)


def _rank_new_series(model: ForecastModel, rows: PanelRows) -> None:
    """Rank the series that start in `rows`. A rank depends on no name and no later row."""
    new_steps = np.where(model.series_ranks < 0, model.first_steps, -1)
    rows = rows[: np.searchsorted(rows.steps, np.int32(new_steps.max()), side="right")]
    first_rows = rows[rows.steps == new_steps[rows.series]]
    series = first_rows.series[np.lexsort((first_rows.y, first_rows.steps))]
    model.series_ranks[series] = model.series_ranks.max() + 1 + np.arange(len(series))


def _find_block_ends(model: ForecastModel, steps: Any) -> Ints:
    """Return the end of each step's block. Blocks lengthen in proportion to the history."""
    min_bits = max((model.horizon - 1) // 16, (model.cycle_length - 1) // 4).bit_length()
    bits = np.frexp(steps)[1].astype(np.int64) - _BLOCK_SHIFT
    bits = np.clip(bits, min_bits, max(min_bits, _MAX_BLOCK_BITS))
    return np.asarray(((steps >> bits) + 1) << bits)


def _plan_chunks(model: ForecastModel, rows: PanelRows) -> Iterator[_ChunkPlan]:
    """Cut `rows` into blocks and chunks, and advance the model's counters past them."""

    def end_block() -> _BlockEnd:
        elapsed_steps = model.end_step - model.refit_step
        model.panel_width = (model.row_count - model.refit_row_count) / elapsed_steps
        model.refit_step, model.refit_row_count = model.end_step, model.row_count
        return _BlockEnd(model.end_step, elapsed_steps)

    chunk_size = min(max(_CHUNK_SIZE_PER_LEAD * model.horizon, _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)
    offsets = find_run_offsets(rows.steps)
    steps = rows.steps[offsets[:-1]].astype(np.int64)
    model.panel_width = model.panel_width or float(offsets[1])
    block_ends = _find_block_ends(model, np.maximum(steps, model.end_step - 1))
    for first, stop in pairwise(find_run_offsets(block_ends).tolist()):
        is_new_block = first or steps[0] >= _find_block_ends(model, model.end_step - 1)
        previous_end = end_block() if is_new_block and model.end_step > model.refit_step else None
        history = model.refit_step, model.refit_row_count, model.panel_width
        end_step = int(steps[stop - 1]) + 1
        sampler = CaseSampler.create(
            *compute_sampling_rates(model.horizon, *history), int(steps[first]), end_step
        )
        origins, start = sampler.list_full_origins(steps[first:stop]), int(offsets[first])
        if previous_end:
            yield _ChunkPlan(slice(0), slice(0, 0), sampler, origins[:0], previous_end)
        row_count = int(offsets[stop]) - start
        model.row_count += row_count
        model.end_step = max(model.end_step, end_step)
        is_complete = model.end_step == block_ends[first] and model.end_step > model.refit_step
        block_end = end_block() if is_complete else None
        chunk_count = min(int(row_count * sampler.cases_per_row / chunk_size), row_count // 48) + 1
        bounds = [start + row_count * k // chunk_count for k in range(chunk_count + 1)]
        for k in range(chunk_count):
            segment = bounds[k - k % _SEGMENT_CHUNK_COUNT :][: _SEGMENT_CHUNK_COUNT + 1]
            yield _ChunkPlan(
                slice(segment[0], segment[-1]),
                slice(bounds[k] - segment[0], bounds[k + 1] - segment[0]),
                sampler,
                origins[:0] if k else origins,
                block_end if k == chunk_count - 1 else None,
            )


class _Pass:
    """The stages. Each takes the index of a chunk."""

    def __init__(
        self,
        model: ForecastModel,
        rows: PanelRows,
        calendar: StepCalendar,
        sample: TrainingSample | None,
        plans: list[_ChunkPlan],
        add_progress: Callable[[float], None],
    ) -> None:
        self._model, self._rows, self._calendar, self._sample = model, rows, calendar, sample
        self._plans, self._add_progress = plans, add_progress
        self._chunks: dict[int, _Chunk] = {}
        self._sizes = [(p.part.stop - p.part.start) * p.sampler.cases_per_row for p in plans]
        # Chunks take turns with these designs, because new memory is slow to touch.
        shape = min(_PIPELINE_DEPTH, len(plans)), len(TRANSFORMS), int(1.25 * max(self._sizes))
        self._designs = np.empty((*shape, model.column_count))

    def run_stages(self) -> None:
        """Pass every chunk through every stage."""
        expert_indices = range(len(self._model.series_experts))
        stages: list[list[Callable[[int], None]]] = [
            [self._prepare_chunk],
            [
                *(partial(self._smooth_values, k) for k in TRANSFORMS),
                *(partial(self._run_expert, k) for k in expert_indices),
            ],
            [self._regress_designs],
            [self._score_chunk],
        ]
        use_threads = sum(self._sizes) > _MIN_PARALLEL_SIZE
        run_pipeline(stages, len(self._plans), _PIPELINE_DEPTH, use_threads)

    def _prepare_chunk(self, index: int) -> None:
        """Select a chunk's rows and cases. A segment's first chunk screens all of its rows."""
        model, plan = self._model, self._plans[index]
        if not plan.part.start:
            self._segment = self._screen_rows(self._rows[plan.segment])
        rows = self._segment.rows[plan.part]
        values, effects = (each[:, plan.part] for each in self._segment[1:])
        cases = plan.sampler.sample_cases(rows.series, rows.steps, model.series_ranks)
        if block_end := plan.block_end:
            model.zero_screen.refit()
            for stage in filter(None, (*model.effects, model.cycle_regression)):
                stage.refit(block_end.end_step)
            if model.pretrained:
                model.pretrained.refit(*block_end)
        shifts = [each.pop_index_shifts() for each in model.effects if block_end]
        offsets = model.log_offsets.take(rows.series)
        self._chunks[index] = _Chunk(
            rows, values, effects, offsets, ~np.isnan(values[LOG]), cases, shifts
        )

    def _screen_rows(self, rows: PanelRows) -> _Observations:
        """Run the stages that read rows in time order, and sort the rows that they keep."""
        model = self._model
        values = np.empty((len(TRANSFORMS), len(rows)))
        effects = np.zeros((len(TRANSFORMS), len(rows)))
        values[RAW], logs = rows.y, np.zeros(len(rows) + VECTOR_WIDTH)
        _compute_logs(
            model.log_offsets, model.first_negative_steps, rows.series, rows.steps, rows.y, logs
        )
        values[LOG] = logs[: len(rows)]
        is_closed, is_outage = model.zero_screen.process_rows(rows)
        if is_closed.any():
            values[:, is_closed] = np.nan
        for k, exogenous in enumerate(model.effects):
            effects[k] = exogenous.process_rows(rows, values[k])
        for k, events in enumerate(model.annual_events):
            effects[k] += events.process_rows(rows, self._calendar.dates, values[k] - effects[k])
        if (is_unused := is_closed | is_outage).any():
            rows = rows[~is_unused]
            values, effects = (each.compress(~is_unused, 1) for each in (values, effects))
        if model.pretrained:
            model.pretrained.add_rows(rows)
        if model.cycle_regression:
            model.cycle_regression.add_rows(rows, effects[RAW])
        if len(model.series_ranks) == 1:
            return _Observations(rows, values, effects)
        # A series that starts reads the others' earlier rows, which this order puts before it.
        order = KeyGroups.from_keys(rows.series, len(model.series_ranks)).order
        effects = effects.take(order, 1) if model.has_effects else effects
        return _Observations(rows[order], values.take(order, 1), effects)

    def _smooth_values(self, transform: int, index: int) -> None:
        """Update one transform's smoothers, and write its design."""
        model, chunk = self._model, self._chunks[index]
        rows, values, effects = chunk.rows, chunk.values[transform], chunk.effects[transform]
        smoothing = model.smoothing_experts[transform]
        if transform == RAW or chunk.is_nonnegative.any():
            design = self._designs[index % len(self._designs), transform, : len(chunk.cases.rows)]
            if len(design) < len(chunk.cases.rows):
                design = np.empty((len(chunk.cases.rows), model.column_count))
            chunk.designs[transform] = design
            previous_steps = self._calendar.previous_steps
            smoothing.process_rows(
                rows.series,
                rows.steps,
                values - effects if model.has_effects else values,
                previous_steps,
                chunk.cases,
                design,
            )
            if model.has_effects:
                model.add_effects(design, effects[chunk.cases.rows])
        if chunk.index_shifts:
            smoothing.shift_indices(chunk.index_shifts[transform])

    def _run_expert(self, expert_index: int, index: int) -> None:
        chunk, expert = self._chunks[index], self._model.series_experts[expert_index]
        forecasts = expert.process_rows(chunk.rows, chunk.effects[RAW], chunk.cases)
        chunk.expert_forecasts[expert_index] = forecasts
        if block_end := self._plans[index].block_end:
            expert.refit(*block_end)

    def _regress_designs(self, index: int) -> None:
        model, plan, chunk = self._model, self._plans[index], self._chunks[index]
        chunk.forecasts = model.global_model.process_designs(
            chunk.designs,
            chunk.cases,
            chunk.rows.steps,
            chunk.values,
            chunk.log_offsets,
            plan.sampler,
        )
        if plan.block_end:
            model.global_model.refit(*plan.block_end, model.cycle_length)

    def _score_chunk(self, index: int) -> None:
        """Blend in the series experts and the corrections, and learn from the errors."""
        model, plan, chunk = self._model, self._plans[index], self._chunks.pop(index)
        rows, cases, sampler, forecasts = chunk.rows, chunk.cases, plan.sampler, chunk.forecasts
        design, effects, deviations = chunk.designs[RAW], chunk.effects[RAW], np.empty((0, 0))
        if model.combiner:
            experts = [chunk.expert_forecasts[k] for k in range(len(model.series_experts))]
            deviations = compute_deviations(np.array(experts), forecasts, design, cases.leads)
            forecasts = model.combiner.process_rows(rows, cases, sampler, forecasts, deviations)
        if model.past_model:
            forecasts += model.past_model.process_rows(rows, cases, design, forecasts, sampler)
        if model.residual_model:
            positions = rows.steps[cases.rows] % model.smoothing_experts[RAW].period
            deviations = deviations.reshape(len(deviations), len(forecasts))
            inputs = ResidualInputs(design, cases, forecasts, deviations, positions, rows.x)
            model.residual_model.process_rows(inputs, rows, self._sample)
        if model.mean_gate:
            model.mean_gate.process_rows(rows, effects, cases, sampler, forecasts)
        if (distribution := model.error_distribution) and model.intermittent_demand:
            points = PointForecasts(cases, design, forecasts, chunk.is_nonnegative)
            sparse = model.intermittent_demand.process_rows(rows, effects, points, sampler)
            scales = distribution.process_rows(rows, points, sampler, sparse)
            if model.error_paths:
                model.error_paths.start_paths(plan.full_origins, model.horizon)
                model.error_paths.process_rows(rows, points, scales, model.horizon)
        if plan.block_end:
            self._refit_scores(plan.block_end)
        self._add_progress(plan.part.stop - plan.part.start)

    def _refit_scores(self, block_end: _BlockEnd) -> None:
        model, sample = self._model, self._sample
        stages: list[Any] = [model.intermittent_demand, model.error_distribution, model.past_model]
        for stage in filter(None, stages):
            stage.refit(*block_end)
        if model.combiner:
            model.combiner.refit()
        if model.residual_model:
            if sample is not None:
                has_started = (model.first_steps >= 0) & (model.first_steps < block_end.end_step)
                sample.set_series_count(int(np.count_nonzero(has_started)))
            model.residual_model.refit(*block_end, model.cycle_length, sample)


@kernel
def _compute_logs(
    log_offsets: Floats,
    first_negative_steps: Floats,
    series: Ints,
    steps: Ints,
    y: Floats,
    out: Floats,
) -> None:
    """Write log(1 + y / offset), or NaN from a series' first negative value. `out` is padded."""
    for row, i in enumerate(series):
        ratio = y[row] / log_offsets[i] if y[row] > 0 else 0.0
        out[row] = 1 + ratio if steps[row] < first_negative_steps[i] else np.nan
    for k in range(len(out) // VECTOR_WIDTH):
        store(out, k, np.log(load_vector(out, k)))


@kernel
def _update_spans(
    first_steps: Ints,
    last_steps: Ints,
    log_offsets: Floats,
    first_negative_steps: Floats,
    series: Ints,
    steps: Ints,
    y: Floats,
) -> None:
    """Update the (series,) arrays from rows in time order."""
    for row, i in enumerate(series):
        step = last_steps[i] = steps[row]
        if first_steps[i] < 0:
            first_steps[i] = step
        if y[row] < 0:
            first_negative_steps[i] = min(first_negative_steps[i], step)
        elif log_offsets[i] == 0:
            log_offsets[i] = _LOG_OFFSET_FRACTION * y[row]
