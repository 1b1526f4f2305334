"""Structural migrations of workflows and their fits."""

import numpy as np

from upweight.storage.records import Document, Record


def migrate_to_format_2(document: Document) -> None:
    """Restructure format 1 records, which already have the names in `renames`."""
    document.add_fields("Workflow", family="auto", tweedie_power=None, exposure=None)
    document.add_fields(
        "Learner", initial_window=None, screen=None, live_scores=None, level_counts=None
    )
    document.add_fields("Fit", input_ranges=None)
    # Format 1 had no rows file.
    document.add_fields("RetrainedModel", history=None, collected=None, scheduled=None)
    document.add_fields("ReplayBuffer", chunks=None)
    document.add_fields("SlidingWindowAccumulator", buffer=None)
    document.add_fields("WeightedGlm", buffers=[], resume_row_counts=np.zeros(0))
    for record in document.find("Learner"):
        if record["calibrator"] is not None:
            record["calibrator"] = Record("SymmetricCalibrator", half_widths=record["calibrator"])
    document.add_fields("Workflow", label_time=None)
    document.add_fields("Roles", label_time=None)
    document.add_fields("Fit", last_arrival_ticks=np.zeros(0), max_lateness=0.0, open_rows=None)
