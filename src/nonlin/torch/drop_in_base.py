"""The base classes of the drop-in modules, which choose between nonlin's kernels and the `torch.nn` forward.

A concrete class lists one of these bases first and its `torch.nn` class last, from which it inherits its constructor
and state.
"""

import logging
import operator
from collections.abc import Callable

import torch
from torch import Tensor, fx, nn

from nonlin.core.activation_types import Elementwise, Gated, Rowwise
from nonlin.interop.torch.dispatch_state import PLAIN_TENSOR_TYPES
from nonlin.operations.validation import Domain

_logger = logging.getLogger(__name__)

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _is_dense_float(x: Tensor) -> bool:
    return x.dtype in _FLOAT_DTYPES and x.layout is torch.strided and not x.is_nested


def _is_kernel_operand(x: Tensor) -> bool:
    return type(x) in PLAIN_TENSOR_TYPES and _is_dense_float(x) and (x.is_cpu or x.is_cuda)


def can_use_kernels(input: Tensor, *other_operands: Tensor | None) -> bool:
    """Return whether the operands are dense float CPU or CUDA tensors of one dtype and device, outside an export."""
    if not _is_kernel_operand(input) or torch.compiler.is_exporting() or torch.jit.is_tracing():
        return False
    for x in other_operands:
        if x is not None and not (_is_kernel_operand(x) and x.dtype == input.dtype and x.device == input.device):
            return False
    return True


def get_torch_class(drop_in_class: type[nn.Module]) -> type[nn.Module]:
    """Return the `torch.nn` class that `drop_in_class` replaces."""
    return drop_in_class.__bases__[-1]


class _FallbackModule(nn.Module):
    """Passes unsupported operands to the `torch.nn` forward, which computes the result or raises its usual error."""

    _supports_operands: Callable[..., bool]
    _compute_output: Callable[..., Tensor]

    def _run_with_fallback(self, *operands: Tensor) -> Tensor:
        if self._supports_operands(*operands):
            try:
                return self._compute_output(*operands)
            except ValueError as error:  # nonlin rejects a shape or a parameter value, which torch.nn may accept.
                if not torch.compiler.is_dynamo_compiling():
                    _logger.debug("%s falls back to torch.nn: %s", type(self).__name__, str(error))
        return super().forward(*operands)


class DropInModule(_FallbackModule):
    """A module with one input, whose attributes have the same names as the parameters of `function`.

    It saves the same tensor for backward as its `torch.nn` class, either the input or the output, so a model may
    modify the other one in place.
    """

    function: Elementwise | Gated | Rowwise
    # A variant of `function` that saves its output. It requires parameters >= 0, for which the output determines the
    # derivative.
    in_place_function: Elementwise | None = None

    def forward(self, input: Tensor) -> Tensor:
        return self._run_with_fallback(input)

    def _supports_operands(self, input: Tensor) -> bool:
        return can_use_kernels(input)

    def _compute_output(self, input: Tensor) -> Tensor:
        function = self.function
        parameters = {name: getattr(self, name) for name in function.parameters}
        if parameters and torch.compiler.is_dynamo_compiling():
            # Dynamo cannot catch an error raised inside the call, so check the domain before it.
            domain = Domain("", function.operation.domain, "")
            if not domain.is_satisfied(*[parameters[name] for name in domain.names]):
                raise ValueError("a parameter is outside the function's domain")
        if not self.__dict__.get("inplace"):
            return function(input, **parameters)
        if self.in_place_function and all(value >= 0 for value in parameters.values()):
            function = self.in_place_function
        return function(input, out=input, **parameters)


class DropInSoftmax(DropInModule):
    """A softmax variant. It uses nonlin on every device and in exports, because PyTorch gives NaN for a row of -inf."""

    dim: int | None

    def _supports_operands(self, input: Tensor) -> bool:
        if isinstance(input, Tensor):
            return _is_dense_float(input)
        return isinstance(input, fx.Proxy) and self.dim is not None

    def _compute_output(self, input: Tensor) -> Tensor:
        if self.dim is None:
            implicit_dim = 0 if input.ndim in (1, 3) else 1  # as in torch.nn
            return self.function(input, implicit_dim)
        return self.function(input, operator.index(self.dim))


class DropInNorm(DropInModule):
    """A normalization over the trailing dimensions `normalized_shape`."""

    normalized_shape: tuple[int, ...]
    weight: nn.Parameter

    def _supports_operands(self, input: Tensor) -> bool:
        if not can_use_kernels(input, self.weight, getattr(self, "bias", None)):
            return False
        return not (input.is_cuda and torch.is_autocast_enabled("cuda"))

    def _compute_output(self, input: Tensor) -> Tensor:
        shape = tuple(self.normalized_shape)
        if not shape or input.shape[-len(shape) :] != shape:
            raise ValueError("input.shape must end with normalized_shape, which must not be empty")
        axes = tuple(range(-len(shape), 0))
        affine = {name: value for name in ("weight", "bias") if (value := getattr(self, name, None)) is not None}
        if self.eps is None:  # nn.RMSNorm's default
            eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
            return self.function(input, axes, eps=eps, **affine)
        return self.function(input, axes, eps=self.eps, **affine)


class DropInLoss(_FallbackModule):
    """A loss of an input and a target."""

    reduction: str

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._run_with_fallback(input, target)

    def _supports_operands(self, input: Tensor, target: Tensor) -> bool:
        return type(target) is Tensor and self._supports_input_and_target(input, target)

    def _supports_input_and_target(self, input: Tensor, target: Tensor) -> bool:
        return can_use_kernels(input, target)
