"""The result of a backtest or a holdout test. Everything is computed on first use."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import combinations
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np
import polars as pl
lazy from matplotlib.figure import Figure

from upweight.base.arrays import Ints
from upweight.base.errors import (
    Arg,
    Call,
    Message,
    ParameterError,
    Text,
    format_count,
    format_list,
    format_value,
    validate_choice,
)
from upweight.data.formatting import format_time
from upweight.data.frames import (
    Frame,
    FrameFormat,
    check_columns_exist,
    concat_columns,
    copy_frame,
    get_column_names,
    make_unique_name,
    to_polars,
)
from upweight.data.outputs import build_output_frame, decode_classes
from upweight.data.roles import Roles, check_literal_names, normalize_column_names
from upweight.data.time_axis import TimeAxis
from upweight.evaluation.diagnostics.base import Evidence, Finding, ResultKind
from upweight.evaluation.diagnostics.registry import run_diagnostics
from upweight.evaluation.scoring.baselines import (
    CLASS_BASELINES,
    NUMERIC_BASELINES,
    BaselinePredictor,
    Baselines,
)
from upweight.evaluation.scoring.comparison import compare_candidates, compute_total_loss
from upweight.evaluation.scoring.half_life_profile import HalfLifeProfile
from upweight.evaluation.scoring.metric_accumulator import MetricAccumulator, SegmentKeys
from upweight.evaluation.scoring.metrics import has_scaled_metric
from upweight.evaluation.scoring.scorer import Candidate, Scorer, UnscoredCounts, round_leads
from upweight.evaluation.verdict import Verdict
from upweight.evaluation.walk_forward.records import LabelHistory, ModelRun, PredictedRows
from upweight.families.base import Family
from upweight.families.gaussian import Gaussian
from upweight.workflow.workflow import Workflow
lazy from upweight import plots, report
lazy from upweight.evaluation.decisions import Costs, Decisions, EventRows

type Names = str | Sequence[str] | None

_TITLES = {"backtest": "Backtest", "evaluate": "Held-out test", "forecast": "Forecast backtest"}


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """What `backtest` and `evaluate` return. Print it for the verdict."""

    roles: Roles
    time_axis: TimeAxis
    frame_format: FrameFormat
    labels: LabelHistory
    scored: PredictedRows
    runs: Sequence[ModelRun]
    classes: pl.Series | None = None
    season: int | None = None  # in timestamps
    levels: tuple[float, ...] = ()
    kind: ResultKind = "backtest"
    notes: Sequence[str] = ()
    data: Frame = None  # the user's frame, for the columns that `scored.frame` lacks
    family: Family = field(default_factory=Gaussian)
    workflows: Mapping[str, Workflow] = frozendict()  # by run, for a backtest in memory

    def __post_init__(self) -> None:
        if self.data is not None:
            object.__setattr__(self, "data", copy_frame(self.data))

    @cached_property
    def predictions(self) -> Frame:
        """The predicted rows in input order, model after model, with their "actual" values."""
        rows, order, frames = self.scored, self._input_order, []
        keys = rows.frame.select(self.roles.key_columns)
        if rows.extra_columns is not None:
            keys = concat_columns(keys, rows.extra_columns)
        actual = (
            pl.Series("actual", rows.actual, nan_to_null=True)
            if self.classes is None
            else decode_classes("actual", rows.actual, self.classes)
        )
        for run in self.runs:
            outputs = build_output_frame(run.prediction, run.bounds, self.classes)
            frame = concat_columns(
                keys, outputs.with_columns(model=pl.lit(run.name), actual=actual)
            )
            frames.append(frame if order is None else frame[order])
        frame = frames[0] if len(frames) == 1 else pl.concat(frames, how="diagonal")
        return self.frame_format.convert_rows(frame, self.source_row_indices)

    @property
    def source_row_indices(self) -> Ints:
        """The index in the input frame of each row of `predictions`."""
        indices = self.scored.input_indices
        indices = indices if self._input_order is None else indices[self._input_order]
        return indices if len(self.runs) == 1 else np.tile(indices, len(self.runs))

    def scores(
        self, by: Names = None, *, baselines: Names = None, season: int | None = None
    ) -> Frame:
        """Score each model, its no-decay baseline and the naive baselines on identical rows.

        Parameters
        ----------
        by
            Any columns, or "time", "group" or "lead", within which to score.
        baselines
            Further baselines: "first value", "drift" or "seasonal".
        season
            The seasonal period in timestamps, for that baseline and for the MASE scale.

        Returns
        -------
        Frame
            A frame with one row per segment and model.

        Raises
        ------
        ParameterError
            If `baselines` or `season` is invalid.
        ColumnError
            If a column of `by` does not exist.
        DataError
            If no row has both a label and a prediction.
        """
        metrics = self._get_metrics(normalize_column_names(by, "by"), baselines, season)
        return self.frame_format.convert_table(metrics.scores.clone())

    def comparisons(self, *, baselines: Names = None, season: int | None = None) -> Frame:
        """Test each model against the other models, its no-decay baseline and the naive ones.

        Parameters
        ----------
        baselines, season
            As for `scores`.

        Returns
        -------
        Frame
            A frame of Diebold-Mariano tests. "gain" is 1 - score(model) / score(against).

        Raises
        ------
        ParameterError
            If `baselines` or `season` is invalid.
        DataError
            If no row has both a label and a prediction.
        """
        scorer, metrics = self.scorer, self._get_metrics((), baselines, season)
        naive = [scorer.get_baseline(n, season) for n in self.get_baseline_names(baselines, season)]
        pairs = list(combinations(scorer.models, 2))
        for model in scorer.models:
            pairs += [(model, each) for each in (scorer.undecayed.get(model.name), *naive) if each]
        rows = [
            asdict(compare_candidates(metrics, model.name, other.name)) for model, other in pairs
        ]
        return self.frame_format.convert_table(pl.DataFrame(rows).fill_nan(None))

    @cached_property
    def half_lives(self) -> Frame:
        """Each single half-life's score in hindsight. A null "half_life" is no decay.

        "plausible" marks those that are not significantly worse than the best.
        """
        profiles = self.half_life_profiles
        tables = {name: profile.to_frame(self.time_axis) for name, profile in profiles.items()}
        return self._concat_model_tables(tables, "half-lives to compare")

    def coefficients(self) -> Frame:
        """Compute the coefficients as they stood at each origin.

        Returns
        -------
        Frame
            A frame with one row per origin and term.

        Raises
        ------
        ParameterError
            If no model has linear terms.
        """
        tables = {run.name: run.get_coefficients() for run in self.runs if run.get_coefficients}
        return self._concat_model_tables(tables, "coefficients")

    def get_calibration_table(self, bins: int = 10) -> Frame:
        """Compare predicted probabilities with how often the event occurred.

        Parameters
        ----------
        bins
            The largest number of bins of probability.

        Returns
        -------
        Frame
            A frame with one row per model, class and bin. Of two classes, only the event is listed.
            "lower" and "upper" bound a 95% interval for the "actual" rate.

        Raises
        ------
        ParameterError
            If the target is a number, or `bins` is not a positive integer.
        """
        classes, metrics = self._get_classes("A calibration table"), self.metrics
        tables: dict[str, pl.DataFrame] = {}
        if not (isinstance(bins, Integral) and bins > 0):
            raise ParameterError(parameter="bins", value=bins, expected="a positive integer")
        for run in self.runs:
            rankings, parts = metrics.get_event_rankings(metrics.candidates[run.name]), []
            for index, ranking in enumerate(rankings, metrics.event_index * (len(classes) == 2)):
                table = ranking.build_calibration_table(bins)
                parts.append(table.insert_column(0, classes[[index] * len(table)].alias("class")))
            tables[run.name] = pl.concat(parts)
        return self._concat_model_tables(tables, "probabilities")

    def choose_threshold(
        self,
        false_positive_cost: float = 1.0,
        false_negative_cost: float = 1.0,
        *,
        model: str | None = None,
    ) -> Decisions:
        """Choose the probability above which to act, at each origin from the labels known by then.

        Parameters
        ----------
        false_positive_cost, false_negative_cost
            Of acting without an event, and of missing one.
        model
            The model's name. By default, the first.

        Returns
        -------
        Decisions
            A `Decisions`, with the threshold to use next, and the cost of the walk-forward
            decisions.

        Raises
        ------
        ParameterError
            If a cost is not positive, or the target does not have exactly two classes.
        """
        costs = Costs.from_arguments(false_positive_cost, false_negative_cost)
        if len(classes := self._get_classes("A threshold")) != 2:
            raise ParameterError(
                f"A threshold needs two classes, and {format_value(self.roles.target)} has "
                f"{len(classes)}: {format_list(classes.to_list())}.",
                hint="Predict a Boolean column that marks the event.",
            )
        models = {each.name: each for each in self.scorer.models}
        validate_choice("model", model := model or self.runs[0].name, list(models))
        keys = self.scored.frame.select(self.roles.key_columns)[self.scorer.row_indices]
        event, rows = classes[self.metrics.event_index], self._get_event_rows(models[model])
        return Decisions.from_rows(event, costs, rows, keys, self.frame_format)

    def verdict(self) -> Verdict:
        """Conclude whether forgetting helped, and whether the model beat the naive baseline.

        Returns
        -------
        Verdict
            A `Verdict`, to print or to convert with `to_dict`.

        Raises
        ------
        DataError
            If no row has both a label and a prediction.
        """
        return self._verdict

    def plot(self, kind: str | None = None, **options: Any) -> Figure:
        """Draw the result.

        Parameters
        ----------
        kind
            One of `uw.plots.KINDS`. By default, an overview.
        **options
            The options of that kind.

        Returns
        -------
        Figure
            A matplotlib figure.

        Raises
        ------
        ParameterError
            If `kind` is unknown, or this result lacks what it shows.
        """
        return plots.plot_result(self, kind, **options)

    def report(
        self,
        path: str | PathLike[str],
        command: str | None = None,
        *,
        decisions: Decisions | None = None,
    ) -> None:
        """Write one HTML file that opens offline.

        Parameters
        ----------
        path
            The file to write.
        command
            Shown as the way to reproduce the report.
        decisions
            The result of `choose_threshold`, to include.

        Raises
        ------
        FileError
            If the file cannot be written.
        """
        report.write_report(self, path, command, decisions=decisions)

    def __repr__(self) -> str:
        return repr(self._verdict)

    def _repr_html_(self) -> str:
        return report.render_notebook_html(self._verdict)

    @property
    def title(self) -> str:
        return _TITLES[self.kind]

    @cached_property
    def scorer(self) -> Scorer:
        """The scored rows and their candidates."""
        metric = "mase" if self.kind == "forecast" else self.family.verdict_metric
        baselines = self._create_baselines()
        return Scorer(self.scored, self.runs, baselines, self.family, metric, self.season or 1)

    @cached_property
    def metrics(self) -> MetricAccumulator:
        """The sums behind the verdict: the default candidates, in a single segment."""
        return self._compute_metrics((), self.get_baseline_names(), None)

    @cached_property
    def half_life_profiles(self) -> dict[str, HalfLifeProfile]:
        """The profile of each model that has one."""
        profiles = {}
        overlap_fraction = (self.metrics.overlap - 1) / len(self.metrics.block_ticks)
        for run in self.runs:
            losses = run.get_expert_losses() if run.get_expert_losses else None
            if losses and losses.squared_error.any():
                metric = self.family.profile_metric
                profiles[run.name] = HalfLifeProfile.from_losses(losses, metric, overlap_fraction)
        return profiles

    @property
    def best_baseline(self) -> Candidate:
        """The strongest default baseline."""
        return self.scorer.get_baseline(self._best_baseline_name)

    def get_segment_keys(self, names: Sequence[str]) -> SegmentKeys:
        """Partition the scorer's rows by the columns `names`."""
        columns = {column.name: column for name in names for column in self.get_columns(name)}
        return SegmentKeys.from_columns(pl.DataFrame([*columns.values()])[self.scorer.row_indices])

    def get_columns(self, name: str) -> list[pl.Series]:
        """Return a column of the predicted rows, or those that "time", "group" or "lead" means."""
        check_literal_names([name])
        rows, frame = self.scored, self.scored.frame
        frame = frame if rows.extra_columns is None else concat_columns(frame, rows.extra_columns)
        input_columns = [] if self.data is None else get_column_names(self.data)
        if name in frame.columns:
            return [_convert_nan_to_null(frame[name])]
        if name in input_columns:
            column = to_polars(self.data, [name])[name]
            return [_convert_nan_to_null(column.gather(rows.input_indices))]
        if role_columns := {"time": [self.roles.time], "group": self.roles.group}.get(name):
            return [frame[column] for column in role_columns]
        check_columns_exist([*dict.fromkeys([*frame.columns, *input_columns, "lead"])], [name])
        return [self.time_axis.to_durations(round_leads(rows), "lead")]

    def get_baseline_names(self, requested: Names = None, season: int | None = None) -> list[str]:
        """Return the default baselines and the `requested` ones, in display order."""
        hint = t"For daily rows with a weekly pattern, pass {Arg('season', 7)}."
        if season is not None and not (isinstance(season, Integral) and season > 0):
            expected = "a positive whole number of timestamps"
            raise ParameterError(parameter="season", value=season, expected=expected, hint=hint)
        choices = CLASS_BASELINES if self.family.is_classification else NUMERIC_BASELINES
        names = [name.replace("_", " ") for name in normalize_column_names(requested, "baselines")]
        for name in names:
            validate_choice("baselines", name, choices)
        if self.family.is_classification:
            return list(choices)
        if (season or self.season or 1) > 1:
            names.append("seasonal")
        elif "seasonal" in names:
            message = "The seasonal baseline needs a seasonal period above 1."
            raise ParameterError(message, parameter="season", hint=hint)
        return [name for name in choices if name == "last value" or name in names]

    def make_unavailable_error(self, output: str, hint: Text) -> ParameterError:
        """Report that the result lacks `output`. `hint` applies only to a workflow's backtest."""
        if self.kind != "backtest":
            hint = t"Use {Call('uw.backtest')}, on a Workflow with {Arg('model', 'linear')}."
        return ParameterError(f"This result has no {output}.", hint=hint)

    # A result whose rows are not all in memory overrides the next four methods.

    def _create_baselines(self) -> BaselinePredictor:
        return Baselines(self.labels, self.scored, 0 if self.classes is None else len(self.classes))

    def _accumulate_metrics(
        self, by: Sequence[str], baselines: Sequence[str], season: int | None
    ) -> MetricAccumulator:
        scorer = self.scorer
        return MetricAccumulator.from_scorer(
            scorer,
            scorer.get_candidates(baselines, season),
            self.get_segment_keys(by) if by else None,
            mase_scales=scorer.get_mase_scales(season) if has_scaled_metric(self.family) else None,
        )

    def _count_unscored_rows(self) -> UnscoredCounts:
        return self.scorer.unscored_counts

    def _get_group_key(self, group: int) -> tuple[object, ...]:
        row = int(np.argmax(self.scored.group == group))
        return self.scored.frame.select(self.roles.group).row(row)

    def _get_metrics(
        self, by: Sequence[str], baselines: Names, season: int | None
    ) -> MetricAccumulator:
        if not by and baselines is None and season is None:
            return self.metrics
        return self._compute_metrics(by, self.get_baseline_names(baselines, season), season)

    def _compute_metrics(
        self, by: Sequence[str], baselines: Sequence[str], season: int | None
    ) -> MetricAccumulator:
        dtype = None if self.classes is None else self.classes.dtype
        has_text_classes = dtype in (pl.String, pl.Categorical, pl.Enum)
        metrics = self._accumulate_metrics(by, baselines, season)
        return replace(metrics, has_text_classes=has_text_classes)

    def _get_classes(self, output: str) -> pl.Series:
        if self.classes is None:
            raise ParameterError(
                f"{output} needs class probabilities, and {format_value(self.roles.target)} was "
                "predicted as a number.",
                hint=t"If its values are classes, pass {Arg('task', 'classification')}.",
            )
        return self.classes

    def _get_event_rows(self, model: Candidate) -> EventRows:
        scorer, event_index = self.scorer, self.metrics.event_index
        arrivals = scorer.ticks
        if self.roles.label_time:
            times = self.get_columns(self.roles.label_time)[0][scorer.row_indices]
            arrivals = np.maximum(arrivals, self.time_axis.to_ticks(times))
        # The factor allows for rounding in the lead.
        cutoffs = scorer.ticks - self.scored.lead[scorer.row_indices] * (1 - 1e-9)
        return EventRows(
            model.prediction[:, event_index],
            scorer.actual == event_index,
            np.ones(len(arrivals)) if scorer.frequency is None else scorer.frequency,
            arrivals,
            np.minimum(cutoffs, np.nextafter(scorer.ticks, -np.inf)),
        )

    @cached_property
    def _input_order(self) -> Ints | None:
        """The permutation from time order to input order, or None if they agree."""
        indices = self.scored.input_indices
        return np.argsort(indices, kind="stable") if (indices[1:] < indices[:-1]).any() else None

    @cached_property
    def _best_baseline_name(self) -> str:
        return min(
            self.get_baseline_names(),
            key=lambda name: compute_total_loss(self.metrics, self.scorer.get_baseline(name).name),
        )

    def _concat_model_tables(self, tables: dict[str, pl.DataFrame], output: str) -> Frame:
        """Stack the models' tables, with a "model" column if several models were tested."""
        if not tables:
            raise self.make_unavailable_error(output, t"Backtest with {Arg('model', 'linear')}.")
        if len(self.runs) == 1:
            return self.frame_format.convert_table(*tables.values())
        column = make_unique_name("model", (n for table in tables.values() for n in table.columns))
        named = [
            table.select(pl.lit(name).alias(column), pl.all()) for name, table in tables.items()
        ]
        return self.frame_format.convert_table(pl.concat(named, how="diagonal_relaxed"))

    @cached_property
    def _verdict(self) -> Verdict:
        findings = [self._diagnose_run(run) for run in self.runs]
        return Verdict.from_findings(
            findings, self.metrics, self._format_setting(), self._list_notes()
        )

    def _diagnose_run(self, run: ModelRun) -> Finding:
        undecayed = self.scorer.undecayed.get(run.name)
        evidence = Evidence(
            kind=self.kind,
            roles=self.roles,
            time_axis=self.time_axis,
            levels=self.levels,
            labels=self.labels,
            rows=self.scored,
            run=run,
            metrics=self.metrics,
            undecayed_name=undecayed.name if undecayed else None,
            naive_name=self.best_baseline.name,
            naive_baseline=self._best_baseline_name,
            profile=None if run.leak else self.half_life_profiles.get(run.name),
            format_group=lambda group: format_list(self._get_group_key(group)),
        )
        return run_diagnostics(evidence)

    def _format_setting(self) -> list[str]:
        times = self.scored.frame[self.roles.time][self.scorer.row_indices]
        lines = [
            f"{self.title} of {format_value(self.roles.target)} on "
            f"{format_count(self.metrics.row_count, 'row')}, "
            f"from {format_time(times[0])} to {format_time(times[-1])}."
        ]
        for run in self.runs:
            parts = [run.description.rstrip("."), run.decay and f"Decay: {run.decay}"]
            if description := ". ".join(filter(None, parts)):
                lines.append(f"{run.name if len(self.runs) > 1 else 'Model'}: {description}.")
        return lines

    def _list_notes(self) -> list[str]:
        notes = list(self.notes)
        reasons = "with no target", "with too little history for a prediction"
        for count, reason in zip(self._count_unscored_rows(), reasons, strict=True):
            if count:
                notes.append(f"Not scored: {format_count(count, 'row')} {reason}.")
        if (scales := self.metrics.mase_scales) and len(groups := scales.rescaled_groups):
            notes.append(
                f"MASE is rescaled for {format_count(len(groups), 'group')} that changed far more "
                f"when scored than before, such as {format_list(self._get_group_key(groups[0]))}."
            )
        for run in self.runs:
            for note in run.notes:
                is_shared = all(note in other.notes for other in self.runs)
                notes.append(note if is_shared else Message(run.name, ": ", note))
        return list(dict.fromkeys(notes))


def _convert_nan_to_null(column: pl.Series) -> pl.Series:
    return column.fill_nan(None) if column.dtype.is_float() else column
