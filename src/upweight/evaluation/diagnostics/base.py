"""What a diagnostic reads and what it writes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

from upweight.base.errors import Message, Text
from upweight.data.formatting import format_p_value, format_percent
from upweight.data.roles import Roles
from upweight.data.time_axis import TimeAxis
from upweight.evaluation.scoring.comparison import Comparison
from upweight.evaluation.scoring.half_life_profile import HalfLifeProfile
from upweight.evaluation.scoring.metric_accumulator import MetricAccumulator
from upweight.evaluation.scoring.metrics import METRICS
from upweight.evaluation.walk_forward.records import LabelHistory, ModelRun, PredictedRows

NEGLIGIBLE_GAIN = 0.002  # below this, a gain is reported as none, however significant
NOTABLE_GAIN = 0.01

type Outcome = Literal["helps", "unclear", "does not help", "hurts", "not tested", "leak"]
type ResultKind = Literal["backtest", "evaluate", "forecast"]


@dataclass(frozen=True)
class HalfLife:
    """A duration as text, and in seconds or the time column's unit. No decay has no `length`."""

    words: str
    length: float | None

    @classmethod
    def from_ticks(cls, ticks: float, time_axis: TimeAxis) -> Self:
        if math.isinf(ticks):
            return cls("no decay", None)
        length = ticks if time_axis.is_numeric else ticks / 1e6
        return cls(time_axis.format_duration(ticks), float(length))


@dataclass(frozen=True)
class GainSplit:
    """Three successive gains over the undecayed model without derived features."""

    derived_features: Comparison
    autocorrelated_errors: Comparison
    drift: Comparison


@dataclass(frozen=True)
class Finding:
    """The conclusions about one model. Its fields are the keys of `Verdict.to_dict`."""

    model: str
    outcome: Outcome = "not tested"
    headline: str = ""
    details: tuple[str, ...] = ()
    over_no_decay: Comparison | None = None
    over_naive: Comparison | None = None
    gain_split: GainSplit | None = None
    best_half_life: HalfLife | None = None
    plausible_half_lives: tuple[HalfLife, HalfLife] | None = None
    leak: tuple[str, ...] = ()

    @property
    def trails_naive(self) -> bool:
        return self.over_naive is not None and self.over_naive.gain <= -NEGLIGIBLE_GAIN

    def with_headline(self, headline: Text, outcome: Outcome) -> Self:
        """Return a copy with this headline. The previous one becomes the first detail."""
        details = (self.headline, *self.details) if self.headline else self.details
        return replace(self, outcome=outcome, headline=Message(headline), details=details)

    def with_detail(self, detail: Text) -> Self:
        return replace(self, details=(*self.details, Message(detail)))


@dataclass(frozen=True)
class Evidence:
    """The results of one model. For a chunked table, `labels` and `rows` are only a sample."""

    kind: ResultKind
    roles: Roles
    time_axis: TimeAxis
    levels: tuple[float, ...]
    labels: LabelHistory
    rows: PredictedRows
    run: ModelRun
    metrics: MetricAccumulator  # of every row, in a single segment, so that its cells are groups
    undecayed_name: str | None  # the candidate that is this model without decay
    naive_name: str  # the strongest naive candidate
    naive_baseline: str  # and which baseline that is
    profile: HalfLifeProfile | None
    format_group: Callable[[int], str]

    def format_gain(self, gain: float, than: str = "") -> str:
        """Return, for example, "RMSE is 5.0% lower than with no decay"."""
        return format_gain(gain, self.metrics.metric, than)

    def format_comparison(self, comparison: Comparison, than: str = "") -> str:
        return format_comparison(comparison, self.metrics.metric, than)


# Returns the finding so far, with the diagnostic's own conclusion added if it has one.
type Diagnostic = Callable[[Evidence, Finding], Finding]


def format_gain(gain: float, metric: str, than: str = "") -> str:
    text = f"{METRICS[metric].label} is {format_percent(gain)} {'lower' if gain > 0 else 'higher'}"
    return f"{text} than {than}" if than else text


def format_comparison(comparison: Comparison, metric: str, than: str = "") -> str:
    """Return the gain and its significance, as the end of a sentence."""
    text = format_gain(comparison.gain, metric, than)
    if math.isnan(comparison.p_value):
        return f"{text}, over too few times to tell from noise."
    significance = "more than noise" if comparison.more_than_noise else "could be noise"
    return f"{text} ({significance}, {format_p_value(comparison.p_value)})."
