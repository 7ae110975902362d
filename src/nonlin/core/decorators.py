"""The decorators that turn a Python function into an activation or a loss."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from typing import Any, TypedDict, cast, overload

import numpy as np

from nonlin.core.activation import normalize_parameter
from nonlin.core.activation_types import ACTIVATION_TYPES, Elementwise, Loss
from nonlin.ir.formula import Formula, count_operations, expand_row_formulas
from nonlin.ir.graph import MAX_OPERATIONS, Expr, NotAVectorError, as_expr, make_variable, substitute, walk
from nonlin.ir.opcodes import Op
from nonlin.ir.printer import format_expression
from nonlin.ir.rewrites import stabilize, wrap_stabilized
from nonlin.ir.tracing import FormulaFunction, get_vector_name, trace
from nonlin.operations.calls import check_parameters
from nonlin.operations.classification import ClassLoss
from nonlin.operations.elementwise import ElementwiseOperation, GatedOperation
from nonlin.operations.formula_operation import FormulaOperation
from nonlin.operations.losses import ElementwiseLoss
from nonlin.operations.operation import OPTION_NAMES, TANGENT_NAMES
from nonlin.operations.rowwise import RowwiseOperation
from nonlin.operations.validation import Condition, parse_conditions

# The arguments of the activations' methods, which a formula cannot use as parameter names.
_RESERVED_NAMES = {
    *("self", "x", "gate", "up", "target", "grad", "out", "order", "wrt", "from_output", "where"),
    *TANGENT_NAMES.values(),
    *OPTION_NAMES,
}
_RESERVED_ROWWISE_NAMES = {"dim", "dtype"}

_CLASS_LOSS_DEFAULTS = {
    "axis": -1,
    "where": None,
    "weight": None,
    "ignore_index": -100,
    "label_smoothing": 0.0,
    "z_loss": 0.0,
    "softcap": None,
    "reduction": "mean",
}


class _CommonFields(TypedDict):
    """The fields that every `Operation` has."""

    name: str
    doc: str
    text: str
    defaults: Mapping[str, object]
    domain: tuple[Condition, ...]


def _build_common_fields(
    function: Callable[..., object], text: str, defaults: Mapping[str, object], domain: Sequence[str]
) -> _CommonFields:
    return {
        "name": getattr(function, "__name__", "activation").strip("<>"),
        "doc": inspect.cleandoc(function.__doc__ or ""),
        "text": text,
        "defaults": {name: normalize_parameter(name, value) for name, value in defaults.items()},
        "domain": parse_conditions(defaults, domain),
    }


# Only tracing reveals whether a formula is gated or row-wise, so the static type is `Elementwise`, as in the type stub.
@overload
def activation(
    function: FormulaFunction,
    /,
    *,
    derivative: FormulaFunction | None = None,
    formula: str | None = None,
    derivative_formula: str = "",
    domain: Sequence[str] = (),
) -> Elementwise: ...


@overload
def activation(
    *,
    derivative: FormulaFunction | None = None,
    formula: str | None = None,
    derivative_formula: str = "",
    domain: Sequence[str] = (),
) -> Callable[[FormulaFunction], Elementwise]: ...


def activation(
    function: FormulaFunction | None = None,
    /,
    *,
    derivative: FormulaFunction | None = None,
    formula: str | None = None,
    derivative_formula: str = "",
    domain: Sequence[str] = (),
) -> Elementwise | Callable[[FormulaFunction], Elementwise]:
    """Turn a formula of x and its parameters, written with `nonlin.ops`, into an activation. Use it as a decorator.

    The activation is gated if the first two arguments are named `gate` and `up`, row-wise if the formula reduces a
    row, and otherwise element-wise. `derivative` declares an element-wise activation's derivative with respect to x,
    as a formula of the same arguments. `formula` and `derivative_formula` are text for display. `domain` lists
    conditions on the parameters, such as "beta > 0".
    """
    if function is None:
        return partial(
            activation, derivative=derivative, formula=formula, derivative_formula=derivative_formula, domain=domain
        )
    input_names, parameters = _split_signature(function)
    defaults = {parameter.name: parameter.default for parameter in parameters}
    inputs, body = _trace_function(function, input_names, defaults)
    stable_body = stabilize(body)
    fields = _build_common_fields(function, formula or format_expression(body), defaults, domain)

    traced_formula = Formula(fields["name"], inputs, stable_body, derivative_formula)
    if stable_body is not body:
        traced_formula.size = count_operations(body)  # the operation limit applies to the formula as it was written
    if derivative is not None:
        if traced_formula.is_rowwise or len(input_names) > 1:
            raise TypeError(
                "derivative= requires an element-wise formula; in a gated or row-wise one, use ops.stop_gradient"
            )
        traced_formula.declare()(wrap_stabilized(derivative))

    positional_count = sum(parameter.kind is not Parameter.KEYWORD_ONLY for parameter in parameters)
    operation = create_operation(traced_formula, positional=positional_count, **fields)
    _check_defaults(operation)
    result = ACTIVATION_TYPES[operation.kind](operation)
    result.__module__ = getattr(function, "__module__", result.__module__)
    return cast(Elementwise, result)


def create_operation(
    formula: Formula, defaults: Mapping[str, Any], positional: int = 0, **fields: Any
) -> FormulaOperation:
    """Create an element-wise, gated or row-wise operation, according to `formula`.

    `fields` go to its constructor. A row-wise operation gets an `axis` after its first `positional` parameters.
    """
    vector_names = set(map(get_vector_name, formula.inputs))
    default_items: list[tuple[str, object]] = [
        (name, tuple(map(float, default)) if name in vector_names and default.ndim == 1 else default)
        for name, default in defaults.items()
    ]
    x, *parameters = formula.inputs
    is_gated = x.detail.name == "gate"
    if not formula.is_rowwise:
        operation_type = GatedOperation if is_gated else ElementwiseOperation
        return operation_type(formula=formula, defaults=dict(default_items), **fields)

    if is_gated:
        raise TypeError("a gated formula must be element-wise, but this one reduces a row; use two separate calls")
    conflicting_names = _RESERVED_ROWWISE_NAMES & defaults.keys()
    if conflicting_names:
        raise ValueError(f"the parameter name {min(conflicting_names)!r} is reserved in a row-wise activation")
    per_row_parameters = [make_variable(parameter.detail.name, per_row=True) for parameter in parameters]
    reduces = not formula.expand([x, *per_row_parameters]).varies
    default_items.insert(positional, ("axis", -1))
    if reduces:
        default_items.append(("keepdims", False))
    return RowwiseOperation(
        formula=formula, defaults=dict(default_items), positional=positional + 1, reduces=reduces, **fields
    )


def _split_signature(function: FormulaFunction) -> tuple[list[str], list[Parameter]]:
    """Return the canonical names of the formula's inputs, and its parameters."""
    arguments = list(inspect.signature(function).parameters.values())
    is_variadic = any(argument.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD) for argument in arguments)
    if not arguments or is_variadic:
        raise TypeError("a formula must take its input followed by named parameters, without *args or **kwargs")
    is_gated = [argument.name for argument in arguments[:2]] == ["gate", "up"]
    input_names = ["gate", "up"] if is_gated else ["x"]
    parameters = arguments[len(input_names) :]
    for parameter in parameters:
        if parameter.name in _RESERVED_NAMES:
            raise ValueError(f"the parameter name {parameter.name!r} is reserved for the methods of activations")
    return input_names, parameters


