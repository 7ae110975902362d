"""`diagnose`: why a network is not learning."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from nonlin.diagnostics.findings import MAX_SCALED_INPUT_RMS, MIN_RELIABLE_ROW_COUNT, detect_findings, sort_findings
from nonlin.diagnostics.measurements import Measurements
from nonlin.diagnostics.report import Report
from nonlin.diagnostics.root_cause import add_root_causes, build_loss_notes
from nonlin.formatting import format_count

if TYPE_CHECKING:
    from torch import nn


def diagnose(model: object, X: Any, y: Any = None, *, loss: Any = None, trained: bool = False) -> Report:
    """Run one forward and backward pass, and report what prevents `model` from learning. The model is not changed.

    Args:
        model: a `torch.nn.Module`, or a fitted MLP (nonlin's or scikit-learn's), optionally wrapped in pipelines,
            searches and target transformers.
        X: a batch of at least 32 rows; a large one is sampled. For a module, also a dict or tuple of its arguments.
        y: the targets. Without `y` and `loss`, a fixed random gradient is backpropagated.
        loss: for a module, a function `loss(output, y)`; for an MLP, one of nonlin's losses. The default is an MLP's
            training loss, and for a module, the loss that it returns or else one inferred from `y`.
        trained: also test whether the module beats a constant prediction, and if it does not, report why. An MLP
            always counts as trained.
    """
    with np.errstate(all="ignore"):  # Suppress overflow warnings; non-finite values are reported as findings.
        if is_torch_module(model):
            from nonlin.diagnostics.torch.diagnosis import measure_module

            return _build_report(measure_module(model, X, y, loss, trained))
        if hasattr(model, "fit"):
            from nonlin.diagnostics.sklearn.diagnosis import measure_estimator

            return _build_report(measure_estimator(model, X, y, loss))
    raise TypeError(f"model must be an MLP, a wrapper around one, or a torch.nn.Module, not {type(model).__name__}")


def is_torch_module(model: object) -> TypeGuard[nn.Module]:
    torch = sys.modules.get("torch")  # No module can exist unless PyTorch is already imported.
    return torch is not None and isinstance(model, torch.nn.Module)


def _build_report(measurements: Measurements) -> Report:
    findings = sort_findings([*measurements.findings, *detect_findings(measurements)])
    notes = list(measurements.notes)
    if measurements.row_count < MIN_RELIABLE_ROW_COUNT:
        notes.append(
            f"Only {format_count(measurements.row_count, 'row')}: with fewer than {MIN_RELIABLE_ROW_COUNT} rows, "
            "a healthy unit can look dead. Pass a larger batch."
        )
    if measurements.input_rms > MAX_SCALED_INPUT_RMS:
        notes.append(
            f"The inputs look unscaled: their RMS is {measurements.input_rms:.3g}, and networks expect about 1."
        )
    notes += build_loss_notes(measurements)
    layers = [call.to_layer() for call in measurements.calls]
    return Report(layers, add_root_causes(measurements, findings), notes, measurements.row_count)
