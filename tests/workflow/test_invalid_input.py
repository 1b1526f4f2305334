"""Invalid input raises an `UpweightError` that names the cause."""

from contextlib import suppress
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from tables import convert_to_dates, make_degenerate_case, make_drifting_data

import upweight as uw

ROWS = convert_to_dates(make_drifting_data(row_count=40)).rename(
    {"t": "date", "y": "sales", "x0": "price"}
)
ROWS = ROWS.with_columns(kind=pl.Series(list("ab") * 20), w=1.0, store=1)
INTEGER_TIME_ROWS = ROWS.with_columns(date=pl.int_range(pl.len()))


def make_workflow(**options):
    return uw.Workflow(**{"time": "date", "target": "sales"} | options)


def corrupt_cell(name, value, rows=ROWS):
    """Set one cell, in a row that a backtest both trains on and predicts."""
    return rows.with_columns(rows[name].clone().scatter(30, value))


def expect_error(pattern):
    return pytest.raises(uw.UpweightError, match=f"(?s){pattern}")


INVALID_TABLES = {
    "unknown time": ({"time": "Date"}, ROWS, "'Date'.*Did you mean 'date'"),
    "unknown target": ({"target": "sale"}, ROWS, "'sale'.*Did you mean 'sales'"),
    "unknown feature": ({"features": ["prize"]}, ROWS, "'prize'.*Did you mean 'price'"),
    "unknown group": ({"group": "stores"}, ROWS, "'stores'.*Did you mean 'store'"),
    "unknown weight": ({"importance": "W"}, ROWS, "'W'.*Did you mean 'w'"),
    "no rows": ({}, ROWS.clear(), "no rows"),
    "no columns": ({}, pl.DataFrame(), "'date'"),
    "no frame": ({}, ROWS.to_numpy(), "polars or pandas"),
    "a path": ({}, "sales.csv", "polars or pandas"),
    "repeated names": ({}, ROWS.to_pandas().rename(columns={"x1": "price"}), "'price'"),
    "null time": ({}, corrupt_cell("date", None), "'date'.*null"),
    "NaN time": (
        {},
        corrupt_cell("date", np.nan, INTEGER_TIME_ROWS.cast({"date": float})),
        "'date'.*finite",
    ),
    "text time": ({}, ROWS.cast({"date": pl.String}), "'date'.*2024-01-01"),
    "Boolean time": ({}, ROWS.with_columns(date=pl.col("price") > 0), "'date'.*Boolean"),
    "infinite target": ({}, corrupt_cell("sales", np.inf), "'sales'.*infinite"),
    "infinite feature": ({}, corrupt_cell("price", -np.inf), "'price'.*infinite"),
    "infinite weight": ({"importance": "w"}, corrupt_cell("w", np.inf), "'w'.*infinite"),
    "negative importance": ({"importance": "w"}, corrupt_cell("w", -1), "'w'.*negative"),
    "negative frequency": ({"frequency": "w"}, corrupt_cell("w", -1), "'w'.*negative"),
    "missing weight": ({"importance": "w"}, corrupt_cell("w", None), "'w'.*missing"),
    "text weight": ({"importance": "kind"}, ROWS, "'kind'.*numbers"),
    "no weight": ({"importance": "w"}, ROWS.with_columns(w=0), "zero weight"),
    "no label": ({}, ROWS.with_columns(sales=None), "'sales'"),
    "no number": ({}, ROWS.with_columns(sales=np.nan), "'sales'"),
    "text to regress": ({"target": "kind", "task": "regression"}, ROWS, "'kind'.*numbers"),
    "dates to predict": ({}, ROWS.with_columns(sales="date"), "'sales'"),
    "log of a negative": ({"target_transform": "log"}, corrupt_cell("sales", -1), "'sales'.*log"),
    "lists as a feature": ({}, ROWS.with_columns(price=[1, 2]), "'price'.*List"),
    "target as a feature": ({"features": ["sales"]}, ROWS, "target, 'sales'"),
    "a number on dates": ({"decay": 30}, ROWS, '30.*"30d"'),
    "days on numbers": ({"decay": "30d"}, INTEGER_TIME_ROWS, "'30d'.*numbers"),
    "minutes for months": ({"decay": "6m"}, ROWS, '"6mo"'),
    "minutes in a lag": ({"steps": [uw.steps.Lag("sales", ago="6m")]}, ROWS, '"6mo"'),
    "delay of the wrong kind": ({"label_delay": 2}, ROWS, "label_delay=2"),
}


