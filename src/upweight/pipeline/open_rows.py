"""Checkpoint and replay, so that rows that arrive late train a model as if they had been on time.

Groups may report in separate updates, and some may be several timestamps behind. The result is the
same as if they had been on time, for every workflow, and across `save` and `load`. The fit keeps a
checkpoint from before the first timestamp that a known group has yet to report, and the rows since.
A late row rewinds the fit to the checkpoint, and those rows are replayed in time order. A fit whose
groups lag therefore holds its state twice.

A timestamp stays open to late rows for 32 timestamps, 2,000 rows or twice the longest delay so far,
whichever reaches furthest back, but for at most 1,000,000 rows. The same holds for the labels of
[`label_time=`][upweight.data.label_times]. An older row, such as the history of a new group, is
merged into the present state with the weight of its age. That is exact for least squares with an
explicit decay, and an approximation under `"auto"`: fit again after a large backfill.

A forecaster replays nothing. Each series' own smoothing is exact, and only what the series share
depends a little on the order of their reports.
"""

from collections import deque
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.base.stored import stored
from upweight.data.roles import GroupIndex
from upweight.pipeline.dataset import TrainingRows
from upweight.pipeline.learner import Learner
from upweight.pipeline.model_factory import ModelRequirements
from upweight.pipeline.spec import WorkflowSpec
from upweight.steps.recipe import Recipe

# How far back timestamps stay open: the furthest of the first three, but within the last.
OPEN_TIME_COUNT, OPEN_ROW_COUNT, LATENESS_FACTOR, MAX_OPEN_ROWS = 32, 2_000, 2.0, 1_000_000
_MAX_PARTS = 64


@stored
@dataclass(frozen=True)
class Watermark:
    """Which timestamps may still receive rows."""

    complete_tick: float  # every known group has reported up to this tick
    max_lateness: float  # the longest delay of any row so far, in ticks

    def count_closed_rows(self, ticks: Floats) -> int:
        """Return how many of the sorted `ticks`, which end with the latest, are closed."""
        row_count = len(ticks)
        if ticks[-1] <= self.complete_tick:
            return row_count
        recent = ticks[-MAX_OPEN_ROWS:]
        first_tick = min(
            recent[find_run_offsets(recent)[:-1][-OPEN_TIME_COUNT:][0]],
            recent[-OPEN_ROW_COUNT:][0],
            recent[-1] - LATENESS_FACTOR * self.max_lateness,
        )
        excess_tick = ticks[-MAX_OPEN_ROWS - 1] if row_count > MAX_OPEN_ROWS else -np.inf
        closed_count = np.searchsorted(ticks, max(self.complete_tick, excess_tick), side="right")
        return int(max(closed_count, np.searchsorted(ticks, first_tick)))


@stored
@dataclass(frozen=True)
class OpenRows:
    """A checkpoint, and every row that the fit has trained on since. Neither is ever modified."""

    checkpoint: Learner | None  # None stands for an untrained learner
    parts: tuple[TrainingRows, ...]
    watermark: Watermark
    max_row_count: int  # beyond it, the checkpoint moves past the rows that have closed

    def merge_rows(self, *new_parts: TrainingRows) -> TrainingRows:
        """Return the open rows and `new_parts` in time order."""
        for part in self.parts:
            part.check_unchanged()
        rows = TrainingRows.concatenate(_align_dtypes([*self.parts, *new_parts]))
        is_sorted = (rows.ticks[1:] >= rows.ticks[:-1]).all()
        return rows if is_sorted else rows[np.argsort(rows.ticks, kind="stable")]


