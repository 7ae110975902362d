"""The estimators of `compare` and `train`, which select their L2 penalty and epoch count on validation data.

`nonlin.stored_paths` names this module, so that older pickles of `train`'s pipelines can be loaded.
"""

import copy
import math
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import ShuffleSplit, StratifiedShuffleSplit
from sklearn.utils import check_array

from nonlin.array_types import FloatArray
from nonlin.core import registry
from nonlin.sklearn.base import BaseMLP, build_validator
from nonlin.sklearn.classifier import MLPClassifier
from nonlin.sklearn.data import MatrixLike, TrainingData
from nonlin.sklearn.regressor import MLPRegressor
from nonlin.sklearn.solvers import AUTO_BATCH_SIZE, MiniBatchTrainer
from nonlin.sklearn.validation import ActivationArgument, validate_settings

BASE_LEARNING_RATE = 0.003

# L2 penalties relative to the loss summed over all rows, as in ridge regression. No single value suits every
# activation: sigmoid needs large weights.
PENALTY_CANDIDATES = (0.01, 1.0, 10.0)

# n_iter_no_change="auto" spans this many steps, clipped to a range of epochs.
NO_CHANGE_STEPS = 250
MIN_NO_CHANGE_EPOCHS = 10
MAX_NO_CHANGE_EPOCHS = 50

# The improvement required within n_iter_no_change epochs, as a fraction of the remaining loss or of the total
# improvement, whichever is smaller.
MIN_RELATIVE_IMPROVEMENT = 0.02
PLATEAU_TOLERANCE = 0.05  # A loss that has changed by less than this fraction is on a plateau.
PLATEAU_WINDOW_FACTOR = 3  # multiplies n_iter_no_change on a plateau

MIN_STEPS_PER_EPOCH = 8
MIN_BATCH_SIZE = 32
MIN_ROWS_TO_SPLIT = 10
MIN_VALIDATION_ROWS = 250  # summed over the splits
MAX_SPLITS = 3

type _Split = tuple[TrainingData, TrainingData]  # the training data and the validation data


def get_default_settings(activation: ActivationArgument) -> dict[str, Any]:
    """Return the constructor arguments of an auto-tuned estimator with `activation`."""
    # An activation with a small derivative needs proportionally larger weights, and so a higher learning rate.
    x = np.linspace(-3, 3, 60)[:, None]
    arguments: Iterable[Any] = activation if isinstance(activation, list | tuple) else [activation]
    activations = map(registry.get, arguments)
    max_derivatives = [np.abs(np.nan_to_num(function.derivative(x))).max() for function in activations]
    derivative_scale = round(float(np.clip(min(max_derivatives, default=1), 0.25, 1)), 2)
    return {
        "activation": activation,
        "hidden_layer_sizes": (64, 64),
        "alpha": "auto",
        "n_iter_no_change": "auto",
        "learning_rate_init": BASE_LEARNING_RATE / derivative_scale,
        "max_iter": 1000,
        "early_stopping": True,
        "validation_fraction": 0.2,
    }


class _AlphaTrial(NamedTuple):
    alpha: float
    validation_losses: list[float]  # one per epoch
    converged: bool


