"""Explain a loss to a no-decay baseline that has static group effects."""

from upweight.base.errors import Arg, format_list
from upweight.evaluation.diagnostics.base import Evidence, Finding


def explain_group_effects(evidence: Evidence, finding: Finding) -> Finding:
    if finding.outcome != "hurts" or not evidence.run.has_group_effects:
        return finding
    return finding.with_detail(
        t"That baseline has a fixed effect for each group. With {Arg('decay', None)}, a model has "
        t"those only if {format_list(evidence.roles.group)} is among its features."
    )
