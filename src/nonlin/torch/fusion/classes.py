"""Giving a module another `forward` while it stays the same object, with the same parameters, hooks and children."""

import inspect
from functools import cache, wraps
from typing import Any

import torch

from nonlin.backends.cpu import memory_pool
from nonlin.interop.torch import dispatch_state, private_api
from nonlin.torch import numerical_matching


class Fused:
    """Goes before a module's own class. A subclass's `fused` takes the place of `forward` in eager mode."""

    original: Any  # the module's own class
    fused: Any
    fusion: Any  # what `fuse` found out about the module
    fused_with: tuple[tuple[str, Any], ...] = ()  # its settings and its absent parameters at that time

    def applies(self, *args: Any, **keywords: Any) -> bool:
        """A compiler or a transform does better with the module's own code."""
        return len(args) == 1 and not keywords and is_eager(args[0])

    def is_as_tried(self) -> bool:
        """What a trial found holds only for the settings that it was made with."""
        return all(getattr(self, name, None) == value for name, value in self.fused_with)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, type(self).__bases__, self.__getstate__()


def is_eager(x: Any) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(x) in dispatch_state.PLAIN_TENSOR_TYPES
        and not x.is_nested
        and dispatch_state.is_plain_eager_mode()
    )


def has_hooks(module: Any) -> bool:
    return private_api.has_hooks(module) or private_api.has_global_hooks()


@cache
def _class_for(mixin: type[Fused], original: Any) -> type:
    """It has the original's name, which Hugging Face saves and looks classes up by, and its signature."""

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        # A wrapper, such as Accelerate's for mixed precision, may still hold this function after `revert`.
        is_fused = isinstance(self, mixin) and self.applies(*args, **keywords)
        run = mixin.fused if is_fused else original.forward
        return run(self, *args, **keywords)

    forward.__code__ = forward.__code__.replace()  # torch.compile keeps only so many graphs for one piece of code
    members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": wraps(original.forward)(forward), "original": original}
    made = type(original)(original.__name__, (mixin, original), members)
    forward.__signature__ = inspect.signature(original.forward)  # type: ignore[attr-defined]
    return made


def _blank(mixin: Any, original: Any) -> Any:
    module: Any = object.__new__(_class_for(mixin, original))
    memory_pool.pool_users.add(module)
    return module


def convert(module: Any, mixin: Any, fusion: Any = None) -> None:
    settings = numerical_matching.get_settings(module) | {
        name: None for name, x in private_api.get_parameter_dict(module).items() if x is None
    }
    plain = [(name, x) for name, x in settings.items() if isinstance(x, int | float | str | None) or callable(x)]
    module.__class__ = _class_for(mixin, module.__class__)
    vars(module).update(fusion=fusion, fused_with=tuple(plain))
    memory_pool.pool_users.add(module)


def forget(module: Any) -> None:
    for name in ("fusion", "fused_with"):
        vars(module).pop(name, None)


def revert(module: Any) -> None:
    forget(module)
    memory_pool.pool_users.discard(module)
    module.__class__ = module.original
