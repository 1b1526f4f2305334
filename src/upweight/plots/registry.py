"""A result's plots by name, and the overview that combines four of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from upweight.base.errors import validate_choice
from upweight.evaluation.result import Result
from upweight.plots import accuracy, decay, paths
from upweight.plots.style import compose_plots


def overview(result: Result) -> Figure:
    """Plot the predictions, the error through time and the half-lives on one figure.

    Parameters
    ----------
    result
        A backtest or a held-out test.

    Returns
    -------
    Figure
    """
    kinds = [kind for kind in list_applicable_kinds(result) if kind != "coefficients"][:4]
    return compose_plots([partial(KINDS[kind], result) for kind in kinds])


KINDS: dict[str, Callable[..., Figure]] = {
    "overview": overview,
    "predictions": accuracy.predictions,
    "calibration": accuracy.calibration,
    "error_by_time": accuracy.error_by_time,
    "error_by_lead": accuracy.error_by_lead,
    "half_lives": decay.half_lives,
    "memory": decay.memory,
    "coefficients": paths.coefficients,
    "trajectories": paths.trajectories,
}


def list_applicable_kinds(result: Result) -> list[str]:
    """Return the kinds of plot that `result` has data for, the most informative first."""
    is_applicable = {
        "predictions": True,
        "error_by_time": True,
        "half_lives": bool(result.half_life_profiles),
        "memory": any(run.get_half_life_path for run in result.runs),
        "error_by_lead": np.ptp(np.quantile(accuracy.get_leads(result)[0], [0.1, 0.9])) > 0,
        "calibration": True,
        "coefficients": result.kind == "backtest" and result.runs[0].get_coefficients is not None,
    }
    return [kind for kind in is_applicable if is_applicable[kind]]


def plot_result(result: Result, kind: str | None = None, **options: Any) -> Figure:
    """Draw one of a result's plots, as `result.plot(kind)` does.

    Parameters
    ----------
    result
        A backtest or a held-out test.
    kind
        A key of `KINDS`. Default: "overview".
    **options
        Keyword arguments of that plot's function.

    Returns
    -------
    Figure

    Raises
    ------
    ParameterError
        If `kind` is unknown.
    """
    validate_choice("kind", kind := kind or "overview", list(KINDS))
    return KINDS[kind](result, **options)
