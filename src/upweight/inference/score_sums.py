"""Running sums of a model's scores over time blocks and groups, which reveal dependent rows.

A row's score vector is s = w * (h, g, g * x), for its weight w and the gradient g and Hessian h of
its loss. The variance of a coefficient with influence vector a, under each assumption about
dependence, is a' P a for one sum P of outer products:

    rows          s s' / frequency over rows
    blocks[k]     S S' over the sums S of blocks of 4 ** k timestamps
    pairs[k]      (S + S_previous)(S + S_previous)' over the same blocks
    groups        S S' over the sums S of groups

Nothing decays, because dependence is hard to see in the few timestamps that a fast decay leaves.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints, Records, pad_array, to_kernel_array
from upweight.base.buffers import allocate_reusable
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.base.stored import ShapeChecker, stored

MAX_SCORE_FEATURES = 62
WEIGHT, GRADIENT, FIRST_FEATURE = range(3)  # the entries of a score vector
BLOCK_SIZES = (1, 4, 16, 64)  # in timestamps
_LEVEL_COUNT = len(BLOCK_SIZES)
# The forms of one residual, in the last axis of `ScoreForms.values`.
BLOCK_FORMS, PAIR_FORMS = slice(0, _LEVEL_COUNT), slice(_LEVEL_COUNT, 2 * _LEVEL_COUNT)
GROUP_FORM, ROW_FORM = 2 * _LEVEL_COUNT, 2 * _LEVEL_COUNT + 1
_OPEN, _PREVIOUS = range(2)
_MIN_ORIGIN = 100.5

TOTALS = np.dtype(
    [
        ("time_count", float),
        ("weight_sum", float),
        ("lifetime_sum", float),  # of each row's weight times its group's age, in timestamps
        ("first_square_sum", float),  # of the gradients of the first and of the last residual
        ("last_square_sum", float),
    ]
)


class ScoreRows(NamedTuple):
    """Rows in time order, and sorted by model within a timestamp."""

    row_offsets: Ints  # (timestamps + 1,)
    x: Floats  # (rows, features) in column-major order; transposed in the kernel
    gradients: Floats  # (residuals, rows): w * g, or 0 without a prediction
    weight: Floats  # w * h, or 0 without a prediction
    frequency: Floats
    group: Ints

    def compute_row_products(self) -> Floats:
        """Return the packed sum of s s' / frequency, for the first residual."""
        scores = np.empty((FIRST_FEATURE + self.x.shape[1], len(self.weight)))
        root = np.sqrt(self.frequency)
        scores[WEIGHT], scores[GRADIENT] = self.weight / root, self.gradients[0] / root
        np.multiply(self.x.T, scores[GRADIENT], out=scores[FIRST_FEATURE:])
        return _pack_triangle(scores @ scores.T)


class ScoreRequests(NamedTuple):
    available_row_count: Ints  # (requests,), ascending
    model_index: Ints  # (requests,), negative for a model with no rows
    vectors: Floats  # (requests, residuals, vectors, score size)


class ScoreForms(NamedTuple):
    # (requests, residuals, vectors, forms): a' P a. NumPy is slow along a short axis, so requests
    # are adjacent in memory. In the kernel, they are the last axis.
    values: Floats
    totals: Records  # (requests,) of `TOTALS`


class _KernelState(NamedTuple):
    totals: Records
    row_products: Floats
    block_products: Floats
    block_sums: Floats
    group_sums: Floats
    group_starts: Floats


