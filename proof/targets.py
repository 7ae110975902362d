"""The functions under test: each name's reference, and the nonlin calls that are measured against it."""

from collections.abc import Callable
from functools import cache, partial

import nonlin as nl
from nonlin import ops
from proof.catalog import CATALOG
from proof.operations import OPERATIONS

REFERENCES = CATALOG | OPERATIONS

# The operations with several arguments, with constants for all but x.
BOUND_OPERATIONS = {
    "ops.minimum": lambda x: ops.minimum(x, 1),
    "ops.maximum": lambda x: ops.maximum(x, 1),
    "ops.clip": lambda x: ops.clip(x, -1, 2),
    "ops.where": lambda x: ops.where(x < 1, -x, x),
}


@cache
def get_activation(name: str):
    """Return a catalog function, or a custom activation that consists of one `ops` function."""
    if name in CATALOG:
        return nl.catalog()[name]
    operation = BOUND_OPERATIONS.get(name) or getattr(ops, name.removeprefix("ops."))
    return nl.activation(lambda x: operation(x))


def get_functions(name: str) -> list[Callable]:
    """Return the functions that compute the value, the first derivative and the second derivative."""
    activation = get_activation(name)
    return [activation, activation.derivative, partial(activation.derivative, order=2)]
