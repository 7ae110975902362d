"""The generator of kernels, which run a program over one dense tile, pass by pass.

A value that is constant along a row is kept in a row buffer, which has one element per row. Such values are computed
between the passes, with one row in each lane. `schedules` has the two ways to vectorize a pass.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from nonlin.backends.cpu.codegen.arithmetic import Accumulator, ValueMap, emit_expressions, flush_subnormals
from nonlin.backends.cpu.codegen.conversion import decode, encode_vectors, get_storage_type
from nonlin.backends.cpu.codegen.llvm_ir import BOOL, CACHE_LINE, F32, F64, I64, PTR, VOID, Module, Type, Value
from nonlin.backends.cpu.codegen.structs import Cursor, JobView, StructView, add_kernel_function
from nonlin.backends.cpu.codegen.target import Target
from nonlin.ir.elementary import Precision
from nonlin.ir.graph import Expr, walk
from nonlin.ir.lowering import can_flush_subnormals
from nonlin.ir.opcodes import Op
from nonlin.ir.program import Program
from nonlin.ir.reduction_schedule import MAX_ITERATIONS, ReductionLoop
from nonlin.kernels.dtypes import DType
from nonlin.kernels.row_passes import RowPass, RowPassSchedule, Variability

MAX_SHORT_PASS_OPERATIONS = 50

type Accumulators = dict[Expr, Accumulator]  # by the variable of the reduction


def get_working_type(precision: Precision) -> Type:
    return F32 if precision.bits == 32 else F64


def get_compensation_key(variable: Expr) -> Hashable:
    """Return the key of the row buffer that holds the compensation term of a sum."""
    return "compensation", variable.detail


def list_row_buffer_keys(schedule: RowPassSchedule) -> list[Hashable]:
    """Return what needs a row buffer in scratch memory: loop variables, reductions, and the passes' per-row terms."""
    keys: list[Hashable] = []
    for row_pass in schedule.passes:
        if row_pass.loop:
            keys += row_pass.loop.start
        keys += row_pass.reductions
        keys += map(get_compensation_key, row_pass.reductions)
        keys += [expr for expr in schedule.select_by_level(Variability.ROW, row_pass.sources) if expr.op != Op.VAR]
    return list(dict.fromkeys(keys))


def _decode_condition(expr: Expr, value: Value) -> Value:
    """Return the value of `expr` from its form in memory, where a condition is a sign bit."""
    return value.as_bits() < 0 if expr.is_condition else value


class KernelVariant(NamedTuple):
    """How a kernel accesses its operands, which are identified by index."""

    uses_nontemporal_stores: bool = False  # for the first output
    half_operands: tuple[tuple[int, DType], ...] = ()  # 16-bit floats, which the kernel converts itself
    column_reductions: tuple[int, ...] = ()  # outputs with a single row, to which every row of the tile is added


class TilePointer(NamedTuple):
    """The tile of an operand or of a cached intermediate."""

    start: Value
    row_stride: Value
    dtype: DType | None = None  # None for the working dtype


class VectorLocation(NamedTuple):
    """Where a vector starts in the tile."""

    row: Value
    column: Value
    position: Value  # the value of `Op.POSITION` in each lane


