"""The `fit`, `predict` and `update` commands, which share a saved fit.

The saved fit remembers how its file was read: the order of day and month, the decimal mark, the
zone, the granularity, the missing-value markers, the text and dropped columns, and `--where`. Later
files are read the same way unless a flag says otherwise; `--where true` turns the filter off.
`predict` skips a saved filter that reads the target or a column that its file lacks, and says so.

`update` refuses rows that are not later than their group's last label, so a file fed twice cannot
count twice. It also refuses a time far beyond the others, such as 2204 for 2024, as do `fit` and
`forecast`: pass `--allow-gap` if the gap is real.

`predict` and `update` warn of [inputs and labels far outside their
history][upweight.pipeline.monitoring]. With `--strict` they then exit with status 3, and `update`
saves nothing.

Concurrent `update` commands that write one fit run one after another. They lock an empty
`.NAME.lock` file beside it, which stays there. `fit --save` and Python's `fit.save` do not wait for
it.

A fit may have a [`.rows` file][upweight.storage.file_pair] beside it, and custom classes need
[`--trust`][upweight.storage]. `uw.load` reads the same files.
"""

from typing import Any

import upweight as uw
from upweight.base.atomic_write import lock_path
from upweight.base.errors import ParameterError
from upweight.cli.flags import (
    DataFile,
    ModelFlags,
    MonitorFlags,
    OutputFlags,
    PlanningFlags,
    PredictionFlags,
    ReaderFlags,
    RoleFlags,
    SavedFitFlags,
    SaveFlags,
    ScaleFlags,
    StepFlags,
    TrainingFlags,
    UpdateFlags,
)
from upweight.cli.messages import copy_source_flags, print_status, track_computation
lazy from upweight.cli import inputs, monitoring, outputs
lazy from upweight.cli.kept_columns import insert_kept_columns, join_kept_columns
lazy from upweight.cli.model_spec import ModelSpec
lazy from upweight.cli.parsing import parse_level_flag
lazy from upweight.cli.planning import compute_planned_rows
lazy from upweight.cli.saved_fits import get_used_columns, load_fit, load_prediction_table, save_fit
lazy from upweight.data.frames import to_polars
lazy from upweight.data.parquet_reader import scan_parquet_source
lazy from upweight.distributed.cluster import connect_cluster


def run_fit(
    file: DataFile,
    /,
    *,
    roles: RoleFlags = RoleFlags(),
    model: ModelFlags = ModelFlags(),
    steps: StepFlags = StepFlags(),
    training: TrainingFlags = TrainingFlags(),
    output: SaveFlags = SaveFlags(),
    scale: ScaleFlags = ScaleFlags(),
    reader: ReaderFlags = ReaderFlags(),
) -> None:
    """Fit a model to every row, show it, and save it for predict and update."""
    outputs.validate_output_paths([file, steps.workflow], fit=output.save)
    spec = ModelSpec(roles, steps, model)
    table = spec.load_table(file, reader, is_streamed=inputs.is_streamed(file, scale))
    with connect_cluster(scale.scheduler, scale.workers) as client, track_computation("Fitting"):
        workflow, *others = spec.build_workflows(table).values()
        if others:
            raise ParameterError(
                "upweight fit takes one model and one decay.",
                hint="Compare several with upweight backtest.",
            )
        fit = workflow.fit(
            table.data, client=client, chunk_rows=scale.chunk_rows, allow_gap=training.allow_gap
        )
        copy_source_flags(workflow.steps, fit.workflow.steps)
        coefficients = fit.coefficients() if workflow.model == "linear" else None
    if output.save:
        save_fit(fit, output.save, table.source_options)
    else:
        print_status("Nothing is saved. To predict with this fit, pass --save FILE.")
    if output.json:
        outputs.print_json(
            {"summary": fit.summary(), "coefficients": coefficients, "outliers": fit.get_outliers()}
        )
        return
    outputs.print_summary(fit)
    if coefficients is not None:
        print()
        outputs.print_table(coefficients.drop("statistic", "errors", strict=False))


