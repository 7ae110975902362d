"""The module with which `patch` replaces Transformers' `XIELUActivation`."""

import torch
from torch import Tensor, nn

from nonlin.core.decorators import activation
from nonlin.functions.rectifiers import xielu
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import expm1, where
from nonlin.torch.drop_in_base import DropInModule


def is_transformers_xielu(module: nn.Module) -> bool:
    """Return whether `module` is exactly an `XIELUActivation`, and does not use its optional CUDA extension."""
    class_path = f"{type(module).__module__}.{type(module).__qualname__}"
    uses_cuda_extension = getattr(module, "_xielu_cuda_obj", None) is not None
    return class_path == "transformers.activations.XIELUActivation" and not uses_cuda_extension


@activation
def clamped_xielu(x: Expr, alpha_p: float = 0.8, alpha_n: float = 0.8, beta: float = 0.5, eps: float = -1e-6) -> Expr:
    """xIELU as Transformers defines it: the argument of the exponential is at most `eps`."""
    clamped = alpha_n * (expm1(eps) - x) + beta * x
    return where((x > eps) & (x <= 0), clamped, xielu(x, alpha_p, alpha_n, beta))


class TransformersXIELU(DropInModule):
    """Uses the state of the original module, which stores each alpha as the input of a softplus."""

    function = xielu
    held = ("alpha_p", "alpha_n", "beta")  # the parameters of `function` that are tensors, as in `Activation`
    alpha_p: Tensor
    alpha_n: Tensor
    beta: Tensor
    eps: Tensor

    def forward(self, input: Tensor) -> Tensor:
        alpha_p = nn.functional.softplus(self.alpha_p)
        alpha_n = self.beta + nn.functional.softplus(self.alpha_n)
        x = input.to(torch.promote_types(input.dtype, alpha_p.dtype))
        return clamped_xielu(x, alpha_p, alpha_n, self.beta.to(x.dtype), self.eps.to(x.dtype))
