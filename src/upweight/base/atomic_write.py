"""Atomic, durable replacement of files and directories, and a lock for read-modify-write."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal
lazy import shutil

lazy from filelock import FileLock

from upweight.base.errors import FileError

_temporary_paths: set[Path] = set()


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block ends without an error.

    A symbolic link is followed. A replaced file keeps its mode, and its owner and group as far as
    the process may assign them. A device or a named pipe is written to directly.

    Raises
    ------
    FileError
        If the operating system refuses the write. An existing file is left unchanged.
    """
    destination = Path(path).expanduser()
    with translate_write_errors(path):
        if destination.exists() and not destination.is_file():
            with destination.open("wb") as device:
                yield device
            return
        destination = Path(os.path.realpath(destination))
        with _replace_on_success(destination) as temporary, open_synced(temporary, "xb") as file:
            if destination.exists():
                _copy_access_rights(destination, temporary)
            yield file


@contextmanager
def atomic_write_private(path: Path, owner_source: Path) -> Iterator[BinaryIO]:
    """As `atomic_write`, for a file with mode 0600 that never follows a symbolic link.

    It gets the owner of `owner_source`, if that exists and the process may assign it.
    """
    with translate_write_errors(path), _replace_on_success(path) as temporary:
        temporary.touch(0o600, exist_ok=False)
        if os.name == "posix":
            with suppress(OSError):
                os.chown(temporary, owner_source.stat().st_uid, -1)
        with open_synced(temporary) as file:
            yield file


@contextmanager
def atomic_directory(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Create a temporary directory that is renamed to `path` when the block ends without an error.

    Raises
    ------
    FileError
        If the operating system refuses the write, or `path` is a directory that is not empty.
    """
    destination = Path(path).expanduser().resolve()
    with translate_write_errors(path), _replace_on_success(destination) as temporary:
        temporary.mkdir()
        if destination.exists():
            _copy_access_rights(destination, temporary)
        yield temporary
        _sync_directory(temporary)


@contextmanager
def open_synced(path: Path, mode: Literal["wb", "xb"] = "wb") -> Iterator[BinaryIO]:
    """Open a binary file for writing, and fsync it when the block ends without an error."""
    with path.open(mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def lock_path(
    path: str | os.PathLike[str], purpose: str = "lock", *, keep_file: bool = True
) -> Iterator[None]:
    """Wait for an exclusive inter-process lock on `path`, and hold it while the block runs.

    The lock is on the sibling file `.<name>.<purpose>`, because `atomic_write` replaces the inode
    of `path`. The operating system releases it if the process dies.
    """
    destination = Path(os.path.realpath(Path(path).expanduser()))
    # Every user who may replace the file must be able to open its lock.
    lock = FileLock(destination.with_name(f".{destination.name[:60]}.{purpose}"), mode=0o666)
    with translate_write_errors(path):
        destination.parent.stat()  # or acquiring would create a missing directory
        lock.acquire()
    try:
        yield
    finally:
        if not keep_file:
            _remove_path(Path(lock.lock_file))  # a waiting process then locks a new file
        lock.release()


def remove_temporary_paths() -> None:
    """Delete unfinished outputs, in a process that is about to exit without unwinding."""
    for path in list(_temporary_paths):
        _remove_path(path)


@contextmanager
def _replace_on_success(destination: Path) -> Iterator[Path]:
    temporary = destination.with_name(f".{destination.name[:40]}.{os.urandom(6).hex()}.tmp")
    _temporary_paths.add(temporary)
    try:
        yield temporary
        temporary.replace(destination)
        _sync_directory(destination.parent)
    finally:
        _remove_path(temporary)
        _temporary_paths.discard(temporary)


def _copy_access_rights(source: Path, destination: Path) -> None:
    if os.name == "posix":
        status = source.stat()
        # Only root may change the owner, but any member of a group may assign that group.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(destination, owner, group)
    shutil.copymode(source, destination)


def _sync_directory(directory: Path) -> None:
    """Make a rename durable. Windows and some network file systems cannot fsync a directory."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_path(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def translate_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FileError(
            f"Cannot write {os.fspath(path)!r}: {error.strerror or error}.",
            path=path,
            hint="Choose a path in a directory that exists, is writable and has free space.",
        ) from error
