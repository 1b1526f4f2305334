"""Build steps from flags and from a workflow file's `[[steps]]` tables."""

import inspect
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from upweight import steps
from upweight.base.errors import (
    FileError,
    ParameterError,
    UpweightError,
    format_list,
    format_value,
    suggest_closest_match,
)
from upweight.cli.flags import StepFlags
from upweight.cli.messages import build_from_flag
from upweight.cli.parsing import parse_scalar, resolve_column, resolve_columns, split_values
from upweight.cli.workflow_file import read_workflow_file
from upweight.readers.options import match_column_name


def _list_step_classes() -> dict[str, Callable[..., steps.Step]]:
    return {
        name: cls
        for name, cls in inspect.getmembers(steps, inspect.isclass)
        if issubclass(cls, steps.Step) and cls is not steps.Step
    }


def build_steps(flags: StepFlags, columns: list[str], target: str) -> list[steps.Step]:
    """Return the steps that add features, then the workflow file's, then those that rescale."""
    built: list[steps.Step] = []
    if flags.calendar:
        built.append(build_from_flag("--calendar", steps.Calendar))
    if flags.holidays:
        flag = f"--holidays {flags.holidays}"
        flag += f" --holiday-period {flags.holiday_period}" if flags.holiday_period else ""
        flag += f" --holiday-label {flags.holiday_label}" if flags.holiday_label else ""
        build_holidays = partial(steps.Holidays, flags.holidays, label=flags.holiday_label)
        built.append(build_from_flag(flag, build_holidays, period=flags.holiday_period))
    elif flags.holiday_period or flags.holiday_label:
        raise ParameterError("--holiday-period and --holiday-label apply only with --holidays.")
    for token in split_values(flags.seasonal):
        period = parse_scalar(token)
        built.append(build_from_flag(f"--seasonal {token}", steps.Seasonal, period=period))
    for flag, tokens, class_name, parameter in (
        ("--lag", flags.lag, "Lag", "ago"),
        ("--lag-rows", flags.lag_rows, "Lag", "rows"),
        ("--rolling", flags.rolling, "Rolling", "over"),
    ):
        for token in split_values(tokens):
            name, _, length = token.rpartition(":")
            column = resolve_column(name, columns) if name else target
            cls, arguments = getattr(steps, class_name), {parameter: parse_scalar(length)}
            built.append(build_from_flag(f"{flag} {token}", cls, column, **arguments))
    if flags.log:
        names = resolve_columns(flags.log, columns)
        built.append(build_from_flag(f"--log {shlex.join(names)}", steps.Log, names))
    if flags.spline:
        names = resolve_columns(flags.spline, columns)
        built.append(build_from_flag(f"--spline {shlex.join(names)}", steps.Spline, names))
    for token in split_values(flags.interaction):
        if len(pair := token.split(":")) != 2:
            raise ParameterError(
                f"--interaction {token} is not two columns.",
                hint="For example, --interaction price:region.",
            )
        names = [match_column_name(name, columns) for name in pair]
        built.append(build_from_flag(f"--interaction {token}", steps.Interaction, *names))
    if flags.matchup:
        if len(names := resolve_columns(flags.matchup, columns)) != 2:
            raise ParameterError(
                f"--matchup takes two columns, but got {format_list(names)}.",
                hint="For example, --matchup home away.",
            )
        built.append(build_from_flag(f"--matchup {' '.join(names)}", steps.Matchup, *names))
    if flags.workflow:
        built += _read_steps(flags.workflow, columns)
    if flags.normalize:
        built.append(build_from_flag("--normalize", steps.Normalize))
    if flags.pca is not None:
        is_count = flags.pca >= 1 and flags.pca.is_integer()
        size = {"components": int(flags.pca)} if is_count else {"variance": flags.pca}
        built.append(build_from_flag(f"--pca {flags.pca:g}", steps.PCA, **size))
    return built


def get_step_columns(flags: StepFlags) -> list[str]:
    """Return the column names that the step flags mention, as written."""
    tokens = split_values([*(flags.lag or ()), *(flags.lag_rows or ()), *(flags.rolling or ())])
    return [
        *(flags.log or ()),
        *(flags.matchup or ()),
        *(flags.spline or ()),
        *(name for token in split_values(flags.interaction) for name in token.split(":")),
        *(token.rpartition(":")[0] for token in tokens),
    ]


def _read_steps(path: Path, columns: list[str]) -> list[steps.Step]:
    entries = read_workflow_file(path).get("steps", [])
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise FileError(
            f"{path}: steps must be tables.",
            path=path,
            hint='Write [[steps]], then a line such as step = "Lag".',
        )
    return [
        _build_step(entry, f"{path}, step {number}", columns)
        for number, entry in enumerate(entries, 1)
    ]


def _build_step(entry: dict[str, Any], location: str, columns: list[str]) -> steps.Step:
    arguments, class_names = dict(entry), list(_list_step_classes())
    class_name = match_column_name(str(arguments.pop("step", "")), class_names)
    if class_name not in class_names:
        raise FileError(
            f"{location}: step = {format_value(class_name)} is not known.",
            suggest_closest_match(class_name, class_names),
            hint=f"Choose from {format_list(class_names, max_count=20)}.",
        )
    if (names := arguments.get("columns")) is not None:
        names = names if isinstance(names, list) else [names]
        arguments["columns"] = [match_column_name(str(name), columns) for name in names]
    for key in arguments.keys() & {"a", "b"}:
        arguments[key] = match_column_name(str(arguments[key]), columns)
    cls = _list_step_classes()[class_name]
    signature = inspect.signature(cls)
    try:
        signature.bind(**arguments)
        return cls(**arguments)
    except TypeError as error:
        parameters = [name for name in signature.parameters if name != "learned"]
        raise FileError(
            f"{location}: {error}.", hint=f"{class_name} takes {format_list(parameters)}."
        ) from None
    except UpweightError as error:
        # The file uses Python's argument names, so they are not rendered as flags.
        raise FileError(f"{location}: {error}") from None
