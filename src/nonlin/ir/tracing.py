"""Tracing: running a Python function on symbolic variables to obtain its expression graph."""

import inspect
from collections.abc import Callable, Sequence
from itertools import groupby

from nonlin.ir.graph import (
    SUPPORTED_OPERATIONS_HINT,
    Expr,
    ExprLike,
    NotAVectorError,
    TracingError,
    as_number,
    limit_node_count,
)

type FormulaFunction = Callable[..., ExprLike]
type _Argument = Expr | tuple[Expr, ...]


def get_vector_name(variable: Expr) -> str | None:
    """Return "weights" for the variable "weights[2]", or None if `variable` is not an element of a vector."""
    name, bracket, _ = variable.detail.name.partition("[")
    return name if bracket else None


def _group_vector_elements(inputs: Sequence[Expr]) -> list[_Argument]:
    arguments: list[_Argument] = []
    for vector_name, variables in groupby(inputs, get_vector_name):
        if vector_name:
            arguments.append(tuple(variables))
        else:
            arguments.extend(variables)
    return arguments


def trace(function: FormulaFunction, inputs: Sequence[Expr]) -> Expr:
    """Call `function` on the variables `inputs`, and return the resulting expression.

    The elements of a vector parameter are passed as one tuple. `function` may omit trailing inputs.
    """
    args: list[_Argument] = []
    kwargs: dict[str, _Argument] = {}
    parameters = inspect.signature(function).parameters.values()
    for parameter, argument in zip(parameters, _group_vector_elements(inputs), strict=False):
        if parameter.kind is parameter.KEYWORD_ONLY:
            kwargs[parameter.name] = argument
        else:
            args.append(argument)
    try:
        with limit_node_count():
            return as_number(function(*args, **kwargs))
    except NotAVectorError:
        raise
    except (TypeError, AttributeError) as error:
        name = getattr(function, "__name__", "the formula")
        hint = "" if isinstance(error, TracingError) else f": {SUPPORTED_OPERATIONS_HINT}"
        raise TracingError(f"cannot trace {name}: {error}{hint}") from error
