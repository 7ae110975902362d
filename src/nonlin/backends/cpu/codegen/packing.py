"""Packing copies a tile to scratch memory, and unpacking copies it back, so that kernels see dense rows of floats."""

from enum import Enum, auto
from functools import partial

from nonlin.backends.cpu.codegen.conversion import decode, encode, get_storage_type
from nonlin.backends.cpu.codegen.llvm_ir import I64, PTR, VOID, Module, Type, Value
from nonlin.backends.cpu.codegen.target import Target
from nonlin.kernels.dtypes import DType

UNROLL_FACTOR = 4


class StridePattern(Enum):
    """How a tile is laid out in its array."""

    DENSE = auto()  # the column stride is one element
    TRANSPOSED = auto()  # the row stride is one element
    BROADCAST = auto()  # the column stride is 0
    INTERLEAVED = auto()  # the column stride is two elements; detected at run time, within STRIDED
    STRIDED = auto()  # any other


def classify_strides(dtype: DType, row_stride: int, column_stride: int, is_input: bool) -> StridePattern:
    if column_stride == dtype.itemsize:
        return StridePattern.DENSE
    if column_stride == 0 and is_input:
        return StridePattern.BROADCAST
    return StridePattern.TRANSPOSED if row_stride == dtype.itemsize else StridePattern.STRIDED


