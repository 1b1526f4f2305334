"""Split a table by group into shards that each fit in memory.

With the groups in the order of their keys, group i is in shard i mod n, so each shard is a
systematic sample of them. n depends only on the numbers of rows and groups: not on the source, its
row order, the chunk size or the workers.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Ints, pad_array
from upweight.base.errors import DataError, Message, StorageError, collect_warnings, warn
from upweight.base.executor import Client, is_client_open, map_ordered
from upweight.base.parallel import get_thread_count, map_parallel, run_pair
from upweight.base.progress import track_progress
from upweight.base.stored import private_rows, stored
from upweight.data.chunks import get_chunk_row_count, iterate_batches
from upweight.data.frame_store import Fragment, FrameStore, compress_fragment, decode_fragments
from upweight.data.frames import Frame, check_columns_exist, make_unique_name, to_polars
from upweight.data.key_numbering import KeyNumbering
from upweight.data.parquet_reader import translate_read_errors
from upweight.data.roles import MIN_MEAN_RUN_LENGTH, GroupIndex, Roles, find_key_runs

# Estimated memory. These decide which groups are pooled, so changing them changes results.
_MAX_UNSHARDED_BYTES = 1_500_000_000
_MAX_SHARD_BYTES = 300_000_000
_MIN_ROUNDED_SHARD_COUNT = 16  # from here a multiple of 4, so that 2 or 4 workers finish together
_MAX_STORE_MEMORY = 100_000_000  # bytes of a LazyFrame's rows; the rest go to a temporary file
_SLICE_ROW_COUNT = 200_000  # for one thread, and few enough to stay in the CPU cache

type _EncodedShard = tuple[list[Fragment], pl.DataFrame]  # the rows and keys of a `Shard`


class MemoryEstimate(NamedTuple):
    """The bytes that a job takes for each row and for each group."""

    row_bytes: int
    group_bytes: int

    def count_shards(self, row_count: int, group_count: int) -> int:
        byte_count = row_count * self.row_bytes + group_count * self.group_bytes
        if byte_count <= _MAX_UNSHARDED_BYTES:
            return 1
        count = -(-byte_count // _MAX_SHARD_BYTES)
        return min(count - count % 4 * (count >= _MIN_ROUNDED_SHARD_COUNT), group_count)


class Shard(NamedTuple):
    """Some groups' rows. The first column of `rows` is an index into `keys`."""

    rows: pl.DataFrame
    keys: pl.DataFrame

    def to_frame(self) -> pl.DataFrame:
        return self.keys[self.rows.to_series()].hstack(self.rows.get_columns()[1:]).rechunk()


