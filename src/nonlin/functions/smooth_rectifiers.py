"""Smooth approximations of ReLU, and related functions."""

from math import inf

from nonlin.core.decorators import activation
from nonlin.core.registry import register
from nonlin.functions.sigmoidal import ramp_derivative, sigmoid, sparse_sigmoid
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import (
    MAX_SQUARABLE,
    clamp_max,
    clamp_min,
    clip,
    exp,
    expm1,
    flushable,
    fma,
    fma_product,
    log1p,
    smooth_abs,
    sqrt,
    where,
)
from nonlin.ir.special import clamp_to_finite, multiply_no_nan


@register()
@activation(formula="log(1 + exp(beta * x)) / beta", derivative_formula="sigmoid(beta * x)", domain=["beta > 0"])
@flushable
def softplus(x: Expr, beta: float = 1.0) -> Expr:
    """A smooth ReLU that is always positive. Its derivative is the sigmoid.

    Use: outputs that must be positive, such as a variance.

    Drawbacks: it costs an exponential and a logarithm, the derivative vanishes for large negative inputs, and it is not
    zero-centered.

    Elsewhere: PyTorch returns x itself once beta * x exceeds 20, which is a visible error in float64.

    Source: Dugas et al., Incorporating Second-Order Functional Knowledge for Better Option Pricing (2000), NeurIPS.
    """
    return clamp_min(x, 0) + log1p(exp(-smooth_abs(clamp_to_finite(beta) * x))) / beta


@softplus.declare()
def _(x: Expr, beta: Expr) -> Expr:
    e = exp(-smooth_abs(clamp_to_finite(beta) * x))  # shared with the value, where a kernel needs both
    return where(x < 0, e, 1) / (1 + e)


softplus.declare(order=2)(lambda x, beta: clamp_to_finite(beta) * sigmoid.derivative(clamp_to_finite(beta) * x))
softplus.declare_from_output()(lambda y, beta: -expm1(-clamp_to_finite(beta) * y))


@softplus.declare(wrt="beta")
def _(x: Expr, beta: Expr) -> Expr:
    a = smooth_abs(clamp_to_finite(beta) * x)
    return -(multiply_no_nan(sigmoid(-a), a) + softplus(-a)) / beta / beta


def _sqrtsoftplus_terms(x: Expr) -> tuple[Expr, Expr]:
    """Return whether x is in the tail where sqrt(softplus(x)) = exp(x / 2), and that value or else exp(-abs(x))."""
    is_tail = x < -40
    return is_tail, exp(-smooth_abs(where(is_tail, 0.5 * x, x)))


@register("SqrtSoftplusActivation")
@activation(formula="sqrt(softplus(x))", derivative_formula="sigmoid(x) / (2 * sqrt(softplus(x)))")
@flushable
def sqrtsoftplus(x: Expr) -> Expr:
    """The square root of softplus: always positive, unbounded, and slowly growing.

    Use: the scores with which a mixture of experts routes its tokens.

    Drawbacks: the derivative vanishes on both sides, and it is not zero-centered.

    Source: the activation of this name in Hugging Face Transformers.
    """
    is_tail, e = _sqrtsoftplus_terms(x)
    return where(is_tail, e, sqrt(clamp_min(x, 0) + log1p(e)))


@sqrtsoftplus.declare()
def _(x: Expr) -> Expr:
    is_tail, e = _sqrtsoftplus_terms(x)
    return 0.5 * where(is_tail, e, where(x < 0, e, 1) / ((1 + e) * sqrtsoftplus(x)))


@sqrtsoftplus.declare(order=2)
def _(x: Expr) -> Expr:
    is_tail, _ = _sqrtsoftplus_terms(x)
    derivative = sqrtsoftplus.derivative(x)
    return derivative * where(is_tail, 0.5, sigmoid(-x) - derivative / sqrtsoftplus(x))


@register()
@activation(formula="log(sigmoid(x))", derivative_formula="1 - sigmoid(x)")
@flushable
def log_sigmoid(x: Expr) -> Expr:
    """The logarithm of the sigmoid, without the underflow of composing the two.

    Use: log-probabilities in losses.

    Drawbacks: it is never positive, and the derivative vanishes for large positive inputs.
    """
    return -softplus(-x)


