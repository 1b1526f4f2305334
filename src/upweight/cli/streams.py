"""Standard streams that either write all of their text or raise an error."""

import io
import os
import sys
from collections.abc import Buffer

from upweight.base.errors import FileError


class _StandardOutput(io.FileIO):
    """Raises on the first failed write, and then discards writes, so that exiting can flush."""

    has_failed = False

    def write(self, data: Buffer, /) -> int:
        if self.has_failed:
            return memoryview(data).nbytes
        try:
            return os.write(self.fileno(), data)
        except OSError as error:
            self.has_failed = True
            if isinstance(error, BrokenPipeError):
                raise
            raise FileError(
                f"Cannot write to standard output: {error.strerror}. The output is incomplete.",
                hint="Redirect it to a writable file, on a disk with free space.",
            ) from error


def configure_streams() -> None:
    """Replace closed streams by the null device, and buffer a redirected standard output.

    Under `PYTHONUNBUFFERED`, Python's own stream drops the rest of a partial write, as on a full
    disk, without an error. A buffer repeats the write, which then fails.
    """
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            device = io.FileIO(os.open(os.devnull, os.O_WRONLY), "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(device, "utf-8"))
        getattr(sys, name).reconfigure(errors="backslashreplace")
    if not (stream := sys.stdout).isatty():
        buffer = io.BufferedWriter(_StandardOutput(stream.fileno(), "w", closefd=False))
        sys.stdout = io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True)
