"""The report of a backtest or a held-out test."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from upweight.base.errors import UpweightError, UpweightWarning, format_value
from upweight.data.formatting import format_intervals, format_quantity
from upweight.data.frames import concat_columns, to_polars
from upweight.evaluation.decisions import Decisions
from upweight.evaluation.diagnostics.naive_gain import BASELINE_LABELS
from upweight.evaluation.drift.result import detect_drift
from upweight.evaluation.result import Result
from upweight.evaluation.scoring.metrics import METRICS
from upweight.evaluation.verdict import Verdict
from upweight.plots.registry import KINDS, list_applicable_kinds
from upweight.report.drift import build_drift_sections
from upweight.report.page import CaptionedTable, Chart, Page, Section, Status

_CHART_CAPTIONS = {
    "predictions": "The model had not been fitted to these rows when it predicted them.",
    "error_by_time": "Lower is better. A gain that comes from one period alone may not recur.",
    "error_by_lead": "Lower is better.",
    "calibration": "Where the line leaves the diagonal, predictions were too high or too low.",
    "half_lives": "Lower is better. A half-life is the age at which a row counts for half as much. "
    "Filled points are not significantly worse than the best. These fits use the features alone.",
    "memory": "The blend of half-lives in use, as one number. When it falls, the model has "
    "found recent rows more predictive.",
    "coefficients": "A line that moves little within its band may be moving by noise alone.",
}
_REGRESSION_CAPTION = (
    "rmse and mae are typical errors, in the target's unit. mase is the error over the usual "
    "change in the target."
)
_CLASSIFICATION_CAPTION = (
    "log_loss and brier score the probabilities, and lower is better. For the others, higher is "
    "better."
)
_MAX_GROUP_ROWS = _CALIBRATION_BINS = 8


def build_backtest_page(result: Result, decisions: Decisions | None = None) -> Page:
    """Build the page of a backtest or a held-out test."""
    verdict, kinds = result.verdict(), list_applicable_kinds(result)
    build_row = partial(_build_chart_row, result, kinds)
    error_kind = "error_by_lead" if "error_by_lead" in kinds else "calibration"
    prediction_charts = build_row("predictions") + build_row("error_by_time", error_kind)
    sentences: list[str] = [*_format_typical_error(result), verdict.headline, *verdict.details]
    headline, *details = sentences
    drift_sections, drift_summary, drift_notes = _describe_drift(result)
    return Page(
        title=f"{result.title} of {format_value(result.roles.target)}",
        headline=headline,
        details=[*drift_summary, *details, *verdict.model_paragraphs],
        status=get_verdict_status(verdict),
        sections=[
            build_scores_section(result),
            Section("Predictions", charts=prediction_charts),
            *_build_event_sections(result, decisions),
            *drift_sections,
            Section("How fast to forget", charts=build_row("half_lives", "memory")),
            Section("What the model learned", charts=build_row("coefficients")),
            Section("Groups", tables=_build_group_tables(result)),
        ],
        notes=[*verdict.notes, *drift_notes],
        configuration=verdict.setting,
    )


def get_verdict_status(verdict: Verdict) -> Status:
    """Return "alert" for a leak or a loss to the naive baseline, and "good" for a clear gain."""
    best = next((finding for finding in verdict.findings if finding.model == verdict.best), None)
    if best is None or best.over_naive is None or any(finding.leak for finding in verdict.findings):
        return "alert"
    if not best.over_naive.more_than_noise:
        return "neutral"
    if best.over_naive.gain < 0:
        return "alert"
    return "good" if best.outcome in ("helps", "not tested") else "neutral"


def build_scores_section(result: Result) -> Section:
    """Build the table of each model's and baseline's scores."""
    verdict = result.verdict()
    caption = _CLASSIFICATION_CAPTION if verdict.metric == "brier" else _REGRESSION_CAPTION
    if result.levels:
        intervals = format_intervals(result.levels)
        caption += f" coverage is the fraction of outcomes inside the {intervals}."
    return Section(
        "Scores",
        paragraphs=[f"Every model was scored on the same {verdict.scores['rows'][0]:,} rows."],
        tables=[CaptionedTable(verdict.summary_scores, caption)],
    )


def _format_typical_error(result: Result) -> list[str]:
    """State the best model's error in the target's unit, unless an alert must come first."""
    verdict, target = result.verdict(), format_value(result.roles.target)
    if get_verdict_status(verdict) == "alert":
        return []
    metric, baseline = "mae" if result.classes is None else "accuracy", result.best_baseline.name
    scores = dict(verdict.scores.select("model", metric).iter_rows())
    score, naive = scores[verdict.best], scores[baseline]
    name = f" by {format_value(verdict.best)}" * (len(result.runs) > 1)
    reference = BASELINE_LABELS.get(baseline, f"the {baseline} baseline")
    if result.classes is None:
        claim = f"are off by {format_quantity(score)} on average, against {format_quantity(naive)}"
    else:
        claim = f"are right {score:.1%} of the time, against {naive:.1%}"
    return [f"Predictions of {target}{name} {claim} for {reference}."]


def _describe_drift(result: Result) -> tuple[list[Section], list[str], list[str]]:
    """Return the sections, the summary and the notes on the best workflow's drift."""
    if not (workflow := result.workflows.get(result.verdict().best or "")):
        return [], [], []
    try:
        with warnings.catch_warnings(action="ignore", category=UpweightWarning):
            drift = detect_drift(workflow, result.data)
            headline, *changes, advice = drift.verdict_sentences
    except UpweightError as error:
        return [], [], [f"Drift was not tested. {error.reason}"]
    scope = "This covers the whole table, including the rows before the backtest starts."
    change_section, staleness_section, _ = build_drift_sections(drift)
    sections = [
        replace(change_section, paragraphs=[" ".join([headline, *changes, scope, *drift.notes])]),
        replace(staleness_section, paragraphs=[advice]),
    ]
    return sections, [advice], []


