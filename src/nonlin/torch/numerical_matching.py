"""Identification of a module of an unknown class, by running a copy and comparing it with the catalog's functions."""

import copy
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import fx, nn

from nonlin.array_types import FloatArray
from nonlin.caching import LRUCache
from nonlin.core.activation_types import Elementwise
from nonlin.core.registry import catalog
from nonlin.interop.torch import private_api

_logger = logging.getLogger(__name__)

_BASE_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
# Functions that `patch` does not install, or that equal another function at their default parameters.
_EXCLUDED_FUNCTION_NAMES = ("linear", "step", "exponential", "swish", "prelu", "threshold", "logit")

_PROBE_MAGNITUDES = np.concatenate([np.geomspace(1e-6, 1e30, 200), np.arange(1, 201) / 16 - 1 / 64])
_PROBE_INPUTS = np.concatenate([-_PROBE_MAGNITUDES, _PROBE_MAGNITUDES])
_PROBE_SHAPES = ((-1,), (2, 4, 5, -1))
_FLOAT64_EXP_UNDERFLOW_THRESHOLD = -700


class FunctionMatch(NamedTuple):
    function: Elementwise
    inplace: bool


class _NoMatchError(Exception):
    """The module is not equivalent to a catalog function. The message gives the reason, for the debug log."""


_match_cache: LRUCache[FunctionMatch | None] = LRUCache()


def get_settings(module: nn.Module) -> dict[str, object]:
    """Return the instance attributes of `module`, except those that every `nn.Module` has."""
    return {name: value for name, value in vars(module).items() if name not in _BASE_MODULE_ATTRIBUTES}


def get_extra_arguments(module: nn.Module) -> list[tuple[str, object]]:
    """Return the name and default of each parameter of `module.forward` after the input."""
    _, *extra_parameters = inspect.signature(module.forward).parameters.values()
    return [(parameter.name, parameter.default) for parameter in extra_parameters]


