"""PyTorch's ATen operators for the catalog's functions, used wherever nonlin's kernels cannot run.

A runtime or a device implements such an operator as one kernel, whereas it would run the dozens of operations of a
decomposed formula one by one. Each function here returns None for arguments that its operator does not support.
"""

from collections.abc import Callable, Mapping
from functools import partial
from math import inf, nan
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.interop.torch import dispatch_state
from nonlin.operations.calls import Call, check_parameters
from nonlin.operations.operation import BUILT_IN_OPERATIONS, Operation, normalize_axes
from nonlin.operations.validation import ClassIndices

type _Fallback = Callable[..., Tensor | None]
type _Axis = int | tuple[int, ...] | None

_NON_FLOAT_DTYPES = {"where": torch.bool, "target": torch.int64}


def _compute_softplus(x: Tensor, beta: float) -> Tensor:
    return F.softplus(x, beta, threshold=40 if x.dtype is torch.float64 else 20)


def _compute_swish(x: Tensor, beta: Tensor | float) -> Tensor | None:
    if not isinstance(beta, Tensor):
        if beta == 1:
            return F.silu(x)
        if not abs(beta) < inf:
            return None
    return x * torch.sigmoid(beta * x)


def _mark_invalid(y: Tensor, is_valid: Tensor) -> Tensor:
    """Return `y` with NaN values and gradients wherever `is_valid` is false."""
    return y * torch.ones_like(is_valid, dtype=y.dtype).masked_fill(~is_valid, nan)


def _compute_prelu(x: Tensor, weight: Tensor | float) -> Tensor:
    if not isinstance(weight, Tensor):
        return torch.where(x > 0, x, weight * x)
    is_valid = weight.abs() < inf
    weight = _mark_invalid(weight, is_valid)  # for the weight's gradient, which `where` sets to 0 at x > 0
    return _mark_invalid(torch.where(x > 0, x, weight * x), is_valid)


_SAME_NAME_IN_TORCH = (
    *("celu", "elu", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "relu"),
    *("relu6", "selu", "silu", "softshrink", "softsign", "tanhshrink", "threshold"),
)
_ELEMENTWISE_FALLBACKS: dict[str, _Fallback] = {
    **{name: getattr(F, name) for name in _SAME_NAME_IN_TORCH},
    "exponential": torch.exp,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "log_sigmoid": F.logsigmoid,
    "logit": torch.logit,
    "prelu": _compute_prelu,
    "quick_gelu": lambda x: _compute_swish(x, 1.702),
    "relu_squared": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
    "softplus": _compute_softplus,
    "swish": _compute_swish,
    "tanh": torch.tanh,
    "geglu": lambda gate, up: F.gelu(gate) * up,
    "glu": lambda gate, up: gate.sigmoid() * up,
    "reglu": lambda gate, up: gate.relu() * up,
    "swiglu": lambda gate, up: F.silu(gate) * up,
}
_ACCEPT_TENSOR_PARAMETERS = ("swish", "prelu")  # The parameters of the others must be numbers.


def _build_softmax_fallback(operator: Callable[[Tensor, int], Tensor], fill_value: float, sign: int = 1) -> _Fallback:
    """`fill_value` is the result for a masked element, and for a row of only -inf, where PyTorch's result is NaN."""

    def apply(
        x: Tensor,
        axis: _Axis,
        temperature: Tensor | float,
        where: Tensor | None = None,
        keepdims: bool | None = None,  # None unless `operator` reduces the row
        **filters: object,
    ) -> Tensor | None:
        axes = normalize_axes(axis, x.ndim)
        if len(axes) != 1 or any(value is not None for value in filters.values()):
            return None
        if type(temperature) is not float or temperature < 1:  # x / temperature could overflow
            return None
        (dim,) = axes
        divisor = sign * temperature
        logits = x if divisor == 1 else x / divisor
        if where is not None:
            logits = logits.masked_fill(~where, -inf)
        is_empty_row = (logits == -inf).all(dim, keepdim=True)
        y = operator(logits.masked_fill(is_empty_row, 0), dim)
        is_filled = is_empty_row if where is None or keepdims is not None else is_empty_row | ~where
        y = y.masked_fill(is_filled, fill_value)
        return y.squeeze(dim) if keepdims is False else y

    return apply


def _build_norm_fallback(operator: Callable[..., Tensor]) -> _Fallback:
    def apply(
        x: Tensor, axis: _Axis, eps: Tensor | float, where: Tensor | None = None, **affine: Tensor | float
    ) -> Tensor | None:
        axes = normalize_axes(axis, x.ndim)
        normalized_shape = x.shape[-len(axes) :]
        if where is not None or type(eps) is not float or axes[0] != -len(axes):
            return None
        for name, value in affine.items():
            identity = 1 if name == "weight" else 0
            is_supported = value.shape == normalized_shape if isinstance(value, Tensor) else value == identity
            if not is_supported:
                return None
        affine_tensors = [value if isinstance(value, Tensor) else None for value in affine.values()]
        return operator(x, normalized_shape, *affine_tensors, eps)

    return apply


