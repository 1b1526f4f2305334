"""Write and open a fit file together with its owner-only rows file.

Whatever a fit keeps of its training rows goes to a second file beside it, `<path>.rows`, which
only its owner can read. Trees, estimators, windows, classifiers, forecasters, panels with [late
groups][upweight.pipeline.open_rows] and experts that read recent labels all have one. **Move both
files to continue a model; send the fit file alone to share one.**

The fit file names the checksum of its rows file. `load` warns of a rows file that is unreadable,
damaged or from another save, and ignores it. A save writes the rows under a staging name that
contains that checksum, replaces the fit file, and then renames the rows. A load tries both names,
so a kill at any point leaves the earlier pair or the new one. It may also leave hidden files that
start with the fit's name. The next save removes those that hold rows, and you can delete one that
ends in `.tmp`.

Without its rows file, as from release 0.1, a fit still predicts and updates:

- **Trees, estimators; a GLM with a `Window`, `LinearDecay` or `PowerDecay`**: It stays as trained
  until updates have added half its effective sample size, and then trains on those rows. Trees and
  estimators say so in `summary()`.
- **The blend under `"auto"`**: It predicts without the trees that read lags. All trees are trained
  again once updates have added half the rows of their last training, and `summary()` says how many
  are missing.
- **Least squares with a `Window` or `LinearDecay`**: The saved moments expire evenly over one
  window, after which the fit is exact again.
- **Any other GLM**: It continues by online steps alone.
- **Forecasters, and experts that read recent labels**: Smoothed values or the base model stand in
  for the labels until updates replace them, so predictions differ a little.
- **Late rows for timestamps before the load**: They are merged without a replay.

`coefficients()` of a loaded fit has standard errors from running sums. A choice such as
`errors="HC3"` needs a fresh fit.
"""

import glob
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from upweight.base.atomic_write import (
    atomic_write,
    atomic_write_private,
    lock_path,
    translate_write_errors,
)
from upweight.base.errors import FileError, LimitError, StorageError, warn
from upweight.storage.archive import (
    CHECKSUM_BYTES,
    Archive,
    build_archive,
    has_signature,
    open_archive,
)

_STAGING_DIGITS = 16


def get_rows_path(path: str | os.PathLike[str]) -> Path:
    """Return the rows file of the fit file `path`. It is beside the target of a symbolic link."""
    return Path(os.path.realpath(Path(path).expanduser()) + ".rows")


def write_file_pair(
    path: str,
    content: dict[str, Any],
    parts: list[bytes | memoryview],
    private_fields: list[Any],
    private_parts: list[bytes | memoryview],
) -> None:
    """Replace both files. Without `private_fields`, remove the rows file of the earlier fit.

    Raises
    ------
    FileError, LimitError
        If a file cannot be written, or the fit file would be too large to load.
    """
    destination, rows_path = Path(path).expanduser(), get_rows_path(path)
    rows = checksum = None
    with translate_write_errors(path):
        is_device = destination.exists() and not destination.is_file()
        has_old_rows = not is_device and os.path.lexists(rows_path)
    if private_fields and not is_device:
        with suppress(LimitError):
            rows = build_archive({"fields": private_fields}, private_parts, is_compressed=False)
            checksum = bytes(rows[-CHECKSUM_BYTES:]).decode()
    data = build_archive(content | {"rows": checksum}, parts)
    with ExitStack() as stack:
        if checksum or has_old_rows:
            stack.enter_context(lock_path(path, "save-lock", keep_file=False))
            _check_replaceable(rows_path)
        staging_path = _get_staging_path(rows_path, checksum or "")
        was_staged = bool(rows) and os.path.lexists(staging_path)  # by a killed save of these rows
        if rows:
            with atomic_write_private(staging_path, destination) as file:
                file.write(rows)
        try:
            with atomic_write(path) as file:
                file.write(data)
        except FileError:
            if rows and not was_staged:
                staging_path.unlink(missing_ok=True)
            raise
        if checksum or has_old_rows:
            with translate_write_errors(rows_path):
                staging_path.replace(rows_path) if rows else rows_path.unlink(missing_ok=True)
                _remove_staged_files(rows_path)
    if private_fields and not (is_device or rows):
        warn(
            f"The training rows exceed the size limit, so {path!r} was saved without them. After "
            "loading, the fit collects the rows of later updates instead."
        )


@contextmanager
def open_file_pair(path: str) -> Iterator[tuple[Archive, Archive | None]]:
    """Open a fit file, and the rows file that it names, if that is present.

    Warns
    -----
    UpweightWarning
        If a rows file is present, but is unreadable, damaged or from another save.
    """
    rows_path, previous_checksum = get_rows_path(path), None
    while True:
        with open_archive(path) as archive, ExitStack() as stack:
            checksum, rows = archive.content.get("rows"), None
            # In this order, a concurrent rename cannot hide the file from both attempts.
            for candidate in (
                (_get_staging_path(rows_path, checksum), rows_path) if checksum else ()
            ):
                with suppress(FileError, StorageError):
                    opened = stack.enter_context(open_archive(str(candidate)))
                    rows = opened if opened.checksum == checksum else rows
            if checksum and not rows and os.path.lexists(rows_path):
                if archive.checksum != previous_checksum:  # a concurrent save may have ended
                    previous_checksum = archive.checksum
                    continue
                warning = (
                    f"{str(rows_path)!r} is unreadable, damaged or from another save, so the fit "
                    "was loaded without its training rows. Restore that file before an update."
                )
            else:
                warning = None
            yield archive, rows
        if warning:
            warn(warning)
        return


def _get_staging_path(rows_path: Path, checksum: str) -> Path:
    return rows_path.with_name(f".{rows_path.name}.{checksum[:_STAGING_DIGITS]}")


def _remove_staged_files(rows_path: Path) -> None:
    """Remove the rows that killed saves left. The caller holds the lock."""
    pattern = f".{glob.escape(rows_path.name)}.{'[0-9a-f]' * _STAGING_DIGITS}"
    for staged in rows_path.parent.glob(pattern):
        staged.unlink(missing_ok=True)


def _check_replaceable(rows_path: Path) -> None:
    """Raise `FileError` if the name of the rows file is taken by a file of another kind."""
    with (
        translate_write_errors(rows_path),
        suppress(FileNotFoundError),
        rows_path.open("rb") as file,
    ):
        if not has_signature(file):
            raise FileError(
                f"{str(rows_path)!r} is not a rows file, and saving this fit would replace it.",
                path=rows_path,
                hint="Rename or delete it, or save the fit under another name.",
            )
