"""Holdout evaluation: fit once, then score other rows."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from upweight.base.errors import Call, Message, format_count, warn
from upweight.data.frames import Frame, FrameFormat, to_polars
from upweight.data.outputs import NO_QUANTILES, ConfidenceLevels, QuantileRequest, Quantiles
from upweight.data.target import Target
from upweight.evaluation.result import Result
from upweight.evaluation.scoring.arrived_labels import ArrivedLabels
from upweight.evaluation.walk_forward.base import format_exclusion_notes, format_fallback_notes
from upweight.evaluation.walk_forward.candidates import (
    check_same_task,
    get_named_workflows,
    select_common_loss,
    select_reference_workflow,
)
from upweight.evaluation.walk_forward.origins import compute_label_cutoffs
from upweight.evaluation.walk_forward.records import (
    LabelHistory,
    ModelRun,
    PredictedRows,
    get_actual_values,
    get_exposure,
)
from upweight.pipeline.dataset import SortedTable
from upweight.pipeline.spec import WorkflowSpec
from upweight.pipeline.summary import collect_model_notes
from upweight.workflow.fit import Fit


def evaluate(
    flow: Any,
    train: Frame,
    test: Frame,
    level: ConfidenceLevels = None,
    quantiles: Quantiles = None,
) -> Result:
    """Fit on `train`, and score on `test`.

    Lags of the target read the earlier labels of `test`, so such a model predicts one step ahead.
    The baselines then read those labels too, as they do for groups that `train` lacks.

    Parameters
    ----------
    flow
        A `Workflow`, or a dict of several to compare on the same rows.
    train, test
        Polars or pandas frames.
    level
        The confidence level of prediction intervals, such as 0.9, or several.
    quantiles
        The probabilities of the quantiles to predict and score, such as [0.1, 0.95].

    Returns
    -------
    Result
        A `Result`. Print it for the verdict.

    Raises
    ------
    ParameterError
        If an argument is invalid, or the workflows cannot be compared.
    ColumnError
        If a column is missing or has an unusable dtype.
    DataError
        If `train` has no rows to learn from.
    """
    request, workflows = QuantileRequest.from_arguments(level, quantiles), get_named_workflows(flow)
    fits = {name: _fit_before_test(each, train, test) for name, each in workflows.items()}
    check_same_task([fit.learner.target for fit in fits.values()])
    reference, notes = select_reference_workflow(workflows)
    fit = fits[reference]
    roles, time_axis = fit.recipe.roles, fit.recipe.time_axis
    train_table, test_table = (
        SortedTable.from_frame(fit.workflow, rows, time_axis, roles_only=True)
        for rows in (train, test)
    )
    target = fit.learner.target.add_classes(test_table.frame[roles.target], test_table.ticks)
    groups = fit.learner.groups.add_groups(train_table.frame).add_groups(test_table.frame)
    train_columns, test_columns = (
        (
            table.ticks,
            groups.get_indices(table.frame),
            get_actual_values(table, target),
            table.read_case_weights(roles)[1],
            table.arrivals,
            get_exposure(table, target),
        )
        for table in (train_table, test_table)
    )
    labels, (ticks, group, actual, frequency, _, exposure) = (
        LabelHistory.from_rows(*train_columns),
        test_columns,
    )
    has_lags = any(roles.target in step.names for each in workflows.values() for step in each.steps)
    if has_lags or group.max() >= len(fit.learner.groups):
        labels += LabelHistory.from_rows(*test_columns)
        labels = labels[np.argsort(labels.ticks, kind="stable")]
    label_times = np.unique(labels.ticks)
    time_column = time_axis.to_times(label_times, fit.time_dtype)
    cutoffs = compute_label_cutoffs(time_column, label_times, ticks, time_axis, roles.label_delay)
    rows = PredictedRows(
        test_table.frame,
        np.arange(len(ticks)) if test_table.input_indices is None else test_table.input_indices,
        ticks,
        group,
        actual,
        frequency,
        np.searchsorted(labels.ticks, cutoffs, side="right"),
        ticks - np.where(np.isinf(cutoffs), ticks, cutoffs),
        exposure=exposure,
    )
    if labels.arrivals is not None:  # each row is an origin
        label_origins = np.maximum(
            np.searchsorted(cutoffs, labels.ticks), np.searchsorted(ticks, labels.arrivals)
        )
        class_count = 0 if target.classes is None else len(target.classes)
        rows = ArrivedLabels(labels).attach_baselines(
            rows, np.arange(len(ticks)), label_origins, class_count
        )
    runs = [
        _predict_test(name, each, train, test, test_table, target, request)
        for name, each in fits.items()
    ]
    if ticks[0] <= train_table.ticks[-1]:
        workflow = replace(fit.workflow, features=fit.recipe.base_features)
        notes += _check_duplicate_rows(workflow, train, test)
    return Result(
        roles,
        time_axis,
        FrameFormat.from_frame(test),
        labels,
        rows,
        runs,
        target.get_sorted_classes(),
        levels=request.levels,
        kind="evaluate",
        notes=notes,
        data=test,
        family=select_common_loss(
            [(workflows[name], each.learner.target) for name, each in fits.items()], target
        ),
    )


def _check_duplicate_rows(workflow: WorkflowSpec, train: Frame, test: Frame) -> list[str]:
    """Warn if at least half of the test rows are also training rows."""
    frames = [SortedTable.from_frame(workflow, rows).input_frame for rows in (train, test)]
    columns = [name for name in frames[0].columns if name in frames[1].columns]
    train_hashes, test_hashes = (frame.select(columns).hash_rows() for frame in frames)
    duplicate_count = int(test_hashes.is_in(train_hashes.implode()).sum())
    if 2 * duplicate_count < len(test_hashes):
        return []
    note = Message(
        t"{format_count(duplicate_count, 'test row')} of {len(test_hashes):,} are also among the "
        t"training rows, so these scores are not held out. Split the table with "
        t"{Call('uw.splits')}."
    )
    warn(note)
    return [note]


def _fit_before_test(workflow: WorkflowSpec, train: Frame, test: Frame) -> Fit:
    """Fit on `train`, without the labels that are still delayed when a later `test` starts."""
    table, known_count = SortedTable.from_frame(workflow, train), None
    if (label_delay := workflow.roles.label_delay) is not None or workflow.label_time:
        time_axis, times = table.time_axis, table.frame[workflow.time]
        test_start = SortedTable.from_frame(workflow, test, time_axis, roles_only=True).ticks[:1]
        if test_start[0] > table.ticks[-1]:
            cutoffs = compute_label_cutoffs(times, table.ticks, test_start, time_axis, label_delay)
            known_count = int(np.searchsorted(table.ticks, cutoffs[0], side="right"))
            if workflow.label_time:
                known = table.hide_labels(workflow.target, test_start[0])
                table = replace(table, input_frame=known, frame=known, input_indices=None)
    return Fit.from_table(workflow, table, available_row_count=known_count)


def _predict_test(
    name: str,
    fit: Fit,
    train: Frame,
    test: Frame,
    test_table: SortedTable,
    target: Target,
    request: QuantileRequest,
) -> ModelRun:
    predictions, fallbacks = fit.predict_arrays(fit.select_inputs(test), request, horizon=False)
    prediction, undecayed = predictions.prediction, predictions.undecayed
    if fit.workflow.decay is not None and np.isnan(undecayed).all():
        baseline = _fit_before_test(replace(fit.workflow, decay=None), train, test)
        inputs = baseline.select_inputs(test)
        undecayed = baseline.predict_arrays(inputs, NO_QUANTILES, horizon=False)[0].prediction
    ablations = predictions.ablations
    if target.classes is not None:
        # A class that occurs only in `test` has probability 0.
        expansion = np.eye(len(target.classes))[fit.learner.target.get_display_order()]
        expansion = expansion[:, target.get_display_order()]
        prediction, undecayed = prediction @ expansion, undecayed @ expansion
        ablations = {key: values @ expansion for key, values in ablations.items()}
    predictions = replace(
        predictions,
        prediction=test_table.sort_values(prediction),
        undecayed=test_table.sort_values(undecayed),
        ablations={key: test_table.sort_values(values) for key, values in ablations.items()},
        bounds={key: test_table.sort_values(values) for key, values in predictions.bounds.items()},
    )
    is_linear = fit.workflow.model == "linear"
    return replace(
        ModelRun.from_predictions(name, fit.workflow, predictions),
        notes=[
            *format_exclusion_notes(fit.excluded_counts),
            *collect_model_notes(fit.learner.model),
            *format_fallback_notes(fallbacks),
        ],
        leak=fit.leaking_columns,
        get_coefficients=partial(_get_coefficients, fit) if is_linear else None,
    )


def _get_coefficients(fit: Fit, max_origins: int | None = None) -> pl.DataFrame:
    last_tick, table = fit.learner.timeline.last_tick, to_polars(fit.coefficients())
    last_time = fit.recipe.time_axis.to_times(np.array([last_tick]), fit.time_dtype)
    return table.insert_column(0, last_time.new_from_index(0, table.height))
