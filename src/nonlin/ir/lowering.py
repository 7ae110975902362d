"""Lowering: rewriting formulas into the few operations that a backend implements.

Every backend receives `opcodes.CORE_OPERATIONS`. In addition:

- `lower_for_array_library` leaves `ARRAY_LIBRARY_OPERATIONS` to the library's own functions;
- `lower_for_kernel` produces `KERNEL_OPERATIONS`. There, `FAST_PATH(condition, x, result)` is `result` where the
  condition is false. Where it is true, it is x, or the math library's function of x if `detail` names one.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from nonlin.ir.analysis import is_nan_propagated
from nonlin.ir.elementary import Precision, copy_sign_bit
from nonlin.ir.graph import Expr, ExprLike, make_node, rewrite, walk
from nonlin.ir.opcodes import Op
from nonlin.ir.primitives import (
    EXP_NEG_MAX_INPUT,
    EXP_NEG_MIN_INPUT,
    GAUSSIAN_MAX_INPUT,
    clamp_max,
    clamp_min,
    clip,
    expm1,
    fma_product,
    nan_guard,
    sqrt,
    where,
)

_UNROLLED_EXPONENTS = range(-8, 9)


def inline(roots: Iterable[Expr]) -> tuple[Expr, ...]:
    """Replace every call by its callee's body, recursively. The result has no declared derivatives."""
    return rewrite(roots, _inline_call)


def _inline_call(expr: Expr) -> Expr:
    return inline([expr.detail.expand(expr.args)])[0] if expr.op == Op.CALL else expr


def can_flush_subnormals(roots: Sequence[Expr]) -> bool:
    """Return whether `roots` is a single `flushable` formula of one variable."""
    output, *other_outputs = inline(roots)
    while output.op == Op.PROPAGATE_NAN:
        output = output.args[0]
    if other_outputs or output.op != Op.FLUSHABLE:
        return False
    return all(expr is output.args[1] for expr in walk([output]) if expr.op == Op.VAR)


def _unroll_power(x: Expr, exponent: int) -> ExprLike:
    """Return x**exponent by repeated squaring."""
    if exponent < 0:
        return _unroll_power(1 / x, -exponent)
    if exponent == 0:
        return 1
    if exponent == 1:
        return x
    root = _unroll_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _specialize(roots: Iterable[Expr], precision: Precision) -> tuple[Expr, ...]:
    """Apply the first lowering step, which all backends share: inline calls, and remove what only autodiff needs."""

    def specialize_node(expr: Expr) -> ExprLike:
        match expr.op, expr.args:
            case Op.BY_PRECISION, (single, double):
                return single if precision.bits == 32 else double
            case Op.POW, (x, y) if y.op == Op.CONST and y.detail in _UNROLLED_EXPONENTS:
                return _unroll_power(x, int(y.detail))
            case Op.POW, (x, y) if y.equals(0.5):
                return sqrt(x)
            case Op.IF_EQUAL | Op.FLUSHABLE | Op.SATURATING | Op.STOP_GRADIENT, (value, *_):
                return value
            case Op.ZERO_WHERE, (condition, value):
                return nan_guard(condition, 0, value)
            case Op.PROPAGATE_NAN, (value, x):
                return value if is_nan_propagated(value, x) else nan_guard(x != x, x, value)
            case Op.MAXIMUM | Op.MINIMUM, (a, b):
                if a.op == Op.CONST:  # as the second argument, a constant needs no NaN test
                    a, b = b, a
                clamp = clamp_min if expr.op == Op.MAXIMUM else clamp_max
                return where(b != b, b, clamp(a, b))
        return expr

    return rewrite(inline(roots), specialize_node)


def _lower_range_annotations(expr: Expr) -> ExprLike:
    """Apply the last lowering step, to the operations that the range and rounding-error analyses read."""
    match expr.op, expr.args:
        case Op.CLAMP_MIN, (x, low):
            return where(x < low, low, x)
        case Op.CLAMP_MAX, (x, high):
            return where(x > high, high, x)
        case Op.ASSUME_RANGE | Op.EXTENDED_PRECISION, (x,):
            return x
        case Op.EXACT_CONST, ():
            return float(expr.detail)
    return expr


