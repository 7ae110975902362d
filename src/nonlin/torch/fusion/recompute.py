"""Linear layers that save a recipe for their input, and not the input, where an activation or a norm made it.

A recipe's own operands are saved by that activation or norm in any case, so they cost nothing more. They go through
`save_for_backward`, which checkpointing and offloading see as usual. Parameters among them are copied, because FSDP
frees a parameter's storage outside the forward and backward passes of the module that owns it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from nonlin.interop.torch import dispatch_state, private_api
from nonlin.torch.fusion.classes import Fused, is_eager


class _Recipe(NamedTuple):
    function: Callable[..., Tensor] | None
    operands: Sequence[Tensor]
    versions: Sequence[int]  # of the result and the operands, which must not have been changed in place


_recipes: Any = WeakIdKeyDictionary()


def noted(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    y = function(*operands)
    if y.requires_grad:
        saved = [x.clone() if _aliases_parameter(x) else x for x in operands]
        _recipes[y] = _Recipe(function, saved, [private_api.get_version(x) for x in (y, *saved)])
    return y


def _aliases_parameter(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) or isinstance(private_api.get_view_base(x), nn.Parameter)


class Pointwise(Fused):
    """An activation module, whose `fusion` is its function."""

    def fused(self, x: Tensor) -> Tensor:
        return noted(self.fusion, x)

    def applies(self, *args: Any, **keywords: Any) -> bool:
        return super().applies(*args, **keywords) and args[0].is_floating_point() and self.is_as_tried()


class Linear(Fused):
    """Its `fusion` says whether the weight is (inputs, outputs), as GPT-2's is."""

    weight: Tensor
    bias: Tensor | None

    def fused(self, x: Tensor) -> Tensor:
        recipe, dtype = _recipes.get(x), dispatch_state.get_autocast_dtype(x.device.type, x.dtype)
        if not recipe or recipe.versions != [private_api.get_version(t) for t in (x, *recipe.operands)]:
            recipe = _Recipe(None, (), ())
        if not (torch.is_grad_enabled() and is_eager(self.weight) and (dtype or recipe.function)):
            return self.original.forward(self, x)
        weight = self.weight.T if self.fusion else self.weight
        return LinearFunction.apply(x, weight, self.bias, dtype, recipe.function, *recipe.operands)


class LinearFunction(torch.autograd.Function):
    """Under autocast it also saves the weight itself, where PyTorch would keep a half-precision copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, dtype: Any, function: Any, *operands: Tensor) -> Tensor:
        LinearFunction.save_operands(ctx, x, weight, dtype, function, operands)
        # Autocast would cache its copy of a Parameter, and autograd would refuse a change in place to a view.
        return nn.functional.linear(x, weight.detach(), bias).detach()

    @staticmethod
    def save_operands(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        dtype: torch.dtype | None,
        function: Callable[..., Tensor] | None,
        operands: Sequence[Tensor],
    ) -> None:
        needs_input = ctx.needs_input_grad[1]
        ctx.function = function
        ctx.autocast = {"device_type": x.device.type, "dtype": dtype, "enabled": bool(dtype)}
        ctx.save_for_backward(weight, *((operands if function else [x]) if needs_input else ()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (weight, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        d_x = d_weight = None
        if needs[1]:
            with torch.autocast(**ctx.autocast):
                x = ctx.function(*saved) if ctx.function else saved[0]
            x = x.reshape(-1, x.shape[-1]).to(grad.dtype)
            d_weight = rows.T @ x if weight.stride(-1) == 1 else (x.T @ rows).T  # laid out as the weight is
            del x
        if needs[0]:
            d_x = grad @ weight.to(grad.dtype)
        return d_x, d_weight, rows.sum(0) if needs[2] else None, *[None] * (len(needs) - 3)
