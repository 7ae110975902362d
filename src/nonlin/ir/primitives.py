"""Constructors for the graph operations that Python's operators do not cover, and dtype-dependent constants."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import wraps
from typing import cast

from nonlin.ir import coefficients
from nonlin.ir.graph import Expr, ExprLike, as_expr, make_node, make_variable
from nonlin.ir.opcodes import Op

NAN_GUARD_DETAIL = "mended"  # the `detail` of a `nan_guard` node; serialized programs contain this value

# The default of an optional parameter. It is None, but typed as the expression that the traced function receives.
NOT_GIVEN = cast(Expr, None)


def exp(x: ExprLike) -> Expr:
    """Return e to the power `x`."""
    return scaled_exp(1, x)


def scaled_exp(factor: ExprLike, x: ExprLike, *, exact: bool = False) -> Expr:
    """Return factor * exp(x) with one rounding, for a finite `factor`.

    With `exact`, the sums and products that form `x` are computed in twice the precision, since exp would amplify
    their rounding errors by abs(x).
    """
    return make_node(Op.EXP, x, factor, detail=exact)


def fast_exp(x: ExprLike) -> Expr:
    """Return exp(x) for x <= 0, within 2 + abs(x) / 20 ULP. It is faster than `exp`, and suits an inexact `x`."""
    return make_node(Op.FAST_EXP, x)


def extended_exp(x: ExprLike) -> Expr:
    """Return exp(x) for x <= 80, with extra digits that `scaled_exp(..., exact=True)` of the result uses."""
    return make_node(Op.EXTENDED_EXP, x)


def expm1(x: ExprLike) -> Expr:
    """Return exp(x) - 1, without cancellation near 0."""
    return make_node(Op.EXPM1, x)


def scaled_expm1(rate: float, x: ExprLike) -> Expr:
    """Return expm1(rate * x) / rate. `rate` must be a power of two, and is folded into the coefficients."""
    return make_node(Op.SCALED_EXPM1, x, detail=rate)


def exp_neg_plus(x: ExprLike, addend: ExprLike = 0) -> Expr:
    """Return exp(-x) + addend, for a divisor. It is inf for x <= `EXP_NEG_MIN_INPUT`, which makes the quotient 0."""
    return make_node(Op.EXP_NEG_PLUS, x, addend)


def gaussian(factor: ExprLike, x: ExprLike) -> Expr:
    """Return factor * exp(-x**2 / 2) without rounding the square, for 0 <= x <= `GAUSSIAN_MAX_INPUT`, where it is 0."""
    return make_node(Op.GAUSSIAN, x, factor)


def log(x: ExprLike) -> Expr:
    """Return the natural logarithm of `x`."""
    return make_node(Op.LOG, x)


def log1p(x: ExprLike) -> Expr:
    """Return log(1 + x), without cancellation near 0."""
    return make_node(Op.LOG1P, x)


def sqrt(x: ExprLike) -> Expr:
    """Return the square root of `x`."""
    return make_node(Op.SQRT, x)


def sin(x: ExprLike) -> Expr:
    """Return the sine of `x`, which may have any magnitude."""
    return make_node(Op.SIN, x)


def cos(x: ExprLike) -> Expr:
    """Return the cosine of `x`, which may have any magnitude."""
    return make_node(Op.COS, x)


def floor(x: ExprLike) -> Expr:
    """Return the largest integer <= `x`. The derivative is 0."""
    return make_node(Op.FLOOR, x)


def round_half_even(x: ExprLike) -> Expr:
    """Return the integer nearest to `x`, with ties to even. The derivative is 0."""
    return make_node(Op.ROUND, x)


def where(condition: ExprLike, a: ExprLike, b: ExprLike) -> Expr:
    """Return `a` where `condition` is true, and `b` elsewhere. The other branch affects no value or derivative."""
    return make_node(Op.WHERE, condition, a, b)


def sign(x: ExprLike) -> Expr:
    """Return -1, 0 or 1. The derivative is 0 everywhere."""
    x = as_expr(x)
    return propagate_nan(where(x > 0, 1, where(x < 0, -1, 0)), x)


def maximum(a: ExprLike, b: ExprLike) -> Expr:
    """Return the larger value, or NaN if either is NaN. At a tie, each gets half of the gradient."""
    return make_node(Op.MAXIMUM, a, b)


def minimum(a: ExprLike, b: ExprLike) -> Expr:
    """Return the smaller value, or NaN if either is NaN. At a tie, each gets half of the gradient."""
    return make_node(Op.MINIMUM, a, b)


def clamp_min(x: ExprLike, low: ExprLike) -> Expr:
    """Return `low` where x < low, and `x` elsewhere, including where it is NaN. The derivative at `low` is 1."""
    return make_node(Op.CLAMP_MIN, x, low)


def clamp_max(x: ExprLike, high: ExprLike) -> Expr:
    """Return `high` where x > high, and `x` elsewhere, including where it is NaN. The derivative at `high` is 1."""
    return make_node(Op.CLAMP_MAX, x, high)


def clip(x: ExprLike, low: ExprLike, high: ExprLike) -> Expr:
    """Return `x` clamped to [low, high]. The derivative at both bounds is 1."""
    return clamp_max(clamp_min(x, low), high)


def smooth_abs(x: ExprLike) -> Expr:
    """Return abs(x) with a derivative of 1 at 0, so that a smooth function written in two branches stays smooth."""
    return make_node(Op.SMOOTH_ABS, x)


def copysign(magnitude: ExprLike, x: ExprLike) -> Expr:
    """Return the non-negative `magnitude` with the sign of `x`."""
    return make_node(Op.COPYSIGN, magnitude, x)


def fma(a: ExprLike, b: ExprLike, c: ExprLike) -> Expr:
    """Return a * b + c with one rounding."""
    return make_node(Op.FMA, a, b, c)


def fma_product(a: ExprLike, b: ExprLike) -> Expr:
    """Return a * b, but never -0. On AMD processors a multiplication stalls on a subnormal, and an FMA does not."""
    return fma(a, b, 0)


def propagate_nan(value: ExprLike, x: ExprLike) -> Expr:
    """Return `value`, but NaN where `x` is NaN, in derivatives too. This is free if `value` already propagates NaN."""
    return make_node(Op.PROPAGATE_NAN, value, x)


def zero_where(condition: ExprLike, product: ExprLike) -> Expr:
    """Return `product`, which has a factor of 0 where `condition` is true, as 0 there even if another is inf or NaN.

    This is the identity in exact arithmetic, so unlike `where` it leaves the derivatives of `product` unchanged.
    """
    return make_node(Op.ZERO_WHERE, condition, product)


def nan_guard(condition: ExprLike, corrected: ExprLike, unguarded: ExprLike) -> Expr:
    """Return a `where` that matters only if one of its branches is NaN, so that a kernel may try `unguarded` first."""
    return make_node(Op.WHERE, condition, corrected, unguarded, detail=NAN_GUARD_DETAIL)


def fast_path(rare_condition: ExprLike, general: ExprLike, fast: ExprLike) -> Expr:
    """Return `general`, given that the cheaper `fast` equals it wherever `rare_condition` is false."""
    return make_node(Op.FAST_PATH, rare_condition, general, fast)


def assume_range(x: ExprLike, low: float, high: float) -> Expr:
    """Return `x`, annotated as NaN or in [low, high], so that exp and log can omit their special cases."""
    return make_node(Op.ASSUME_RANGE, x, detail=(low, high))


def exact_const(value: str | Fraction) -> Expr:
    """Return a constant with extra digits, which `scaled_exp(..., exact=True)` and `extended_precision` use."""
    return make_node(Op.EXACT_CONST, detail=Fraction(value))


def extended_precision(x: ExprLike) -> Expr:
    """Return the finite `x`, with the sums, products and constants that form it computed in twice the precision."""
    return make_node(Op.EXTENDED_PRECISION, x)


def by_precision(single: ExprLike, double: ExprLike) -> Expr:
    """Return `single` in a float32 kernel, and `double` in a float64 kernel."""
    return make_node(Op.BY_PRECISION, single, double)


def if_equal(parameter: ExprLike, value: float, special: ExprLike, general: ExprLike) -> Expr:
    """Return `general`, or the equivalent `special` if `parameter` is the compile-time constant `value`."""
    return make_node(Op.IF_EQUAL, general, special, parameter, value)


def if_one(parameter: ExprLike, special: ExprLike, general: ExprLike) -> Expr:
    return if_equal(parameter, 1, special, general)


def if_uniform(parameter: ExprLike, special: ExprLike, general: ExprLike) -> Expr:
    """Return `general`, or the equivalent `special` if `parameter` is constant along each row."""
    return make_node(Op.IF_UNIFORM, general, special, parameter)


def same_along_row(parameter: ExprLike) -> Expr:
    """Return `parameter`. A call in which it varies along a row raises ValueError."""
    return make_node(Op.SAME_ALONG_ROW, parameter)


def is_given(parameter: ExprLike) -> Expr:
    """Return whether a call passes `parameter`, whose default is None. A `where` on this compiles only one branch."""
    return make_node(Op.EQ, parameter, parameter)  # an omitted parameter is the constant NaN


def stop_gradient(x: ExprLike) -> Expr:
    """Return `x`, with a derivative of 0."""
    return make_node(Op.STOP_GRADIENT, x)


def saturating(y: Expr, argument: Expr) -> Expr:
    """Return `y`, with a derivative of 0 instead of NaN where `argument` is huge and `y` is finite."""
    return make_node(Op.SATURATING, y, argument)


def flushable(function: Callable[..., Expr]) -> Callable[..., Expr]:
    """Mark a function of x whose result barely changes if subnormals are flushed to 0, which is faster."""

    @wraps(function)
    def wrapper(x: Expr, *parameters: Expr) -> Expr:
        return make_node(Op.FLUSHABLE, function(x, *parameters), x)

    return wrapper


def horner(terms: Sequence[float], x: ExprLike) -> Expr:
    """Return the polynomial in `x` with the coefficients `terms`, lowest power first."""
    result = as_expr(terms[-1])
    for term in reversed(terms[:-1]):
        result = result * x + term if result.equals(1) else fma(result, x, term)
    return result


def polynomial(name: str, x: ExprLike) -> Expr:
    """Return the fitted polynomial `name` from `coefficients`, at `x`."""
    return by_precision(horner(coefficients.FLOAT32[name], x), horner(coefficients.FLOAT64[name], x))


MAX_FLOAT = by_precision((2 - 2.0**-23) * 2.0**127, (2 - 2.0**-52) * 2.0**1023)
EPSILON = by_precision(2.0**-23, 2.0**-52)
NEGLIGIBLE = by_precision(1e-36, 1e-301)  # a result below this magnitude may be returned as 0
MAX_SQUARABLE = by_precision(1e18, 1e151)  # its square is finite, and the reciprocal of the square is negligible
EXP_NEG_MIN_INPUT = by_precision(-88.72284, -709.7827128933841)  # exp(-x) has just overflowed here
EXP_NEG_MAX_INPUT = by_precision(87, 708)  # exp(-x) is about to become subnormal here
GAUSSIAN_MAX_INPUT = by_precision(13.27, 37.66)  # all bits of the factor 2**n of exp(-x**2 / 2) are 0 here

POSITION = make_node(Op.POSITION)  # 0, 1, 2, ... along a row
MASK = make_node(Op.MASK)  # whether the call's `where` argument includes the element
UNKNOWN = make_variable("unknown", "helper", per_row=True)  # what `row_root` and `row_search` solve for; a stored name


def row_sum(x: ExprLike) -> Expr:
    """Return the sum of `x` along the row, ignoring `MASK`."""
    return make_node(Op.ROW_SUM, x)


def row_max(x: ExprLike) -> Expr:
    """Return the row's maximum, for use as a shift. It has no gradient, and may or may not skip a NaN."""
    return make_node(Op.ROW_MAX, x)


def row_root(term: Callable[[Expr], tuple[Expr, Expr]], low: ExprLike, high: ExprLike) -> Expr:
    """Return the t in [low, high] at which a row's terms sum to 1. It has no gradient.

    `term(t)` returns a term, which must be non-increasing in t, and its negated derivative with respect to t.
    """
    return make_node(Op.ROW_ROOT, *term(UNKNOWN), low, high)


def row_search(
    scores: Expr, term: Callable[[Expr], Expr], limit: ExprLike, max_score: ExprLike, scale: ExprLike
) -> Expr:
    """Return the highest threshold t among a row's `scores` with sum(term(t)) <= `limit`, or -inf. It has no gradient.

    Each term must be a step function that increases only where t passes that element's score. `scale` sets the size of
    the search's first steps down from `max_score`.
    """
    return make_node(Op.ROW_SEARCH, scores, term(UNKNOWN), limit, max_score, scale)
