"""Special functions that are formulas of the primitives, such as erf and atan, and subexpressions they share."""

import math

from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr, ExprLike
from nonlin.ir.primitives import (
    GAUSSIAN_MAX_INPUT,
    MAX_FLOAT,
    assume_range,
    by_precision,
    clamp_max,
    clip,
    copysign,
    fma,
    polynomial,
    scaled_exp,
    scaled_expm1,
    smooth_abs,
    sqrt,
    where,
)

INV_SQRT_2PI = 1 / math.sqrt(2 * math.pi)


def _gaussian_over_tail(name: str, a: Expr, value_at_zero: float, asymptotic_slope: float) -> Expr:
    """Return a Gaussian divided by its tail's area. The linear term dominates, which hides the fit's rounding error."""
    fitted = polynomial(f"{name}_numerator", a) / polynomial(f"{name}_denominator", a)
    return fma(a, asymptotic_slope, fma(-a, fitted, value_at_zero))


def clamp_normal_abs(x: Expr) -> Expr:
    """Return abs(x), clamped where the normal density underflows to 0."""
    return clamp_max(smooth_abs(x), GAUSSIAN_MAX_INPUT)


def gaussian_over_normal_tail(a: Expr) -> Expr:
    """Return exp(-a**2 / 2) / Phi(-a), for a >= 0."""
    return _gaussian_over_tail("normal", a, 2, math.sqrt(2 * math.pi))


def _clamp_erfc_abs(x: Expr) -> Expr:
    """Return abs(x), clamped where erfc underflows to 0."""
    return clamp_max(smooth_abs(x), by_precision(10.5, 27.5))


@Formula.trace
def erf(x: Expr) -> Expr:
    a = clamp_max(smooth_abs(x), by_precision(4.2, 6.1))  # erf rounds to 1 from here
    return copysign(scaled_expm1(-1, assume_range(fma(a, polynomial("erf", a), a), 0, 40)), x)


@erf.declare()
def _erf_derivative(x: Expr) -> Expr:
    a = _clamp_erfc_abs(x)
    return scaled_exp(2 / math.sqrt(math.pi), -(a * a), exact=True)


erf.derivative_text = "2 / sqrt(pi) * exp(-x**2)"


@Formula.trace
def erfc(x: Expr) -> Expr:
    a = _clamp_erfc_abs(x)
    tail = scaled_exp(1 / _gaussian_over_tail("erfc", a, 1, math.sqrt(math.pi)), -(a * a), exact=True)
    return where(x < 0, 2 - tail, tail)


erfc.declare()(lambda x: -_erf_derivative(x))
erfc.derivative_text = "-2 / sqrt(pi) * exp(-x**2)"


def clamp_to_finite(parameter: ExprLike) -> Expr:
    """Replace +-inf in `parameter` by the largest float, to avoid inf * 0. This is free for a constant."""
    return where(parameter == math.inf, MAX_FLOAT, where(parameter == -math.inf, -MAX_FLOAT, parameter))


@Formula.trace
def multiply_no_nan(weight: Expr, x: Expr) -> Expr:
    """Return weight * x, but 0 where `weight` is 0, even if `x` is infinite."""
    return where(weight == 0, 0, weight * x)


multiply_no_nan.declare(wrt=0)(lambda weight, x: x)
multiply_no_nan.declare(wrt=1)(lambda weight, x: weight)


def clamp_to_exp_range(x: Expr) -> Expr:
    """Clamp `x` where exp(-abs(x)) is 0 in every dtype, so that their product and its derivatives are 0 at +-inf."""
    return clip(x, -800, 800)


@Formula.trace
def rsqrt(x: Expr) -> Expr:
    return 1 / sqrt(x)


rsqrt.declare()(lambda x: -0.5 * rsqrt(x) / x)
rsqrt.derivative_text = "-0.5 * x**-1.5"


@Formula.trace
def atan(x: Expr) -> Expr:
    a = smooth_abs(x)
    t = where(a > 1, 1 / a, a)
    angle = fma(t * (t * t), polynomial("atan", t * t), t)
    return copysign(where(a > 1, math.pi / 2 - angle, angle), x)


atan.declare()(lambda x: 1 / fma(x, x, 1))
atan.declare(order=2)(lambda x: -2 * (clip(x, -MAX_FLOAT, MAX_FLOAT) / fma(x, x, 1)) / fma(x, x, 1))
atan.derivative_text = "1 / (1 + x**2)"


def _half_exp(x: Expr) -> Expr:
    """Return exp(abs(x)) / 2, which is still finite just after exp(abs(x)) overflows."""
    return scaled_exp(0.5, smooth_abs(x))


@Formula.trace
def cosh(x: Expr) -> Expr:
    return _half_exp(x) + 0.25 / _half_exp(x)


@Formula.trace
def sinh(x: Expr) -> Expr:
    t = clip(x, -1, 1)
    series = fma(t * (t * t), polynomial("sinh", t * t), t)
    return where(abs(x) < 1, series, copysign(_half_exp(x) - 0.25 / _half_exp(x), x))


sinh.declare()(lambda x: cosh(x))
sinh.derivative_text = "cosh(x)"
cosh.declare()(lambda x: sinh(x))
cosh.derivative_text = "sinh(x)"
