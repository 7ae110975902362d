"""The Python path from a public call to its result.

`resolve` defines what a call means: it binds the arguments, selects the array adapter and runs the prepared call. It
also adds the prepared call to the native dispatch cache, which serves later calls with the same signature.

The environment variable NONLIN_DISPATCH_CACHE=0, which is read at import, disables that cache. Every call then goes
through `resolve`, where a debugger can step through it.

torch.compile traces `resolve` up to `dynamo.apply`, so that part must use only constructs that Dynamo supports.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

from nonlin import interop
from nonlin.caching import add_native_entry
from nonlin.dispatch.binding import MethodSpec, bind_arguments, build_call
from nonlin.dispatch.descriptors import MethodDescriptor, is_dynamo_tracing
from nonlin.fork_safety import compile_lock
from nonlin.operations.calls import Call, PreparedCall

if TYPE_CHECKING:
    from nonlin.core.activation import Activation

IS_CACHE_ENABLED = os.environ.get("NONLIN_DISPATCH_CACHE") != "0"

# The `__call__` functions that `prepared_method` generated. The native cache may bypass only these.
GENERATED_CALL_METHODS: list[Callable[..., object]] = []
_cacheable_call_counter = itertools.count()


def resolve(
    activation: Activation,
    method: MethodSpec,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    cache_key: bytes | None = None,
) -> object:
    """Run a call. After a miss, the native cache passes `cache_key` if it could compute one for the arguments."""
    operation = activation.operation
    positional_names = operation.get_positional_names(method.input_names or operation.data)
    arguments = bind_arguments(operation, positional_names, args, kwargs, method.keyword_defaults)
    call = build_call(operation, method, activation.presets | arguments)
    if is_dynamo_tracing():
        from nonlin.interop.torch import dynamo

        return dynamo.apply(call, interop.run)

    value, prepared, used_original_operands = interop.run(call._replace(activation=activation))
    if IS_CACHE_ENABLED and prepared and used_original_operands and prepared.adapter.supports_native_cache():
        _cache_prepared_call(activation, call, arguments, prepared, cache_key)
    return value


def _dispatch_without_cache(
    descriptor: MethodDescriptor | None,
    activation: Activation,
    method: MethodSpec,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    return resolve(activation, method, args, kwargs)


# The function that methods call. `_enable_native_cache` replaces it with the native lookup.
dispatch_call: Callable[..., object] = _dispatch_without_cache


def _cache_prepared_call(
    activation: Activation,
    call: Call,
    arguments: Mapping[str, object],
    prepared: PreparedCall,
    cache_key: bytes | None,
) -> None:
    if next(_cacheable_call_counter) == 0:  # a program that makes only one call need not compile the cache
        return
    install_call_slot = _enable_native_cache()
    # The key omits the values of floats and arrays, so it cannot identify an option that is one.
    if not cache_key or any(isinstance(option, float) or hasattr(option, "ndim") for option in call.options.values()):
        return

    # Native code sees the values of the arguments followed by those of the presets, and selects operands by index.
    value_names = [*arguments, *activation.presets]
    operand_names = [*call.operands] if call.out is None else [*call.operands, "out"]
    operand_indices = bytes(map(value_names.index, operand_names))
    add_native_entry(call.operation.native_cache, (cache_key, operand_indices, prepared.run))
    if type(activation).__call__ in GENERATED_CALL_METHODS:  # not a subclass's override
        install_call_slot(type(activation))


@cache
def _enable_native_cache() -> Callable[[type], None]:
    """Compile the native lookup, and return the function that installs it in the call slot of a class."""
    global dispatch_call
    with compile_lock:  # a child process that is forked during an import would deadlock on it
        from nonlin.dispatch.native_cache import load_native_cache
    dispatch_call, install_call_slot = load_native_cache(resolve, MethodDescriptor)
    return install_call_slot
