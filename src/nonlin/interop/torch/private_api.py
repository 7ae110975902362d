"""Every private PyTorch name that nonlin reads or writes.

A PyTorch release may change any of these without notice, so no other module uses them, and each has a test. Functions
that run on every call are direct aliases, which add no Python frame. Importing this module does not import Dynamo.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self, cast

import torch
from torch import _C, Tensor, nn
from torch._subclasses import fake_tensor, functional_tensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

# Dispatch state

are_functorch_transforms_active = _C._are_functorch_transforms_active
is_jit_tracing = _C._is_tracing
count_dispatch_modes = _C._len_torch_dispatch_stack
is_torch_function_mode_enabled = _C._is_torch_function_mode_enabled
is_any_autocast_enabled = _C._is_any_autocast_enabled

# Context managers.
disable_dispatch_modes = _python_dispatch._disable_current_modes
disable_torch_function = _C.DisableTorchFunction
disable_torch_function_subclass = _C.DisableTorchFunctionSubclass
set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled

# Two module-level variables as (function, argument) pairs, with which native code reads them without a Python frame.
FORWARD_AD_LEVEL_LOOKUP = (vars(forward_ad).get, "_current_level")
DISPATCH_MODE_FLAG_LOOKUP = (vars(_python_dispatch).get, "_is_in_torch_dispatch_mode")


def is_plain_eager_mode() -> bool:
    """Return whether no dispatch mode, forward-mode AD level, `torch.func` transform or JIT tracer is active."""
    return not (
        _python_dispatch._is_in_torch_dispatch_mode
        or count_dispatch_modes()
        or forward_ad._current_level >= 0
        or are_functorch_transforms_active()
        or is_jit_tracing()
    )


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_pre_dispatch_active() -> bool:
    """Return whether operators are intercepted before autograd and decomposition, as by `torch.export`."""
    return _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)


def is_proxy_mode_active() -> bool:
    """Return whether `make_fx` is recording a graph, for `torch.compile` or for any other caller."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def is_functionalize_active() -> bool:
    """Return whether `torch.func.functionalize` is among the active transforms."""
    interpreters = _C._functorch.get_interpreter_stack() or ()
    return any(interpreter.key() == _C._functorch.TransformType.Functionalize for interpreter in interpreters)


def has_tracing_context() -> bool:
    """Return whether `torch.compile` or `torch.export` is tracing."""
    return torch._guards.TracingContext.try_get() is not None


def get_saved_tensors_hooks() -> object:
    """Return the (pack, unpack) pair of the innermost `saved_tensors_hooks` context, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


# Tensors

FakeTensor = fake_tensor.FakeTensor
FunctionalTensor = functional_tensor.FunctionalTensor
is_fake_tensor = fake_tensor.is_fake


def get_version(tensor: Tensor) -> int:
    """Return the counter that every in-place operation on `tensor` increments."""
    return tensor._version


def get_view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor that `tensor` is a view of, or None if it is not a view."""
    return tensor._base


def is_modifiable_view(view: Tensor) -> bool:
    """Return False for a view that autograd forbids to modify in place, such as an output of `unbind`."""
    return _C._autograd._get_creation_meta(view) == _C._autograd.CreationMeta.DEFAULT


def get_storage_use_count(storage: torch.UntypedStorage) -> int:
    """Return the C++ reference count of `storage`, to which each tensor on it adds one."""
    return _C._storage_Use_Count(storage._cdata)


def get_jagged_layout(tensor: Tensor) -> tuple[Tensor, Tensor | None, int, int | None, int | None]:
    """Return the arguments after `values` with which `nested_tensor_from_jagged` reproduces the layout of `tensor`."""
    jagged = cast("torch.nested._internal.nested_tensor.NestedTensor", tensor)
    min_length = cast("int | None", jagged._maybe_min_seqlen)  # or a SymInt, which is accepted in place of an int
    max_length = cast("int | None", jagged._maybe_max_seqlen)
    return jagged.offsets(), jagged.lengths(), jagged._ragged_idx, min_length, max_length


# Modules

type ModuleCall = Callable[..., object]


