"""Quantiles of the target: prediction + row scale * residual quantile at the row's lead."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Records, to_kernel_array
from upweight.base.buffers import allocate_reusable
from upweight.base.parallel import map_parallel
from upweight.base.stored import ShapeChecker, stored
from upweight.conformal.base import (
    NO_QUERIES,
    Calibrator,
    ObservedRows,
    QuantileQueries,
)
from upweight.conformal.leads import create_sampling_state, get_typical_leads
from upweight.conformal.residual_transform import ResidualTransform
from upweight.conformal.row_scale import RowScaleModel, ScaleInputs
from upweight.conformal.signed_residuals import (
    BIN_COUNT,
    BUCKET_STATE,
    MONITOR_CURSOR_COUNT,
    Buckets,
    ResidualQueries,
    Residuals,
    predict_residual_quantiles,
)
from upweight.online.timeline import LEAD_BUCKET_COUNT

MIN_PARALLEL_SIZE = 4_000  # residuals
_LEAD_STEPS = get_typical_leads(LEAD_BUCKET_COUNT)


@stored
@dataclass
class QuantileCalibrator(Calibrator):
    """Row scales are learned at the shortest lead. Each lead bucket has its own distribution."""

    transform: ResidualTransform
    row_scale: RowScaleModel
    bucket_states: Records  # (lead buckets,) of `BUCKET_STATE`
    bin_weights: Floats  # (lead buckets, bins)
    sampling_state: Records  # a single record of `SAMPLING_STATE`

    @classmethod
    def create(
        cls, variance_power: float = 0.0, has_groups: bool = False, label_delay: float = 0.0
    ) -> Self:
        """Create a calibrator without residuals.

        Parameters
        ----------
        variance_power
            The family's variance is proportional to mean ** variance_power. If it is positive, the
            target cannot be negative.
        has_groups
            Whether each group has a scale of its own.
        label_delay
            In ticks.

        Returns
        -------
        QuantileCalibrator
        """
        states = np.zeros(LEAD_BUCKET_COUNT, BUCKET_STATE)
        states["entry_weight"] = states["lower_correction"] = states["upper_correction"] = 1.0
        return cls(
            ResidualTransform(variance_power, is_count=variance_power == 1),
            RowScaleModel(has_groups),
            states,
            np.zeros((LEAD_BUCKET_COUNT, BIN_COUNT)),
            create_sampling_state(label_delay),
        )

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_like(QuantileCalibrator.create())

    def create_empty_copy(self) -> Self:
        label_delay = float(self.sampling_state["label_delay"][0])
        return self.create(self.transform.variance_power, self.row_scale.has_groups, label_delay)

    def compute_coverage(self) -> Floats:
        """Return the recent and overall coverage at `MONITORED_LEVEL` and the shortest lead."""
        state = self.bucket_states[0]
        misses = np.array([state["recent_miss_count"], state["miss_count"]])
        with np.errstate(invalid="ignore"):
            return np.asarray(
                1 - misses / [state["recent_monitored_count"], state["monitored_count"]]
            )

    def process_rows(self, rows: ObservedRows, queries: QuantileQueries = NO_QUERIES) -> Floats:
        residuals, count_row_limit = self.transform.compute_residuals(rows)
        row_offsets, frequency = to_kernel_array(rows.row_offsets), to_kernel_array(rows.frequency)
        available_row_count = to_kernel_array(queries.available_row_count)
        row_scales, query_scales = self.row_scale.process_rows(
            ScaleInputs(*map(to_kernel_array, (rows.prequential[:, 0], rows.group, rows.x.T))),
            residuals[0],
            frequency,
            row_offsets,
            ScaleInputs(*map(to_kernel_array, (queries.prediction, queries.group, queries.x.T))),
            available_row_count,
        )
        residuals /= row_scales
        quantiles = self._process_residuals(
            Residuals(row_offsets, to_kernel_array(rows.ticks), residuals, frequency),
            ResidualQueries(
                queries.probabilities,
                available_row_count,
                to_kernel_array(queries.lead_bucket),
                to_kernel_array(queries.leads),
                query_scales,
            ),
        )
        if rare := queries.rare_levels:
            means = queries.prediction[rare.indices[rare.owners]]
            deviations = self.transform.subtract_means(rare.predictions, means)
            rare.widen_quantiles(quantiles, queries.probabilities, deviations)
        is_count = available_row_count <= count_row_limit
        return self.transform.add_residuals(queries.prediction, quantiles, is_count)

    def _process_residuals(self, residuals: Residuals, queries: ResidualQueries) -> Floats:
        # NumPy is slow along a short axis, so the result is in column-major order.
        quantiles = allocate_reusable(len(queries.probabilities), len(queries.leads)).T
        initial_sampling_state = self.sampling_state.copy()

        def process_buckets(buckets: slice) -> None:
            states = self.bucket_states[buckets].copy()  # avoids false sharing between threads
            cursor_shape = len(states), MONITOR_CURSOR_COUNT + quantiles.shape[1]
            cursors = np.zeros(cursor_shape, dtype=np.int64), np.zeros(cursor_shape)
            predict_residual_quantiles(
                Buckets(_LEAD_STEPS[buckets], states, self.bin_weights[buckets], *cursors),
                initial_sampling_state if buckets.start else self.sampling_state,
                residuals._replace(values=residuals.values[buckets]),
                queries,
                np.empty(len(queries.probabilities)),
                quantiles.T,
            )
            if len(residuals.ticks):
                self.bucket_states[buckets] = states

        # Buckets are updated independently. Only a query reads more than one.
        use_threads = residuals.values.size > MIN_PARALLEL_SIZE and not len(quantiles)
        split = len(residuals.values) // 2 if use_threads else 0
        parts = [slice(split), slice(split, None)] if split else [slice(None)]
        map_parallel(process_buckets, parts)
        return quantiles
