"""Argument binding: from a method's positional and keyword arguments to a `Call`.

torch.compile traces this module, so it must use only constructs that Dynamo supports.
"""

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nonlin.formatting import format_names
from nonlin.operations.calls import Call
from nonlin.operations.operation import OPTION_NAMES, REQUIRED, Operation

_ARRAY_KEYWORDS = ("bias", "where")  # the keyword arguments of methods that are operands, instead of options


class MethodSpec(NamedTuple):
    """The arguments that a public method takes in addition to the operation's parameters."""

    name: str
    input_names: tuple[str, ...]  # empty if the inputs are the operation's `data`
    keyword_defaults: dict[str, object]


def bind_arguments[ValueT](
    operation: Operation,
    positional_names: Sequence[str],
    args: Sequence[ValueT],
    kwargs: Mapping[str, ValueT],
    keyword_names: Collection[str] = (),
) -> dict[str, ValueT]:
    """Return the arguments by name, in the order in which they were passed.

    A keyword must be a parameter of `operation`, or be in `positional_names` or `keyword_names`. `dim` means `axis`.
    """
    if len(args) > len(positional_names):
        raise TypeError(
            f"too many arguments for {operation.name}: got {len(args)}, but its positional arguments are "
            f"({format_names(positional_names, len(positional_names))})"
        )
    arguments = dict(zip(positional_names, args, strict=False))
    for name, value in kwargs.items():
        if name == "dim" and "axis" in operation.defaults:
            name = "axis"
        if name in arguments:
            raise TypeError(f"{operation.name} got {name} twice")
        if name not in operation.defaults and name not in positional_names and name not in keyword_names:
            raise TypeError(_format_unknown_keyword(operation, name, keyword_names))
        arguments[name] = value
    for name, value in arguments.items():
        if value is None and operation.defaults.get(name) is not None and name != "axis":
            raise TypeError(f"{operation.name}'s {name} cannot be None")
    return arguments


def _format_unknown_keyword(operation: Operation, name: str, keyword_names: Collection[str]) -> str:
    parameter_names = list(operation.defaults)
    close_matches = difflib.get_close_matches(name, [*parameter_names, *keyword_names], 1)
    if close_matches:
        hint = f"did you mean {close_matches[0]}?"
    else:
        hint = f"its parameters are {format_names(parameter_names, len(parameter_names)) or 'none'}"
    return f"{operation.name} has no parameter {name!r}: {hint}"


def build_call(operation: Operation, method: MethodSpec, arguments: Mapping[str, object]) -> Call:
    """Partition `arguments` into operands and options. Omitted options take their defaults."""
    input_defaults = dict.fromkeys(method.input_names or operation.data, REQUIRED)
    operands = {}
    options = {}
    for name, default in {**input_defaults, **method.keyword_defaults, **operation.defaults}.items():
        if name in OPTION_NAMES or (name in method.keyword_defaults and name not in _ARRAY_KEYWORDS):
            options[name] = arguments.get(name, default)
        elif name in arguments and (arguments[name] is not None or default is REQUIRED):
            operands[name] = arguments[name]
        elif default is REQUIRED:
            raise TypeError(f"{operation.name} is missing the required argument {name!r}")
    out = options.pop("out", None)
    return Call(operation, method.name, operands, options, out)
