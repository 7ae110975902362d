"""From a tiling to a `TilePlan`: the kernel, how it accesses each operand, and the layout of its scratch memory."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from nonlin.backends.cpu.codegen import target
from nonlin.backends.cpu.codegen.conversion import MASK_DTYPE
from nonlin.backends.cpu.codegen.kernels import KernelVariant, get_working_type, list_row_buffer_keys
from nonlin.backends.cpu.codegen.llvm_ir import CACHE_LINE, F64, PAGE, Type
from nonlin.backends.cpu.codegen.packing import PackWriter, StridePattern, classify_strides
from nonlin.backends.cpu.codegen.schedules import DEFAULT_INTERLEAVE, AcrossRowsWriter, AlongRowWriter
from nonlin.backends.cpu.codegen.structs import PARTIAL_AXIS, UNIT_AXIS, OperandAccess, TileLoop, TilePlan, pack_structs
from nonlin.backends.cpu.tiling import MAX_TILE_ROWS, Tiling
from nonlin.caching import get_or_create
from nonlin.ir.elementary import Precision
from nonlin.ir.program import Program
from nonlin.kernels.dtypes import DType, get_kind, get_working_dtype
from nonlin.kernels.layout import Dim
from nonlin.kernels.row_passes import RowPassSchedule, Variability

PREFETCH_BYTES = 2**12  # the distance for an operand that a single pass reads in place
MAX_PREFETCHED_TILE_BYTES = 2**18
MIN_NONTEMPORAL_BYTES = 2**24  # of an output: more than would stay in the cache
MIN_NONTEMPORAL_ROW_LENGTH = 256  # the ends of a row use ordinary stores
MIN_TRANSPOSED_ROWS = 4  # fewer rows cannot be transposed by vectors
# In vector instructions, of which a core runs about ten per nanosecond.
PARALLEL_COST_THRESHOLD = 45_000
MIN_CHUNK_COST = 8_000

type PackedPlan = tuple[object, ...]  # the structs as bytes, then the objects whose addresses they contain


def build_tile_loop(dim: Dim, ndim: int, has_partial_results: bool = False) -> TileLoop:
    """Return the loop over `dim`. With `has_partial_results`, each tile along it has its own per-row outputs."""
    return TileLoop(
        axis_mask=sum(1 << (ndim + axis) for axis in dim.axes),
        min_length=dim.low,
        max_length=dim.high,
        stride_axis=ndim + (dim.axes[0] if dim.axes else UNIT_AXIS),
        partial_axis=ndim + (PARTIAL_AXIS if has_partial_results else UNIT_AXIS),
        min_tile_count=int(has_partial_results),
    )


def build_fallback_plan(function: Callable[..., object], dims: Sequence[Dim], total: Dim, ndim: int) -> PackedPlan:
    """Return a plan that calls the Python `function` with the operands, for the sizes in the ranges of `dims`."""
    loops = [build_tile_loop(dim, ndim) for dim in dims]
    while len(loops) < 2:  # the driver always reads a column loop and a row loop
        loops.append(build_tile_loop(Dim(1), ndim))
    plan = TilePlan(len(loops), total.low, total.high, fallback=id(function))
    return pack_structs([plan, *loops]), function


@cache
def compile_pack_function(dtype: DType, working_type: Type, pattern: StridePattern, is_input: bool) -> int:
    """Return the address of the function that `PackWriter` writes."""
    writer = PackWriter(target.get_host_target(), dtype, working_type, pattern, is_input)
    return target.MachineCode(writer.module, immortal=True).get_address("pack")


def is_half_dtype(dtype: DType | None) -> bool:
    return dtype is not None and dtype.itemsize == 2 and get_kind(dtype) == "f"


def _round_up_to_cache_line(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


class PlanBuilder:
    """Lays out a plan for `tiling`. Nothing is compiled until `build`, so a planner can compare `scratch_bytes` first.

    `dtypes` has None for a Python float, and `total` is the number of elements. `is_disjoint` means that no output
    shares memory with an input, and `is_aligned` that the outputs are aligned to their item sizes. The last
    `column_reduction_count` outputs are sums over all rows.
    """

    def __init__(
        self,
        program: Program,
        precision: Precision,
        dtypes: Sequence[DType | None],
        tiling: Tiling,
        total: Dim,
        is_disjoint: bool,
        is_aligned: bool,
        column_reduction_count: int,
    ) -> None:
        self.program = program
        self.precision = precision
        self.dtypes = dtypes
        self.tiling = tiling
        self.total = total
        self.itemsize = precision.bits // 8
        self.lanes = target.get_host_target().vector_bytes // self.itemsize
        self.input_count = len(program.inputs)
        self.column_reductions = tuple(range(len(dtypes) - column_reduction_count, len(dtypes)))
        self.reduced_dim = tiling.row_dim if tiling.is_across else tiling.column_dim
        self.levels = tuple(map(self._classify_input, range(self.input_count)))
        self.schedule = RowPassSchedule.from_program(program, precision, self.levels)
        self._compute_buffer_sizes()
        self._choose_output_strategy(is_disjoint, is_aligned)

        cached_tile_count = self.schedule.slot_count
        if self.cache_output_index and cached_tile_count:
            cached_tile_count -= 1
        row_buffer_count = len(list_row_buffer_keys(self.schedule))
        self.scratch_bytes = row_buffer_count * self.row_buffer_bytes + cached_tile_count * self.tile_bytes
        self.pack_compilers: dict[int, Callable[[], int]] = {}
        self.half_operands: list[tuple[int, DType]] = []
        self.accesses = [self._add_prefetching(i, self._plan_access(i)) for i in range(len(dtypes))]

    def _classify_input(self, index: int) -> Variability:
        tiling = self.tiling
        if not tiling.row_dim.strides[index] and not tiling.column_dim.strides[index]:
            return Variability.UNIFORM
        return Variability.ELEMENT if tiling.is_flat or self.reduced_dim.strides[index] else Variability.ROW

    def _compute_buffer_sizes(self) -> None:
        """Compute upper bounds over all sizes in the plan's range."""
        tiling = self.tiling
        max_rows = tiling.max_primary if tiling.is_across else tiling.max_secondary
        max_columns = tiling.max_secondary if tiling.is_across else tiling.max_primary
        padding = 0 if tiling.is_flat else 2 * CACHE_LINE * max_rows  # each row is padded by up to two cache lines
        self.tile_bytes = _round_up_to_cache_line(tiling.max_elements * self.itemsize + padding)
        self.tile_row_bytes = _round_up_to_cache_line(max_columns * self.itemsize)
        self.row_buffer_bytes = _round_up_to_cache_line(tiling.max_secondary * self.itemsize)

    def _choose_output_strategy(self, is_disjoint: bool, is_aligned: bool) -> None:
        """Decide whether the first full-size output gets non-temporal stores, or holds a cached intermediate.

        Caching in the output saves a tile of cache. Across rows it would be slower: the threads' tiles are adjacent
        there, so every write would cause false sharing.
        """
        index = min(self.schedule.stores, default=0)
        self.uses_nontemporal_stores = False
        if index == 0 or not self._is_accessed_in_place(index):
            can_hold_intermediate = index not in self.column_reductions  # in the output's packed copy
        elif is_disjoint and not self.tiling.is_across:
            self.uses_nontemporal_stores = is_aligned and self._should_use_nontemporal_stores(index)
            can_hold_intermediate = not (self.uses_nontemporal_stores or self._is_converted_in_kernel(index))
        else:
            can_hold_intermediate = False
        self.cache_output_index = index if can_hold_intermediate else 0

    def _should_use_nontemporal_stores(self, index: int) -> bool:
        passes = self.schedule.passes
        needs_output_as_cache = self.schedule.slots and self.tile_bytes > MAX_PREFETCHED_TILE_BYTES
        if passes[-1].reductions or needs_output_as_cache:
            return False
        if len(passes) > 1 and not self.tiling.column_dim.exceeds(MIN_NONTEMPORAL_ROW_LENGTH - 1):
            return False
        return self.total.exceeds(MIN_NONTEMPORAL_BYTES // self._get_kernel_itemsize(index) - 1)

    def _is_mask(self, index: int) -> bool:
        return index < self.input_count and self.program.inputs[index].is_condition

    def _is_converted_in_kernel(self, index: int) -> bool:
        """Return whether the kernel converts a 16-bit operand: it does unless many rows can share a packed copy."""
        if not is_half_dtype(self.dtypes[index]) or self.tiling.is_across or self._is_mask(index):
            return False
        row_dim = self.tiling.row_dim
        return bool(row_dim.strides[index]) or not row_dim.axes

    def _get_kernel_itemsize(self, index: int) -> int:
        return 2 if self._is_converted_in_kernel(index) else self.itemsize

    def _is_accessed_in_place(self, index: int) -> bool:
        tiling = self.tiling
        itemsize = self._get_kernel_itemsize(index)
        row_stride = tiling.row_dim.strides[index]
        has_kernel_dtype = self.dtypes[index] == get_working_dtype(self.precision) or self._is_converted_in_kernel(
            index
        )
        has_dense_rows = tiling.column_dim.strides[index] == itemsize or tiling.column_dim.size == 1
        if not (has_kernel_dtype and has_dense_rows) or index in self.column_reductions:
            return False
        if tiling.is_across and index < self.input_count and len(self.schedule.passes) > 1 and row_stride % PAGE == 0:
            # The rows map to a few cache sets, so each pass would fetch them again. Pack them unless the tile is tall.
            return tiling.row_dim.exceeds(MAX_TILE_ROWS)
        return not tiling.is_flat or row_stride == tiling.column_dim.size * itemsize

    def _get_level(self, index: int) -> Variability:
        if index < self.input_count:
            return self.levels[index]
        return Variability.ROW if index in self.schedule.row_outputs else Variability.ELEMENT

    def _plan_access(self, index: int) -> OperandAccess:
        """Decide whether an operand is packed, and if so reserve scratch memory for it."""
        tiling = self.tiling
        dtype = self.dtypes[index]
        is_input = index < self.input_count
        if dtype is None or (is_input and self.program.inputs[index] not in self.schedule.used_inputs):
            return OperandAccess()
        if self._is_mask(index):
            dtype = MASK_DTYPE
        level = self._get_level(index)
        packed_type = get_working_type(self.precision)
        row_stride = tiling.row_dim.strides[index]
        column_stride = tiling.column_dim.strides[index]
        if level == Variability.UNIFORM:
            access = OperandAccess(is_row_buffer=True)
            size = CACHE_LINE
            packed_type = F64
            pattern = StridePattern.DENSE
        elif level == Variability.ROW:
            access = OperandAccess(spans_rows=not tiling.is_across, spans_columns=tiling.is_across, is_row_buffer=True)
            size = self.row_buffer_bytes
            pattern = classify_strides(dtype, 0, column_stride if tiling.is_across else row_stride, is_input)
        elif self._is_accessed_in_place(index):
            if self._is_converted_in_kernel(index):
                self.half_operands.append((index, dtype))
            return OperandAccess()
        else:
            access = OperandAccess(spans_rows=bool(row_stride or tiling.is_flat), spans_columns=True)
            size = self.tile_bytes if access.spans_rows else self.tile_row_bytes
            has_too_few_rows = row_stride == dtype.itemsize and not tiling.row_dim.exceeds(MIN_TRANSPOSED_ROWS - 1)
            pattern = classify_strides(dtype, 0 if has_too_few_rows else row_stride, column_stride, is_input)
        self.pack_compilers[index] = partial(compile_pack_function, dtype, packed_type, pattern, is_input)
        if index in self.column_reductions:  # the partial sums have their own allocation
            return access
        offset = self.scratch_bytes + CACHE_LINE  # the extra line keeps the copies out of each other's cache sets
        self.scratch_bytes = offset + size
        return access._replace(scratch_offset=offset)

    def _add_prefetching(self, index: int, access: OperandAccess) -> OperandAccess:
        tiling = self.tiling
        row_factor = 1
        if tiling.is_across:
            if abs(tiling.row_dim.strides[index]) < abs(tiling.column_dim.strides[index]):
                row_factor = DEFAULT_INTERLEAVE * self.lanes  # consecutive short rows: prefetch them in memory order
            elif tiling.row_dim.exceeds(MAX_TILE_ROWS):
                return access  # the hardware prefetcher follows the long runs of a tall tile
        if len(self.schedule.passes) == 1 and not tiling.is_across and index not in self.pack_compilers:
            access = access._replace(prefetch_bytes=PREFETCH_BYTES)
        elif index < self.input_count and tiling.max_elements * self.itemsize <= MAX_PREFETCHED_TILE_BYTES:
            access = access._replace(prefetch_tiles=1)
        return access._replace(prefetch_row_factor=row_factor, prefetch_column_factor=1)

    def _compile_kernel(self) -> target.MachineCode:
        writer_type = AcrossRowsWriter if self.tiling.is_across else AlongRowWriter
        variant = KernelVariant(self.uses_nontemporal_stores, tuple(self.half_operands), self.column_reductions)

        def compile_code() -> target.MachineCode:
            writer = writer_type(target.get_host_target(), self.program, self.precision, self.schedule, variant)
            return target.MachineCode(writer.module)

        return get_or_create((writer_type, self.program.digest, self.precision, self.levels, variant), compile_code)

    def _estimate_cost(self) -> int:
        """Return the approximate number of instructions per vector, including loads, stores and packing."""
        packed_tile_count = sum(1 for access in self.accesses if access.spans_columns and not access.is_row_buffer)
        return self.schedule.cost + 2 * len(self.accesses) + 4 * packed_tile_count + 2

    def build(self, ndim: int, get_parallel_for: Callable[[], int]) -> PackedPlan:
        """Compile the kernel and the pack functions, and return the plan."""
        tiling = self.tiling
        code = self._compile_kernel()
        accesses = list(self.accesses)
        for index, compile_pack in self.pack_compilers.items():
            accesses[index] = accesses[index]._replace(pack=compile_pack())
        cost = self._estimate_cost()
        is_parallel = self.total.exceeds(PARALLEL_COST_THRESHOLD * self.lanes // cost)
        has_row_outputs = bool(self.schedule.row_outputs)
        loops = [
            build_tile_loop(dim, ndim, has_row_outputs and dim is self.reduced_dim)
            for dim in (tiling.column_dim, tiling.row_dim, *tiling.outer_dims)
        ]
        plan = TilePlan(
            loop_count=len(loops),
            min_size=self.total.low,
            max_size=self.total.high,
            kernel=code.get_address("kernel"),
            input_count=self.input_count,
            operand_count=len(accesses),
            primary_loop=1 if tiling.is_across else 0,
            max_primary=tiling.max_primary,
            area=tiling.area,
            secondary_multiple=tiling.secondary_multiple,
            min_secondary=tiling.min_secondary,
            max_secondary=tiling.max_secondary,
            is_flat=tiling.is_flat,
            itemsize=self.itemsize,
            scratch_bytes=self.scratch_bytes,
            min_chunk_elements=MIN_CHUNK_COST * self.lanes // cost + 1 if is_parallel else 0,
            parallel_for=get_parallel_for() if is_parallel else 0,
            cache_output_index=self.cache_output_index,
            column_reduction_count=len(self.column_reductions),
            sum_partials=code.get_address("sum_partials") if self.column_reductions else 0,
        )
        return pack_structs([plan, *loops, *accesses]), code, self.schedule