class PackWriter:
    """Writes pack(array, row_stride, column_stride, scratch, scratch_row_stride, row_count, column_count).

    It copies from the array to scratch memory if `is_input`, and in the other direction otherwise.
    """

    def __init__(
        self, target: Target, dtype: DType, working_type: Type, pattern: StridePattern, is_input: bool
    ) -> None:
        self.working_type = working_type
        self.storage_type = get_storage_type(dtype)
        self.itemsize = dtype.itemsize
        self.is_input = is_input
        self._decode = partial(decode, target, dtype=dtype, working_type=working_type)
        self._encode = partial(encode, target, dtype=dtype)
        self.lanes = target.vector_bytes * 8 // working_type.bits
        self.module = Module()
        self.fn = fn = self.module.add_function("pack", VOID, PTR, I64, I64, PTR, I64, I64, I64)
        self.array, self.row_stride, self.column_stride, self.scratch, self.scratch_stride = fn.args[:5]
        self.row_count, self.column_count = fn.args[5:]
        if pattern is StridePattern.DENSE:
            self.column_stride = fn.to_value(dtype.itemsize)
        if pattern is StridePattern.TRANSPOSED:
            self.row_stride = fn.to_value(dtype.itemsize)

        # Each of these returns from the generated function if it applies to the tile's shape.
        self._try_full_vectors(pattern)
        if pattern is StridePattern.DENSE and target.has_feature("avx512vl"):  # elsewhere a masked store is slow
            self._try_masked_rows()
        self._copy_scalars()

    def _try_full_vectors(self, pattern: StridePattern) -> None:
        """Copy a tile of at least one block. The last block overlaps the previous one, so there is no partial block."""
        fn = self.fn
        block_rows = 128 // self.working_type.bits if pattern is StridePattern.TRANSPOSED else 1
        with fn.emit_if((self.row_count >= block_rows) & (self.column_count >= self.lanes)):
            if pattern is StridePattern.TRANSPOSED:
                for start in fn.emit_for(0, self.column_count, self.lanes):
                    column = start.min(self.column_count - self.lanes)
                    for row in fn.emit_for(0, self.row_count - block_rows, block_rows):
                        self._transpose_block(row, column, block_rows)
                    self._transpose_block(self.row_count - block_rows, column, block_rows)
            else:
                if pattern is StridePattern.STRIDED and self.is_input:
                    with fn.emit_if(self.column_stride == 2 * self.itemsize):  # a gated unit's interleaved inputs
                        self._copy_rows(StridePattern.INTERLEAVED)
                        fn.emit_return()
                self._copy_rows(pattern)
            fn.emit_return()

    def _try_masked_rows(self) -> None:
        """Copy rows that fit in one vector."""
        fn = self.fn
        for lanes in (4, self.lanes):
            with fn.emit_if((self.column_count > 1) & (self.column_count <= lanes)):
                mask = fn.to_value(range(lanes), I64.with_lanes(lanes)) < self.column_count.broadcast(lanes)
                for row in fn.emit_for(0, self.row_count):
                    self._copy_masked_row(row, mask)
                fn.emit_return()

    def _copy_scalars(self) -> None:
        """Copy one element at a time, with the longer side in the inner loop."""
        fn = self.fn
        with fn.emit_if(self.row_count > self.column_count):
            for column in fn.emit_for(0, self.column_count):
                for row in fn.emit_for(0, self.row_count):
                    self._copy_elements(row, column, 0, StridePattern.DENSE)
            fn.emit_return()
        for row in fn.emit_for(0, self.row_count):
            for column in fn.emit_for(0, self.column_count):
                self._copy_elements(row, column, 0, StridePattern.DENSE)

    def _get_array_address(self, row: Value, column: Value) -> Value:
        return self.array + row * self.row_stride + column * self.column_stride

    def _get_scratch_address(self, row: Value, column: Value) -> Value:
        return self.scratch + (row * self.scratch_stride + column * (self.working_type.bits // 8))

    def _copy_rows(self, pattern: StridePattern) -> None:
        fn = self.fn
        lanes = self.lanes
        is_unrolled = pattern is StridePattern.DENSE
        unrolled_end = self.column_count & -(UNROLL_FACTOR * lanes) if is_unrolled else fn.to_value(0)
        for row in fn.emit_for(0, self.row_count):
            if is_unrolled:
                for column in fn.emit_for(0, unrolled_end, UNROLL_FACTOR * lanes):
                    for i in range(UNROLL_FACTOR):
                        self._copy_elements(row, column + i * lanes, lanes, pattern)
            for column in fn.emit_for(unrolled_end, self.column_count - lanes, lanes):
                self._copy_elements(row, column, lanes, pattern)
            self._copy_elements(row, self.column_count - lanes, lanes, pattern)

    def _copy_elements(self, row: Value, column: Value, lanes: int, pattern: StridePattern) -> None:
        """Copy one vector, or one scalar if `lanes` is 0."""
        array_address = self._get_array_address(row, column)
        scratch_address = self._get_scratch_address(row, column)
        if self.is_input:
            scratch_address.store(self._decode(self._load_bits(array_address, lanes, pattern)))
        elif pattern is StridePattern.STRIDED:
            lane_addresses = self._get_lane_addresses(array_address, lanes)
            bits = self._encode(scratch_address.load(self.working_type.with_lanes(lanes)))
            for lane, address in enumerate(lane_addresses):
                address.store(bits.extract_lane(lane))
        else:
            array_address.store(self._encode(scratch_address.load(self.working_type.with_lanes(lanes))))

    def _get_lane_addresses(self, start: Value, lanes: int) -> list[Value]:
        return [start + self.column_stride * lane for lane in range(lanes)]

    def _load_bits(self, start: Value, lanes: int, pattern: StridePattern) -> Value:
        vector_type = self.storage_type.with_lanes(lanes)
        match pattern:
            case StridePattern.BROADCAST:
                return start.load(self.storage_type).broadcast(lanes)
            case StridePattern.INTERLEAVED:  # the two loads overlap, so that the second ends at the last element
                first, second = (start + offset * self.itemsize for offset in (0, lanes - 1))
                indices = [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)]
                return first.load(vector_type).shuffle(indices, second.load(vector_type))
            case StridePattern.STRIDED:
                bits = self.fn.to_value(0, vector_type)
                for lane, address in enumerate(self._get_lane_addresses(start, lanes)):
                    bits = bits.insert_lane(lane, address.load(self.storage_type))
                return bits
            case _:
                return start.load(vector_type)

    def _copy_masked_row(self, row: Value, mask: Value) -> None:
        first_column = self.fn.to_value(0)
        array_address = self._get_array_address(row, first_column)
        scratch_address = self._get_scratch_address(row, first_column)
        if self.is_input:
            bits = array_address.load(self.storage_type.with_lanes(mask.type.lanes), mask)
            scratch_address.store(self._decode(bits), mask)
        else:
            floats = scratch_address.load(self.working_type.with_lanes(mask.type.lanes), mask)
            array_address.store(self._encode(floats), mask)

    def _transpose_block(self, row: Value, column: Value, block_rows: int) -> None:
        """Copy a block of `block_rows` rows by one vector.

        Each column of the block is contiguous in the array. Before the transposition, vector i is the concatenation of
        the columns i, i + block_rows, and so on.
        """
        array_address = self._get_array_address(row, column)
        scratch_address = self._get_scratch_address(row, column)
        column_groups = [
            [array_address + self.column_stride * j for j in range(i, self.lanes, block_rows)]
            for i in range(block_rows)
        ]
        scratch_rows = [scratch_address + self.scratch_stride * i for i in range(block_rows)]
        if self.is_input:
            column_type = self.storage_type.with_lanes(block_rows)
            vectors = [
                self._decode(_concatenate([address.load(column_type) for address in group])) for group in column_groups
            ]
            for address, vector in zip(scratch_rows, _transpose_squares(vectors), strict=True):
                address.store(vector)
        else:
            vector_type = self.working_type.with_lanes(self.lanes)
            vectors = _transpose_squares([address.load(vector_type) for address in scratch_rows])
            for group, vector in zip(column_groups, vectors, strict=True):
                bits = self._encode(vector)
                for i, address in enumerate(group):
                    address.store(bits.shuffle(range(i * block_rows, (i + 1) * block_rows)))


def _concatenate(vectors: list[Value]) -> Value:
    while len(vectors) > 1:
        vectors = [x.shuffle(range(2 * x.type.lanes), y) for x, y in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _transpose_squares(vectors: list[Value]) -> list[Value]:
    """Transpose the square that each 128-bit segment of `vectors` forms, by repeated interleaving."""
    side = len(vectors)
    lanes = vectors[0].type.lanes
    low_indices = [segment + i // 2 + lanes * (i % 2) for segment in range(0, lanes, side) for i in range(side)]
    high_indices = [index + side // 2 for index in low_indices]
    for _ in range(side.bit_length() - 1):
        vectors = [
            vectors[i].shuffle(indices, vectors[i + side // 2])
            for i in range(side // 2)
            for indices in (low_indices, high_indices)
        ]
    return vectors
