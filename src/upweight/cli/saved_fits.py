"""Save and load a fit together with the options that its training file was read with."""

import pkgutil
from pathlib import Path
from typing import Any

import upweight as uw
from upweight import storage
from upweight.base.errors import Arg, ParameterError
from upweight.cli.flags import ReaderFlags, SavedFitFlags
from upweight.cli.inputs import InputTable, SourceOptions, load_related_table
from upweight.cli.messages import get_source_flags, print_status

_OPTIONS_KEY, _FLAGS_KEY = "reading", "flags"


def save_fit(fit: Any, path: Path, source_options: SourceOptions) -> None:
    """Save `fit` and `source_options`, which one day's rows are often too few to detect."""
    flags = {source: flag for source, flag in get_source_flags().items() if source.endswith(")")}
    storage.save(fit, path, extra={_OPTIONS_KEY: source_options, _FLAGS_KEY: flags})
    print_status(f"Saved the fit to {path}.")


def load_fit(flags: SavedFitFlags) -> tuple[Any, SourceOptions]:
    """Return the saved fit and its reader options, which are empty if Python saved it."""
    trusted = [_import_class(name) for name in flags.trust or ()]
    fit, extra = storage.load_with_extra(flags.fit, trusted=trusted)
    get_source_flags().update(extra.get(_FLAGS_KEY, {}))
    return fit, extra.get(_OPTIONS_KEY, {})


def get_used_columns(fit: Any) -> list[str]:
    """Return the names of the columns that `fit` reads."""
    roles = fit.recipe.roles
    past_features = () if isinstance(fit, uw.Fit) else fit.forecaster.past_features
    inputs = [*fit.recipe.input_columns, *past_features]
    return [*roles.key_columns, roles.target, *roles.weight_columns, *inputs]


def load_prediction_table(
    fit: Any,
    file: str,
    reader: ReaderFlags,
    source_options: SourceOptions,
    keep: list[str] | None = None,
) -> InputTable:
    """Read rows to predict, as the training file was read. They need no labels or weights."""
    roles, columns = fit.recipe.roles, get_used_columns(fit)
    optional = [roles.target, *{*roles.weight_columns} - {roles.exposure}]
    return load_related_table(
        file, reader, roles.time, source_options, columns, keep, training_only_columns=optional
    )


def _import_class(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ParameterError(
            t"{Arg('trust', name)} cannot be imported: {error}.",
            hint="Give the module and the class, such as my_steps.Square. "
            "A module of your own must be installed, or on PYTHONPATH.",
        ) from error
