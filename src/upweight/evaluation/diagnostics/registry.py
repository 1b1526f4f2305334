"""The diagnostics, in the order in which they run."""

from upweight.evaluation.diagnostics.base import Diagnostic, Evidence, Finding
from upweight.evaluation.diagnostics.best_half_life import report_best_half_life
from upweight.evaluation.diagnostics.coverage import check_coverage
from upweight.evaluation.diagnostics.decay_gain import compare_with_no_decay
from upweight.evaluation.diagnostics.dominant_group import check_dominant_group
from upweight.evaluation.diagnostics.gain_split import split_gain
from upweight.evaluation.diagnostics.group_effects import explain_group_effects
from upweight.evaluation.diagnostics.holdout_order import check_holdout_order
from upweight.evaluation.diagnostics.leakage import report_leak
from upweight.evaluation.diagnostics.naive_gain import compare_with_naive, lead_with_naive_loss

DIAGNOSTICS: list[Diagnostic] = [
    report_leak,
    compare_with_naive,
    compare_with_no_decay,
    check_holdout_order,
    check_dominant_group,
    split_gain,
    explain_group_effects,
    report_best_half_life,
    check_coverage,
    lead_with_naive_loss,
]


def run_diagnostics(evidence: Evidence) -> Finding:
    """Run every diagnostic on one model. A leak ends the run, since it invalidates the scores."""
    finding = Finding(evidence.run.name)
    for diagnostic in DIAGNOSTICS:
        if (finding := diagnostic(evidence, finding)).outcome == "leak":
            break
    return finding
