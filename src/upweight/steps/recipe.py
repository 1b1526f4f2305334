"""A planned sequence of steps, with its inputs, its outputs and the history that it stores."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cache, partial, reduce

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats
from upweight.base.errors import Arg, Call, ColumnError, ParameterError, format_value
from upweight.base.stored import stored
from upweight.data.frames import check_columns_exist, make_unique_name
from upweight.data.roles import Roles, check_literal_names
from upweight.data.time_axis import TimeAxis
from upweight.steps.affine import AffineStep
from upweight.steps.base import Step, StepContext
lazy from upweight.steps.history import HistoryColumn, HistoryStep
lazy from upweight.steps.matchup import Matchup
lazy from upweight.steps.panel import HistoryTail, Panel
lazy from upweight.steps.periods import read_earliest_keys
lazy from upweight.steps.runner import StageRunner


@dataclass(frozen=True)
class RecipeOutput:
    """The rows with the steps' columns added, and a mask of the rows with enough history."""

    frame: pl.DataFrame
    has_history: Bools


@stored
@dataclass(frozen=True)
class RecipeStage:
    """A step that `Recipe.transform` runs, and the names of its output columns."""

    step: Step
    output_names: list[str]


@stored
@dataclass(frozen=True)
class Recipe:
    """Planned steps.

    Attributes
    ----------
    steps : tuple of Step
        The user's steps, with selectors resolved to names.
    base_features, features : list of str
        The features before and after `stages`.
    input_columns : list of str
        The columns that prediction needs, besides the time and the group.
    stages : tuple of RecipeStage
        The steps that `transform` runs.
    affine_steps : tuple of AffineStep
        The steps that the model applies from its own moments.
    requires_learning : bool
        Whether `features`, `stages` and `affine_steps` are final only after `learn`.
    tail : HistoryTail or None
        The rows that history steps still need.
    screens_labels : bool
        Whether history steps read the target with its outliers replaced.
    """

    roles: Roles
    time_axis: TimeAxis
    steps: tuple[Step, ...]
    base_features: list[str]
    input_columns: list[str]
    features: list[str]
    stages: tuple[RecipeStage, ...] = ()
    affine_steps: tuple[AffineStep, ...] = ()
    requires_learning: bool = False
    screens_labels: bool = False
    tail: HistoryTail | None = None

    @classmethod
    def plan(
        cls,
        steps: Sequence[Step],
        roles: Roles,
        features: Sequence[str] | None,
        rows: pl.DataFrame,
        time_axis: TimeAxis,
        chunks: Iterable[pl.DataFrame] | None = None,
        *,
        screens_labels: bool = False,
    ) -> Recipe:
        """Validate and resolve steps against a table.

        Parameters
        ----------
        steps, roles, features, time_axis
            The workflow's settings. `features=None` selects every column without a role.
        rows : polars.DataFrame
            Provides the schema. Only the earliest time and group values may be read.
        chunks : iterable of polars.DataFrame, optional
            Time-ordered frames to read those values from, if `rows` is not the whole table.
            It is advanced only if a step needs them.
        screens_labels : bool

        Returns
        -------
        Recipe

        Raises
        ------
        UpweightError
            If a step or feature does not suit the table.
        """
        steps = normalize_steps(steps)
        features = _resolve_base_features(features, roles, rows.columns)
        selected = (name for step in steps for name in step.names if name in rows.columns)
        excluded = {*roles.key_columns, roles.target}
        inputs = [name for name in dict.fromkeys([*features, *selected]) if name not in excluded]
        check_literal_names(inputs)
        recipe = cls(
            roles, time_axis, steps, features, inputs, features, screens_labels=screens_labels
        )
        if not steps:
            return recipe
        read_keys = cache(partial(read_earliest_keys, [rows] if chunks is None else chunks, roles))
        return recipe._plan_stages(rows.clear(), read_keys, can_learn=False)

    @property
    def opponents(self) -> dict[str, str]:
        """The second feature of each `Matchup`, by its first."""
        pairs = (stage.output_names for stage in self.stages if isinstance(stage.step, Matchup))
        return {a: b for a, b in pairs if {a, b} <= {*self.features}}

    def learn(self, rows: pl.DataFrame) -> Recipe:
        """Learn, from these training rows only, the steps that moments cannot estimate."""
        return self._learn_stages(rows, 0) if self.requires_learning else self

    def learn_all(self, rows: pl.DataFrame) -> Recipe:
        """Learn the affine steps too, so that `transform` returns the final features."""
        return self._learn_stages(rows, len(self.steps))

    def transform(
        self, rows: pl.DataFrame, origins: Floats | None = None, horizon: bool = False
    ) -> RecipeOutput:
        """Add the stages' columns. History steps read the tail and earlier `rows`.

        Parameters
        ----------
        rows : polars.DataFrame
            In any order.
        origins : ndarray of shape (row_count,), optional
            Each row's origin. Labels that are unknown at the origin are not read.
        horizon : bool
            Whether needing an unknown label is an error. Without `origins`, a label is unknown
            if it is later than its group's last.

        Returns
        -------
        RecipeOutput

        Raises
        ------
        UpweightError
            If a step rejects the rows.
        """
        if not self.stages:
            return RecipeOutput(rows, np.ones(rows.height, dtype=bool))
        runner = self._create_runner(rows, origins, horizon=horizon)
        for stage in self.stages:
            runner.finish_stage(runner.compute_outputs(stage.step), stage.output_names)
        return RecipeOutput(runner.frame, runner.has_history)

    def update_tail(self, rows: pl.DataFrame) -> Recipe:
        """Return this recipe with a tail that includes these training rows, labelled or not."""
        if rows.is_empty() or not any(isinstance(s.step, HistoryStep) for s in self.stages):
            return self
        runner = self._create_runner(rows, include_all_groups=True)
        runner.panel.check_no_duplicates(runner.panel.is_replayed)
        inputs: list[tuple[HistoryStep, HistoryColumn]] = []
        for index, stage in enumerate(self.stages):
            if isinstance(step := stage.step, HistoryStep):
                inputs += [(step, column) for column in runner.iterate_history_columns(step)]
            later_inputs = (name for later in self.stages[index + 1 :] for name in later.step.names)
            if set(stage.output_names).isdisjoint(later_inputs):
                runner.finish_stage([], [])
            else:
                runner.finish_stage(runner.compute_outputs(step), stage.output_names)
        return replace(self, tail=_build_tail(runner.panel, inputs))

    def _create_runner(
        self, rows: pl.DataFrame, origins: Floats | None = None, **options: bool
    ) -> StageRunner:
        def create_panel() -> Panel:
            tail = self.tail or HistoryTail.create_empty(rows, self.roles)
            return Panel(tail, rows, self.roles, self.time_axis, origins, **options)

        return StageRunner(rows, self.roles, self.time_axis, create_panel, self.screens_labels)

    def _learn_stages(self, rows: pl.DataFrame, eager_count: int) -> Recipe:
        read_keys = cache(partial(read_earliest_keys, [rows], self.roles))
        return self._plan_stages(rows, read_keys, can_learn=True, eager_count=eager_count)

    def _plan_stages(
        self,
        rows: pl.DataFrame,
        read_keys: Callable[[], pl.DataFrame],
        *,
        can_learn: bool,
        eager_count: int = 0,
    ) -> Recipe:
        """Plan each step on the output of the earlier ones. Stop at one that cannot be learned.

        Affine steps are deferred to the model, except among the first `eager_count` steps.
        """
        runner = replace(self, tail=None)._create_runner(rows)
        steps, features, empty_frame = list(self.steps), self.base_features, rows.clear()
        stages: list[RecipeStage] = []
        deferred: list[AffineStep] = []
        dropped: set[str] = set()  # by an eager affine step; later affine steps skip them
        for index, step in enumerate(self.steps):
            context = StepContext(empty_frame, features, self.roles, self.time_axis, read_keys)
            if not (isinstance(step, AffineStep) and dropped & {*step.names}):
                steps[index] = step = step.plan(context)
            elif dropped >= {*step.names}:
                continue
            else:
                step = step.exclude_columns(dropped).plan(context)
            if isinstance(step, AffineStep) and index >= eager_count:
                deferred.append(step)
                names = step.output_names
                outputs = [pl.Series(name, [], pl.Float64) for name in names]
            elif any({*other.names, *other.output_names} & {*step.names} for other in deferred):
                return self._plan_stages(rows, read_keys, can_learn=can_learn, eager_count=index)
            elif step.requires_learning and not can_learn:
                return replace(self, features=features, requires_learning=True)
            else:
                step = runner.learn_step(step) if step.requires_learning else step
                outputs = runner.compute_outputs(step)
                names = self._name_outputs(step, outputs, empty_frame.columns)
                runner.finish_stage(outputs, names)
                stages.append(RecipeStage(step, names))
                if isinstance(step, AffineStep):
                    dropped |= {*step.output_names} - {column.name for column in outputs}
            empty_frame = empty_frame.with_columns(
                column.clear().alias(name) for column, name in zip(outputs, names, strict=True)
            )
            features = _update_features(features, RecipeStage(step, names))
        return replace(
            self,
            steps=tuple(steps),
            features=reduce(_update_features, stages, self.base_features),
            stages=tuple(stages),
            affine_steps=tuple(deferred),
            requires_learning=can_learn,
            tail=None,
        )

    def _name_outputs(self, step: Step, outputs: list[pl.Series], existing: list[str]) -> list[str]:
        """A step may overwrite a feature that it reads. Other collisions gain an underscore."""
        overwritable = set(step.names) - {*self.roles.key_columns, self.roles.target}
        reserved = {*existing, self.roles.target} - overwritable
        if isinstance(step, HistoryStep):
            reserved |= overwritable
        names = []
        for column in outputs:
            names.append(make_unique_name(column.name, reserved))
            reserved.add(names[-1])
        return names


