"""The descriptor that lets the native dispatch cache intercept calls of an activation's methods."""

from collections.abc import Callable
from functools import partial
from sys import modules


def is_dynamo_tracing() -> bool:
    """Return whether torch.compile is tracing the caller, without importing PyTorch."""
    return "torch._dynamo" in modules and modules["torch.compiler"].is_dynamo_compiling()


class MethodDescriptor:
    """A method that behaves like `function`. Unlike a function's, its call slot can be replaced with native code."""

    function: Callable[..., object]

    def __get__(self, activation: object, owner: type | None = None) -> object:
        if activation is not None and is_dynamo_tracing():  # PyTorch 2.11 cannot trace the binding of a method
            return partial(self.function, activation)
        return self.function.__get__(activation, owner)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.function(*args, **kwargs)
