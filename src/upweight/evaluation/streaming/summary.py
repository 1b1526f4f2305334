"""What is kept of each chunk: its metric sums, and a sample of its rows for plots."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.data.parquet_writer import write_part
from upweight.distributed.tasks import Recipes
from upweight.evaluation.result import Result
from upweight.evaluation.scoring.metric_accumulator import MetricAccumulator
from upweight.evaluation.scoring.scorer import NoScorableRowsError, UnscoredCounts
from upweight.evaluation.state import ChunkPredictions
from upweight.evaluation.streaming.state import StreamingState
from upweight.evaluation.walk_forward.base import RunTotals
from upweight.evaluation.walk_forward.records import ModelRun, PredictedRows

_ROW_ARRAYS = [each.name for each in fields(PredictedRows)[1:-2]]


@dataclass(frozen=True)
class RowSample:
    """Some scored rows, with the predictions of every model and default baseline."""

    rows: PredictedRows
    runs: list[ModelRun]
    baselines: dict[str, Floats]

    @classmethod
    def from_result(cls, result: Result, stride: int) -> Self:
        """Select about one row in `stride`, including the first and the last."""
        scorer, row_count = result.scorer, len(result.scorer.actual)
        selected = np.arange(row_count)
        if stride > 1:
            # Golden-ratio spacing never aliases with the groups of a panel.
            fractions = np.arange(row_count // stride) * (np.sqrt(5) - 1) / 2 % 1
            selected = np.union1d((fractions * row_count).astype(np.int64), [0, row_count - 1])
        rows, indices = (
            result.scored,
            np.arange(len(result.scored.actual))[scorer.row_indices][selected],
        )
        arrays = {name: _take(vars(rows)[name], indices) for name in _ROW_ARRAYS}
        runs = [
            replace(
                run,
                prediction=run.prediction[indices],
                undecayed=_take(run.undecayed, indices),
                ablations={},
                bounds={name: bound[indices] for name, bound in run.bounds.items()},
            )
            for run in result.runs
        ]
        baselines = {
            name: scorer.get_baseline(name).prediction[selected]
            for name in result.get_baseline_names()
        }
        frame = rows.frame.select(result.roles.key_columns)[indices]
        return cls(PredictedRows(frame, **arrays), runs, baselines)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        arrays = {
            name: _concatenate([vars(part.rows)[name] for part in parts]) for name in _ROW_ARRAYS
        }
        runs = [
            replace(
                pieces[0],
                prediction=_concatenate([run.prediction for run in pieces]),
                undecayed=_concatenate([run.undecayed for run in pieces]),
                bounds=_concatenate_values([run.bounds for run in pieces]),
            )
            for pieces in zip(*(part.runs for part in parts), strict=True)
        ]
        rows = PredictedRows(pl.concat(part.rows.frame for part in parts), **arrays)
        return cls(rows, runs, _concatenate_values([part.baselines for part in parts]))


@dataclass(frozen=True)
class ChunkSummary:
    """The summary of one or more consecutive chunks."""

    totals: list[RunTotals]
    unscored_counts: UnscoredCounts
    metrics: MetricAccumulator | None = None  # None if no row was scored
    samples: tuple[RowSample, ...] = ()

    def merge(self, later: Self) -> Self:
        metrics = self.metrics or later.metrics
        if self.metrics and later.metrics:
            metrics = self.metrics.merge(later.metrics)
        return type(self)(
            list(map(RunTotals.merge, self.totals, later.totals, strict=True)),
            UnscoredCounts(*np.add(self.unscored_counts, later.unscored_counts).tolist()),
            metrics,
            self.samples + later.samples,
        )


type ChunkOutput = tuple[ChunkSummary, pl.DataFrame | None]  # and the predictions, if returned


@dataclass(frozen=True)
class ChunkSummarizer:
    """Predicts a chunk and reduces it to a summary, in this process or on a worker."""

    sample_stride: int
    times_per_block: int
    by: tuple[str, ...] = ()
    returns_predictions: bool = False
    output_directory: Path | None = None

    def process_frame(
        self, state: StreamingState, recipes: Recipes, frame: pl.DataFrame, index: int
    ) -> ChunkOutput:
        """Advance `state` over `frame`, the chunk at `index`."""
        predictions = state.process_chunk(state.read_chunks(recipes, frame))
        return self.summarize_predictions(state, predictions, frame, index)

    def summarize_predictions(
        self, state: StreamingState, predictions: ChunkPredictions, frame: pl.DataFrame, index: int
    ) -> ChunkOutput:
        result = state.build_result(predictions, frame)
        if self.output_directory is not None:
            write_part(self.output_directory, index, result.predictions)
        rows = result.predictions if self.returns_predictions else None
        try:
            scorer = result.scorer
        except NoScorableRowsError as error:
            return ChunkSummary(predictions.totals, error.unscored_counts), rows
        metrics = MetricAccumulator.from_scorer(
            scorer,
            scorer.get_candidates(result.get_baseline_names()),
            result.get_segment_keys(self.by) if self.by else None,
            times_per_block=self.times_per_block,
            bins_scores=self.sample_stride > 1,
            includes_auc=not self.by,
        )
        sample = RowSample.from_result(result, self.sample_stride)
        return ChunkSummary(predictions.totals, scorer.unscored_counts, metrics, (sample,)), rows


def _take(values: Any, indices: Ints) -> Any:
    return None if values is None else values[indices]


def _concatenate(parts: Sequence[Any]) -> Any:
    return None if parts[0] is None else np.concatenate(parts)


def _concatenate_values(parts: Sequence[dict[str, Floats]]) -> dict[str, Floats]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
