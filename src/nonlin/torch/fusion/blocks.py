"""Feed-forward blocks, read with torch.fx, in which `activation(gate) * up` becomes one kernel.

The rewritten block still calls its children by their names, so an adapter or a hook on any of them takes effect.
"""

import inspect
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from nonlin.caching import LRUCache
from nonlin.core.registry import get
from nonlin.interop.torch import private_api
from nonlin.torch import module_matching, numerical_matching
from nonlin.torch.fusion import reading
from nonlin.torch.fusion.classes import Fused, forget, has_hooks
from nonlin.torch.fusion.recompute import noted

_FUNCTIONS: dict[Any, str] = {
    F.silu: "silu",
    F.gelu: "gelu",
    F.mish: "mish",
    F.relu: "relu",
    torch.relu: "relu",
    torch.sigmoid: "sigmoid",
}
_PRODUCTS = (operator.mul, torch.mul, "mul")
_places: WeakKeyDictionary[type, list[reading.Place]] = WeakKeyDictionary()  # all that a class's traces have read
_programs: LRUCache[list[Any]] = LRUCache()  # each list is empty, or holds the latest result


class _Program(NamedTuple):
    forward: Callable[..., Any]
    absorbed: tuple[str, ...]  # the activation modules that it no longer calls


class Block(Fused):
    def applies(self, *args: Any, **keywords: Any) -> bool:
        return super().applies(*args, **keywords) and args[0].is_floating_point()

    def fused(self, x: Tensor) -> Any:
        program = program_of(self)
        is_usable = program and not any(has_hooks(getattr(self, name)) for name in program.absorbed)
        return (program if is_usable else self.original).forward(self, x)


def is_worth_recomputing(function: Any) -> bool:
    """Where the output gives the slope, PyTorch already saves nothing else."""
    return function.kind == "elementwise" and (
        not function.operation.output_derivative or function.name == "relu_squared"
    )


def pointwise_function(module: Any) -> Any:
    """The function of a module that has no state and does not work in place, or None."""
    if module is None or private_api.has_registered_members(module) or getattr(module, "held", None):
        return None
    if isinstance(module, Fused):
        return module.fusion if module.is_as_tried() else None
    equal = module_matching.build_equivalent_module(module) or module
    function = module_matching.identify_activation(equal)
    if function is None:
        return None
    has_defaults = all(getattr(equal, name, value) == value for name, value in function.parameters.items())
    is_plain = has_defaults and not getattr(equal, "inplace", False) and function.name not in ("softplus", "leaky_relu")
    return function if is_plain and function.kind == "elementwise" else None


def program_of(module: Any, retry: bool = False) -> Any:
    """The rewritten `forward`, or None. It is found again if anything that a trace has read is different.

    A check can also fail for the weights' sake, as on the meta device, so `retry` does not trust an earlier failure.
    """
    with suppress(reading.Unreadable):
        results = _programs.get_or_create(_key(module), list)
        if results and (results[-1] or not retry):
            return results[-1]
        kind, places = reading.class_of(module), set[reading.Place]()
        program = _rewritten(module, places)
        _places[kind] = sorted(places.union(_places.get(kind, ())))
        _programs.get_or_create(_key(module), list)[:] = [program]  # tracing can change the key
        return program
    return None


def _key(module: Any) -> Any:
    values = [(place, reading.value_at(module, place)) for place in _places.get(reading.class_of(module), ())]
    children = private_api.get_child_dict(module).values()
    return reading.outline(module), module.training, *map(pointwise_function, children), *values


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True  # or what is computed from a buffer would be fixed

    def is_leaf_module(self, *_: Any) -> bool:
        return True


def _copy(module: Any) -> Any:
    """On the same parameters, with no hooks and each module's own class."""
    copy = numerical_matching.copy_without_state(module)
    copy.__class__, copy.training = reading.class_of(module), module.training
    forget(copy)
    private_api.set_parameter_dict(copy, dict(private_api.get_parameter_dict(module)))
    private_api.set_buffer_dict(copy, dict(private_api.get_buffer_dict(module)))
    children = private_api.get_child_dict(module)
    private_api.set_child_dict(
        copy, {name: None if child is None else _copy(child) for name, child in children.items()}
    )
    return copy


def _rewritten(module: Any, places: set[reading.Place]) -> _Program | None:
    """It adds what the trace reads to `places`."""
    with numerical_matching.isolate_trial_run():
        if len(inspect.signature(module.forward).parameters) != 1:
            return None
        copy, traced = _copy(module), _copy(module)
        before = repr(numerical_matching.get_settings(traced))
        reading.note_reads(traced, places)
        graph, absorbed = _Tracer().trace(traced), list[str]()
        changed = [node for node in list(graph.nodes) if _rewrite(node, copy, absorbed)]
        code = graph.python_code("self")
        exec(code.src, names := dict(code.globals))
        for child in copy.children():
            child.eval()  # so that the check moves no running statistics
        if changed and repr(numerical_matching.get_settings(traced)) == before and _agree(copy, names["forward"]):
            return _Program(names["forward"], tuple(absorbed))
    return None


def _function_at(node: fx.Node, module: nn.Module) -> Any:
    keywords = {name: value for name, value in node.kwargs.items() if value not in (False, "none")}
    if len(node.args) != 1 or not isinstance(node.args[0], fx.Node):
        return None
    if node.op == "call_module" and not keywords:
        return pointwise_function(private_api.get_child_dict(module).get(str(node.target)))
    if node.target is F.gelu and keywords == {"approximate": "tanh"}:
        return get("gelu_tanh")
    name = _FUNCTIONS.get(node.target) if node.op == "call_function" and not keywords else None
    return name and get(name)


def _rewrite(node: fx.Node, module: nn.Module, absorbed: list[str]) -> bool:
    if not (function := _function_at(node, module)):
        return False
    (user, *others), operands = [*node.users, None], [node.args[0]]
    is_product = user is not None and others == [None] and user.op != "call_module" and user.target in _PRODUCTS
    factors = [x for x in user.args if x is not node and isinstance(x, fx.Node)] if is_product and user else []
    # The gate is now read later, so nothing else may have changed it in between.
    if user and len(factors) == 1 and not user.kwargs and len(node.all_input_nodes[0].users) == 1:
        replaced, function, operands = user, function.gated, [*operands, *factors]
    elif node.op == "call_function" and is_worth_recomputing(function):
        replaced = node
    else:
        return False

    def kernel(*tensors: Any) -> Tensor:
        return noted(function, *tensors) if all(isinstance(x, Tensor) for x in tensors) else function(*tensors)

    replaced.op, replaced.target, replaced.args, replaced.kwargs = "call_function", kernel, tuple(operands), {}
    if replaced is not node:
        absorbed += [str(node.target)] * (node.op == "call_module")
        node.graph.erase_node(node)
    return True


def _agree(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """On a random input of whichever of the weights' sizes the block takes."""
    weight = next(value for value in module.parameters() if value.ndim == 2)
    for size in dict.fromkeys(n for value in module.parameters() if value.ndim == 2 for n in value.shape[::-1]):
        x = torch.randn(2, 3, size).to(weight)
        with numerical_matching.isolate_trial_run(), torch.no_grad():
            theirs, ours = (_seeded(run, x) for run in (module, partial(forward, module)))
            return ours.dtype == theirs.dtype and bool(
                (ours - theirs).abs().max() <= max(8 * torch.finfo(ours.dtype).eps, 1e-5) * theirs.abs().max()
            )
    return False


def _seeded(run: Callable[..., Tensor], x: Tensor) -> Tensor:
    """So that both forms draw the same dropout."""
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        return run(x.clone())
