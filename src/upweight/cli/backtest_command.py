"""The `backtest` and `demo` commands."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

lazy import polars as pl

import upweight as uw
from upweight.base.errors import ParameterError, warn
from upweight.cli.flags import (
    BacktestFlags,
    DataFile,
    EventFlags,
    HoldoutFlags,
    ModelFlags,
    PredictionFlags,
    ReaderFlags,
    ReportFlags,
    RoleFlags,
    ScaleFlags,
    StepFlags,
)
from upweight.cli.messages import print_status, track_computation
lazy from upweight.cli import inputs, outputs, parsing
lazy from upweight.cli.kept_columns import insert_kept_columns
lazy from upweight.cli.model_spec import ModelSpec
lazy from upweight.data.frames import make_unique_name
lazy from upweight.data.parquet_writer import validate_output_path
lazy from upweight.distributed.cluster import connect_cluster
lazy from upweight.readers.options import match_column_name


def run_backtest(
    file: DataFile,
    /,
    *,
    roles: RoleFlags = RoleFlags(),
    model: ModelFlags = ModelFlags(),
    steps: StepFlags = StepFlags(),
    schedule: BacktestFlags = BacktestFlags(),
    prediction: PredictionFlags = PredictionFlags(),
    holdout: HoldoutFlags = HoldoutFlags(),
    events: EventFlags = EventFlags(),
    output: ReportFlags = ReportFlags(),
    scale: ScaleFlags = ScaleFlags(),
    reader: ReaderFlags = ReaderFlags(),
) -> None:
    """Test by walking forward whether forgetting old rows helps, and find the best half-life.

    Give several models or decays to compare them on the same rows.
    """
    is_streamed, streamed_output = inputs.is_streamed(file, scale), None
    keep = prediction.keep if output.output else None
    if is_streamed:  # The library writes the predictions, a chunk at a time.
        streamed_output, output = output.output, replace(output, output=None)
        validate_output_path(streamed_output, file)
    outputs.validate_output_paths(
        [file, holdout.test, steps.workflow], output.output, output.report
    )
    _check_compatible_flags(schedule, holdout, scale, is_streamed, keep)
    if prediction.keep and not keep and not steps.workflow:
        warn("--keep has no effect without --output.")
    spec, level = ModelSpec(roles, steps, model), parsing.parse_level_flag(prediction.level)
    table = spec.load_table(file, reader, None if holdout.test else keep, is_streamed=is_streamed)
    # A streamed result rereads the table on demand, so the cluster must outlive the output.
    with connect_cluster(scale.scheduler, scale.workers) as client:
        with track_computation("Backtest"):
            workflows = spec.build_workflows(table)
            models = workflows if len(workflows) > 1 else workflows[""]
            if holdout.test or holdout.hold_out:
                train, table = _split_table(table, roles, reader, holdout, keep)
                result = uw.evaluate(models, train, table.frame, level, prediction.quantiles)
            else:
                options = {
                    "quantiles": prediction.quantiles,
                    "client": client,
                    "chunk_rows": scale.chunk_rows,
                }
                result = backtest_models(
                    models, table, schedule, level=level, output=streamed_output, **options
                )
            scores = compute_scores(result, schedule, table)
            calibration = result.get_calibration_table() if events.calibration else None
            decisions = _choose_threshold(result, events)
        if streamed_output:
            print_status(f"Wrote the predictions to {streamed_output}.")

        def get_predictions() -> pl.DataFrame:
            kept = table.kept[result.source_row_indices] if keep else table.kept
            return insert_kept_columns(result.predictions, kept, result.roles.key_columns)

        emit_backtest(result, get_predictions, scores, output, calibration, decisions)


def run_demo(*, output: ReportFlags = ReportFlags()) -> None:
    """Backtest 15 years of daily riders at a Chicago station, which ship with upweight."""
    outputs.validate_output_paths([], output.output, output.report)
    print_status(
        "Predicting daily riders at Chicago's Clark/Lake station from counts two weeks before."
    )
    with track_computation("Backtest"):
        result = uw.backtest(uw.Workflow(time="date", target="ridership"), uw.datasets.chicago())
        result.verdict()
    emit_backtest(result, lambda: result.predictions, None, output)
    print_status("\nNow try your own file: upweight backtest FILE --time COLUMN --target COLUMN")


def backtest_models(
    models: Any, table: inputs.InputTable, schedule: BacktestFlags, **options: Any
) -> uw.Result:
    """Call `uw.backtest` with the origins that `schedule` specifies."""
    every = None if schedule.every is None else parsing.parse_scalar(schedule.every)
    return uw.backtest(models, table.data, schedule.start, every, **options)


def compute_scores(
    result: uw.Result, schedule: BacktestFlags, table: inputs.InputTable
) -> pl.DataFrame | None:
    """Compute the verdict, which `result` caches, and return the `--by` scores, if requested."""
    result.verdict()
    columns = table.frame.columns
    names = [
        match_column_name(name, columns) for name in parsing.split_values(schedule.by, columns)
    ]
    return pl.DataFrame(result.scores(by=names)) if names else None


def emit_backtest(
    result: uw.Result,
    get_predictions: Callable[[], pl.DataFrame],
    scores: pl.DataFrame | None,
    output: ReportFlags,
    calibration: pl.DataFrame | None = None,
    decisions: uw.Decisions | None = None,
) -> None:
    """Output the verdict, the predictions, the report and any further tables."""

    def get_json() -> dict[str, Any]:
        extras = {
            "scores_by": scores,
            "calibration": calibration,
            "decisions": decisions and decisions.to_dict(),
        }
        return result.verdict().to_dict() | {
            key: value for key, value in extras.items() if value is not None
        }

    if not outputs.emit_result(result, get_predictions, get_json, output, decisions=decisions):
        return
    if scores is not None:
        print()
        key_column_count = scores.width - result.verdict().scores.width
        outputs.print_table(scores.drop("nrmse", strict=False), key_column_count)
    if calibration is not None:
        print()
        outputs.print_table(calibration, calibration.get_column_index("class") + 1)
    if decisions:
        print()
        outputs.print_summary(decisions)


def _choose_threshold(result: uw.Result, events: EventFlags) -> uw.Decisions | None:
    """Return the best model's decisions, if a cost was given."""
    costs = events.false_positive_cost, events.false_negative_cost
    if costs == (None, None):
        return None
    values = (1.0 if cost is None else cost for cost in costs)
    return result.choose_threshold(*values, model=result.verdict().best)


