"""The leak check detects noise-free copies of the target, and accepts strong predictors."""

import numpy as np
import polars as pl
import pytest

from upweight.data.leakage import find_leak, format_leak_warning


def make_table(size=500, column_count=12, seed=0):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(size, 1))
    values = np.exp(0.3 * (factor + rng.normal(size=(size, column_count))))
    return pl.DataFrame(values, schema=[f"x{k}" for k in range(column_count)])


def find_leak_in(rows, **options):
    return find_leak(rows, [name for name in rows.columns if name != "y"], "y", **options)


x = [pl.col(f"x{k}") for k in range(12)]


@pytest.mark.parametrize("size", [40, 500, 50_000])
@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32])
@pytest.mark.parametrize(
    ("formula", "columns"),
    [
        (x[3], [3]),
        (1.8 * x[3] + 32, [3]),
        (x[2] - x[7], [2, 7]),
        (x[1] * x[4], [1, 4]),
        (x[1] / x[4], [1, 4]),
        (x[5].exp(), [5]),
        (x[5].log(), [5]),
        (pl.sum_horizontal(x[:6]), range(6)),
    ],
)
def test_find_leak_returns_columns_of_exact_formula(formula, columns, dtype, size):
    rows = make_table(size).with_columns(y=formula).cast(dtype)
    assert find_leak_in(rows) == tuple(f"x{k}" for k in columns)


@pytest.mark.parametrize("size", [30, 200])
def test_find_leak_ignores_constant_column(size):
    for seed in range(60):
        rows = make_table(size, 4, seed).with_columns(x1=0.1, x2=1000 * x[2])
        assert find_leak_in(rows.with_columns(y=x[0] + x[2])) == ("x0", "x2")
        assert find_leak_in(rows.with_columns(y=x[0] * x[2])) == ("x0", "x2")


def test_find_leak_handles_wide_table_and_nulls():
    rows = make_table(100, column_count=300).with_columns(y=x[2] + x[9])
    assert find_leak_in(rows) == ("x2", "x9")
    with_nulls = pl.when(pl.int_range(100) % 3 > 0).then(x[2])
    assert find_leak_in(rows.with_columns(with_nulls, empty=pl.lit(None, pl.Float64))) == (
        "x2",
        "x9",
    )


@pytest.mark.parametrize("change", [pl.col("y").diff(), pl.col("y").log().diff()])
def test_find_leak_detects_target_difference_without_lag_feature(change):
    rows = make_table().with_columns(g=pl.int_range(500) % 5).rename({"x0": "y"})
    assert find_leak_in(rows.with_columns(change=change.over("g")), group=["g"]) == ("change",)


def test_find_leak_takes_previous_label_within_compound_group():
    row = pl.int_range(500)
    rows = make_table().with_columns(g=pl.when(row % 3 > 0).then(row % 3), h=row % 2 == 0)
    rows = rows.rename({"x0": "y"}).with_columns(change=pl.col("y").diff().over("g", "h"))
    assert find_leak_in(rows, group=("g", "h")) == ("change",)


def test_find_leak_returns_smallest_formula():
    rows = make_table().with_columns(y=x[0] + x[1] + x[2])
    assert find_leak_in(rows.with_columns(rest=pl.col("y") - x[11])) == ("x11", "rest")


@pytest.mark.parametrize("noise", [1, 1e-2, 1e-4])
@pytest.mark.parametrize("size", [4, 8, 14, 30, 1000])
def test_find_leak_accepts_noisy_formula(size, noise):
    for seed in range(10):
        errors = pl.Series(np.random.default_rng(99 + seed).normal(size=size) * noise)
        assert find_leak_in(make_table(size, seed=seed).with_columns(y=x[0] + x[1] + errors)) == ()


def test_find_leak_accepts_trends_outliers_and_constants():
    rng = np.random.default_rng(0)
    meter = pl.Series(1e4 + rng.normal(size=20_000) * 10).cum_sum()
    assert find_leak_in(pl.DataFrame({"y": meter, "last": meter.shift()})) == ()
    assert find_leak_in(make_table().with_columns(y=5.0, same=5.0)) == ()
    spike = pl.Series(1e13 * (np.arange(100) == 50))
    assert find_leak_in(make_table(100).with_columns(x[0] + spike, y=x[1] - spike).drop("x1")) == ()
    assert find_leak_in(make_table(100).with_columns(y=spike, flag=spike > 0)) == ()


def test_find_leak_accepts_formula_of_derived_features_only():
    rows = make_table().with_columns(y=x[0] + x[1])
    assert find_leak_in(rows, derived_features=["x0", "x1"]) == ()
    assert find_leak_in(rows, derived_features=["x0"]) == ("x0", "x1")


@pytest.mark.parametrize("cut", [1.0, 3.0])
def test_find_leak_detects_relabelled_class_and_accepts_near_copy(cut):
    is_high = x[0] > cut
    rows = make_table(5000).with_columns(
        label=pl.when(is_high).then(pl.lit("a")).otherwise(pl.lit("b"))
    )
    for target in (is_high, is_high.cast(pl.Int8), is_high.cast(pl.String)):
        assert find_leak_in(rows.with_columns(y=target)) == ("label",)
    assert find_leak_in(rows.with_columns(y=is_high ^ (pl.int_range(5000) == 77))) == ()
    assert (
        find_leak_in(
            rows.with_columns(y=is_high, label=pl.int_range(5000).cast(pl.String)).drop("x0")
        )
        == ()
    )