def _compute_cross_entropy(
    logits: Tensor,
    target: Tensor | float,
    axis: int,
    weight: Tensor | float | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: Tensor | float,
    **unsupported: object,
) -> Tensor | None:
    if any(isinstance(value, Tensor) or value for value in unsupported.values()):
        return None
    if type(label_smoothing) is not float or weight is not None:
        return None
    if not isinstance(target, Tensor) or target.dtype is not torch.int64:
        return None
    (dim,) = normalize_axes(axis, logits.ndim)
    classes_at_dim_1 = logits.movedim(dim, 1) if logits.ndim > 1 and dim != 1 - logits.ndim else logits
    compute_loss = partial(
        F.cross_entropy,
        classes_at_dim_1,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )
    # PyTorch's operator raises for an invalid index on the CPU and CUDA. ONNX accepts a negative one.
    may_accept_invalid_index = torch.onnx.is_in_onnx_export() or logits.device.type not in ("cpu", "cuda")
    if may_accept_invalid_index and type(logits) in dispatch_state.STANDARD_TENSOR_TYPES:
        class_count = logits.shape[dim]
        is_valid = ClassIndices().is_satisfied(target, ignore_index, class_count)
        substitute_index = 1 if ignore_index == 0 and class_count > 1 else 0
        loss = compute_loss(target.masked_fill(~is_valid, substitute_index))
        loss = _mark_invalid(loss, is_valid if reduction == "none" else is_valid.all())
    else:
        loss = compute_loss(target)
    return loss.masked_fill((target == ignore_index).all(), 0) if reduction == "mean" else loss


_ROWWISE_FALLBACKS: dict[str, _Fallback] = {
    "softmax": _build_softmax_fallback(torch.softmax, 0),
    "softmin": _build_softmax_fallback(torch.softmax, 0, sign=-1),
    "log_softmax": _build_softmax_fallback(torch.log_softmax, -inf),
    "logsumexp": _build_softmax_fallback(lambda x, dim: x.logsumexp(dim, keepdim=True), -inf),
    "layer_norm": _build_norm_fallback(F.layer_norm),
    "rms_norm": _build_norm_fallback(F.rms_norm),
    "cross_entropy": _compute_cross_entropy,
}


def try_aten_operator(call: Call) -> Tensor | None:
    """Return the result of `call` by an ATen operator, or None if none gives the same dtype and shape."""
    operation = getattr(call.operation, "gate_operation", None) or call.operation  # Unwrap `nl.gated(activation)`.
    x = call.main_input
    if call.method != "value" or operation not in BUILT_IN_OPERATIONS.values() or not isinstance(x, Tensor):
        return None
    operands = {name: float(value) if type(value) is int else value for name, value in call.operands.items()}
    if not x.is_floating_point() or call.options.get("dtype") not in (None, x.dtype):
        return None
    if _needs_dtype_conversion(operands, x.dtype):
        return None
    check_parameters(operation, {name: value for name, value in operands.items() if name in operation.defaults})

    keywords: dict[str, Any] = {**operation.defaults, **call.options, **operands}
    keywords.pop("dtype", None)
    inputs = [keywords.pop(name) for name in call.operation.data]
    if call.out is inputs[0]:
        inputs[0] = inputs[0].clone()  # The backward pass needs the original values.
    if operation.name in _ROWWISE_FALLBACKS:
        y = _ROWWISE_FALLBACKS[operation.name](*inputs, **keywords) if x.ndim else None
    else:
        y = _try_elementwise_operator(operation, inputs, keywords)
        if y is not None and operation is not call.operation:
            y = y * inputs[1]  # the `up` input of `nl.gated`
    return y if y is None or call.out is None else call.out.copy_(y)


def _needs_dtype_conversion(operands: Mapping[str, object], dtype: torch.dtype) -> bool:
    return any(
        type(value) is not float and getattr(value, "dtype", None) is not _NON_FLOAT_DTYPES.get(name, dtype)
        for name, value in operands.items()
    )


def _try_elementwise_operator(
    operation: Operation, inputs: list[Tensor], parameters: dict[str, Tensor | float]
) -> Tensor | None:
    x, *other_inputs = inputs[: len(operation.data)]
    if "bias" in parameters:
        x = x + parameters.pop("bias")
    if operation.name not in _ELEMENTWISE_FALLBACKS:
        return None
    has_tensor_parameter = any(isinstance(value, Tensor) for value in parameters.values())
    if has_tensor_parameter and operation.name not in _ACCEPT_TENSOR_PARAMETERS:
        return None
    return _ELEMENTWISE_FALLBACKS[operation.name](x, *other_inputs, **parameters)
