"""`Activation`: an operation, together with the values that are bound to its parameters."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Mapping
from inspect import Parameter
from typing import TYPE_CHECKING, Any, Self, SupportsFloat, cast

import numpy as np

from nonlin.dispatch.binding import bind_arguments
from nonlin.interop.numpy import NUMPY
from nonlin.ir.graph import Expr
from nonlin.operations.calls import as_array, check_parameters, is_number
from nonlin.operations.operation import OPTION_NAMES, REQUIRED, Operation


class Activation[OperationT: Operation]:
    """The base class of element-wise, gated and row-wise activations, and of losses."""

    def __init__(self, operation: OperationT, bound: Mapping[str, object] = {}) -> None:
        self.name = operation.name
        self.__name__ = operation.name
        self.__doc__ = operation.doc
        self.bound = dict(bound)  # the parameters that differ from their defaults
        # The arguments that are added to each call. Scalar defaults are compiled in, so they are not included.
        array_defaults = {name: value for name, value in operation.defaults.items() if hasattr(value, "shape")}
        self.presets: dict[str, Any] = array_defaults | self.bound
        self._set_operation(operation)
        # The activations that this one was derived from with `bind` or `gated`, and those derived from it. Both are
        # transitive.
        self._ancestors: list[weakref.ref[Activation[Any]]] = []
        self._descendants: weakref.WeakValueDictionary[int, Activation[Any]] = weakref.WeakValueDictionary()

    def _set_operation(self, operation: OperationT) -> None:
        self.operation = operation
        self.native_cache = (self.presets, operation.native_cache)  # one attribute, so native code needs one lookup

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **parameters: Any) -> Any: ...

    @property
    def kind(self) -> str:
        """One of "elementwise", "gated", "rowwise" and "loss"."""
        return self.operation.kind

    @property
    def formula(self) -> str:
        """The formula, as text."""
        return self.operation.text

    @property
    def derivative_formula(self) -> str:
        """The derivative, as text: an element of the Jacobian for a row-wise function, and the gradient for a loss."""
        return self.operation.derivative_formula

    @property
    def domain(self) -> tuple[str, ...]:
        """The conditions on the parameters, such as "beta > 0"."""
        return tuple(map(str, self.operation.domain))

    @property
    def parameters(self) -> dict[str, Any]:
        """The current default of each parameter."""
        return {**self.operation.defaults, **self.bound}

    def bind(self, *values: Any, **parameters: Any) -> Self:
        """Return the same activation with other defaults."""
        operation = self.operation
        bound = dict(self.bound)
        for name, value in bind_arguments(operation, operation.get_positional_names(()), values, parameters).items():
            default = operation.defaults[name]
            bound[name] = normalize_parameter(name, value)
            is_comparable = isinstance(bound[name], float | int | str) and not hasattr(default, "shape")
            if value is default or (is_comparable and value == default):
                del bound[name]
        check_parameters(operation, bound)
        activation = type(self)(operation, bound)
        self._register_descendant(activation)
        return activation

    def unbind(self, *names: str) -> Self:
        """Return the same activation with the parameters `names` reset to their original defaults."""
        return self.bind(**{name: self.operation.defaults[name] for name in names if name in self.bound})

    def _register_descendant[OtherT: Operation](self, descendant: Activation[OtherT]) -> None:
        """Make later declarations on this activation, or on its ancestors, apply to `descendant` too."""
        descendant.__module__ = self.__module__
        descendant._ancestors = [weakref.ref(self), *(reference for reference in self._ancestors if reference())]
        for reference in descendant._ancestors:
            ancestor = reference()
            if ancestor is not None:
                ancestor._descendants[id(descendant)] = descendant

    def __copy__(self) -> Self:
        return self.__deepcopy__(None)

    def __deepcopy__(self, memo: dict[int, object] | None) -> Self:
        bound = self.bound if memo is None else copy.deepcopy(self.bound, memo)
        duplicate = type(self)(self.operation, bound)
        duplicate.__module__ = self.__module__
        return duplicate

    def __repr__(self) -> str:
        return self._format_call(self.name)

    def _format_call(self, name: str) -> str:
        """Return `name` followed by the bound parameters, in the syntax that `nl.get` parses."""
        keywords = []
        for parameter in self.operation.defaults:
            if parameter in self.bound:
                value = self.bound[parameter]
                literal = value.tolist() if hasattr(value, "tolist") else value
                keywords.append(f"{parameter}={literal!r}")
        return f"{name}({', '.join(keywords)})" if keywords else name

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Activation) or repr(self) != repr(other):
            return False
        return self.operation is other.operation or self.operation.digest == other.operation.digest

    def __hash__(self) -> int:
        return hash(self.name)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        return self  # help() treats a descriptor as a function, and shows its signature

    @property
    def __signature__(self) -> inspect.Signature:
        defaults = {**dict.fromkeys(self.operation.data, REQUIRED), **self.parameters}
        positional_names = self.operation.get_positional_names(self.operation.data)
        parameters = []
        for name, default in defaults.items():
            passing_style = Parameter.POSITIONAL_OR_KEYWORD if name in positional_names else Parameter.KEYWORD_ONLY
            parameters.append(Parameter(name, passing_style, default=default))
        for parameter in inspect.signature(type(self).__call__).parameters.values():
            if parameter.kind is Parameter.KEYWORD_ONLY and parameter.name not in defaults:
                parameters.append(parameter)
        return inspect.Signature(parameters, __validate_parameters__=False)


def normalize_parameter(name: str, value: object) -> object:
    """Convert a parameter to a float or a NumPy array. Leave options, expressions and other arrays unchanged."""
    if name in OPTION_NAMES or value is None or value is REQUIRED:
        return value
    if name != "where" and is_number(value):
        return float(cast(SupportsFloat, value))
    is_other_array = hasattr(value, "shape") and type(value) is not np.ndarray
    if isinstance(value, Expr) or is_other_array:
        return value
    return as_array(NUMPY, name, value)
