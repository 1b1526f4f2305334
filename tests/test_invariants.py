"""The invariants, over every registered model and family, on seeded combinations of edge cases.

By default each check runs on a rotating subset of the cases. With UPWEIGHT_TEST_SEEDS=12, every
check runs on every case of 12 seeds, and a larger value extends the search.
"""

import os
from dataclasses import replace
from functools import cache
from itertools import groupby, product

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from invariants import INVARIANTS, sample_times
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import GaussianNB
from tables import (
    TRAITS,
    assert_close,
    convert_to_dates,
    ignore_data_warnings,
    make_drifting_data,
    make_scenario,
    solve_least_squares,
)

import upweight as uw
from upweight.families.registry import FAMILIES
from upweight.models.retraining import trainer
from upweight.pipeline.spec import MODEL_NAMES

SEEDS = range(int(os.environ.get("UPWEIGHT_TEST_SEEDS", "12")))
IS_EXHAUSTIVE = "UPWEIGHT_TEST_SEEDS" in os.environ
DECAYS = ["auto", 25, None]
# Cases per check, by (model, family, whether the decay is learned). Any other combination has one.
CASE_COUNTS = {
    ("linear", "gaussian", True): 4,
    ("linear", "gaussian", False): 2,
    ("linear", "binomial", True): 2,
}
# These checks always run, because each has detected a fault.
REGRESSION_IDS = {
    "backtest_equals_fit_at_each_origin-estimator-tweedie-7-25",
    "batch_size_changes_nothing-linear-binomial-5-auto",
    "feature_units_change_nothing-linear-gamma-4-auto",
    "importance_scale_changes_nothing-linear-poisson-0-auto",
    "row_order_changes_nothing-linear-gamma-1-auto",
    "time_type_changes_nothing-blend-binomial-1-auto",
    "time_type_changes_nothing-linear-poisson-6-auto",
    "update_equals_refit-linear-binomial-8-auto",
    "update_equals_refit-linear-binomial-11-auto",
}


def list_case_keys():
    """List (model, family, seed, decay). Slower models get fewer seeds, and one decay for each."""
    for index, (model, family) in enumerate(product([*MODEL_NAMES, "estimator"], FAMILIES)):
        if model == "convex":  # it needs forecasts as features: see models/test_convex.py
            continue
        if family == "multinomial":  # the binomial cases have two to four classes
            continue
        if model != "linear":
            for seed in SEEDS[index % 4 :: 6]:
                yield model, family, seed, "auto" if seed % 12 < 6 else 25
            continue
        is_default = FAMILIES[family].is_quadratic or FAMILIES[family].is_classification
        for seed in SEEDS if is_default else SEEDS[index % 3 :: 3]:
            yield model, family, seed, "auto"
            yield model, family, seed, DECAYS[1 + seed % 2]


@cache
def make_case(model, family, seed, decay):
    is_classification = FAMILIES[family].is_classification
    if model == "estimator":
        model = GaussianNB() if is_classification else Ridge()
    target = {"classes": 2 + seed % 3} if is_classification else {"family": family}
    case = make_scenario(seed, decay, model=model, **target)
    trains_at_each_origin = model == "trees" or (model == "blend" and decay != "auto")
    if trains_at_each_origin and case.every and not IS_EXHAUSTIVE:
        return replace(case, every=20)  # each origin trains LightGBM, for each group
    return case


CASE_KEYS = list(list_case_keys())


def get_case_group(key):
    model, family, _, decay = key
    return model, family, model == "linear" and decay == "auto"


