"""Tracking of the trainable layers that each tensor was computed from, independently of the autograd graph."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from nonlin.diagnostics.findings import RECONNECT_ADVICE
from nonlin.diagnostics.report import Finding
from nonlin.diagnostics.torch import operations
from nonlin.diagnostics.torch.dataflow import WeakTensorMap, collect_tensors
from nonlin.diagnostics.torch.tracer import TracedOperation
from nonlin.formatting import format_names
from nonlin.interop.torch import private_api

MAX_REPORTED_LAYERS = 3

type LayerMask = int  # A set of layers, with one bit per layer, because every traced operation computes a union.


class ParameterDependencies:
    """Finds the layers that ran in the forward pass but received no gradient."""

    def __init__(self, model: nn.Module) -> None:
        parameters_by_layer: dict[str, list[Tensor]] = {}
        for name, parameter in model.named_parameters(prefix="model"):
            if parameter.requires_grad:
                parameters_by_layer.setdefault(name.rpartition(".")[0], []).append(parameter)

        self.trainable_parameters: list[Tensor] = []
        self._layer_names = list(parameters_by_layer)
        self._masks = WeakTensorMap[LayerMask](0)
        for bit, parameters in enumerate(parameters_by_layer.values()):
            self.trainable_parameters += parameters
            for tensor in parameters:
                self._masks[tensor] = 1 << bit
        self._applied_layers: LayerMask = 0  # those that were combined with the model's input
        self._converted_layers: LayerMask = 0  # those whose results were converted to Python or NumPy values

    def record_operation(self, operation: TracedOperation, result: object) -> None:
        operands = operation.operands
        mask = self._merge_masks(operands[:1] if operation.name in operations.CASTS else operands)
        if operation.provenances:
            self._applied_layers |= mask
            if operation.name in operations.EXTERNAL_CONVERSIONS:
                self._converted_layers |= mask
        for tensor in operation.get_written_tensors(result):
            self._masks[tensor] = mask
            base = private_api.get_view_base(tensor)
            if base is not None and operands and tensor is operands[0]:  # an in-place write through a view
                self._masks[base] = self._merge_masks([base, tensor])

    def iter_findings(self, output: object, loss: Tensor, parameters_with_grad: Iterable[Tensor]) -> Iterator[Finding]:
        """Report the layers without a gradient, except those that feed only a model output that the loss ignores."""
        without_gradient = self._applied_layers & ~self._merge_masks(parameters_with_grad)
        disconnected = without_gradient & (self._masks[loss] | self._converted_layers)
        unused = without_gradient & ~disconnected & ~self._merge_masks(collect_tensors(output))
        if disconnected:
            message = f"no gradient reaches {self._format_layers(disconnected)}: the autograd graph is disconnected"
            yield Finding("no_gradient", None, 0.0, "error", message, RECONNECT_ADVICE)
        if unused:
            message = f"no gradient reaches {self._format_layers(unused)}, whose result is not used"
            advice = "Check that forward uses the result, or remove the layer."
            yield Finding("no_gradient", None, 0.0, "warning", message, advice)

    def _merge_masks(self, tensors: Iterable[Tensor]) -> LayerMask:
        mask = 0
        for tensor in tensors:
            mask |= self._masks[tensor]
        return mask

    def _format_layers(self, mask: LayerMask) -> str:
        """Name the last layers in `mask`, which are nearest to the defect, and count the others."""
        names = [name for bit, name in enumerate(self._layer_names) if mask >> bit & 1]
        return format_names(names[-MAX_REPORTED_LAYERS:] + names[:-MAX_REPORTED_LAYERS], MAX_REPORTED_LAYERS)
