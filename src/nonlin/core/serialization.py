"""Pickling of activations. A pickle refers to `nonlin.restore_activation`, and otherwise holds plain data.

An operation is stored as one of:

- its name, if it is in the catalog;
- `("gated", stored element-wise operation)`;
- the tuple that `FormulaOperation.serialize` returns.
"""

import copyreg
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import Any

import numpy as np

from nonlin.caching import compute_digest, get_or_create
from nonlin.core import registry
from nonlin.core.activation import Activation
from nonlin.core.activation_types import ACTIVATION_TYPES
from nonlin.core.decorators import create_operation
from nonlin.ir import reductions, serialization, special
from nonlin.ir.formula import Formula
from nonlin.operations.elementwise import ElementwiseOperation, GatedOperation
from nonlin.operations.formula_operation import FormulaOperation
from nonlin.operations.operation import BUILT_IN_OPERATIONS, REQUIRED, Operation
from nonlin.operations.validation import parse_conditions

FORMAT = 2

type StoredArray = tuple[str, tuple[int, ...], tuple[float, ...]]  # dtype name, shape, flattened values
type StoredDefault = StoredArray | float | str | None

# The names under which pickles refer to the formulas that are not in the catalog. They are part of the format.
_STORED_FORMULAS = {
    "atan": special.atan,
    "cosh": special.cosh,
    "erf": special.erf,
    "erfc": special.erfc,
    "max": reductions.masked_max,
    "mean": reductions.masked_mean,
    "min": reductions.masked_min,
    "rsqrt": special.rsqrt,
    "sinh": special.sinh,
    "sum": reductions.masked_sum,
    "weigh": special.multiply_no_nan,
}


@cache
def _get_built_in_formulas() -> dict[str, Formula]:
    """Return the formulas that are stored by name, so that a pickle benefits from later improvements to them."""
    catalog_formulas = {
        operation.formula.name: operation.formula
        for operation in BUILT_IN_OPERATIONS.values()
        if isinstance(operation, FormulaOperation)
    }
    return _STORED_FORMULAS | catalog_formulas


def _reduce_activation(activation: Activation) -> tuple[Callable[..., Activation], tuple[object, ...]]:
    return restore_activation, (FORMAT, _serialize_operation(activation.operation), activation.bound)


def _serialize_operation(operation: Operation) -> Hashable:
    if BUILT_IN_OPERATIONS.get(operation.name) is operation:
        return operation.name
    if isinstance(operation, GatedOperation) and operation.gate_operation:
        return "gated", _serialize_operation(operation.gate_operation)
    return operation.serialize(_get_built_in_formulas())


def restore_activation(version: int, stored_operation: Hashable, bound: dict[str, object]) -> Activation:
    """Rebuild a pickled activation. An unchanged built-in activation is restored as the catalog's own object."""
    if version > FORMAT:
        raise ValueError(
            f"this activation was stored in format {version} by a newer nonlin; this version reads up to {FORMAT}"
        )
    operation = _restore_operation(stored_operation)
    catalog_activation = registry.catalog().get(operation.name)
    if not bound and catalog_activation is not None and catalog_activation.operation is operation:
        return catalog_activation
    return ACTIVATION_TYPES[operation.kind](operation).bind(**bound)


def _restore_operation(stored: Any) -> Operation:
    if isinstance(stored, str):
        return BUILT_IN_OPERATIONS[stored]
    if stored[0] == "gated":
        gate_operation = _restore_operation(stored[1])
        assert isinstance(gate_operation, ElementwiseOperation)
        return gate_operation.gated
    if stored[0] == "elementwise":  # format 1 stores the last item's fields without their names
        fields = tuple(zip(("output_domain", "saves_output"), stored[-1], strict=True))
        stored = (*stored[:-1], fields)
    # Share the operation, so that a worker process that receives it with each task compiles it only once.
    return get_or_create(compute_digest(stored), lambda: _restore_formula_operation(*stored[1:]))


def _restore_formula_operation(
    stored_formulas: tuple[Any, ...],
    doc: str,
    text: str,
    stored_defaults: Iterable[tuple[str, StoredDefault]],
    domain: tuple[str, ...],
    stored_fields: Iterable[tuple[str, Any]],
) -> FormulaOperation:
    formula, *output_derivatives = serialization.decode(stored_formulas, _get_built_in_formulas())
    defaults = {name: _restore_default(value) for name, value in stored_defaults}
    fields = dict(stored_fields)
    formula.derivative_text = fields.pop("slope_text", "")
    if output_derivatives:
        fields["output_derivative"] = output_derivatives[0]
        fields["output_domain"] = parse_conditions(defaults, fields["output_domain"])
    conditions = parse_conditions(defaults, domain)
    return create_operation(formula, defaults, name=formula.name, doc=doc, text=text, domain=conditions, **fields)


def _restore_default(stored: StoredDefault) -> object:
    if stored is None:
        return REQUIRED
    if isinstance(stored, tuple):
        dtype_name, shape, values = stored
        return np.array(values, dtype_name).reshape(shape)
    return None if stored == "optional" else stored


restore_activation.__module__ = "nonlin"  # the path that pickles store
for _activation_type in ACTIVATION_TYPES.values():
    copyreg.pickle(_activation_type, _reduce_activation)
