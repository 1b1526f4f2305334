"""Withdraw the conclusion on forgetting if the test rows do not follow the training rows."""

from dataclasses import replace

import numpy as np

from upweight.evaluation.diagnostics.base import Evidence, Finding
from upweight.evaluation.walk_forward.records import LabelHistory


def check_holdout_order(evidence: Evidence, finding: Finding) -> Finding:
    if evidence.kind != "evaluate" or not finding.over_no_decay or not _is_interleaved(evidence):
        return finding
    # The only detail so far is the comparison with the naive baseline, unless that is a loss.
    finding = replace(finding, outcome="not tested", headline="".join(finding.details), details=())
    return finding.with_detail(
        "This does not test forgetting, because most held-out rows come before the last "
        "training label. A backtest does."
    )


def _is_interleaved(evidence: Evidence) -> bool:
    """Return whether a training label is later than the median test row."""
    rows, median_tick = evidence.rows, np.median(evidence.rows.ticks)
    # The history may include the test rows' own labels, for the baselines.
    test_labels = LabelHistory.from_rows(rows.ticks, rows.group, rows.actual, rows.frequency)
    later, later_in_test = (
        np.sort(labels.y[labels.ticks > median_tick]) for labels in (evidence.labels, test_labels)
    )
    return len(later) > 0 and not np.array_equal(later, later_in_test)
