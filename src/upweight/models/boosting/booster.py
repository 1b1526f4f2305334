"""Boosted trees that are retrained on a schedule, and adapt their leaves between trainings.

A prediction depends only on how many rows are known to it. It uses the latest training on at most
that many rows, with leaves that have adapted up to that row.
"""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from upweight.base.arrays import Floats, Ints, find_run_offsets, pad_array
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.families.base import Family
from upweight.models.boosting.adaptation import (
    LEAF_COUNT,
    OUTPUT_COUNT,
    RATE_COUNT,
    AdaptationState,
    predict_adaptively,
)
from upweight.models.boosting.features import CATEGORY, CYCLES, DERIVED, NUMBER, TREND, find_cycles
from upweight.models.boosting.rows import RowStore, TreeRows
from upweight.models.boosting.training import INITIAL_LENGTH, TrainingPlan, TreeModel, train_model

_STATIC_RATES, _BOOSTED_RATES, _GROUP_RATES = (
    (0.01, 0.04, 0.15),
    (0.02, 0.08, 0.3),
    (0.05, 0.2, 0.6),
)
_FIRST_TRAINING_ROWS = 40
# Relative growth of the row count between trainings.
_GROWTH, _EARLY_GROWTH, _MAX_EARLY_ROWS = 0.2, 0.5, 200
_REPLAY_FRACTION, _MAX_REPLAY_ROWS = 0.25, 16_384
# Rows of one timestamp share shocks, so beyond this many, each adapts the leaves less.
_INDEPENDENT_ROWS = 8
_DEPENDENCE_EXPONENTS = np.array([[1.0, 0.6, 0.3], [0.0, 0.0, 0.0]])  # shaped as the rates
_RESUME_FRACTION = 0.5  # of the last training's rows, which a model without its store collects


@stored
@dataclass
class Cursor:
    """The adapted offsets of the training on `trained_count` rows, after `position` rows."""

    trained_count: int
    position: int
    leaf_offsets: Floats
    group_offsets: Floats

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.group_offsets, len(self.group_offsets), RATE_COUNT)


