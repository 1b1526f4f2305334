"""Compressed rows have the moments of the rows that they replace."""

import numpy as np
import polars as pl
import pytest
from clusters import WORKFLOW
from numpy.testing import assert_allclose
from tables import make_drifting_data

from upweight.distributed.moment_compression import compress_rows
from upweight.pipeline.dataset import TrainingRows


@pytest.mark.parametrize("y", [pl.col("y"), pl.col("y").exp() ** 3, (pl.col("y") > 2) * 1.0])
def test_compress_rows_preserves_second_moments(y):
    frame = make_drifting_data(row_count=1000).with_columns(pl.col("t") // 500, y)
    ticks = frame["t"].cast(pl.Float64).to_numpy()
    rows = TrainingRows(frame, ticks, frame["y"].to_numpy(), None, None)
    compressed = compress_rows(rows, WORKFLOW, ["x0", "x1"])

    assert len(compressed) < 50
    first = compressed[: int((compressed.ticks == 0).sum())]
    actual = np.column_stack([np.ones(len(first)), first.frame["x0", "x1"], first.y])
    expected = np.column_stack([np.ones(500), frame["x0", "x1", "y"][:500]])
    assert_allclose(actual.T * first.frequency @ actual, expected.T @ expected, 1e-9, 1e-9)
