"""The calibrator of fits saved in format 1, which recorded only the sizes of their residuals."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.stored import stored
from upweight.conformal.base import NO_QUERIES, Calibrator, ObservedRows, QuantileQueries
from upweight.conformal.calibrator import ConformalCalibrator


@stored
@dataclass
class SymmetricCalibrator(Calibrator):
    """The quantiles at p and 1 - p are the prediction -+ the half-width at the level |2p - 1|."""

    half_widths: ConformalCalibrator

    def create_empty_copy(self) -> Self:
        source = self.half_widths
        label_delay = source.sampling_state["label_delay"][0]
        return type(self)(
            source.create(len(source.lead_steps), source.is_adaptive, label_delay=label_delay)
        )

    def process_rows(self, rows: ObservedRows, queries: QuantileQueries = NO_QUERIES) -> Floats:
        signed_levels = 2 * queries.probabilities - 1
        half_widths = self.half_widths.process_residuals(
            rows.ticks.repeat(np.diff(rows.row_offsets)),
            rows.y[:, None] - rows.prequential,
            rows.frequency,
            queries.available_row_count,
            queries.lead_bucket,
            np.abs(signed_levels).tolist(),
            queries.leads,
        )
        quantiles = np.sign(signed_levels) * half_widths
        if rare := queries.rare_levels:
            deviations = rare.predictions - queries.prediction[rare.indices[rare.owners]]
            rare.widen_quantiles(quantiles, queries.probabilities, deviations)
        return np.asarray(queries.prediction[:, None] + quantiles)
