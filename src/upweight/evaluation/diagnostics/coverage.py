"""Report a prediction interval whose coverage is clearly below its confidence level."""

import math

from upweight.data.outputs import format_level_suffixes
from upweight.evaluation.diagnostics.base import Evidence, Finding

_MIN_SHORTFALL = 0.05


def check_coverage(evidence: Evidence, finding: Finding) -> Finding:
    """Check the widest interval, allowing two standard errors with one trial per timestamp."""
    if not (levels := evidence.levels):
        return finding
    level, suffix = max(zip(levels, format_level_suffixes(levels), strict=True))
    metrics = evidence.metrics
    coverage = (
        metrics.scores.filter(model=finding.model).row(0, named=True).get(f"coverage{suffix}")
    )
    standard_error = math.sqrt(level * (1 - level) / len(metrics.block_ticks))
    if coverage is None or coverage >= level - max(_MIN_SHORTFALL, 2 * standard_error):
        return finding
    return finding.with_detail(
        f"The {100 * level:g}% intervals were too narrow: they held {coverage:.0%} of outcomes."
    )