def run_predict(
    file: DataFile = "",
    /,
    *,
    saved: SavedFitFlags,
    prediction: PredictionFlags = PredictionFlags(),
    planning: PlanningFlags = PlanningFlags(),
    monitor: MonitorFlags = MonitorFlags(),
    output: OutputFlags = OutputFlags(),
    reader: ReaderFlags = ReaderFlags(),
) -> int:
    """Predict new rows with a saved fit.

    They are read as the training file was. A saved forecaster needs a file only for its features.
    """
    outputs.validate_output_paths([file, saved.fit, planning.history], output.output)
    options: dict[str, Any] = {"level": parse_level_flag(prediction.level)}
    if prediction.quantiles:
        options["quantiles"] = prediction.quantiles
    with track_computation("Predicting"):
        fit, source_options = load_fit(saved)
        roles = fit.recipe.roles
        key_count = len(roles.key_columns)
        if planning != PlanningFlags():
            future = (
                load_prediction_table(fit, file, reader, source_options).frame if file else None
            )
            predictions, key_count = compute_planned_rows(
                fit, planning, prediction, future, reader, source_options
            )
        elif file:
            table = load_prediction_table(fit, file, reader, source_options, prediction.keep)
            predictions = to_polars(fit.predict(table.frame, **options))
            if isinstance(fit, uw.Fit):
                predictions = insert_kept_columns(predictions, table.kept, roles.key_columns)
            else:
                predictions = join_kept_columns(predictions, [table], roles.key_columns)
        elif isinstance(fit, uw.Fit):
            raise ParameterError("There are no rows to predict.", hint="Name their file first.")
        elif prediction.keep or reader.where:
            flag = "--keep" if prediction.keep else "--where"
            raise ParameterError(f"{flag} applies to a data file.", hint="Name the file first.")
        else:
            predictions = to_polars(fit.predict(**options))
        findings = monitoring.report_unusual_rows(
            fit, table.frame if file and planning == PlanningFlags() else None, monitor.strict
        )
    if output.json and findings.height and not output.output:
        predictions = monitoring.add_unusual_column(predictions, findings)
    details = {"unusual": findings} if findings.height else {}
    outputs.emit_rows(predictions, output, key_count, **details)
    return monitoring.UNUSUAL_EXIT_STATUS if monitor.strict and findings.height else 0


def run_update(
    file: DataFile,
    /,
    *,
    saved: SavedFitFlags,
    update: UpdateFlags = UpdateFlags(),
    monitor: MonitorFlags = MonitorFlags(),
    output: SaveFlags = SaveFlags(),
    scale: ScaleFlags = ScaleFlags(),
    reader: ReaderFlags = ReaderFlags(),
) -> int:
    """Train a saved fit on later rows. Rows that it may have seen already are refused."""
    destination = output.save or saved.fit
    outputs.validate_output_paths([file], fit=destination)
    # The lock spans load and save, so that concurrent updates cannot lose each other's rows.
    with (
        lock_path(destination),
        connect_cluster(scale.scheduler, scale.workers) as client,
        track_computation("Updating"),
    ):
        fit, source_options = load_fit(saved)
        previous, frame = fit, None
        if inputs.is_streamed(file, scale):
            data, row_count = inputs.open_stream(file, reader, source_options.get("where"))
            rows = data if isinstance(fit, uw.Fit) else scan_parquet_source(data)
        else:
            time, columns = fit.recipe.roles.time, get_used_columns(fit)
            frame = inputs.load_related_table(file, reader, time, source_options, columns).frame
            rows, row_count = frame, frame.height
        if isinstance(fit, uw.Fit):
            options = {"client": client, "chunk_rows": scale.chunk_rows}
            fit = fit.update(
                rows, same_time=update.same_time, allow_gap=update.allow_gap, **options
            )
        elif update.same_time:
            raise ParameterError("--same-time does not apply to a forecaster.", hint="Remove it.")
        else:
            fit = fit.update(rows, allow_gap=update.allow_gap)
        findings = monitoring.report_unusual_rows(previous, frame, monitor.strict)
        if monitor.strict and findings.height:
            print_status("The fit was not updated. To accept these rows, omit --strict.")
            if output.json:
                outputs.print_json({"rows": 0, "unusual": findings})
            return monitoring.UNUSUAL_EXIT_STATUS
        save_fit(fit, destination, source_options)
    scores = to_polars(fit.get_live_scores()) if isinstance(fit, uw.Fit) else None
    if output.json:
        result = {"rows": row_count, "summary": fit.summary()}
        if isinstance(fit, uw.Fit):
            result |= {"outliers": fit.get_outliers(), "unusual": findings, "live_scores": scores}
        outputs.print_json(result)
        return 0
    outputs.print_summary(fit)
    if scores is not None and scores["recent"].count():
        print()
        outputs.print_table(scores)
    return 0
