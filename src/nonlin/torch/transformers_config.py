"""Recording of substitutions in a Transformers config, from which `from_pretrained` builds the activations."""

import copy
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch
from torch import nn

from nonlin.core import registry
from nonlin.core.activation import Activation
from nonlin.formatting import format_names
from nonlin.torch import activation_slots
from nonlin.torch.activation_slots import Replacement

_logger = logging.getLogger(__name__)

# A list on the model of each overwritten (config, key, value). Pickles store it under this name.
_ORIGINALS_ATTRIBUTE = "_nonlin_config"
_ACTIVATIONS_WITH_WEIGHTS = {"prelu", "xielu"}
_MAX_REPORTED_PATHS = 3


def record_substitutions(model: nn.Module, substitutes: Mapping[str, Replacement]) -> None:
    """Write `substitutes`, keyed by the name of the replaced activation, to the config of each Transformers model.

    Warn the caller of `patch` about the activations that a model built from the new config would lack.
    """
    new_functions = {name: _identify_stateless_function(substitute) for name, substitute in substitutes.items()}
    for pretrained_model in _iter_pretrained_models(model):
        _update_config(pretrained_model, new_functions)
        if lost_paths := _find_unrecorded_activations(pretrained_model):
            warnings.warn(
                f"the config of {type(pretrained_model).__name__} cannot represent the activation in "
                f"{format_names(lost_paths, _MAX_REPORTED_PATHS)}, so from_pretrained will not restore it: "
                "patch the model again after loading",
                stacklevel=3,
            )


def restore_config(model: nn.Module) -> None:
    """Undo the config changes that `record_substitutions` made for `model` itself."""
    for config, key, value in reversed(vars(model).pop(_ORIGINALS_ATTRIBUTE, [])):
        setattr(config, key, value)


def _iter_pretrained_models(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost `PreTrainedModel` instances in `model`, without importing Transformers."""
    modeling_utils = sys.modules.get("transformers.modeling_utils")
    if modeling_utils is None:
        return
    if isinstance(model, modeling_utils.PreTrainedModel):
        yield model
        return
    for child in model.children():
        yield from _iter_pretrained_models(child)


def _iter_configs(config: object) -> Iterator[object]:
    """Yield `config` and its nested configs, such as the text and vision configs of a multimodal model."""
    yield config
    for value in vars(config).values():
        if hasattr(value, "to_diff_dict"):
            yield from _iter_configs(value)


def _update_config(model: nn.Module, new_functions: Mapping[str, Activation | None]) -> None:
    functions_by_name = _get_transformers_activations()
    preferred_names = {function: name for name, function in reversed(functions_by_name.items())}
    for config in _iter_configs(model.config):
        for key, value in vars(config).items():
            if "act" in key and isinstance(value, str) and value in functions_by_name:
                new_function = new_functions.get(functions_by_name[value].name)
                if new_function is not None and new_function in preferred_names:
                    vars(model).setdefault(_ORIGINALS_ATTRIBUTE, []).append((config, key, value))
                    setattr(config, key, preferred_names[new_function])


def _get_transformers_activations() -> dict[str, Activation]:
    """Return Transformers' stateless activations by name. Of several names for one function, the preferred is first."""
    functions_by_name = {}
    for name in sys.modules["transformers.activations"].ACT2CLS.keys() - _ACTIVATIONS_WITH_WEIGHTS:
        with suppress(ValueError):  # The name is not in the catalog.
            functions_by_name[name] = registry.get("silu" if name == "swish" else name)

    def rank_name(name: str) -> tuple[bool, str]:
        is_preferred = name in ("gelu_pytorch_tanh", functions_by_name[name].name)
        return not is_preferred, name

    return {name: functions_by_name[name] for name in sorted(functions_by_name, key=rank_name)}


def _find_unrecorded_activations(model: nn.Module) -> list[str]:
    """Return the paths of the activations that differ between `model` and a new model built from its config."""
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            rebuilt_functions = _collect_functions(type(model)(copy.deepcopy(model.config)))
    except Exception:  # The constructor is arbitrary user code, and may require more arguments.
        _logger.debug("cannot build a %s from its config alone", type(model).__name__, exc_info=True)
        rebuilt_functions = {}
    functions = _collect_functions(model)
    return [path for path, function in functions.items() if function is None or rebuilt_functions.get(path) != function]


def _collect_functions(model: nn.Module) -> dict[str, Activation | None]:
    return {
        slot.path: slot.function if slot.module is None else _identify_stateless_function(slot.module)
        for slot in activation_slots.iter_slots(model)
    }


def _identify_stateless_function(replacement: Replacement) -> Activation | None:
    """Return the activation that `replacement` computes, or None if it also has tensors, which a name cannot record."""
    return None if getattr(replacement, "held", ()) else activation_slots.identify_function(replacement)
