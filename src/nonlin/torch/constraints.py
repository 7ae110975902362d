"""Clamping of learned parameters to their domains in the forward pass, whatever values the optimizer stores."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from nonlin.core.decorators import activation
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import clamp_min, where
from nonlin.operations.validation import Condition

# The distance kept from a strict bound, relative to max(|bound|, 1). Closer to 0, a derivative such as 1 / beta**2
# would overflow.
_MIN_RELATIVE_MARGIN = 1e-6
_MIRRORED_RELATIONS = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "!=": "!="}

# (learned parameter, relation, constant bound or name of another parameter). Pickles store it, so it is a plain tuple.
type Constraint = tuple[str, str, str | float]


@activation(derivative=lambda x: 1)
def _clamp_to_bound(x: Expr, bound: Expr, side: Expr, margin: Expr) -> Expr:
    """Clamp x to above (side=1) or below (side=-1) `bound`, plus a margin. The gradient passes straight through."""
    return where(side * x > side * bound, x, bound + side * margin * clamp_min(abs(bound), 1))


@activation(derivative=lambda x: 1)
def _exclude_bound(x: Expr, bound: Expr, side: Expr, margin: Expr) -> Expr:
    """Move x by a margin if it equals `bound`. The gradient passes straight through."""
    return where(x != bound, x, bound + side * margin * clamp_min(abs(bound), 1))


def build_constraints(learned_names: Collection[str], domain: Sequence[Condition]) -> list[Constraint]:
    """Return one constraint per inequality on a learned parameter, those with constant bounds first.

    An inequality between two learned parameters constrains the one that has no constant bound, so that applying it
    cannot violate an earlier constraint.
    """
    inequalities = [condition for condition in domain if condition.relation in _MIRRORED_RELATIONS]
    names_with_constant_bound = {condition.names[0] for condition in inequalities if len(condition.names) == 1}

    constraints: list[Constraint] = []
    for left, relation, right in sorted(inequalities, key=lambda condition: len(condition.names)):
        orientations = [(right, _MIRRORED_RELATIONS[relation], left), (left, relation, right)]
        candidates = [orientation for orientation in orientations if orientation[0] in learned_names]
        if candidates:
            name, relation, bound = min(candidates, key=lambda candidate: candidate[0] in names_with_constant_bound)
            constraints.append((name, relation, bound if bound.isidentifier() else float(bound)))
    return constraints


def apply_constraints(
    tensors: dict[str, Tensor], constraints: Sequence[Constraint], other_parameters: Mapping[str, object]
) -> None:
    """Replace each constrained item of `tensors` with its clamped value.

    A bound that names a parameter is looked up in `tensors`, then in `other_parameters`. It receives no gradient.
    """
    for name, relation, bound in constraints:
        bound_value = tensors.get(bound, other_parameters.get(bound)) if isinstance(bound, str) else bound
        if hasattr(bound_value, "detach"):
            bound_value = bound_value.detach()
        side = -1.0 if "<" in relation else 1.0
        margin = 0.0 if relation in ("<=", ">=") else _get_relative_margin(tensors[name].dtype)
        clamp = _exclude_bound if relation == "!=" else _clamp_to_bound
        tensors[name] = clamp(tensors[name], bound_value, side, margin)


def _get_relative_margin(dtype: object) -> float:
    if not isinstance(dtype, torch.dtype):  # Under symbolic tracing, `dtype` is an fx.Proxy.
        return _MIN_RELATIVE_MARGIN
    return max(_MIN_RELATIVE_MARGIN, torch.finfo(dtype).eps)
