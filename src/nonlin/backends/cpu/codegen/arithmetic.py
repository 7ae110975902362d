"""Vector instructions for lowered expressions and reductions."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from nonlin.backends.cpu.codegen.llvm_ir import I32, VOID, Function, Type, Value
from nonlin.backends.cpu.codegen.target import Target
from nonlin.ir.elementary import Precision
from nonlin.ir.graph import Expr, walk
from nonlin.ir.opcodes import Op

type ValueMap = dict[Expr, Value]

# Bits of x86's MXCSR register.
_FLUSH_TO_ZERO = 1 << 15
_DENORMALS_ARE_ZERO = 1 << 6
_CURRENT_ROUNDING_MODE = 4  # _MM_FROUND_CUR_DIRECTION


def _apply_to_bits(int_operator: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: int_operator(x.as_bits(), y.as_bits()).as_float()


def _emit_ldexp(x: Value, exponent: Value) -> Value:
    all_lanes = x.fn.to_value(-1, Type(f"i{x.type.lanes}"))
    rounding_mode = x.fn.to_value(_CURRENT_ROUNDING_MODE, I32)
    suffix = "ps" if x.type.bits == 32 else "pd"
    return x.fn.call(x.type, f"llvm.x86.avx512.mask.scalef.{suffix}.512", x, exponent, x, all_lanes, rounding_mode)


def _emit_lookup(index: Value, table: Sequence[float]) -> Value:
    suffix = "sf" if index.type.bits == 32 else "df"
    table_vector = index.fn.to_value(table, index.type)
    return index.fn.call(index.type, f"llvm.x86.avx512.permvar.{suffix}.512", table_vector, index.as_bits())


_EMITTERS: dict[Op, Callable[..., Value]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.NEG: lambda x: x.fn.emit(x.type, f"fneg {x}"),
    Op.ABS: lambda x: x.call_intrinsic("fabs"),
    Op.SQRT: lambda x: x.call_intrinsic("sqrt"),
    Op.FMA: lambda x, y, z: x.call_intrinsic("fma", y, z),
    Op.LDEXP: _emit_ldexp,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.NOT: operator.invert,
    Op.WHERE: Value.select,
    Op.BIT_AND: _apply_to_bits(operator.and_),
    Op.BIT_OR: _apply_to_bits(operator.or_),
    Op.BIT_XOR: _apply_to_bits(operator.xor),
    Op.BIT_ADD: _apply_to_bits(operator.add),
    Op.BIT_SUB: _apply_to_bits(operator.sub),
}


def _emit_node(fn: Function, vector_type: Type, precision: Precision, expr: Expr, values: ValueMap) -> Value:
    args = [values[arg] for arg in expr.args]
    match expr.op:
        case Op.CONST:
            return fn.to_value(precision.round(expr.detail), vector_type)
        case Op.LOOKUP:
            return _emit_lookup(args[0], [precision.round(number) for number in expr.detail])
        case Op.SHIFT_LEFT:
            return (args[0].as_bits() << expr.detail).as_float()
        case Op.SHIFT_RIGHT:
            return (args[0].as_bits() >> expr.detail).as_float()
        case _:
            return _EMITTERS[expr.op](*args)


def _emit_fast_path(fn: Function, expr: Expr, value_maps: Sequence[ValueMap]) -> None:
    """Emit one branch for all the vectors. LLVM sinks the instructions that only the general form needs into it."""
    conditions, general_values, fast_values = ([values[arg] for values in value_maps] for arg in expr.args)
    results = [fn.create_variable(value) for value in fast_values]
    with fn.emit_unlikely_if(reduce(operator.or_, conditions).reduce_any()):
        for result, condition, general in zip(results, conditions, general_values, strict=True):
            if expr.detail:  # the name of an intrinsic to apply
                general = general.call_intrinsic(expr.detail)
            result.set(condition.select(general, result.get()))
    for values, result in zip(value_maps, results, strict=True):
        values[expr] = result.get()


def emit_expressions(
    fn: Function,
    vector_type: Type,
    precision: Precision,
    roots: Iterable[Expr],
    value_maps: Sequence[ValueMap],
    register_constraint: str = "",
) -> None:
    """Add the values of `roots` to each of `value_maps`. The maps' instructions are interleaved, to hide latency.

    Under register pressure, LLVM would undo the interleaving. If `register_constraint` is given, empty inline assembly
    after each fused multiply-add preserves the order.
    """
    for expr in walk(roots, stop=value_maps[0]):
        if expr in value_maps[0]:
            continue
        if expr.op == Op.FAST_PATH:
            _emit_fast_path(fn, expr, value_maps)
            continue
        for values in value_maps:
            value = _emit_node(fn, vector_type, precision, expr, values)
            if register_constraint and expr.op == Op.FMA:
                value = fn.emit(
                    vector_type, f'call {vector_type} asm sideeffect "", "={register_constraint},0"({value})'
                )
            values[expr] = value


@contextmanager
def flush_subnormals(fn: Function, target: Target, is_allowed: bool) -> Iterator[None]:
    """If `is_allowed`, make the enclosed code treat subnormal numbers as 0: x86 is several times slower on them."""
    if not (is_allowed and target.triple.startswith("x86_64")):
        yield
        return
    saved_mxcsr = fn.create_variable(0, I32)
    fn.call(VOID, "llvm.x86.sse.stmxcsr", saved_mxcsr.address)
    flushing_mxcsr = fn.create_variable(saved_mxcsr.get() | _FLUSH_TO_ZERO | _DENORMALS_ARE_ZERO)
    fn.call(VOID, "llvm.x86.sse.ldmxcsr", flushing_mxcsr.address)
    yield
    fn.call(VOID, "llvm.x86.sse.ldmxcsr", saved_mxcsr.address)


class Accumulator:
    """A running sum or maximum in each lane of a vector.

    A sum adds a short block of terms naively, and adds each block to the total with compensated summation, so that its
    accuracy does not depend on the row's length. A maximum is kept in `block`.
    """

    def __init__(self, fn: Function, vector_type: Type, op: str) -> None:
        self.is_sum = op == Op.ROW_SUM
        self.identity = fn.to_value(0 if self.is_sum else float("-inf"), vector_type)
        self.block = fn.create_variable(self.identity)
        self.total = fn.create_variable(self.identity)
        self.compensation = fn.create_variable(self.identity)

    def _combine(self, x: Value, y: Value) -> Value:
        return x + y if self.is_sum else x.max(y)

    def add_terms(self, terms: list[Value], mask: Value | None) -> None:
        """Reduce `terms` pairwise and add them to the block, ignoring the lanes outside `mask`."""
        if mask is not None:
            terms = [mask.select(term, self.identity) for term in terms]
        while len(terms) > 1:
            terms = [*terms[2:], self._combine(terms[0], terms[1])]
        self.block.set(self._combine(terms[0], self.block.get()))

    def finish_block(self) -> None:
        """Add the block to the total, and the rounding error of that addition (by TwoSum) to the compensation."""
        if not self.is_sum:
            return
        old_total = self.total.get()
        block = self.block.get()
        new_total = old_total + block
        added = new_total - old_total
        self.compensation.set(self.compensation.get() + ((old_total - (new_total - added)) + (block - added)))
        self.total.set(new_total)
        self.block.set(self.identity)

    def merge_previous(self, total: Value, compensation: Value) -> None:
        """Finish the block on top of the `total` and `compensation` of the preceding blocks."""
        if self.is_sum:
            self.total.set(total)
        else:
            self.add_terms([total], None)
            self.total.set(self.block.get())
        self.compensation.set(compensation)
        self.finish_block()

    def compute_result(self) -> Value:
        """Return the result of each lane."""
        if not self.is_sum:
            return self.block.get()
        compensation = self.compensation.get()  # NaN once the total is infinite
        return self.total.get() + ((compensation == compensation).select(compensation, 0) + self.block.get())

    def reduce_lanes(self) -> Value:
        """Return the result over all lanes, as a scalar."""
        vector = self.compute_result()
        while vector.type.lanes > 1:
            half = vector.type.lanes // 2
            vector = self._combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
        return vector.extract_lane(0)
