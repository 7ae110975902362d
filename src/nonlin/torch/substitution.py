"""Planning for `patch(model, substitutes)`, which replaces named activations with different ones."""

import copy
import warnings
from collections.abc import Mapping
from functools import cache
from itertools import chain
from typing import NamedTuple

from torch import nn

from nonlin.core import activation as core
from nonlin.core import registry
from nonlin.formatting import format_names
from nonlin.torch import module_matching
from nonlin.torch.activation_slots import ActivationSlot, Replacement, identify_function, transfer_hooks_and_mode
from nonlin.torch.modules import Activation

type ActivationKey = str | core.Activation | type[nn.Module]

_MAX_REPORTED_MODULES = 5


class SubstitutionPlan(NamedTuple):
    replacements: list[tuple[ActivationSlot, Replacement]]
    # The keys and the modules that this call replaces, or that an equal earlier call has replaced.
    matched_names: set[str]
    matched_modules: set[nn.Module | None]

    def mark_matched(self, activation_name: str, slot: ActivationSlot) -> None:
        self.matched_names.add(activation_name)
        self.matched_modules.add(slot.module)


def resolve_substitute(key: ActivationKey, value: Replacement | str) -> tuple[str, Replacement]:
    """Validate an item of `substitutes`, and return the catalog name of `key` and the resolved `value`."""
    original = registry.get(key.__name__ if isinstance(key, type) else key)
    substitute = value if isinstance(value, nn.Module) else registry.get(value)
    function = identify_function(substitute) or original  # An unidentified module is assumed to have the right kind.
    if original.bound:
        raise ValueError(f"a key of substitutes must have no parameters: use {original.name!r}, not {str(original)!r}")
    if original.kind == "loss":
        raise ValueError(f"a key of substitutes must be an activation, got the loss {original}")
    if original.kind != function.kind:
        raise TypeError(
            f"the substitute for {original} must have kind={original.kind!r}, got {function} (kind={function.kind!r})"
        )
    return original.name, substitute


def plan_substitutions(
    model: nn.Module, slots: list[ActivationSlot], substitutes: Mapping[str, Replacement]
) -> SubstitutionPlan:
    """Choose the replacement for each slot whose activation is in `substitutes`, without modifying `model`."""
    wrap_substitute = cache(_wrap_substitute)  # A shared module stays shared.
    plan = SubstitutionPlan([], set(), set())
    for slot in slots:
        name = slot.replaced_name
        if name is not None and name in substitutes and _is_substitute_installed(slot, substitutes[name]):
            plan.mark_matched(name, slot)
            continue

        replacement = substitutes.get(slot.function.name)
        if isinstance(replacement, nn.Module):
            replacement = _copy_substitute_module(replacement, slot, model)
        elif replacement is not None and slot.module is not None:
            replacement = wrap_substitute(replacement, slot.module, slot.function)
        if replacement is not None:
            plan.replacements.append((slot, replacement))
            plan.mark_matched(slot.function.name, slot)
    return plan


def warn_about_unreplaced_uses(model: nn.Module, activation_name: str, plan: SubstitutionPlan) -> None:
    """Warn the caller of `patch` if the activation remains in use after `plan`, or does not occur in `model`."""
    locations = [
        f"{path or 'the model itself'} ({type(module).__name__})"
        for path, module in model.named_modules()
        if module not in plan.matched_modules and module_matching.uses_activation(module, activation_name)
    ]
    if locations:
        location_list = format_names(locations, _MAX_REPORTED_MODULES)
        warnings.warn(f"patch cannot replace the {activation_name} in {location_list}", stacklevel=3)
    elif activation_name not in plan.matched_names:
        warnings.warn(f"patch found no {activation_name} to replace in this model", stacklevel=3)


def _wrap_substitute(
    substitute: core.Activation, original: nn.Module, original_function: core.Activation
) -> nn.Module | None:
    """Return a module for `substitute` with the axis, `inplace` flag and hooks of `original`, or None if impossible."""
    dim = None if original_function.kind == "elementwise" else getattr(original, "dim", None)
    if original_function.kind == "rowwise" and dim is None:
        if not isinstance(original, Activation):
            return None  # The implicit `dim` of torch.nn depends on the input.
        dim = original_function.parameters["axis"]
    module = Activation(substitute, dim=dim, inplace=getattr(original, "inplace", False))
    transfer_hooks_and_mode(original, module)
    return module


def _copy_substitute_module(substitute: nn.Module, slot: ActivationSlot, model: nn.Module) -> nn.Module:
    """Return a copy of `substitute` with the device and dtype of the weights in the slot's parent, or in `model`."""
    module = copy.deepcopy(substitute)
    for weight in chain(slot.parent.parameters(), model.parameters()):
        if weight.is_floating_point():
            module.to(weight.device, weight.dtype)
            break
    if slot.module is not None:
        transfer_hooks_and_mode(slot.module, module)
    return module.train(slot.parent.training)


def _is_substitute_installed(slot: ActivationSlot, substitute: Replacement) -> bool:
    """Return whether `slot` computes `substitute`, ignoring the axis and the tensors, which vary per module."""
    function = identify_function(substitute)
    if function is None:
        return False
    ignored_names = ("axis", *getattr(slot.module, "held", ()))
    return function.unbind(*ignored_names) == slot.function.unbind(*ignored_names)
