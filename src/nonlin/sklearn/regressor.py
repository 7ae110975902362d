"""The regressor: target encoding and predictions."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_array
from sklearn.utils.metaestimators import available_if

from nonlin.array_types import FloatArray
from nonlin.sklearn.base import BaseMLP, supports_partial_fit
from nonlin.sklearn.data import MatrixLike, TrainingData
from nonlin.sklearn.validation import ActivationArgument, LayerSizes, RandomStateArgument


class MLPRegressor(RegressorMixin, BaseMLP):
    """A multi-layer perceptron for single-output and multi-output regression.

    It has the parameters and fitted attributes of `sklearn.neural_network.MLPRegressor`. For `hidden_layer_sizes`,
    `activation`, `dropout` and `activations_`, see `nonlin.sklearn.MLPClassifier`.
    """

    def __init__(
        self,
        loss: str = "squared_error",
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
    ) -> None:
        self._store_init_arguments(locals())

    @available_if(supports_partial_fit)
    def partial_fit(self, X: MatrixLike, y: MatrixLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train for one epoch on these rows."""
        with self._restore_state_on_error():
            self._train(X, y, sample_weight, incremental=True)
        return self

    def predict(self, X: MatrixLike) -> FloatArray:
        """Return the predictions, of shape (rows,) for one output and (rows, outputs) for several."""
        logits = self._compute_logits(X)
        predictions = self._output_loss.predict(logits)
        return predictions[:, 0] if self.n_outputs_ == 1 else predictions

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags

    def _compute_validation_score(self, logits: FloatArray, data: TrainingData) -> float:
        predictions = self._output_loss.predict(logits)
        if not np.isfinite(predictions).all():
            return -np.inf
        return float(r2_score(data.targets, predictions, sample_weight=data.sample_weight))

    def _encode_targets(
        self, y: NDArray[np.generic], sample_weight: FloatArray | None, incremental: bool, classes: ArrayLike | None
    ) -> tuple[ArrayLike, FloatArray | None]:
        targets = check_array(y.reshape(len(y), -1), dtype=np.float64, input_name="y")
        if self.loss == "poisson" and targets.min() < 0:
            raise ValueError(f"loss='poisson' requires y >= 0, got a minimum of {targets.min()}")
        self.n_outputs_ = targets.shape[1]
        self.out_activation_ = "exp" if self.loss == "poisson" else "identity"
        return targets, sample_weight
