"""Estimate a slope and its band after each timestamp, for a table in memory."""

from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints, find_run_offsets, to_kernel_array
from upweight.base.blas import limit_blas_threads
from upweight.base.errors import (
    Arg,
    DataError,
    format_list,
    format_value,
)
from upweight.base.parallel import map_parallel, run_pair
from upweight.base.progress import track_progress
from upweight.data.frames import Frame, concat_columns
from upweight.data.roles import GroupIndex
from upweight.data.target import Target
from upweight.data.time_axis import TimeAxis
from upweight.data.time_validation import warn_of_stray_times
from upweight.inference.sandwich import compute_critical_values, compute_interval_columns
from upweight.numerics.accumulators.exponential import ExponentialAccumulator
from upweight.numerics.simd import VECTOR_WIDTH
from upweight.pipeline.coefficients import TermEstimates, TermMap, estimate_from_moments
from upweight.pipeline.dataset import SortedTable, TrainingRows
from upweight.pipeline.learner import Learner
from upweight.pipeline.model_factory import ModelRequirements
from upweight.pipeline.predictions import BatchResult, QueryRows
from upweight.steps.recipe import Recipe
from upweight.tracking.returns import detect_price_levels, validate_values
from upweight.workflow.workflow import Workflow

_MIN_DEGREES_OF_FREEDOM = 10
_SAMPLED_GROUP_COUNT = 25
_MIN_SCATTER = 1e-290
_MIN_PARALLEL_ROWS = 10_000


class ShardSummary(NamedTuple):
    """What the result keeps of a shard or a whole table, besides its history."""

    latest_keys: pl.DataFrame
    latest: pl.DataFrame
    time_axis: TimeAxis
    time_range: pl.Series
    half_life: float  # in ticks
    incomplete_row_count: int
    imprecise_group_count: int  # with few degrees of freedom
    has_repeated_times: bool
    has_price_levels: bool


def track_shard(
    workflow: Workflow, x: str, level: float, prices: bool, data: Frame
) -> tuple[pl.DataFrame, ShardSummary]:
    """Return the history and the summary of a shard, or of a whole table."""
    table, incomplete_row_count = _select_complete_rows(workflow, data, x, prices)
    group_indices = GroupIndex.from_frame(table.frame, workflow.roles.group).get_indices(
        table.frame
    )
    # One query per observed (timestamp, group) pair.
    time_offsets = find_run_offsets(table.ticks)
    time_indices = np.arange(len(time_offsets) - 1).repeat(np.diff(time_offsets))
    query_rows = np.unique(
        time_indices * (group_indices.max() + 1) + group_indices, return_index=True
    )[1]
    available_row_counts = time_offsets[time_indices[query_rows] + 1]
    estimates, half_life = _estimate_slopes(workflow, table, query_rows, available_row_counts)
    all_history = estimates.values
    if workflow.decay is not None:
        requests = available_row_counts, group_indices[query_rows]
        all_history = _compute_undecayed_slopes(table, x, workflow.target, group_indices, requests)

    last_queries = (
        len(query_rows) - 1 - np.unique(group_indices[query_rows][::-1], return_index=True)[1]
    )
    history = _build_history(estimates, all_history, level)
    last_estimates = TermEstimates(*(values[last_queries] for values in vars(estimates).values()))
    p_values = _compute_p_values(last_estimates, all_history[last_queries])
    key_frame = table.frame[workflow.roles.key_columns][query_rows]
    latest = history[last_queries].with_columns(p_values)
    is_imprecise = estimates.degrees_of_freedom[last_queries] < _MIN_DEGREES_OF_FREEDOM
    return concat_columns(key_frame, history), ShardSummary(
        key_frame[last_queries],
        latest,
        table.time_axis,
        key_frame.to_series()[[0, -1]],
        half_life,
        incomplete_row_count,
        int((is_imprecise & latest["slope"].is_not_null().to_numpy()).sum()),
        len(query_rows) < len(group_indices),
        _has_price_levels(table, [x, workflow.target], group_indices),
    )


def _select_complete_rows(
    workflow: Workflow, data: Frame, x: str, prices: bool
) -> tuple[SortedTable, int]:
    """Return the rows that have both values, and the number of the others."""
    table, pair = SortedTable.from_frame(workflow, data), [x, workflow.target]
    values = (validate_values(table.input_frame[name], prices) for name in pair)
    columns = {name: table.sort_values(column) for name, column in zip(pair, values, strict=True)}
    rows = table.frame.with_columns(pl.DataFrame(columns, nan_to_null=True))
    expected_row_count = rows.height
    if prices:
        rows = _compute_returns(rows, workflow, pair)
        expected_row_count -= rows.n_unique(workflow.roles.group) if workflow.group else 1
    rows = rows.filter(rows[x].is_not_null() & rows[workflow.target].is_not_null())
    if rows.is_empty():
        raise DataError(
            f"No row has {'returns' if prices else 'values'} of both {format_list(pair)}.",
            hint="Check that the two columns cover the same times.",
        )
    return SortedTable.from_frame(workflow, rows), expected_row_count - rows.height


