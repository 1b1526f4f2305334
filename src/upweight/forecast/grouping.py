"""A counting sort, which makes the rows of each series, or the cases of each lead, contiguous."""

from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Ints
from upweight.base.jit import kernel


class KeyGroups(NamedTuple):
    """The indices that have key k are `order[ends[k] - counts[k] : ends[k]]`, ascending."""

    order: Ints  # with the groups in the order of their first index
    counts: Ints
    ends: Ints

    @classmethod
    def from_keys(cls, keys: Ints, key_count: int) -> Self:
        """Group the indices of the int32 `keys`, except those whose key is negative."""
        groups = cls(np.empty(len(keys), np.int64), *np.zeros((2, key_count), np.int64))
        _group_keys(keys, groups)
        return groups


@kernel
def _group_keys(keys: Ints, groups: KeyGroups) -> None:
    """Fill `groups`, whose counts and ends are zero."""
    order, counts, ends = groups
    for key in keys:
        if key >= 0:
            counts[key] += 1
    start = 0
    for index, key in enumerate(keys):
        if key >= 0:
            if ends[key] == 0:
                ends[key], start = start, start + counts[key]
            order[ends[key]] = index
            ends[key] += 1
