"""The functions that a formula for `nonlin.activation` can use, in addition to arithmetic, comparisons, &, | and ~."""

from nonlin.functions.sigmoidal import sigmoid, tanh
from nonlin.functions.smooth_rectifiers import softplus
from nonlin.ir import reductions
from nonlin.ir.graph import Expr, ExprLike, as_number
from nonlin.ir.primitives import (
    clip,
    cos,
    exp,
    expm1,
    floor,
    is_given,
    log,
    log1p,
    maximum,
    minimum,
    round_half_even,
    sign,
    sin,
    sqrt,
    stop_gradient,
    where,
)
from nonlin.ir.special import atan, cosh, erf, erfc, rsqrt, sinh

__all__ = [
    "abs",
    "atan",
    "clip",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "floor",
    "is_given",
    "log",
    "log1p",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "softplus",
    "sqrt",
    "stop_gradient",
    "sum",
    "tanh",
    "where",
]


def abs(x: ExprLike) -> Expr:
    """Return the absolute value of `x`. The derivative at 0 is 0."""
    return as_number(x).__abs__()


def round(x: ExprLike) -> Expr:
    """Return the nearest integer, with ties to even. The derivative is 0; `stop_gradient` can supply a surrogate."""
    return round_half_even(x)


def sum(x: ExprLike) -> Expr:
    """Return the sum of the row's unmasked elements."""
    return reductions.masked_sum(x)


def mean(x: ExprLike) -> Expr:
    """Return the mean of the row's unmasked elements, or 0 if there are none."""
    return reductions.masked_mean(x)


def max(x: ExprLike) -> Expr:
    """Return the row's largest unmasked element. Tied elements share the gradient equally."""
    return reductions.masked_max(x)


def min(x: ExprLike) -> Expr:
    """Return the row's smallest unmasked element. Tied elements share the gradient equally."""
    return reductions.masked_min(x)
