"""SIMD vector operations against NumPy."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from upweight.base.jit import kernel
from upweight.numerics.simd import allocate_vectors, exp2, grow_vectors, load, store


@kernel
def apply_exp2(values, out):
    for i in range(len(values)):
        store(out, i, exp2(load(values, i)))


@kernel
def apply_numpy_functions(values, out):
    x = load(values, 0)
    store(out, 0, -x)
    store(out, 1, np.abs(x))
    store(out, 2, np.exp(x))
    store(out, 3, np.log(np.abs(x)))
    store(out, 4, np.maximum(x, 0.5))
    store(out, 5, np.minimum(x, 0.5))


def test_exp2_matches_numpy():
    edge_cases = [0, -1, 1, -1022, -1100, -np.inf, np.nan, 1023]
    values = np.vstack([np.random.default_rng(0).uniform(-1000, 1000, (500, 8)), edge_cases])
    actual = np.empty_like(values)
    apply_exp2(values, actual)

    assert_allclose(actual, np.exp2(values), rtol=1e-15)
    assert actual[-1, 0] == 1


@kernel
def apply_log(values, out):
    for i in range(len(values)):
        store(out, i, np.log(load(values, i)))


def test_log_matches_numpy():
    edge_cases = [0, -1, 1, 5e-324, 1.7e308, -np.inf, np.nan, np.inf]
    logs = np.random.default_rng(0).uniform(-1, 1, (500, 8)) * np.geomspace(1e-9, 700, 8)
    values = np.vstack([np.exp(logs), edge_cases])
    actual = np.empty_like(values)
    apply_log(values, actual)

    with np.errstate(divide="ignore", invalid="ignore"):
        assert_allclose(actual, np.log(values), rtol=1e-15)


def test_numpy_functions_accept_vectors_and_propagate_nan():
    x = np.array([-30, -2, -0.1, 0.25, 0.5, 3, 40, np.nan])
    actual = np.empty((6, 8))
    apply_numpy_functions(x[None], actual)

    expected = [-x, abs(x), np.exp(x), np.log(abs(x)), np.maximum(x, 0.5), np.minimum(x, 0.5)]
    assert_allclose(actual, expected, rtol=1e-14)


def test_grow_vectors_pads_with_zeros_and_stays_aligned():
    original = allocate_vectors(2, 3)
    original[:] = np.arange(48).reshape(2, 3, 8)
    actual = grow_vectors(original, 4, 5)

    assert_array_equal(actual, np.pad(original, [(0, 2), (0, 2), (0, 0)]))
    assert original.ctypes.data % 64 == actual.ctypes.data % 64 == 0
