"""The tile that one thread block processes at a time, and the grid of blocks.

The constants are tuned for an H100. They do not depend on the device, so sums have the same order on every GPU.
"""

import math
from typing import NamedTuple

from nonlin.backends.triton.problem import KernelProblem, OperandLayout
from nonlin.ir.graph import walk
from nonlin.kernels.layout import round_up_to_power_of_two
from nonlin.kernels.row_passes import Variability

WARP_SIZE = 32
VECTOR_BYTES = 16  # the widest load or store
MIN_WARPS = 4
MAX_WARPS = 16  # leaves 128 registers per thread
MAX_LIVE_REGISTERS = 64  # per thread, for values that are live from one pass to the next
HEAVY_PASS_COST = 120  # each multiple of this halves the elements per thread, at most twice, to avoid register spills
MIN_OCCUPYING_WARPS = 2048  # fewer warps leave multiprocessors idle
TARGET_SPLIT_BLOCKS = 2048  # enough for several waves of blocks, so that the last, partial wave matters little
MIN_SPLIT_TILES = 16  # a row with fewer tiles takes less time than the additional launches
MIN_SEGMENT_TILES = 4
MAX_GRID_YZ = 65535  # CUDA's limit on the grid's second and third dimensions
MAX_INT32_INDEX = 2**30  # leaves room for tiles that extend past the end


class TileConfig(NamedTuple):
    rows: int
    cols: int
    warps: int
    vector_width: int  # elements per load: at most `VECTOR_BYTES` of the widest operand
    is_transposed: bool  # see `KernelProblem`
    is_looped: bool  # each pass loops over several tiles, and so reloads its inputs
    is_split: bool  # several blocks share a row
    is_compensated: bool  # sums accumulate their rounding errors
    masks_last_tile_only: bool  # a mask on every tile would prevent vector loads, or cost a test per element
    has_int64_indices: bool


class LaunchGrid(NamedTuple):
    tile: TileConfig
    iteration_count: int  # tiles per block in each pass
    segment_count: int  # blocks per row
    shape: tuple[int, int, int]


class _TileShape(NamedTuple):
    rows: int
    cols: int
    warps: int


