"""Replace the rows of one timestamp by a few rows with the same weighted moments.

A model with `Capabilities.uses_second_moments_only` learns from a timestamp only through sums of
at most quadratic functions of the target and features. Rows with the same weight sum, mean and
scatter matrix give the same sums, and d columns need only d + 1 such rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints, find_run_offsets
from upweight.base.errors import format_value
from upweight.data.encoder import NumericFeature
from upweight.data.frames import get_column_kind, to_float_array
from upweight.data.target import Target
from upweight.numerics.accumulators.exponential import ExponentialAccumulator, Moments
from upweight.numerics.simd import VECTOR_WIDTH
from upweight.pipeline.dataset import SortedTable, TrainingChunk, TrainingRows
from upweight.pipeline.spec import WorkflowSpec
from upweight.screening.cells import Cells
from upweight.steps.base import get_valid_mask
from upweight.steps.recipe import Recipe

_FREQUENCY_QUANTUM = 2.0**-20  # frequencies are multiples of this, so that their sums are exact
_FREQUENCY_OFFSET = 2.0**-33
_NEGLIGIBLE_WEIGHT = 1e-30
_MIN_REMOVED_FRACTION = 2 / 3  # below this, compression costs more than it saves
_MIN_RELATIVE_RANGE = 1e-5


def compress_chunk(
    spec: WorkflowSpec, recipe: Recipe, target: Target, table: SortedTable, through: float = np.inf
) -> TrainingChunk:
    """Return the training rows of `table`, compressed up to the tick `through`."""
    chunk = TrainingChunk.from_table(recipe, target, table)
    rows = compress_rows(chunk.rows, spec, recipe.features, through)
    removed_row_count = len(chunk.rows) - len(rows)
    return replace(chunk, rows=rows, is_compressed=True, removed_row_count=removed_row_count)


def get_compression_unsupported_reason(
    spec: WorkflowSpec, recipe: Recipe, sample: pl.DataFrame
) -> str | None:
    """Return why rows like `sample` should not be compressed, or None. It needs no history."""
    if spec.importance and recipe.affine_steps:
        return "Normalize, PCA and DropConstant ignore the importance weights that the model uses"
    schema_frame = recipe.transform(sample.clear()).frame
    numeric, keys = _partition_columns(spec, schema_frame, recipe.features)
    for name in [spec.target, *numeric]:
        if name in sample and _has_narrow_range(sample[name]):
            return f"{format_value(name)} is so far from zero that compression would lose precision"
    key, compressed_size = pl.struct(name for name in keys if name in sample), len(numeric) + 2
    complete_rows = sample.filter(_get_complete_mask(sample, recipe.base_features))
    block_sizes = complete_rows.select(key.unique_counts())[:, 0]
    removed_count = (block_sizes.filter(block_sizes > 2 * compressed_size) - compressed_size).sum()
    if removed_count < _MIN_REMOVED_FRACTION * sample.height:
        return "too few rows share a time, a group and categories to be compressed"
    return None


def compress_rows(
    rows: TrainingRows, spec: WorkflowSpec, features: Sequence[str], through: float = np.inf
) -> TrainingRows:
    """Compress each block of rows that share a time, categories and, if modelled, a group.

    Parameters
    ----------
    rows
        Training rows. Those with a missing feature are kept, as their imputed value is unknown.
    spec, features
        The workflow, and the feature columns of `rows`.
    through
        Rows after this tick are kept.

    Returns
    -------
    TrainingRows
        In time order, with only the key and feature columns.
    """
    frame = rows.frame.select(list(dict.fromkeys([*spec.roles.key_columns, *features])))
    rows, group = rows.with_frame(frame), spec.roles.group
    numeric, keys = _partition_columns(spec, frame, features)
    if any(map(_has_narrow_range, [pl.Series(rows.y), *frame.select(numeric)])):
        return rows
    is_eligible = _get_complete_mask(frame, features) & (rows.ticks <= through)
    if not set(group) <= set(keys):  # the learner must still see each group's first and last time
        is_endpoint = pl.struct(group).is_first_distinct() | pl.struct(group).is_last_distinct()
        is_eligible &= ~frame.select(is_endpoint).to_numpy()[:, 0]

    if spec.decay == "auto":
        is_eligible &= ~_find_dominant_rows(rows, group, features)

    row_indices, block_ids = np.flatnonzero(is_eligible), rows.ticks
    if keys[1:]:
        block_ids = frame.select(pl.struct(keys).rank("dense"))[:, 0].to_numpy()
        row_indices = row_indices[np.argsort(block_ids[row_indices], kind="stable")]
    block_sizes = np.diff(find_run_offsets(block_ids[row_indices]))
    is_large = block_sizes > 2 * (len(numeric) + 2)
    if not is_large.any():
        return rows
    row_indices = row_indices[is_large.repeat(block_sizes)]
    offsets = np.append(0, np.cumsum(block_sizes[is_large]))
    is_kept = np.ones(len(rows), dtype=bool)
    is_kept[row_indices] = False
    synthetic = _synthesize_rows(rows, numeric, row_indices, offsets, spec.importance is not None)
    combined = TrainingRows.concatenate([rows[np.flatnonzero(is_kept)], synthetic])
    return combined[np.argsort(combined.ticks, kind="stable")]


def _partition_columns(
    spec: WorkflowSpec, frame: pl.DataFrame, features: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the numeric features that vary in a block, and the block's keys, time first."""
    roles = spec.roles
    candidates = [name for name in features if name not in roles.key_columns]
    numeric = [name for name in candidates if get_column_kind(frame[name]) == "numbers"]
    group = roles.group if spec.per_group or spec.decay == "auto" else ()
    return numeric, [n for n in dict.fromkeys([spec.time, *features, *group]) if n not in numeric]


