"""Select the model, groups, columns and points that a plot draws."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import polars as pl

from upweight.base.errors import Arg, ParameterError, format_list, format_value, validate_choice
from upweight.evaluation.result import Result
from upweight.evaluation.walk_forward.records import ModelRun

MAX_POINTS = 400
MAX_FACETS = 12


def select_run(result: Result, model: str | None) -> ModelRun:
    """Return the run named `model`, or the first run."""
    if model is None:
        return result.runs[0]
    runs = {run.name: run for run in result.runs}
    validate_choice("model", model, list(runs))
    return runs[model]


def get_group_labels(frame: pl.DataFrame, group_columns: Sequence[str]) -> pl.Series:
    """Return each row's group as text, which is empty if there are no group columns."""
    if not group_columns:
        return pl.repeat("", frame.height, eager=True).alias("group")
    values = [frame[name].cast(pl.String).fill_null("null") for name in group_columns]
    return pl.select(pl.concat_str(values, separator=", ").alias("group")).to_series()


def parse_groups(group_columns: Sequence[str], groups: object) -> list[str] | None:
    """Convert a `groups=` argument, which is None, one group or a list of groups, to labels."""
    if groups is None:
        return None
    check_is_grouped(group_columns, groups)
    is_composite_key = isinstance(groups, tuple) and len(group_columns) > 1
    is_single = is_composite_key or not isinstance(groups, list | tuple)
    values = [groups] if is_single else cast(Sequence[object], groups)
    if not 0 < len(values) <= MAX_FACETS:
        raise ParameterError(
            t"{Arg('groups')} names {len(values):,} groups.", hint=f"Name 1 to {MAX_FACETS}."
        )
    return [_format_group_label(group) for group in values]


def get_group_mask(labels: pl.Series, group: object) -> pl.Series:
    """Return which `labels` equal `group`. Raise `ParameterError` if none does."""
    mask = labels == _format_group_label(group)
    if not mask.any():
        raise ParameterError(
            f"There is no group {format_value(group)} to plot.",
            parameter="group",
            value=group,
            hint=f"Choose from {format_list(labels.unique(maintain_order=True))}.",
        )
    return mask


def check_is_grouped(group_columns: Sequence[str], group: object) -> None:
    """Raise `ParameterError` if a group is requested from data without groups."""
    if group is not None and not group_columns:
        raise ParameterError(
            t"{Arg('group', group)} was given, but there is no group column.", hint="Remove it."
        )


def select_outputs(frame: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """Return the first column as "time", and the outputs `names` without any `_` suffix.

    An output gains that suffix when one of the user's key columns has its name.
    """
    outputs = {name.rstrip("_"): frame[name] for name in frame.columns[1:]}
    return pl.DataFrame({"time": frame[:, 0], **{name: outputs[name] for name in names}})


def sample_evenly(values: pl.Series, max_count: int) -> pl.Series:
    """Return at most `max_count` evenly spaced elements, including the first and the last."""
    indices = np.linspace(0, len(values) - 1, min(max_count, len(values)))
    return values[indices.round().astype(np.int64)]


def assign_bins(values: pl.Series, max_bins: int) -> pl.Series:
    """Return each value's bin index. Bins hold equally many distinct values, except the last."""
    distinct = values.unique().sort()
    bin_size = math.ceil(len(distinct) / max_bins) or 1
    last_bin = max(len(distinct) // bin_size - 1, 0)
    return (distinct.search_sorted(values) // bin_size).clip(0, last_bin)


def downsample(frame: pl.DataFrame, max_points: int = MAX_POINTS) -> pl.DataFrame:
    """Average `frame` over at most `max_points` bins of its first column, which is the time."""
    bins = assign_bins(frame[:, 0], max_points).alias("#" + "".join(frame.columns))
    means = (pl.nth(index).fill_nan(None).mean() for index in range(1, frame.width))
    return frame.group_by(bins).agg(pl.nth(0).min(), *means)[:, 1:].sort(pl.nth(0))


def _format_group_label(group: object) -> str:
    """Format a value, or a tuple with one value per group column, as `get_group_labels` does."""
    values = group if isinstance(group, tuple) else (group,)
    return ", ".join(pl.Series([value]).cast(pl.String).fill_null("null")[0] for value in values)
