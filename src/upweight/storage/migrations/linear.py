"""Structural migrations of the linear models and their accumulators."""

import numpy as np

from upweight.storage.records import Document, Record

_COUNTERS_DTYPE = np.dtype(
    [
        ("last_time", np.float64),
        ("row_count", np.float64),
        ("unsolved_row_count", np.float64),
        ("is_live_stale", np.int64),
        ("exact_version", np.int64),
    ]
)


def migrate_to_format_2(document: Document) -> None:
    """Restructure format 1 records, which already have the names in `renames`."""
    for record in document.find("LinearExperts"):
        record["family"] = Record("Binomial" if record.pop("is_logistic") else "Gaussian")
    for name in "LinearModel", "WeightedLeastSquares", "WeightedGlm":
        document.add_fields(name, score_sums=None)
    document.add_fields("LinearExperts", penalties=None, class_count=0)
    for record in document.find("HalfLifeBlock"):
        _migrate_half_life_block(record)
    for record in document.find("PredictorSnapshots"):
        record["snapshots"] = record["snapshots"].swapaxes(0, 1)  # the version axis comes first
    for record in document.find("DeferredModel", "WeightedGlm"):
        record.rename_fields(clock="time_axis")
    for record in document.find("WeightedGlm"):
        record["family"] = Record("Binomial")
        record["latest_solutions"] = [record["latest_solutions"]]
        record["snapshots"] = [record["snapshots"]] if record["snapshots"] else []
        record["row_counts"], record["time_counts"] = record.pop("counts").T


def _migrate_half_life_block(record: Record) -> None:
    """Give the counters field names, and separate the flags that were stored among numbers."""
    last_time, row_count, unsolved_row_count, exact_version = record["counters"].T
    # A stale projection was marked by adding 1e-9 to the unsolved row count.
    columns = (
        last_time,
        row_count,
        unsolved_row_count.round(8),
        unsolved_row_count > 0,
        exact_version,
    )
    record["counters"] = np.asarray(
        np.rec.fromarrays(columns, dtype=_COUNTERS_DTYPE), _COUNTERS_DTYPE
    )
    record["factors"], record["lane_losses"] = np.zeros((2, 0, 8)), np.zeros((2, 8))
    points = record["reference_points"]
    record["is_warmed_up"], record["reference_points"] = points[..., 0], points[..., 1:]
