"""Delayed snapshots of a model's state, on which its predictions at long leads are scored.

Each lead bucket has two snapshots. Generation g reads snapshot g % 2, which was copied from the
live state at the start of generation g - 1, so it is at least one generation old. `Timeline`
decides when a bucket's generation advances. Without a label delay, bucket 0 reads the live state
instead.

Snapshots are copied lazily, when a model next has rows: its live state has not changed in between.

A row's lead is its time minus that of the latest known label. The best half-life for tomorrow can
be worse than no decay for next quarter, so there are separate weights and gates for leads of about
1, 4, 16, ... steps (or label delays, if longer). Each bucket is scored on snapshots of the experts
that are that old. Errors at long leads overlap, so all those of one snapshot count as one
observation. A bucket without evidence predicts with no decay.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from upweight.base.arrays import Ints
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.online.timeline import BatchTimes

LIVE = 0  # the index of the live state


class SnapshotRing(NamedTuple):
    """Kernel views of state arrays that their owner allocates and stores.

    Attributes
    ----------
    generations : (model_count, bucket_count)
        The generation up to which each model's snapshots have been copied.
    states : tuple of (version_count, model_count, element_count)
        Version `LIVE` is the live state, and the last `2 * bucket_count` are the snapshots.
    """

    generations: Ints
    states: tuple[NDArray[Any], ...]

    @classmethod
    def from_arrays(cls, generations: Ints, *states: NDArray[Any]) -> Self:
        """Create a ring that shares memory with its arguments.

        Parameters
        ----------
        generations : (model_count, bucket_count)
            Initially zero.
        *states : (version_count, model_count, ...)
            C-contiguous arrays of one dtype, which are copied together.

        Returns
        -------
        SnapshotRing
        """
        views = (
            state.reshape(*state.shape[:2], math.prod(state.shape[2:]), copy=False)
            for state in states
        )
        return cls(generations, tuple(views))


def count_snapshots(bucket_count: int, is_undelayed: bool) -> int:
    """Return how many snapshots a state needs: none if every bucket reads the live state."""
    return 2 * bucket_count if bucket_count > is_undelayed else 0


def clear_snapshots(state: NDArray[Any]) -> NDArray[Any]:
    """Return a copy of `state` with zero snapshots, which may otherwise equal earlier labels."""
    cleared = np.zeros_like(state)
    cleared[: LIVE + 1] = state[: LIVE + 1]
    return cleared


@inline_helper
def select_snapshot(
    ring: SnapshotRing, model_index: int, times: BatchTimes, time_index: int, lead_bucket: int
) -> int:
    """Copy a model's overdue snapshots, and return the version that `lead_bucket` reads.

    Call it for every bucket before the rows at `time_index` change the model's live state.
    """
    if lead_bucket == 0 and times.is_undelayed:
        return LIVE
    generation = times.snapshot_generations[time_index, lead_bucket]
    first_version = len(ring.states[0]) - 2 * (ring.generations.shape[1] - lead_bucket)
    for elapsed in range(
        max(ring.generations[model_index, lead_bucket], generation - 2), generation
    ):
        _copy_live_state(ring, model_index, first_version + elapsed % 2)
    ring.generations[model_index, lead_bucket] = generation
    return int(first_version + generation % 2)


def select_delayed_values(
    ring: SnapshotRing, times: BatchTimes, live_values: NDArray[Any]
) -> NDArray[Any]:
    """Apply the snapshot rule to a scalar state whose value is known at every time.

    Parameters
    ----------
    ring
        A ring of one model, with one state of one element.
    times
        The batch's times.
    live_values : (time_count,)
        The state before the rows of each time.

    Returns
    -------
    (time_count, bucket_count)
        The value that each lead bucket reads at each time.
    """
    out = np.empty(times.snapshot_generations.shape, dtype=ring.states[0].dtype)
    _select_delayed_values(ring, times, live_values, out)
    return out


@kernel_helper
def _copy_live_state(ring: SnapshotRing, model_index: int, version: int) -> None:
    for state in ring.states:
        source, target = state[LIVE, model_index], state[version, model_index]
        for i in range(len(source)):
            target[i] = source[i]


@kernel
def _select_delayed_values(
    ring: SnapshotRing, times: BatchTimes, live_values: NDArray[Any], out: NDArray[Any]
) -> None:
    state = ring.states[0]
    for time_index in range(len(out)):
        state[LIVE, 0, 0] = live_values[time_index]
        for lead_bucket in range(out.shape[1]):
            version = select_snapshot(ring, 0, times, time_index, lead_bucket)
            out[time_index, lead_bucket] = state[version, 0, 0]
