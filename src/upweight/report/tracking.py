"""The reports of a covariance, a portfolio and slopes through time."""

from functools import partial

import polars as pl

from upweight.base.errors import format_count, format_value
from upweight.data.formatting import format_time
from upweight.data.frames import to_polars
from upweight.plots import tracking as plots
from upweight.report.page import CaptionedTable, Chart, Page, Section, Status
from upweight.tracking.covariance import Covariance
from upweight.tracking.portfolio import Portfolio
from upweight.tracking.slope_result import Slopes


def build_covariance_page(risk: Covariance) -> Page:
    """Build the page of `uw.covariance`'s result."""
    volatility_chart = Chart(partial(plots.volatility, risk), "Each point uses only earlier rows.")
    sections = [Section("Volatility", charts=[volatility_chart])]
    if len(risk.names) > 1:
        charts = [
            Chart(
                partial(plots.correlations, risk),
                "The higher they are, the less these assets offset one another.",
                is_wide=True,
            ),
            Chart(partial(plots.correlation_matrix, risk), "Blue pairs move together."),
            volatility_chart,
        ]
        sections = [
            Section("Correlation and volatility", charts=charts),
            _build_moved_section(risk),
        ]
    scores = CaptionedTable(
        to_polars(risk.scores()),
        "Each row of the second half was scored by the matrix made before it. Higher is better.",
    )
    return _build_page(
        f"Covariance of {format_count(len(risk.names), 'asset')}",
        risk,
        [*sections, Section("Did forgetting help?", tables=[scores])],
        [_format_time_range(risk.times), f"Memory: {risk.memory}."],
    )


def build_portfolio_page(portfolio: Portfolio) -> Page:
    """Build the page of a portfolio."""
    balance = to_polars(portfolio.balance).sort("risk_share", descending=True, nulls_last=True)
    charts = [
        Chart(
            partial(plots.risk_shares, portfolio),
            "The shares sum to 100%. A hedge's is below zero.",
            is_wide=True,
        ),
        Chart(
            partial(plots.plot_portfolio_metric, portfolio, "volatility"),
            "The standard deviation of the portfolio's return. Each point uses only earlier rows.",
        ),
        Chart(
            partial(plots.plot_portfolio_metric, portfolio, "diversification_ratio"),
            "How many times riskier the holdings would be if they all moved together.",
        ),
    ]
    sections = [
        Section(
            "Balance", tables=[CaptionedTable(balance, "Each holding now, the riskiest first.")]
        ),
        Section("Through time", charts=charts),
    ]
    if len(portfolio.holdings) > 1:
        sections.append(_build_moved_section(portfolio))
    title = f"A portfolio of {format_count(len(portfolio.holdings), 'holding')}"
    return _build_page(title, portfolio, sections, [_format_time_range(portfolio.times)])


def build_slopes_page(slopes: Slopes) -> Page:
    """Build the page of `uw.slopes`'s result."""
    chart = Chart(
        partial(plots.plot_slopes, slopes),
        "Where the band leaves the all-history line for long, the relationship has changed.",
        is_wide=True,
    )
    latest = to_polars(slopes.latest).sort(pl.nth(-1), nulls_last=True)
    table = CaptionedTable(
        latest.select(*map(latest.get_column, slopes.group), *latest.drop(slopes.group)),
        "The clearest changes first. A small p_value means that the slope now differs from its "
        "all-history value.",
        key_column_count=1 + len(slopes.group),
    )
    times = to_polars(slopes.history)[:, 0].unique().sort()
    return _build_page(
        f"Slope of {format_value(slopes.y)} on {format_value(slopes.x)}",
        slopes,
        [Section("Through time", charts=[chart]), Section("Now", tables=[table])],
        [_format_time_range(times), f"Memory: {slopes.memory}."],
    )


def _build_moved_section(result: Covariance | Portfolio) -> Section:
    caption = "The pairs whose correlation is now furthest from its value over all history."
    return Section("What moved", tables=[CaptionedTable(to_polars(result.moved()), caption)])


def _build_page(
    title: str,
    result: Covariance | Portfolio | Slopes,
    sections: list[Section],
    configuration: list[str],
) -> Page:
    headline, *sentences = result.verdict_sentences
    details = [*filter(None, [" ".join(sentences)]), *result.alerts]
    notes = [note for note in result.notes if note not in result.alerts]
    status: Status = "alert" if result.alerts else "neutral"
    return Page(title, headline, details, sections, notes, configuration, status)


def _format_time_range(times: pl.Series) -> str:
    count = format_count(len(times), "timestamp")
    return f"{count}, from {format_time(times[0])} to {format_time(times[-1])}."
