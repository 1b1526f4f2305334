"""The protocol for a set of experts that an `Ensemble` aggregates."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar, NamedTuple, Protocol

from upweight.online.base import QueryBatch, TrainingBatch
from upweight.online.blocks import ExpertBlock

type FillBlock = Callable[[ExpertBlock, int], None]


class ExpertInfo(NamedTuple):
    """One expert, as `Fit.experts` lists it."""

    kind: str
    half_life: float  # in sampling intervals
    is_baseline: bool = False  # has all the weight until other experts show a significant gain


class BlockWriter(NamedTuple):
    """The callbacks that run an expert set over one batch.

    Per-batch state belongs in these closures, so that predicting never mutates the expert set.

    Attributes
    ----------
    fill_block
        Called as `fill_block(block, first_column)` for each block, in time order. It writes the
        set's columns, starting at `first_column`, and trains on the block's timestamps. An expert
        without a prediction for a row writes the baseline's. NaN in column 0 of a block excludes
        the row from aggregation. It may run on any thread, before earlier blocks are aggregated.
    boundaries
        Timestamp counts at which a block must end, before the queries that may use them all.
    finish_batch
        Called after the last block.
    parts
        If any, callbacks that together do the work of `fill_block`. They share no mutable state, so
        each may run on its own thread, and be some blocks ahead of the others.
    """

    fill_block: FillBlock
    boundaries: Collection[int] = ()
    finish_batch: Callable[[], None] | None = None
    parts: Sequence[FillBlock] = ()


class ExpertSet[Source](Protocol):
    """Experts that are trained together. `Source` is their input besides the rows themselves."""

    uses_second_moments_only: ClassVar[bool] = False  # as in `Capabilities`

    @property
    @abstractmethod
    def expert_count(self) -> int:
        """The number of experts, a multiple of `VECTOR_WIDTH`."""

    @abstractmethod
    def describe_experts(self) -> list[ExpertInfo]:
        """Return a description of each expert, in column order."""

    @abstractmethod
    def prepare_batch(
        self, batch: TrainingBatch, queries: QueryBatch, source: Source
    ) -> BlockWriter:
        """Grow the state to fit `batch`, and return the callbacks that process it.

        Parameters
        ----------
        batch
            The next training rows. An empty batch must leave the set unchanged.
        queries
            The rows to predict.
        source
            For a registered expert set, the base model's `BatchOutput` for the same arguments.

        Returns
        -------
        BlockWriter
        """
