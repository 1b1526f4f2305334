"""Properties of every registered family, and the use of families in kernels."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

import upweight as uw
from upweight.base.jit import kernel
from upweight.families.gaussian import Gaussian
from upweight.families.registry import FAMILIES, create_family
from upweight.numerics.simd import broadcast, load_vector, store

LINEAR_PREDICTOR = np.linspace(-3, 4, 8)
parametrize_families = pytest.mark.parametrize(
    "family", list(map(create_family, FAMILIES)), ids=repr
)


@kernel
def evaluate_in_kernel(family, y, linear_predictor, out):
    vector = load_vector(linear_predictor, 0)
    mean = family.apply_inverse_link(vector)
    gradient, hessian = family.compute_gradient_hessian(y, mean)
    store(out, 0, mean)
    store(out, 1, gradient)
    store(out, 2, family.limit_hessian(gradient, broadcast(hessian), vector))


def evaluate_in_numpy(family, y):
    mean = family.apply_inverse_link(LINEAR_PREDICTOR)
    gradient, hessian = family.compute_gradient_hessian(y, mean)
    return [mean, gradient, family.limit_hessian(gradient, hessian, LINEAR_PREDICTOR)]


@parametrize_families
def test_gradient_and_hessian_match_finite_differences(family):
    y, step = np.ones(8), 1e-5
    mean, lower, upper = (
        family.apply_inverse_link(LINEAR_PREDICTOR + shift) for shift in (0, -step, step)
    )
    deviance_change = family.compute_deviance(y, upper) - family.compute_deviance(y, lower)
    # The expected Hessian is the gradient's derivative where the target equals the mean.
    gradients = [family.compute_gradient_hessian(mean, shifted)[0] for shifted in (lower, upper)]
    gradient, hessian = family.compute_gradient_hessian(y, mean)

    assert_allclose(gradient, deviance_change / (4 * step), atol=1e-7)
    assert_allclose(hessian, (gradients[1] - gradients[0]) / (2 * step), rtol=1e-6)
    assert_allclose(family.compute_loss(y, LINEAR_PREDICTOR), family.compute_deviance(y, mean) / 2)


@parametrize_families
def test_inverse_link_stays_in_range_and_propagates_nan(family):
    with np.errstate(over="raise"):
        mean = family.apply_inverse_link(np.array([-1e6, 1e6, np.nan]))

    assert ((family.min_mean <= mean[:2]) & (mean[:2] <= family.max_mean)).all()
    assert np.isfinite(mean).tolist() == [True, True, False]
    assert family.is_bounded == np.isfinite([family.min_mean, family.max_mean]).all()


@parametrize_families
def test_find_invalid_targets_accepts_missing_values(family):
    actual = family.find_invalid_targets(np.array([1, np.nan, -np.inf]))

    assert actual.tolist() == [False, False, True]


@parametrize_families
def test_kernel_methods_match_numpy(family):
    actual = np.empty((3, 8))
    evaluate_in_kernel(family, 1.0, LINEAR_PREDICTOR, actual)

    assert_allclose(actual, evaluate_in_numpy(family, 1.0), rtol=1e-13, atol=1e-15)


def test_kernel_reads_parameters_and_is_recompiled_for_a_redefined_family():
    @dataclass(frozen=True)
    class Scaled(Gaussian):
        scale: float

        def apply_inverse_link(self, linear_predictor):
            return self.scale * linear_predictor

    first_definition = Scaled

    @dataclass(frozen=True)
    class Scaled(Gaussian):
        scale: float

        def apply_inverse_link(self, linear_predictor):
            return linear_predictor / self.scale

    for family, factor in (first_definition(2.0), 2), (first_definition(3), 3), (Scaled(4.0), 0.25):
        actual = np.empty((3, 8))
        evaluate_in_kernel(family, 1.0, LINEAR_PREDICTOR, actual)
        assert_allclose(actual[0], factor * LINEAR_PREDICTOR)


def test_create_family_suggests_the_closest_name():
    with pytest.raises(uw.ParameterError, match="gaussian") as error:
        create_family("gausian")

    assert error.value.parameter == "family"
