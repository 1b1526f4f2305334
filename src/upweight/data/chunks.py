"""Split a table that does not fit in memory into time ranges, and read them in order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from numbers import Integral
from operator import ge, lt
from tempfile import TemporaryFile
from typing import Any, Self

import numpy as np
import polars as pl

from upweight.base.errors import DataError, FileError, ParameterError, format_value
from upweight.base.executor import (
    Client,
    count_worker_threads,
    map_ordered,
    split_into_tasks,
    validate_client,
)
from upweight.data.frames import Frame, check_columns_exist, check_not_empty, to_polars
from upweight.data.parquet_reader import scan_parquet_source, translate_read_errors
from upweight.data.time_axis import TimeAxis

_DEFAULT_CHUNK_ELEMENTS = 6_000_000
_MIN_DEFAULT_CHUNK_ROWS = 10_000
_LAST_DISTRIBUTED_CHUNK_ROWS = 30_000
_MAX_COLLECTED_CHUNKS = 4  # a table of this many chunks or fewer is read into memory
_SAMPLES_PER_CHUNK = 64


@dataclass(frozen=True)
class ChunkReader:
    """A picklable query for one time range of a table."""

    source: pl.LazyFrame
    time: str
    # The half-open range, in the time column's physical representation. None is unbounded.
    bounds: tuple[Any, Any] = None, None

    def read(self) -> pl.DataFrame:
        """Return the rows of the range, in time order."""
        with translate_read_errors():
            query, dtype = self.source, self.source.collect_schema()[self.time]
            physical_dtype = pl.Series(dtype=dtype).to_physical().dtype
            # Polars prunes row groups only for a literal of the column's own dtype.
            for compare, bound in zip((ge, lt), self.bounds, strict=True):
                if bound is not None:
                    literal = pl.lit(bound, physical_dtype).cast(dtype)
                    query = query.filter(compare(pl.col(self.time), literal))
            return _sort_by_time(query.collect(), self.time)


@dataclass(frozen=True)
class ChunkedTable:
    """A table as consecutive time ranges. Each is stably sorted, and no timestamp is split."""

    source: pl.LazyFrame | pl.DataFrame
    columns: Sequence[str]
    time_axis: TimeAxis
    boundaries: pl.Series  # the first timestamp of each chunk but the first
    first_tick: float
    row_count: int
    chunk_rows: int
    is_sorted: bool
    can_seek: bool  # whether reading a slice skips the rows before it
    client: Client
    unsupported_reason: str | None  # why workers cannot read their own chunks

    @classmethod
    def from_source(
        cls,
        data: Frame,
        time: str,
        columns: Sequence[str],
        chunk_rows: int | None,
        client: Client,
        is_costly: bool = False,
    ) -> Self | None:
        """Scan the time column, and choose the chunk boundaries from a sample of it.

        Parameters
        ----------
        data
            A frame, a LazyFrame, or the path of a Parquet file or directory.
        time, columns
            The time column, and every column to read.
        chunk_rows
            The approximate row count of a chunk. None chooses it from the column count.
        client
            A Dask client, or None.
        is_costly
            Whether training is slow enough to distribute a table that fits in memory.

        Returns
        -------
        ChunkedTable or None
            None if the table should be read into memory instead.

        Raises
        ------
        UpweightError
            If `chunk_rows` or `client` is invalid, a column is missing, or the times are invalid.
        """
        validate_client(client)
        size = get_chunk_row_count(chunk_rows, len(columns))
        source = scan_parquet_source(data)
        if not isinstance(source, pl.LazyFrame):
            if chunk_rows is None:
                return None
            source = to_polars(source, columns)
        check_columns_exist(source.lazy().collect_schema().names(), columns)
        sample = _TimeSample.from_source(source.lazy(), time, size)
        max_collected_rows = size * (1 if client and is_costly else _MAX_COLLECTED_CHUNKS)
        if chunk_rows is None and sample.row_count <= max_collected_rows:
            return None
        check_not_empty(pl.DataFrame(sample.minima[:1]))
        boundaries = sample.choose_boundaries(size, is_distributed=client is not None)
        time_axis = TimeAxis.from_times(minima := pl.concat(sample.minima))
        return cls(
            source,
            columns,
            time_axis,
            boundaries,
            float(time_axis.to_ticks(minima).min()),
            sample.row_count,
            size,
            sample.is_sorted,
            source is not data or isinstance(source, pl.DataFrame),
            client,
            client and _get_unsupported_reason(source, sample, boundaries, client),
        )

    def __len__(self) -> int:
        return len(self.boundaries) + 1

    def __getitem__(self, index: int) -> ChunkReader:
        bounds = self._physical_bounds[index], self._physical_bounds[index + 1]
        return ChunkReader(self._query, self.time_axis.name, bounds)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return self._iterate_sorted() if self.is_sorted else self._iterate_with_external_sort()

    @property
    def empty_frame(self) -> pl.DataFrame:
        return pl.DataFrame(schema=self._query.collect_schema())

    @cached_property
    def last_chunk(self) -> pl.DataFrame:
        """The last chunk, which the driver processes itself in a distributed run."""
        return self[len(self) - 1].read()

    def read_times(self, index: int) -> pl.Series:
        return self.select_columns([self.time_axis.name])[index].read().to_series()

    def select_columns(self, columns: Sequence[str]) -> Self:
        return replace(self, columns=columns)

    def map[Result](self, function: Callable[[pl.DataFrame], Result]) -> Iterator[Result]:
        """Yield `function(chunk)` in order, on workers if possible. Results must be small."""
        if self.client is None or self.unsupported_reason:
            return map(function, self)
        index_ranges = split_into_tasks(self.client, range(len(self)), len(self))
        tasks = ((function, [self[index] for index in indices]) for indices in index_ranges)
        return chain.from_iterable(map_ordered(self.client, _map_chunks, tasks))

    @cached_property
    def _query(self) -> pl.LazyFrame:
        return self.source.lazy().select(self.columns)

    @cached_property
    def _physical_bounds(self) -> list[Any]:
        return [None, *self.boundaries.to_physical(), None]

    def _iterate_fragments(self) -> Iterator[tuple[int, pl.DataFrame]]:
        """Yield (chunk index, rows) in source order, splitting each batch at the boundaries."""
        time = self.time_axis.name
        for batch in iterate_batches(self._query, self.chunk_rows, self.can_seek):
            batch = _sort_by_time(batch, time)
            offsets = [0, *batch[time].search_sorted(self.boundaries, side="left"), batch.height]
            for index in range(len(self)):
                if offsets[index + 1] > offsets[index]:
                    yield index, batch[offsets[index] : offsets[index + 1]]

    def _iterate_sorted(self) -> Iterator[pl.DataFrame]:
        current_index = 0
        fragments: list[pl.DataFrame] = []
        for index, fragment in self._iterate_fragments():
            if index < current_index:
                raise FileError(
                    "The table's rows came in time order when first read, and now they do not.",
                    hint="Write it to Parquet files that nothing else changes, and pass their "
                    "directory.",
                )
            if index > current_index:
                yield self._drain_fragments(fragments)
            current_index = index
            fragments.append(fragment)
        yield self._drain_fragments(fragments)

    def _iterate_with_external_sort(self) -> Iterator[pl.DataFrame]:
        """Spill every fragment to an anonymous temporary file, then read them back by chunk."""
        extents: list[list[tuple[int, int]]] = [[] for _ in range(len(self))]
        with TemporaryFile() as file:
            for index, fragment in self._iterate_fragments():
                offset = file.tell()
                extents[index].append((offset, file.write(fragment.write_ipc(None).getbuffer())))
            for chunk_extents in extents:
                fragments = []
                for offset, byte_count in chunk_extents:
                    file.seek(offset)
                    fragments.append(pl.read_ipc(file.read(byte_count)))
                yield self._drain_fragments(fragments)

    def _drain_fragments(self, fragments: list[pl.DataFrame]) -> pl.DataFrame:
        """Return the fragments as one chunk, and clear the list to release their memory."""
        chunk = _sort_by_time(pl.concat(fragments), self.time_axis.name)
        fragments.clear()
        return chunk


@dataclass(frozen=True)
class _TimeSample:
    """A systematic sample of a time column, from one pass over it in batches."""

    values: list[pl.Series]  # per batch: every `stride`-th timestamp
    minima: list[pl.Series]  # per batch: its earliest timestamp
    stride: int
    row_count: int
    is_sorted: bool

    @classmethod
    def from_source(cls, source: pl.LazyFrame, time: str, batch_rows: int) -> Self:
        stride, row_count, is_sorted = max(1, batch_rows // _SAMPLES_PER_CHUNK), 0, True
        values, minima, previous = [], [], None
        for batch in iterate_batches(source.select(time), batch_rows, can_seek=False):
            with annotate_chunk_errors(times := batch[time]):
                TimeAxis.from_times(times)
            is_sorted = is_sorted and times.is_sorted()
            is_sorted = is_sorted and (previous is None or bool((previous <= times[:1]).item()))
            values.append(times.gather(np.arange(-row_count % stride, len(times), stride)))
            minima.append(times.gather([times.arg_min() or 0]))
            row_count, previous = row_count + len(times), times[-1:]
        return cls(values, minima, stride, row_count, is_sorted)

    def choose_boundaries(self, chunk_rows: int, is_distributed: bool) -> pl.Series:
        """Return the quantiles of the sample that give chunks of about `chunk_rows`."""
        times, chunk_count = pl.concat(self.values).sort(), -(-self.row_count // chunk_rows)
        indices = [len(times) * k // chunk_count for k in range(1, chunk_count)]
        if is_distributed and indices:  # the driver processes the last chunk, so keep it short
            last_start = len(times) - 1 - _LAST_DISTRIBUTED_CHUNK_ROWS // self.stride
            indices.append(max(indices[-1], last_start))
        boundaries = times.gather(indices).unique().sort()
        return boundaries.filter(boundaries > times[:1])


def get_chunk_row_count(chunk_rows: int | None, column_count: int) -> int:
    """Return `chunk_rows`, or its default. Raise `ParameterError` if it is invalid."""
    if chunk_rows is None:
        return max(_DEFAULT_CHUNK_ELEMENTS // column_count, _MIN_DEFAULT_CHUNK_ROWS)
    if not (isinstance(chunk_rows, Integral) and chunk_rows > 0):
        raise ParameterError(
            parameter="chunk_rows",
            value=chunk_rows,
            expected="a positive integer",
            hint="For example 500000.",
        )
    return int(chunk_rows)


@contextmanager
def annotate_chunk_errors(times: pl.Series) -> Iterator[None]:
    """Add to any `DataError` that its row counts refer to the chunk with these `times`."""
    try:
        yield
    except DataError as error:
        start = f"{format_value(times.name)} {format_value(times[0])}"
        error.append_line(f"Rows are counted within the chunk that starts at {start}.")
        raise


def iterate_batches(query: pl.LazyFrame, row_count: int, can_seek: bool) -> Iterator[pl.DataFrame]:
    """Prefer slices, because polars' streaming read-ahead grows with the number of cores."""
    with translate_read_errors():
        if not can_seek:
            batches = query.collect_batches(chunk_size=row_count)
            yield from (batch for batch in batches if batch.height)
            return
        offset = 0
        while (batch := query.slice(offset, row_count).collect()).height:
            offset += row_count
            yield batch


def _sort_by_time(frame: pl.DataFrame, time: str) -> pl.DataFrame:
    return frame if frame[time].is_sorted() else frame.sort(time, maintain_order=True)


def _get_unsupported_reason(
    source: pl.LazyFrame | pl.DataFrame, sample: _TimeSample, boundaries: pl.Series, client: Client
) -> str | None:
    """Return why a worker cannot read its time range without scanning most of the table."""
    if boundaries.is_empty():
        return "the table is a single chunk"
    if isinstance(source, pl.DataFrame):
        return "sending them a table in memory would cost more than it saves"
    plan = source.filter(pl.col(boundaries.name).is_not_null()).explain()
    if "Parquet SCAN" not in plan or "SELECTION" not in plan:
        return "they can select their own rows only from a direct scan of Parquet files"
    chunks_per_batch = [boundaries.search_sorted(times).n_unique() for times in sample.values]
    if np.mean(chunks_per_batch) > 2 * count_worker_threads(client) + 2:
        return "the files are not sorted by time, so each task would read most of them"
    return None


def _map_chunks[Result](
    function: Callable[[pl.DataFrame], Result], readers: list[ChunkReader]
) -> list[Result]:
    return [function(reader.read()) for reader in readers]
