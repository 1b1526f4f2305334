"""The protocol for an expert set that `experts.registry` can stack on any model."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

from upweight.base.stored import stored
from upweight.data.time_axis import TimeAxis
from upweight.ensemble.expert_set import ExpertSet
from upweight.families.base import Family
from upweight.online.base import BatchOutput


@stored
@dataclass(frozen=True)
class ExpertContext:
    """The properties of a workflow that decide whether and how an expert set applies."""

    family: Family
    has_groups: bool
    time_axis: TimeAxis


class StackedExpertSet(ExpertSet[BatchOutput], Protocol):
    """An expert set whose source is the output of a base model."""

    stage: ClassVar[str]  # sets with the same stage share an aggregator; `Fit.experts` shows it

    @classmethod
    @abstractmethod
    def create(cls, context: ExpertContext) -> Self | None:
        """Return an untrained expert set, or None if the set does not apply in `context`."""
