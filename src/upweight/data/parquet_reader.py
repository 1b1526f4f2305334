"""Scan a Parquet file, or a directory of them, as one lazy table."""

import base64
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.dataset as pa_dataset
lazy import pyarrow.parquet as pa_parquet

from upweight.base.errors import (
    FileError,
    PerInterface,
    UpweightError,
    format_count,
    format_list,
    format_value,
    warn,
)
from upweight.data.frames import Frame
from upweight.data.pandas_metadata import PandasMetadata, is_row_index
from upweight.data.utc_offsets import get_equivalent_zone, parse_utc_offset

READ_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)

# Marker, checksum and summary files, which hold no rows.
_BOOKKEEPING_NAME = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|\..*\.crc|\.DS_Store"
)
# In a serialized Arrow schema: a time zone string of length 6, such as "+05:30".
_FRACTIONAL_HOUR_ZONE = re.compile(rb"\x06\0\0\0[-+]\d\d:(?!00)\d\d")


@dataclass(frozen=True)
class _ParquetFile:
    """One file, and what its footer says about how to scan it."""

    source: Path | bytes
    pandas_metadata: PandasMetadata
    has_fractional_hour_zone: bool  # polars panics on such a schema

    @classmethod
    def from_source(cls, source: Path | bytes) -> Self:
        metadata = pl.read_parquet_metadata(source)
        arrow_schema = base64.b64decode(metadata.get("ARROW:schema", ""))
        return cls(
            source,
            PandasMetadata.from_json(metadata.get("pandas")),
            bool(_FRACTIONAL_HOUR_ZONE.search(arrow_schema)),
        )

    def scan(self, hive_partitioning: bool = False) -> pl.LazyFrame:
        """Scan the stored columns, without applying the pandas metadata."""
        source = self.source
        if not self.has_fractional_hour_zone:
            return pl.scan_parquet(source, glob=False, hive_partitioning=hive_partitioning)
        if isinstance(source, bytes):
            dataset = pa_dataset.dataset(pa_parquet.read_table(io.BytesIO(source)))
            return pl.DataFrame(dataset.to_table().cast(_rename_zones(dataset.schema))).lazy()
        options = {"format": "parquet", "partitioning": "hive" if hive_partitioning else None}
        schema = _rename_zones(pa_dataset.dataset([source], **options).schema)
        return pl.scan_pyarrow_dataset(pa_dataset.dataset([source], schema=schema, **options))


def _rename_zones(schema: pa.Schema) -> pa.Schema:
    """Replace each fixed UTC offset with the equivalent named zone."""
    for index, field in enumerate(schema):
        if pa.types.is_timestamp(field.type) and (offset := parse_utc_offset(field.type.tz or "")):
            dtype = pa.timestamp(field.type.unit, get_equivalent_zone(offset))
            schema = schema.set(index, field.with_type(dtype))
    return schema


def scan_parquet_file(source: Path | bytes) -> pl.LazyFrame:
    """Scan one Parquet file, and apply its pandas metadata."""
    file = _ParquetFile.from_source(source)
    return file.pandas_metadata.apply(file.scan())


def scan_parquet_source(data: Frame) -> Frame:
    """Scan the path of a Parquet file or of a directory of them. Return other data unchanged.

    Parameters
    ----------
    data
        A path or a frame. Subdirectories named `key=value` add a column.

    Returns
    -------
    Frame
        A LazyFrame for a path, and otherwise `data`.

    Raises
    ------
    FileError
        If there is no Parquet file, if one is corrupt, or if their schemas conflict.
    """
    if not isinstance(data, str | os.PathLike):
        return data
    root = Path(data).expanduser().absolute()
    with translate_read_errors(repr(os.fspath(data))):
        paths = _list_parquet_files(root, os.fspath(data))
    files, schema = _read_footers(paths)
    is_hive = any("=" in part for part in paths[0].relative_to(root).parts[:-1])
    metadata = files[0].pandas_metadata
    with translate_read_errors():
        if metadata.range_indexes or any(
            file.has_fractional_hour_zone or file.pandas_metadata != metadata for file in files
        ):
            tables = [file.pandas_metadata.apply(file.scan(is_hive)) for file in files]
            table = pl.concat(tables, how="diagonal_relaxed")
        else:
            casts = pl.ScanCastOptions(integer_cast=["upcast", "allow-float"], float_cast="upcast")
            table = metadata.apply(
                pl.scan_parquet(
                    paths,
                    glob=False,
                    hive_partitioning=is_hive,
                    schema=schema,
                    extra_columns="ignore",  # pandas' row indexes
                    cast_options=casts,
                )
            )
        table.collect_schema()
    return table


