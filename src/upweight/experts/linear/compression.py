"""Run the pooled least-squares ensemble on a few rows per timestamp, instead of on all of them.

Within a timestamp, each expert's prediction and their aggregate are affine in the features, and the
aggregator reads only sums of quadratic functions. The rows of `numerics.run_compression` therefore
give the same result, up to rounding. A real row then costs one prediction, not one per expert.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, find_run_offsets
from upweight.ensemble.ensemble import EnsembleOutput
from upweight.ensemble.trust_region import shrink_to_baseline
from upweight.numerics.compressed_runs import CompressedRuns, has_long_runs
from upweight.numerics.run_compression import (
    Runs,
)
from upweight.online.base import QueryBatch, TrainingBatch


@dataclass(frozen=True)
class CompressedBatch:
    """The arguments of `Ensemble.process_batch`, with long runs of rows and queries compressed."""

    batch: TrainingBatch
    queries: QueryBatch
    row_runs: CompressedRuns
    query_runs: CompressedRuns | None

    @classmethod
    def from_batch(cls, batch: TrainingBatch, queries: QueryBatch) -> Self | None:
        """Compress a pooled batch, or return None if that would save no time."""
        if not (runs := batch.compressed_runs):
            return None
        offsets = batch.times.row_offsets
        query_runs, queries = _compress_queries(queries, runs if queries.x is batch.x else None)
        x, y, weight, new_offsets = runs.compressed
        frequency = np.zeros(len(y))
        frequency[new_offsets[:-1]] = np.add.reduceat(batch.frequency, offsets[:-1])
        times, group = batch.times._replace(row_offsets=new_offsets), np.zeros(len(y), np.int64)
        batch = replace(
            batch, x=x.T, y=y, weight=weight, frequency=frequency, group=group, times=times
        )
        available = new_offsets[np.searchsorted(offsets, queries.available_row_count)]
        return cls(batch, replace(queries, available_row_count=available), runs, query_runs)

    def expand_output(self, output: EnsembleOutput, undecayed: Floats) -> Floats:
        """Convert `output` to the original rows in place, and return `undecayed` for them."""
        baseline, bucket_count = output.baseline_prequential, output.prequential.shape[1]
        columns = [output.prequential] if baseline is None else [output.prequential, baseline]
        functions = np.hstack(columns).T
        runs, row_function_count = self.query_runs, len(functions)
        query_functions = np.array([output.prediction, undecayed])
        if runs is self.row_runs:  # one pass over the rows
            functions = np.vstack([functions, query_functions])
        values, query_values = np.split(
            self.row_runs.expand_values(functions), [row_function_count]
        )
        output.prequential = np.ascontiguousarray(values[:bucket_count].T)
        if baseline is not None:
            output.baseline_prequential = np.ascontiguousarray(values[bucket_count:].T)
        if runs:
            is_expanded = len(query_values) > 0
            output.prediction, undecayed = (
                query_values if is_expanded else runs.expand_values(query_functions)
            )
            radii = output.squared_radii[runs.compressed.offsets[:-1]]
            shrink_to_baseline(output.prediction, undecayed, runs.original.offsets, radii)
        return undecayed


def _compress_queries(
    queries: QueryBatch, row_runs: CompressedRuns | None
) -> tuple[CompressedRuns | None, QueryBatch]:
    """Compress each run of queries that have the same origin, lead bucket and block of scores.

    `row_runs`, if given, have the queries' features, and are reused if all else is equal too.
    """
    scoring = queries.scoring
    if not scoring or scoring.is_log or queries.include_terms:
        return None, queries
    offsets = find_run_offsets(queries.available_row_count, queries.lead_bucket, scoring.time_block)
    if not has_long_runs(offsets, queries.x.shape[1]):
        return None, queries
    actual = np.where(scoring.frequency > 0, scoring.actual, 0.0)
    rows, runs = Runs(queries.x.T, actual, scoring.frequency, offsets), row_runs
    if not (runs and all(map(np.array_equal, rows[1:], runs.original[1:], strict=True))):
        runs = CompressedRuns.from_runs(rows)
    x, y, weight, _ = runs.compressed
    versions, time_block = queries.projection_version, runs.select_values(scoring.time_block)
    return runs, replace(
        queries,
        x=x.T,
        group=np.zeros(len(y), np.int64),
        available_row_count=runs.select_values(queries.available_row_count),
        lead_bucket=runs.select_values(queries.lead_bucket),
        projection_version=None if versions is None else runs.select_values(versions),
        scoring=replace(scoring, actual=y, frequency=weight, time_block=time_block),
        defers_trust_region=True,
    )
