"""The page builder of each type of result."""

from collections.abc import Callable
from typing import Any

from upweight.evaluation.drift.result import Drift
from upweight.evaluation.result import Result
from upweight.forecast.fit import ForecastFit
from upweight.report.backtest import build_backtest_page
from upweight.report.drift import build_drift_page
from upweight.report.forecast import build_forecast_page
from upweight.report.page import Page
from upweight.report.tracking import build_covariance_page, build_portfolio_page, build_slopes_page
from upweight.tracking.covariance import Covariance
from upweight.tracking.portfolio import Portfolio
from upweight.tracking.slope_result import Slopes

_PAGE_BUILDERS: dict[type, Callable[..., Page]] = {
    Result: build_backtest_page,
    ForecastFit: build_forecast_page,
    Drift: build_drift_page,
    Covariance: build_covariance_page,
    Portfolio: build_portfolio_page,
    Slopes: build_slopes_page,
}


def build_page(result: object, **options: Any) -> Page:
    """Build the report page of `result`."""
    builder = next(builder for cls, builder in _PAGE_BUILDERS.items() if isinstance(result, cls))
    return builder(result, **options)
