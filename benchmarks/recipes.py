"""Steps: a PCA learned again at every origin, and lags on a large panel."""

from collections.abc import Iterator

import numpy as np
import polars as pl

import upweight as uw
from benchmarks.harness import Comparison, measure_seconds, run_external_peer
from upweight.steps import PCA, Calendar, DropConstant, Holidays, Lag, Normalize, Rolling

ORIGINS = 2000
SAMPLED_ORIGINS = 20
HALF_LIVES = 8.0 * 2 ** np.arange(8)
LAGS = [1, 2, 3, 7, 14]


def run_comparisons() -> Iterator[Comparison]:
    yield compare_chicago_recipe()
    yield from compare_panel_lags()


def compare_chicago_recipe() -> Comparison:
    from sklearn import compose, decomposition, feature_selection, preprocessing
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline

    data = uw.datasets.chicago()
    dated = [
        Calendar(["weekday", "month", "year"]),
        Holidays("US", only=["New Year's Day", "Christmas Day"], dates={"May Day": "05-01"}),
    ]
    learned = [DropConstant(), Normalize(), PCA(variance=0.95)]
    workflow = uw.Workflow(time="date", target="ridership", steps=dated + learned)
    upweight_cost = measure_seconds(
        lambda: uw.backtest(workflow, data, start=data["date"][-ORIGINS]).half_lives
    )

    # The peer gets its dates and dummies ready made, as an array.
    built = uw.steps.preview(uw.Workflow(time="date", target="ridership", steps=dated), data)
    categories = ["date_weekday", "date_month"]
    numeric = built.drop("date", *categories)
    x = np.hstack([numeric.to_numpy(), built[categories].to_dummies(drop_first=True).to_numpy()])
    y = data["ridership"].to_numpy()
    reduce = make_pipeline(
        feature_selection.VarianceThreshold(),
        preprocessing.StandardScaler(),
        decomposition.PCA(0.95),
    )
    columns = [("pca", reduce, slice(numeric.width))]
    pipeline = make_pipeline(
        compose.ColumnTransformer(columns, remainder="passthrough"), LinearRegression()
    )

    def run_loop() -> None:
        for row_count in np.linspace(len(y) - ORIGINS, len(y) - 1, SAMPLED_ORIGINS, dtype=int):
            for half_life in HALF_LIVES:
                weights = 0.5 ** (np.arange(row_count)[::-1] / half_life)
                pipeline.fit(x[:row_count], y[:row_count], linearregression__sample_weight=weights)
                pipeline.predict(x[row_count : row_count + 1])

    return Comparison(
        f"Chicago recipe, PCA learned again at {ORIGINS:,} origins",
        f"scikit-learn Pipeline loop over 8 half-lives (scaled up from {SAMPLED_ORIGINS} origins)",
        upweight_cost,
        measure_seconds(run_loop) * ORIGINS / SAMPLED_ORIGINS,
        target=200,
    )


def compare_panel_lags(groups: int = 10_000, days: int = 500) -> Iterator[Comparison]:
    panel = pl.DataFrame(
        {
            "unique_id": np.repeat(np.arange(groups), days),
            "ds": pl.Series(np.tile(np.arange(days, dtype=np.int32), groups)).cast(pl.Date),
            "y": np.random.default_rng(0).normal(size=groups * days),
        }
    )
    steps = [Lag("y", rows=LAGS), Rolling("y", rows=7), Rolling("y", rows=28)]
    workflow = uw.Workflow(time="ds", target="y", group="unique_id", steps=steps)
    for order, rows in {"group": panel, "time": panel.sort("ds", maintain_order=True)}.items():
        actual = uw.steps.preview(workflow, rows)
        peer_seconds, expected = run_external_peer("build_lags", rows)
        np.testing.assert_allclose(actual[-1000:, -7:], expected[-1000:, -7:], atol=1e-9)
        del actual, expected
        yield Comparison(
            f"5 lags and 2 rolling means, 5M rows in 10,000 groups, sorted by {order}",
            "mlforecast preprocess",
            measure_seconds(lambda rows=rows: uw.steps.preview(workflow, rows)),
            peer_seconds,
            target=1,
        )
