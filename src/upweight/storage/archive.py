"""The container: a zip of one JSON document and numbered binary parts, with a SHA-256 checksum.

A saved fit is a zip whose comment, and so the file's last 64 bytes, is the hexadecimal SHA-256 of
all the bytes before. Its first member is `upweight.json`. The others are `parts/0`, `parts/1` and
so on.

The document has the keys `format`, `release`, `fit`, `extra` and `rows`. `format` is the format
number, currently 2, and `release` is the version that wrote the file.

`extra` holds whatever `upweight.storage.save(fit, path, extra={...})` was given, and
`upweight.storage.load_with_extra(path)` returns it beside the fit. The command line keeps there how
it read the training file.

`rows` is the checksum of the rows file, or null. That file is the same kind of zip, uncompressed.
Its `fields` lists `[number, {field: value}]`: the values that replace fields of the object with
that `same` number. Its own values continue the numbering.

In `fit` and `extra`, JSON's nulls, Booleans, numbers, strings and lists stand for themselves. Any
other value is an object with one key:

- **`object`**: `[name, {field: value}]`, with the name of a class declared `@stored`. Every saved
  field must be present.
- **`own`**: The same, for a class that the caller must pass.
- **`array`**: `[part, NumPy type, shape, "C" or "F"]`. The part is the raw little-endian values. A
  structured type is an object with the keys that `numpy.dtype` takes.
- **`objects`**: `[shape, values]`, for a NumPy array of Python objects.
- **`booster`, `estimator`**: A part in LightGBM's text format, or in skops' format.
- **`same`**: The number of an earlier value of the kinds above, counted from 0 as each ends.
- **`frame`**: A list of columns.
- **`column`**: `[name, type, values, the rows that are null]`.
- **`type`**: A polars type's name, then its arguments.
- **`dict`, `frozendict`**: A list of `[key, value]`.
- **`tuple`, `set`, `frozenset`**: A list.
- **`scalar`**: A NumPy number, as an `array` with no axes.
- **`float`, `decimal`, `bytes`, `date`, `time`**: Text: `"nan"`, `"1.10"`, hexadecimal, ISO 8601.
- **`datetime`, `timedelta`, `range`**: `[ISO 8601, zone]`, `[days, seconds, microseconds]`,
  `[start, stop, step]`.
"""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from upweight.base import limits
from upweight.base.errors import (
    FileError,
    LimitError,
    PerInterface,
    StorageError,
    UpweightError,
    format_value,
)
from upweight.base.progress import track_progress
from upweight.base.version import __version__

# Increment when a stored class first changes after a release, and add a migration.
FORMAT = 2

_DOCUMENT_NAME = "upweight.json"
_FIRST_NAME_OFFSET = 30  # of the first member's name in a zip file
CHECKSUM_BYTES = 64
_CHUNK_BYTES = 1 << 20
_CORRUPT_FILE_HINT = "Copy it again from where it was saved, or fit again."
_WRONG_FILE_HINT = PerInterface(
    python="Name a file that fit.save(path) wrote.", cli="Name a file that --save wrote."
)


@dataclass(frozen=True)
class Archive:
    """An open file whose checksum, format number and size are valid."""

    path: str
    content: dict[str, Any]
    members: zipfile.ZipFile

    @property
    def checksum(self) -> str:
        """The hexadecimal SHA-256 that ends the file."""
        return self.members.comment.decode()

    def get_part_size(self, part: int) -> int:
        """Return a part's uncompressed size in bytes."""
        return self.members.getinfo(f"parts/{part}").file_size

    def read_part_into(self, part: int, buffer: memoryview) -> None:
        """Fill `buffer`, which has the part's size, without an intermediate copy."""
        with self.members.open(f"parts/{part}") as member:
            for start in range(0, len(buffer), _CHUNK_BYTES):
                buffer[start : start + _CHUNK_BYTES] = member.read(_CHUNK_BYTES)

    def read_part(self, part: int) -> bytes:
        """Return a part's bytes."""
        return _read_member(self.members, f"parts/{part}")

    def make_unknown_content_error(self, description: str) -> Exception:
        """Unknown content implies a newer release, unless the file has an older format."""
        if self.content["format"] < FORMAT:
            return ValueError(f"no migration handles {description}")
        return StorageError(
            f"{self.path!r} needs a newer release of upweight: it contains {description}.",
            f"It was saved by release {format_value(self.content.get('release'))}, and this is "
            f"{__version__!r}.",
            path=self.path,
            hint="Upgrade upweight, or fit again with this release.",
        )


