"""A forecaster's arguments, and their validation."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from os import PathLike, fspath
from typing import Any, Literal

from upweight.base import limits
from upweight.base.errors import (
    Arg,
    LimitError,
    ParameterError,
    format_list,
    validate_choice,
)
from upweight.data import durations
from upweight.data.durations import Duration
from upweight.data.roles import Roles, normalize_column_names
from upweight.pipeline.spec import WorkflowSpec, format_fields
from upweight.steps.base import Step
from upweight.steps.recipe import normalize_steps
lazy from upweight.models.estimators.adapter import get_estimator_type

type Season = int | Sequence[int] | Literal["auto"] | None
AGGREGATES = ("sum", "mean", "last")
_MODEL_NAMES = ("linear", "trees", "blend", "pretrained")


@dataclass(frozen=True, repr=False)
class ForecasterSpec:
    """The fields of a `Forecaster`, which documents them."""

    time: str
    target: str
    _: KW_ONLY
    horizon: int
    group: str | Sequence[str] | None = None
    season: Season = "auto"
    features: str | Sequence[str] | None = None
    steps: Sequence[Step] = ()
    model: Any = "linear"
    step: Duration | None = None
    aggregate: Literal["sum", "mean", "last"] | None = None
    past_features: str | Sequence[str] = ()
    checkpoint: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        if not _is_count(self.horizon, limits.MAX_HORIZON):
            raise ParameterError(
                t"{Arg('horizon', self.horizon)} is not a whole number of steps from 1 to "
                t"{limits.MAX_HORIZON:,}.",
                hint=t"Pass how many steps to forecast, such as {Arg('horizon', 12)} for a year of "
                t"months.",
            )
        if self.step is not None:
            durations.parse_duration(self.step, "step")
        validate_choice("aggregate", self.aggregate, (*AGGREGATES, None))
        if isinstance(self.model, str):
            validate_choice("model", self.model, _MODEL_NAMES)
        normalized = {
            "past_features": normalize_column_names(self.past_features, "past_features"),
            "checkpoint": self._normalize_checkpoint(),
            "horizon": int(self.horizon),
            "season": _normalize_season(self.season),
            "steps": normalize_steps(self.steps),
            "features": normalize_column_names(self.features, "features"),
            "group": self.group if isinstance(self.group, str) else self.roles.group,
        }
        for name, value in normalized.items():
            object.__setattr__(self, name, value)
        self.to_workflow()  # validates the columns and the model
        self._validate_past_features()
        if not isinstance(self.model, str) and get_estimator_type(self.model) == "classifier":
            raise ParameterError(
                f"{self.model_name} is a classifier, and a forecast is a number.",
                parameter="model",
                hint="Choose a regressor.",
            )

    @property
    def roles(self) -> Roles:
        return Roles(self.time, self.target, normalize_column_names(self.group, "group"))

    @property
    def model_name(self) -> str:
        return self.model if isinstance(self.model, str) else self.to_workflow().model_name

    @property
    def is_pretrained(self) -> bool:
        return isinstance(self.model, str) and self.model == "pretrained"

    def to_workflow(self) -> WorkflowSpec:
        """Return a workflow with the same columns, steps and model, to read tables with."""
        return WorkflowSpec(
            self.time,
            self.target,
            group=self.group,
            features=self.features,
            steps=self.steps,
            model="linear" if self.is_pretrained else self.model,
        )

    def format_fields(self) -> dict[str, str]:
        """Return the non-default settings as text, by name."""
        fields = self.to_workflow().describe_fields() | {
            "features": format_list(self.features or ()),
            "past features": format_list(self.past_features),
            "decay": "",
            "horizon": str(self.horizon),
            "step": str(self.step or ""),
            "aggregate": self.aggregate or "",
            "season": "found from the data" if self.season == "auto" else str(self.season),
        }
        if self.is_pretrained:
            fields["model"] = ", ".join(filter(None, ["pretrained", str(self.checkpoint or "")]))
        return {name: text for name, text in fields.items() if text}

    def __repr__(self) -> str:
        return format_fields("Forecaster", self.format_fields())

    def _normalize_checkpoint(self) -> str | None:
        if self.checkpoint is None:
            return None
        if not (isinstance(self.checkpoint, str | PathLike) and self.checkpoint):
            expected = "a Hugging Face model name or a directory"
            raise ParameterError(parameter="checkpoint", value=self.checkpoint, expected=expected)
        if not self.is_pretrained:
            raise ParameterError(
                t"{Arg('checkpoint')} applies only to {Arg('model', 'pretrained')}.",
                hint="Pass both, or neither.",
            )
        return fspath(self.checkpoint)

    def _validate_past_features(self) -> None:
        if len(self.past_features) > limits.MAX_PAST_FEATURES:
            raise LimitError(
                t"{Arg('past_features')} has {len(self.past_features)} columns, and the limit is "
                t"{limits.MAX_PAST_FEATURES}.",
                hint="Choose fewer.",
            )
        taken = {*self.roles.key_columns, self.target, *(self.features or ())}
        if repeated := [name for name in self.past_features if name in taken]:
            raise ParameterError(
                t"{Arg('past_features')} includes {format_list(repeated)}, which is already the "
                t"time, the target, a group or one of {Arg('features')}.",
                parameter="past_features",
                hint="Give each column one role.",
            )


def _is_count(value: object, maximum: int) -> bool:
    if not isinstance(value, Integral) or isinstance(value, bool):
        return False
    return 1 <= int(value) <= maximum


def _normalize_season(season: Any) -> Season:
    if season is None:
        return None
    if isinstance(season, str) and season == "auto":
        return "auto"
    if _is_count(season, limits.MAX_SEASONAL_PERIOD):
        return int(season)
    is_pair = isinstance(season, list | tuple) and len(season) <= 2
    if is_pair and all(_is_count(period, limits.MAX_SEASONAL_PERIOD) for period in season):
        return tuple(map(int, season))
    raise ParameterError(
        t"{Arg('season', season)} is not a whole number of steps from 1 to "
        t"{limits.MAX_SEASONAL_PERIOD:,}.",
        hint=t"Pass the steps in a cycle (12 for months), two cycles as in "
        t"{Arg('season', [24, 168])}, {Arg('season', 'auto')} or {Arg('season', None)}.",
    )