def test_format_leak_warning_starts_with_columns():
    assert format_leak_warning(("lag1", "diff1"), "y").startswith("'lag1' and 'diff1' rebuild 'y'")


y = pl.col("y")


def make_noise(size, seed=1):
    return pl.Series(np.random.default_rng(1000 + seed).normal(size=size))


def make_target_table(size, seed=0):
    return make_table(size, seed=seed).with_columns(y=100 + 28 * make_noise(size, seed))


COPIES = {
    "cents": (1.2 * y).round(2),
    "integer": y.round(),
    "tens": (y / 10).floor(),
    "rank": y.rank(),
    "cube": -((y - 90) ** 3),
    "clipped": y.clip(80, 110),
    "above median": y > 100,
    "upper tail": (y > 135).cast(pl.Int8),
    "text bins": pl.when(y < 80)
    .then(pl.lit("low"))
    .when(y < 120)
    .then(pl.lit("mid"))
    .otherwise(pl.lit("high")),
    "null above": pl.when(y < 120).then(x[0]),
    "text null below": pl.when(y > 90).then(x[0].round(1).cast(pl.String)),
    "rounded with nulls": pl.when(x[0] < 1.5).then(y.sqrt().round(1)),
}


@pytest.mark.parametrize("size", [300, 30_000])
@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_find_leak_detects_transformed_copy(copy, size):
    for seed in range(3):
        assert find_leak_in(make_target_table(size, seed).with_columns(copy=copy)) == ("copy",)


def test_find_leak_detects_formula_of_rounded_columns():
    rows = make_table().select(pl.all() * 40)
    total = rows.with_columns(y=x[1] + x[4] - x[6]).select(pl.all().round(2))
    product = rows.with_columns(y=x[1] * x[4] / 7).select(pl.all().round(2))

    assert find_leak_in(total) == ("x1", "x4", "x6")
    assert find_leak_in(product) == ("x1", "x4")


@pytest.mark.parametrize(
    "target",
    [
        x[3] > 1,
        x[3] > 3,
        pl.when(x[3] > 1).then(pl.lit("up")).otherwise(pl.lit("down")),
        pl.when(x[3] < 0.8)
        .then(pl.lit("b"))
        .when(x[3] < 1.2)
        .then(pl.lit("a"))
        .otherwise(pl.lit("c")),
    ],
)
def test_find_leak_detects_class_that_thresholds_a_feature(target):
    assert find_leak_in(make_table(5000).with_columns(y=target)) == ("x3",)


@pytest.mark.parametrize("dtype", [pl.Boolean, pl.String])
@pytest.mark.parametrize("recorded_fraction", [1.0, 0.8])
@pytest.mark.parametrize("positive_rate", [0.3, 0.01])
def test_find_leak_detects_column_recorded_for_one_class(positive_rate, recorded_fraction, dtype):
    draws = np.random.default_rng(5).random((2, 5000))
    is_positive = pl.Series(draws[0] < positive_rate)
    refund = pl.when(is_positive & pl.Series(draws[1] < recorded_fraction)).then(x[0])
    rows = make_table(5000).with_columns(refund=refund, y=is_positive.cast(dtype))

    assert find_leak_in(rows) == ("refund",)


def test_find_leak_detects_indicator_of_nonzero_count():
    rows = make_table().with_columns(y=pl.Series(np.random.default_rng(0).poisson(2, 500)))

    assert find_leak_in(rows.with_columns(has_sale=y > 0)) == ("has_sale",)


def make_strong_predictors(size, seed):
    rng = np.random.default_rng(seed)
    t, (signal, noise) = np.arange(size), rng.normal(size=(2, size))
    is_on, category = rng.random(size) < 0.7, rng.integers(0, 8, size)
    return {
        "low noise": {"x": signal, "y": signal + 0.03 * noise},
        "low noise, rounded": {"x": signal.round(2), "y": (signal + 0.03 * noise).round(2)},
        "separated clusters": {"x": is_on, "y": 7 * is_on + noise},
        "separated levels": {"x": category, "y": 10 * category + noise},
        "separated categories": {"x": category.astype(str), "y": 10 * category + noise},
        "structural zero": {"x": is_on, "y": is_on * rng.poisson(25, size)},
        "common trend": {"x": t, "y": rng.exponential(size=size).cumsum()},
        "new sensor": {"x": np.where(t < size // 2, np.nan, signal), "y": 5.0 * t + noise},
        "steep classifier": {"x": signal, "y": signal + 0.2 * noise > 0},
        "often missing": {"x": np.where(signal + 0.5 * noise > 0, np.nan, t), "y": signal > 0},
    }


@pytest.mark.parametrize("size", [30, 100, 250, 3000])
def test_find_leak_accepts_strong_predictors(size):
    false_alarms = [
        (name, seed)
        for seed in range(10)
        for name, columns in make_strong_predictors(size, seed).items()
        if find_leak_in(pl.DataFrame(columns))
    ]

    assert false_alarms == []


def test_find_leak_accepts_group_attribute():
    group = np.arange(600) % 6
    rows = pl.DataFrame({"g": group.astype(str), "size": group // 3})
    rows = rows.with_columns(y=pl.Series(group + np.random.default_rng(0).random(600)))

    assert find_leak_in(rows, group=["g"]) == ()
