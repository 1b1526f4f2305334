"""The `forecast` command."""

from dataclasses import replace
from typing import Any

lazy import polars as pl

import upweight as uw
from upweight.base.errors import ParameterError, format_count, warn
from upweight.cli.backtest_command import backtest_models, compute_scores, emit_backtest
from upweight.cli.flags import (
    BacktestFlags,
    DataFile,
    ForecastFlags,
    PlanningFlags,
    PredictionFlags,
    ReaderFlags,
    ReportFlags,
    RoleFlags,
    ScaleFlags,
    StepFlags,
    TrainingFlags,
)
from upweight.cli.messages import copy_source_flags, print_status, track_computation
lazy from upweight.cli import inputs, outputs, parsing
lazy from upweight.cli.kept_columns import join_kept_columns
lazy from upweight.cli.model_spec import ModelSpec
lazy from upweight.cli.planning import compute_planned_rows
lazy from upweight.cli.saved_fits import get_used_columns, save_fit
lazy from upweight.data.parquet_reader import scan_parquet_source
lazy from upweight.data.parquet_writer import validate_output_path
lazy from upweight.distributed.cluster import connect_cluster


def run_forecast(
    file: DataFile,
    /,
    *,
    roles: RoleFlags = RoleFlags(),
    forecast: ForecastFlags,
    prediction: PredictionFlags = PredictionFlags(),
    planning: PlanningFlags = PlanningFlags(),
    schedule: BacktestFlags = BacktestFlags(),
    steps: StepFlags = StepFlags(),
    training: TrainingFlags = TrainingFlags(),
    output: ReportFlags = ReportFlags(),
    scale: ScaleFlags = ScaleFlags(),
    reader: ReaderFlags = ReaderFlags(),
) -> None:
    """Forecast the next steps of one series, or of each group."""
    is_streamed, is_planned = inputs.is_streamed(file, scale), planning != PlanningFlags()
    streamed_output = None
    if is_streamed and not (forecast.backtest or is_planned):
        streamed_output, output = outputs.split_streamed_output(output, file)
        validate_output_path(streamed_output, forecast.future)
    input_paths = [file, forecast.future, planning.history, steps.workflow]
    outputs.validate_output_paths(input_paths, output.output, output.report, forecast.save)
    model_names = parsing.split_values(forecast.model) or ["linear"]
    if (forecast.backtest and scale != ScaleFlags()) or (is_streamed and prediction.keep):
        flag = "--keep" if is_streamed and prediction.keep else "--backtest"
        raise ParameterError(
            f"{flag} needs the whole table in local memory.",
            hint="Pass one file, with no --chunk-rows, --workers or --scheduler.",
        )
    if forecast.backtest and (forecast.future or forecast.save or is_planned):
        hint = "Remove --future, --save, --totals and --history."
        raise ParameterError("--backtest only tests.", hint=hint)
    if planning.history and output.report:
        raise ParameterError("--report shows only the fitted series.", hint="Remove it.")
    if not forecast.backtest and len(model_names) > 1:
        raise ParameterError("A forecast takes one model.", hint="Compare several with --backtest.")
    if not forecast.backtest and schedule != BacktestFlags():
        warn("--start, --every and --by have no effect without --backtest.")
    spec = ModelSpec(replace(roles, features=roles.features or ["none"]), steps)
    table = spec.load_table(
        file,
        reader,
        None if planning.history else prediction.keep,
        is_streamed=is_streamed,
        extra_columns=forecast.past_features,
    )
    level, quantiles = parsing.parse_level_flag(prediction.level), prediction.quantiles
    arguments: dict[str, Any] = spec.get_common_arguments(table) | {
        "horizon": forecast.horizon,
        "season": _parse_season_flag(forecast.season),
        "step": forecast.step and parsing.parse_scalar(forecast.step),
        "aggregate": forecast.aggregate,
        "past_features": parsing.resolve_columns(forecast.past_features, table.frame.columns),
    }
    forecasters = {
        name: uw.Forecaster(
            **arguments, **_parse_model_flags(name, forecast.checkpoint, model_names)
        )
        for name in model_names
    }
    forecaster = forecasters[model_names[0]]
    key_columns = forecaster.roles.key_columns
    if forecast.backtest:
        with track_computation("Backtest"):
            models = forecasters if len(forecasters) > 1 else forecaster
            result = backtest_models(models, table, schedule, level=level, quantiles=quantiles)
            scores = compute_scores(result, schedule, table)
        emit_backtest(
            result,
            lambda: join_kept_columns(result.predictions, [table], key_columns),
            scores,
            output,
        )
        return

    with (
        connect_cluster(scale.scheduler, scale.workers) as client,
        track_computation("Forecasting"),
    ):
        fit = forecaster.fit(
            table.data, allow_gap=training.allow_gap, client=client, chunk_rows=scale.chunk_rows
        )
        future: Any = None
        tables, has_output = [table], output.output or streamed_output
        copy_source_flags(forecaster.steps, fit.forecaster.steps)
        has_features = bool(fit.recipe.input_columns) and not planning.history
        if forecast.future and is_streamed and inputs.is_parquet(forecast.future):
            future = forecast.future
        elif forecast.future:
            tables.append(_load_future(forecast.future, reader, table, fit))
            future = tables[-1].frame
        elif has_features and _has_rows_after_last_label(table, fit.roles.target):
            future = table.data
        elif has_features and forecast.save and not (has_output or output.report or is_planned):
            save_fit(fit, forecast.save, table.source_options)
            print_status(str(fit))
            print_status(
                "To forecast, pass upweight predict a file of the features' future values."
            )
            return
        if is_planned:
            forecasts, key_count = compute_planned_rows(
                fit, planning, prediction, future, reader, table.source_options
            )
        elif streamed_output:
            scan = fit.predict(future, level, quantiles, output=streamed_output)
            row_count = scan.select(pl.len()).collect().item()
        else:
            forecasts, key_count = fit.predict(future, level, quantiles), len(key_columns)
            forecasts = join_kept_columns(forecasts, tables, key_columns)
    print_status(str(fit))
    outputs.write_report(
        fit, output, history=None if is_streamed else table.frame, future=future, level=level
    )
    if forecast.save:
        save_fit(fit, forecast.save, table.source_options)
    if not streamed_output:
        outputs.emit_rows(forecasts, output, key_count)
        return
    print_status(f"Wrote {format_count(row_count, 'row')} to {streamed_output}.")
    if output.json:
        outputs.print_json({"output": str(streamed_output), "rows": row_count})


