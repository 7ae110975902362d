"""Matrix products and the gathering of a batch's rows, as tasks for `task_lists`.

Within a training step, BLAS multiplies no faster, and its threads spin on the cores that the other kernels need.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nonlin.array_types import FloatArray
from nonlin.backends.cpu.codegen import target
from nonlin.backends.cpu.codegen.gemm import STRIP_ROWS, GemmWriter, compute_scratch_bytes
from nonlin.backends.cpu.codegen.llvm_ir import F32, F64, PTR, Module, Type
from nonlin.backends.cpu.codegen.packing import classify_strides
from nonlin.backends.cpu.codegen.structs import Cursor, JobView, StructView, add_kernel_function
from nonlin.backends.cpu.plan_builder import PackedPlan, compile_pack_function
from nonlin.backends.cpu.runtime.loader import compile_extension
from nonlin.backends.cpu.task_lists import Binder, BoundJob, bind_operands, build_custom_plan, wrap_custom_kernel
from nonlin.kernels.layout import Dim
from nonlin.kernels.operand_spec import Shape

MAX_TILE_ROWS = 24 * STRIP_ROWS  # so that a tile's part of `a` stays in the L2 cache
PARALLEL_ROW_THRESHOLD = 4 * STRIP_ROWS


def build_matmul_task(a: FloatArray, b: FloatArray, out: FloatArray, skip_zeros: bool = False) -> BoundJob:
    """Return a task that sets `out` to a @ b. All have one dtype, and `out` has contiguous rows and overlaps nothing.

    `skip_zeros` is faster if most of `a` is 0. It does not change the result if `b` is finite.
    """
    return bind_operands(_build_matmul_kernel(out.itemsize, skip_zeros, is_binder=True), a, b, out)


def multiply_matrices(a: Any, b: FloatArray) -> FloatArray:
    """Return a @ b, where `a` may be a sparse matrix."""
    if type(a) is not np.ndarray or a.dtype != b.dtype or a.dtype not in (np.float32, np.float64):
        return a @ b
    out = np.empty((len(a), b.shape[1]), b.dtype)
    return _build_matmul_kernel(b.itemsize, False, is_binder=False)(a, b, out)


def build_gather_task(source: NDArray[np.generic], indices: NDArray[np.integer], out: NDArray[np.generic]) -> BoundJob:
    """Return a task that sets `out` to source[indices]. Rows must be contiguous, and `indices` int64 and in range."""
    return bind_operands(_build_gather_binder(), source, indices, out)


@cache
def _build_matmul_kernel(itemsize: int, skip_zeros: bool, is_binder: bool) -> Callable[..., Any]:
    create_plan = partial(_plan_matmul, F32 if itemsize == 4 else F64, skip_zeros, is_binder)
    return wrap_custom_kernel({"a": (-3, -2), "b": (-2, -1), "out": (-3, -1)}, create_plan, is_binder)


@cache
def _compile_matmul(scalar_type: Type, skip_zeros: bool) -> int:
    writer = GemmWriter(target.get_host_target(), scalar_type, skip_zeros)
    return target.MachineCode(writer.module, immortal=True).get_address("kernel")


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _plan_matmul(
    scalar_type: Type, skip_zeros: bool, is_task: bool, shape: Shape, a: FloatArray, b: FloatArray, out: FloatArray
) -> PackedPlan:
    """Plan a product for exactly this row count. A task runs on one thread; otherwise the tile count is even."""
    row_count = len(out)
    tile_count = _ceil_div(row_count, MAX_TILE_ROWS) if is_task else 2 * _ceil_div(row_count, 2 * MAX_TILE_ROWS)
    tile_rows = STRIP_ROWS * _ceil_div(row_count, tile_count * STRIP_ROWS)
    row_stride, column_stride = (stride if length > 1 else 0 for length, stride in zip(b.shape, b.strides, strict=True))
    pattern = classify_strides(b.dtype, row_stride, column_stride, is_input=True)
    pack_panel = compile_pack_function(b.dtype, scalar_type, pattern, True)
    return build_custom_plan(
        _compile_matmul(scalar_type, skip_zeros),
        operand_count=3,
        ndim=3,
        row_dim=Dim(row_count, axes=(-3,), low=row_count, high=row_count),
        tile_rows=tile_rows,
        scratch_bytes=compute_scratch_bytes(target.get_host_target(), tile_rows),
        user_data=pack_panel,
        is_parallel=not is_task and row_count > PARALLEL_ROW_THRESHOLD,
    )


def _define_gather_kernel(module: Module) -> None:
    """Define a kernel with the operands (source, indices, out). The plan's `user_data` is the item size."""
    fn = add_kernel_function(module)
    cursors, row_count, column_count, *_, job_address = fn.args
    job = JobView(job_address)
    source, indices, out = (StructView(Cursor, cursors, i) for i in range(3))
    for row in fn.emit_for(0, row_count):
        source_row = source.load_pointer("start") + indices.load_pointer("start")[row] * job.get_strides(0)[0]
        out_row = out.load_pointer("start") + row * out.stride
        fn.call(PTR, "memcpy", out_row, source_row, column_count * job.load_plan().user_data)


@cache
def _build_gather_binder() -> Binder:
    kernel = compile_extension(_define_gather_kernel, "kernel")

    def create_plan(shape: Shape, source: NDArray[np.generic], *_: object) -> PackedPlan:
        row_dim = Dim(0, axes=(-2,))
        return build_custom_plan(
            kernel, operand_count=3, ndim=3, row_dim=row_dim, tile_rows=2**20, user_data=source.itemsize
        )

    return wrap_custom_kernel({"source": (-3, -1), "indices": (-2,), "out": (-2, -1)}, create_plan)
