"""Compare the model with itself without decay. This sets the finding's outcome."""

import math
from dataclasses import replace

from upweight.base.errors import Arg
from upweight.evaluation.diagnostics.base import (
    NEGLIGIBLE_GAIN,
    NOTABLE_GAIN,
    Evidence,
    Finding,
    Outcome,
)
from upweight.evaluation.scoring.comparison import Comparison, compare_candidates


def compare_with_no_decay(evidence: Evidence, finding: Finding) -> Finding:
    if evidence.run.decay_kind == "none":
        hint = t" In hindsight, forgetting would have helped: try {Arg('decay', 'auto')}."
        is_useful = evidence.profile is not None and evidence.profile.rejects_no_decay
        headline = t"This model does not forget.{hint if is_useful else ''}"
        return finding.with_headline(headline, "not tested")
    if evidence.undecayed_name is None:
        return finding
    comparison = compare_candidates(evidence.metrics, finding.model, evidence.undecayed_name)
    finding = finding.with_headline(*_interpret_comparison(evidence, comparison))
    return replace(finding, over_no_decay=comparison)


def _interpret_comparison(evidence: Evidence, comparison: Comparison) -> tuple[str, Outcome]:
    gain, is_significant, profile = comparison.gain, comparison.more_than_noise, evidence.profile
    if math.isnan(comparison.p_value):
        return "There are too few scored times to tell whether forgetting helps.", "unclear"
    # The failure of one decay generalizes only if no other half-life did better.
    is_fixed = evidence.run.decay_kind == "fixed"
    has_alternative = (
        profile.rejects_no_decay or (is_fixed and profile.gain > NOTABLE_GAIN)
        if profile
        else is_fixed
    )
    subject = "This decay" if has_alternative else "Forgetting"
    if abs(gain) < NEGLIGIBLE_GAIN:
        return f"{subject} does not help here: no decay scores as well.", "does not help"
    measurement = evidence.format_comparison(comparison, "with no decay")
    if gain > 0 and is_significant:
        return f"Forgetting helps: {measurement}", "helps"
    if gain > NOTABLE_GAIN:
        return f"No clear gain from forgetting: {measurement}", "unclear"
    outcome: Outcome = "hurts" if is_significant else "does not help"
    return f"{subject} does not help here: {measurement}", outcome
