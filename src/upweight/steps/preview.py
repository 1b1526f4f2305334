"""Compute a workflow's features without fitting its model."""

from typing import Any

import polars as pl

from upweight.data.frames import Frame, FrameFormat, check_columns_exist, check_not_empty, to_polars
from upweight.data.time_axis import TimeAxis
from upweight.steps.recipe import Recipe


def preview(flow: Any, data: Frame) -> Frame:
    """Return the features that a workflow's steps compute from `data`.

    Parameters
    ----------
    flow : Workflow
    data : DataFrame
        Steps that learn use all of it, as in `flow.fit(data)`.

    Returns
    -------
    DataFrame
        The time, the group and the features of each row. A row with too little history has nulls.

    Raises
    ------
    UpweightError
        If a column is missing, or a step rejects the data.
    """
    rows, roles = to_polars(data), flow.roles
    check_columns_exist(rows.columns, [*roles.key_columns, roles.target, *roles.weight_columns])
    check_not_empty(rows)
    time_axis = TimeAxis.from_times(rows[roles.time])
    recipe = Recipe.plan(flow.steps, roles, flow.features, rows, time_axis)
    if recipe.requires_learning or recipe.affine_steps:
        recipe = recipe.learn_all(rows)
    frame = recipe.transform(rows).frame
    names = dict.fromkeys([*roles.key_columns, *recipe.features])
    return FrameFormat.from_frame(data).convert_rows(pl.DataFrame([frame[name] for name in names]))
