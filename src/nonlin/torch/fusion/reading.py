"""The attributes that a trace reads, and so fixes in its code, in a form that shows when one of them differs."""

import inspect
from collections.abc import Hashable, Mapping
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.interop.torch import private_api

Place = tuple[tuple[str, ...], str]  # the path to a module, and the name of one of its attributes

_FIXED = (Number, str, bytes, type(None), Enum, torch.dtype, torch.device, type(inspect))
_MACHINERY = frozenset(dir(nn.Module())) - {"training"}
_ABSENT = object()
_DEEPEST = 6


class Unreadable(Exception):
    """A value, such as an array, in which a change could go unseen."""


def class_of(module: Any) -> Any:
    return getattr(type(module), "original", type(module))


def note_reads(copy: nn.Module, places: set[Place], path: tuple[str, ...] = ()) -> None:
    """From now on, add to `places` whatever is read from this copy of a module, or from those inside it."""
    kind: Any = type(copy)

    def __getattribute__(self: Any, name: str) -> Any:
        if name not in _MACHINERY and not name.startswith("__"):
            places.add((path, name))
        return kind.__getattribute__(self, name)

    for name, child in copy.named_children():
        note_reads(child, places, (*path, name))
    copy.__class__ = type(kind)(kind.__name__, (kind,), {"__getattribute__": __getattribute__})


def outline(module: Any) -> Hashable:
    """The classes and names of a module's parts."""
    if module is None:
        return None
    return class_of(module), *[(name, outline(child)) for name, child in private_api.get_child_dict(module).items()]


def value_at(module: Any, place: Place) -> Any:
    path, name = place
    for step in path:
        if (module := private_api.get_child_dict(module).get(step)) is None:
            return _ABSENT
    if name in vars(module):
        return _frozen(vars(module)[name], _DEEPEST)
    for get_members in (private_api.get_child_dict, private_api.get_parameter_dict, private_api.get_buffer_dict):
        if name in (held := get_members(module)):  # the traced code looks these up as it runs
            return held[name] is None
    value = getattr(class_of(module), name, _ABSENT)
    return value if value is _ABSENT or isinstance(value, property) else _frozen(value, _DEEPEST)


def _frozen(value: Any, depth: int) -> Any:
    if isinstance(value, _FIXED):
        return type(value), value
    if callable(value) and isinstance(value, Hashable) and not isinstance(value, nn.Module):
        return getattr(value, "__func__", value)
    if depth and isinstance(value, tuple | list | set | frozenset | range):
        return type(value), *[_frozen(item, depth - 1) for item in value]
    if depth and (isinstance(value, Mapping) or (hasattr(value, "__dict__") and not isinstance(value, Tensor))):
        items = (value if isinstance(value, Mapping) else vars(value)).items()
        return type(value), *[(key, _frozen(item, depth - 1)) for key, item in items]
    raise Unreadable
