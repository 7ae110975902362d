"""The solvers: mini-batch training with its stopping rules, and full-batch L-BFGS."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypedDict

import numpy as np
from rich.progress import Progress, TextColumn
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning

from nonlin.array_types import FloatArray
from nonlin.sklearn.backpropagation import Batch, TrainableNetwork
from nonlin.sklearn.data import TrainingData
from nonlin.sklearn.divergence import DivergenceError, build_divergence_error
from nonlin.sklearn.optimizers import Optimizer, OptimizerState
from nonlin.sklearn.validation import SolverSettings

AUTO_BATCH_SIZE = 200  # the value of batch_size="auto", as in scikit-learn
MIN_ADAPTIVE_LEARNING_RATE = 1e-6  # The adaptive schedule stops training at this rate.
ADAPTIVE_RATE_DIVISOR = 5
MAX_LOSS_GROWTH = 1e6  # relative to the first batch's loss


class TrainerState(TypedDict, total=False):
    """What `partial_fit` resumes from. Stored in pickles, so the keys must not change."""

    best: float  # the best validation score, or the best negated loss if there is no validation set
    stalled: int  # the number of consecutive epochs without improvement
    slowdown: float  # the adaptive schedule's divisor of the learning rate
    optimiser: OptimizerState


class MiniBatchTrainer:
    """Trains `model` in place with Adam or SGD. `validate` returns its validation score, for early stopping."""

    def __init__(
        self,
        model: TrainableNetwork,
        data: TrainingData,
        settings: SolverSettings,
        rng: np.random.Generator,
        examples_seen: int = 0,
        saved_state: TrainerState | None = None,
        validate: Callable[[], float] | None = None,
    ) -> None:
        self.model = model
        self.data = data
        self.settings = settings
        self.rng = rng
        self.examples_seen = examples_seen
        self.validate = validate
        self.losses: list[float] = []
        self.validation_scores: list[float] = []
        self.state: TrainerState = {"best": -math.inf, "stalled": 0, "slowdown": 1.0}
        self.state.update(saved_state or {})
        self._initial_loss: float | None = None
        self._optimizer = Optimizer(model, settings, self.state.get("optimiser"))

        requested_size = AUTO_BATCH_SIZE if settings.batch_size == "auto" else int(settings.batch_size)
        self._batch_size = min(requested_size, data.row_count)
        remainder = data.row_count % self._batch_size
        self._batches_by_size = {
            size: Batch(model, data, size, float(settings.dropout), self._optimizer)
            for size in (self._batch_size, remainder)
            if size > 0
        }

    def train(self, max_epochs: int) -> bool:
        """Train until convergence or until `max_epochs` epochs have run in total, and return whether it converged.

        With a validation set, the model ends with the parameters of its best epoch.
        """
        best_parameters = None
        converged = False
        try:
            with _show_progress(self.settings.verbose, max_epochs) as report_progress, np.errstate(all="ignore"):
                while len(self.losses) < max_epochs and not converged:
                    loss = self.run_epoch()
                    if self.validate:
                        score = self.validate()
                        self.validation_scores.append(score)
                        if score > self.state["best"]:
                            best_parameters = self.model.parameters.copy()
                        report_progress(loss, score)
                    else:
                        score = -loss
                        report_progress(loss)
                    converged = self._update_convergence(score)
        finally:
            self.state["optimiser"] = self._optimizer.state
            if best_parameters is not None:
                self.model.parameters[:] = best_parameters
        self._check_loss_growth()
        return converged

    def run_epoch(self) -> float:
        """Take one step per batch, append the epoch's mean loss to `losses`, and return it."""
        row_count = self.data.row_count
        order = self.rng.permutation(row_count) if self.settings.shuffle else np.arange(row_count)
        learning_rate = self._compute_learning_rate()
        alpha = float(self.settings.alpha)
        epoch = len(self.losses) + 1
        total_loss = 0.0
        for start in range(0, row_count, self._batch_size):
            indices = order[start : start + self._batch_size]
            batch = self._batches_by_size[len(indices)]
            batch.load(indices, self.rng)
            self._optimizer.start_step(learning_rate, alpha / batch.total_weight)
            loss = batch.run() * self.model.report_scale + self._optimizer.compute_penalty()
            if not math.isfinite(loss):
                raise self._build_divergence_error(f"the loss became {loss} in epoch {epoch}")
            if self._initial_loss is None:
                self._initial_loss = loss
            total_loss += loss * len(indices)
        if not np.isfinite(self.model.parameters).all():
            raise self._build_divergence_error(f"the weights overflowed in epoch {epoch}")
        self.examples_seen += row_count
        self.losses.append(total_loss / row_count)
        return self.losses[-1]

    @property
    def _schedule(self) -> str:
        return self.settings.learning_rate if self.settings.solver == "sgd" else "constant"

    def _compute_learning_rate(self) -> float:
        initial_rate = float(self.settings.learning_rate_init)
        match self._schedule:
            case "invscaling":
                return initial_rate / (self.examples_seen + 1) ** float(self.settings.power_t)
            case "adaptive":
                return initial_rate / self.state["slowdown"]
            case _:
                return initial_rate

    def _update_convergence(self, score: float) -> bool:
        """Record an epoch's score (higher is better), advance the adaptive schedule, and return whether to stop."""
        state = self.state
        if score < state["best"] + self.settings.tol:
            state["stalled"] += 1
        else:
            state["stalled"] = 0
        state["best"] = max(state["best"], score)
        if state["stalled"] <= self.settings.n_iter_no_change:
            return False
        if self._schedule != "adaptive" or self._compute_learning_rate() <= MIN_ADAPTIVE_LEARNING_RATE:
            return True
        state["stalled"] = 0
        state["slowdown"] *= ADAPTIVE_RATE_DIVISOR
        return False

    def _check_loss_growth(self) -> None:
        final_epoch = int(np.argmax(self.validation_scores)) if self.validation_scores else -1
        final_loss = self.losses[final_epoch]
        if final_loss > MAX_LOSS_GROWTH * max(self._initial_loss or 0, 1):
            raise self._build_divergence_error(f"the loss rose from {self._initial_loss:.3g} to {final_loss:.3g}")

    def _build_divergence_error(self, symptom: str) -> DivergenceError:
        return build_divergence_error(symptom, self.model, self.data, self.settings)


