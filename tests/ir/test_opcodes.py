"""Each graph operation keeps its stored value, and each pass handles every operation that can reach it."""

import pytest

from nonlin.ir import primitives
from nonlin.ir.autodiff import pullback, pushforward
from nonlin.ir.elementary import DOUBLE, SINGLE
from nonlin.ir.exp_lookup_table import LOOKUP_TABLE_PRECISIONS
from nonlin.ir.graph import as_expr, make_variable, walk
from nonlin.ir.lowering import lower_for_array_library, lower_for_kernel
from nonlin.ir.opcodes import ARRAY_LIBRARY_OPERATIONS, CORE_OPERATIONS, KERNEL_OPERATIONS, RESOLVED_PER_CALL, Op
from nonlin.ir.reductions import specialize_for_call
from nonlin.ir.serialization import flatten, unflatten
from nonlin.ir.special import erf

# Pickles contain these strings. Add a line for a new operation, and never change an existing value.
STORED_VALUES = {
    Op.CONST: "const",
    Op.VAR: "var",
    Op.EXACT_CONST: "exactly",
    Op.POSITION: "position",
    Op.MASK: "kept",
    Op.CALL: "call",
    Op.ADD: "add",
    Op.SUB: "sub",
    Op.MUL: "mul",
    Op.DIV: "div",
    Op.NEG: "neg",
    Op.POW: "pow",
    Op.FMA: "fma",
    Op.SQRT: "sqrt",
    Op.ABS: "abs",
    Op.SMOOTH_ABS: "magnitude",
    Op.COPYSIGN: "copysign",
    Op.FLOOR: "floor",
    Op.ROUND: "round",
    Op.MAXIMUM: "maximum",
    Op.MINIMUM: "minimum",
    Op.CLAMP_MIN: "at_least",
    Op.CLAMP_MAX: "at_most",
    Op.LT: "lt",
    Op.LE: "le",
    Op.EQ: "eq",
    Op.NE: "ne",
    Op.AND: "and",
    Op.OR: "or",
    Op.NOT: "not",
    Op.WHERE: "where",
    Op.EXP: "exp",
    Op.FAST_EXP: "rough_exp",
    Op.EXTENDED_EXP: "fine_exp",
    Op.EXPM1: "expm1",
    Op.SCALED_EXPM1: "expm1_over",
    Op.EXP_NEG_PLUS: "decay",
    Op.GAUSSIAN: "gaussian",
    Op.LOG: "log",
    Op.LOG1P: "log1p",
    Op.SIN: "sin",
    Op.COS: "cos",
    Op.STOP_GRADIENT: "stop_gradient",
    Op.PROPAGATE_NAN: "keep_nan",
    Op.ZERO_WHERE: "zero_where",
    Op.SATURATING: "levelled",
    Op.ASSUME_RANGE: "within",
    Op.EXTENDED_PRECISION: "refined",
    Op.FLUSHABLE: "flushable",
    Op.SAME_ALONG_ROW: "same_along_row",
    Op.BY_PRECISION: "by_precision",
    Op.IF_EQUAL: "if_equal",
    Op.IF_UNIFORM: "if_uniform",
    Op.FAST_PATH: "unless_rare",
    Op.ROW_SUM: "row_sum",
    Op.ROW_MAX: "row_max",
    Op.ROW_ROOT: "row_root",
    Op.ROW_SEARCH: "row_search",
    Op.BIT_ADD: "bit_add",
    Op.BIT_SUB: "bit_sub",
    Op.BIT_AND: "bit_and",
    Op.BIT_OR: "bit_or",
    Op.BIT_XOR: "bit_xor",
    Op.SHIFT_LEFT: "shift_left",
    Op.SHIFT_RIGHT: "shift_right",
    Op.LOOKUP: "lookup",
    Op.LDEXP: "ldexp",
    Op.FAST_DIV: "fast_div",
    Op.FAST_EXP2: "fast_exp2",
    Op.FAST_RECIPROCAL: "fast_reciprocal",
}

