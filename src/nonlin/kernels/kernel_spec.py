"""A program with its operands' dtypes and axes: everything that a backend needs before it sees sizes or values."""

from __future__ import annotations

import base64
import json
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nonlin.caching import compute_digest
from nonlin.ir.elementary import DOUBLE, SINGLE, Precision
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import row_sum, where
from nonlin.ir.program import Program, restore_program
from nonlin.kernels.dtypes import BFLOAT16, FLOAT64, DType
from nonlin.kernels.operand_spec import Axes, OperandSpec, Shape, get_shape
from nonlin.kernels.row_passes import RowPassSchedule, Variability

MAX_FLOAT32_ROW_LENGTH = 2**24  # float32 cannot represent every index of a longer row
MIN_KERNEL_CALL_ELEMENTS = 2**13  # for fewer elements, calling a kernel from a compiled graph costs more than it saves

type _SerializedOperand = tuple[str | None, Axes, Sequence[int], bool]


class Guard(NamedTuple):
    """A validity condition. Where it is false, a kernel's outputs and all their derivatives are NaN."""

    is_valid: Expr
    unguarded: Program


def is_true_along_row(condition: Expr) -> Expr:
    """Return the condition that `condition` holds for every element of the row."""
    return row_sum(where(condition, 0, 1)) == 0 if condition.varies else condition


