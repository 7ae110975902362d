"""The work of one kernel launch: a program, its sizes, and the memory layout of its operands."""

import math
from typing import NamedTuple

import torch

from nonlin.ir.elementary import Precision
from nonlin.ir.program import Program
from nonlin.kernels.dtypes import get_working_dtype
from nonlin.kernels.row_passes import RowPassSchedule, Variability

# The dtypes that kernels can load, with their names in Triton's signatures.
TRITON_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.bool: "u1",
    **{getattr(torch, f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
}


def get_working_torch_dtype(precision: Precision) -> torch.dtype:
    return getattr(torch, get_working_dtype(precision).name)


class OperandLayout(NamedTuple):
    """How a kernel accesses one of the plan's buffers. Strides are in elements."""

    buffer_index: int
    dtype: torch.dtype | None  # None for a Python float
    row_strides: tuple[int, ...]
    col_strides: tuple[int, ...]
    is_aligned: bool = True  # to 16 bytes
    segment_stride: int = 0  # for an output that has one value per segment of a split row


class KernelProblem(NamedTuple):
    """A program over rows and columns. Each of the two indices flattens several dimensions, listed innermost first."""

    program: Program
    precision: Precision
    operands: tuple[OperandLayout, ...]  # the inputs, then the outputs
    row_sizes: tuple[int, ...]
    col_sizes: tuple[int, ...]
    is_transposed: bool  # elements that are adjacent in memory belong to different rows
    has_16_bit_results: bool

    @property
    def row_count(self) -> int:
        return math.prod(self.row_sizes)

    @property
    def col_count(self) -> int:
        return math.prod(self.col_sizes)

    @property
    def schedule(self) -> RowPassSchedule:
        inputs = self.operands[: len(self.program.inputs)]
        levels = tuple(Variability.ELEMENT if any(operand.col_strides) else Variability.ROW for operand in inputs)
        return RowPassSchedule.from_program(self.program, self.precision, levels)

    @property
    def used_operands(self) -> dict[int, OperandLayout]:
        """The operands that the kernel reads or writes, by operand index."""
        inputs = self.program.inputs
        used_inputs = self.schedule.used_inputs
        return {
            index: operand
            for index, operand in enumerate(self.operands)
            if index >= len(inputs) or inputs[index] in used_inputs
        }
