"""Native code that executes a `TilePlan`: it locates each tile, packs operands as needed, and calls the kernel."""

from nonlin.backends.cpu.codegen.llvm_ir import BOOL, CACHE_LINE, I64, PTR, VOID, WORD, Module, Value
from nonlin.backends.cpu.codegen.structs import Cursor, JobView, OperandAccess, StructView, TileLoop, TilePlan

# A band's rows are summed sequentially, so it must be short for accuracy. A single tile may have more rows.
MAX_BAND_ROWS = 32
MIN_BAND_COUNT = 8  # leaves work for several threads, if there are that many tiles
_COLUMN_LOOP = 0
_ROW_LOOP = 1


def define_driver(module: Module) -> None:
    _define_apply_plan(module)
    _RunBandsWriter(module)
    _define_scratch_allocator(module)
    _define_execute_job(module)
    _define_execute_job_from_python(module)


def _ceil_div(dividend: Value, divisor: Value) -> Value:
    """Divide and round up. A branch skips the division if the result is 0 or 1, as it always is in a small call."""
    quotient = dividend.fn.create_variable(dividend.min(1))
    with dividend.fn.emit_unlikely_if(dividend > divisor):
        quotient.set((dividend + divisor - 1) // divisor)
    return quotient.get()


def _get_loop(plan: StructView, index: Value | int) -> StructView:
    return StructView(TileLoop, plan.end, index)


def _define_apply_plan(module: Module) -> None:
    """Define apply_plan(job, plan). If the job's sizes are in the plan's range, it sizes the tiles and returns true."""
    fn = module.add_function("apply_plan", BOOL, PTR, PTR)
    job = JobView(fn.args[0])
    plan = StructView(TilePlan, fn.args[1])
    size = fn.create_variable(1)
    for level in fn.emit_for(0, plan.loop_count):
        loop = _get_loop(plan, level)
        length = fn.create_variable(1)
        axis_mask = fn.create_variable(loop.axis_mask)
        axis = fn.create_variable(0)
        with fn.emit_while(lambda: axis_mask.get() != 0):  # noqa: B023
            product = length.get()
            is_in_loop = (axis_mask.get() & 1) != 0
            length.set(product.multiply_saturating(is_in_loop.select(job.shape[axis.get()], 1)))
            axis_mask.set(axis_mask.get() >> 1)
            axis.set(axis.get() + 1)
        with fn.emit_if((length.get() < loop.min_length) | (length.get() > loop.max_length)):
            fn.emit_return(0)
        job.loop_lengths[level] = job.loop_tile_counts[level] = length.get()
        size.set(size.get().multiply_saturating(length.get()))
    with fn.emit_if((size.get() < plan.min_size) | (size.get() > plan.max_size)):
        fn.emit_return(0)
    _compute_tile_sizes(job, plan)
    fn.emit_return(1)


def _compute_tile_sizes(job: JobView, plan: StructView) -> None:
    fn = job.address.fn
    primary_is_rows = plan.primary_loop != _COLUMN_LOOP
    tile_count = fn.create_variable(1)
    primary = job.loop_lengths[plan.primary_loop].min(plan.max_primary).max(1)
    secondary = fn.create_variable(plan.max_secondary)
    with fn.emit_if(plan.max_secondary > plan.min_secondary):
        unclamped = plan.area // (primary * plan.secondary_multiple) * plan.secondary_multiple
        secondary.set(unclamped.max(plan.min_secondary).min(plan.max_secondary))
    tile_columns = primary_is_rows.select(secondary.get(), primary)
    tile_rows = primary_is_rows.select(primary, secondary.get())
    for index, tile_length in ((_COLUMN_LOOP, tile_columns), (_ROW_LOOP, tile_rows)):
        min_tile_count = _get_loop(plan, index).min_tile_count
        job.loop_tile_counts[index] = _ceil_div(job.loop_lengths[index], tile_length).max(min_tile_count)
    for level in fn.emit_for(0, plan.loop_count):
        tile_count.set(tile_count.get() * job.loop_tile_counts[level])
    # An odd number of cache lines, so that consecutive rows map to different cache sets.
    padded_stride = (((tile_columns * plan.itemsize + (CACHE_LINE - 1)) // CACHE_LINE) | 1) * CACHE_LINE
    job.set(
        plan=plan.address,
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        band_count=tile_count.get(),
        tiles_per_band=1,
        tile_count=tile_count.get(),
    )
    with fn.emit_if(plan.column_reduction_count != 0):
        tiles_per_band = (fn.to_value(MAX_BAND_ROWS) // tile_rows).min(tile_count.get() // MIN_BAND_COUNT).max(1)
        job.set(band_count=_ceil_div(tile_count.get(), tiles_per_band), tiles_per_band=tiles_per_band)
    job.set(packed_stride=(plan.is_flat != 0).select(tile_columns * plan.itemsize, padded_stride))


class _RunBandsWriter:
    """Writes run_bands(job, start, stop, scratch), which runs the tiles of the bands in range(start, stop)."""

    def __init__(self, module: Module) -> None:
        self.fn = fn = module.add_function("run_bands", VOID, PTR, I64, I64, PTR)
        job_address, start_band, stop_band, self.scratch = fn.args
        self.job = job = JobView(job_address)
        self.plan = plan = job.load_plan()
        start_tile = start_band * job.tiles_per_band
        stop_tile = (stop_band * job.tiles_per_band).min(job.tile_count)
        self.operand_count = plan.operand_count
        self.input_count = plan.input_count
        self.loop_count = plan.loop_count
        self.tile_rows = job.tile_rows
        self.tile_columns = job.tile_columns
        self.accesses = _get_loop(plan, self.loop_count).address
        self.cursors = fn.allocate_stack(I64, self.operand_count * len(Cursor._fields))
        self.loop_indices = fn.allocate_stack(I64, self.loop_count)
        self.steps = fn.allocate_stack(I64, self.operand_count * (self.loop_count + 1))
        self.active_loop_count = (job.tile_count > 1).select(self.loop_count, 0)  # a single tile needs no steps
        for i in fn.emit_for(0, self.operand_count):
            self._initialize_operand(i)
        self._initialize_loop_indices(start_tile)
        self.first_column_reduction = self.operand_count - plan.column_reduction_count
        for tile in fn.emit_for(start_tile, stop_tile):
            self._run_tile(tile)
            self._increment_loop_indices()

    def _get_access(self, index: Value) -> StructView:
        return StructView(OperandAccess, self.accesses, index)

    def _get_cursor(self, index: Value) -> StructView:
        return StructView(Cursor, self.cursors, index)

    def _get_steps(self, index: Value) -> Value:
        """Return an operand's array of the bytes between tiles in each loop, followed by its prefetch distance."""
        return self.steps + index * (self.loop_count + 1) * WORD

    def _initialize_operand(self, index: Value) -> None:
        access = self._get_access(index)
        strides = self.job.get_strides(index)
        steps = self._get_steps(index)
        steps[self.loop_count] = access.prefetch_bytes
        for i in self.fn.emit_for(0, self.active_loop_count):
            level = self.loop_count - 1 - i  # from the outside in, so that prefetching follows the innermost loop
            loop = _get_loop(self.plan, level)
            length = (level == _COLUMN_LOOP).select(self.tile_columns, (level == _ROW_LOOP).select(self.tile_rows, 1))
            step = strides[loop.stride_axis] * length + strides[loop.partial_axis]
            steps[level] = step
            prefetches_next_tile = (access.prefetch_tiles != 0) & (self.job.loop_tile_counts[level] > 1)
            steps[self.loop_count] = prefetches_next_tile.select(step, steps[self.loop_count])
        column_stride = strides[_get_loop(self.plan, _COLUMN_LOOP).stride_axis]
        row_stride = strides[_get_loop(self.plan, _ROW_LOOP).stride_axis]
        cursor = self._get_cursor(index)
        cursor.set(last_packed_start=0, array_row_stride=row_stride, array_column_stride=column_stride)
        cursor.set(
            prefetch_row_stride=row_stride * access.prefetch_row_factor,
            prefetch_column_stride=column_stride * access.prefetch_column_factor,
        )

    def _initialize_loop_indices(self, tile: Value) -> None:
        quotient = self.fn.create_variable(tile)
        for level in self.fn.emit_for(0, self.loop_count):
            self.loop_indices[level] = 0
            with self.fn.emit_if(quotient.get() != 0):
                self.loop_indices[level] = quotient.get() % self.job.loop_tile_counts[level]
                quotient.set(quotient.get() // self.job.loop_tile_counts[level])

    def _increment_loop_indices(self) -> None:
        carry = self.fn.create_variable(1)
        for level in self.fn.emit_for(0, self.active_loop_count):
            index = self.loop_indices[level] + carry.get()
            wraps = index == self.job.loop_tile_counts[level]
            self.loop_indices[level] = wraps.select(0, index)
            carry.set(wraps.select(1, 0))

    def _run_tile(self, tile: Value) -> None:
        fn = self.fn
        first_row = self.loop_indices[_ROW_LOOP] * self.tile_rows
        first_column = self.loop_indices[_COLUMN_LOOP] * self.tile_columns
        row_count = (self.job.loop_lengths[_ROW_LOOP] - first_row).min(self.tile_rows)
        column_count = (self.job.loop_lengths[_COLUMN_LOOP] - first_column).min(self.tile_columns)
        for i in fn.emit_for(self.first_column_reduction, self.operand_count):
            self._prepare_partial_sums(i, tile)
        for i in fn.emit_for(0, self.first_column_reduction):
            self._prepare_operand(i, row_count, column_count)
        is_flat = self.plan.is_flat != 0
        shape = is_flat.select(1, row_count), is_flat.select(row_count * column_count, column_count)
        kernel = self.plan.load_pointer("kernel")
        fn.call(VOID, kernel, self.cursors, *shape, first_row, first_column, self.scratch, self.job.address)
        for i in fn.emit_for(self.input_count, self.first_column_reduction):
            with fn.emit_if(self._get_access(i).pack != 0):
                self._copy_tile(self._get_access(i), self._get_cursor(i), row_count, column_count)

    def _prepare_partial_sums(self, index: Value, tile: Value) -> None:
        """Point a column reduction's cursor at the band's row of partial sums, and clear that in the first tile."""
        job = self.job
        partial_sums = job.load_pointer("partial_sums")
        row = tile // job.tiles_per_band * self.plan.column_reduction_count + index - self.first_column_reduction
        start = partial_sums + row * job.packed_stride
        self._get_cursor(index).set(start=start, stride=0)
        is_first_in_band = tile % job.tiles_per_band == 0
        for offset in self.fn.emit_for(0, is_first_in_band.select(job.packed_stride, 0), CACHE_LINE):
            (start + offset).store(self.fn.to_value(0, I64.with_lanes(CACHE_LINE // WORD)))

    def _prepare_operand(self, index: Value, row_count: Value, column_count: Value) -> None:
        """Point an operand's cursor at the current tile, and pack the tile if it is an input that needs it."""
        fn = self.fn
        access = self._get_access(index)
        cursor = self._get_cursor(index)
        steps = self._get_steps(index)
        start = fn.create_variable(self.job.get_address_slot(index).load(I64))
        is_packed = access.pack != 0
        size = row_count * self.tile_columns + column_count
        for level in fn.emit_for(0, self.active_loop_count):
            start.set(start.get() + self.loop_indices[level] * steps[level])
        cursor.set(array_start=start.get(), prefetch_start=start.get() + steps[self.loop_count])
        cursor.set(start=is_packed.select(self.scratch + access.scratch_offset, cursor.load_pointer("array_start")))
        cursor.set(stride=is_packed.select(self.job.packed_stride * access.spans_rows, cursor.array_row_stride))
        is_packed_input = is_packed & (index < self.input_count)
        # The copy of a broadcast operand is often still valid from the previous tile.
        is_stale = (cursor.last_packed_start != cursor.array_start) | (cursor.last_packed_size != size)
        with fn.emit_if(is_packed_input & is_stale):
            self._copy_tile(access, cursor, row_count, column_count)
            cursor.set(last_packed_start=cursor.array_start, last_packed_size=size)

    def _copy_tile(self, access: StructView, cursor: StructView, row_count: Value, column_count: Value) -> None:
        """Pack or unpack an operand. A row buffer is copied as a single row, even if it runs down the tile."""
        spans_rows = access.spans_rows != 0
        is_row_buffer = access.is_row_buffer != 0
        height = is_row_buffer.select(1, spans_rows.select(row_count, row_count.min(1)))  # 0 for an empty array
        width = (access.spans_columns != 0).select(column_count, (is_row_buffer & spans_rows).select(row_count, 1))
        row_stride = cursor.array_row_stride
        column_stride = (is_row_buffer & spans_rows).select(cursor.array_row_stride, cursor.array_column_stride)
        copy = self.scratch + access.scratch_offset
        copy_stride = self.job.packed_stride
        pack = access.load_pointer("pack")
        array = cursor.load_pointer("array_start")
        self.fn.call(VOID, pack, array, row_stride, column_stride, copy, copy_stride, height, width)


def _define_scratch_allocator(module: Module) -> None:
    """Define allocate_scratch(size), which returns memory that is aligned to a cache line or null, and free_scratch."""
    fn = module.add_function("allocate_scratch", PTR, I64)
    allocation = fn.call(PTR, "PyMem_RawMalloc", fn.args[0] + CACHE_LINE)
    with fn.emit_if(allocation == 0):
        fn.emit_return(0)
    scratch = ((allocation.as_word() + CACHE_LINE) & -CACHE_LINE).cast("inttoptr", PTR)
    (scratch + -WORD).store(allocation)
    fn.emit_return(scratch)

    fn = module.add_function("free_scratch", VOID, PTR)
    (scratch,) = fn.args
    with fn.emit_if(scratch != 0):
        fn.call(VOID, "PyMem_RawFree", scratch.load_pointer(-1))


def _finish_column_reductions(job: JobView, count: Value) -> None:
    """Sum the bands' partial sums for each of the last `count` outputs, and unpack the result into the output."""
    fn = count.fn
    plan = job.load_plan()
    column_count = job.loop_lengths[_COLUMN_LOOP]
    for i in fn.emit_for(0, count):
        index = plan.operand_count - count + i
        sums = job.load_pointer("partial_sums") + i * job.packed_stride
        fn.call(VOID, plan.load_pointer("sum_partials"), sums, job.band_count, count * job.packed_stride, column_count)
        accesses = StructView(TileLoop, plan.end, plan.loop_count).address  # they follow the last loop
        unpack = StructView(OperandAccess, accesses, index).load_pointer("pack")
        output = job.get_address_slot(index).load(PTR)
        column_stride = job.get_strides(index)[_get_loop(plan, _COLUMN_LOOP).stride_axis]
        fn.call(VOID, unpack, output, 0, column_stride, sums, 0, 1, column_count)


def _define_execute_job(module: Module) -> None:
    """Define execute_job(job), which needs no GIL. It returns false if a thread could not allocate scratch memory."""
    fn = module.add_function("execute_job", BOOL, PTR)
    job = JobView(fn.args[0])
    plan = job.load_plan()
    scratch = fn.create_variable(0, PTR)
    with fn.emit_if(plan.scratch_bytes > 0):
        scratch.set(fn.call(PTR, "allocate_scratch", plan.scratch_bytes))
    job.set(partial_sums=0)
    with fn.emit_if(plan.column_reduction_count != 0):
        byte_count = job.band_count * plan.column_reduction_count * job.packed_stride
        job.set(partial_sums=fn.call(PTR, "allocate_scratch", byte_count))
    has_scratch = (plan.scratch_bytes == 0) | (scratch.get() != 0)
    has_partial_sums = (plan.column_reduction_count == 0) | (job.partial_sums != 0)
    succeeded = fn.create_variable(has_scratch & has_partial_sums)
    with fn.emit_if(succeeded.get()):
        with fn.emit_if(plan.parallel_for == 0):
            fn.call(VOID, "run_bands", job.address, 0, job.band_count, scratch.get())
        with fn.emit_if(plan.parallel_for != 0):
            row_count = job.tile_rows.min(job.loop_lengths[_ROW_LOOP]).max(1)
            column_count = job.tile_columns.min(job.loop_lengths[_COLUMN_LOOP]).max(1)
            band_elements = row_count * column_count * job.tiles_per_band
            job.set(chunk_size=(plan.min_chunk_elements + band_elements - 1) // band_elements)
            succeeded.set(fn.call(BOOL, plan.load_pointer("parallel_for"), job.address, scratch.get()))
        _finish_column_reductions(job, succeeded.get().select(plan.column_reduction_count, 0))
    fn.call(VOID, "free_scratch", scratch.get())
    fn.call(VOID, "free_scratch", job.load_pointer("partial_sums"))
    fn.emit_return(succeeded.get())


def _define_execute_job_from_python(module: Module) -> None:
    """Define `execute_job` for a caller with the GIL: it releases that for a large job, and raises MemoryError."""
    fn = module.add_function("execute_job_from_python", BOOL, PTR)
    (job,) = fn.args
    releases_gil = JobView(job).load_plan().min_chunk_elements != 0
    thread_state = fn.create_variable(0, PTR)
    with fn.emit_if(releases_gil):
        thread_state.set(fn.call(PTR, "PyEval_SaveThread"))
    succeeded = fn.call(BOOL, "execute_job", job)
    with fn.emit_if(releases_gil):
        fn.call(VOID, "PyEval_RestoreThread", thread_state.get())
    with fn.emit_if(~succeeded):
        fn.call(PTR, "PyErr_NoMemory")
    fn.emit_return(succeeded)
