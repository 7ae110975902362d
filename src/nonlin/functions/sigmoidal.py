"""Sigmoidal functions, which are bounded and saturate on both sides."""

from fractions import Fraction
from math import inf

from nonlin.core.decorators import activation
from nonlin.core.registry import register
from nonlin.ir.graph import Expr, ExprLike
from nonlin.ir.primitives import (
    GAUSSIAN_MAX_INPUT,
    MAX_FLOAT,
    MAX_SQUARABLE,
    clamp_max,
    clip,
    copysign,
    exact_const,
    exp,
    exp_neg_plus,
    extended_precision,
    flushable,
    fma,
    fma_product,
    horner,
    if_equal,
    scaled_exp,
    scaled_expm1,
    smooth_abs,
    where,
)
from nonlin.ir.special import INV_SQRT_2PI, clamp_normal_abs, gaussian_over_normal_tail, multiply_no_nan


@register("logistic", "expit")
@activation(formula="1 / (1 + exp(-x))", derivative_formula="sigmoid(x) * (1 - sigmoid(x))")
@flushable
def sigmoid(x: Expr) -> Expr:
    """The logistic function, which turns a score into a probability.

    Use: the output for binary and multi-label classification, and gates.

    Drawbacks: the derivative is at most 1/4 and vanishes in both tails, so deep networks learn slowly. It is not
    zero-centered.
    """
    return 1 / exp_neg_plus(x, addend=1)


@sigmoid.declare()
def _(x: Expr) -> Expr:
    e = exp(-smooth_abs(x))
    return e / fma(e, 2 + e, 1)


sigmoid.declare_from_output()(lambda y: y * (1 - y))


@register()
@activation(formula="(exp(x) - exp(-x)) / (exp(x) + exp(-x))", derivative_formula="1 - tanh(x)**2")
@flushable
def tanh(x: Expr) -> Expr:
    """The hyperbolic tangent: a sigmoid centered on 0.

    Use: recurrent states, small networks, and outputs between -1 and 1.

    Drawbacks: the derivative vanishes in both tails, so unscaled inputs or large weights stop learning.
    """
    t = scaled_expm1(-2, smooth_abs(x))
    return copysign(t / (1 - t), x)


@tanh.declare()
def _(x: Expr) -> Expr:
    e = exp(fma_product(-2, smooth_abs(x)))
    return e / horner([0.25, 0.5, 0.25], e)


tanh.declare(order=2)(lambda x: -2 * tanh(x) * tanh.derivative(x))
tanh.declare_from_output()(lambda y: (1 - y) * (1 + y))
sigmoid.declare(order=2)(lambda x: -sigmoid.derivative(x) * tanh(0.5 * x))


@register("DynamicTanh")
@activation(
    formula="scale * tanh(alpha * x) + shift",
    derivative_formula="scale * alpha * (1 - tanh(alpha * x)**2)",
    domain=["alpha is finite", "scale is finite", "shift is finite"],
)
def dyt(x: Expr, alpha: float = 0.5, scale: float = 1.0, shift: float = 0.0) -> Expr:
    """Dynamic tanh, which compresses outliers as a layer norm does, without a reduction along the row.

    Use: instead of a transformer's norms, learning one `alpha`, and a scale and a shift for each channel.

    Drawbacks: it saturates, and a large model is sensitive to the initial `alpha`.

    Source: Transformers without Normalization (2025).
    """
    return scale * tanh(multiply_no_nan(alpha, x)) + shift


dyt.declare(wrt="alpha")(lambda x, alpha, scale: multiply_no_nan(scale * tanh.derivative(multiply_no_nan(alpha, x)), x))

_DEFAULT_MU = "0.707107"
_DEFAULT_SIGMA = "0.282095"


def _standard_score(x: Expr, mu: ExprLike, sigma: ExprLike) -> Expr:
    """Return (x - mu) / sigma. The defaults are exact constants, since the normal tail amplifies any error."""
    inverse_sigma = if_equal(sigma, float(_DEFAULT_SIGMA), exact_const(1 / Fraction(_DEFAULT_SIGMA)), 1 / sigma)
    mu_high = 181 / 256  # near the default mu, and exact in every dtype
    default_difference = x + -mu_high + exact_const(Fraction(mu_high) - Fraction(_DEFAULT_MU))
    return if_equal(mu, float(_DEFAULT_MU), default_difference, x + -mu) * inverse_sigma


def _exact_gaussian(factor: Expr, z: Expr) -> Expr:
    """Return factor * exp(-z**2 / 2), with the exponent in extended precision."""
    return where(abs(z) > GAUSSIAN_MAX_INPUT, 0, scaled_exp(factor, -0.5 * (z * z), exact=True))


