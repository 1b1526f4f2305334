"""Save and load fits.

# Custom steps and estimators

Loading runs no code from the file. It builds only upweight's own classes, LightGBM's and XGBoost's
models, scikit-learn's trees and SciPy's splines (after checking their indices), the requests of
`set_fit_request`, and the types that skops trusts, which cover most of the rest of scikit-learn.
Anything else is refused by name until you pass its class in `trusted`: a step or function of your
own, another library's estimator, or a part such as the `KDTree` of a nearest-neighbour model.

On the command line, `predict` and `update` take `--trust module.ClassName`.

The file keeps a step's fields and not its code. Fields may hold numbers, text, dates, lists,
tuples, sets, dicts, NumPy arrays, polars frames, scikit-learn estimators, or dataclasses of those.
Anything else, such as a lambda, is refused when you save. A field that you add to your class later
takes its default.

scikit-learn warns if an estimator was saved under another of its versions. In that case `load` also
predicts one row of zeros, to detect missing state. If the installed version cannot rebuild the
estimator, the error names both versions: install the earlier one, or fit again.

# Invalid files

`load` rejects a file that:

- is truncated or modified, by its checksum, before anything is parsed;
- comes from a newer release, by its format number, or a class or field that this release lacks;
- has an array of the wrong shape or type, by each class's `check_shapes`, before any compiled code
  reads it;
- unpacks to more than the [limits][upweight.base.limits], by its directory, before anything is
  unpacked. `save` rejects such a fit too.

The checksum shows damage. It is not a signature: whoever can rewrite a file can recompute it. A
forged file can give any predictions. The values inside its arrays are not checked, and compiled
code uses some as indices, so it can also crash or corrupt the process that uses it. Load fits only
from sources that you trust.
"""

from collections.abc import Iterable
from os import PathLike, fspath
from typing import Any

from upweight.base.errors import ParameterError
from upweight.storage.build import ObjectBuilder
from upweight.storage.deserialize import decode_document
from upweight.storage.file_pair import open_file_pair, write_file_pair
from upweight.storage.migrations import migrate_document
from upweight.storage.registry import is_fit
from upweight.storage.serialize import Serializer
from upweight.storage.shapes import validate_shapes


def save(fit: Any, path: str | PathLike[str], extra: dict[str, Any] | None = None) -> None:
    """Write a fit to a file atomically, and any rows that it keeps to `<path>.rows`.

    Parameters
    ----------
    fit : Fit or ForecastFit
    path : str or path
    extra : dict, optional
        Values to store with the fit. `load_with_extra` returns them.

    Raises
    ------
    StorageError
        If a value cannot be saved without pickle.
    FileError, LimitError
        If the file cannot be written, or would exceed the size limit.
    """
    path = _validate_path(path)
    if not is_fit(fit):
        raise ParameterError(
            f"Only a fit can be saved, and this is a {type(fit).__name__}.",
            parameter="fit",
            hint="Save what `.fit(data)` returns.",
        )
    serializer = Serializer()
    content = {
        "fit": serializer.encode(fit, "fit"),
        "extra": serializer.encode(extra or {}, "extra"),
    }
    parts, private_fields = serializer.parts, serializer.encode_withheld()
    write_file_pair(path, content, parts, private_fields, serializer.parts)


def load(path: str | PathLike[str], *, trusted: Iterable[type] = ()) -> Any:
    """Read a fit that `fit.save(path)` wrote, in this or an earlier release.

    No code in the file is executed. `<path>.rows` is read too, if it was saved with this file.

    Parameters
    ----------
    path : str or path
    trusted : list of classes or functions
        User-defined steps and estimator components that the file may contain.

    Returns
    -------
    Fit or ForecastFit

    Raises
    ------
    StorageError
        If the file is corrupt, comes from a newer release, contains an untrusted type, or
        contains an estimator that the installed scikit-learn cannot rebuild.
    FileError, LimitError
        If the file cannot be read, or exceeds the size limit.
    """
    return load_with_extra(path, trusted=trusted)[0]


def load_with_extra(
    path: str | PathLike[str], *, trusted: Iterable[type] = ()
) -> tuple[Any, dict[str, Any]]:
    """Return the fit and the `extra` that was saved with it. See `load`."""
    types = list(trusted) if isinstance(trusted, list | tuple | set | frozenset) else [trusted]
    for value in types:
        if not hasattr(value, "__qualname__"):
            raise ParameterError(
                parameter="trusted",
                value=value,
                expected="a class or a function",
                hint="Import the class, and pass it instead of its name.",
            )
    with open_file_pair(_validate_path(path)) as (archive, rows):
        document = decode_document(archive, types, rows)
        migrate_document(document, archive.content["format"])
        fit, extra = ObjectBuilder(archive, types).build([document["fit"], document["extra"]])
        if not is_fit(fit) or not isinstance(extra, dict):
            raise ValueError("its root object is not a fit")
        validate_shapes(fit, {})
    return fit, extra


def _validate_path(path: object) -> str:
    if not isinstance(path, str | PathLike):
        raise ParameterError(
            parameter="path", value=path, expected='a file path, such as "sales.fit"'
        )
    return str(fspath(path))
