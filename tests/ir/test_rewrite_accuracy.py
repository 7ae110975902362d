"""A rewritten formula is never much less accurate than the original, and has the same limits at infinity."""

import math
import operator
import random

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import nonlin as nl
from nonlin import ops
from nonlin.ir.graph import as_number, make_variable, substitute, walk
from nonlin.ir.opcodes import Op
from nonlin.ir.printer import format_expression
from nonlin.ir.rewrites import REWRITE_RULES, stabilize

X = make_variable("x")
EPSILON = 2.0**-24
# These tables map an operation, or the name of a called formula, to its reference implementation.
ARITHMETIC = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.NEG: operator.neg,
    Op.POW: operator.pow,
    Op.ABS: abs,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.AND: operator.and_,
    Op.PROPAGATE_NAN: lambda y, x: y,
    Op.SATURATING: lambda y, x: y,
    Op.BY_PRECISION: lambda single, double: single,
}
NUMPY = {
    Op.EXP: lambda x, factor: factor * np.exp(x),
    Op.EXPM1: np.expm1,
    Op.LOG: np.log,
    Op.LOG1P: np.log1p,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.WHERE: np.where,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "tanh'": lambda x: np.cosh(x) ** -2,
    "sigmoid": special.expit,
    "erf": special.erf,
    "erfc": special.erfc,
    "softplus": lambda x, beta: np.logaddexp(x, 0),
    "log_sigmoid": special.log_expit,
    "logcosh": lambda x: np.where(abs(x) < 50, np.log1p(2 * np.sinh(x / 2) ** 2), abs(x) - np.log(2)),
    "sum": lambda x: x.sum(-1, keepdims=True),
    "mean": lambda x: x.mean(-1, keepdims=True),
    "softmax": lambda x, *options: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
}
MPMATH = {
    Op.EXP: lambda x, factor: mpmath.exp(x),
    Op.LOG: mpmath.log,
    Op.COS: mpmath.cos,
    "sinh": mpmath.sinh,
    "cosh": mpmath.cosh,
    "tanh": mpmath.tanh,
    "erf": mpmath.erf,
    "sigmoid": mpmath.sigmoid,
}


def get_function_key(expr):
    return expr.detail.name if expr.op == Op.CALL else expr.op


def evaluate_nodes(root, inputs, dtype):
    """Return the value of each node, with every operation computed in float64 and rounded to `dtype`."""
    values = dict(inputs)
    with np.errstate(all="ignore"):
        for expr in walk([root]):
            if expr.op == Op.CONST:
                values[expr] = dtype(expr.detail)
            elif expr.args:
                args = (values[arg] if arg.is_condition else np.float64(values[arg]) for arg in expr.args)
                result = (ARITHMETIC | NUMPY)[get_function_key(expr)](*args)
                values[expr] = result if expr.is_condition else dtype(result)
    return values


def evaluate_exactly(root, x, perturbed=None):
    """Return the mpmath value with a rounding error in the node `perturbed`, or None if complex or intractable."""
    values = {X: mpmath.mpf(float(x))}
    for expr in walk([root]):
        if expr.op == Op.CONST:
            values[expr] = mpmath.mpf(expr.detail)
        elif expr.args:
            args = [values[arg] for arg in expr.args]
            is_function = get_function_key(expr) in MPMATH.keys() - {Op.LOG}
            if (is_function and abs(args[0]) > 300) or (expr.op == Op.LOG and args[0] <= 0):
                return None
            try:
                values[expr] = (ARITHMETIC | MPMATH)[get_function_key(expr)](*args)
            except ZeroDivisionError:
                return None
            if expr is perturbed:
                values[expr] *= 1 + EPSILON
    return values[root]


def compute_rounding_bound(root, x):
    """Return a first-order bound on the float32 error of `root`, which is independent of the actual roundings."""
    exact = evaluate_exactly(root, x)
    perturbed_values = (evaluate_exactly(root, x, expr) for expr in walk([root]) if expr.args)
    return sum(mpmath.inf if value is None else abs(value - exact) for value in perturbed_values)


