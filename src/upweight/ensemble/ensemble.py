"""The block loop: expert sets fill a cache-sized block, and the aggregator combines its columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.buffers import allocate_aligned
from upweight.base.parallel import get_thread_count, run_pipeline
from upweight.ensemble.aggregator import Aggregator
from upweight.ensemble.expert_set import BlockWriter, ExpertSet, FillBlock
from upweight.ensemble.outputs import expand_block, expand_classes, normalize_outputs
from upweight.online.base import QueryBatch, StageWeights, TrainingBatch
from upweight.online.blocks import ExpertBlock, split_into_blocks

BLOCK_BYTES = 3_000_000
MIN_PARALLEL_SIZE = 20_000  # rows and queries in a batch
_PIPELINE_DEPTH = 3  # the blocks in memory, if threads fill some while an earlier one is aggregated


@dataclass
class EnsembleOutput:
    """The aggregated predictions for one batch, shaped as in `BatchOutput`."""

    prediction: Floats
    prequential: Floats
    # (rows, 1): the baseline expert at lead bucket 0, if `include_undecayed_prequential`.
    baseline_prequential: Floats | None
    # These two have no rows unless `include_terms`.
    query_weights: Floats  # (queries, experts)
    coefficients: Floats  # (queries, 1 + columns)
    squared_radii: Floats  # (queries,) if `defers_trust_region`, else empty


@dataclass(frozen=True)
class Ensemble[Source]:
    """Runs expert sets and their aggregator over a batch. It has no state of its own.

    Parameters
    ----------
    expert_sets
        The sets, in column order.
    aggregator
        Combines the columns. With None, the prediction is column 0.
    """

    expert_sets: Sequence[ExpertSet[Source]]
    aggregator: Aggregator | None

    @property
    def expert_count(self) -> int:
        return sum(experts.expert_count for experts in self.expert_sets)

    def process_batch(
        self,
        batch: TrainingBatch,
        queries: QueryBatch,
        source: Source,
        lead_bucket_count: int,
        class_count: int = 0,
        observe_block: Callable[[ExpertBlock], object] | None = None,
    ) -> EnsembleOutput:
        """Train the experts and the aggregator on `batch`, and predict `queries`.

        Parameters
        ----------
        batch, queries
            As for `OnlineModel.process_batch`.
        source
            Passed to each expert set's `prepare_batch`.
        lead_bucket_count
            The number of lead buckets for which the rows of `batch` are predicted.
        class_count
            For a multiclass model, the number of classes, which share one set of weights. A block
            then has one row per (row, class) pair. Zero for a model with a single output.
        observe_block
            Called on each filled block, in order, possibly concurrently with the aggregator.

        Returns
        -------
        EnsembleOutput
        """
        flat_batch, flat_queries = expand_classes(batch, queries, class_count)
        if class_count:
            flat_queries = replace(flat_queries, include_undecayed_prequential=False)
        output = self.allocate_output(flat_batch, flat_queries, lead_bucket_count)
        writers = [experts.prepare_batch(batch, queries, source) for experts in self.expert_sets]
        parts = writers[0].parts if len(writers) == 1 else ()
        use_threads = len(parts) > 1 or len(batch) + len(queries) > MIN_PARALLEL_SIZE
        max_depth = _PIPELINE_DEPTH if use_threads and get_thread_count() > 1 else 1
        blocks, depth = self._allocate_blocks(
            batch, queries, writers, lead_bucket_count, class_count, max_depth
        )

        def fill_step(fill: FillBlock, step: int) -> None:
            fill(blocks[step], 0)

        def aggregate_step(step: int) -> None:
            flat_block = expand_block(blocks[step], class_count)
            self.aggregate_block(flat_batch, flat_queries, flat_block, output)

        fills = parts or [partial(self._fill_block, writers)]
        consumers: list[Callable[[int], object]] = [aggregate_step]
        if observe_block:
            consumers.append(lambda step: observe_block(blocks[step]))
        stages = [partial(fill_step, fill) for fill in fills], consumers
        run_pipeline(stages, len(blocks), depth, use_threads)
        _finish_batch(writers)
        if class_count:
            prediction = output.prediction.reshape(len(queries), class_count)
            prequential = output.prequential.reshape(len(batch), class_count, lead_bucket_count).mT
            output.prediction = normalize_outputs(prediction, class_count)
            output.prequential = normalize_outputs(prequential, class_count)
        return output

    def allocate_output(
        self, batch: TrainingBatch, queries: QueryBatch, lead_bucket_count: int
    ) -> EnsembleOutput:
        """Return the arrays that `aggregate_block` fills."""
        term_row_count = len(queries) * queries.include_terms
        has_baseline = queries.include_undecayed_prequential
        return EnsembleOutput(
            np.empty(len(queries)),
            np.empty((len(batch), lead_bucket_count)),
            np.empty((len(batch), min(lead_bucket_count, 1))) if has_baseline else None,
            np.zeros((term_row_count, self.expert_count)),
            np.empty((term_row_count, 1 + batch.x.shape[1])),
            np.empty(len(queries) * queries.defers_trust_region),
        )

    def iterate_blocks(
        self,
        batch: TrainingBatch,
        queries: QueryBatch,
        source: Source,
        lead_bucket_count: int,
        class_count: int = 0,
    ) -> Iterator[ExpertBlock]:
        """Train only the experts, and yield each filled block, which is valid until the next one.

        The parameters are those of `process_batch`.
        """
        writers = [experts.prepare_batch(batch, queries, source) for experts in self.expert_sets]
        blocks, _ = self._allocate_blocks(batch, queries, writers, lead_bucket_count, class_count)
        for block in blocks:
            self._fill_block(writers, block, 0)
            yield block
        _finish_batch(writers)

    def _fill_block(self, writers: list[BlockWriter], block: ExpertBlock, column: int) -> None:
        for experts, writer in zip(self.expert_sets, writers, strict=True):
            writer.fill_block(block, column)
            column += experts.expert_count

    def _allocate_blocks(
        self,
        batch: TrainingBatch,
        queries: QueryBatch,
        writers: list[BlockWriter],
        lead_bucket_count: int,
        class_count: int,
        max_depth: int = 1,
    ) -> tuple[list[ExpertBlock], int]:
        """Return the batch's blocks, and the depth: block k shares memory with block k - depth."""
        expert_count, output_count = self.expert_count, max(class_count, 1)
        row_offsets, term_count = batch.times.row_offsets, 1 + batch.x.shape[1]
        capacity = BLOCK_BYTES // (8 * expert_count * output_count)
        block_ranges = list(
            split_into_blocks(
                row_offsets,
                queries.available_row_count,
                max(1, capacity // lead_bucket_count if lead_bucket_count else len(batch)),
                max(1, capacity // term_count if queries.include_terms else capacity),
                [boundary for writer in writers for boundary in writer.boundaries],
            )
        )
        row_counts, query_counts = [], []
        for first_time, stop_time, first_query, stop_query in block_ranges:
            row_counts.append(int(row_offsets[stop_time] - row_offsets[first_time]) * output_count)
            query_counts.append((stop_query - first_query) * output_count)

        max_row_count, max_query_count = max(row_counts, default=0), max(query_counts, default=0)
        # One timestamp can exceed the capacity, and then buffers are too large to multiply.
        is_oversized = max_row_count * lead_bucket_count > 2 * capacity * output_count
        depth = 1 if is_oversized else max(1, min(max_depth, len(block_ranges)))

        def allocate(*shape: int) -> Floats:
            array = allocate_aligned(depth, *shape, expert_count)
            # The rows without a prediction are only partly written, and an aggregator skips them.
            if len(block_ranges) == 1 and not self.aggregator:
                array.fill(0.0)
            return array

        prequential = allocate(max_row_count, lead_bucket_count)
        predictions = allocate(max_query_count)
        coefficients = allocate(max_query_count, term_count) if queries.include_terms else None
        blocks = [
            ExpertBlock(
                block_range,
                prequential[step % depth, : row_counts[step]],
                predictions[step % depth, : query_counts[step]],
                None if coefficients is None else coefficients[step % depth, : query_counts[step]],
            )
            for step, block_range in enumerate(block_ranges)
        ]
        return blocks, depth

    def get_weights(self, stage: str, lead_bucket: int) -> StageWeights:
        """Return each expert's description and gated weight at `lead_bucket`, named `stage`."""
        assert self.aggregator
        infos = [info for experts in self.expert_sets for info in experts.describe_experts()]
        return StageWeights(
            stage,
            [info.kind for info in infos],
            np.array([info.half_life for info in infos]),
            self.aggregator.get_gated_weights(lead_bucket),
        )

    def aggregate_block(
        self, batch: TrainingBatch, queries: QueryBatch, block: ExpertBlock, output: EnsembleOutput
    ) -> None:
        """Write the block's part of each array of `output`."""
        row_offsets, query_slice = batch.times.row_offsets, block.query_slice
        rows = slice(row_offsets[block.block_range[0]], row_offsets[block.block_range[1]])
        if self.aggregator:
            weights = self.aggregator.process_block(
                batch,
                queries,
                block,
                output.prequential,
                output.prediction,
                output.baseline_prequential,
                output.squared_radii,
            )
        else:
            weights = np.eye(1, self.expert_count)
            output.prediction[query_slice] = block.query_predictions[:, 0]
            output.prequential[rows] = block.prequential_predictions[:, :, 0]
            if output.baseline_prequential is not None:
                output.baseline_prequential[rows] = output.prequential[rows, :1]
        if block.coefficients is not None:
            block.coefficients[np.isnan(block.query_predictions[:, 0])] = 0.0  # never written
            output.query_weights[query_slice] = weights
            output.coefficients[query_slice] = (block.coefficients @ weights[:, :, None])[:, :, 0]


def _finish_batch(writers: list[BlockWriter]) -> None:
    for writer in writers:
        if writer.finish_batch:
            writer.finish_batch()
