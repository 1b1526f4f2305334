"""Walk-forward evaluation: each row is predicted from the labels known at its origin."""

from dataclasses import replace
from typing import Any

from upweight.base.arrays import Floats
from upweight.base.blas import limit_blas_threads
from upweight.base.errors import Arg, ParameterError
from upweight.base.executor import Client, use_client
from upweight.base.parallel import run_pair
from upweight.data.durations import Duration
from upweight.data.frames import Frame, to_polars
from upweight.data.outputs import ConfidenceLevels, QuantileRequest, Quantiles
from upweight.data.parquet_reader import scan_parquet_source
from upweight.data.parquet_writer import OutputPath, validate_output_path, write_frames
from upweight.data.time_validation import warn_of_stray_times
from upweight.evaluation.result import Result
from upweight.evaluation.state import BacktestState
from upweight.evaluation.walk_forward.base import BacktestChunk, Runner
from upweight.evaluation.walk_forward.candidates import (
    check_same_task,
    get_named_models,
    get_named_workflows,
    select_reference_workflow,
)
from upweight.evaluation.walk_forward.origins import Origins
from upweight.evaluation.walk_forward.replay import BacktestReplay
from upweight.evaluation.walk_forward.runner import WalkForwardRunner
from upweight.online.expert_losses import HalfLifeLosses
from upweight.pipeline.dataset import SortedTable, plan_chunks
from upweight.pipeline.validation import check_has_training_rows
from upweight.steps.affine import AffineStep
from upweight.steps.recipe import Recipe
from upweight.workflow.workflow import Workflow
lazy from upweight.evaluation.forecast_backtest import backtest_forecaster
lazy from upweight.evaluation.peer_workflows import PeerWorkflows
lazy from upweight.evaluation.streaming.plan import StreamingPlan
lazy from upweight.evaluation.streaming.result import StreamedResult
lazy from upweight.evaluation.walk_forward.piecewise import PiecewiseRunner
lazy from upweight.evaluation.walk_forward.refitting import RefitRunner
lazy from upweight.forecast.forecaster import Forecaster
lazy from upweight.forecast.spec import ForecasterSpec


def backtest(
    flow: Any,
    data: Frame,
    start: Any = None,
    every: Duration | None = None,
    level: ConfidenceLevels = None,
    *,
    quantiles: Quantiles = None,
    output: OutputPath = None,
    client: Client = None,
    chunk_rows: int | None = None,
) -> Result:
    """Predict every row from `start` on, each from the labels known at its origin.

    Parameters
    ----------
    flow
        A `Workflow` or a `Forecaster`, or a dict of several to compare on the same rows.
    data
        A polars or pandas frame. A large LazyFrame or Parquet directory is read in chunks.
    start
        The first origin. By default, the middle timestamp.
    every
        The interval between origins. By default every timestamp is an origin; a forecaster has one
        per horizon, and forecasts the whole horizon from each.
    level
        The confidence level of prediction intervals, such as 0.9, or several.
    quantiles
        The probabilities of the quantiles to predict and score, such as [0.1, 0.95].
    output
        A .parquet file, or a new directory, to write the predictions to as they are made.
    client
        A `dask.distributed.Client`, whose workers share the work.
    chunk_rows
        Read the table, however small, in chunks of about this many rows.

    Returns
    -------
    Result
        A `Result`. Print it for the verdict.

    Raises
    ------
    ParameterError
        If an argument is invalid, or the models cannot be compared.
    ColumnError
        If a column is missing or has an unusable dtype.
    DataError
        If `start` leaves no rows to learn from or to predict.

    Examples
    --------
    >>> import upweight as uw
    >>> result = uw.backtest(uw.Workflow(time="date", target="ridership"), uw.datasets.chicago())
    >>> result.scores()["model"].to_list()
    ['linear', 'no decay', 'last value']
    """
    validate_output_path(output, data)
    models, request = get_named_models(flow), QuantileRequest.from_arguments(level, quantiles)
    forecasters: dict[str, ForecasterSpec] = {
        name: each for name, each in models.items() if isinstance(each, Forecaster)
    }
    if forecasters:
        if client is not None or chunk_rows is not None:
            raise ParameterError(
                "A forecaster's backtest needs its whole table in memory.",
                parameter="chunk_rows" if client is None else "client",
                hint=t"Leave out {Arg('client')} and {Arg('chunk_rows')}.",
            )
        data = scan_parquet_source(data)
        others = {name: each for name, each in models.items() if name not in forecasters}
        workflows = get_named_workflows(others) if others else {}
        peers = PeerWorkflows(
            workflows, lambda ticks: _backtest_frame(workflows, data, None, None, request, ticks)
        )
        result = backtest_forecaster(forecasters, data, start, every, request, peers)
        names = list(models)
        result = replace(result, runs=sorted(result.runs, key=lambda run: names.index(run.name)))
    else:
        workflows = get_named_workflows(flow)
        is_costly = all(each.per_group and each.model == "linear" for each in workflows.values())
        if table := plan_chunks(workflows.values(), data, chunk_rows, client, is_costly):
            plan = StreamingPlan.from_table(workflows, table, start, every, request)
            return StreamedResult.from_plan(plan, output)
        needs_blas_threads = any(each.needs_blas_threads for each in workflows.values())
        with use_client(client), limit_blas_threads(not needs_blas_threads):
            result = _backtest_frame(workflows, scan_parquet_source(data), start, every, request)
        if client is not None:
            note = "The table fits in memory, so the workers took only any retrainings."
            result = replace(result, notes=[*result.notes, note])
    if output is not None:
        write_frames(output, [to_polars(result.predictions)])
    return result


