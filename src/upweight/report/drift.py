"""The report of `uw.detect_drift`."""

from functools import partial

from upweight.base.errors import format_count
from upweight.data.formatting import format_time
from upweight.data.frames import to_polars
from upweight.evaluation.drift.result import Drift
from upweight.plots import drift as plots
from upweight.report.page import CaptionedTable, Chart, Page, Section


def build_drift_page(drift: Drift) -> Page:
    """Build the page of change points, retraining advice and feature shifts."""
    headline, *details = drift.verdict_sentences
    first, last = format_time(drift.times[0]), format_time(drift.times[-1])
    configuration = [f"{format_count(len(drift.rows), 'row')}, from {first} to {last}."]
    title, sections = f"Drift in {drift.workflow.target}", build_drift_sections(drift)
    return Page(title, headline, details, sections, drift.notes, configuration)


def build_drift_sections(drift: Drift) -> list[Section]:
    """Build the sections on change points, staleness and feature shifts, in that order."""
    changes, shifts = drift.format_changes(), to_polars(drift.feature_shifts)
    change_table = CaptionedTable(
        changes,
        "The coefficient before and after each change, and 95% bounds on its time.",
        1,
    )
    shift_table = CaptionedTable(
        shifts.sort("p_value", maintain_order=True).select(
            "feature", "time", "kind", "before", "after"
        ),
        "The mean before and after each shift, clearest first. A shift alone needs no refit.",
        2,
    )
    change_chart = Chart(
        partial(plots.change_points, drift),
        "A change can be in an effect, and so not show in the mean.",
        True,
    )
    staleness_chart = Chart(
        partial(plots.staleness, drift), "Against a fit that is updated at every timestamp.", True
    )
    return [
        Section(
            "What changed", tables=[change_table] * bool(changes.height), charts=[change_chart]
        ),
        Section("How often to refit", charts=[staleness_chart]),
        Section("Features that shifted", tables=[shift_table] * bool(shifts.height)),
    ]
