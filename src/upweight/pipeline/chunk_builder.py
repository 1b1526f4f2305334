"""Validate the frames of a fit or an update, and convert them to training chunks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from upweight.data.chunks import ChunkedTable, annotate_chunk_errors
from upweight.data.frames import Frame
from upweight.data.target import Target
from upweight.pipeline.dataset import SortedTable, TrainingChunk
from upweight.pipeline.fit_state import FitState
from upweight.pipeline.learner import Learner
from upweight.pipeline.spec import WorkflowSpec
from upweight.pipeline.validation import UpdateGuard, check_time_gaps
from upweight.steps.recipe import Recipe


@dataclass(frozen=True)
class ChunkBuilder:
    """The checks of one call to `fit` or `update`. It holds no model, so it is cheap to send."""

    spec: WorkflowSpec  # with explicit features, so that extra columns are ignored
    checks_gaps: bool  # False for a fit, whose times are checked before its first chunk
    guard: UpdateGuard | None = None  # None for a fit

    @classmethod
    def for_fit(cls, state: FitState) -> Self:
        return cls(replace(state.workflow, features=state.recipe.base_features), False)

    @classmethod
    def for_update(cls, state: FitState, allow_gap: bool, same_time: bool) -> Self:
        roles, groups = state.recipe.roles, state.learner.groups
        # Steps that read earlier rows keep only their tail, so they cannot take a late label.
        arrivals = state.last_arrival_ticks if state.recipe.tail is None else None
        guard = UpdateGuard(
            roles, groups, state.last_label_ticks, state.time_dtype, same_time, arrivals
        )
        return cls(
            replace(state.workflow, features=state.recipe.base_features), not allow_gap, guard
        )

    def read_table(
        self, frame: Frame, recipe: Recipe, target: Target
    ) -> tuple[SortedTable, Target]:
        """Return `frame` validated and sorted, and `target` with any classes an update adds."""
        table = SortedTable.from_frame(self.spec, frame, recipe.time_axis)
        if self.guard:
            target = target.add_classes(table.frame[target.name], table.ticks)
            self.guard.check_table(table, target)
        return table, target

    def build_chunk(self, frame: Frame, recipe: Recipe, learner: Learner) -> TrainingChunk:
        """Return `frame` as the next chunk for `learner`, which has trained on all earlier ones."""
        table, target = self.read_table(frame, recipe, learner.target)
        if self.checks_gaps:
            check_time_gaps(table, target.name, learner.timeline, is_update=True)
        chunk = TrainingChunk.from_table(recipe, target, table).with_input_ranges(recipe, table)
        return replace(chunk, next_recipe=recipe.update_tail(table.frame))

    def iterate_chunks(self, state: FitState, table: ChunkedTable) -> Iterator[TrainingChunk]:
        """Read and build each chunk of `table` in this process."""
        recipe = state.recipe
        for frame in table:
            with annotate_chunk_errors(frame[self.spec.time]):
                chunk = self.build_chunk(frame, recipe, state.learner)
            recipe = chunk.next_recipe or recipe
            yield chunk
