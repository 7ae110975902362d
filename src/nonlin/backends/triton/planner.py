"""Planning of the allocations and kernel launches for tensors of given dtypes, shapes and strides."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from nonlin.backends.triton.addressing import select_variant
from nonlin.backends.triton.codegen import KernelSource
from nonlin.backends.triton.compiler import TritonKernel
from nonlin.backends.triton.fast_math import apply_fast_math
from nonlin.backends.triton.problem import KernelProblem, OperandLayout
from nonlin.backends.triton.split_rows import split_into_launches
from nonlin.backends.triton.tiling import VECTOR_BYTES, LaunchGrid
from nonlin.caching import get_or_create
from nonlin.ir.elementary import SINGLE
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.layout import (
    Dim,
    Strides,
    coalesce_axes,
    compute_dense_strides,
    get_broadcast_strides,
    get_memory_order,
    split_row_and_batch_dims,
)
from nonlin.kernels.operand_spec import OperandSpec, Shape

# Never evicted: Triton unloads a kernel's CUDA module when the kernel is collected, and a captured CUDA graph holds
# only the function's address. An entry holds source text and binaries, and no formula, plan or size.
_kernels: dict[Hashable, TritonKernel] = {}


class Allocation(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


class KernelLaunch(NamedTuple):
    kernel: TritonKernel
    grid: LaunchGrid
    buffer_indices: tuple[int, ...]
    integer_arguments: tuple[int, ...]


class LaunchPlan:
    """The buffers to allocate and the kernels to launch. Buffers are indexed in the order inputs, outputs, scratch."""

    def __init__(self, spec: KernelSpec, inputs: Sequence[Tensor | float]) -> None:
        self.device = next(x.device for x in inputs if isinstance(x, Tensor))
        self.output_slice = slice(len(inputs), len(inputs) + len(spec.outputs))
        self.allocations: list[Allocation] = []
        self.launches: list[KernelLaunch] = []
        problem = self._build_problem(spec, inputs)
        if problem.row_count and (problem.col_count or any(spec.program.per_row)):  # otherwise all outputs are empty
            for subproblem, grid in split_into_launches(problem, self._reserve_scratch):
                self.launches.append(_prepare_launch(subproblem, grid))

    def _reserve_scratch(self, element_count: int, dtype: torch.dtype) -> int:
        """Add a scratch buffer to the plan, and return its buffer index."""
        self.allocations.append(Allocation((element_count,), (1,), dtype))
        return self.output_slice.start + len(self.allocations) - 1

    def _reserve_output(self, output: OperandSpec, broadcast_shape: Shape, order: Sequence[int]) -> Strides:
        """Add a dense output with the memory order `order` to the plan, and return its broadcast strides."""
        assert output.dtype
        shape = output.resolve_shape(broadcast_shape)
        dim_order = [output.axes.index(axis) for axis in order if axis in output.axes]
        strides = compute_dense_strides(shape, dim_order, 1)
        self.allocations.append(Allocation(shape, strides, getattr(torch, output.dtype.name)))
        return get_broadcast_strides(output, shape, strides, len(broadcast_shape))

    def _build_problem(self, spec: KernelSpec, inputs: Sequence[Tensor | float]) -> KernelProblem:
        shape = spec.compute_shape(inputs)
        tensors = [x if isinstance(x, Tensor) else None for x in inputs]
        strides = [
            (0,) * len(shape) if x is None else get_broadcast_strides(operand, x.shape, x.stride(), len(shape))
            for operand, x in zip(spec.inputs, tensors, strict=True)
        ]
        order = get_memory_order(shape, strides)
        strides += [self._reserve_output(output, shape, order) for output in spec.outputs]

        # A kernel's column index runs along a row, and its row index runs over the batch.
        if spec.program.has_rows:
            col_dims, row_dims, is_row_innermost = split_row_and_batch_dims(shape, strides, order, spec.axes)
        else:
            col_dims, row_dims = _split_elementwise_dims(coalesce_axes(shape, strides, order))
            is_row_innermost = True

        dtypes = [None if x is None else x.dtype for x in tensors]
        dtypes += [allocation.dtype for allocation in self.allocations]
        misaligned = {index for index, x in enumerate(tensors) if x is not None and x.data_ptr() % VECTOR_BYTES}
        operands = tuple(
            OperandLayout(
                buffer_index=index,
                dtype=dtype,
                row_strides=tuple(dim.strides[index] for dim in row_dims),
                col_strides=tuple(dim.strides[index] for dim in col_dims),
                is_aligned=index not in misaligned,
            )
            for index, dtype in enumerate(dtypes)
        )

        program = spec.program
        precision = spec.get_precision(spec.get_row_length(shape))
        has_16_bit_results = spec.dtype.itemsize == 2 and precision is SINGLE
        if has_16_bit_results and not torch.version.hip:  # the approximate instructions are NVIDIA's
            program = get_or_create((apply_fast_math, program.digest), partial(apply_fast_math, program))
        return KernelProblem(
            program,
            precision,
            operands,
            row_sizes=tuple(dim.size for dim in row_dims),
            col_sizes=tuple(dim.size for dim in col_dims),
            is_transposed=not is_row_innermost,
            has_16_bit_results=has_16_bit_results,
        )

    @cached_property
    def _is_interpreted(self) -> bool:
        return self.device.type == "cpu" or bool(triton.knobs.runtime.interpret)

    @cached_property
    def _loaded_launches(self) -> list[tuple[Callable[..., None], tuple[int, ...], tuple[int, ...]]]:
        """Each launch function with its arguments. The first access must be made with `device` as the current one."""
        device_index = None if self._is_interpreted else self.device.index
        return [
            (launch.kernel.load(device_index)[launch.grid.shape], launch.buffer_indices, launch.integer_arguments)
            for launch in self.launches
        ]

    def run(self, inputs: Sequence[Tensor | float]) -> tuple[Tensor, ...]:
        """Allocate the buffers, launch the kernels on the current stream, and return the outputs."""
        device = self.device
        if not self._is_interpreted and torch.cuda.current_device() != device.index:
            with torch.cuda.device(device):  # Triton launches on the current device
                return self.run(inputs)
        buffers = [*inputs]
        for shape, strides, dtype in self.allocations:
            buffers.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        for launch, buffer_indices, integer_arguments in self._loaded_launches:
            launch(*[buffers[index] for index in buffer_indices], *integer_arguments)
        return tuple(buffers[self.output_slice])  # type: ignore[arg-type]  # only inputs can be floats


def _split_elementwise_dims(dims: list[Dim]) -> tuple[list[Dim], list[Dim]]:
    """Return the column and row dimensions of a kernel without reductions.

    Columns run along the innermost dimension. Rows run first along a dimension in which a transposed operand is dense.
    """
    if not dims:
        return [], []
    innermost, *outer_dims = dims
    strided_operands = [index for index, stride in enumerate(innermost.strides) if stride > 1]
    outer_dims.sort(key=lambda dim: not any(dim.strides[index] == 1 for index in strided_operands))
    return [innermost], outer_dims


def _prepare_launch(problem: KernelProblem, grid: LaunchGrid) -> KernelLaunch:
    variant, integer_arguments = select_variant(problem, grid)
    key = (problem.program.digest, problem.precision, variant)
    kernel = _kernels.get(key) or _kernels.setdefault(key, TritonKernel(KernelSource(problem, variant)))
    buffer_indices = tuple(operand.buffer_index for operand in problem.used_operands.values())
    return KernelLaunch(kernel, grid, buffer_indices, integer_arguments)
