"""A learner's queries, its results per batch, and their assembly into predictions."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.buffers import allocate_reusable
from upweight.conformal.rare_levels import RareLevelQueries
from upweight.data.outputs import QuantileRequest
from upweight.data.target import Target
from upweight.online.base import BatchOutput
from upweight.online.expert_losses import LossRecorder
from upweight.online.timeline import PAST_LEAD_BUCKET
from upweight.steps.affine import AffineMaps

_MAX_EXPONENT = 700  # exp overflows float64 near 709


@dataclass(frozen=True)
class QueryRows:
    """Rows to predict. Row i may use earlier calls' rows, and `available_row_count[i]` new ones."""

    frame: pl.DataFrame
    group: Ints
    available_row_count: Ints
    lead: Floats  # ticks since the latest available label
    scoring: LossRecorder | None = None
    include_terms: bool = False
    include_undecayed: bool = True  # if False, the undecayed predictions are unspecified
    ticks: Floats | None = None  # None if the queries only request terms
    # If set, query i is the training row `training_offset + i`, predicted at its own timestamp.
    training_offset: int | None = None

    def select(self, queries: slice, row_offset: int) -> QueryRows:
        """Return `queries` for a batch that starts at the training row `row_offset`."""
        available_row_count = self.available_row_count[queries]
        if row_offset:
            available_row_count = available_row_count - row_offset
        offset = self.training_offset
        return QueryRows(
            self.frame if len(available_row_count) == self.frame.height else self.frame[queries],
            self.group[queries],
            available_row_count,
            self.lead[queries],
            self.scoring and self.scoring[queries],
            self.include_terms,
            self.include_undecayed,
            ticks=None if self.ticks is None else self.ticks[queries],
            training_offset=None if offset is None else offset + (queries.start or 0) - row_offset,
        )


@dataclass
class BatchResult:
    """The result of one batch, for the queries in `query_slice`."""

    query_slice: slice
    training_row_count: int
    output: BatchOutput
    quantiles: Floats  # (queries, probabilities)
    lead_bucket: Ints
    affine_maps: AffineMaps | None  # per query, if terms were requested
    first_query_column_count: int  # the columns that exist at the first query's origin
    imputed_counts: Counter[str]
    unseen_counts: Counter[tuple[str, str]]
    has_rare_level: Bools  # (training rows,) or empty; see `LevelCounts.process_batch`
    rare_levels: RareLevelQueries | None

    def scale_predictions(self, exposure: Floats) -> None:
        """Convert the queries' predictions from rates to totals."""
        output = self.output
        if rare := self.rare_levels:
            totals = rare.predictions * exposure[rare.indices[rare.owners]]
            self.rare_levels = rare._replace(predictions=totals)
        self.output = replace(
            output,
            prediction=output.prediction * exposure,
            undecayed=output.undecayed * exposure,
            ablations={name: values * exposure for name, values in output.ablations.items()},
        )


@dataclass
class Predictions:
    """Predictions on the target's original scale, with class columns in sorted order."""

    prediction: Floats  # (rows,) or (rows, classes)
    undecayed: Floats
    bounds: dict[str, Floats]
    backdated_count: int  # rows that precede the latest label
    imputed_counts: Counter[str]
    unseen_counts: Counter[tuple[str, str]]
    ablations: dict[str, Floats] = field(default_factory=dict)  # as in `BatchOutput`

    @classmethod
    def from_batches(
        cls,
        results: Iterable[BatchResult],
        row_count: int,
        target: Target,
        request: QuantileRequest,
        include_undecayed: bool = True,
        out: Floats | None = None,
    ) -> Self:
        """Concatenate `results`, name their quantiles, and invert the target transform.

        Unless `include_undecayed`, `undecayed` has no rows and there are no ablations. If given,
        `out` becomes `prediction`.
        """
        class_shape = () if target.classes is None else (target.class_count,)
        columns = None if target.classes is None else target.get_display_order().argsort().tolist()

        def allocate(length: int) -> Floats:
            return allocate_reusable(*class_shape, length).T

        quantiles = np.empty((row_count, len(request.probabilities)), order="F")
        undecayed = allocate(row_count * include_undecayed)
        prediction = allocate(row_count) if out is None else out
        combined = cls(prediction, undecayed, {}, 0, Counter(), Counter())
        for result in results:
            output, rows = result.output, result.query_slice
            _write_values(output.prediction, columns, combined.prediction[rows])
            if include_undecayed:
                _write_values(output.undecayed, columns, undecayed[rows])
                for name, values in output.ablations.items():
                    if name not in combined.ablations:
                        combined.ablations[name] = np.zeros_like(undecayed)
                    _write_values(values, columns, combined.ablations[name][rows])
            quantiles[rows] = result.quantiles
            combined.backdated_count += int(
                np.count_nonzero(result.lead_bucket == PAST_LEAD_BUCKET)
            )
            combined.imputed_counts.update(result.imputed_counts)
            combined.unseen_counts.update(result.unseen_counts)
        if request and target.classes is None:
            combined.bounds = request.build_columns(quantiles)
        if target.is_log:
            for values in combined.prediction, undecayed, quantiles, *combined.ablations.values():
                np.exp(np.minimum(values, _MAX_EXPONENT), out=values)
        return combined


def _write_values(values: Floats, class_columns: list[int] | None, out: Floats) -> None:
    """Copy a model's output. Class k goes to `class_columns[k]`, as 0 if it appears later."""
    if class_columns is None:
        out[:] = values
    elif values.ndim == 1:
        np.subtract(1, values, out=out[:, class_columns[0]])
        out[:, class_columns[1]] = values
    else:
        for index, column in enumerate(class_columns):
            out[:, column] = values[:, index] if index < values.shape[1] else 0
