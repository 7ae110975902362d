"""The base class of the classifier and the regressor: the steps of a fit, and the fitted state."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING, Self, TypedDict

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from nonlin import optional_imports
from nonlin.array_types import FloatArray
from nonlin.backends.cpu.matmul import multiply_matrices
from nonlin.sklearn.backpropagation import TrainableNetwork
from nonlin.sklearn.data import MatrixLike, TrainingData
from nonlin.sklearn.losses import OUTPUT_LOSSES, OutputLoss
from nonlin.sklearn.network import Network, broadcast_parameters, initialize_network
from nonlin.sklearn.solvers import MiniBatchTrainer, TrainerState, run_lbfgs
from nonlin.sklearn.validation import resolve_hidden_layers, validate_sample_weight, validate_settings

if TYPE_CHECKING:
    from torch import nn

FLOAT_DTYPES = [np.float64, np.float32]

# With early stopping, the output layer's initial weights are scaled by this factor. Otherwise training could stop
# while the random initial function still dominates the predictions.
EARLY_STOPPING_OUTPUT_SCALE = 0.1


class TrainingState(TypedDict, total=False):
    """What the next `fit` or `partial_fit` resumes from. Stored in pickles, so the keys must not change."""

    random: dict[str, object]  # the state of the NumPy bit generator
    descent: TrainerState


def supports_partial_fit(estimator: BaseMLP) -> bool:
    """Return True, or raise an `AttributeError` that `available_if` reports as the reason."""
    if estimator.solver == "lbfgs":
        raise AttributeError("partial_fit requires solver='adam' or 'sgd', got 'lbfgs'")
    return True


def build_validator(
    model: TrainableNetwork, validation_data: TrainingData, metric: Callable[[FloatArray, TrainingData], float]
) -> Callable[[], float]:
    """Return a function that evaluates `metric` on the model's current logits.

    It avoids BLAS, whose worker threads would keep spinning during the next epoch.
    """
    return lambda: metric(model.network.compute_logits(validation_data.X, multiply_matrices), validation_data)


class BaseMLP(BaseEstimator):
    """A fit sets scikit-learn's attributes and `_training`, which contains only numbers, strings and arrays."""

    _training: TrainingState

    def fit(self, X: MatrixLike, y: MatrixLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train on `X`, dense or sparse, and `y`. If the fit raises an error, the estimator is unchanged."""
        with self._restore_state_on_error():
            if not self.warm_start:
                self._clear_fitted_state()
            self._train(X, y, sample_weight, incremental=False)
        return self

    def to_torch(self) -> nn.Sequential:
        """Return a copy as PyTorch modules in evaluation mode, which outputs logits or a regressor's predictions."""
        check_is_fitted(self)
        optional_imports.require_module("torch")
        from nonlin.sklearn.torch_export import build_sequential

        return build_sequential(self._network, self.out_activation_, self.dropout)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _encode_targets(
        self, y: NDArray[np.generic], sample_weight: FloatArray | None, incremental: bool, classes: ArrayLike | None
    ) -> tuple[ArrayLike, FloatArray | None]:
        """Return the targets as numeric columns and the final sample weights. Set `n_outputs_`, `out_activation_`."""
        raise NotImplementedError

    def _compute_validation_score(self, logits: FloatArray, data: TrainingData) -> float:
        raise NotImplementedError

    def _get_stratification_labels(self, targets: FloatArray) -> FloatArray | None:
        return None

    @property
    def _network(self) -> Network:
        return Network(self.coefs_, self.intercepts_, self.activations_)

    @property
    def _output_loss(self) -> OutputLoss:
        return OUTPUT_LOSSES[self.out_activation_]

    def _store_init_arguments(self, arguments: dict[str, object]) -> None:
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _clear_fitted_state(self) -> None:
        for name in list(vars(self)):
            if name.endswith("_") or name == "_training":
                delattr(self, name)

    def _compute_logits(self, X: MatrixLike) -> FloatArray:
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", dtype=[self._network.dtype, *FLOAT_DTYPES], reset=False)
        return self._network.compute_logits(X)

    @contextmanager
    def _restore_state_on_error(self) -> Iterator[None]:
        """Roll back all attributes on an exception, unless a `KeyboardInterrupt` follows a completed epoch."""
        snapshot = dict(vars(self))  # A shallow copy suffices: a fit replaces attributes and mutates none.
        try:
            yield
        except BaseException as error:
            has_new_weights = hasattr(self, "_training") and self._training is not snapshot.get("_training")
            if not (has_new_weights and isinstance(error, KeyboardInterrupt)):
                self.__dict__ = snapshot
            raise

    def _train(
        self,
        X: MatrixLike,
        y: MatrixLike,
        sample_weight: ArrayLike | None,
        incremental: bool,
        classes: ArrayLike | None = None,
    ) -> None:
        """Run `fit`, or one epoch of `partial_fit` if `incremental` is set."""
        validate_settings(self)
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        rng, split_seed = self._create_rng_and_split_seed()
        saved_state = getattr(self, "_training", TrainingState())
        if "random" in saved_state:
            rng.bit_generator.state = saved_state["random"]
        data = self._prepare_data(X, y, sample_weight, incremental, classes)
        model = self._create_model(data.X.dtype, rng, self.early_stopping)
        self.t_ = getattr(self, "t_", 0)
        if self.solver == "lbfgs":
            self.loss_, self.n_iter_ = run_lbfgs(model, data, self)
            self._store_model(model, rng, {})
            return

        validate = None
        if self.early_stopping:
            data, validation_data = self._split_validation_set(data, split_seed)
            validate = build_validator(model, validation_data, self._compute_validation_score)
        trainer_state = saved_state.get("descent") if incremental else None
        trainer = MiniBatchTrainer(model, data, self, rng, self.t_, trainer_state, validate)
        try:
            converged = trainer.train(1 if incremental else self.max_iter)
        except KeyboardInterrupt:
            if trainer.losses:
                self._store_training_results(trainer)
            raise
        self._store_training_results(trainer)
        if not (converged or incremental):
            message = f"Maximum iterations ({self.max_iter}) reached before the loss converged: raise max_iter"
            warnings.warn(f"Stochastic Optimizer: {message}", ConvergenceWarning, stacklevel=3)

    def _create_rng_and_split_seed(self) -> tuple[np.random.Generator, int]:
        """Return a generator for initialization, shuffling and dropout, and a seed for the validation split."""
        seed, split_seed = check_random_state(self.random_state).randint(2**31 - 1, size=2).tolist()
        return np.random.Generator(np.random.PCG64(seed)), split_seed

    def _prepare_data(
        self,
        X: MatrixLike,
        y: MatrixLike,
        sample_weight: ArrayLike | None,
        incremental: bool = False,
        classes: ArrayLike | None = None,
    ) -> TrainingData:
        """Validate and encode the inputs, and drop the rows whose weight is zero."""
        is_fitted = self.__sklearn_is_fitted__()
        dtype = self._network.dtype if is_fitted else FLOAT_DTYPES
        features, labels = validate_data(
            self, X, y, accept_sparse="csr", dtype=dtype, order="C", multi_output=True, reset=not is_fitted
        )
        if hasattr(labels, "toarray"):
            labels = labels.toarray()
        weights = validate_sample_weight(sample_weight, len(labels))
        targets, weights = self._encode_targets(labels, weights, incremental, classes)
        data = TrainingData(features, np.ascontiguousarray(targets, features.dtype), weights)
        if weights is None or weights.all():
            return data
        if not weights.any():
            raise ValueError("every row's weight is zero: at least one must be positive")
        return data.select_rows(np.flatnonzero(weights))

    def _create_model(self, dtype: DTypeLike, rng: np.random.Generator, early_stopping: bool) -> TrainableNetwork:
        """Return the model that training starts from: a copy of the fitted network, or else a random one."""
        hidden_widths, activations = resolve_hidden_layers(self.hidden_layer_sizes, self.activation)
        widths = [self.n_features_in_, *hidden_widths, self.n_outputs_]
        if not self.__sklearn_is_fitted__():
            network = initialize_network(widths, activations, dtype, rng)
            if early_stopping:
                network.coefs[-1] *= EARLY_STOPPING_OUTPUT_SCALE
                network.intercepts[-1] *= EARLY_STOPPING_OUTPUT_SCALE
            return TrainableNetwork(network, self.out_activation_)

        expected_shapes = list(pairwise(widths))
        fitted_shapes = [coef.shape for coef in self.coefs_]
        if fitted_shapes != expected_shapes:
            raise ValueError(
                f"hidden_layer_sizes and the data imply weight shapes {expected_shapes}, "
                f"but the fitted shapes are {fitted_shapes}; clone the estimator"
            )
        layer_activations = []
        for requested, fitted, width in zip(activations, self.activations_, hidden_widths, strict=True):
            has_learned_slopes = requested.name == fitted.name == "prelu"
            layer_activations.append(broadcast_parameters(fitted if has_learned_slopes else requested, width, dtype))
        return TrainableNetwork(Network(self.coefs_, self.intercepts_, layer_activations), self.out_activation_)

    def _split_validation_set(self, data: TrainingData, seed: int) -> tuple[TrainingData, TrainingData]:
        train_indices, validation_indices = train_test_split(
            np.arange(data.row_count),
            test_size=self.validation_fraction,
            random_state=seed,
            stratify=self._get_stratification_labels(data.targets),
        )
        if len(validation_indices) < 2:
            raise ValueError("The validation set is too small: raise validation_fraction, or set early_stopping=False")
        return data.select_rows(train_indices), data.select_rows(validation_indices)

    def _store_training_results(self, trainer: MiniBatchTrainer) -> None:
        self.n_iter_ = len(trainer.losses)
        self.t_ = trainer.examples_seen
        self.loss_ = trainer.losses[-1]
        self.loss_curve_ = getattr(self, "loss_curve_", []) + trainer.losses
        previous_scores = getattr(self, "validation_scores_", None) or []
        has_validation_set = trainer.validate is not None
        self.best_loss_ = None if has_validation_set else min(self.loss_curve_)
        self.validation_scores_ = previous_scores + trainer.validation_scores if has_validation_set else None
        self.best_validation_score_ = trainer.state["best"] if has_validation_set else None
        self._store_model(trainer.model, trainer.rng, trainer.state)

    def _store_model(self, model: TrainableNetwork, rng: np.random.Generator, trainer_state: TrainerState) -> None:
        self.coefs_, self.intercepts_, self.activations_ = model.network
        self.n_layers_ = len(self.coefs_) + 1
        self._training = {"random": dict(rng.bit_generator.state), "descent": trainer_state}
