"""Learn how fast to forget: recency-weighted models, judged by walk-forward test."""

# Imports are lazy, so that `upweight --help` loads neither polars nor numba.
from upweight.base.version import __version__ as __version__
lazy from upweight import datasets, plots, sklearn, splits, steps
lazy from upweight.base.errors import (
    ColumnError,
    DataError,
    EstimatorError,
    FileError,
    LimitError,
    ParameterError,
    StorageError,
    UpweightError,
    UpweightWarning,
    WorkerError,
)
lazy from upweight.decay import Exponential, LinearDecay, PowerDecay, Window, weights
lazy from upweight.evaluation.backtest import backtest
lazy from upweight.evaluation.decisions import Decisions
lazy from upweight.evaluation.drift.result import detect_drift
lazy from upweight.evaluation.holdout import evaluate
lazy from upweight.evaluation.result import Result
lazy from upweight.evaluation.tuning import tune_decay
lazy from upweight.forecast.forecaster import Forecaster
lazy from upweight.readers import read
lazy from upweight.storage import load
lazy from upweight.tracking.covariance import covariance
lazy from upweight.tracking.slopes import slopes
lazy from upweight.workflow.fit import Fit
lazy from upweight.workflow.workflow import Workflow

__all__ = [
    "ColumnError",
    "DataError",
    "Decisions",
    "EstimatorError",
    "Exponential",
    "FileError",
    "Fit",
    "Forecaster",
    "LimitError",
    "LinearDecay",
    "ParameterError",
    "PowerDecay",
    "Result",
    "StorageError",
    "UpweightError",
    "UpweightWarning",
    "Window",
    "WorkerError",
    "Workflow",
    "backtest",
    "covariance",
    "datasets",
    "detect_drift",
    "evaluate",
    "load",
    "plots",
    "read",
    "sklearn",
    "slopes",
    "splits",
    "steps",
    "tune_decay",
    "weights",
]