@dataclass(frozen=True)
class ReplayTrainer:
    """Trains `learner` in place, and maintains its `OpenRows`."""

    spec: WorkflowSpec
    recipe: Recipe
    learner: Learner
    report_progress: Callable[[float], None] = lambda fraction: None

    def train_rows(
        self,
        open_rows: OpenRows | None,
        rows: TrainingRows,
        group: Ints,
        watermark: Watermark,
        previous: Learner | None,
        group_count: int,
    ) -> OpenRows | None:
        """Train on `rows`, after a rewind if some belong among `open_rows`.

        Parameters
        ----------
        open_rows
            The result of the previous call.
        rows, group
            The new rows, and their indices from `register_groups`. A rewind changes the indices.
        watermark
            As it is after `rows`.
        previous
            An unchanging equal of `learner`, if there is one. It saves a copy.
        group_count
            The number of groups before those of `rows` were registered.

        Returns
        -------
        OpenRows or None
            None if no timestamp is open.
        """
        learner, last_tick = self.learner, self.learner.timeline.last_tick
        if open_rows and rows.ticks[0] <= last_tick:
            if rows.frame.schema != open_rows.parts[0].frame.schema:
                self._train(rows, group)  # rejects changed dtypes, before they are aligned
            rows, previous = open_rows.merge_rows(rows), open_rows.checkpoint
            vars(learner).update(vars(self._copy_checkpoint(previous, rows)))
            group_count, open_rows = len(learner.groups), None
            group = learner.register_groups(rows)
        closed_count = watermark.count_closed_rows(rows.ticks)
        if closed_count == len(rows):
            self._train(rows, group)
            return None
        if learner.deferred_rows:  # it retains every row, so a checkpoint can wait
            self._train(rows, group)
            return OpenRows(
                None, tuple(part for part, _ in learner.deferred_rows.parts), watermark, 0
            )
        if open_rows and not closed_count and watermark.complete_tick < last_tick:
            self._train(rows, group)
            parts = (*open_rows.parts, _copy_rows(rows))
            return self.advance_checkpoint(replace(open_rows, parts=parts, watermark=watermark))
        if closed_count:
            self._train(rows[:closed_count], group[:closed_count], closed_count / len(rows))
        is_trained = not np.isnan(learner.timeline.last_tick)
        if is_trained and (closed_count or previous is None):
            previous = deepcopy(learner)
            group_count = max(group_count, int(group[:closed_count].max(initial=-1)) + 1)
            previous.groups = GroupIndex(learner.groups.keys[:group_count])
        self._train(rows[closed_count:], group[closed_count:], 1 - closed_count / len(rows))
        return _create_open_rows(previous, rows[closed_count:], watermark)

    def advance_checkpoint(self, open_rows: OpenRows) -> OpenRows:
        """Drop the closed rows once the rows have doubled, so that each is replayed only once."""
        if sum(map(len, open_rows.parts)) <= open_rows.max_row_count:
            is_fragmented = len(open_rows.parts) > _MAX_PARTS
            return (
                replace(open_rows, parts=(open_rows.merge_rows(),)) if is_fragmented else open_rows
            )
        rows, checkpoint = open_rows.merge_rows(), open_rows.checkpoint
        if closed := rows[: open_rows.watermark.count_closed_rows(rows.ticks)]:
            checkpoint = self._copy_checkpoint(checkpoint, rows)
            deque(checkpoint.train(closed, checkpoint.register_groups(closed)), maxlen=0)
        return _create_open_rows(checkpoint, rows[len(closed) :], open_rows.watermark)

    def _copy_checkpoint(self, checkpoint: Learner | None, rows: TrainingRows) -> Learner:
        target = self.learner.target
        if checkpoint is None:
            return Learner.from_spec(self.spec, self.recipe, target, rows[:0], ModelRequirements())
        return replace(deepcopy(checkpoint), target=target)

    def _train(self, rows: TrainingRows, group: Ints, fraction: float = 1.0) -> None:
        for result in self.learner.train(rows, group):
            self.report_progress(fraction * result.training_row_count / len(rows))


def _create_open_rows(
    checkpoint: Learner | None, rows: TrainingRows, watermark: Watermark
) -> OpenRows:
    return OpenRows(checkpoint, (_copy_rows(rows),), watermark, 2 * max(len(rows), OPEN_ROW_COUNT))


def _copy_rows(rows: TrainingRows) -> TrainingRows:
    """A slice would retain the user's whole table, and change if they overwrite its array."""
    return rows[np.arange(len(rows))]


def _align_dtypes(parts: Sequence[TrainingRows]) -> Sequence[TrainingRows]:
    """Give a common dtype to the columns of text or datetimes that differ among `parts`."""
    schemas = [part.frame.schema for part in parts]
    dtypes: dict[str, pl.DataType] = {}
    for name in schemas[0]:
        if len(distinct := {schema[name] for schema in schemas if name in schema}) > 1:
            if any(isinstance(dtype, pl.Enum | pl.Categorical) for dtype in distinct):
                dtypes[name] = pl.String()
            elif zones := [dtype.time_zone for dtype in distinct if isinstance(dtype, pl.Datetime)]:
                dtypes[name] = pl.Datetime("us", zones[0])
    if not dtypes:
        return parts
    return [
        part.with_frame(part.frame.cast({n: dtypes[n] for n in dtypes if n in part.frame}))
        for part in parts
    ]
