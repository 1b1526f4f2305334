"""Encode other libraries' models: LightGBM boosters as text, and estimators with skops."""

import io
import json
import warnings
import zipfile
from copy import deepcopy
from typing import Any

import numpy as np
import polars as pl
lazy import lightgbm
lazy import sklearn
lazy import skops.io

from upweight.base.errors import PerInterface, StorageError
from upweight.storage.estimator_validation import (
    VALIDATORS,
    iterate_components,
    validate_components,
)
from upweight.storage.registry import get_qualified_name

BOOSTER = "lightgbm.basic.Booster"
_TASKS = ("Classifier", "Regressor")
_METADATA_REQUESTS = {
    "sklearn.utils._metadata_requests.MetadataRequest",
    "sklearn.utils._metadata_requests.MethodMetadataRequest",
}
# Trusted in addition to skops' defaults: types that hold only data, or that are validated.
_TRUSTED_TYPES = {
    BOOSTER,
    *VALIDATORS,
    *_METADATA_REQUESTS,
    *(f"lightgbm.sklearn.LGBM{task}" for task in _TASKS),
    "xgboost.core.Booster",
    *(f"xgboost.sklearn.XGB{variant}{task}" for variant in ("", "RF") for task in _TASKS),
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.model_selection._split.KFold",
    "sklearn.compose._column_transformer.make_column_selector",
    # The dtypes that it selects.
    "builtins.object",
    *(f"numpy.{name}" for name in ("number", "integer", "floating", "object_", "datetime64")),
    "collections.OrderedDict",
    "collections.defaultdict",
    "numpy.dtype",
}


def is_external_model(value: object) -> bool:
    """Return whether `value` is a LightGBM booster or has scikit-learn's estimator interface."""
    return hasattr(type(value), "get_params") or get_qualified_name(type(value)) == BOOSTER


def decode_booster(data: bytes) -> Any:
    """Rebuild a booster from LightGBM's text format."""
    return lightgbm.Booster(model_str=data.decode())


def encode_estimator(estimator: Any) -> bytes:
    """Serialize an estimator. Raises StorageError if the result could not be loaded."""
    try:
        data: bytes = skops.io.dumps(_detach_metadata_requests(estimator))
        validate_components(skops.io.loads(data, trusted=skops.io.get_untrusted_types(data=data)))
    except Exception as error:
        raise StorageError(
            f"{type(estimator).__name__} cannot be saved without pickle: {str(error)[:200]!r}.",
            hint="Replace any lambda or nested class in it by one defined at a module's top level.",
        ) from error
    return data


def _detach_metadata_requests(estimator: Any) -> Any:
    """Return an equivalent estimator without the reference cycles of `set_fit_request`.

    skops cannot encode a cycle. A request's `owner` only appears in messages, and may be a name.
    """

    def find_requests(root: Any) -> list[Any]:
        components = (value for value, _ in iterate_components(root))
        return [c for c in components if get_qualified_name(type(c)) in _METADATA_REQUESTS]

    if not find_requests(estimator):
        return estimator
    estimator = deepcopy(estimator)
    for request in find_requests(estimator):
        if not isinstance(request.owner, str):
            request.owner = type(request.owner).__name__
    return estimator


def decode_estimator(data: bytes, trusted: list[Any], path: str) -> Any:
    """Rebuild an estimator.

    Parameters
    ----------
    data : bytes
        The output of `encode_estimator`.
    trusted : list of classes or functions
        Further types that it may contain.
    path : str
        The file to name in errors.

    Returns
    -------
    estimator

    Raises
    ------
    StorageError
        If it contains an untrusted type, or comes from an incompatible scikit-learn version.
    ValueError
        If it is malformed.
    """
    version_note = _describe_version_mismatch(data)
    required = skops.io.get_untrusted_types(data=data)
    if untrusted := sorted(set(required) - _TRUSTED_TYPES - set(map(get_qualified_name, trusted))):
        # A class that scikit-learn has removed or moved is no longer on skops' trusted list.
        raise make_untrusted_error(path, untrusted, version_note)
    try:
        estimator = skops.io.loads(data, trusted=required)
        validate_components(estimator)
        if version_note:
            _check_predict_attributes(estimator)
    except Exception as error:
        if not version_note:
            raise
        raise StorageError(
            f"{path!r} contains an estimator that cannot be rebuilt: {str(error)[:200]!r}.",
            version_note,
            path=path,
            hint="Install the scikit-learn version that saved it, or fit again.",
        ) from error
    return estimator


def _describe_version_mismatch(data: bytes) -> str:
    """Name both scikit-learn versions if the estimator was saved under another, or return ""."""
    versions: set[str] = set()

    def collect_version(node: dict[str, Any]) -> dict[str, Any]:
        if version := node.get("_sklearn_version"):
            versions.add(json.loads(version["content"]))
        return node

    with zipfile.ZipFile(io.BytesIO(data)) as members:
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.infolist()):
            raise ValueError("an estimator is compressed twice, which hides its size")
        json.loads(members.read("schema.json"), object_hook=collect_version)
    if not (versions := versions - {sklearn.__version__}):
        return ""
    return (
        f"It was saved with scikit-learn {min(versions)!a}, and the installed version is "
        f"{sklearn.__version__!r}."
    )


def _check_predict_attributes(estimator: Any) -> None:
    """Raise AttributeError if a fitted estimator lacks state that `predict` now reads."""
    if not (hasattr(estimator, "predict") and hasattr(estimator, "n_features_in_")):
        return
    row: Any = np.zeros((1, estimator.n_features_in_))
    if hasattr(estimator, "feature_names_in_"):
        row = pl.DataFrame(row, list(estimator.feature_names_in_))
    try:
        with warnings.catch_warnings(action="ignore"):
            estimator.predict(row)
    except AttributeError:
        raise
    except Exception:
        return  # A row of zeros need not be valid input.


def make_untrusted_error(path: str, names: list[str], note: str = "") -> StorageError:
    """Return the error for a file that contains the untrusted types `names`."""
    return StorageError(
        f"{path!r} contains {', '.join(map(ascii, names))}, which upweight does not trust by "
        "default.",
        note,
        path=path,
        hint=PerInterface(
            python="If you trust the file, import each and pass it: uw.load(path, trusted=[...]).",
            cli="If you trust the file, pass each one's full name to --trust.",
        ),
    )
