"""The loss that `diagnose` backpropagates: the caller's, the model's own, or a default that suits the targets."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from nonlin.diagnostics.torch.batches import accepts_arguments
from nonlin.diagnostics.torch.dataflow import Provenance, collect_tensors
from nonlin.diagnostics.torch.tracer import Tracer

type LossFunction = Callable[..., Tensor]  # loss(output, y), or loss(output)

_IGNORE_INDEX = -100  # the default of `functional.cross_entropy`


def compute_loss(output: object, y: object, loss: LossFunction | None, tracer: Tracer) -> Tensor:
    """Return the loss, which may be unreduced. Without `y` and `loss`, it weights the output by random numbers."""
    if loss is not None:
        return loss(output) if y is None and accepts_arguments(loss, output) else loss(output, y)
    if isinstance(output, Mapping):
        if output.get("loss") is not None:
            return output["loss"]
        output = output.get("logits", output)

    prediction = next((tensor for tensor in collect_tensors(output) if tensor.is_floating_point()), None)
    if prediction is None:
        raise TypeError(f"the model's output, a {type(output).__name__}, has no floating-point tensor: pass loss=")
    if prediction.ndim == 0:
        return prediction
    if y is None:
        return prediction * torch.randn_like(prediction)
    if not isinstance(y, Tensor):
        raise TypeError(f"y must be an array of class indices or numbers, got {type(y).__name__}; otherwise pass loss=")

    provenance = tracer.provenances[prediction]
    if y.numel() == prediction.numel():
        return _compute_elementwise_loss(prediction, y, provenance)
    return _compute_classification_loss(prediction, y, provenance)


def _compute_elementwise_loss(prediction: Tensor, y: Tensor, provenance: Provenance) -> Tensor:
    """Return the binary cross-entropy for logits and integer 0/1 targets, and otherwise the mean squared error."""
    target = y.reshape(prediction.shape).to(prediction.dtype)
    source = provenance.source_activation
    is_probability = source is not None and source.output_range == (0, 1)
    if y.is_floating_point() or is_probability or not ((y == 0) | (y == 1)).all():
        return functional.mse_loss(prediction, target)
    return functional.binary_cross_entropy_with_logits(prediction, target)


def _compute_classification_loss(prediction: Tensor, y: Tensor, provenance: Provenance) -> Tensor:
    logits = prediction.movedim(provenance.get_unit_axis(prediction), -1)
    class_count = logits.shape[-1]
    if y.numel() * class_count != logits.numel() or (y.is_floating_point() and y.frac().any()):
        raise ValueError(
            f"y of shape {tuple(y.shape)} does not fit an output of shape {tuple(prediction.shape)} as values or as "
            "class indices: pass loss="
        )
    labels = y.reshape(-1).long()
    if ((labels >= class_count) | ((labels < 0) & (labels != _IGNORE_INDEX))).any():
        raise ValueError(f"y must contain class indices from 0 to {class_count - 1}, to match the model's output")
    return functional.cross_entropy(logits.reshape(-1, class_count), labels)
