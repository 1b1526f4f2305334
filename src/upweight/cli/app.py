"""The command registry. Command modules import the library lazily, so that `--help` is fast."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import wraps

from cyclopts import App, Group, Parameter

from upweight.base.version import __version__
from upweight.cli.backtest_command import run_backtest, run_demo
from upweight.cli.compile_command import run_compile
from upweight.cli.drift_command import run_drift
from upweight.cli.explain_command import run_explain
from upweight.cli.fit_commands import run_fit, run_predict, run_update
from upweight.cli.flags import OPTIONS_GROUP, Flags, format_flag
from upweight.cli.forecast_command import run_forecast
from upweight.cli.track_command import run_track
from upweight.cli.weights_command import run_weights
from upweight.cli.workflow_file import apply_workflow_file

type Command = Callable[..., int | None]

# Each command's function and usage examples, in the order of the help page.
_COMMANDS: dict[str, tuple[Command, list[str]]] = {
    "backtest": (run_backtest, ["sales.csv --time date --target units --lag 7d"]),
    "fit": (run_fit, ["sales.csv --time date --target units --save sales.fit"]),
    "predict": (run_predict, ["tomorrow.csv --fit sales.fit --level 0.9 --output out.csv"]),
    "update": (run_update, ["today.csv --fit sales.fit"]),
    "explain": (run_explain, ["tomorrow.csv --fit sales.fit"]),
    "forecast": (
        run_forecast,
        [
            "sales.csv --target units --group store --horizon 12",
            "log.csv --target paid --step 1d --aggregate sum --horizon 7",
        ],
    ),
    "drift": (run_drift, ["sales.csv --time date --target units --report drift.html"]),
    "track": (
        run_track,
        [
            "returns.csv --time date --x market --y stock",
            "prices.csv --time date --prices --holdings AAPL=0.6 AXP=0.4",
        ],
    ),
    "weights": (run_weights, ["sales.csv --time date --decay 90d --output weighted.csv"]),
    "compile": (run_compile, [""]),
    "demo": (run_demo, ["--report chicago.html"]),
}


def _format_examples(examples: list[str]) -> str:
    return "Example:\n" + "".join(f"  upweight {example}\n" for example in examples)


def create_app(arguments: Sequence[str] = ()) -> App:
    """Return the parser of every command, or of the one that `arguments` run."""
    app = App(
        name="upweight",
        help="Learn how fast to forget: recency-weighted models, judged by walk-forward test.",
        help_epilogue=_format_examples(
            ["demo", "backtest sales.csv --time date --target units --report a.html"]
        ),
        version=__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative=(), show_default=False),
        group_arguments=Group("Arguments", sort_key=0),
        group_parameters=OPTIONS_GROUP,
        config=apply_workflow_file,
        print_error=False,
        exit_on_error=False,
        result_action="return_value",
    )
    is_command = bool(arguments) and arguments[0] in _COMMANDS
    for index, name in enumerate(arguments[:1] if is_command else _COMMANDS):
        function, examples = _COMMANDS[name]
        function = _hide_unused_flags(function, arguments) if is_command else function
        epilogue = _format_examples([f"{name} {example}" for example in examples])
        app.command(function, name=name, sort_key=index, help_epilogue=epilogue)
    return app


def _hide_unused_flags(function: Command, arguments: Sequence[str]) -> Command:
    """Drop the optional flag sets that `arguments` do not use: each flag takes 0.3 ms to declare.

    Help, suggestions for a mistyped flag, aliases and workflow files still see every flag.
    """
    options = {token.partition("=")[0] for token in arguments if token.startswith("-")}
    signature, parameters, known_flags = inspect.signature(function), [], set()
    for parameter in signature.parameters.values():
        flag_set = parameter.annotation
        has_flags = is_dataclass(flag_set)
        flags = {format_flag(field.name) for field in fields(flag_set)} if has_flags else set()
        known_flags |= flags - {"--workflow"}
        if flags & options or not isinstance(parameter.default, Flags):
            parameters.append(parameter)
    if not options <= known_flags:
        return function
    wrapper = wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
    vars(wrapper)["__signature__"] = signature.replace(parameters=parameters)
    return wrapper