log_sigmoid.declare_from_output()(lambda y: -expm1(y))


def _half_hypotenuse(x: Expr, b: Expr | float) -> Expr:
    """Return sqrt(x**2 + b) / 2, without overflow in the square."""
    half = fma_product(0.5, smooth_abs(x))
    clamped = clamp_max(half, MAX_SQUARABLE)
    return where(half > MAX_SQUARABLE, half, sqrt(fma(clamped, clamped, 0.25 * b)))


@register()
@activation(
    formula="(x + sqrt(x**2 + b)) / 2",
    derivative_formula="(1 + x / sqrt(x**2 + b)) / 2",
    domain=["b > 0", "b is finite"],
)
@flushable
def squareplus(x: Expr, b: float = 4.0) -> Expr:
    """An alternative to softplus that needs only arithmetic and a square root.

    Use: positive outputs, where an exponential is expensive or the negative tail should decay slowly.

    Drawbacks: it approaches 0 only as 1 / abs(x), so it is never sparse. It is not zero-centered.

    Source: Barron, Squareplus: A Softplus-Like Algebraic Rectifier (2021), arXiv:2112.11687.
    """
    positive_branch = fma_product(0.5, smooth_abs(x)) + _half_hypotenuse(x, b)
    return where(x < 0, 0.25 * b / positive_branch, positive_branch)  # f(x) * f(-x) = b / 4


@squareplus.declare()
def _(x: Expr, b: Expr) -> Expr:
    # Treat a huge x as infinite, since its derivative would be subnormal and slow to compute with.
    a = where(abs(x) > MAX_SQUARABLE * sqrt(0.25 * b), inf, smooth_abs(x))
    negative_derivative = 0.5 * squareplus(-a, b) / _half_hypotenuse(a, b)
    return where(x < 0, negative_derivative, 1 - negative_derivative)


@squareplus.declare(order=2)
def _(x: Expr, b: Expr) -> Expr:
    r = 1 / _half_hypotenuse(x, b)
    return fma_product(fma_product(b / 16 * r, r), r)  # r**3 alone is out of range for a huge or tiny b


squareplus.declare(wrt="b")(lambda x, b: 0.125 / _half_hypotenuse(x, b))
squareplus.declare_from_output()(lambda y, b: 1 / (1 + 0.25 * b / y / y))


@register()
@activation(formula="0 if x <= -1 else x if x >= 1 else (x + 1)**2 / 4", derivative_formula="clip((x + 1) / 2, 0, 1)")
def sparse_plus(x: Expr) -> Expr:
    """ReLU with a parabola between -1 and 1. Its derivative is `sparse_sigmoid`.

    Use: a smooth rectifier that still gives exact zeros.

    Drawbacks: units can die below -1, and it is not zero-centered.

    Kinks: the second derivative at -1 and 1 is 0.
    """
    return where(x >= 1, x, sparse_sigmoid(x) ** 2)


sparse_plus.declare()(lambda x: sparse_sigmoid(x))
sparse_plus.declare_from_output()(lambda y: where(y == 0, 0, sqrt(clamp_max(y, 1))))


@register("hard_silu")
@activation(formula="x * clip(x / 6 + 1/2, 0, 1)", derivative_formula="0 if x <= -3 else 1 if x >= 3 else x / 3 + 1/2")
@flushable
def hardswish(x: Expr) -> Expr:
    """Swish with a piecewise linear sigmoid.

    Use: mobile and quantized networks.

    Drawbacks: units can die below -3, and it is not zero-centered.

    Kinks: the derivative is 0 at -3 and 1 at 3.

    Source: Howard et al., Searching for MobileNetV3 (2019), arXiv:1905.02244.
    """
    clamped = clip(x, -3, 3)
    return where(x >= 3, x, clamped * (clamped + 3) / 6)


hardswish.declare()(lambda x: where(x >= 3, 1, ramp_derivative(x, -3, 3, (x + 1.5) / 3)))
