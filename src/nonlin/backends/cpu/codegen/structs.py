"""The structs that native code reads. Every field is one 64-bit word, and strides are in bytes."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from nonlin.backends.cpu.codegen.llvm_ir import I64, PTR, VOID, WORD, Function, Module, Value, ValueLike


class TilePlan(NamedTuple):
    """How to run a kernel, tile by tile, on operands of one layout and a range of sizes.

    It is followed by a `TileLoop` for each dimension, and then by an `OperandAccess` for each operand. Loop 0 runs
    over a tile's columns and loop 1 over its rows. One of the two is the primary side of the tile, and has up to
    `max_primary` elements. The secondary side is chosen so that the tile has about `area` elements: it is a multiple of
    `secondary_multiple`, clamped to between `min_secondary` and `max_secondary`.
    """

    loop_count: int
    min_size: int  # the range of the total number of elements
    max_size: int
    fallback: int = 0  # a Python function of the operands; if it is set, the fields below are unused
    kernel: int = 0
    input_count: int = 0
    operand_count: int = 0
    primary_loop: int = 0  # 0 or 1
    max_primary: int = 1
    area: int = 0
    secondary_multiple: int = 1
    min_secondary: int = 1
    max_secondary: int = 1
    is_flat: int = 0  # the kernel sees a tile as one long row
    itemsize: int = 0  # of the working dtype
    scratch_bytes: int = 0  # the kernel's buffers, followed by the packed operands
    min_chunk_elements: int = 0  # for one thread; 0 if the work is too small to justify releasing the GIL
    parallel_for: int = 0  # the function that distributes the tiles among threads, if any
    cache_output_index: int = 0  # the output whose tile holds the first cached intermediate, or 0 for none
    column_reduction_count: int = 0  # the number of trailing outputs that are sums over all rows
    sum_partials: int = 0  # the function that combines the bands' partial sums of a column reduction
    user_data: int = 0  # for a hand-written kernel


class TileLoop(NamedTuple):
    """A loop over one coalesced dimension."""

    axis_mask: int  # a bit for each of the job's axes in the dimension; the product of their lengths is its length
    min_length: int
    max_length: int
    stride_axis: int  # the axis whose strides the loop advances by
    partial_axis: int  # in a split reduction, the axis whose strides lead from one tile's partial result to the next
    min_tile_count: int = 0  # 1 if even an empty row has results


class OperandAccess(NamedTuple):
    """How a kernel accesses an operand's part of a tile: in place, or through a packed copy in scratch memory."""

    pack: int = 0  # the function that packs an input or unpacks an output; 0 for access in place
    scratch_offset: int = 0  # of the packed copy
    spans_rows: int = 0  # of the tile
    spans_columns: int = 0
    is_row_buffer: int = 0  # the operand has one value per row of the program, and these are contiguous in the copy
    # The distance to prefetch at, in bytes or in tiles, and factors for the operand's strides in prefetch addresses.
    prefetch_bytes: int = 0
    prefetch_tiles: int = 0
    prefetch_row_factor: int = 0
    prefetch_column_factor: int = 0


class JobHeader(NamedTuple):
    """A job is a plan with the arguments of one call.

    The header is followed by arrays of `axis_count` words each: the shape, the loops' lengths, their tile counts, and
    then the strides of each operand. The last word of an operand's strides holds its address.
    """

    axis_count: int  # those of the `KernelSpec`, plus `EXTRA_AXES`
    plan: int
    band_count: int  # a band is the unit of work for a thread: one tile, or several if there are column reductions
    tiles_per_band: int
    tile_count: int
    partial_sums: int  # the address of one row for each band and column reduction
    tile_rows: int
    tile_columns: int
    packed_stride: int  # between the rows of a tile in scratch memory
    chunk_size: int  # in bands
    sequence_number: int  # lets a worker thread distinguish consecutive jobs
    environment: int  # the address of the caller's floating-point environment


# After the axes of its `KernelSpec`, a job has an axis of length 1, an axis over the partial results of a split
# reduction, and a slot for each operand's address.
UNIT_AXIS, PARTIAL_AXIS, ADDRESS_SLOT = EXTRA_AXES = range(3)


class Cursor(NamedTuple):
    """One operand's part of the current tile."""

    start: int  # where the kernel accesses it: in the array or in scratch memory
    stride: int  # between the rows at `start`
    prefetch_start: int
    prefetch_row_stride: int
    prefetch_column_stride: int
    array_start: int
    array_row_stride: int
    array_column_stride: int
    last_packed_start: int  # `array_start` of the tile that was packed last
    last_packed_size: int  # identifies that tile's shape


def pack_structs(structs: Iterable[Iterable[int]]) -> bytes:
    words = [word for fields in structs for word in fields]
    return struct.pack(f"{len(words)}q", *words)


def add_kernel_function(module: Module) -> Function:
    """Add kernel(cursors, row_count, column_count, first_row, first_column, scratch, job), which processes a tile."""
    return module.add_function("kernel", VOID, PTR, I64, I64, I64, I64, PTR, PTR)


class StructView:
    """Element `index` of an array of structs, as generated code sees it. Each read of a field emits a load."""

    def __init__(self, struct_type: type[NamedTuple], address: Value, index: ValueLike = 0) -> None:
        self._fields = struct_type._fields
        self.address = address + index * (WORD * len(self._fields))

    def __getattr__(self, field: str) -> Value:
        return self.address[self._fields.index(field)]

    def load_pointer(self, field: str) -> Value:
        return self.address.load_pointer(self._fields.index(field))

    def set(self, **fields: ValueLike) -> None:
        for field, value in fields.items():
            self.address[self._fields.index(field)] = value

    @property
    def end(self) -> Value:
        """The address just after the struct."""
        return self.address + WORD * len(self._fields)


def allocate_struct(fn: Function, struct_type: type[NamedTuple]) -> StructView:
    """Allocate an uninitialized struct on the stack."""
    return StructView(struct_type, fn.allocate_stack(I64, len(struct_type._fields)))


class JobView(StructView):
    """A `JobHeader` and the arrays that follow it."""

    ARRAYS_BEFORE_STRIDES = 3

    def __init__(self, address: Value) -> None:
        super().__init__(JobHeader, address)
        self._array_bytes = self.axis_count * WORD
        self.shape = self._get_array(0)
        self.loop_lengths = self._get_array(1)
        self.loop_tile_counts = self._get_array(2)

    def _get_array(self, index: int) -> Value:
        return self.end + self._array_bytes * index

    def get_strides(self, operand_index: ValueLike) -> Value:
        return self.end + self._array_bytes * (operand_index + self.ARRAYS_BEFORE_STRIDES)

    def get_address_slot(self, operand_index: ValueLike) -> Value:
        """Return the address of the word that holds the operand's address."""
        return self.get_strides(operand_index + 1) + -WORD

    def load_plan(self) -> StructView:
        return StructView(TilePlan, self.load_pointer("plan"))
