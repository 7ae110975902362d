"""The measurements of `diagnose` for a `torch.nn.Module`, from one forward and one backward pass."""

import logging
from dataclasses import replace

import torch
from torch import Tensor, nn

from nonlin.core import registry
from nonlin.diagnostics.findings import build_linearity_finding
from nonlin.diagnostics.measurements import Measurements, compute_norm
from nonlin.diagnostics.sampling import format_sampling_note
from nonlin.diagnostics.torch import batches
from nonlin.diagnostics.torch.baseline import summarize_loss
from nonlin.diagnostics.torch.dataflow import Provenance
from nonlin.diagnostics.torch.gradient_tracer import GradientTracer
from nonlin.diagnostics.torch.losses import LossFunction, compute_loss
from nonlin.diagnostics.torch.probing import to_numpy
from nonlin.diagnostics.torch.temporary_state import isolate_model_state
from nonlin.diagnostics.torch.tracer import reject_torchscript

_logger = logging.getLogger(__name__)

_AFFINE_LAYER_CLASSES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def measure_module(
    model: nn.Module, X: object, y: object, loss: LossFunction | str | None, trained: bool
) -> Measurements:
    """Measure one pass of `model` on the batch, or on a sample of a large batch. The arguments are `diagnose`'s."""
    reject_torchscript(model.modules())
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("model has lazy modules with uninitialized parameters: run one forward pass first")
    loss_function = registry.get(loss) if isinstance(loss, str) else loss

    with torch.inference_mode(False), torch.enable_grad():
        if y is not None or loss is None:  # A loss without `y` has its own targets, for all rows.
            try:
                if sample := batches.sample_batch(X, y):
                    measurements = _measure_pass(model, sample.X, sample.y, loss_function, trained)
                    measurements.notes.append(format_sampling_note(sample.original_row_count, measurements.row_count))
                    return measurements
            except (RuntimeError, IndexError) as error:  # A graph network's stored edges index all rows, for example.
                _logger.debug("the pass failed on a sample of the rows, so it runs on all of them: %s", str(error))
        return _measure_pass(model, X, y, loss_function, trained)


def _measure_pass(model: nn.Module, X: object, y: object, loss: LossFunction | None, trained: bool) -> Measurements:
    first_weight = next((weight for weight in model.parameters() if weight.is_floating_point()), torch.empty(0))
    X = batches.copy_to_tensors(X, first_weight)
    y = batches.copy_to_tensors(y, first_weight)
    measurements = batches.measure_inputs(X)

    with isolate_model_state(model, measurements.row_count):
        tracer = GradientTracer(model, X, measurements.row_count)
        with tracer:
            output = batches.call_model(model, X)
            tracer.is_in_model = False
            loss_value = compute_loss(output, y, loss, tracer).mean()
        gradients = _run_backward(loss_value, tracer)
        if trained:
            with torch.no_grad():
                measurements.loss_summary = summarize_loss(X, y, output, loss, tracer)
                measurements.weight_scales = _compute_weight_scales(model)

    if trained and measurements.loss_summary is None:
        measurements.notes.append("No loss compares a prediction with targets, so learning was not evaluated.")
    measurements.has_finite_loss = bool(loss_value.isfinite())
    measurements.is_frozen = not tracer.dependencies.trainable_parameters
    _collect_calls_and_findings(tracer, tracer.provenances[loss_value], measurements)

    # A step function that blocks the gradient already explains the layers without one.
    calls_without_gradient = [call for call in measurements.calls if call.gradient_norm == 0]
    if not any(call.curve and call.curve.is_flat for call in calls_without_gradient):
        measurements.findings += tracer.dependencies.iter_findings(output, loss_value, gradients)
    measurements.expects_gradient = bool(loss_value != 0)
    if not trained and calls_without_gradient and _has_zero_initialized_layer(model, gradients):
        measurements.expects_gradient = False
        measurements.notes.append(
            "Some weights are initialized to 0, so the layers before them get no gradient until the first update."
        )
    return measurements


def _run_backward(loss_value: Tensor, tracer: GradientTracer) -> dict[Tensor, Tensor]:
    """Set the gradient norm of each activation call, and return the gradient of each parameter that receives one."""
    edges = tracer.gradient_edges
    parameters = tracer.dependencies.trainable_parameters
    if not (loss_value.requires_grad and (edges or parameters)):
        return {}
    # PyTorch accepts edges and tensors in one list, but its annotations do not.
    gradients = torch.autograd.grad(loss_value, [*edges.values(), *parameters], allow_unused=True)  # type: ignore[arg-type]

    for index, gradient in zip(edges, gradients[: len(edges)], strict=True):
        tracer.calls[index].gradient_norm = None if gradient is None else compute_norm(to_numpy(gradient))
    parameter_gradients = {}
    for parameter, gradient in zip(parameters, gradients[len(edges) :], strict=True):
        if gradient is not None:
            parameter_gradients[parameter] = gradient
        elif parameter.grad is not None:  # A nested backward() call has accumulated it.
            parameter_gradients[parameter] = parameter.grad
    return parameter_gradients


def _has_zero_initialized_layer(model: nn.Module, gradients: dict[Tensor, Tensor]) -> bool:
    """Return whether some weights, but not all, are 0 and have a gradient. They block it only until the first step."""
    weights = [weight for name, weight in model.named_parameters() if weight in gradients and "bias" not in name]
    has_trainable_zero_weight = any(not weight.any() and gradients[weight].to_dense().any() for weight in weights)
    return has_trainable_zero_weight and any(weight.ndim > 1 and weight.any() for weight in weights)


def _compute_weight_scales(model: nn.Module) -> list[float]:
    """Return RMS * sqrt(fan_in) for each layer's weight, whose first axis indexes the outputs."""
    weights = [module.weight for module in model.modules() if isinstance(module, _AFFINE_LAYER_CLASSES)]
    return [compute_norm(to_numpy(weight)) / len(weight) ** 0.5 for weight in weights if weight.numel()]


def _collect_calls_and_findings(
    tracer: GradientTracer, loss_provenance: Provenance, measurements: Measurements
) -> None:
    """Copy the tracer's results to `measurements`, omitting the step functions that do not block the gradient."""
    new_indices: dict[int | None, int] = {}
    for index, call in enumerate(tracer.calls):
        has_zero_derivative = call.curve is not None and call.curve.is_flat
        affects_loss = call.is_hidden or index in loss_provenance.activation_indices
        blocks_gradient = has_zero_derivative and call.gradient_norm is None and affects_loss
        if blocks_gradient:
            call.gradient_norm = 0.0
        if blocks_gradient or index not in tracer.step_indices:
            new_indices[index] = len(measurements.calls)
            measurements.calls.append(call)

    findings = [*sorted(loss_provenance.pending_findings, key=lambda finding: finding.message), *tracer.findings]
    measurements.findings = [replace(finding, layer=new_indices.get(finding.layer)) for finding in findings]
    is_linear_model = not tracer.has_hidden_nonlinearity
    for first, second in tracer.stacked_affine_calls:
        if is_linear_model or not first.is_intentionally_stacked(second):
            measurements.findings.append(build_linearity_finding(None, first.name, second.name, is_linear_model))
