"""The comparison of a module's loss with that of the best constant prediction, treating the loss as a black box."""

import logging
import math
from typing import NamedTuple

import torch
from torch import Tensor

from nonlin.diagnostics.measurements import LossSummary, compute_adjusted_balanced_accuracy
from nonlin.diagnostics.torch.dataflow import collect_tensors
from nonlin.diagnostics.torch.gradient_tracer import GradientTracer
from nonlin.diagnostics.torch.losses import LossFunction, compute_loss
from nonlin.diagnostics.torch.probing import TensorFunction, promote_to_float32, to_numpy

_logger = logging.getLogger(__name__)

MIN_PROBABILITY = 1e-7  # It replaces a probability of 0, whose logarithm is infinite.
MAX_TARGET_COLUMNS = 1024  # The summary keeps at most this many, for the root cause analysis.
LOG_PROBABILITY_TOLERANCE = 1e-2  # Rows whose logsumexp is this close to 0 count as log-probabilities.


class Objective(NamedTuple):
    """A loss as a function of the prediction alone, whose outputs or classes lie along `axis`."""

    loss: TensorFunction
    prediction: Tensor
    target: Tensor | None
    axis: int

    def to_matrix(self, tensor: Tensor) -> Tensor:
        """Reshape a tensor of the prediction's size to (samples, outputs), in at least float32."""
        tensor = tensor.reshape(self.prediction.shape).to(promote_to_float32(self.prediction.dtype))
        return tensor.movedim(self.axis, -1).flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(-1, 1)

    def evaluate_loss(self, candidate: Tensor) -> float:
        """Return the loss of a (samples, outputs) matrix or of one constant row, or infinity if it is invalid."""
        template = self.prediction.movedim(self.axis, -1)
        candidate = candidate.expand_as(template) if candidate.ndim == 1 else candidate.reshape(template.shape)
        try:
            value = float(self.loss(candidate.movedim(-1, self.axis).to(template.dtype).contiguous()).mean())
        except (RuntimeError, ValueError) as error:  # Binary cross-entropy rejects logits, for example.
            _logger.debug("the loss rejects a baseline prediction: %s", str(error))
            return math.inf
        return value if math.isfinite(value) else math.inf


def summarize_loss(
    X: object, y: object, output: object, loss: LossFunction | None, tracer: GradientTracer
) -> LossSummary | None:
    """Summarize the loss that has improved most on its baseline. Return None if no loss compares with targets."""
    input_tensors = collect_tensors(X)
    features = None
    if len(input_tensors) == 1 and input_tensors[0].is_floating_point():
        features = input_tensors[0].detach().to_dense()
    expects_logits = any(
        operation.kind == "loss" and "cross_entropy" in operation.name for operation in tracer.loss_operations
    )
    objectives = _find_objectives(y, output, loss, tracer)
    summaries = [_summarize_objective(objective, features, expects_logits) for objective in objectives]
    return max(summaries, key=_score_summary, default=None)


def _score_summary(summary: LossSummary) -> float:
    return summary.compute_score(summary.loss) if summary.is_comparable else -math.inf


def _find_objectives(y: object, output: object, loss: LossFunction | None, tracer: GradientTracer) -> list[Objective]:
    if loss is not None and isinstance(output, Tensor) and output.ndim > 0:
        if isinstance(y, Tensor) or not tracer.loss_operations:
            target = y if isinstance(y, Tensor) else None
            axis = tracer.provenances[output].get_unit_axis(output)
            return [
                Objective(lambda candidate: compute_loss(candidate, y, loss, tracer), output.detach(), target, axis)
            ]

    # The loss or its targets are inside the model or a closure, so use the traced calls of known losses.
    objectives = []
    for operation in tracer.loss_operations:
        prediction, target = operation.operands[:2]
        if prediction.ndim == 0:
            continue
        if operation.is_torch_function and operation.name in {"cross_entropy", "nll_loss"} and prediction.ndim > 1:
            axis = 1
        else:
            axis = operation.provenances[0].get_unit_axis(prediction)
        objectives.append(Objective(operation.run_with_input, prediction.detach(), target, axis))
    return objectives


