"""Find the rows whose group or category level has few labels, for `conformal.rare_levels`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple, Self

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, pad_array
from upweight.base.stored import ShapeChecker, stored
from upweight.conformal.leads import WARM_UP_ROW_COUNT
from upweight.conformal.rare_levels import RareLevelQueries
from upweight.data.categories import CategoricalFeature
from upweight.data.encoder import FeatureEncoder
from upweight.numerics.running_totals import sum_earlier_rows
from upweight.online.base import BatchOutput, OnlineModel, QueryBatch, TrainingBatch
from upweight.pipeline.model_factory import has_random_effects
from upweight.pipeline.spec import WorkflowSpec

_MAX_RARE_COUNT = 8  # of labels; more would widen an interval by under 6%
_NEW_SUBSTITUTION_COUNT, _RARE_SUBSTITUTION_COUNT = 32, 8
_MIN_ESTIMATOR_LABEL_COUNT = 20  # a typical minimum leaf size
_MIN_SPARE_LABEL_COUNT = 0.1  # for a group's own model with no more labels than coefficients


class FeatureLevels(NamedTuple):
    """The levels of one feature or of the group, from which counts within a batch follow."""

    previous_counts: Floats  # (levels, 1), before the batch
    row_codes: Ints  # (code columns, rows)
    frequency: Floats  # (rows,)

    def count_labels(self, codes: Ints, available: Ints, split: int = 0) -> Floats:
        """Return the label counts of `codes` (code columns, requests) after `available` rows.

        `available` ascends before `split`, and again from there.
        """
        width, counts = len(codes), self.previous_counts
        label_counts = sum_earlier_rows(
            counts.copy() if len(self.frequency) else counts,
            self.row_codes.T.flatten(),
            self.frequency.repeat(width)[:, None],
            codes.T.flatten(),
            (width * available).repeat(width),
            width * split,
        )
        # Compressed rows have fractional frequencies, whose sums have rounding error.
        return label_counts.reshape(-1, width).T.round(6)


class QueryLevels(NamedTuple):
    """The levels of one feature or of the group, at each query's origin."""

    feature: FeatureLevels
    label_counts: Floats  # (code columns, queries); infinite unless the level is rare
    level_counts: Ints  # (queries,)
    min_counts: Floats  # (queries,): a level with as many labels can substitute for a rare one


@stored
@dataclass
class LevelCounts:
    """The label count of each level: one array per categorical feature, then one for the group.

    A level is rare below 8 labels and below half the mean count, since the residuals reflect that.
    """

    has_groups: bool  # whether predictions depend on the group
    per_group: bool = False  # if so, a group's labels are counted per coefficient
    is_shrunk: bool = True  # if not, only labels beyond the group's coefficient count are counted
    min_label_count: int = 0  # if positive, the model may ignore a level with fewer labels
    counts: list[Floats] = field(default_factory=list)  # each of shape (levels, 1)

    @classmethod
    def from_spec(cls, spec: WorkflowSpec, has_categories: bool) -> Self | None:
        """Return empty counts, or None if no prediction depends on a group or a category."""
        is_learned = spec.decay == "auto"
        has_groups = bool(spec.group) and (is_learned or spec.per_group)
        if not (has_groups or has_categories):
            return None
        is_linear = spec.model in ("linear", "convex")
        min_count = 0 if is_linear or has_random_effects(spec) else _MIN_ESTIMATOR_LABEL_COUNT
        return cls(has_groups, spec.per_group, is_learned, min_count)

    @classmethod
    def from_known_levels(cls, encoder: FeatureEncoder, group_count: int) -> Self:
        """Return counts under which only unseen levels are rare, for a fit that has no counts."""
        sizes = [*(len(each.categories) for each in encoder.categorical_features), group_count]
        return cls(True, counts=[np.full((size, 1), float(_MAX_RARE_COUNT)) for size in sizes])

    def create_empty_copy(self) -> Self:
        return replace(self, counts=[])

    def check_shapes(self, shapes: ShapeChecker) -> None:
        for counts in self.counts:
            shapes.expect(counts, counts.size, 1)

    def process_batch(
        self, batch: TrainingBatch, queries: QueryBatch
    ) -> tuple[Bools, list[QueryLevels]]:
        """Count the rows of `batch`, and find the rare levels among them and among `queries`.

        Parameters
        ----------
        batch, queries
            As given to the model.

        Returns
        -------
        is_rare : (rows,)
            Whether a row has a rare level, so that its residual must not calibrate other rows.
            False until 20 rows have repeated a level.
        levels
            One per categorical feature and then the group, or none if no query has a rare level.
        """
        offsets, row_count = batch.times.row_offsets, len(batch)
        starts = batch.times.repeat_per_row(offsets[:-1])
        available = np.append(starts, queries.available_row_count)
        is_rare_row, levels = np.zeros(row_count, dtype=bool), []
        for index, codes in enumerate(self._iterate_codes(batch, queries)):
            feature, level_counts, totals = self._add_rows(index, codes[:, :row_count], batch)
            level_counts, totals = level_counts[available], totals[available].round(6)
            label_counts = feature.count_labels(codes, available, row_count)
            half_means = totals / np.maximum(2 * level_counts, 1)
            is_rare = label_counts < half_means
            if self.min_label_count:
                label_counts = np.where(label_counts < self.min_label_count, 0.0, np.inf)
            elif self.per_group and index == len(_get_features(batch)):
                times = np.maximum(np.searchsorted(offsets, available) - 1, 0)
                sizes = 1 + np.append(batch.column_counts, batch.x.shape[1])[times]
                spare_counts = np.maximum(label_counts - sizes, 0) + _MIN_SPARE_LABEL_COUNT
                label_counts = np.minimum(label_counts, np.inf if self.is_shrunk else spare_counts)
                label_counts /= sizes
            is_rare &= label_counts < _MAX_RARE_COUNT
            has_repeats = totals - level_counts >= WARM_UP_ROW_COUNT
            is_rare_row |= (is_rare.any(axis=0) & has_repeats)[:row_count]
            min_counts = np.minimum(half_means, self.min_label_count or _MAX_RARE_COUNT)
            if not self.per_group:  # new levels that arrive together describe each other
                own_counts = label_counts.min(axis=0)
                min_counts = np.where(
                    own_counts > 0, np.minimum(min_counts, own_counts), min_counts
                )
            arrays: tuple[Any, ...] = (
                np.where(is_rare, label_counts, np.inf),
                level_counts,
                min_counts,
            )
            levels.append(QueryLevels(feature, *(array[..., row_count:] for array in arrays)))
        has_rare_query = any(np.isfinite(each.label_counts).any() for each in levels)
        return is_rare_row, levels if has_rare_query else []

    def _add_rows(
        self, index: int, codes: Ints, batch: TrainingBatch
    ) -> tuple[FeatureLevels, Ints, Floats]:
        """Count one feature's `codes`. Also return its level and label totals before each row."""
        counts = self.counts[index] if index < len(self.counts) else np.zeros((0, 1))
        level_counts = np.maximum.accumulate(np.append(len(counts), codes.max(axis=0) + 1))
        totals = np.cumsum(np.append(counts.sum(), len(codes) * batch.frequency))
        counts = pad_array(counts, level_counts[-1], 1)
        if len(batch):
            added = np.bincount(codes.ravel(), np.tile(batch.frequency, len(codes)), len(counts))
            self.counts[index : index + 1] = [counts + added[:, None]]
        return FeatureLevels(counts, codes, batch.frequency), level_counts, totals

    def _iterate_codes(self, batch: TrainingBatch, queries: QueryBatch) -> Iterator[Ints]:
        """Yield each feature's codes, of shape (code columns, rows + queries)."""
        columns = map(np.concatenate, zip(batch.codes, queries.codes, strict=True))
        for feature in _get_features(batch):
            yield np.array([next(columns) for _ in feature.signs])
        if self.has_groups:
            yield np.append(batch.group, queries.group)[None]


