"""Partitioning a batch into blocks."""

import numpy as np
import pytest

from upweight.online.blocks import split_into_blocks


@pytest.mark.parametrize("seed", range(5))
def test_split_into_blocks_puts_each_query_at_its_origin(seed):
    rng = np.random.default_rng(seed)
    row_offsets = np.append(0, rng.integers(1, 9, 40).cumsum())
    origins, boundaries = np.sort(rng.integers(0, 41, 90)), {7, 8, 40}
    blocks = np.array(list(split_into_blocks(row_offsets, row_offsets[origins], 20, 6, boundaries)))

    assert blocks[:, 0].tolist() == [0, *blocks[:-1, 1]] and blocks[-1, 1] == 40
    assert blocks[:, 2].tolist() == [0, *blocks[:-1, 3]] and blocks[-1, 3] == 90
    assert boundaries <= set(blocks[:, 1].tolist())
    for first_time, stop_time, first_query, stop_query in blocks:
        ends_at_boundary = stop_time > first_time and stop_time in boundaries
        block_origins = origins[first_query:stop_query]
        assert len(block_origins) <= 6
        assert (block_origins >= first_time).all()
        assert (block_origins <= stop_time - ends_at_boundary).all()
