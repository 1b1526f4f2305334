"""Checks that hold for every model, family and decay. Each takes a `tables.Scenario`."""

import os
import re
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import polars as pl
import polars.selectors as cs
from tables import assert_close

import upweight as uw

TIME = pl.col("t")
TIME_TYPES = {
    "dates": (timedelta(days=1), pl.Date),
    "hours in ns": (timedelta(hours=1), pl.Datetime("ns")),
    "seconds in ms": (timedelta(seconds=1), pl.Datetime("ms")),
    "hours across a clock change": (timedelta(hours=1), pl.Datetime("us", "Europe/Berlin")),
    "tenths": (0.1, pl.Float64),
    "large integers": (1000, pl.UInt64),
}
BATCH_SIZES = "_(SINGLE_PASS_)?BATCH_ELEMENTS"
INVARIANTS = {}


def invariant(applies=lambda case: True):
    """Register a check, which runs on the cases for which `applies` is true."""

    def register(check):
        INVARIANTS[check.__name__.removeprefix("check_")] = check, applies
        return check

    return register


def check_invariants(case):
    """Run every applicable check on `case`."""
    for check, applies in INVARIANTS.values():
        if applies(case):
            check(case)


def is_linear(case):
    return case.workflow.model == "linear"


def is_online(case):
    """Whether `fit` ends with the state that a backtest has, without a final exact solve."""
    return is_linear(case) and (case.is_least_squares or case.workflow.decay == "auto")


def sample_times(case, count):
    """Return timestamps that the backtest predicts, evenly spaced from its first to its last."""
    times = case.data["t"].filter(case.data["t"] >= case.start).unique().sort()
    return times.gather(np.linspace(0, len(times) - 1, count).astype(int)).to_list()


def select_outputs(predictions, like=None):
    """Return the float columns. A class that only `like` has gets a probability of zero."""
    names = (predictions if like is None else like).select(cs.float() - cs.by_name("t")).columns
    return predictions.with_columns(
        pl.lit(0.0).alias(name) for name in names if name not in predictions.columns
    ).select(names)


def fit_and_predict(case, data):
    """Fit on the rows before a late timestamp, and predict the others in their given order."""
    is_training = sample_times(case, 5)[3] > TIME
    fit = case.workflow.fit(data.filter(is_training))
    return fit.predict(data.filter(~is_training), level=case.level)


@contextmanager
def override_constants(pattern, value):
    """Set each constant whose name matches `pattern`, in every imported module of the package."""
    targets = [
        (module, name)
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("upweight.")
        for name in list(vars(module))
        if re.fullmatch(pattern, name)
    ]
    assert targets, pattern
    with ExitStack() as stack:
        for module, name in targets:
            stack.enter_context(mock.patch.object(module, name, value))
        yield


@invariant()
def check_later_rows_change_no_earlier_prediction(case):
    data, cutoff = case.data, sample_times(case, 4)[1]
    earlier, later = data.filter(cutoff >= TIME), data.filter(cutoff < TIME)
    distorted = later.with_columns(
        pl.col("x0") * 1e4 + 1e6,
        pl.col("y").reverse(),
        cs.by_name("kind", "store", require_all=False) + "0",
        cs.by_name("late", require_all=False).fill_null(-3.0),
        cs.by_name("importance", "frequency", require_all=False) * 1000,
        t=cutoff + (TIME - cutoff) * 30,
    )
    expected = case.reference_predictions.filter(cutoff >= TIME)

    for changed in earlier, pl.concat([earlier, distorted, later]):
        actual = case.run_backtest(changed).filter(cutoff >= TIME)
        assert_close(select_outputs(actual, expected), select_outputs(expected), 1e-10)


@invariant()
def check_unknown_label_changes_nothing(case):
    time = sample_times(case, 3)[1]
    is_unknown = case.get_known_rows(case.get_origin(time))["t"].max() < TIME
    other = pl.col("y").reverse().fill_null(strategy="forward").fill_null(strategy="backward")
    changed = case.data.with_columns(y=pl.when(is_unknown).then(other).otherwise("y"))
    expected, actual = case.reference_predictions, case.run_backtest(changed)

    is_earlier = expected["t"] <= time
    assert_close(
        *(select_outputs(rows, expected).filter(is_earlier) for rows in (actual, expected))
    )
    assert not expected.equals(actual)


def is_retrained(case):
    return case.workflow.model not in ("linear", "convex")