def _build_event_sections(result: Result, decisions: Decisions | None) -> list[Section]:
    """Build the calibration table of a target with two classes, and the decisions' scores."""
    if result.classes is None or len(result.classes) != 2:
        return []
    table = to_polars(result.get_calibration_table(_CALIBRATION_BINS))
    caption = (
        f"How often {format_value(table['class'][0])} occurred, by predicted probability. If the "
        "probabilities are right, predicted is usually between lower and upper."
    )
    table = table.drop("class").with_columns(pl.col(pl.Float64).round(4))
    calibration = CaptionedTable(table, caption, int(len(result.runs) > 1))
    sections = [Section("Calibration", tables=[calibration])]
    if decisions:
        caption = "cost is the mean per row. Each walk-forward threshold used only earlier labels."
        scores = CaptionedTable(decisions.compute_scores(), caption)
        sections.append(
            Section(
                "Decisions", paragraphs=decisions.format_summary().splitlines(), tables=[scores]
            )
        )
    return sections


def _build_chart_row(result: Result, applicable_kinds: Sequence[str], *kinds: str) -> list[Chart]:
    """Build the applicable charts among `kinds`. A single chart takes the full width."""
    selected = [kind for kind in kinds if kind in applicable_kinds]
    return [
        Chart(partial(KINDS[kind], result), _CHART_CAPTIONS[kind], is_wide=len(selected) == 1)
        for kind in selected
    ]


def _build_group_tables(result: Result) -> list[CaptionedTable]:
    """Build the table of the groups with the best model's worst scores, if there are groups."""
    scorer, baseline, best = result.scorer, result.best_baseline, result.verdict().best
    if not result.roles.group or best is None:
        return []
    keys, segment_indices = result.get_segment_keys(result.roles.group)
    segments = scorer.make_segments(segment_indices)
    model = next(model for model in scorer.models if model.name == best)
    candidates = filter(None, [model, scorer.undecayed.get(best), baseline])
    scores = pl.DataFrame({c.name: scorer.compute_metric(c, segments) for c in candidates})
    scores = scores.fill_nan(None)
    is_win = scores[best] < scores[baseline.name]  # null if either has no score
    order = scores[best].arg_sort(descending=True, nulls_last=True)[:_MAX_GROUP_ROWS]
    caption = (
        f"{METRICS[scorer.metric].label} by group, the worst first. The model beats the naive "
        f"baseline in {is_win.sum():,} of {is_win.count():,} groups."
    )
    return [CaptionedTable(concat_columns(keys, scores)[order], caption, keys.width)]
