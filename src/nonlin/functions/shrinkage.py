"""Shrinkage functions, which move values toward 0, and even functions."""

import math

from nonlin.core.decorators import activation
from nonlin.core.registry import register
from nonlin.functions.sigmoidal import tanh
from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import (
    MAX_SQUARABLE,
    NEGLIGIBLE,
    assume_range,
    clamp_max,
    copysign,
    exp,
    flushable,
    fma,
    log1p,
    polynomial,
    smooth_abs,
    where,
)
from nonlin.ir.special import clamp_to_exp_range, multiply_no_nan


@register("Shrink")
@activation(
    formula="x if abs(x) > lambd else 0", derivative_formula="1 if abs(x) > lambd else 0", domain=["lambd >= 0"]
)
def hardshrink(x: Expr, lambd: float = 0.5) -> Expr:
    """The identity where abs(x) exceeds `lambd`, and 0 elsewhere.

    Use: denoising and sparse codes.

    Drawbacks: it is discontinuous, and small inputs get no gradient.

    Kinks: the value and the derivative at -lambd and lambd are 0.

    Elsewhere: this is ONNX's Shrink at its default bias of 0. With a bias of lambd, that is `softshrink`.
    """
    return where(abs(x) <= lambd, 0, x)


@register()
@activation(
    formula="sign(x) * max(abs(x) - lambd, 0)", derivative_formula="1 if abs(x) > lambd else 0", domain=["lambd >= 0"]
)
def softshrink(x: Expr, lambd: float = 0.5) -> Expr:
    """Moves every value toward 0 by `lambd`, without crossing 0: the proximal operator of an L1 penalty.

    Use: sparse coding and unrolled optimizers.

    Drawbacks: large values are biased, and small inputs get no gradient.

    Kinks: the derivative at -lambd and lambd is 0.
    """
    return where(abs(x) <= lambd, 0, x - copysign(lambd, x))


for _shrink in (hardshrink, softshrink):
    _shrink.declare_from_output()(lambda y: where(y == 0, 0, 1))


@Formula.trace
def _flush_tiny(x: Expr, min_magnitude: Expr) -> Expr:
    """Return `x`, or 0 below `min_magnitude`, where a derivative would be subnormal and slow to compute with."""
    # The annotation keeps autodiff from treating the 0 as a structural zero.
    return assume_range(where(abs(x) < min_magnitude, 0, x), -math.inf, math.inf)


_flush_tiny.declare()(lambda x: 1)


def _one_minus_tanh(a: Expr) -> Expr:
    """Return 1 - tanh(a), for a >= 0."""
    e = exp(-2 * a)
    return (e + e) / (1 + e)


def _tanhshrink_divisor(square: Expr) -> Expr:
    """Return x**3 / (x - tanh(x)), given `square` = x**2 <= 1."""
    return fma(square, polynomial("tanhshrink", square), 3)


def accurate_tanh(a: Expr) -> Expr:
    """Return tanh(a) for a >= 0, more accurately than `tanh`, for a formula that adds further rounding errors."""
    t = clamp_max(a, 1)
    return where(a < 1, fma(-t, t * t / _tanhshrink_divisor(t * t), t), 1 - _one_minus_tanh(a))


@register()
@activation(formula="x - tanh(x)", derivative_formula="tanh(x)**2")
@flushable
def tanhshrink(x: Expr) -> Expr:
    """A smooth softshrink: close to x**3 / 3 near 0, and to x - 1 for large x.

    Use: smooth denoising.

    Drawbacks: the derivative vanishes at 0, where the inputs of a newly initialized network lie.
    """
    a = smooth_abs(x)
    t = clamp_max(a, 1)
    return copysign(where(a < 1, t * t * t / _tanhshrink_divisor(t * t), a - 1 + _one_minus_tanh(a)), x)


tanhshrink.declare()(lambda x: accurate_tanh(smooth_abs(_flush_tiny(x, 1 / MAX_SQUARABLE))) ** 2)
tanhshrink.declare(order=2)(lambda x: -tanh.derivative(x, order=2))


@register()
@activation(formula="x * tanh(x)", derivative_formula="tanh(x) + x * (1 - tanh(x)**2)")
@flushable
def lisht(x: Expr) -> Expr:
    """A linearly scaled tanh: a smooth abs(x).

    Use: hidden layers where only a feature's magnitude matters.

    Drawbacks: it loses the sign, the derivative is 0 at 0, and it is not zero-centered.

    Source: Roy, Manna, Dubey and Chaudhuri, LiSHT: Non-Parametric Linearly Scaled Hyperbolic Tangent Activation
    Function for Neural Networks (2019), arXiv:1901.05894.
    """
    a = smooth_abs(x)
    square = clamp_max(a * a, 1)
    return where(a < 1, fma(-square, square / _tanhshrink_divisor(square), square), a * (1 - _one_minus_tanh(a)))


@lisht.declare()
def _(x: Expr) -> Expr:
    x = _flush_tiny(x, NEGLIGIBLE)
    return tanh(x) + multiply_no_nan(tanh.derivative(x), x)


lisht.declare(order=2)(lambda x: 2 * tanh.derivative(x) * (1 - lisht(clamp_to_exp_range(x))))


@register()
@activation(formula="log(cosh(x))", derivative_formula="tanh(x)")
@flushable
def logcosh(x: Expr) -> Expr:
    """Close to x**2 / 2 near 0, and to abs(x) - log(2) for large abs(x). Its derivative is tanh.

    Use: a smooth loss that outliers do not dominate, applied to the errors.

    Drawbacks: it loses the sign, the derivative is 0 at 0, and it is not zero-centered.

    Elsewhere: Keras's `log_cosh` is a loss: the mean of this over the errors.
    """
    a = smooth_abs(x)
    square = clamp_max(a * a, 1)
    return where(a < 1, square / fma(square, polynomial("logcosh", square), 2), a - math.log(2) + log1p(exp(-2 * a)))


logcosh.declare()(lambda x: tanh(_flush_tiny(x, NEGLIGIBLE)))
