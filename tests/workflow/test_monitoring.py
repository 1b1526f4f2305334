"""`check_rows` and `get_live_scores`, in the library and in the daily commands."""

import json

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import upweight as uw
from upweight.cli import main
from upweight.pipeline.input_ranges import InputRanges

pytestmark = pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")


def make_weather(row_count=530):
    rng = np.random.default_rng(0)
    celsius = rng.normal(15, 5, row_count)
    y = 2 * celsius + rng.normal(size=row_count)
    return pl.DataFrame({"t": np.arange(row_count), "temperature": celsius, "y": y})


def set_value(frame, row, column, value):
    frame = frame.clone()
    frame[row, column] = value
    return frame


@pytest.mark.parametrize("decay", ["auto", 100, None])
def test_check_rows_reports_feature_in_another_unit(decay):
    frame = make_weather()
    fit, new = uw.Workflow("t", "y", decay=decay).fit(frame[:500]), frame[500:]
    assert fit.check_rows(new).is_empty()
    fahrenheit = new.drop("y").with_columns(pl.col("temperature") * 1.8 + 32)
    assert set(fit.check_rows(fahrenheit)["column"]) == {"temperature"}


def test_check_rows_names_each_kind_of_unusual_value():
    frame = make_weather().with_columns(kind=pl.lit("a"))
    fit = uw.Workflow("t", "y").fit(set_value(frame[:500], 300, "temperature", -999.0))
    new = set_value(set_value(frame[500:], 1, "temperature", -999.0), 4, "y", 300.0)
    new = set_value(set_value(new, 7, "kind", "A"), 9, "temperature", None)
    new = set_value(set_value(new, 1, "y", None), 9, "y", None)
    findings = fit.check_rows(new)
    assert findings.drop("reason").rows() == [
        (1, "temperature", "-999.0"),
        (4, "y", "300.0"),
        (7, "kind", "A"),
        (9, "temperature", None),
    ]
    assert findings["reason"][0].startswith("far below its history")
    assert findings["reason"][1].startswith("far above its 99.8% interval")


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_check_rows_accepts_heavy_tails_and_rare_indicators(family):
    rng = np.random.default_rng(1)
    columns = {"size": rng.lognormal(size=2000), "event": (np.arange(2000) % 700 == 5) * 1}
    y = rng.poisson(0.05, 2000) if family == "poisson" else rng.standard_t(5, 2000)
    frame = pl.DataFrame({"t": range(2000), **columns, "y": y})
    assert (
        uw.Workflow("t", "y", family=family).fit(frame[:1000]).check_rows(frame[1000:]).height < 4
    )


def test_input_ranges_match_sorted_values_however_rows_are_split():
    values = np.random.default_rng(2).permutation(40_000) / 64
    values[::7] = np.nan
    frame = pl.DataFrame({"x": values})
    whole = InputRanges.from_frame(frame, ["x"])
    head, tail = (InputRanges.from_frame(part, ["x"]) for part in (frame[:5], frame[5:]))
    assert_array_equal(head.merge_ranges(tail).extremes, whole.extremes)
    assert_allclose(whole.extremes[:, 0], [np.sort(values)[:8], np.sort(-values)[:8]], rtol=1e-3)
    assert whole.missing_counts[0] == np.isnan(values).sum()


def test_live_scores_match_backtest_errors():
    frame, flow = make_weather(), uw.Workflow("t", "y", decay=100)
    rows = uw.backtest(flow, frame, start=16, level=0.85).predictions
    error = (rows["prediction"] - rows["actual"]).to_numpy()
    is_covered = rows["actual"].is_between(rows["lower"], rows["upper"]).to_numpy()
    scores = flow.fit(frame[:400]).update(frame[400:]).get_live_scores()
    for name, weights in ("recent", 0.5 ** (np.arange(len(error))[::-1] / 20)), ("history", None):
        means = np.average([error**2, abs(error), error, is_covered], axis=1, weights=weights)
        assert_allclose(scores[name][:3], [np.sqrt(means[0]), *means[1:3]], rtol=1e-6)
        assert scores[name][3] == pytest.approx(means[3], abs=0.01)


@pytest.mark.parametrize("options", [{}, {"model": "trees", "decay": None}])
def test_live_scores_show_recent_increase_in_noise(options):
    frame = make_weather()
    noise = 20 * np.random.default_rng(3).normal(size=530) * (np.arange(530) >= 490)
    fit = uw.Workflow("t", "y", **options).fit(frame.with_columns(pl.col("y") + noise))
    _, recent, history = fit.get_live_scores().row(1)
    assert recent > 2 * history


@pytest.mark.parametrize("breaks", [[30], [25, 35]])
def test_live_scores_of_classes(breaks):
    frame = make_weather()
    frame = frame.with_columns(y=np.array(list("zam"))[np.searchsorted(breaks, frame["y"])])
    scores = uw.Workflow("t", "y").fit(frame).get_live_scores()
    assert scores["metric"].to_list() == ["log_loss", "accuracy"]
    assert scores["history"][0] < 0.4 < 0.85 < scores["history"][1]


def test_daily_commands_report_unusual_values(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame = make_weather()
    uw.Workflow("t", "y").fit(frame[:500]).save("a.fit")
    frame[500:].write_csv("good.csv")
    set_value(frame[500:], 2, "y", 3000.0).write_csv("bad.csv")
    saved = (tmp_path / "a.fit").read_bytes()

    def run_command(command, file, *flags):
        status = main([command, file, "--fit", "a.fit", "--json", *flags])
        output = capsys.readouterr()
        return status, json.loads(output.out), output.err

    status, rows, errors = run_command("predict", "bad.csv", "--strict")
    assert (status, rows[1]["unusual"], rows[2]["unusual"][0]["column"]) == (3, None, "y")
    assert "At 502" in errors
    assert run_command("predict", "bad.csv")[0] == 0
    terms = run_command("explain", "good.csv")[1]
    total = sum(term["contribution"] for term in terms if term["t"] == 500)
    assert total == pytest.approx(rows[0]["prediction"])
    status, result, _ = run_command("update", "bad.csv", "--strict")
    assert (status, result["unusual"][0]["row"]) == (3, 2)
    assert (tmp_path / "a.fit").read_bytes() == saved
    status, result, _ = run_command("update", "good.csv", "--strict")
    assert (status, result["unusual"], result["live_scores"][0]["metric"]) == (0, [], "rmse")
