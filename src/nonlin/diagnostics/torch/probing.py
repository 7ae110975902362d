"""The measurement of a single activation call on tensors."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor

from nonlin.array_types import FloatArray
from nonlin.diagnostics.measurements import PROBE_INPUTS, ActivationCall, ActivationCurve
from nonlin.diagnostics.torch.tracer import TracedOperation

type TensorFunction = Callable[[Tensor], Tensor]

STEP_CURVE = ActivationCurve(np.sign(PROBE_INPUTS), np.zeros_like(PROBE_INPUTS))

# For a small layer, the overhead of autograd is several times the cost of these formulas, which matters to `watch`.
_CLOSED_FORM_DERIVATIVES: dict[str, Callable[[FloatArray], FloatArray]] = {
    "relu": lambda z: (~(z <= 0)).astype(z.dtype),  # A NaN input must not count as inactive.
    "tanh": lambda z: 1 - np.tanh(z) ** 2,
    "sigmoid": lambda z: (1 - np.tanh(z / 2) ** 2) / 4,
}


def promote_to_float32(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of `dtype` are measured: float32, or float64 for float64."""
    return torch.promote_types(dtype, torch.float32)


def to_numpy(tensor: Tensor) -> FloatArray:
    if tensor.dtype is torch.float32:
        return tensor.numpy(force=True)
    return tensor.detach().to("cpu", promote_to_float32(tensor.dtype)).numpy()


def compute_mean(y: Tensor) -> float:
    return y.detach().mean(dtype=torch.float64 if y.dtype is torch.float64 else torch.float32).item()


def add_bias(operation: TracedOperation, x: Tensor) -> Tensor:
    """Return the pre-activation: `x`, plus the call's `bias` argument if it has one."""
    bias = cast("Tensor | float | None", operation.kwargs.get("bias"))
    return x if bias is None else x + bias


def probe_curve(operation: TracedOperation, z: Tensor) -> ActivationCurve:
    """Evaluate the call at `PROBE_INPUTS`. Only the dtype, device and ndim of the pre-activation `z` are used."""
    function = _build_unary_function(operation)
    probe_inputs = torch.tensor(PROBE_INPUTS, dtype=z.dtype, device=z.device).reshape(-1, *[1] * z.ndim)
    with torch.no_grad():
        probe_inputs = probe_inputs.expand_as(function(probe_inputs.clone()))  # Array parameters may broadcast.
    return ActivationCurve(*_compute_values_and_derivatives(function, probe_inputs))


def measure_call(call: ActivationCall, operation: TracedOperation, curve: ActivationCurve, z: Tensor) -> FloatArray:
    """Set the fractions of dead units and saturated inputs on `call`, and return the derivatives at `z`."""
    inputs = to_numpy(z if z.ndim else z[None])
    if operation.is_torch_function and operation.name in _CLOSED_FORM_DERIVATIVES:
        derivatives = _CLOSED_FORM_DERIVATIVES[operation.name](inputs)
    else:
        _, derivatives = _compute_values_and_derivatives(_build_unary_function(operation), z)
        derivatives = np.atleast_1d(derivatives)
    unit_axis = operation.provenances[0].get_unit_axis(z)
    call.measure(curve, inputs.swapaxes(unit_axis, -1), derivatives.swapaxes(unit_axis, -1))
    return derivatives


def _build_unary_function(operation: TracedOperation) -> TensorFunction:
    """Return the call as a function of the pre-activation alone. It also accepts an extra leading axis."""
    function = operation.function
    x = operation.operands[0]
    args = operation.args[1:]
    kwargs = {
        name: value for name, value in operation.kwargs.items() if value is not x and name not in {"bias", "out", "up"}
    }
    if operation.name == "rrelu":
        # Drop `training` to get the mean slope. A random slope would advance the caller's RNG state.
        args = args[:2]
        kwargs = {name: value for name, value in kwargs.items() if name in {"lower", "upper"}}
    if operation.kind == "gated":
        return lambda z: function(z, torch.ones_like(z), *args[1:], **kwargs)
    if operation.name == "prelu" and operation.is_torch_function:
        # torch.prelu requires the channels on axis 1. For other inputs, use the mean slope, whose curve is similar.
        weight = operation.operands[1]
        return lambda z: function(z, weight if z.shape[1:2] == weight.shape else weight.mean())
    return lambda z: function(z, *args, **kwargs)


def _compute_values_and_derivatives(function: TensorFunction, z: Tensor) -> tuple[FloatArray, FloatArray]:
    # The hooks hide this computation from activation checkpointing, which counts the saved tensors.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        z = z.detach().requires_grad_()
        y = function(z.clone())  # The function may run in place.
        (derivatives,) = torch.autograd.grad(y.sum(), z)
    return to_numpy(y), to_numpy(derivatives)
