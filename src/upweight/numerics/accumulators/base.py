"""The interface of the accumulators for non-exponential decays.

A model is one set of coefficients: the pooled one, or a group's own.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from upweight.base.arrays import Bools, Floats, Ints, pad_array
from upweight.base.stored import ShapeChecker, stored
from upweight.numerics.accumulators.exponential import Moments
from upweight.numerics.moments import FIRST_FEATURE, get_packed_size


class RowArrays(NamedTuple):
    """A `RowBlock` in the form that kernels take."""

    x: Floats
    y: Floats
    weight: Floats
    model_index: Ints
    ticks: Floats


@stored
@dataclass(frozen=True)
class RowBlock:
    """Labeled rows. They are immutable, so copies of a fit share them."""

    x: Floats  # (feature_count, row_count)
    y: Floats
    weight: Floats
    model_index: Ints
    ticks: Floats

    @classmethod
    def concatenate(cls, blocks: list[Self], feature_count: int) -> Self:
        """Join blocks in order, with zeros for the features that an earlier block lacks."""
        if len(nonempty := [block for block in blocks if len(block)]) == 1:
            blocks = nonempty
        xs = [pad_array(block.x, feature_count, len(block)) for block in blocks]
        columns = [(block.y, block.weight, block.model_index, block.ticks) for block in blocks]
        if len(blocks) == 1:
            return cls(xs[0], *columns[0])
        return cls(np.concatenate(xs, axis=1), *map(np.concatenate, zip(*columns, strict=True)))

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.x, min(len(self.x), shapes["feature_count"]), len(self))
        for values in self.weight, self.model_index, self.ticks:
            shapes.expect(values, len(self))

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | Ints) -> RowBlock:
        x = self.x[:, rows] if isinstance(rows, slice) else self.x.take(rows, axis=1)
        return RowBlock(
            x, self.y[rows], self.weight[rows], self.model_index[rows], self.ticks[rows]
        )

    def to_kernel_arrays(self) -> RowArrays:
        """Return the arrays in the one layout that kernels are compiled for."""
        arrays = self.x, self.y, self.weight, self.model_index, self.ticks
        return RowArrays(*map(to_kernel_layout, arrays))


class MomentRequests(NamedTuple):
    """Requests for a model's moments after some of a block's rows."""

    available_row_count: Ints  # ascending
    model_index: Ints
    reference_tick: Floats  # the tick from which ages are measured

    def select(self, selection: slice | Bools) -> MomentRequests:
        """Return a subset of the requests."""
        return MomentRequests(*(values[selection] for values in self))  # type: ignore[arg-type]


class PackedMoments(NamedTuple):
    """Moments in the layout of `upweight.numerics.moments`."""

    moments: Floats  # (..., packed_size)
    centers: Floats  # (..., column_count)

    @classmethod
    def allocate(cls, feature_count: int, *shape: int) -> Self:
        """Create zero moments with the leading dimensions `shape`."""
        moments = np.zeros((*shape, get_packed_size(feature_count)))
        return cls(moments, np.zeros((*shape, FIRST_FEATURE + feature_count)))

    def unpack(self) -> Moments:
        """Convert to weight sums, means and scatter matrices."""
        return Moments.from_packed(self.moments, self.centers)


class MomentAccumulator(Protocol):
    """Accumulates each model's moments under a decay."""

    retains_rows: ClassVar[bool]

    def update_moments(
        self, rows: RowBlock, model_count: int, requests: MomentRequests
    ) -> PackedMoments:
        """Merge rows, and read the moments at requested points among them.

        Parameters
        ----------
        rows
            Rows in time order. The rows of one time are never split between calls.
        model_count
            The number of models so far, which never decreases.
        requests
            The moments to read.

        Returns
        -------
        PackedMoments
            One set per request, which is zero if no row of the model has weight.

        Raises
        ------
        LimitError
            If the ages or the state exceed what the accumulator supports.
        """
        ...

    def restore_rows(self, moments: Moments) -> None:
        """After a load without rows, substitute rows that have each model's latest `moments`."""


def to_kernel_layout(values: NDArray[Any]) -> NDArray[Any]:
    """Make an array C-contiguous and writable, because another layout would recompile a kernel."""
    return np.require(values, requirements=["C", "W"])