def generate_formula(generator, depth=2):
    """Return a pattern's terms or factors, randomly ordered and grouped among others that cancel or are extreme."""

    def generate_operand():
        if depth > 1 and generator.random() < 0.25:
            return generate_formula(generator, depth - 1)
        offset = generator.choice([1, 1, -1, 1000])
        operands = [X, -X, X - offset, 100 * (X - offset), (X / 2**17) ** 8, X * X, X / 4, -20 * X, ops.exp(-X)]
        return generator.choice([*operands, X, -X, as_number(generator.choice([3, 2.0**-30, 2.0**40]))])

    def combine(parts, operation, inverse_operation):
        parts = [*parts, *((generate_operand(), generator.choice([1, -1])) for _ in range(generator.randrange(3)))]
        generator.shuffle(parts)
        while len(parts) > 1:
            index = generator.randrange(len(parts) - 1)
            (a, a_sign), (b, b_sign) = parts[index : index + 2]
            if a_sign < b_sign:
                a, a_sign, b, b_sign = b, b_sign, a, a_sign
            apply = operation if a_sign == b_sign else inverse_operation
            parts[index : index + 2] = [(apply(as_number(a), b), a_sign)]
        return parts[0][0]

    def add(*parts):
        return combine(parts, operator.add, operator.sub)

    def multiply(*parts):
        return combine(parts, operator.mul, operator.truediv)

    u = generate_operand()
    v = generate_operand()
    scale = generator.choice([1, 1, 0.5, -3, X])
    function = generator.choice([ops.exp, ops.cosh, ops.cos, ops.erf, ops.tanh, ops.sigmoid])
    exp_u, exp_v = ops.exp(u), ops.exp(v)
    forms = [
        lambda: add((scale * function(u), 1), (scale, -1)),
        lambda: add((scale * function(u), 1), (scale, generator.choice([1, -1]))),
        lambda: add((ops.tanh(u) ** 2, 1), (1, -1)),
        lambda: add((2 * ops.sigmoid(u), 1), (1, -1)),
        lambda: ops.log(add((1, 1), (generator.choice([u, exp_u]), 1))),
        lambda: ops.log(generator.choice([exp_u + exp_v, function(u)])),
        lambda: multiply((generator.choice([1, exp_u, exp_u - 1]), 1), ((1 + exp_u) ** generator.choice([1, 2]), -1)),
        lambda: multiply((generator.choice([exp_u, exp_u - exp_v]), 1), (exp_u + exp_v, -1)),
        lambda: multiply((ops.sinh(u), 1), (ops.cosh(u), -1)),
    ]
    return generator.choice(forms)()


POINTS = np.float32([1e-30, 1e-9, 1e-3, 0.3, 1, 1 + 2**-20, 2.7, 9, 30, 60, 87, 100, 1000 + 2**-14, 1e5, 1e19])
POINTS = np.concatenate([-POINTS, POINTS])


def find_accuracy_losses(original):
    """Return (x, exact, original, rewritten) wherever the rewrite makes the float32 error far larger."""
    original_values, rewritten_values = (
        np.broadcast_to(evaluate_nodes(root, {X: POINTS}, np.float32)[root], POINTS.shape)
        for root in (original, stabilize(original))
    )
    is_close = np.isclose(rewritten_values, original_values, rtol=16 * EPSILON, atol=1e-37)
    losses = []
    for index in np.flatnonzero(np.isfinite(original_values) & ~is_close):
        x, original_value, value = (float(array[index]) for array in (POINTS, original_values, rewritten_values))
        with mpmath.workprec(1200):
            exact = evaluate_exactly(original, x)
            if exact is None or abs(exact) > 2**128:
                continue
            excess = abs(value - exact) - 16 * abs(original_value - exact) - 256 * EPSILON * abs(exact) - 1e-37
            if not (excess <= 0 or excess <= 4 * compute_rounding_bound(original, x)):
                losses.append((x, float(exact), original_value, value))
    return losses


@pytest.mark.parametrize("seed", range(4))
def test_rewrite_does_not_lose_accuracy_on_random_formulas(seed):
    generator = random.Random(seed)
    formulas = [generate_formula(generator) for _ in range(60)]
    assert sum(stabilize(formula) is not formula for formula in formulas) > 40
    losses = {format_expression(formula): find_accuracy_losses(formula) for formula in formulas}
    assert {text: points for text, points in losses.items() if points} == {}


# Formulas with sensitive operations next to a matched pattern, each with the input at which reordering would fail.
SENSITIVE_FORMULAS = {
    "a power of a quotient": (lambda lib, x: (x / 1e5) ** 8 / (1 + lib.exp(-x)), 1e5),
    "an exact difference": (lambda lib, x: 100 * (x - 1000) + 1 - lib.sigmoid(x), 1000 + 2**-14),
    "an exact difference in a factor": (lambda lib, x: 100 * (x - 1000) * (lib.exp(x / 1e9) - 1), 1000 + 2**-14),
    "constants that cancel": (lambda lib, x: x * 1e-30 * 1e-30 / (1 + lib.exp(-x)) * 1e30, 1e35),
    "a constant that cancels another term": (lambda lib, x: x - 1 + lib.exp(-20 * x), 1),
    "a function that cancels another term": (lambda lib, x: lib.exp(x) - lib.exp(abs(x)) - 1, 30),
    "a quotient that underflows alone": (lambda lib, x: 1e30 * lib.exp(-x) / (lib.exp(-x) + lib.exp(x)), 60),
    "an epsilon in a logarithm": (lambda lib, x: lib.log(1 - x + 1e-9), 1),
    "a subnormal divisor": (lambda lib, x: x / (x * (1 + lib.exp(x))), 2**-135),
    "an equivalent form of an argument": (
        lambda lib, x: 0 * lib.tanh(99 * x - 99e3) + lib.exp(99 * (x - 1e3)) - 1,
        1e3 + 2**-14,
    ),
}