@pytest.mark.parametrize("call", [uw.Workflow.fit, uw.backtest])
@pytest.mark.parametrize("name", INVALID_TABLES)
def test_fit_and_backtest_reject_invalid_table(name, call):
    options, rows, pattern = INVALID_TABLES[name]
    with expect_error(pattern):
        call(make_workflow(**options), rows)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"decay": 0}, "half_life=0"),
        ({"decay": "0d"}, "half_life='0d'"),
        ({"decay": timedelta(0)}, "half_life"),
        ({"decay": -3}, "half_life=-3"),
        ({"decay": np.nan}, "half_life=nan"),
        ({"decay": True}, "True"),
        ({"decay": "soon"}, "'soon'"),
        ({"decay": ["30d", "60d"]}, "30d"),
        ({"decay": uw.Window}, "Window"),
        ({"model": "liner"}, "Did you mean 'linear'"),
        ({"model": 42}, "not a scikit-learn estimator"),
        ({"task": "regress"}, "Did you mean 'regression'"),
        ({"family": "gausian"}, "Did you mean 'gaussian'"),
        ({"family": "binomial", "task": "regression"}, "is for classification"),
        ({"target_transform": "sqrt"}, "'sqrt'"),
        ({"label_delay": "-1d"}, "label_delay"),
        ({"per_group": True}, "group="),
        ({"per_group": "no", "group": "store"}, "per_group"),
        ({"target": "date"}, "both the time and the target"),
        ({"target": ["sales", "price"]}, "target"),
        ({"features": [1, 2]}, "column names"),
        ({"steps": ["lag"]}, "not a step"),
    ],
    ids=str,
)
def test_workflow_rejects_invalid_arguments(options, pattern):
    with expect_error(pattern):
        make_workflow(**options)


@pytest.mark.parametrize(
    ("construct", "pattern"),
    [
        (lambda: uw.Exponential(), "either half_life"),
        (lambda: uw.Exponential("1d", base=0.9, per="1d"), "either half_life"),
        (lambda: uw.Exponential(base=1.1, per="1d"), "base=1.1"),
        (lambda: uw.PowerDecay(power=0), "power=0"),
        (lambda: uw.LinearDecay("0d"), "zero_at"),
        (lambda: uw.Window(-1), "length=-1"),
        (lambda: uw.weights([1, 2], "auto"), "auto"),
        (lambda: uw.weights([1, None], 1), "null"),
        (lambda: uw.weights(["a", "b"], 1), "dates, datetimes or numbers"),
        (lambda: uw.weights([1, date(2024, 1, 1)], 1), "times"),
        (lambda: uw.weights([1, 2], 1, now="2024-01-01"), "now="),
        (lambda: uw.weights(ROWS["date"], "6m"), "6mo"),
    ],
)
def test_decay_rejects_invalid_arguments(construct, pattern):
    with expect_error(pattern):
        construct()


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"start": "2023-06-01"}, "start=.*2024-01-01 to 2024-02-09"),
        ({"start": date(2024, 1, 1)}, "start=.*learn from"),
        ({"start": datetime(2024, 2, 9, 1)}, "start=.*predict"),
        ({"start": 20}, "start=20"),
        ({"start": "soon"}, "start='soon'"),
        ({"every": 7}, 'every=7.*"7d"'),
        ({"every": "0d"}, "every='0d'"),
        ({"level": 90}, "level.*0.9"),
        ({"level": 1}, "level"),
        ({"level": [0.5, 0]}, "level"),
        ({"level": np.nan}, "level"),
    ],
    ids=str,
)
def test_backtest_rejects_invalid_arguments(arguments, pattern):
    with expect_error(pattern):
        uw.backtest(make_workflow(), ROWS, **arguments)


