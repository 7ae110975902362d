"""Evaluation of a `KernelSpec` with an array library's own operations, for traced PyTorch, JAX and the Array API."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nonlin.array_types import Array
from nonlin.ir.elementary import SINGLE
from nonlin.ir.graph import Expr, walk
from nonlin.ir.opcodes import Op
from nonlin.ir.reduction_schedule import MAX_ITERATIONS, ReductionLoop, ReductionPass
from nonlin.kernels.dtypes import FLOAT64, DType, get_working_dtype
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.operand_spec import OperandSpec
from nonlin.kernels.results import unwrap_single_result

type Values[ArrayT] = dict[Expr, ArrayT]  # the expressions that have been evaluated
type LoopStep[ArrayT] = Callable[[list[ArrayT]], tuple[list[ArrayT], ArrayT]]

_OPERATORS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.NEG: operator.neg,
    Op.FMA: lambda a, b, c: a * b + c,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
}
# Every other operation's value is the name of its Array API function.
_FUNCTION_NAMES = {Op.AND: "logical_and", Op.OR: "logical_or", Op.NOT: "logical_not"}


class Evaluator[ArrayT: Array]:
    """One evaluation of `spec` in the Array API namespace `xp`. Subclasses override the library-specific steps."""

    def __init__(self, xp: Any, widest_float: DType, spec: KernelSpec, operands: Sequence[ArrayT | float]) -> None:
        self.xp = xp
        self.widest_float = widest_float
        self.spec = spec
        self.operands = operands
        self.shape = spec.compute_shape(operands)
        self.axes = spec.axes
        self.precision = spec.get_precision(spec.get_row_length(self.shape)) if widest_float == FLOAT64 else SINGLE
        self.working_dtype = self.to_library_dtype(get_working_dtype(self.precision))

    def run(self) -> ArrayT | tuple[ArrayT, ...]:
        """Return the kernel's outputs. None of them may have summed axes: see `build_reducing_runner`."""
        spec = self.spec
        values: Values[ArrayT] = {}
        for variable, operand_spec, operand in zip(spec.program.inputs, spec.inputs, self.operands, strict=True):
            array = self._convert_input(operand_spec, operand)
            values[variable] = array if variable.is_condition else self.xp.astype(array, self.working_dtype, copy=False)
        arrays_in_use = list(values.values())

        stages, outputs = spec.program.get_lowered(self.precision, for_array_library=True)
        for stage in stages:
            if isinstance(stage, ReductionLoop):
                self.run_reduction_loop(stage, values)
            else:
                self.run_reduction_pass(stage, values)

        results = []
        for array, output_spec in zip(self.evaluate(outputs, values), spec.outputs, strict=True):
            is_alias = any(array is other for other in arrays_in_use)
            arrays_in_use.append(array)
            results.append(self._convert_output(output_spec, array, is_alias))
        return unwrap_single_result(results)

    def _convert_input(self, operand_spec: OperandSpec, operand: Any) -> ArrayT:
        # `operand` may also be a symbolic scalar, so only its attributes distinguish it from an array.
        if hasattr(operand, "shape"):
            return self.expand_to_full_rank(operand_spec.align_array(operand))
        return self.make_constant(operand)

    def _convert_output(self, output_spec: OperandSpec, array: ArrayT, is_alias: bool) -> ArrayT:
        """Give `array` the output's shape and dtype. The result is never a view, an input or another output."""
        full_rank_shape = output_spec._replace(axes=self.spec.broadcast_spec.axes).resolve_shape(self.shape)
        if array.shape != full_rank_shape:
            array = self.xp.broadcast_to(array, full_rank_shape)
            is_alias = True
        if len(output_spec.axes) < len(full_rank_shape):
            array = self.xp.reshape(array, output_spec.resolve_shape(self.shape))
            is_alias = True
        assert output_spec.dtype is not None
        return self.xp.astype(array, self.to_library_dtype(output_spec.dtype), copy=is_alias)

    def expand_to_full_rank(self, array: ArrayT) -> ArrayT:
        """Prepend dimensions of length 1, because JAX can be configured to reject implicit rank promotion."""
        if 0 < array.ndim < len(self.shape):
            new_axes = [None] * (len(self.shape) - array.ndim)
            return array[(*new_axes, ...)]
        return array

    def to_library_dtype(self, dtype: DType) -> Any:
        return getattr(self.xp, (self.widest_float if dtype == FLOAT64 else dtype).name)

    def make_constant(self, value: float) -> ArrayT:
        return self.xp.asarray(self.precision.round(value), dtype=self.working_dtype)

    def make_position_array(self) -> ArrayT:
        """Return each element's index along the row axis, in the working dtype."""
        (axis,) = self.axes
        positions = self.xp.astype(self.xp.arange(self.shape[axis]), self.working_dtype)
        trailing_dims = (1,) * (-1 - axis)
        return self.expand_to_full_rank(self.xp.reshape(positions, (-1, *trailing_dims)))

    def apply_operation(self, op: Op, args: Sequence[ArrayT]) -> ArrayT:
        if op in _OPERATORS:
            return _OPERATORS[op](*args)
        return getattr(self.xp, _FUNCTION_NAMES.get(op, op))(*args)

    def reduce_rows(self, op: Op, term: ArrayT) -> ArrayT:
        """Apply `Op.ROW_SUM` or `Op.ROW_MAX`, keeping the row axes. The maximum of an empty row is -inf."""
        term = self.xp.broadcast_to(term, self.shape)
        if not self.axes:
            return term
        if op == Op.ROW_MAX and all(self.shape[axis] != 0 for axis in self.axes):
            return self.xp.max(term, axis=self.axes, keepdims=True)
        total = self.xp.sum(term, axis=self.axes, keepdims=True)
        return total if op == Op.ROW_SUM else total - math.inf

    def run_while_loop(self, step: LoopStep[ArrayT], state: list[ArrayT]) -> list[ArrayT]:
        """Apply `step`, which returns the next state and a mask of the unconverged rows, until all have converged."""
        for _ in range(MAX_ITERATIONS):
            state, should_continue = step(state)
            if not self.xp.any(should_continue):
                break
        return state

    def evaluate(self, roots: Iterable[Expr], values: Values[ArrayT]) -> list[ArrayT]:
        """Return the arrays for `roots`, and add every newly evaluated expression to `values`."""
        roots = list(roots)
        for expr in walk(roots, stop=values):
            if expr in values:
                continue
            if expr.op == Op.CONST:
                values[expr] = self.make_constant(expr.detail)
            elif expr.op == Op.POSITION:
                values[expr] = self.make_position_array()
            else:
                values[expr] = self.apply_operation(expr.op, [values[arg] for arg in expr.args])
        return [values[root] for root in roots]

    def run_reduction_pass(self, reduction_pass: ReductionPass, values: Values[ArrayT]) -> None:
        for variable, (op, term) in reduction_pass.reductions.items():
            values[variable] = self.reduce_rows(op, self.evaluate([term], values)[0])

    def run_reduction_loop(self, loop: ReductionLoop, values: Values[ArrayT]) -> None:
        def run_iteration(state: list[ArrayT]) -> tuple[list[ArrayT], ArrayT]:
            loop_values = values | dict(zip(loop.start, state, strict=True))
            self.run_reduction_pass(loop.reduction_pass, loop_values)
            updates = [loop.update[variable] for variable in loop.start]
            *next_state, should_continue = self.evaluate([*updates, loop.continue_condition], loop_values)
            return next_state, should_continue

        initial_state = self.evaluate(loop.start.values(), values)
        final_state = self.run_while_loop(run_iteration, initial_state)
        values.update(zip(loop.start, final_state, strict=True))