@invariant(lambda case: is_online(case) or is_retrained(case))
def check_backtest_equals_fit_at_each_origin(case):
    if is_retrained(case):
        case = replace(case, every=max(case.every or 0, 13))
    predictions = case.reference_predictions
    for time in sample_times(case, 4):
        fit = case.workflow.fit(case.get_known_rows(case.get_origin(time)))
        expected = fit.predict(case.data.filter(t=time).drop("y"), level=case.level)
        actual = select_outputs(predictions.filter(t=time))
        assert_close(actual, select_outputs(expected, predictions), 1e-7)


@invariant(lambda case: is_online(case) or is_retrained(case))
def check_update_equals_refit(case):
    data, cutoffs = case.data, sample_times(case, 5)[:4]
    cutoffs.insert(1, data["t"].filter(data["t"] > cutoffs[0]).min())
    actual = case.workflow.fit(data.filter(cutoffs[0] > TIME))
    for start, stop in pairwise(cutoffs):
        rows = data.filter(TIME.is_between(start, stop, closed="left"))
        actual = actual.update(rows, allow_gap=True)
    expected = case.workflow.fit(data.filter(cutoffs[-1] > TIME))

    fits = actual, expected
    assert_close(*(fit.predict(data, level=case.level) for fit in fits), 1e-7)
    if is_online(case):
        assert_close(*(fit.coefficients().select("term", "estimate") for fit in fits), 1e-7)
    for name in "rows", "groups", "terms", "last_label", "left_out", "filled", "half_life":
        assert actual.summary()[name] == expected.summary()[name]


def save_and_load(fit):
    with TemporaryDirectory() as directory:
        fit.save(Path(directory, "model.fit"))
        return uw.load(Path(directory, "model.fit"))


def split_into_updates(case):
    """Return the rows of a first fit, and those of the next timestamps. A group starts in them."""
    data, times = case.data, case.data["t"].unique().sort()
    first_time = data.filter(store="a")["t"].min() if "store" in data else sample_times(case, 3)[1]
    times = times[times.search_sorted(first_time) - 3 :][:6]
    return data.filter(times[0] > TIME), [data.filter(t=time) for time in times]


@invariant()
def check_load_update_save_loop_equals_fit_kept_in_memory(case):
    history, updates = split_into_updates(case)
    kept = loaded = case.workflow.fit(history)
    for rows in pl.concat(updates[:2]), pl.concat(updates[2:]):
        kept, loaded = kept.update(rows), save_and_load(loaded).update(rows)

    assert_close(*(fit.predict(case.data, level=case.level) for fit in (loaded, kept)), 1e-9)


@invariant(lambda case: case.workflow.group)
def check_late_groups_change_nothing(case):
    """Each group is 0 to 3 timestamps behind, and a third of the updates start from files."""
    rng, (history, updates) = np.random.default_rng(case.start), split_into_updates(case)
    # No timestamp is kept open for a group that has never reported, so "a" is not the slowest.
    delays = dict(zip("abcd", [case.start % 2, *rng.permutation([0, 1, 3]).tolist()], strict=True))
    data = pl.concat([history, *updates])
    step = TIME.rank("dense").cast(pl.Int64) - history["t"].n_unique()
    is_second = pl.col("store").is_in(rng.permutation(list(delays))[:2].tolist())
    turn = (2 * (step + pl.col("store").replace_strict(delays)) + is_second).clip(lower_bound=1)
    first, *others = (rows for _, rows in sorted(data.group_by(turn.alias("turn"))))
    actual = case.workflow.fit(first)
    for rows in others:
        actual = (save_and_load(actual) if rng.random() < 1 / 3 else actual).update(rows)
    # Only `fit` solves a GLM exactly, so the reference for those models is an update in order.
    is_refit = is_online(case) or not is_linear(case)
    expected = case.workflow.fit(data if is_refit else history)
    expected = expected if is_refit else expected.update(pl.concat(updates))

    new = case.data.filter(data["t"].max() < TIME)
    assert_close(*(fit.predict(new, level=case.level) for fit in (actual, expected)), 1e-6)
    assert actual.summary()["rows"] == expected.summary()["rows"]


@invariant()
def check_loaded_fit_predicts_the_same(case):
    is_training = sample_times(case, 3)[1] > TIME
    fit, new = case.workflow.fit(case.data.filter(is_training)), case.data.filter(~is_training)
    loaded = save_and_load(fit)

    assert_close(loaded.predict(new, level=case.level), fit.predict(new, level=case.level), 1e-12)


@invariant()
def check_row_order_changes_nothing(case):
    shuffled = case.data.with_row_index().sample(fraction=1, shuffle=True, seed=1)
    runs = [
        (case.run_backtest, case.start),
        (lambda rows: fit_and_predict(case, rows), sample_times(case, 5)[3]),
    ]
    for run, start in runs:
        order = shuffled.filter(start <= TIME)["index"].arg_sort()
        actual, expected = run(shuffled.drop("index"))[order], run(case.data)
        assert_close(select_outputs(actual), select_outputs(expected), 1e-6)


