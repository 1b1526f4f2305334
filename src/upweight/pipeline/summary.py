"""The summary of a fit, as a dict and as printed lines."""

from datetime import timedelta
from typing import Any

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.errors import format_count, format_list
from upweight.data import durations
from upweight.decay import Decay
from upweight.online.base import OnlineModel, iterate_models
from upweight.pipeline.coefficients import TermMap, compute_r_squared
from upweight.pipeline.fallbacks import format_imputation_notes
from upweight.pipeline.fit_state import FitState
from upweight.pipeline.outliers import describe_outliers
from upweight.pipeline.spec import WorkflowSpec
lazy from upweight.pipeline.level_effects import find_sparse_filters

_MAX_TIMEDELTA_MICROSECONDS = 8e19


def build_summary(fit: FitState) -> dict[str, Any]:
    """Return the dict of `Fit.summary`."""
    learner, time_axis = fit.learner, fit.recipe.time_axis
    term_map = learner.build_term_map(fit.recipe.features)
    half_life_ticks, effective_size, r_squared = _compute_window_statistics(fit, term_map)
    half_life: timedelta | float | None = None
    if np.isfinite(half_life_ticks):
        half_life = (
            half_life_ticks
            if time_axis.is_numeric
            else timedelta(microseconds=min(half_life_ticks, _MAX_TIMEDELTA_MICROSECONDS))
        )
    return {
        "model": fit.workflow.model_name,
        "task": "classification" if learner.target.family.is_classification else "regression",
        "decay": format_decay(fit.workflow),
        "half_life": half_life,
        "lead": time_axis.to_durations(np.array([_get_shortest_lead(fit)]), "lead").item(),
        "effective_sample_size": effective_size,
        "r_squared": r_squared,
        "rows": fit.training_row_count,
        "groups": len(learner.groups),
        "terms": 1 + int(term_map.is_kept.sum()),
        "last_label": time_axis.to_times(np.array([learner.timeline.last_tick]), fit.time_dtype)[0],
        "rows_left_out": sum(fit.excluded_counts.values()),
        "left_out": {reason: count for reason, count in fit.excluded_counts.items() if count},
        "filled": {name: count for name, count in learner.imputed_counts.items() if count},
        "outliers": len(learner.screen.outliers) if learner.screen else 0,
        "groups_left_out": list(fit.short_history_groups),
        "leak": list(fit.leaking_columns),
        "notes": collect_model_notes(learner.model),
    }


def describe_fit(fit: FitState) -> dict[str, str]:
    """Return the printed lines that a fit adds to its workflow's or overrides, by label."""
    spec, summary = fit.workflow, build_summary(fit)
    fields = {"features": format_list(fit.recipe.features) or "none"}
    if spec.decay == "auto":
        description = "little or none"
        if half_life := summary["half_life"]:
            ticks = durations.parse_duration(half_life, "half_life")
            description = f"a half-life of about {fit.recipe.time_axis.format_duration(ticks)}"
        if np.isfinite(lead := _get_shortest_lead(fit)):
            description += f", at a lead of {fit.recipe.time_axis.format_duration(lead)}"
        fields["decay"] = f"learned from the data: {description}"
    fields["rows"] = f"{summary['rows']:,}, up to {summary['last_label']}"
    if (size := summary["effective_sample_size"]) is not None:
        terms = f" for {format_count(summary['terms'], 'term')}" if spec.model == "linear" else ""
        scope = " in the median group" if spec.per_group else ""
        fields["effective"] = f"{size:,.{int(size < 100)}f} rows{terms}{scope}"
    if summary["r_squared"] is not None:
        fields["R-squared"] = f"{summary['r_squared']:.3f}, weighted and in-sample"
    fields["left out"] = ", ".join(f"{n:,} with {key}" for key, n in summary["left_out"].items())
    if fit.short_history_groups:
        fields["left out"] += f"; all of {format_list(fit.short_history_groups)}"
    fields["filled"] = " ".join(format_imputation_notes(summary["filled"], "training rows"))
    fields["outliers"] = describe_outliers(fit)
    if fit.leaking_columns:
        fields["leak"] = f"{format_list(fit.leaking_columns)} can rebuild the target"
    fields["note"] = " ".join(summary["notes"])
    return {label: text for label, text in fields.items() if text}


def format_decay(spec: WorkflowSpec) -> str:
    return "auto" if spec.decay == "auto" else spec.decay_description


def collect_model_notes(model: OnlineModel) -> list[str]:
    """Return the distinct notes of `model` and its descendants."""
    return list(dict.fromkeys(note for part in iterate_models(model) for note in part.get_notes()))


def _get_shortest_lead(fit: FitState) -> float:
    """Return the lead in ticks that the summary describes, or NaN if it describes every lead."""
    timeline = fit.learner.timeline
    lead = float(np.maximum(timeline.sampling_interval, timeline.label_delay))
    return lead if fit.workflow.decay == "auto" else np.nan


def _compute_window_statistics(
    fit: FitState, term_map: TermMap
) -> tuple[float, float | None, float | None]:
    """Return the half-life in ticks, the effective sample size and the weighted R-squared."""
    learner, decay = fit.learner, fit.workflow.decay
    effective_size = r_squared = None
    half_life_steps = np.inf
    if learner.model.capabilities.has_coefficients:
        terms = learner.get_terms()[0]
        assert terms.sandwich_components is not None
        half_life_steps = float(terms.half_life[0])
        effective_size = _compute_finite_median(terms.sandwich_components.effective_size)
        # The moments behind R-squared have no column for a sparse level.
        if learner.target.family.is_quadratic and not find_sparse_filters(learner.model):
            r_squared = _compute_finite_median(compute_r_squared(terms, term_map))
    else:
        windows = (model.get_effective_window() for model in iterate_models(learner.model))
        if window := next(filter(None, windows), None):
            half_life_steps, effective_size = window
    if decay == "auto":
        interval = float(np.nan_to_num(learner.timeline.sampling_interval, nan=np.inf))
        return half_life_steps * interval, effective_size, r_squared
    ticks = decay.get_half_life_ticks(fit.recipe.time_axis) if isinstance(decay, Decay) else np.inf
    return ticks, effective_size, r_squared


def _compute_finite_median(values: Floats) -> float | None:
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if len(finite) else None
