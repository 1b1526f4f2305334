"""An update accepts only later rows, and never changes the fit that it came from."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError, replace
from datetime import date

import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from tables import assert_close, convert_to_dates, get_estimates, make_drifting_data, make_scenario
from workflows import make_workflow

import upweight as uw
from upweight import storage


def test_update_accepts_late_rows_of_one_group():
    scenario = make_scenario(0, 25, traits={"groups"})
    is_late = (pl.col("store") == "b") & (pl.col("t") > 100)
    for workflow in scenario.workflow, replace(scenario.workflow, per_group=True):
        fit = workflow.fit(scenario.data.filter(~is_late)).update(scenario.data.filter(is_late))

        assert_close(fit.predict(scenario.data), workflow.fit(scenario.data).predict(scenario.data))


def test_update_rejects_stale_rows_unless_same_time():
    rows = make_drifting_data().with_columns(pl.col("t") // 4)
    fit = make_workflow(decay=9).fit(rows[:-2])
    for stale in rows[-2:], rows[:1]:
        with pytest.raises(uw.UpweightError, match="twice"):
            fit.update(stale)
    with pytest.raises(uw.UpweightError, match="twice"):
        fit.update(rows[-6:], same_time=True)

    updated = fit.update(rows[-2:], same_time=True)
    assert_allclose(
        get_estimates(updated), get_estimates(make_workflow(decay=9).fit(rows)), rtol=1e-8
    )


def test_update_without_labels_changes_no_prediction():
    rows = make_drifting_data()
    fit = make_workflow(decay="auto").fit(rows[:190])
    updated = fit.update(rows[190:].with_columns(y=None))

    assert updated.predict(rows[190:]).equals(fit.predict(rows[190:]))
    assert updated.update(rows[190:]).summary()["rows"] == 200


THREAD_SAFETY_CASES = {
    "default": ("auto", 0, {"groups", "category", "missing"}, ()),
    "per group": (25, 0, {"groups", "per_group", "delay"}, ()),
    "wide": (25, 0, {"wide"}, ()),
    "components": ("auto", 0, {"groups"}, (uw.steps.Lag("x0", rows=1), uw.steps.PCA(components=2))),
    "classes": ("auto", 4, {"category"}, ()),
    "solved classes": (25, 2, {"groups"}, ()),
}


@pytest.mark.parametrize("name", THREAD_SAFETY_CASES)
@pytest.mark.filterwarnings("ignore:The weights leave")
@pytest.mark.filterwarnings("ignore:In the rows to predict")
@pytest.mark.filterwarnings("ignore:Some intervals are null")
def test_fit_is_thread_safe(name, tmp_path):
    decay, classes, traits, steps = THREAD_SAFETY_CASES[name]
    scenario = make_scenario(1, decay, classes, traits)
    train, later = (scenario.data.filter(side) for side in (pl.col("t") < 100, pl.col("t") >= 100))
    workflow, level = replace(scenario.workflow, steps=steps), None if classes else 0.9
    fit = workflow.fit(train)
    storage.save(fit, tmp_path / "before")
    jobs = [
        lambda: fit.predict(later, level=level),
        lambda: fit.update(later).coefficients(),
        lambda: fit.coefficients(),
        lambda: workflow.fit(train).predict(later),
    ]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda job: job(), jobs * 3))
    storage.save(fit, tmp_path / "after")

    expected = [job() for job in jobs] * 3
    assert all(one.equals(other) for one, other in zip(actual, expected, strict=True))
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


def test_update_bounds_deferred_rows_over_many_calls():
    rows = make_drifting_data(row_count=330)
    fit, expected = make_workflow(decay=40).fit(rows[:50]), make_workflow(decay=40).fit(rows[:-1])
    for row in rows[50:-1].iter_slices(1):
        fit = fit.update(row)

    assert fit.learner.deferred_rows is None
    assert_allclose(fit.predict(rows[-1], level=0.9), expected.predict(rows[-1], level=0.9))


@pytest.mark.parametrize(
    "options",
    [{"decay": 40}, {"decay": uw.Window(70)}, {"decay": "auto"}, {"model": Ridge(), "decay": 40}],
    ids=str,
)
def test_queries_leave_fit_state_unchanged(options, tmp_path):
    rows = make_drifting_data()
    fit = make_workflow(**options).fit(rows[:190])
    fit.predict(rows[190:])  # fills the caches of immutable parts, such as the time axis
    expected = pickle.dumps(fit.learner)

    fit.predict(rows[190:], level=0.9)
    fit.summary()
    fit.update(rows[190:])
    fit.save(tmp_path / "fit.uw")

    assert pickle.dumps(fit.learner) == expected
    with pytest.raises(FrozenInstanceError):
        fit.training_row_count = 0


def test_update_rejects_mistyped_year():
    rides = uw.datasets.chicago().select("date", "ridership")
    fit = uw.Workflow("date", "ridership").fit(rides[:5000])

    with pytest.raises(uw.DataError, match="2204"):
        fit.update(rides[5000].with_columns(date=date(2204, 1, 1)))


def make_stray_rows():
    """Daily rows in reverse order, in which row 7 has a mistyped year."""
    rows = convert_to_dates(make_drifting_data()).reverse()
    return rows.with_columns(rows["t"].scatter(7, date(2204, 7, 11)))


@pytest.mark.parametrize("decay", ["auto", None, "30d"])
@pytest.mark.parametrize("chunk_rows", [None, 15])
def test_fit_and_update_reject_stray_time(decay, chunk_rows):
    rows, workflow = make_stray_rows(), make_workflow(decay=decay)
    pattern = "(?s)2204-07-11.*allow_gap=True" if chunk_rows else "row 7 .* 2204-07-11"

    with pytest.raises(uw.DataError, match=pattern):
        workflow.fit(rows, chunk_rows=chunk_rows)
    with pytest.raises(uw.DataError, match=pattern):
        workflow.fit(rows[50:]).update(rows[:50], chunk_rows=chunk_rows)


@pytest.mark.parametrize("decay", ["auto", None])
def test_allow_gap_accepts_stray_time_after_loading(decay, tmp_path):
    rows, workflow = make_stray_rows(), make_workflow(decay=decay)
    workflow.fit(rows[50:]).save(tmp_path / "fit.uw")
    loaded = uw.load(tmp_path / "fit.uw")

    with pytest.raises(uw.DataError, match="2204"):
        loaded.update(rows[:50])
    for fit in workflow.fit(rows, allow_gap=True), loaded.update(rows[:50], allow_gap=True):
        assert fit.summary()["last_label"] == date(2204, 7, 11)


def test_fit_ignores_stray_time_of_unlabelled_row():
    rows = make_stray_rows()
    rows = rows.with_columns(rows["y"].scatter(7, None))

    assert make_workflow().fit(rows).summary()["last_label"] == date(2024, 7, 18)


def test_stale_row_error_suggests_same_time_only_if_it_would_help():
    rows = make_drifting_data()
    fit = make_workflow().fit(rows)

    for stale, same_time, expected in [(-1, False, True), (-2, False, False), (-2, True, False)]:
        with pytest.raises(uw.DataError) as error:
            fit.update(rows[stale], same_time=same_time)
        assert ("same_time" in error.value.hint) == expected
