"""The models of one evaluation: their names, and whether they can be compared."""

from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter

from upweight.base.errors import Arg, Call, ParameterError, format_value
from upweight.data.durations import parse_duration
from upweight.data.target import Target
from upweight.families.base import Family
from upweight.models.estimators.losses import infer_loss
from upweight.workflow.workflow import Workflow
lazy from upweight.forecast.forecaster import Forecaster


def get_named_models(flow: object) -> dict[str, object]:
    """Return a mapping of models with its keys as text, or a single model under its own name."""
    if isinstance(flow, Mapping):
        return {str(name): model for name, model in flow.items()}
    return {flow.model_name if isinstance(flow, Workflow | Forecaster) else "": flow}


def get_named_workflows(flow: object) -> dict[str, Workflow]:
    """Return `get_named_models(flow)`, checked to be comparable workflows."""
    models = get_named_models(flow)
    if any(isinstance(model, Forecaster) for model in models.values()):
        raise ParameterError(
            t"A Forecaster is tested by {Call('uw.backtest')}, alone or beside other models.",
            parameter="flow",
            hint=t"To hold out the rows from some time on, pass it {Arg('start')}.",
        )
    workflows = {name: model for name, model in models.items() if isinstance(model, Workflow)}
    if not workflows or len(workflows) < len(models):
        raise ParameterError(
            f"Expected a Workflow, or a dict of them by name, but got {type(flow).__name__}.",
            parameter="flow",
            hint='Declare one with uw.Workflow(time="date", target="sales").',
        )
    check_comparable("workflows", workflows.values(), "frequency")
    return workflows


def check_comparable(kind: str, models: Collection[object], *parameters: str) -> None:
    """Require `models` to agree on time, target and `parameters`. `kind` is their plural noun."""
    for parameter in ("time", "target", *parameters):
        if len(values := set(map(attrgetter(parameter), models))) > 1:
            raise ParameterError(
                f"The {kind} cannot be compared, because their {parameter} differs: "
                f"{' and '.join(sorted(map(format_value, values)))}.",
                parameter=parameter,
                hint="Test them one at a time.",
            )


def check_same_task(targets: Collection[Target]) -> None:
    if len({target.classes is None for target in targets}) > 1:
        name = format_value(next(iter(targets)).name)
        raise ParameterError(
            f"Some workflows predict {name} as a number, and some as classes.",
            parameter="task",
            hint=t"Give them the same {Arg('task')}.",
        )


def select_common_loss(models: Iterable[tuple[Workflow, Target]], reference: Target) -> Family:
    """Return the loss that all `models` minimize, or else the family of `reference`."""
    losses = {infer_loss(workflow.model, target.family) for workflow, target in models}
    return losses.pop() if len(losses) == 1 else reference.family


def select_reference_workflow(workflows: Mapping[str, Workflow]) -> tuple[str, list[str]]:
    """Select the workflow with the shortest label delay, then the finest groups.

    The baselines use its labels, so that no model is compared with a handicapped baseline.
    Returns its name, and a note if the workflows differ in those respects.
    """
    sort_keys = {
        name: (
            workflow.label_time or "",
            parse_duration(workflow.label_delay or 0, "label_delay", allow_zero=True),
            -len(workflow.roles.group),
            sorted(workflow.roles.group),
        )
        for name, workflow in workflows.items()
    }
    reference = min(sort_keys, key=sort_keys.__getitem__)
    if all(key == sort_keys[reference] for key in sort_keys.values()):
        return reference, []
    return reference, [
        "The workflows' label delays or groups differ. "
        f"The baselines use those of {format_value(reference)}."
    ]
