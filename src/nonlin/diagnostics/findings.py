"""Deriving findings from measurements: the thresholds, and the advice for each kind of finding."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

from nonlin.diagnostics.measurements import ActivationCall, Measurements
from nonlin.diagnostics.report import Finding, FindingKind, Severity


class Thresholds(NamedTuple):
    """A gradient ratio is the first hidden layer's gradient norm divided by the last one's."""

    max_dead_fraction: float  # of the units
    max_saturated_fraction: float  # of the inputs
    min_gradient_ratio: float
    max_gradient_ratio: float


DEFAULT_THRESHOLDS = Thresholds(
    max_dead_fraction=0.6, max_saturated_fraction=0.6, min_gradient_ratio=1e-2, max_gradient_ratio=1e3
)
# Many healthy networks exceed these, so they only serve to explain a failure that is already known.
STRICT_THRESHOLDS = Thresholds(
    max_dead_fraction=0.5, max_saturated_fraction=0.3, min_gradient_ratio=0.2, max_gradient_ratio=30
)
# Beyond these, a finding is an error rather than a warning.
MAX_WARNING_FRACTION = 0.9
MIN_WARNING_GRADIENT_RATIO = 1e-4

MIN_RELIABLE_ROW_COUNT = 32
MAX_SCALED_INPUT_RMS = 5.0

ADVICE: dict[FindingKind, str] = {
    "no_gradient": "No gradient passes, so the layers before it never learn. Use an activation with a nonzero "
    "derivative, such as sigmoid, or declare a surrogate gradient with @nl.activation(derivative=...).",
    "linear": "Together they are equivalent to one affine layer. Put an activation such as relu or gelu between them.",
    "dead": "Dead units get no gradient and stay dead. Use leaky ReLU (leaky_relu or prelu), lower the learning rate, "
    "and check for large negative biases.",
    "saturated": "Saturated units pass almost no gradient. Use scaled inputs, smaller initial weights, a lower "
    "learning rate or an unbounded activation such as relu or gelu.",
    "exploding": "Use smaller initial weights (standard deviation gain / sqrt(fan_in)), lower the learning rate, "
    "clip the gradient, or add normalization layers.",
    "vanishing": "The first layers barely learn. Initialize weights with standard deviation gain / sqrt(fan_in), use "
    "fewer layers, or add residual connections or normalization layers.",
}
RECONNECT_ADVICE = (
    "Check the operations after it for detach(), .data, torch.no_grad(), a conversion to NumPy, or a reentrant "
    "checkpoint whose inputs require no gradient. If it should stay frozen, call requires_grad_(False) on it."
)
ZERO_GRADIENT_ADVICE = (
    "Check the operations after it for weights that are all 0, a multiplication by 0, or a detach(). Start "
    "weights at random, with standard deviation gain / sqrt(fan_in)."
)


def detect_findings(measurements: Measurements, thresholds: Thresholds = DEFAULT_THRESHOLDS) -> list[Finding]:
    """Return the findings that follow from the statistics of the activation calls."""
    findings = []
    if gradient_finding := _detect_non_finite_values(measurements) or _detect_gradient_ratio(measurements, thresholds):
        findings.append(gradient_finding)
    for index, call in enumerate(measurements.calls):
        findings += _detect_inactive_units(index, call, measurements.input_rms, thresholds)
    # Flat, dead and saturated layers also block the gradient, and their findings are more specific.
    has_error = any(finding.severity == "error" for finding in findings)
    if measurements.expects_gradient and not has_error:
        findings += _detect_zero_gradient(measurements.calls)
    return sort_findings(findings)


def sort_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Sort in the order of `FindingKind`, which lists causes before their effects."""
    kinds = get_args(FindingKind)
    return sorted(findings, key=lambda finding: kinds.index(finding.kind))


def build_linearity_finding(layer: int | None, first: str, second: str, whole_network: bool) -> Finding:
    """Report two consecutive affine layers, named `first` and `second`. An entirely linear network is an error."""
    message = f"nothing non-linear stands between {first} and {second}"
    return Finding("linear", layer, 1.0, "error" if whole_network else "warning", message, ADVICE["linear"])


