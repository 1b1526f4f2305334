"""Task graphs that distributed fits and backtests both use."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import polars as pl

from upweight.base.executor import map_ordered, split_into_tasks, submit_task
from upweight.data.chunks import ChunkedTable, ChunkReader, annotate_chunk_errors
from upweight.online.base import OnlineModel
from upweight.steps.history import HistoryStep
from upweight.steps.recipe import Recipe

type Recipes = Sequence[Recipe]  # one per workflow, with the history that precedes a chunk
_MAX_CHUNKS_PER_TASK = 8


def get_model_unsupported_reason(model: OnlineModel) -> str | None:
    """Return why the training of `model` cannot be split among workers, or None if it can."""
    capabilities = model.capabilities
    if capabilities.uses_second_moments_only:
        return None
    if capabilities.retains_rows:
        return "the model trains on its retained rows, so they can take only whole retrainings"
    return "each step of the model depends on the one before, as in logistic regression"


def format_unsupported_warning(reason: str) -> str:
    return f"The workers could not share the training: {reason}."


def advance_recipes(recipes: Recipes, frame: pl.DataFrame) -> Recipes:
    return [recipe.update_tail(frame) for recipe in recipes]


def iterate_recipes(chunks: ChunkedTable, recipes: Recipes) -> Iterator[Any]:
    """Yield the recipes at each chunk's start. With history steps, they are a chain of futures."""
    has_history = any(isinstance(stage.step, HistoryStep) for r in recipes for stage in r.stages)
    for index in range(len(chunks)):
        yield recipes
        if has_history:
            recipes = submit_task(chunks.client, _read_history, recipes, chunks[index], priority=4)


def map_leading_chunks[Result](
    chunks: ChunkedTable,
    recipes: Iterator[Any],
    function: Callable[[Recipes, pl.DataFrame], Result],
) -> Iterator[Result]:
    """Yield `function(recipes, frame)` for every chunk but the last, several chunks per task."""

    def create_task(indices: range) -> tuple[Any, ...]:
        first_recipes, *_ = islice(recipes, len(indices))
        return function, first_recipes, [chunks[index] for index in indices]

    index_ranges = split_into_tasks(chunks.client, range(len(chunks) - 1), _MAX_CHUNKS_PER_TASK)
    tasks = map(create_task, index_ranges)
    return chain.from_iterable(map_ordered(chunks.client, _map_chunks, tasks, priority=3))


def _read_history(recipes: Recipes, reader: ChunkReader) -> Recipes:
    return advance_recipes(recipes, reader.read())


def _map_chunks[Result](
    function: Callable[[Recipes, pl.DataFrame], Result],
    recipes: Recipes,
    readers: list[ChunkReader],
) -> list[Result]:
    results = []
    for reader in readers:
        frame = reader.read()
        with annotate_chunk_errors(frame[reader.time]):
            results.append(function(recipes, frame))
        recipes = advance_recipes(recipes, frame)
    return results
