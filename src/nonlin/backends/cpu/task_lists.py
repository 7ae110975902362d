"""Kernels that are bound to their arrays, and lists of them that threads run in parallel. The estimators use these.

Parallelizing one kernel at a time moves each array between the cores' caches, which costs a small network as much as
the arithmetic. So each thread runs a whole list of kernels on its own rows.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from nonlin.array_types import Operand
from nonlin.backends.cpu.codegen.llvm_ir import VOID, Module
from nonlin.backends.cpu.codegen.structs import (
    Cursor,
    JobView,
    OperandAccess,
    StructView,
    TilePlan,
    add_kernel_function,
    pack_structs,
)
from nonlin.backends.cpu.native_function import NUMPY_INTERFACE, PlanEntry, build_native_function
from nonlin.backends.cpu.plan_builder import PackedPlan, build_tile_loop
from nonlin.backends.cpu.planner import build_kernel
from nonlin.backends.cpu.runtime.cpython_abi import BYTES_DATA
from nonlin.backends.cpu.runtime.loader import compile_extension, load_parallel_for
from nonlin.ir.graph import make_variable
from nonlin.ir.program import Program
from nonlin.kernels.dtypes import FLOAT64
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.layout import Dim
from nonlin.kernels.operand_spec import Axes, OperandSpec

type Binder = Callable[..., tuple[PackedPlan, bytes]]  # from operands to their plan and job, without running it


class BoundJob(NamedTuple):
    """A planned call of a kernel, which can be run any number of times."""

    plan: PackedPlan
    job: bytes
    operands: Sequence[Operand]  # keeps them alive: the job has only their addresses

    @property
    def header(self) -> TilePlan:
        structs = self.plan[0]
        assert isinstance(structs, bytes)
        return TilePlan(*struct.unpack_from(f"{len(TilePlan._fields)}q", structs))


def _get_plan_and_job(entry: PlanEntry, job: bytes) -> tuple[PackedPlan, bytes]:
    return entry[1:], job


def build_binder(spec: KernelSpec) -> Binder:
    return build_kernel(spec, bind=_get_plan_and_job)


def bind_operands(binder: Binder, *operands: Operand) -> BoundJob:
    plan, job = binder(*operands)
    return BoundJob(plan, job, operands)


class BindableProgram:
    """Binds a program to its inputs and outputs. Use a 0-d array for a scalar that changes between runs."""

    def __init__(self, program: Program, axes: Axes = ()) -> None:
        @cache
        def get_binder(*operand_specs: OperandSpec) -> Binder:
            inputs = operand_specs[: len(program.inputs)]
            outputs = operand_specs[len(program.inputs) :]
            return build_binder(KernelSpec(program, inputs, outputs, axes, outputs[0].dtype or FLOAT64))

        self._get_binder = get_binder

    def __call__(self, *operands: Operand) -> BoundJob:
        specs = (OperandSpec.from_shape(getattr(x, "dtype", None), getattr(x, "shape", ())) for x in operands)
        return bind_operands(self._get_binder(*specs), *operands)


def wrap_custom_kernel(
    axes: dict[str, Axes], create_plan: Callable[..., PackedPlan], is_binder: bool = True
) -> Callable[..., Any]:
    """Wrap a hand-written kernel. `axes` maps each operand's name to its axes; the last operand is the output.

    The result is a `Binder` if `is_binder`, and otherwise runs the kernel.
    """
    *inputs, output = (OperandSpec(FLOAT64, operand_axes, frozenset(operand_axes)) for operand_axes in axes.values())
    *variables, _ = map(make_variable, axes)
    unused_program = Program(tuple(variables), (variables[0],), (False,))
    spec = KernelSpec(unused_program, tuple(inputs), (output,), (), FLOAT64)
    return build_native_function(spec, NUMPY_INTERFACE, create_plan, bind=_get_plan_and_job if is_binder else None)


def build_custom_plan(
    kernel: int,
    *,
    operand_count: int,
    ndim: int,
    row_dim: Dim,
    tile_rows: int,
    scratch_bytes: int = 0,
    user_data: int = 0,
    is_parallel: bool = False,
) -> PackedPlan:
    """Return the plan for the hand-written `kernel`. Each tile has `tile_rows` complete rows along the last axis."""
    loops = [build_tile_loop(Dim(0, axes=(-1,)), ndim), build_tile_loop(row_dim, ndim)]
    plan = TilePlan(
        loop_count=len(loops),
        min_size=0,
        max_size=2**62,
        kernel=kernel,
        operand_count=operand_count,
        max_primary=2**40,
        min_secondary=tile_rows,
        max_secondary=tile_rows,
        scratch_bytes=scratch_bytes,
        min_chunk_elements=1 if is_parallel else 0,
        parallel_for=load_parallel_for() if is_parallel else 0,
        user_data=user_data,
    )
    return (pack_structs([plan, *loops, *[OperandAccess()] * operand_count]),)


def build_task_list_runner(task_lists: Sequence[Sequence[BoundJob]]) -> Callable[[], object]:
    """Return a function that runs each list in order. Lists may run concurrently: none may write what another uses."""
    tasks = [task for task_list in task_lists for task in task_list]
    plans = [task.header for task in tasks]
    if any(plan.fallback for plan in plans):  # a split reduction runs in Python, so run the tasks one by one
        if len(tasks) > 1:
            runners = [build_task_list_runner([[task]]) for task in tasks]
            return lambda: [run() for run in runners]
        fallback = tasks[0].plan[1]
        assert callable(fallback)
        return partial(fallback, *tasks[0].operands)
    job_addresses = np.zeros((len(task_lists), max(map(len, task_lists))), np.int64)
    for row, task_list in zip(job_addresses, task_lists, strict=True):
        row[: len(task_list)] = [id(task.job) + BYTES_DATA for task in task_list]
    run_lists = _build_list_kernel(max(plan.scratch_bytes for plan in plans).bit_length())
    unused_output = np.empty(())
    return lambda: tasks and run_lists(job_addresses, unused_output)  # the reference to `tasks` keeps the jobs alive


@cache
def _build_list_kernel(log2_scratch_bytes: int) -> Callable[..., object]:
    def create_plan(*_: object) -> PackedPlan:
        return build_custom_plan(
            _compile_list_kernel(),
            operand_count=2,
            ndim=2,
            row_dim=Dim(0, axes=(-2,)),
            tile_rows=1,
            scratch_bytes=2**log2_scratch_bytes,
            is_parallel=True,
        )

    return wrap_custom_kernel({"jobs": (-2, -1), "unused_output": ()}, create_plan, is_binder=False)


@cache
def _compile_list_kernel() -> int:
    return compile_extension(_define_list_kernel, "kernel")


def _define_list_kernel(module: Module) -> None:
    """Define a kernel whose tile is one list: a row of job addresses, padded with zeros."""
    fn = add_kernel_function(module)
    cursors, _, column_count, _, _, scratch, _ = fn.args
    for i in fn.emit_for(0, column_count):
        job = StructView(Cursor, cursors).load_pointer("start").load_pointer(i)
        with fn.emit_if(job != 0):
            fn.call(VOID, "run_bands", job, 0, JobView(job).band_count, scratch)
