"""Queries about the modes, transforms and tracers that are active around a call, and about its tensors."""

import torch
from torch import Tensor
from torch.nn import Parameter

from nonlin.interop.torch import private_api

PLAIN_TENSOR_TYPES = (Tensor, Parameter)
# These, and the classes that PyTorch's tracers substitute for them. Any other subclass has its own dispatch.
STANDARD_TENSOR_TYPES = (*PLAIN_TENSOR_TYPES, private_api.FakeTensor, private_api.FunctionalTensor)

disable_dispatch_modes = private_api.disable_dispatch_modes
is_plain_eager_mode = private_api.is_plain_eager_mode
is_forward_mode = private_api.is_forward_ad_active
is_transforming = private_api.are_functorch_transforms_active  # under torch.func

# All the global state that a call depends on, which goes into the key of the dispatch cache. Each probe is
# (get_detail, query, *arguments). If `query(*arguments)` is True, the key includes `get_detail()` too, and a detail of
# None bypasses the cache.
CACHE_KEY_PROBES = (
    (lambda: None, private_api.is_torch_function_mode_enabled),
    (lambda: (is_autocasting("cpu"), is_autocasting("cuda")), private_api.is_any_autocast_enabled),
    (None, torch.is_grad_enabled),
    (None, torch.get_default_dtype),
    (None, private_api.are_functorch_transforms_active),
    (None, private_api.is_jit_tracing),
    (None, private_api.count_dispatch_modes),
    (None, *private_api.FORWARD_AD_LEVEL_LOOKUP),
    (None, *private_api.DISPATCH_MODE_FLAG_LOOKUP),
)


def is_autocasting(device_type: str) -> bool:
    # PyTorch 2.11's Dynamo cannot trace `is_autocast_available`.
    has_autocast = device_type in ("cpu", "cuda") or torch.amp.is_autocast_available(device_type)
    return has_autocast and torch.is_autocast_enabled(device_type)


def get_autocast_dtype(device_type: str, dtype: torch.dtype) -> torch.dtype | None:
    """Return the dtype to which autocast converts a matrix product of `dtype`, or None if it does not convert it."""
    is_converted = is_autocasting(device_type) and dtype is not torch.float64
    return torch.get_autocast_dtype(device_type) if is_converted else None


def is_recording() -> bool:
    """Return whether a tracer or a dispatch mode intercepts operators, and so would miss a direct kernel call."""
    return bool(
        private_api.count_dispatch_modes() or private_api.is_jit_tracing() or private_api.is_pre_dispatch_active()
    )


def is_compiling() -> bool:
    """Return whether `torch.compile` is tracing, in which case the graph will run in this process."""
    return private_api.has_tracing_context() and not torch.compiler.is_exporting()


def needs_portable_graph() -> bool:
    """Return whether a graph is being recorded that may run without nonlin."""
    if private_api.is_jit_tracing() or torch.compiler.is_exporting():
        return True
    return private_api.is_proxy_mode_active() and not is_compiling()


def is_custom_autograd_unsupported() -> bool:
    """Return whether an `autograd.Function` would be rejected, or recorded without its derivatives."""
    return private_api.is_jit_tracing() or torch.compiler.is_exporting() or private_api.is_functionalize_active()


def is_in_memory(operand: object) -> bool:
    """Return whether `operand` is a float, or a plain tensor whose values a kernel can read from its storage.

    CPU kernels make this check in native code.
    """
    if type(operand) is not Tensor and type(operand) is not Parameter:
        return type(operand) is float
    try:
        return not operand.is_neg() and (bool(operand.data_ptr()) or not (operand.numel() or operand.is_meta))
    except RuntimeError:  # a wrapper with no storage, such as a batch of gradients
        return False


def can_modify_in_place(tensor: Tensor) -> bool:
    """Return whether autograd accepts an in-place write to `tensor`. Its own check runs only after the write."""
    base = private_api.get_view_base(tensor)
    if base is None:
        return not tensor.is_leaf
    return not base.is_leaf and private_api.is_modifiable_view(tensor)
