"""The sweep's jobs as other tools do them."""

import warnings
from collections.abc import Callable

import numpy as np
import polars as pl

from benchmarks.counts import run_river
from benchmarks.drift import detect_with_ruptures
from benchmarks.harness import measure_seconds
from benchmarks.tables import get_feature_names

FLOOR = 1 / 3  # a job may take three times its NumPy floor


def extrapolate_seconds(
    peer: Callable[[pl.DataFrame], object], table: pl.DataFrame, max_rows: int
) -> float:
    """A peer's seconds on the first rows, scaled up by the row count."""
    first = table.head(max_rows)
    peer(first.head(min(200, max_rows // 4)))
    return measure_seconds(lambda: peer(first), warm=False) * len(table) / len(first)


def fit_weighted(model, data, weights: Callable[[np.ndarray], np.ndarray], target: str = "y"):
    """`weights` are a function of the ages."""
    times, names = data["time"].to_numpy(), get_feature_names(data)
    return model.fit(data[names], data[target], weights(times.max() - times))


def compute_robust_errors(table: pl.DataFrame, half_life: float) -> pl.DataFrame:
    from statsmodels.api import WLS

    x = table.select(pl.lit(1.0), *get_feature_names(table)).to_numpy()
    times = table["time"].to_numpy()
    weights = 0.5 ** ((times.max() - times) / half_life)
    fit = WLS(table["y"].to_numpy(), x, weights).fit(cov_type="HC3", use_t=True)
    return pl.DataFrame([fit.params, fit.bse, fit.tvalues, fit.pvalues, *fit.conf_int().T])


def fit_pipeline(data, model=None):
    """A scaler, or an encoder if there is a category "x", and then `model` or a linear one."""
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    encoder = make_column_transformer((OneHotEncoder(), ["x"]), remainder="passthrough")
    if model is None:
        model = LogisticRegression() if data["y"].to_numpy().dtype == object else Ridge()
    pipeline = make_pipeline(encoder if "x" in data else StandardScaler(), model)
    return pipeline.fit(data[get_feature_names(data)], data["y"])


def fit_calendar_pipeline(data):
    """Indicators of "group" and "hour", splines of the features, and a ridge regression."""
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, SplineTransformer

    encoder = make_column_transformer(
        (OneHotEncoder(), ["group", "hour"]), (SplineTransformer(3), get_feature_names(data))
    )
    return make_pipeline(encoder, Ridge()).fit(data, data["y"])


def explain_pipeline(pipeline, features) -> pl.DataFrame:
    """Return slope * (x - mean) for a scaler and a linear model, with one row per term."""
    values = pipeline[0].transform(features) * pipeline[1].coef_
    row, term = np.indices(values.shape).reshape(2, -1)
    names = pl.Series(list(features.columns))
    return pl.DataFrame({"row": row, "term": names[term], "contribution": values.ravel()})


def make_group_predictor(rows: pl.DataFrame) -> Callable[[], np.ndarray]:
    """Look up each row's group, and apply that group's slopes."""
    groups = rows.select("group").unique().with_row_index("number")
    slopes = np.random.default_rng(0).normal(size=(len(groups), len(get_feature_names(rows))))

    def predict() -> np.ndarray:
        numbers = rows.select("group").join(groups, "group", "left", maintain_order="left")[
            "number"
        ]
        return np.einsum("ij,ij->i", rows[get_feature_names(rows)].to_numpy(), slopes[numbers])

    return predict


def run_online_covariances(table: pl.DataFrame) -> pl.DataFrame:
    """Sixteen half-lives, as for regression."""
    import polars_online as po

    half_lives = [2.0**k for k in range(16)]
    spec = po.spec.ew_cov(
        "risk", features=get_feature_names(table), clock="time", gap_cap=1e9, half_life=half_lives
    )
    with warnings.catch_warnings(action="ignore"):
        return table.online.fit_predict([spec])


def run_river_softmax(table: pl.DataFrame) -> None:
    from river.linear_model import SoftmaxRegression

    model = SoftmaxRegression()
    for x, y in zip(table[get_feature_names(table)].iter_rows(named=True), table["y"], strict=True):
        model.predict_proba_one(x)
        model.learn_one(x, y)


def run_river_poisson(table: pl.DataFrame) -> None:
    rows = table[get_feature_names(table)].iter_rows(named=True)
    run_river(zip(rows, table["y"], strict=True), [0.001])


def run_ruptures(table: pl.DataFrame) -> list[int]:
    """Its time grows faster than the row count, so `extrapolate_seconds` understates it."""
    return detect_with_ruptures(2, table.rename({"time": "t"}))