def _load_future(
    file: str, reader: ReaderFlags, table: inputs.InputTable, fit: Any
) -> inputs.InputTable:
    """Read `--future`. A `--where` on the time or the target selects only training rows."""
    return inputs.load_related_table(
        file,
        replace(reader, where=None),
        table.time,
        table.source_options,
        get_used_columns(fit),
        table.kept.columns,
        training_only_columns=[table.time, fit.roles.target],
        is_keep_optional=True,
    )


def _parse_model_flags(name: str, checkpoint: str | None, all_names: list[str]) -> dict[str, Any]:
    """Return `model` and `checkpoint`. In a comparison, only "pretrained" takes the checkpoint."""
    if name.lower() == "pretrained":
        return {"model": "pretrained", "checkpoint": checkpoint}
    is_taken = "pretrained" in map(str.lower, all_names)
    return {"model": parsing.parse_model_flag(name), "checkpoint": None if is_taken else checkpoint}


def _parse_season_flag(tokens: list[str] | None) -> Any:
    values = [value.lower() for value in parsing.split_values(tokens)] or ["auto"]
    periods = [None if value == "none" else parsing.parse_scalar(value) for value in values]
    return periods[0] if len(periods) == 1 else periods


def _has_rows_after_last_label(table: inputs.InputTable, target: str) -> bool:
    """Return whether the file continues past its last label, as a sheet of planned prices does."""
    time, rows = pl.col(table.time), scan_parquet_source(table.data).lazy()
    query = rows.select(time.max() > pl.when(pl.col(target).is_not_null()).then(time).max())
    return bool(query.collect().item())