def lower_for_array_library(roots: Iterable[Expr], precision: Precision) -> tuple[Expr, ...]:
    """Lower `roots` to functions that an array library has, and may differentiate itself. `EXP` loses its factor."""
    exp_neg_min_input, gaussian_max_input = _specialize([EXP_NEG_MIN_INPUT, GAUSSIAN_MAX_INPUT], precision)

    def lower_node(expr: Expr) -> ExprLike:
        match expr.op, expr.args:
            case Op.EXP, (x, factor):
                return factor * make_node(Op.EXP, x)
            case Op.FAST_EXP | Op.EXTENDED_EXP, (x,):
                return make_node(Op.EXP, x)
            case Op.FMA, (a, b, addend) if addend.equals(0):
                return a * b
            case Op.SCALED_EXPM1, (x,):
                return expm1(expr.detail * x) / expr.detail
            case Op.EXP_NEG_PLUS, (x, addend):
                # The inf is a constant, so that the library's autodiff never differentiates an overflowed exp.
                overflows = x <= exp_neg_min_input
                return where(overflows, math.inf, make_node(Op.EXP, -where(overflows, 0, x)) + addend)
            case Op.GAUSSIAN, (x, factor):
                return where(x >= gaussian_max_input, 0, factor * make_node(Op.EXP, -0.5 * x * x))
            case Op.FAST_PATH, (_, general, _):
                return general
            case Op.SMOOTH_ABS, (x,):  # the library's abs has a derivative of 0 at 0
                return where(x < 0, -x, x)
            case Op.COPYSIGN, (magnitude, x):
                return where(x < 0, -magnitude, magnitude)
        return _lower_range_annotations(expr)

    return rewrite(_specialize(roots, precision), lower_node)


def _fuse_square(expr: Expr) -> Expr:
    """Replace x * x by an equal fused multiply-add, which does not stall when the result underflows."""
    is_square = expr.op == Op.MUL and expr.args[0] is expr.args[1]
    return fma_product(*expr.args) if is_square else expr


def lower_for_kernel(roots: Sequence[Expr], precision: Precision) -> tuple[Expr, ...]:
    """Lower `roots` to arithmetic and bit operations, with the elementary functions of `precision`."""
    exp_neg_min_input, exp_neg_max_input = _specialize([EXP_NEG_MIN_INPUT, EXP_NEG_MAX_INPUT], precision)
    implementations: dict[Op, Callable[..., Expr]] = {  # each takes the node's arguments
        Op.FAST_EXP: precision.fast_exp,
        Op.EXTENDED_EXP: precision.extended_exp,
        Op.EXPM1: precision.expm1,
        Op.GAUSSIAN: precision.gaussian,
        Op.LOG: precision.log,
        Op.LOG1P: precision.log1p,
        Op.POW: precision.pow,
        Op.SIN: precision.sin,
        Op.COS: precision.cos,
        Op.FLOOR: precision.floor,
        Op.ROUND: precision.round_to_integer,
        Op.SMOOTH_ABS: abs,
        Op.COPYSIGN: copy_sign_bit,
    }

    def lower_node(expr: Expr) -> Expr:
        match expr.op, expr.args:
            case op, args if op in implementations:
                return implementations[op](*args)
            case Op.EXP, (x, factor):
                is_exact = expr.detail
                return precision.exp(x, factor, precision.compute_rounding_error(x) if is_exact else 0)
            case Op.SCALED_EXPM1, (x,):
                return precision.expm1(x, rate=expr.detail)
            case Op.EXP_NEG_PLUS, (x, addend):
                return precision.exp_neg_plus(clip(x, exp_neg_min_input, exp_neg_max_input), addend)
            case Op.EXTENDED_PRECISION, (x,):
                return x + precision.compute_rounding_error(x)
        return expr

    lowered = rewrite(_specialize(roots, precision), lower_node)
    lowered = rewrite(lowered, _lower_range_annotations)
    return lowered if can_flush_subnormals(roots) else rewrite(lowered, _fuse_square)
