"""Going through a model, and giving each module that is understood its fused form."""

from typing import Any

import torch
from torch import nn

from nonlin.interop.torch import private_api
from nonlin.torch import numerical_matching
from nonlin.torch.fusion import blocks, logits, norms, recompute
from nonlin.torch.fusion.classes import Fused, convert, revert


def fuse(model: nn.Module) -> list[str]:
    """Make the model save far less for its backward pass, in place, and return the names of the modules that changed.

    The loss, the gradients, the parameters and the `state_dict` stay as they are. In training mode, a causal language
    model that is given `labels` then returns `logits=None`. `unpatch` undoes it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse needs a torch.nn.Module, not {type(model).__name__}")
    modules = {path: module for path, module in model.named_modules() if _can_change(module)}
    found = {module: logits.head_of(module) for module in modules.values()}
    plan: dict[nn.Module, tuple[type[Fused], Any]] = {m: (logits.LanguageModel, at) for m, at in found.items() if at}
    heads = {module.get_submodule(at[0]) for module, at in found.items() if at}
    for module in (module for module in modules.values() if module not in plan):
        if (is_transposed := _linear_layout(module)) is not None:
            plan[module] = logits.Head if module in heads and not is_transposed else recompute.Linear, is_transposed
        elif (function := blocks.pointwise_function(module)) and blocks.is_worth_recomputing(function):
            plan[module] = recompute.Pointwise, function
        elif form := norms.form_of(module):
            plan[module] = norms.Norm, form
        elif any(
            _linear_layout(child) is not None or hasattr(child, "base_layer") for child in module.children()
        ) and blocks.program_of(module, retry=True):
            plan[module] = blocks.Block, None
    for module, (mixin, fusion) in plan.items():
        convert(module, mixin, fusion)
    return [path for path, module in modules.items() if module in plan]


def unfuse(model: nn.Module) -> list[str]:
    fused = {
        path: module for path, module in model.named_modules() if "fusion" in vars(module) and isinstance(module, Fused)
    }
    for module in fused.values():
        revert(module)
    return list(fused)


def _can_change(module: nn.Module) -> bool:
    is_special = isinstance(
        module, Fused | torch.jit.ScriptModule | torch.fx.GraphModule | torch.nn.modules.lazy.LazyModuleMixin
    )
    return not (
        is_special
        or "forward" in vars(module)
        or any(hasattr(module, x) for x in ("fusion", "fused", "original", "applies", "parametrizations"))
    )


def _linear_layout(module: Any) -> bool | None:
    """For a linear layer, whether its weight is (inputs, outputs). One of another class is tried."""
    if getattr(module, "original", type(module)).forward is nn.Linear.forward:
        return False
    if (
        private_api.get_child_dict(module)
        or private_api.get_buffer_dict(module)
        or private_api.get_parameter_dict(module).keys() != {"weight", "bias"}
        or getattr(module.weight, "ndim", 0) != 2
    ):
        return None
    with numerical_matching.isolate_trial_run(), torch.no_grad():
        copy = numerical_matching.copy_without_state(module)
        private_api.set_parameter_dict(copy, dict(private_api.get_parameter_dict(module)))
        x = 100 * torch.randn(2, 3, len(module.weight)).to(module.weight)
        expected = nn.functional.linear(x, module.weight.T, module.bias)
        if all(torch.allclose(copy.train(training)(x), expected, rtol=1e-5, atol=1e-5) for training in (False, True)):
            return True if expected.any() else None
    return None
