"""The owner-only rows file: what it lets a loaded fit do, and what the fit file omits."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pytest
from archives import expect_error, fit_workflow, read_members
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor
from tables import assert_close, get_estimates, ignore_data_warnings, make_drifting_data

import upweight as uw
from upweight.base import limits
from upweight.pipeline.spec import MODEL_NAMES

ROWS = make_drifting_data(row_count=120)
TREE = DecisionTreeRegressor(max_depth=4, random_state=0)


def make_switching_data(time_count=160):
    """Ten rows per timestamp. From t = 50 on, y depends on another feature."""
    rng, times = np.random.default_rng(0), np.arange(time_count).repeat(10)
    x, noise = rng.normal(size=(2, len(times))), 0.3 * rng.normal(size=len(times))
    y = 3 * np.abs(np.where(times < 50, *x)) + noise
    return pl.DataFrame({"t": times, "x0": x[0], "x1": x[1], "y": y})


def fit_window(row_count):
    return fit_workflow(ROWS[:row_count], decay=uw.Window(30))


def assert_updates_exactly(path):
    """Only a fit with its rows file gives the exact window. Return its row count."""
    loaded = uw.load(path)
    row_count = loaded.summary()["rows"]
    actual = loaded.update(ROWS[row_count : row_count + 7])
    assert_allclose(get_estimates(actual), get_estimates(fit_window(row_count + 7)), rtol=1e-9)
    return row_count


def load_without_rows(fit, directory):
    fit.save(directory / "shared.fit")
    (directory / "shared.fit.rows").unlink(missing_ok=True)
    return uw.load(directory / "shared.fit")


@pytest.mark.parametrize(
    "options",
    [
        {"model": "trees"},
        {"model": "blend"},
        {"model": TREE, "decay": 20},
        {"decay": uw.Window(30)},
        {"decay": uw.LinearDecay(30)},
        {"task": "classification"},
        {"task": "classification", "decay": uw.Window(30)},
        {"task": "classification", "decay": uw.PowerDecay(1, 10)},
    ],
    ids=str,
)
def test_load_update_save_loop_equals_fit_kept_in_memory(options, tmp_path):
    data, path, level = make_switching_data(80), tmp_path / "daily.fit", 0.9
    if "task" in options:
        data, level = data.with_columns(pl.col("y") + pl.col("x0") > 2), None
    fit = fit_workflow(data[:400], **options)
    fit.save(path)
    for rows in data[400:700].iter_slices(100):
        fit = fit.update(rows)
        uw.load(path).update(rows).save(path)

    assert_close(uw.load(path).predict(data[700:], level), fit.predict(data[700:], level), 1e-9)


@pytest.mark.parametrize("options", [{"model": "trees"}, {"model": TREE, "decay": 20}], ids=str)
def test_fit_without_rows_file_trains_on_collected_rows(options, tmp_path):
    data, path = make_switching_data(), tmp_path / "daily.fit"
    fit = load_without_rows(fit_workflow(data[:500], **options), tmp_path).update(data[500:510])
    assert any("of which it has 10" in note for note in fit.summary()["notes"])
    for rows in data[510:1410].iter_slices(100):
        fit.save(path)
        fit = uw.load(path).update(rows)

    errors = fit.predict(data[1410:], level=0.9)["prediction"] - data["y"][1410:]
    assert (errors**2).mean() ** 0.5 < 0.8  # the loaded model has 2.5
    assert not any("rows file" in note for note in fit.summary()["notes"])


@pytest.mark.parametrize("decay", [uw.Window(60), uw.LinearDecay(60)], ids=str)
@pytest.mark.parametrize("is_classification", [False, True])
def test_window_without_rows_file_stays_close_and_becomes_exact(decay, is_classification, tmp_path):
    data = make_drifting_data(row_count=1600, drift=0, noise=1).with_columns(pl.col("t") // 10)
    data = data.with_columns(pl.col("y") > 1) if is_classification else data
    kept = fit_workflow(data[:800], decay=decay)
    loaded = load_without_rows(kept, tmp_path)
    for rows, tolerance in (data[800:810], 0.1), (data[810:1100], 0.3), (data[1100:], 1e-6):
        kept, loaded = kept.update(rows), loaded.update(rows)

        assert_allclose(get_estimates(loaded), get_estimates(kept), atol=tolerance)
        assert_allclose(*(get_estimates(fit, "std_error") for fit in (loaded, kept)), rtol=0.6)


@pytest.mark.skipif(os.name != "posix", reason="POSIX file modes")
def test_rows_file_is_owner_only_and_exists_only_if_needed(tmp_path):
    path, rows_path = tmp_path / "a.fit", tmp_path / "a.fit.rows"
    for _ in range(2):
        fit_window(50).save(path)
        assert sorted(tmp_path.iterdir()) == [path, rows_path]
        assert stat.S_IMODE(rows_path.stat().st_mode) == 0o600
        rows_path.chmod(0o644)

    fit_workflow(ROWS, decay=30).save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_kill_at_any_point_of_two_saves_leaves_matching_pair(tmp_path):
    """A copy of the directory before each rename or deletion is what a kill there would leave."""
    names = count()

    def list_interrupted_states(directory, fit):
        states = []

        def copy_before(operation):
            def run(*arguments, **options):
                states.append(shutil.copytree(directory, tmp_path / str(next(names))))
                return operation(*arguments, **options)

            return run

        with (
            mock.patch.object(Path, "replace", copy_before(Path.replace)),
            mock.patch.object(Path, "unlink", copy_before(Path.unlink)),
        ):
            fit.save(directory / "a.fit")
        assert sorted(
            path.name for path in directory.glob("*a.fit.rows*") if path.suffix != ".tmp"
        ) == ["a.fit.rows"]
        return states

    (directory := tmp_path / "initial").mkdir()
    fit_window(50).save(directory / "a.fit")
    row_counts, third_fit = set(), fit_window(70)
    for state in list_interrupted_states(directory, fit_window(60)):
        for later_state in list_interrupted_states(state, third_fit):
            row_counts.add(assert_updates_exactly(later_state / "a.fit"))

    assert row_counts == {50, 60, 70}


def test_concurrent_saves_and_loads_see_matching_pairs(tmp_path):
    fits, path = [fit_window(50), fit_window(60)], tmp_path / "a.fit"
    fits[0].save(path)

    def save_and_check(fit):
        fit.save(path)
        return assert_updates_exactly(path)

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(save_and_check, fits * 6)) <= {50, 60}


def test_rows_file_of_another_save_or_damaged_is_ignored_with_warning(tmp_path):
    path, rows_path = tmp_path / "a.fit", tmp_path / "a.fit.rows"
    fit_window(50).save(path)
    stale = rows_path.read_bytes()
    (fit := fit_window(60)).save(path)
    for content in stale, rows_path.read_bytes()[:-9]:
        rows_path.write_bytes(content)
        with pytest.warns(uw.UpweightWarning, match="without its training rows"):
            assert_close(uw.load(path).predict(ROWS[60:]), fit.predict(ROWS[60:]))


def test_save_refuses_to_replace_unrelated_file(tmp_path):
    (tmp_path / "a.rows").write_text("t,y\n1,2\n")

    with expect_error("not a rows file"):
        fit_window(50).save(tmp_path / "a")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["t,y\n1,2\n"]


def test_rows_beyond_size_limit_are_omitted_with_warning(tmp_path):
    data = make_drifting_data(row_count=20_000)
    fit = fit_workflow(data, model=Ridge(), decay=None)

    with (
        mock.patch.object(limits, "MAX_SAVED_FIT_BYTES", 600_000),
        pytest.warns(uw.UpweightWarning, match="saved without them"),
    ):
        fit.save(tmp_path / "a.fit")
    assert uw.load(tmp_path / "a.fit").summary()["rows"] == 20_000


@pytest.mark.parametrize("decay", ["auto", 25, uw.PowerDecay(1, 9)], ids=str)
def test_least_squares_without_rows_file_keeps_intervals_at_long_leads(decay, tmp_path):
    kept = fit_workflow(ROWS[:90], decay=decay, label_delay=3)
    fits = (fit.update(ROWS[90:100]) for fit in (kept, load_without_rows(kept, tmp_path)))

    assert_close(*(fit.predict(ROWS[100:], 0.9) for fit in fits), 0.2 if decay == "auto" else 1e-9)


@pytest.mark.parametrize("season", [None, 12])
def test_forecast_without_rows_file_stays_close(season, tmp_path):
    rng, t = np.random.default_rng(0), np.arange(123)
    y = 100 + t / 2 + (10 * np.sin(t * np.pi / 6) if season else 0) + rng.normal(size=len(t))
    data = pl.DataFrame({"t": t, "y": y})
    kept = uw.Forecaster("t", "y", horizon=6, season=season).fit(data[:120])
    loaded = load_without_rows(kept, tmp_path)

    for pair in (kept, loaded), (kept.update(data[120:]), loaded.update(data[120:])):
        assert_allclose(*(fit.predict()["prediction"] for fit in pair), atol=1)  # the noise's scale


def make_panel(group_count, time_count):
    rng, size = np.random.default_rng(0), group_count * time_count
    group, x = np.tile(np.arange(group_count), time_count), rng.normal(size=size)
    y = 50 + x + rng.normal(size=group_count)[group] + rng.normal(size=size)
    y[2 * size // 3] *= 100  # a fit lists the outliers that it down-weights
    return pl.DataFrame({"t": np.arange(size) // group_count, "g": group, "x": x, "y": y})


def find_revealed_rows(path, data):
    """Return the rows whose label, or its logarithm, is in an array or in the text of the file."""
    members = read_members(path)
    text = members.pop("upweight.json").decode()
    arrays = [np.frombuffer(part[: len(part) // 8 * 8]) for part in members.values()]
    values = np.concatenate([[-np.inf, np.inf], *arrays])
    values, y = np.sort(values[~np.isnan(values)]), data["y"].to_numpy()
    is_revealed = np.array([repr(label)[:14] in text for label in y.tolist()])
    for labels in y, np.log(y):
        low, high = (np.searchsorted(values, labels * factor) for factor in (1 - 1e-13, 1 + 1e-13))
        is_revealed |= high > low
    return data.filter(is_revealed)


REVEAL_OPTIONS = [
    *({"model": name} for name in MODEL_NAMES),
    {"model": Ridge()},
    {"model": Ridge(), "decay": 5},
    *(
        {"decay": decay}
        for decay in (None, 5, uw.Window(9), uw.LinearDecay(9), uw.PowerDecay(1, 2))
    ),
    *(
        {"decay": decay, "per_group": True}
        for decay in ("auto", 5, uw.Window(9), uw.PowerDecay(1, 2))
    ),
    {"target_transform": "log"},
    {"family": "gamma"},
    {"label_delay": 2},
]


@pytest.mark.parametrize("shape", [(100, 4), (3, 70), (1, 150)], ids=str)
@pytest.mark.parametrize("options", REVEAL_OPTIONS, ids=str)
def test_fit_file_reveals_only_latest_label_of_each_group(options, shape, tmp_path):
    data, last_time = make_panel(*shape), shape[1] - 1
    group = "g" if shape[0] > 1 or "per_group" in options else None
    with ignore_data_warnings():
        fit = fit_workflow(
            data.filter(pl.col("t") < last_time), group=group, features=["x"], **options
        )
        fit.update(data.filter(t=last_time)).save(tmp_path / "a.fit")

    assert set(find_revealed_rows(tmp_path / "a.fit", data)["t"]) <= {last_time}


@pytest.mark.parametrize("decay", ["auto", 5, uw.Window(9)], ids=str)
def test_fit_file_reveals_tail_of_lag_steps(decay, tmp_path):
    data = make_panel(20, 30)
    fit_workflow(data, group="g", decay=decay, steps=[uw.steps.Lag("y", rows=3)]).save(
        tmp_path / "a.fit"
    )

    times = find_revealed_rows(tmp_path / "a.fit", data)["t"]
    assert (times >= 27).sum() == 3 * 20
    assert (times < 27).sum() <= 2  # the lags in the rows that the sums are centred on


@pytest.mark.parametrize("shape", [(100, 4), (3, 70)], ids=str)
@pytest.mark.parametrize("options", [{}, {"model": "blend"}, {"season": 7}], ids=str)
def test_forecast_file_reveals_only_latest_label_of_each_series(options, shape, tmp_path):
    data = make_panel(*shape).drop("x")
    with ignore_data_warnings():
        uw.Forecaster("t", "y", horizon=3, group="g", **options).fit(data).save(tmp_path / "a.fit")

    assert set(find_revealed_rows(tmp_path / "a.fit", data)["t"]) <= {shape[1] - 1}