@stored
@dataclass(frozen=True)
class ShardedTable:
    """A table's rows by shard. Within a shard, they keep their order in the source."""

    keys: pl.DataFrame  # each group's, sorted
    shard_count: int
    complete_row_count: int
    incomplete_row_count: int  # including those of the groups that are left out
    frames: Any = field(default=None, metadata=private_rows())  # each `Shard.rows`

    @classmethod
    def from_source(
        cls,
        source: Frame,
        roles: Roles,
        columns: Sequence[str],
        value_columns: Sequence[str],
        memory: MemoryEstimate,
        chunk_rows: int | None,
        is_parquet: bool,
    ) -> Self | None:
        """Shard a frame or a LazyFrame, or return None if it is small enough to process whole.

        Parameters
        ----------
        source : the table. A LazyFrame's shards are kept in a temporary file.
        roles : its time, target and group columns.
        columns : every column to keep.
        value_columns : a row is complete if it has all of these. Other rows are not counted, and
            a group with no complete row is left out.
        memory : the cost of the job that the shards are for.
        chunk_rows : the number of rows to read at a time.
        is_parquet : whether `source` is a plain scan of Parquet files.
        """
        size, group = get_chunk_row_count(chunk_rows, len(columns)), roles.group
        if not group:
            return None
        if isinstance(source, pl.LazyFrame):
            check_columns_exist(source.collect_schema().names(), columns)
            with translate_read_errors():
                row_count = group_count = source.select(pl.len()).collect().item()
        else:
            row_count = group_count = len(source)
            if memory.count_shards(row_count, group_count) > 1:
                keys = to_polars(source, group, group)
                check_columns_exist(keys.columns, group)
                run_starts = find_key_runs(keys, group)[:-1]
                group_count = len(run_starts)  # a quick upper bound
                if memory.count_shards(row_count, group_count) > 1:
                    is_grouped = group_count * MIN_MEAN_RUN_LENGTH < row_count
                    group_count = (keys[run_starts] if is_grouped else keys).n_unique(group)
        if memory.count_shards(row_count, group_count) == 1:
            return None
        batches = read_batches(source, roles, columns, size, is_parquet)
        is_in_memory = not isinstance(source, pl.LazyFrame)
        return cls.from_batches(batches, group, value_columns, memory, is_in_memory)

    @classmethod
    def from_batches(
        cls,
        batches: Iterator[pl.DataFrame],
        group: Sequence[str],
        value_columns: Sequence[str],
        memory: MemoryEstimate,
        is_in_memory: bool,
        min_shard_count: int = 1,
    ) -> Self | None:
        """Number the groups of `batches`, then split their rows. See `from_source`."""
        store, numbering = _create_store(is_in_memory), KeyNumbering(group)
        is_counted, row_count, complete_count = np.zeros(0, bool), 0, 0

        def add_batch(batch: pl.DataFrame) -> None:
            nonlocal is_counted, row_count, complete_count
            rows = _replace_keys(batch, group, numbering.number_rows(batch))
            store.append_rows(len(store), rows)
            complete = _drop_incomplete_rows(rows, value_columns).to_series()
            row_count, complete_count = row_count + batch.height, complete_count + len(complete)
            is_counted = pad_array(is_counted, numbering.keys.height)
            is_counted[complete.to_numpy() if complete_count < row_count else slice(None)] = True

        batch = next(batches, None)
        while batch is not None:  # the next batch is read meanwhile
            batch, _ = run_pair(partial(next, batches, None), partial(add_batch, batch))
        shard_count = memory.count_shards(complete_count, int(is_counted.sum()))
        if (shard_count := max(shard_count, min_shard_count)) == 1:
            return None
        keys = numbering.keys
        order = GroupIndex.from_keys(keys).keys.select(pl.arg_sort_by(group)).to_series().to_numpy()
        order, ranks = order[is_counted[order]], np.full(keys.height, -1)
        ranks[order] = np.arange(len(order))
        table = cls(keys[order], shard_count, complete_count, row_count - complete_count)
        numbered = ((rows[:, 1:], rows.to_series().to_numpy()) for rows in store)
        return table._split_rows(numbered, ranks, is_in_memory)

    def split_like(self, batches: Iterable[pl.DataFrame], is_in_memory: bool) -> Self:
        """Return the rows of `batches` in this table's shards, without those of other groups."""
        groups = GroupIndex.from_keys(self.keys)
        ranked = ((batch.drop(self.keys.columns), groups.get_indices(batch)) for batch in batches)
        return self._split_rows(ranked, np.append(np.arange(len(groups)), -1), is_in_memory)

    def get_shard(self, index: int) -> Shard:
        """Read one shard, or raise `StorageError` if the table was loaded without its rows."""
        fragments, keys = self._read_shard(index)
        return Shard(decode_fragments(fragments), keys)

    def iterate_shards(self) -> Iterator[Shard]:
        return map(self.get_shard, range(self.shard_count))

    def map_shards[Result](
        self,
        function: Callable[..., Result],
        client: Client,
        title: str,
        *others: ShardedTable,
        max_thread_count: int = 1,
    ) -> Iterator[Result]:
        """Yield `function(rows, *other_rows)` for each shard in order, on workers if there are any.

        `others` are from `split_like`. Each kind of warning is issued once, in this process.
        Without workers, up to `max_thread_count` shards are in memory and run at once.
        """
        is_distributed = client is not None and is_client_open(client)

        def read_shards(index: int) -> Iterator[_EncodedShard]:
            for fragments, keys in (table._read_shard(index) for table in (self, *others)):
                yield list(map(compress_fragment, fragments)) if is_distributed else fragments, keys

        count = self.shard_count
        tasks = ((function, index, count, list(read_shards(index))) for index in range(count))
        batches = batched(tasks, min(get_thread_count(), max_thread_count), strict=False)
        results = (
            map_ordered(client, _run_shard, tasks)
            if is_distributed
            else (
                each
                for batch in batches
                for each in map_parallel(lambda task: _run_shard(*task), batch)
            )
        )
        issued = set()
        with track_progress(title, self.shard_count) as add_progress:
            for index, (result, messages) in enumerate(results):
                for message in messages:
                    if (kind := re.sub(r"\d[\d,.]*", "", message)) not in issued:
                        issued.add(kind)
                        warn(message, f" (Shard {index + 1} of {self.shard_count}.)")
                yield result
                add_progress(1)

    def prepare_for_save(self) -> Self:
        if self.frames is None:
            return self
        return replace(self, frames=list(self.frames))

    def _read_shard(self, index: int) -> _EncodedShard:
        """Leave the decoding to the thread or worker that uses the shard."""
        if (frames := self.frames) is None:
            raise StorageError(
                "This fit is in shards, which keep their rows in the .rows file, and it was "
                "loaded without that file.",
                hint="Put the .rows file beside the fit and make it readable, or fit again.",
            )
        rows = frames.read_fragments(index) if isinstance(frames, FrameStore) else [frames[index]]
        return rows, self.keys.gather_every(self.shard_count, index)

    def _split_rows(
        self, batches: Iterable[tuple[pl.DataFrame, Ints]], ranks: Ints, is_in_memory: bool
    ) -> Self:
        """Store rows, which come with indices in `ranks`. A rank indexes `keys`; -1 drops a row."""
        store, count = _create_store(is_in_memory), self.shard_count
        positions: Any = (ranks // count).astype(np.uint32)
        # Dropped rows sort last.
        shards = np.where(ranks < 0, count, ranks % count).astype(np.min_scalar_type(count))

        def split_slice(rows: pl.DataFrame, indices: Ints, start: int) -> list[pl.DataFrame]:
            part = slice(start, start + _SLICE_ROW_COUNT)
            row_shards = shards.take(indices[part])
            order = np.argsort(row_shards, kind="stable")
            rows = _replace_keys(rows[part], (), positions.take(indices[part]))[order]
            offsets = np.searchsorted(
                row_shards.take(order), np.arange(count + 1, dtype=shards.dtype)
            )
            return [rows.slice(first, stop - first) for first, stop in pairwise(offsets.tolist())]

        def store_shard(slices: list[list[pl.DataFrame]], is_first: bool, shard: int) -> None:
            rows = pl.concat([parts[shard] for parts in slices])
            if rows.height or is_first:
                store.append_rows(shard, rows)

        for number, (rows, indices) in enumerate(batches):
            starts = range(0, max(len(indices), 1), _SLICE_ROW_COUNT)
            slices = map_parallel(partial(split_slice, rows, indices), starts)
            map_parallel(partial(store_shard, slices, not number), range(count))
        return replace(self, frames=store)


def read_batches(
    source: Frame, roles: Roles, columns: Sequence[str], row_count: int, is_parquet: bool
) -> Iterator[pl.DataFrame]:
    """Yield `columns`, `row_count` rows at a time, in at least one batch."""
    can_seek = is_parquet or not isinstance(source, pl.LazyFrame)
    if not isinstance(source, pl.LazyFrame):
        source = to_polars(source, columns, [*roles.key_columns, roles.target]).lazy()
    check_columns_exist(source.collect_schema().names(), columns)
    batches = iterate_batches(query := source.select(columns), row_count, can_seek)
    yield next(batches, pl.DataFrame(schema=query.collect_schema()))
    yield from batches


@contextmanager
def annotate_shard_errors(index: int, shard_count: int) -> Iterator[None]:
    """Add to any `DataError` that its row counts refer to one shard."""
    try:
        yield
    except DataError as error:
        error.append_line(f"Rows are counted within shard {index + 1} of {shard_count}.")
        raise


def _create_store(is_in_memory: bool) -> FrameStore:
    return FrameStore(np.inf if is_in_memory else _MAX_STORE_MEMORY)


def _replace_keys(rows: pl.DataFrame, group: Sequence[str], indices: Ints) -> pl.DataFrame:
    index = pl.Series(
        make_unique_name("index", rows.columns), indices.astype(np.uint32, copy=False)
    )
    return pl.DataFrame([index, *(column for column in rows if column.name not in group)])


def _drop_incomplete_rows(rows: pl.DataFrame, value_columns: Sequence[str]) -> pl.DataFrame:
    float_columns = [name for name in value_columns if rows.schema[name].is_float()]
    rows = rows.drop_nulls(value_columns)
    return rows.drop_nans(float_columns) if float_columns else rows


def _run_shard[Result](
    function: Callable[..., Result], index: int, shard_count: int, shards: Sequence[_EncodedShard]
) -> tuple[Result, list[Message]]:
    with annotate_shard_errors(index, shard_count), collect_warnings() as messages:
        frames = (Shard(decode_fragments(rows), keys).to_frame() for rows, keys in shards)
        return function(*frames), messages