@dataclass(frozen=True, eq=False)
class KernelSpec:
    """A program on operands of known dtypes and axes, whose rows run along `axes`.

    An output is summed over every axis along which its expression varies but which its `OperandSpec` does not span. A
    gradient therefore has the same `OperandSpec` as its input, and the derivatives of a `KernelSpec` are `KernelSpec`s.
    """

    program: Program
    inputs: tuple[OperandSpec, ...]
    outputs: tuple[OperandSpec, ...]
    axes: Axes
    dtype: DType  # the call's result dtype, which determines the working precision
    guard: Guard | None = None  # already applied in `program`

    @cached_property
    def broadcast_spec(self) -> OperandSpec:
        return OperandSpec.broadcast(self.inputs)

    @cached_property
    def digest(self) -> str:
        """A content hash that is stable across processes, for compilers that cache their graphs on disk."""
        operands = [
            (str(operand.dtype), operand.axes, sorted(operand.spanned_axes))
            for operand in (*self.inputs, *self.outputs)
        ]
        return compute_digest((self.program.digest, operands, self.axes, str(self.dtype)))

    def serialize(self) -> str:
        """Return a string that is stable across processes. It preserves the outputs, but not declared derivatives."""
        inputs = _serialize_operands(self.inputs)
        outputs = _serialize_operands(self.outputs)
        document = json.dumps([self.program.plain_data, inputs, outputs, self.axes, self.dtype.name])
        return base64.b64encode(zlib.compress(document.encode())).decode()

    @classmethod
    def deserialize(cls, serialized: str) -> KernelSpec:
        document = json.loads(zlib.decompress(base64.b64decode(serialized)))
        program_data, inputs, outputs, axes, dtype_name = _convert_lists_to_tuples(document)
        program = restore_program(*program_data)
        return cls(program, _parse_operands(inputs), _parse_operands(outputs), axes, _parse_dtype(dtype_name))

    def find_layout_input(self, output_index: int) -> int:
        """Return the index of the first input with this output's shape, whose memory order it copies, or else -1."""
        output = self.outputs[output_index]
        if output.axes:
            for index, operand in enumerate(self.inputs):
                if operand.axes == output.axes and operand.spanned_axes == output.spanned_axes:
                    return index
        return -1

    def should_call_kernel(self, element_count: int) -> bool:
        """Return whether a compiler should call a kernel instead of fusing the formula with adjacent operations.

        If `element_count` is a symbolic size, the result may be symbolic too.
        """
        schedule = RowPassSchedule.from_program(self.program, self.get_precision(), self.levels)
        return not schedule.is_memory_bound and element_count >= MIN_KERNEL_CALL_ELEMENTS

    @property
    def levels(self) -> tuple[Variability, ...]:
        """The variability level of each input. A program without rows treats the entire array as one row."""
        row_axes = self.axes if self.program.has_rows else self.broadcast_spec.axes
        return tuple(
            Variability.ROW if operand.spanned_axes.isdisjoint(row_axes) else Variability.ELEMENT
            for operand in self.inputs
        )

    def get_summed_axes(self, output_index: int) -> Axes:
        """Return the axes over which an output must be summed after the program has computed it."""
        unsummed_axes = self.outputs[output_index].spanned_axes
        if self.program.per_row[output_index]:
            unsummed_axes = unsummed_axes.union(self.axes)
        return tuple(sorted(self.broadcast_spec.spanned_axes - unsummed_axes))

    def get_precision(self, row_length: float = 0) -> Precision:
        """Return the working precision. `Op.POSITION` is a float, so it requires float64 in a very long row."""
        is_long_row = (row_length > MAX_FLOAT32_ROW_LENGTH) is True  # false for a symbolic `row_length`
        if self.program.needs_float64 or (is_long_row and self.program.uses_position) or self.dtype == FLOAT64:
            return DOUBLE
        return SINGLE

    def get_row_length(self, shape: Shape) -> int:
        return math.prod(shape[axis] for axis in self.axes)

    def compute_shape(self, inputs: Sequence[object]) -> Shape:
        """Return the broadcast shape of `inputs`, or raise `ValueError` if their shapes are incompatible."""
        lengths: dict[int, int] = {}
        for index, (operand, array) in enumerate(zip(self.inputs, inputs, strict=False)):
            for axis, length in zip(operand.axes, get_shape(array), strict=False):
                if axis in operand.spanned_axes:
                    expected = lengths.setdefault(axis, length)
                    if expected is not length and expected != length:  # `is` avoids comparing a symbolic size to itself
                        raise ValueError(self._format_broadcast_error(inputs, index))
        return tuple([lengths.get(axis, 1) for axis in self.broadcast_spec.axes])

    def _format_broadcast_error(self, inputs: Sequence[object], mismatch_index: int) -> str:
        variables = self.program.inputs
        shapes = [(variable.detail.name, get_shape(array)) for variable, array in zip(variables, inputs, strict=False)]
        name, shape = shapes.pop(mismatch_index)
        others = ", ".join(f"{other_name} {other_shape}" for other_name, other_shape in shapes if other_shape)
        return f"{name} has shape {shape}, which does not broadcast against {others}"

    def compute_output_shape(self, output_index: int, inputs: Sequence[object]) -> Shape:
        return self.outputs[output_index].resolve_shape(self.compute_shape(inputs))

    def with_guard(self, is_valid: Expr) -> KernelSpec:
        """Return a copy whose outputs are NaN wherever `is_valid`, a condition on the inputs, is false."""
        outputs = tuple(
            where(is_true_along_row(is_valid) if per_row else is_valid, output, math.nan)
            for output, per_row in zip(self.program.outputs, self.program.per_row, strict=True)
        )
        return replace(self, program=replace(self.program, outputs=outputs), guard=Guard(is_valid, self.program))

    @property
    def _unguarded_program(self) -> Program:
        return self.guard.unguarded if self.guard else self.program

    def _build_derivative_spec(
        self, program: Program, inputs: tuple[OperandSpec, ...], outputs: tuple[OperandSpec, ...]
    ) -> KernelSpec:
        """Apply the guard after differentiation, so that it also covers derivatives that are 0 by construction."""
        spec = KernelSpec(program, inputs, outputs, self.axes, self.dtype)
        return spec.with_guard(self.guard.is_valid) if self.guard else spec

    def pullback(self, grad_indices: Sequence[int], cotangent_indices: Sequence[int]) -> KernelSpec:
        """Return the kernel from (*inputs, *cotangents) to the gradients of the inputs at `grad_indices`.

        It takes one cotangent for each output at `cotangent_indices`.
        """
        gradients = tuple(self.inputs[i]._replace(dtype=self.inputs[i].dtype or self.dtype) for i in grad_indices)
        cotangents = tuple(self.outputs[i] for i in cotangent_indices)
        program = self._unguarded_program.pullback(grad_indices, cotangent_indices)
        return self._build_derivative_spec(program, (*self.inputs, *cotangents), gradients)

    def pullback_from_output(self) -> KernelSpec:
        """Return the kernel from (output, *inputs[1:], cotangent) to the gradient of the first input."""
        inputs = (*self.outputs, *self.inputs[1:], *self.outputs)
        return self._build_derivative_spec(self._unguarded_program.pullback_from_output(), inputs, self.inputs[:1])

    def pushforward(self, tangent_indices: Sequence[int]) -> KernelSpec:
        """Return the kernel from (*inputs, *tangents of the inputs at `tangent_indices`) to the outputs' tangents."""
        tangents = tuple(self.inputs[i] for i in tangent_indices)
        program = self._unguarded_program.pushforward(tangent_indices)
        return self._build_derivative_spec(program, (*self.inputs, *tangents), self.outputs)

    def add_batch_axis(self, is_batched: Sequence[bool]) -> KernelSpec:
        """Return the kernel for `vmap`: every output, and each input flagged in `is_batched`, gains a leading axis."""
        batch_axis = -1 - len(self.broadcast_spec.axes)

        def prepend_batch_axis(operand: OperandSpec) -> OperandSpec:
            return operand._replace(axes=(batch_axis, *operand.axes), spanned_axes=operand.spanned_axes | {batch_axis})

        inputs = tuple(
            prepend_batch_axis(operand) if has_batch_axis else operand
            for operand, has_batch_axis in zip(self.inputs, is_batched, strict=True)
        )
        return replace(self, inputs=inputs, outputs=tuple(map(prepend_batch_axis, self.outputs)))


def _serialize_operands(operands: Iterable[OperandSpec]) -> list[_SerializedOperand]:
    return [
        (None if dtype is None else dtype.name, axes, sorted(spanned_axes), is_result)
        for dtype, axes, spanned_axes, is_result in operands
    ]


def _parse_operands(operands: Iterable[_SerializedOperand]) -> tuple[OperandSpec, ...]:
    return tuple(
        OperandSpec(None if dtype_name is None else _parse_dtype(dtype_name), axes, frozenset(spanned_axes), is_result)
        for dtype_name, axes, spanned_axes, is_result in operands
    )


def _convert_lists_to_tuples(json_value: object) -> Any:
    return tuple(map(_convert_lists_to_tuples, json_value)) if type(json_value) is list else json_value


def _parse_dtype(name: str) -> DType:
    return BFLOAT16 if name == BFLOAT16.name else np.dtype(name)
