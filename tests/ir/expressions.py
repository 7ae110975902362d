"""Hypothesis strategies for expressions of one variable, and a NumPy evaluator for them."""

import operator

import numpy as np
from hypothesis import strategies as st

from nonlin.ir.elementary import DOUBLE
from nonlin.ir.graph import as_expr, make_variable, walk
from nonlin.ir.lowering import lower_for_array_library
from nonlin.ir.opcodes import Op
from nonlin.ir.primitives import (
    clamp_max,
    clamp_min,
    clip,
    cos,
    exp,
    expm1,
    fma,
    log,
    log1p,
    maximum,
    minimum,
    row_sum,
    sin,
    smooth_abs,
    sqrt,
    where,
)

X = make_variable("x")
POINTS = np.array([-np.inf, -1e300, -7, -2, -1, -0.25, 0, 0.5, 1, 3, 1e300, np.inf])
# Any other element-wise operation is the NumPy function that its stored value names.
_NUMPY_FUNCTIONS = {
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.NEG: np.negative,
    Op.POW: np.power,
    Op.FMA: lambda a, b, c: a * b + c,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.AND: np.logical_and,
    Op.OR: np.logical_or,
    Op.NOT: np.logical_not,
}
_NUMPY_REDUCTIONS = {Op.ROW_SUM: np.sum, Op.ROW_MAX: np.max}


def evaluate(expr, x, **other_variables):
    """Return the value of `expr` at the array `x`, whose last axis is the row."""
    (root,) = lower_for_array_library([expr], DOUBLE)
    variables = {"x": x, **other_variables}
    values = {}
    with np.errstate(all="ignore"):
        for node in walk([root]):
            args = [values[arg] for arg in node.args]
            if node.op == Op.CONST:
                values[node] = np.float64(node.detail)
            elif node.op == Op.VAR:
                values[node] = variables[node.detail.name]
            elif node.op in _NUMPY_REDUCTIONS:
                values[node] = _NUMPY_REDUCTIONS[node.op](np.broadcast_to(args[0], x.shape), -1, keepdims=True)
            else:
                function = _NUMPY_FUNCTIONS.get(node.op) or getattr(np, node.op)
                values[node] = function(*args)
    return np.broadcast_to(values[root], x.shape)


def build_strategy(unary_functions, binary_functions):
    """Return a strategy for compositions of these functions, applied to `X` and a few constants."""

    def extend(operands):
        unary_calls = st.builds(operator.call, st.sampled_from(unary_functions), operands)
        binary_calls = st.builds(operator.call, st.sampled_from(binary_functions), operands, operands)
        return unary_calls | binary_calls

    leaves = st.sampled_from((X, X, X, 0, 1, -2, 0.5)).map(as_expr)
    return st.recursive(leaves, extend, max_leaves=8)


_ARITHMETIC = [operator.add, operator.sub, operator.mul]
_SMOOTH_UNARY = [
    operator.neg,
    sin,
    cos,
    lambda a: exp(sin(a)),
    lambda a: expm1(cos(a)),
    lambda a: sqrt(1 + a * a),
    lambda a: log(2 + sin(a)),
    lambda a: log1p(a * a),
    lambda a: a**3,
]
_SMOOTH_BINARY = [*_ARITHMETIC, lambda a, b: a / (1 + b * b), lambda a, b: (2 + sin(a)) ** cos(b)]

piecewise_expressions = build_strategy(
    [operator.neg, abs, smooth_abs, sin, lambda a: a * a, lambda a: clip(a, 0, 1), lambda a: clamp_min(a, 0)],
    [*_ARITHMETIC, maximum, minimum, clamp_max, lambda a, b: where(a < b, a, 0), lambda a, b: fma(a, b, a)],
)
smooth_expressions = build_strategy(_SMOOTH_UNARY, _SMOOTH_BINARY)
rowwise_expressions = build_strategy(
    [*_SMOOTH_UNARY, lambda a: row_sum(a * X), lambda a: a - row_sum(sin(X))], _SMOOTH_BINARY
)
