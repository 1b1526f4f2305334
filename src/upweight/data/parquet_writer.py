"""Write predictions incrementally to a Parquet file, or to a directory of part files."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import BytesIO
from pathlib import Path
from typing import Final

import polars as pl
lazy import pyarrow.parquet as pq

from upweight.base.atomic_write import atomic_directory, atomic_write, open_synced
from upweight.base.errors import FileError

type OutputPath = str | os.PathLike[str] | None
_PART_COMPRESSION: Final = "lz4"


def is_directory_output(output: str | os.PathLike[str]) -> bool:
    """Return whether `output` names a directory of part files: it does if it has no suffix."""
    return not Path(output).suffix


def validate_output_path(output: OutputPath, data: object) -> None:
    """Raise `FileError` if `output` cannot be written, or is inside the input path `data`."""
    if output is None:
        return
    path, name = Path(output).expanduser().resolve(), repr(os.fspath(output))
    if Path(output).suffix not in ("", ".parquet"):
        raise FileError(
            f"Cannot write predictions to {name}: this output must be Parquet.",
            path=output,
            hint="Name a .parquet file, or a new directory without a suffix.",
        )
    if not path.parent.is_dir():
        raise FileError(
            f"Cannot write predictions to {name}: its parent directory does not exist.",
            path=output,
            hint="Create the directory first.",
        )
    if isinstance(data, str | os.PathLike) and path.is_relative_to(
        Path(data).expanduser().resolve()
    ):
        raise FileError(f"{name} is part of the input.", path=output, hint="Choose another path.")
    if is_directory_output(output) and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileError(f"{name} already exists.", path=output, hint="Name a new directory.")


@contextmanager
def open_parquet_writer(output: str | os.PathLike[str]) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Yield a function that appends a frame. The file appears atomically when the block ends."""
    with atomic_write(output) as file, ExitStack() as stack:
        writer: pq.ParquetWriter | None = None

        def append_frame(frame: pl.DataFrame) -> None:
            nonlocal writer
            table = frame.to_arrow()
            if writer is None:
                # Float values rarely repeat, so dictionary encoding them only costs time.
                names = [column.name for column in frame if not column.dtype.is_float()]
                writer = pq.ParquetWriter(file, table.schema, use_dictionary=names)
                stack.enter_context(writer)
            writer.write_table(table)

        yield append_frame


def encode_part(frame: pl.DataFrame) -> bytes:
    """Return the content of a part file, which another process can then write."""
    frame.write_parquet(content := BytesIO(), compression=_PART_COMPRESSION)
    return content.getvalue()


def write_part(directory: Path, index: int, frame: pl.DataFrame | bytes) -> None:
    """Write and fsync part file `index`. Idempotent, since Dask reruns a lost worker's tasks."""
    with open_synced(directory / f"part-{index:06}.parquet") as file:
        if isinstance(frame, bytes):
            file.write(frame)
        else:
            frame.write_parquet(file, compression=_PART_COMPRESSION)


def write_frames(output: str | os.PathLike[str], frames: Iterable[pl.DataFrame | bytes]) -> None:
    """Atomically write `frames` as one Parquet file, or as a directory with a part file each.

    For a directory, a frame may instead be the result of `encode_part`.
    """
    if is_directory_output(output):
        with atomic_directory(output) as directory:
            for index, frame in enumerate(frames):
                write_part(directory, index, frame)
    else:
        with open_parquet_writer(output) as append_frame:
            for frame in frames:
                assert isinstance(frame, pl.DataFrame)
                append_frame(frame)