def run_lbfgs(model: TrainableNetwork, data: TrainingData, settings: SolverSettings) -> tuple[float, int]:
    """Minimize the loss on all rows, and return the final loss and the iteration count."""
    batch = Batch(model, data, data.row_count)
    batch.load(np.arange(batch.size))
    decay = settings.alpha / batch.total_weight
    penalized = slice(model.coef_count)

    def compute_loss(parameters: FloatArray, scale: float) -> float:
        model.parameters[:] = parameters
        return batch.run() * scale + decay / 2 * float(np.square(parameters[penalized]).sum())

    def compute_loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        loss = compute_loss(parameters, scale=1.0)
        gradient = model.gradient.astype(np.float64)
        gradient[penalized] += decay * parameters[penalized]
        return loss, gradient

    with _show_progress(settings.verbose, settings.max_iter) as report_progress, np.errstate(all="ignore"):
        result = minimize(
            compute_loss_and_gradient,
            model.parameters.astype(np.float64),
            method="L-BFGS-B",
            jac=True,
            callback=lambda intermediate_result: report_progress(intermediate_result.fun),
            options={"maxiter": settings.max_iter, "maxfun": settings.max_fun, "gtol": settings.tol},
        )
        loss = compute_loss(result.x, model.report_scale)
    if not math.isfinite(loss):
        raise build_divergence_error(f"the loss became {loss}", model, data, settings)
    if not result.success:
        message = f"lbfgs stopped before converging ({result.message}): raise max_iter or max_fun, or scale the data"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return loss, min(result.nit, settings.max_iter)


class _ProgressCallback(Protocol):
    def __call__(self, loss: float, validation_score: float | None = None) -> None: ...


@contextmanager
def _show_progress(verbose: bool, max_iter: int) -> Iterator[_ProgressCallback]:
    """Yield a callback for the end of each iteration, which advances a progress bar if `verbose` is set."""
    if not verbose:
        yield lambda loss, validation_score=None: None
        return
    with Progress(*Progress.get_default_columns(), TextColumn("{task.completed} of {task.total}")) as progress:
        task = progress.add_task("training", total=max_iter)

        def report_progress(loss: float, validation_score: float | None = None) -> None:
            description = f"loss {loss:.5g}"
            if validation_score is not None:
                description += f", validation {validation_score:.4f}"
            progress.update(task, advance=1, description=description)

        yield report_progress
