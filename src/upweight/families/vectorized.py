"""Links for long arrays. NumPy calls libm once per element on most processors."""

from collections.abc import Callable

import numpy as np

from upweight.base.arrays import Floats, pad_array, to_kernel_array
from upweight.base.jit import kernel
from upweight.families.base import Family
from upweight.families.binomial import Binomial
from upweight.families.gaussian import Gaussian
from upweight.families.log_link import LogLinkFamily
from upweight.numerics.simd import VECTOR_WIDTH, load_unaligned, store

# Only the inverse link of any other family is known to compile.
_COMPILED_FAMILIES = Binomial | LogLinkFamily


def has_compiled_link(family: Family) -> bool:
    """Return whether kernels may call `family.apply_link`."""
    return isinstance(family, Gaussian | _COMPILED_FAMILIES)


def compute_link(family: Family, means: Floats) -> Floats:
    """Return `family.apply_link(means)`, to rounding."""
    if not isinstance(family, _COMPILED_FAMILIES):
        return np.asarray(family.apply_link(means))
    return _map_elements(_apply_link, family, means)


def compute_inverse_link(family: Family, predictors: Floats) -> Floats:
    """Return `family.apply_inverse_link(predictors)`, to rounding."""
    if not isinstance(family, _COMPILED_FAMILIES):
        return np.asarray(family.apply_inverse_link(predictors))
    return _map_elements(_apply_inverse_link, family, predictors)


def _map_elements(function: Callable[..., None], family: Family, array: Floats) -> Floats:
    values = pad_array(to_kernel_array(array.reshape(-1)), max(array.size, VECTOR_WIDTH))
    function(family, values, out := np.empty(len(values)))
    return out[: array.size].reshape(array.shape)


@kernel
def _apply_link(family: Family, values: Floats, out: Floats) -> None:
    for first in range(0, len(values), VECTOR_WIDTH):
        start = min(first, len(values) - VECTOR_WIDTH)
        store(out[start:], 0, family.apply_link(load_unaligned(values, start)))


@kernel
def _apply_inverse_link(family: Family, values: Floats, out: Floats) -> None:
    for first in range(0, len(values), VECTOR_WIDTH):
        start = min(first, len(values) - VECTOR_WIDTH)
        store(out[start:], 0, family.apply_inverse_link(load_unaligned(values, start)))
