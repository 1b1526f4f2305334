"""Windows, linear decay and power decay are exact weighted least squares at every origin."""

from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import upweight as uw
from upweight.models import least_squares
from upweight.numerics.accumulators import sliding_window
from upweight.pipeline import learner

DECAYS = [uw.Window(60), uw.LinearDecay(90), uw.PowerDecay(1.5, 20)]
parametrize_decays = pytest.mark.parametrize(
    "decay", DECAYS, ids=lambda decay: type(decay).__name__
)
parametrize_per_group = pytest.mark.parametrize("per_group", [False, True])
FEATURES = ["a", "b", "c"]


def make_panel(seed, times=160, groups=3):
    """Uneven times, each with a few rows or many, and slopes that drift."""
    rng = np.random.default_rng(seed)
    t = np.cumsum(rng.choice([1, 1, 1, 2, 5], times)).repeat(rng.choice([1, 2, 3, 9], times))
    x, g = rng.normal(size=(len(t), 3)), rng.integers(groups, size=len(t))
    y = x @ [1, -1, 0.5] + x[:, 0] * np.sin(t / 40) + g + rng.normal(size=len(t))
    w, n = rng.uniform(0.2, 3, len(t)), rng.integers(1, 4, len(t))
    return pl.DataFrame(
        {"t": t, "g": g, **dict(zip(FEATURES, x.T, strict=True)), "y": y, "w": w, "n": n}
    )


def make_workflow(decay, per_group=False, **options):
    options = {"features": FEATURES, "importance": "w", "frequency": "n"} | options
    return uw.Workflow(time="t", target="y", group="g", decay=decay, per_group=per_group, **options)


def compute_decay_weights(decay, ages):
    if isinstance(decay, uw.Window):
        return 1.0 * (ages < decay.length)
    if isinstance(decay, uw.LinearDecay):
        return np.maximum(1 - ages / decay.zero_at, 0)
    return np.ones(len(ages)) if decay is None else (1 + ages / decay.scale) ** -decay.power


def predict_reference(decay, training, queries, per_group=False, features=FEATURES):
    """Predictions by NumPy. A group with no weight left gets the pooled fit."""
    t, g = training["t"].to_numpy(), training["g"].to_numpy()
    weights = compute_decay_weights(decay, t.max() - t) * (training["w"] * training["n"]).to_numpy()
    center = training.select(features).to_numpy()[-1]
    x, query_x = (
        np.column_stack([np.ones(len(rows)), rows.select(features).to_numpy() - center])
        for rows in (training, queries)
    )
    predictions = []
    for row, group in zip(query_x, queries["g"], strict=True):
        group_weights = weights * (g == group)
        root_weights = np.sqrt(group_weights if per_group and group_weights.any() else weights)
        predictions.append(
            row
            @ np.linalg.lstsq(x * root_weights[:, None], training["y"].to_numpy() * root_weights)[0]
        )
    return np.array(predictions)


def backtest_reference(decay, data, start, per_group=False, delay=1, features=FEATURES):
    times = data.filter(pl.col("t") >= start).partition_by("t")
    pairs = ((data.filter(pl.col("t") <= queries["t"][0] - delay), queries) for queries in times)
    return np.concatenate([predict_reference(decay, *pair, per_group, features) for pair in pairs])


def run_backtest(workflow, data, start=150, **options):
    return uw.backtest(workflow, data, start=start, **options).predictions


