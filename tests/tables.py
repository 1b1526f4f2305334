"""Simulated tables, seeded combinations of edge cases, and reference least squares."""

import warnings
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

import upweight as uw
from upweight.families.registry import create_family


def make_drifting_data(seed=0, row_count=200, feature_count=2, drift=0.1, noise=0.5):
    """One row at each of t = 0, 1, ...: y is linear in x0, x1, ..., with random-walk slopes."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, feature_count))
    coefficients = 1 + drift * rng.normal(size=(row_count, 1 + feature_count)).cumsum(axis=0)
    y = (
        coefficients[:, 0]
        + (x * coefficients[:, 1:]).sum(axis=1)
        + noise * rng.normal(size=row_count)
    )
    columns = {f"x{j}": x[:, j] for j in range(feature_count)}
    return pl.DataFrame({"t": np.arange(row_count), **columns, "y": y})


def make_sentinel_data(seed, times=600, groups=1):
    """A nonlinear, low-noise function of smooth features. At 3 timestamps in 70, all are -200."""
    rng, t = np.random.default_rng(seed), np.arange(times).repeat(groups)
    x = np.sin(t[:, None] / [17, 29] + rng.uniform(0, 6, 2)) + 0.05 * rng.normal(size=(len(t), 2))
    y = (x + 0.5 * x**2).sum(axis=1) + 0.02 * rng.normal(size=len(t))
    x[t % 70 > 66] = y[t % 70 > 66] = -200
    columns = {"t": t, "g": np.arange(len(t)) % groups, "x0": x[:, 0], "x1": x[:, 1], "y": y}
    return pl.DataFrame(columns)


def convert_to_dates(table, name="t"):
    """The same rows, with a whole-number time read as days from 2024-01-01."""
    return table.with_columns((pl.lit(date(2024, 1, 1)) + pl.duration(days=name)).alias(name))


def solve_least_squares(x, y, weights=None):
    """The intercept, then the slopes."""
    x, y = np.asarray(x, dtype=float).reshape(len(y), -1), np.asarray(y, dtype=float)
    weights = np.ones(len(y)) if weights is None else np.asarray(weights, dtype=float)
    center, level = np.average(x, axis=0, weights=weights), np.average(y, weights=weights)
    root_weights = np.sqrt(weights / weights.max())
    slopes = np.linalg.lstsq((x - center) * root_weights[:, None], (y - level) * root_weights)[0]
    return np.append(level - center @ slopes, slopes)


def get_estimates(fit, column="estimate", **options):
    return fit.coefficients(**options)[column].to_numpy()


def assert_close(actual, expected, tolerance=1e-8):
    assert_frame_equal(actual, expected, rel_tol=tolerance, abs_tol=tolerance)


@dataclass(frozen=True)
class Scenario:
    """A table in time order, a workflow for it, and the arguments of a backtest."""

    traits: frozenset[str]
    data: pl.DataFrame
    workflow: uw.Workflow
    start: int
    every: int | None
    level: tuple[float, ...] | None

    @property
    def is_least_squares(self):
        return self.data["y"].dtype.is_float() and self.workflow.family in ("auto", "gaussian")

    @cached_property
    def reference_predictions(self):
        """The result of `run_backtest()`. Read it before overriding any constant."""
        return self.run_backtest()

    def run_backtest(self, data=None, **changes):
        """The walk-forward predictions, less the columns that only repeat the input."""
        result = uw.backtest(
            replace(self.workflow, **changes),
            self.data if data is None else data,
            start=self.start,
            every=self.every,
            level=self.level,
        )
        return result.predictions.drop("model", "actual")

    def get_origin(self, time):
        return time - (time - self.start) % (self.every or 1)

    def get_known_rows(self, origin):
        min_age = max(1, self.workflow.label_delay or 0)
        return self.data.filter(pl.col("t") + min_age <= origin)


# Each trait's probability of being in a scenario.
TRAITS = {
    "ties": 0.4,
    "gap": 0.3,
    "irregular": 0.4,
    "category": 0.5,
    "missing": 0.4,
    "late feature": 0.3,
    "null labels": 0.3,
    "groups": 0.5,
    "per_group": 0.5,
    "delay": 0.3,
    "every": 0.35,
    "importance": 0.3,
    "frequency": 0.3,
    "intervals": 0.6,
    "wide": 0.0,  # slow, so only every twelfth seed has it
}


def make_scenario(seed, decay, classes=0, traits=None, family="auto", model="linear"):
    """A drifting table with a seeded choice of TRAITS. `classes` is 0 for regression."""
    rng = np.random.default_rng([seed, classes])
    sampled_traits = {name for name, probability in TRAITS.items() if rng.random() < probability}
    sampled_traits |= {"wide"} if seed % 12 == 4 else set()
    sampled_traits |= {"category", "many levels", "ties"} if seed % 6 == 5 else set()
    sampled_traits |= {"outliers"} if decay == "auto" and seed % 3 != 2 else set()
    sampled_traits -= set() if model == "linear" else {"wide", "many levels"}
    traits = frozenset(sampled_traits if traits is None else traits)
    times = _simulate_times(rng, traits)
    data = _simulate_rows(rng, times, traits, classes)
    if family != "auto":
        data = data.with_columns(convert_to_family(data["y"], create_family(family)))
    if "outliers" in traits:
        data = _add_outliers(np.random.default_rng(seed), data, classes)
    workflow = uw.Workflow(
        time="t",
        family=family,
        model=model,
        target="y",
        group="store" if "groups" in traits else None,
        decay=decay,
        label_delay=int(rng.integers(2, 7)) if "delay" in traits else None,
        per_group={"groups", "per_group"} <= traits,
        importance="importance" if "importance" in traits else None,
        frequency="frequency" if "frequency" in traits else None,
    )
    every = int(rng.choice([3, 7, 20])) if "every" in traits else None
    level = (0.5, 0.9) if "intervals" in traits and not classes else None
    is_early = seed % 6 == 2 and traits == sampled_traits
    start = data["t"][data.height // (8 if is_early else 2)]
    return Scenario(traits, data, workflow, start, every, level)


def convert_to_family(y, family):
    """Map Gaussian labels through the inverse link, and round them if the family requires it."""
    if family.is_quadratic:
        return y
    means = family.apply_inverse_link(0.2 * y.to_numpy())
    labels = means.round() if family.find_invalid_targets(means).any() else means
    return pl.Series(y.name, labels, nan_to_null=True)


def ignore_data_warnings():
    """Silence `UpweightWarning` within a block whose generated data is degenerate by design."""
    return warnings.catch_warnings(action="ignore", category=uw.UpweightWarning)


def _simulate_times(rng, traits):
    size = 360 if "wide" in traits else 120
    gaps = rng.geometric(0.4, size) if "irregular" in traits else np.ones(size, dtype=np.int64)
    if "gap" in traits:
        gaps[[size // 4, 3 * size // 4]] = 45
    return gaps.cumsum()


def _simulate_rows(rng, times, traits, classes):
    stores = "dbca" if "groups" in traits else "a"
    # The last store opens after the backtest has begun, and every store skips some times.
    keys = [
        (step, store)
        for step in range(len(times))
        for store in stores
        if len(stores) == 1 or (rng.random() < 0.9 and (store != "a" or step > 0.6 * len(times)))
        for _ in range(rng.choice([1, 2, 8], p=[0.5, 0.4, 0.1]) if "ties" in traits else 1)
    ]
    step, store = (np.array(values) for values in zip(*keys, strict=True))
    size, age, feature_count = len(step), step / len(times), 66 if "wide" in traits else 2
    x = rng.normal(size=(size, feature_count))
    coefficient_paths = 1 + 0.25 * rng.normal(size=(len(times), 3)).cumsum(axis=0)[step]
    y = (
        coefficient_paths[:, 0]
        + (x[:, :2] * coefficient_paths[:, 1:]).sum(axis=1)
        + rng.normal(size=size)
    )
    columns = {"t": times[step]} | {f"x{j}": x[:, j] for j in range(feature_count)}
    if "groups" in traits:
        columns["store"], y = store, y + 2.0 * (store < "c")
    if "category" in traits:
        # The level that sorts first comes last.
        code = np.where((age > 0.7) & (rng.random(size) < 0.3), 0, rng.integers(1, 4, size))
        columns["kind"], columns["flag"] = np.array(list("pqrs"))[code], rng.random(size) < 0.5
        y = y + code
        if "many levels" in traits:
            # They pass 32, where the solver changes, in the second half.
            code = rng.integers(0, 22 + 25 * age)
            columns["kind"], y = np.char.add("level ", code.astype(str)), y + code % 3
    if "late feature" in traits:
        late = rng.normal(50, 1, size)
        columns["late"], y = np.where(age > rng.choice([0.2, 0.65]), late, np.nan), y + late - 50
    if "importance" in traits:
        columns["importance"] = rng.uniform(0.2, 3, size) * (rng.random(size) > 0.05)
    if "frequency" in traits:
        columns["frequency"] = rng.integers(1, 4, size)
    columns["y"] = _simulate_classes(rng, y, age, classes) if classes else y
    nullable_columns = ["x1", "kind", "flag"] * ("missing" in traits) + ["y"] * (
        "null labels" in traits
    )
    data = pl.DataFrame(columns, nan_to_null=True)
    return data.with_columns(
        pl.when(pl.Series(rng.random(size) > 0.1)).then(name)
        for name in nullable_columns
        if name in columns
    )


def _add_outliers(rng, data, classes):
    """Mistype three cells each of a feature and a numeric target, one among the first rows."""
    for name in ["x0"] if classes else ["x0", "y"]:
        indices = [rng.integers(3), *rng.integers(3, data.height, 2)]
        is_mistyped = pl.int_range(pl.len()).is_in(indices)
        data = data.with_columns(pl.col(name) + 1000 * is_mistyped)
    return data


def _simulate_classes(rng, y, age, classes):
    """Booleans for two classes, otherwise text labels. A fourth class appears only late."""
    y = y + 2 * rng.normal(size=len(y))
    early = y[age < 0.4]
    if classes == 2:
        return y > np.median(early)
    labels = np.array(["low", "mid", "high"])[np.digitize(y, np.quantile(early, [1 / 3, 2 / 3]))]
    return np.where((classes > 3) & (age > 0.8) & (rng.random(len(y)) < 0.3), "best", labels)


def make_degenerate_case(seed):
    """A tiny table of constant, empty and repeated columns, and a workflow for it."""
    rng = np.random.default_rng(seed)

    def choose(*choices):
        return choices[rng.integers(len(choices))]

    def make_column(*choices):
        is_null = rng.random(size) < choose(0, 0, 0, 0.3, 0.9)
        return pl.Series(choose(*choices)).scatter(np.flatnonzero(is_null), None)

    size = choose(1, 2, 4, 6, 10, 25, 60)
    count, noise, labels = np.arange(size), rng.normal(size=size), rng.choice(list("abc"), size)
    columns = {"t": choose(count, count // 3, rng.choice([1, 1, 10**6], size).cumsum())}
    for j in range(choose(0, 1, 2, 4)):
        values = rng.normal(size=size)
        columns[f"x{j}"] = make_column(
            values, 1e9 + values, values > 0, np.ones(size), labels, count.astype(str)
        )
    columns["y"] = make_column(
        noise, np.exp(5 * noise), np.full(size, 5.0), noise > 0, labels[::-1]
    )
    options = {"decay": choose("auto", "auto", None, 3, 0.01), "label_delay": choose(None, None, 2)}
    if rng.random() < 0.5:
        columns["g"] = make_column(rng.integers(0, 3, size), count)
        options |= {"group": "g", "per_group": choose(False, True)}
    if rng.random() < 0.2:
        columns["w"], options[choose("importance", "frequency")] = rng.integers(0, 3, size), "w"
    return pl.DataFrame(columns), uw.Workflow(time="t", target="y", **options)