def test_backtest_requires_labels_before_first_origin():
    with expect_error("same 'date'"):
        uw.backtest(make_workflow(), ROWS.with_columns(date=1))
    with expect_error("first origin.*label_delay"):
        uw.backtest(make_workflow(label_delay="30d"), ROWS)
    with expect_error("first origin"):
        uw.backtest(
            make_workflow(), ROWS.with_columns(pl.when(pl.int_range(40) > 25).then("sales"))
        )
    with expect_error("Workflow"):
        uw.backtest(ROWS, make_workflow())


LATER_ROWS = ROWS.with_columns(pl.col("date") + timedelta(days=40))
INVALID_NEW_ROWS = {
    "a missing column": (LATER_ROWS.rename({"price": "Price"}), "'price'.*Did you mean 'Price'"),
    "text for numbers": (LATER_ROWS.cast({"price": pl.String}), "'price' held numbers.*String"),
    "numbers for text": (LATER_ROWS.with_columns(kind=1), "'kind' held text"),
    "dates for numbers": (LATER_ROWS.with_columns(price="date"), "'price' held numbers"),
    "numbers for dates": (INTEGER_TIME_ROWS, "'date' held dates"),
    "a zone": (LATER_ROWS.cast({"date": pl.Datetime("us", "UTC")}), "'date'.*no time zone"),
    "text for a group's number": (LATER_ROWS.cast({"store": pl.String}), "'store'.*String"),
    "an infinite feature": (corrupt_cell("price", np.inf, LATER_ROWS), "'price'.*infinite"),
    "a null time": (corrupt_cell("date", None, LATER_ROWS), "'date'.*null"),
    "no frame": (LATER_ROWS.row(0, named=True), "polars or pandas"),
}


@pytest.mark.parametrize("call", ["predict", "update"])
@pytest.mark.parametrize("name", INVALID_NEW_ROWS)
def test_predict_and_update_reject_changed_dtypes_and_preserve_fit(name, call):
    (rows, pattern), fit = INVALID_NEW_ROWS[name], make_workflow(group="store").fit(ROWS)
    before = fit.predict(LATER_ROWS)
    with expect_error(pattern):
        getattr(fit, call)(rows)

    assert fit.predict(LATER_ROWS).equals(before)


def test_predict_accepts_lossless_dtype_changes():
    fit = make_workflow(group="store").fit(ROWS)
    other = LATER_ROWS.cast(
        {"date": pl.Datetime("ns"), "kind": pl.Categorical, "store": pl.Float64}
    )
    other = other.select(other.columns[::-1]).with_columns(note=[1], sales=pl.lit("unknown"))

    assert fit.predict(other)["prediction"].equals(fit.predict(LATER_ROWS)["prediction"])


@pytest.mark.parametrize("call", [uw.Workflow.fit, uw.backtest])
@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
@pytest.mark.parametrize("name", ["price", "sales"])
def test_error_reports_row_index_in_input_order(name, order, call):
    rows = corrupt_cell(
        name, np.inf, ROWS[order].with_columns(ROWS["sales"].clone().scatter(2, None))
    )
    with expect_error(r"\b30\b"):
        call(make_workflow(), rows)


@pytest.mark.parametrize("decay", ["auto", None])
@pytest.mark.parametrize("name", ["price", "sales"])
def test_fit_rejects_value_whose_square_overflows(name, decay):
    with expect_error(f"'{name}'"):
        make_workflow(decay=decay).fit(corrupt_cell(name, 1e200))


