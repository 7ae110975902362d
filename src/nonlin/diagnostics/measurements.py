"""The measurements of one forward and backward pass, in a form that is independent of the network's framework."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nonlin.array_types import FloatArray
from nonlin.diagnostics.report import Finding, Layer

if TYPE_CHECKING:
    from nonlin.sklearn.data import Matrix

# Slightly below 0.01, so that leaky ReLU's slope of 0.01 counts as active however float32 rounds it.
MIN_ACTIVE_DERIVATIVE = 0.01 * (1 - 1e-6)
MIN_UNSATURATED_DERIVATIVE = 0.01  # relative to the activation's largest derivative
MIN_UNBOUNDED_DERIVATIVE = 1e-6  # at either end of `PROBE_INPUTS`

_POSITIVE_PROBE_INPUTS = np.geomspace(1e-3, 1e4, 64)
PROBE_INPUTS = np.concatenate([-_POSITIVE_PROBE_INPUTS[::-1], [0.0], _POSITIVE_PROBE_INPUTS])
"""The ascending inputs at which an activation is evaluated to classify it."""


@dataclass(frozen=True)
class ActivationCurve:
    """An activation evaluated at `PROBE_INPUTS`, with one row per input and one column per array parameter element.

    Probing the actual call, with its arguments, distinguishes hardtanh(0, 6) from hardtanh(-1, 1) in any library.
    """

    values: FloatArray
    derivatives: FloatArray

    @cached_property
    def is_flat(self) -> bool:
        return not self.derivatives.any()

    @cached_property
    def is_linear(self) -> bool:
        return not self.is_flat and bool((self.derivatives == self.derivatives[0]).all())

    @cached_property
    def max_derivative(self) -> float:
        return float(np.abs(self.derivatives).max())

    @cached_property
    def is_bounded(self) -> bool:
        end_derivatives = np.abs(self.derivatives[[0, -1]])
        return not self.is_flat and bool((end_derivatives < MIN_UNBOUNDED_DERIVATIVE).all())

    @cached_property
    def is_rectifier(self) -> bool:
        """Whether a unit with a zero derivative is inactive rather than saturated. True of ReLU6, though bounded."""
        is_sigmoidal = self.is_bounded and self.values[PROBE_INPUTS <= 0].any()
        return not self.is_flat and not is_sigmoidal

    @property
    def output_range(self) -> tuple[float, float]:
        """The minimum and the maximum output. A bound is infinite if the function does not saturate on that side."""
        minimum = float(np.nanmin(self.values))
        maximum = float(np.nanmax(self.values))
        is_unbounded_end = np.abs(self.derivatives[[0, -1]]) >= MIN_UNBOUNDED_DERIVATIVE
        unbounded_end_values = self.values[[0, -1]][is_unbounded_end]
        lower_bound = -np.inf if (unbounded_end_values <= minimum).any() else minimum
        upper_bound = np.inf if (unbounded_end_values >= maximum).any() else maximum
        return lower_bound, upper_bound


@dataclass
class ActivationCall:
    """The statistics of one activation call. `Layer` documents the fields that both classes have."""

    name: str
    activation: str
    units: int
    size: int
    """The number of input elements."""
    mean: float
    curve: ActivationCurve | None = None
    """None if the function is not element-wise."""
    dead: float = 0.0
    saturated: float = 0.0
    is_hidden: bool = True
    in_residual_branch: bool = False
    """Whether the call is in a branch that a skip connection bypasses."""
    is_gate: bool = False
    """Whether the call only contributes to a factor that scales the main path, as in squeeze-and-excitation."""
    gradient_norm: float | None = None
    """The norm over all rows, so proportional to RMS * sqrt(units). None if the loss does not depend on the call."""
    inactive_mask: NDArray[np.bool_] | None = None
    """For each unit of a rectifier, whether it is inactive on every row."""

    def measure(self, curve: ActivationCurve, inputs: FloatArray, derivatives: FloatArray) -> None:
        """Compute the fractions of dead units and saturated inputs. The last axis of the arrays indexes the units."""
        self.curve = curve
        magnitudes = np.abs(derivatives)
        if curve.is_rectifier:
            row_axes = tuple(range(inputs.ndim - 1))
            self.inactive_mask = np.asarray((magnitudes < MIN_ACTIVE_DERIVATIVE).all(axis=row_axes))
            self.dead = compute_true_fraction(self.inactive_mask)
        if curve.is_bounded:
            is_saturated = magnitudes < MIN_UNSATURATED_DERIVATIVE * curve.max_derivative
            if curve.is_rectifier:  # It is designed to be inactive for negative inputs, so only its cap saturates.
                is_saturated = is_saturated & (inputs > 0)
            self.saturated = compute_true_fraction(is_saturated)

    def to_layer(self) -> Layer:
        gradient_rms = (self.gradient_norm or 0.0) / self.size**0.5
        return Layer(self.name, self.activation, self.units, self.dead, self.saturated, self.mean, gradient_rms)


@dataclass(frozen=True)
class LossSummary:
    """A trained network's loss, with the losses of the best constant prediction and of a perfect prediction."""

    loss: float
    constant_loss: float
    min_loss: float
    targets: FloatArray | None = None
    """One row per example, and one column per output or class."""
    is_scale_sensitive: bool = False
    """Whether the network must output the targets in their original units."""
    inputs: Matrix | None = None
    """A dense or sparse matrix with one row per target, if the inputs are numeric features."""
    adjusted_accuracy: float = 0.0
    """For classification, the balanced accuracy, rescaled so that chance scores 0."""

    @property
    def is_comparable(self) -> bool:
        """Whether the loss can be compared with the constant prediction's."""
        targets_vary = self.targets is None or bool(np.ptp(self.targets, axis=0).any())
        return targets_vary and self.min_loss < self.constant_loss < math.inf

    def compute_score(self, loss: float) -> float:
        """Rescale `loss` so that the constant prediction scores 0 and a perfect one 1, as R² does."""
        if not math.isfinite(loss):
            return -math.inf
        return (self.constant_loss - loss) / (self.constant_loss - self.min_loss)


