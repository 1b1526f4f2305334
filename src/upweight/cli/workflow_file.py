"""The `--workflow` TOML file: flags by name, then `[[steps]]` tables."""

from pathlib import Path
from typing import Any
lazy import tomllib

from cyclopts import App, ArgumentCollection
from cyclopts.config import Dict

from upweight.base.errors import FileError, format_value, suggest_closest_match, warn
from upweight.cli import flags

_OUTPUT_KEYS = flags.get_flag_names(flags.JsonFlags)
# One file serves backtest, fit and forecast, and each ignores the keys of the others.
_KEYS = flags.get_flag_names(
    flags.RoleFlags,
    flags.ModelFlags,
    flags.StepFlags,
    flags.PredictionFlags,
    flags.BacktestFlags,
    flags.HoldoutFlags,
    flags.EventFlags,
    flags.ForecastFlags,
    flags.PlanningFlags,
    flags.TrainingFlags,
    flags.ReaderFlags,
    flags.ScaleFlags,
) - {"workflow", "same_time"} | {"steps"}
# Keys that would change the result, so ignoring one needs a warning.
_MODEL_KEYS = (
    "label_delay",
    "label_time",
    "importance",
    "frequency",
    "decay",
    "target_transform",
    "aggregate",
    "family",
    "exposure",
)


def read_workflow_file(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`, or raise `FileError`."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FileError(f"{path}: it cannot be read ({error.strerror}).", path=path) from None
    except (ValueError, RecursionError) as error:
        raise FileError(
            f"{path}: it is not valid TOML: {error}.",
            path=path,
            hint='Write lines such as target = "sales".',
        ) from None


def apply_workflow_file(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Fill the flags that are absent from the command line from the `--workflow` file."""
    command_flags = {argument.name: argument for argument in arguments}
    if "--workflow" not in command_flags or not (tokens := command_flags["--workflow"].tokens):
        return
    path, values = Path(tokens[-1].value), {}
    for key, value in read_workflow_file(path).items():
        name = key.replace("-", "_")
        flag = flags.format_flag(name)
        if name in _OUTPUT_KEYS:
            raise FileError(
                f"{path}: {format_value(key)} is not part of a workflow.",
                path=path,
                hint=f"Remove it from the file, and pass {flag} on the command line.",
            )
        if name not in _KEYS:
            raise FileError(
                f"{path}: {format_value(key)} is not a setting.",
                suggest_closest_match(name, sorted(_KEYS)),
                path=path,
                hint=f"The settings are the flags that upweight {commands[0]} --help lists.",
            )
        if flag in command_flags:
            values[flag[2:]] = ["none"] if name == "features" and value == [] else value
        elif name in _MODEL_KEYS:
            warn(f"{path}: upweight {commands[0]} does not use {format_value(key)}.")
    Dict(values, source=str(path), use_commands_as_keys=False)(app, commands, arguments)