@pytest.mark.parametrize("name", SENSITIVE_FORMULAS)
def test_operations_next_to_match_are_not_reordered(name):
    formula, point = SENSITIVE_FORMULAS[name]
    x = np.float32([point])
    with mpmath.workprec(200):
        expected = float(formula(mpmath, mpmath.mpf(float(x[0]))))
    assert_allclose(nl.activation(lambda x: formula(ops, x))(x), [expected], rtol=1e-5)


def test_unmatched_subexpressions_are_reused():
    term = 3 * (X - 7) + (X * 5 + 2)
    factor = (X / 3) ** 8 * 1e-30
    assert stabilize(term + (ops.exp(X) - 1)) is term + ops.expm1(X)
    assert stabilize(factor * ops.sinh(X) * 7 / ops.cosh(X)) is factor * ops.tanh(X) * 7


@pytest.mark.parametrize("index", range(len(REWRITE_RULES)))
def test_replacement_matches_pattern_at_infinite_inputs(index):
    rule = REWRITE_RULES[index]
    values = [-np.inf, -2, 0, 0.5, np.inf]
    grid = np.stack(np.meshgrid(values, values), -1).reshape(-1, 2)  # rows for one variable, or columns for two

    def build_pattern(*arguments):
        return substitute([rule.pattern], dict(zip(rule.variables, arguments, strict=True)))[0]

    if len(rule.variables) == 1:
        inputs = [grid]
        activation = nl.activation(lambda x: build_pattern(x))
    else:
        inputs = list(grid.T)
        activation = nl.activation(lambda gate, up: build_pattern(gate, up))
    node_values = evaluate_nodes(rule.pattern, zip(rule.variables, inputs, strict=True), np.float64)
    expected = node_values[rule.pattern]
    actual = activation(*inputs).reshape(expected.shape)
    assert format_expression(activation.operation.formula.body) != activation.formula
    is_comparable = ~np.isnan(expected)
    assert_allclose(actual[is_comparable], expected[is_comparable], rtol=1e-14)


def test_log_add_exp_gradients_at_ties_and_infinities():
    activation = nl.activation(lambda gate, up: ops.log(ops.exp(gate) + ops.exp(up)))
    gate = np.array([-np.inf, np.inf, 3, np.inf, -np.inf, 1, np.inf])
    up = np.array([-np.inf, np.inf, 3, 1, 1, -np.inf, -np.inf])
    assert_allclose(activation(gate, up), np.logaddexp(gate, up), rtol=1e-15)
    gate_grad, up_grad = activation.vjp(gate, up, np.ones(7))
    assert_array_equal(gate_grad, [0.5, 0.5, 0.5, 1, 0, 1, 1])
    assert_array_equal(up_grad, 1 - gate_grad)
    assert nl.activation(lambda x: ops.log(ops.exp(x) + ops.exp(-x))).derivative(0.0, order=2) == 1


@pytest.mark.parametrize("constant", [0, 5e-324, 1e-200, 1e308, -1e308, math.inf, math.nan])
def test_rewrite_preserves_values_with_extreme_constants(constant):
    formulas = [
        lambda lib, x: lib.exp(x) / (x * constant * (x * constant)),
        lambda lib, x: lib.exp(x / constant / constant) - 1,
        lambda lib, x: constant * lib.exp(x) - constant,
        lambda lib, x: (x * constant) ** -8 / (1 + lib.exp(x)),
        lambda lib, x: x / (constant * (1 + lib.exp(x))),
        lambda lib, x: lib.log(1 + x**constant + x * constant * constant),
    ]
    x = np.array([0.5, 2])
    for formula in formulas:
        with np.errstate(all="ignore"):
            expected = formula(np, x)
        rewritten = stabilize(formula(ops, X))
        actual = evaluate_nodes(rewritten, {X: x}, np.float64)[rewritten]
        is_comparable = np.isfinite(expected)
        assert_allclose(actual[is_comparable], expected[is_comparable], rtol=1e-14, atol=1e-15)
