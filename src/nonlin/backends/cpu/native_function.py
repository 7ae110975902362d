"""A `KernelSpec` as a native function, and the Python callbacks that it uses for planning and allocation."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nonlin.array_types import Array, Operand
from nonlin.backends.cpu import memory_pool
from nonlin.backends.cpu.codegen.structs import EXTRA_AXES, PARTIAL_AXIS, UNIT_AXIS, pack_structs
from nonlin.backends.cpu.plan_builder import PackedPlan
from nonlin.backends.cpu.runtime.entry_point import KernelSignature, OperandHeader
from nonlin.backends.cpu.runtime.loader import create_python_function, load_parallel_for
from nonlin.caching import add_native_entry
from nonlin.kernels.dtypes import DType
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.layout import compute_dense_strides, get_memory_order
from nonlin.kernels.operand_spec import OperandSpec, Shape
from nonlin.kernels.results import check_out

MAX_ELEMENTS = 2**60 - 1  # so that a size in bytes fits in a 64-bit word

type PlanEntry = tuple[object, ...]  # a cache key, then the items of a `PackedPlan`
type FastAllocator = DType | Callable[..., object] | None


@dataclass
class ArrayInterface:
    """How kernels read and allocate one library's arrays. This class is for NumPy, and a subclass is for PyTorch."""

    is_serial: bool = False
    min_pooled_bytes = memory_pool.MIN_POOLED_BYTES  # outputs of at least this size come from `allocate`

    def get_parallel_for_address(self) -> int:
        """Return the address of the function that distributes a job among threads, or 0 to run serially."""
        return 0 if self.is_serial else load_parallel_for()

    def as_numpy(self, array: Any) -> NDArray[np.generic]:
        """Return the memory of `array` as a NumPy array, for planning."""
        return array

    def get_fast_allocator(self, output: OperandSpec, prototype: OperandSpec | None) -> FastAllocator:
        """Return how native code creates a small output, or None to use `allocate`: see `OperandHeader`."""
        return output.dtype

    def allocate(self, shape: Shape, dtype: DType, prototype: Any) -> Array:
        """Return an uninitialized output, with the memory order of `prototype` unless that is None."""
        if prototype is None or prototype.flags.c_contiguous:
            return memory_pool.allocate(shape, dtype)
        strides = tuple(stride if length > 1 else 0 for length, stride in zip(shape, prototype.strides, strict=True))
        order = get_memory_order(shape, [strides])
        return memory_pool.allocate(shape, dtype, compute_dense_strides(shape, order, dtype.itemsize))

    def check_out(self, spec: KernelSpec, inputs: Sequence[Operand], out: object) -> None:
        """Raise an exception if `out` cannot hold the first output."""
        check_out(out, np.ndarray, "a NumPy array", spec.outputs[0].dtype, spec.compute_output_shape(0, inputs))

    def run_fallback(self, spec: KernelSpec, *operands: Any) -> object:
        """Handle operands that the kernel rejected. NumPy's are rejected only if they are invalid, so raise."""
        spec.compute_shape(operands)
        self.check_out(spec, operands, operands[len(spec.inputs)])
        raise AssertionError("the operands do not match the kernel's spec")


NUMPY_INTERFACE = ArrayInterface()


def build_native_function(
    spec: KernelSpec,
    arrays: ArrayInterface,
    create_plan: Callable[..., PackedPlan],
    has_partial_results: bool = False,
    bind: Callable[[PlanEntry, bytes], object] | None = None,
) -> Callable[..., Any]:
    """Return a function of the inputs (arrays or Python floats), and then of any outputs that it should not allocate.

    It calls `create_plan(shape, *operands)` whenever no cached plan fits. With `has_partial_results`, a per-row output
    has a value for each segment of a row, along the row's dimension. With `bind`, it returns `bind(entry, job)` instead
    of running the job.
    """
    ndim = len(spec.broadcast_spec.axes)
    plans: list[tuple[object, ...]] = [()]
    prototype_indices = [spec.find_layout_input(i) if output.is_result else -1 for i, output in enumerate(spec.outputs)]

    def add_plan(key: bytes, *operands: Operand) -> object:
        plan = create_plan(_compute_checked_shape(spec, operands), *operands)
        return add_native_entry(plans, (key, *plan))

    def allocate_output(index: int, *inputs: Any) -> Array:
        output = spec.outputs[index]
        assert output.dtype
        prototype = inputs[prototype_indices[index]] if prototype_indices[index] >= 0 else None
        shape = output.resolve_shape(_compute_checked_shape(spec, inputs)) if prototype is None else prototype.shape
        interface = arrays if output.is_result else NUMPY_INTERFACE
        try:
            return interface.allocate(shape, output.dtype, prototype)
        except (MemoryError, RuntimeError):  # PyTorch raises RuntimeError
            logging.getLogger(__name__).debug(
                "Allocating an output of shape %s failed: releasing the memory pool and retrying", shape
            )
            memory_pool.release_memory()
            return interface.allocate(shape, output.dtype, prototype)

    def list_job_axes(operand: OperandSpec, is_partial: bool = False) -> list[int]:
        job_axes = []
        for axis in operand.axes:
            if axis not in operand.spanned_axes:
                axis = UNIT_AXIS
            elif is_partial and axis in spec.axes:
                axis = PARTIAL_AXIS
            job_axes.append(ndim + axis)
        return job_axes

    # The structs contain the addresses of these objects, so the function's state must keep them alive.
    referenced: list[object] = [plans, add_plan, allocate_output, partial(arrays.run_fallback, spec), bind]
    operand_count = len(spec.inputs) + len(spec.outputs)
    signature = KernelSignature(
        len(spec.inputs), operand_count, ndim + len(EXTRA_AXES), arrays.min_pooled_bytes, *map(id, referenced)
    )
    structs: list[Sequence[int]] = [signature]
    for operand in spec.inputs:
        structs += [OperandHeader(len(operand.axes)), list_job_axes(operand)]
    for output, prototype_index, is_per_row in zip(spec.outputs, prototype_indices, spec.program.per_row, strict=True):
        prototype = spec.inputs[prototype_index] if prototype_index >= 0 else None
        allocator = arrays.get_fast_allocator(output, prototype) if output.is_result else output.dtype
        referenced.append(allocator)
        structs.append(_build_output_header(output, allocator, prototype_index))
        structs.append(list_job_axes(output, has_partial_results and is_per_row))
    return create_python_function("call_kernel", (pack_structs(structs), *referenced))


def _build_output_header(output: OperandSpec, allocator: FastAllocator, prototype_index: int) -> OperandHeader:
    assert output.dtype
    header = OperandHeader(len(output.axes), output.dtype.itemsize, prototype_index=prototype_index)
    if isinstance(allocator, np.dtype):
        return header._replace(dtype=id(allocator))
    return header if allocator is None else header._replace(allocator=id(allocator))


def _compute_checked_shape(spec: KernelSpec, operands: Sequence[Operand]) -> Shape:
    shape = spec.compute_shape(operands)
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(f"the arguments broadcast to shape {shape}, which is too large for an array")
    return shape
