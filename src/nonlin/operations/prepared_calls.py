"""Preparing a call once for each signature, and running it on an array adapter."""

from __future__ import annotations

from collections.abc import Mapping

from nonlin.kernels import dtypes
from nonlin.kernels.operand_spec import OperandSpec, get_shape
from nonlin.operations.array_adapter import ArrayAdapter
from nonlin.operations.call_builder import SCALAR_SPEC, CallBuilder, Placeholder, ResultSpec
from nonlin.operations.calls import Call, CallResult, PreparedCall, as_array, is_number
from nonlin.operations.operation import DOMAIN_ERROR_TEMPLATE

# One operand's part of a signature: an array's spec, the value of a compiled-in scalar, or another scalar's class.
type OperandSignature = OperandSpec | float | type


def run_on_adapter[ArrayT](adapter: ArrayAdapter[ArrayT], call: Call) -> CallResult:
    """Convert the operands to the adapter's arrays, and run the prepared call for their signature."""
    operands = {
        name: value if _is_scalar_operand(call, name, value) else as_array(adapter, name, value)
        for name, value in call.operands.items()
    }
    prepared = prepare_call(adapter, call._replace(operands=operands))
    value = prepared.run(*operands.values()) if call.out is None else prepared.run(*operands.values(), call.out)
    used_original_operands = all(operand is call.operands[name] for name, operand in operands.items())
    return CallResult(value, prepared, used_original_operands)


def prepare_call[ArrayT](adapter: ArrayAdapter[ArrayT], call: Call) -> PreparedCall:
    """Return the prepared call for the signature of `call`, whose operands are scalars or the adapter's arrays."""
    operand_signatures: dict[str, OperandSignature] = {}
    for name, value in call.operands.items():
        if not _is_scalar_operand(call, name, value):
            operand_signatures[name] = OperandSpec.from_shape(adapter.get_dtype(value), get_shape(value))
        elif repr(float(value)) in map(repr, call.operation.special_values.get(name, ())):  # -0.0 differs from 0.0
            operand_signatures[name] = float(value)
        else:
            operand_signatures[name] = type(value)
    options_text = repr(call.options)  # unlike ==, this distinguishes 1, 1.0 and True
    signature = (adapter, call.method, options_text, call.out is None, *operand_signatures.items())
    return call.operation.signature_cache.get_or_create(
        signature, lambda: _build_prepared_call(adapter, call, operand_signatures)
    )


def _is_scalar_operand(call: Call, name: str, value: object) -> bool:
    """Return whether `value` is passed to kernels as a float. The main input, `where` and `target` never are."""
    return name not in (call.operation.data[0], "where", "target") and (type(value) is float or is_number(value))


def _build_prepared_call[ArrayT](
    adapter: ArrayAdapter[ArrayT], call: Call, operand_signatures: Mapping[str, OperandSignature]
) -> PreparedCall:
    operation = call.operation
    special_values = {name: value for name, value in operand_signatures.items() if isinstance(value, float)}
    builder = CallBuilder(
        adapter,
        call.options,
        example_operands=call.operands,
        row_axes=call.get_row_axes(len(get_shape(call.main_input))),
        has_out=call.out is not None,
        constants=operation.constants | special_values,
    )
    argument_names = _declare_arguments(builder, operand_signatures)

    mask_spec = operand_signatures.get("where")
    if isinstance(mask_spec, OperandSpec) and mask_spec.dtype is not None and dtypes.get_kind(mask_spec.dtype) != "b":
        raise TypeError(f"where must be boolean (True includes an element), got dtype {call.operands['where'].dtype}")
    builder.add_domain_checks(operation.name, operation.get_conditions(builder.operands), DOMAIN_ERROR_TEMPLATE)
    for name in operation.vectors:
        if name in operand_signatures:
            builder.unstack_vector(name, operation.get_symbol_names(name))

    method_result: ResultSpec | tuple[ResultSpec, ...] = getattr(operation, call.method)(builder)
    if isinstance(method_result, ResultSpec):
        (result,) = _convert_results(builder, (method_result,))
        return PreparedCall(adapter, builder.steps.compile_function(argument_names, result.value.name), (result,))
    results = _convert_results(builder, method_result)
    result_names = [result.value.name for result in results]
    return PreparedCall(adapter, builder.steps.compile_function(argument_names, result_names), results)


def _declare_arguments(builder: CallBuilder, operand_signatures: Mapping[str, OperandSignature]) -> list[str]:
    """Fill in `builder.operands`, and return the variables that receive the prepared call's arguments."""
    argument_names = []
    for name, signature in operand_signatures.items():
        variable = builder.steps.add_variable()
        argument_names.append(variable)
        if isinstance(signature, OperandSpec):
            builder.operands[name] = Placeholder(variable, signature)
        elif signature is float:
            builder.operands[name] = Placeholder(variable, SCALAR_SPEC)
        elif isinstance(signature, type):
            builder.operands[name] = builder.add_step(float, Placeholder(variable, SCALAR_SPEC))
        # Otherwise the value is compiled in, and the argument is unused.
    if builder.has_out:
        argument_names.append(builder.out_variable)
    return argument_names


def _convert_results(builder: CallBuilder, results: tuple[ResultSpec, ...]) -> tuple[ResultSpec, ...]:
    """Add the adapter's final conversion of each result, except for the one that is written to `out`."""
    converted_results = []
    for index, result in enumerate(results):
        is_out = builder.has_out and index == 0
        convert = None if is_out else builder.adapter.get_result_converter(result.value.spec)
        if convert:
            result = result._replace(value=builder.add_step(convert, result.value))
        converted_results.append(result)
    return tuple(converted_results)
