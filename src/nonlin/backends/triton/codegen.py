"""Generation of a Triton kernel's source code.

Rows that fit in a tile are loaded once, and all passes work on the same registers. For longer rows, each pass loops
over the tiles, and per-row values are computed outside those loops.

In the generated code, `a<i>` is the argument for operand `i`, `p<i>` points to its rows in this block, and `v<n>` is a
temporary.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count

from nonlin.backends.triton.addressing import (
    KernelVariant,
    format_offset,
    generate_block_indices,
    generate_tile_indices,
)
from nonlin.backends.triton.arithmetic import ExpressionFormatter
from nonlin.backends.triton.problem import TRITON_TYPE_NAMES, KernelProblem, get_working_torch_dtype
from nonlin.backends.triton.tiling import WARP_SIZE
from nonlin.ir.graph import Expr, walk
from nonlin.ir.opcodes import Op
from nonlin.ir.reduction_schedule import MAX_ITERATIONS, ReductionLoop
from nonlin.kernels.row_passes import RowPass, Variability

KERNEL_NAME = "nonlin_kernel"
_REDUCTION_FUNCTIONS = {Op.ROW_SUM: "tl.sum", Op.ROW_MAX: "tl.max"}
_REDUCTION_IDENTITIES = {Op.ROW_SUM: 0.0, Op.ROW_MAX: -math.inf}


class KernelSource:
    """The source of one kernel.

    Attributes:
        text: The definition of the function `KERNEL_NAME`.
        signature: The Triton type of each parameter, by name.
        aligned_parameters: The indices of the pointer parameters that are aligned to 16 bytes.
    """

    def __init__(self, problem: KernelProblem, variant: KernelVariant) -> None:
        self.tile = variant.tile
        self._variant = variant
        self._schedule = problem.schedule
        self._operands = dict(variant.operands)
        self._formatter = ExpressionFormatter(problem.precision)
        self._input_indices = {x: index for index, x in enumerate(problem.program.inputs) if index in self._operands}

        scalar_type = TRITON_TYPE_NAMES[get_working_torch_dtype(problem.precision)]
        self.signature = {
            f"a{index}": f"*{TRITON_TYPE_NAMES[operand.dtype]}" if operand.dtype else scalar_type
            for index, operand in variant.operands
        }
        self.signature |= variant.integer_parameters
        self.aligned_parameters = [
            position for position, operand in enumerate(self._operands.values()) if operand.dtype and operand.is_aligned
        ]

        self._lines = [f"def {KERNEL_NAME}({', '.join(self.signature)}):"]
        self._indent_level = 1
        self._temporary_ids = count()
        self._variables: dict[Expr, str] = {}  # the expressions that are in scope
        # In a one-row tile, per-row values pass through scalars, which Triton broadcasts to any layout for free.
        has_reductions = any(row_pass.reductions for row_pass in self._schedule.passes)
        self._has_scalar_row = self.tile.rows == 1 and has_reductions
        self._row_mask = "in_rows" if variant.row_sizes and not self._has_scalar_row else None
        self._col_mask: str | None = None
        self._emit_body()
        self.text = "\n".join(self._lines) + "\n"

    def _emit(self, *statements: str) -> None:
        self._lines += ["    " * self._indent_level + statement for statement in statements]

    def _assign_temporary(self, value: str) -> str:
        name = f"v{next(self._temporary_ids)}"
        self._emit(f"{name} = {value}")
        return name

    @contextmanager
    def _enter_scope(self, header: str) -> Iterator[None]:
        """Emit the body of a loop or a branch. Expressions evaluated in it are out of scope afterward."""
        self._emit(header)
        outer_variables = dict(self._variables)
        self._indent_level += 1
        yield
        self._indent_level -= 1
        self._variables = outer_variables

    def _evaluate(self, roots: Iterable[Expr]) -> list[str]:
        """Emit the subexpressions of `roots` that are not in scope yet, and return the roots' variables."""
        roots = list(roots)
        for expr in walk(roots, stop=self._variables):
            if expr in self._variables:
                continue
            if expr.op == Op.POSITION:
                value = f"col.to({self._formatter.float_type})"
            else:
                value = self._formatter.format_operation(expr, [self._variables[arg] for arg in expr.args])
            self._variables[expr] = self._assign_temporary(value)
        return [self._variables[root] for root in roots]

    def _get_block_shape(self, cols: int) -> tuple[int, int]:
        return (cols, self.tile.rows) if self.tile.is_transposed else (self.tile.rows, cols)

    def _format_pointers(self, operand_index: int) -> str:
        return f"p{operand_index}{format_offset(self._operands[operand_index].col_terms)}"

    def _format_mask_argument(self, operand_index: int) -> str:
        """Return the `mask` argument of a load or store, with its leading comma, or "" if it needs no mask."""
        operand = self._operands[operand_index]
        masks = []
        if operand.row_terms and self._row_mask:
            masks.append(self._row_mask)
        if operand.col_terms and self._col_mask:
            masks.append(self._col_mask)
        return f", mask={' & '.join(masks)}" if masks else ""

    def _as_block(self, operand_index: int, value: str) -> str:
        """Make `value`, the operand's pointers or loaded values, a 2-D block if its address is a scalar."""
        operand = self._operands[operand_index]
        is_block = operand.col_terms or (operand.row_terms and self._row_mask)
        return value if is_block else f"tl.broadcast_to({value}, (1, 1))"

    def _emit_loads(self, inputs: Iterable[Expr]) -> None:
        for variable in inputs:
            index = self._input_indices[variable]
            if dtype := self._operands[index].dtype:
                load = f"tl.load({self._format_pointers(index)}{self._format_mask_argument(index)})"
                value = self._formatter.convert_loaded_value(self._as_block(index, load), dtype)
            else:
                value = f"tl.full([1, 1], a{index}, {self._formatter.float_type})"
            self._variables[variable] = self._assign_temporary(f"{value} != 0" if variable.is_condition else value)

    def _emit_stores(self, outputs: dict[int, Expr]) -> None:
        for index, value in zip(outputs, self._evaluate(outputs.values()), strict=True):
            dtype = self._operands[index].dtype
            assert dtype
            pointers = self._as_block(index, self._format_pointers(index))
            rounded = self._formatter.convert_stored_value(value, dtype)
            self._emit(f"tl.store({pointers}, {rounded}{self._format_mask_argument(index)})")

    def _emit_body(self) -> None:
        self._emit_row_pointers()
        self._emit_loads(self._schedule.select_by_level(Variability.ROW, self._input_indices))
        if not (self.tile.is_looped or self.tile.is_split):
            self._emit_tile_loads("0", self._input_indices, is_masked=True)
        for index, row_pass in enumerate(self._schedule.passes):
            if row_pass.loop:
                self._emit_reduction_loop(row_pass, row_pass.loop)
            else:
                # Passes alternate in direction, so that each starts with the data most likely to be in the cache.
                self._emit_pass(row_pass, is_reversed=index % 2 == 1)
        self._emit_stores(self._schedule.row_outputs)

    def _emit_row_pointers(self) -> None:
        tile = self.tile
        sizes = self._variant.row_sizes
        self._emit(*generate_block_indices(tile))
        if sizes:
            length = None if self._has_scalar_row else tile.rows
            vector_width = tile.vector_width if tile.is_transposed else None
            self._emit(*generate_tile_indices("row", f"block * {tile.rows}", length, sizes, vector_width))
        if self._row_mask:
            self._emit(f"{self._row_mask} = row < {sizes[0].source}")
        for index, operand in self._operands.items():
            if operand.dtype:
                offset = format_offset(operand.segment_terms + operand.row_terms)
                self._emit(f"p{index} = a{index}{offset}")

    def _emit_tile_loads(self, start_col: str, inputs: Iterable[Expr], is_masked: bool) -> None:
        """Emit the column indices and mask of the tile at `start_col`, and load those `inputs` that vary by element."""
        sizes = self._variant.col_sizes
        vector_width = None if self.tile.is_transposed else self.tile.vector_width
        self._emit(*generate_tile_indices("col", start_col, self.tile.cols, sizes, vector_width))
        self._col_mask = self._assign_temporary(f"col < {sizes[0].source}") if is_masked and sizes else None
        self._emit_loads(self._schedule.select_by_level(Variability.ELEMENT, inputs))

    def _emit_tile(self, tile_index: str, row_pass: RowPass, emit_computation: Callable[[], None]) -> None:
        """Load the inputs of `row_pass` from one tile of the row, and emit the computation on them."""
        start_col = self._assign_temporary(f"({tile_index}) * {self.tile.cols}")
        used_exprs = set(walk(row_pass.roots))
        inputs = [variable for variable in self._input_indices if variable in used_exprs]

        def emit_branch(is_masked: bool) -> None:
            self._emit_tile_loads(start_col, inputs, is_masked)
            emit_computation()

        if not self.tile.masks_last_tile_only:
            emit_branch(is_masked=True)
            return
        with self._enter_scope(f"if {start_col} + {self.tile.cols} <= {self._variant.col_sizes[0].source}:"):
            emit_branch(is_masked=False)
        with self._enter_scope("else:"):
            emit_branch(is_masked=True)

    def _emit_reduction_terms(self, row_pass: RowPass) -> list[str]:
        """Return each reduction's term as a full tile, with the reduction's identity beyond the end of the row."""
        terms = self._evaluate(term for _, term in row_pass.reductions.values())
        tiles = []
        for (op, _), term in zip(row_pass.reductions.values(), terms, strict=True):
            if self._col_mask:
                identity = self._formatter.format_constant(_REDUCTION_IDENTITIES[op])
                value = f"tl.where({self._col_mask}, {term}, {identity})"
            else:
                value = f"tl.broadcast_to({term}, {self._get_block_shape(self.tile.cols)})"
            tiles.append(self._assign_temporary(value))
        return tiles

    def _emit_pass(self, row_pass: RowPass, is_reversed: bool = False) -> None:
        if self.tile.is_looped:
            terms = self._emit_tile_loop(row_pass, is_reversed)
        elif self.tile.is_split:  # an elementwise kernel, with one tile per block
            self._emit_tile("segment0", row_pass, lambda: self._emit_stores(row_pass.stores))
            return
        else:
            terms = self._emit_reduction_terms(row_pass)
            self._emit_stores(row_pass.stores)

        col_axis = 0 if self.tile.is_transposed else 1
        for (variable, (op, _)), term in zip(row_pass.reductions.items(), terms, strict=True):
            if self._has_scalar_row:
                total = f"tl.broadcast_to({_REDUCTION_FUNCTIONS[op]}({term}), (1, 1))"
            else:
                total = f"{_REDUCTION_FUNCTIONS[op]}({term}, {col_axis}, keep_dims=True)"
            self._variables[variable] = self._assign_temporary(total)

    def _emit_tile_loop(self, row_pass: RowPass, is_reversed: bool) -> list[str]:
        """Loop over the row's tiles, and return a block of thread-private accumulators for each reduction."""
        tile = self.tile
        self._evaluate(expr for expr in row_pass.sources if self._schedule.levels[expr] < Variability.ELEMENT)
        shape = self._get_block_shape(tile.cols if tile.is_transposed else tile.warps * WARP_SIZE)
        ops = [op for op, _ in row_pass.reductions.values()]
        accumulators = [
            self._assign_temporary(self._formatter.format_constant(_REDUCTION_IDENTITIES[op], shape)) for op in ops
        ]
        compensations = {
            accumulator: f"{accumulator}_compensation"
            for accumulator, op in zip(accumulators, ops, strict=True)
            if op == Op.ROW_SUM and tile.is_compensated
        }
        for compensation in compensations.values():
            self._emit(f"{compensation} = {self._formatter.format_constant(0, shape)}")

        def emit_iteration() -> None:
            for op, accumulator, term in zip(ops, accumulators, self._emit_reduction_terms(row_pass), strict=True):
                self._emit_accumulation(op, accumulator, term, compensations.get(accumulator))
            self._emit_stores(row_pass.stores)

        tile_index = "iterations - 1 - iteration" if is_reversed else "iteration"
        if tile.has_int64_indices:
            tile_index = f"tl.cast({tile_index}, tl.int64)"
        if tile.is_split:
            tile_index = f"segment0 * iterations + {tile_index}"
        with self._enter_scope("for iteration in tl.range(iterations):"):
            self._emit_tile(tile_index, row_pass, emit_iteration)

        for accumulator, compensation in compensations.items():
            # The compensation is NaN once the sum is infinite.
            self._emit(f"{accumulator} += tl.where({compensation} == {compensation}, {compensation}, 0)")
        return accumulators

    def _emit_accumulation(self, op: Op, accumulator: str, term: str, compensation: str | None) -> None:
        """Add one tile's `term` to `accumulator`, and the rounding error of that addition to `compensation`."""
        tile = self.tile
        if not tile.is_transposed:
            # Each thread first reduces its own elements, so that it needs only one accumulator register.
            thread_count = tile.warps * WARP_SIZE
            vectors_per_thread = tile.cols // thread_count // tile.vector_width
            by_thread = f"tl.reshape({term}, {[vectors_per_thread, thread_count, tile.vector_width]})"
            reduce = _REDUCTION_FUNCTIONS[op]
            term = self._assign_temporary(f"{reduce}({reduce}({by_thread}, 2), 0, keep_dims=True)")
        update = f"{accumulator} + {term}" if op == Op.ROW_SUM else f"tl.maximum({accumulator}, {term})"
        updated = self._assign_temporary(update)
        if compensation:
            self._emit(f"{compensation} += {term} - ({updated} - {accumulator})")
        self._emit(f"{accumulator} = {updated}")

    def _evaluate_per_row(self, roots: Iterable[Expr]) -> list[str]:
        """Evaluate `roots` into new variables with one value per row, since a loop variable cannot change shape."""
        shape = self._get_block_shape(1)
        return [self._assign_temporary(f"tl.broadcast_to({value}, {shape})") for value in self._evaluate(roots)]

    def _emit_reduction_loop(self, row_pass: RowPass, loop: ReductionLoop) -> None:
        """Repeat `row_pass` until every row of the tile has converged, at most `MAX_ITERATIONS` times."""
        state = dict(zip(loop.start, self._evaluate_per_row(loop.start.values()), strict=True))
        self._variables |= state
        remaining = self._assign_temporary(f"tl.full([], {MAX_ITERATIONS}, tl.int32)")
        with self._enter_scope(f"while {remaining} > 0:"):
            self._emit_pass(row_pass)
            should_continue, *updates = self._evaluate_per_row([loop.continue_condition, *loop.update.values()])
            for variable, value in zip(loop.update, updates, strict=True):
                self._emit(f"{state[variable]} = {value}")
            if self._row_mask:
                should_continue = f"{should_continue} & {self._row_mask}"
            self._emit(f"{remaining} = ({remaining} - 1) * tl.max(({should_continue}).to(tl.int32))")