class AutoTuningMixin(BaseMLP):
    """Accepts "auto" for `alpha` and `n_iter_no_change`. A fit sets `alpha_`, `converged_` and `validation_losses_`."""

    def fit(
        self,
        X: MatrixLike,
        y: MatrixLike,
        sample_weight: ArrayLike | None = None,
        held_out: NDArray[np.bool_] | None = None,
    ) -> Self:
        """Tune on the validation rows that the mask `held_out` selects (by default, random rows), then train on all."""
        # float32 is twice as fast, and its rounding error is far below the mini-batch noise.
        features = check_array(X, accept_sparse="csr", dtype=np.float32)
        row_count = features.shape[0]
        estimator = self._resolve_auto_settings(row_count, PENALTY_CANDIDATES[0])
        validate_settings(estimator)
        estimator._clear_fitted_state()
        if self.early_stopping and self.solver != "lbfgs":
            data = estimator._prepare_data(features, y, sample_weight)
            alphas = [self._resolve_auto_settings(row_count, penalty).alpha for penalty in PENALTY_CANDIDATES]
            estimator._tune_and_train(data, held_out, list(dict.fromkeys(alphas)))
        else:
            estimator._train(features, y, sample_weight, incremental=False)
            estimator.converged_ = estimator.n_iter_ < self.max_iter
            estimator.validation_losses_ = []
        estimator.alpha_ = estimator.alpha
        estimator.coefs_, estimator.intercepts_, estimator.activations_ = estimator._network.astype(np.float64)
        # Take the copy's fitted attributes, and keep the original parameters.
        self.__dict__ = vars(estimator) | self.get_params(deep=False)
        return self

    def _resolve_auto_settings(self, row_count: int, penalty: float) -> Self:
        """Return a shallow copy in which each "auto" is replaced by a number."""
        resolved = copy.copy(self)
        is_stochastic = self.solver != "lbfgs"
        if is_stochastic and self.batch_size == "auto":
            default_size = min(row_count, AUTO_BATCH_SIZE)
            resolved.batch_size = min(default_size, max(MIN_BATCH_SIZE, row_count // MIN_STEPS_PER_EPOCH))
            # The penalty is alpha / batch_size, and a numeric alpha refers to the default batch size.
            if isinstance(self.alpha, int | float):
                resolved.alpha = self.alpha * resolved.batch_size / default_size
        steps_per_epoch = 1.0
        if is_stochastic and isinstance(resolved.batch_size, int | np.integer) and resolved.batch_size > 0:
            steps_per_epoch = max(1.0, row_count / resolved.batch_size)
        if self.alpha == "auto":
            resolved.alpha = penalty / steps_per_epoch
        if self.n_iter_no_change == "auto":
            epoch_count = NO_CHANGE_STEPS / steps_per_epoch
            resolved.n_iter_no_change = int(np.clip(epoch_count, MIN_NO_CHANGE_EPOCHS, MAX_NO_CHANGE_EPOCHS))
        return resolved

    def _tune_and_train(self, data: TrainingData, held_out: NDArray[np.bool_] | None, alphas: list[float]) -> None:
        """Try `alphas` in order while the validation loss improves, then train on all rows with the best one."""
        splits = self._build_splits(data, held_out)
        best = self._evaluate_alpha(splits, alphas[0])
        for alpha in alphas[1:]:
            trial = self._evaluate_alpha(splits, alpha)
            if min(trial.validation_losses) >= min(best.validation_losses):
                break
            best = trial

        self.alpha = best.alpha
        self.converged_ = best.converged
        self.n_iter_no_change = math.inf
        epoch_count = int(np.argmin(best.validation_losses)) + 1
        trainer = self._create_trainer(data, self.alpha)
        trainer.train(epoch_count)
        # A few more epochs at a lower learning rate remove the noise of the last batches.
        trainer.settings.learning_rate_init /= 5
        trainer.train(min(self.max_iter, epoch_count + math.ceil(epoch_count / 10)))
        self._store_training_results(trainer)
        self.validation_losses_ = best.validation_losses
        if not self.converged_:
            message = f"The validation loss had not converged after {self.max_iter} epochs: raise max_iter"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _build_splits(self, data: TrainingData, held_out: NDArray[np.bool_] | None) -> list[_Split]:
        if data.row_count < MIN_ROWS_TO_SPLIT:
            return [(data, data)]
        indices = np.arange(data.row_count)
        # The mask no longer applies if rows with zero weight were dropped.
        if held_out is not None and len(held_out) == data.row_count:
            return [(data.select_rows(indices[~held_out]), data.select_rows(indices[held_out]))]
        if not self.validation_fraction:
            raise ValueError("The validation set is empty: raise validation_fraction, or set early_stopping=False")
        # The loss on a few validation rows is too noisy for early stopping, so a small dataset gets several splits.
        split_count = min(MAX_SPLITS, math.ceil(MIN_VALIDATION_ROWS / (self.validation_fraction * data.row_count)))
        labels = self._get_stratification_labels(data.targets)
        splitter_class = ShuffleSplit if labels is None else StratifiedShuffleSplit
        _, seed = self._create_rng_and_split_seed()
        splitter = splitter_class(split_count, test_size=self.validation_fraction, random_state=seed)
        return [
            (data.select_rows(train_indices), data.select_rows(validation_indices))
            for train_indices, validation_indices in splitter.split(indices, labels)
        ]

    def _evaluate_alpha(self, splits: list[_Split], alpha: float) -> _AlphaTrial:
        """Train one network per split, in lockstep, until their mean validation loss converges."""
        trainers = []
        validators = []
        for train_data, validation_data in splits:
            trainer = self._create_trainer(train_data, alpha)
            trainers.append(trainer)
            validators.append(build_validator(trainer.model, validation_data, self._compute_validation_loss))
        losses: list[float] = []
        with np.errstate(all="ignore"):
            while len(losses) < self.max_iter and not self._has_converged(losses):
                for trainer in trainers:
                    trainer.run_epoch()
                losses.append(sum(validate() for validate in validators) / len(validators))
        return _AlphaTrial(alpha, losses, self._has_converged(losses))

    def _has_converged(self, losses: list[float]) -> bool:
        if len(losses) <= self.n_iter_no_change:
            return False
        best_loss = min(losses)
        total_improvement = losses[0] - best_loss
        window = int(self.n_iter_no_change)
        # A loss that has hardly changed in either direction may be on the initial plateau of a saturating activation.
        if max(total_improvement, losses[-1] - best_loss) < PLATEAU_TOLERANCE * abs(best_loss):
            window *= PLATEAU_WINDOW_FACTOR
        if len(losses) <= window:
            return False
        recent_improvement = min(losses[:-window]) - best_loss
        return recent_improvement <= self.tol + MIN_RELATIVE_IMPROVEMENT * min(abs(best_loss), total_improvement)

    def _create_trainer(self, data: TrainingData, alpha: float) -> MiniBatchTrainer:
        settings = copy.copy(self)
        settings.alpha = alpha
        rng, _ = self._create_rng_and_split_seed()
        model = self._create_model(data.X.dtype, rng, early_stopping=True)
        return MiniBatchTrainer(model, data, settings, rng)

    def _compute_validation_loss(self, logits: FloatArray, data: TrainingData) -> float:
        """Return the mean loss. Unlike accuracy, it changes in every epoch, even on a few rows."""
        terms = self._output_loss.compute_terms(logits, data.targets)
        loss = float(np.average(terms.sum(axis=1), weights=data.sample_weight))
        return loss if math.isfinite(loss) else math.inf


class AutoTunedClassifier(AutoTuningMixin, MLPClassifier):
    """An `MLPClassifier` that selects its L2 penalty and epoch count."""


class AutoTunedRegressor(AutoTuningMixin, MLPRegressor):
    """An `MLPRegressor` that scales its target, and selects its L2 penalty and epoch count."""

    def fit(
        self,
        X: MatrixLike,
        y: MatrixLike,
        sample_weight: ArrayLike | None = None,
        held_out: NDArray[np.bool_] | None = None,
    ) -> Self:
        """Train on a scaled target, then rescale the last layer so that it predicts in the units of `y`."""
        targets = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        if self.loss == "poisson":
            center = 0.0
            scale = np.abs(targets).mean(axis=0)
        else:
            center = targets.mean(axis=0)
            scale = targets.std(axis=0)
        scale = np.where(scale > 0, scale, 1.0)
        super().fit(X, (targets - center) / scale, sample_weight, held_out)
        if self.loss == "poisson":
            self.intercepts_[-1] += np.log(scale)
        else:
            self.coefs_[-1] *= scale
            self.intercepts_[-1] = self.intercepts_[-1] * scale + center
        return self
