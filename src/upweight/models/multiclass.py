"""The linear model of class labels: logistic for two classes, and multinomial for more."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.buffers import allocate_reusable
from upweight.base.stored import ShapeChecker, stored
from upweight.experts.linear.multinomial import MultinomialExperts
from upweight.models.complete_case import CompleteCaseModel
from upweight.models.composite import ConvergedGlm, PooledFallbackModel, check_class_size_limit
from upweight.models.glm import WeightedGlm
from upweight.models.linear import LinearModel
from upweight.models.multinomial import MultinomialModel
from upweight.models.ridge import RidgeModel
from upweight.online.base import BatchOutput, OnlineModel, QueryBatch, TrainingBatch
from upweight.online.slicing import select_head

_MIN_PROBABILITY = 1e-12


@stored
@dataclass
class GivenOutput(OnlineModel):
    """Returns `QueryBatch.base_output`, so that stages can be stacked on one class of a model."""

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        assert queries.base_output
        return queries.base_output


@stored
@dataclass
class MulticlassModel(OnlineModel):
    """Class probabilities for labels that are class indices, in order of appearance.

    From the third on, a class may first appear only at the first timestamp of a batch:
    see `find_class_boundaries`.

    Attributes
    ----------
    model
        For up to two classes, the whole model of a binary target. For more, `core`.
    core
        The GLM inside `model`. The third class converts it to a multinomial one.
    stage_template
        Untrained stages on a `GivenOutput`, or None if no stage applies.
    class_stages
        From three classes on, the copy of `stage_template` that corrects each class's probability.
    stage_group_counts
        One plus the largest group index that each of those has seen.
    """

    model: OnlineModel
    core: OnlineModel
    stage_template: OnlineModel | None
    class_stages: list[OnlineModel] = field(default_factory=list)
    stage_group_counts: list[int] = field(default_factory=list)
    class_count: int = 0

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        class_count = max(self.class_count, int(batch.y.max(initial=-1)) + 1)
        # Classes of later batches count too, so that the refusal precedes the allocations.
        label_count = 0 if batch.class_labels is None else len(batch.class_labels)
        check_class_size_limit(max(class_count, label_count), batch.x.shape[1])
        if class_count == self.class_count:
            return self._process_classes(batch, queries)
        if class_count <= 2:
            return self._process_second_class(batch, queries, class_count)
        no_rows, early_queries = select_head(batch, queries, 0)
        early_queries = early_queries.select_rows(slice(None))
        early = self._process_classes(no_rows, early_queries) if len(early_queries) else None
        self._add_classes(class_count)
        output = self._process_classes(batch, queries)
        if early:  # these queries precede the new class
            for values, source in (
                (output.prediction, early.prediction),
                (output.undecayed, early.undecayed),
                *((output.ablations[name], each) for name, each in early.ablations.items()),
            ):
                values[: len(source)] = np.pad(source, [(0, 0), (0, class_count - source.shape[1])])
        return output

    def get_predicting_model(self) -> OnlineModel:
        is_corrected = self.class_count < 2 or self.class_stages
        return self if is_corrected else self.model.get_predicting_model()

    def get_children(self) -> Sequence[OnlineModel]:
        return (self.model, *self.class_stages)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define_for(self.stage_template, group_count=0, feature_count=0)
        for stages, group_count in zip(self.class_stages, self.stage_group_counts, strict=True):
            shapes.define_for(stages, group_count=group_count)

    def _process_second_class(
        self, batch: TrainingBatch, queries: QueryBatch, class_count: int
    ) -> BatchOutput:
        """Process a batch before which there was at most one class."""
        self.class_count = class_count
        output = self._process_classes(batch, queries)
        precedes_class = queries.available_row_count <= batch.y.argmax()
        for values in output.prediction, output.undecayed, *output.ablations.values():
            values[precedes_class & ~np.isnan(values[:, 0])] = np.eye(1, class_count)
        return output

    def _process_classes(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        if self.class_stages and len(batch):
            queries = replace(queries, include_undecayed_prequential=True)
            group_count = int(batch.group.max()) + 1
            self.stage_group_counts = [max(n, group_count) for n in self.stage_group_counts]
        elif self.class_stages and not (queries.include_undecayed or queries.include_terms):
            return self._predict_classes(batch, queries)
        output = self.model.process_batch(batch, queries)
        if self.class_count <= 2:
            rows = output.undecayed_prequential
            needs_undecayed = queries.include_undecayed or len(batch)
            return BatchOutput(
                prediction := self._expand_binary(output.prediction),
                self._expand_binary(output.undecayed) if needs_undecayed else prediction,
                self._expand_binary(output.prequential),
                output.terms,
                None if rows is None else self._expand_binary(rows),
                {name: self._expand_binary(values) for name, values in output.ablations.items()},
            )
        if not self.class_stages:
            return output
        corrected = [
            stages.process_batch(
                replace(batch, y=(batch.y == index).astype(np.float64)),
                replace(queries, base_output=output.select_class(index)),
            )
            for index, stages in enumerate(self.class_stages)
        ]
        undecayed_rows = [
            each.undecayed_prequential
            for each in corrected
            if each.undecayed_prequential is not None
        ]
        return BatchOutput(
            _normalize([each.prediction for each in corrected]),
            _normalize([each.undecayed for each in corrected])
            if queries.include_undecayed
            else output.undecayed,
            _normalize([each.prequential for each in corrected])
            if len(batch)
            else output.prequential,
            [terms for each in corrected for terms in each.terms],
            _normalize(undecayed_rows) if len(batch) else None,
            {
                name: _normalize([each.ablations[name] for each in corrected])
                for name in corrected[0].ablations
            },
        )

    def find_active_stages(self) -> list[int]:
        """Return the classes whose stages change the predictions for an empty batch."""
        models = (stages.get_predicting_model() for stages in self.class_stages)
        return [index for index, model in enumerate(models) if not isinstance(model, GivenOutput)]

    def _predict_classes(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        """Process an empty batch, correcting only the classes with active stages, in place."""
        output, indices = self.model.process_batch(batch, queries), self.find_active_stages()
        probabilities = output.prediction.T
        for index in indices:
            arrays = (
                probabilities[index],
                output.undecayed[:, index],
                output.prequential[..., index],
            )
            prediction, undecayed, prequential = map(np.ascontiguousarray, arrays)
            base_output = BatchOutput(prediction, undecayed, prequential)
            own = self.class_stages[index].process_batch(
                batch, replace(queries, base_output=base_output)
            )
            probabilities[index] = own.prediction
        normalize_probabilities(probabilities)
        return output

    def _expand_binary(self, probability: Floats) -> Floats:
        """Return both classes' probabilities along a last axis, or certainty if there is one."""
        if self.class_count < 2:
            return np.asarray(1 + 0 * probability[..., None])
        both = np.empty((2, *probability.shape))
        np.subtract(1, probability, out=both[0])
        both[1] = probability
        return both.transpose(*range(1, both.ndim), 0)

    def _add_classes(self, class_count: int) -> None:
        for index in range(max(self.class_count, 2), class_count):
            self.model = self.core = _add_class(self.core, is_third=index == 2)
        if self.stage_template:
            new_count = class_count - len(self.class_stages)
            self.class_stages += [deepcopy(self.stage_template) for _ in range(new_count)]
            self.stage_group_counts += [0] * new_count
        self.class_count = class_count


