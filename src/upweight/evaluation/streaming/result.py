"""The result of a backtest whose rows were never all in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import Arg, ParameterError, Text, format_count, format_value
from upweight.data.frames import Frame, check_columns_exist, get_column_names, make_unique_name
from upweight.data.parquet_reader import scan_parquet_source
from upweight.data.parquet_writer import OutputPath
from upweight.evaluation.decisions import EventRows
from upweight.evaluation.result import Result
from upweight.evaluation.scoring.baseline_state import BaselineState
from upweight.evaluation.scoring.baselines import BaselinePredictor
from upweight.evaluation.scoring.mase_scale import MaseScales, compute_mase_scales
from upweight.evaluation.scoring.metric_accumulator import MetricAccumulator
from upweight.evaluation.scoring.metrics import divide_or_nan, has_scaled_metric
from upweight.evaluation.scoring.scorer import Candidate, UnscoredCounts
from upweight.evaluation.state import ChunkPredictions
from upweight.evaluation.streaming.plan import StreamingPlan
from upweight.evaluation.streaming.summary import ChunkSummary, RowSample
from upweight.evaluation.walk_forward.records import LabelHistory


@dataclass(frozen=True)
class _SampledBaselines(BaselinePredictor):
    predictions: dict[str, Floats]
    state: BaselineState

    def predict(self, name: str, season: int) -> Floats:
        return self.predictions[name]

    def sum_changes(self, season: int) -> Floats:
        return self.state.sum_changes()


@dataclass(frozen=True, eq=False, repr=False)
class StreamedResult(Result):
    """Scores and tests cover every row. `scored` and `runs` hold a sample, for plots."""

    plan: StreamingPlan = field(kw_only=True)
    summary: ChunkSummary = field(kw_only=True)
    baselines: _SampledBaselines = field(kw_only=True)
    output: OutputPath = field(kw_only=True)

    @classmethod
    def from_plan(cls, plan: StreamingPlan, output: OutputPath) -> Self:
        """Run the backtest, writing its predictions to `output` if given."""
        state, summary, last_chunks, _, notes = plan.run_pass(output)
        sample = RowSample.concatenate(summary.samples)
        # Plots read only the table's time span from the labels.
        time_span = np.array([plan.table.first_tick, sample.rows.ticks[-1]])
        labels = LabelHistory(time_span, np.zeros(2, dtype=np.int64), np.full(2, np.nan))
        predictions = state.finish_runs(
            ChunkPredictions(labels, sample.rows, sample.runs, summary.totals),
            [
                chunk if len(chunk.training.rows) else plan.read_last_training_chunk(index)
                for index, chunk in enumerate(last_chunks)
            ],
            [plan.create_replay(index) for index in range(len(last_chunks))],
        )
        if plan.summarizer.sample_stride > 1:
            notes.append(
                "Scores are of every row. Plots, and a report's table of groups, are of an even "
                f"sample of {format_count(len(sample.rows.actual), 'row')}."
            )
        return cls(
            **vars(state.build_result(predictions, None, notes)),
            plan=plan,
            summary=replace(summary, samples=()),
            baselines=_SampledBaselines(sample.baselines, state.baseline_state),
            output=output,
        )

    @cached_property
    def predictions(self) -> Frame:
        """Every predicted row in time order, from `output` or from a second pass."""
        if self.output is not None:
            frame = scan_parquet_source(self.output).collect()
        else:
            frame = pl.concat(self.plan.run_pass(returns_predictions=True).predictions)
        if len(self.runs) == 1:
            return frame
        model = frame[make_unique_name("model", self.roles.key_columns)]
        return frame.sort(model.cast(pl.Enum([run.name for run in self.runs])), maintain_order=True)

    @property
    def source_row_indices(self) -> Ints:
        raise _make_chunked_error("Matching predictions to input rows")

    def get_columns(self, name: str) -> list[pl.Series]:
        if name in get_column_names(self.plan.table.source) and name not in self.roles.key_columns:
            raise ParameterError(
                "The sample that plots are drawn from holds only the time and the groups.",
                hint=f"Use result.scores(by={name!r}), which reads the table again.",
            )
        return super().get_columns(name)

    def _create_baselines(self) -> BaselinePredictor:
        return self.baselines

    def _accumulate_metrics(
        self, by: Sequence[str], baselines: Sequence[str], season: int | None
    ) -> MetricAccumulator:
        if season is not None:
            raise _make_chunked_error(t"{Arg('season')}")
        for name in baselines:
            if name not in self.baselines.predictions:
                raise _make_chunked_error(f"The baseline {format_value(name)}")
        metrics = (self._summarize_by(by) if by else self.summary).metrics
        assert metrics is not None
        return replace(metrics, mase_scales=self._mase_scales)

    def _get_event_rows(self, model: Candidate) -> EventRows:
        raise _make_chunked_error("A walk-forward threshold")

    def _count_unscored_rows(self) -> UnscoredCounts:
        return self.summary.unscored_counts

    def _get_group_key(self, group: int) -> tuple[object, ...]:
        return self.baselines.state.groups.keys.row(group)

    def _summarize_by(self, by: Sequence[str]) -> ChunkSummary:
        """Run a second pass that also reads the columns `by`."""
        table, columns = self.plan.table, get_column_names(self.plan.table.source)
        check_columns_exist([*columns, "time", "lead", *["group"] * bool(self.roles.group)], by)
        table = table.select_columns([name for name in columns if name in (*table.columns, *by)])
        return replace(self.plan, table=table).run_pass(by=tuple(by)).summary

    @cached_property
    def _mase_scales(self) -> MaseScales | None:
        if not (metrics := self.summary.metrics) or not has_scaled_metric(self.family):
            return None
        change_sums, naive = self.baselines.sum_changes(1), self.scorer.get_baseline("last value")
        naive_errors = np.full(change_sums.shape[1], np.nan)
        naive_errors[metrics.cell_groups] = divide_or_nan(*metrics.sum_by_cell(naive.name, "mae"))
        return compute_mase_scales(change_sums, naive_errors)


def _make_chunked_error(subject: Text) -> ParameterError:
    return ParameterError(
        t"{subject} needs every row at once, and this table was read in chunks.",
        hint="Backtest a part that fits in memory, as a DataFrame.",
    )
