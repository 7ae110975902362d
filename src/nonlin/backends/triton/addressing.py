"""The layout facts that a kernel is specialized on, and the source code that computes a tile's addresses.

Sizes and strides are runtime arguments, so one kernel serves many shapes. It is specialized only on which strides are
0 or 1, and on which values are multiples of the vector width. Such a value is passed divided by that width and
multiplied again in the source, which tells the compiler about its divisibility.
"""

import math
from typing import Literal, NamedTuple

import torch

from nonlin.backends.triton.problem import TRITON_TYPE_NAMES, KernelProblem
from nonlin.backends.triton.tiling import LaunchGrid, TileConfig

type IndexName = Literal["row", "col", "segment"]


class IntegerArgument(NamedTuple):
    source: str  # the expression for its value
    divisor: int  # the value is known to be a multiple of this


class OffsetTerm(NamedTuple):
    """The source for `index * stride`."""

    index_variable: str
    stride: str  # empty for a stride of 1


class OperandAddressing(NamedTuple):
    """An operand's dtype, its alignment, and the terms of its element offset."""

    dtype: torch.dtype | None
    is_aligned: bool
    row_terms: tuple[OffsetTerm, ...]
    col_terms: tuple[OffsetTerm, ...]
    segment_terms: tuple[OffsetTerm, ...]


class KernelVariant(NamedTuple):
    """Everything that a kernel's source depends on, besides its program and precision."""

    tile: TileConfig
    operands: tuple[tuple[int, OperandAddressing], ...]  # with their operand indices
    row_sizes: tuple[IntegerArgument, ...]  # the row count, then the size of each dimension except the outermost
    col_sizes: tuple[IntegerArgument, ...]
    integer_parameters: tuple[tuple[str, str], ...]  # names and Triton types


class _IntegerArguments:
    """Collects the values of a kernel's integer arguments, in the order of its parameters."""

    def __init__(self, tile: TileConfig) -> None:
        self.tile = tile
        self.values: dict[str, int] = {}

    def _add(self, name: str, value: int, is_vectorized: bool, is_int64: bool) -> IntegerArgument:
        width = self.tile.vector_width
        divisor = width if is_vectorized and value % width == 0 else 1
        self.values[name] = value // divisor
        source = f"{name}.to(tl.int64)" if is_int64 else name
        return IntegerArgument(source if divisor == 1 else f"({source} * {divisor})", divisor)

    def add_sizes(self, name: IndexName, sizes: tuple[int, ...], is_vectorized: bool) -> tuple[IntegerArgument, ...]:
        """Add the product of `sizes`, and then each size except the outermost."""
        if not sizes:
            return ()
        is_int64 = self.tile.has_int64_indices
        total = self._add(f"{name}s", math.prod(sizes), is_vectorized, is_int64)
        inner = [self._add(f"{name}s{dim}", size, is_vectorized, is_int64) for dim, size in enumerate(sizes[:-1])]
        return (total, *inner)

    def add_strides(self, operand_index: int, name: IndexName, strides: tuple[int, ...]) -> tuple[OffsetTerm, ...]:
        """Add the strides other than 0 and 1, and return an offset term for each nonzero stride."""
        terms = []
        for dim, stride in enumerate(strides):
            index_variable = f"{name}{dim}"
            if stride == 1:
                terms.append(OffsetTerm(index_variable, ""))
            elif stride != 0:
                argument = self._add(f"a{operand_index}_{index_variable}", stride, is_vectorized=True, is_int64=True)
                terms.append(OffsetTerm(index_variable, argument.source))
        return tuple(terms)


