"""The two ways to vectorize a pass over a tile: with the lanes of a vector along one row, or across several rows."""

from functools import partial

from nonlin.backends.cpu.codegen.arithmetic import ValueMap
from nonlin.backends.cpu.codegen.kernels import (
    MAX_SHORT_PASS_OPERATIONS,
    Accumulators,
    KernelWriter,
    VectorLocation,
    get_compensation_key,
)
from nonlin.backends.cpu.codegen.llvm_ir import PAGE, Value
from nonlin.ir.opcodes import Op
from nonlin.kernels.row_passes import MAX_MEMORY_BOUND_COST, RowPass

SUM_BLOCK_STEPS = 16  # the number of steps that a lane sums without compensation
DEFAULT_INTERLEAVE = 4  # vectors per step
ALIASED_BLOCK_ROWS = 8  # rows that are a multiple of PAGE apart share their cache sets, so only a few fit at once
MIN_ALIGNED_ROW_LENGTH = 512  # in a shorter row, it does not pay to align the stores


def _choose_interleave(row_pass: RowPass, max_short_operations: int = MAX_SHORT_PASS_OPERATIONS) -> int:
    """Return the number of vectors per step. Out-of-order execution overlaps the steps of a short pass only."""
    operation_count = row_pass.operation_count
    if max_short_operations < operation_count <= 128 and not row_pass.reductions:
        return 6
    if operation_count > MAX_SHORT_PASS_OPERATIONS / 2 and len(row_pass.reductions) > 4:
        return 2  # the accumulators leave few registers
    if operation_count <= 256:
        return DEFAULT_INTERLEAVE
    return 2 if operation_count <= 512 else 1


class AlongRowWriter(KernelWriter):
    """A row of the program is a row of the tile. Programs without reductions use this schedule too."""

    @property
    def row_count(self) -> Value:
        return self.tile_rows

    def emit_tile_loops(self, row_pass: RowPass) -> None:
        for row in self.fn.emit_for(0, self.tile_rows):
            offset = row * self.itemsize
            values = self.load_row_values(row_pass, partial(self._load_from_row_buffer, offset))
            accumulators = self._emit_row(row_pass, row, values)
            for variable in row_pass.reductions:
                if variable in accumulators:
                    result = accumulators[variable].reduce_lanes()
                else:  # a sum of ones
                    result = self.tile_columns.cast("sitofp", self.scalar_type)
                (self.row_buffers[variable] + offset).store(result)

    def _load_from_row_buffer(self, offset: Value, buffer: Value) -> Value:
        return (buffer + offset).load(self.scalar_type).broadcast(self.lanes)

    def _compute_locations(self, row: Value, column: Value, vector_count: int) -> list[VectorLocation]:
        first_position = self.to_float_vector(self.first_column + column)
        locations = []
        for offset in range(0, vector_count * self.lanes, self.lanes):
            lane_offsets = self.fn.to_value(range(offset, offset + self.lanes), self.vector_type)
            locations.append(VectorLocation(row, column + offset, first_position + lane_offsets))
        return locations

    def _count_peeled_elements(self, row_pass: RowPass, row_start: VectorLocation) -> Value:
        """Return the number of elements to process first, so that the stores to the first output are aligned."""
        output = self.operands[min(row_pass.stores)]
        address_in_elements = self.get_address(output, row_start).as_word() // self.get_itemsize(output)
        distance_to_alignment = (~address_in_elements + 1) & (self.lanes - 1)
        if self.variant.uses_nontemporal_stores:
            return distance_to_alignment
        return (self.tile_columns >= MIN_ALIGNED_ROW_LENGTH).select(distance_to_alignment, 0)

    def _emit_row(self, row_pass: RowPass, row: Value, values: ValueMap) -> Accumulators:
        """Emit the loops over one row, and return the accumulators of all reductions except sums of ones."""
        fn = self.fn
        length = self.tile_columns
        # A single input is usually one long row, for which AVX-512 has enough registers to interleave more vectors.
        has_spare_registers = self.target.vector_bytes == 64 and len(self.tiles) == len(self.schedule.passes) == 1
        interleave = _choose_interleave(
            row_pass, MAX_MEMORY_BOUND_COST if has_spare_registers else MAX_SHORT_PASS_OPERATIONS
        )
        step_length = interleave * self.lanes
        accumulators = self.create_accumulators(row_pass)
        for variable, (op, term) in row_pass.reductions.items():
            if op == Op.ROW_SUM and term.equals(1):
                del accumulators[variable]
        has_sums = any(accumulator.is_sum for accumulator in accumulators.values())
        column = fn.create_variable(0)
        peel_count = fn.create_variable(0)
        if not row_pass.reductions:  # the order of a sum must not depend on addresses
            (row_start,) = self._compute_locations(row, column.get(), 1)
            peel_count.set(self._count_peeled_elements(row_pass, row_start))

        def process_vectors(vector_count: int, lane_count: Value | None = None) -> None:
            locations = self._compute_locations(row, column.get(), vector_count)
            self.emit_step(row_pass, locations, [values] * vector_count, [accumulators], lane_count)
            column.set(column.get() + (vector_count * self.lanes if lane_count is None else lane_count))

        # One masked step handles both the peeled elements and the tail. The other loops wait until `peel_count` is 0.
        with fn.emit_while(lambda: column.get() < length):
            last_step = (peel_count.get() == 0).select(length - step_length, -1)
            with fn.emit_while(lambda: column.get() <= last_step):
                block_end = last_step.min(column.get() + (SUM_BLOCK_STEPS - 1) * step_length) if has_sums else last_step
                with fn.emit_while(lambda: column.get() <= block_end):
                    process_vectors(interleave)
                if has_sums:
                    with fn.emit_if(column.get() <= last_step):
                        for accumulator in accumulators.values():
                            accumulator.finish_block()
            if row_pass.operation_count <= MAX_SHORT_PASS_OPERATIONS:  # masking is a large part of a short pass's cost
                with fn.emit_while(lambda: (peel_count.get() == 0) & (column.get() + self.lanes <= length)):
                    process_vectors(1)
            lane_count = (peel_count.get() == 0).select(self.lanes, peel_count.get()).min(length - column.get())
            with fn.emit_if(lane_count > 0):
                process_vectors(1, lane_count)
                peel_count.set(0)
        return accumulators


