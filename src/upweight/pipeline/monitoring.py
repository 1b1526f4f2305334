"""The tables of `Fit.check_rows` and `Fit.get_live_scores`.

# Unusual values

`check_rows` returns a row per unusual value, with its `row`, `column`, `value` and `reason`.

A value is unusual in these cases:

- **A numeric input, after 30 values**: Above `x(3) + ((x(3) - x(-3)) / 2 + 4 * (x(3) - x(8))) *
  (1 + 50 / n)`, or below its mirror image. `x(k)` is the `k`-th largest of `n` training values, and
  `x(-k)` the `k`-th smallest.
- **A missing number**: The column had none in 100 rows or more.
- **A category**: It is new, and the column had at least 100 rows per level.
- **A numeric label, if `new` has one**: Over twice as far from the prediction as the bound of its
  99.8% interval, plus 2 for Poisson counts.

Ranges cover all groups together. The fit stores the extremes rounded outward to 11 bits.

`upweight predict` and `update` print a warning per unusual column. With `--json`, `update` lists
the values under `"unusual"`, and so does each row of `predict` if there are any. With `--strict`,
both exit with status 3, and `update` saves nothing. Forecasters and files that are read in chunks
are not checked.

# Live scores

Each row was predicted at the shortest lead before the fit learned from it. `recent` weights those
errors with a half-life of 20 timestamps, and `history` weights them equally. Numbers get `rmse`,
`mae`, `bias` (prediction less label) and `coverage_85`, the coverage of the 85% interval. Classes
get `log_loss` and `accuracy`; trees and estimators have those only under `decay="auto"`. The errors
omit a fit's first rows, and [outliers][upweight.screening]. `upweight update` prints this table, or
`"live_scores"` with `--json`.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats
from upweight.data.categories import UNSEEN_CODE
from upweight.data.frames import to_float_array
from upweight.pipeline.fit_state import FitState
from upweight.pipeline.learner import Learner
lazy from upweight.conformal.quantiles import QuantileCalibrator
lazy from upweight.conformal.signed_residuals import MONITORED_LEVEL

LABEL_PROBABILITIES = (0.001, 0.999)
_MIN_ROW_COUNT = 30
_MIN_ROWS_PER_LEVEL = 100  # with fewer, new levels are routine
_SCHEMA = pl.Schema({"row": pl.Int64, "column": pl.String, "value": pl.String, "reason": pl.String})

type Finding = tuple[pl.Series, Bools, str | list[str]]  # a column, its unusual rows, the reason


def find_unusual_inputs(fit: FitState, frame: pl.DataFrame) -> Iterator[Finding]:
    """Yield the values far outside their history, and unprecedented nulls and categories."""
    if ranges := fit.input_ranges:
        usual, limits = ranges.compute_limits()
        for index, name in enumerate(ranges.names):
            values, (low, high) = to_float_array(column := frame.get_column(name)), usual[:, index]
            history = f"its history, {format_number(low)} to {format_number(high)}"
            yield column, values < limits[0, index], f"far below {history}"
            yield column, values > limits[1, index], f"far above {history}"
            if not ranges.missing_counts[index] and ranges.row_count >= _MIN_ROWS_PER_LEVEL:
                yield column, np.isnan(values), "missing for the first time"
    encoder, inputs = fit.learner.encoder, set(fit.recipe.input_columns)
    for feature in encoder.categorical_features:
        is_stable = encoder.row_count >= _MIN_ROWS_PER_LEVEL * len(feature.categories)
        if is_stable and feature.name in inputs and not feature.opponent:
            is_new = feature.encode_categories(frame)[0] == UNSEEN_CODE
            yield frame[feature.name], is_new, "a new category"


def find_unusual_labels(
    fit: FitState, labels: pl.Series, prediction: Floats, lower: Floats, upper: Floats
) -> Iterator[Finding]:
    """Yield the labels over twice as far from `prediction` as the bound on their side."""
    target, values = (
        fit.learner.target,
        np.array([to_float_array(labels), prediction, lower, upper]),
    )
    if fit.training_row_count < _MIN_ROW_COUNT:
        return
    with np.errstate(divide="ignore", invalid="ignore"):
        y, center, low, high = np.log(values) if target.is_log else values
    # The bounds of rare counts may both be zero, and those of an exact fit differ by rounding.
    margin = 1e-9 * np.abs(center) + 2.0 * (target.family.name == "poisson")
    for side, is_far in (
        ("below", y < low - np.abs(center - low) - margin),
        ("above", y > high + np.abs(high - center) + margin),
    ):
        reasons = [
            f"far {side} its 99.8% interval, {format_number(a)} to {format_number(b)}"
            for a, b in zip(lower[is_far], upper[is_far], strict=True)
        ]
        yield labels, is_far, reasons


def build_finding_table(findings: list[Finding]) -> pl.DataFrame:
    """Return one row per unusual value, in row order."""
    tables = [
        pl.DataFrame(
            {
                "row": np.flatnonzero(is_unusual),
                "column": column.name,
                "value": column.filter(is_unusual).cast(pl.String),
                "reason": reason,
            }
        )
        for column, is_unusual, reason in findings
        if is_unusual.any()
    ]
    return pl.concat(tables).sort("row", maintain_order=True) if tables else _SCHEMA.to_frame()


def build_live_score_table(learner: Learner) -> pl.DataFrame:
    """Return the table of `Fit.get_live_scores`, for a learner that defers no residuals."""
    scores = learner.live_scores.compute_scores(learner.target) if learner.live_scores else {}
    if isinstance(learner.calibrator, QuantileCalibrator):
        scores[f"coverage_{100 * MONITORED_LEVEL:.0f}"] = learner.calibrator.compute_coverage()
    recent, history = np.reshape(list(scores.values()), (-1, 2)).T
    metrics = pl.Series(list(scores), dtype=pl.String)
    return pl.DataFrame({"metric": metrics, "recent": recent, "history": history}, nan_to_null=True)


def format_number(value: float) -> str:
    """Format `value` with four significant digits."""
    return f"{float(f'{value:.4g}') + 0:,.12g}"
