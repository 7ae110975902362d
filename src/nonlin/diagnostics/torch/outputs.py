"""Checks that a network's output activation and output shape suit its loss. Each returns a finding, or None."""

import math
from dataclasses import dataclass
from itertools import zip_longest

from torch import Tensor

from nonlin.diagnostics.measurements import ActivationCall
from nonlin.diagnostics.report import Finding

# An activation that can output a value this low only caps the logits, which is harmless.
MAX_LOGIT_LOWER_BOUND = -5.0
MAX_UNREACHABLE_TARGET_FRACTION = 0.05


@dataclass(frozen=True)
class SourceActivation:
    """The activation call that produced a tensor, and its index among the calls of the pass."""

    index: int
    call: ActivationCall

    @property
    def outputs_probabilities(self) -> bool:
        return self.call.activation in {"softmax", "softmin", "sparsemax", "entmax15", "entmax"}

    @property
    def output_range(self) -> tuple[float, float]:
        if self.call.curve is not None:
            return self.call.curve.output_range
        return (0.0, 1.0) if self.outputs_probabilities else (-math.inf, math.inf)


def check_softmax_input(function_name: str, source: SourceActivation | None) -> Finding | None:
    """Report a softmax variant whose input is already a probability distribution."""
    if source is None or not source.outputs_probabilities:
        return None
    message = f"softmax is applied twice: {function_name} receives the probabilities from {source.call.name}"
    return Finding("output", source.index, 1.0, "error", message, "Remove the first softmax, and pass raw logits.")


def check_softmax_axis(
    call_name: str, call_index: int | None, x: Tensor, axis: int, batch_size: int, is_affine_output: bool
) -> Finding | None:
    """Report a softmax variant over a single value or over the batch, assuming that it is the network's output."""
    if x.ndim < 2:
        return None
    if x.shape[axis] == 1 and x.ndim == 2:
        message = f"{call_name} normalizes a single value, so its output is constant"
        return Finding("output", call_index, 1.0, "error", message, "Remove it: a single logit requires a sigmoid.")

    if axis % x.ndim != 0 or batch_size == 1 or len(x) % batch_size != 0:
        return None
    if batch_size in x.shape[1:] and not is_affine_output:
        return None  # x may be transposed, or a matrix of similarities between the rows.
    message = f"{call_name} normalizes over the batch (axis 0), not over the classes"
    return Finding("output", call_index, 1.0, "error", message, "Pass the class axis, usually dim=1 or dim=-1.")


def check_target_shape(loss_name: str, prediction: Tensor, target: Tensor) -> Finding | None:
    """Report an elementwise loss whose prediction and target broadcast against each other."""
    size_pairs = zip_longest(reversed(prediction.shape), reversed(target.shape), fillvalue=1)
    if target.numel() == 1 or all(prediction_size == target_size for prediction_size, target_size in size_pairs):
        return None

    shape = tuple(prediction.shape)
    message = (
        f"in {loss_name}, a prediction of shape {shape} broadcasts against a target of shape {tuple(target.shape)}"
    )
    if prediction.numel() != target.numel():
        return Finding("output", None, 1.0, "warning", message, "Give the network one output for each target.")
    advice = (
        "Each prediction is compared with every row's target, so the network can only learn their mean. "
        f"Give both one shape: y.reshape{shape}, or squeeze the prediction."
    )
    return Finding("output", None, 1.0, "error", message, advice)


def check_loss_input(
    loss_name: str, source: SourceActivation | None, prediction: Tensor, target: Tensor | None = None
) -> Finding | None:
    """Report a prediction that is not in the form that the loss expects: log-probabilities, logits or values."""
    if loss_name == "nll_loss":
        return _check_log_probabilities(loss_name, source, prediction)
    if source is None:
        return None
    if "cross_entropy" in loss_name:
        return _check_logits(loss_name, source)
    return None if target is None else _check_target_range(source, target)


def _check_log_probabilities(loss_name: str, source: SourceActivation | None, prediction: Tensor) -> Finding | None:
    positive_fraction = float((prediction > 0).float().mean())
    if not positive_fraction:
        return None
    message = f"{loss_name} expects log-probabilities, but {positive_fraction:.0%} of its inputs are above 0"
    advice = "End the network in log_softmax, or pass raw logits to cross_entropy."
    return Finding("output", source.index if source else None, positive_fraction, "error", message, advice)


def _check_logits(loss_name: str, source: SourceActivation) -> Finding | None:
    if source.outputs_probabilities and loss_name == "cross_entropy":
        return check_softmax_input(loss_name, source)
    low, _ = source.output_range
    if low <= MAX_LOGIT_LOWER_BOUND:
        return None
    message = f"{loss_name} expects logits, but {_format_source(source)} never goes below {low:.3g}"
    advice = "Remove the output activation: the loss applies its own softmax or sigmoid to raw logits."
    return Finding("output", source.index, 1.0, "error", message, advice)


def _check_target_range(source: SourceActivation, target: Tensor) -> Finding | None:
    low, high = source.output_range
    fraction = float(((target < low) | (target > high)).float().mean())
    if fraction <= MAX_UNREACHABLE_TARGET_FRACTION:
        return None
    message = (
        f"{fraction:.0%} of the targets lie outside [{low:.3g}, {high:.3g}], the range of {_format_source(source)}"
    )
    advice = "Remove the output activation, or scale the targets into its range."
    return Finding("output", source.index, fraction, "error", message, advice)


def _format_source(source: SourceActivation) -> str:
    return f"{source.call.name} ({source.call.activation})"
