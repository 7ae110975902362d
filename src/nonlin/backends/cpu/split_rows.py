"""Split reductions, for rows that fit in no tile: very long ones, and those whose axes cannot be coalesced.

Each pass becomes a kernel over the segments of all rows, which threads share, and a kernel that combines the partial
results. See `kernels.split_reduction`.
"""

import math
from collections.abc import Callable

import numpy as np

from nonlin.array_types import Operand, Runner
from nonlin.ir.elementary import Precision
from nonlin.ir.reduction_schedule import MAX_ITERATIONS
from nonlin.kernels.dtypes import get_working_dtype
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.layout import Dim
from nonlin.kernels.operand_spec import Axes, OperandSpec
from nonlin.kernels.results import as_tuple
from nonlin.kernels.row_passes import RowPassSchedule
from nonlin.kernels.split_reduction import (
    CACHED_INTERMEDIATE,
    CONTINUE_LOOP,
    StageProgram,
    ValueKey,
    list_value_keys,
    split_rows_into_stages,
)


def build_split_runner(
    build_kernel: Callable[..., Runner[Operand]],
    spec: KernelSpec,
    precision: Precision,
    split_dim: Dim,
    segment_length: int,
    is_disjoint: bool,
) -> Callable[..., None]:
    """Return a function of the inputs and outputs, which splits `split_dim` into segments of `segment_length`.

    A partial reduction treats the row's other dimensions as batch dimensions. `is_disjoint` means that no output shares
    memory with an input, in which case an output can hold a cached intermediate between two stages.
    """
    program = spec.program
    working_dtype = get_working_dtype(precision)
    full_spec = spec.broadcast_spec._replace(dtype=working_dtype, is_result=False)
    partial_spec = full_spec.reduce_axes(split_dim.axes[1:])
    per_row_spec = full_spec.reduce_axes(spec.axes)
    cache_candidates = [
        i for i, output in enumerate(spec.outputs) if not program.per_row[i] and output.dtype == working_dtype
    ]
    cache_index = cache_candidates[0] if cache_candidates else 0
    schedule = RowPassSchedule.from_program(program, precision, spec.levels)
    stages = split_rows_into_stages(program, schedule, is_disjoint and bool(cache_candidates))

    operand_keys = list_value_keys(program)
    operand_specs: dict[ValueKey, OperandSpec] = dict(zip(operand_keys, spec.inputs + spec.outputs, strict=True))
    operand_specs |= {key: partial_spec for stage in stages for key in stage.partials}
    operand_specs[CACHED_INTERMEDIATE] = spec.outputs[cache_index]

    def build_stage_kernel(step: StageProgram, axes: Axes, segment_length: int) -> Runner[Operand]:
        inputs = tuple(operand_specs.get(key, per_row_spec) for key in step.program.inputs)
        outputs = tuple(operand_specs.get(key, per_row_spec) for key in step.results)
        return build_kernel(
            KernelSpec(step.program, inputs, outputs, axes, working_dtype), segment_length=segment_length
        )

    kernels = {
        stage.partial_program: build_stage_kernel(stage.partial_program, split_dim.axes, segment_length)
        for stage in stages
    }
    kernels |= {
        stage.combine_program: build_stage_kernel(stage.combine_program, spec.axes, 0)
        for stage in stages
        if stage.combine_program
    }

    def run(*operands: Operand) -> None:
        values: dict[ValueKey, Operand] = dict(zip(operand_keys, operands, strict=True))
        destinations = values | {CACHED_INTERMEDIATE: values[cache_index]}  # a kernel allocates any other result
        shape = list(spec.compute_shape(operands))
        split_length = math.prod(shape[axis] for axis in split_dim.axes)
        shape[split_dim.axes[0]] = -(-split_length // segment_length)
        partial_shape = partial_spec.resolve_shape(tuple(shape))
        for stage in stages:
            destinations.update((key, np.empty(partial_shape, working_dtype)) for key in stage.partials)
            for _ in range(MAX_ITERATIONS):
                for step in filter(None, (stage.partial_program, stage.combine_program)):
                    results = kernels[step](*map(values.get, step.program.inputs), *map(destinations.get, step.results))
                    values.update(zip(step.results, as_tuple(results), strict=True))
                if CONTINUE_LOOP not in values or not np.asarray(values.pop(CONTINUE_LOOP)).any():
                    break

    return run