@contextmanager
def translate_read_errors(subject: str = "The table") -> Iterator[None]:
    """Re-raise the I/O errors of polars as `FileError`."""
    try:
        yield
    except UpweightError:
        raise
    except READ_ERRORS as error:
        raise FileError(
            f"{subject} cannot be read: {str(error).partition(os.linesep)[0]}",
            hint="Every file must be complete, and any workers must find it under the same path.",
        ) from error


def _list_parquet_files(root: Path, name: str) -> list[Path]:
    """List the Parquet files at or below `root`, and warn about every other file."""
    if not root.is_dir():
        if root.is_file() and _is_parquet_file(root):
            return [root]
        raise FileError(
            f"Expected a polars or pandas frame, or Parquet files, but got {name!r}.",
            hint=PerInterface(
                python="Read other files with uw.read(path), or pass a LazyFrame such as "
                "pl.scan_csv(path)."
            ),
            path=name,
        )

    def raise_error(error: OSError) -> None:
        raise error

    paths, skipped = [], []
    for directory, _, file_names in root.walk(on_error=raise_error):
        for path in (directory / file_name for file_name in file_names):
            relative = path.relative_to(root)
            # By convention, writers give unfinished files and their own logs such names.
            is_hidden = any(part[0] in "._" for part in relative.parts)
            if not is_hidden and path.is_file() and _is_parquet_file(path):
                paths.append(path)
            elif not _BOOKKEEPING_NAME.fullmatch(path.name):
                skipped.append(relative.as_posix())
    rule = "Files that are not Parquet, names that start with . or _, and linked directories"
    if not paths:
        raise FileError(
            f"The directory {name!r} has no Parquet files.", hint=f"{rule} are skipped.", path=name
        )
    if skipped:
        warn(
            f"Skipped {format_count(len(skipped), 'file')} in {name!r}: "
            f"{format_list(sorted(skipped), max_count=3)}. {rule} are not read."
        )
    return sorted(paths)


def _is_parquet_file(path: Path) -> bool:
    if path.suffix.lower() == ".parquet":
        return True
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _read_footers(paths: list[Path]) -> tuple[list[_ParquetFile], pl.Schema]:
    """Return the files, and their common schema, in which each numeric dtype is the widest."""
    files, common = [], pl.DataFrame()
    for path in paths:
        with translate_read_errors(repr(str(path))):
            files.append(_ParquetFile.from_source(path))
            stored = files[-1].scan().collect_schema()
        schema = {name: dtype for name, dtype in stored.items() if not is_row_index(name, dtype)}
        if not common.width:
            common = pl.DataFrame(schema=schema)
        if not schema or schema == dict(common.schema):
            continue
        if unshared := sorted(set(schema) ^ set(common.columns)):
            raise FileError(
                f"{str(path)!r} and the files before it do not both have {format_list(unshared)}.",
                "Write them with the same columns.",
                hint=PerInterface(python="pl.scan_parquet can also insert or ignore columns."),
                path=path,
            )
        for name, dtype in common.schema.items():
            dtypes = {dtype, schema[name]} - {pl.Null()}
            if len(dtypes) > 1 and not all(candidate.is_numeric() for candidate in dtypes):
                raise FileError(
                    f"{format_value(name)} is {schema[name]} in {str(path)!r}, but {dtype} in the "
                    "files before it.",
                    hint="Write them with the same dtype.",
                    column=name,
                    path=path,
                )
        common = pl.concat([common, pl.DataFrame(schema=schema)], how="diagonal_relaxed")
    return files, common.schema
