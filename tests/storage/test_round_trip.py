"""Saved fits predict and update the same anywhere."""

import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from archives import ROWS, fit_workflow, read_members, start_python, write_members
from polars.testing import assert_frame_equal
from saved import make
from tables import assert_close, convert_to_dates, make_drifting_data, make_scenario

import upweight as uw
from upweight import storage
from upweight.data.frames import FrameFormat

TRAINING_ROWS, NEW_ROWS = make.make_table()


def test_each_model_predicts_identically_in_new_process(fits, saved_directory):
    code = """if True:
        import json, sys, pathlib, upweight as uw
        from saved.make import compute_outputs, make_table
        paths, new = pathlib.Path(sys.argv[1]).glob("*.uw"), make_table()[1]
        print(json.dumps({p.stem: compute_outputs(p.stem, uw.load(p), new) for p in paths}))
    """
    actual = json.loads(start_python(code, saved_directory).communicate()[0])

    assert actual == {case: make.compute_outputs(case, fits[case], NEW_ROWS) for case in fits}
    assert not any(None in values for outputs in actual.values() for values in outputs.values())


@pytest.mark.parametrize("case", make.MODEL_CASES)
def test_loaded_fit_has_same_summary_and_saves_again(case, fits, saved_directory, tmp_path):
    loaded = uw.load(saved_directory / f"{case}.uw")
    loaded.save(tmp_path / "again.uw")
    actual, expected = loaded.summary(), fits[case].summary()

    assert repr(loaded) == repr(fits[case])
    assert actual == {
        key: pytest.approx(value, rel=1e-12) if isinstance(value, float) else value
        for key, value in expected.items()
    }
    assert make.compute_outputs(
        case, uw.load(tmp_path / "again.uw"), NEW_ROWS
    ) == make.compute_outputs(case, fits[case], NEW_ROWS)


@pytest.mark.parametrize("case", make.MODEL_CASES)
def test_loaded_fit_updates_identically(case, fits, saved_directory):
    loaded, next_day = uw.load(saved_directory / f"{case}.uw"), make.make_table(101)[1]
    actual, expected = (
        make.compute_outputs(case, fit.update(NEW_ROWS[:2]), next_day)
        for fit in (loaded, fits[case])
    )

    assert_close(pl.DataFrame(actual), pl.DataFrame(expected), 1e-12)
    assert loaded.update(NEW_ROWS[:2]).summary() != loaded.summary()


@pytest.mark.parametrize("decay", ["auto", 25])
@pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")  # the table has missing values
def test_daily_load_predict_update_save_loop_equals_backtest(decay, tmp_path):
    generated = make_scenario(0, decay, traits={"groups", "category", "missing"})
    flow = uw.Workflow(
        time="t", target="y", group="store", decay=decay, steps=[uw.steps.Lag("y", rows=1)]
    )
    rows, days = generated.data.filter(pl.col("t") < 95), []
    flow.fit(rows.filter(pl.col("t") < 65)).save(tmp_path / "daily.uw")
    for today in rows.filter(pl.col("t") >= 65).partition_by("t"):
        fit = uw.load(tmp_path / "daily.uw")
        days.append(fit.predict(today.drop("y"), level=0.9))
        fit.update(today).save(tmp_path / "daily.uw")
    expected = uw.backtest(flow, rows, start=65, level=0.9).predictions

    assert len(days) == 30
    assert_close(pl.concat(days), expected.drop("model", "actual"))


