"""The `OnlineModel` protocol, with its input and output types.

Fitting, updating, streaming, predicting and backtesting all call `process_batch`, with different
numbers of training rows and queries.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.stored import stored
from upweight.data.encoder import FeatureEncoder
from upweight.inference.estimates import CoefficientEstimates
from upweight.online.expert_losses import LossRecorder
from upweight.online.timeline import BatchTimes
lazy from upweight.numerics.compressed_runs import CompressedRuns, has_long_runs
lazy from upweight.numerics.run_compression import Runs

_MIN_COMPRESSED_SIZE = 500_000  # elements; a smaller batch does not repay another compilation


@stored
@dataclass(frozen=True)
class FeatureProjection:
    """Learned features, such as principal components, as affine maps of the encoded columns."""

    matrices: Floats  # (versions, features, columns); the last version applies after this batch
    shifts: Floats  # (versions, features), added after the matrix product
    reduces_rank: bool  # if False, least squares predicts the same without the projection
    version_by_time: Ints  # the version to train with after each timestamp


@stored
@dataclass(frozen=True)
class TrainingBatch:
    """Labelled rows in time order. The rows of one timestamp are never split between batches."""

    x: Floats  # (rows, columns) in column-major order, without missing values
    y: Floats
    weight: Floats  # importance * frequency, positive
    frequency: Floats
    group: Ints
    times: BatchTimes
    column_counts: Ints  # the columns that exist at each timestamp; later columns are still zero
    projection: FeatureProjection | None = None
    encoder: FeatureEncoder | None = None  # describes the columns of `x`
    class_labels: pl.Series | None = None  # the label of each class index in `y`
    feature_capacity: int = 0  # the column count that later batches reach, for preallocation
    is_compressed: bool = False  # rows are surrogates with the moments of the real rows
    # The level codes of each input column of the encoder's categorical features.
    codes: Sequence[Ints] = field(default=(), kw_only=True)
    exposure: Floats | None = None  # if set, `y` is per unit of it
    is_outlier: Bools | None = None  # the rows in which the screen replaced a value; None if none
    # Under the screen, and None if no value is missing: the rows that lack a feature which has had
    # a value, and the rows with the first value of a feature that the first timestamp lacked.
    is_imputed: Bools | None = None
    starts_feature: Bools | None = None
    run_verdicts: Ints | None = None  # the screen's, from `SUSPECT` up, or 0; None if all are 0

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def compressed_runs(self) -> CompressedRuns | None:
        """Each long timestamp as a few rows, across all groups, or None if that saves no time."""
        offsets = self.times.row_offsets
        if self.x.size < _MIN_COMPRESSED_SIZE or not has_long_runs(offsets, self.x.shape[1]):
            return None
        if self.encoder and self.encoder.large_categorical:  # models skip most of its moments
            return None
        return CompressedRuns.from_runs(Runs(self.x.T, self.y, self.weight, offsets))

    def create_empty_queries(self) -> QueryBatch:
        """Return a `QueryBatch` with this batch's columns and no rows."""
        empty = np.empty(0, dtype=np.int64)
        return QueryBatch(self.x[:0], empty, empty, empty, codes=[empty] * len(self.codes))


@dataclass(frozen=True)
class QueryBatch:
    """Rows to predict, each from earlier batches and `available_row_count` rows of this one."""

    x: Floats
    group: Ints  # -1 for a group without any label
    available_row_count: Ints  # ascending, and always one of the batch's `row_offsets`
    lead_bucket: Ints
    projection_version: Ints | None = None  # indexes the batch's `projection`
    scoring: LossRecorder | None = None  # if set, records each half-life's loss on these rows
    include_terms: bool = False  # requests `BatchOutput.terms`
    include_undecayed: bool = True  # if False, `BatchOutput.undecayed` is unspecified
    include_undecayed_prequential: bool = False  # requests `BatchOutput.undecayed_prequential`
    # If True, an aggregator reports each query's trust region instead of applying it.
    defers_trust_region: bool = field(default=False, kw_only=True)
    base_output: BatchOutput | None = field(default=None, kw_only=True)  # for `GivenOutput`
    codes: Sequence[Ints] = field(default=(), kw_only=True)  # as in `TrainingBatch`; -1 if unseen
    ticks: Floats | None = None  # None if the queries only request terms
    is_imputed: Bools | None = None  # as in `TrainingBatch`, at each query's origin

    def __len__(self) -> int:
        return len(self.available_row_count)

    def select_rows(self, rows: Bools | Ints | slice) -> QueryBatch:
        """Return the queries at `rows`, requesting only their predictions."""
        return QueryBatch(
            np.asfortranarray(self.x[rows]),
            self.group[rows],
            self.available_row_count[rows],
            self.lead_bucket[rows],
            None if self.projection_version is None else self.projection_version[rows],
            codes=[codes[rows] for codes in self.codes],
            ticks=None if self.ticks is None else self.ticks[rows],
            is_imputed=None if self.is_imputed is None else self.is_imputed[rows],
        )

    def select_no_rows(self) -> QueryBatch:
        """Return a `QueryBatch` with the same columns and no rows."""
        return self.select_rows(slice(0))