def test_fit_rejects_large_identifier_before_allocating():
    rows = make_drifting_data(row_count=200_000).with_columns(order=pl.format("order {}", "t"))
    for call in uw.Workflow.fit, uw.backtest:
        with expect_error("'order' has .* different values.*features="):
            call(uw.Workflow(time="t", target="y"), rows)
    with expect_error("'order' has .* classes"):
        uw.Workflow(time="t", target="order").fit(rows)


def test_fit_names_unconvertible_pandas_column():
    rows = ROWS.to_pandas()
    for values in [1, "a"] * 20, [1j] * 40, [object()] * 40, pd.interval_range(0, 40):
        with expect_error("'odd'"):
            make_workflow().fit(rows.assign(odd=values))
        assert (
            make_workflow(features=["price"]).fit(rows.assign(odd=values)).summary()["rows"] == 40
        )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")
def test_degenerate_table_gives_predictions_or_upweight_error():
    outputs = []
    for seed in range(200):
        rows, workflow = make_degenerate_case(seed)
        later = rows.with_columns(pl.col("t") + 10**8)
        level = 0.8 if rows["y"].dtype.is_float() else None
        with suppress(uw.UpweightError):
            fit = workflow.fit(rows, allow_gap=True)
            assert repr(fit) and fit.coefficients().height
            outputs += [
                fit.predict(rows, level=level),
                fit.update(later, allow_gap=True).predict(later),
            ]
        with suppress(uw.UpweightError):
            result = uw.backtest(workflow, rows, level=level)
            assert str(result) and result.coefficients().height
            outputs.append(result.predictions)

    assert len(outputs) > 300
    for output in outputs:
        assert not output["prediction"].has_nulls()
        assert np.isfinite(output.select(pl.col("^p.*$")).select(pl.col(pl.Float64))).all()


def test_fit_rejects_numeric_text_as_classes():
    rows = make_drifting_data().with_columns(pl.col("y").round(1).cast(pl.String))

    with pytest.raises(uw.UpweightError, match="'y' holds numbers as text"):
        uw.Workflow(time="t", target="y").fit(rows)


def test_fit_rejects_identifier_feature():
    rows = make_drifting_data().with_columns(ticket=pl.format("T{}", "t"))

    with pytest.raises(uw.UpweightError, match="'ticket' has 200 different values, in 200 rows"):
        uw.Workflow(time="t", target="y").fit(rows)


def test_evaluate_warns_of_test_rows_among_training_rows():
    with pytest.warns(uw.UpweightWarning, match="200 test rows of 200 are also among"):
        result = uw.evaluate(
            uw.Workflow(time="t", target="y"), make_drifting_data(), make_drifting_data()
        )

    assert "200 test rows of 200" in str(result)


@pytest.mark.parametrize(
    ("options", "every"),
    [({"label_delay": "1m"}, None), ({}, "1m"), ({"steps": uw.steps.Seasonal("1m")}, None)],
)
def test_backtest_rejects_minutes_unit_on_daily_data(options, every):
    with pytest.raises(uw.UpweightError, match='write "1mo"'):
        uw.backtest(
            uw.Workflow("t", "y", **options), convert_to_dates(make_drifting_data()), every=every
        )


def test_fit_rejects_packed_integer_dates():
    rows = convert_to_dates(make_drifting_data()).with_columns(
        pl.col("t").dt.strftime("%Y%m%d").cast(pl.Int64)
    )

    with pytest.raises(uw.UpweightError, match="dates written as numbers"):
        uw.Workflow("t", "y").fit(rows)


def test_backtest_warns_of_mistyped_year():
    rows = convert_to_dates(make_drifting_data().with_columns(pl.col("t").replace(50, 65_000)))

    with pytest.warns(uw.UpweightWarning, match="177 years beyond the rest in 1 row"):
        uw.backtest(uw.Workflow("t", "y"), rows)
