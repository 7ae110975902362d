"""A call inside another formula, where the operands and the results are expressions."""

from collections.abc import Sequence
from typing import Any

from nonlin.array_types import Runner
from nonlin.ir.graph import Expr, as_expr, as_number, substitute
from nonlin.kernels.dtypes import FLOAT64, DType
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.results import unwrap_single_result
from nonlin.operations.array_adapter import ArrayAdapter
from nonlin.operations.calls import Call, CallResult, CallRunner, check_parameters, is_number
from nonlin.operations.prepared_calls import run_on_adapter
from nonlin.operations.rowwise import RowwiseOperation

type _SymbolicArray = Expr | tuple[Expr, ...]  # A vector of coefficients is a tuple.


class SymbolicAdapter(ArrayAdapter[_SymbolicArray]):
    def asarray(self, value: Any) -> _SymbolicArray:
        is_vector = isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1
        return tuple(map(as_number, value)) if is_vector else as_number(value)

    def unstack(self, array: _SymbolicArray) -> Sequence[Expr]:
        assert isinstance(array, tuple)
        return array

    def get_dtype(self, array: object) -> DType:
        return FLOAT64

    def build_runner(self, spec: KernelSpec, has_out: bool) -> Runner[_SymbolicArray]:
        def substitute_operands(*operands: Expr | float) -> Expr | tuple[Expr, ...]:
            replacements = dict(zip(spec.program.inputs, map(as_expr, operands), strict=False))
            return unwrap_single_result(substitute(spec.program.outputs, replacements))

        return substitute_operands


def apply(call: Call, run: CallRunner) -> CallResult:
    operation = call.operation
    is_rowwise = operation.kind == "rowwise"
    if operation.kind == "loss" or call.method == "jacobian" or (is_rowwise and call.method != "value"):
        function_name = operation.name if call.method == "value" else f"{operation.name}.{call.method}"
        raise TypeError(
            f"{function_name} cannot be called inside a formula; "
            "a formula can call activations, and the derivatives of elementwise ones"
        )
    if is_rowwise:
        assert isinstance(operation, RowwiseOperation)
        return CallResult(_inline_rowwise_call(operation, call))
    return run_on_adapter(SymbolicAdapter(), call)


def _inline_rowwise_call(operation: RowwiseOperation, call: Call) -> Expr:
    if "where" in call.operands or call.options["axis"] != -1 or call.options["dtype"] is not None:
        raise TypeError(f"inside a formula, {operation.name} takes axis, where and dtype from that formula's own call")
    numbers = {name: float(value) for name, value in call.operands.items() if is_number(value)}
    check_parameters(operation, numbers)
    symbols = operation.make_symbols(())
    for name, value in call.operands.items():
        components = value if name in operation.vectors else [value]
        symbols.update(zip(operation.get_symbol_names(name), map(as_number, components), strict=True))
    return operation.formula(*operation.build_formula_arguments(symbols, symbols["x"]))
