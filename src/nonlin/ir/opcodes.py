"""The table of graph operations.

A function that `Formula.trace` can build from existing operations needs no new member: see `special.py`. To add an
operation, add an `Op` member and handle it in these places:

1. `primitives.py`: a constructor function. Export it from `nonlin/ops.py` if users may call it, and then add
   a reference to `proof/operations.py`.
2. `autodiff.py`: its derivative, in `_compute_partials`, or in `_compute_elementwise_tangent` if it is always 0.
3. `lowering.py`: its expansion into `CORE_OPERATIONS`. Use `_specialize` if one expansion serves all backends, and
   otherwise both `lower_for_kernel` and `lower_for_array_library`. No backend has to change.
4. `tests/ir/test_opcodes.py`: its stored value, and a sample expression. Its tests fail if step 2 or 3 is missing.

Check the defaults of `analysis.py` too. An unknown operation has no bounds and no structural zeros, which is always
safe. But `is_nan_propagated` assumes that a NaN in any argument gives NaN, so it must list an operation that drops one.
`printer.py` prints an unknown operation as `value(arguments)`, and `serialization.py` stores its `detail` unchanged, so
that must be plain data.
"""

from enum import StrEnum, unique


@unique
class Op(StrEnum):
    """An operation of the expression graph.

    A member's value is the name that pickles store. It must never change, whereas the member can be renamed freely.
    Comments give the arguments in parentheses, in the order of `Expr.args`.
    """

    # Leaves, and calls of other formulas.
    CONST = "const"  # a float, in `detail`
    VAR = "var"  # a variable; `detail` is its `Symbol`
    EXACT_CONST = "exactly"  # a `Fraction`, of which extended-precision arithmetic uses more digits than a float has
    POSITION = "position"  # the element's index in its row
    MASK = "kept"  # whether the call's `where` includes the element
    CALL = "call"  # the `Formula` in `detail`, with its declared derivatives

    # Arithmetic.
    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"
    NEG = "neg"
    POW = "pow"
    FMA = "fma"
    SQRT = "sqrt"
    ABS = "abs"
    SMOOTH_ABS = "magnitude"  # abs, with a derivative of 1 at 0
    COPYSIGN = "copysign"  # (non-negative magnitude, x): the magnitude with the sign of x
    FLOOR = "floor"
    ROUND = "round"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    CLAMP_MIN = "at_least"  # keeps a NaN in the first argument, and has a derivative of 1 at the bound
    CLAMP_MAX = "at_most"

    # Conditions.
    LT = "lt"
    LE = "le"
    EQ = "eq"
    NE = "ne"
    AND = "and"
    OR = "or"
    NOT = "not"
    WHERE = "where"  # (condition, if true, if false); `detail` marks a NaN guard

    # Transcendental functions.
    EXP = "exp"  # (x, factor): factor * exp(x); `detail` says whether x is evaluated in extended precision
    FAST_EXP = "rough_exp"  # for x <= 0, with a looser error bound
    EXTENDED_EXP = "fine_exp"  # with extra digits, for an exponential of the result
    EXPM1 = "expm1"
    SCALED_EXPM1 = "expm1_over"  # expm1(rate * x) / rate; `detail` is the rate
    EXP_NEG_PLUS = "decay"  # (x, addend): exp(-x) + addend
    GAUSSIAN = "gaussian"  # (x, factor): factor * exp(-x**2 / 2)
    LOG = "log"
    LOG1P = "log1p"
    SIN = "sin"
    COS = "cos"

    # Annotations: a value, with a rule for its derivative, its special values or its compilation.
    STOP_GRADIENT = "stop_gradient"
    PROPAGATE_NAN = "keep_nan"  # (value, x): NaN where x is NaN
    ZERO_WHERE = "zero_where"  # (condition, product): 0 where the condition holds, even if a factor is inf or NaN
    SATURATING = "levelled"  # (y, argument): the derivative is 0, not NaN, where the argument overflows and y is finite
    ASSUME_RANGE = "within"  # `detail` is an interval that contains the value
    EXTENDED_PRECISION = "refined"  # the sums and products below it are computed in twice the precision
    FLUSHABLE = "flushable"  # (value, x): subnormal numbers may be flushed to 0
    SAME_ALONG_ROW = "same_along_row"  # a call in which the argument varies along a row is rejected

    # Choices between equal expressions.
    BY_PRECISION = "by_precision"  # (float32 form, float64 form)
    IF_EQUAL = "if_equal"  # (general, special, parameter, value)
    IF_UNIFORM = "if_uniform"  # (general, special, parameter)
    FAST_PATH = "unless_rare"  # (rare condition, general, fast)

    # Reductions along a row.
    ROW_SUM = "row_sum"
    ROW_MAX = "row_max"  # has no derivative
    ROW_ROOT = "row_root"  # (term, negated derivative of the term, low, high)
    ROW_SEARCH = "row_search"  # (scores, term, limit, maximum score, scale)

    # Produced by lowering, for generated kernels only.
    BIT_ADD = "bit_add"
    BIT_SUB = "bit_sub"
    BIT_AND = "bit_and"
    BIT_OR = "bit_or"
    BIT_XOR = "bit_xor"
    SHIFT_LEFT = "shift_left"  # `detail` is the bit count
    SHIFT_RIGHT = "shift_right"
    LOOKUP = "lookup"  # the table entry in `detail` that the lowest bits of the argument select
    LDEXP = "ldexp"  # (x, n): x * 2**floor(n)
    FAST_DIV = "fast_div"
    FAST_EXP2 = "fast_exp2"
    FAST_RECIPROCAL = "fast_reciprocal"


COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
CONDITIONS = COMPARISONS | {Op.AND, Op.OR, Op.NOT, Op.MASK}
REDUCTIONS = frozenset({Op.ROW_SUM, Op.ROW_MAX, Op.ROW_ROOT, Op.ROW_SEARCH})

# These are resolved when a row-wise call is prepared, so autodiff and lowering never see them.
RESOLVED_PER_CALL = frozenset({Op.IF_UNIFORM, Op.SAME_ALONG_ROW})

# What remains after lowering. Every backend implements the core operations, and one of the two sets below them.
CORE_OPERATIONS = (
    CONDITIONS
    | REDUCTIONS
    | {Op.CONST, Op.VAR, Op.POSITION, Op.WHERE}
    | {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.FMA, Op.SQRT, Op.ABS}
)
ARRAY_LIBRARY_OPERATIONS = frozenset({Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SIN, Op.COS, Op.POW, Op.FLOOR, Op.ROUND})
KERNEL_OPERATIONS = frozenset(
    {Op.FAST_PATH, Op.BIT_ADD, Op.BIT_SUB, Op.BIT_AND, Op.BIT_OR, Op.BIT_XOR, Op.SHIFT_LEFT, Op.SHIFT_RIGHT}
    | {Op.LOOKUP, Op.LDEXP}  # with AVX-512 only
    | {Op.FAST_DIV, Op.FAST_EXP2, Op.FAST_RECIPROCAL}  # on GPUs only
)