def _check_compatible_flags(
    schedule: BacktestFlags,
    holdout: HoldoutFlags,
    scale: ScaleFlags,
    is_streamed: bool,
    keep: list[str] | None,
) -> None:
    row_selectors = {
        "--hold-out": holdout.hold_out,
        "--test": holdout.test,
        "--start" if schedule.start else "--every": schedule.start or schedule.every,
    }
    if len(flags := [flag for flag, value in row_selectors.items() if value]) > 1:
        raise ParameterError(
            f"{' and '.join(flags)} each choose the rows to score.", hint="Pass one."
        )
    is_holdout = holdout.test or holdout.hold_out
    if (is_holdout and scale != ScaleFlags()) or (is_streamed and (is_holdout or keep)):
        raise ParameterError(
            f"{flags[0] if is_holdout else '--keep'} needs the whole table in local memory.",
            hint="Pass one file, with no --chunk-rows, --workers or --scheduler.",
        )


def _split_table(
    table: inputs.InputTable,
    roles: RoleFlags,
    reader: ReaderFlags,
    holdout: HoldoutFlags,
    keep: list[str] | None,
) -> tuple[pl.DataFrame, inputs.InputTable]:
    """Return the training rows and the test table."""
    frame = table.frame
    if holdout.test:
        return frame, inputs.load_related_table(
            holdout.test, reader, table.time, table.source_options, frame.columns, keep
        )
    if not (groups := parsing.resolve_columns(roles.group, frame.columns)):
        raise ParameterError(
            "--hold-out holds out whole groups.", hint="Name their column with --group."
        )
    names = parsing.split_values(holdout.hold_out)
    fraction = parsing.parse_scalar(names[0]) if len(names) == 1 else None
    selection = fraction if isinstance(fraction, float) and 0 < fraction < 1 else names
    index = make_unique_name("index", frame.columns)
    split = uw.splits.by_group(
        frame.with_row_index(index), groups, test=selection, seed=holdout.seed
    )
    kept = table.kept[split.test[index]] if keep else table.kept
    return split.train.drop(index), replace(table, frame=split.test.drop(index), kept=kept)
