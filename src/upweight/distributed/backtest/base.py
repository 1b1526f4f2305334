"""What the cluster needs from a backtest's state."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import polars as pl

from upweight.base.arrays import Floats
from upweight.data.outputs import QuantileRequest
from upweight.data.target import Target
from upweight.distributed.tasks import Recipes
from upweight.pipeline.dataset import TrainingChunk
from upweight.pipeline.learner import Learner
from upweight.pipeline.residual_log import ResidualLog
from upweight.pipeline.spec import WorkflowSpec
from upweight.steps.recipe import Recipe


class LabelMeans(NamedTuple):
    """One entry per group and timestamp of a chunk, in time order."""

    keys: pl.DataFrame  # the time, then the group columns
    ticks: Floats
    means: Floats
    counts: Floats


class RunnerView(Protocol):
    """The read-only part of one workflow's runner."""

    @property
    def workflow(self) -> WorkflowSpec: ...
    @property
    def recipe(self) -> Recipe: ...
    @property
    def target(self) -> Target: ...
    @property
    def learner(self) -> Learner: ...
    @property
    def request(self) -> QuantileRequest: ...


class PartitionableBacktest(Protocol):
    """A backtest's state between two chunks. Sequences have one entry per runner."""

    reference_index: int  # the runner whose groups and labels the baselines use

    @property
    def runners(self) -> Sequence[RunnerView]: ...

    def with_learners(self, learners: Sequence[Learner]) -> Self:
        """Substitute the learners.

        Parameters
        ----------
        learners : the new learners.

        Returns
        -------
        A shallow copy. This state is unchanged.
        """

    def find_final_cutoffs(self, times: pl.Series, ticks: Floats) -> list[float]:
        """Look ahead at a chunk, without changing the state.

        Parameters
        ----------
        times, ticks : the chunk's sorted time column.

        Returns
        -------
        The latest tick of that chunk whose label is known at its last origin.
        """

    def train_frame(
        self,
        recipes: Recipes,
        frame: pl.DataFrame,
        residual_logs: Sequence[ResidualLog] | None = None,
        updates_baselines: bool = True,
    ) -> None:
        """Advance over a chunk without predicting.

        Parameters
        ----------
        recipes, frame : the recipes at the chunk's start, and its rows.
        residual_logs : these receive the prequential residuals, in place of the calibrators.
        updates_baselines : whether the baselines' state advances too.
        """

    def train_compressed(self, labels: LabelMeans, chunks: Sequence[TrainingChunk]) -> None:
        """Advance over a chunk, given only rows with the same moments.

        Parameters
        ----------
        labels : the labels for the baselines.
        chunks : the compressed training rows.
        """