def _summarize_objective(objective: Objective, features: Tensor | None, expects_logits: bool) -> LossSummary:
    """Compare the model's loss with the losses of the best constant prediction and of a perfect one.

    The candidate constants are the targets' mean and median under each link function, and the mean prediction. The
    latter covers any other loss, because a network that has learned only a constant predicts the best one.
    """
    predictions = objective.to_matrix(objective.prediction)
    model_loss = float(objective.loss(objective.prediction).mean())
    constant_loss = objective.evaluate_loss(predictions.mean(0))
    targets, is_classification = _build_target_matrix(objective, predictions.shape[1])
    if targets is None:
        return LossSummary(model_loss, constant_loss, 0.0)
    row_mask = targets.any(1) if is_classification else targets.isfinite().all(1)  # False for padding or missing values
    if not row_mask.any():
        return LossSummary(model_loss, constant_loss, 0.0)

    valid_targets = targets[row_mask]
    links = _select_link_functions(predictions, valid_targets, is_classification, expects_logits)
    constants = _compute_candidate_constants(valid_targets, is_classification)
    candidate_losses = [objective.evaluate_loss(link(constant)) for link in links for constant in constants]
    constant_loss = min(constant_loss, *candidate_losses)
    perfect_losses = {link: objective.evaluate_loss(link(targets)) for link in links}
    best_link = min(links, key=perfect_losses.__getitem__)
    perfect_loss = perfect_losses[best_link]

    valid_features = None
    if features is not None and features.shape[:1] == row_mask.shape:
        valid_features = to_numpy(features[row_mask].reshape(len(valid_targets), -1))
    adjusted_accuracy = 0.0
    if is_classification:
        predicted_classes = predictions[row_mask].argmax(1).cpu().numpy()
        adjusted_accuracy = compute_adjusted_balanced_accuracy(predicted_classes, valid_targets.argmax(1).cpu().numpy())
    largest_columns = valid_targets.abs().sum(0).argsort(descending=True)[:MAX_TARGET_COLUMNS]
    is_binary = ((valid_targets == 0) | (valid_targets == 1)).all()
    return LossSummary(
        model_loss,
        constant_loss,
        perfect_loss if perfect_loss < constant_loss else 0.0,
        targets=to_numpy(valid_targets[:, largest_columns]),
        is_scale_sensitive=best_link is _apply_identity_link and not is_binary,
        inputs=valid_features,
        adjusted_accuracy=adjusted_accuracy,
    )


def _build_target_matrix(objective: Objective, output_count: int) -> tuple[Tensor | None, bool]:
    """Return the targets as a (samples, outputs) matrix, and whether they are one-hot encoded class indices.

    The matrix is None if the targets match the prediction neither as values nor as class indices.
    """
    target = objective.target
    prediction_size = objective.prediction.numel()
    if target is None:
        return None, False
    if target.numel() == prediction_size:
        return objective.to_matrix(target.detach()), False
    if target.numel() * output_count == prediction_size and not target.float().frac().any():
        one_hot = target.reshape(-1, 1) == torch.arange(output_count, device=target.device)
        return one_hot.to(promote_to_float32(objective.prediction.dtype)), True
    return None, False


def _compute_candidate_constants(targets: Tensor, is_classification: bool) -> tuple[Tensor, Tensor]:
    if is_classification:  # With weights that balance the classes, the uniform distribution is the best constant.
        return targets.mean(0), torch.full_like(targets[0], 1 / targets.shape[1])
    return targets.mean(0), targets.median(0).values


def _select_link_functions(
    predictions: Tensor, targets: Tensor, is_classification: bool, expects_logits: bool
) -> list[TensorFunction]:
    """Return the functions that may map a target to the network's output space.

    A link that does not suit the loss could get an unattainably low value, such as a negative `nll_loss`.
    """
    if not expects_logits and _is_in_unit_interval(predictions):
        return [_apply_identity_link]
    if is_classification:
        return [_apply_log_link]
    targets_are_probabilities = _is_in_unit_interval(targets)
    if targets_are_probabilities and _is_log_probability_matrix(predictions):
        return [_apply_log_link]

    links: list[TensorFunction] = [_apply_identity_link]
    if (targets >= 0).all():
        links.append(_apply_log_link)
    if targets_are_probabilities:
        links.append(_apply_logit_link)
    return links


def _is_in_unit_interval(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _is_log_probability_matrix(values: Tensor) -> bool:
    return values.shape[1] > 1 and bool(values.logsumexp(1).abs().max() < LOG_PROBABILITY_TOLERANCE)


def _apply_identity_link(x: Tensor) -> Tensor:
    return x.clone()  # The loss may modify its input.


def _apply_log_link(x: Tensor) -> Tensor:
    return x.clamp(min=MIN_PROBABILITY).log()


def _apply_logit_link(x: Tensor) -> Tensor:
    return torch.special.logit(x, MIN_PROBABILITY)
