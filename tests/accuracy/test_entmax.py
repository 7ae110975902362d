"""Entmax at a large alpha, where the smallest element of the support has a huge derivative."""

import mpmath
import numpy as np
import pytest
from mpmath import mpf

import nonlin as nl


def compute_exact_value_and_vjp(x, grad, alpha):
    """Solve for the smallest nonzero probability, because the threshold itself would need thousands of bits."""
    a = mpf(alpha) - 1
    scores = [a * mpf(element) for element in x]

    def compute_probabilities(min_score, min_probability):
        return [(z - min_score + min_probability**a) ** (1 / a) if z >= min_score else mpf(0) for z in scores]

    min_score = min(z for z in scores if sum(compute_probabilities(z, mpf(0))) < 1)  # the smallest in the support
    min_probability = mpf(0)
    for step in 0.5 ** np.arange(1, 100):
        if sum(compute_probabilities(min_score, min_probability + step)) <= 1:
            min_probability += step
    probabilities = compute_probabilities(min_score, min_probability)

    weights = [probability ** (1 - a) if probability else 0 for probability in probabilities]
    with mpmath.workprec(200 + int(mpmath.log(max(weights), 2))):
        mean = mpmath.fdot(weights, grad) / mpmath.fsum(weights)
        gradient = [weight * (cotangent - mean) for weight, cotangent in zip(weights, grad, strict=True)]
        return np.array(probabilities, float), np.array(gradient, float)


@pytest.mark.parametrize("alpha", [1.7, 3, 10, 30, 100, 1000])
@pytest.mark.parametrize("scale", [1, 1e-2, 1e-12])
def test_values_and_gradients_match_mpmath(alpha, scale):
    x, grad = np.random.default_rng(0).normal(size=(2, 12)) * [[scale], [1]]
    with mpmath.workprec(200):
        value, gradient = compute_exact_value_and_vjp(x, grad, alpha)
    assert abs(nl.entmax(x, alpha=alpha) - value).max() <= 1e-12 * value.max()
    assert abs(nl.entmax.vjp(x, grad, alpha=alpha) - gradient).max() <= 1e-12 * abs(gradient).max()
