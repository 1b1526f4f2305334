"""Runs the linear kernel on one batch, with a task per half-life block and shard of groups."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from upweight.base.parallel import get_thread_count, map_parallel
from upweight.ensemble.expert_set import FillBlock
from upweight.experts.linear.irls import ReplaySchedule
from upweight.experts.linear.state import (
    SHARD_SHIFT,
    KernelOutput,
    KernelQueries,
    KernelRows,
    KernelScratch,
    KernelSettings,
    KernelState,
)
from upweight.numerics.simd import VECTOR_WIDTH
from upweight.online.blocks import BlockRange, ExpertBlock
from upweight.online.snapshots import SnapshotRing
from upweight.online.timeline import BatchTimes

MIN_PARALLEL_SIZE = 300_000  # in multiply-adds, approximately
_MIN_WIDE_FEATURES, _BLOCK_SIZE = 16, 1_000_000  # the size is in multiply-adds
_NO_OUTPUT = np.empty((0, 0, 0))


class Kernels(NamedTuple):
    """The kernels of one kind of model, with their family already bound."""

    run_block: Callable[..., None]  # as `run_linear_kernel`
    run_newton_step: Callable[..., None]
    output_count: int = 1  # the sets of coefficients per pooled model or group


class KernelTask(NamedTuple):
    """The kernel arguments of one half-life block and one shard of its models."""

    settings: KernelSettings
    state: KernelState
    ring: SnapshotRing
    scratch: KernelScratch
    first_vector: int  # of the block's experts, among those of the set


def count_shards(model_count: int, block_count: int) -> int:
    """Return a power of two that gives every thread a task, if there are enough models."""
    count = min(-(-get_thread_count() // block_count), model_count >> SHARD_SHIFT)
    return 1 << max(count - 1, 0).bit_length()


@dataclass(frozen=True)
class KernelRunner:
    """The per-batch state of `LinearExperts`."""

    kernels: Kernels
    rows: KernelRows
    times: BatchTimes
    queries: KernelQueries
    tasks: list[KernelTask]
    replay_schedule: ReplaySchedule | None

    def fill_block(self, block: ExpertBlock, first_column: int) -> None:
        """Write the experts' columns of `block`, and learn from its times."""
        row_count, query_count = len(block.prequential_predictions), len(block.query_predictions)
        fill_task = partial(self._fill_task, block=block, first_column=first_column)
        map_parallel(fill_task, self.tasks, self._is_large(row_count, query_count))

    def split_tasks(self) -> list[FillBlock]:
        """Return the independent parts of `fill_block`, or none if the batch is small."""
        is_large = self._is_large(len(self.rows.y), len(self.queries.model_index))
        return [partial(self._fill_task, task) for task in self.tasks if is_large]

    def find_boundaries(self) -> list[int]:
        """Return the time counts of replays, and those that shorten the blocks of a wide model.

        Threads exchange tasks only between blocks, so long blocks would leave some threads idle.
        """
        boundaries = list(self.replay_schedule.replays) if self.replay_schedule else []
        time_count, feature_count = len(self.rows.times), len(self.rows.x)
        if len(self.tasks) > 1 and feature_count >= _MIN_WIDE_FEATURES:
            step = max(_BLOCK_SIZE // (feature_count + 10) ** 2, time_count // 16, 1)
            boundaries += range(step, time_count, step)
        return boundaries

    def solve_pending(self) -> None:
        """Solve each stale model by querying it, so that later predictions never write state."""
        settings, state, _, _, last_vector = self.tasks[-1]
        output_count = self.kernels.output_count
        stale_models = np.flatnonzero(state.counters["is_live_stale"][::output_count])
        query_count, time_count = len(stale_models), len(self.rows.times)
        queries = KernelQueries(
            x=np.zeros((len(self.rows.x), query_count)),
            model_index=stale_models,
            available_row_count=np.full(query_count, len(self.rows.y)),
            projection_version=np.full(query_count, len(self.rows.projections) - 1),
        )
        expert_count = (last_vector + len(settings.shrinkages)) * VECTOR_WIDTH
        out = KernelOutput(
            _NO_OUTPUT, np.empty((query_count * output_count, expert_count)), _NO_OUTPUT, 0
        )
        run_task = partial(self._run_task, queries, (time_count, time_count, 0, query_count), out)
        map_parallel(run_task, self.tasks, self._is_large(0, query_count * output_count))

    def _is_large(self, row_count: int, query_count: int) -> bool:
        width = len(self.rows.x) + 10
        return (row_count * width + query_count) * width > MIN_PARALLEL_SIZE

    def _fill_task(self, task: KernelTask, block: ExpertBlock, first_column: int) -> None:
        out = KernelOutput(
            block.prequential_predictions,
            block.query_predictions,
            _NO_OUTPUT if block.coefficients is None else block.coefficients,
            first_column // VECTOR_WIDTH,
        )
        self._run_task(self.queries, block.block_range, out, task)

    def _run_task(
        self, queries: KernelQueries, block_range: BlockRange, out: KernelOutput, task: KernelTask
    ) -> None:
        settings, state, ring, scratch, first_vector = task
        out = out._replace(first_vector=out.first_vector + first_vector)
        self.kernels.run_block(
            settings,
            state,
            ring,
            self.rows,
            self.times,
            queries,
            block_range,
            out,
            scratch,
        )
        first_time, stop_time, _, _ = block_range
        if self.replay_schedule and stop_time > first_time:
            self.replay_schedule.run_if_due(
                stop_time, self.kernels.run_newton_step, settings, state, self.rows, scratch
            )
