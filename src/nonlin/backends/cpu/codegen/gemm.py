"""The kernel for one tile of a matrix product: strips of `a` times packed panels of `b`, accumulated in registers."""

from nonlin.backends.cpu.codegen.llvm_ir import I32, I64, VOID, Module, Type, Value, Variable
from nonlin.backends.cpu.codegen.structs import Cursor, JobView, StructView, add_kernel_function
from nonlin.backends.cpu.codegen.target import Target

STRIP_ROWS = 6  # with a panel that is two vectors wide, the accumulators take 12 of AVX2's 16 registers
PANEL_DEPTH = 256  # the number of terms that are summed at a time, so that a panel stays in the L1 cache
_INDEX_BYTES = 4
_INDEX_LIST_BYTES = _INDEX_BYTES * (PANEL_DEPTH + 1)  # the number of a strip's nonzero columns, then their indices


def compute_scratch_bytes(target: Target, tile_rows: int) -> int:
    """Return the size of one panel plus an index list for each strip."""
    return PANEL_DEPTH * 2 * target.vector_bytes + tile_rows // STRIP_ROWS * _INDEX_LIST_BYTES


class GemmWriter:
    """Writes a kernel with the operands (a, b, out) and the axes (rows, depth, columns).

    The plan's `user_data` is the function that packs a panel of `b`. With `skip_zeros`, the kernel skips the columns
    of a strip of `a` that are all 0.
    """

    def __init__(self, target: Target, scalar_type: Type, skip_zeros: bool) -> None:
        self.scalar_type = scalar_type
        self.itemsize = scalar_type.bits // 8
        self.skip_zeros = skip_zeros
        self.vector_bytes = target.vector_bytes
        self.lanes = target.vector_bytes // self.itemsize
        self.vector_type = scalar_type.with_lanes(self.lanes)
        self.module = Module()
        self.fn = add_kernel_function(self.module)
        cursors, self.row_count, self.column_count, _, _, self.panel, job_address = self.fn.args
        self.job = job = JobView(job_address)
        self.a, self.b, self.out = (StructView(Cursor, cursors, i).load_pointer("start") for i in range(3))
        self.a_row_stride = job.get_strides(0)[0]
        self.a_column_stride = job.get_strides(0)[1]
        self.b_row_stride = job.get_strides(1)[1]
        self.b_column_stride = job.get_strides(1)[2]
        self.depth = job.shape[1]
        self.out_row_stride = job.get_strides(2)[0]
        self.index_lists = self.panel + PANEL_DEPTH * 2 * self.vector_bytes
        # Each strip prefetches this many rows of the next panel.
        self.prefetches_per_strip = self.depth.min(PANEL_DEPTH) * STRIP_ROWS // self.row_count + 1
        for first_term in self.fn.emit_for(0, self.depth, PANEL_DEPTH):
            self.first_term = first_term
            self.term_count = (self.depth - first_term).min(PANEL_DEPTH)
            self._multiply_panels()

    def _multiply_panels(self) -> None:
        """Add the `term_count` terms from `first_term` to the whole tile of `out`."""
        fn = self.fn
        if self.skip_zeros:
            for row in fn.emit_for(0, self.row_count, STRIP_ROWS):
                self._list_nonzero_columns(row)
        for column in fn.emit_for(0, self.column_count, 2 * self.lanes):
            panel_width = (self.column_count - column).min(2 * self.lanes)
            self._pack_panel(self.job.load_plan().load_pointer("user_data"), column, panel_width)
            for vector_count, condition in ((2, panel_width > self.lanes), (1, panel_width <= self.lanes)):
                with fn.emit_if(condition):
                    for row in fn.emit_for(0, self.row_count, STRIP_ROWS):
                        self._prefetch(row, column + panel_width)
                        sums = self._multiply_strip(row, vector_count)
                        self._store_sums(sums, row, column, panel_width)

    def _get_b_address(self, row: Value, column: Value) -> Value:
        return self.b + (row * self.b_row_stride + column * self.b_column_stride)

    def _get_out_address(self, row: Value, column: Value) -> Value:
        return self.out + (row * self.out_row_stride + column * self.itemsize)

    def _get_strip_addresses(self, row: Value) -> list[Value]:
        """Return the address of the first term in each row. A strip that overhangs the tile repeats the last row."""
        start = self.a + self.first_term * self.a_column_stride
        return [start + (row + i).min(self.row_count - 1) * self.a_row_stride for i in range(STRIP_ROWS)]

    def _get_index_list(self, row: Value) -> Value:
        return self.index_lists + row // STRIP_ROWS * _INDEX_LIST_BYTES

    def _pack_panel(self, pack: Value, column: Value, panel_width: Value) -> None:
        fn = self.fn
        stride = 2 * self.vector_bytes
        with fn.emit_if(panel_width % self.lanes != 0):  # clear the unused lanes: subnormal numbers would be slow
            for offset in fn.emit_for(panel_width // self.lanes * self.vector_bytes, self.term_count * stride, stride):
                (self.panel + offset).store(fn.to_value(0, self.vector_type))
        source = self._get_b_address(self.first_term, column)
        fn.call(
            VOID,
            pack,
            source,
            self.b_row_stride,
            self.b_column_stride,
            self.panel,
            stride,
            self.term_count,
            panel_width,
        )

    def _prefetch(self, row: Value, panel_end: Value) -> None:
        """Prefetch part of the next panel, and this strip's part of `out`: either may be in another core's cache."""
        is_last_panel = panel_end == self.column_count
        next_first_term = is_last_panel.select(self.first_term + PANEL_DEPTH, self.first_term)
        start = next_first_term + row // STRIP_ROWS * self.prefetches_per_strip
        last_column = (is_last_panel.select(0, panel_end) + 2 * self.lanes).min(self.column_count) - 1
        for term in self.fn.emit_for(start, (start + self.prefetches_per_strip).min(self.depth)):
            self._get_b_address(term, last_column).prefetch()
        for i in range(STRIP_ROWS):
            self._get_out_address((row + i).min(self.row_count - 1), panel_end - 1).prefetch(for_write=True)

    def _list_nonzero_columns(self, row: Value) -> None:
        index_list = self._get_index_list(row)
        strip = self._get_strip_addresses(row)
        int_type = Type(f"i{self.scalar_type.bits}")
        count = self.fn.create_variable(0)
        for term in self.fn.emit_for(0, self.term_count):
            bits, *other_rows = ((start + term * self.a_column_stride).load(int_type) for start in strip)
            for row_bits in other_rows:
                bits |= row_bits
            # To avoid a branch, always store the index. The next one overwrites it if the column is 0.
            (index_list + (count.get() + 1) * _INDEX_BYTES).store(term.resize(I32))
            count.set(count.get() + (bits != 0).resize(I64))
        index_list.store(count.get().resize(I32))

    def _multiply_strip(self, row: Value, vector_count: int) -> list[list[Variable]]:
        """Return the product of a strip and the panel, as `vector_count` accumulators for each row."""
        fn = self.fn
        index_list = self._get_index_list(row)
        strip = self._get_strip_addresses(row)
        sums = [[fn.create_variable(0, self.vector_type) for _ in range(vector_count)] for _ in strip]
        term_count = index_list.load(I32).resize(I64) if self.skip_zeros else self.term_count
        for index in fn.emit_for(0, term_count):
            term = (index_list + (index + 1) * _INDEX_BYTES).load(I32).resize(I64) if self.skip_zeros else index
            b_vectors = [
                (self.panel + (term * 2 + i) * self.vector_bytes).load(self.vector_type) for i in range(vector_count)
            ]
            for start, row_sums in zip(strip, sums, strict=True):
                a_element = (start + term * self.a_column_stride).load(self.scalar_type).broadcast(self.lanes)
                for b_vector, total in zip(b_vectors, row_sums, strict=True):
                    total.set(a_element.call_intrinsic("fmuladd", b_vector, total.get()))
        return sums

    def _store_sums(self, sums: list[list[Variable]], row: Value, column: Value, panel_width: Value) -> None:
        fn = self.fn
        end = len(sums[0]) * self.lanes
        last_vector_columns = fn.to_value(range(end - self.lanes, end), I32.with_lanes(self.lanes))
        tail_mask = last_vector_columns < panel_width.resize(I32).broadcast(self.lanes)
        has_tail = panel_width % self.lanes != 0
        for condition, mask in ((~has_tail, None), (has_tail, tail_mask)):  # a masked store is slow on some processors
            with fn.emit_if(condition):
                for i, row_sums in enumerate(sums):
                    with fn.emit_if(row + i < self.row_count):
                        self._store_row(row_sums, self._get_out_address(row + i, column), mask)

    def _store_row(self, sums: list[Variable], start: Value, last_mask: Value | None) -> None:
        """Store `sums` at `start`, added to the sums of earlier panels. `last_mask` applies to the last vector."""
        addresses = [start + i * self.vector_bytes for i in range(len(sums))]
        masks = [*[None] * (len(sums) - 1), last_mask]
        with self.fn.emit_if(self.first_term != 0):
            for total, address, mask in zip(sums, addresses, masks, strict=True):
                total.set(total.get() + address.load(self.vector_type, mask))
        for total, address, mask in zip(sums, addresses, masks, strict=True):
            address.store(total.get(), mask)
