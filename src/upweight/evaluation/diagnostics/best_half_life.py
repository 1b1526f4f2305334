"""Report the best single half-life in hindsight, and the range that is not significantly worse."""

from dataclasses import replace

from upweight.base.errors import format_value
from upweight.evaluation.diagnostics.base import Evidence, Finding, HalfLife


def report_best_half_life(evidence: Evidence, finding: Finding) -> Finding:
    if (profile := evidence.profile) is None:
        return finding
    time_axis = evidence.time_axis
    best, shortest, longest = (
        HalfLife.from_ticks(ticks, time_axis)
        for ticks in (profile.half_lives[profile.best_index], *profile.plausible_range)
    )
    summary = _format_range(best, shortest, longest)
    if profile.plausible.all():
        summary = "no half-life can be told from another"
    elif time_axis.is_numeric and shortest.length:
        summary += f", in units of {format_value(time_axis.name)}"
    finding = replace(finding, best_half_life=best, plausible_half_lives=(shortest, longest))
    return finding.with_detail(f"In hindsight {summary}.")


def _format_range(best: HalfLife, shortest: HalfLife, longest: HalfLife) -> str:
    if best.length is None:
        others = f"; half-lives from {shortest.words} up are plausible too"
        return f"no half-life beat no decay{'' if shortest == best else others}"
    if shortest == longest:
        others = "every other one tried was clearly worse"
    else:
        others = f"plausible: {shortest.words} to {longest.words}"
    return f"the best single half-life was {best.words} ({others})"
