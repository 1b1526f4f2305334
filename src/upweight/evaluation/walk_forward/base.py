"""The interface between a backtest and the runner of one workflow."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

from upweight.base.arrays import Ints
from upweight.base.errors import format_count
from upweight.data.outputs import QuantileRequest
from upweight.data.target import Target
from upweight.evaluation.walk_forward.origins import Origins
from upweight.online.expert_losses import HalfLifeLosses
from upweight.pipeline.dataset import SortedTable, TrainingChunk, find_leaking_columns
from upweight.pipeline.fallbacks import FallbackCounts
from upweight.pipeline.predictions import Predictions
from upweight.steps.recipe import Recipe, RecipeOutput
from upweight.workflow.workflow import Workflow


@dataclass(frozen=True)
class BacktestChunk:
    """Consecutive whole timestamps, as one workflow reads them. A frame is a single chunk."""

    recipe: Recipe
    target: Target
    table: SortedTable
    origins: Origins

    @cached_property
    def training(self) -> TrainingChunk:
        return TrainingChunk.from_table(self.recipe, self.target, self.table, self._features)

    @cached_property
    def leaking_columns(self) -> tuple[str, ...]:
        return find_leaking_columns(self.training.rows.frame, self.recipe)

    @cached_property
    def queries(self) -> RecipeOutput:
        """The features of every row, as they could be built at its origin."""
        table, origins = self.table, self.origins
        if not (origins.is_sparse and self.recipe.stages):
            return self._features
        ticks = np.append(
            table.ticks[: origins.first_row], origins.broadcast_to_rows(origins.ticks)
        )
        return self.recipe.transform(table.frame, ticks, horizon=True)

    @cached_property
    def _features(self) -> RecipeOutput:
        return self.recipe.transform(self.table.frame)


class RunTotals(NamedTuple):
    """One model's counts and losses, which add up over chunks."""

    fallbacks: FallbackCounts
    losses: HalfLifeLosses | None = None

    def merge(self, later: Self) -> Self:
        losses = later.losses or self.losses
        if self.losses and later.losses:
            # The later half-lives are kept, since the sampling interval can still change.
            losses = replace(
                later.losses,
                row_count=self.losses.row_count + later.losses.row_count,
                squared_error=self.losses.squared_error + later.losses.squared_error,
                log_loss=self.losses.log_loss + later.losses.log_loss,
            )
        return type(self)(self.fallbacks + later.fallbacks, losses)


class RunnerOutput(NamedTuple):
    predictions: Predictions
    totals: RunTotals
    group: Ints | None = None  # the group index of every row, if training produced them all


class Runner(Protocol):
    """Walks one workflow forward. Its state is what it has learned from earlier chunks."""

    workflow: Workflow
    recipe: Recipe
    target: Target
    request: QuantileRequest

    def process_chunk(self, chunk: BacktestChunk) -> RunnerOutput:
        """Predict a chunk's rows from `start` on, each from the labels known at its origin.

        Parameters
        ----------
        chunk : the next chunk in time order.

        Returns
        -------
        The predictions and their totals.

        Raises
        ------
        DataError
            If the first origin has no label to learn from.
        """

    def finish_run(self, last_chunk: BacktestChunk) -> tuple[list[str], tuple[str, ...]]:
        """Run the checks that need the final state.

        Parameters
        ----------
        last_chunk : the last chunk that has training rows.

        Returns
        -------
        Notes for the verdict, and the leaking columns.
        """


def format_exclusion_notes(excluded_counts: Mapping[str, int]) -> list[str]:
    return [
        f"Training left out {format_count(count, 'row')} with {reason}."
        for reason, count in excluded_counts.items()
        if count
    ]


def format_fallback_notes(fallbacks: FallbackCounts) -> list[str]:
    """Omit the rows with too little history: the verdict counts those among the unscored."""
    return list(replace(fallbacks, short_history_count=0).format_warnings())
