"""The provenance that a tracer records for each tensor that depends on the model's input."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from nonlin.diagnostics.report import Finding
from nonlin.diagnostics.torch.outputs import SourceActivation


@dataclass
class AffineCall:
    """One call of a dense or convolutional layer."""

    name: str
    input_width: int
    output_width: int
    is_grouped: bool
    is_pointwise_projection: bool  # whether it is the 1x1 half of a separable convolution
    consumer_count: int = 0

    def is_intentionally_stacked(self, next_layer: "AffineCall") -> bool:
        """Return whether the pair is a known linear design: a bottleneck, a separable convolution or a fan-out."""
        is_bottleneck = self.output_width < min(self.input_width, next_layer.output_width)
        is_inverted_residual = self.is_pointwise_projection and self.output_width <= next_layer.output_width
        is_separable = self.is_grouped or next_layer.is_grouped
        return is_bottleneck or is_inverted_residual or is_separable or self.consumer_count > 1


class Provenance(NamedTuple):
    """How a tensor was computed from the model's input. "The last layer" is the last operation with weights."""

    depends_on_weights: bool = False
    activation_indices: frozenset[int] = frozenset()  # the activation calls since the last layer
    depth: int = 0  # 1 + the index of the last activation call that the tensor depends on
    channel_count: int | None = None  # the output channels of the last layer, if it is a convolution
    is_grouped: bool = False  # whether the last layer is a grouped convolution
    affine_call: AffineCall | None = None  # the last affine layer, if only linear operations followed it
    source_activation: SourceActivation | None = None  # the last activation call, if only rearrangements followed it
    pending_findings: frozenset[Finding] = frozenset()  # reported if the tensor reaches the loss without another layer

    def get_unit_axis(self, tensor: Tensor) -> int:
        """Return the axis of `tensor` that indexes units: 1 for a convolution's channels, and otherwise -1."""
        return 1 if tensor.ndim > 2 and tensor.shape[1] == self.channel_count else -1

    def with_activation(self, index: int) -> "Provenance":
        return self._replace(activation_indices=self.activation_indices | {index})


def merge_provenances(provenances: list[Provenance]) -> Provenance:
    """Return the provenance of a nonlinear function's result, and count it as a consumer of its affine operands."""
    for provenance in provenances:
        if provenance.affine_call:
            provenance.affine_call.consumer_count += 1
    if len(provenances) == 1:
        return provenances[0]._replace(affine_call=None, source_activation=None)
    return Provenance(
        depends_on_weights=any(provenance.depends_on_weights for provenance in provenances),
        activation_indices=frozenset().union(*(provenance.activation_indices for provenance in provenances)),
        depth=max(provenance.depth for provenance in provenances),
        channel_count=next((provenance.channel_count for provenance in provenances if provenance.channel_count), None),
        is_grouped=any(provenance.is_grouped for provenance in provenances),
        pending_findings=frozenset().union(*(provenance.pending_findings for provenance in provenances)),
    )


class WeakTensorMap[T]:
    """Maps tensors by identity, without keeping them alive. It lasts one pass, so stale entries are never removed."""

    def __init__(self, default: T) -> None:
        self._default = default
        self._entries: dict[int, tuple[weakref.ref[Tensor], T]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        entry = self._entries.get(id(tensor))
        return entry is not None and entry[0]() is tensor  # A new tensor may reuse the id of a freed one.

    def __getitem__(self, tensor: Tensor) -> T:
        return self._entries[id(tensor)][1] if tensor in self else self._default

    def __setitem__(self, tensor: Tensor, value: T) -> None:
        self._entries[id(tensor)] = weakref.ref(tensor), value


def collect_tensors(tree: object) -> list[Tensor]:
    """Return the tensors in nested lists, tuples and mappings, in order."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, (list, tuple)):
        return [tensor for child in tree for tensor in collect_tensors(child)]
    if isinstance(tree, Mapping):
        return collect_tensors(list(tree.values()))
    return []