def get_child_dict(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the mutable dictionary of direct children. Unlike `named_children`, it includes None and duplicates."""
    return module._modules


def get_parameter_dict(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the mutable dictionary of direct parameters, including those registered as None."""
    return module._parameters


def get_buffer_dict(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the mutable dictionary of direct buffers, including those registered as None."""
    return module._buffers


def set_child_dict(module: nn.Module, children: dict[str, nn.Module | None]) -> None:
    module._modules = children


def set_parameter_dict(module: nn.Module, parameters: dict[str, nn.Parameter | None]) -> None:
    module._parameters = parameters


def set_buffer_dict(module: nn.Module, buffers: dict[str, Tensor | None]) -> None:
    module._buffers = buffers


def has_registered_members(module: nn.Module) -> bool:
    """Return whether `module` has a child, a parameter or a buffer, even one that is registered as None."""
    return bool(module._modules or module._parameters or module._buffers)


def has_hooks(module: nn.Module) -> bool:
    """Return whether a forward or backward hook or pre-hook is registered on `module` itself."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Return whether a forward or backward hook or pre-hook is registered for all modules."""
    registry = nn.modules.module
    return bool(
        registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
    )


def share_hooks(source: nn.Module, destination: nn.Module) -> None:
    """Give `destination` the non-empty hook dictionaries of `source`. They are not copied, so handles stay valid."""
    vars(destination).update({name: hooks for name, hooks in vars(source).items() if "_hook" in name and hooks})


def get_default_call(module: nn.Module) -> ModuleCall:
    """Return the method that runs the hooks and `forward`, which `module(...)` calls unless there is an override."""
    return module._call_impl


def get_call_override(module: nn.Module) -> ModuleCall | None:
    """Return the function that `module(...)` calls in place of the default. `Module.compile` sets one."""
    return module._compiled_call_impl


def set_call_override(module: nn.Module, override: ModuleCall | None) -> None:
    """Set the function that `module(...)` calls, or remove it if `override` is None. Copies and pickles omit it."""
    if override is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        module._compiled_call_impl = override


class ConversionAwareModule(nn.Module):
    """A module that is notified of `to`, `half`, `to_empty` and the other conversions, which have no public hook."""

    def _convert_tensor_attributes(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Apply `convert` to the tensors that are neither parameters nor buffers."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._convert_tensor_attributes(fn)
        return super()._apply(fn, recurse)


def register_quantizable_subclass(subclass: type[nn.Module], base_class: type[nn.Module]) -> None:
    """Make eager-mode quantization, which looks up modules by exact class, treat `subclass` like `base_class`."""
    mappings = sys.modules.get("torch.ao.quantization.quantization_mappings")
    if mappings is None:
        return
    for table in (mappings.DEFAULT_STATIC_QUANT_MODULE_MAPPINGS, mappings.DEFAULT_MODULE_TO_ACT_POST_PROCESS):
        if base_class in table:
            table[subclass] = table[base_class]


@contextmanager
def wrap_reentrant_checkpoint(wrap: Callable[[ModuleCall], ModuleCall]) -> Iterator[None]:
    """Replace the function that `checkpoint(use_reentrant=True)` calls with `wrap(function)`, in every thread.

    That function takes `(run_function, preserve_rng_state, *args)`. The caller must serialize concurrent uses.
    """
    from torch.utils.checkpoint import CheckpointFunction

    previous_override = vars(CheckpointFunction).get("apply")  # Normally None: `apply` is inherited.
    CheckpointFunction.apply = wrap(CheckpointFunction.apply)
    try:
        yield
    finally:
        if previous_override is None:
            del CheckpointFunction.apply
        else:
            CheckpointFunction.apply = previous_override


# The compiler and the extension module


def is_dynamo_imported() -> bool:
    """Return whether Dynamo is loaded. If not, nothing has been compiled; importing it takes seconds."""
    return "torch._dynamo" in sys.modules


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Return whether `module` is the result of `torch.compile(other_module)`, without importing Dynamo."""
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo is not None and isinstance(module, dynamo.OptimizedModule)


def wrap_operator_call[**P, R](overload: object, wrap: Callable[[Callable[P, R]], Callable[P, R]]) -> None:
    """Replace the function through which an operator overload enters the dispatcher with `wrap(function)`."""
    operator = cast("torch._ops.OpOverload[P, R]", overload)
    operator._op = wrap(operator._op)


def get_extension_path() -> str:
    """Return the path of PyTorch's extension module, whose dependencies include its OpenMP runtime."""
    return _C.__file__
