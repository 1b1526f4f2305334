"""Any scikit-learn estimator as a model, against the same estimator fitted directly."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
import sklearn
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import (
    ColumnTransformer,
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor, VotingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder

import upweight as uw


def make_data(size=200, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, size))
    y = a * np.linspace(-1, 2, size) + b + 0.3 * rng.normal(size=size)
    return pl.DataFrame({"t": np.arange(size), "a": a, "b": b, "y": y})


ROWS = make_data()
NEW = make_data(20, 1).with_columns(pl.col("t") + 200)
X, Y, NEW_X = ROWS["a", "b"].to_numpy(), ROWS["y"].to_numpy(), NEW["a", "b"].to_numpy()


def compute_normalized_weights(decay):
    weights = uw.weights(ROWS["t"], decay)
    return weights / weights[weights > 0].mean()


def fit_and_predict(model, decay=30, rows=ROWS, new=NEW, **options):
    fit = uw.Workflow("t", "y", model=model, decay=decay, **options).fit(rows)
    return fit.predict(new)["prediction"].to_numpy()


def fit_slope(model, y, importance):
    rows = pl.DataFrame({"t": [1, 2, 3], "x": [0.0, 1, 2], "y": y, "w": importance})
    new = pl.DataFrame({"t": [4, 4], "x": [0.0, 1]})
    return np.diff(fit_and_predict(model, None, rows, new, importance="w"))[0]


@pytest.mark.parametrize("routing", [False, True])
def test_pipeline_passes_weights_to_final_step(routing):
    pipeline = make_pipeline(StandardScaler(), LinearRegression())
    with sklearn.config_context(enable_metadata_routing=routing):
        assert fit_slope(pipeline, [0.0, 0, 6], [1.0, 1, 4]) == pytest.approx(24 / 7)


@pytest.mark.parametrize("size", [0.001, 1.0, 1e6])
def test_penalty_is_independent_of_weight_scale(size):
    assert fit_slope(Ridge(), [0.0, 3, 6], [size] * 3) == pytest.approx(2)


@pytest.mark.parametrize(
    "decay", [30, uw.Window(50), uw.LinearDecay(80), uw.PowerDecay(1, 10), None], ids=str
)
def test_explicit_decay_matches_weighted_estimator(decay):
    reference = Ridge(50).fit(X, Y, sample_weight=compute_normalized_weights(decay))
    assert_allclose(fit_and_predict(Ridge(50), decay), reference.predict(NEW_X))


@pytest.mark.parametrize(
    ("model", "keyword"),
    [
        (RandomForestRegressor(5, random_state=3), "sample_weight"),
        (LGBMRegressor(n_estimators=10, n_jobs=1, verbose=-1), "sample_weight"),
        (VotingRegressor([("a", Ridge()), ("b", Ridge(99))]), "sample_weight"),
        (
            TransformedTargetRegressor(make_pipeline(StandardScaler(), Ridge())),
            "ridge__sample_weight",
        ),
        (GridSearchCV(Ridge(), {"alpha": [1, 99]}, cv=2), "sample_weight"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_meta_estimators_receive_weights(model, keyword):
    reference = clone(model).fit(X, Y, **{keyword: compute_normalized_weights(30)})
    assert_allclose(fit_and_predict(model), reference.predict(NEW_X), atol=1e-6)
    assert not hasattr(model, "n_features_in_")


def test_estimator_treats_frequency_as_repeated_rows():
    weighted = ROWS.with_columns(n=1 + pl.col("t") % 3)
    repeated = ROWS[np.arange(200).repeat(weighted["n"])]
    assert_allclose(
        fit_and_predict(Ridge(50), rows=weighted, frequency="n"),
        fit_and_predict(Ridge(50), rows=repeated),
    )


class MeanRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.mean_ = y.mean()
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


def test_estimator_without_sample_weight_gets_resample_and_note():
    rows = ROWS.with_columns(y=pl.col("t") + 0.5)
    fit = uw.Workflow("t", "y", model=MeanRegressor(), decay=30, features=[]).fit(rows)
    expected = np.average(rows["y"], weights=compute_normalized_weights(30))
    # A plain random resample of this size would miss by about 4.
    assert fit.predict(NEW)["prediction"][0] == pytest.approx(expected, abs=0.7)
    assert "takes no weights" in str(fit)
    assert "takes no weights" not in str(uw.Workflow("t", "y", model=Ridge(), decay=30).fit(ROWS))


def test_resample_draws_each_row_once_under_equal_weights():
    reference = KNeighborsRegressor().fit(X, Y)
    assert_allclose(fit_and_predict(KNeighborsRegressor(), None), reference.predict(NEW_X))


@pytest.mark.parametrize("model", [RandomForestRegressor(3), KNeighborsRegressor(), "trees"])
def test_unseeded_estimator_is_independent_of_tied_row_order(model):
    tied = ROWS.with_columns(pl.col("t") // 10)
    shuffled = tied.sample(fraction=1, shuffle=True, seed=1)
    assert_allclose(fit_and_predict(model, 5, tied), fit_and_predict(model, 5, shuffled))


def test_classifier_receives_all_classes_and_class_weights():
    labels = np.array(["up", "flat", "down"])[np.digitize(Y, [-0.5, 0.5])]
    model = LogisticRegression(class_weight={"up": 5}, tol=1e-10)
    fit = uw.Workflow("t", "y", model=model, decay=30).fit(ROWS.with_columns(y=labels))
    reference = clone(model).fit(X, labels, sample_weight=compute_normalized_weights(30))
    probabilities = fit.predict(NEW).select("^probability_.*$")
    assert probabilities.columns == ["probability_down", "probability_flat", "probability_up"]
    assert_allclose(probabilities, reference.predict_proba(NEW_X), atol=1e-6)


def test_classifier_handles_window_with_single_class():
    rows = ROWS.with_columns(y=pl.col("t") > 100)
    fit = uw.Workflow("t", "y", model=LogisticRegression(), decay=uw.Window(20)).fit(rows)
    assert fit.predict(NEW)["probability_true"].to_list() == [1.0] * 20


def test_classifier_without_probabilities_adds_note():
    fit = uw.Workflow("t", "y", model=RidgeClassifier(), decay=None).fit(ROWS.with_columns(y=Y > 0))
    assert_allclose(fit.predict(NEW)["prediction"], RidgeClassifier().fit(X, Y > 0).predict(NEW_X))
    assert "no probabilities" in str(fit)


@pytest.mark.parametrize("columns", [None, ["shop"], make_column_selector("shop")])
def test_categories_arrive_as_dummies_or_named_columns(columns):
    shop = pl.Series("shop", ["c", "a", "b", "a"] * 50)
    rows, new = ROWS.with_columns(shop), NEW
    rows, new = rows.with_columns(y=Y + 2 * (shop == "a").to_numpy()), new.with_columns(shop[:20])

    def make_encoding_pipeline(selector):
        parts = [("text", OneHotEncoder(), selector)]
        return make_pipeline(ColumnTransformer(parts, remainder="passthrough"), Ridge(9))

    features = ["a", "b", "shop"]
    reference = make_encoding_pipeline(["shop"]).fit(
        rows[features], rows["y"], ridge__sample_weight=compute_normalized_weights(30)
    )
    model = Ridge(9) if columns is None else make_encoding_pipeline(columns)
    assert_allclose(fit_and_predict(model, rows=rows, new=new), reference.predict(new[features]))


@pytest.mark.parametrize("step", [uw.steps.Normalize(), uw.steps.PCA(components=1)], ids=repr)
def test_affine_steps_precede_estimator(step):
    rows = ROWS.with_columns(pl.col("a") * 10 + pl.col("b"))
    fit = uw.Workflow("t", "y", model=Ridge(50), decay=30, steps=[step]).fit(rows)
    x, new_x = (fit.features(frame).drop("t").to_numpy() for frame in (rows, NEW))
    reference = Ridge(50).fit(x, Y, sample_weight=compute_normalized_weights(30))
    assert_allclose(fit.predict(NEW)["prediction"], reference.predict(new_x))


def test_per_group_trains_one_estimator_per_group():
    rows, new = (frame.with_columns(g=pl.col("t") % 2) for frame in (ROWS, NEW))
    actual = fit_and_predict(LinearRegression(), 30, rows, new, group="g", per_group=True)
    for g in 0, 1:
        reference = LinearRegression().fit(
            X[g::2], Y[g::2], sample_weight=compute_normalized_weights(30)[g::2]
        )
        assert_allclose(actual[g::2], reference.predict(NEW_X[g::2]))


def test_per_group_rejects_too_many_groups():
    rows = make_data(300).with_columns(g=pl.col("t"))
    with pytest.raises(uw.LimitError, match="each of 300 groups"):
        fit_and_predict(Ridge(), 30, rows, group="g", per_group=True)


def test_estimator_error_names_origin_and_keeps_cause():
    rows = ROWS.with_columns(t=pl.Series([date(2024, 1, 1) + timedelta(n) for n in range(200)]))
    workflow = uw.Workflow("t", "y", model=Ridge(alpha=-1))
    with pytest.raises(uw.EstimatorError, match=r"Ridge failed .* up to 2024-07-18") as error_info:
        workflow.fit(rows)
    assert "alpha" in str(error_info.value.__cause__)
    with pytest.raises(uw.UpweightError, match=r"up to 2024-0[34]"):
        uw.backtest(workflow, rows)


def test_estimator_skips_checkpoints_with_too_few_rows():
    actual = fit_and_predict(
        KNeighborsRegressor(40), "auto", make_data(400), NEW.with_columns(t=400)
    )
    assert np.isfinite(actual).all()


def test_fit_rejects_estimator_of_wrong_task():
    with pytest.raises(uw.ParameterError, match=r"(?s)is a classifier.*task=.classification"):
        fit_and_predict(LogisticRegression())
    with pytest.raises(uw.ParameterError, match=r"(?s)is a regressor.*task=.regression"):
        fit_and_predict(Ridge(), rows=ROWS.with_columns(y=Y > 0))


def test_column_transformer_rejects_positions_with_categories():
    model = make_pipeline(ColumnTransformer([("scaled", StandardScaler(), [1])]), Ridge())
    with pytest.raises(uw.UpweightError, match="by name"):
        fit_and_predict(model, rows=ROWS.with_columns(a=pl.lit("text")))


def test_in_place_estimator_cannot_modify_history():
    rows = ROWS.with_columns(pl.col("a") + 50)

    def update_and_predict(copy_x):
        workflow = uw.Workflow("t", "y", model=Ridge(copy_X=copy_x), decay=30)
        return workflow.fit(rows[:150]).update(rows[150:190]).predict(rows[190:], level=0.9)

    assert_allclose(update_and_predict(False), update_and_predict(True))


def make_categorical_data(dtype):
    noise = np.random.default_rng(0).normal(size=(2, 70))
    category = pl.Series(["b", "a"] * 35, dtype=dtype)
    return pl.DataFrame(
        {"t": range(70), "x": noise[0], "c": category, "y": [13, 3] * 35 + noise[1]}
    )


@pytest.mark.parametrize(
    ("dtype", "categories", "numbers"),
    [
        (pl.Categorical, {"dtype_include": "category"}, {"dtype_include": "number"}),
        (pl.String, {"dtype_include": "category"}, {"dtype_exclude": "category"}),
        (pl.String, {"dtype_exclude": "number"}, {"dtype_include": "number"}),
        (pl.String, {"dtype_include": "str"}, {"dtype_include": "number"}),
        (pl.Categorical, {"dtype_include": "str"}, {"dtype_exclude": "str"}),
    ],
    ids=str,
)
def test_column_transformer_selects_categories_by_dtype(dtype, categories, numbers):
    data = make_categorical_data(dtype).to_pandas()
    encoder = make_column_transformer(
        (OneHotEncoder(), make_column_selector(**categories)),
        ("passthrough", make_column_selector(**numbers)),
    )

    fit = uw.Workflow("t", "y", model=make_pipeline(encoder, Ridge()), decay=None).fit(data)

    assert_allclose(fit.predict(data.tail(2))["prediction"], [13, 3], atol=1)


def test_column_transformer_passes_categorical_dtype_to_final_step():
    data = make_categorical_data(pl.String)
    selector = ColumnTransformer([("columns", "passthrough", ["c", "x"])])
    booster = HistGradientBoostingRegressor(max_iter=40, categorical_features="from_dtype")
    model = make_pipeline(selector.set_output(transform="polars"), booster)
    new = pl.DataFrame({"t": 70, "x": 0.0, "c": ["b", "a", "unknown"]})

    fit = uw.Workflow("t", "y", model=model, decay=None).fit(data)

    with pytest.warns(uw.UpweightWarning):
        actual = fit.predict(new)["prediction"]
    assert_allclose(actual[:2], [13, 3], atol=1)
    assert 2 < actual[2] < 14


def test_target_encoder_is_deterministic_and_can_be_saved(tmp_path):
    data = make_categorical_data(pl.String)
    model = make_pipeline(make_column_transformer((TargetEncoder(), ["c"])), Ridge())
    workflow, new = uw.Workflow("t", "y", model=model, decay=None), data.tail(2)

    workflow.fit(data).save(tmp_path / "fit.uw")

    assert uw.load(tmp_path / "fit.uw").predict(new).equals(workflow.fit(data).predict(new))
