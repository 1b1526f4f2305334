"""The tables of a fit: coefficients, expert weights and transformed features."""

import numpy as np
import polars as pl

from upweight.base.errors import Arg, ParameterError
from upweight.data.frames import concat_columns, to_float_array
from upweight.online.base import iterate_models
from upweight.pipeline.coefficients import RUNNING_SANDWICH, build_term_table, estimate_from_moments
from upweight.pipeline.fit_state import FitState
lazy from upweight.inference.sandwich import compute_interval_columns, validate_error_method
lazy from upweight.pipeline.exact_fit import estimate_from_rows
lazy from upweight.pipeline.level_effects import (
    RANDOM_EFFECTS,
    add_level_effects,
    find_sparse_filters,
)


def build_coefficient_table(
    fit: FitState, errors: str, level: float, lag: int | None, lead: float
) -> pl.DataFrame:
    """Return the table of `Fit.coefficients`."""
    learner, recipe = fit.learner, fit.recipe
    has_clusters = bool(recipe.roles.group) and not learner.per_group
    validate_error_method(errors, lag, has_clusters=has_clusters)
    if not learner.model.capabilities.has_coefficients:
        raise ParameterError(
            t"{Arg('model', fit.workflow.model_name)} has no coefficients.",
            hint=t"Fit with {Arg('model', 'linear')}.",
        )
    term_map, method = learner.build_term_map(recipe.features), RUNNING_SANDWICH
    estimates = [estimate_from_moments(terms, term_map) for terms in learner.get_terms(lead)]
    if fit.weighted_rows:
        estimates, method = estimate_from_rows(
            estimates, learner, recipe, fit.weighted_rows, errors, lag
        )
    elif errors != "auto":
        raise ParameterError(
            t"{Arg('errors', errors)} needs the training rows and one set of weights. A fit that "
            t"learned its decay, or was streamed, updated or loaded, has only running sums.",
            hint=t"Use {Arg('errors', 'auto')}, or fit again in memory with an explicit decay.",
        )
    if len(filters := find_sparse_filters(learner.model)) == len(estimates):
        term_map, estimates = add_level_effects(filters, learner.encoder, term_map, estimates)
        method = RANDOM_EFFECTS
    keys = learner.groups.keys if learner.per_group else pl.DataFrame()
    keys, table, flat = build_term_table(keys, learner.target, term_map, estimates)
    columns = {"estimate": flat.values, "std_error": flat.std_errors} | compute_interval_columns(
        flat.values, flat.std_errors, flat.degrees_of_freedom, level
    )
    table = table.hstack(pl.DataFrame(columns, nan_to_null=True))
    table = table.with_columns(errors=pl.lit(method))
    if not keys.width:
        return table
    return concat_columns(keys, table).sort(keys.columns, maintain_order=True)


def build_expert_table(fit: FitState) -> pl.DataFrame:
    """Return the table of `Fit.experts`."""
    time_axis, timeline = fit.recipe.time_axis, fit.learner.timeline
    lead_unit = np.fmax(timeline.sampling_interval, timeline.label_delay)
    bucket_count = max(1, int(np.count_nonzero(timeline.snapshot_generations)))
    tables = [
        pl.DataFrame({"stage": stage, "expert": kinds, "share": weights}).with_columns(
            time_axis.to_durations(np.full(len(kinds), lead_unit * 4.0**bucket), "lead"),
            time_axis.to_durations(half_lives * timeline.sampling_interval, "half_life"),
        )
        for model in iterate_models(fit.learner.model)
        for bucket in range(bucket_count)
        for stage, kinds, half_lives, weights in model.get_expert_weights(bucket)
    ]
    if not tables:
        raise ParameterError(
            "This fit has one decay, and so no experts.",
            parameter="decay",
            value=fit.workflow.decay,
            hint=t"Fit with {Arg('decay', 'auto')}.",
        )
    share = pl.col("share")
    return (
        pl.concat(tables)
        .group_by("lead", "stage", "expert", "half_life", maintain_order=True)
        .sum()
        .with_columns(share / share.sum().over("lead", "stage"))
        .filter(share > 0)
        .sort("lead", "stage", -share)
    )


def build_feature_table(fit: FitState, frame: pl.DataFrame) -> pl.DataFrame:
    """Return the features of the transformed `frame`, after the fit's affine steps."""
    features, transform = frame.select(fit.recipe.features), fit.learner.affine_transform
    if not (transform and (maps := transform.maps)):
        return features
    inputs = [fit.learner.encoder.numeric_features[j] for j in transform.column_indices]
    x = np.column_stack([to_float_array(frame[each.name]) - each.offset for each in inputs])
    means = [
        each.weighted_sum / each.observed_count - each.offset if each.observed_count else 0
        for each in inputs
    ]
    values = np.where(np.isnan(x), means, x) @ maps.matrix[-1] + maps.shift[-1]
    outputs = [
        pl.Series(name, values[:, index])
        for index, name in enumerate(maps.names)
        if maps.is_retained[-1, index]
    ]
    return pl.DataFrame([*features.drop(each.name for each in inputs), *outputs])