@stored
@dataclass
class ScoreSums:
    """The sums of each model. Outer products are packed lower triangles."""

    per_group: bool  # whether each group is a model
    totals: Records  # (models,)
    row_products: Floats  # (models, packed size)
    block_products: Floats  # (models, residuals, blocks then pairs, packed size)
    block_sums: Floats  # (models, residuals, open and previous, levels, score size)
    group_sums: Floats  # (groups, residuals, score size); empty with `per_group`
    group_starts: Floats  # (groups,): the count of each group's first timestamp
    # Subtracted from x, whose outer products would otherwise cancel. None before the first row.
    origin: Floats | None = field(default=None, kw_only=True)
    # On a worker, this receives the rows and their row products, and the sums do not change.
    log: list[tuple[ScoreRows, Floats]] | None = field(
        default=None, kw_only=True, metadata={"saved": False}
    )

    @classmethod
    def create(cls, per_group: bool, residual_count: int = 1) -> Self:
        """Create empty sums, for `residual_count` predictions of each row."""
        shapes = _get_shapes(0, 0, residual_count, FIRST_FEATURE)
        return cls(per_group, np.zeros(0, TOTALS), *map(np.zeros, shapes))

    @property
    def score_size(self) -> int:
        return int(self.block_sums.shape[-1])

    def check_shapes(self, shapes: ShapeChecker) -> None:
        _, residual_count, *_ = self.block_sums.shape
        shapes.expect_index(residual_count - 1, 2)
        sizes = len(self.totals), len(self.group_starts), residual_count, self.score_size
        arrays = map(np.zeros, _get_shapes(*sizes))
        shapes.expect_like(ScoreSums(self.per_group, np.zeros(sizes[0], TOTALS), *arrays))

    def center_features(self, x: Floats, weight: Floats, row_offsets: Ints) -> Floats:
        """Return `x` less `origin`: the first timestamp's means, where those are large."""
        if self.origin is None and len(x):
            first_rows = slice(row_offsets[1])
            means = np.average(x[first_rows], axis=0, weights=weight[first_rows])
            self.origin = np.where(np.abs(means) > _MIN_ORIGIN, means, 0.0)
        origin = self.get_origin(x.shape[1])
        return x - origin if origin.any() else x

    def get_origin(self, feature_count: int) -> Floats:
        """Return `origin`, with zeros for later columns."""
        return pad_array(np.zeros(0) if self.origin is None else self.origin, feature_count)

    def start_log(self) -> list[tuple[ScoreRows, Floats]]:
        """Divert the arguments of `add_rows` to the returned list, for a pooled model."""
        self.log = []
        return self.log

    def add_rows(self, rows: ScoreRows, row_products: Floats | None = None) -> None:
        """Add `rows`. `row_products` is the result of `rows.compute_row_products()`, if known."""
        if not len(rows.weight):
            return
        if row_products is None and not self.per_group:
            row_products = rows.compute_row_products()
        if self.log is not None and row_products is not None:
            self.log.append((rows, row_products))
            return
        state = self._grow_state(rows)
        vars(self).update(state._asdict())
        no_indices = np.empty(0, dtype=np.int64)
        requests = ScoreRequests(no_indices, no_indices, np.empty((0, 0, 0, 0)))
        self._run_kernel(state, rows, requests, includes_rows=row_products is None)
        if row_products is not None:
            self.row_products[0, : len(row_products)] += row_products

    def compute_forms(self, rows: ScoreRows, requests: ScoreRequests) -> ScoreForms:
        """Evaluate `requests` part of the way through `rows`, without changing these sums."""
        state = self._grow_state(rows)
        if len(rows.weight):
            state = _KernelState(*(array.copy() for array in state))
        vectors = pad_array(
            requests.vectors, *requests.vectors.shape[:3], state.block_sums.shape[-1]
        )
        requests = requests._replace(vectors=np.ascontiguousarray(vectors))
        return self._run_kernel(state, rows, requests, includes_rows=True)

    def _grow_state(self, rows: ScoreRows) -> _KernelState:
        """Return the arrays, padded where `rows` needs more models, groups or features."""
        group_count = int(rows.group.max(initial=-1)) + 1
        model_count = max(len(self.totals), group_count if self.per_group else 1)
        group_count = 0 if self.per_group else max(len(self.group_starts), group_count)
        score_size = max(self.score_size, FIRST_FEATURE + rows.x.shape[1])
        shapes = _get_shapes(model_count, group_count, len(rows.gradients), score_size)
        arrays = (getattr(self, name) for name in _KernelState._fields[1:])
        padded = (pad_array(array, *shape) for array, shape in zip(arrays, shapes, strict=True))
        return _KernelState(pad_array(self.totals, model_count), *padded)

    def _run_kernel(
        self, state: _KernelState, rows: ScoreRows, requests: ScoreRequests, includes_rows: bool
    ) -> ScoreForms:
        request_count, residual_count = len(requests.model_index), len(rows.gradients)
        values = allocate_reusable(*requests.vectors.shape[1:3], ROW_FORM + 1, request_count)
        values.fill(0.0)
        forms = ScoreForms(values, np.zeros(request_count, TOTALS))
        sums = state.group_sums.transpose(1, 2, 0)
        group_products = _pack_triangle(sums @ sums.mT) if request_count else np.empty((0, 0))
        scratch = np.zeros((residual_count + 1, state.block_sums.shape[-1]))
        rows = ScoreRows(*map(to_kernel_array, rows._replace(x=rows.x.T)))
        _accumulate_scores(
            state, rows, self.per_group, includes_rows, group_products, requests, forms, scratch
        )
        return forms._replace(values=np.moveaxis(values, -1, 0))