def _get_features(batch: TrainingBatch) -> list[CategoricalFeature]:
    assert batch.encoder is not None
    return batch.encoder.categorical_features


def process_with_substitutions(
    model: OnlineModel, batch: TrainingBatch, queries: QueryBatch, levels: list[QueryLevels]
) -> tuple[BatchOutput, RareLevelQueries]:
    """Run `model`, and also predict each rare query with other levels in place of its rarest.

    Parameters
    ----------
    model, batch, queries
        As for `OnlineModel.process_batch`. `queries` must not request terms.
    levels
        From `LevelCounts.process_batch`.

    Returns
    -------
    The output for `queries`, and the additional predictions.
    """
    min_counts = np.vstack([each.label_counts for each in levels]).min(axis=0)
    is_rarest = [np.isfinite(min_counts) & (each.label_counts == min_counts) for each in levels]
    level_counts = [
        mask.any(0) * each.level_counts for mask, each in zip(is_rarest, levels, strict=True)
    ]
    limits = np.where(min_counts > 0, _RARE_SUBSTITUTION_COUNT, _NEW_SUBSTITUTION_COUNT)
    sizes = np.minimum(np.max(level_counts, axis=0), limits)
    # Each query is followed by its copies, which keeps the origins in order.
    sources, originals = np.arange(len(queries)).repeat(1 + sizes), np.cumsum(1 + sizes) - 1 - sizes
    copies = np.delete(np.arange(len(sources)), originals)
    owners = sources[copies]
    expanded = replace(
        queries.select_rows(sources),
        scoring=queries.scoring and queries.scoring[sources],
        include_undecayed=queries.include_undecayed,
    )
    if expanded.scoring:
        expanded.scoring.frequency[copies] = 0

    ranks, is_usable = copies - originals[owners], np.ones(len(copies), dtype=bool)
    columns, x = iter([*expanded.codes, expanded.group]), expanded.x[copies]
    for each, mask, feature in zip_longest(levels, is_rarest, _get_features(batch)):
        targets, is_replaced = [next(columns) for _ in mask], mask[:, owners]
        # An opponent takes the next level, so that no participant meets itself.
        fractions = ((ranks + np.arange(len(mask))[:, None]) % sizes[owners] + 0.5) / sizes[owners]
        codes = (fractions * each.level_counts[owners]).astype(np.int64)
        label_counts = each.feature.count_labels(codes, queries.available_row_count[owners])
        is_usable &= ((label_counts >= each.min_counts[owners]) | ~is_replaced).all(axis=0)
        codes = np.where(is_replaced, codes, [target[copies] for target in targets])
        for target, values in zip(targets, codes, strict=True):
            target[copies] = values
        if feature:
            x[:, feature.column_indices] = 0
            feature.write_indicators(codes, x)
    expanded.x[copies] = x

    output, indices = model.process_batch(batch, expanded), np.flatnonzero(sizes)
    predictions = np.where(is_usable, output.prediction[copies], np.nan)
    rare = RareLevelQueries(
        indices, min_counts[indices], np.searchsorted(indices, owners), predictions
    )
    return replace(
        output,
        prediction=output.prediction[originals],
        undecayed=output.undecayed[originals],
        ablations={name: values[originals] for name, values in output.ablations.items()},
    ), rare
