"""The CPU backend's interface, and the planner, which runs when no cached plan covers the operands' layout and size."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nonlin.array_types import Operand, Runner
from nonlin.backends.cpu import tiling
from nonlin.backends.cpu.codegen import target
from nonlin.backends.cpu.native_function import NUMPY_INTERFACE, ArrayInterface, PlanEntry, build_native_function
from nonlin.backends.cpu.plan_builder import PackedPlan, PlanBuilder, build_fallback_plan, is_half_dtype
from nonlin.backends.cpu.split_rows import build_split_runner
from nonlin.ir.elementary import Precision
from nonlin.ir.exp_lookup_table import LOOKUP_TABLE_PRECISIONS
from nonlin.ir.reduction_schedule import ReductionLoop
from nonlin.kernels.dtypes import get_working_dtype
from nonlin.kernels.kernel_spec import MAX_FLOAT32_ROW_LENGTH, KernelSpec
from nonlin.kernels.layout import Dim, coalesce_axes, get_broadcast_strides, get_memory_order, split_row_and_batch_dims
from nonlin.kernels.operand_spec import Shape
from nonlin.kernels.output_reduction import build_reducing_runner
from nonlin.kernels.results import as_tuple

MAX_SCRATCH_BYTES = 2**20  # per thread
_MAX_OVERLAP_WORK = 1000  # the effort that `np.shares_memory` may spend

type _NumpyOperand = NDArray[np.generic] | float


def build_runner(
    spec: KernelSpec, arrays: ArrayInterface = NUMPY_INTERFACE, has_out: bool = False
) -> Callable[..., Any]:
    """Return a function that runs any `spec`. With `has_out`, an array for the first output follows the inputs."""
    if count_column_reductions(spec):
        return build_kernel(spec, arrays)
    return build_reducing_runner(spec, partial(build_kernel, arrays=arrays), has_out)


def count_column_reductions(spec: KernelSpec) -> int:
    """Return the number of trailing outputs that the kernel itself sums over the rows, like a norm's weight gradient.

    It is 0 unless the kernel can compute all of the summed outputs.
    """
    program = spec.program
    has_trailing_row_axes = spec.axes == spec.broadcast_spec.axes[-len(spec.axes) :]
    if not program.has_rows or any(program.per_row) or not has_trailing_row_axes:
        return 0
    row_axes = spec.broadcast_spec.spanned_axes.intersection(spec.axes)
    if not row_axes or not spec.get_summed_axes(len(spec.outputs) - 1):
        return 0
    summed_outputs = spec.outputs if spec.get_summed_axes(0) else spec.outputs[1:]
    return len(summed_outputs) if all(output.spanned_axes == row_axes for output in summed_outputs) else 0


def build_kernel(
    spec: KernelSpec,
    arrays: ArrayInterface = NUMPY_INTERFACE,
    segment_length: int = 0,
    bind: Callable[[PlanEntry, bytes], object] | None = None,
) -> Callable[..., Any]:
    """Return the native function for a `spec` whose only summed outputs are column reductions.

    With `segment_length`, it reduces each segment of a row separately. For `bind`, see `build_native_function`.
    """
    create_plan = partial(_create_plan, spec, arrays, segment_length)
    return build_native_function(spec, arrays, create_plan, bool(segment_length), bind)


def _create_plan(
    spec: KernelSpec, arrays: ArrayInterface, segment_length: int, shape: Shape, *operands: Operand
) -> PackedPlan:
    if spec.outputs[0].is_result and not segment_length:
        arrays.check_out(spec, operands, operands[len(spec.inputs)])
    views = [operand if type(operand) is float else arrays.as_numpy(operand) for operand in operands]
    return _Planner(spec, arrays, segment_length, shape, views).create_plan()


class _Planner:
    """Chooses the plan for one call's operands."""

    def __init__(
        self,
        spec: KernelSpec,
        arrays: ArrayInterface,
        segment_length: int,
        shape: Shape,
        operands: Sequence[_NumpyOperand],
    ) -> None:
        self.spec = spec
        self.arrays = arrays
        self.segment_length = segment_length
        self.shape = shape
        self.ndim = len(spec.broadcast_spec.axes)
        input_count = len(spec.inputs)
        self.inputs = [x for x in operands[:input_count] if not isinstance(x, float)]
        self.outputs = [y for y in operands[input_count:] if not isinstance(y, float)]
        for output in self.outputs:
            _check_writeable(output)
        self.is_disjoint = not any(np.may_share_memory(y, x) for y in self.outputs for x in self.inputs)
        self.dtypes = [getattr(operand, "dtype", None) for operand in operands]
        self.strides = self._get_strides(operands)
        self.order = get_memory_order(shape, self.strides[:input_count])
        self.total = Dim(math.prod(shape))
        self.reduced_dims, self.batch_dims, self.is_innermost = split_row_and_batch_dims(
            shape, self.strides, self.order, spec.axes if spec.program.has_rows else ()
        )
        self.row_dim = self.reduced_dims[0] if self.reduced_dims else tiling.create_unit_dim(len(operands))
        self.precision = self._choose_precision()
        self.working_dtype = get_working_dtype(self.precision)
        self.column_reduction_count = 0 if segment_length else count_column_reductions(spec)
        # An operand with a single value is converted once per tile, so its dtype does not affect the tiling.
        self.varying_dtypes = [dtype for dtype, strides in zip(self.dtypes, self.strides, strict=True) if any(strides)]

    def _get_strides(self, operands: Sequence[_NumpyOperand]) -> list[tuple[int, ...]]:
        spec = self.spec
        strides = [
            get_broadcast_strides(operand_spec, np.shape(operand), getattr(operand, "strides", ()), self.ndim)
            for operand_spec, operand in zip(spec.inputs + spec.outputs, operands, strict=True)
        ]
        for i, is_per_row in enumerate(spec.program.per_row, len(spec.inputs)):
            if is_per_row:  # its stride along the row, if any, is between partial results
                strides[i] = tuple(0 if axis in spec.axes else strides[i][axis] for axis in range(-self.ndim, 0))
        return strides

    def _choose_precision(self) -> Precision:
        has_large_positions = self.spec.program.uses_position and self.row_dim.exceeds(MAX_FLOAT32_ROW_LENGTH)
        precision = self.spec.get_precision(self.row_dim.size if has_large_positions else 0)
        return LOOKUP_TABLE_PRECISIONS[precision] if target.get_host_target().has_feature("avx512f") else precision

    def create_plan(self) -> PackedPlan:
        if any(_can_overwrite_unread_input(y, x) for y in self.outputs for x in self.inputs):
            logging.getLogger(__name__).debug("An output partly overlaps an input: computing into a temporary array")
            function = self._wrap_with_copies(build_kernel(self.spec, self.arrays), passed_output_count=0)
            return build_fallback_plan(
                function, coalesce_axes(self.shape, self.strides, self.order), self.total, self.ndim
            )
        builder = self._plan_rows() if self.spec.program.has_rows else self._plan_elementwise()
        if builder is not None:
            return builder.build(self.ndim, self.arrays.get_parallel_for_address)
        function = self._build_unfused_runner() if self.column_reduction_count else self._build_split_runner()
        return build_fallback_plan(function, [*self.reduced_dims, *self.batch_dims], self.total, self.ndim)

    def _create_builder(self, tiles: tiling.Tiling) -> PlanBuilder:
        return PlanBuilder(
            self.spec.program,
            self.precision,
            self.dtypes,
            tiles,
            self.total,
            is_disjoint=self.is_disjoint,
            is_aligned=all(output.flags.aligned for output in self.outputs),
            column_reduction_count=self.column_reduction_count,
        )

    def _plan_elementwise(self) -> PlanBuilder:
        itemsizes = [-1 if dtype is None else dtype.itemsize for dtype in self.dtypes]
        has_kernel_dtypes = all(dtype == self.working_dtype or is_half_dtype(dtype) for dtype in self.varying_dtypes)
        tiles = tiling.choose_elementwise_tiling(
            self.batch_dims, self.total, itemsizes, self.working_dtype.itemsize, has_kernel_dtypes
        )
        return self._create_builder(tiles)

    def _plan_rows(self) -> PlanBuilder | None:
        """Shrink the tile until its scratch memory fits. Return None if a single kernel cannot process the rows."""
        is_empty = 0 in self.shape
        if len(self.reduced_dims) > 1 and not is_empty:
            return None
        stages, _ = self.spec.program.get_lowered(self.precision)
        layout = tiling.RowLayout(
            reduced_dim=self.row_dim,
            batch_dims=self.batch_dims,
            is_innermost=self.is_innermost,
            has_kernel_dtypes=all(dtype == self.working_dtype for dtype in self.varying_dtypes),
            working_itemsize=self.working_dtype.itemsize,
            lanes=target.get_host_target().vector_bytes // self.working_dtype.itemsize,
            segment_length=self.segment_length,
            has_reduction_loop=any(isinstance(stage, ReductionLoop) for stage in stages),
        )
        max_elements = 2**60
        while tiles := tiling.choose_rowwise_tiling(layout, max_elements):
            if self.column_reduction_count and (tiles.is_across or is_empty):
                return None
            builder = self._create_builder(tiles)
            # Accept a plan above `MAX_SCRATCH_BYTES` if the tile is already minimal.
            if builder.scratch_bytes <= MAX_SCRATCH_BYTES or tiles.max_elements > max_elements:
                return builder
            max_elements = tiles.max_elements * 3 // 4
        return None

    def _build_unfused_runner(self) -> Callable[..., None]:
        logging.getLogger(__name__).debug(
            "The layout of shape %s does not allow fused column reductions: using several kernels", self.shape
        )
        full_size_count = len(self.outputs) - self.column_reduction_count
        run = build_reducing_runner(self.spec, partial(build_kernel, arrays=self.arrays), bool(full_size_count))
        return self._wrap_with_copies(run, full_size_count)

    def _build_split_runner(self) -> Callable[..., None]:
        split_dim, segment_length = tiling.choose_split(self.reduced_dims, bool(self.batch_dims), self.is_innermost)
        logging.getLogger(__name__).debug(
            "The rows of shape %s fit in no tile: using segments of length %d", self.shape, segment_length
        )
        build_stage_kernel = partial(build_kernel, arrays=self.arrays)
        return build_split_runner(
            build_stage_kernel, self.spec, self.precision, split_dim, segment_length, self.is_disjoint
        )

    def _wrap_with_copies(self, run: Runner[Operand], passed_output_count: int) -> Callable[..., None]:
        # The plan keeps this function, so it must not refer to the planner, which holds the call's arrays.
        return partial(_run_and_copy_results, run, self.arrays, len(self.spec.inputs), passed_output_count)


