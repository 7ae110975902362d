"""Temporary changes that make one pass of a module repeatable, traceable and free of side effects."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from nonlin.interop.torch import private_api

_BATCH_NORM_CLASSES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_checkpoint_lock = threading.RLock()


@contextmanager
def isolate_model_state(model: nn.Module, batch_size: int) -> Iterator[None]:
    """Prepare `model` for a traced pass. On exit, restore its gradients, buffers and modes, and the RNG state."""
    with ExitStack() as stack:

        def override_attribute(owner: object, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        cuda_devices = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
        stack.enter_context(torch.random.fork_rng(cuda_devices))
        torch.default_generator.manual_seed(0)
        if private_api.is_dynamo_imported():  # Otherwise nothing is compiled, and the import would take seconds.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_checkpoint_lock)
        stack.enter_context(private_api.wrap_reentrant_checkpoint(_bypass_checkpoint_on_this_thread))

        for parameter in model.parameters():
            # Another library's checkpoint may call backward() internally, which accumulates into `grad`.
            override_attribute(parameter, "grad", None)
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                override_attribute(module, name, buffer.clone())
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                # The forward pass renormalizes the weight in place.
                weight_copy = nn.Parameter(module.weight.detach().clone(), module.weight.requires_grad)
                override_attribute(module, "weight", weight_copy)
            if isinstance(module, _BATCH_NORM_CLASSES) and batch_size > 1:
                override_attribute(module, "training", True)  # Training uses the batch statistics.
            if (call_override := private_api.get_call_override(module)) is not None:
                # An active `watch` would count this pass as a training step.
                stack.callback(private_api.set_call_override, module, call_override)
                private_api.set_call_override(module, None)
        yield


def _bypass_checkpoint_on_this_thread(apply_checkpoint: Callable[..., object]) -> Callable[..., object]:
    """Make a reentrant checkpoint, which builds no graph until the backward pass, call its function directly."""
    tracing_thread = threading.get_ident()

    def apply_or_bypass(function: Callable[..., object], preserve_rng_state: bool, *args: object) -> object:
        if threading.get_ident() != tracing_thread:
            return apply_checkpoint(function, preserve_rng_state, *args)
        # As in training, the weights inside receive a gradient only if some argument requires one.
        requires_grad = any(isinstance(argument, torch.Tensor) and argument.requires_grad for argument in args)
        with torch.set_grad_enabled(requires_grad and torch.is_grad_enabled()):
            return function(*args)

    return apply_or_bypass
