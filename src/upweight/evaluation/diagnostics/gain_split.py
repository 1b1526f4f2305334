"""Attribute the model's gain to derived features, autocorrelated errors and drift.

The undecayed baseline has the derived features, so only the other two gains are forgetting. They
are measured in sequence: autoregressive errors are added to that baseline, and drift is the rest.
Drift also makes the baseline's errors autocorrelated. So if only drift is needed to reach the
model's score, it receives both gains.
"""

import math
from dataclasses import replace

from upweight.data.formatting import format_percent
from upweight.evaluation.diagnostics.base import NEGLIGIBLE_GAIN, Evidence, Finding, GainSplit
from upweight.evaluation.scoring.comparison import Comparison, compare_losses
from upweight.evaluation.scoring.metrics import METRICS
from upweight.online.base import Ablation

_MIN_DOMINANT_GAIN = 0.03
_UNSPLIT_GAIN = (
    "That gain need not mean that the relationship moved: this model cannot tell drift from "
    "autocorrelated errors."
)


def split_gain(evidence: Evidence, finding: Finding) -> Finding:
    metrics, model, undecayed = evidence.metrics, finding.model, evidence.undecayed_name
    if undecayed is None or finding.outcome == "not tested":
        return finding
    if not metrics.candidates[model].ablation_losses:
        is_unexplained = finding.outcome == "helps" and evidence.run.decay_kind == "auto"
        return finding.with_detail(_UNSPLIT_GAIN) if is_unexplained else finding
    losses = metrics.candidates[model].ablation_losses | {
        name: metrics.candidates[name].block_losses for name in (model, undecayed)
    }

    def compare(name: str, against: str) -> Comparison:
        return compare_losses(metrics, name, against, losses[name], losses[against])

    split = GainSplit(
        derived_features=compare(undecayed, Ablation.NO_DERIVED_FEATURES),
        autocorrelated_errors=compare(Ablation.NO_DRIFT, undecayed),
        drift=compare(model, Ablation.NO_DRIFT),
    )
    if math.isnan(split.drift.p_value):
        return finding
    needs_drift = split.drift.more_than_noise and split.drift.gain > _MIN_DOMINANT_GAIN
    if needs_drift and not _is_clear_gain(compare(model, Ablation.NO_AUTOREGRESSION)):
        split = replace(
            split,
            autocorrelated_errors=compare(undecayed, undecayed),
            drift=compare(model, undecayed),
        )
    finding = replace(finding, gain_split=split)
    if finding.outcome == "helps" or _is_clear_gain(split.derived_features):
        finding = replace(finding, details=(*_describe_split(evidence, split), *finding.details))
    return finding


def _is_clear_gain(comparison: Comparison) -> bool:
    return comparison.more_than_noise and comparison.gain >= NEGLIGIBLE_GAIN


def _describe_split(evidence: Evidence, split: GainSplit) -> list[str]:
    """Return the sentences on forgetting, if it has a clear cause, and on derived features."""
    errors, drift, sentences = split.autocorrelated_errors, split.drift, []
    label = METRICS[evidence.metrics.metric].label
    match _is_clear_gain(errors), _is_clear_gain(drift):
        case True, True:
            sentences.append(
                f"Autocorrelated errors lower {label} by {format_percent(errors.gain)}, and drift "
                f"in the relationship by a further {format_percent(drift.gain)}."
            )
        case True, False:
            sentences.append(
                "The gain comes from autocorrelated errors, not from drift. As far as these rows "
                "show, the relationship never moved: fixed coefficients with autoregressive errors "
                f"score {'about ' * (drift.gain >= NEGLIGIBLE_GAIN)}as well."
            )
        case False, True:
            sentences.append("The gain comes from drift: the relationship moves over time.")
    if _is_clear_gain(split.derived_features):
        sentences.append(
            f"Derived features (calendar effects, curves and recent changes) lower {label} by "
            f"{format_percent(split.derived_features.gain)}. That is not forgetting: the no-decay "
            "baseline has them too."
        )
    return sentences
