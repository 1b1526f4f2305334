"""The linear model of class labels in format 1 fits, which keep predicting and updating with it."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np

from upweight.base.arrays import Bools, Floats
from upweight.base.stored import stored
from upweight.models.composite import check_class_size_limit
from upweight.online.base import BatchOutput, OnlineModel, QueryBatch, TrainingBatch

# A class scores p / (1 - p) ** sharpness, which ranges from its probability to its odds.
_SHARPNESS_GRID = np.array([0.0, 0.5, 1.0])


@stored
@dataclass
class OneVsRestModel(OnlineModel):
    """Class probabilities from one binary model per class, normalized to sum to 1.

    Labels are class indices in order of appearance. `unseen_class_model` is trained on all-zero
    labels and copied for each new class, which therefore behaves as if it had always existed. Two
    classes need only one model. With more, a linear model separates an intermediate class poorly,
    so the prequential log loss selects how much to sharpen the probabilities.
    """

    first_class_complement: OnlineModel  # predicts that the class index is not 0
    unseen_class_model: OnlineModel
    class_models: list[OnlineModel] = field(default_factory=list)  # for class indices 1, 2, ...
    class_count: int = 0
    sharpness_losses: Floats = field(default_factory=lambda: np.zeros(len(_SHARPNESS_GRID)))

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        # The first row of each class in this batch; -1 for the classes of earlier batches.
        first_rows = np.full(max(self.class_count, int(batch.y.max(initial=-1)) + 1), -1)
        for class_index in range(self.class_count, len(first_rows)):
            is_member = batch.y == class_index
            first_rows[class_index] = is_member.argmax() if is_member.any() else len(batch)
        class_count = len(first_rows)
        if len(batch):
            self._add_classes(class_count, batch, queries)
        outputs = [
            _process_binary(model, batch, queries, class_index)
            for class_index, model in enumerate(self.get_children())
        ]
        row_offsets = batch.times.row_offsets
        time_starts = row_offsets[:-1].repeat(np.diff(row_offsets))
        is_query_seen = (first_rows[:, None] < queries.available_row_count).T
        is_row_seen = (first_rows < time_starts[:, None, None]) | (np.arange(class_count) == 0)

        prequential = _stack_classes([output.prequential for output in outputs], class_count)
        sharpness = self._update_sharpness(batch, prequential, is_row_seen)
        query_sharpness = sharpness[queries.available_row_count, None]
        row_sharpness = sharpness[time_starts, None, None]

        def combine(values: Sequence[Floats], is_seen: Bools, sharpness: Floats) -> Floats:
            return _normalize(_stack_classes(values, class_count), is_seen, sharpness)

        undecayed_rows = [
            output.undecayed_prequential
            for output in outputs
            if output.undecayed_prequential is not None
        ]
        terms = [terms for output in outputs for terms in output.terms]
        if len(terms) > 1 and (estimates := terms[0].estimates) is not None:
            terms[0] = replace(terms[0], estimates=-estimates)
        return BatchOutput(
            combine([output.prediction for output in outputs], is_query_seen, query_sharpness),
            combine([output.undecayed for output in outputs], is_query_seen, query_sharpness),
            _normalize(prequential, is_row_seen, row_sharpness),
            terms,
            combine(undecayed_rows, is_row_seen, row_sharpness) if undecayed_rows else None,
        )

    def get_children(self) -> Sequence[OnlineModel]:
        return (self.first_class_complement, *self.class_models)

    def _add_classes(self, class_count: int, batch: TrainingBatch, queries: QueryBatch) -> None:
        """Create the models of new classes, then train `unseen_class_model` on `batch`."""
        check_class_size_limit(class_count, batch.x.shape[1])
        self.class_count = class_count
        while class_count > 2 and len(self.class_models) < class_count - 1:
            template = self.unseen_class_model if self.class_models else self.first_class_complement
            self.class_models.append(deepcopy(template))
        zero_labels = replace(batch, y=np.zeros(len(batch)))
        self.unseen_class_model.process_batch(zero_labels, queries.select_no_rows())

    def _update_sharpness(
        self, batch: TrainingBatch, prequential: Floats, is_seen: Bools
    ) -> Floats:
        """Return the posterior mean sharpness after 0, 1, ..., len(batch) rows."""
        losses = np.zeros((1 + len(batch), len(_SHARPNESS_GRID)))
        if self.class_count > 2 and prequential.size:
            rows, labels = np.arange(len(batch)), batch.y.astype(np.int64)
            for index, sharpness in enumerate(_SHARPNESS_GRID):
                probability = _normalize(prequential[:, 0], is_seen[:, 0], sharpness)[rows, labels]
                log_probability = np.nan_to_num(np.log(np.maximum(probability, 1e-6)))
                losses[1:, index] = -batch.frequency * log_probability
        totals = self.sharpness_losses + np.cumsum(losses - losses[:, :1], axis=0)
        if len(batch):
            self.sharpness_losses = totals[-1].copy()
        likelihood = np.exp(totals.min(axis=1, keepdims=True) - totals)
        return np.asarray(likelihood @ _SHARPNESS_GRID / likelihood.sum(axis=1))


def _stack_classes(probabilities: Sequence[Floats], class_count: int) -> Floats:
    """Return each class's unnormalized probability along a last axis, from the binary models'."""
    # Class-major in memory, because NumPy is slow along a short last axis.
    stacked = np.stack([1 - probabilities[0], *(probabilities[1:] or probabilities)])
    return np.asarray(np.clip(np.moveaxis(stacked, 0, -1)[..., :class_count], 1e-12, 1 - 1e-12))


def _normalize(scores: Floats, is_seen: Bools, sharpness: Floats | float) -> Floats:
    """Sharpen `scores`, and scale those of the classes seen so far to sum to 1."""
    if scores.shape[-1] > 2:
        scores = scores / (1 - scores) ** (sharpness * (is_seen.sum(axis=-1, keepdims=True) > 2))
    scores = scores * is_seen
    return np.asarray(scores / scores.sum(axis=-1, keepdims=True))


def _process_binary(
    model: OnlineModel, batch: TrainingBatch, queries: QueryBatch, class_index: int
) -> BatchOutput:
    """Run `model` on the indicator of `class_index`, or on its complement for class 0."""

    def encode(labels: Floats) -> Floats:
        return np.asarray(labels == class_index if class_index else labels != 0, dtype=np.float64)

    if scoring := queries.scoring:
        queries = replace(queries, scoring=replace(scoring, actual=encode(scoring.actual)))
    return model.process_batch(replace(batch, y=encode(batch.y)), queries)
