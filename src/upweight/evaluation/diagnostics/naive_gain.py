"""Compare the model with the strongest naive baseline."""

import math
from dataclasses import replace

from upweight.evaluation.diagnostics.base import NEGLIGIBLE_GAIN, Evidence, Finding
from upweight.evaluation.scoring.comparison import Comparison, compare_candidates

BASELINE_LABELS = frozendict(
    {
        "last value": "the last value",
        "last label": "the last label",
        "seasonal": "last season's value",
        "majority": "the majority class",
    }
)


def compare_with_naive(evidence: Evidence, finding: Finding) -> Finding:
    comparison = compare_candidates(evidence.metrics, finding.model, evidence.naive_name)
    finding = replace(finding, over_naive=comparison)
    if finding.trails_naive:
        return finding  # `lead_with_naive_loss` reports it
    return finding.with_headline(_describe_comparison(evidence, comparison), finding.outcome)


def lead_with_naive_loss(evidence: Evidence, finding: Finding) -> Finding:
    """Make a loss to the naive baseline the headline. This must be the last diagnostic."""
    if not (finding.over_naive and finding.trails_naive):
        return finding
    headline = _describe_comparison(evidence, finding.over_naive)
    return finding.with_headline(headline, finding.outcome)


def _describe_comparison(evidence: Evidence, comparison: Comparison) -> str:
    baseline, gain = BASELINE_LABELS[evidence.naive_baseline], comparison.gain
    if math.isnan(gain):
        return f"The model cannot be compared with {baseline}: no earlier labels vary."
    if abs(gain) < NEGLIGIBLE_GAIN:
        return f"The model is no better than {baseline}."
    if comparison.more_than_noise:
        verb = "beats" if gain > 0 else "loses to"
    else:
        verb = "is not clearly better than" if gain > 0 else "trails"
    return f"The model {verb} {baseline}: {evidence.format_comparison(comparison)}"