@pytest.mark.parametrize("case", make.MODEL_CASES)
def test_file_contains_few_training_values(case, saved_directory):
    parts = list(read_members(saved_directory / f"{case}.uw").values())
    stored = np.concatenate([np.frombuffer(part[: len(part) // 8 * 8]) for part in parts])
    text = b"".join(parts)
    for name in "price", "sales":
        is_stored = np.isin(TRAINING_ROWS[name], stored) | [
            repr(v).encode() in text for v in TRAINING_ROWS[name]
        ]
        # Besides the tail, running sums keep the few rows that they are centred on.
        assert is_stored[: -2 * 15].mean() < 0.06


def test_saved_string_slice_excludes_rest_of_buffer(tmp_path):
    rows = make_drifting_data().with_columns(
        note=pl.format("a long private remark, number {}", "t")
    )
    lag = uw.steps.Lag("note", rows=1)
    fit = fit_workflow(rows[:3], features=["x0"], steps=[lag])
    storage.save(fit, tmp_path / "fit.uw", {"slice": rows["note"].cast(pl.Categorical)[50:51]})

    text = b"".join(read_members(tmp_path / "fit.uw").values())
    assert [n for n in range(200) if f'number {n}"'.encode() in text] == [0, 1, 2, 50]


VALUES = [
    None,
    True,
    2**70,
    -0.0,
    float("nan"),
    float("-inf"),
    "ü\0\ud800",
    b"\xff",
    (1, [2.0, ()]),
    {1: "a", "tuple": {("b",): None}},
    {3},
    frozendict(a=1),
    np.ones(2, [("mean", "f8"), ("counts", "i4", (3,))]),
    np.ones(2, np.dtype([("flag", "?"), ("mean", "f8")], align=True)),
    frozenset("a"),
    range(1, 9, 2),
    Decimal("1.10"),
    date(2024, 2, 29),
    time(9, 30),
    timedelta(days=-1, microseconds=1),
    datetime(2024, 1, 1, 9),
    datetime(2024, 1, 1, 9, tzinfo=UTC),
    datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    np.float64(0.1),
    np.int8(3),
    np.str_("a"),
    np.timedelta64(3, "D"),
    np.zeros((0, 3)),
    np.arange(300_000.0),
    np.arange(6.0).reshape(2, 3).T,
    np.arange(9, dtype=np.int32)[::2],
    np.array([[True], [False]]),
    np.array(["ab", "c"]),
    np.array(["ab", None], dtype=object),
    np.array(["2024-01-01", "NaT"], "datetime64[s]"),
    pl.Datetime("ns", "Asia/Tokyo"),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: ascii(value)[:30])
def test_value_round_trips(value, path):
    storage.save(uw.load(path), path, {"value": value})
    actual = storage.load_with_extra(path)[1]["value"]

    assert (type(actual), repr(actual)) == (type(value), repr(value))
    np.testing.assert_equal(actual, value)


def test_every_column_dtype_round_trips(path):
    numbers, texts = pl.Series([3, None, 0]), pl.Series(["b", None, ""])
    types = [pl.Boolean, pl.Int8, pl.UInt64, pl.Int128, pl.Float32, pl.Decimal(9, 2), pl.Date]
    types += [pl.Time, pl.Duration("ms"), pl.Datetime("ns", "Europe/Berlin")]
    columns = [numbers.cast(dtype) for dtype in types]
    columns += [
        texts.cast(t) for t in (pl.String, pl.Categorical, pl.Enum(["z", "", "b"]), pl.Binary)
    ]
    others = [None] * 3, [np.nan, None, 1.0], [[1], None, []], [{"a": 1}] * 3, [2**63 - 1, None, 1]
    columns += map(pl.Series, others)
    frame = pl.DataFrame({f"c{n}": column for n, column in enumerate(columns)})
    frames = [frame, frame.clear(), frame[1:2], pl.DataFrame()]
    storage.save(uw.load(path), path, {"frames": frames})

    for actual, expected in zip(storage.load_with_extra(path)[1]["frames"], frames, strict=True):
        assert_frame_equal(actual, expected, check_exact=True)


@pytest.mark.filterwarnings("ignore:59 rows")  # predicts the training rows
def test_pandas_fit_with_time_zone_and_selector_round_trips(tmp_path):
    rows = convert_to_dates(ROWS).cast({"t": pl.Datetime("ns", "Asia/Tokyo")}).to_pandas()
    rows["kind"] = rows["t"].dt.day_name().astype("category")
    steps = [uw.steps.Normalize(pl.selectors.starts_with("x"))]
    fit = fit_workflow(rows, steps=steps, label_delay=rows["t"][2] - rows["t"][0])
    fit.save(tmp_path / "fit.uw")
    loaded = uw.load(tmp_path / "fit.uw")

    assert loaded.coefficients().equals(fit.coefficients())
    assert loaded.predict(rows).equals(fit.predict(rows))


def test_save_is_deterministic(path, tmp_path):
    fit_workflow(ROWS, decay=10).save(tmp_path / "again.uw")

    assert (tmp_path / "again.uw").read_bytes() == path.read_bytes()


def test_save_rejects_undeclared_class(path):
    with pytest.raises(TypeError, match=r"not declared @stored"):
        storage.save(uw.load(path), path, {"table": FrameFormat()})


def test_archive_written_from_documentation_loads(path):
    expected = uw.load(path).predict(ROWS)
    write_members(path, read_members(path))

    assert uw.load(path).predict(ROWS).equals(expected)
