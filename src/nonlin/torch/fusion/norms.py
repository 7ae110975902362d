"""Modules that are an RMS norm or a layer norm, whatever they call their parts."""

import inspect
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nonlin.core.registry import get
from nonlin.interop.torch import private_api
from nonlin.torch import numerical_matching
from nonlin.torch.fusion.classes import Fused
from nonlin.torch.fusion.recompute import noted

_EPSILON = 2.0**-23  # float32's, which is nn.RMSNorm's default
_USUAL_EPS = (1e-5, 1e-6, 1e-8, 1e-12, _EPSILON)


class Form(NamedTuple):
    function: str
    parameters: tuple[str, ...]  # the attributes that hold the weight, and then any bias
    eps: str | float  # an attribute, or a number that is written in the code
    offset: float  # added to the weight
    types: dict[Any, torch.dtype]  # the result's, by the operands'

    def of(self, module: Any, dtype: torch.dtype) -> Any:
        """The norm as a function of the input and the parameters."""
        eps = getattr(module, self.eps) if isinstance(self.eps, str) else self.eps
        return partial(_normalised, get(self.function), eps, self.offset, dtype)


def _normalised(
    function: Any, eps: float, offset: float, dtype: torch.dtype, x: Tensor, weight: Tensor, *bias: Tensor
) -> Tensor:
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32)) + offset if offset else weight
    return function(x, weight=weight, eps=eps, dtype=dtype, **dict(zip(["bias"], bias, strict=False)))


class Norm(Fused):
    fusion: Form

    def applies(self, *args: Any, **keywords: Any) -> bool:
        if not (super().applies(*args, **keywords) and args[0].is_floating_point() and self.is_as_tried()):
            return False
        x, weight = args[0], getattr(self, self.fusion.parameters[0])
        follows_the_type = self.fusion.eps == _EPSILON and x.dtype is torch.float64
        return weight.shape == x.shape[-1:] and weight.device == x.device and not follows_the_type

    def fused(self, x: Tensor) -> Tensor:
        parameters, types = [getattr(self, name) for name in self.fusion.parameters], self.fusion.types
        key = x.dtype, parameters[0].dtype, x.device.type, torch.is_autocast_enabled(x.device.type)
        if key not in types:  # norms differ in how they mix types, so this one is asked, with one row
            with torch.no_grad():
                types[key] = self.original.forward(self, x.new_ones((1,) * (x.ndim - 1) + x.shape[-1:])).dtype
        return noted(self.fusion.of(self, types[key]), x, *parameters)


def form_of(module: nn.Module) -> Form | None:
    """Found by trial, with random weights and on rows of very different sizes."""
    held = {name: value for name, value in private_api.get_parameter_dict(module).items() if value is not None}
    shapes = {value.shape for value in held.values()}
    if private_api.get_child_dict(module) or private_api.get_buffer_dict(module):
        return None
    if len(held) > 2 or len(shapes) != 1 or len(shape := shapes.pop()) != 1:
        return None
    with numerical_matching.isolate_trial_run():
        if len(inspect.signature(module.forward).parameters) != 1:
            return None
        copy = numerical_matching.copy_without_state(module)
        random_parameters = {name: nn.Parameter(torch.randn(shape, dtype=torch.float32)) for name in held}
        private_api.set_parameter_dict(copy, private_api.get_parameter_dict(module) | random_parameters)
        settings = numerical_matching.get_settings(copy)
        sizes = 10.0 ** torch.arange(-7, 5, dtype=torch.float32)[:, None]
        x, grad = ((torch.randn(12, *shape, dtype=torch.float32) + 0.5) * scale for scale in (sizes, 1))
        x[-1, 0] *= 1000  # a norm that clips shows here
        x.requires_grad_()
        found = [
            _results(copy.train(on)(x.view(*rows, -1)), x, grad, copy)
            for on, rows in ((True, [3, 4]), (False, [2, 3, 2]))
        ]
        names: list[Any] = [name for name, value in settings.items() if type(value) is float and 0 <= value < 1]
        for function, eps, offset in product(("rms_norm", "layer_norm"), (*names, *_USUAL_EPS), (0.0, 1.0)):
            form = Form(function, tuple(held), eps, offset, {})
            if (function == "layer_norm" or len(held) == 1) and repr(numerical_matching.get_settings(copy)) == repr(
                settings
            ):
                ours = _results(form.of(copy, x.dtype)(x, *map(partial(getattr, copy), held)), x, grad, copy)
                if all(_agree(a, b) for theirs in found for a, b in zip(ours, theirs, strict=True)):
                    return form
    return None


def _results(y: Tensor, x: Tensor, grad: Tensor, module: nn.Module) -> tuple[Tensor, ...]:
    return (y := y.view_as(x)), *torch.autograd.grad(y, [x, *module.parameters()], grad)


def _agree(a: Tensor, b: Tensor) -> bool:
    return bool(((a - b).abs() <= 1e-3 * b.abs().amax(-1, keepdim=True)).all())