def _find_dominant_rows(rows: TrainingRows, group: Sequence[str], features: Sequence[str]) -> Bools:
    """Mark the rows that the outlier screen may test one by one."""
    frame, offsets = rows.frame, find_run_offsets(rows.ticks)
    partitions = [Cells.from_times(offsets)]
    if group:
        ranks = frame.select(pl.struct(group).rank("dense").cast(pl.Int64))[:, 0]
        partitions.append(Cells.from_groups(offsets, ranks.to_numpy(writable=True)))
    kinds = {name: get_column_kind(frame[name]) for name in features}
    numeric = (NumericFeature(name, kind) for name, kind in kinds.items() if kind != "text")
    is_dominant, weights = np.zeros(len(rows), dtype=bool), rows.get_weights()
    for values in chain([rows.y], (each.read_values(frame[each.name]) for each in numeric)):
        for cells in partitions:
            cells.mark_dominant_rows(values, *weights, is_dominant)
    return is_dominant


def _has_narrow_range(column: pl.Series) -> bool:
    """Return whether rounding a synthetic value would be significant against the range."""
    values = to_float_array(column.gather_every(len(column) // 1000 + 1))
    values = values[np.isfinite(values)]
    return bool(len(values) and 0 < np.ptp(values) < _MIN_RELATIVE_RANGE * np.abs(values).max())


def _get_complete_mask(frame: pl.DataFrame, features: Sequence[str]) -> Bools:
    is_complete = np.ones(frame.height, dtype=bool)
    for name in features:
        is_complete &= get_valid_mask(frame[name])
    return is_complete


def _synthesize_rows(
    rows: TrainingRows, numeric: list[str], row_indices: Ints, offsets: Ints, has_importance: bool
) -> TrainingRows:
    """Return, for each block of `row_indices`, the fewest rows with its weighted moments."""
    starts, block_sizes = offsets[:-1], np.diff(offsets)
    block_indices, y = np.arange(len(starts)), rows.y[row_indices]
    weight, frequency = (values[row_indices] for values in rows.get_weights())
    x = np.empty((len(row_indices), len(numeric)), order="F")
    for index, name in enumerate(numeric):
        to_float_array(rows.frame[name]).take(row_indices, out=x[:, index], mode="clip")
    moments = ExponentialAccumulator(np.zeros((1, VECTOR_WIDTH))).update_moments(
        (x, y, weight, block_indices.repeat(block_sizes)),
        (offsets, np.zeros(len(starts))),
        (offsets[1:].copy(), block_indices, np.zeros_like(block_indices)),
    )
    frequency_sums = effective_sizes = np.add.reduceat(frequency, starts)
    if has_importance:
        fractions = weight / moments.weight_sum.repeat(block_sizes)
        kish_sizes = 1 / np.add.reduceat(fractions**2 / frequency, starts)
        effective_sizes = _quantize(np.minimum(kish_sizes, frequency_sums - 1))
    y_range = np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)
    frequencies = _allocate_frequencies(moments, effective_sizes, *y_range)
    weights = frequencies * (moments.weight_sum / effective_sizes)[:, None]
    points = _compute_simplex_points(moments, weights)
    if has_importance:
        # Imputation uses means that ignore importance. One row of negligible weight restores them.
        sums = np.add.reduceat(np.column_stack([y, x]) * frequency[:, None], starts)
        remainder = (frequency_sums - effective_sizes)[:, None]
        correction = (sums - effective_sizes[:, None] * moments.mean) / remainder
        correction[:, 0] = moments.mean[:, 0]
        points = np.hstack([points, correction[:, None]])
        frequencies = np.hstack([frequencies, remainder])
        weights = np.column_stack([weights, _NEGLIGIBLE_WEIGHT * moments.weight_sum])
    # The outlier screen recognizes a surrogate row by its fractional frequency.
    frequencies[:, 1:] += _FREQUENCY_OFFSET
    frequencies[:, 0] -= _FREQUENCY_OFFSET * (frequencies.shape[1] - 1)
    key_rows = row_indices[starts].repeat(frequencies.shape[1])
    points = points.reshape(frequencies.size, -1)
    columns = [pl.Series(name, points[:, 1 + index]) for index, name in enumerate(numeric)]
    return TrainingRows(
        rows.frame[key_rows].with_columns(columns),
        rows.ticks[key_rows],
        points[:, 0].copy(),
        weights.ravel(),
        frequencies.ravel(),
    )


def _allocate_frequencies(moments: Moments, totals: Floats, min_y: Floats, max_y: Floats) -> Floats:
    """Split `totals` as (blocks, d + 1), so that every synthetic label is in [min_y, max_y]."""
    variance, mean = moments.scatter[:, 0, 0] / moments.weight_sum, moments.mean[:, 0]
    with np.errstate(invalid="ignore"):
        min_fraction = variance / (variance + (max_y - mean) ** 2)
        max_fraction = 1 - variance / (variance + (mean - min_y) ** 2)
    first_fraction = np.nan_to_num((min_fraction + max_fraction) / 2, nan=0.5)
    dimension, quantum = moments.mean.shape[1], _FREQUENCY_QUANTUM
    remainder = _quantize((1 - first_fraction) * totals).clip(dimension * quantum, totals - quantum)
    equal_parts = (remainder[:, None] / quantum + np.arange(dimension)) // dimension * quantum
    return np.column_stack([totals - remainder, equal_parts])


def _quantize(frequencies: Floats) -> Floats:
    return np.asarray(np.rint(frequencies / _FREQUENCY_QUANTUM) * _FREQUENCY_QUANTUM)


def _compute_simplex_points(moments: Moments, weights: Floats) -> Floats:
    """Return (blocks, d + 1, d): simplex vertices times a square root of the scatter matrix.

    The root is triangular, so the first vertex has one label and all others share a lower one.
    """
    scale = np.sqrt(np.diagonal(moments.scatter, axis1=1, axis2=2))
    divisor = np.where(scale > 0, scale, 1)
    values, vectors = np.linalg.eigh(moments.scatter / divisor[:, :, None] / divisor[:, None, :])
    root = np.asarray(np.linalg.qr(vectors.mT * np.sqrt(values.clip(0))[:, :, None], mode="r"))
    root *= np.copysign(scale[:, None, :], root[:, :1, :1])
    # Weighted Helmert contrasts: axis j contrasts vertex j with those after it.
    suffix_sums = np.cumsum(weights[:, ::-1], axis=1)[:, ::-1]
    shape = weights.shape[1], weights.shape[1] - 1
    ratio = np.sqrt(suffix_sums[:, 1:] / weights[:, :-1])[:, None, :]
    vertices = np.eye(*shape) * ratio - np.tri(*shape, k=-1) / ratio
    vertices /= np.sqrt(suffix_sums[:, None, :-1])
    return np.asarray(moments.mean[:, None, :] + vertices @ root)