def _backtest_frame(
    workflows: dict[str, Workflow],
    data: Frame,
    start: Any,
    every: Duration | None,
    request: QuantileRequest,
    origin_ticks: Floats | None = None,
) -> Result:
    """Backtest `data` as a single chunk. `origin_ticks` replaces `start` and `every`."""
    chunks = [
        read_single_chunk(each, data, start, every, origin_ticks) for each in workflows.values()
    ]
    check_same_task([chunk.target for chunk in chunks])
    pairs = list(zip(workflows.values(), chunks, strict=True))
    names, (reference, notes) = list(workflows), select_reference_workflow(workflows)
    runners = [create_runner(*pair, request) for pair in pairs]
    state = BacktestState(names, runners, names.index(reference))
    replays = [_create_replay(*pair) for pair in pairs]
    predictions, _ = run_pair(  # the leak check fills the time in which one thread encodes rows
        lambda: state.process_chunk(chunks),
        lambda: [each.leaking_columns for each in chunks if not each.recipe.requires_learning],
    )
    runs = state.finish_runs(predictions, chunks, replays)
    return replace(state.build_result(runs, data, notes), workflows=workflows)


def read_single_chunk(
    workflow: Workflow,
    data: Frame,
    start: Any,
    every: Duration | None,
    origin_ticks: Floats | None = None,
) -> BacktestChunk:
    """The task is inferred from the labels known at the first origin, as a fit then would."""
    table, roles = SortedTable.from_frame(workflow, data), workflow.roles
    frame, ticks, time_axis = table.frame, table.ticks, table.time_axis
    origins = (
        Origins.from_times(frame[roles.time], ticks, time_axis, start, every, roles.label_delay)
        if origin_ticks is None
        else Origins.from_ticks(table, origin_ticks, roles.label_delay)
    )
    labels, known_count = frame[roles.target], int(origins.count_known_rows(ticks)[0])
    target = workflow.create_target(labels[:known_count], table.task)
    warn_of_stray_times(time_axis, ticks)
    recipe = Recipe.plan(
        workflow.steps,
        roles,
        workflow.features,
        frame,
        time_axis,
        screens_labels=workflow.decay == "auto",
    )
    return BacktestChunk(recipe, target.add_classes(labels, ticks), table, origins)


def create_runner(workflow: Workflow, chunk: BacktestChunk, request: QuantileRequest) -> Runner:
    if chunk.recipe.requires_learning:
        is_piecewise = all(
            step.is_piecewise_constant for step in workflow.steps if step.requires_learning
        ) and not any(isinstance(step, AffineStep) for step in workflow.steps)
        return (PiecewiseRunner if is_piecewise else RefitRunner)(
            workflow, chunk.recipe, chunk.target, request
        )
    training = chunk.training
    check_has_training_rows(training.rows, training.excluded_counts, workflow, chunk.table)
    chunk.target.check_multiple_classes(training.rows.y)
    return WalkForwardRunner.from_first_chunk(workflow, chunk, request)


def _create_replay(workflow: Workflow, chunk: BacktestChunk) -> BacktestReplay:
    def compute_losses(variant: Workflow) -> HalfLifeLosses | None:
        return WalkForwardRunner.from_first_chunk(variant, chunk).process_chunk(chunk).totals.losses

    return BacktestReplay(workflow, lambda: [chunk], compute_losses)
