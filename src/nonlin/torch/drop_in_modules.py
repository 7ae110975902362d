"""Drop-in subclasses of the `torch.nn` activations, norms and losses. They override only the forward pass."""

from dataclasses import replace

import torch
from torch import Tensor, fx, nn

from nonlin.core.activation_types import Elementwise
from nonlin.core.decorators import activation
from nonlin.functions import (
    gated_units,
    losses,
    norms,
    rectifiers,
    self_gated,
    shrinkage,
    sigmoidal,
    smooth_rectifiers,
    softmax_family,
)
from nonlin.interop.torch import private_api
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import where
from nonlin.torch import channel_layout
from nonlin.torch.drop_in_base import (
    DropInLoss,
    DropInModule,
    DropInNorm,
    DropInSoftmax,
    can_use_kernels,
    get_torch_class,
)

# From this `threshold` up, nn.Softplus is within 1e-10 of the exact function.
_MIN_NEGLIGIBLE_SOFTPLUS_THRESHOLD = 20


def _build_output_saving_variant(function: Elementwise) -> Elementwise:
    """Return a copy of `function` for which autograd saves the output and computes the derivative from it."""
    return Elementwise(replace(function.operation, saves_output=True, output_domain=()))


class CELU(DropInModule, nn.CELU):
    function = rectifiers.celu
    in_place_function = _build_output_saving_variant(function)


class ELU(DropInModule, nn.ELU):
    function = rectifiers.elu
    in_place_function = _build_output_saving_variant(function)


class Hardshrink(DropInModule, nn.Hardshrink):
    function = shrinkage.hardshrink


class Hardsigmoid(DropInModule, nn.Hardsigmoid):
    function = sigmoidal.hardsigmoid


class Hardswish(DropInModule, nn.Hardswish):
    function = smooth_rectifiers.hardswish


class Hardtanh(DropInModule, nn.Hardtanh):
    function = sigmoidal.hardtanh


class LeakyReLU(DropInModule, nn.LeakyReLU):
    function = rectifiers.leaky_relu
    in_place_function = _build_output_saving_variant(function)


class LogSigmoid(DropInModule, nn.LogSigmoid):
    function = smooth_rectifiers.log_sigmoid


class Mish(DropInModule, nn.Mish):
    function = self_gated.mish


class ReLU(DropInModule, nn.ReLU):
    function = rectifiers.relu


class ReLU6(DropInModule, nn.ReLU6):
    function = rectifiers.relu6

    def _compute_output(self, input: Tensor) -> Tensor:
        # nn.ReLU6 is an nn.Hardtanh: it saves its input, and its bounds are writable attributes.
        return sigmoidal.hardtanh(input, self.min_val, self.max_val, out=input if self.inplace else None)


class RReLU(DropInModule, nn.RReLU):
    function = rectifiers.leaky_relu

    def _supports_operands(self, input: Tensor) -> bool:
        return self.lower <= self.upper and can_use_kernels(input) and not (input.is_cpu and input.dtype is torch.half)

    def _compute_output(self, input: Tensor) -> Tensor:
        slope: Tensor | float = (self.lower + self.upper) / 2
        if self.training:
            slope = torch.empty_like(input).uniform_(self.lower, self.upper)
        function = LeakyReLU.in_place_function if self.inplace and self.lower >= 0 else self.function
        return function(input, slope, out=input if self.inplace else None)


class SELU(DropInModule, nn.SELU):
    function = rectifiers.selu
    in_place_function = _build_output_saving_variant(function)


class Sigmoid(DropInModule, nn.Sigmoid):
    function = _build_output_saving_variant(sigmoidal.sigmoid)


class SiLU(DropInModule, nn.SiLU):
    function = self_gated.silu


class Softshrink(DropInModule, nn.Softshrink):
    function = shrinkage.softshrink


class Softsign(DropInModule, nn.Softsign):
    function = sigmoidal.softsign


class Tanh(DropInModule, nn.Tanh):
    function = _build_output_saving_variant(sigmoidal.tanh)


class Tanhshrink(DropInModule, nn.Tanhshrink):
    function = shrinkage.tanhshrink


class Threshold(DropInModule, nn.Threshold):
    function = rectifiers.threshold


class GELU(DropInModule, nn.GELU):
    @property
    def function(self) -> Elementwise:  # type: ignore[override]
        if self.approximate not in ("none", "tanh"):
            raise ValueError(f"approximate must be 'none' or 'tanh', got {self.approximate!r}")
        return self_gated.gelu_tanh if self.approximate == "tanh" else self_gated.gelu


