"""Measuring one forward and backward pass through a fitted MLP, either nonlin's or scikit-learn's."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import _safe_indexing, indexable
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.validation import check_array, check_consistent_length, validate_data

from nonlin.array_types import FloatArray
from nonlin.core import registry
from nonlin.core.activation_types import Elementwise, Loss
from nonlin.diagnostics.findings import build_linearity_finding
from nonlin.diagnostics.measurements import (
    PROBE_INPUTS,
    ActivationCall,
    ActivationCurve,
    LossSummary,
    Measurements,
    TrainingRecord,
    compute_adjusted_balanced_accuracy,
    compute_norm,
)
from nonlin.diagnostics.report import Finding
from nonlin.diagnostics.sampling import format_sampling_note, sample_indices
from nonlin.diagnostics.sklearn.meta_estimators import unwrap_fitted_mlp
from nonlin.sklearn.auto_tuning import AutoTuningMixin
from nonlin.sklearn.data import Matrix, MatrixLike
from nonlin.sklearn.losses import OUTPUT_LOSSES
from nonlin.sklearn.network import HiddenLayerValues, Network
from nonlin.sklearn.solvers import AUTO_BATCH_SIZE

MAX_ROWS = 5000


def measure_estimator(
    model: BaseEstimator, X: MatrixLike, y: MatrixLike | None, loss: str | Loss | None
) -> Measurements:
    X, y, notes = _sample_rows(X, y)
    mlp, X, y = unwrap_fitted_mlp(model, X, y)
    inputs = validate_data(mlp, X, reset=False, accept_sparse="csr", dtype=[np.float64, np.float32])
    network = _get_network(mlp)

    hidden_layers: list[HiddenLayerValues] = []
    logits = network.forward(inputs, trace=hidden_layers)
    targets = None if y is None else _encode_targets(mlp, y, logits)
    gradient = _compute_logit_gradient(mlp, logits, targets, loss)

    measurements = Measurements(inputs.shape[0], compute_rms(inputs), notes=notes)
    measurements.calls = _measure_hidden_layers(network, hidden_layers, gradient)
    measurements.findings = _detect_linear_layers(measurements.calls)
    measurements.has_finite_loss = bool(np.isfinite(logits).all())
    measurements.expects_gradient = bool(gradient.any())
    if targets is None:
        measurements.notes.append("Cannot tell whether the network has learned: y was not given.")
        return measurements
    measurements.loss_summary = _summarize_loss(mlp, inputs, logits, targets)
    measurements.training_record = _read_training_record(mlp)
    if not _is_auto_tuned(mlp):
        measurements.weight_scales = [compute_norm(coef) / coef.shape[1] ** 0.5 for coef in network.coefs]
    return measurements


def build_hidden_call(index: int, activation: Elementwise, outputs: FloatArray) -> ActivationCall:
    return ActivationCall(f"hidden {index + 1}", activation.name, outputs.shape[1], outputs.size, float(outputs.mean()))


def probe_curve(activation: Elementwise) -> ActivationCurve:
    x = PROBE_INPUTS[:, None]
    return ActivationCurve(activation(x), activation.derivative(x))


def compute_rms(X: Matrix) -> float:
    stored_values = np.asarray(X.data) if issparse(X) else X
    return compute_norm(stored_values) / (X.shape[0] * X.shape[1]) ** 0.5


def _sample_rows(X: MatrixLike, y: MatrixLike | None) -> tuple[MatrixLike, MatrixLike | None, list[str]]:
    """Return at most `MAX_ROWS` rows, and a note if they are a sample.

    This runs before any pipeline, because preprocessing all rows can cost more than the network.
    """
    if shape := getattr(X, "shape", ()):
        row_count = shape[0]
    elif isinstance(X, list | tuple):
        row_count = len(X)
    else:
        return X, y, []
    if row_count <= MAX_ROWS:
        return X, y, []
    indices = sample_indices(row_count, MAX_ROWS)
    X, y = indexable(X, y)
    sampled_y = None if y is None else _safe_indexing(y, indices)
    return _safe_indexing(X, indices), sampled_y, [format_sampling_note(row_count, MAX_ROWS)]


def _get_network(mlp: BaseEstimator) -> Network:
    activations = getattr(mlp, "activations_", None)
    if activations is None:  # scikit-learn's MLPs use one activation for all hidden layers.
        activations = [registry.get(mlp.activation)] * (len(mlp.coefs_) - 1)
    return Network(mlp.coefs_, mlp.intercepts_, activations)


def _measure_hidden_layers(
    network: Network, hidden_layers: list[HiddenLayerValues], logit_gradient: FloatArray
) -> list[ActivationCall]:
    """Backpropagate `logit_gradient`, and return each hidden layer's statistics in forward order."""
    calls = []
    gradient = logit_gradient
    for index in reversed(range(len(hidden_layers))):
        activation = network.activations[index]
        pre_activations, outputs = hidden_layers[index]
        derivatives = activation.derivative(pre_activations)
        gradient = (gradient @ network.coefs[index + 1].T) * derivatives
        call = build_hidden_call(index, activation, outputs)
        call.measure(probe_curve(activation), pre_activations, derivatives)
        call.gradient_norm = compute_norm(gradient)
        calls.append(call)
    return calls[::-1]


def _detect_linear_layers(calls: list[ActivationCall]) -> list[Finding]:
    names = [call.name for call in calls] + ["the output layer"]
    linear_indices = [index for index, call in enumerate(calls) if call.curve is not None and call.curve.is_linear]
    is_entirely_linear = len(linear_indices) == len(calls)
    return [
        build_linearity_finding(index, names[index], names[index + 1], is_entirely_linear) for index in linear_indices
    ]


