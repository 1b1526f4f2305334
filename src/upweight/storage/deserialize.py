"""Decode an archive to neutral records, with shared references resolved."""

import math
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from upweight.storage import columns, estimators
from upweight.storage.archive import Archive
from upweight.storage.records import Document, Record, UserRecord
from upweight.storage.serialize import is_supported_dtype

CACHE_LINE_BYTES = 64


def allocate_aligned(byte_count: int) -> Any:
    """Return a byte array that starts on a cache line, as SIMD kernels prefer."""
    buffer = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count]


def _decode_datetime(text: str, zone: str | None) -> datetime:
    timestamp = datetime.fromisoformat(text)
    return timestamp.astimezone(ZoneInfo(zone)) if zone else timestamp


def _decode_array_dtype(node: Any) -> np.dtype[Any]:
    if isinstance(node, dict):
        formats = [(_decode_array_dtype(base), tuple(shape)) for base, shape in node["formats"]]
        node = node | {"formats": formats}
    dtype: np.dtype[Any] = np.dtype(node)
    return dtype


# Each function takes the decoded content of a node with that tag.
_VALUE_DECODERS: dict[str, Callable[[Any], Any]] = {
    "bytes": bytes.fromhex,
    "column": lambda content: columns.decode_column(*content),
    "date": date.fromisoformat,
    "datetime": lambda content: _decode_datetime(*content),
    "decimal": Decimal,
    "dict": dict,
    "float": float,
    "frame": pl.DataFrame,
    "frozendict": frozendict,
    "frozenset": frozenset,
    "range": lambda content: range(*content),
    "scalar": lambda array: array[()],
    "set": set,
    "time": time.fromisoformat,
    "timedelta": lambda content: timedelta(*content),
    "tuple": tuple,
    "type": lambda content: columns.decode_dtype(*content),
}


def decode_document(archive: Archive, trusted: list[Any], rows: Archive | None = None) -> Document:
    """Decode `archive`, and restore the private fields from its `rows` file, if there is one.

    `trusted` lists the types that its estimators may additionally contain.
    """
    references: list[Any] = []
    decoder = _Decoder(archive, trusted, references)
    document = Document("", **{k: decoder.decode(archive.content[k]) for k in ("fit", "extra")})
    if rows:
        decoder = _Decoder(rows, trusted, references)
        for number, nodes in rows.content["fields"]:
            references[number].fields |= {name: decoder.decode(nodes[name]) for name in nodes}
    return document


class _Decoder:
    def __init__(self, archive: Archive, trusted: list[Any], references: list[Any]) -> None:
        self._archive, self._trusted, self._references = archive, trusted, references
        self._used_parts: set[int] = set()

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [item if type(item) is str else self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        if tag in _VALUE_DECODERS:
            return _VALUE_DECODERS[tag](self.decode(content))
        if tag == "same":
            return self._references[content]
        value = self._decode_shared(tag, content)
        self._references.append(value)
        return value

    def _decode_shared(self, tag: str, content: Any) -> Any:
        archive = self._archive
        match tag:
            case "array":
                return self._decode_array(*content)
            case "objects":
                return np.fromiter(self.decode(content[1]), object).reshape(content[0])
            case "booster":
                return estimators.decode_booster(archive.read_part(self._claim_part(content)))
            case "estimator":
                data = archive.read_part(self._claim_part(content))
                return estimators.decode_estimator(data, self._trusted, archive.path)
            case "object" | "own":
                name, nodes = content
                values = {field: self.decode(node) for field, node in nodes.items()}
                return (Record if tag == "object" else UserRecord)(name, **values)
        raise archive.make_unknown_content_error(f"a value tagged {tag!a}")

    def _claim_part(self, part: int) -> int:
        """Allow one read per part, so that the file size limit also bounds memory."""
        if type(part) is not int or part in self._used_parts:
            raise ValueError(f"part {part} is used twice")
        self._used_parts.add(part)
        return part

    def _decode_array(self, part: int, dtype_node: Any, shape: list[int], order: Any) -> Any:
        dtype = _decode_array_dtype(dtype_node)
        byte_count = self._archive.get_part_size(self._claim_part(part))
        if not is_supported_dtype(dtype) or math.prod(shape) * dtype.itemsize != byte_count:
            raise ValueError(f"part {part} is not an array of {dtype} with shape {shape}")
        buffer = allocate_aligned(byte_count)
        self._archive.read_part_into(part, buffer.data)
        array = buffer.view(dtype).astype(dtype.newbyteorder("="), copy=False)
        return array.reshape(shape, order=order)
