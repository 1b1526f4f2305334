"""Compute each chunk's starting state by training a shard of the groups on each worker."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import tee
from typing import Any, NamedTuple, cast

from upweight.base.executor import count_worker_threads, map_ordered, submit_task
from upweight.data.chunks import ChunkedTable, ChunkReader
from upweight.distributed.backtest.base import PartitionableBacktest, RunnerView
from upweight.distributed.group_shards import (
    GroupShard,
    ShardPredictions,
    SharedState,
    copy_shared_state,
    merge_shards,
    supports_group_shards,
    update_shared_state,
)
from upweight.distributed.tasks import Recipes

_MAX_SHARD_COUNT = 16  # every shard reads and transforms every row, so more would gain little


class _ShardState(NamedTuple):
    state: PartitionableBacktest
    predictions: list[list[ShardPredictions]]  # by runner, for each batch of the last chunk


def is_supported(runner: RunnerView) -> bool:
    return supports_group_shards(runner.learner.model) and not runner.recipe.affine_steps


def iterate_states(
    state: PartitionableBacktest,
    table: ChunkedTable,
    recipes: Iterator[Any],
    first_chunk: int,
    notes: list[str],
) -> Iterator[Any]:
    """Yield the state, or its future, at the start of each chunk from `first_chunk` on."""
    client = table.client
    shard_count = min(count_worker_threads(client), _MAX_SHARD_COUNT)
    notes.append(
        f"Workers learned the groups in {shard_count} shards, then predicted a chunk each."
    )
    shared_states = [copy_shared_state(runner.learner.model) for runner in state.runners]
    recipes, serial_recipes = tee(recipes)

    def submit_training() -> Iterator[list[Any]]:
        shards: list[Any] = [
            _create_shard(state, index, shard_count) for index in range(shard_count)
        ]
        for chunk_index in range(len(table) - 1):
            arguments = next(recipes), table[chunk_index]
            shards = [
                submit_task(client, _train_shard, shard, *arguments, index == 0)
                for index, shard in enumerate(shards)
            ]
            yield shards

    if first_chunk == 0:
        yield state
    submitted, consumed = tee(submit_training())
    tasks = ((shard,) for shards in submitted for shard in shards)
    predictions = map_ordered(client, _get_predictions, tasks, priority=3)
    previous_shards: list[Any] = []
    for chunk_index in range(1, len(table)):
        by_shard, shards = [next(predictions) for _ in range(shard_count)], next(consumed)
        if any(part.needs_copy for batches in by_shard[0] for part in batches):
            notes.append("After a null or a run of extreme values, training ran sequentially.")
            current: Any = state
            if previous_shards:
                current = submit_task(client, _merge_states, shared_states, *previous_shards)
            for index in range(chunk_index, len(table)):
                arguments = next(serial_recipes), table[index - 1]
                current = submit_task(client, _train_state, current, *arguments)
                if index >= first_chunk:
                    yield current
            return
        previous_shards = shards
        next(serial_recipes)
        for shared, batches in zip(shared_states, zip(*by_shard, strict=True), strict=True):
            if shared is not None:
                for parts in zip(*batches, strict=True):
                    update_shared_state(shared, parts)
        if chunk_index >= first_chunk:
            yield submit_task(client, _merge_states, shared_states, *shards, priority=1)


def _create_shard(state: PartitionableBacktest, index: int, shard_count: int) -> _ShardState:
    learners = [
        replace(
            runner.learner, model=GroupShard.from_model(runner.learner.model, index, shard_count)
        )
        for runner in state.runners
    ]
    return _ShardState(state.with_learners(learners), [])


def _train_shard(
    shard: _ShardState, recipes: Recipes, reader: ChunkReader, is_first: bool
) -> _ShardState:
    """Only the first shard tracks what all groups share."""
    state = deepcopy(shard.state)
    state.train_frame(recipes, reader.read(), updates_baselines=is_first)
    return _ShardState(state, [model.pop_predictions() for model in _get_models(state)])


def _train_state(
    state: PartitionableBacktest, recipes: Recipes, reader: ChunkReader
) -> PartitionableBacktest:
    state = deepcopy(state)
    state.train_frame(recipes, reader.read(), updates_baselines=True)
    return state


def _get_predictions(shard: _ShardState) -> list[list[ShardPredictions]]:
    return shard.predictions


def _merge_states(
    shared_states: Sequence[SharedState | None], *shards: _ShardState
) -> PartitionableBacktest:
    first = shards[0].state
    models_by_runner = zip(*(_get_models(shard.state) for shard in shards), strict=True)
    learners = [
        replace(runner.learner, model=merge_shards(models, shared))
        for runner, models, shared in zip(
            first.runners, models_by_runner, shared_states, strict=True
        )
    ]
    return first.with_learners(learners)


def _get_models(state: PartitionableBacktest) -> list[GroupShard]:
    return [cast(GroupShard, runner.learner.model) for runner in state.runners]
