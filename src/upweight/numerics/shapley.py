"""Shapley values of a black-box function, from pairs of opposite orderings of its inputs.

Along an ordering, the inputs change one at a time from a reference to their actual values, and each
is credited with the resulting change in the output. The credits of any ordering sum to
f(actual) - f(reference). One pair is exact if no three inputs interact.
"""

from collections.abc import Callable

import numpy as np

from upweight.base.arrays import Bools, Floats
from upweight.numerics.sample_weights import SEED

_MAX_ELEMENTS = 2_000_000  # of the inputs of one evaluation


def compute_shapley_values(
    evaluate: Callable[[slice, Bools], Floats],
    shape: tuple[int, int],
    row_size: int,
    pair_index: int = 0,
) -> Floats:
    """Average each input's credit over one pair of orderings, which all rows share.

    Parameters
    ----------
    evaluate
        From a slice of rows and masks (points, inputs) of the inputs that have their actual value,
        it returns (points, rows, outputs).
    shape
        The numbers of rows and of inputs. Both are positive.
    row_size
        The number of elements that `evaluate` allocates for each point and row.
    pair_index
        Selects the orderings.

    Returns
    -------
    (rows, inputs, outputs)
    """
    row_count, input_count = shape
    ranks = np.random.default_rng([SEED, pair_index]).permutation(input_count)
    masks = ranks < np.arange(input_count + 1)[:, None]
    block_size = max(1, _MAX_ELEMENTS // (len(masks) * row_size))
    blocks = []
    for start in range(0, row_count, block_size):
        rows = slice(start, start + block_size)
        differences = evaluate(rows, masks) - evaluate(rows, ~masks)
        blocks.append(np.diff(differences, axis=0)[ranks].swapaxes(0, 1) / 2)
    return np.concatenate(blocks)
