"""Blocks of a batch, sized so that expert predictions are aggregated while still in cache."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from upweight.base.arrays import Floats, Ints

type BlockRange = tuple[int, int, int, int]  # first_time, stop_time, first_query, stop_query


@dataclass
class ExpertBlock:
    """Every expert's predictions for a range of times and queries. The next block overwrites it."""

    block_range: BlockRange
    # (row_count, bucket_count, expert_count). NaN in column 0 marks a row with no prediction.
    prequential_predictions: Floats
    query_predictions: Floats  # (query_count, expert_count)
    coefficients: Floats | None = None  # (query_count, 1 + feature_count, expert_count)

    @property
    def query_slice(self) -> slice:
        """The block's queries, within the batch."""
        return slice(*self.block_range[2:])


def split_into_blocks(
    row_offsets: Ints,
    available_row_count: Ints,
    max_rows: int,
    max_queries: int,
    boundaries: Collection[int] = (),
) -> Iterator[BlockRange]:
    """Partition a batch's times and queries, in order.

    Parameters
    ----------
    row_offsets : (time_count + 1,)
        The first row of each time, then the row count.
    available_row_count : (query_count,)
        How many rows each query may use, ascending.
    max_rows, max_queries
        The size of a block. It exceeds `max_rows` to complete its last time.
    boundaries
        Time counts at which a block must end, before the queries that may use all those times.

    Yields
    ------
    BlockRange
    """
    time, query, time_count = 0, 0, len(row_offsets) - 1
    while time < time_count or query < len(available_row_count):
        stop_time = min(time_count, int(np.searchsorted(row_offsets, row_offsets[time] + max_rows)))
        boundary = min((stop for stop in boundaries if time < stop <= stop_time), default=0)
        stop_time = boundary or stop_time
        stop_row = row_offsets[stop_time]
        stop_query = int(
            np.searchsorted(available_row_count, stop_row, "left" if boundary else "right")
        )
        if stop_query > query + max_queries:
            stop_query = query + max_queries
            stop_time = int(np.searchsorted(row_offsets, available_row_count[stop_query]))
        yield time, stop_time, query, stop_query
        time, query = stop_time, stop_query
