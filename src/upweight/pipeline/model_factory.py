"""Build the model that a workflow declares.

No family or optional expert set is named here. The family comes from the target, which reads
`families.registry`, and the expert sets come from `experts.registry`.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from upweight.base.background import start_background_module
from upweight.base.jit import call_on_cold_cache
from upweight.data.target import Target
from upweight.data.time_axis import TimeAxis
from upweight.decay import Decay, Exponential, PowerDecay, parse_decay
from upweight.experts.base import ExpertContext
from upweight.experts.registry import stack_experts
from upweight.families.log_link import LogLinkFamily
from upweight.models.complete_case import CompleteCaseModel
from upweight.models.estimators.losses import infer_loss
from upweight.models.group_effects import add_group_effects_baseline
from upweight.models.linear import LinearModel
from upweight.models.ridge import RidgeModel
from upweight.models.structured import StructuredModel
from upweight.online.base import OnlineModel
from upweight.pipeline.dataset import TrainingRows
from upweight.pipeline.spec import WorkflowSpec
from upweight.screening.envelope import screen_cells
from upweight.steps.affine import PCA
lazy from upweight.models.blend import BlendModel
lazy from upweight.models.boosting.model import BoostedBlend
lazy from upweight.models.composite import ConvergedGlm, PooledFallbackModel
lazy from upweight.models.convex import ConvexModel
lazy from upweight.models.deferred import DeferredModel
lazy from upweight.models.estimators.adapter import validate_estimator_task
lazy from upweight.models.group_shrinkage import ShrunkGroupModel
lazy from upweight.models.multiclass import GivenOutput, MulticlassModel
lazy from upweight.models.non_exponential import (
    build_non_exponential_model,
    get_power_decay_max_age,
)
lazy from upweight.models.random_effects import RandomEffectsModel
lazy from upweight.models.retraining.model import RetrainedModel
lazy from upweight.models.retraining.trainer import ModelTrainer


@dataclass(frozen=True)
class ModelRequirements:
    """The outputs that a model must maintain besides predictions. A fit needs all of them."""

    intervals: bool = True
    standard_errors: bool = True
    structure: bool = True  # that stage changes a linear model's predictions, but no coefficient


def build_model(
    spec: WorkflowSpec,
    time_axis: TimeAxis,
    target: Target,
    requirements: ModelRequirements,
    has_categories: bool = False,
) -> OnlineModel:
    """Build an untrained model.

    Parameters
    ----------
    spec
        Selects the model type, the decay and whether each group has its own coefficients.
    time_axis
        Converts the decay's durations to ticks.
    target
        Gives the family and the classes.
    requirements
        The outputs to maintain.
    has_categories
        Whether any feature is categorical.

    Returns
    -------
    OnlineModel

    Raises
    ------
    UpweightError
        If the estimator does not suit the task, or the linear model does not support the decay.
    """
    if spec.decay == "auto":  # the screen's kernel is the first that only this setting needs
        call_on_cold_cache(screen_cells, _start_precompiling)
    builder = _ModelBuilder(spec, time_axis, target, has_categories)
    if spec.model == "linear":
        model = builder.build_linear(requirements)
    elif spec.model == "convex":
        model = ConvexModel.create(parse_decay(spec.decay), time_axis, target, spec.per_group)
    elif _has_boosted_trees(spec):
        model = builder.build_linear(replace(requirements, intervals=True))
    elif spec.model == "blend":
        model = builder.build_blend(requirements)
    else:
        # Only a fit needs standard errors, and it must cost little more than its one training.
        is_backtest = not requirements.standard_errors
        model = builder.build_retrained(requirements.intervals and is_backtest, is_backtest)
    if spec.model == "linear" or isinstance(model, BoostedBlend):
        return model  # `StructuredModel` adds the group effects to its base model
    return add_group_effects_baseline(model, target.family)


def _start_precompiling() -> None:
    start_background_module("upweight.cli.precompile")


def _has_boosted_trees(spec: WorkflowSpec) -> bool:
    """Return whether the model is a `BoostedBlend`. Any other blend is a `BlendModel`."""
    has_components = any(isinstance(step, PCA) for step in spec.steps)
    return spec.model == "blend" and spec.decay == "auto" and not (spec.per_group or has_components)


def has_random_effects(spec: WorkflowSpec) -> bool:
    """Return whether the model of `spec` has random effects, and so can read sparse levels."""
    is_built_in = isinstance(spec.model, str) and spec.model in ("linear", "trees", "blend")
    return is_built_in and spec.decay == "auto" and not spec.per_group


def build_deferred_model(
    spec: WorkflowSpec, time_axis: TimeAxis, target: Target, rows: TrainingRows
) -> DeferredModel | None:
    """Return a model that fits `rows` with one solve, or None if `spec` needs a walk forward."""
    if not spec.is_exact or spec.per_group:
        return None
    last_class = target.class_count - 1
    if target.family.is_classification and not rows.y.min() < rows.y.max() == last_class:
        return None
    decay = spec.decay if isinstance(spec.decay, Decay) else None
    if isinstance(decay, PowerDecay):
        max_age = get_power_decay_max_age(decay, time_axis)
        if np.ptp(rows.ticks) > max_age:
            return None  # the online model rejects such ages, so raise now and not in `predict`
    return DeferredModel.create(decay, time_axis, target)


@dataclass(frozen=True)
class _ModelBuilder:
    spec: WorkflowSpec
    time_axis: TimeAxis
    target: Target
    has_categories: bool

    def build_linear(self, requirements: ModelRequirements) -> OnlineModel:
        core = self._build_core(requirements)
        if self.target.classes is None or self.target.is_binary:
            return self._add_stages(core, requirements.structure, has_complete_cases=True)
        core = self._add_complete_cases(core)  # a third class keeps only this part of the model
        model = self._add_stages(core, requirements.structure)
        stages = self._add_stages(GivenOutput(), has_structure=True)
        return MulticlassModel(model, core, None if isinstance(stages, GivenOutput) else stages)

    def build_retrained(self, emit_prequential: bool, include_undecayed: bool) -> OnlineModel:
        spec, target = self.spec, self.target
        estimator = None if isinstance(spec.model, str) else spec.model
        if estimator is not None:
            validate_estimator_task(estimator, target.name, target.family.is_classification)
        loss = infer_loss(spec.model, target.family)
        power = loss.power if isinstance(loss, LogLinkFamily) else 0.0
        trainer = ModelTrainer(
            estimator,
            parse_decay(spec.decay),
            self.time_axis,
            target.is_binary,
            spec.per_group,
            power,
        )
        model = RetrainedModel.create(
            trainer,
            loss,
            emit_prequential=emit_prequential,
            include_undecayed=include_undecayed,
            is_blended=spec.model == "blend",
        )
        if model.is_multiclass:
            return self._add_random_effects(model, has_groups=False)
        return self._stack_experts(model) if loss.predicts_mean else model

    def build_blend(self, requirements: ModelRequirements) -> OnlineModel:
        undecayed_linear = None
        if self.spec.decay is not None:
            undecayed_builder = replace(self, spec=replace(self.spec, decay=None))
            undecayed_linear = undecayed_builder.build_linear(ModelRequirements(True, False))
        return BlendModel.create(
            self.build_linear(replace(requirements, intervals=True)),
            self.build_retrained(emit_prequential=True, include_undecayed=True),
            undecayed_linear,
            self.spec.decay == "auto",
            self.target.family,
        )

    def _build_core(self, requirements: ModelRequirements) -> OnlineModel:
        """Build the GLM of one number or one probability, without the stages that correct it."""
        spec = self.spec
        model = self._build_glm(spec.decay == "auto", spec.per_group, requirements)
        if not spec.per_group:
            return RidgeModel.create(model, self.target.family) if spec.decay == "auto" else model
        pooled = self._build_glm(False, False, ModelRequirements(False, False))
        if spec.decay == "auto":
            return ShrunkGroupModel.create(model, pooled, self.target.family)
        return PooledFallbackModel(model, pooled)

    def _build_glm(
        self, is_adaptive: bool, per_group: bool, requirements: ModelRequirements
    ) -> OnlineModel:
        """Build a GLM that learns its decay, or else uses the explicit decay, if any."""
        decay, family = self.spec.decay, self.target.family
        if isinstance(decay, Decay) and not isinstance(decay, Exponential):
            return build_non_exponential_model(
                decay,
                self.time_axis,
                family=family,
                per_group=per_group,
                emit_prequential=requirements.intervals,
                track_standard_errors=requirements.standard_errors,
            )
        half_life = math.inf
        if isinstance(decay, Exponential):
            half_life = decay.get_half_life_ticks(self.time_axis)
        model = LinearModel.create(
            None if is_adaptive else half_life,
            family=family,
            per_group=per_group,
            emit_prequential=requirements.intervals,
            track_standard_errors=requirements.standard_errors,
        )
        return model if family.is_quadratic or is_adaptive else ConvergedGlm(model, family)

    def _add_random_effects(self, model: OnlineModel, has_groups: bool) -> OnlineModel:
        if not (has_random_effects(self.spec) and (has_groups or self.has_categories)):
            return model
        return RandomEffectsModel.create(model, self.target.family, has_groups)

    def _add_complete_cases(self, model: OnlineModel) -> OnlineModel:
        if self.spec.decay != "auto":
            return model
        return CompleteCaseModel.create(model, self.target.family, self.spec.per_group)

    def _add_stages(
        self, model: OnlineModel, has_structure: bool, has_complete_cases: bool = False
    ) -> OnlineModel:
        """Add the stages that correct a pooled GLM, if its decay is learned."""
        spec, time_axis = self.spec, self.time_axis
        if spec.decay != "auto" or spec.per_group:
            return self._add_complete_cases(model) if has_complete_cases else model
        delay = time_axis.parse_duration(spec.label_delay or 0, "label_delay", allow_zero=True)
        context = ExpertContext(self.target.family, bool(spec.group), time_axis)
        model = self._stack_experts(model)
        model = StructuredModel.create(model, context, delay) if has_structure else model
        model = self._add_complete_cases(model) if has_complete_cases else model
        has_trees = has_structure and _has_boosted_trees(spec)
        return BoostedBlend.create(model, context, delay) if has_trees else model

    def _stack_experts(self, model: OnlineModel) -> OnlineModel:
        """Add the registered expert sets. They apply to pooled models with a learned decay."""
        spec = self.spec
        if spec.decay != "auto" or spec.per_group:
            return model
        context = ExpertContext(self.target.family, bool(spec.group), self.time_axis)
        return self._add_random_effects(stack_experts(model, context), bool(spec.group))
