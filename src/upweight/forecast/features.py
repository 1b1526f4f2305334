"""Plan and encode the user's features, for past rows and for the rows to forecast."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from upweight.base import limits
from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.base.errors import (
    Arg,
    Call,
    DataError,
    LimitError,
    ParameterError,
    PerInterface,
    format_count,
    format_list,
    format_value,
)
from upweight.data.encoder import EncodedBatch, FeatureEncoder
from upweight.data.frames import Frame, check_columns_exist, to_polars
from upweight.data.leakage import LEAK_CHECK_ROW_COUNT
from upweight.data.roles import GroupIndex
from upweight.forecast.frequency import Frequency
from upweight.forecast.panel import Panel, PanelRows, format_row_keys
from upweight.pipeline.dataset import check_leakage
from upweight.steps.affine import PCA
from upweight.steps.base import Step, get_valid_mask
from upweight.steps.holidays import Holidays
from upweight.steps.recipe import Recipe

_MAX_FLEXIBLE_COUNT = 6
_FUTURE_HINT = PerInterface(
    python="fit.future() lists the rows. Fill in its columns, and pass it to predict.",
    cli="Give each of those rows its time, group and features.",
)


def plan_recipe(panel: Panel, known_row_count: int | None = None) -> Recipe:
    """Return the recipe, with any step that learns trained on the first `known_row_count` rows.

    Normalize and DropConstant are not applied, since they would change no forecast.
    """
    spec, frame = panel.spec.to_workflow(), panel.table.frame
    steps = (*spec.steps, *_list_holiday_steps(spec.steps))
    recipe = Recipe.plan(steps, spec.roles, spec.features, frame, panel.time_axis)
    recipe = recipe.learn(frame[:known_row_count])
    if any(isinstance(step, PCA) for step in recipe.affine_steps):
        raise ParameterError(
            "A forecaster does not take a PCA step.",
            parameter="steps",
            hint=t"Pass the columns themselves as features, or use {Call('uw.Workflow')}.",
        )
    return recipe


def _list_holiday_steps(steps: Sequence[Step]) -> list[Step]:
    """Return a step with a column per holiday, if `steps` flags a country's only in one column."""
    calendars = [step for step in steps if isinstance(step, Holidays) and step.country]
    if any(step.only for step in calendars):
        return []
    return [replace(step, only="each", dates=None, learned=None) for step in calendars[:1]]


def select_flexible_columns(recipe: Recipe, encoder: FeatureEncoder) -> tuple[int, ...] | None:
    """Return the first few numeric columns, except single holidays; None without features."""
    if not recipe.features:
        return None
    names = enumerate(feature.name for feature in encoder.numeric_features)
    indices = [index for index, name in names if not name.startswith("holiday_")]
    return tuple(indices[:_MAX_FLEXIBLE_COUNT])


def find_leak_columns(rows: pl.DataFrame, recipe: Recipe) -> tuple[str, ...]:
    """Return the features that reconstruct the target, with a warning if there are any."""
    if not recipe.input_columns:
        return ()
    return check_leakage(recipe.transform(rows.tail(LEAK_CHECK_ROW_COUNT)).frame, recipe)


def encode_features(
    encoder: FeatureEncoder,
    rows: pl.DataFrame,
    ticks: Floats,
    queries: pl.DataFrame,
    available_row_counts: Ints,
) -> EncodedBatch:
    """Encode labelled `rows`, and `queries` that each see the given number of those rows."""
    if (column_count := encoder.count_columns_with(rows)) > limits.MAX_FORECAST_COLUMNS:
        raise LimitError(
            f"The features make {format_count(column_count, 'column')}, counting each level of a "
            f"category, and a forecaster takes {limits.MAX_FORECAST_COLUMNS}.",
            hint=t"Choose fewer. A column that identifies each series belongs in {Arg('group')}.",
        )
    weights = np.broadcast_to(1.0, len(ticks))
    return encoder.encode(rows, find_run_offsets(ticks), weights, queries, available_row_counts)


