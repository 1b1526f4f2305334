"""Schedule the passes of a backtest on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import chain, islice, tee
from typing import Any, NamedTuple

import polars as pl

from upweight.base.executor import (
    count_worker_threads,
    map_ordered,
    resolve_future,
    split_into_tasks,
)
from upweight.conformal.base import Calibrator
from upweight.data.chunks import ChunkedTable, ChunkReader
from upweight.distributed.backtest import by_group, by_time
from upweight.distributed.backtest.base import PartitionableBacktest
from upweight.distributed.moment_compression import get_compression_unsupported_reason
from upweight.distributed.tasks import (
    Recipes,
    advance_recipes,
    get_model_unsupported_reason,
    iterate_recipes,
)
from upweight.pipeline.residual_log import ResidualLog

MIN_THREAD_COUNT = 4  # by group, intervals or a log link cost about three times one local pass
_MAX_CHUNKS_PER_TASK = 4

type Calibrators = Sequence[Calibrator | None]
type ChunkFunction[State, Output] = Callable[[State, Recipes, pl.DataFrame, int], Output]


class _ChunkStart(NamedTuple):
    state: Any  # without calibrators; it and the recipes may be futures
    recipes: Any
    calibrators: Calibrators


def get_unsupported_reason(state: PartitionableBacktest, table: ChunkedTable) -> str | None:
    """Return why the cluster cannot share this backtest's training, or None if it can."""
    is_by_group = _is_by_group(state)
    is_small = count_worker_threads(table.client) < MIN_THREAD_COUNT
    for runner in state.runners:
        reason = None if is_by_group else get_model_unsupported_reason(runner.learner.model)
        if reason := reason or table.unsupported_reason:
            return reason
        if runner.workflow.label_time:
            return "labels that arrive out of order are replayed at each origin"
        if not is_by_group:
            workflow, recipe = runner.workflow, runner.recipe
            if reason := get_compression_unsupported_reason(workflow, recipe, table.last_chunk):
                return reason
        elif is_small and (runner.request or not runner.target.family.is_quadratic):
            job = "intervals" if runner.request else "log-link families"
            return f"by group, {job} need {MIN_THREAD_COUNT} or more worker threads to gain time"
    return None


class ClusterBacktest[State: PartitionableBacktest]:
    """Processes the chunks from `first_chunk` on, except the last, which is left to the caller.

    Parameters
    ----------
    state : the initial state, which is consumed.
    table : the chunks and the client.
    first_chunk : the index of the first chunk with a row to predict.
    notes : a description of the partitioning is appended to it.
    """

    def __init__(
        self, state: State, table: ChunkedTable, first_chunk: int, notes: list[str]
    ) -> None:
        self._table, self._first_chunk, is_by_group = table, first_chunk, _is_by_group(state)
        self._max_chunks_per_task = 1 if is_by_group else _MAX_CHUNKS_PER_TASK
        # Calibrators need every residual in order, but do not affect predictions: a later pass
        # trains them.
        calibrators = [runner.learner.calibrator for runner in state.runners]
        state = _with_calibrators(state, [None] * len(calibrators))
        first_state = 0 if any(calibrators) else first_chunk
        for_states, for_tasks = tee(iterate_recipes(table, [each.recipe for each in state.runners]))
        iterate_states = by_group.iterate_states if is_by_group else by_time.iterate_states
        states = iterate_states(state, table, for_states, first_state, notes)
        pairs = zip(states, islice(for_tasks, first_state, None), strict=True)
        self._starts: Iterator[_ChunkStart] = (_ChunkStart(*pair, calibrators) for pair in pairs)
        if any(calibrators):
            calibrated = _train_calibrators(self._starts, calibrators, table)
            self._starts = islice(calibrated, first_chunk, None)

    def map_chunks[Output](self, function: ChunkFunction[State, Output]) -> Iterator[Output]:
        """Yield `function(state, recipes, frame, index)` for each chunk, in order."""
        table, indices = self._table, range(self._first_chunk, len(self._table) - 1)

        def iterate_tasks() -> Iterator[tuple[Any, ...]]:
            for task in split_into_tasks(
                table.client, indices, self._max_chunks_per_task, taper=True
            ):
                yield function, *next(self._starts), {index: table[index] for index in task}
                for _ in task[1:]:
                    next(self._starts)

        outputs = map_ordered(table.client, _process_chunks, iterate_tasks(), priority=1)
        return chain.from_iterable(outputs)

    def get_final_state(self) -> tuple[State, Recipes]:
        """Return the state and recipes at the start of the last chunk, after `map_chunks`."""
        state, recipes, calibrators = next(self._starts)
        state = _with_calibrators(resolve_future(state), calibrators)
        return deepcopy(state), resolve_future(recipes)


def _is_by_group(state: PartitionableBacktest) -> bool:
    return all(map(by_group.is_supported, state.runners))


def _with_calibrators[State: PartitionableBacktest](
    state: State, calibrators: Calibrators
) -> State:
    pairs = zip(state.runners, calibrators, strict=True)
    return state.with_learners([replace(runner.learner, calibrator=each) for runner, each in pairs])


def _train_calibrators(
    starts: Iterator[_ChunkStart], calibrators: Calibrators, table: ChunkedTable
) -> Iterator[_ChunkStart]:
    """Yield each start once `calibrators` have seen the residuals of all earlier chunks."""
    submitted, consumed = tee(starts)
    tasks = ((*next(submitted)[:2], table[index]) for index in range(len(table) - 1))
    for logs in map_ordered(table.client, _compute_residuals, tasks, priority=2):
        yield next(consumed)
        for log, calibrator in zip(logs, calibrators, strict=True):
            if calibrator is not None:
                log.replay(calibrator)
    yield next(consumed)


# A task copies its state: it may run twice, and deserialized arrays are read-only.


def _compute_residuals(
    state: PartitionableBacktest, recipes: Recipes, reader: ChunkReader
) -> list[ResidualLog]:
    logs = [ResidualLog() for _ in recipes]
    deepcopy(state).train_frame(recipes, reader.read(), logs, updates_baselines=False)
    return logs


def _process_chunks[State: PartitionableBacktest, Output](
    function: ChunkFunction[State, Output],
    state: State,
    recipes: Recipes,
    calibrators: Calibrators,
    readers: dict[int, ChunkReader],
) -> list[Output]:
    state, outputs = deepcopy(_with_calibrators(state, calibrators)), []
    for index, reader in readers.items():
        frame = reader.read()
        outputs.append(function(state, recipes, frame, index))
        recipes = advance_recipes(recipes, frame)
    return outputs
