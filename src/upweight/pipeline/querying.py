"""Predict new rows with a trained learner, which does not change."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from itertools import pairwise

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints, argsort_indices
from upweight.base.buffers import allocate_reusable
from upweight.base.errors import DataError
from upweight.base.parallel import map_parallel
from upweight.data.frames import check_finite, concat_columns
from upweight.data.outputs import QuantileRequest, build_output_frame, find_likeliest_classes
from upweight.pipeline.dataset import EMPTY_ROWS
from upweight.pipeline.direct_prediction import find_direct_model, predict_directly
from upweight.pipeline.fallbacks import FallbackCounts
from upweight.pipeline.fit_state import FitState
from upweight.pipeline.learner import Learner
from upweight.pipeline.predictions import Predictions, QueryRows

_MIN_PART_ROWS = 2**15
_MIN_DIRECT_PART_ROWS = 2**18  # such a model's kernel has its own threads
_MAX_PART_COUNT = 32
_MIN_SORTED_GROUP_COUNT = 5_000


def build_queries(
    fit: FitState, frame: pl.DataFrame, horizon: bool, include_undecayed: bool
) -> tuple[QueryRows, Bools]:
    """Return the transformed rows, and which of them have enough history for the steps."""
    learner, recipe = fit.learner, fit.recipe
    ticks = recipe.time_axis.to_ticks(frame[recipe.roles.time])
    lead = ticks - learner.timeline.last_tick
    output, group = recipe.transform(frame, horizon=horizon), learner.groups.get_indices(frame)
    no_rows = np.zeros(len(lead), dtype=np.int64)
    queries = QueryRows(
        output.frame, group, no_rows, lead, include_undecayed=include_undecayed, ticks=ticks
    )
    return queries, output.has_history


def map_queries[Value](
    function: Callable[[slice], Value], parts: list[slice], fit: FitState, queries: QueryRows
) -> list[Value]:
    """Apply `function` to `parts` of `queries`, on several threads if the model allows it."""
    # An estimator has its own threads, and may not allow concurrent calls.
    learner, is_linear = fit.learner, fit.workflow.model == "linear"
    use_threads = len(parts) > 1 and (is_linear or not learner.model.capabilities.is_retrained)
    try:
        return map_parallel(function, parts, use_threads)
    except DataError:  # its row indices and counts are those of one batch
        check_finite(queries.frame.select(each.name for each in learner.encoder.numeric_features))
        if learner.target.exposure:
            learner.target.read_exposure(queries.frame)
        raise


def _split_rows(row_count: int, min_rows: int) -> list[slice]:
    """Return equal parts for threads. Their number does not depend on the thread count."""
    count = min(1 << max((row_count // min_rows).bit_length() - 1, 0), _MAX_PART_COUNT)
    count = max(count, 2 if row_count >= min_rows else 1)
    return [slice(*pair) for pair in pairwise(row_count * k // count for k in range(count + 1))]


def predict_queries(
    fit: FitState,
    learner: Learner,
    queries: QueryRows,
    has_history: Bools,
    request: QuantileRequest,
    out: Floats | None = None,
) -> tuple[Predictions, FallbackCounts]:
    """Predict the result of `build_queries`. `learner` is that of `fit`, possibly calibrated.

    `out` is as in `Predictions.from_batches`.
    """
    group = queries.group
    direct = None if request else predict_directly(learner, queries)
    results = (
        [direct]
        if direct
        else learner.process_rows(EMPTY_ROWS, group[:0], queries, request.probabilities)
    )
    predictions = Predictions.from_batches(
        results, len(group), learner.target, request, queries.include_undecayed, out
    )
    return predictions, FallbackCounts.from_predictions(
        fit.workflow, predictions, has_history, queries.frame, group < 0
    )


def build_prediction_table(
    fit: FitState, learner: Learner, frame: pl.DataFrame, request: QuantileRequest
) -> tuple[pl.DataFrame, Floats, FallbackCounts]:
    """Return the table of `Fit.predict`, the array that holds its last columns, and the fallbacks.

    The array is (predictions or probabilities, and then bounds; rows).
    """
    queries, has_history = build_queries(fit, frame, horizon=True, include_undecayed=False)
    classes, order = learner.target.get_sorted_classes(), _order_by_group(learner, queries.group)
    names, count = request.column_names, max(learner.target.class_count, 1)
    values = allocate_reusable(count + len(names), frame.height)
    likeliest = np.empty(0 if classes is None else frame.height, np.uint32)

    def predict_part(rows: slice) -> FallbackCounts:
        indices: slice | Ints = rows
        part, out = queries.select(rows, 0), values[:, rows]
        if order is not None:
            indices, out = order[rows], np.empty(out.shape)
            part = _take_queries(fit, queries, order[rows])
        prediction = out[0] if classes is None else out[:count].T
        predictions, fallbacks = predict_queries(
            fit, learner, part, has_history[indices], request, prediction
        )
        for bounds, column in zip(predictions.bounds.values(), out[count:], strict=True):
            column[:] = bounds
        if classes is not None:
            likeliest[indices] = find_likeliest_classes(prediction)
        for index in range(0 if order is None else len(out)):
            values[index][indices] = out[index]
        return fallbacks

    is_direct = not request and find_direct_model(learner)
    parts = _split_rows(frame.height, _MIN_DIRECT_PART_ROWS if is_direct else _MIN_PART_ROWS)
    fallbacks = reduce(operator.add, map_queries(predict_part, parts, fit, queries))
    prediction = values[0] if classes is None else values[:count].T
    bounds = dict(zip(names, values[count:], strict=True))
    keys = pl.DataFrame([frame[name] for name in fit.recipe.roles.key_columns])
    outputs = build_output_frame(prediction, bounds, classes, likeliest)
    return concat_columns(keys, outputs), values, fallbacks


def _order_by_group(learner: Learner, group: Ints) -> Ints | None:
    """Return the order in which each group's model is loaded once, if they exceed the cache."""
    group_count = len(learner.groups)
    if learner.per_group and _MIN_SORTED_GROUP_COUNT <= group_count <= len(group) // 2:
        # NumPy has a radix sort for 16-bit keys, and neighboring groups fit in the cache together.
        keys = (group + 1) >> max(group_count.bit_length() - 16, 0)
        return argsort_indices(keys)
    return None


def _take_queries(fit: FitState, queries: QueryRows, indices: Ints) -> QueryRows:
    """Return rows of the result of `build_queries`."""
    assert queries.ticks is not None
    ticks, group = queries.ticks.take(indices), queries.group.take(indices)
    roles, index_series = fit.recipe.roles, pl.Series(indices.astype(np.uint32))
    # Each column costs a cache miss per row. A warning reads the keys of new groups.
    unused = {roles.time, *(roles.group if group.min() >= 0 else ())} - set(fit.recipe.features)
    names = [name for name in queries.frame.columns if name not in unused] or [roles.time]
    return replace(
        queries,
        frame=pl.DataFrame([queries.frame[name][index_series] for name in names]),
        group=group,
        available_row_count=queries.available_row_count[: len(indices)],
        lead=ticks - fit.learner.timeline.last_tick,
        ticks=ticks,
    )
