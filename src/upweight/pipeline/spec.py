"""The declaration of a model: column roles, steps, model type, family and decay."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Protocol, runtime_checkable

lazy import polars as pl

from upweight.base.errors import Arg, ParameterError, format_list, format_value, validate_choice
from upweight.data import durations
from upweight.data.durations import Duration
from upweight.data.roles import COLUMN_NAME_HINT, Roles, normalize_column_names
from upweight.decay import DecayLike, parse_decay
from upweight.families.base import Family
from upweight.families.log_link import LogLinkFamily, Tweedie
from upweight.families.registry import FAMILIES, create_family
from upweight.steps.base import Step
from upweight.steps.recipe import normalize_steps
lazy from upweight.data.target import Target

MODEL_NAMES = ("linear", "trees", "blend", "convex")


@runtime_checkable
class _Estimator(Protocol):
    def fit(self, x: Any, y: Any, /) -> Any: ...
    def predict(self, x: Any, /) -> Any: ...
    def get_params(self) -> Any: ...


@dataclass(frozen=True, repr=False)
class WorkflowSpec:
    """The validated arguments of `upweight.Workflow`, which documents them."""

    time: str
    target: str
    _: KW_ONLY
    group: str | Sequence[str] | None = None
    features: str | Sequence[str] | None = None
    steps: Sequence[Step] = ()
    model: Any = "linear"
    decay: DecayLike = "auto"
    task: str | None = None
    family: str = "auto"
    tweedie_power: float | None = None
    exposure: str | None = None
    label_delay: Duration | None = None
    label_time: str | None = None
    per_group: bool = False
    target_transform: str | None = None
    importance: str | None = None
    frequency: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", normalize_steps(self.steps))
        object.__setattr__(self, "decay", parse_decay(self.decay))
        if self.features is not None:
            object.__setattr__(self, "features", normalize_column_names(self.features, "features"))
        if not isinstance(self.group, str):
            object.__setattr__(self, "group", normalize_column_names(self.group, "group") or None)
        validate_choice("task", self.task, (None, "regression", "classification"))
        validate_choice("family", self.family, ("auto", *FAMILIES))
        validate_choice("target_transform", self.target_transform, (None, "log"))
        if self.task not in (None, self.declared_task):
            raise ParameterError(
                t"{Arg('family', self.family)} is for {self.declared_task}, which conflicts with "
                t"{Arg('task', self.task)}.",
                hint="Omit one of them.",
            )
        if self.label_delay is not None:
            durations.parse_duration(self.label_delay, "label_delay", allow_zero=True)
        _validate_model(self.model)
        self._validate_family()
        self._validate_roles()

    @property
    def roles(self) -> Roles:
        group, delay = normalize_column_names(self.group, "group"), self.label_delay
        if delay is not None and not durations.parse_duration(
            delay, "label_delay", allow_zero=True
        ):
            delay = None
        return Roles(
            self.time,
            self.target,
            group,
            self.importance,
            self.frequency,
            delay,
            self.exposure,
            self.label_time,
        )

    @property
    def declared_task(self) -> str | None:
        """The task that `family` or `task` sets, or None to infer it from the target."""
        if self.family == "auto":
            return self.task
        return "classification" if FAMILIES[self.family].is_classification else "regression"

    @property
    def is_exact(self) -> bool:
        """Whether the model is one weighted GLM, with no learned decay."""
        return bool(self.decay != "auto" and self.model == "linear")

    @property
    def needs_blas_threads(self) -> bool:
        """Whether training may spend its time in large matrix products, as an estimator can."""
        return self.decay != "auto" or not isinstance(self.model, str)

    @property
    def model_name(self) -> str:
        return self.model if isinstance(self.model, str) else type(self.model).__name__

    @property
    def decay_description(self) -> str:
        if self.decay is None:
            return "none"
        return "learned from the data" if self.decay == "auto" else str(self.decay)

    def create_target(self, labels: pl.Series, task: str | None) -> Target:
        """Return the target's encoding for `task`, or for the task that `labels` imply."""
        family = self._create_family()
        return Target.from_labels(labels, task, self.target_transform, family, self.exposure)

    def describe_fields(self) -> dict[str, str]:
        """Return the non-empty lines of the printed form, by label."""
        features = "every other column" if self.features is None else format_list(self.features)
        fields = {
            "time": format_value(self.time),
            "target": format_value(self.target) + (", as a log" if self.target_transform else ""),
            "group": format_list(self.roles.group),
            "features": features or "none",
            "steps": ", ".join(map(repr, self.steps)),
            "importance": format_value(self.importance) if self.importance else "",
            "frequency": format_value(self.frequency) if self.frequency else "",
            "label delay": str(self.label_delay or ""),
            "label time": format_value(self.label_time) if self.label_time else "",
            "model": self.model_name + (", one for each group" if self.per_group else ""),
            "family": "" if self.family == "auto" else self.family,
            "Tweedie power": str(self.tweedie_power or ""),
            "exposure": format_value(self.exposure) if self.exposure else "",
            "decay": self.decay_description,
        }
        return {label: text for label, text in fields.items() if text}

    def __repr__(self) -> str:
        return format_fields("Workflow", self.describe_fields())

    def _create_family(self) -> Family | None:
        if self.tweedie_power is not None:
            return Tweedie(float(self.tweedie_power))
        return None if self.family == "auto" else create_family(self.family)

    def _validate_family(self) -> None:
        family, power = Arg("family", self.family), self.tweedie_power
        if power is not None and self.family != Tweedie.name:
            raise ParameterError(
                t"{Arg('tweedie_power', power)} does not apply to {family}.",
                hint=t"Remove it, or pass {Arg('family', Tweedie.name)}.",
            )
        if power is not None and not (isinstance(power, Real) and 1 < power < 2):
            raise ParameterError(
                parameter="tweedie_power",
                value=power,
                expected="a number above 1 and below 2",
                hint='A power of 1 is the family "poisson", and 2 is "gamma".',
            )
        has_log_link = isinstance(self._create_family(), LogLinkFamily)
        if self.exposure is not None and not has_log_link:
            raise ParameterError(
                t"{Arg('exposure', self.exposure)} needs a family with the log link, not {family}.",
                hint=t'Pass {Arg("family", "poisson")} for counts, or "gamma" or "tweedie".',
            )
        if self.target_transform and has_log_link:
            raise ParameterError(
                t"{Arg('target_transform', self.target_transform)} conflicts with {family}, which "
                t"already models the log of the mean.",
                hint="Omit one of them.",
            )

    def _validate_roles(self) -> None:
        weights = {
            "importance": self.importance,
            "frequency": self.frequency,
            "exposure": self.exposure,
            "label_time": self.label_time,
        }
        assignments = [
            ("time", self.time),
            ("target", self.target),
            *(("group", name) for name in self.roles.group),
            *((role, name) for role, name in weights.items() if name is not None),
        ]
        role_by_column: dict[str, str] = {}
        for role, name in assignments:
            if not isinstance(name, str):
                raise ParameterError(
                    parameter=role, value=name, expected="a column name", hint=COLUMN_NAME_HINT
                )
            if role_by_column.setdefault(name, role) != role:
                raise ParameterError(
                    f"{format_value(name)} is both the {role_by_column[name]} and the {role}.",
                    parameter=role,
                    value=name,
                    hint="Give each role its own column.",
                )
        if not isinstance(self.per_group, bool):
            raise ParameterError(
                parameter="per_group", value=self.per_group, expected="True or False"
            )
        if self.per_group and not self.roles.group:
            raise ParameterError(
                t"{Arg('per_group', True)} needs groups.",
                hint=t"Name their column with {Arg('group')}.",
            )


def format_fields(title: str, fields: dict[str, str]) -> str:
    """Return `title` above one aligned line per field."""
    width = max(map(len, fields))
    return "\n".join([title, *(f"  {label:<{width}}  {text}" for label, text in fields.items())])


def _validate_model(model: object) -> None:
    if isinstance(model, str):
        validate_choice("model", model, MODEL_NAMES)
    elif isinstance(model, type) or not isinstance(model, _Estimator):
        raise ParameterError(
            t"{Arg('model', model)} is not a scikit-learn estimator.",
            hint=f"Pass an instance: {model.__name__}()."
            if isinstance(model, type)
            else f"Pass {format_list(MODEL_NAMES)}, or an object with fit, predict and get_params.",
        )
