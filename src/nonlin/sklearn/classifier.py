"""The classifier: label encoding, class weights and probabilities."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets, type_of_target, unique_labels

from nonlin.array_types import FloatArray
from nonlin.functions.smooth_rectifiers import log_sigmoid
from nonlin.functions.softmax_family import log_softmax
from nonlin.sklearn.base import BaseMLP, supports_partial_fit
from nonlin.sklearn.data import IndexArray, MatrixLike, TrainingData
from nonlin.sklearn.validation import ActivationArgument, LayerSizes, RandomStateArgument

type ClassWeight = Mapping[Hashable, float] | Sequence[Mapping[Hashable, float]] | str | None
type Labels = NDArray[np.generic]


class MLPClassifier(ClassifierMixin, BaseMLP):
    """A multi-layer perceptron for binary, multiclass and multilabel classification.

    It has the parameters and fitted attributes of `sklearn.neural_network.MLPClassifier`. These are new or extended:

    Parameters
    ----------
    hidden_layer_sizes : sequence of int, default=(100,)
        The width of each hidden layer. With `()`, the model is softmax regression.
    activation : str, activation, or a list with one per hidden layer, default="relu"
        Any element-wise activation. "prelu" learns one slope per unit.
    dropout : float, default=0
        The probability that a hidden unit's output is zeroed, per example and training step.
    class_weight : dict, "balanced" or None, default=None
        A weight per class, which multiplies `sample_weight`. For multilabel `y`, a list with one dict per label.

    Attributes
    ----------
    activations_ : list of activations
        Each hidden layer's activation, with its learned parameters bound.
    """

    def __init__(
        self,
        hidden_layer_sizes: LayerSizes = (100,),
        activation: ActivationArgument = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: RandomStateArgument = None,
        tol: float = 0.0001,
        verbose: bool = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: int = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
        class_weight: ClassWeight = None,
    ) -> None:
        self._store_init_arguments(locals())

    @available_if(supports_partial_fit)
    def partial_fit(
        self, X: MatrixLike, y: MatrixLike, sample_weight: ArrayLike | None = None, classes: ArrayLike | None = None
    ) -> Self:
        """Train for one epoch on these rows. The first call requires `classes`, which lists every possible label."""
        with self._restore_state_on_error():
            self._train(X, y, sample_weight, incremental=True, classes=classes)
        return self

    def predict(self, X: MatrixLike) -> Labels:
        """Return the most probable class of each row, or for multilabel `y`, a 0 or 1 per label."""
        predictions = self._predict_encoded(self._compute_logits(X))
        return predictions if self._is_multilabel else self.classes_[predictions[:, 0]]

    def predict_proba(self, X: MatrixLike) -> FloatArray:
        """Return the probability of each class or label, in the order of `classes_`."""
        logits = self._compute_class_logits(X)
        return self._output_loss.predict(logits)

    def predict_log_proba(self, X: MatrixLike) -> FloatArray:
        """Return the log-probabilities, which stay finite where a probability underflows to 0."""
        logits = self._compute_class_logits(X)
        return log_softmax(logits) if self.out_activation_ == "softmax" else log_sigmoid(logits)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def _is_multilabel(self) -> bool:
        return self.out_activation_ == "logistic" and self.n_outputs_ > 1

    def _compute_class_logits(self, X: MatrixLike) -> FloatArray:
        """Return one logit per class. A binary classifier's single output is the logit of the second class."""
        logits = self._compute_logits(X)
        is_binary = self.n_outputs_ < len(self.classes_)
        return np.hstack([-logits, logits]) if is_binary else logits

    def _predict_encoded(self, logits: FloatArray) -> IndexArray:
        """Return the predictions in the encoding of `_encode_targets`."""
        if self.out_activation_ == "softmax":
            return logits.argmax(axis=1, keepdims=True)
        return (logits > 0).astype(int)

    def _compute_validation_score(self, logits: FloatArray, data: TrainingData) -> float:
        is_correct = (self._predict_encoded(logits) == data.targets).all(axis=1)
        return float(np.average(is_correct, weights=data.sample_weight))

    def _get_stratification_labels(self, targets: FloatArray) -> FloatArray | None:
        """Return the class indices, or None if both sides of the split cannot contain every class."""
        if self._is_multilabel:
            return None
        _, class_counts = np.unique(targets, return_counts=True)
        smaller_split_size = len(targets) * min(self.validation_fraction, 1 - self.validation_fraction)
        can_stratify = class_counts.min() >= 2 and smaller_split_size >= len(class_counts)
        return targets[:, 0] if can_stratify else None

    def _encode_targets(
        self, y: Labels, sample_weight: FloatArray | None, incremental: bool, classes: ArrayLike | None
    ) -> tuple[ArrayLike, FloatArray | None]:
        is_multilabel = y.ndim == 2 and y.shape[1] > 1
        if not is_multilabel:
            y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        if is_multilabel and not np.isin(y, (0, 1)).all():
            raise ValueError(f"y with several columns must contain only 0 and 1, got a {type_of_target(y)} target")

        observed_classes = np.arange(y.shape[1]) if is_multilabel else np.unique(y)
        declared_classes = None if classes is None else unique_labels(classes)
        if not self.__sklearn_is_fitted__():
            if incremental and declared_classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit")
            self._initialize_classes(observed_classes if declared_classes is None else declared_classes, is_multilabel)
        self._validate_classes(observed_classes, declared_classes, is_multilabel, incremental)

        targets = y if is_multilabel else np.searchsorted(self.classes_, y)[:, None]
        if self.class_weight is None:
            return targets, sample_weight
        if incremental and self.class_weight == "balanced":
            raise ValueError("partial_fit does not support class_weight='balanced', which needs all rows: pass a dict")
        return targets, self._apply_class_weight(y, sample_weight)

    def _initialize_classes(self, classes: Labels, is_multilabel: bool) -> None:
        is_binary = len(classes) == 2 and not is_multilabel
        self.classes_ = classes
        self.n_outputs_ = 1 if is_binary else len(classes)
        self.out_activation_ = "logistic" if is_binary or is_multilabel else "softmax"

    def _validate_classes(
        self, observed: Labels, declared: Labels | None, is_multilabel: bool, incremental: bool
    ) -> None:
        """Check the classes in `y` (`observed`) and in the `classes` argument (`declared`) against `classes_`."""
        expected = self.classes_.tolist()
        if declared is not None and declared.tolist() != expected:
            raise ValueError(f"classes is {declared.tolist()}, but the fitted classes_ are {expected}")
        if is_multilabel != self._is_multilabel:
            expected_format = "multilabel" if self._is_multilabel else "one column of classes"
            raise ValueError(f"y must have the same format in every call, which was {expected_format} in the first")
        if incremental and not is_multilabel:
            is_compatible = set(observed.tolist()) <= set(expected)
        else:
            is_compatible = observed.tolist() == expected
        if not is_compatible:
            raise ValueError(f"y has the classes {observed.tolist()}, but the fitted classes_ are {expected}")

    def _apply_class_weight(self, y: Labels, sample_weight: FloatArray | None) -> FloatArray:
        """Return the product of each row's class weight and sample weight."""
        if self._is_multilabel:
            weights = compute_sample_weight(self.class_weight, y)
        else:
            per_class = compute_class_weight(self.class_weight, classes=self.classes_, y=y, sample_weight=sample_weight)
            weights = per_class[np.searchsorted(self.classes_, y)]
        if sample_weight is not None:
            # "balanced" gives inf to a class whose sample weights are all 0.
            weights = np.where(sample_weight > 0, weights, 0) * sample_weight
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(f"class_weight must contain finite weights >= 0, got {self.class_weight}")
        return weights
