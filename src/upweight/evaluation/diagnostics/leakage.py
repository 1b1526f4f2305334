"""Report the features that the leak check found during training."""

from dataclasses import replace

from upweight.data.leakage import describe_leak
from upweight.evaluation.diagnostics.base import Evidence, Finding


def report_leak(evidence: Evidence, finding: Finding) -> Finding:
    if not (columns := evidence.run.leak):
        return finding
    headline = (
        f"Likely leak: {describe_leak(columns, evidence.roles.target)}, so no gain is claimed."
    )
    return replace(finding.with_headline(headline, "leak"), leak=columns).with_detail(
        "Unless that relation is known in advance, the model is reading its own target and these "
        "scores will not hold on new rows. Drop any column that is not known before the target is."
    )