class AcrossRowsWriter(KernelWriter):
    """A row of the program is a column of the tile: for short rows, and for an axis other than the last.

    It processes a block of the tile's rows at a time, which reads memory almost sequentially at any tile height.
    """

    @property
    def row_count(self) -> Value:
        return self.tile_columns

    def emit_tile_loops(self, row_pass: RowPass) -> None:
        fn = self.fn
        step_length = _choose_interleave(row_pass) * self.lanes
        interleaved_end = self.tile_columns - self.tile_columns % step_length
        row_stride = next((tile.row_stride for tile in self.tiles.values()), fn.to_value(1))
        fits_one_block = self.tile_rows < SUM_BLOCK_STEPS + SUM_BLOCK_STEPS // 2
        block_rows = fits_one_block.select(2 * SUM_BLOCK_STEPS, SUM_BLOCK_STEPS)
        block_rows = (row_stride % PAGE == 0).select(ALIASED_BLOCK_ROWS, block_rows)
        for first_row in fn.emit_for(0, self.tile_rows.max(1), block_rows):
            for column in fn.emit_for(0, interleaved_end, step_length):
                columns = [column + offset for offset in range(0, step_length, self.lanes)]
                self._emit_block(row_pass, first_row, block_rows, columns, None)
            for column in fn.emit_for(interleaved_end, self.tile_columns, self.lanes):
                lane_count = (self.tile_columns - column).min(self.lanes)
                self._emit_block(row_pass, first_row, block_rows, [column], lane_count)

    def _load_from_row_buffer(self, offset: Value, buffer: Value) -> Value:
        return (buffer + offset).load(self.vector_type)

    def _emit_block(
        self, row_pass: RowPass, first_row: Value, block_rows: Value, columns: list[Value], lane_count: Value | None
    ) -> None:
        """Emit the loop over one block of rows, for the vectors that start at `columns`."""
        fn = self.fn
        offsets = [column * self.itemsize for column in columns]
        accumulator_sets = [self.create_accumulators(row_pass) for _ in columns]
        row_values = [self.load_row_values(row_pass, partial(self._load_from_row_buffer, offset)) for offset in offsets]
        for row in fn.emit_for(first_row, self.tile_rows.min(first_row + block_rows)):
            position = self.to_float_vector(self.first_row + row)
            locations = [VectorLocation(row, column, position) for column in columns]
            self.emit_step(row_pass, locations, row_values, accumulator_sets, lane_count)

        # Between blocks, the total and the compensation of a reduction are kept in row buffers.
        states = [
            (accumulator, self.row_buffers[x] + offset, self.row_buffers[get_compensation_key(x)] + offset)
            for accumulators, offset in zip(accumulator_sets, offsets, strict=True)
            for x, accumulator in accumulators.items()
        ]
        with fn.emit_if(first_row == 0):
            for accumulator, total_address, _ in states:
                total_address.store(accumulator.block.get())
        with fn.emit_if(first_row > 0):
            for accumulator, total_address, compensation_address in states:
                total = total_address.load(self.vector_type)
                has_compensation = first_row > block_rows  # the first block stores none
                compensation = has_compensation.select(compensation_address.load(self.vector_type), 0)
                accumulator.merge_previous(total, compensation)
                is_last_block = first_row + block_rows >= self.tile_rows
                total_address.store(is_last_block.select(accumulator.compute_result(), accumulator.total.get()))
                compensation_address.store(accumulator.compensation.get())
