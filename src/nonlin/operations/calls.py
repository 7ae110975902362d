"""A call with its arguments bound to names, its result, and the conversion of its operands."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nonlin.kernels import dtypes
from nonlin.kernels.operand_spec import Axes
from nonlin.kernels.results import as_tuple
from nonlin.operations.array_adapter import ArrayAdapter
from nonlin.operations.call_builder import ResultSpec, check_vector_shape
from nonlin.operations.operation import DOMAIN_ERROR_TEMPLATE, OPTION_NAMES, Operation
from nonlin.operations.validation import enforce_check, group_conditions

if TYPE_CHECKING:
    from nonlin.core.activation import Activation

_MAX_INTEGER_BITS = 1023  # a longer integer may overflow float64
_DTYPE_KIND_NAMES = {"c": "complex numbers", "U": "strings", "S": "strings", "T": "strings", "O": "Python objects"}


class Call(NamedTuple):
    """One call of an activation's method.

    The operands may come from several libraries, so they have no static type until an `ArrayAdapter` converts them.
    """

    operation: Operation
    method: str  # value, derivative, vjp, jvp, jacobian or value_and_grad
    operands: dict[str, Any]  # the arguments that can be arrays, starting with the main input; omits unset ones
    options: dict[str, Any]  # the other arguments: axis, order, wrt, ...
    out: Any = None
    activation: Activation | None = None  # the object whose method was called
    is_serial: bool = False  # use one thread, because the caller's scheduler already runs one task per core

    @property
    def main_input(self) -> Any:
        """The main input: `x`, `gate`, or a loss's prediction."""
        return self.operands[self.operation.data[0]]

    @property
    def broadcast_operands(self) -> dict[str, Any]:
        """The operands that broadcast against each other, which excludes vector parameters."""
        return {name: value for name, value in self.operands.items() if name not in self.operation.vectors}

    def get_row_axes(self, ndim: int) -> Axes:
        return self.operation.get_row_axes(self.options, ndim)

    def with_operands(self, **operands: object) -> Call:
        return self._replace(operands=self.operands | operands)

    def try_unwrapped_call[ArrayT](self, array: ArrayT) -> ArrayT | None:
        """Call the activation on `array`, the data of the container that is the main input.

        This fast path applies if the result has the input's shape and no labels need aligning. Otherwise return None.
        """
        preserves_shape = self.method == "value" and self.operation.kind != "loss" and "keepdims" not in self.options
        if not preserves_shape or self.out is not None or self.activation is None:
            return None
        other_operands = dict([*self.operands.items()][1:])
        argument_types = {*map(type, other_operands.values()), type(self.options.get("axis", 0))}
        if not argument_types <= {float, int}:
            return None
        return self.activation(array, **other_operands, **self.options)


class PreparedCall(NamedTuple):
    """The compiled steps that serve every call with one signature."""

    adapter: ArrayAdapter[Any]
    run: Callable[..., object]  # takes the operands in order, and then `out` if the call has one
    results: tuple[ResultSpec, ...]


class CallResult(NamedTuple):
    value: Any  # an array or container of the operands' library, or a tuple of them
    prepared: PreparedCall | None = None
    used_original_operands: bool = False  # `prepared` ran on the call's own operands, with none converted

    def wrap_arrays[ArrayT](self, wrap: Callable[[ArrayT, ResultSpec], object]) -> CallResult:
        """Return this result with `wrap` applied to each array whose dimensions correspond to the call's axes."""
        assert self.prepared
        pairs = zip(as_tuple(self.value), self.prepared.results, strict=True)
        arrays = tuple([array if result.is_unaligned else wrap(array, result) for array, result in pairs])
        return CallResult(arrays if type(self.value) is tuple else arrays[0], self.prepared)

    def with_out(self, out: object) -> CallResult:
        """Return this result with its first array replaced by `out`, which already holds the same values."""
        value = (out, *self.value[1:]) if type(self.value) is tuple else out
        return CallResult(value, self.prepared)


type CallRunner = Callable[[Call], CallResult]


def is_number(value: object) -> bool:
    """Return whether `value` is a real Python scalar, NumPy scalar or 0-d NumPy array."""
    if isinstance(value, np.generic) or (type(value) is np.ndarray and not value.ndim):
        return dtypes.get_kind(value.dtype) in "fiub"
    if isinstance(value, int):
        return value.bit_length() <= _MAX_INTEGER_BITS
    return isinstance(value, numbers.Real)


def as_array[ArrayT](adapter: ArrayAdapter[ArrayT], name: str, value: object) -> ArrayT:
    """Convert the operand `name` to an array of real numbers, or raise an error that names it."""
    try:
        array: Any = adapter.asarray(value)  # a NumPy array if `value` is not numeric
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"{name} is not usable: {error}") from error
    dtype = adapter.get_dtype(array)
    if dtypes.get_kind(dtype) in "fiub":
        return array
    if isinstance(value, int | list | tuple) and dtype.kind == "O" and all(map(is_number, array.flat)):
        return as_array(adapter, name, array.astype(float))  # integers beyond 64 bits
    contents = _DTYPE_KIND_NAMES.get(dtype.kind, array.dtype)
    raise TypeError(f"{name} must hold real numbers of up to 64 bits, got {contents} (dtype {array.dtype})")


def check_parameters(operation: Operation, parameters: Mapping[str, Any]) -> None:
    """Raise ValueError if `parameters` violate the operation's domain.

    Only floats and NumPy arrays are checked here. Arrays of other libraries are checked when a call uses them.
    """
    for name, value in parameters.items():
        if name in operation.vectors:
            check_vector_shape(name, operation.vectors[name], np.shape(value))
    all_values = {**operation.defaults, **parameters}
    values = {name: value for name, value in all_values.items() if type(value) in (float, np.ndarray)}
    conditions = [
        condition
        for condition in operation.get_conditions([name for name in parameters if name not in OPTION_NAMES])
        if all(name in values for name in condition.names)
    ]
    for domain in group_conditions(operation.name, conditions, list(values), DOMAIN_ERROR_TEMPLATE):
        enforce_check(domain, *[values[name] for name in domain.names])