def select_variant(problem: KernelProblem, grid: LaunchGrid) -> tuple[KernelVariant, tuple[int, ...]]:
    """Return the kernel variant for `problem`, and the values of its integer arguments."""
    tile = grid.tile
    arguments = _IntegerArguments(tile)
    if tile.is_looped:
        arguments.values["iterations"] = grid.iteration_count

    operands = []
    for index, operand in problem.used_operands.items():
        segment_terms = arguments.add_strides(index, "segment", (operand.segment_stride if tile.is_split else 0,))
        row_terms = arguments.add_strides(index, "row", operand.row_strides)
        col_terms = arguments.add_strides(index, "col", operand.col_strides)
        addressing = OperandAddressing(operand.dtype, operand.is_aligned, row_terms, col_terms, segment_terms)
        operands.append((index, addressing))

    row_sizes = arguments.add_sizes("row", problem.row_sizes, is_vectorized=tile.is_transposed)
    col_sizes = arguments.add_sizes("col", problem.col_sizes, is_vectorized=not tile.is_transposed)
    parameters = tuple(
        (name, TRITON_TYPE_NAMES[torch.int32 if value < 2**31 else torch.int64])
        for name, value in arguments.values.items()
    )
    return KernelVariant(tile, tuple(operands), row_sizes, col_sizes, parameters), tuple(arguments.values.values())


def format_offset(terms: tuple[OffsetTerm, ...]) -> str:
    """Return the source to append to a pointer. Strides are 64-bit integers, so the products are too."""
    return "".join(f" + {index} * {stride}" if stride else f" + {index}" for index, stride in terms)


def generate_block_indices(tile: TileConfig) -> list[str]:
    """Return the statements that define `block`, which selects the rows, and `segment0` if the rows are split."""
    cast = ".to(tl.int64)" if tile.has_int64_indices else ""
    x_index = f"tl.program_id(0){cast}"
    if not tile.is_split:
        return [f"block = {x_index}"]
    yz_index = f"(tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)){cast}"
    if tile.is_transposed:
        return [f"block = {x_index}", f"segment0 = {yz_index}"]
    return [f"block = {yz_index}", f"segment0 = {x_index}"]


def _add_contiguity_hint(indices: str, run_length: int) -> str:
    return f"tl.max_contiguous(tl.multiple_of({indices}, {run_length}), {run_length})"


def generate_tile_indices(
    name: IndexName, start: str, length: int | None, sizes: tuple[IntegerArgument, ...], vector_width: int | None
) -> list[str]:
    """Return statements that enumerate `length` row or column indices from `start`, and unravel them by dimension.

    If `length` is None, the indices are scalars. With `vector_width`, they are adjacent in memory and form the tile's
    last axis. The contiguity hint is capped at `vector_width`: with longer runs per thread, a narrow operand such as a
    mask would make a warp's loads of the other operands uncoalesced.
    """
    run_length = 1
    if length is None:
        flat_indices = start
        expand_dims = ""
    else:
        # Omit "0 + ": if the compiler folded that addition, it would drop the hints on its result.
        flat_indices = f"{start} + tl.arange(0, {length})".removeprefix("0 + ")
        expand_dims = "[None, :]" if vector_width else "[:, None]"
        if vector_width:
            run_length = min(vector_width, length)
            flat_indices = _add_contiguity_hint(flat_indices, run_length)

    dim_indices = []
    quotient = f"{name}_index"
    for size in sizes[1:]:
        dim_indices.append(f"{quotient} % {size.source}")
        quotient = f"{quotient} // {size.source}"
    dim_indices.append(quotient)

    if len(dim_indices) > 1:
        # Triton's contiguity analysis loses the vector width across `%` and `//`.
        run_length = min(run_length, sizes[1].divisor)
        if run_length > 1:
            inner, *outer = dim_indices
            dim_indices = [_add_contiguity_hint(inner, run_length)]
            dim_indices += [f"tl.max_constancy({index}, {run_length})" for index in outer]

    return [
        f"{name}_index = {flat_indices}",
        f"{name} = {name}_index{expand_dims}",
        *(f"{name}{dim} = ({index}){expand_dims}" for dim, index in enumerate(dim_indices)),
    ]
