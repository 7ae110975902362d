"""`prepared_method`, which generates an activation's public methods."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from inspect import Parameter
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from nonlin.dispatch import resolver
from nonlin.dispatch.binding import MethodSpec
from nonlin.dispatch.descriptors import MethodDescriptor, is_dynamo_tracing

if TYPE_CHECKING:
    from nonlin.core.activation import Activation


def prepared_method(
    *input_names: str, **keyword_defaults: object
) -> Callable[[Callable[..., object]], Callable[..., Any]]:
    """Return a decorator that replaces a stub `(self, *args, **parameters)` with a dispatching method.

    The method takes `input_names`, then the operation's parameters, and then the keywords in `keyword_defaults`. The
    operation's method of the same name defines what it computes. The stub supplies only the name and the docstring.
    """

    def decorator(stub: Callable[..., object]) -> Callable[..., object]:
        is_call_method = stub.__name__ == "__call__"
        method = MethodSpec("value" if is_call_method else stub.__name__, input_names, keyword_defaults)
        descriptor = None if is_call_method else MethodDescriptor()  # torch.compile needs `__call__` to be a function

        @wraps(stub)
        def call_method(self: Activation, /, *args: object, **kwargs: object) -> object:
            is_numpy_call = args and type(args[0]) is ndarray
            if not is_numpy_call and is_dynamo_tracing():  # Dynamo cannot trace native code
                return resolver.resolve(self, method, args, kwargs)
            return resolver.dispatch_call(descriptor, self, method, args, kwargs)

        vars(call_method)["__signature__"] = _build_signature(stub, method)
        if descriptor is None:
            resolver.GENERATED_CALL_METHODS.append(call_method)
            return call_method
        descriptor.function = call_method
        return descriptor

    return decorator


def _build_signature(stub: Callable[..., object], method: MethodSpec) -> inspect.Signature:
    """Return the signature of `stub` with the method's inputs and keywords added, for `help` and the type stub."""
    self_parameter, var_positional, var_keyword = inspect.signature(stub).parameters.values()
    inputs = [self_parameter.replace(name=name) for name in method.input_names]
    keywords = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default) for name, default in method.keyword_defaults.items()
    ]
    return inspect.Signature([self_parameter, *inputs, var_positional, *keywords, var_keyword])