def _compute_returns(rows: pl.DataFrame, workflow: Workflow, pair: list[str]) -> pl.DataFrame:
    keys = rows[workflow.roles.key_columns]
    if (repeats := keys.is_duplicated()).any():
        raise DataError(
            f'{format_value(workflow.time)} repeats, so "the previous price" is ambiguous.',
            f"There is more than one row for {format_list(keys.filter(repeats).row(0))}.",
            hint=t"If the table holds several series, name them with {Arg('group')}.",
        )
    changes = pl.selectors.by_name(pair).pct_change()
    return rows.with_columns(changes.over(workflow.roles.group) if workflow.group else changes)


@limit_blas_threads()
def _estimate_slopes(
    workflow: Workflow, table: SortedTable, query_rows: Ints, available_row_counts: Ints
) -> tuple[TermEstimates, float]:
    """Return each query's slope after its available rows, and the last half-life in ticks."""
    frame, roles = table.frame, workflow.roles
    recipe = Recipe.plan((), roles, workflow.features, frame, table.time_axis)
    target = Target.from_labels(frame[workflow.target], workflow.task, None)
    rows, _ = TrainingRows.from_table(
        table, frame, np.ones(frame.height, dtype=bool), roles, target
    )
    warn_of_stray_times(table.time_axis, rows.ticks)
    requirements = ModelRequirements(intervals=False, structure=False)
    learner = Learner.from_spec(workflow, recipe, target, rows, requirements)
    learner.timeline.lead_bucket_count = 1
    group = learner.register_groups(rows)
    queries = QueryRows(
        frame[query_rows],
        group[query_rows],
        available_row_counts,
        np.zeros(len(query_rows)),
        include_terms=True,
    )
    estimates, half_lives = np.empty((3, len(query_rows))), [np.nan]

    def write_estimates(result: BatchResult) -> None:
        if result.query_slice.stop > result.query_slice.start:
            terms, term_map = result.output.terms[0], TermMap.from_encoder(encoder, features, None)
            arrays = vars(estimate_from_moments(terms, term_map)).values()
            for values, out in zip(arrays, estimates, strict=True):
                out[result.query_slice] = values[:, 1]
            half_lives.append(terms.half_life[-1])

    encoder, features, use_threads = (
        learner.encoder,
        recipe.features,
        len(rows) > _MIN_PARALLEL_ROWS,
    )
    train_batch = partial(next, learner.process_rows(rows, group, queries), None)
    with track_progress("Slopes", len(rows)) as report_progress:
        result = train_batch()
        while result:  # a batch's errors take about as long as training on the next batch
            report_progress(result.training_row_count)
            result, _ = run_pair(train_batch, partial(write_estimates, result), use_threads)
    return TermEstimates(*estimates), float(half_lives[-1] * learner.timeline.sampling_interval)


def _compute_undecayed_slopes(
    table: SortedTable, x: str, y: str, group: Ints, requests: tuple[Ints, Ints]
) -> Floats:
    """Return the least-squares slope of each request: an available row count, and a group."""
    offsets = find_run_offsets(table.ticks)
    x_values, y_values = (to_kernel_array(table.frame[name].to_numpy()) for name in (x, y))
    moments = ExponentialAccumulator(np.zeros((1, VECTOR_WIDTH))).update_moments(
        (x_values[:, None], y_values, np.ones(len(group)), group),
        (offsets, table.ticks[offsets[:-1]]),
        (*requests, np.zeros_like(requests[0])),
    )
    products, squares = moments.scatter[:, 1].T
    return np.asarray(products / np.where(squares > _MIN_SCATTER, squares, np.nan))


def _get_test_errors(estimates: TermEstimates) -> Floats:
    """An exact line has a standard error of zero, which would make rounding error significant."""
    return np.maximum(estimates.std_errors, 1e-6 * np.abs(estimates.values) + 1e-300)


def _compute_p_values(estimates: TermEstimates, all_history: Floats) -> pl.Series:
    change, errors = estimates.values - all_history, _get_test_errors(estimates)
    p_values = compute_interval_columns(change, errors, estimates.degrees_of_freedom)["p_value"]
    return pl.Series("p_value", p_values, nan_to_null=True)


def _build_history(estimates: TermEstimates, all_history: Floats, level: float) -> pl.DataFrame:
    parts = np.array_split(estimates.degrees_of_freedom, 1 + len(all_history) // _MIN_PARALLEL_ROWS)
    critical_values = np.concatenate(
        map_parallel(partial(compute_critical_values, level=level), parts)
    )
    half_width = np.where(np.isnan(all_history), np.nan, critical_values)
    half_width *= _get_test_errors(estimates)
    columns = {
        "slope": estimates.values,
        "std_error": estimates.std_errors,
        "lower": estimates.values - half_width,
        "upper": estimates.values + half_width,
        "all_history": all_history,
        "differs": np.abs(estimates.values - all_history) - half_width,
    }
    table = pl.DataFrame(columns, nan_to_null=True)
    return table.replace_column(5, table["differs"] > 0)


def _has_price_levels(table: SortedTable, pair: list[str], group: Ints) -> bool:
    """Return whether the columns look like price levels in most of a sample of the groups."""
    values = table.frame[pair].to_numpy()
    sample = np.unique(np.linspace(0, group.max(), _SAMPLED_GROUP_COUNT).astype(np.int64))
    return bool(np.mean([detect_price_levels(values[group == k]).all() for k in sample]) > 0.5)