@contextmanager
def isolate_trial_run() -> Iterator[None]:
    """Run a copy of a user's module independently of the caller's modes, and without changing the CPU's RNG state.

    An exception ends the block and is logged: it only means that there is no match. The block runs arbitrary user code
    on unexpected inputs, so no class narrower than `Exception` covers it.
    """
    with (
        private_api.disable_dispatch_modes(),
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            yield
        except Exception:
            _logger.debug("the trial run of a module found no match", exc_info=True)


def copy_without_state(module: nn.Module) -> nn.Module:
    """Return a module with the class and settings of `module`, but no hooks, parameters, buffers or children."""
    module_copy = object.__new__(type(module))
    nn.Module.__init__(module_copy)
    for name, value in get_settings(module).items():
        if inspect.ismethod(value) and value.__self__ is module:
            vars(module_copy)[name] = MethodType(value.__func__, module_copy)
        else:
            vars(module_copy)[name] = copy.copy(value)
    return module_copy


def match_module(module: nn.Module) -> FunctionMatch | None:
    """Return the elementwise function that `module` computes, or None if it has state or does anything else."""
    if private_api.has_registered_members(module) or isinstance(module, torch.jit.ScriptModule):
        return None
    if any(map(_has_extra_public_api, type(module).__mro__)):
        return None

    cache_key: tuple[object, str] = type(module), repr(get_settings(module))
    return _match_cache.get_or_create(cache_key, lambda: _run_isolated_trials(module))


def _run_isolated_trials(module: nn.Module) -> FunctionMatch | None:
    with isolate_trial_run():
        return _run_trials(module)
    return None  # a trial raised an exception


def _has_extra_public_api(cls: type) -> bool:
    """Return whether a model might depend on `cls`: it is a PyTorch class, or has public methods beside `forward`."""
    if cls is nn.Module:
        return False
    if cls.__module__.startswith("torch."):
        return True
    return any(
        inspect.isfunction(member) and not name.startswith("_") and not hasattr(nn.Module, name)
        for name, member in vars(cls).items()
    )


def _run_trials(module: nn.Module) -> FunctionMatch:
    """Match copies of `module` in evaluation and training mode. Raise `_NoMatchError` unless the results agree."""
    extra_arguments = get_extra_arguments(module)
    if not all(type(default) is float for _, default in extra_arguments):
        raise _NoMatchError(f"the extra arguments of forward must have float defaults, got {extra_arguments}")

    match = _match_copy(copy_without_state(module).train(False))
    if _match_copy(copy_without_state(module).train(True)) != match:
        raise _NoMatchError("the function differs between training and evaluation mode")
    if extra_arguments and not _has_matching_arguments(copy_without_state(module), match.function, extra_arguments):
        raise _NoMatchError(f"the extra arguments {extra_arguments} are not the parameters of {match.function}")
    return match


def _has_matching_arguments(
    module: nn.Module, function: Elementwise, extra_arguments: list[tuple[str, object]]
) -> bool:
    """Return whether the extra arguments, which a caller may pass, are the leading parameters of `function`."""
    if extra_arguments != list(function.parameters.items())[: len(extra_arguments)]:
        return False
    non_default_values = [1.25 * function.parameters[name] + 0.125 for name, _ in extra_arguments]
    actual = module(torch.tensor(_PROBE_INPUTS), *non_default_values)
    return _is_close(actual, function(_PROBE_INPUTS, *non_default_values))


class _InliningTracer(fx.Tracer):
    """Traces through a stateless module that is not a child. Transformers' `gelu_10` calls a global GELU, for one."""

    def call_module(
        self, module: nn.Module, forward: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        if module.state_dict() or private_api.has_hooks(module):
            raise _NoMatchError(f"forward calls a {type(module).__name__} that has state or hooks")
        return module.forward(*args, **kwargs)


def _match_copy(module: nn.Module) -> FunctionMatch:
    """Match `module`, which must be a disposable copy, in its current training mode."""
    initial_settings = repr(get_settings(module))
    _InliningTracer().trace(module)  # This raises if forward branches on the input's values or shape.
    matches = {_match_at_shape(module, shape) for shape in _PROBE_SHAPES}
    if len(matches) > 1:
        raise _NoMatchError("the function depends on the input's shape")
    if repr(get_settings(module)) != initial_settings:
        raise _NoMatchError("forward modifies the module's attributes")
    return matches.pop()


def _match_at_shape(module: nn.Module, shape: tuple[int, ...]) -> FunctionMatch:
    leaf = torch.tensor(_PROBE_INPUTS.reshape(shape), requires_grad=True)
    x = leaf.clone()
    y = module(x)
    if y.shape != x.shape or y.dtype != x.dtype:
        raise _NoMatchError(f"a {x.dtype} input of shape {x.shape} gives a {y.dtype} output of shape {y.shape}")
    inplace = y is x
    if (private_api.get_version(x) > 0) != inplace:
        raise _NoMatchError("forward must return its input if and only if it modifies it")

    values = y.detach().numpy().ravel()
    derivatives = torch.autograd.grad(y.sum(), leaf)[0].numpy().ravel()
    # Where softplus underflows to 0, autograd gives its square root an infinite or NaN gradient.
    has_underflowed = (values == 0) & ~np.isfinite(derivatives) & (_PROBE_INPUTS < _FLOAT64_EXP_UNDERFLOW_THRESHOLD)
    return FunctionMatch(_find_function(values, np.where(has_underflowed, 0, derivatives)), inplace)


def _find_function(values: FloatArray, derivatives: FloatArray) -> Elementwise:
    """Return the catalog function that has these values and derivatives at `_PROBE_INPUTS`."""
    candidates = [
        function
        for name, function in catalog().items()
        if isinstance(function, Elementwise) and name not in _EXCLUDED_FUNCTION_NAMES
    ]
    # Each candidate costs a compilation, so try the most common ones first.
    for function in sorted(candidates, key=lambda candidate: not _is_common_function(candidate.name)):
        if _is_close(values, function(_PROBE_INPUTS)) and _is_close(derivatives, function.derivative(_PROBE_INPUTS)):
            return function
    raise _NoMatchError("no catalog function has these values and derivatives")


def _is_common_function(name: str) -> bool:
    """Return True for SiLU and for names that start with a letter and "elu", such as "relu" and "gelu_tanh"."""
    return name == "silu" or name[1:4] == "elu"


def _is_close(actual: ArrayLike, expected: ArrayLike) -> bool:
    return np.allclose(actual, expected, rtol=1e-8, atol=1e-8)
