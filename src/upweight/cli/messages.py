"""Render the library's messages in command-line syntax, and print them to standard error."""

import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any

lazy from rich.style import Style

from upweight.base import progress
from upweight.base.errors import (
    Arg,
    Call,
    Message,
    ParameterError,
    PerInterface,
    Reference,
    Text,
    UpweightWarning,
    format_value,
)
from upweight.cli.flags import Flags, format_flag, get_flag_names
lazy from upweight.base.jit import observe_compilation

# Parameters whose flag has another name. "{}" is the value.
_FLAG_TEMPLATES = {
    "ago": "--lag {}",
    "client": "--workers",
    "components": "--pca {}",
    "half_life": "--decay {}",
    "label": "--holiday-label {}",
    "over": "--rolling {}",
    "period": "--seasonal {}",
    "power": "--decay power:{}/30d",
    "rows": "--lag-rows {}",
    "trusted": "--trust",
    "variance": "--pca {}",
}
# The equivalent of a call, by the last component of its dotted name.
_CALL_EQUIVALENTS = {
    **{name: f"upweight {name}" for name in ("backtest", "fit", "predict", "update", "weights")},
    "Calendar": "--calendar",
    "Forecaster": "upweight forecast",
    "Holidays": "--holidays",
    "Lag": "--lag",
    "Log": "--log",
    "Spline": "--spline",
    "Interaction": "--interaction",
    "Matchup": "--matchup",
    "Normalize": "--normalize",
    "PCA": "--pca",
    "Rolling": "--rolling",
    "Seasonal": "--seasonal",
    "Workflow": "upweight backtest",
    "covariance": "upweight track",
    "evaluate": "upweight backtest --test",
    "save": "upweight fit --save",
    "slopes": "upweight track --x --y",
    "splits": "--hold-out or --start",
}
# C0 and C1 controls except tab and newline, and bidirectional overrides.
_TERMINAL_ESCAPES = {
    code: repr(chr(code))[1:-1]
    for start, stop in ((0, 9), (11, 32), (0x7F, 0xA0), (0x202A, 0x202F), (0x2066, 0x206A))
    for code in range(start, stop)
}
_COMPILE_NOTICE = "Compiling for this machine. This happens once: later runs start quickly."


class UsageError(ParameterError):
    """A required flag is missing. The exit status is 2."""


@dataclass(frozen=True)
class _Invocation:
    arguments: list[str]
    # From the Python syntax of a step, a decay or one of their arguments to the flag that built it.
    source_flags: dict[str, str] = field(default_factory=dict)


_invocation: ContextVar[_Invocation] = ContextVar("invocation")


def start_invocation(arguments: list[str]) -> None:
    """Record the arguments of the command that is about to run."""
    _invocation.set(_Invocation(arguments))


def format_command_line() -> str:
    """Return the shell command that repeats this run."""
    return shlex.join(["upweight", *_invocation.get().arguments])


def build_from_flag[T](flag: str, factory: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Return `factory(*args, **kwargs)`. Messages then refer to it, and to `kwargs`, as `flag`."""
    source_flags = get_source_flags()
    source_flags |= {str(Arg(name, value)): flag for name, value in kwargs.items()}
    instance = factory(*args, **kwargs)
    source_flags[repr(instance)] = flag
    return instance


def copy_source_flags(originals: Iterable[object], copies: Iterable[object]) -> None:
    """Refer to each of `copies`, such as a fitted step, by the flag that built its original."""
    source_flags = get_source_flags()
    for original, copy in zip(originals, copies, strict=False):
        if flag := source_flags.get(repr(original)):
            source_flags[repr(copy)] = flag


def render_message(text: Text) -> str:
    """Render parameters as flags and calls as commands, and escape terminal control codes.

    >>> render_message(t"Pass {Arg('label_delay', '2d')} or {Arg('decay', None)}, not x=1.")
    'Pass --label-delay 2d or --decay none, not x=1.'
    """
    return escape_terminal_codes("".join(map(_render_part, Message(text).parts)))


def replace_with_flags(text: str) -> str:
    """Replace the repr of each step or decay that a flag built with that flag."""
    for source, flag in get_source_flags().items():
        text = text.replace(source, flag) if source.endswith(")") else text
    return text


def escape_terminal_codes(text: str) -> str:
    """Escape control characters other than tab and newline."""
    return text.translate(_TERMINAL_ESCAPES)


def print_status(text: Text) -> None:
    """Print a line to standard error."""
    progress.print_status(render_message(text))


def print_error(text: Text) -> None:
    """Print an error message to standard error."""
    _print_labelled("Error:", "red", text)


def print_warning(warning: Warning | str) -> None:
    """Print a warning, from upweight or from another library, to standard error."""
    text = warning.message if isinstance(warning, UpweightWarning) else str(warning)
    _print_labelled("Warning:", "yellow", text)


@contextmanager
def track_computation(title: str) -> Iterator[None]:
    """Display progress, and a notice if kernels are compiled instead of loaded from the cache."""
    print_notice = cache(lambda: print_status(_COMPILE_NOTICE))
    with observe_compilation(lambda _: print_notice()), progress.track_progress(title):
        yield


def _print_labelled(label: str, color: str, text: Text) -> None:
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        label = Style(color=color, bold=True).render(label)
    # A line that applies only to Python is empty here.
    lines = filter(str.strip, render_message(text).split("\n"))
    progress.print_status(f"{label} {'\n'.join(lines)}")


def get_source_flags() -> dict[str, str]:
    """Return this invocation's mutable map from Python syntax to the flags that stand for it."""
    return _invocation.get(_Invocation([])).source_flags


def _render_part(part: str | Reference) -> str:
    match part:
        case str():
            return part
        case PerInterface():
            return "".join(map(_render_part, part.cli.parts))
        case Call(name):
            return _CALL_EQUIVALENTS.get(name.partition("(")[0].rpartition(".")[2], name)
        case _ if flag := get_source_flags().get(str(part)):
            return flag
        case Arg(name, value) if name in _FLAG_TEMPLATES or name in get_flag_names(Flags):
            if value is False:
                return f"no {format_flag(name)}"
            template = _FLAG_TEMPLATES.get(name, format_flag(name) + " {}")
            return template.format(_format_flag_value(value)).rstrip()
    return str(part)


def _format_flag_value(value: object) -> str:
    match value:
        case _ if value is ... or value is True:
            return ""
        case None | []:
            return "none"
        case list() | tuple():
            return " ".join(map(_format_flag_value, value)).strip()
        case str():
            return shlex.quote(value if len(value) <= 60 else value[:57] + "...")
    return get_source_flags().get(repr(value), "").partition(" ")[2] or format_value(value)