@stored
@dataclass
class OnlineBooster:
    """Row counts include the rows that were lost by loading a fit without its rows file."""

    family: Family
    # Static trees have no offset and no lags. After a training, they adapt to its latest rows.
    is_static: bool
    has_groups: bool
    row_count: int = 0
    time_count: int = 0
    due_count: int = _FIRST_TRAINING_ROWS
    training_size: int = 0
    # By row count: the latest training, and the earlier ones that a lead bucket still reads.
    models: dict[int, TreeModel] = field(
        default_factory=dict, metadata=private_rows(lambda self: self.get_latest_models())
    )
    # Key 0 serves queries, and key 1 + b serves the training rows at lead bucket b.
    cursors: dict[int, Cursor] = field(
        default_factory=dict,
        metadata=private_rows(lambda self: {k: v for k, v in self.cursors.items() if not k}),
    )
    store: RowStore = field(default_factory=RowStore, metadata=private_rows())

    @property
    def is_suspended(self) -> bool:
        """Whether the latest training reads lags whose history was lost."""
        return not self.is_static and 0 < max(self.models, default=0) <= self._lost_count

    @property
    def _lost_count(self) -> int:
        return self.row_count - len(self.store)

    def count_missing_rows(self) -> int:
        """Return the number of rows until the next training, which is negative if it is overdue."""
        resume_count = self._lost_count + int(_RESUME_FRACTION * self.training_size)
        return max(self.due_count, resume_count) - self.row_count

    def get_latest_models(self) -> dict[int, TreeModel]:
        """Return `models` without the earlier trainings."""
        return dict(sorted(self.models.items())[-1:])

    def add_rows(self, rows: TreeRows, row_offsets: Ints, kinds: tuple[str, ...]) -> None:
        """Store `rows`, and run the trainings that are due. `kinds` describes the columns."""
        row_counts, first_time = self.row_count + row_offsets[1:], self.time_count
        self.time_count += len(row_counts)
        self.store.append_rows(rows)
        self.row_count = int(row_counts[-1])
        lost_count = self._lost_count
        while True:
            due_count = self.row_count + self.count_missing_rows()
            if (index := np.searchsorted(row_counts, due_count)) == len(row_counts):
                return
            row_count, length = int(row_counts[index]), INITIAL_LENGTH
            size = self.training_size = row_count - lost_count
            rows = self.store.get_rows(0, size)
            for previous_count, previous in self.get_latest_models().items():
                later_rows = rows.select_rows(slice(max(previous_count - lost_count, 0), None))
                length = previous.select_length(self.family, later_rows)
            if model := train_model(self.family, rows, self._plan_training(rows, kinds, length)):
                rows_per_time = row_count / (first_time + int(index) + 1)
                self.models[row_count] = replace(model, rows_per_time=rows_per_time)
            growth = max(_GROWTH * size, min(_EARLY_GROWTH * size, _MAX_EARLY_ROWS))
            self.due_count = row_count + int(growth)

    def predict_points(
        self, cursor_key: int, points: TreeRows, known_counts: Ints, final_count: int = 0
    ) -> Floats:
        """Predict with one cursor, which only moves forward.

        Parameters
        ----------
        cursor_key
            A key of `cursors`.
        points, known_counts
            The rows to predict, and the ascending number of training rows that each may use.
        final_count
            The row count to which the cursor advances afterwards.

        Returns
        -------
        (points, OUTPUT_COUNT)
            Linear predictors, which are NaN before the first training.
        """
        out = np.full((len(known_counts), OUTPUT_COUNT), np.nan)
        known_counts = np.append(known_counts, final_count) if final_count else known_counts
        min_count = 0 if self.is_static else self._lost_count
        trained_counts = np.array([0, *sorted(n for n in self.models if n > min_count)])
        versions = trained_counts[np.searchsorted(trained_counts, known_counts, side="right") - 1]
        for start, stop in pairwise(find_run_offsets(versions).tolist()):
            if trained_count := int(versions[start]):
                span, counts = slice(start, stop), known_counts[start:stop]
                self._advance_cursor(
                    cursor_key, trained_count, points.select_rows(span), counts, out[span]
                )
        return out

    def release_models(self, known_counts: Ints) -> None:
        """Keep only the latest training, and those for `known_counts`."""
        counts = sorted(self.models)
        indices = {len(counts), *np.searchsorted(counts, known_counts, side="right").tolist()}
        self.models = {counts[i - 1]: self.models[counts[i - 1]] for i in sorted(indices) if i}

    def check_shapes(self, shapes: ShapeChecker) -> None:
        for cursor in self.cursors.values():
            if model := self.models.get(cursor.trained_count):
                shapes.expect(cursor.leaf_offsets, len(model.trees.values) * LEAF_COUNT, RATE_COUNT)

    def _plan_training(self, rows: TreeRows, kinds: tuple[str, ...], length: float) -> TrainingPlan:
        splittable = {NUMBER, CATEGORY, DERIVED}
        if kinds[0] in CYCLES:
            splittable |= find_cycles(rows.x, rows.y, rows.weight)
        linear = {NUMBER, CATEGORY, TREND} if self.is_static else {DERIVED}
        return TrainingPlan(
            [index for index, kind in enumerate(kinds) if kind == CATEGORY],
            self.is_static,
            np.array([*(kind in linear for kind in kinds), False]),
            np.array([*(kind in splittable for kind in kinds), True]),
            length,
        )

    def _advance_cursor(
        self, key: int, trained_count: int, points: TreeRows, known_counts: Ints, out: Floats
    ) -> None:
        model, cursor = self.models[trained_count], self.cursors.get(key)
        if points.x.shape[1] != model.column_count:
            raise ValueError(f"Expected {model.column_count} columns, got {points.x.shape[1]}.")
        tree_count, labelled = len(model.trees.values), points.select_rows(slice(0))
        if cursor is None or cursor.trained_count != trained_count:
            replay_count = min(int(_REPLAY_FRACTION * trained_count), _MAX_REPLAY_ROWS)
            cursor = self.cursors[key] = Cursor(
                trained_count,
                trained_count - replay_count * self.is_static,
                np.zeros((tree_count * LEAF_COUNT, RATE_COUNT)),
                np.zeros((0, RATE_COUNT)),
            )
        if (stop := int(known_counts[-1])) > cursor.position:
            lost_count = self._lost_count
            labelled = self.store.get_rows(cursor.position - lost_count, stop - lost_count)
            group_count = max(int(labelled.group.max(initial=0)) + 1, len(cursor.group_offsets))
            cursor.group_offsets = pad_array(cursor.group_offsets, group_count, RATE_COUNT)
            cursor.position, labelled = stop, model.encode_rows(labelled)
        rates = np.array([_STATIC_RATES if self.is_static else _BOOSTED_RATES, _GROUP_RATES])
        rates[1] *= self.is_static and self.has_groups
        state = AdaptationState(
            cursor.leaf_offsets,
            cursor.group_offsets,
            rates * min(_INDEPENDENT_ROWS / model.rows_per_time, 1.0) ** _DEPENDENCE_EXPONENTS,
            model.mean_hessian,
            np.empty(tree_count, np.uint32),
            np.empty(OUTPUT_COUNT),
        )
        known_counts = known_counts - (stop - len(labelled.y))
        points = model.encode_rows(points)
        predict_adaptively(self.family, model.trees, state, labelled, points, known_counts, out)
