"""Look up many keys by hash. A cast to an Enum, or a join with many keys, is slower."""

from collections.abc import Sequence
from functools import reduce
from operator import and_

import numpy as np
import polars as pl
from numpy.typing import NDArray

from upweight.base.arrays import Ints


class KeyIndex:
    """A hash table of the distinct rows of the columns `keys`."""

    def __init__(self, keys: Sequence[pl.Series]) -> None:
        self._keys, self._hashes = keys, _hash_rows(keys)
        # One key for each value of a hash's low bits. Those that collide need a binary search.
        self._table = np.zeros(4 << max(len(self._hashes).bit_length(), 12), np.uint32)
        slots, indices = self._select_slots(self._hashes), np.arange(len(self._hashes))
        self._table[slots] = indices
        collided = np.append(np.flatnonzero(self._table[slots] != indices), indices[:1])
        self._collided = collided[np.argsort(self._hashes[collided])]
        self._collided_hashes = self._hashes[self._collided]

    def find_indices(self, columns: Sequence[pl.Series]) -> Ints:
        """Return each row's index in `keys`, or -1. `columns` have the dtypes of `keys`."""
        if not len(self._hashes):
            return np.full(len(columns[0]), -1)
        hashes = _hash_rows(columns)
        candidates = self._table.take(self._select_slots(hashes))
        rows = np.flatnonzero(self._hashes.take(candidates) != hashes)
        ranks = self._collided_hashes.searchsorted(hashes[rows])
        candidates[rows] = self._collided.take(ranks, mode="clip")
        indices, series = candidates.astype(np.int64), pl.Series(candidates)
        candidate_keys = (key[series] for key in self._keys)
        is_equal = reduce(and_, map(_compare_keys, candidate_keys, columns, strict=True))
        if not is_equal.all():
            rows = np.flatnonzero(~is_equal.to_numpy())
            indices[rows] = -1
            # Two keys can have the same full hash.
            if len(rows := rows[self._hashes.take(candidates[rows]) == hashes[rows]]):
                keys = pl.DataFrame(self._keys)
                indices[rows] = join_indices(pl.DataFrame(columns, keys.columns)[rows], keys)
        return indices

    def _select_slots(self, hashes: NDArray[np.uint64]) -> Ints:
        return hashes.view(np.int64) & (len(self._table) - 1)

    def __reduce__(self) -> tuple[type, tuple[Sequence[pl.Series]]]:
        """Rebuild in another process, whose polars may hash differently."""
        return KeyIndex, (self._keys,)


def join_indices(rows: pl.DataFrame, keys: pl.DataFrame) -> Ints:
    """Return each row's index in `keys`, which has the same columns, or -1."""
    name = "#" + "".join(keys.columns)
    joined = rows.join(
        keys.with_row_index(name), keys.columns, "left", nulls_equal=True, maintain_order="left"
    )
    return joined[name].cast(pl.Int64).fill_null(-1).to_numpy(writable=True)


def _compare_keys(left: pl.Series, right: pl.Series) -> pl.Series:
    """Return `eq_missing`, without the fixed cost of its query if there are no nulls."""
    return left.eq_missing(right) if left.has_nulls() or right.has_nulls() else left == right


def _hash_rows(columns: Sequence[pl.Series]) -> NDArray[np.uint64]:
    return (pl.DataFrame(columns).hash_rows() if len(columns) > 1 else columns[0].hash()).to_numpy()