def _get_shapes(
    model_count: int, group_count: int, residual_count: int, score_size: int
) -> list[tuple[int, ...]]:
    packed_size = score_size * (score_size + 1) // 2
    return [
        (model_count, packed_size),
        (model_count, residual_count, 2 * _LEVEL_COUNT, packed_size),
        (model_count, residual_count, 2, _LEVEL_COUNT, score_size),
        (group_count, residual_count, score_size),
        (group_count,),
    ]


def _pack_triangle(matrices: Floats) -> Floats:
    return np.ascontiguousarray(matrices[..., np.tri(matrices.shape[-1], dtype=bool)])


@kernel
def _accumulate_scores(
    state: _KernelState,
    rows: ScoreRows,
    per_group: bool,
    includes_rows: bool,
    group_products: Floats,
    requests: ScoreRequests,
    forms: ScoreForms,
    scratch: Floats,
) -> None:
    """Add `rows` to `state`, and write `forms` at the `requests`.

    `group_products` is (residuals, packed size), or empty without requests. `scratch` is zero, of
    shape (residuals + 1, score size). `state.row_products` changes only if `includes_rows`.
    """
    offsets, request = rows.row_offsets, 0
    for t in range(len(offsets)):
        while request < len(forms.totals) and requests.available_row_count[request] <= offsets[t]:
            model = requests.model_index[request]
            if 0 <= model < len(state.totals):
                forms.totals[request] = state.totals[model]
                vectors = requests.vectors[request]
                _write_forms(state, model, group_products, vectors, forms.values, request)
            request += 1
        start = offsets[t]
        while t + 1 < len(offsets) and start < offsets[t + 1]:
            model, stop = rows.group[start] if per_group else 0, start
            totals, has_weight = state.totals[model], False
            while stop < offsets[t + 1] and (not per_group or rows.group[stop] == model):
                if rows.weight[stop] > 0:
                    has_weight = True
                    _add_row(state, model, rows, stop, includes_rows, group_products, scratch)
                stop += 1
            start = stop
            if has_weight:
                totals.time_count += 1
                for residual in range(len(rows.gradients)):
                    products = state.block_products[model, residual]
                    sums = state.block_sums[model, residual]
                    _add_timestamp(products, sums, scratch[residual], int(totals.time_count))


@inline_helper
def _add_row(
    state: _KernelState,
    model: int,
    rows: ScoreRows,
    row: int,
    includes_rows: bool,
    group_products: Floats,
    scratch: Floats,
) -> None:
    """Add the row's scores to its timestamp's sums in `scratch`, and to its group's sums."""
    totals, group, score = state.totals[model], rows.group[row], scratch[-1]
    weight, inverse_frequency = rows.weight[row], 1 / rows.frequency[row]
    has_groups = len(state.group_starts) > 0
    totals.weight_sum += weight
    totals.first_square_sum += rows.gradients[0, row] ** 2 * inverse_frequency
    totals.last_square_sum += rows.gradients[-1, row] ** 2 * inverse_frequency
    if has_groups:
        state.group_starts[group] = state.group_starts[group] or totals.time_count + 1
        totals.lifetime_sum += weight * (totals.time_count + 1.5 - state.group_starts[group])
    for residual in range(len(rows.gradients)):
        score[WEIGHT], score[GRADIENT] = weight, rows.gradients[residual, row]
        for j in range(len(rows.x)):
            score[FIRST_FEATURE + j] = rows.gradients[residual, row] * rows.x[j, row]
        _add_vector(scratch[residual], score)
        if includes_rows and not residual:
            _add_outer_product(state.row_products[model], score, inverse_frequency)
        if has_groups:
            group_sum = state.group_sums[group, residual]
            if len(group_products):
                _add_outer_product(group_products[residual], group_sum, -1.0)
            _add_vector(group_sum, score)
            if len(group_products):
                _add_outer_product(group_products[residual], group_sum, 1.0)


