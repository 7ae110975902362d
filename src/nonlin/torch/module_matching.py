"""Which activation a module computes, and which nonlin module can replace it."""

import copy
import dis
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise

import torch
from torch import nn

from nonlin.core import activation as core
from nonlin.torch import drop_in_modules, modules, numerical_matching
from nonlin.torch.drop_in_base import DropInModule
from nonlin.torch.function_matching import find_activation_by_name
from nonlin.torch.transformers_xielu import TransformersXIELU, is_transformers_xielu

# The `__module__` of nonlin's module classes. A user's subclass has another, and may compute something else.
_PUBLIC_MODULE_PATH = "nonlin.torch"

# `patch` replaces activations only, not norms.
_DROP_IN_ACTIVATION_CLASSES = {
    torch_class: drop_in_class
    for torch_class, drop_in_class in drop_in_modules.DROP_IN_CLASSES.items()
    if torch_class.__name__ in nn.modules.activation.__all__
}


def is_nonlin_module(module: nn.Module | None) -> bool:
    return isinstance(module, DropInModule | modules.Activation)


def copy_with_class(module: nn.Module, module_class: type[nn.Module]) -> nn.Module:
    """Return an instance of `module_class` with the attributes of `module`, whose dicts and sets are copied."""
    new_module = object.__new__(module_class)
    for name, value in vars(module).items():
        vars(new_module)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    return new_module


def build_equivalent_module(module: nn.Module) -> nn.Module | None:
    """Return a nonlin module with the behavior, arguments and `Parameter` objects of `module`.

    Return None if there is none, or if `module` already is a nonlin module.
    """
    if "forward" in vars(module) or is_nonlin_module(module):
        return None
    if type(module) in _DROP_IN_ACTIVATION_CLASSES:
        return copy_with_class(module, _DROP_IN_ACTIVATION_CLASSES[type(module)])
    if is_transformers_xielu(module):
        return copy_with_class(module, TransformersXIELU)

    match = numerical_matching.match_module(module)
    if match is None:
        return None
    if not numerical_matching.get_extra_arguments(module):  # A drop-in module's forward accepts only the input.
        if drop_in_module := _build_drop_in_module(match.function, match.inplace):
            return drop_in_module
    return modules.Activation(match.function, inplace=match.inplace)


def _build_drop_in_module(function: core.Activation, inplace: bool) -> nn.Module | None:
    """Return a drop-in module that computes `function` with its default parameters, or None."""
    if function.name in ("gelu", "gelu_tanh"):
        approximate = "tanh" if function.name == "gelu_tanh" else "none"
        return None if inplace else drop_in_modules.GELU(approximate=approximate)
    for drop_in_class in _DROP_IN_ACTIVATION_CLASSES.values():
        if drop_in_class.function is function:
            if not inplace:
                return drop_in_class()
            if "inplace" in inspect.signature(drop_in_class).parameters:
                return drop_in_class(inplace=True)
    return None


def identify_activation(module: nn.Module) -> core.Activation | None:
    """Return the activation that `module` computes, or None if it does anything else."""
    fused_function = vars(module).get("fusion")
    if isinstance(fused_function, core.Activation):  # `fuse` has already identified it.
        return fused_function
    is_unmodified_nonlin_module = type(module).__module__ == _PUBLIC_MODULE_PATH and "forward" not in vars(module)
    nonlin_module = module if is_unmodified_nonlin_module else build_equivalent_module(module)
    return getattr(nonlin_module, "function", None)


def uses_activation(module: nn.Module, activation_name: str) -> bool:
    """Return whether the code of `module` itself, not that of its children, appears to apply the activation."""
    if isinstance(module, torch.jit.ScriptModule):
        function = find_activation_by_name(module.original_name)
        return function is not None and function.name == activation_name
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        if hasattr(module, "nonlinearity"):
            return module.nonlinearity == activation_name
        return activation_name in ("sigmoid", "tanh")  # the gates of an LSTM or a GRU
    if is_nonlin_module(module):
        return getattr(module.function, "name", None) == activation_name

    base_classes = [cls for cls in type(module).__mro__ if cls not in nn.Module.__mro__]
    for cls in base_classes:
        if cls in _DROP_IN_ACTIVATION_CLASSES:
            return uses_activation(copy_with_class(module, _DROP_IN_ACTIVATION_CLASSES[cls]), activation_name)
    if equivalent_module := build_equivalent_module(module):
        return uses_activation(equivalent_module, activation_name)
    return any(activation_name in _find_referenced_activations(cls) for cls in base_classes)


@cache
def _find_referenced_activations(cls: type) -> frozenset[str]:
    """Return the names of the activations that the methods of `cls` reference, other than as attributes of `self`."""
    identifiers: set[str] = set()
    for name, member in vars(cls).items():
        if inspect.isfunction(member) and not name.startswith("__"):
            method = inspect.unwrap(member)
            if inspect.isfunction(method):
                identifiers.update(_iter_loaded_identifiers(method))
    activations = (find_activation_by_name(identifier) for identifier in identifiers if identifier.islower())
    return frozenset(activation.name for activation in activations if activation)


def _iter_loaded_identifiers(method: Callable[..., object]) -> Iterator[str]:
    """Yield the global and attribute names that the bytecode of `method` loads, except attributes of `self`."""
    for previous, instruction in pairwise(dis.get_instructions(method)):
        receiver = previous.argval
        if type(receiver) is tuple and receiver:  # A superinstruction loads two variables, the receiver last.
            receiver = receiver[-1]
        is_attribute_load = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if instruction.opname == "LOAD_GLOBAL" or (is_attribute_load and receiver != "self"):
            yield instruction.argval