def use_small_blocks(monkeypatch):
    monkeypatch.setattr(learner, "_BATCH_ELEMENTS", 900)
    monkeypatch.setattr(least_squares, "BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(least_squares, "MIN_BLOCK_REQUESTS", 5)
    monkeypatch.setattr(sliding_window, "MIN_CHUNK_ROWS", 7)


@parametrize_decays
@parametrize_per_group
@pytest.mark.parametrize("seed", range(3))
def test_backtest_matches_weighted_refit_at_every_origin(decay, per_group, seed, monkeypatch):
    data, delay = make_panel(seed), [None, 4, None][seed]
    if seed == 2:
        use_small_blocks(monkeypatch)
    actual = run_backtest(make_workflow(decay, per_group, label_delay=delay), data)["prediction"]
    assert_allclose(
        actual, backtest_reference(decay, data, 150, per_group, delay or 1), rtol=0, atol=1e-8
    )


@parametrize_decays
def test_backtest_is_exact_with_large_offsets_and_long_gaps(decay):
    data = make_panel(3).with_columns(
        pl.col("a") + 1e9, pl.col("t") + 10**7 * (pl.col("t") > 80) + 40 * (pl.col("t") > 250)
    )
    start = 10**7 + 150
    actual = run_backtest(make_workflow(decay), data, start)["prediction"]
    assert_allclose(actual, backtest_reference(decay, data, start), rtol=0, atol=1e-8)


@parametrize_decays
def test_undecayed_baseline_matches_unweighted_refit(decay):
    data = make_panel(4)
    scores = uw.backtest(make_workflow(decay), data, start=150).scores()
    later = data.filter(pl.col("t") >= 150)
    squares = (backtest_reference(None, data, 150) - later["y"].to_numpy()) ** 2
    rmse = scores.filter(model="no decay")["rmse"].item()
    assert rmse == pytest.approx(np.sqrt(np.average(squares, weights=later["n"])), abs=1e-9)


@pytest.mark.filterwarnings("ignore:.*effective rows")
def test_window_moves_with_the_origin():
    data = pl.DataFrame({"t": [1, 2, 3, 4, 5], "y": [1.0, 2, 4, 8, 16]})
    for decay, expected in (uw.Window(2), [3, 6]), (uw.LinearDecay(2), [5 / 1.5, 10 / 1.5]):
        actual = run_backtest(uw.Workflow(time="t", target="y", decay=decay), data, 4)
        assert_allclose(actual["prediction"], expected)


@pytest.mark.parametrize("decay", [uw.Window(3), uw.LinearDecay(3)])
@pytest.mark.filterwarnings("ignore:.*effective rows")
def test_expired_outlier_leaves_no_rounding_error(decay):
    data = pl.DataFrame({"t": range(5), "x": [1e13, 1, 2, 3, 4], "y": [-1e13, 1, 3, 2, 0]})
    workflow = uw.Workflow(time="t", target="y", decay=decay)
    slope, intercept = np.polyfit(
        [1, 2, 3], [1, 3, 2], 1, w=compute_decay_weights(decay, np.arange(3)[::-1]) ** 0.5
    )
    assert_allclose(
        workflow.fit(data[:4]).coefficients()["estimate"], [intercept, slope], atol=1e-12
    )
    assert run_backtest(workflow, data, 2)["prediction"][-1] == pytest.approx(
        intercept + 4 * slope, abs=1e-12
    )


@parametrize_decays
@pytest.mark.parametrize(
    "is_discontinued", [(pl.col("t") > 270), (pl.col("t") > 100)], ids=["recent", "old"]
)
@pytest.mark.filterwarnings("ignore:No row has")
def test_discontinued_group_ages_with_the_panel(decay, is_discontinued):
    data = make_panel(5).filter(~(is_discontinued & (pl.col("g") == 0)))
    queries = make_panel(6)[:20].with_columns(t=1000)
    actual = make_workflow(decay, True).fit(data).predict(queries)["prediction"]
    assert_allclose(actual, predict_reference(decay, data, queries, True), rtol=0, atol=1e-8)


@parametrize_decays
@parametrize_per_group
@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.filterwarnings("ignore:No row has")
def test_later_rows_change_no_earlier_prediction_or_interval(decay, per_group, is_binary):
    data, is_later = make_panel(7), pl.col("t") > 190
    data = data.with_columns(pl.col("y") > 1) if is_binary else data
    workflow, level = make_workflow(decay, per_group), None if is_binary else 0.8
    changed = data.with_columns(pl.col("a") + 1e6 * is_later, pl.col("g") + 2 * is_later)
    before, *others = (
        run_backtest(workflow, rows, level=level)
        for rows in (data, changed, data.filter(~is_later))
    )
    for other in others:
        assert_frame_equal(
            before.filter(~is_later), other.filter(~is_later), rel_tol=0, abs_tol=1e-10
        )
    assert not before.drop("g").equals(others[0].drop("g"))


@parametrize_decays
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_group": True, "label_delay": 3},
        {"steps": [uw.steps.Normalize(), uw.steps.PCA(components=2)]},
        {"features": [*FEATURES, "kind"]},
    ],
    ids=["pooled", "groups", "components", "late category"],
)
def test_backtest_matches_fit_at_each_origin(decay, options, monkeypatch):
    data = make_panel(8).with_columns(kind=pl.format("k{}", pl.col("t") // 100 * (pl.col("n") > 1)))
    workflow, outputs = make_workflow(decay, **options), ["prediction", "lower", "upper"]
    with monkeypatch.context() as patch:
        use_small_blocks(patch)
        result = uw.backtest(workflow, data, start=150, every=40, level=0.8)
        paths = result.coefficients()
    for origin in 150, 230, 270:
        is_next = pl.col("t").is_between(origin, origin + 39)
        fit = workflow.fit(data.filter(pl.col("t") <= origin - options.get("label_delay", 1)))
        expected = fit.predict(data.filter(is_next), level=0.8)
        assert_allclose(result.predictions.filter(is_next)[outputs], expected[outputs], atol=1e-8)
        estimates = paths.filter(t=origin)["estimate"].drop_nulls()
        assert_allclose(estimates, fit.coefficients()["estimate"].drop_nulls(), atol=1e-8)


@parametrize_decays
def test_principal_component_regression_matches_numpy(decay):
    data = make_panel(9).with_columns(b=pl.col("a") + pl.col("b"))
    x = data.select(FEATURES).to_numpy()
    scores = x @ np.linalg.eigh(np.cov(x.T, fweights=data["n"]))[1][:, 1:]
    rotated = data.with_columns(a=scores[:, 0], b=scores[:, 1])
    actual = make_workflow(decay, steps=[uw.steps.PCA(components=2)]).fit(data).predict(data[-9:])
    assert_allclose(
        actual["prediction"],
        predict_reference(decay, rotated, rotated[-9:], features=FEATURES[:2]),
        atol=1e-8,
    )


@parametrize_decays
@parametrize_per_group
@pytest.mark.parametrize("is_binary", [False, True])
def test_results_ignore_row_order_weight_scale_and_time_unit(
    decay, per_group, is_binary, monkeypatch
):
    data = make_panel(10).with_row_index()
    data = data.with_columns(pl.col("y") > 1) if is_binary else data
    workflow, level = make_workflow(decay, per_group), None if is_binary else 0.8
    outputs = ["probability_true"] if is_binary else ["prediction", "lower", "upper"]
    expected = run_backtest(workflow, data, level=level)[outputs]

    shuffled = data.sample(fraction=1, shuffle=True, seed=0).with_columns(pl.col("w") * 1e-6)
    actual = run_backtest(workflow, shuffled.to_pandas(), level=level)[outputs].sort_index()
    order = shuffled.filter(pl.col("t") >= 150)["index"].arg_sort()
    assert_allclose(actual.to_numpy()[order], expected, atol=1e-8)

    use_small_blocks(monkeypatch)
    first = date(2020, 1, 1)
    name, length = list(vars(decay).items())[-1]
    in_days = replace(workflow, decay=replace(decay, **{name: f"{length}d"}))
    dated = data.with_columns(t=first + pl.duration(days="t"))
    assert_allclose(
        run_backtest(in_days, dated, first + timedelta(150), level=level)[outputs],
        expected,
        atol=1e-8,
    )


@parametrize_decays
@parametrize_per_group
def test_updates_with_late_rows_match_a_refit(decay, per_group, monkeypatch):
    use_small_blocks(monkeypatch)
    data, workflow = make_panel(11), make_workflow(decay, per_group)
    arrival = (pl.col("t") + 35 * (pl.col("g") == 1)) // 25
    fit = workflow.fit(data.filter(arrival < 5))
    queries = make_panel(12)[:15].with_columns(t=1000)
    for step in range(5, data.select(arrival.max()).item() + 1):
        earlier, earlier_predictions = fit, fit.predict(queries)
        fit = fit.update(data.filter(arrival == step))
        expected = predict_reference(decay, data.filter(arrival <= step), queries, per_group)
        assert_allclose(fit.predict(queries)["prediction"], expected, rtol=0, atol=1e-8)
        assert_frame_equal(earlier.predict(queries), earlier_predictions, check_exact=True)


@parametrize_decays
def test_summary_has_effective_size_and_weighted_r_squared(decay, monkeypatch):
    use_small_blocks(monkeypatch)
    data = make_panel(13).with_columns(w=1.0, n=1)
    summary, y = make_workflow(decay).fit(data).summary(), data["y"].to_numpy()
    weights = compute_decay_weights(decay, (data["t"].max() - data["t"]).to_numpy())
    total_sum_of_squares = weights @ (y - np.average(y, weights=weights)) ** 2
    assert summary["effective_sample_size"] == pytest.approx(
        weights.sum() ** 2 / (weights @ weights), 1e-8
    )
    assert summary["r_squared"] == pytest.approx(
        1 - weights @ (y - predict_reference(decay, data, data)) ** 2 / total_sum_of_squares, 1e-8
    )


@parametrize_decays
@pytest.mark.filterwarnings("ignore:.*effective rows")
def test_online_standard_errors_match_prequential_sandwich(decay):
    """The rows are independent, so no variance is inflated for dependence."""
    data = make_panel(14).with_columns(n=1)
    data = data.with_columns(y=pl.col("a") + np.random.default_rng(0).normal(size=len(data)))
    fit = make_workflow(decay).fit(data[:9].filter(pl.col("t") < data["t"][8]))
    actual = fit.update(data.filter(pl.col("t") >= data["t"][8])).coefficients()["std_error"]
    start = data.filter(pl.col("t") > data["t"][6])["t"][0]
    has_error = (data["t"] >= start).to_numpy()
    weights = (
        compute_decay_weights(decay, (data["t"].max() - data["t"]).to_numpy())
        * data["w"].to_numpy()
    )
    x = np.column_stack([np.ones(len(data)), data.select(FEATURES)])
    errors = data["y"].to_numpy()[has_error] - backtest_reference(decay, data, start)
    influences = np.linalg.solve(x.T * weights @ x, x[has_error].T * weights[has_error] * errors)
    assert_allclose(actual, np.sqrt((influences**2).sum(axis=1)), rtol=1e-3)


@parametrize_decays
def test_intervals_have_nominal_coverage(decay):
    data = make_panel(15, times=900)
    actual = run_backtest(make_workflow(decay, frequency=None), data, 400, level=0.8)
    assert 0.77 < actual["actual"].is_between(actual["lower"], actual["upper"]).mean() < 0.84


def predict_logistic_reference(decay, training, queries):
    t = training["t"].to_numpy()
    weights = compute_decay_weights(decay, t.max() - t) * (training["w"] * training["n"]).to_numpy()
    x, coefficients = np.column_stack([np.ones(len(t)), training.select(FEATURES)]), np.zeros(4)
    for _ in range(12):
        p = 1 / (1 + np.exp(-x @ coefficients))
        gradient = x.T @ (weights * (training["y"].to_numpy() - p))
        coefficients += np.linalg.solve(x.T * weights * p * (1 - p) @ x, gradient)
    return 1 / (
        1 + np.exp(-coefficients[0] - queries.select(FEATURES).to_numpy() @ coefficients[1:])
    )


@parametrize_decays
def test_probabilities_match_an_exact_fit_within_a_tenth_of_a_half_life(decay):
    data, workflow = make_panel(16).with_columns(pl.col("y") > 1), make_workflow(decay)
    actual = workflow.fit(data).predict(data[-9:])["probability_true"]
    assert_allclose(actual, predict_logistic_reference(decay, data, data[-9:]), atol=1e-8)
    predictions = run_backtest(workflow, data, 240)
    for queries in data.filter(pl.col("t") >= 240).partition_by("t"):
        past = data.filter(pl.col("t") < queries["t"][0])
        recent = past.filter(pl.col("t") >= pl.col("t").max() - decay.half_life / 10)["t"].unique()
        actual = predictions.filter(t=queries["t"][0])["probability_true"].to_numpy()
        fits = (
            predict_logistic_reference(decay, past.filter(pl.col("t") <= t), queries)
            for t in recent
        )
        assert min(np.abs(actual - expected).max() for expected in fits) < 1e-8


def test_power_decay_tail_sampling_approximates_the_exact_fit():
    data, decay = make_panel(17, times=3000).with_columns(pl.col("y") > 1), uw.PowerDecay(1, 5)
    last = data["t"].max()
    actual = run_backtest(make_workflow(decay), data, last)["probability_true"]
    expected = predict_logistic_reference(
        decay, data.filter(pl.col("t") < last), data.filter(t=last)
    )
    assert_allclose(actual, expected, atol=0.02)


@parametrize_decays
def test_multiclass_accuracy_exceeds_chance(decay):
    data = make_panel(18).with_columns(y=(pl.col("y") // 2).clip(-1, 1).cast(pl.String))
    actual = run_backtest(make_workflow(decay), data)
    assert (actual["prediction"] == actual["actual"]).mean() > 0.5


@parametrize_decays
@parametrize_per_group
@pytest.mark.parametrize("is_binary", [False, True])
def test_loaded_fit_predicts_and_updates_like_the_original(decay, per_group, is_binary, tmp_path):
    data = make_panel(19).with_columns(pl.col("y") > 1) if is_binary else make_panel(19)
    old, queries = data.filter(pl.col("t") < 250), data.filter(pl.col("t") >= 250)
    fit, level = make_workflow(decay, per_group).fit(old), None if is_binary else 0.9
    fit.save(tmp_path / "fit")
    loaded = uw.load(tmp_path / "fit")
    assert_frame_equal(
        loaded.predict(queries, level), fit.predict(queries, level), check_exact=True
    )
    assert str(loaded) == str(fit)
    assert_allclose(loaded.coefficients()["estimate"], fit.coefficients()["estimate"], atol=1e-8)
    assert_frame_equal(
        loaded.update(queries).predict(queries), fit.update(queries).predict(queries)
    )


def test_saved_window_size_does_not_grow_with_rows(tmp_path):
    for name, times in ("short", 1000), ("long", 4000):
        make_workflow(uw.Window(10**6)).fit(make_panel(20, times)).save(tmp_path / name)
    extra_rows = len(make_panel(20, 4000)) - len(make_panel(20, 1000))
    assert (tmp_path / "long").stat().st_size - (tmp_path / "short").stat().st_size < 8 * extra_rows


def test_power_decay_rejects_ages_beyond_its_limit():
    data = pl.DataFrame({"t": [0, 10**15], "y": [1.5, 2.5]})
    with pytest.raises(uw.LimitError, match="give scale= in their unit"):
        uw.Workflow(time="t", target="y", decay=uw.PowerDecay(1, 1)).fit(data)


def test_power_decay_rejects_state_beyond_its_limit():
    columns = {f"x{j}": np.random.default_rng(j).normal(size=9000) for j in range(30)}
    data = pl.DataFrame(columns).with_row_index("g").with_columns(t=0, y=pl.col("x0").abs())
    workflow = uw.Workflow(
        time="t", target="y", group="g", per_group=True, decay=uw.PowerDecay(1, 1)
    )
    with pytest.raises(uw.LimitError, match="30 columns for each of 9,000 groups"):
        workflow.fit(data)


@pytest.mark.parametrize("decay", [uw.Window(250), uw.PowerDecay(1, 50)])
def test_wide_design_is_exact_and_independent_of_batch_size(decay, monkeypatch):
    data, rng = make_panel(21), np.random.default_rng(0)
    noise = {f"x{j}": rng.normal(size=len(data)) for j in range(65)}
    data, start = data.with_columns(**noise), data["t"].max() - 3
    workflow = make_workflow(decay, features=[*FEATURES, *noise])
    actual = run_backtest(workflow, data, start, level=0.8)
    assert_allclose(
        actual["prediction"],
        backtest_reference(decay, data, start, features=[*FEATURES, *noise]),
        atol=1e-8,
    )
    monkeypatch.setattr(learner, "_BATCH_ELEMENTS", 5000)
    assert_frame_equal(
        run_backtest(workflow, data, start, level=0.8), actual, rel_tol=0, abs_tol=1e-8
    )
    assert actual["upper"].null_count() == 0


@pytest.mark.parametrize("decay", [uw.Window(200), uw.LinearDecay(200)])
@parametrize_per_group
def test_window_is_exact_while_a_large_batch_expires(decay, per_group, monkeypatch):
    use_small_blocks(monkeypatch)
    monkeypatch.setattr(learner, "_BATCH_ELEMENTS", 10**6)
    data = make_panel(22)
    actual = run_backtest(make_workflow(decay, per_group), data, 200)["prediction"]
    assert_allclose(actual, backtest_reference(decay, data, 200, per_group), rtol=0, atol=1e-8)
