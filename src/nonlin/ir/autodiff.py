"""Symbolic automatic differentiation: element-wise derivatives, and forward and reverse mode through row reductions."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from nonlin.ir.analysis import compute_zero_condition
from nonlin.ir.graph import Expr, ExprLike, as_expr, rewrite, walk
from nonlin.ir.opcodes import REDUCTIONS, Op
from nonlin.ir.primitives import (
    MAX_SQUARABLE,
    by_precision,
    cos,
    exp,
    exp_neg_plus,
    gaussian,
    log,
    nan_guard,
    propagate_nan,
    row_sum,
    saturating,
    scaled_exp,
    sign,
    sin,
    where,
    zero_where,
)

ZERO = as_expr(0)
ONE = as_expr(1)
_MIN_SHARED_SUM_VARIABLES = 4  # a sum that depends on this many variables gets its own cotangent: see `pullback`


def multiply_chain_factors(a: ExprLike, b: ExprLike) -> Expr:
    """Return a * b for the chain rule: 0 where one factor is a structural zero, even if the other is inf or NaN."""
    a, b = as_expr(a), as_expr(b)
    if a.equals(0) or b.equals(0):
        return ZERO
    if any(factor.op == Op.CONST and math.isfinite(factor.detail) for factor in (a, b)):
        return a * b
    for factor, other in ((a, b), (b, a)):
        if factor.op == Op.WHERE and any(branch.equals(0) for branch in factor.args[1:]):
            # An explicit zero branch needs no guard: multiply inside the branches.
            condition, if_true, if_false = factor.args
            return where(condition, multiply_chain_factors(if_true, other), multiply_chain_factors(if_false, other))
    for factor, other in ((a, b), (b, a)):
        if factor.op == Op.PROPAGATE_NAN and _has_structural_zeros(factor) and not _has_structural_zeros(other):
            value, x = factor.args
            return propagate_nan(multiply_chain_factors(value, other), x)
    return zero_where(compute_zero_condition(a) | compute_zero_condition(b), a * b)


def _has_structural_zeros(expr: Expr) -> bool:
    return not compute_zero_condition(expr).equals(0)


def _compute_partials(y: Expr) -> Sequence[ExprLike]:
    """Return the partial derivative of `y` with respect to each of its arguments."""
    match y.op, y.args:
        case Op.ADD, _:
            return 1, 1
        case Op.SUB, _:
            return 1, -1
        case Op.MUL, (a, b):
            return b, a
        case Op.DIV, (_, b):
            return 1 / b, -y / b
        case Op.NEG, _:
            return (-1,)
        case Op.FMA, (a, b, _):
            return b, a, 1
        case Op.POW, (base, exponent):
            d_base = multiply_chain_factors(where(exponent == 0, 0, exponent), base ** (exponent - 1))
            d_exponent = where((base == 0) & (exponent >= 0), 0, y * log(base))
            return d_base, d_exponent
        case Op.SQRT, _:
            return (0.5 / y,)
        case Op.EXP, (x, *_):
            return y, scaled_exp(1, x, exact=y.detail)
        case Op.FAST_EXP | Op.EXTENDED_EXP, _:
            return (y,)
        case Op.EXPM1, (x,):
            return (exp(x),)
        case Op.SCALED_EXPM1, (x,):
            return (exp(y.detail * x),)
        case Op.EXP_NEG_PLUS, (x, _):
            return -exp_neg_plus(x), 1
        case Op.GAUSSIAN, (x, factor):
            return gaussian(-x * factor, x), gaussian(1, x)
        case Op.LOG, (x,):
            return (1 / x,)
        case Op.LOG1P, (x,):
            return (1 / (1 + x),)
        case Op.SIN, (x,):
            return (cos(x),)
        case Op.COS, (x,):
            return (-sin(x),)
        case Op.ABS, (x,):
            return (sign(x),)
        case Op.SMOOTH_ABS, (x,):
            return (where(x < 0, -1, 1),)
        case Op.COPYSIGN, (_, x):
            return where(x < 0, -1, 1), 0
        case Op.CLAMP_MIN | Op.CLAMP_MAX, (x, bound):
            is_clamped = x < bound if y.op == Op.CLAMP_MIN else x > bound
            return where(is_clamped, 0, 1), where(is_clamped, 1, 0)
        case Op.MAXIMUM, (a, b):
            weight = where(a == b, 0.5, 1)
            return where(a < b, 0, weight), where(b < a, 0, weight)
        case Op.MINIMUM, (a, b):
            weight = where(a == b, 0.5, 1)
            return where(a > b, 0, weight), where(b > a, 0, weight)
        case Op.FAST_PATH | Op.ZERO_WHERE, _:
            return 0, 1, 0
        case Op.ASSUME_RANGE | Op.EXTENDED_PRECISION | Op.IF_EQUAL | Op.FLUSHABLE, (_, *other_args):
            return 1, *(0 for _ in other_args)
    raise NotImplementedError(f"{y.op!r} has no derivative rule")


def _is_row_operation(expr: Expr) -> bool:
    """Return whether `expr` combines a row's elements: a reduction, or a call of a formula with row rules."""
    return expr.op in REDUCTIONS or (expr.op == Op.CALL and bool(expr.detail.rules))