def _add_class(model: OnlineModel, is_third: bool) -> OnlineModel:
    """Add a class to `model`, which is consumed. It is logistic if the class `is_third`."""
    match model:
        case LinearModel():
            model = MultinomialModel.from_binomial(model) if is_third else model
            assert isinstance(model, MultinomialModel)
            model.add_class()
        case WeightedGlm():
            model.add_class()
            model.baseline_model = _add_class(model.baseline_model, is_third)
        case RidgeModel():
            model.base_model = _add_class(model.base_model, is_third)
            if model.experts:
                experts = (
                    MultinomialExperts.from_binomial(model.experts) if is_third else model.experts
                )
                assert isinstance(experts, MultinomialExperts)
                experts.add_class()
                model.experts = experts
        case CompleteCaseModel():
            for member in *model.list_members(), *filter(None, [model.template]):
                for copy in filter(
                    None, [member.current, member.checkpoint, *member.long_run_copies]
                ):
                    copy.model = _add_class(copy.model, is_third)
        case ConvergedGlm():
            model.online = _add_class(model.online, is_third)
        case PooledFallbackModel():
            model.per_group = _add_class(model.per_group, is_third)
            model.pooled = _add_class(model.pooled, is_third)
        case _:
            raise TypeError(f"{type(model).__name__} has no multinomial form")
    return model


def find_class_boundaries(y: Floats, row_offsets: Ints) -> list[int]:
    """Return the timestamps at which the largest class index in `y` rises to 2 or more."""
    rows = np.flatnonzero(np.diff(np.maximum.accumulate(np.maximum(y, 1)), prepend=1))
    return (np.searchsorted(row_offsets, rows, side="right") - 1).tolist()  # type: ignore[no-any-return]


def normalize_probabilities(probabilities: Floats) -> Floats:
    """Make `probabilities` (classes, ...) positive with a sum of 1, in place. Move classes last."""
    np.maximum(probabilities, _MIN_PROBABILITY, out=probabilities)
    probabilities *= 1 / probabilities.sum(axis=0)
    return np.moveaxis(probabilities, 0, -1)


def _normalize(probabilities: list[Floats]) -> Floats:
    """Stack the classes along a last axis, and scale them to sum to 1."""
    stacked = allocate_reusable(len(probabilities), *probabilities[0].shape)
    return normalize_probabilities(np.stack(probabilities, out=stacked))
