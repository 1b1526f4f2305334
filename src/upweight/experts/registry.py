"""The expert sets that `decay="auto"` stacks on a pooled model with a single output."""

from upweight.ensemble.aggregator import Aggregator
from upweight.ensemble.expert_set import ExpertSet
from upweight.ensemble.stacking import StackedModel
from upweight.experts.base import ExpertContext, StackedExpertSet
from upweight.experts.group_level import GroupLevelExperts
from upweight.experts.submodels import BaseModelExperts
from upweight.families.base import Family
from upweight.online.base import BatchOutput, OnlineModel

# Stages are stacked in order of first appearance.
EXPERT_SETS: list[type[StackedExpertSet]] = [
    GroupLevelExperts,
]
_GROUP_FOLD_COUNT = 8


def stack_experts(model: OnlineModel, context: ExpertContext) -> OnlineModel:
    """Stack the registered expert sets on `model`.

    Parameters
    ----------
    model
        An untrained model with a single output, which emits prequential predictions.
    context
        Passed to each expert set's `create`.

    Returns
    -------
    OnlineModel
        `model` inside one `StackedModel` per stage that has an applicable expert set.
    """
    stages: dict[str, list[ExpertSet[BatchOutput]]] = {}
    for expert_class in EXPERT_SETS:
        if (experts := expert_class.create(context)) is not None:
            stages.setdefault(expert_class.stage, []).append(experts)
    for stage, expert_sets in stages.items():
        if _find_baseline(expert_sets[0]) is None:
            expert_sets.insert(0, BaseModelExperts())
        baseline_index = _find_baseline(expert_sets[0])
        assert baseline_index is not None
        expert_count = sum(experts.expert_count for experts in expert_sets)
        aggregator = create_stage_aggregator(
            expert_count, baseline_index, context.family, context.has_groups
        )
        model = StackedModel(stage, model, expert_sets, aggregator)
    return model


def create_stage_aggregator(
    expert_count: int, baseline_index: int, family: Family, has_groups: bool
) -> Aggregator:
    """Return the aggregator of a stacked stage, whose gate counts folds of groups separately."""
    fold_count = _GROUP_FOLD_COUNT if has_groups else 1
    return Aggregator.create(
        expert_count, baseline_index, fold_count, borrows_evidence=True, family=family
    )


def _find_baseline(experts: ExpertSet[BatchOutput]) -> int | None:
    """Return the column of the expert that equals the base model, if there is one."""
    infos = experts.describe_experts()
    return next((column for column, info in enumerate(infos) if info.is_baseline), None)