def join_future_inputs(
    keys: pl.DataFrame, future: Frame, recipe: Recipe, groups: GroupIndex, tolerance: float
) -> pl.DataFrame:
    """Look up the recipe's input columns for the rows to forecast.

    Parameters
    ----------
    keys : the time and group of each row to forecast.
    future : the user's table of future values. Its other rows are ignored.
    recipe, groups : those of the fit.
    tolerance : the largest difference, in ticks, between matching times.

    Returns
    -------
    `keys`, with the input columns.

    Raises
    ------
    DataError
        If a row is absent or repeated in `future`, or has a missing value.
    """
    roles, names, time_axis = recipe.roles, recipe.input_columns, recipe.time_axis
    if not names:
        return keys
    if future is None:
        raise DataError(
            f"The forecast needs {format_list(names)} for "
            f"{format_count(keys.height, 'future row')}.",
            f"They are {format_row_keys(keys, roles)}.",
            hint=PerInterface(_FUTURE_HINT.python, t"Give them in a file, with {Arg('future')}."),
        )
    frame = to_polars(future, [*roles.key_columns, *names])
    check_columns_exist(frame.columns, [*roles.key_columns, *names])
    key_ticks, key_times = np.unique(time_axis.to_ticks(keys[roles.time]), return_inverse=True)
    ticks, series = time_axis.to_ticks(frame[roles.time]), groups.get_indices(frame)
    times = np.searchsorted(key_ticks + tolerance, ticks).clip(max=len(key_ticks) - 1)
    rows = np.flatnonzero((np.abs(key_ticks[times] - ticks) <= tolerance) & (series >= 0))
    row_ids = series[rows] * len(key_ticks) + times[rows]
    key_ids = groups.get_indices(keys) * len(key_ticks) + key_times
    order = np.argsort(row_ids)
    starts, stops = (np.searchsorted(row_ids[order], ids) for ids in (key_ids, key_ids + 1))
    for is_invalid, problem in (stops == starts, "lacks"), (stops > starts + 1, "repeats"):
        if is_invalid.any():
            raise DataError(
                f"The future table {problem} {format_count(int(is_invalid.sum()), 'row')} "
                f"for which the forecast needs {format_list(names)}.",
                f"They are {format_row_keys(keys.filter(is_invalid), roles)}.",
                hint=_FUTURE_HINT,
            )
    columns = [frame[name].gather(rows[order[starts]]) for name in names]
    for column in columns:
        if (is_missing := ~get_valid_mask(column)).any():
            raise DataError(
                f"{format_value(column.name)} is missing in "
                f"{format_count(int(is_missing.sum()), 'future row')}.",
                f"They are {format_row_keys(keys.filter(is_missing), roles)}.",
                column=column.name,
                hint="Give each a value, or fit again without that feature.",
            )
    return keys.hstack(columns)


def encode_panel(
    panel: Panel, frequency: Frequency, recipe: Recipe, encoder: FeatureEncoder
) -> tuple[PanelRows, Recipe, dict[str, int]]:
    """Return the labelled rows, the recipe after them, and each feature's imputed count."""
    frame, ticks = panel.table.frame, panel.table.ticks[panel.labelled]
    steps = panel.to_steps(frequency, panel.labelled)
    features = recipe.transform(frame).frame[panel.labelled]
    encoded = encode_features(encoder, features, ticks, features.clear(), np.empty(0, np.int64))
    rows = panel.build_rows(steps, encoded.x)
    if recipe.stages:
        # Rows after a series' last label will be passed again, as the future or in an update.
        last_ticks = np.full(len(panel.groups) + 1, -np.inf)
        np.maximum.at(last_ticks, panel.series[panel.labelled], ticks)
        recipe = recipe.update_tail(frame.filter(panel.table.ticks <= last_ticks[panel.series]))
    return rows, recipe, dict(+encoded.imputed_counts)