@inline_helper
def _add_timestamp(products: Floats, sums: Floats, scores: Floats, time_count: int) -> None:
    """Move `scores` into the open block of each level, and close the blocks that are full."""
    for level in range(_LEVEL_COUNT):
        block, previous = sums[_OPEN, level], sums[_PREVIOUS, level]
        _add_vector(block, scores)
        if time_count % BLOCK_SIZES[level] == 0:
            _add_vector(previous, block)
            _add_outer_product(products[level], block, 1.0)
            _add_outer_product(products[_LEVEL_COUNT + level], previous, 1.0)
            for j in range(len(block)):
                previous[j], block[j] = block[j], 0.0
    for j in range(len(scores)):
        scores[j] = 0.0


@kernel_helper
def _write_forms(
    state: _KernelState,
    model: int,
    group_products: Floats,
    vectors: Floats,
    out: Floats,
    request: int,
) -> None:
    """Write `out` (residuals, vectors, forms, requests), counting each open block as closed."""
    for residual in range(len(out)):
        products, sums = state.block_products[model, residual], state.block_sums[model, residual]
        for k in range(out.shape[1]):
            vector, forms = vectors[residual, k], out[residual, k]
            first, stop = 0, len(vector)  # most vectors start or end with zeros
            while first < stop and vector[first] == 0:
                first += 1
            while first < stop and vector[stop - 1] == 0:
                stop -= 1
            for level in range(_LEVEL_COUNT):
                block = previous = 0.0
                for j in range(np.uintp(first), np.uintp(stop)):
                    block += vector[j] * sums[_OPEN, level, j]
                    previous += vector[j] * sums[_PREVIOUS, level, j]
                blocks, pairs = _evaluate_forms(
                    products[level], products[_LEVEL_COUNT + level], vector, first, stop
                )
                forms[level, request] = blocks + block**2
                # The last block also pairs with zero, as the first one did.
                forms[_LEVEL_COUNT + level, request] = pairs + (block + previous) ** 2 + block**2
            forms[GROUP_FORM, request], forms[ROW_FORM, request] = _evaluate_forms(
                group_products[residual], state.row_products[model], vector, first, stop
            )


@inline_helper
def _add_vector(total: Floats, values: Floats) -> None:
    for j in range(len(total)):
        total[j] += values[j]


@inline_helper
def _add_outer_product(packed: Floats, vector: Floats, weight: float) -> None:
    offset = np.uintp(0)
    for i in range(len(vector)):
        factor = weight * vector[i]
        for j in range(np.uintp(0), np.uintp(i + 1)):
            packed[offset + j] += factor * vector[j]
        offset += np.uintp(i + 1)


@inline_helper
def _evaluate_forms(
    left: Floats, right: Floats, vector: Floats, first: int, stop: int
) -> tuple[float, float]:
    """Return v' P v for two packed matrices P, where v is zero outside `first:stop`."""
    left_total = right_total = 0.0
    for i in range(np.uintp(first), np.uintp(stop)):
        offset = i * (i + np.uintp(1)) >> np.uintp(1)
        left_sum, right_sum = left[offset + i] * vector[i] / 2, right[offset + i] * vector[i] / 2
        for j in range(np.uintp(first), i):
            left_sum += left[offset + j] * vector[j]
            right_sum += right[offset + j] * vector[j]
        left_total += 2 * left_sum * vector[i]
        right_total += 2 * right_sum * vector[i]
    return left_total, right_total
