"""Open a path or stream, decompress it, detect its format and decode its text."""

import codecs
import gzip
import io
import mmap
import os
import re
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, cast

lazy from bs4 import UnicodeDammit

from upweight.base import limits
from upweight.base.errors import (
    Arg,
    LimitError,
    ParameterError,
    format_value,
    suggest_closest_match,
)
from upweight.readers.read_log import ReadLog

type SourceLike = str | os.PathLike[str] | IO[bytes] | IO[str]
type FileFormat = Literal["parquet", "excel", "json", "delimited"]

SAMPLE_BYTES = 1 << 16
_GZIP_BLOCK_BYTES = 1 << 24
_DECODED_BLOCK_BYTES = 1 << 16
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"')
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


@dataclass(frozen=True)
class Source:
    """A file on disk, which polars can memory-map, or bytes in memory."""

    data: Path | bytes
    suffix: str = ""

    def open(self) -> IO[bytes]:
        return self.data.open("rb") if isinstance(self.data, Path) else io.BytesIO(self.data)

    def read_bytes(self) -> bytes:
        return self.data.read_bytes() if isinstance(self.data, Path) else self.data

    def map_bytes(self) -> bytes:
        """Return the contents as a bytes-like object, without copying a file into memory."""
        if isinstance(self.data, bytes):
            return self.data
        with self.open() as file:
            return cast("bytes", mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def read_head(self) -> bytes:
        """Return the first `SAMPLE_BYTES` bytes, without a UTF-8 byte-order mark."""
        with self.open() as file:
            return file.read(SAMPLE_BYTES).removeprefix(codecs.BOM_UTF8)

    def read_tail(self) -> bytes:
        with self.open() as file:
            file.seek(max(file.seek(0, os.SEEK_END) - SAMPLE_BYTES, 0))
            return file.read()

    def detect_format(self) -> FileFormat:
        head = self.read_head()
        if head.startswith(b"PAR1") and self.suffix not in (".csv", ".tsv"):
            return "parquet"
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            return "excel"
        is_json = self.suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(head)
        return "json" if is_json else "delimited"


def get_source_name(source: SourceLike) -> str:
    """Return the name that messages use for `source`."""
    if isinstance(source, str | os.PathLike):
        return "standard input" if source == "-" else repr(os.fspath(source))[1:-1]
    if not isinstance(source, io.Reader):  # type: ignore[misc]
        raise ParameterError(
            f"Expected a path or an open file, but got {type(source).__name__}.", parameter="source"
        )
    return "the stream"


def open_source(source: SourceLike, log: ReadLog) -> Source:
    """Resolve a path, "-" or an open file to a decompressed, non-empty `Source`."""
    if isinstance(source, str | os.PathLike) and source != "-":
        path = Path(source).expanduser()
        if not path.exists():
            siblings = os.listdir(path.parent) if path.parent.is_dir() else []
            log.raise_file_error(
                "there is no such file.", hint=suggest_closest_match(path.name, siblings)
            )
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        # A pipe can be read only once.
        opened = Source(path if path.is_file() else path.read_bytes(), suffix)
    else:
        data = (sys.stdin.buffer if isinstance(source, str) else source).read()
        opened = Source(data.encode() if isinstance(data, str) else data)
    if opened.read_head().startswith(b"\x1f\x8b"):
        opened = Source(_decompress_gzip(opened, log), opened.suffix)
        log.add_note("gzip")
    if not opened.read_head().strip():
        log.raise_file_error("the file is empty.", hint="Save or export it again.")
    return opened


def _decompress_gzip(source: Source, log: ReadLog) -> bytes:
    output = io.BytesIO()
    try:
        with source.open() as compressed, gzip.open(compressed) as file:
            while block := file.read(_GZIP_BLOCK_BYTES):
                output.write(block)
                if output.tell() > limits.MAX_GZIP_BYTES:
                    raise LimitError(
                        f"{log.file_name}: it decompresses to more than "
                        f"{limits.MAX_GZIP_BYTES / 1e9:g} GB.",
                        hint="Decompress it first.",
                        path=log.file_name,
                    )
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        log.raise_file_error(
            f"the gzip file is truncated or corrupt ({error}).", hint="Copy it again."
        )
    return output.getvalue()


def _is_utf8(source: Source) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    with source.open() as file:
        try:
            while block := file.read(_DECODED_BLOCK_BYTES):
                decoder.decode(block)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return False
    return True


def convert_to_utf8(source: Source, encoding: str | None, log: ReadLog) -> Source:
    """Return `source` as UTF-8 text, decoded as `encoding` or, if that is None, as detected."""
    if encoding:
        try:
            text, source_encoding = source.read_bytes().decode(encoding), encoding
        except (LookupError, UnicodeError) as error:
            log.raise_file_error(
                f"it cannot be decoded as {format_value(encoding)}: {error}.",
                hint="Name another encoding, or save the file as UTF-8.",
            )
    elif _is_utf8(source):  # detection would decode the whole file into one string
        text, source_encoding = "", "utf-8"
    else:
        decoded = UnicodeDammit(source.map_bytes(), user_encodings=["utf-8", "cp1252", "latin-1"])
        text, source_encoding = cast("str", decoded.unicode_markup), str(decoded.original_encoding)
    if source_encoding != "utf-8":
        source = Source(text.encode(errors="replace"), source.suffix)
        log.add_note(f"{source_encoding} text")
    head = source.read_head()
    if len(_CONTROL_CHARACTER.findall(head)) > max(2, len(head) // 50):
        log.raise_file_error(
            "the file is binary, and is neither Excel nor Parquet.",
            "" if encoding else t"If it is text, pass its encoding: {Arg('encoding', 'utf-16')}.",
            hint="Export it as CSV.",
        )
    return source