def build_archive(
    content: dict[str, Any], parts: list[bytes | memoryview], *, is_compressed: bool = True
) -> memoryview:
    """Return the file's bytes. Raises LimitError if it would be too large to load."""
    document = json.dumps({"format": FORMAT, "release": __version__} | content, allow_nan=False)
    _check_size_limits("This fit", len(document), sum(map(len, parts)))
    members: dict[str, bytes | memoryview] = {_DOCUMENT_NAME: document.encode()}
    members |= {f"parts/{index}": part for index, part in enumerate(parts)}
    buffer, method = io.BytesIO(), zipfile.ZIP_DEFLATED if is_compressed else zipfile.ZIP_STORED
    with zipfile.ZipFile(buffer, "w") as archive, track_progress("Saving", len(members)) as advance:
        archive.comment = bytes(CHECKSUM_BYTES)
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method, compresslevel=1)
            advance(1)
    data = buffer.getbuffer()
    data[-CHECKSUM_BYTES:] = hashlib.sha256(data[:-CHECKSUM_BYTES]).hexdigest().encode()
    return data


@contextmanager
def open_archive(path: str) -> Iterator[Archive]:
    """Open and verify a saved fit. Any exception in the block becomes an UpweightError."""
    try:
        with Path(path).expanduser().open("rb") as file, track_progress("Loading", None):
            _verify_checksum(file, path)
            with zipfile.ZipFile(file) as members:
                document_bytes = members.getinfo(_DOCUMENT_NAME).file_size
                total_bytes = sum(member.file_size for member in members.infolist())
                _check_size_limits(repr(path), document_bytes, total_bytes - document_bytes)
                archive = Archive(path, json.loads(_read_member(members, _DOCUMENT_NAME)), members)
                if (file_format := archive.content["format"]) > FORMAT:
                    raise archive.make_unknown_content_error(f"data in format {file_format}")
                yield archive
    except UpweightError, MemoryError:
        raise
    except OSError as error:
        raise FileError(
            f"Cannot read {path!r}: {error.strerror or error}.", path=path, hint=_WRONG_FILE_HINT
        ) from error
    except ModuleNotFoundError as error:
        raise StorageError(
            f"{path!r} needs the package {format_value(error.name)}, which is not installed.",
            path=path,
            hint="Install it, or fit again without it.",
        ) from error
    except Exception as error:
        raise StorageError(
            f"{path!r} is not a valid saved fit: {str(error)[:300]!r}.",
            path=path,
            hint=_CORRUPT_FILE_HINT,
        ) from error


def has_signature(file: BinaryIO) -> bool:
    """Read the header, and return whether it is that of an archive, possibly truncated."""
    header = file.read(_FIRST_NAME_OFFSET + len(_DOCUMENT_NAME))
    signature, first_name = header[:2], header[_FIRST_NAME_OFFSET:]
    return b"PK".startswith(signature) and _DOCUMENT_NAME.encode().startswith(first_name)


def _verify_checksum(file: BinaryIO, path: str) -> None:
    """Check the file's signature and every byte, before anything is parsed."""
    if not has_signature(file):
        raise StorageError(
            f"{path!r} is not a saved fit, or its header has been altered.",
            PerInterface(python="Read a table with uw.read(path). A pickle is never loaded."),
            path=path,
            hint=_WRONG_FILE_HINT,
        )
    file_bytes = file.seek(0, io.SEEK_END)
    _check_size_limits(repr(path), 0, file_bytes)
    file.seek(0)
    digest, body_bytes = hashlib.sha256(), file_bytes - CHECKSUM_BYTES
    for start in range(0, body_bytes, _CHUNK_BYTES):
        digest.update(file.read(min(_CHUNK_BYTES, body_bytes - start)))
    if file.read(CHECKSUM_BYTES) != digest.hexdigest().encode():
        raise StorageError(
            f"{path!r} has been truncated or altered: its {file_bytes:,} bytes do not match its "
            "checksum.",
            path=path,
            hint=_CORRUPT_FILE_HINT,
        )


def _check_size_limits(subject: str, document_bytes: int, part_bytes: int) -> None:
    for qualifier, size, limit in (
        ("", document_bytes + part_bytes, limits.MAX_SAVED_FIT_BYTES),
        (" of names and text", document_bytes, limits.MAX_SAVED_TEXT_BYTES),
    ):
        if size > limit:
            raise LimitError(
                f"{subject} unpacks to {size / 1e6:,.0f} MB{qualifier}, and the limit for a saved "
                f"fit is {limit / 1e6:,.0f} MB.",
                hint="Use fewer features, or fit and save subsets of the groups separately.",
            )


def _read_member(members: zipfile.ZipFile, name: str) -> bytes:
    # An unbounded read would decompress the whole stream, regardless of the declared size.
    with members.open(name) as member:
        return member.read(members.getinfo(name).file_size)
