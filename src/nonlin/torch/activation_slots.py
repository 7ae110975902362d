"""The attributes of a model that contain activations: how to find them, replace them and restore them."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from nonlin.core import activation as core
from nonlin.interop.torch import private_api
from nonlin.torch import function_matching, module_matching

type Replacement = core.Activation | nn.Module

# Dictionaries on a patched parent module, keyed by attribute name. Pickles store them under these names.
ORIGINALS_ATTRIBUTE = "_nonlin_originals"  # the attribute's value before the first patch
REPLACED_NAMES_ATTRIBUTE = "_nonlin_replaced"  # the name of the activation that the current substitute replaced


class ActivationSlot(NamedTuple):
    """The attribute `name` of `parent`, which computes `function`. `module` is None if it is a plain function."""

    path: str
    parent: nn.Module
    name: str
    module: nn.Module | None
    function: core.Activation

    @property
    def replaced_name(self) -> str | None:
        """The name of the activation that an earlier substitution replaced here."""
        return vars(self.parent).get(REPLACED_NAMES_ATTRIBUTE, {}).get(self.name)


def join_path(parent_path: str, name: str) -> str:
    return f"{parent_path}.{name}" if parent_path else name


def iter_slots(model: nn.Module) -> Iterator[ActivationSlot]:
    """Yield a slot for each activation module below `model`, and for each attribute that is an elementwise function.

    An example of the latter is `TransformerEncoderLayer.activation`, which is `F.relu` by default.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, module in modules.items():
        function = module_matching.identify_activation(module)
        if function is None:
            for name, value in vars(module).items():
                if attribute_function := function_matching.identify_elementwise_function(value):
                    yield ActivationSlot(join_path(path, name), module, name, None, attribute_function)
        elif path:  # The root module has no parent in which to replace it.
            parent_path, _, name = path.rpartition(".")
            yield ActivationSlot(path, modules[parent_path], name, module, function)


def identify_function(replacement: Replacement) -> core.Activation | None:
    """Return the activation that a module computes. An activation is returned unchanged."""
    return module_matching.identify_activation(replacement) if isinstance(replacement, nn.Module) else replacement


def set_attribute(parent: nn.Module, name: str, value: object) -> None:
    """Set an attribute that may change between a child module and a plain value, which `setattr` would reject."""
    children = private_api.get_child_dict(parent)
    if not isinstance(value, nn.Module):
        children.pop(name, None)
        vars(parent)[name] = value
        return

    children[name] = value
    if isinstance(parent, nn.TransformerDecoderLayer):
        # Its `__setstate__` resets `activation` in a copy unless that is also a plain attribute.
        vars(parent)[name] = value
    else:
        vars(parent).pop(name, None)


def replace_attribute(parent: nn.Module, name: str, value: object) -> None:
    """Set an attribute, and save its first value for `unpatch`."""
    originals = vars(parent).setdefault(ORIGINALS_ATTRIBUTE, {})
    originals.setdefault(name, getattr(parent, name))
    set_attribute(parent, name, value)


def transfer_hooks_and_mode(source: nn.Module, destination: nn.Module) -> None:
    """Give `destination` the hooks and the training mode of `source`. Existing hook handles remain valid."""
    private_api.share_hooks(source, destination)
    destination.training = source.training
