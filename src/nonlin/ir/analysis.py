"""Static analyses of an expression: its range, its structural zeros, and whether it propagates NaN."""

import math

from nonlin.ir.graph import Expr, as_expr, walk
from nonlin.ir.opcodes import COMPARISONS, REDUCTIONS, Op

type Interval = tuple[float, float]

_UNBOUNDED: Interval = (-math.inf, math.inf)
_FALSE = as_expr(False)
# Operations that are 0 wherever their first argument is.
_ZERO_PRESERVING_OPERATIONS = frozenset(
    {Op.NEG, Op.ABS, Op.SMOOTH_ABS, Op.COPYSIGN, Op.DIV, Op.SQRT, Op.EXPM1, Op.SCALED_EXPM1, Op.LOG1P, Op.SIN}
    | {Op.FLUSHABLE, Op.IF_EQUAL, Op.SATURATING, Op.STOP_GRADIENT}
)


def compute_bounds(expr: Expr, max_depth: int = 8) -> Interval:
    """Return an interval that contains every value of `expr` other than NaN, up to rounding."""
    if expr.op in (Op.CONST, Op.EXACT_CONST):
        return float(expr.detail), float(expr.detail)
    if expr.op == Op.ASSUME_RANGE:
        return expr.detail
    if max_depth == 0 or not expr.args:
        return _UNBOUNDED
    numeric_args = expr.args[1:] if expr.op == Op.WHERE else expr.args
    bounds = [compute_bounds(arg, max_depth - 1) for arg in numeric_args]
    a_low, a_high = bounds[0]
    b_low, b_high = bounds[1] if len(bounds) > 1 else _UNBOUNDED
    match expr.op:
        case Op.NEG:
            low, high = -a_high, -a_low
        case Op.ADD:
            low, high = a_low + b_low, a_high + b_high
        case Op.SUB:
            low, high = a_low - b_high, a_high - b_low
        case Op.MUL | Op.FMA:
            low, high = _multiply_intervals(bounds[0], bounds[1])
            if expr.args[0] is expr.args[1]:
                low = max(low, 0)
            if expr.op == Op.FMA:
                addend_low, addend_high = bounds[2]
                low, high = low + addend_low, high + addend_high
        case Op.ABS | Op.SMOOTH_ABS:
            low, high = max(a_low, -a_high, 0), max(-a_low, a_high)
        case Op.CLAMP_MIN | Op.MAXIMUM:
            low, high = max(a_low, b_low), max(a_high, b_high)
        case Op.CLAMP_MAX | Op.MINIMUM:
            low, high = min(a_low, b_low), min(a_high, b_high)
        case Op.WHERE | Op.BY_PRECISION:
            low, high = min(a_low, b_low), max(a_high, b_high)
        case _:
            return _UNBOUNDED
    return (low, high) if low <= high else _UNBOUNDED  # inf - inf gives a NaN bound


def _multiply_intervals(a: Interval, b: Interval) -> Interval:
    endpoint_products = [x * y if x and y else 0.0 for x in a for y in b]
    return min(endpoint_products), max(endpoint_products)


def compute_zero_condition(root: Expr) -> Expr:
    """Return the condition under which `root` is a structural zero: on a zero branch, or through a parameter of 0.

    A value that only underflows, or that crosses 0 at a point, is not a structural zero.
    """
    # An explicit stack, since a formula can be deeper than Python's recursion limit.
    stack = [(root, _get_dependencies(root))] if root.zero_condition is None else []
    while root.zero_condition is None:
        expr, dependencies = stack[-1]
        pending = [dependency for dependency in dependencies if dependency.zero_condition is None]
        if pending:
            stack.append((pending[0], _get_dependencies(pending[0])))
        else:
            expr.zero_condition = _combine_zero_conditions(expr, list(map(compute_zero_condition, dependencies)))
            stack.pop()
    return root.zero_condition


def _get_dependencies(expr: Expr) -> tuple[Expr, ...]:
    if expr.op == Op.CALL and not expr.detail.rules:
        return (expr.detail.expand(expr.args),)
    return expr.args


def _combine_zero_conditions(expr: Expr, conditions: list[Expr]) -> Expr:
    """Return the zero condition of `expr`, given those of its dependencies."""
    match expr.op, expr.args, conditions:
        case Op.CONST, _, _:
            return as_expr(expr.detail == 0)
        case Op.VAR, _, _ if expr.detail.role == "parameter":
            return expr == 0
        case Op.WHERE, (condition, _, _), (_, if_true, if_false):
            return if_true if if_true is if_false else (condition & if_true) | (~condition & if_false)
        case Op.ZERO_WHERE, (condition, _), _:
            return condition
        case Op.PROPAGATE_NAN, (_, x), (value_is_zero, _):
            return value_is_zero & (x == x)
        case Op.MUL, _, (a_is_zero, b_is_zero):
            return a_is_zero | b_is_zero
        case Op.ADD | Op.SUB | Op.BY_PRECISION, _, (a_is_zero, b_is_zero):
            return a_is_zero & b_is_zero
        case Op.FMA, _, (a_is_zero, b_is_zero, addend_is_zero):
            return (a_is_zero | b_is_zero) & addend_is_zero
        case Op.EXP | Op.GAUSSIAN, _, (_, factor_is_zero):
            return factor_is_zero
        case Op.POW, (_, exponent), (base_is_zero, _):
            return base_is_zero & (exponent > 0)
        case Op.CLAMP_MIN | Op.MAXIMUM, (a, b), (a_is_zero, b_is_zero):
            return (b_is_zero & (a <= 0)) | (a_is_zero & (b <= 0))
        case Op.CLAMP_MAX | Op.MINIMUM, (a, b), (a_is_zero, b_is_zero):
            return (b_is_zero & (a >= 0)) | (a_is_zero & (b >= 0))
        case Op.CALL, _, (body_is_zero,) if not expr.detail.rules:
            return body_is_zero
    return conditions[0] if expr.op in _ZERO_PRESERVING_OPERATIONS else _FALSE


def is_nan_propagated(value: Expr, x: Expr) -> bool:
    """Return whether `value` is guaranteed to be NaN when `x` is."""
    nan_nodes = {x}
    for expr in walk([value], stop=nan_nodes):
        if _is_nan(expr, nan_nodes):
            nan_nodes.add(expr)
    return value in nan_nodes


def _is_nan(expr: Expr, nan_nodes: set[Expr]) -> bool:
    """Return whether `expr` is guaranteed to be NaN when all `nan_nodes` are."""
    match expr.op, expr.args:
        case Op.WHERE, (condition, if_true, if_false):
            if condition.op in COMPARISONS and not nan_nodes.isdisjoint(condition.args):
                selected = if_true if condition.op == Op.NE else if_false
                return selected in nan_nodes
            return if_true in nan_nodes and if_false in nan_nodes
        case Op.BY_PRECISION, args:
            return nan_nodes.issuperset(args)
        case Op.CLAMP_MIN | Op.CLAMP_MAX | Op.COPYSIGN, (value, _):
            return value in nan_nodes
        case Op.POW, (_, exponent) if exponent.op != Op.CONST or exponent.equals(0):
            return False  # nan**0 and 1**nan are 1
    if expr.is_condition or expr.op in REDUCTIONS:
        return False
    return not nan_nodes.isdisjoint(expr.args)