def select_checks():
    """Yield each check on evenly spaced cases of each group, with an offset that rotates.

    Except for the default model and `CASE_COUNTS`, consecutive groups alternate the checks.
    """
    groups = groupby(sorted(CASE_KEYS, key=get_case_group), get_case_group)
    for group_index, (group, group_keys) in enumerate(groups):
        keys, case_count = list(group_keys), CASE_COUNTS.get(group, 1)
        for offset, (name, (check, applies)) in enumerate(INVARIANTS.items()):
            applicable_keys = [key for key in keys if applies(make_case(*key))]
            stride = max(len(applicable_keys) // case_count, 1)
            is_default_model = group[0] == "linear" and group[2]
            is_due = group in CASE_COUNTS or is_default_model or (group_index + offset) % 2 == 0
            for index, key in enumerate(applicable_keys):
                test_id = "-".join(map(str, (name, *key)))
                is_selected = is_due and (index + offset) % stride == 0
                if IS_EXHAUSTIVE or is_selected or test_id in REGRESSION_IDS:
                    yield pytest.param(check, key, id=test_id)


@pytest.mark.parametrize(("check", "key"), list(select_checks()))
def test_invariant_holds(check, key, monkeypatch):
    # No invariant depends on the number of boosting rounds, which would dominate the run time.
    monkeypatch.setattr(trainer, "_FIRST_STAGE_ROUNDS", 5)
    monkeypatch.setattr(trainer, "_LATER_STAGE_ROUNDS", 2)
    case = make_case(*key)
    print(sorted(case.traits))
    with ignore_data_warnings():
        check(case)


def test_early_outlier_keeps_frequency_equal_to_repeated_rows_per_group():
    """The pooled model of this case is rank-deficient while it has an outlier row."""
    check = INVARIANTS["frequency_equals_repeated_rows"][0]
    with ignore_data_warnings():
        check(make_case("linear", "gaussian", 15, "auto"))


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_seeds_cover_every_trait(family):
    cases = [make_case(*key) for key in CASE_KEYS if key[:2] == ("linear", family)]

    assert set().union(*(case.traits for case in cases)) == {*TRAITS, "many levels", "outliers"}


@pytest.mark.parametrize(
    ("family", "model", "group_count"),
    [("gaussian", "linear", 300), ("poisson", "linear", 20), ("binomial", "blend", 20)],
)
def test_names_of_many_groups_and_levels_change_nothing(family, model, group_count):
    rng, (time, group) = (
        np.random.default_rng(0),
        np.divmod(np.arange(40 * group_count), group_count),
    )
    level, (x, noise) = rng.integers(12, size=len(time)), rng.normal(size=(2, len(time)))
    y = x + noise + rng.normal(size=12)[level] + rng.normal(size=group_count)[group] * np.sin(time)
    y = {"gaussian": y, "poisson": rng.poisson(np.exp(y / 2)), "binomial": y > 0}[family]
    workflow = uw.Workflow("t", "y", group="g", features=["x", "kind"], family=family, model=model)
    outputs = []
    for _ in range(2):
        names = {"g": rng.permutation(group_count)[group], "kind": rng.permutation(12)[level]}
        data = pl.DataFrame(
            {"t": time, "x": x, "y": y} | {k: v.astype(str) for k, v in names.items()}
        )
        data = convert_to_dates(data.filter((pl.Series(group) > 2) | (pl.col("t") > 30)))
        with ignore_data_warnings():
            result = uw.backtest(workflow, data, level=None if family == "binomial" else 0.9)
        outputs.append(result.predictions.select(cs.float()))

    assert_close(*outputs, 1e-9)


def compute_reference_predictions(case, train, new):
    """Weighted least squares on dummies, with a missing number as the mean up to its own time."""
    missing_as_level = cs.by_name("kind", require_all=False).fill_null("(missing)")
    train, new = train.with_columns(missing_as_level), new.with_columns(missing_as_level)
    ones = np.ones(train.height)
    count, importance = (
        train[name].to_numpy() if name in train else ones for name in ("frequency", "importance")
    )
    is_used = train["y"].is_not_null().to_numpy() & (importance > 0)
    train, count, importance = train.filter(is_used), count[is_used], importance[is_used]
    levels = train["kind"].unique().sort() if "kind" in train else []
    columns = [
        cs.by_name("flag", "late", require_all=False).cast(float),
        cs.starts_with("x"),
        *(
            pl.when(pl.col("kind").is_in(levels.implode()))
            .then(pl.col("kind") == level)
            .cast(float)
            .alias(level)
            for level in levels[1:]
        ),
    ]
    x, query_x, t = train.select(columns).to_numpy(), new.select(columns).to_numpy(), train["t"]
    is_observed = ~np.isnan(x).all(axis=0)
    x, query_x, t = x[:, is_observed], query_x[:, is_observed], t.to_numpy()
    with np.errstate(invalid="ignore"):
        means = np.nancumsum(x * count[:, None], 0) / np.cumsum(~np.isnan(x) * count[:, None], 0)
    means = means[np.searchsorted(t, t, side="right") - 1]
    means = pl.DataFrame(means, nan_to_null=True, orient="row").fill_null(strategy="backward")
    x = np.where(np.isnan(x), means.to_numpy(), x)
    query_x = np.where(np.isnan(query_x), means.row(-1), query_x)
    weights = count * importance * 0.5 ** ((t[-1] - t) / 25 * (case.workflow.decay is not None))
    y, predictions = train["y"].to_numpy(), []
    for row, values in zip(new.iter_rows(named=True), query_x, strict=True):
        is_in_group = (
            (train["store"] == row["store"]).to_numpy() if case.workflow.per_group else weights > 0
        )
        is_in_group = is_in_group if is_in_group.any() else ~is_in_group
        coefficients = solve_least_squares(x[is_in_group], y[is_in_group], weights[is_in_group])
        is_identified = np.linalg.matrix_rank(x[is_in_group] - x[is_in_group][0]) == x.shape[1]
        predictions.append(coefficients[0] + values @ coefficients[1:] if is_identified else np.nan)
    return np.array(predictions)


@pytest.mark.parametrize("decay", [25, None])
@pytest.mark.parametrize("seed", SEEDS)
def test_explicit_decay_is_weighted_least_squares(seed, decay):
    case = make_scenario(seed, decay)
    predictions, compared_count = case.run_backtest(), 0
    for time in sample_times(case, 6):
        expected = compute_reference_predictions(
            case, case.get_known_rows(case.get_origin(time)), case.data.filter(t=time)
        )
        actual, is_identified = (
            predictions.filter(t=time)["prediction"].to_numpy(),
            ~np.isnan(expected),
        )
        np.testing.assert_allclose(
            actual[is_identified], expected[is_identified], rtol=1e-8, atol=1e-8
        )
        compared_count += is_identified.sum()
    assert compared_count


@pytest.mark.parametrize("rows_per_time", [1, 9])
@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1.0), (1e9, 1e-3), (-1e6, 1e5), (0, 1e-9)])
@pytest.mark.parametrize("gap", [0, 500, 10**7])
def test_explicit_decay_is_exact_near_1e9_and_after_long_gaps(rows_per_time, offset, scale, gap):
    data = make_drifting_data(row_count=360, feature_count=3).with_columns(
        pl.col("x0") * scale + offset, t=pl.col("t") // rows_per_time + gap * (pl.col("t") >= 180)
    )
    workflow = uw.Workflow(time="t", target="y", decay=20)
    # Subtracting the offset is exact, so the refit sees the very same numbers.
    x = (data.select("x0", "x1", "x2").to_numpy() - [offset, 0, 0]) / [scale, 1, 1]
    t, y = data["t"].to_numpy(), data["y"].to_numpy()
    predictions = uw.backtest(workflow, data, start=t[207]).predictions["prediction"]

    for row in 207, 270, 351:
        coefficients = solve_least_squares(x[:row], y[:row], 0.5 ** ((t[row] - t[:row]) / 20))
        assert predictions[row - 207] == pytest.approx(
            coefficients[0] + x[row] @ coefficients[1:], abs=1e-8
        )
    slopes = workflow.fit(data[:351]).coefficients()["estimate"].to_numpy()[1:]
    np.testing.assert_allclose(slopes * [scale, 1, 1], coefficients[1:], rtol=1e-8)


