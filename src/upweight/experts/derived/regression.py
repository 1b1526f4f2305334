"""A weighted regression on named blocks of columns, which is refitted from its Gram matrix."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, compress, pairwise
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.buffers import allocate_reusable
from upweight.base.stored import stored
from upweight.numerics.block_selection import select_blocks

SIGNIFICANT_SCORE = 5.0  # in standard deviations of a block's chi-squared statistic


type Block = Floats | Callable[[], Floats]  # (columns, points), or a function that computes it
type BlockRanges = dict[str, tuple[int, int]]  # each block's first and stop column


class Design(NamedTuple):
    """A design matrix of shape (columns, points), and the columns of each block."""

    matrix: Floats
    blocks: BlockRanges
    columns: Ints | None = None  # those that `matrix` holds, if it only serves predictions

    @classmethod
    def from_blocks(
        cls, blocks: Mapping[str, Block], selected: BlockRanges | None = None
    ) -> Design:
        """Stack `blocks`, or compute only the `selected` ones. A non-finite value becomes 0."""
        names, columns = blocks if selected is None else selected, None
        arrays = [block() if callable(block := blocks[name]) else block for name in names]
        if selected is None:
            offsets = accumulate(map(len, arrays), initial=0)
            selected = dict(zip(blocks, pairwise(offsets), strict=True))
        else:
            ranges = [np.arange(*bounds) for bounds in selected.values()]
            arrays = [array[: len(each)] for array, each in zip(arrays, ranges, strict=True)]
            columns = np.concatenate(ranges)
        matrix = allocate_reusable(sum(map(len, arrays)), arrays[0].shape[1])
        np.concatenate(arrays, out=matrix)
        if not (is_finite := np.isfinite(matrix)).all():
            matrix[~is_finite] = 0.0
        return cls(matrix, selected, columns)

    def predict(self, coefficients: Floats) -> Floats:
        """Apply `coefficients` (models, columns), from when there may have been fewer columns."""
        if self.columns is not None:
            coefficients = coefficients[:, self.columns[self.columns < coefficients.shape[1]]]
        return np.asarray(coefficients @ self.matrix[: coefficients.shape[1]])


class BlockTest(NamedTuple):
    """The parameters of a block in `select_blocks`. By default, it is always included."""

    inflation: float = 0.0
    min_score: float = 0.0
    # The inverse prior variance of each coefficient, for columns that have the target's unit.
    prior_precision: float = 0.0


class BlockFit(NamedTuple):
    """The result of `BlockRegression.solve`."""

    coefficients: Floats
    accepted: set[str]  # the tested blocks that have coefficients
    significant: set[str]  # those of them that are beyond doubt, and large enough to matter


@stored
@dataclass
class BlockRegression:
    """One Gram matrix per recency power k, in which the t-th timestamp has a weight near t ** k.

    Row and column 0 are the target's. Only the last block may gain columns.
    """

    recency_powers: tuple[float, ...]
    grams: Floats  # (recency powers, 1 + columns, 1 + columns)
    weight_sums: Floats  # (2, recency powers): of the rows' recency weights, and of their squares
    blocks: dict[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def create(cls, *recency_powers: float) -> BlockRegression:
        count = len(recency_powers)
        return cls(recency_powers, np.zeros((count, 1, 1)), np.zeros((2, count)))

    def add_rows(self, design: Design, target: Floats, weight: Floats) -> None:
        """Add the first `len(target)` points of `design`."""
        rows, root_weight = allocate_reusable(1 + len(design.matrix), len(target)), np.sqrt(weight)
        np.multiply(target, root_weight, out=rows[0])
        np.multiply(design.matrix[:, : len(target)], root_weight, out=rows[1:])
        self.blocks = design.blocks
        self.grams = pad_array(self.grams, len(self.recency_powers), len(rows), len(rows))
        self.grams += rows @ rows.T
        self.weight_sums += np.count_nonzero(weight)

    def find_used_blocks(self, coefficients: Floats) -> BlockRanges:
        """Return the intercept, and each block with a nonzero column of `coefficients`."""
        is_used = coefficients.any(axis=0).tolist()
        used = {name: span for name, span in self.blocks.items() if any(is_used[slice(*span)])}
        return {"intercept": (0, 1)} | used

    def discount_rows(self, time_ratio: float) -> None:
        """Multiply the weights so far by `time_ratio` to each recency power."""
        factors = time_ratio ** np.array(self.recency_powers)
        self.grams *= factors[:, None, None]
        self.weight_sums *= [factors, factors**2]

    def solve(
        self,
        tests: Mapping[str, BlockTest],
        min_gain: float,
        offset: str | None = None,
        gram_index: int = 0,
    ) -> BlockFit:
        """Select among the blocks of `tests`, in their order, and estimate their coefficients.

        Parameters
        ----------
        tests
            By block name. A name that the design lacks is ignored.
        min_gain
            The fraction of the residual sum of squares that a significant block removes.
        offset
            A block whose first column has its coefficient fixed at 1.
        gram_index
            The index of the recency power.

        Returns
        -------
        BlockFit
        """
        names = [name for name in tests if name in self.blocks]
        gram, coefficients = self.grams[gram_index], np.zeros(self.grams.shape[1] - 1)
        if offset:
            coefficients[self.blocks[offset][0]] = 1.0
        if not names:
            return BlockFit(coefficients, set(), set())
        index, offsets = _list_gram_indices(tuple([self.blocks[name] for name in names]))
        system = gram.take(index, axis=0).take(index, axis=1)
        if offset:
            products = gram[0] - gram[offset_index := 1 + self.blocks[offset][0]]
            products[0] -= products[offset_index]
            system[:, -1] = products[index]
        weight_sum, squared_sum = self.weight_sums[:, gram_index].tolist()
        row_count = max(weight_sum**2 / squared_sum, 1.0) if squared_sum else 1.0
        inflations, min_scores, precisions = zip(*(tests[name] for name in names), strict=True)
        for block in compress(range(len(names)), precisions):
            for column in range(offsets[block], offsets[block + 1]):
                system[column, column] += precisions[block] * system[-1, -1] / row_count
        scores, gains = np.empty(len(names)), np.empty(len(names))
        parameters = np.array(inflations, np.float64), np.array(min_scores, np.float64)
        solution = np.empty(len(index) - 1)
        select_blocks(system, row_count, offsets, *parameters, scores, gains, solution)
        coefficients[index[:-1] - 1] += solution
        results = list(zip(names, scores.tolist(), gains.tolist(), strict=True))
        return BlockFit(
            coefficients,
            {name for name, _, gain in results if gain > 0},
            {
                name
                for name, score, gain in results
                if score > SIGNIFICANT_SCORE and gain > min_gain
            },
        )


@lru_cache(maxsize=256)
def _list_gram_indices(spans: tuple[tuple[int, int], ...]) -> tuple[Ints, Ints]:
    """Return the Gram indices of the blocks and then of the target, and each block's offset."""
    indices = [1 + column for span in spans for column in range(*span)]
    offsets = accumulate((stop - start for start, stop in spans), initial=0)
    return np.array([*indices, 0]), np.array(list(offsets))
