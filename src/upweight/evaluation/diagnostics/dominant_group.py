"""Qualify a significant result that depends on a single group of a panel."""

from dataclasses import replace

import numpy as np

from upweight.evaluation.diagnostics.base import NEGLIGIBLE_GAIN, NOTABLE_GAIN, Evidence, Finding
from upweight.evaluation.diagnostics.naive_gain import BASELINE_LABELS
from upweight.evaluation.scoring.comparison import Comparison, compute_gain

_MIN_GROUP_COUNT = 3
_MIN_REMAINING_FRACTION = 0.1  # of the gain, once the most influential group is left out


def check_dominant_group(evidence: Evidence, finding: Finding) -> Finding:
    """Leave out the group that contributes most to each gain, and report if little remains."""
    if finding.outcome in ("helps", "hurts") and (
        caveat := _format_caveat(evidence, finding.over_no_decay, "with no decay")
    ):
        assert finding.over_no_decay is not None
        measurement = evidence.format_gain(finding.over_no_decay.gain, "with no decay")
        headline = f"One group decides whether forgetting helps: {measurement}, but {caveat}."
        finding = replace(finding, outcome="unclear", headline=headline)
    baseline = BASELINE_LABELS[evidence.naive_baseline]
    if caveat := _format_caveat(evidence, finding.over_naive, "that baseline's"):
        note = f"One group decides the comparison with {baseline}: {caveat}."
        # With no undecayed baseline, as for a forecaster, that comparison is the headline.
        if finding.over_no_decay is None and evidence.run.decay_kind != "none":
            return finding.with_headline(note, finding.outcome)
        return finding.with_detail(note)
    return finding


def _format_caveat(evidence: Evidence, comparison: Comparison | None, than: str) -> str | None:
    if not (comparison and comparison.more_than_noise and abs(comparison.gain) >= NEGLIGIBLE_GAIN):
        return None
    metrics, sign = evidence.metrics, np.sign(comparison.gain)
    (model_losses, weights), (other_losses, other_weights) = (
        metrics.sum_by_cell(name, metrics.metric) for name in (comparison.model, comparison.against)
    )
    if np.count_nonzero(weights) < _MIN_GROUP_COUNT or not np.allclose(weights, other_weights):
        return None
    cell = int(np.argmax(sign * (other_losses - model_losses)))
    gain = compute_gain(metrics, *(np.delete(x, cell).sum() for x in (model_losses, other_losses)))
    if sign * gain >= min(_MIN_REMAINING_FRACTION * abs(comparison.gain), NOTABLE_GAIN):
        return None
    group = evidence.format_group(int(metrics.cell_groups[cell]))
    if abs(gain) < NEGLIGIBLE_GAIN:
        return f"without {group} there is no difference"
    return f"without {group}, {evidence.format_gain(gain, than)}"