def _detect_inactive_units(
    index: int, call: ActivationCall, input_rms: float, thresholds: Thresholds
) -> Iterator[Finding]:
    def build_finding(kind: FindingKind, fraction: float, description: str) -> Finding:
        advice = ADVICE[kind]
        if input_rms > MAX_SCALED_INPUT_RMS:
            advice = (
                f"Scale the inputs to mean 0 and variance 1 (StandardScaler): their RMS is {input_rms:.3g}. {advice}"
            )
        severity: Severity = "error" if fraction > MAX_WARNING_FRACTION else "warning"
        return Finding(kind, index, fraction, severity, f"{fraction:.0%} of the {description}", advice)

    label = f"{call.name} ({call.activation})"
    if call.curve is not None and call.curve.is_flat and call.gradient_norm == 0:
        message = f"the derivative of {label} is 0 everywhere"
        yield Finding("no_gradient", index, 0.0, "error", message, ADVICE["no_gradient"])
    if call.dead > thresholds.max_dead_fraction:
        yield build_finding("dead", call.dead, f"units of {label} are inactive on every row")
    # Saturation of the output layer only means that the predictions are confident.
    if call.is_hidden and call.saturated > thresholds.max_saturated_fraction:
        yield build_finding("saturated", call.saturated, f"inputs of {label} are in its flat region")


def _detect_zero_gradient(calls: list[ActivationCall]) -> Iterator[Finding]:
    indices = [index for index, call in enumerate(calls) if call.is_hidden and call.gradient_norm == 0]
    if not indices:
        return
    *earlier_indices, last_index = indices
    message = f"the gradient at {calls[last_index].name} is exactly 0"
    if earlier_indices:
        message += f", as at {len(earlier_indices)} before it"
    yield Finding("no_gradient", last_index, 0.0, "error", message, ZERO_GRADIENT_ADVICE)


def _detect_non_finite_values(measurements: Measurements) -> Finding | None:
    """Report the first call with non-finite outputs, else the first with a non-finite gradient, else the loss."""
    calls = measurements.calls
    indices = [index for index, call in enumerate(calls) if not math.isfinite(call.mean)]
    indices += [index for index, call in enumerate(calls) if not math.isfinite(call.gradient_norm or 0)]
    if indices:
        message = f"values or gradients at {calls[indices[0]].name} are not finite"
        return Finding("exploding", indices[0], math.inf, "error", message, ADVICE["exploding"])
    if not measurements.has_finite_loss:
        return Finding("exploding", None, math.inf, "error", "the loss is not finite", ADVICE["exploding"])
    return None


def _detect_gradient_ratio(measurements: Measurements, thresholds: Thresholds) -> Finding | None:
    # A residual branch gets a small fraction of the main path's gradient, so the two groups are compared separately.
    main_path: dict[int, float] = {}
    residual_branches: dict[int, float] = {}
    for index, call in enumerate(measurements.calls):
        if call.is_hidden and not call.is_gate and call.curve is not None and call.gradient_norm:
            group = residual_branches if call.in_residual_branch else main_path
            group[index] = call.gradient_norm
    for norms in (main_path, residual_branches):
        if norms and (finding := _compare_gradient_norms(measurements.calls, norms, thresholds)):
            return finding
    return None


def _compare_gradient_norms(
    calls: list[ActivationCall], norms: dict[int, float], thresholds: Thresholds
) -> Finding | None:
    """Compare the first and the last of `norms`, whose keys are indices into `calls`."""
    first_index = min(norms)
    last_index = max(norms)
    ratio = norms[first_index] / norms[last_index]
    if thresholds.min_gradient_ratio <= ratio <= thresholds.max_gradient_ratio:
        return None

    kind: FindingKind = "vanishing" if ratio < 1 else "exploding"
    advice = ADVICE[kind]
    sigmoidal_names = [calls[index].activation for index in norms if _is_sigmoidal(calls[index])]
    if kind == "vanishing" and sigmoidal_names:
        advice = (
            f"Use relu or gelu in place of {sigmoidal_names[0]}, whose derivative shrinks the gradient at every layer. "
            f"{advice}"
        )
    is_warning = MIN_WARNING_GRADIENT_RATIO <= ratio <= DEFAULT_THRESHOLDS.max_gradient_ratio
    message = f"the gradient at {calls[first_index].name} is {ratio:.1e} times that at {calls[last_index].name}"
    return Finding(kind, first_index, ratio, "warning" if is_warning else "error", message, advice)


def _is_sigmoidal(call: ActivationCall) -> bool:
    return call.curve is not None and call.curve.is_bounded and not call.curve.is_rectifier
