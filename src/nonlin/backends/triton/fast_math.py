"""Approximate GPU instructions, for results that are rounded to 16 bits.

At two bytes per element, a polynomial exp and a correctly rounded division would make a kernel compute-bound. The GPU's
approximate instructions have errors of a few float32 ULP, which is thousands of times less than one ULP of the result.
"""

import math
from dataclasses import replace

from nonlin.ir.analysis import compute_bounds
from nonlin.ir.elementary import SINGLE
from nonlin.ir.graph import Expr, ExprLike, make_node, rewrite
from nonlin.ir.lowering import inline, lower_for_kernel
from nonlin.ir.opcodes import Op
from nonlin.ir.primitives import EXP_NEG_MIN_INPUT, assume_range, where
from nonlin.ir.program import Program

_MAX_SAFE_MAGNITUDE = 2.0**120  # between this and its reciprocal, the instructions flush nothing to 0


def apply_fast_math(program: Program) -> Program:
    """Return `program` with `Op.FAST_EXP2`, `Op.FAST_RECIPROCAL` and `Op.FAST_DIV` in its elementwise computations."""
    outputs = lower_for_kernel(rewrite(inline(program.outputs), _approximate_bounded_operation), SINGLE)
    return replace(program, outputs=rewrite(outputs, _approximate_division))


def _approximate_bounded_operation(expr: Expr) -> ExprLike:
    """Replace an exponential or a division whose range is safe for the approximate instruction."""
    match expr.op, expr.args:
        case Op.BY_PRECISION, (float32_form, _):
            return float32_form  # selected before lowering, because its bounds are tighter than those of both forms
        case Op.EXP, (x, factor) if x.varies:
            _, upper_bound = compute_bounds(x)
            if upper_bound < math.log(_MAX_SAFE_MAGNITUDE):
                return assume_range(_build_fast_exp(1, x), 0, math.exp(upper_bound)) * factor
        case Op.FAST_EXP, (x,):
            return assume_range(_build_fast_exp(1, x), 0, 1)
        case Op.EXP_NEG_PLUS, (x, addend):
            return where(x <= EXP_NEG_MIN_INPUT, math.inf, _build_fast_exp(-1, x)) + addend
        case Op.GAUSSIAN, (x, factor):
            return _build_fast_exp(-0.5, x * x) * factor
        case Op.DIV, (dividend, divisor) if _can_approximate_divisor(divisor):
            bounds = compute_bounds(divisor, max_depth=10)
            if all(1 / _MAX_SAFE_MAGNITUDE < bound < _MAX_SAFE_MAGNITUDE for bound in bounds):
                return dividend * make_node(Op.FAST_RECIPROCAL, divisor)
    return expr


def _build_fast_exp(rate: float, x: Expr) -> Expr:
    """Return exp(rate * x), with subnormal results flushed to 0."""
    return make_node(Op.FAST_EXP2, x * (rate * math.log2(math.e)))


def _approximate_division(expr: Expr) -> ExprLike:
    if expr.op == Op.DIV and _can_approximate_divisor(expr.args[1]):
        return make_node(Op.FAST_DIV, *expr.args)
    return expr


def _can_approximate_divisor(divisor: Expr) -> bool:
    """Division by a constant or a parameter stays exact, because a formula may compare the quotient: x / 3 >= 1."""
    return divisor.varies and bool(divisor.args)
