"""Change detection beside river's detectors, for misses, and beside ruptures, for speed."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import polars as pl
from scipy.signal import lfilter

import upweight as uw
from benchmarks.harness import Comparison, measure_seconds

WORKFLOW = uw.Workflow("t", "y")
SEED_COUNT = 100
FEATURE_COUNT = 5
BREAK_FRACTION = 0.6


def simulate_break(seed: int, row_count: int, size: float) -> pl.DataFrame:
    """AR(0.5) noise of variance 1. Even seeds change a slope by `size`, and odd ones the level."""
    rng = np.random.default_rng(seed)
    x, times = rng.normal(size=(row_count, FEATURE_COUNT)), np.arange(row_count)
    change = size * (times >= BREAK_FRACTION * row_count) * (1 if seed % 2 else x[:, 0])
    noise = lfilter([0.75**0.5], [1, -0.5], rng.normal(size=row_count))
    return pl.DataFrame(x).with_columns(t=times, y=x.sum(axis=1) + change + noise)


def detect_with_upweight(table: pl.DataFrame) -> list[int]:
    return uw.detect_drift(WORKFLOW, table).change_points["time"].to_list()


def split_table(table: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return table.select(pl.lit(1.0), pl.exclude("t", "y")).to_numpy(), table["y"].to_numpy()


def has_alarm(create_detector: Callable, transform: Callable, table: pl.DataFrame) -> bool:
    """Feed a river detector the residuals of a fit to the first 30% of the rows."""
    (x, y), start, detector = split_table(table), int(0.3 * len(table)), create_detector()
    residuals = y[start:] - x[start:] @ np.linalg.lstsq(x[:start], y[:start])[0]
    for value in transform(residuals).tolist():
        detector.update(value)
        if detector.drift_detected:
            return True
    return False


def count_river_misses(stable: list, broken: list, max_false_alarms: int) -> int:
    """Return the fewest misses of any detector, threshold and input within the false alarms."""
    from river.drift import ADWIN, PageHinkley

    grids = (
        [partial(ADWIN, delta=delta) for delta in np.geomspace(0.9, 1e-12, 24)],
        [partial(PageHinkley, threshold=threshold) for threshold in np.geomspace(15, 400, 24)],
    )
    misses = [len(broken)]
    for grid in grids:
        for transform in np.asarray, np.abs, np.square:
            for create_detector in grid:  # from the most sensitive
                detect = partial(has_alarm, create_detector, transform)
                if sum(map(detect, stable)) <= max_false_alarms:
                    misses.append(len(broken) - sum(map(detect, broken)))
                    break
    return min(misses)


def detect_with_ruptures(penalty: float, table: pl.DataFrame) -> list[int]:
    """Binary segmentation, its quickest search, with `penalty` times the BIC penalty."""
    import ruptures

    x, y = split_table(table)
    search = ruptures.Binseg("linear", min_size=20).fit(np.column_stack([y, x]))
    return search.predict(pen=penalty * (x.shape[1] + 1) * np.log(len(y)))[:-1]


def count_misdated(tables: list[pl.DataFrame], detect: Callable) -> int:
    """Count the tables with no change, or with one more than 50 rows from the break."""
    offsets = [np.abs(np.array(detect(table)) - BREAK_FRACTION * len(table)) for table in tables]
    return sum(not (len(each) and each.max() <= 50) for each in offsets)


def run_comparisons() -> Iterator[Comparison]:
    stable = [simulate_break(seed, 1000, 0) for seed in range(SEED_COUNT)]
    broken = [simulate_break(SEED_COUNT + seed, 1000, 0.6) for seed in range(SEED_COUNT)]
    false_alarms = sum(bool(detect_with_upweight(table)) for table in stable)
    misses = sum(not detect_with_upweight(table) for table in broken)
    yield Comparison(
        f"Misses of {SEED_COUNT} breaks (at least 1), at {false_alarms} false alarms",
        "the best of ADWIN and Page-Hinkley",
        max(misses, 1),
        count_river_misses(stable, broken, false_alarms),
        2,
        "",
    )
    for row_count in 1_000, 10_000:
        tables = [simulate_break(seed, row_count, 0.6) for seed in range(20)]
        peers = [partial(detect_with_ruptures, penalty) for penalty in (0.75, 1, 1.5, 2)]
        peer = min(peers, key=partial(count_misdated, tables[:6]))
        seconds = [
            measure_seconds(partial(each, tables[0])) for each in (detect_with_upweight, peer)
        ]
        failures = [1 + count_misdated(tables, each) for each in (detect_with_upweight, peer)]
        job = f"Date a break in {row_count:,} rows"
        yield Comparison(job, "ruptures", *seconds, 10)
        yield Comparison(f"{job}: 1 + misdated tables of 20", "ruptures", *failures, 1, "")
