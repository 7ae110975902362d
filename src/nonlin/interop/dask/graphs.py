"""A `KernelSpec` as a task graph. A row's blocks are merged if they fit the size limit, or else reduced in stages."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.graph_manipulation import bind

from nonlin.array_types import FloatArray
from nonlin.interop.dask import blocks
from nonlin.interop.dask.blocks import Chunks, DaskOperand
from nonlin.ir.elementary import Precision
from nonlin.ir.graph import make_variable, substitute
from nonlin.ir.lowering import inline
from nonlin.ir.opcodes import Op
from nonlin.ir.primitives import POSITION
from nonlin.ir.program import Program
from nonlin.ir.reduction_schedule import ReductionLoop
from nonlin.kernels.dtypes import get_working_dtype
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.operand_spec import Axes
from nonlin.kernels.results import unwrap_single_result
from nonlin.kernels.row_passes import RowPassSchedule, Variability
from nonlin.kernels.split_reduction import StageProgram, ValueKey, split_rows_into_stages

_ROW_POSITION = make_variable("row_position", "helper")  # POSITION, counted from the start of the row, not the block


def build_graph(spec: KernelSpec, *inputs: DaskOperand) -> da.Array | tuple[da.Array, ...]:
    shape = spec.compute_shape(inputs)
    operands = [operand_spec.align_array(x) for operand_spec, x in zip(spec.inputs, inputs, strict=True)]
    output_chunks = blocks.compute_common_chunks(operands, shape)
    has_unknown_size = math.isnan(sum(shape))
    if not has_unknown_size and not blocks.is_within_size_limit(output_chunks, operands, spec.dtype):
        output_chunks = blocks.resize_chunks(output_chunks, spec.axes, spec.dtype)  # Broadcasting enlarged the blocks.

    task_chunks = _choose_task_chunks(spec, operands, output_chunks)
    operands = [blocks.rechunk(operand, task_chunks) for operand in operands]
    if _has_split_rows(task_chunks, spec.axes):
        precision = spec.get_precision(spec.get_row_length(shape))
        outputs = _build_split_reduction(spec, operands, task_chunks, precision)
    else:
        outputs = blocks.map_program(spec.program, operands, spec.axes, spec.dtype, [y.dtype for y in spec.outputs])
    return unwrap_single_result(
        [
            _drop_axes(blocks.rechunk(output, output_chunks), spec.broadcast_spec.axes, output_spec.axes)
            for output, output_spec in zip(outputs, spec.outputs, strict=True)
        ]
    )


def _has_split_rows(chunks: Chunks, axes: Axes) -> bool:
    return any(len(chunks[axis]) > 1 for axis in axes)


def _choose_task_chunks(spec: KernelSpec, operands: Sequence[DaskOperand], chunks: Chunks) -> Chunks:
    """Return `chunks` merged along the rows if the program loops, or if that fits the size limit and saves a pass."""
    if not _has_split_rows(chunks, spec.axes):
        return chunks
    precision = spec.get_precision()
    stages = spec.program.get_lowered(precision)[0]
    merged_chunks = blocks.merge_chunks(chunks, spec.axes)
    is_within_limit = blocks.is_within_size_limit(merged_chunks, operands, spec.dtype)
    if any(isinstance(stage, ReductionLoop) for stage in stages):  # A graph cannot hold an unknown number of passes.
        return merged_chunks if is_within_limit else blocks.resize_chunks(merged_chunks, spec.axes, spec.dtype)
    if is_within_limit and len(RowPassSchedule.from_program(spec.program, precision, spec.levels).passes) > 1:
        return merged_chunks
    return chunks


def _drop_axes(array: da.Array, axes: Axes, remaining_axes: Axes) -> da.Array:
    if all(axis in remaining_axes for axis in axes):
        return array
    return array[tuple(slice(None) if axis in remaining_axes else 0 for axis in axes)]


def _build_split_reduction(
    spec: KernelSpec, operands: Sequence[DaskOperand], chunks: Chunks, precision: Precision
) -> list[da.Array]:
    """Return the outputs, with reduced axes of length 1, for operands whose rows span several blocks of `chunks`."""
    program = spec.program
    axes = spec.axes
    working_dtype = get_working_dtype(precision)
    inputs: dict[ValueKey, DaskOperand] = dict(zip(program.inputs, operands, strict=True))
    variabilities = spec.levels
    if program.uses_position:
        (axis,) = axes
        positions = da.arange(sum(chunks[axis]), chunks=(chunks[axis],))
        inputs[_ROW_POSITION] = positions[(...,) + (None,) * (-1 - axis)]
        variabilities += (Variability.ELEMENT,)
        outputs = substitute(inline(program.outputs), {POSITION: _ROW_POSITION})
        program = Program((*program.inputs, _ROW_POSITION), outputs, program.per_row)
    results: dict[ValueKey, da.Array] = {}

    def add_tasks(step: StageProgram) -> list[da.Array]:
        dtypes = [spec.outputs[key].dtype if isinstance(key, int) else working_dtype for key in step.results]
        step_operands = [results[x] if x in results else inputs[x] for x in step.program.inputs]
        arrays = blocks.map_program(step.program, step_operands, axes, working_dtype, dtypes)
        results.update(zip(step.results, arrays, strict=True))
        return arrays

    row_totals: list[da.Array] = []
    for stage in split_rows_into_stages(program, RowPassSchedule.from_program(program, precision, variabilities)):
        # Recompute the inputs after the previous stage, or Dask would hold all their blocks in memory until now.
        # Query planning (arrays with `expr`) does not support `bind`.
        if row_totals and not hasattr(row_totals[0], "expr"):
            split_inputs = {key: x for key, x in inputs.items() if isinstance(x, da.Array) and _is_split(x, axes)}
            recomputed = bind(list(split_inputs.values()), row_totals, seed=tokenize(row_totals))
            results.update(zip(split_inputs, recomputed, strict=True))
        add_tasks(stage.partial_program)
        for key, op in stage.partials.items():  # A tree reduction, so that no task needs all the partials of a row.
            combine = partial(_combine_partials, op)
            meta = np.empty((0,) * results[key].ndim)
            results[key] = da.reduction(results[key], combine, combine, axes, True, np.float64, name=str(op), meta=meta)
        row_totals = add_tasks(stage.combine_program) if stage.combine_program else []
    return [results[index] for index in range(len(spec.outputs))]


def _combine_partials(op: Op, partials: FloatArray, axis: Axes, keepdims: Literal[True]) -> FloatArray:
    values = partials.astype(np.float64)
    reduce = values.sum if op == Op.ROW_SUM else values.max
    with np.errstate(all="ignore"):
        return reduce(axis=axis, keepdims=keepdims)


def _is_split(operand: da.Array, axes: Axes) -> bool:
    return math.prod(operand.numblocks[axis] for axis in axes if -axis <= operand.ndim) > 1