def _run_and_copy_results(
    run: Runner[Operand], arrays: ArrayInterface, input_count: int, passed_output_count: int, *operands: Operand
) -> None:
    """Call `run` with the inputs and the first `passed_output_count` outputs, and copy its other results."""
    arg_count = input_count + passed_output_count
    results = as_tuple(run(*operands[:arg_count]))
    for output, result in zip(operands[arg_count:], results[passed_output_count:], strict=True):
        arrays.as_numpy(output)[...] = arrays.as_numpy(result)


def _check_writeable(out: NDArray[np.generic]) -> None:
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    if out.size and any(length > 1 and not stride for length, stride in zip(out.shape, out.strides, strict=True)):
        raise ValueError(f"out is a broadcast view, whose elements share memory: its strides are {out.strides}")


def _can_overwrite_unread_input(out: NDArray[np.generic], x: NDArray[np.generic]) -> bool:
    """Return whether writing `out` may change an element of `x` before it is read."""
    if not np.may_share_memory(out, x):
        return False
    if (out.ctypes.data, out.shape, out.strides, out.itemsize) == (x.ctypes.data, x.shape, x.strides, x.itemsize):
        return False
    try:
        return bool(np.shares_memory(out, x, max_work=_MAX_OVERLAP_WORK))
    except np.exceptions.TooHardError:
        return True