class Ablation(StrEnum):
    """Variants of a model with derived features, by which the verdict attributes its gain."""

    NO_DERIVED_FEATURES = "no decay, no derived features"
    NO_DRIFT = "no decay, autoregressive errors"
    NO_AUTOREGRESSION = "decay, no autoregressive errors"


@dataclass
class BatchOutput:
    """A model's predictions for one batch. A multiclass model adds a last axis of classes."""

    prediction: Floats  # (queries,); a probability for a binary target
    undecayed: Floats  # the same model without decay; NaN if it is not computed
    prequential: Floats  # (batch rows, lead buckets): each row predicted at that lead, or NaN
    terms: list[CoefficientEstimates] = field(default_factory=list)  # one per linear model
    undecayed_prequential: Floats | None = None  # (batch rows, the first lead buckets)
    # Per `Ablation`, shaped as `prediction`. Empty if the model does not compute them.
    ablations: dict[str, Floats] = field(default_factory=dict)

    def select_class(self, index: int) -> BatchOutput:
        """Return a copy of one class's part of a multiclass output."""
        rows = self.undecayed_prequential
        return BatchOutput(
            self.prediction[:, index].copy(),
            self.undecayed[:, index].copy(),
            self.prequential[..., index].copy(),
            self.terms[index : index + 1],
            None if rows is None else rows[..., index].copy(),
        )


@dataclass(frozen=True)
class Capabilities:
    """The properties of a model that select a code path in its callers."""

    # The rows of one timestamp and group may be replaced by any with the same weighted moments.
    uses_second_moments_only: bool = False
    retains_rows: bool = False  # keeps training rows in memory
    has_coefficients: bool = False  # supports `QueryBatch.include_terms`
    is_retrained: bool = False  # trains on a schedule, and on every row in `finalize_fit`
    defers_training: bool = False  # `process_batch` buffers rows and `finalize_fit` trains
    # A hint that `compressed_runs` of the next batch will be read, and may be computed ahead.
    reads_compressed_runs: bool = False


class StageWeights(NamedTuple):
    """The experts of one ensemble, and their weights at one lead bucket."""

    stage: str
    kinds: list[str]
    half_lives: Floats  # in sampling intervals
    weights: Floats


class EffectiveWindow(NamedTuple):
    """How much history a model's predictions depend on."""

    half_life: float  # in sampling intervals
    effective_sample_size: float


class OnlineModel(Protocol):
    """A state that labelled rows update in time order.

    Subclasses must implement `process_batch`. The other methods have defaults.
    """

    @abstractmethod
    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        """Train on `batch` and predict `queries`, interleaved in time order.

        Parameters
        ----------
        batch
            The next training rows. An empty batch must leave the model unchanged.
        queries
            The rows to predict.

        Returns
        -------
        BatchOutput
            The predictions for `queries`, and the prequential predictions for `batch`.

        Raises
        ------
        UpweightError
            If the batch exceeds a size limit, or the model cannot be trained on it.
        """

    @property
    def capabilities(self) -> Capabilities:
        """By default, they are combined from the children. A model without any has none."""
        children = [child.capabilities for child in self.get_children()]
        return Capabilities(
            uses_second_moments_only=bool(children)
            and all(child.uses_second_moments_only for child in children),
            retains_rows=any(child.retains_rows for child in children),
            is_retrained=any(child.is_retrained for child in children),
            has_coefficients=any(child.has_coefficients for child in children),
            reads_compressed_runs=any(child.reads_compressed_runs for child in children),
        )

    def get_children(self) -> Sequence[OnlineModel]:
        """Return the directly nested models, excluding templates and undecayed baselines."""
        return ()

    def get_predicting_model(self) -> OnlineModel:
        """Return the innermost model that gives this one's predictions for an empty batch.

        For two classes, that model may give only the probability of the second.
        """
        return self

    def finalize_fit(self) -> None:
        """Complete any deferred training, at the end of a fit or an update."""
        for child in self.get_children():
            child.finalize_fit()

    def get_notes(self) -> list[str]:
        """Return the notes for the fit's summary, excluding those of the children."""
        return []

    def get_expert_weights(self, lead_bucket: int) -> list[StageWeights]:
        """Return the weights at `lead_bucket` of each ensemble, excluding those of the children."""
        return []

    def get_effective_window(self) -> EffectiveWindow | None:
        """Return the effective window, if it cannot be derived from the model's coefficients."""
        return None

    def replay_prequential(self, label_delay: float) -> Iterator[tuple[TrainingBatch, Floats]]:
        """Compute the prequential predictions that a model with `defers_training` skipped.

        Parameters
        ----------
        label_delay
            The label delay, in ticks.

        Returns
        -------
        Iterator
            Each buffered batch with its predictions, of shape (rows, lead buckets).
        """
        return iter(())


def iterate_models(model: OnlineModel) -> Iterator[OnlineModel]:
    """Yield `model` and then its descendants, depth first."""
    yield model
    for child in model.get_children():
        yield from iterate_models(child)