def choose_grid(problem: KernelProblem, can_split: bool = True) -> LaunchGrid:
    """Choose the tile and the grid for an elementwise kernel, for rows that fit in registers, or for longer rows."""
    bits = problem.precision.bits
    full_size_operands = [
        operand
        for operand in problem.used_operands.values()
        if any(operand.col_strides) and (any(operand.row_strides) or not problem.row_sizes)
    ]
    itemsize = max((operand.dtype.itemsize for operand in full_size_operands if operand.dtype), default=bits // 8)
    vector_width = VECTOR_BYTES // itemsize
    pass_cost = _estimate_max_pass_cost(problem)
    elements_per_thread = min(2 * vector_width, 512 // bits)
    elements_per_thread = max(elements_per_thread >> min(pass_cost // HEAVY_PASS_COST, 2), 1)
    max_elements_per_thread = elements_per_thread if pass_cost >= HEAVY_PASS_COST else 1024 // bits
    vector_width = min(vector_width, elements_per_thread)

    iteration_count = 1
    segment_count = 1
    is_looped = False
    is_split = False
    if not any(row_pass.reductions for row_pass in problem.schedule.passes):
        shape = _choose_elementwise_tile(problem, vector_width, elements_per_thread)
        segment_count = _ceil_div(problem.col_count, shape.cols)
        is_split = True
    elif full_rows := _choose_full_row_tile(problem, vector_width, elements_per_thread, max_elements_per_thread):
        shape = full_rows
    else:
        shape = _choose_long_row_tile(problem, vector_width, elements_per_thread)
        iteration_count = _ceil_div(problem.col_count, shape.cols)
        is_looped = True
        is_split = can_split and _should_split_rows(problem, shape)
        if is_split:
            tile_count = iteration_count * _ceil_div(problem.row_count, shape.rows)
            iteration_count = max(_ceil_div(tile_count, TARGET_SPLIT_BLOCKS), MIN_SEGMENT_TILES)
            segment_count = _ceil_div(problem.col_count, shape.cols * iteration_count)

    # The number of consecutive columns that one aligned load can read from every full-size operand.
    run_length = 1
    if not problem.is_transposed:
        run_length = math.gcd(vector_width, *problem.col_sizes[:-1], *map(_get_row_alignment, full_size_operands))
    masks_last_tile_only = (is_split or is_looped) and problem.col_count > 1 and problem.col_count % run_length > 0
    if is_looped and not problem.is_transposed:
        masks_last_tile_only = masks_last_tile_only or run_length == 1
        vector_width = run_length

    tile = TileConfig(
        *shape,
        vector_width=vector_width,
        is_transposed=problem.is_transposed,
        is_looped=is_looped,
        is_split=is_split,
        is_compensated=iteration_count > (256 if problem.has_16_bit_results else 4),
        masks_last_tile_only=masks_last_tile_only,
        has_int64_indices=max(problem.row_count, problem.col_count) > MAX_INT32_INDEX,
    )
    return LaunchGrid(tile, iteration_count, segment_count, _compute_grid_shape(problem, tile, segment_count))


def _ceil_div(total: int, size: int) -> int:
    """Return `total / size` rounded up, and at least 1."""
    return max(-(-total // size), 1)


def _estimate_max_pass_cost(problem: KernelProblem) -> int:
    """Return the expression count per element of the largest pass, where a float64 expression counts twice."""
    schedule = problem.schedule
    per_row_exprs = set(schedule.select_by_level(Variability.ROW, schedule.expressions))
    expr_counts = [len(walk(row_pass.roots, stop=per_row_exprs)) for row_pass in schedule.passes]
    return max(expr_counts, default=0) * problem.precision.bits // 32


def _should_split_rows(problem: KernelProblem, shape: _TileShape) -> bool:
    passes = problem.schedule.passes
    if any(row_pass.loop for row_pass in passes):  # only the host could tell the blocks when to stop iterating
        return False
    # Splitting is free for a single pass. With several, the later ones no longer find their row in the cache.
    min_warps = 4 * MIN_OCCUPYING_WARPS if len(passes) == 1 else MIN_OCCUPYING_WARPS
    total_warps = _ceil_div(problem.row_count, shape.rows) * shape.warps
    return total_warps < min_warps and _ceil_div(problem.col_count, shape.cols) >= MIN_SPLIT_TILES


def _compute_grid_shape(problem: KernelProblem, tile: TileConfig, segment_count: int) -> tuple[int, int, int]:
    """Return the grid's dimensions, in the order that `generate_block_indices` expects."""
    row_block_count = _ceil_div(problem.row_count, tile.rows)
    if tile.is_split and not tile.is_transposed:
        grid_x, grid_yz = segment_count, row_block_count
    else:
        grid_x, grid_yz = row_block_count, segment_count
    grid_z = _ceil_div(grid_yz, MAX_GRID_YZ)
    return grid_x, _ceil_div(grid_yz, grid_z), grid_z


def _get_row_alignment(operand: OperandLayout) -> int:
    """Return a number that every valid vector width for this operand's rows divides. 0 means any width."""
    if operand.is_aligned and operand.col_strides[0] <= 1:
        return math.gcd(*operand.row_strides, *operand.col_strides[1:])
    return 1


def _choose_elementwise_tile(problem: KernelProblem, vector_width: int, elements_per_thread: int) -> _TileShape:
    element_count = MIN_WARPS * WARP_SIZE * elements_per_thread
    if not problem.row_sizes:
        return _TileShape(1, element_count if problem.col_sizes else 1, MIN_WARPS)

    # Each thread takes its vectors from different rows, so it loads a bias once for all of them.
    cols = min(round_up_to_power_of_two(problem.col_count), MIN_WARPS * WARP_SIZE * vector_width, element_count)
    has_transposed_operand = problem.is_transposed or any(
        operand.row_strides[0] == 1 and max(operand.col_strides, default=0) > 1
        for operand in problem.used_operands.values()
    )
    if has_transposed_operand:  # make the tile about square
        cols = min(cols, _round_down_to_power_of_two(math.isqrt(element_count)))
    # Narrow the tile while the padding of the last one exceeds 1/16 of the row.
    while cols > 8 * vector_width and -problem.col_count % cols > problem.col_count / 16:
        cols //= 2
    return _TileShape(element_count // cols, cols, MIN_WARPS)


def _round_down_to_power_of_two(size: int) -> int:
    """Return the largest power of two up to `size`, or 0 for 0."""
    return (1 << size.bit_length()) >> 1


def _get_min_tile_rows(problem: KernelProblem, vector_width: int) -> int:
    """If adjacent elements belong to different rows, a tile needs enough rows to fill a cache line."""
    return min(round_up_to_power_of_two(problem.row_count), 8 * vector_width) if problem.is_transposed else 1


def _choose_full_row_tile(
    problem: KernelProblem, vector_width: int, elements_per_thread: int, max_elements_per_thread: int
) -> _TileShape | None:
    """Return a tile that keeps entire rows in registers across all passes, or None if they do not fit."""
    schedule = problem.schedule
    cols = round_up_to_power_of_two(problem.col_count)
    if not problem.is_transposed and 1 < cols < 512:
        # Round up to 8, 32, 128 or 512, so that a row that grows from call to call compiles few kernels.
        cols = next(width for width in (8, 32, 128, 512) if width >= cols)

    live_value_count = len(schedule.select_by_level(Variability.ELEMENT, schedule.used_inputs)) + schedule.slot_count
    registers_per_element = max(live_value_count * problem.precision.bits // 32, 1)
    register_limit = _round_down_to_power_of_two(MAX_LIVE_REGISTERS // registers_per_element)
    max_elements_per_thread = min(max_elements_per_thread, register_limit)
    rows = _get_min_tile_rows(problem, vector_width)
    if rows * cols > MAX_WARPS * WARP_SIZE * max_elements_per_thread:
        return None

    elements_per_warp = WARP_SIZE * min(elements_per_thread, max_elements_per_thread)
    if problem.row_sizes:
        rows = max(rows, MIN_WARPS * elements_per_warp // cols)
    warps = min(max(rows * cols // elements_per_warp, MIN_WARPS), MAX_WARPS)
    return _TileShape(rows, cols, warps)


def _choose_long_row_tile(problem: KernelProblem, vector_width: int, elements_per_thread: int) -> _TileShape:
    passes = problem.schedule.passes
    # With larger blocks, fewer rows are in flight, so a later pass finds more of its row in the cache.
    warps = MAX_WARPS if len(passes) > 1 else MAX_WARPS // 2
    if problem.is_transposed:  # each element of the tile needs its own accumulators
        accumulator_count = max(len(row_pass.reductions) for row_pass in passes)
        elements_per_thread = max(elements_per_thread // round_up_to_power_of_two(accumulator_count), 1)
    rows = _get_min_tile_rows(problem, vector_width)
    return _TileShape(rows, warps * WARP_SIZE * elements_per_thread // rows, warps)
