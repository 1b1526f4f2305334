"""The runner for steps whose learned state is constant over long runs of origins."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache

from upweight.data.outputs import QuantileRequest
from upweight.data.target import Target
from upweight.evaluation.walk_forward.base import BacktestChunk, Runner, RunnerOutput
from upweight.evaluation.walk_forward.runner import WalkForwardRunner
from upweight.steps.recipe import Recipe
from upweight.workflow.workflow import Workflow


@dataclass
class PiecewiseRunner(Runner):
    """Runs one online pass for each distinct state, and keeps the rows of that state's origins.

    It needs the whole table as its only chunk.
    """

    workflow: Workflow
    recipe: Recipe
    target: Target
    request: QuantileRequest
    last_run: tuple[WalkForwardRunner, BacktestChunk] | None = None

    def process_chunk(self, chunk: BacktestChunk) -> RunnerOutput:
        table, origins = chunk.table, chunk.origins
        known_counts = origins.count_known_rows(table.ticks)

        @cache
        def learn_recipe(origin: int) -> Recipe:
            frame = table.hide_labels(self.workflow.target, origins.arrival_cutoffs[origin])
            return self.recipe.learn(frame[: int(known_counts[origin])])

        origin, indices, earlier = 0, range(len(known_counts)), None
        while origin < len(indices):
            piece = replace(chunk, recipe=learn_recipe(origin))
            runner = WalkForwardRunner.from_first_chunk(self.workflow, piece, self.request)
            output = runner.process_chunk(piece)
            if earlier is not None:
                rows, current = slice(origins.offsets[origin]), output.predictions
                current.prediction[rows] = earlier.prediction[rows]
                current.undecayed[rows] = earlier.undecayed[rows]
                for name, bounds in current.bounds.items():
                    bounds[rows] = earlier.bounds[name][rows]
            earlier, self.last_run, state = (
                output.predictions,
                (runner, piece),
                _get_state(piece.recipe),
            )
            origin = bisect_left(
                indices, True, origin + 1, key=lambda i: _get_state(learn_recipe(i)) != state
            )
        return output

    def finish_run(self, last_chunk: BacktestChunk) -> tuple[list[str], tuple[str, ...]]:
        assert self.last_run
        runner, piece = self.last_run
        return runner.finish_run(piece)


def _get_state(recipe: Recipe) -> list[object]:
    return [stage.step for stage in recipe.stages if stage.step.requires_learning]
