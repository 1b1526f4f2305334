"""The rows that boosted trees train on, and their append-only store."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.stored import ShapeChecker, stored
from upweight.models.boosting.kernel import Singles

_MIN_CHUNK_ROWS = 1024  # a smaller chunk is merged with the next


@stored
class TreeRows(NamedTuple):
    """Rows to train on or to predict."""

    x: Singles  # (rows, columns), row-major; categories are codes, and unknown values are NaN
    offset: Floats  # the linear predictor to which the trees add; NaN excludes the row
    group: Ints
    y: Floats  # for a query, this and the weight are unspecified
    weight: Floats

    def select_rows(self, rows: slice | Ints) -> TreeRows:
        return TreeRows._make(column[rows] for column in self)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        for column in self[1:]:
            shapes.expect(column, len(self.x))


def concatenate_rows(parts: list[TreeRows]) -> TreeRows:
    """Return the rows of `parts`, without a copy if there is only one."""
    return TreeRows(*map(np.concatenate, zip(*parts, strict=True))) if parts[1:] else parts[0]


@stored
@dataclass
class RowStore:
    """Copies share the chunks, which are never modified."""

    chunks: list[TreeRows] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(len(chunk.y) for chunk in self.chunks)

    def append_rows(self, rows: TreeRows) -> None:
        if self.chunks and len(self.chunks[-1].y) < _MIN_CHUNK_ROWS:
            rows = concatenate_rows([self.chunks.pop(), rows])
        self.chunks.append(rows)

    def get_rows(self, start: int, stop: int) -> TreeRows:
        """Return the stored rows from `start` up to `stop`. There must be a chunk."""
        parts = []
        for chunk in self.chunks:
            if start < len(chunk.y) and stop > max(start, 0):
                parts.append(chunk.select_rows(slice(max(start, 0), stop)))
            start, stop = start - len(chunk.y), stop - len(chunk.y)
        return concatenate_rows(parts or [self.chunks[0].select_rows(slice(0))])

    def __deepcopy__(self, memo: object) -> Self:
        return replace(self, chunks=list(self.chunks))
