"""`patch` and `unpatch`, which replace and restore the activations of an existing model."""

import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any, cast

from torch import nn

from nonlin.core import activation as core
from nonlin.functions.rectifiers import relu
from nonlin.functions.self_gated import gelu
from nonlin.torch import activation_slots, module_matching, substitution, transformers_config
from nonlin.torch.activation_slots import ORIGINALS_ATTRIBUTE, REPLACED_NAMES_ATTRIBUTE, ActivationSlot, Replacement
from nonlin.torch.drop_in_base import DropInModule, get_torch_class
from nonlin.torch.fusion.fusing import unfuse
from nonlin.torch.transformers_xielu import TransformersXIELU, is_transformers_xielu

# The activation of TransformerEncoderLayer's inference fast path, indexed by its `activation_relu_or_gelu`.
_FAST_PATH_ACTIVATIONS = (None, relu, gelu)


def patch(model: nn.Module, substitutes: Mapping[Any, core.Activation | nn.Module | str] | None = None) -> list[str]:
    """Replace the activation modules of `model` with nonlin's, in place, and return the names of those replaced.

    With `substitutes`, such as {"relu": nl.mish}, replace only the activations that its keys name (a name, an
    activation or a `torch.nn` class), each with its value. A warning lists the uses that cannot be replaced, such as a
    call to `F.relu` inside `forward`. If a substitute is a module, each attribute gets a separate copy.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    slots = list(activation_slots.iter_slots(model))

    if substitutes is None:
        replacements = _plan_equivalent_modules(slots)
        if not replacements and not any(module_matching.is_nonlin_module(slot.module) for slot in slots):
            warnings.warn("patch found no activation module to replace in this model", stacklevel=2)
        return _apply_replacements(model, replacements)

    substitutes_by_name = dict(substitution.resolve_substitute(key, value) for key, value in substitutes.items())
    plan = substitution.plan_substitutions(model, slots, substitutes_by_name)
    for name in substitutes_by_name:
        substitution.warn_about_unreplaced_uses(model, name, plan)
    for slot, _ in plan.replacements:
        vars(slot.parent).setdefault(REPLACED_NAMES_ATTRIBUTE, {})[slot.name] = slot.function.name
    paths = _apply_replacements(model, plan.replacements)
    if plan.replacements:
        new_activations = {slot.function.name: replacement for slot, replacement in plan.replacements}
        transformers_config.record_substitutions(model, new_activations)
    return paths


def unpatch(model: nn.Module) -> list[str]:
    """Undo `patch` and `fuse`, in place, and return the names of the restored modules. The weights are unchanged."""
    rebuild_original = cache(_rebuild_original)  # A shared module stays shared.
    paths = []
    for parent_path, parent in list(model.named_modules()):
        vars(parent).pop(REPLACED_NAMES_ATTRIBUTE, None)
        for name, original in vars(parent).pop(ORIGINALS_ATTRIBUTE, {}).items():
            activation_slots.set_attribute(parent, name, rebuild_original(getattr(parent, name), original))
            if callable(original):  # not a fast-path flag
                paths.append(activation_slots.join_path(parent_path, name))
        transformers_config.restore_config(parent)
    return list(dict.fromkeys([*paths, *unfuse(model)]))


def _plan_equivalent_modules(slots: list[ActivationSlot]) -> list[tuple[ActivationSlot, Replacement]]:
    @cache  # A shared module stays shared.
    def build_replacement(original: nn.Module) -> nn.Module | None:
        replacement = module_matching.build_equivalent_module(original)
        if replacement is not None:
            activation_slots.transfer_hooks_and_mode(original, replacement)
        return replacement

    replacements: list[tuple[ActivationSlot, Replacement]] = []
    for slot in slots:
        if slot.module is not None and (replacement := build_replacement(slot.module)):
            replacements.append((slot, replacement))
    return replacements


def _apply_replacements(model: nn.Module, replacements: list[tuple[ActivationSlot, Replacement]]) -> list[str]:
    """Install the replacements, and return the paths of their slots."""
    for slot, replacement in replacements:
        activation_slots.replace_attribute(slot.parent, slot.name, replacement)
    _disable_stale_fast_paths(model, {slot.parent for slot, _ in replacements})
    return list(dict.fromkeys(slot.path for slot, _ in replacements))


def _disable_stale_fast_paths(model: nn.Module, modified_modules: set[nn.Module]) -> None:
    """Disable TransformerEncoderLayer's inference fast path where it would run the activation from before the patch."""
    disabled_layers = set()
    for layer in modified_modules:
        if isinstance(layer, nn.TransformerEncoderLayer):
            function = activation_slots.identify_function(cast("Replacement", layer.activation))
            if function != _FAST_PATH_ACTIVATIONS[layer.activation_relu_or_gelu]:
                activation_slots.replace_attribute(layer, "activation_relu_or_gelu", 0)
                disabled_layers.add(layer)
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoder) and disabled_layers.intersection(encoder.layers):
            activation_slots.replace_attribute(encoder, "use_nested_tensor", False)


def _rebuild_original(current: object, original: object) -> object:
    """Return the value that `unpatch` assigns to an attribute: `original`, updated with the state of `current`."""
    if not (isinstance(current, nn.Module) and isinstance(original, nn.Module)):
        return original
    if _is_drop_in_for(current, original):
        return module_matching.copy_with_class(current, type(original))
    activation_slots.transfer_hooks_and_mode(current, original)
    return original


def _is_drop_in_for(current: nn.Module, original: nn.Module) -> bool:
    """Return whether `current` has the same attributes as `original`, so that only its class needs to change."""
    if isinstance(current, TransformersXIELU):
        return is_transformers_xielu(original)
    return isinstance(current, DropInModule) and type(original) is get_torch_class(type(current))