def _is_auto_tuned(mlp: BaseEstimator) -> bool:
    """Return whether `mlp` selects its own penalty and multiplies the target's scale into its last layer."""
    return isinstance(mlp, AutoTuningMixin)


def _read_training_record(mlp: BaseEstimator) -> TrainingRecord:
    # partial_fit resets n_iter_, but extends loss_curve_.
    iteration_count = len(getattr(mlp, "loss_curve_", ())) or getattr(mlp, "n_iter_", 0)
    examples_seen = getattr(mlp, "t_", 0)
    batch_size = AUTO_BATCH_SIZE if mlp.batch_size == "auto" else mlp.batch_size
    return TrainingRecord(
        solver=mlp.solver,
        learning_rate=mlp.learning_rate_init,
        alpha=0.0 if isinstance(mlp.alpha, str) else mlp.alpha,
        iteration_count=iteration_count,
        step_count=max(iteration_count, examples_seen / batch_size),
        final_loss=np.inf if _is_auto_tuned(mlp) else getattr(mlp, "loss_", np.inf),
    )


def _summarize_loss(mlp: BaseEstimator, inputs: Matrix, logits: FloatArray, targets: FloatArray) -> LossSummary:
    """Evaluate the MLP and the best constant prediction on the loss that the MLP was trained with."""
    logits = logits.astype(np.float64)
    targets = targets.astype(np.float64)
    output_count = targets.shape[1]
    sample_weight = None
    adjusted_accuracy = 0.0
    if mlp.out_activation_ == "softmax" or (is_classifier(mlp) and output_count == 1):
        labels, predictions = _compute_class_indices(logits, targets)
        sample_weight = _expand_class_weight(mlp, labels)
        adjusted_accuracy = compute_adjusted_balanced_accuracy(predictions, labels)
    elif getattr(mlp, "class_weight", None) is not None:  # multilabel
        sample_weight = compute_sample_weight(mlp.class_weight, targets.astype(int))

    output_loss = OUTPUT_LOSSES[mlp.out_activation_]
    min_terms = output_loss.compute_min_terms(targets)

    def compute_reported_loss(terms: FloatArray) -> float:
        example_losses = (terms - min_terms).sum(axis=1)
        return float(np.average(example_losses, weights=sample_weight)) * output_loss.get_report_scale(output_count)

    best_constant = np.average(targets, axis=0, weights=sample_weight)
    return LossSummary(
        loss=compute_reported_loss(output_loss.compute_terms(logits, targets)),
        constant_loss=compute_reported_loss(output_loss.compute_constant_terms(best_constant, targets)),
        min_loss=0.0,
        targets=targets,
        is_scale_sensitive=mlp.out_activation_ == "identity" and not _is_auto_tuned(mlp),
        inputs=inputs,
        adjusted_accuracy=adjusted_accuracy,
    )


def _compute_class_indices(logits: FloatArray, targets: FloatArray) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the true and the predicted class index of each row."""
    if targets.shape[1] == 1:  # A binary classifier's single output refers to the second class.
        targets = np.hstack([1 - targets, targets])
        logits = np.hstack([np.zeros_like(logits), logits])
    return targets.argmax(axis=1), logits.argmax(axis=1)


def _expand_class_weight(mlp: BaseEstimator, labels: NDArray[np.intp]) -> FloatArray | None:
    """Return the class weight of each row, given the rows' class indices."""
    class_weight = getattr(mlp, "class_weight", None)
    if class_weight is None:
        return None
    if isinstance(class_weight, dict):
        return np.array([class_weight.get(label, 1.0) for label in mlp.classes_.tolist()])[labels]
    return compute_sample_weight(class_weight, labels)


def _compute_logit_gradient(
    mlp: BaseEstimator, logits: FloatArray, targets: FloatArray | None, loss: str | Loss | None
) -> FloatArray:
    if targets is None:
        if loss is not None:
            raise ValueError("loss requires the targets, but y is None")
        return np.random.default_rng(0).standard_normal(logits.shape) / len(logits)
    if loss is None:
        predictions = OUTPUT_LOSSES[mlp.out_activation_].predict(logits)
        return (predictions - targets) / len(logits)
    loss_function = registry.get(loss) if isinstance(loss, str) else loss
    if not hasattr(loss_function, "value_and_grad"):
        raise TypeError(f"loss for an MLP must be one of nonlin's losses, such as nl.mse, got {loss!r}")
    _, gradient = loss_function.value_and_grad(logits, targets)
    return gradient


def _encode_targets(mlp: BaseEstimator, y: MatrixLike, logits: FloatArray) -> FloatArray:
    """Return `y` with the shape and dtype of `logits`. Class labels become one-hot rows."""
    check_consistent_length(y, logits)
    targets = check_array(y, ensure_2d=False, dtype=None, accept_sparse=True, input_name="y")
    if issparse(targets):
        targets = targets.toarray()
    targets = targets.reshape(len(logits), -1)
    output_count = logits.shape[1]
    if is_classifier(mlp) and targets.shape[1] == 1:
        one_hot = targets == np.asarray(mlp.classes_)
        is_unknown = ~one_hot.any(axis=1)
        if is_unknown.any():
            raise ValueError(f"y contains {targets[is_unknown].item(0)!r}, which is not one of the model's classes")
        targets = one_hot[:, -output_count:]  # A binary classifier's single output refers to the second class.
    if targets.shape != logits.shape:
        raise ValueError(f"y has {targets.shape[1]} columns, but the model has {output_count} outputs")
    return targets.astype(logits.dtype)