@invariant(lambda case: case.workflow.decay == "auto" and {"groups", "category"} & case.traits)
def check_group_and_level_names_change_nothing(case):
    """The new names sort in the opposite order."""
    renamed = case.data
    for column in case.data.select(cs.by_name("store", "kind", require_all=False)):
        names = column.drop_nulls().unique().sort()
        renamed = renamed.with_columns(column.replace(names, names.reverse()))

    actual, expected = case.run_backtest(renamed), case.reference_predictions
    assert_close(select_outputs(actual), select_outputs(expected), 1e-9)


@invariant()
def check_time_type_changes_nothing(case):
    expected, workflow = select_outputs(case.reference_predictions), case.workflow
    time_types = list(TIME_TYPES.values())
    for unit, dtype in time_types[case.start % 3 :: 3]:
        epoch = datetime(2024, 3, 27) if dtype.is_temporal() else 2 * 10**18 * dtype.is_integer()
        times = pl.Series("t", [epoch + unit * t for t in case.data["t"]]).cast(dtype)
        converted = replace(
            case,
            start=times.filter(case.data["t"] >= case.start)[0],
            every=case.every and case.every * unit,
            workflow=replace(
                workflow,
                decay=25 * unit if isinstance(workflow.decay, uw.Exponential) else workflow.decay,
                label_delay=workflow.label_delay and workflow.label_delay * unit,
            ),
        )
        actual = converted.run_backtest(case.data.with_columns(times))
        assert_close(select_outputs(actual), expected, 1e-6)


@invariant()
def check_pandas_equals_polars(case):
    result = uw.backtest(case.workflow, case.data.to_pandas(), case.start, case.every, case.level)
    actual = pl.from_pandas(result.predictions.drop(columns="actual"))

    assert_close(select_outputs(actual), select_outputs(case.reference_predictions))


@invariant()
def check_thread_count_changes_nothing(case):
    assert case.reference_predictions.height  # imports the modules whose thresholds are lowered
    outputs = []
    with override_constants("_?MIN_PARALLEL_SIZE", 0), override_constants(BATCH_SIZES, 2_000):
        for thread_count in "1", "3":
            with mock.patch.dict(os.environ, UPWEIGHT_THREADS=thread_count):
                frames = [case.run_backtest(), fit_and_predict(case, case.data)]
                outputs.append(pl.concat(frames, how="diagonal"))

    assert outputs[0].equals(outputs[1])


@invariant()
def check_batch_size_changes_nothing(case):
    expected = case.reference_predictions, fit_and_predict(case, case.data)
    element_count = 23 * (case.data.width + 10)
    with override_constants(BATCH_SIZES, element_count), override_constants("BLOCK_BYTES", 8_000):
        actual = case.run_backtest(), fit_and_predict(case, case.data)

    for pair in zip(actual, expected, strict=True):
        assert_close(*map(select_outputs, pair), 1e-7)


@invariant(is_linear)
def check_importance_scale_changes_nothing(case):
    """The factors are powers of two, so that both runs have the same rounding errors."""
    weights = np.random.default_rng(0).uniform(0.2, 3, case.data.height)
    expected, *others = (
        case.run_backtest(
            case.data.with_columns(importance=weights * factor), importance="importance"
        )
        for factor in (1, 2.0**-40, 2.0**40)
    )

    for actual in others:
        assert_close(select_outputs(actual), select_outputs(expected), 1e-9)


@invariant(is_linear)
def check_feature_units_change_nothing(case):
    rescaled = case.data.with_columns(pl.col("x0") * 1e6 + 1e7, pl.col("x1") * -1e-6)
    actual, expected = case.run_backtest(rescaled), case.reference_predictions

    assert_close(select_outputs(actual), select_outputs(expected), 1e-6)


@invariant(lambda case: is_linear(case) and case.is_least_squares)
def check_frequency_equals_repeated_rows(case):
    counts = np.random.default_rng(0).integers(0, 4, case.data.height)
    data = case.data.with_columns(frequency=counts)
    repeated = data[np.repeat(np.arange(data.height), counts)].drop("frequency")
    new = data.filter(sample_times(case, 5)[3] <= TIME)
    fits = (
        replace(case.workflow, frequency=name).fit(rows.filter(new["t"][0] > TIME))
        for name, rows in (("frequency", data), (None, repeated))
    )

    assert_close(*(fit.predict(new, level=case.level) for fit in fits), 1e-6)