def _trace_function(
    function: FormulaFunction, input_names: list[str], defaults: Mapping[str, Any]
) -> tuple[list[Expr], Expr]:
    """Return the formula's variables and its body.

    Each parameter starts as a scalar. If the function indexes or iterates over one, it is traced again with that
    parameter as a vector.
    """
    symbol_names = {name: [name] for name in defaults}
    while True:
        inputs = [make_variable(name) for names in (input_names, *symbol_names.values()) for name in names]
        try:
            return inputs, trace(function, inputs)
        except NotAVectorError as error:
            if error.expr.op != Op.VAR or error.expr.detail.name not in symbol_names:
                raise TypeError(f"cannot trace {getattr(function, '__name__', 'the formula')}: {error}") from None
            name = error.expr.detail.name
            length = len(defaults[name]) if np.ndim(defaults[name]) else 0
            if not 0 < length <= MAX_OPERATIONS:
                raise TypeError(
                    f"{name} is used as a vector, so its default must be a sequence of 1 to {MAX_OPERATIONS} values"
                ) from None
            symbol_names[name] = [f"{name}[{index}]" for index in range(length)]


def _check_defaults(operation: FormulaOperation) -> None:
    """Check that the defaults are in the domain, and that the formula does not read an omitted optional parameter."""
    values = {
        name: np.array(default) if type(default) is tuple else default
        for name, default in operation.defaults.items()
        if default is not None
    }
    check_parameters(operation, values)
    for name, default in operation.defaults.items():
        if default is not None:
            continue
        body = expand_row_formulas(operation.formula.body)
        body_if_omitted = substitute([body], {make_variable(name): as_expr(math.nan)})
        if any(expr.op == Op.CONST and math.isnan(expr.detail) for expr in walk(body_if_omitted)):
            raise TypeError(f"the default of {name} is None, so use it only under ops.where(ops.is_given({name}), ...)")


def elementwise_loss(
    *, formula: str, gradient: str, divides_by_weight: bool = False
) -> Callable[[Callable[..., Expr]], Loss]:
    """Return a decorator that creates a loss with one term per element. See `ElementwiseLoss`."""

    def decorator(function: Callable[..., Expr]) -> Loss:
        prediction_name, _, *weight_names = inspect.signature(function).parameters
        defaults = {**dict.fromkeys(weight_names), "reduction": "mean"}
        operation = ElementwiseLoss(
            **_build_common_fields(function, formula, defaults, ()),
            data=(prediction_name, "target"),
            function=function,
            gradient_text=gradient,
            divides_by_weight=divides_by_weight,
        )
        return Loss(operation)

    return decorator


def class_loss(*, formula: str, gradient: str, domain: Sequence[str]) -> Callable[[Callable[..., Expr]], Loss]:
    """Return a decorator that creates a loss with one term per row of logits. See `ClassLoss`."""

    def decorator(function: Callable[..., Expr]) -> Loss:
        operation = ClassLoss(
            **_build_common_fields(function, formula, _CLASS_LOSS_DEFAULTS, domain),
            data=("logits", "target"),
            function=function,
            gradient_text=gradient,
        )
        return Loss(operation)

    return decorator
