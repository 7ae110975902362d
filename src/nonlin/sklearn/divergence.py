"""The error raised when training diverges, with its most likely cause."""

import numpy as np
from scipy.sparse import issparse

from nonlin.array_types import FloatArray
from nonlin.core.activation_types import Elementwise
from nonlin.sklearn.backpropagation import TrainableNetwork
from nonlin.sklearn.data import Matrix, TrainingData
from nonlin.sklearn.validation import SolverSettings

MAX_SCALED_MAGNITUDE = 50  # Standardized columns stay below this.
MAX_AMPLIFICATION = 50  # the ratio of an activation's largest output to its largest input


class DivergenceError(ValueError):
    """The loss or the weights became non-finite during training, or the loss grew by orders of magnitude."""


def build_divergence_error(
    symptom: str, model: TrainableNetwork, data: TrainingData, settings: SolverSettings
) -> DivergenceError:
    """Return an error that states `symptom` and lists the possible causes, most likely first."""
    causes = []
    for activation in dict.fromkeys(model.network.activations):
        if cause := _describe_instability(activation):
            causes.append(cause)

    max_input = _compute_max_magnitude(data.X)
    if max_input > MAX_SCALED_MAGNITUDE:
        causes.append(f"X is not scaled (it reaches {max_input:.3g}), so put a StandardScaler before the network")
    max_target = _compute_max_magnitude(data.targets)
    if model.output_loss.is_regression and max_target > MAX_SCALED_MAGNITUDE:
        causes.append(f"y is not scaled (it reaches {max_target:.3g}), so use a TransformedTargetRegressor")
    if settings.solver != "lbfgs":
        causes.append(f"the learning rate is too high, so lower learning_rate_init from {settings.learning_rate_init}")
    if not causes:
        causes.append("the line search overflowed, so try solver='adam'")
    return DivergenceError(f"Training diverged: {symptom}. Likely cause: {'. Or '.join(causes)}.")


def _compute_max_magnitude(matrix: Matrix) -> float:
    values: FloatArray = np.asarray(matrix.data) if issparse(matrix) else matrix
    return float(max(values.max(initial=0), -values.min(initial=0)))


def _describe_instability(activation: Elementwise) -> str | None:
    """Return the reason why the activation can cause divergence, if it can."""
    if activation.name == "prelu":  # Its learned slopes diverged with the weights, so they are not the cause.
        return None
    x = np.array([[-100.0], [-1.0], [0.0], [1.0], [100.0]])
    y = activation(x)
    derivative = activation.derivative(x)
    if np.isnan(y).any() or not np.isfinite(derivative[1:-1]).all():
        return f"{activation.name} or its derivative is not finite for some inputs, so fix its formula"
    if _compute_max_magnitude(y) > MAX_AMPLIFICATION * _compute_max_magnitude(x):
        return f"{activation.name} amplifies large inputs in every layer, so choose a slower-growing activation"
    return None
