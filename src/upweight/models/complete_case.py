"""A second copy of a linear model, trained only on the rows without an imputed feature.

An imputed value is a guess, and wrong guesses bias slopes: before a feature's first value, in a
long run of nulls, and while the imputer has seen few rows. Complete rows cannot have that bias.
Under `"auto"`, a linear model therefore has a complete-case copy:

- **It starts** as a copy of the model once 1/20 of the rows have an imputed value, or one timestamp
  adds 1/200, or the table or a group is in a [gap][upweight.models.gaps]. It starts as an untrained
  model whenever a feature has its first value. A feature without any is ignored.
- **It gives the coefficients** once it has 3 rows per term. While a feature stays null, they are
  therefore those of the last complete rows.
- **It shares the predictions** of complete rows with the model of all rows, which alone predicts
  the others. Its weight, after m walk-forward rows out of its n, and for k terms, is:

    ```text
    logit = m / 2 · (L_all - L_complete) / (L_all + L_complete) - 4 · k / n
    ```

    Each L sums the deviance with and without decay, weighting a row by the square of its n. The
    weight is 1 for a group in a gap, since nothing has tested the slopes and level that it gave.
- **It ends** once incomplete rows are under 1/25 of all, and the table has grown by 1/4 since the
  start and since the last gap. If its weight is then over 0.9, it replaces the model of all rows.

With `per_group=True`, a few rows can bias one group. The copy then starts at the first incomplete
row and never ends, and a group uses it once it has 3 complete rows per coefficient.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Self

import numpy as np

from upweight.base.arrays import Bools, Floats, pad_array
from upweight.base.errors import format_count
from upweight.base.parallel import run_pair
from upweight.base.stored import ShapeChecker, stored
from upweight.families.base import Family
from upweight.models.gaps import GapTracker, IncompleteRows, get_imputed_mask
from upweight.models.rollback import RollbackModel, SizedModel
from upweight.online.base import BatchOutput, OnlineModel, QueryBatch, TrainingBatch
from upweight.online.slicing import concatenate_outputs, select_head, select_rows, select_tail
lazy from upweight.models.group_shrinkage import count_coefficients
lazy from upweight.numerics.running_totals import sum_earlier_rows

# Not ratios of small integers, so that rounding in a row count cannot decide an event.
_START_FRACTION, _END_FRACTION, _TIME_FRACTION = 0.0500001, 0.0400001, 0.0050001
_MIN_ROWS_PER_TERM, _MIN_SPARE_ROW_COUNT = 2.999, 2.999
_MIN_GROWTH_RATIO = 1.2499999
_PRIOR_ROWS_PER_TERM = 4.0
_MIN_REPLACEMENT_WEIGHT = 0.9
_MIN_PARALLEL_ROW_COUNT = 2_000
# The entries of `CompleteCases.totals`.
_ROW_COUNT, _SCORED_COUNT, _LOSS, _COMPLETE_LOSS, _TERM_COUNT = range(5)


class _Event(Enum):
    """A change of structure, which precedes the training on one timestamp."""

    RESTART = auto()
    FORK = auto()
    END = auto()
    REPORT = auto()


@stored
@dataclass
class CompleteCases:
    """The complete-case model, and the evidence for it."""

    member: RollbackModel
    totals: Floats = field(default_factory=lambda: np.zeros(_TERM_COUNT + 1))
    reports_terms: bool = False
    min_end_row_count: float = 0.0  # in the table; limits the number of copies that gaps cause

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.totals, _TERM_COUNT + 1)


@stored
@dataclass
class CompleteCaseModel(OnlineModel):
    """Combines the model of all rows with its complete-case copy, while it has one."""

    main: RollbackModel
    family: Family
    complete: CompleteCases | None = None
    template: RollbackModel | None = None  # untrained; only if the first batch has a missing value
    row_count: float = 0.0  # the sum of frequencies, as is the next
    imputed_count: float = 0.0  # in `main`; the rows before a feature's first value count too
    gaps: GapTracker = field(default_factory=GapTracker)
    group_row_counts: Floats | None = None  # (groups, 1): the copy's rows, under `per_group`

    @classmethod
    def create(cls, model: OnlineModel, family: Family, per_group: bool) -> Self:
        """Wrap an untrained model that emits prequential predictions."""
        counts = np.zeros((0, 1)) if per_group else None
        return cls(RollbackModel(SizedModel(model)), family, group_row_counts=counts)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        if self.group_row_counts is not None:
            shapes.expect(self.group_row_counts, shapes["group_count"], 1)

    def get_children(self) -> Sequence[OnlineModel]:
        """Return the member with the larger weight."""
        is_heavier = self.complete and _compute_weights(self.complete.totals) > 0.5
        return (self.list_members()[bool(is_heavier)].model,)

    def get_predicting_model(self) -> OnlineModel:
        return self if self.complete else self.main.model.get_predicting_model()

    def get_term_model(self) -> OnlineModel:
        """Return the member that gives the coefficients."""
        return self.list_members()[bool(self.complete and self.complete.reports_terms)].model

    def list_members(self) -> list[RollbackModel]:
        """Return the model of all rows, then the complete-case one if it exists."""
        return [self.main, self.complete.member] if self.complete else [self.main]

    def get_notes(self) -> list[str]:
        notes = []
        if self.complete and self.complete.reports_terms:
            count = round(self.complete.totals[_ROW_COUNT])
            notes += [
                f"The coefficients use {count:,} rows, omitting those with a missing feature."
            ]
        if count := self.main.rollback_count:
            notes += [f"The model omits {format_count(count, 'run')} of extreme values that ended."]
        return notes

    def find_member_changes(self, rows: IncompleteRows) -> Bools:
        """Mark the next timestamps at which a copy is due to start, or if there is one, to end."""
        row_counts, imputed_counts = self._count_rows(rows)
        if self.group_row_counts is not None:
            return np.asarray((imputed_counts > 0) & (self.complete is None))
        fractions = imputed_counts / row_counts
        has_gap = self.gaps.find_gaps(self.row_count, rows)[1].times
        if not self.complete:
            is_heavy = (
                np.diff(imputed_counts, prepend=self.imputed_count) > _TIME_FRACTION * row_counts
            )
            return np.asarray((fractions > _START_FRACTION) | is_heavy | has_gap)
        limits = _MIN_GROWTH_RATIO * np.maximum.accumulate(row_counts * has_gap)
        may_end = row_counts > np.maximum(limits, self.complete.min_end_row_count)
        return np.asarray((fractions < _END_FRACTION) & may_end)

    def count_complete_batch(self, batch: TrainingBatch) -> None:
        """Count the rows of a batch that needs no copy."""
        self.row_count += float(batch.frequency.sum())
        if self.group_row_counts is not None:
            counts = np.bincount(batch.group, batch.frequency, len(self.group_row_counts))[:, None]
            self.group_row_counts = pad_array(self.group_row_counts, *counts.shape) + counts

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        if not (self.row_count or batch.is_imputed is None):
            self.template = deepcopy(self.main)
        outputs = []
        while event := self._find_event(batch):
            head = select_head(batch, queries, event[0])
            if len(head[0]) or len(head[1]):
                outputs.append(self._process_segment(*head))
            batch, queries = select_tail(batch, queries, event[0])
            self._apply_event(event[1], batch)
            if event[1] is _Event.RESTART:
                assert batch.starts_feature is not None
                is_later = np.arange(len(batch)) >= batch.times.row_offsets[1]
                batch = replace(batch, starts_feature=batch.starts_feature & is_later)
        return concatenate_outputs(*outputs, self._process_segment(batch, queries))

    def _find_event(self, batch: TrainingBatch) -> tuple[int, _Event] | None:
        """Return the batch's first event and its timestamp, whose rows count towards it."""
        if not len(batch) or (batch.is_imputed is None and not self.complete):
            return None
        rows, is_due = IncompleteRows.from_batch(batch), {}
        if batch.starts_feature is not None and self.template:
            is_due[_Event.RESTART] = np.logical_or.reduceat(batch.starts_feature, rows.offsets[:-1])
        is_due[_Event.END if self.complete else _Event.FORK] = self.find_member_changes(rows)
        if self.complete and not self.complete.reports_terms:
            counts = np.add.reduceat(rows.frequency * ~rows.is_imputed, rows.offsets[:-1]).cumsum()
            counts += self.complete.totals[_ROW_COUNT]
            is_due[_Event.REPORT] = counts > _MIN_ROWS_PER_TERM * (1 + batch.column_counts)
        events = [(int(mask.argmax()), event) for event, mask in is_due.items() if mask.any()]
        return min(events, key=lambda pair: pair[0], default=None)

    def _apply_event(self, event: _Event, batch: TrainingBatch) -> None:
        """Apply an event that precedes the first timestamp of `batch`."""
        if event is _Event.RESTART:
            assert self.template
            self.complete = CompleteCases(deepcopy(self.template))
            self.imputed_count = self.row_count
            if self.group_row_counts is not None:
                self.group_row_counts = np.zeros_like(self.group_row_counts)
        elif not self.complete:
            self.complete = CompleteCases(deepcopy(self.main))
            # A copy that could end at its own first timestamp would start again there, forever.
            added_count = float(batch.frequency[: batch.times.row_offsets[1]].sum())
            self.complete.min_end_row_count = max(
                _MIN_GROWTH_RATIO * self.row_count, self.row_count + added_count + 0.5
            )
            term_count = 1 + int(batch.column_counts[0])
            self.complete.totals[[_ROW_COUNT, _TERM_COUNT]] = self.row_count, term_count
        elif event is _Event.REPORT:
            self.complete.reports_terms = True
        else:
            if _compute_weights(self.complete.totals) > _MIN_REPLACEMENT_WEIGHT:
                self.main, self.imputed_count = self.complete.member, 0.0
            self.complete = None

    def _process_segment(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        """Process a batch without events."""
        complete = self.complete
        if not (complete or (len(batch) and (batch.is_imputed is not None or self.gaps.has_run))):
            if len(batch):
                self.count_complete_batch(batch)
            return self.main.process_batch(batch, queries)
        incomplete = IncompleteRows.from_batch(batch)
        gaps, in_gap = self.gaps.find_gaps(self.row_count, incomplete, queries)
        is_row_mature, is_query_mature = self._mark_mature_groups(batch, queries)
        if len(batch):
            row_counts, imputed_counts = self._count_rows(incomplete)
            self.row_count, self.imputed_count = float(row_counts[-1]), float(imputed_counts[-1])
            self.gaps = gaps
            if complete:
                limit = _MIN_GROWTH_RATIO * float((row_counts * in_gap.times).max())
                complete.min_end_row_count = max(complete.min_end_row_count, limit)
        if not complete:
            return self.main.process_batch(batch, queries)
        if len(batch):
            queries = replace(queries, include_undecayed_prequential=True)
        is_complete = ~incomplete.is_imputed
        rows, own_queries = select_rows(batch, replace(queries, scoring=None), is_complete)
        if not (len(rows) or complete.totals[_ROW_COUNT]):
            return self.main.process_batch(batch, queries)
        output, own = run_pair(
            partial(self.main.process_batch, batch, queries),
            partial(complete.member.process_batch, rows, own_queries),
            len(rows) > _MIN_PARALLEL_ROW_COUNT,
        )
        totals, pairs = complete.totals[None], []
        if len(rows):
            assert output.undecayed_prequential is not None
            assert own.undecayed_prequential is not None
            pairs = [
                (output.prequential, own.prequential),
                (output.undecayed_prequential, own.undecayed_prequential),
            ]
            losses = [self._compute_losses(rows, a[is_complete, 0], b[:, 0]) for a, b in pairs]
            loss_sums = np.where(is_row_mature[is_complete], np.add(*losses), np.nan)
            totals = _accumulate_totals(complete.totals, rows, loss_sums)
            complete.totals = totals[-1].copy()
        weights = _compute_weights(totals)
        gap_weights = np.where(
            totals[:, _ROW_COUNT] > _MIN_ROWS_PER_TERM * totals[:, _TERM_COUNT], 1.0, weights
        )
        for values, own_values in pairs:
            choices = (rows.times.repeat_per_row(each[:-1]) for each in (gap_weights, weights))
            row_weights = np.where(in_gap.rows[is_complete], *choices) * is_row_mature[is_complete]
            values[is_complete] = _mix_predictions(values[is_complete], own_values, row_weights)
        times = np.searchsorted(rows.times.row_offsets, own_queries.available_row_count)
        weights = np.where(in_gap.queries, gap_weights[times], weights[times])
        weights *= is_query_mature & ~get_imputed_mask(queries)
        output.prediction = _mix_predictions(output.prediction, own.prediction, weights)
        output.undecayed = _mix_predictions(output.undecayed, own.undecayed, weights)
        for name, values in own.ablations.items():
            output.ablations[name] = _mix_predictions(output.ablations[name], values, weights)
        if complete.reports_terms:
            output.terms = [
                terms
                if is_query_mature.all()
                else replace(terms, fallback=(~is_query_mature, other))
                for terms, other in zip(own.terms, output.terms, strict=True)
            ]
        return output

    def _mark_mature_groups(self, batch: TrainingBatch, queries: QueryBatch) -> list[Bools]:
        """Add `batch` to `group_row_counts`. Mark the rows and queries that may use the copy."""
        is_mature = np.ones(len(batch) + len(queries), dtype=bool)
        if (totals := self.group_row_counts) is not None:
            if len(batch):
                group_count = max(len(totals), int(batch.group.max()) + 1)
                totals = self.group_row_counts = pad_array(totals, group_count, 1)
            starts = batch.times.repeat_per_row(batch.times.row_offsets[:-1])
            requests = (
                np.append(batch.group, queries.group),
                np.append(starts, queries.available_row_count),
            )
            frequency = (batch.frequency * ~get_imputed_mask(batch))[:, None]
            counts = sum_earlier_rows(totals, batch.group, frequency, *requests, len(batch))
            is_mature = counts[:, 0] > _MIN_ROWS_PER_TERM * count_coefficients(batch)
        return np.split(is_mature, [len(batch)])

    def _count_rows(self, rows: IncompleteRows) -> tuple[Floats, Floats]:
        """Return `row_count` and `imputed_count` after each timestamp."""
        last_rows = rows.offsets[1:] - 1
        return (
            self.row_count + rows.frequency.cumsum()[last_rows],
            self.imputed_count + (rows.frequency * rows.is_imputed).cumsum()[last_rows],
        )

    def _compute_losses(self, rows: TrainingBatch, *predictions: Floats) -> Floats:
        """Return the deviances, (2, rows). With classes, those of the label's probability."""
        means, y = np.array(predictions), rows.y
        if means.ndim > 2:
            means, y = means[:, np.arange(len(y)), y.astype(np.int64)], np.ones(len(y))
        return np.asarray(self.family.compute_deviance(y, means))


def _accumulate_totals(previous: Floats, rows: TrainingBatch, losses: Floats) -> Floats:
    """Return the totals after 0, 1, ... timestamps of `rows`, whose `losses` may be NaN."""
    starts = rows.times.row_offsets[:-1]
    changes = np.zeros((len(starts), len(previous)))
    changes[:, _ROW_COUNT] = np.add.reduceat(rows.frequency, starts)
    counts = previous[_ROW_COUNT] + changes[:, _ROW_COUNT].cumsum() - changes[:, _ROW_COUNT]
    is_mature = counts > 1 + rows.column_counts + _MIN_SPARE_ROW_COUNT
    is_scored = rows.times.repeat_per_row(is_mature) & np.isfinite(losses).all(axis=0)
    changes[:, _SCORED_COUNT] = np.add.reduceat(rows.frequency * is_scored, starts)
    sums = np.add.reduceat(np.where(is_scored, rows.weight * losses, 0.0), starts, axis=1)
    changes[:, [_LOSS, _COMPLETE_LOSS]] = (sums * counts**2).T
    totals = np.vstack([previous, changes]).cumsum(axis=0)
    totals[1:, _TERM_COUNT] = 1 + rows.column_counts
    return totals


def _compute_weights(totals: Floats) -> Floats:
    """Return the complete-case model's weight for each row of `totals`; 0 without evidence."""
    row_count, scored_count, loss, complete_loss, term_count = totals.T
    logit = scored_count / 2 * (loss - complete_loss) / (loss + complete_loss + 1e-300)
    logit = logit - _PRIOR_ROWS_PER_TERM * term_count / np.maximum(row_count, 1.0)
    return np.where(scored_count > 0, (1 + np.tanh(logit / 2)) / 2, 0.0)


def _mix_predictions(values: Floats, own_values: Floats, weights: Floats) -> Floats:
    """Move `values` towards `own_values` by one weight per row, except where those are NaN."""
    changes = weights.reshape(-1, *[1] * (values.ndim - 1)) * (own_values - values)
    return np.where(np.isnan(changes), values, values + changes)
