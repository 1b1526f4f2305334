"""Offline HTML reports, and the display of a verdict in a notebook.

A report is one HTML file with no script, and it loads nothing from the network. It leads with one
sentence in your own units, then gives the verdict, the evidence, what was left out and why, and the
`command` that repeats the run if you pass one. Backtests, forecasts, covariances, portfolios and
slopes all have `.report(path)`.

The report of a workflow's backtest also has the change points and the advice on refitting for the
whole table, unless it was read in chunks. A likely leak, or a loss to the naive baseline, takes the
headline. Yearly volatility is that of a row times the square root of the rows per year.

A forecast's report takes these options:

- **`history=data`**: Runs a backtest, to show how far the forecasts can be trusted.
- **`backtest=result`**: Uses a backtest that you have instead.
- **`future=rows`**: The features' future values, as in `predict`.
- **`level=0.9`**: The intervals of the chart, the table and the backtest; `--level` on the command
  line. Default: that of `backtest`, or else 80%, with 50% and 95% also in the chart.

Its headline compares the mean forecast with the mean of the last `horizon` steps. Both cover only
the series that have a value in those steps, and weight them equally. For a panel, its tables list
the ten largest series, the ten that change most, and each step of the largest; `predict` has every
row.

A report's charts are summaries, so its size does not grow with the table. It does show some of your
values, and the names of columns and groups. An earlier file is replaced only once the new one is
complete.
"""

from os import PathLike
from typing import Any

from upweight.base.atomic_write import atomic_write
from upweight.report.page import render_template
lazy from upweight.evaluation.verdict import Verdict
lazy from upweight.report.registry import build_page


def write_report(
    result: object, path: str | PathLike[str], command: str | None = None, **options: Any
) -> None:
    """Write one HTML file that needs no network and no script.

    Parameters
    ----------
    result
        A test result, a fitted forecaster, a covariance, a portfolio or slopes.
    path
        The file to replace atomically.
    command
        The command that repeats the run, shown at the end of the page.
    **options
        Keyword arguments of the page builder that `report/registry.py` lists for `result`.

    Raises
    ------
    FileError
        If `path` cannot be written.
    """
    html = render_template("report.html", page=build_page(result, **options), command=command)
    with atomic_write(path) as file:
        file.write(html.encode())


def render_notebook_html(verdict: Verdict) -> str:
    """Return `verdict` as an HTML fragment. This does not import matplotlib."""
    return render_template("notebook.html", verdict=verdict)
