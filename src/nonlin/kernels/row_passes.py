"""The passes that a kernel makes over a row: what each one computes, stores, and caches for a later pass."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import IntEnum

from nonlin.caching import get_or_create
from nonlin.ir.autodiff import ZERO
from nonlin.ir.elementary import Precision
from nonlin.ir.graph import Expr, substitute, walk
from nonlin.ir.opcodes import Op
from nonlin.ir.program import Program
from nonlin.ir.reduction_schedule import ReductionLoop, ReductionPass
from nonlin.kernels.unguarded_fast_path import build_unguarded_fast_path

MAX_MEMORY_BOUND_COST = 12  # a kernel with at most this many instructions per vector is memory-bound
MIN_FAST_PATH_SAVING = 8  # the operations that omitting the NaN guards must save
MIN_CACHED_TERM_DEPTH = 5  # an expression with a shorter chain of operations is recomputed instead of cached
_PASS_OVERHEAD = 2  # estimated instructions per vector
_ESTIMATED_LOOP_ITERATIONS = 8


class Variability(IntEnum):
    """The level at which a value changes: never, from row to row, or from element to element."""

    UNIFORM = 0
    ROW = 1
    ELEMENT = 2


_LEAF_LEVELS = {Op.POSITION: Variability.ELEMENT, Op.VAR: Variability.ROW}  # for leaves that are not inputs


class RowPass:
    """A stage of the lowered program, with the decisions that `RowPassSchedule` makes about its execution."""

    def __init__(self, stage: ReductionPass | ReductionLoop) -> None:
        self.loop = stage if isinstance(stage, ReductionLoop) else None
        reduction_pass = stage.reduction_pass if isinstance(stage, ReductionLoop) else stage
        self.reductions = reduction_pass.reductions
        self.stores: dict[int, Expr] = {}  # by operand index, which counts the inputs first
        self.cached_terms: list[Expr] = []  # intermediates that it writes for later passes
        self.sources: list[Expr] = []  # what it reads: inputs, cached intermediates and per-row values
        self.operation_count = 0  # per element
        self.rare_condition: Expr | None = None  # if set, the pass is needed only in rows where this holds
        # The fast path, if the pass has one. See `UnguardedFastPath`.
        self.unguarded: dict[Expr, Expr] = {}
        self.nan_sentinel: Expr = ZERO

    @property
    def roots(self) -> list[Expr]:
        """The expressions that the pass reduces or stores."""
        return [*(term for _, term in self.reductions.values()), *self.stores.values()]

    def select_fast_path(self) -> None:
        """Use the unguarded fast path if it saves at least `MIN_FAST_PATH_SAVING` operations."""
        fast_path = build_unguarded_fast_path([*self.roots, *self.cached_terms], self.sources)
        operation_count = fast_path.operation_count + len(self.roots) + 1  # 1 for testing the sentinel
        if self.operation_count - operation_count >= MIN_FAST_PATH_SAVING:
            self.unguarded = fast_path.unguarded
            self.nan_sentinel = fast_path.nan_sentinel
            self.operation_count = operation_count


class RowPassSchedule:
    """A lowered program as a list of row passes, specialized to the variability `levels` of its inputs."""

    def __init__(self, program: Program, precision: Precision, levels: Sequence[Variability]) -> None:
        stages, outputs = program.get_lowered(precision)
        self.passes = [RowPass(stage) for stage in stages]

        # Both dictionaries are keyed by operand index.
        self.row_outputs: dict[int, Expr] = {}
        self.stores: dict[int, Expr] = {}
        for index, (output, per_row) in enumerate(zip(outputs, program.per_row, strict=True), len(program.inputs)):
            if per_row:
                self.row_outputs[index] = output
            else:
                self.stores[index] = output
        if self.stores:
            self._assign_stores_to_last_pass()

        roots = list(outputs)
        for row_pass in self.passes:
            if loop := row_pass.loop:
                roots += [*loop.start.values(), *loop.update.values(), loop.continue_condition]
        for row_pass in self.passes:
            roots += row_pass.roots
        self.expressions = walk(roots)
        self.used_inputs = set(program.inputs).intersection(self.expressions)  # the inputs that the kernel uses

        self.levels = dict(zip(program.inputs, levels, strict=True))
        for expr in self.expressions:
            leaf_level = _LEAF_LEVELS.get(expr.op, Variability.UNIFORM)
            self.levels.setdefault(expr, max([leaf_level, *(self.levels[arg] for arg in expr.args)]))

        self._mark_rare_passes(roots)
        self.slots: dict[Expr, int] = {}  # the scratch slot of each cached intermediate
        self._select_cached_terms()
        self.slot_count = self._allocate_slots()
        for row_pass in self.passes:
            row_pass.select_fast_path()

    @classmethod
    def from_program(cls, program: Program, precision: Precision, levels: tuple[Variability, ...]) -> RowPassSchedule:
        """Return the schedule from the shared cache, building it if necessary."""
        key: tuple[object, ...] = (cls, program.digest, precision, levels)
        return get_or_create(key, lambda: cls(program, precision, levels))

    def select_by_level(self, level: Variability, exprs: Iterable[Expr]) -> list[Expr]:
        return [expr for expr in exprs if self.levels[expr] == level]

    def _assign_stores_to_last_pass(self) -> None:
        """Store only in the last pass, because an output may alias an input. Append a pass if the last cannot store."""
        last = self.passes[-1] if self.passes else None
        if last is None or last.loop or any(expr in last.reductions for expr in walk(self.stores.values())):
            self.passes.append(RowPass(ReductionPass({})))
        self.passes[-1].stores = self.stores

    def _mark_rare_passes(self, roots: Sequence[Expr]) -> None:
        """Set `rare_condition` on each pass whose results only the general branch of an `Op.FAST_PATH` reads."""
        per_row_exprs = self.select_by_level(Variability.ROW, self.expressions)
        choices = [expr for expr in per_row_exprs if expr.op == Op.FAST_PATH and not expr.detail]
        conditions = {choice.args[0] for choice in choices}
        if len(conditions) != 1:
            return
        (condition,) = conditions
        fast_roots = substitute(roots, {choice: choice.args[2] for choice in choices})
        always_needed = set(walk([condition, *fast_roots]))
        for row_pass in self.passes:
            if not (row_pass.loop or row_pass.stores) and always_needed.isdisjoint(row_pass.reductions):
                row_pass.rare_condition = condition

    def _select_cached_terms(self) -> None:
        """Set each pass's `sources` and cost, and cache the expensive terms that a later pass uses again."""
        available = {expr for expr in self.expressions if self.levels[expr] < Variability.ELEMENT or not expr.args}
        producers: dict[Expr, RowPass] = {}  # the pass that computes each candidate for caching
        for row_pass in self.passes:
            boundary = available | producers.keys()
            exprs = walk(row_pass.roots, boundary)
            row_pass.sources = [expr for expr in exprs if expr in boundary]
            row_pass.operation_count = len(exprs) - len(row_pass.sources) + len(row_pass.roots)
            for expr in row_pass.sources:
                if expr in producers and expr not in self.slots:
                    self.slots[expr] = len(self.slots)
                    producers[expr].cached_terms.append(expr)

            if row_pass.loop or row_pass.rare_condition is not None:  # it does not run exactly once
                continue
            depths = dict.fromkeys(row_pass.sources, 0)
            for expr in exprs:
                if expr not in depths:
                    depths[expr] = 1 + max(depths[arg] for arg in expr.args)
                    if depths[expr] >= MIN_CACHED_TERM_DEPTH and not expr.is_condition:
                        producers[expr] = row_pass

    def _allocate_slots(self) -> int:
        """Assign slots so that intermediates with disjoint lifetimes share one, and return the number of slots.

        A pass reads an element's intermediates before it writes any, so the last pass that reads a slot may reuse it,
        unless that pass is a loop.
        """
        last_readers = {expr: index for index, row_pass in enumerate(self.passes) for expr in row_pass.sources}
        free_from: dict[int, int] = {}  # for each slot, the index of the first pass that may overwrite it
        for index, row_pass in enumerate(self.passes):
            for expr in row_pass.cached_terms:
                free_slots = (slot for slot, first_free in free_from.items() if first_free <= index)
                slot = next(free_slots, len(free_from))
                self.slots[expr] = slot
                last_reader = last_readers[expr]
                free_from[slot] = last_reader + 1 if self.passes[last_reader].loop else last_reader
        return len(free_from)

    @property
    def cost(self) -> int:
        """The estimated number of instructions per vector, excluding rare passes."""
        return sum(
            (row_pass.operation_count + _PASS_OVERHEAD) * (_ESTIMATED_LOOP_ITERATIONS if row_pass.loop else 1)
            for row_pass in self.passes
            if row_pass.rare_condition is None
        )

    @property
    def is_memory_bound(self) -> bool:
        return self.cost <= MAX_MEMORY_BOUND_COST