X = make_variable("x")
Y = make_variable("y")
VECTOR = make_variable("vector")
# One expression for each operation that a formula can contain.
SAMPLES = [
    as_expr(2),
    X,
    primitives.exact_const("0.1"),
    primitives.POSITION,
    primitives.MASK,
    erf(X),
    X + Y,
    X - Y,
    X * Y,
    X / Y,
    -X,
    X**Y,
    primitives.fma(X, Y, X),
    primitives.sqrt(X),
    abs(X),
    primitives.smooth_abs(X),
    primitives.copysign(X, Y),
    primitives.floor(X),
    primitives.round_half_even(X),
    primitives.maximum(X, Y),
    primitives.minimum(X, Y),
    primitives.clamp_min(X, Y),
    primitives.clamp_max(X, Y),
    X < Y,
    X <= Y,
    X == Y,
    X != Y,
    (X < 0) & (Y < 0),
    (X < 0) | (Y < 0),
    ~(X < 0),
    primitives.where(X < 0, X, Y),
    primitives.scaled_exp(Y, X * Y, exact=True),
    primitives.fast_exp(X),
    primitives.extended_exp(X),
    primitives.expm1(X),
    primitives.scaled_expm1(-2, X),
    primitives.exp_neg_plus(X, Y),
    primitives.gaussian(Y, X),
    primitives.log(X),
    primitives.log1p(X),
    primitives.sin(X),
    primitives.cos(X),
    primitives.stop_gradient(X),
    primitives.propagate_nan(X, Y),
    primitives.zero_where(Y == 0, X * Y),
    primitives.saturating(X, Y),
    primitives.assume_range(X, 0, 1),
    primitives.extended_precision(X * Y),
    primitives.flushable(primitives.exp)(X),
    primitives.same_along_row(X),
    primitives.by_precision(X, Y),
    primitives.if_equal(Y, 1, X, X * Y),
    primitives.if_uniform(Y, X, X * Y),
    primitives.fast_path(X < 0, X, Y),
    primitives.row_sum(X),
    primitives.row_max(X),
    primitives.row_root(lambda t: (X - t, as_expr(1)), -1, 0),
    primitives.row_search(X, lambda t: primitives.where(t > X, 1, 0), 1, 0, 1),
]


def parametrize_samples(excluded_operations):
    samples = [sample for sample in SAMPLES if sample.op not in excluded_operations]
    return pytest.mark.parametrize("sample", samples, ids=lambda sample: sample.op.name)


def collect_operations(roots):
    return {expr.op for expr in walk(roots)}


def test_stored_values_are_unchanged():
    assert {op: op.value for op in Op}.items() == STORED_VALUES.items()
    assert primitives.NAN_GUARD_DETAIL == "mended"
    assert primitives.UNKNOWN.detail == ("unknown", "helper", True)


def test_samples_cover_every_operation_that_lowering_does_not_introduce():
    lowered_only = KERNEL_OPERATIONS - {Op.FAST_PATH}
    assert {sample.op for sample in SAMPLES} == set(Op) - lowered_only


@parametrize_samples(excluded_operations=RESOLVED_PER_CALL)
def test_operation_and_its_derivatives_lower_for_every_backend(sample):
    tangents = pushforward([sample], {X: VECTOR, Y: VECTOR})  # raises if the operation has no derivative rule
    gradients = pullback([sample], [VECTOR], [X, Y], [sample.varies])
    roots = [sample, *tangents, *gradients]
    for precision in (SINGLE, DOUBLE):
        assert (
            collect_operations(lower_for_array_library(roots, precision)) <= CORE_OPERATIONS | ARRAY_LIBRARY_OPERATIONS
        )
    for precision in (SINGLE, DOUBLE, *LOOKUP_TABLE_PRECISIONS.values()):
        assert collect_operations(lower_for_kernel(roots, precision)) <= CORE_OPERATIONS | KERNEL_OPERATIONS


def test_per_call_operations_are_removed_before_lowering():
    row_constant = make_variable("a", "parameter", per_row=True)
    assert primitives.same_along_row(row_constant) is row_constant
    assert primitives.if_uniform(row_constant, X, X * Y) is X
    assert specialize_for_call([primitives.if_uniform(Y, X, X * Y)], mask=None)[0] is X * Y


@parametrize_samples(excluded_operations=())
def test_operation_survives_serialization(sample):
    table, (root_index,) = flatten([sample])
    assert all(type(stored_op) is str for stored_op, *_ in table)
    assert unflatten(table, {"erf": erf}.get)[root_index] is sample