def normalize_steps(steps: object) -> tuple[Step, ...]:
    """Convert None, one step or a list of steps to a tuple. Raises ParameterError otherwise."""
    items = tuple(steps) if isinstance(steps, list | tuple) else () if steps is None else (steps,)
    for step in items:
        if not (isinstance(step, Step) and is_dataclass(step)):
            raise ParameterError(
                f"steps contains {format_value(step)}, which is not a step.",
                parameter="steps",
                hint=f"Call it: {step.__name__}(...)."
                if isinstance(step, type)
                else "Use those in uw.steps, or a frozen dataclass that subclasses uw.steps.Step.",
            )
    return items


def _update_features(features: list[str], stage: RecipeStage) -> list[str]:
    """Return the feature names after `stage`."""
    removed = set(stage.step.names) - set(stage.output_names) if stage.step.replaces else set()
    return [name for name in dict.fromkeys([*features, *stage.output_names]) if name not in removed]


def _resolve_base_features(
    features: Sequence[str] | None, roles: Roles, columns: list[str]
) -> list[str]:
    if features is None:
        role_columns = {*roles.key_columns, roles.target, *roles.weight_columns}
        return [name for name in columns if name not in role_columns]
    if roles.target in features:
        raise ColumnError(
            t"{Arg('features')} includes the target, {format_value(roles.target)}, which is not "
            t"known when its row is predicted.",
            column=roles.target,
            hint=t"Remove it. For its earlier values, add {Call('uw.steps.Lag')}.",
        )
    if roles.label_time in features:
        raise ColumnError(
            t"{Arg('features')} includes {format_value(roles.label_time)}, the label time, which "
            t"is not known when its row is predicted.",
            column=roles.label_time,
            hint="Remove it.",
        )
    for name in roles.weight_columns:
        if name in features:
            raise ColumnError(
                t"{Arg('features')} includes {format_value(name)}, a case weight or the "
                t"exposure, which cannot be a feature.",
                column=name,
                hint="Copy the column under another name, and use the copy.",
            )
    check_columns_exist(columns, features)
    return list(features)


def _build_tail(panel: Panel, inputs: list[tuple[HistoryStep, HistoryColumn]]) -> HistoryTail:
    """Return the tail that covers the longest lookback among `inputs`."""
    lookbacks = [step.get_required_history(column) for step, column in inputs]
    max_age = max(
        sum(
            panel.time_axis.parse_duration(duration, "duration", allow_zero=True)
            + panel.get_calendar_tolerance(duration)
            for duration in durations
        )
        for durations, _ in lookbacks
    )
    indices = panel.select_tail_rows(max_age, max(1, *(row_count for _, row_count in lookbacks)))
    columns: dict[str, pl.Series] = {}
    for step, column in inputs:
        columns |= step.build_tail_columns(column, indices)
    return panel.build_tail(indices, columns)
