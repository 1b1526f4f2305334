"""Number the groups of a stream of rows, in the order in which they first appear."""

from collections.abc import Sequence
from functools import reduce
from operator import and_

import numpy as np
import polars as pl

from upweight.base.arrays import Ints
from upweight.base.parallel import map_parallel
from upweight.data.roles import MIN_MEAN_RUN_LENGTH, GroupIndex, find_key_runs

_SLICE_ROW_COUNT = 1 << 17  # for one thread; a multiple of `_ANCHOR_SPACING`
_ANCHOR_SPACING = 1 << 6  # rows
_RUN_SAMPLE_SIZE = 10_000  # rows


class KeyNumbering:
    """The distinct keys so far. A group's number is its row in `keys`."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self.keys = names, pl.DataFrame()
        self._groups = GroupIndex(self.keys)

    def number_rows(self, batch: pl.DataFrame) -> Ints:
        """Return each row's number as int32, after appending the new keys to `keys`."""
        rows, sample = batch.select(self._names), batch.head(_RUN_SAMPLE_SIZE)
        if len(find_key_runs(sample, self._names)) * MIN_MEAN_RUN_LENGTH > sample.height:
            return self._number_keys(rows)
        offsets = find_key_runs(rows, self._names)  # as in a panel that is sorted by group
        return self._number_keys(rows[offsets[:-1]]).repeat(np.diff(offsets))

    def _number_keys(self, rows: pl.DataFrame) -> Ints:
        if not self.keys.height:
            self.keys = _select_distinct(_cut_first_cycle(rows)).rechunk()
            self._groups = GroupIndex.from_keys(self.keys)
        numbers = _look_up_rows(self._groups, rows)
        while len(pending := np.flatnonzero(numbers < 0)):  # a hash collision takes two iterations
            new_keys = _select_distinct(pending_rows := rows[pending])
            found = _look_up_rows(GroupIndex.from_keys(new_keys), pending_rows)
            numbers[pending] = np.where(found < 0, -1, self.keys.height + found)
            self.keys = pl.concat([self.keys, new_keys], how="vertical_relaxed", rechunk=True)
            self._groups = GroupIndex.from_keys(self.keys)
        return numbers


def _cut_first_cycle(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the rows before the first key recurs: in a panel sorted by time, about every key."""
    if rows.height < 2:
        return rows
    is_repeat = reduce(and_, (column.slice(1).eq_missing(column.head(1)) for column in rows))
    return rows.head(1 + (is_repeat.arg_max() or 0)) if is_repeat.any() else rows


def _select_distinct(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the first row with each hash. Keys with distinct hashes are distinct."""
    return rows[rows.hash_rows().arg_unique()]


def _look_up_rows(groups: GroupIndex, rows: pl.DataFrame) -> Ints:
    """Return `groups.get_indices(rows)`, hashing only the keys that extrapolation gets wrong.

    In a panel that is sorted by time, the number mostly rises by 1 from row to row. So only evenly
    spaced anchor rows are looked up at first, and each other row is compared with the key that its
    anchor predicts.
    """
    numbers: Ints = np.empty(rows.height, np.int32)
    anchors = groups.get_indices(rows.gather_every(_ANCHOR_SPACING)).clip(min=0).astype(np.int32)
    # Comparing needs equal dtypes, and gains nothing on integers, which are seldom hashed.
    can_compare = rows.dtypes == groups.keys.dtypes != [pl.Int64]

    def look_up_slice(start: int) -> None:
        part, out = rows.slice(start, _SLICE_ROW_COUNT), numbers[start:][:_SLICE_ROW_COUNT]
        firsts = anchors[start // _ANCHOR_SPACING :][: _SLICE_ROW_COUNT // _ANCHOR_SPACING]
        hit_count = np.count_nonzero(np.diff(firsts) == _ANCHOR_SPACING)
        if not can_compare or 4 * hit_count < len(firsts):
            out[:] = groups.get_indices(part)
            return
        offsets = np.arange(_ANCHOR_SPACING, dtype=np.int32)
        np.minimum(np.add.outer(firsts, offsets).ravel()[: len(out)], len(groups) - 1, out=out)
        guesses = groups.keys[pl.Series(out.view(np.uint32))]
        is_equal = reduce(and_, (column.eq_missing(part[column.name]) for column in guesses))
        if not is_equal.all():
            wrong = np.flatnonzero(~is_equal.to_numpy())
            out[wrong] = groups.get_indices(part[wrong])

    map_parallel(look_up_slice, range(0, rows.height, _SLICE_ROW_COUNT))
    return numbers
