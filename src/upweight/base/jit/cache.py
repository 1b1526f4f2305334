"""Checksummed files of compiled code, and the digest of the source that they depend on."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any
lazy import uuid

lazy from filelock import FileLock
lazy from platformdirs import user_cache_path

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_DIGEST_SIZE = hashlib.sha256().digest_size
_LOCK_TIMEOUT_SECONDS = 60


def get_cache_directories() -> Iterator[Path]:
    """Yield the directories that hold compiled kernels, in order of preference."""
    if directory := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(directory, "upweight")
    else:
        yield _PACKAGE_DIRECTORY / "__pycache__" / "kernels"
        yield user_cache_path("upweight")


def hash_source(function: Callable[..., Any]) -> bytes:
    """Return a digest of the file of `function` and of every module in the package.

    Helpers and constants are inlined from other files, so the function's own is not enough.
    """
    return _hash_package_source() + _hash_source_file(function.__code__.co_filename)


@cache
def _hash_source_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return hashlib.sha256(file.readall()).digest()


@cache
def _hash_package_source() -> bytes:
    digest = hashlib.sha256()
    for directory, subdirectories, names in os.walk(_PACKAGE_DIRECTORY):
        subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith(".py"):
                digest.update(_hash_source_file(directory + os.sep + name))
    return digest.digest()


class CacheEntry:
    """A file that holds a checksum and then a payload.

    The checksum also covers `name` and `source_digest`, so a stale, damaged or renamed file is a
    cache miss. If no directory is writable, nothing is stored.
    """

    def __init__(self, name: str, source_digest: bytes) -> None:
        self.name, self._source_digest = name, source_digest

    def read_or_create(self, create: Callable[[], bytes]) -> bytes:
        """Return the payload, or else store that of `create` while other processes wait."""
        if payload := self.read():
            return payload
        with ExitStack() as exit_stack:
            for path in self._get_paths(".lock"):
                with suppress(OSError, NotImplementedError):  # unwritable, timed out, or no `flock`
                    exit_stack.enter_context(FileLock(path, _LOCK_TIMEOUT_SECONDS))
                    break
            if not (payload := self.read()):
                self.write(payload := create())
        return payload

    def read(self) -> bytes | None:
        for path in self._get_paths(".bin"):
            with suppress(OSError):
                content = path.read_bytes()
                checksum, payload = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
                if checksum == self._compute_checksum(payload):
                    return payload
        return None

    def write(self, payload: bytes) -> None:
        for path in self._get_paths(".bin"):
            temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    temporary_path.write_bytes(self._compute_checksum(payload) + payload)
                    temporary_path.replace(path)
                finally:
                    temporary_path.unlink(missing_ok=True)
                return

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._source_digest + self.name.encode() + payload).digest()

    def _get_paths(self, suffix: str) -> Iterator[Path]:
        return (directory / (self.name + suffix) for directory in get_cache_directories())
