"""The symmetric intervals of fits saved in format 1: quantiles of absolute residuals, by lead."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from upweight.base.arrays import Floats, Ints, Records, find_run_offsets
from upweight.base.parallel import map_parallel
from upweight.base.stored import ShapeChecker, stored
from upweight.conformal.kernel import (
    IntervalQueries,
    ResidualBatch,
    calibrate_intervals,
)
from upweight.conformal.leads import create_sampling_state, get_typical_leads
from upweight.conformal.residual_quantiles import BIN_COUNT, SCALE_STATE, Histogram

MIN_PARALLEL_SIZE = 4_000  # residuals


@stored
@dataclass
class ConformalCalibrator:
    """The distribution of past residuals. Arrays have one row per lead bucket."""

    is_adaptive: bool  # whether the scale and the histogram decay
    lead_steps: Floats  # the typical lead of each bucket's residuals, in sampling intervals
    bin_weights: Floats
    bin_maxima: Floats
    scale_state: Records  # of `SCALE_STATE`
    sampling_state: Records  # a single record of `SAMPLING_STATE`

    @classmethod
    def create(
        cls,
        lead_bucket_count: int,
        is_adaptive: bool,
        lead_steps: Sequence[float] | None = None,
        label_delay: float = 0.0,
    ) -> ConformalCalibrator:
        """Create a calibrator without residuals.

        Parameters
        ----------
        lead_bucket_count
            The number of lead buckets.
        is_adaptive
            Whether recent residuals have more weight.
        lead_steps
            Each bucket's lead. By default it is 1 for bucket 0, and 1.5 * 4 ** b for bucket b.
        label_delay
            The label delay, in ticks.

        Returns
        -------
        ConformalCalibrator
        """
        scale_state = np.zeros(lead_bucket_count, SCALE_STATE)
        scale_state["entry_weight"] = scale_state["correction"] = 1.0
        return cls(
            is_adaptive,
            get_typical_leads(lead_bucket_count)
            if lead_steps is None
            else np.array(lead_steps, dtype=np.float64),
            np.zeros((lead_bucket_count, BIN_COUNT)),
            np.zeros((lead_bucket_count, BIN_COUNT)),
            scale_state,
            create_sampling_state(label_delay),
        )

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_like(ConformalCalibrator.create(shapes["lead_count"], self.is_adaptive))

    def process_residuals(
        self,
        ticks: Floats,
        residuals: Floats,
        frequency: Floats | None,
        available_row_count: Ints,
        lead_bucket: Ints,
        levels: Sequence[float],
        leads: Floats | None = None,
    ) -> Floats:
        """Add residuals and compute the half-widths of queries, interleaved in time order.

        Parameters
        ----------
        ticks
            The sorted time of each row. The rows of a timestamp must arrive in one call.
        residuals
            Shape (rows, lead buckets). The columns of the longest buckets may be absent.
        frequency
            Each row's frequency weight, or None if all are 1.
        available_row_count
            Ascending. Each query uses the residuals of earlier calls and this many of these.
        lead_bucket
            Each query's bucket. A negative value selects the longest with enough residuals.
        levels
            The confidence levels.
        leads
            Each query's lead in ticks. A lead beyond those of its bucket widens the interval.

        Returns
        -------
        Floats
            Shape (queries, levels). NaN if neither the bucket nor a shorter one has a residual.

        Examples
        --------
        >>> residuals, one = np.arange(1.0, 10)[:, None], np.ones(1, dtype=int)
        >>> calibrator = ConformalCalibrator.create(1, is_adaptive=False)
        >>> calibrator.process_residuals(residuals[:, 0], residuals, None, 9 * one, 0 * one, [0.9])
        array([[9.]])
        """
        half_widths = np.empty((len(available_row_count), len(levels)))
        row_offsets = find_run_offsets(ticks)
        batch = ResidualBatch(
            row_offsets,
            _to_kernel_floats(ticks[row_offsets[:-1]]),
            _to_kernel_floats(residuals) if len(ticks) else np.empty((0, 0)),
            _to_kernel_floats(frequency),
        )
        queries = IntervalQueries(
            np.require(available_row_count, np.int64, ["C", "W"]),
            np.require(lead_bucket, np.int64, ["C", "W"]),
            _to_kernel_floats(leads),
            np.array(levels, dtype=np.float64),
        )
        initial_sampling_state = self.sampling_state.copy()

        def process_buckets(buckets: slice) -> None:
            scale_state = self.scale_state[buckets].copy()  # avoids false sharing between threads
            cursor_shape = len(scale_state), len(levels) + 1
            histogram = Histogram(
                self.bin_weights[buckets],
                self.bin_maxima[buckets],
                np.zeros(cursor_shape, dtype=np.int64),
                np.zeros(cursor_shape),
            )
            calibrate_intervals(
                self.is_adaptive,
                self.lead_steps[buckets],
                scale_state,
                initial_sampling_state if buckets.start else self.sampling_state,
                histogram,
                batch._replace(residuals=np.ascontiguousarray(batch.residuals[:, buckets])),
                queries,
                half_widths,
            )
            if len(ticks):
                self.scale_state[buckets] = scale_state

        # Buckets are updated independently. Only a query reads more than one.
        use_threads = batch.residuals.size > MIN_PARALLEL_SIZE and not len(half_widths)
        split = batch.residuals.shape[1] // 2 if use_threads else 0
        map_parallel(
            process_buckets, [slice(split), slice(split, None)] if split else [slice(None)]
        )
        return half_widths


def _to_kernel_floats(values: Floats | None) -> Floats:
    """Convert to the one array type that the kernel is compiled for. None becomes empty."""
    return np.empty(0) if values is None else np.require(values, np.float64, ["C", "W"])
