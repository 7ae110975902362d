"""The loss that is paired with each output activation of an MLP.

Training, auto-tuning, prediction and `diagnose` all read `OUTPUT_LOSSES`. Arrays have one row per example and one
column per output. For every loss here, the gradient with respect to the logits is `predict(logits) - targets`, and the
best constant prediction is the mean of the targets.
"""

from abc import ABC, abstractmethod
from typing import override

import numpy as np
from scipy.special import xlogy

from nonlin.array_types import FloatArray
from nonlin.functions.basic import exponential
from nonlin.functions.losses import binary_cross_entropy, cross_entropy, mse
from nonlin.functions.sigmoidal import sigmoid
from nonlin.functions.smooth_rectifiers import softplus
from nonlin.functions.softmax_family import log_softmax, softmax
from nonlin.ir.autodiff import ONE, ZERO
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import exp, log, row_sum
from nonlin.ir.special import multiply_no_nan
from nonlin.operations.classification import ClassTarget


class OutputLoss(ABC):
    """An output activation and its loss. An example's loss is the sum of its row of terms."""

    has_index_targets = False  # whether the training targets are one column of class indices
    is_regression = False

    @abstractmethod
    def predict(self, logits: FloatArray) -> FloatArray:
        """Apply the output activation."""

    @abstractmethod
    def build_expression(self, logits: Expr, target: Expr) -> Expr:
        """Return one example's loss as a graph, which training differentiates and compiles."""

    @abstractmethod
    def compute_terms(self, logits: FloatArray, targets: FloatArray) -> FloatArray:
        """Return the loss terms, up to the constant `compute_min_terms(targets)`."""

    @abstractmethod
    def compute_constant_terms(self, prediction: FloatArray, targets: FloatArray) -> FloatArray:
        """Return the loss terms of a model that outputs the same `prediction` for every example."""

    def compute_min_terms(self, targets: FloatArray) -> FloatArray | float:
        """Return the loss terms of a perfect prediction."""
        return 0.0

    def get_report_scale(self, output_count: int) -> float:
        """Return the ratio of the loss that scikit-learn reports to the loss that it minimizes."""
        return 1.0


class _CrossEntropy(OutputLoss):
    has_index_targets = True

    @override
    def predict(self, logits: FloatArray) -> FloatArray:
        return softmax(logits)

    @override
    def build_expression(self, logits: Expr, target: Expr) -> Expr:
        return cross_entropy.operation.function(logits, ClassTarget(target, ONE, ONE), None, ZERO, ZERO, None)

    @override
    def compute_terms(self, logits: FloatArray, targets: FloatArray) -> FloatArray:
        """Accept `targets` as class probabilities of the logits' shape, or as one column of class indices."""
        log_probabilities = log_softmax(logits)
        if targets.shape == logits.shape:
            return -targets * log_probabilities
        return -np.take_along_axis(log_probabilities, targets.astype(np.intp), axis=1)

    @override
    def compute_constant_terms(self, prediction: FloatArray, targets: FloatArray) -> FloatArray:
        return -xlogy(targets, prediction)


class _BinaryCrossEntropy(OutputLoss):
    @override
    def predict(self, logits: FloatArray) -> FloatArray:
        return sigmoid(logits)

    @override
    def build_expression(self, logits: Expr, target: Expr) -> Expr:
        return row_sum(binary_cross_entropy.operation.function(logits, target, ONE, ONE))

    @override
    def compute_terms(self, logits: FloatArray, targets: FloatArray) -> FloatArray:
        return softplus(logits) - targets * logits

    @override
    def compute_constant_terms(self, prediction: FloatArray, targets: FloatArray) -> FloatArray:
        return -xlogy(targets, prediction) - xlogy(1 - targets, 1 - prediction)


class _HalfSquaredError(OutputLoss):
    is_regression = True

    @override
    def predict(self, logits: FloatArray) -> FloatArray:
        return logits

    @override
    def build_expression(self, logits: Expr, target: Expr) -> Expr:
        return row_sum(mse.operation.function(logits, target, ONE)) / 2

    @override
    def compute_terms(self, logits: FloatArray, targets: FloatArray) -> FloatArray:
        return np.square(logits - targets) / 2

    @override
    def compute_constant_terms(self, prediction: FloatArray, targets: FloatArray) -> FloatArray:
        return self.compute_terms(prediction, targets)

    @override
    def get_report_scale(self, output_count: int) -> float:
        """scikit-learn minimizes the sum of the squared errors over the outputs, but reports their mean."""
        return 1 / output_count


class _HalfPoissonDeviance(OutputLoss):
    is_regression = True

    @override
    def predict(self, logits: FloatArray) -> FloatArray:
        return exponential(logits)

    @override
    def build_expression(self, logits: Expr, target: Expr) -> Expr:
        return row_sum(exp(logits) - target + multiply_no_nan(target, log(target) - logits))

    @override
    def compute_terms(self, logits: FloatArray, targets: FloatArray) -> FloatArray:
        return np.exp(logits) - targets * logits

    @override
    def compute_constant_terms(self, prediction: FloatArray, targets: FloatArray) -> FloatArray:
        return prediction - xlogy(targets, prediction)

    @override
    def compute_min_terms(self, targets: FloatArray) -> FloatArray:
        return self.compute_constant_terms(targets, targets)


# The keys are the values of scikit-learn's `out_activation_`.
OUTPUT_LOSSES: dict[str, OutputLoss] = {
    "softmax": _CrossEntropy(),
    "logistic": _BinaryCrossEntropy(),
    "identity": _HalfSquaredError(),
    "exp": _HalfPoissonDeviance(),
}