def make_stationary_data(seed, rows, kind):
    rng = np.random.default_rng([seed, rows])
    group_count = 5 if kind in ("panel", "per_group") else 1
    size = rows * group_count if kind == "per_group" else rows
    x = rng.normal(size=(size, 3))
    noise = rng.standard_t(3, size) if kind == "heavy tails" else rng.normal(size=size)
    y = x @ [1, -0.5, 0] + noise * (1.7 if "classes" in kind else 1)
    if "classes" in kind:
        y = y > 0 if kind == "two classes" else np.array(list("abc"))[np.digitize(y, [-1, 1])]
    columns = {"t": np.arange(size) // group_count, "store": np.arange(size) % group_count, "y": y}
    return pl.DataFrame(columns | {f"x{j}": x[:, j] for j in range(3)})


def compute_rmse_ratio(seed, rows, kind, model="linear"):
    """The default's RMSE over no decay's; for classes, that of the probabilities."""
    data, errors = make_stationary_data(seed, rows, kind), []
    group = "store" if data["store"].max() else None
    for decay in "auto", None:
        workflow = uw.Workflow(
            time="t",
            target="y",
            group=group,
            features=["x0", "x1", "x2"],
            decay=decay,
            model=model,
            per_group=kind == "per_group",
        )
        actual = uw.backtest(workflow, data, every=10 if kind == "far ahead" else None).predictions
        if "classes" in kind:
            labels = actual["actual"].cast(pl.String)
            names = actual.select(cs.starts_with("probability_")).columns
            residuals = [actual[name] - (labels == name.partition("_")[2]) for name in names]
        else:
            residuals = (actual["prediction"] - actual["actual"]).to_numpy()
        errors.append(np.sqrt(np.mean(np.square(residuals))))
    return errors[0] / errors[1]


@pytest.mark.parametrize("rows", [30, 100, 600])
@pytest.mark.parametrize(
    "kind",
    ["series", "heavy tails", "far ahead", "panel", "per_group", "two classes", "three classes"],
)
def test_auto_matches_no_decay_on_stationary_data(kind, rows):
    seed_count = len(SEEDS) * (5 if rows < 600 else 2)
    if rows == 30 and "classes" in kind:  # the mean of 120 ratios has a standard error of 0.001
        seed_count *= 2
    ratios = [compute_rmse_ratio(seed, rows, kind) for seed in range(seed_count)]
    print(np.mean(ratios), np.quantile(ratios, 0.95), max(ratios))

    assert np.mean(ratios) <= 1.005
    assert np.quantile(ratios, 0.95) <= 1.03


@pytest.mark.parametrize("kind", ["series", "two classes"])
@pytest.mark.parametrize(
    "model", [*(name for name in MODEL_NAMES if name != "linear"), "estimator"]
)
def test_auto_matches_no_decay_on_stationary_data_for_other_models(model, kind):
    if model == "estimator":
        model = GaussianNB() if "classes" in kind else Ridge()
    elif model == "convex" and "classes" in kind:
        pytest.skip("model='convex' combines numeric forecasts")
    ratios = [compute_rmse_ratio(seed, 40 + 5 * seed, kind, model) for seed in SEEDS]
    print(np.mean(ratios), np.quantile(ratios, 0.95), max(ratios))

    assert np.mean(ratios) <= 1.005
    assert np.quantile(ratios, 0.95) <= 1.03


def iterate_panel_ratios(group_count, times, shock, effect, seeds, shares_features=False):
    """The default's RMSE over no decay's, where all stores share a shock at each time."""
    time, store = np.divmod(np.arange(group_count * times), group_count)
    workflow = uw.Workflow(time="t", target="y", group="store", features=["x"])
    for seed in range(seeds):
        rng = np.random.default_rng([seed, group_count, times])
        x, noise = rng.normal(size=(2, len(time)))
        x = x[time] if shares_features else x
        y = (
            x
            + noise
            + rng.normal(0, shock, times)[time]
            + rng.normal(0, effect, group_count)[store]
        )
        data = pl.DataFrame({"t": time, "store": store, "x": x, "y": y})
        actual = (
            uw.backtest(candidate, data).predictions
            for candidate in (workflow, replace(workflow, decay=None))
        )
        auto, undecayed = (((rows["prediction"] - rows["actual"]) ** 2).mean() for rows in actual)
        yield np.sqrt(auto / undecayed)


@pytest.mark.parametrize(
    ("group_count", "times", "shock", "shares_features"),
    [
        (5, 30, 3, False),
        (15, 12, 3, False),
        (50, 15, 3, False),
        (20, 12, 10, False),
        (5, 30, 3, True),
    ],
)
def test_auto_matches_no_decay_under_shared_shocks(group_count, times, shock, shares_features):
    ratios = list(
        iterate_panel_ratios(group_count, times, shock, 0, len(SEEDS) * 5, shares_features)
    )

    assert np.mean(ratios) <= 1.005
    assert np.quantile(ratios, 0.95) <= 1.03


def test_auto_learns_group_effects_within_ten_timestamps():
    # Knowing every store's level would give 1 / sqrt(5), or 0.45.
    assert np.mean(list(iterate_panel_ratios(15, 10, 0, 2, len(SEEDS)))) < 0.65