@dataclass(frozen=True)
class TrainingRecord:
    """How an estimator was trained. A PyTorch module stores no such record."""

    solver: str
    learning_rate: float
    alpha: float
    iteration_count: int
    step_count: float
    final_loss: float


@dataclass
class Measurements:
    """The activation calls in execution order. `findings` holds those that follow from the network's structure."""

    row_count: int
    input_rms: float
    calls: list[ActivationCall] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_finite_loss: bool = True
    expects_gradient: bool = True
    """False if a zero gradient is normal: the loss is at its minimum, or zero-initialized weights are untrained."""
    is_frozen: bool = False
    in_float16: bool = False
    """In float16 a gradient scaler may be in use, which causes occasional overflows by design."""
    loss_summary: LossSummary | None = None
    training_record: TrainingRecord | None = None
    weight_scales: list[float] = field(default_factory=list)
    """RMS * sqrt(fan_in) of each layer's weights."""


def compute_true_fraction(mask: NDArray[np.bool_]) -> float:
    return np.count_nonzero(mask) / mask.size


def compute_adjusted_balanced_accuracy(predictions: NDArray[np.integer], labels: NDArray[np.integer]) -> float:
    """Return the mean recall over the classes, rescaled so that chance scores 0 and perfect predictions score 1."""
    class_counts = np.bincount(labels)
    correct_counts = np.bincount(labels, predictions == labels)
    is_present = class_counts > 0
    recalls = correct_counts[is_present] / class_counts[is_present]
    return float((recalls.sum() - 1) / max(len(recalls) - 1, 1))


def compute_norm(array: FloatArray) -> float:
    """Return the Euclidean norm, summed in float64 so that a float32 gradient neither overflows nor underflows."""
    elements = np.ravel(array).astype(np.float64, copy=False)
    return math.sqrt(np.einsum("i,i", elements, elements))
