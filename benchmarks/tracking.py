"""Learned covariances, beside cvxcovariance, and their memory on a wide table.

Set UPWEIGHT_PRICES to a CSV with the columns date, Name and close to use real prices. Otherwise
the returns are simulated. Run as a script, this also prints each method's likelihood.
"""

import os
from collections.abc import Iterator

import numpy as np
import polars as pl

import upweight as uw
from benchmarks.harness import (
    Comparison,
    measure_peak_megabytes,
    measure_seconds,
    run_external_peer,
)

WIDE = """
import upweight as uw
from benchmarks.tracking import simulate_table
risk = uw.covariance(simulate_table(2520, 500), time="date")
risk.covariance()
risk.portfolio(dict.fromkeys(risk.names, 1 / 500)).history
"""


def simulate_table(days: int, assets: int) -> pl.DataFrame:
    """Heavy-tailed returns with a market factor, whose volatilities wander."""
    rng = np.random.default_rng(0)
    draws = rng.standard_t(5, (days, assets + 1))
    draws *= np.exp(0.02 * rng.normal(size=draws.shape).cumsum(axis=0))
    values = 0.01 * (draws[:, 1:] + draws[:, :1] * rng.uniform(0.4, 1.2, assets))
    dates = pl.Series("date", np.busday_offset("2013-01-01", np.arange(days)))
    return pl.DataFrame(values).insert_column(0, dates)


def load_daily_returns() -> pl.DataFrame:
    if not (path := os.environ.get("UPWEIGHT_PRICES")):
        return simulate_table(1258, 17)
    prices = pl.read_csv(path, try_parse_dates=True).pivot("Name", index="date", values="close")
    complete = prices.select(column.name for column in prices if not column.has_nulls())
    return complete.sort("date").with_columns(pl.exclude("date").pct_change()).slice(1)


def run_upweight(returns: pl.DataFrame, decay: str | None = "auto") -> list:
    """A frame for each day of the second half, from the days before it."""
    risk = uw.covariance(returns, time="date", decay=decay)
    return [risk.covariance(at=day) for day in returns["date"][returns.height // 2 :]]


def run_comparisons() -> Iterator[Comparison]:
    returns = load_daily_returns()
    yield Comparison(
        f"Covariance of {returns.width - 1} assets, for each of {returns.height // 2} days",
        "cvxcovariance",
        measure_seconds(lambda: run_upweight(returns)),
        run_external_peer("estimate_covariances", returns)[0],
        100,
    )
    yield Comparison(
        "Covariance of 500 assets over ten years",
        "budget",
        measure_peak_megabytes(WIDE),
        2048,
        1,
        "MB",
    )


def compute_log_likelihood(returns: pl.DataFrame, matrices: list) -> float:
    from scipy.stats import multivariate_normal

    days = returns.drop("date").to_numpy()[returns.height // 2 :]
    pairs = zip(days, matrices, strict=True)
    return float(np.mean([multivariate_normal.logpdf(day, cov=matrix) for day, matrix in pairs]))


if __name__ == "__main__":
    table = load_daily_returns()
    auto, undecayed = (
        compute_log_likelihood(
            table, [frame.drop("name").to_numpy() for frame in run_upweight(table, decay)]
        )
        for decay in ("auto", None)
    )
    stacked = run_external_peer("estimate_covariances", table)[1].to_numpy()
    peer = compute_log_likelihood(table, np.split(stacked, len(stacked) // stacked.shape[1]))
    print(
        f"Gain over all history: upweight {auto - undecayed:.3f}, cvxcovariance "
        f"{peer - undecayed:.3f}"
    )
