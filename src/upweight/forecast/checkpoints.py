"""Locate, load and run a Chronos checkpoint. This is the only module that reaches torch."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
lazy from chronos import BaseChronosPipeline, Chronos2Pipeline
lazy from huggingface_hub import snapshot_download
lazy from torch import from_numpy

from upweight.base.arrays import Floats
from upweight.base.errors import Arg, ParameterError, format_value
from upweight.base.stored import stored

DEFAULT_CHECKPOINT = "amazon/chronos-2"
_BATCH_SIZE = 100  # series and covariates that attend to each other, as Chronos-2 was evaluated
_FILE_PATTERNS = ["config.json", "*.safetensors"]
_HASH_PREFIX = "sha256:"


@stored
@dataclass(frozen=True)
class PretrainedCheckpoint:
    """A Hugging Face model and its commit, or a directory and the hash of its files."""

    name: str
    revision: str

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Download the model if necessary, and pin its revision.

        Raises
        ------
        ParameterError
            If the extra is not installed, or the model cannot be found or loaded.
        """
        _check_installed()
        if (directory := Path(name).expanduser()).is_dir():
            checkpoint = cls(str(directory.resolve()), _hash_files(directory))
        else:
            checkpoint = cls(name, _download_files(name, None).name)
        _load_pipeline(checkpoint)
        return checkpoint

    def predict_quantiles(self, contexts: list[Floats], future: Floats) -> tuple[Floats, Floats]:
        """Forecast some series. Only Chronos-2 reads covariates.

        Parameters
        ----------
        contexts : each series' (target + covariate, step) history, with NaN where it is missing.
        future : the (series, lead, covariate) values of the first covariates.

        Returns
        -------
        The model's probabilities, and the (series, lead, probability) quantiles.
        """
        pipeline, horizon = _load_pipeline(self), future.shape[1]
        # Centring keeps the variation of large values, since the model computes in float32.
        centers = np.array([np.nanmean(context[0]) for context in contexts])
        scales = np.array([np.nanstd(context[0]) for context in contexts])
        targets = [
            from_numpy(((context[0] - center) / (scale or 1)).astype(np.float32))
            for context, center, scale in zip(contexts, centers, scales, strict=True)
        ]
        if isinstance(pipeline, Chronos2Pipeline):
            inputs = [
                {
                    "target": target,
                    "past_covariates": _name_rows(context[1:]),
                    "future_covariates": _name_rows(known.T),
                }
                for target, context, known in zip(targets, contexts, future, strict=True)
            ]
            batches = pipeline.predict(inputs, horizon, _BATCH_SIZE, cross_learning=True)
        else:
            starts = range(0, len(targets), _BATCH_SIZE)
            batches = [pipeline.predict(targets[k : k + _BATCH_SIZE], horizon) for k in starts]
        quantiles = np.sort(np.concatenate([batch.numpy() for batch in batches]), axis=1)
        quantiles = centers[:, None, None] + scales[:, None, None] * quantiles.swapaxes(1, 2)
        return np.array(pipeline.quantiles), quantiles


def _name_rows(values: Floats) -> dict[str, Floats]:
    return {str(index): row.astype(np.float32) for index, row in enumerate(values)}


def _check_installed() -> None:
    if find_spec("chronos") is None:
        raise ParameterError(
            t"{Arg('model', 'pretrained')} needs the chronos-forecasting package.",
            parameter="model",
            hint='Install it with: pip install "upweight[pretrained]"',
        )


def _hash_files(directory: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _FILE_PATTERNS for path in directory.glob(pattern)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return _HASH_PREFIX + digest.hexdigest()


def _download_files(name: str, revision: str | None) -> Path:
    """Return the cached directory of a model, whose name is its commit."""
    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=_FILE_PATTERNS, max_workers=1)
        )
    except Exception as error:  # the hub client passes on its HTTP library's errors
        problem = "is not a directory, and could not be downloaded from Hugging Face"
        raise _make_load_error(name, problem, error) from error


@lru_cache(maxsize=1)
def _load_pipeline(checkpoint: PretrainedCheckpoint) -> Any:
    _check_installed()
    name, revision = checkpoint.name, checkpoint.revision
    if not revision.startswith(_HASH_PREFIX):
        directory = _download_files(name, revision)
    elif _hash_files(directory := Path(name)) != revision:
        raise ParameterError(
            f"The model in {format_value(name)} is missing, or has changed since the fit.",
            parameter="checkpoint",
            hint="Restore that directory, or fit again.",
        )
    try:
        pipeline = BaseChronosPipeline.from_pretrained(directory, trust_remote_code=False)
    except Exception as error:  # transformers and safetensors have no common error type
        raise _make_load_error(name, "could not be loaded as a Chronos model", error) from error
    if not hasattr(pipeline, "quantiles"):
        raise _make_load_error(name, "is not a Chronos-2 or Chronos-Bolt model", None)
    return pipeline


def _make_load_error(name: str, problem: str, error: Exception | None) -> ParameterError:
    return ParameterError(
        f"The pretrained model {format_value(name)} {problem}.",
        str(error or "").strip().partition("\n")[0],
        parameter="checkpoint",
        hint=t"Check the name and the connection. To work offline, run `hf download "
        t"{DEFAULT_CHECKPOINT} --local-dir chronos-2` on a connected machine, copy that directory, "
        t"and pass {Arg('checkpoint', 'chronos-2')}.",
    )
