"""A fitted workflow."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any, Self

import polars as pl

from upweight.base.errors import warn
from upweight.base.executor import Client, use_client
from upweight.base.stored import stored
from upweight.data.durations import Duration
from upweight.data.frames import (
    Frame,
    FrameFormat,
    check_columns_exist,
    get_column_names,
    is_pandas,
    to_polars,
)
from upweight.data.outputs import ConfidenceLevels, QuantileRequest, Quantiles
from upweight.data.parquet_reader import scan_parquet_source
from upweight.data.target import Target
from upweight.pipeline import monitoring
from upweight.pipeline.dataset import SortedTable, TrainingChunk, plan_chunks
from upweight.pipeline.fallbacks import FallbackCounts
from upweight.pipeline.fit_state import FitState
from upweight.pipeline.fit_tables import (
    build_coefficient_table,
    build_expert_table,
    build_feature_table,
)
from upweight.pipeline.learner import Learner
from upweight.pipeline.outliers import build_outlier_table
from upweight.pipeline.predictions import Predictions
from upweight.pipeline.querying import build_prediction_table, build_queries, predict_queries
from upweight.pipeline.spec import WorkflowSpec, format_fields
from upweight.pipeline.summary import build_summary, describe_fit
from upweight.pipeline.training import (
    prepare_chunked_fit,
    prepare_table_fit,
    run_fit,
    train_chunks,
)
from upweight.pipeline.validation import check_intervals_supported, check_time_gaps
lazy from upweight import storage
lazy from upweight.data.chunks import ChunkedTable
lazy from upweight.distributed.fit import iterate_distributed_chunks
lazy from upweight.pipeline.chunk_builder import ChunkBuilder
lazy from upweight.pipeline.estimator_export import export_estimator
lazy from upweight.pipeline.explanation_table import build_explanation_table
lazy from upweight.pipeline.open_rows import ReplayTrainer
lazy from upweight.pipeline.residual_replay import build_calibrated_learner


@stored(is_fit=True)
@dataclass(frozen=True, eq=False, repr=False)
class Fit(FitState):
    """The result of `Workflow.fit`. It is immutable and thread-safe: `update` returns a new one."""

    is_pandas: bool = False  # whether tables are returned as pandas frames

    @classmethod
    def from_data(
        cls,
        spec: WorkflowSpec,
        data: Frame,
        *,
        allow_gap: bool = False,
        client: Client = None,
        chunk_rows: int | None = None,
    ) -> Self:
        """Implement `Workflow.fit`, which documents the parameters."""
        chunked = plan_chunks([spec], data, chunk_rows, client)
        with use_client(client):
            if chunked is None:
                table = SortedTable.from_frame(spec, scan_parquet_source(data))
                return cls.from_table(spec, table, is_pandas(data), allow_gap=allow_gap)
            state = prepare_chunked_fit(spec, chunked, allow_gap)
            chunks = _iterate_chunks(state, chunked, ChunkBuilder.for_fit(state))
            return cls(**vars(run_fit(state, chunks, chunked)), is_pandas=is_pandas(data))

    @classmethod
    def from_table(
        cls,
        spec: WorkflowSpec,
        table: SortedTable,
        is_pandas: bool = False,
        *,
        target: Target | None = None,
        available_row_count: int | None = None,
        allow_gap: bool = True,
    ) -> Self:
        """Fit a table in memory. `prepare_table_fit` documents the parameters."""
        state, chunk = prepare_table_fit(spec, table, target, available_row_count)
        if not allow_gap:
            check_time_gaps(table, spec.target, state.learner.timeline)
        return cls(**vars(run_fit(state, [chunk])), is_pandas=is_pandas)

    def predict(
        self, new: Frame, level: ConfidenceLevels = None, quantiles: Quantiles = None
    ) -> Frame:
        """Predict each row of `new`.

        Parameters
        ----------
        new
            A polars or pandas frame with the time, group and feature columns.
        level
            One or more confidence levels. For example, 0.9 adds the columns "lower" and "upper".
        quantiles
            Probabilities. For example, [0.1, 0.95] adds "quantile_10" and "quantile_95".

        Returns
        -------
        Frame
            The time and group columns, then the predictions, in the row order and type of `new`.

        Raises
        ------
        UpweightError
            If a column is missing or has changed type, or `level` or `quantiles` is invalid.

        Warns
        -----
        UpweightWarning
            If rows need a fallback: an unseen category or group, or too little history.
        """
        frame = self.select_inputs(new)
        request = QuantileRequest.from_arguments(level, quantiles)
        learner = self._select_predictor(request)
        table, values, fallbacks = build_prediction_table(self, learner, frame, request)
        for message in fallbacks.format_warnings():
            warn(message)
        return FrameFormat.from_frame(new).convert_rows(table, last_columns=values)

    def explain_predictions(self, new: Frame) -> Frame:
        """Split each prediction into the contributions of its terms.

        Parameters
        ----------
        new
            As for `predict`.

        Returns
        -------
        Frame
            "row" (the index in `new`), "class" for classes, "term" and "contribution". A row's
            contributions sum to its prediction, or to the logarithm under a log link or transform.
            For two classes they sum to the log odds, and for more, the softmax of the sums gives
            the probabilities. A feature's contribution is relative to its typical value.

        Raises
        ------
        UpweightError
            If a column is missing or has changed type.
        """
        table = build_explanation_table(self, self.select_inputs(new))
        return FrameFormat.from_frame(new).convert_table(table)

    def check_rows(self, new: Frame) -> Frame:
        """Find inputs far outside their history, and labels far outside their intervals.

        Parameters
        ----------
        new
            As for `predict`. If it has a numeric target, the labels are checked too.

        Returns
        -------
        Frame
            One row per unusual value: "row" (the index in `new`), "column", "value" as text, and
            "reason". It is empty if nothing is unusual.

        Raises
        ------
        UpweightError
            If a column is missing or has changed type.
        """
        frame, target = self.select_inputs(new), self.learner.target
        findings = list(monitoring.find_unusual_inputs(self, frame))
        if target.classes is None and target.name in get_column_names(new):
            labels = to_polars(new, [target.name])[target.name]
            if labels.null_count() < len(labels):
                request = QuantileRequest.from_arguments(None, monitoring.LABEL_PROBABILITIES)
                output, _ = self.predict_arrays(
                    frame, request, horizon=False, include_undecayed=False
                )
                bounds = output.bounds.values()
                findings += monitoring.find_unusual_labels(self, labels, output.prediction, *bounds)
        return FrameFormat.from_frame(new).convert_table(monitoring.build_finding_table(findings))

    def get_live_scores(self) -> Frame:
        """Compare the recent walk-forward scores at the shortest lead with those of all history.

        Returns
        -------
        Frame
            "metric", "recent" (weighted with a half-life of 20 timestamps) and "history". The
            metrics are rmse, mae, bias (prediction - label) and the coverage of the 85% interval,
            or for classes log_loss and accuracy. A score is null if no row has been predicted.
        """
        table = monitoring.build_live_score_table(self._calibrated_learner)
        return FrameFormat(self.is_pandas).convert_table(table)

    def update(
        self,
        rows: Frame,
        *,
        same_time: bool = False,
        allow_gap: bool = False,
        client: Client = None,
        chunk_rows: int | None = None,
    ) -> Self:
        """Train on later rows, at a cost that does not depend on the length of the history.

        Parameters
        ----------
        rows
            Any source that `Workflow.fit` accepts. Each labelled row must be later than its group's
            last label, so that a file passed twice cannot count twice. Under `label_time`, a later
            label time also suffices. Groups may report in separate updates.
        same_time
            Whether to also accept rows at the time of that last label.
        allow_gap
            Whether to accept a time far beyond the earlier ones, which is usually a typing error.
        client, chunk_rows
            As for `Workflow.fit`.

        Returns
        -------
        Fit
            A new fit. This one does not change.

        Raises
        ------
        UpweightError
            If a row is too early or too late, or a column is missing or has changed type.
        """
        builder = ChunkBuilder.for_update(self, allow_gap, same_time)
        chunked = plan_chunks([builder.spec], rows, chunk_rows, client)
        previous = self._select_learner(is_chunked=chunked is not None)
        learner = deepcopy(previous)
        state = replace(self, learner=learner, weighted_rows=None, short_history_groups=[])
        with use_client(client):
            if chunked is None:
                chunk = builder.build_chunk(scan_parquet_source(rows), self.recipe, learner)
                return train_chunks(state, [chunk], 1, previous)[0]
            chunks = _iterate_chunks(state, chunked, builder)
            return train_chunks(state, chunks, len(chunked), previous)[0]

    def coefficients(
        self,
        errors: str = "auto",
        *,
        level: float = 0.95,
        lag: int | None = None,
        lead: Duration | None = None,
    ) -> Frame:
        """Return each term's estimate, standard error, t test and confidence interval.

        Parameters
        ----------
        errors
            "auto", "HC0" to "HC3", "newey-west" or "cluster". All but "auto" need the training
            rows, and so a fit with an explicit decay that was not updated, streamed or loaded.
        level
            The confidence level of the intervals.
        lag
            The Newey-West lag, in distinct timestamps.
        lead
            The time from the last label to the predicted rows, such as "30d". A learned decay has
            other coefficients at each lead. The default is the shortest.

        Returns
        -------
        Frame
            One row per term, "(Intercept)" first. The "errors" column names the method used.

        Raises
        ------
        ParameterError
            If the model has no coefficients, or `errors` does not apply to this fit.
        """
        needs_residuals = self.learner.deferred_rows is not None and self.weighted_rows is None
        fit = self.calibrate() if needs_residuals else self
        ticks = self.recipe.time_axis.parse_duration(lead or 0, "lead", allow_zero=True)
        table = build_coefficient_table(fit, errors, level, lag, ticks)
        return FrameFormat(self.is_pandas).convert_table(table)

    def summary(self) -> dict[str, Any]:
        """Summarize the fit.

        Returns
        -------
        dict
            The half-life, effective sample size, weighted R-squared, row counts and notes.
            Under a learned decay, "lead" is the lead that the first three describe.
        """
        return build_summary(self)

    def experts(self) -> Frame:
        """Return the ensemble's weight on each expert, for each lead.

        Returns
        -------
        Frame
            One row per lead, stage and expert with a positive "share".

        Raises
        ------
        ParameterError
            If the fit has an explicit decay, and so no experts.
        """
        return FrameFormat(self.is_pandas).convert_table(build_expert_table(self))

    def get_estimator(self) -> Any:
        """Return a copy of the trained LightGBM booster or scikit-learn estimator.

        Returns
        -------
        object
            Under a learned decay, the one with the half-life in `summary`, without the corrections
            that `predict` adds. It reads the numeric features, then the categorical ones.

        Raises
        ------
        ParameterError
            If the model is linear, a blend, or has one estimator per group.
        """
        return export_estimator(self)

    def get_outliers(self) -> Frame:
        """List the training values that `decay="auto"` took for outliers, and down-weighted.

        Returns
        -------
        Frame
            The time and group columns, then the "column" that held the value. The fit does not
            keep the value itself. With an explicit decay, the frame is empty.
        """
        return FrameFormat(self.is_pandas).convert_table(build_outlier_table(self))

    def features(self, new: Frame) -> Frame:
        """Return the features that the model receives.

        Parameters
        ----------
        new
            As for `predict`.

        Returns
        -------
        Frame
            The time and group columns, then the features after every step.

        Raises
        ------
        UpweightError
            If a column is missing or has changed type.
        """
        frame = self.select_inputs(new)
        keys = frame.select(self.recipe.roles.key_columns)
        features = build_feature_table(self, self.recipe.transform(frame).frame)
        table = keys.hstack(features.drop(keys.columns, strict=False))
        return FrameFormat.from_frame(new).convert_rows(table)

    def save(self, path: str | PathLike[str]) -> None:
        """Write this fit to a file atomically. `upweight.load` reads it.

        Any training rows that it keeps go to an owner-only file beside it, `<path>.rows`.

        Parameters
        ----------
        path
            The file to create or replace.

        Raises
        ------
        UpweightError
            If the fit holds an object that cannot be saved, or the file cannot be written.
        """
        storage.save(self, path)

    def __repr__(self) -> str:
        return format_fields("Fit", self.workflow.describe_fields() | describe_fit(self))

    def calibrate(self) -> Self:
        """Return an equivalent fit that has computed any deferred walk-forward residuals."""
        return replace(self, learner=self._calibrated_learner)

    def prepare_for_save(self) -> Self:
        """Complete the work that needs every training row, which neither file need hold."""
        trainer = ReplayTrainer(self.workflow, self.recipe, self.learner)
        open_rows = self.open_rows and trainer.advance_checkpoint(self.open_rows)
        return replace(self.calibrate(), open_rows=open_rows)

    def select_inputs(self, new: Frame) -> pl.DataFrame:
        """Return the columns of `new` that prediction reads, as a polars frame."""
        recipe, roles = self.recipe, self.recipe.roles
        required = [*roles.key_columns, *recipe.input_columns, *filter(None, [roles.exposure])]
        has_labels = bool(recipe.stages) and roles.target in get_column_names(new)
        selected = required + [roles.target] * has_labels
        frame = to_polars(new, selected, roles.key_columns, keep_nan=not recipe.stages, borrow=True)
        check_columns_exist(frame.columns, required)
        return frame

    def predict_arrays(
        self,
        frame: pl.DataFrame,
        request: QuantileRequest,
        *,
        horizon: bool = True,
        include_undecayed: bool = True,
    ) -> tuple[Predictions, FallbackCounts]:
        """Predict the rows from `select_inputs`. `horizon` is passed to `Recipe.transform`."""
        learner = self._select_predictor(request)
        queries = build_queries(self, frame, horizon, include_undecayed)
        return predict_queries(self, learner, *queries, request)

    def _select_predictor(self, request: QuantileRequest) -> Learner:
        """Return a learner that can answer `request`."""
        check_intervals_supported(request, self.learner.target)
        return self._calibrated_learner if request else self.learner

    @cached_property
    def _calibrated_learner(self) -> Learner:
        """A pure function of `learner`, so concurrent first calls need no lock."""
        return build_calibrated_learner(self.learner)

    def _select_learner(self, is_chunked: bool) -> Learner:
        """Return the learner to copy. It stays deferred only while that is the cheaper option."""
        learner = self.learner
        if learner.deferred_rows and (
            is_chunked or "_calibrated_learner" in vars(self) or not learner.can_defer_update
        ):
            return self._calibrated_learner
        return learner


def _iterate_chunks(
    state: FitState, table: ChunkedTable, builder: ChunkBuilder
) -> Iterator[TrainingChunk]:
    if table.client is None or _has_late_rows(state, table):
        return builder.iterate_chunks(state, table)
    return iterate_distributed_chunks(state, table, builder)


def _has_late_rows(state: FitState, table: ChunkedTable) -> bool:
    """Whether rows may need a replay, which workers' compressed rows do not allow."""
    if state.recipe.roles.label_time:
        return True
    if state.open_rows is None:
        return False
    first_tick = state.recipe.time_axis.to_ticks(table.read_times(0)[:1])
    return bool((first_tick <= state.learner.timeline.last_tick).any())
