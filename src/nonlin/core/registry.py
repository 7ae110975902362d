"""The catalog of built-in activations, and the parser for names such as "LeakyReLU" or "elu(alpha=0.5)"."""

import ast
import difflib
import math
import re
import warnings
from collections.abc import Callable
from typing import Any, overload

from nonlin.core.activation import Activation
from nonlin.core.activation_types import Elementwise, Gated
from nonlin.operations.operation import BUILT_IN_OPERATIONS

MAX_NAME_LENGTH = 1_000_000  # characters, including the parameters
_MAX_QUOTED_LENGTH = 100  # characters of a name in an error message

_catalog: dict[str, Activation] = {}
_canonical_names: dict[str, str] = {}  # by normalized name or alias
aliases: dict[str, tuple[str, ...]] = {}  # by canonical name


def _normalize_name(name: str) -> str:
    """Remove separators and letter case."""
    return re.sub(r"[\s_-]", "", name).lower()


def register[ActivationT: Activation](*alias_names: str) -> Callable[[ActivationT], ActivationT]:
    """Return a decorator that adds an activation to the catalog. `alias_names` are its names in other libraries."""

    def decorator(activation: ActivationT) -> ActivationT:
        _catalog[activation.name] = activation
        aliases[activation.name] = alias_names
        for name in (activation.name, *alias_names):
            _canonical_names[_normalize_name(name)] = activation.name
        return activation

    return decorator


def record_built_in_operations() -> None:
    """Fill in `BUILT_IN_OPERATIONS`. Call this after every activation is registered and its derivatives declared."""
    BUILT_IN_OPERATIONS.update((name, activation.operation) for name, activation in _catalog.items())


def catalog() -> dict[str, Activation]:
    """Return every built-in activation and loss, by name."""
    return dict(_catalog)


def gated(act: Elementwise | str) -> Gated:
    """Return the gated unit f(gate, up) = act(gate) * up, for an element-wise activation or its name."""
    activation: Activation = get(act)
    if not isinstance(activation, Elementwise):
        raise TypeError(f"act must be an element-wise activation, got {activation} (kind={activation.kind!r})")
    return activation.gated


@overload
def get[ActivationT: Activation](name: ActivationT) -> ActivationT: ...


@overload
def get(name: str) -> Any: ...  # the type of activation, and hence its methods, depend on the string's value


def get(name: str | Activation) -> Activation:
    """Return the activation with this name. An `Activation` is returned unchanged.

    The name can have any letter case, can be another library's, and can include parameters: `get("LeakyReLU")`,
    `get("elu(alpha=0.5)")`. It is never executed as code. Omitted parameters have nonlin's defaults.
    """
    if isinstance(name, Activation):
        return name
    if not isinstance(name, str):
        hint = "; decorate a formula with @nonlin.activation" if callable(name) else ""
        raise TypeError(f"expected an activation or its name, got {type(name).__name__}{hint}")
    if name in _catalog:
        return _catalog[name]
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"an activation's name is limited to {MAX_NAME_LENGTH:,} characters, got {len(name):,}")

    function_name, parenthesis, argument_text = name.strip().partition("(")
    normalized_name = _normalize_name(function_name)
    if normalized_name == "gated" and argument_text.endswith(")"):
        if not _normalize_name(argument_text).startswith("gated"):  # nesting is invalid, and would recurse deeply
            return gated(argument_text[:-1])
    if normalized_name not in _canonical_names:
        quoted_name = function_name[:_MAX_QUOTED_LENGTH]
        (nearest_name,) = difflib.get_close_matches(_normalize_name(quoted_name), _canonical_names, 1, cutoff=0)
        raise ValueError(f"unknown activation {quoted_name!r}: the nearest name is {_canonical_names[nearest_name]!r}")
    activation = _catalog[_canonical_names[normalized_name]]
    if not parenthesis:
        return activation
    args, kwargs = _parse_arguments(parenthesis + argument_text)
    return activation.bind(*args, **kwargs)


class _InfinityTransformer(ast.NodeTransformer):
    """Replaces the name `inf` with a constant, which `ast.literal_eval` accepts."""

    def visit_Name(self, name: ast.Name) -> ast.AST:
        return ast.Constant(math.inf) if name.id == "inf" else name


def _parse_arguments(text: str) -> tuple[list[object], dict[str, object]]:
    """Parse a parenthesized list of literal arguments, such as "(0.5, axis=1)"."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(f"f{text}", mode="eval")
        call = _InfinityTransformer().visit(tree).body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError("expected exactly one argument list")
        kwargs = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        if len(kwargs) < len(call.keywords):
            raise ValueError("duplicate keyword argument")
        return [ast.literal_eval(argument) for argument in call.args], kwargs
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError(
            f"cannot parse the arguments {text[:_MAX_QUOTED_LENGTH]!r}: expected literals, as in elu(alpha=0.5)"
        ) from None
