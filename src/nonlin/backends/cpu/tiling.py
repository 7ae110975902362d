"""The choice of a schedule and a tile. It depends only on shapes and strides, so results do not depend on threads.

It inspects a size only through the methods of `Dim`, which record the range of sizes that give the same answers. The
choice is then valid for that whole range, so a needless query narrows it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nonlin.backends.cpu.codegen.schedules import DEFAULT_INTERLEAVE
from nonlin.kernels.layout import Dim

TILE_BYTES = 8192  # per operand, so that packed copies stay in the L1 cache
MAX_TILE_ROWS = 64  # a tile with more rows counts as tall
TALL_TILE_ROW_BYTES = 1024  # a tall tile is also wide, so that it reads long contiguous runs
MAX_TALL_TILE_BYTES = 2**19  # bounds each cached intermediate
LARGE_SIZE_THRESHOLD = 2**17  # elements; enough to balance the threads even with large tiles
TRANSPOSED_TILE_SIDE = 64
MIN_UNFLATTENED_ROW_LENGTH = 64  # an elementwise tile with shorter rows runs as one long row
MIN_ALONG_ROW_BYTES = 256  # a shorter row has too few vectors to amortize the reduction of their lanes

# The longest rows that are not split, and the length of a segment of a split row, in elements.
MAX_ALONG_ROW_LENGTH = 2**18
MAX_ACROSS_ROW_LENGTH = 2**11
MAX_SINGLE_ROW_LENGTH = 2**17
ALONG_SEGMENT_LENGTH = 2**14
ACROSS_SEGMENT_LENGTH = 2**8


class Tiling(NamedTuple):
    """The dimensions of a tile's rows and columns, and its size. `structs.TilePlan` describes the size's fields."""

    row_dim: Dim
    column_dim: Dim
    outer_dims: list[Dim]
    max_primary: int
    area: int
    min_secondary: int = 1
    max_secondary: int = MAX_TILE_ROWS
    secondary_multiple: int = 1
    is_across: bool = False  # a row of the program is a column of the tile, and the primary side is the tile's height
    is_flat: bool = False

    @property
    def max_elements(self) -> int:
        return min(max(self.area, self.max_primary * self.min_secondary), self.max_primary * self.max_secondary)


def create_unit_dim(operand_count: int) -> Dim:
    return Dim(1, (0,) * operand_count)


def _exclude_dim(dims: Sequence[Dim], excluded: Dim) -> list[Dim]:
    return [dim for dim in dims if dim is not excluded]


def choose_elementwise_tiling(
    dims: Sequence[Dim], total: Dim, itemsizes: Sequence[int], working_itemsize: int, has_kernel_dtypes: bool
) -> Tiling:
    """Choose the tiling for a program without reductions.

    `total` is the number of elements. `has_kernel_dtypes` means that no operand must be packed to convert its dtype.
    """
    unit_dim = create_unit_dim(len(itemsizes))
    area = TILE_BYTES // working_itemsize
    column_dim, *other_dims = dims or [unit_dim]
    is_flat = bool(other_dims) and not column_dim.exceeds(MIN_UNFLATTENED_ROW_LENGTH - 1)

    for row_dim in other_dims:
        layouts = zip(itemsizes, row_dim.strides, column_dim.strides, strict=True)
        is_transposed = any(row_stride == size < abs(column_stride) for size, row_stride, column_stride in layouts)
        if is_transposed:
            columns = area // row_dim.round_up_to_power_of_two()
            columns = max(TRANSPOSED_TILE_SIDE, columns - columns % MIN_UNFLATTENED_ROW_LENGTH)
            area = max(area, TRANSPOSED_TILE_SIDE**2)
            max_rows = area if is_flat else MAX_TILE_ROWS
            outer_dims = _exclude_dim(other_dims, row_dim)
            return Tiling(row_dim, column_dim, outer_dims, columns, area, max_secondary=max_rows, is_flat=is_flat)

    if is_flat:
        row_dim = _choose_flattened_dim(column_dim, other_dims)
        outer_dims = _exclude_dim(other_dims, row_dim)
        return Tiling(
            row_dim, column_dim, outer_dims, MIN_UNFLATTENED_ROW_LENGTH, area, max_secondary=area, is_flat=True
        )

    is_dense = all(stride in (0, size) for stride, size in zip(column_dim.strides, itemsizes, strict=True))
    if has_kernel_dtypes and is_dense:  # nothing is packed, so the tile can be large
        area *= 6 if total.exceeds(LARGE_SIZE_THRESHOLD) else 3  # a multiple of steps of both four and six vectors
    if not other_dims:
        return Tiling(unit_dim, column_dim, [], area, area, max_secondary=1)
    return Tiling(other_dims[0], column_dim, other_dims[1:], area, area, max_secondary=2 * MAX_TILE_ROWS)


def _choose_flattened_dim(column_dim: Dim, other_dims: Sequence[Dim]) -> Dim:
    """Return the first dimension that makes a flat tile long enough, or else the innermost."""
    if len(other_dims) > 1:
        for dim in other_dims:
            if dim.round_up_to_power_of_two() * column_dim.round_up_to_power_of_two() >= MIN_UNFLATTENED_ROW_LENGTH:
                return dim
    return other_dims[0]


class RowLayout(NamedTuple):
    """What the tiling of a program with reductions depends on."""

    reduced_dim: Dim
    batch_dims: Sequence[Dim]
    is_innermost: bool  # adjacent elements in memory belong to the same row
    has_kernel_dtypes: bool  # no operand must be packed to convert its dtype
    working_itemsize: int
    lanes: int
    segment_length: int  # 0 if the rows are not split
    has_reduction_loop: bool


def choose_rowwise_tiling(layout: RowLayout, max_elements: int) -> Tiling | None:
    """Choose the tiling for a program with reductions. Return None if the rows must be split to fit `max_elements`."""
    batch_dims = layout.batch_dims
    first_batch_dim = batch_dims[0] if batch_dims else create_unit_dim(len(layout.reduced_dim.strides))
    is_short = not layout.reduced_dim.exceeds(MIN_ALONG_ROW_BYTES // layout.working_itemsize - 1)
    if is_short or (not layout.is_innermost and first_batch_dim.exceeds(layout.lanes - 1)):
        lane_dim = next((dim for dim in batch_dims if dim.exceeds(layout.lanes - 1)), None)
        if lane_dim is None:
            lane_dim = max(batch_dims, key=Dim.round_up_to_power_of_two, default=first_batch_dim)
        if lane_dim.exceeds(layout.lanes // 2 - 1):
            return _choose_across_tiling(layout, lane_dim, max_elements)
    return _choose_along_tiling(layout, first_batch_dim, max_elements)


def _choose_across_tiling(layout: RowLayout, lane_dim: Dim, max_elements: int) -> Tiling | None:
    """Choose a tile whose columns, and so the lanes of a vector, run along `lane_dim`."""
    area = TILE_BYTES // layout.working_itemsize
    step_length = DEFAULT_INTERLEAVE * layout.lanes
    row_length = layout.segment_length or layout.reduced_dim.round_up_to_power_of_two()
    columns = step_length if layout.is_innermost else 2 * step_length
    if layout.has_kernel_dtypes and not layout.is_innermost and layout.reduced_dim.exceeds(MAX_TILE_ROWS):
        row_bytes = min(TALL_TILE_ROW_BYTES, MAX_TALL_TILE_BYTES // row_length)
        half_width = lane_dim.round_up_to_power_of_two() // 2  # at least two tiles, for two threads
        step_count = min(row_bytes // layout.working_itemsize, half_width) // step_length
        columns = max(step_count, 1) * step_length
        area = 0
    columns = min(columns, max_elements // row_length // layout.lanes * layout.lanes)
    if not layout.segment_length and (row_length > MAX_ACROSS_ROW_LENGTH or not columns):
        return None
    columns = max(columns, layout.lanes)
    # Keep the maximum tight, since it determines the size of the scratch memory.
    if lane_dim.exceeds(columns):
        max_columns = max(area, columns)
    else:
        max_columns = max(lane_dim.round_up_to_power_of_two(), layout.lanes)
    return Tiling(
        row_dim=layout.reduced_dim,
        column_dim=lane_dim,
        outer_dims=_exclude_dim(layout.batch_dims, lane_dim),
        max_primary=row_length,
        area=area,
        min_secondary=min(columns, max_columns),
        max_secondary=max_columns,
        secondary_multiple=step_length,
        is_across=True,
    )


def _choose_along_tiling(layout: RowLayout, row_dim: Dim, max_elements: int) -> Tiling | None:
    """Choose a tile whose rows are the program's rows."""
    reduced_dim = layout.reduced_dim
    area = TILE_BYTES // layout.working_itemsize
    # A strided row is packed together with its neighbors, so that the packing can transpose vectors.
    min_rows = 1 if layout.is_innermost else min(layout.lanes, row_dim.round_up_to_power_of_two())
    if layout.segment_length:
        row_length = layout.segment_length
    else:
        # A single row is split sooner, so that threads can share it, unless each iteration of a loop would wake them.
        max_length = MAX_ALONG_ROW_LENGTH if layout.batch_dims or layout.has_reduction_loop else MAX_SINGLE_ROW_LENGTH
        if reduced_dim.exceeds(max(min(max_length, max_elements // min_rows), area)):
            return None
        row_length = area
        if reduced_dim.exceeds(area):
            row_length = min(reduced_dim.round_up_to_power_of_two(), reduced_dim.high)
    max_rows = MAX_TILE_ROWS if layout.batch_dims else 1
    return Tiling(row_dim, reduced_dim, list(layout.batch_dims[1:]), row_length, area, min_rows, max_rows)


def choose_split(reduced_dims: Sequence[Dim], has_batch: bool, is_innermost: bool) -> tuple[Dim, int]:
    """Return the dimension to split and the length of a segment, for rows that fit in no tile."""
    split_dim = reduced_dims[0]
    if not split_dim.exceeds(ACROSS_SEGMENT_LENGTH - 1):
        split_dim = max(reduced_dims, key=Dim.round_up_to_power_of_two)
    runs_along = (is_innermost and split_dim is reduced_dims[0]) or not has_batch
    return split_dim, ALONG_SEGMENT_LENGTH if runs_along else ACROSS_SEGMENT_LENGTH
