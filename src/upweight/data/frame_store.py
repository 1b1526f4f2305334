"""Numbered frames that are built from fragments, in memory or in a temporary file."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from os import SEEK_END
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any

import polars as pl

from upweight.base.atomic_write import translate_write_errors

type Fragment = pl.DataFrame | bytes  # the bytes are Arrow IPC


class FrameStore:
    """Frames that are appended to in any order. Fragments past `max_memory` bytes go to a file."""

    def __init__(self, max_memory: float) -> None:
        # By frame: its fragments, or their offsets and sizes in the file.
        self._fragments: defaultdict[int, list[Any]] = defaultdict(list)
        self._free_memory, self._lock = max_memory, threading.Lock()
        self._file: IO[bytes] | None = None

    def append_rows(self, index: int, rows: pl.DataFrame) -> None:
        """Append to one frame. Other threads may append to other frames."""
        with self._lock:
            self._free_memory -= rows.estimated_size()
            if self._free_memory > 0:
                self._fragments[index].append(rows)
                return
        content = rows.write_ipc(None).getbuffer()
        with self._lock, translate_write_errors(gettempdir()):
            if self._file is None:
                self._file = TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._fragments[index].append((self._file.seek(0, SEEK_END), self._file.write(content)))
            self._file.flush()

    def read_fragments(self, index: int) -> list[Fragment]:
        """Return a frame undecoded, as the argument of `decode_fragments`."""
        return list(map(self._read_fragment, self._fragments[index]))

    def __len__(self) -> int:
        return len(self._fragments)

    def __getitem__(self, index: int) -> pl.DataFrame:
        return decode_fragments(self.read_fragments(index))

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _read_fragment(self, fragment: pl.DataFrame | tuple[int, int]) -> Fragment:
        if isinstance(fragment, pl.DataFrame):
            return fragment
        assert self._file
        with self._lock:
            self._file.seek(fragment[0])
            return self._file.read(fragment[1])


def compress_fragment(fragment: Fragment) -> bytes:
    """Return a fragment to send to another process. One that is already encoded is unchanged."""
    if isinstance(fragment, bytes):
        return fragment
    return fragment.rechunk().write_ipc(None, compression="lz4").getvalue()


def decode_fragments(fragments: list[Fragment]) -> pl.DataFrame:
    """Return the frame that has these fragments."""
    frames = [pl.read_ipc(each) if isinstance(each, bytes) else each for each in fragments]
    return pl.concat(frames, how="vertical_relaxed")
