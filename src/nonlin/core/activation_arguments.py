"""The `activations` argument of `compare` and `plot`."""

from collections.abc import Iterable

from nonlin.core import registry
from nonlin.core.activation import Activation


def label_activations(
    activations: str | Activation | Iterable[str | Activation], kinds: tuple[str, ...]
) -> dict[str, Activation]:
    """Resolve one or more names or activations, and return the distinct ones by label. Each must be of `kinds`."""
    if isinstance(activations, str) or not isinstance(activations, Iterable):
        activations = [activations]
    activations_by_label: dict[str, Activation] = {}
    for item in activations:
        activation = registry.get(item)
        if activation.kind not in kinds:
            raise ValueError(f"activations must be of kind {' or '.join(kinds)}, but {activation} is {activation.kind}")
        label = str(activation)
        if activations_by_label.setdefault(label, activation) != activation:
            raise ValueError(f"activations contains two different functions named {label}; rename one")
    if not activations_by_label:
        raise ValueError("activations is empty; pass at least one activation or name")
    return activations_by_label