class PReLU(DropInModule, nn.PReLU):
    function = rectifiers.prelu

    def _supports_operands(self, input: Tensor) -> bool:
        return can_use_kernels(input, self.weight) and not torch.is_autocast_enabled(input.device.type)

    def _compute_output(self, input: Tensor) -> Tensor:
        return self.function(input, weight=channel_layout.reshape_for_channels(self.weight, 1, input))


@activation(domain=["beta != 0"])
def thresholded_softplus(x: Expr, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    """Softplus as `torch.nn` defines it: the identity where beta * x > threshold, with beta of either sign."""
    return where(beta * x > threshold, x, smooth_rectifiers.softplus(beta * x) / beta)


class Softplus(DropInModule, nn.Softplus):
    function = smooth_rectifiers.softplus

    def _compute_output(self, input: Tensor) -> Tensor:
        if self.threshold < _MIN_NEGLIGIBLE_SOFTPLUS_THRESHOLD or self.beta < 0:
            return thresholded_softplus(input, self.beta, self.threshold)
        return self.function(input, self.beta)


class GLU(DropInModule, nn.GLU):
    function = gated_units.glu

    def _compute_output(self, input: Tensor) -> Tensor:
        gate, up = channel_layout.split_gate_and_up(input, self.dim)
        return self.function(gate, up)


class LogSoftmax(DropInSoftmax, nn.LogSoftmax):
    function = softmax_family.log_softmax


class Softmax(DropInSoftmax, nn.Softmax):
    function = softmax_family.softmax


class Softmin(DropInSoftmax, nn.Softmin):
    function = softmax_family.softmin


class Softmax2d(DropInSoftmax, nn.Softmax2d):
    function = softmax_family.softmax
    dim = -3

    def _supports_operands(self, input: Tensor) -> bool:
        return super()._supports_operands(input) and (isinstance(input, fx.Proxy) or input.ndim in (3, 4))


class LayerNorm(DropInNorm, nn.LayerNorm):
    function = norms.layer_norm


class RMSNorm(DropInNorm, nn.RMSNorm):
    function = norms.rms_norm

    def forward(self, x: Tensor) -> Tensor:  # nn.RMSNorm names its argument `x`, not `input`.
        return self._run_with_fallback(x)


class BCEWithLogitsLoss(DropInLoss, nn.BCEWithLogitsLoss):
    def _supports_input_and_target(self, input: Tensor, target: Tensor) -> bool:
        return can_use_kernels(input, target, self.weight, self.pos_weight) and target.shape == input.shape

    def _compute_output(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.binary_cross_entropy(input, target, self.weight, self.pos_weight, self.reduction)


class CrossEntropyLoss(DropInLoss, nn.CrossEntropyLoss):
    def _supports_input_and_target(self, input: Tensor, target: Tensor) -> bool:
        if target.dtype is torch.int64:  # class indices
            return can_use_kernels(input, self.weight) and target.device == input.device
        return can_use_kernels(input, target, self.weight) and self.ignore_index < 0 and target.shape == input.shape

    def _compute_output(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.cross_entropy(
            input,
            target,
            axis=1 if input.ndim > 1 else 0,
            weight=self.weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
        )


class MSELoss(DropInLoss, nn.MSELoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        # Check before the fallback, which would broadcast with only a warning.
        if isinstance(input, Tensor) and isinstance(target, Tensor) and not (input.is_nested or target.is_nested):
            if target.shape != input.shape and torch.broadcast_shapes(input.shape, target.shape) != input.shape:
                raise ValueError(
                    f"target has shape {tuple(target.shape)}, "
                    f"which does not broadcast to prediction's shape {tuple(input.shape)}"
                )
        return super().forward(input, target)

    def _compute_output(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.mse(input, target, reduction=self.reduction)


# The drop-in class for each `torch.nn` activation or norm class.
DROP_IN_CLASSES: dict[type[nn.Module], type[DropInModule]] = {
    get_torch_class(drop_in_class): drop_in_class
    for base_class in (DropInModule, DropInSoftmax, DropInNorm)
    for drop_in_class in base_class.__subclasses__()
    if drop_in_class.__module__ == __name__
}

for _torch_class, _drop_in_class in DROP_IN_CLASSES.items():
    private_api.register_quantizable_subclass(_drop_in_class, _torch_class)
