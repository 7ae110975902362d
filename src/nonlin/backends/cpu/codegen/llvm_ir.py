"""A small builder for LLVM IR: values overload operators, and `for` and `with` emit loops and branches.

Each operation on a `Value` appends an instruction to its function, in Python's order of evaluation.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

type ValueLike = Value | float

WORD = 8  # bytes
CACHE_LINE = 64  # bytes
PAGE = 4096  # bytes; addresses that are a multiple of this apart share a cache set

_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}
_FLOAT_NAMES = {bits: name for name, bits in _FLOAT_BITS.items()}


class Type(NamedTuple):
    """A scalar or vector type."""

    scalar: str
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    @property
    def is_float(self) -> bool:
        return self.scalar in _FLOAT_BITS

    @property
    def bits(self) -> int:
        """The width of one lane."""
        if self.scalar == "ptr":
            return 64
        return _FLOAT_BITS.get(self.scalar) or int(self.scalar[1:])

    @property
    def element_type(self) -> Type:
        return Type(self.scalar)

    @property
    def intrinsic_suffix(self) -> str:
        """The type as it appears in the name of an overloaded intrinsic, such as `v8f32`."""
        prefix = f"v{self.lanes}" if self.lanes else ""
        return prefix + ("f" if self.is_float else "i") + str(self.bits)

    def with_scalar(self, scalar: str) -> Type:
        return Type(scalar, self.lanes)

    def with_lanes(self, lanes: int) -> Type:
        return Type(self.scalar, lanes)


VOID, BOOL, I8, I32, I64, PTR, F32, F64 = map(Type, ("void", "i1", "i8", "i32", "i64", "ptr", "float", "double"))


def _make_arithmetic_operator(int_opcode: str, float_opcode: str = "") -> Callable[[Value, ValueLike], Value]:
    def emit(self: Value, other: ValueLike) -> Value:
        opcode = float_opcode if self.type.is_float else int_opcode
        return self.fn.emit(self.type, f"{opcode} {self}, {self.fn.to_value(other, self.type).name}")

    return emit


def _make_comparison_operator(int_predicate: str, float_predicate: str) -> Callable[[Value, ValueLike], Value]:
    def emit(self: Value, other: ValueLike) -> Value:
        opcode = f"fcmp {float_predicate}" if self.type.is_float else f"icmp {int_predicate}"
        return self.fn.emit(self.type.with_scalar("i1"), f"{opcode} {self}, {self.fn.to_value(other, self.type).name}")

    return emit


class Value:
    """A register or a constant. Integers compare as signed and divide as unsigned; pointer offsets are in bytes."""

    def __init__(self, fn: Function, type: Type, name: str) -> None:
        self.fn = fn
        self.type = type
        self.name = name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    _add_numbers = _make_arithmetic_operator("add", "fadd")
    __sub__ = _make_arithmetic_operator("sub", "fsub")
    __mul__ = _make_arithmetic_operator("mul", "fmul")
    __truediv__ = _make_arithmetic_operator("", "fdiv")
    __floordiv__ = _make_arithmetic_operator("udiv")
    __mod__ = _make_arithmetic_operator("urem")
    __and__ = _make_arithmetic_operator("and")
    __or__ = _make_arithmetic_operator("or")
    __xor__ = _make_arithmetic_operator("xor")
    __lshift__ = _make_arithmetic_operator("shl")
    __rshift__ = _make_arithmetic_operator("lshr")
    __lt__ = _make_comparison_operator("slt", "olt")
    __le__ = _make_comparison_operator("sle", "ole")
    __gt__ = _make_comparison_operator("sgt", "ogt")
    __ge__ = _make_comparison_operator("sge", "oge")
    __eq__ = _make_comparison_operator("eq", "oeq")  # type: ignore[assignment]
    __ne__ = _make_comparison_operator("ne", "une")  # type: ignore[assignment]

    def __add__(self, other: ValueLike) -> Value:
        if self.type == PTR:
            return self.fn.emit(PTR, f"getelementptr i8, {self}, {self.fn.to_value(other)}")
        return self._add_numbers(other)

    def __invert__(self) -> Value:
        return self ^ -1

    def select(self, if_true: ValueLike, if_false: ValueLike) -> Value:
        """Choose by this condition. The result has the type of the branch that is a `Value`, or else i64."""
        type = next((branch.type for branch in (if_true, if_false) if isinstance(branch, Value)), I64)
        return self.fn.emit(
            type, f"select {self}, {self.fn.to_value(if_true, type)}, {self.fn.to_value(if_false, type)}"
        )

    def min(self, other: ValueLike) -> Value:
        return (self < other).select(self, other)

    def max(self, other: ValueLike) -> Value:
        return (self > other).select(self, other)

    def multiply_saturating(self, other: Value) -> Value:
        scale = self.fn.to_value(0, I32)
        return self.call_intrinsic("smul.fix.sat", other, scale)

    def call_intrinsic(self, name: str, *args: Value) -> Value:
        """Call the overload of `llvm.<name>` for this type, with this value as the first argument."""
        return self.fn.call(self.type, f"llvm.{name}.{self.type.intrinsic_suffix}", self, *args)

    # Conversions.

    def cast(self, opcode: str, type: Type) -> Value:
        return self if type == self.type else self.fn.emit(type, f"{opcode} {self} to {type}")

    def resize(self, type: Type) -> Value:
        """Extend or truncate a float or an unsigned integer."""
        extend, truncate = ("fpext", "fptrunc") if type.is_float else ("zext", "trunc")
        return self.cast(extend if type.bits > self.type.bits else truncate, type)

    def as_bits(self) -> Value:
        """Reinterpret a float as an integer of the same width."""
        return self.cast("bitcast", self.type.with_scalar(f"i{self.type.bits}"))

    def as_float(self) -> Value:
        """Reinterpret an integer as a float of the same width."""
        return self.cast("bitcast", self.type.with_scalar(_FLOAT_NAMES[self.type.bits]))

    def as_word(self) -> Value:
        """Convert a pointer to an i64."""
        return self.cast("ptrtoint", I64)

    # Memory access through a pointer. An index counts 64-bit words.

    def __getitem__(self, index: ValueLike) -> Value:
        return (self + index * WORD).load(I64)

    def __setitem__(self, index: ValueLike, value: ValueLike) -> None:
        (self + index * WORD).store(self.fn.to_value(value))

    def load_pointer(self, index: ValueLike) -> Value:
        return (self + index * WORD).load(PTR)

    def load(self, type: Type, mask: Value | None = None) -> Value:
        """Load without assuming any alignment. Lanes outside `mask` are 0, and their memory is not read."""
        if mask is None:
            return self.fn.emit(type, f"load {type}, {self}, align 1")
        alignment = self.fn.to_value(1, I32)
        zeros = self.fn.to_value(0, type)
        return self.fn.call(type, f"llvm.masked.load.{type.intrinsic_suffix}.p0", self, alignment, mask, zeros)

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.fn.emit(VOID, f"store {value}, {self}, align 1")
        else:
            alignment = self.fn.to_value(1, I32)
            self.fn.call(VOID, f"llvm.masked.store.{value.type.intrinsic_suffix}.p0", value, self, alignment, mask)

    def store_nontemporal(self, value: Value) -> None:
        """Store a vector, bypassing the caches. The address must be aligned to the vector's size."""
        alignment = value.type.lanes * value.type.bits // 8
        self.fn.emit(VOID, f"store {value}, {self}, align {alignment}, !nontemporal !{{i32 1}}")

    def prefetch(self, for_write: bool = False) -> None:
        """Prefetch into the L1 cache: on a Zen 5, a prefetch into L2 is slower than none."""
        highest_locality = 3
        data_cache = 1
        flags = (self.fn.to_value(flag, I32) for flag in (int(for_write), highest_locality, data_cache))
        self.fn.call(VOID, "llvm.prefetch.p0", self, *flags)

    # Vectors.

    def reduce_any(self) -> Value:
        return self.fn.call(BOOL, f"llvm.vector.reduce.or.{self.type.intrinsic_suffix}", self)

    def extract_lane(self, index: int) -> Value:
        return self.fn.emit(self.type.element_type, f"extractelement {self}, i32 {index}")

    def insert_lane(self, index: int, value: Value) -> Value:
        return self.fn.emit(self.type, f"insertelement {self}, {value}, i32 {index}")

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Select the lanes at `indices` from the concatenation of this vector and `other`."""
        mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {index}' for index in indices)}>"
        return self.fn.emit(self.type.with_lanes(len(indices)), f"shufflevector {self}, {other or self}, {mask}")

    def broadcast(self, lanes: int) -> Value:
        """Return a vector with this scalar in every lane."""
        return self.fn.to_value(0, self.type.with_lanes(1)).insert_lane(0, self).shuffle([0] * lanes)


class Variable:
    """A mutable value in a stack slot, which LLVM promotes to a register."""

    def __init__(self, fn: Function, initial: ValueLike) -> None:
        initial = fn.to_value(initial)
        self.type = initial.type
        self.address = fn.allocate_stack(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self.address.load(self.type)

    def set(self, value: ValueLike) -> None:
        self.address.store(self.address.fn.to_value(value, self.type))


class Module:
    """A set of functions. `external_addresses` maps names to functions that were compiled in other modules."""

    def __init__(self, external_addresses: Mapping[str, int] | None = None) -> None:
        self.external_addresses = external_addresses or {}
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}

    def add_function(self, name: str, return_type: Type, *parameter_types: Type) -> Function:
        self.functions[name] = Function(self, name, return_type, parameter_types)
        return self.functions[name]

    def __str__(self) -> str:
        declarations = (text for name, text in self.declarations.items() if name not in self.functions)
        return "\n".join([*declarations, *map(str, self.functions.values())])


class Function:
    """A function under construction. Instructions are appended to its last basic block."""

    def __init__(self, module: Module, name: str, return_type: Type, parameter_types: Sequence[Type]) -> None:
        self.module = module
        self.name = name
        self.return_type = return_type
        self.args = [Value(self, type, f"%a{i}") for i, type in enumerate(parameter_types)]
        self._allocas: list[str] = []
        self._body: list[str] = []
        self._ids = itertools.count()

    def __str__(self) -> str:
        parameters = ", ".join(map(str, self.args))
        # An aligned stack keeps each spilled vector within one cache line.
        header = f"define {self.return_type} @{self.name}({parameters}) nounwind alignstack(64) {{"
        terminator = "ret void" if self.return_type == VOID else "unreachable"
        return "\n".join([header, *self._allocas, *self._body, terminator, "}"])

    def emit(self, type: Type, instruction: str) -> Value:
        name = f"%v{next(self._ids)}"
        self._body.append(instruction if type == VOID else f"{name} = {instruction}")
        return Value(self, type, name)

    def to_value(self, number: ValueLike | Sequence[float], type: Type = I64) -> Value:
        """Return a constant of `type`, or `number` itself if it is a `Value`. A scalar fills every lane of a vector."""
        if isinstance(number, Value):
            return number
        if type.lanes:
            if isinstance(number, Sequence):
                lanes = [str(self.to_value(lane, type.element_type)) for lane in number]
            else:
                lanes = [str(self.to_value(number, type.element_type))] * type.lanes
            return Value(self, type, f"<{', '.join(lanes)}>")
        if type == PTR:
            return Value(self, type, f"inttoptr (i64 {number} to ptr)" if number else "null")
        if type.is_float:
            return Value(self, type, "0x" + struct.pack(">d", number).hex())
        return Value(self, type, str(number))

    def allocate_stack(self, type: Type, count: ValueLike = 1) -> Value:
        """Return the address of `count` values of `type`, which is valid until the function returns."""
        if isinstance(count, Value):
            return self.emit(PTR, f"alloca {type}, {count}")
        slot = Value(self, PTR, f"%s{next(self._ids)}")
        self._allocas.append(f"{slot.name} = alloca {type}, i64 {count}")
        return slot

    def create_variable(self, initial: ValueLike, type: Type = I64) -> Variable:
        """Create a variable. `type` applies only if `initial` is a Python number."""
        return Variable(self, self.to_value(initial, type))

    def call(self, return_type: Type, callee: str | Value, *args: ValueLike) -> Value:
        """Call a function by its name or through a pointer. Python numbers are passed as i64."""
        values = [self.to_value(arg) for arg in args]
        if isinstance(callee, Value):
            name = callee.name
        elif callee in self.module.external_addresses:
            name = self.to_value(self.module.external_addresses[callee], PTR).name
        else:
            name = f"@{callee}"
            parameter_types = ", ".join(str(value.type) for value in values)
            self.module.declarations[callee] = f"declare {return_type} {name}({parameter_types})"
        return self.emit(return_type, f"call {return_type} {name}({', '.join(map(str, values))})")

    def get_function_address(self, name: str) -> Value:
        return Value(self, PTR, f"@{name}")

    def emit_return(self, value: ValueLike | None = None) -> None:
        instruction = "ret void" if value is None else f"ret {self.to_value(value, self.return_type)}"
        self._body += [instruction, f"{self._create_label()}:"]  # an unreachable block takes what follows

    def _create_label(self) -> str:
        return f"b{next(self._ids)}"

    @contextmanager
    def _emit_branch(self, condition: Value, next_label: str | None = None, metadata: str = "") -> Iterator[None]:
        body_label = self._create_label()
        end_label = self._create_label()
        self._body += [f"br {condition}, label %{body_label}, label %{end_label}{metadata}", f"{body_label}:"]
        yield
        self._body += [f"br label %{next_label or end_label}", f"{end_label}:"]

    def emit_if(self, condition: Value) -> AbstractContextManager[None]:
        return self._emit_branch(condition)

    @contextmanager
    def emit_unlikely_if(self, condition: Value) -> Iterator[None]:
        with self._emit_branch(condition, metadata=', !prof !{!"branch_weights", i32 1, i32 2000}'):
            self.emit(VOID, 'call void asm sideeffect "", ""()')  # prevents the conversion of the branch to a select
            yield

    @contextmanager
    def emit_while(self, emit_condition: Callable[[], Value]) -> Iterator[None]:
        header_label = self._create_label()
        self._body += [f"br label %{header_label}", f"{header_label}:"]
        with self._emit_branch(emit_condition(), next_label=header_label):
            yield

    def emit_for(self, start: ValueLike, stop: ValueLike, step: ValueLike = 1) -> Iterator[Value]:
        """Emit a counted loop and yield its index. The body of the Python `for` runs once, to emit the loop's body."""
        counter = self.create_variable(start)
        with self.emit_while(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)
