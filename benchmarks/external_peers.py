"""Peers that have no Python 3.15 build. `harness.start_external_peer` runs this under Python 3.14.

python external_peers.py JOB INPUT.parquet OUTPUT.parquet runs the job for each line that it reads,
and then prints a line. The first run writes the output.
"""

import sys
import warnings
from contextlib import redirect_stdout

import numpy as np
import polars as pl

HORIZON, WINDOW_COUNT = 12, 4
MONTHLY_LAGS = [*range(1, 13), 24]
MONTHLY_NAMES = {"month": "ds", "series": "unique_id", "turnover": "y"}


def backtest_auto_ets(table: pl.DataFrame) -> pl.DataFrame:
    from statsforecast import StatsForecast
    from statsforecast.models import AutoETS

    peer, table = (
        StatsForecast([AutoETS(season_length=12)], freq="1mo"),
        table.rename(MONTHLY_NAMES),
    )
    return peer.cross_validation(HORIZON, table, n_windows=WINDOW_COUNT, step_size=HORIZON)


def backtest_lightgbm(table: pl.DataFrame) -> pl.DataFrame:
    from lightgbm import LGBMRegressor
    from mlforecast import MLForecast
    from mlforecast.target_transforms import Differences

    peer = MLForecast(
        [LGBMRegressor(verbosity=-1)], "1mo", MONTHLY_LAGS, target_transforms=[Differences([12])]
    )
    return peer.cross_validation(table.rename(MONTHLY_NAMES), WINDOW_COUNT, HORIZON)


def forecast_linear(table: pl.DataFrame) -> pl.DataFrame:
    """mlforecast with its quickest model: one linear regression on lags."""
    from mlforecast import MLForecast
    from sklearn.linear_model import LinearRegression

    peer = MLForecast([LinearRegression()], "1mo", MONTHLY_LAGS)
    return peer.fit(table.rename(MONTHLY_NAMES)).predict(HORIZON)


def build_lags(table: pl.DataFrame) -> pl.DataFrame:
    from mlforecast import MLForecast
    from mlforecast.lag_transforms import RollingMean

    peer = MLForecast([], "1d", [1, 2, 3, 7, 14], {1: [RollingMean(7), RollingMean(28)]})
    return peer.preprocess(table, dropna=False).tail(1000)


def estimate_covariances(table: pl.DataFrame) -> pl.DataFrame:
    """Stack the matrix for each day of the second half, from the days before it."""
    from cvx.covariance.combination import from_ewmas

    returns = table.to_pandas().set_index("date")
    combined = from_ewmas(returns, [(21, 63), (63, 125), (125, 250)], clip_at=4.2)
    results = combined.solve(window=10, times=returns.index[len(returns) // 2 - 1 : -1])
    return pl.DataFrame(np.vstack([result.covariance for result in results]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    job, frame = globals()[sys.argv[1]], pl.read_parquet(sys.argv[2])
    for index, _ in enumerate(sys.stdin):
        with redirect_stdout(sys.stderr):
            output = job(frame)
        if not index:
            output.write_parquet(sys.argv[3])
        print(flush=True)
