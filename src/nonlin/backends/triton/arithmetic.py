"""Lowered expressions as Triton source. Every value is a 2-D block, either of whose axes may have length 1."""

import math
import struct

import torch

from nonlin.ir.elementary import SINGLE, Precision
from nonlin.ir.graph import Expr
from nonlin.ir.opcodes import Op

_BITWISE_OPERATORS = {Op.BIT_AND: "&", Op.BIT_OR: "|", Op.BIT_XOR: "^", Op.BIT_ADD: "+", Op.BIT_SUB: "-"}
_SHIFT_OPERATORS = {Op.SHIFT_LEFT: "<<", Op.SHIFT_RIGHT: ">>"}
_COMMON_TEMPLATES = {
    Op.ADD: "{} + {}",
    Op.SUB: "{} - {}",
    Op.MUL: "{} * {}",
    Op.NEG: "{} * -1.0",  # Triton 3.6 compiles -x as 0 - x, which has the wrong sign for x = 0
    Op.ABS: "tl.abs({})",
    Op.FMA: "tl.fma({}, {}, {})",
    Op.LT: "{} < {}",
    Op.LE: "{} <= {}",
    Op.EQ: "{} == {}",
    Op.NE: "{} != {}",
    Op.AND: "{} & {}",
    Op.OR: "{} | {}",
    Op.NOT: "~{}",
    Op.WHERE: "tl.where({}, {}, {})",
}
_APPROXIMATE_PTX = 'tl.inline_asm_elementwise("{}.approx.ftz.f32 $0, $1;", "=f,f", [{{}}], tl.float32, True, 1)'
_FLOAT32_TEMPLATES = _COMMON_TEMPLATES | {
    Op.DIV: "tl.div_rn({}, {})",  # in float32, Triton's default division and square root are approximate
    Op.SQRT: "tl.sqrt_rn({})",
    Op.FAST_DIV: "{} / {}",
    Op.FAST_EXP2: _APPROXIMATE_PTX.format("ex2"),
    Op.FAST_RECIPROCAL: _APPROXIMATE_PTX.format("rcp"),
}
_FLOAT64_TEMPLATES = _COMMON_TEMPLATES | {Op.DIV: "{} / {}", Op.SQRT: "tl.sqrt({})"}


class ExpressionFormatter:
    """Formats constants, operations and conversions for one working precision."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.float_type = f"tl.float{precision.bits}"
        self._bits_type = f"tl.uint{precision.bits}"
        self._templates = _FLOAT32_TEMPLATES if precision is SINGLE else _FLOAT64_TEMPLATES

    def format_constant(self, value: float, shape: tuple[int, int] = (1, 1)) -> str:
        """Return a block filled with `value`. Infinities, NaN and -0.0 are written as bit patterns."""
        value = self.precision.round(value)
        if math.isfinite(value) and repr(value) != "-0.0":
            return f"tl.full({list(shape)}, {value!r}, {self.float_type})"
        bit_pattern = struct.pack(">f" if self.precision is SINGLE else ">d", value).hex()
        return self._as_float(f"tl.full({list(shape)}, 0x{bit_pattern}, {self._bits_type})")

    def format_operation(self, expr: Expr, args: list[str]) -> str:
        """Return the source for `expr`, given the variables that hold its arguments."""
        if expr.op == Op.CONST:
            return self.format_constant(expr.detail)
        if expr.op in _BITWISE_OPERATORS:
            left, right = map(self._as_bits, args)
            return self._as_float(f"({left} {_BITWISE_OPERATORS[expr.op]} {right})")
        if expr.op in _SHIFT_OPERATORS:
            return self._as_float(f"({self._as_bits(args[0])} {_SHIFT_OPERATORS[expr.op]} {expr.detail})")
        if expr.op == Op.FAST_PATH:
            # With a `detail`, the general case is that library function of the second argument.
            return f"tl.where({args[0]}, libdevice.{expr.detail}({args[1]}), {args[2]})" if expr.detail else args[1]
        return self._templates[expr.op].format(*args)

    def convert_loaded_value(self, value: str, dtype: torch.dtype) -> str:
        """Return the source that converts `value` from `dtype` to the working precision."""
        return f"{_cast_through_float32(value, dtype)}.to({self.float_type})"

    def convert_stored_value(self, value: str, dtype: torch.dtype) -> str:
        """Return the source that rounds `value` from the working precision to `dtype`."""
        triton_type = str(dtype).replace("torch", "tl")
        return f"tl.cast({_cast_through_float32(value, dtype)}, {triton_type})"

    def _as_bits(self, value: str) -> str:
        return f"{value}.to({self._bits_type}, bitcast=True)"

    def _as_float(self, value: str) -> str:
        return f"{value}.to({self.float_type}, bitcast=True)"


def _cast_through_float32(value: str, dtype: torch.dtype) -> str:
    """Conversions from and to a 16-bit float go through float32."""
    return f"tl.cast({value}, tl.float32)" if dtype in (torch.float16, torch.bfloat16) else value