@register("LaplaceActivation")
@activation(
    formula="Phi((x - mu) / sigma)",
    derivative_formula="phi((x - mu) / sigma) / sigma",
    domain=["sigma > 0", "sigma is finite", "mu is finite"],
)
@flushable
def laplace(x: Expr, mu: float = float(_DEFAULT_MU), sigma: float = float(_DEFAULT_SIGMA)) -> Expr:
    """A normal distribution function, shifted and scaled to approximate squared ReLU at first, and to saturate at 1.

    Use: attention weights with no softmax, as in MEGA.

    Drawbacks: the derivative vanishes fast on both sides, and it is not zero-centered.

    Source: the activation of this name in Hugging Face Transformers.
    """
    z = _standard_score(x, mu, sigma)
    tail = _exact_gaussian(1 / gaussian_over_normal_tail(clamp_normal_abs(extended_precision(z))), z)
    return where(z < 0, tail, 1 - tail)


@laplace.declare()
def _(x: Expr, mu: Expr, sigma: Expr) -> Expr:
    return _exact_gaussian(INV_SQRT_2PI / sigma, _standard_score(x, mu, sigma))


@laplace.declare(order=2)
def _(x: Expr, mu: Expr, sigma: Expr) -> Expr:
    z = _standard_score(x, mu, sigma)
    return _exact_gaussian(-INV_SQRT_2PI / sigma / sigma * z, z)


laplace.declare(wrt="mu")(lambda x, mu, sigma: -laplace.derivative(x, mu, sigma))
laplace.declare(wrt="sigma")(lambda x, mu, sigma: sigma * laplace.derivative(x, mu, sigma, order=2))


@register()
@activation(formula="x / (1 + abs(x))", derivative_formula="1 / (1 + abs(x))**2")
@flushable
def softsign(x: Expr) -> Expr:
    """Like tanh, but it approaches its limits slowly and needs no exponential.

    Use: instead of tanh, where that saturates too early.

    Drawbacks: the derivative still vanishes, as 1 / x**2.

    Kinks: the second derivative is discontinuous at 0, and is 0 there.

    Elsewhere: JAX's second derivative at 0 is -2.
    """
    a = clamp_max(smooth_abs(x), MAX_FLOAT)
    return copysign(a / (1 + a), x)


@softsign.declare()
def _(x: Expr) -> Expr:
    return (1 / where(abs(x) > MAX_SQUARABLE, inf, 1 + abs(x))) ** 2


softsign.declare_from_output()(lambda y: (1 - abs(y)) ** 2)


def ramp_derivative(x: Expr, low: ExprLike, high: ExprLike, slope: ExprLike = 1) -> Expr:
    """Return `slope` where low < x < high, and 0 elsewhere, including at the bounds."""
    return where((x > low) & (x < high), slope, 0)


@register()
@activation(formula="clip(x / 6 + 1/2, 0, 1)", derivative_formula="1/6 if -3 < x < 3 else 0")
def hardsigmoid(x: Expr) -> Expr:
    """A piecewise linear sigmoid.

    Use: gates on hardware where an exponential is expensive.

    Drawbacks: the derivative is exactly 0 outside (-3, 3), so units can die. It is not zero-centered.

    Kinks: the derivative at -3 and 3 is 0.

    Elsewhere: Keras 2's slope is 0.2, as is the default of ONNX's HardSigmoid.
    """
    return clip(x + 3, 0, 6) / 6


hardsigmoid.declare()(lambda x: ramp_derivative(x, -3, 3, 1 / 6))
hardsigmoid.declare_from_output()(lambda y: ramp_derivative(y, 0, 1, 1 / 6))


@register()
@activation(
    formula="clip(x, min_val, max_val)",
    derivative_formula="1 if min_val < x < max_val else 0",
    domain=["min_val <= max_val"],
)
def hardtanh(x: Expr, min_val: float = -1.0, max_val: float = 1.0) -> Expr:
    """A piecewise linear tanh, which clips its input.

    Use: keeping values in a range, as for quantized networks.

    Drawbacks: the derivative is exactly 0 outside the range, so units can die.

    Kinks: the derivative at both bounds is 0.

    Elsewhere: JAX's derivative at the bounds is 1.
    """
    return clip(x, min_val, max_val)


hardtanh.declare()(lambda x, min_val, max_val: ramp_derivative(x, min_val, max_val))
hardtanh.declare_from_output()(lambda y, min_val, max_val: ramp_derivative(y, min_val, max_val))


@register()
@activation(formula="clip((x + 1) / 2, 0, 1)", derivative_formula="1/2 if -1 < x < 1 else 0")
def sparse_sigmoid(x: Expr) -> Expr:
    """A ramp from 0 at -1 to 1 at 1: sparsemax for two classes.

    Use: probabilities that can be exactly 0 or 1.

    Drawbacks: the derivative is exactly 0 outside (-1, 1), so units can die. It is not zero-centered.

    Kinks: the derivative at -1 and 1 is 0.

    Elsewhere: JAX's derivative at -1 and 1 is 1/4.

    Source: Blondel, Martins and Niculae, Learning with Fenchel-Young Losses (2019), arXiv:1901.02324.
    """
    return 0.5 * clip(x + 1, 0, 2)


sparse_sigmoid.declare()(lambda x: ramp_derivative(x, -1, 1, 0.5))
sparse_sigmoid.declare_from_output()(lambda y: ramp_derivative(y, 0, 1, 0.5))