def _compute_elementwise_tangent(y: Expr, arg_tangents: Sequence[Expr]) -> Expr:
    if y.is_condition or y.op in (Op.STOP_GRADIENT, Op.FLOOR, Op.ROUND):
        return ZERO
    match y.op, y.args, arg_tangents:
        case Op.WHERE, (condition, _, _), (_, if_true, if_false):
            return where(condition, if_true, if_false)
        case Op.PROPAGATE_NAN, (_, x), (tangent, _):
            return propagate_nan(tangent, x)
        case Op.SATURATING, (value, argument), (tangent, _):
            if tangent.op == Op.CONST:
                return tangent
            is_saturated = (tangent != tangent) & (abs(argument) > MAX_SQUARABLE) & (abs(value) < math.inf)
            return saturating(nan_guard(is_saturated, 0, tangent), argument)
        case Op.BY_PRECISION, _, (single, double):
            return single if single is double else by_precision(single, double)
    indices = [index for index, tangent in enumerate(arg_tangents) if not tangent.equals(0)]
    partials: Sequence[ExprLike] | Mapping[int, Expr]
    if y.op == Op.CALL:
        partials = {index: y.detail.get_derivative(index, y.args) for index in indices}
    else:
        partials = _compute_partials(y)
    return sum((multiply_chain_factors(partials[index], arg_tangents[index]) for index in indices), ZERO)


def _propagate_tangents(
    roots: Sequence[Expr], seeds: Mapping[Expr, Expr], *, through_rows: bool, constants: Set[Expr] = frozenset()
) -> tuple[Expr, ...]:
    """Return the tangents of `roots`. `constants` get none, and row operations get one only with `through_rows`."""
    tangents = dict(seeds)
    for y in walk(roots, stop={*seeds, *constants}):
        if y in seeds or y in constants or not any(arg in tangents for arg in y.args):
            continue
        arg_tangents = [tangents.get(arg, ZERO) for arg in y.args]
        if not _is_row_operation(y):
            tangents[y] = _compute_elementwise_tangent(y, arg_tangents)
        elif through_rows and y.op == Op.ROW_SUM:
            tangents[y] = row_sum(arg_tangents[0])
        elif through_rows and y.op == Op.CALL:
            tangents[y] = y.detail.jvp(y, arg_tangents)
    return tuple(tangents.get(root, ZERO) for root in roots)


def differentiate(y: Expr, x: Expr, constants: Set[Expr] = frozenset()) -> Expr:
    """Return the element-wise derivative dy/dx. Row operations and the nodes in `constants` are held constant."""
    return _propagate_tangents([y], {x: ONE}, through_rows=False, constants=constants)[0]


