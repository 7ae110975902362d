"""Split reductions, for problems with too few rows to occupy the GPU.

Each stage launches one kernel over the segments of every row, and a small one that combines the partial results.
"""

from collections.abc import Callable, Iterator

import torch

from nonlin.backends.triton.problem import KernelProblem, OperandLayout, get_working_torch_dtype
from nonlin.backends.triton.tiling import LaunchGrid, choose_grid
from nonlin.kernels.layout import compute_dense_strides
from nonlin.kernels.split_reduction import StageProgram, list_value_keys, split_rows_into_stages


def split_into_launches(
    problem: KernelProblem, reserve_scratch: Callable[[int, torch.dtype], int]
) -> Iterator[tuple[KernelProblem, LaunchGrid]]:
    """Yield the launches for `problem` in order. `reserve_scratch(element_count, dtype)` returns a buffer index."""
    grid = choose_grid(problem)
    if not (grid.tile.is_split and grid.tile.is_looped):
        yield problem, grid
        return

    dtype = get_working_torch_dtype(problem.precision)
    row_count = problem.row_count
    row_strides = tuple(compute_dense_strides(problem.row_sizes, range(len(problem.row_sizes)), 1))
    per_row_layout = OperandLayout(-1, dtype, row_strides, (0,) * len(problem.col_sizes))  # it has no buffer yet
    layouts = dict(zip(list_value_keys(problem.program), problem.operands, strict=True))

    def build_subproblem(stage_program: StageProgram) -> KernelProblem:
        keys = (*stage_program.program.inputs, *stage_program.results)
        operands = tuple(layouts.get(key, per_row_layout) for key in keys)
        return problem._replace(program=stage_program.program, operands=operands)

    for partial_program, combine_program, partials in split_rows_into_stages(problem.program, problem.schedule):
        # The grid determines the size of the partial results' buffers, so it is chosen before they are reserved.
        grid = choose_grid(build_subproblem(partial_program))
        for partial in partials:
            buffer_index = reserve_scratch(grid.segment_count * row_count, dtype)
            layouts[partial] = per_row_layout._replace(buffer_index=buffer_index, segment_stride=row_count)
        yield build_subproblem(partial_program), grid

        if combine_program:
            for key in combine_program.results:
                if key not in layouts:
                    layouts[key] = per_row_layout._replace(buffer_index=reserve_scratch(row_count, dtype))
            combine_problem = _use_segments_as_columns(build_subproblem(combine_program), grid.segment_count)
            yield combine_problem, choose_grid(combine_problem, can_split=False)


def _use_segments_as_columns(problem: KernelProblem, segment_count: int) -> KernelProblem:
    operands = tuple(
        operand._replace(col_strides=(operand.segment_stride,), segment_stride=0) for operand in problem.operands
    )
    return problem._replace(operands=operands, col_sizes=(segment_count,), is_transposed=bool(problem.row_sizes))
