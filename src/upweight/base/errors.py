"""Error and warning types, and messages that refer to the API by structure.

A message is a `str` in Python syntax that also keeps its references to parameters and calls, so
that the command line can render them as flags and commands without parsing text.
"""

import difflib
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from string.templatelib import Interpolation, Template, convert
from typing import Self

_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"
_collected_warnings: ContextVar[list[Message] | None] = ContextVar("warnings", default=None)


@dataclass(frozen=True)
class Arg:
    """A parameter, with or without a value: `season=7` in Python, `--season 7` as a flag."""

    name: str
    value: object = ...

    def __str__(self) -> str:
        return f"{self.name}={'' if self.value is ... else format_value(self.value)}"


@dataclass(frozen=True)
class Call:
    """A public function, class or method: `fit.update` in Python, `upweight update` in a shell."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Repr:
    """A `{value!r}` field. The command line replaces it with the flag that built the value."""

    text: str

    def __str__(self) -> str:
        return self.text


class PerInterface:
    """Text that differs between Python and the command line. Either side may be empty."""

    def __init__(self, python: Text = "", cli: Text = "") -> None:
        self.python, self.cli = Message(python), Message(cli)

    def __str__(self) -> str:
        return self.python


type Reference = Arg | Call | Repr | PerInterface
type Text = str | Template | Reference


class Message(str):
    """The concatenation of `texts` in Python syntax. `parts` keeps the references.

    An f-string, `+` or `str.join` returns a plain `str`. To keep the references, interpolate the
    message in a t-string or use `Message.join`.

    >>> message = Message(t"Pass {Arg('season', 7)} for {2500:,} rows.")
    >>> message, message.parts[1]
    ('Pass season=7 for 2,500 rows.', Arg(name='season', value=7))
    """

    parts: tuple[str | Reference, ...]

    def __new__(cls, *texts: Text) -> Self:
        parts = tuple(part for text in texts for part in _iterate_parts(text))
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message

    def join(self, texts: Iterable[Text], /) -> Message:
        """Like `str.join`, but keep the references of `texts`."""
        return Message(*[part for text in texts for part in (self, text)][1:])


def _iterate_parts(text: Text) -> Iterator[str | Reference]:
    """Flatten nested templates and messages to strings and references."""
    if isinstance(text, Message):
        yield from text.parts
    elif not isinstance(text, Template):
        yield text
    else:
        for item in text:
            match item:
                case str():
                    yield item
                case Interpolation(value, _, "r", ""):
                    yield Repr(repr(value))
                case Interpolation(
                    Template() | Message() | Arg() | Call() | PerInterface() as value, _, None, ""
                ):
                    yield from _iterate_parts(value)
                case _:
                    yield format(convert(item.value, item.conversion), item.format_spec)


class UpweightError(ValueError):
    """The input cannot be used. Base class of every error that upweight raises for bad input.

    Parameters
    ----------
    *lines
        The cause, then examples from the user's data. Empty lines are dropped.
    parameter, value
        The parameter at fault and its value. By default, the first `Arg` of the first line.
    expected
        What `parameter` accepts, as a noun phrase. With `parameter`, it generates the first line.
    hint
        The next step. It is the last line of the message.
    column
        The name of the column at fault.
    path
        The file or directory at fault.

    Attributes
    ----------
    message : Message
        The full text. Each keyword parameter is also an attribute, None where it does not apply.
    reason : Message
        The first line.
    """

    def __init__(
        self,
        *lines: Text,
        parameter: str | None = None,
        value: object = ...,
        expected: Text | None = None,
        hint: Text | None = None,
        column: str | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        argument = Arg(parameter, value) if parameter else None
        if argument and expected:
            lines = (t"{argument} is invalid: expected {expected}.", *lines)
        messages = [message for line in (*lines, hint or "") if (message := Message(line))]
        if argument is None and messages:
            argument = next((part for part in messages[0].parts if isinstance(part, Arg)), None)
        if argument and value is ...:
            value = argument.value
        self.message = Message("\n  ").join(messages)
        self.reason = Message(*messages[:1])
        self.parameter = argument.name if argument else None
        self.value = None if value is ... else value
        self.expected = Message(expected) if expected else None
        self.hint = Message(hint) if hint else None
        self.column = column
        self.path = path
        super().__init__(self.message)

    def append_line(self, line: Text) -> None:
        """Add a last line to the message."""
        self.message = Message("\n  ").join([self.message, line])
        self.args = (self.message,)


class ParameterError(UpweightError):
    """An argument is invalid, or conflicts with another argument."""


class ColumnError(UpweightError):
    """A column is missing, duplicated, or has a dtype that its role does not accept."""


class DataError(UpweightError):
    """The values or the number of rows do not allow the operation."""


class FileError(UpweightError):
    """A data file cannot be read or parsed, or an output cannot be written."""


class LimitError(UpweightError):
    """The input exceeds a documented size limit."""


class StorageError(UpweightError):
    """A fit cannot be saved, or a saved fit is corrupt, untrusted or incompatible."""


class EstimatorError(UpweightError):
    """A user-supplied estimator or step failed, or does not follow its protocol."""


class WorkerError(UpweightError):
    """A Dask cluster is unreachable, or one of its workers failed."""


class UpweightWarning(UserWarning):
    """The call succeeded, but its result may not be what the user expects."""

    def __init__(self, message: Text = "") -> None:
        self.message = Message(message)
        super().__init__(self.message)


def warn(*texts: Text) -> None:
    """Issue an `UpweightWarning`, attributed to the first stack frame outside the package."""
    if (messages := _collected_warnings.get()) is not None:
        messages.append(Message(*texts))
    else:
        warnings.warn(UpweightWarning(Message(*texts)), skip_file_prefixes=(_PACKAGE_DIRECTORY,))


@contextmanager
def collect_warnings() -> Iterator[list[Message]]:
    """Yield a list that takes this thread's `warn` messages, so that a task can return them."""
    messages: list[Message] = []
    with _collected_warnings.set(messages):
        yield messages


def format_value(value: object) -> str:
    """Format a user's value for a message: at most 60 characters, with text quoted and escaped."""
    text = repr(value) if isinstance(value, str) else str(value)
    if "\n" in text:
        return f"<{type(value).__name__}>"
    return text if len(text) <= 60 else text[:57] + "..."


def format_list(values: Iterable[object], max_count: int = 8) -> str:
    """Format the first `max_count` values, followed by the number of omitted ones."""
    values = list(values)
    more = f" and {len(values) - max_count:,} more" if len(values) > max_count else ""
    return ", ".join(format_value(value) for value in values[:max_count]) + more


def format_count(number: float, noun: str) -> str:
    """Format a count with its noun: "1 row", "2,500 rows"."""
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def suggest_closest_match(name: object, choices: Sequence[str]) -> str:
    """Return "Did you mean ...?" with the choice most similar to `name`, or "" if none is."""
    folded = {choice.strip().casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(str(name).strip().casefold(), folded, n=1)
    return f"Did you mean {format_value(folded[matches[0]])}?" if matches else ""


def validate_choice(parameter: str, value: object, choices: Sequence[str | None]) -> None:
    """Raise `ParameterError` if `value` is not in `choices`."""
    if not (value is None or isinstance(value, str)) or value not in choices:
        names = [choice for choice in choices if choice]
        options = PerInterface(format_list(choices, 20), format_list(names, 20))
        raise ParameterError(
            t"{Arg(parameter, value)} is not known.",
            suggest_closest_match(value, names),
            hint=t"Choose from {options}.",
        )