def pushforward(outputs: Sequence[Expr], tangents: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    """Return the Jacobian-vector product: the tangents of `outputs`, given the `tangents` of some variables."""
    return _propagate_tangents(outputs, tangents, through_rows=True)


class _Seed(NamedTuple):
    """A node whose cotangent is known. It has one value per element, or else one per row."""

    node: Expr
    cotangent: Expr
    is_per_element: bool


def pullback(
    outputs: Sequence[Expr], cotangents: Sequence[ExprLike], variables: Sequence[Expr], per_element: Sequence[bool]
) -> tuple[Expr, ...]:
    """Return the vector-Jacobian product: the gradient of sum(outputs * cotangents) with respect to each variable.

    `per_element` says for each output whether it has one value per element, or one per row.

    The graph is partitioned at its row operations. Derivatives within a partition are element-wise, and a row
    operation's rule passes the cotangent on to the next partition. The graph is also partitioned at each sum over many
    variables, such as a polynomial's coefficients, so that their gradients share the cotangent of that sum.
    """
    variable_set = set(variables)
    outputs = rewrite(outputs, lambda y: y.detail.expand(y.args) if _may_contain_shared_sums(y, variable_set) else y)
    seeds = [_Seed(*fields) for fields in zip(outputs, map(as_expr, cotangents), per_element, strict=True)]
    shared_sums = _find_shared_sums(outputs, variables)
    sum_cotangents: dict[Expr, Expr] = {}

    def compute_gradient(x: Expr) -> Expr:
        gradient = ZERO
        for y, cotangent, is_per_element in seeds:
            term = multiply_chain_factors(differentiate(y, x, shared_sums), cotangent)
            if not term.equals(0):
                gradient += row_sum(term) if is_per_element and not x.varies else term
        for y, cotangent in sum_cotangents.items():
            term = multiply_chain_factors(differentiate(y, x, shared_sums - {y}), cotangent)
            if not term.equals(0):
                term = zero_where(cotangent == 0, term)
                gradient += term if x.varies else row_sum(term)
        return gradient

    for node in reversed(walk(outputs)):
        if node in shared_sums:
            sum_cotangents[node] = compute_gradient(node)
        elif node.op == Op.ROW_SUM:
            seeds.append(_Seed(node.args[0], compute_gradient(node), is_per_element=True))
        elif node.op == Op.CALL and node.detail.rules:
            cotangent = compute_gradient(node)
            if not cotangent.equals(0):
                seeds += [_Seed(arg, grad, is_per_element=True) for arg, grad in node.detail.vjp(node, cotangent)]
    return tuple(map(compute_gradient, variables))


def _may_contain_shared_sums(expr: Expr, variables: Set[Expr]) -> bool:
    """Return whether `expr` is a call that takes many of `variables`, and can be inlined without losing a rule."""
    if expr.op != Op.CALL or expr.detail.declared or expr.detail.rules:
        return False
    return len(variables & set(expr.args)) >= _MIN_SHARED_SUM_VARIABLES


def _find_shared_sums(outputs: Sequence[Expr], variables: Sequence[Expr]) -> set[Expr]:
    """Return the outermost element-wise sums that depend on many of `variables`."""
    dependencies = {x: {x} for x in variables}
    shared_sums: set[Expr] = set()
    for y in walk(outputs):
        if y not in dependencies:
            elementwise_args = () if _is_row_operation(y) else y.args
            dependencies[y] = set().union(*(dependencies[arg] for arg in elementwise_args))
        if y.op in (Op.ADD, Op.SUB):
            continue
        for arg in y.args:
            if arg.op in (Op.ADD, Op.SUB) and arg.varies and len(dependencies[arg]) >= _MIN_SHARED_SUM_VARIABLES:
                shared_sums.add(arg)
    return shared_sums
