"""Plots of decay: weight by age, score by half-life, and the learned half-life through time."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from upweight.base.arrays import Floats
from upweight.base.errors import Arg, ParameterError
from upweight.data.frames import to_series
from upweight.data.time_axis import TimeAxis
from upweight.decay import Decay, DecayLike, parse_decay
from upweight.evaluation.result import Result
from upweight.evaluation.scoring.metrics import METRICS
from upweight.plots import selection, style
from upweight.plots.style import (
    GRAY,
    ORANGE,
    AnyFigure,
    create_axes,
    draw_line,
    escape_label,
    finalize_figure,
)

# A half-life beyond this multiple of the data's time range scores like no decay, and is omitted.
_MAX_HALF_LIFE_RATIO = 4.0
# A score beyond this multiple of no decay's is clipped, or it would flatten the others.
_MAX_SCORE_RATIO = 2.0


def weights(
    decays: DecayLike | Sequence[DecayLike] | Mapping[str, DecayLike],
    times: Any = None,
    *,
    on: AnyFigure | None = None,
) -> Figure:
    """Plot the weight curve of each decay.

    Parameters
    ----------
    decays
        One decay, a list of decays, or a mapping from legend label to decay.
    times
        The times to weight. Default: plot by age.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure

    Raises
    ------
    ParameterError
        If a decay is "auto" or invalid, or `times` is empty.
    """
    if not isinstance(decays, Mapping):
        values: Any = decays if isinstance(decays, list | tuple) else [decays]
        decays = {"no decay" if x is None else repr(parse_decay(x)): x for x in values}
    parsed_decays = {name: _parse_explicit_decay(decay) for name, decay in decays.items()}
    if times is None:
        time_axis, ages = _make_age_grid([decay for decay in parsed_decays.values() if decay])
        unit_ticks, unit = style.select_duration_unit(ages[-1], time_axis)
        axes = create_axes(on, "Weight by age", f"age in {unit}" if unit else "age", "weight")
        x = ages / unit_ticks
    else:
        column = to_series(times, "times")
        if column.is_empty():
            raise ParameterError(t"{Arg('times')} is empty.", hint="Omit it to plot by age.")
        time_axis = TimeAxis.from_times(column)
        sampled_times = selection.sample_evenly(column.unique().sort(), 1000)
        ticks = time_axis.to_ticks(sampled_times)
        ages = ticks[-1] - ticks
        axes = create_axes(on, "Weight of each time's rows", y_label="weight")
        x = style.set_time_ticks(axes, sampled_times)
    for index, (name, decay) in enumerate(parsed_decays.items()):
        y = np.exp(decay.compute_log_weights(ages, time_axis)) if decay else np.ones(len(ages))
        draw_line(axes, x, y, escape_label(name, 50), style.get_color(index), linewidth=1.8)
    axes.set_ylim(0, 1.04)
    return finalize_figure(axes)


def half_lives(result: Result, *, on: AnyFigure | None = None) -> Figure:
    """Plot each fixed half-life's score in hindsight, with the plausible ones filled.

    Parameters
    ----------
    result
        A backtest of a linear model.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure

    Raises
    ------
    UpweightError
        If `result` has no scores by half-life.
    """
    profiles, time_axis = result.half_life_profiles, result.time_axis
    if not profiles:
        raise result.make_unavailable_error("half-lives to plot", 'Backtest with model="linear".')
    y_label = METRICS[next(iter(profiles.values())).metric].label
    axes = create_axes(on, "Score by half-life, in hindsight", "half-life", y_label)
    axes.set_xscale("log")
    max_half_life = max(
        _MAX_HALF_LIFE_RATIO * float(np.ptp(result.labels.ticks)),
        *(p.half_lives[p.best_index] for p in profiles.values() if p.prefers_decay),
        0.0,
    )
    finite = np.concatenate([profile.half_lives for profile in profiles.values()])
    finite = finite[finite <= max(max_half_life, finite.min())]
    no_decay_position = _get_no_decay_position(finite)
    for index, (name, profile) in enumerate(profiles.items()):
        is_visible = np.isin(profile.half_lives, [*finite, np.inf])
        x, y = np.minimum(profile.half_lives, no_decay_position), profile.scores
        color = _get_model_color(result, name)
        draw_points = partial(draw_line, axes, color=color, marker="o", markersize=5)
        draw_points(x[is_visible], y[is_visible], _get_model_label(result, name), mfc="white")
        plausible, best = profile.plausible & is_visible, [profile.best_index]
        labels = ("plausible", "best") if index == len(profiles) - 1 else (None, None)
        draw_points(x[plausible], y[plausible], labels[0], linestyle="")
        draw_points(x[best], y[best], labels[1], color=ORANGE, ls="", markersize=10, mfc="none")
    scores = [profile.scores for profile in profiles.values()]
    if len(profiles) == 1 and result.scorer.metric == "rmse":
        model = next(model for model in result.scorer.models if model.name in profiles)
        scores.append(result.metrics.scores.filter(model=model.name)["rmse"].to_numpy())
        axes.axhline(scores[-1][0], color=GRAY, linestyle="--", linewidth=1.2, label="this model")
    bottom, top = np.nanmin(np.concatenate(scores)), _MAX_SCORE_RATIO * max(y[-1] for y in scores)
    if np.nanmax(np.concatenate(scores)) > top > bottom:
        axes.set_ylim(bottom - 0.06 * (top - bottom), top)
    max_ticks = max(int(style.get_width_inches(axes) * 1.1), 2)
    ticks = style.select_duration_ticks(finite, time_axis, max_ticks)
    tick_labels = [*map(time_axis.format_duration, ticks), "no\ndecay"]
    style.set_fixed_ticks(axes.xaxis, [*ticks, no_decay_position], tick_labels)
    axes.set_xlim(finite.min() / 1.6, no_decay_position * 1.6)
    return finalize_figure(axes)


def memory(result: Result, *, on: AnyFigure | None = None) -> Figure:
    """Plot the effective half-life of the learned decay through time.

    Parameters
    ----------
    result
        A backtest with `decay="auto"`.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure

    Raises
    ------
    UpweightError
        If no model in `result` learned its decay.
    """
    paths = {run.name: run.get_half_life_path() for run in result.runs if run.get_half_life_path}
    if not paths:
        raise result.make_unavailable_error(
            "learned memory", 'It exists only for model="linear" together with decay="auto".'
        )
    axes, time_axis = (
        create_axes(on, "The memory it learned", y_label="half-life"),
        result.time_axis,
    )
    axes.set_yscale("log")
    half_life_ticks = {name: _to_ticks(path[:, -1]) for name, path in paths.items()}
    finite = np.concatenate([ticks[np.isfinite(ticks)] for ticks in half_life_ticks.values()])
    no_decay_position = _get_no_decay_position(finite) if len(finite) else 1.0
    curves = []
    for name, path in paths.items():
        logs = np.log(np.fmin(half_life_ticks[name], no_decay_position))
        points = selection.downsample(pl.DataFrame({"time": path[:, 0], "log": logs}), 80)
        curves.append(np.exp(points["log"].to_numpy()))
        x = style.set_time_ticks(axes, points["time"])
        label, color = _get_model_label(result, name), _get_model_color(result, name)
        draw_line(axes, x, curves[-1], label, color)
    bottom, top = min(map(np.min, curves)) / 3.2, max(map(np.max, curves)) * 3.2
    ticks = []
    if len(finite):
        limits = np.array([bottom, min(top, 2 * finite.max())])
        ticks = style.select_duration_ticks(limits, time_axis, 6)
    tick_labels = [*map(time_axis.format_duration, ticks), "no decay"]
    style.set_fixed_ticks(axes.yaxis, [*ticks, no_decay_position], tick_labels)
    axes.set_ylim(bottom, min(top, no_decay_position * 1.3))
    return finalize_figure(axes)


def _get_model_color(result: Result, model: str) -> str:
    """Index the palette by run, so that the color is the same in plots that omit other models."""
    return style.get_color([run.name for run in result.runs].index(model))


def _get_model_label(result: Result, model: str) -> str | None:
    return escape_label(model) if len(result.runs) > 1 else None


def _to_ticks(durations: pl.Series) -> Floats:
    if durations.dtype == pl.Duration:
        durations = durations.dt.total_microseconds()
    return durations.cast(pl.Float64).to_numpy()


def _get_no_decay_position(half_lives: Floats) -> float:
    """Return the coordinate of an infinite half-life on a log axis, beyond the finite ones."""
    return float(half_lives.max() * max(4.0, (half_lives.max() / half_lives.min()) ** 0.2))


def _parse_explicit_decay(value: DecayLike) -> Decay | None:
    decay = parse_decay(value)
    if isinstance(decay, str):
        raise ParameterError(
            t"{Arg('decay', 'auto')} has no fixed weight curve: it is learned from a target.",
            hint='Plot what it learned with uw.backtest(...).plot("memory").',
        )
    return decay


def _make_age_grid(decays: Sequence[Decay]) -> tuple[TimeAxis, Floats]:
    """Return a time axis that suits `decays`, and ages up to three times the longest half-life."""
    is_numeric = not any(isinstance(decay.half_life, timedelta) for decay in decays)
    time_axis = TimeAxis("age", is_numeric, 0)
    half_lives = [decay.get_half_life_ticks(time_axis) for decay in decays]
    return time_axis, np.linspace(0, 3 * max(filter(np.isfinite, half_lives), default=1.0), 600)
