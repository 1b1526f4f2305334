"""Backtests on a cluster, one task per run of chunks.

A chunk's predictions depend only on the state that earlier chunks leave. A first pass computes
that state for every chunk, partitioned by time or by group. A worker then processes each chunk
from its starting state, exactly as a single machine would.
"""
