"""Adam and SGD with momentum. Each updates the parameters in one fused pass."""

import math
from itertools import accumulate
from typing import TypedDict

import numpy as np

from nonlin.array_types import FloatArray, Operand
from nonlin.backends.cpu.task_lists import BoundJob
from nonlin.sklearn import kernels
from nonlin.sklearn.backpropagation import TrainableNetwork
from nonlin.sklearn.validation import SolverSettings


class OptimizerState(TypedDict):
    """Stored in pickles, so the keys must not change."""

    steps: int
    moments: FloatArray  # one row per moment, in the layout of `Network.flatten`


class Optimizer:
    """Builds the tasks that update `model` from its gradient, and resumes from `saved_state` if there is one."""

    def __init__(self, model: TrainableNetwork, settings: SolverSettings, saved_state: OptimizerState | None) -> None:
        self._betas: tuple[float, float] | None = None
        if settings.solver == "adam":
            self._betas = (settings.beta_1, settings.beta_2)
            self._program = kernels.build_adam_program()
            self._constants = [float(1 - settings.beta_1), float(1 - settings.beta_2), float(settings.epsilon)]
            moment_count = 2
        else:
            self._program = kernels.build_sgd_program(bool(settings.nesterovs_momentum))
            self._constants = [float(settings.momentum)]
            moment_count = 1

        dtype = model.parameters.dtype
        self._step_count = 0
        self._moments = np.zeros((moment_count, model.parameters.size), dtype)
        # The shapes differ if the solver was changed after the state was saved.
        if saved_state and saved_state["moments"].shape == self._moments.shape:
            self._step_count = saved_state["steps"]
            self._moments[:] = saved_state["moments"]

        # Tasks hold the addresses of these 0-d arrays, so their values can change between steps.
        self._learning_rate = np.zeros(())
        self._decay = np.zeros(())

        coefs = model.network.coefs
        self._vectors = (model.parameters, *self._moments, model.gradient)
        self._coef_shapes = [coef.shape for coef in coefs]
        self._element_offsets = [0, *accumulate(coef.size for coef in coefs)]
        self._row_offsets = [0, *accumulate(len(coef) for coef in coefs)]
        self._squared_row_norms = np.zeros((self._row_offsets[-1], 1), dtype)

    @property
    def state(self) -> OptimizerState:
        return {"steps": self._step_count, "moments": self._moments}

    def build_coef_update(self, layer_index: int, rows: slice) -> BoundJob:
        """Return the task that updates `rows` of one layer's coefficients."""
        layer_elements = slice(self._element_offsets[layer_index], self._element_offsets[layer_index + 1])
        layer_rows = slice(self._row_offsets[layer_index], self._row_offsets[layer_index + 1])
        shape = self._coef_shapes[layer_index]
        views = [vector[layer_elements].reshape(shape)[rows] for vector in self._vectors]
        return self._bind_program(views, self._decay, self._squared_row_norms[layer_rows][rows])

    def build_unpenalized_update(self) -> BoundJob:
        """Return the task that updates the intercepts and the activations' learned parameters."""
        views = [vector[None, self._element_offsets[-1] :] for vector in self._vectors]
        unused_norm = np.zeros((1, 1), self._moments.dtype)
        return self._bind_program(views, np.zeros(()), unused_norm)

    def start_step(self, learning_rate: float, decay: float) -> None:
        """Configure the next update, which minimizes the loss plus `decay / 2 * sum(coef ** 2)`."""
        self._step_count += 1
        if self._betas:
            beta_1, beta_2 = self._betas
            learning_rate *= math.sqrt(1 - beta_2**self._step_count) / (1 - beta_1**self._step_count)
        self._learning_rate[()] = learning_rate
        self._decay[()] = decay

    def compute_penalty(self) -> float:
        """Return the L2 penalty of the coefficients before the last update."""
        return float(self._decay) / 2 * float(np.add.reduce(self._squared_row_norms, None))

    def _bind_program(self, views: list[FloatArray], decay: FloatArray, squared_row_norms: FloatArray) -> BoundJob:
        *weights_and_moments, gradient = views
        inputs: list[Operand] = [*weights_and_moments, gradient, *self._constants, decay, self._learning_rate]
        return self._program(*inputs, *weights_and_moments, squared_row_norms)
