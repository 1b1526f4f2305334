"""The conclusions of an evaluation, as text and as JSON values.

# Outcomes

`result.verdict().to_dict()["findings"]` has one entry per model, with an `outcome`.

| `outcome` | Condition |
| --- | --- |
| `helps` | The score is at least 0.2% better than with no decay, with p < 0.05 |
| `hurts` | It is at least 0.2% worse, with p < 0.05 |
| `unclear` | It is over 1% better, but not significantly |
| `unclear` | The difference is significant, but depends on one group, which is named |
| `unclear` | Fewer than four timestamps were scored |
| `does not help` | Any other difference that is small or not significant |
| `not tested` | `decay=None`, so there is nothing to compare |
| `leak` | The [leak check][upweight.data.leakage] names columns that reconstruct the target |

The text says "Forgetting does not help here" for both `hurts` and `does not help`.

- The model's family sets the score: RMSE for numbers, the deviance for [counts and
  amounts][upweight.families], and the Brier score for classes. Forecasts use MASE.
- "This decay does not help here" replaces "Forgetting" when another half-life might have helped.
- Another sentence compares the model with the strongest default baseline. If the model is at least
  0.2% worse, that sentence comes first. So it does for a forecaster, which has no no-decay
  baseline, and whose outcome is `not tested`.
- Held-out rows from within the training period cannot test forgetting, and are `not tested` too.
- If the widest interval covered clearly less than its level, the verdict says so.

The `length` of a finding's `best_half_life` is in seconds, or in the time column's own unit if it
holds numbers.

# Where the gain comes from

For a pooled linear model or blend under `"auto"`, the verdict splits the gain into three successive
steps. The "no decay" baseline has the model's [derived features][upweight.experts.derived], so only
the last two count as forgetting.

1. `derived_features`: from no decay on your columns alone to the "no decay" baseline, which adds
   calendar effects, curves and the features' changes.
2. `autocorrelated_errors`: from that baseline to fixed coefficients with autoregressive errors,
   seasonal lags included.
3. `drift`: from those fixed coefficients to the model.

Each is a key of `gain_split`, and a comparison like `over_no_decay`. If only the second is a
significant gain, the verdict says that the relationship never moved. Drift also makes a stale
model's errors autocorrelated, so when the third step exceeds 3% and the model scores as well
without autoregression, drift gets both gains. A level that is a pure random walk counts as
autocorrelated errors. For other models, and with `per_group=True`, `gain_split` is null, and the
verdict says that the gain may have either cause.

# Panels

Under `decay="auto"`, a pooled model learns a level for each group. Its "no decay" baseline
therefore has a fixed effect for each group, learned walk-forward in the same way, so constant
differences between groups are not credited to forgetting. That baseline can score better than a
workflow with `decay=None`, which has group effects only if the group is among its features.

With three or more groups, each significant comparison with no decay or the naive baseline is
repeated without the group that contributes most to it. If what remains is under a tenth of the gain
and under 1%, or has the other sign, the verdict names that group and gives the rest's result.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import polars as pl
import polars.selectors as cs

from upweight.base.errors import Message, format_value
from upweight.data.formatting import format_table, wrap_text
from upweight.evaluation.diagnostics.base import Finding, format_comparison
from upweight.evaluation.scoring.comparison import compare_candidates, compute_total_loss
from upweight.evaluation.scoring.metric_accumulator import MetricAccumulator


@dataclass(frozen=True, repr=False)
class Verdict:
    """The conclusion, then the evidence. Print it, or call `to_dict` in a script."""

    headline: str
    details: tuple[str, ...]
    best: str | None
    metric: str
    findings: tuple[Finding, ...]
    scores: pl.DataFrame
    setting: tuple[str, ...]
    notes: tuple[str, ...]

    @classmethod
    def from_findings(
        cls,
        findings: Sequence[Finding],
        metrics: MetricAccumulator,
        setting: Sequence[str],
        notes: Sequence[str],
    ) -> Self:
        """Open with a single model's finding, or with any leaks and the ranking of several."""
        ranking = [finding.model for finding in findings if not finding.leak]
        ranking.sort(key=lambda name: compute_total_loss(metrics, name))
        sentences = [findings[0].headline, *findings[0].details]
        if len(findings) > 1:
            sentences = [f"{format_value(f.model)}: {f.headline}" for f in findings if f.leak]
            sentences += [
                f"{format_value(f.model)}: {f.headline}"
                for f in findings
                if f.trails_naive and f.model == ranking[0]
            ]
            if len(ranking) > 1:
                sentences.append(_format_ranking(metrics, *ranking[:2]))
        return cls(
            headline=sentences[0],
            details=tuple(sentences[1:]),
            best=ranking[0] if ranking else None,
            metric=metrics.metric,
            findings=tuple(findings),
            scores=metrics.scores,
            setting=tuple(setting),
            notes=tuple(notes),
        )

    def to_dict(self) -> dict[str, Any]:
        """Convert the verdict to values that JSON can hold.

        Returns
        -------
        A dict with a key per attribute. An undefined number is None.
        """
        values = asdict(self) | {"scores": self.scores.to_dicts()}
        return {name: _to_json_value(value) for name, value in values.items()}

    @property
    def model_paragraphs(self) -> list[Message]:
        """A paragraph per model, if there are several."""
        findings = self.findings if len(self.findings) > 1 else ()
        return [Message(" ").join([f"{f.model}:", f.headline, *f.details]) for f in findings]

    @property
    def summary_scores(self) -> pl.DataFrame:
        """The scores that fit a terminal. Equal undecayed baselines are shown once."""
        scores = self.scores.drop("rows", "nrmse", "precision", "recall", strict=False)
        undecayed = [each.over_no_decay.against for each in self.findings if each.over_no_decay]
        is_undecayed = pl.col("model").is_in(undecayed)
        rounded = scores.filter(is_undecayed).select(cs.float().round_sig_figs(4))
        if len(undecayed) < 2 or rounded.n_unique() > 1 or "no decay" in scores["model"]:
            return scores
        scores = scores.filter(~is_undecayed | (pl.col("model") == undecayed[-1]))
        return scores.with_columns(pl.col("model").replace(undecayed[-1], "no decay"))

    def __repr__(self) -> str:
        blocks: list[Sequence[str]] = [
            [wrap_text(sentence) for sentence in (self.headline, *self.details)],
            *([wrap_text(paragraph)] for paragraph in self.model_paragraphs),
            ["  " + line for line in format_table(self.summary_scores)],
            [wrap_text(line) for line in self.setting],
            [wrap_text(note, "- ") for note in self.notes],
        ]
        return Message("\n\n").join(Message("\n").join(block) for block in blocks if block)


def _format_ranking(metrics: MetricAccumulator, best: str, second: str) -> str:
    comparison = compare_candidates(metrics, best, second)
    best, second = format_value(best), format_value(second)
    if not comparison.gain:
        return f"{best} and {second} score the same."
    claim = f"{best} is best" if comparison.more_than_noise else f"{best} leads, but not clearly"
    return f"{claim}: {format_comparison(comparison, metrics.metric, f'that of {second}')}"


def _to_json_value(value: Any) -> Any:
    match value:
        case dict():
            return {name: _to_json_value(item) for name, item in value.items()}
        case list() | tuple():
            return [_to_json_value(item) for item in value]
        case float():
            return float(value) if math.isfinite(value) else None
        case Message():
            return "".join(value)
    return value
