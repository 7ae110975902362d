"""The assembly of Jacobian matrices from vectors, and the limit on their size."""

import math
import os
from collections.abc import Callable, Sequence

from nonlin.array_types import Array, Operand
from nonlin.ir.graph import make_variable
from nonlin.ir.primitives import where
from nonlin.ir.program import Program
from nonlin.kernels.dtypes import FLOAT64, INT64, DType
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.operand_spec import Axes, OperandSpec, Shape
from nonlin.operations.call_builder import CallBuilder, Placeholder, broadcast_placeholders
from nonlin.operations.operation import Symbols

_DIAGONAL = make_variable("d")
_ROW_FACTOR = make_variable("a")
_COLUMN_FACTOR = make_variable("b")
ROW_INDEX = make_variable("i", "helper")
COLUMN_INDEX = make_variable("j", "helper")


class JacobianTooLarge(MemoryError, ValueError):
    """A Jacobian would not fit in the machine's physical memory."""

    __module__ = "nonlin"  # the path that pickles store


def make_shape_function(builder: CallBuilder, symbols: Symbols, row_axes: Axes) -> Callable[..., Shape]:
    """Return a function that takes the call's operands and returns their broadcast shape."""
    program = Program(tuple(symbols[name] for name in builder.operands), (), ())
    input_specs = tuple(value.spec for value in builder.operands.values())
    spec = KernelSpec(program, input_specs, (), row_axes, FLOAT64)
    return lambda *operands: spec.compute_shape(operands)


def add_size_check(builder: CallBuilder, operation_name: str, symbols: Symbols, row_axes: Axes) -> DType:
    """Add a step that rejects a Jacobian over `row_axes` that exceeds physical memory. Return the Jacobian's dtype."""
    inputs = builder.get_kernel_inputs(symbols)
    compute_shape = make_shape_function(builder, symbols, row_axes)
    dtype = builder.get_result_dtype(inputs)

    def check_size(*operands: Operand) -> None:
        shape = compute_shape(*operands)
        row_length = math.prod(shape[axis] for axis in row_axes)
        byte_count = math.prod(shape) * row_length * dtype.itemsize
        if byte_count > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise JacobianTooLarge(
                f"the Jacobian for input shape {shape} and row length {row_length} needs {byte_count / 2**30:,.1f} "
                f"GiB, which exceeds physical memory; {operation_name}.vjp and {operation_name}.jvp multiply by it "
                "without materializing it"
            )

    if hasattr(os, "sysconf") and not builder.adapter.is_lazy:
        builder.add_step(check_size, *inputs.values())
    return dtype


def assemble_matrices(builder: CallBuilder, vectors: Sequence[Placeholder], dtype: DType) -> Placeholder:
    """Build matrices from the last axis of `vectors`, which is (d,) or (d, a, b).

    Element (i, j) is d[i] on the diagonal. Elsewhere it is -a[i] * b[j], or 0 if there is only d.
    """
    adapter = builder.adapter
    diagonal = vectors[0]
    batch_axes = [axis - 1 for axis in diagonal.spec.axes[:-1]]
    matrix_axes = {_DIAGONAL: -1, _ROW_FACTOR: -2, _COLUMN_FACTOR: -1}
    inputs = {
        symbol: vector.move_axes([*batch_axes, axis])
        for (symbol, axis), vector in zip(matrix_axes.items(), vectors, strict=False)
    }

    def make_indices(array: Array) -> object:
        return adapter.asarray(adapter.xp.arange(array.shape[-1]))

    index_spec = OperandSpec(INT64, (-1,), diagonal.spec.spanned_axes & {-1})
    inputs[COLUMN_INDEX] = builder.add_step(make_indices, diagonal, result_spec=index_spec)
    inputs[ROW_INDEX] = inputs[COLUMN_INDEX].move_axes([-2])

    # A masked element's factor is 0, and its products must be 0 even if the other factor is NaN.
    has_factors = _ROW_FACTOR in inputs
    off_diagonal = (
        where((_ROW_FACTOR == 0) | (_COLUMN_FACTOR == 0), 0, -_ROW_FACTOR * _COLUMN_FACTOR) if has_factors else 0
    )
    element = where(ROW_INDEX == COLUMN_INDEX, _DIAGONAL, off_diagonal)
    output_spec = broadcast_placeholders(inputs.values())
    return builder.add_kernel(inputs, [(element, output_spec)], row_axes=(), dtype=dtype)[0]


def copy_to_out(builder: CallBuilder, value: Placeholder) -> Placeholder:
    """Copy `value` to the call's `out`. Without `out`, return `value` itself."""
    if not builder.has_out:
        return value
    return builder.add_kernel({_DIAGONAL: value}, [(_DIAGONAL, value.spec)], row_axes=())[0]
