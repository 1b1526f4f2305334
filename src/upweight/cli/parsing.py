"""Parse flag values into library arguments: column names, durations, decays, models and levels."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

lazy from lightgbm import LGBMClassifier, LGBMRegressor
lazy from sklearn.utils import all_estimators

from upweight.base.errors import Arg, ParameterError, suggest_closest_match
from upweight.cli.messages import build_from_flag
from upweight.data.frames import check_columns_exist
from upweight.decay import Decay, Exponential, LinearDecay, PowerDecay, Window
from upweight.readers.options import match_column_name
lazy from upweight.pipeline.spec import MODEL_NAMES


def split_values(tokens: Sequence[str] | None, columns: Sequence[str] = ()) -> list[str]:
    """Split comma-separated tokens, except those that name one of `columns`."""
    return [
        value.strip()
        for token in tokens or ()
        for value in ([token] if match_column_name(token, columns) in columns else token.split(","))
        if value.strip()
    ]


def resolve_columns(tokens: Sequence[str] | None, columns: list[str]) -> list[str]:
    """Match `tokens` to `columns`, ignoring case and spacing, or raise `ColumnError`."""
    return [resolve_column(name, columns) for name in split_values(tokens, columns)]


def resolve_column(token: str, columns: list[str]) -> str:
    """Match `token` to one of `columns`, ignoring case and spacing, or raise `ColumnError`."""
    check_columns_exist(columns, [name := match_column_name(token, columns)])
    return name


def parse_scalar(token: str) -> str | float:
    """Return `token` as an int or a float if it is one, such as a duration on a numeric time."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(token)
    return token


def parse_decay_flag(token: str) -> Decay | str | float | None:
    """Convert a `--decay` value to a `decay=` argument.

    >>> parse_decay_flag("window:1y"), parse_decay_flag("base:0.99/1d"), parse_decay_flag("30")
    (Window(length='1y'), Exponential(base=0.99, per='1d'), 30)
    """
    kind, colon, arguments = token.strip().partition(":")
    if not colon:
        return None if kind.lower() == "none" else parse_scalar(kind)
    build_decay = partial(build_from_flag, f"--decay {token}")
    match kind.lower(), [parse_scalar(argument) for argument in arguments.split("/")]:
        case "window", [length]:
            return build_decay(Window, length=length)
        case "linear", [length]:
            return build_decay(LinearDecay, zero_at=length)
        case "power", [scale]:
            return build_decay(PowerDecay, scale=scale)
        case "power", [int() | float() as power, scale]:
            return build_decay(PowerDecay, power=power, scale=scale)
        case "base", [int() | float() as base, per]:
            return build_decay(Exponential, base=base, per=per)
    raise ParameterError(
        t"{Arg('decay', token)} is not a decay.",
        hint="Write auto, none, 90d, window:1y, linear:2y, power:30d, power:2/30d or "
        "base:0.999/1d.",
    )


def parse_model_flag(token: str) -> Any:
    """Convert a `--model` value to a built-in model's name, or to a seeded estimator."""
    if token.lower() in MODEL_NAMES:
        return token.lower()
    factories = dict(all_estimators(["regressor", "classifier"]))
    # By default LightGBM logs to standard output, which is reserved for results.
    factories |= {cls.__name__: partial(cls, verbose=-1) for cls in (LGBMClassifier, LGBMRegressor)}
    if token not in factories:
        raise ParameterError(
            t"{Arg('model', token)} is not known.",
            suggest_closest_match(token, [*MODEL_NAMES, *factories]),
            hint="Choose linear, trees, blend, or a class such as Ridge or LGBMRegressor.",
        )
    try:
        estimator = factories[token]()
    except TypeError:
        raise ParameterError(
            t"{Arg('model', token)} has required arguments.", hint="Use it from Python."
        ) from None
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=0)
    return estimator


def parse_level_flag(levels: list[float] | None) -> float | list[float] | None:
    """Unwrap a single `--level`, so that the bounds are named "lower" and "upper"."""
    return levels[0] if levels and len(levels) == 1 else levels