class KernelWriter(ABC):
    """Writes the kernel for a program: see `add_kernel_function`.

    A uniform input is passed as a double, and a per-row operand as a row buffer. Scratch memory holds the other row
    buffers, followed by a tile for each slot of the cached intermediates.
    """

    def __init__(
        self, target: Target, program: Program, precision: Precision, schedule: RowPassSchedule, variant: KernelVariant
    ) -> None:
        self.target = target
        self.precision = precision
        self.schedule = schedule
        self.variant = variant
        self.itemsize = precision.bits // 8
        self.lanes = target.vector_bytes // self.itemsize
        self.scalar_type = get_working_type(precision)
        self.vector_type = self.scalar_type.with_lanes(self.lanes)
        self.input_indices = {x: i for i, x in enumerate(program.inputs) if x in schedule.used_inputs}
        self.module = Module()
        self.fn = fn = add_kernel_function(self.module)
        cursors, self.tile_rows, self.tile_columns, self.first_row, self.first_column, scratch, job = fn.args

        self._read_cursors(cursors, len(program.inputs) + len(program.outputs))
        self._assign_buffers(cursors, scratch, JobView(job))
        self._compute_uniform_values()
        with flush_subnormals(fn, target, can_flush_subnormals(program.outputs)):
            for row_pass in schedule.passes:
                if row_pass.loop:
                    self._emit_reduction_loop(row_pass, row_pass.loop)
                elif row_pass.rare_condition is None:
                    self._emit_pass(row_pass)
                else:
                    with fn.emit_unlikely_if(self._compute_row_buffers({}, row_pass.rare_condition)):
                        self._emit_pass(row_pass)
            self._compute_row_buffers(schedule.row_outputs)
        if variant.uses_nontemporal_stores:
            fn.emit(VOID, "fence seq_cst")
        if variant.column_reductions:
            self._define_sum_partials()

    @property
    @abstractmethod
    def row_count(self) -> Value:
        """The number of the program's rows in the tile."""

    @abstractmethod
    def emit_tile_loops(self, row_pass: RowPass) -> None:
        """Emit the loops of a pass, which read its per-row sources from row buffers and write its reductions there."""

    # The prologue.

    def _read_cursors(self, address: Value, operand_count: int) -> None:
        half_dtypes = dict(self.variant.half_operands)
        cursors = [StructView(Cursor, address, i) for i in range(operand_count)]
        self.operands = [
            TilePointer(cursor.load_pointer("start"), cursor.stride, half_dtypes.get(i))
            for i, cursor in enumerate(cursors)
        ]
        self.prefetch_tiles = [
            (cursor.load_pointer("prefetch_start"), cursor.prefetch_row_stride, cursor.prefetch_column_stride)
            for cursor in cursors
        ]

    def _select_inputs(self, level: Variability) -> dict[Expr, TilePointer]:
        inputs = self.schedule.select_by_level(level, self.input_indices)
        return {x: self.operands[self.input_indices[x]] for x in inputs}

    def _assign_buffers(self, cursors: Value, scratch: Value, job: JobView) -> None:
        buffer_bytes = (self.row_count * self.itemsize + (CACHE_LINE - 1)) & -CACHE_LINE
        keys = list_row_buffer_keys(self.schedule)
        self.row_buffers = {key: scratch + buffer_bytes * i for i, key in enumerate(keys)}
        self.row_buffers |= {x: tile.start for x, tile in self._select_inputs(Variability.ROW).items()}
        self.row_buffers |= {i: self.operands[i].start for i in self.schedule.row_outputs}
        self.tiles = self._select_inputs(Variability.ELEMENT)
        for expr, slot in self.schedule.slots.items():
            index = self.schedule.slot_count - 1 - slot  # slot 0 is last, since it may be in an output instead
            start = scratch + buffer_bytes * len(keys) + job.packed_stride * job.tile_rows * index
            stride = job.packed_stride
            output = StructView(Cursor, cursors, job.load_plan().cache_output_index)
            uses_output = job.load_plan().cache_output_index != 0
            first_slot = TilePointer(
                uses_output.select(output.load_pointer("start"), start), uses_output.select(output.stride, stride)
            )
            self.tiles[expr] = first_slot if slot == 0 else TilePointer(start, stride)

    def _compute_uniform_values(self) -> None:
        self.uniform_values: ValueMap = {}
        for x, tile in self._select_inputs(Variability.UNIFORM).items():
            scalar = tile.start.load(F64).resize(self.scalar_type)
            self.uniform_values[x] = _decode_condition(x, scalar.broadcast(self.lanes))
        roots = self.schedule.select_by_level(Variability.UNIFORM, self.schedule.expressions)
        self._evaluate(roots, self.uniform_values)

    def _evaluate(self, roots: Sequence[Expr], values: ValueMap) -> None:
        emit_expressions(self.fn, self.vector_type, self.precision, roots, [values])

    # Per-row values.

    def _compute_row_buffers[Key: Hashable](self, exprs: Mapping[Key, Expr], condition: Expr | None = None) -> Value:
        """Compute all of `exprs` for each row, and then store them. Return whether `condition` holds in any row."""
        roots = list(exprs.values())
        if condition is not None:
            roots.append(condition)
        holds_in_any_row = self.fn.create_variable(0, BOOL)
        if not roots:
            return holds_in_any_row.get()
        one = self.fn.to_value(1, self.vector_type)
        for first_row in self.fn.emit_for(0, self.row_count, self.lanes):
            mask = self._create_lane_mask(self.row_count - first_row)
            offset = first_row * self.itemsize
            values = dict(self.uniform_values)
            for expr in walk(roots, stop=self.uniform_values):
                if expr.op == Op.VAR and expr not in values:
                    vector = (self.row_buffers[expr] + offset).load(self.vector_type)
                    # The unused lanes may hold subnormal numbers, which are slow.
                    values[expr] = _decode_condition(expr, mask.select(vector, one))
            self._evaluate(roots, values)
            for key, expr in exprs.items():
                address = self.row_buffers[key] + offset
                address.store(values[expr].select(-1, one) if expr.is_condition else values[expr])
            if condition is not None:
                holds_in_any_row.set(holds_in_any_row.get() | (values[condition] & mask).reduce_any())
        return holds_in_any_row.get()

    def load_row_values(self, row_pass: RowPass, load_vector: Callable[[Value], Value]) -> ValueMap:
        """Return the sources of the pass that are constant along a row. `load_vector` reads from a row buffer."""
        values = self.uniform_values | self.tile_conditions
        for expr in self.schedule.select_by_level(Variability.ROW, row_pass.sources):
            if expr not in self.tile_conditions:
                values[expr] = _decode_condition(expr, load_vector(self.row_buffers[expr]))
        return values

    # Passes.

    def _emit_pass(self, row_pass: RowPass) -> None:
        row_terms = self.schedule.select_by_level(Variability.ROW, row_pass.sources)
        # The general form of a fast path is correct for every row, so its condition is decided once for the tile.
        exprs = walk(row_pass.roots, set(row_pass.sources))
        rare_conditions = {expr.args[0] for expr in exprs if expr.op == Op.FAST_PATH and not expr.detail}
        self.tile_conditions = {
            expr: self._compute_row_buffers({}, expr).broadcast(self.lanes)
            for expr in row_terms
            if expr in rare_conditions
        }
        self._compute_row_buffers(
            {expr: expr for expr in row_terms if expr.op != Op.VAR and expr not in self.tile_conditions}
        )
        self.emit_tile_loops(row_pass)

    def _emit_reduction_loop(self, row_pass: RowPass, loop: ReductionLoop) -> None:
        self._compute_row_buffers(loop.start)
        should_continue = self.fn.create_variable(1, BOOL)
        iteration = self.fn.create_variable(0)
        with self.fn.emit_while(lambda: should_continue.get() & (iteration.get() < MAX_ITERATIONS)):
            self._emit_pass(row_pass)
            should_continue.set(self._compute_row_buffers(loop.update, loop.continue_condition))
            iteration.set(iteration.get() + 1)

    def create_accumulators(self, row_pass: RowPass) -> Accumulators:
        return {x: Accumulator(self.fn, self.vector_type, op) for x, (op, _) in row_pass.reductions.items()}

    def emit_step(
        self,
        row_pass: RowPass,
        locations: list[VectorLocation],
        row_values: list[ValueMap],
        accumulator_sets: list[Accumulators],
        lane_count: Value | None = None,
    ) -> None:
        """Emit the work of a pass on one vector at each of `locations`, which has the matching `row_values`.

        `accumulator_sets` has one set for each location, or one for all. With `lane_count`, later lanes are masked.
        """
        mask = None if lane_count is None else self._create_lane_mask(lane_count)
        if lane_count is None and (self.variant.uses_nontemporal_stores or not self.schedule.is_memory_bound):
            self._prefetch(row_pass, locations)
        sources = self.schedule.select_by_level(Variability.ELEMENT, row_pass.sources)
        value_maps = [
            values | {expr: self._load_source(expr, location, mask) for expr in sources}
            for location, values in zip(locations, row_values, strict=True)
        ]
        self._compute_results(row_pass, value_maps)
        for i, accumulators in enumerate(accumulator_sets):
            for variable, accumulator in accumulators.items():
                _, term = row_pass.reductions[variable]
                accumulator.add_terms([values[term] for values in value_maps[i :: len(accumulator_sets)]], mask)

        stores = self._prepare_stores(row_pass, locations, value_maps, mask)
        if lane_count is None:
            is_nontemporal = self.variant.uses_nontemporal_stores and row_pass.stores
            for i, (address, vector) in enumerate(stores):
                if is_nontemporal and i < len(locations):
                    address.store_nontemporal(vector)
                else:
                    address.store(vector)
        elif stores:
            with self.fn.emit_if(lane_count == self.lanes):  # a masked store is slow on some processors
                for address, vector in stores:
                    address.store(vector)
            with self.fn.emit_if(lane_count != self.lanes):
                for address, vector in stores:
                    address.store(vector, mask)

    def _compute_results(self, row_pass: RowPass, value_maps: Sequence[ValueMap]) -> None:
        """Add the results of the pass to each map: first without NaN guards, then with them if a lane is NaN."""
        fn = self.fn
        has_register_pressure = len(value_maps) > 1 and row_pass.operation_count > MAX_SHORT_PASS_OPERATIONS
        register_constraint = self.target.register_constraint if has_register_pressure else ""
        sentinel = row_pass.nan_sentinel
        roots = [row_pass.unguarded.get(expr, expr) for expr in (*row_pass.roots, *row_pass.cached_terms)]
        emit_expressions(fn, self.vector_type, self.precision, [*roots, sentinel], value_maps, register_constraint)
        if not row_pass.unguarded:
            return
        nan_masks = [values[sentinel] != values[sentinel] for values in value_maps]
        result_maps = [
            {expr: fn.create_variable(values[unguarded]) for expr, unguarded in row_pass.unguarded.items()}
            for values in value_maps
        ]
        with fn.emit_unlikely_if(reduce(operator.or_, nan_masks).reduce_any()):
            for values, is_nan, results in zip(value_maps, nan_masks, result_maps, strict=True):
                guarded_values = {expr: values[expr] for expr in row_pass.sources}
                self._evaluate(list(row_pass.unguarded), guarded_values)
                for expr, result in results.items():
                    result.set(is_nan.select(guarded_values[expr], result.get()))
        for values, results in zip(value_maps, result_maps, strict=True):
            values.update((expr, result.get()) for expr, result in results.items())

    def _prepare_stores(
        self, row_pass: RowPass, locations: list[VectorLocation], value_maps: list[ValueMap], mask: Value | None
    ) -> list[tuple[Value, Value]]:
        """Return the address and the encoded vector of each store: the cached intermediates, then the outputs."""
        destinations = [(self.tiles[expr], expr, False) for expr in row_pass.cached_terms]
        destinations += [
            (self.operands[i], expr, i in self.variant.column_reductions) for i, expr in row_pass.stores.items()
        ]
        stores: list[tuple[Value, Value]] = []
        for tile, expr, accumulates in destinations:
            vectors = [values[expr] for values in value_maps]
            if accumulates:
                vectors = [
                    vector + self._load_vector(tile, location, mask)
                    for vector, location in zip(vectors, locations, strict=True)
                ]
            if tile.dtype:
                vectors = encode_vectors(self.target, vectors, tile.dtype)
            stores += zip((self.get_address(tile, location) for location in locations), vectors, strict=True)
        return stores

    def _prefetch(self, row_pass: RowPass, locations: Sequence[VectorLocation]) -> None:
        """Prefetch, during the arithmetic, the memory that later passes and the packing would wait for."""
        inputs = [self.input_indices[x] for x in self._select_inputs(Variability.ELEMENT)]
        outputs = list(self.schedule.stores)
        if self.variant.uses_nontemporal_stores:  # which do not read the output's memory
            outputs = outputs[1:]
        operand_indices = inputs + [i for i in outputs if i not in self.variant.column_reductions]  # those stay cached
        # The operands are distributed among the passes in proportion to the passes' operation counts.
        common_passes = [other for other in self.schedule.passes if other.rare_condition is None]
        pass_by_operation = [other for other in common_passes for _ in range(other.operation_count)]
        for rank, i in enumerate(operand_indices):
            operation_index = (2 * rank + 1) * len(pass_by_operation) // (2 * len(operand_indices))
            if pass_by_operation[operation_index] is not row_pass:
                continue
            start, row_stride, column_stride = self.prefetch_tiles[i]
            vectors_per_cache_line = max(CACHE_LINE // (self.lanes * self.get_itemsize(self.operands[i])), 1)
            for location in locations[::vectors_per_cache_line]:
                (start + location.row * row_stride + location.column * column_stride).prefetch()

    # Vectors in a tile.

    def _create_lane_mask(self, lane_count: Value) -> Value:
        """Return a mask of the first `lane_count` lanes."""
        indices = self.fn.to_value(range(self.lanes), Type(f"i{self.precision.bits}", self.lanes))
        return indices < lane_count.min(self.lanes).resize(indices.type.element_type).broadcast(self.lanes)

    def to_float_vector(self, integer: Value) -> Value:
        return integer.cast("sitofp", self.scalar_type).broadcast(self.lanes)

    def get_itemsize(self, tile: TilePointer) -> int:
        return tile.dtype.itemsize if tile.dtype else self.itemsize

    def get_address(self, tile: TilePointer, location: VectorLocation) -> Value:
        return tile.start + location.row * tile.row_stride + location.column * self.get_itemsize(tile)

    def _load_vector(self, tile: TilePointer, location: VectorLocation, mask: Value | None) -> Value:
        address = self.get_address(tile, location)
        if not tile.dtype:
            return address.load(self.vector_type, mask)
        bits = address.load(get_storage_type(tile.dtype).with_lanes(self.lanes), mask)
        return decode(self.target, bits, tile.dtype, self.scalar_type)

    def _load_source(self, expr: Expr, location: VectorLocation, mask: Value | None) -> Value:
        if expr.op == Op.POSITION:
            return location.position
        return _decode_condition(expr, self._load_vector(self.tiles[expr], location, mask))

    def _define_sum_partials(self) -> None:
        """Define sum_partials(rows, row_count, row_stride, column_count), for column reductions.

        It sums the rows, which are padded to full vectors, in float64, and stores the result in the first row.
        """
        fn = self.module.add_function("sum_partials", VOID, PTR, I64, I64, I64)
        rows, row_count, row_stride, column_count = fn.args
        sum_type = F64.with_lanes(self.lanes)
        for column in fn.emit_for(0, column_count, self.lanes):
            total = fn.create_variable(0, sum_type)
            start = rows + column * self.itemsize
            for row in fn.emit_for(0, row_count):
                total.set(total.get() + (start + row * row_stride).load(self.vector_type).resize(sum_type))
            start.store(total.get().resize(self.vector_type))
