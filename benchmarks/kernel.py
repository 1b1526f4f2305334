"""The kernel's arithmetic rate on one thread, beside the machine's matrix-multiply rate.

A factorization loads one operand per multiply-add, where a matrix multiply reuses its operands, so
it reaches under half that rate. With few features, a solve is a chain of dependent divisions.
"""

import os
from collections.abc import Iterator
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.core import run_upweight
from benchmarks.harness import Comparison, measure_seconds
from benchmarks.tables import make_drifting_table


def count_operations(times: int, features: int, per_time: int) -> float:
    """Floating-point operations in a default backtest: 16 lanes, 32 solves and 48 experts."""
    square = (features + 1) * (features + 2) / 2
    merges = 16 * 3 * square + (2 * 2 * square * per_time if per_time > 1 else 0)
    solves = 32 * (features**3 / 3 + 2 * features**2 + 2 * square)
    predictions = 48 * 2 * features * (1 + 1.5 * per_time)
    return times * (merges + solves + predictions)


def run_comparisons() -> Iterator[Comparison]:
    matrix = np.random.default_rng(0).normal(size=(1_500, 1_500))
    other = matrix.copy()
    with threadpool_limits(1), mock.patch.dict(os.environ, UPWEIGHT_THREADS="1"):
        rate = 2 * len(matrix) ** 3 / measure_seconds(lambda: matrix @ other)
        for shape in (200_000, 8, 1), (5_000, 40, 1), (10_000, 64, 1), (2_000, 20, 1_000):
            table, operation_count = make_drifting_table(*shape), count_operations(*shape)
            upweight_cost = measure_seconds(lambda table=table: run_upweight(table))
            gigaflops = operation_count / upweight_cost / 1e9
            job = f"{len(table):,} rows, {shape[1]} features: {gigaflops:.0f} GFLOP/s"
            yield Comparison(
                job,
                f"dgemm at {rate / 1e9:.0f} GFLOP/s",
                upweight_cost,
                operation_count / rate,
                0.1,
            )
