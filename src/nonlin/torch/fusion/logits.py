"""A causal language model and its head, whose logits are deferred while the model computes a training loss."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.interop.torch import dispatch_state, private_api
from nonlin.torch.fusion.classes import Fused, has_hooks
from nonlin.torch.fusion.deferred import DeferredLogits, HeadCall, defer_linear
from nonlin.torch.fusion.recompute import Linear


class Head(Linear):
    """The last layer. While the model has labels, it returns `DeferredLogits`."""

    deferred_calls: list[HeadCall] | None = None  # a list only during the model's `forward`
    model_hooks: object = None  # the saved-tensor hooks that were active when the model was called
    is_model_traced = False
    feeds_compiled_code = False  # a compiled function of the logits would recompile for every placeholder

    def applies(self, *args: Any, **keywords: Any) -> bool:
        return (len(args) == 1 and not keywords and self._can_defer(args[0])) or super().applies(*args, **keywords)

    def _can_defer(self, x: Tensor) -> bool:
        if (
            self.deferred_calls is None
            or type(self.weight) is not nn.Parameter
            or type(x) not in dispatch_state.PLAIN_TENSOR_TYPES
        ):
            return False
        if torch.compiler.is_compiling():
            # After a graph break, the logits would be an output of the graph, and so could not be eliminated.
            return self.is_model_traced
        if x.is_nested or x.is_inference() or self.weight.is_inference() or torch.is_inference_mode_enabled():
            return False
        if (
            self.feeds_compiled_code
            or dispatch_state.is_transforming()
            or dispatch_state.is_forward_mode()
            or dispatch_state.needs_portable_graph()
        ):
            return False
        # A checkpoint inside the model repeats this call after the model has returned, and must save the same tensors.
        return _get_saved_tensor_hooks() == self.model_hooks

    def fused(self, x: Tensor) -> Tensor:
        if self.deferred_calls is None or not self._can_defer(x):
            return super().fused(x)
        call = HeadCall(x, self.weight, self.bias)
        if not call.is_traced:
            self.deferred_calls.append(call)
        return defer_linear(call)


def _get_saved_tensor_hooks() -> object:
    return None if torch.compiler.is_compiling() else private_api.get_saved_tensors_hooks()


class LanguageModel(Fused):
    """Its `fusion` is the path to its head, and the index of `labels` among its arguments."""

    def applies(self, *args: Any, **keywords: Any) -> bool:
        labels = args[self.fusion[1]] if len(args) > self.fusion[1] else keywords.get("labels")
        return self.training and labels is not None and not torch.compiler.is_exporting()  # type: ignore[attr-defined]

    def fused(self, *args: Any, **keywords: Any) -> Any:
        head = _find_deferrable_head(self, self.fusion[0])  # type: ignore[arg-type]
        if head is None:
            return _without_logits(self.original.forward(self, *args, **keywords))
        calls: list[HeadCall] = []
        head.deferred_calls = calls
        head.model_hooks = _get_saved_tensor_hooks()
        head.is_model_traced = torch.compiler.is_compiling()
        try:
            output = _without_logits(self.original.forward(self, *args, **keywords))
        finally:
            head.deferred_calls = None
            head.model_hooks = None
        for call in calls:  # logits that are still referenced are computed before the weights can change
            call.materialize()
            if call.was_read_by_compiler:
                head.feeds_compiled_code = True
        return output


def _find_deferrable_head(model: nn.Module, path: str) -> Head | None:
    """A hook or a wrapped `forward` on `path` may read the logits, or free the weights when it returns."""
    module = model
    for name in path.split("."):
        module = getattr(module, name)
        if has_hooks(module) or "forward" in module.__dict__:
            return None
    return module if isinstance(module, Head) else None


def _without_logits(output: Any) -> Any:
    if isinstance(output, dict):
        fields = {key: None if key == "logits" and "loss" in output else v for key, v in output.items()}
        result = type(output)(**fields)
        if list(result) != list(fields):  # ModelOutput omits None, which would shift the indices of later fields
            result.clear()
            for key, value in fields.items():
                result[key] = value
        return result
    if isinstance(output, tuple):
        has_loss = any(isinstance(value, Tensor) and not value.ndim for value in output)
        values = [None if has_loss and isinstance(value, DeferredLogits) else value for value in output]
        return output._make(values) if hasattr(output, "_make") else tuple(values)
    for name, value in list(getattr(output, "__dict__", {}).items()) if not isinstance(output, Tensor) else ():
        if isinstance(value, DeferredLogits):
            vars(output)[name] = None
    return output


def head_of(model: Any) -> tuple[str, int] | None:
    """The `fusion` of a causal language model, or None for any other module."""
    if "labels" not in (names := list(inspect.signature(model.forward).parameters)):
        return None
    if hasattr(model, "get_output_embeddings"):
        is_causal = (
            model.can_generate() and not model.config.is_encoder_decoder and "MaskedLM" not in type(model).__name__
        )
        heads = [model.get_output_embeddings()] if is_causal else []
    else:
        vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        heads = [child for child in model.children() if getattr(child, "out_features", None) in vocabularies][-1:]
    paths = [path for path, module in model.named_modules() if any(module is head for head in heads)]
    return (paths[0], names.index("labels")) if paths else None
