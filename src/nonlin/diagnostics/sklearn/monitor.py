"""Measuring one of nonlin's MLPs during training, by reading the buffers that each step has already filled."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from sklearn.base import BaseEstimator

from nonlin.diagnostics.call_stack import find_innermost_caller
from nonlin.diagnostics.measurements import ActivationCurve, Measurements, compute_norm
from nonlin.diagnostics.sklearn.diagnosis import MAX_ROWS, build_hidden_call, compute_rms, probe_curve
from nonlin.diagnostics.sklearn.meta_estimators import find_final_estimator
from nonlin.diagnostics.training_history import TrainingHistory
from nonlin.sklearn.backpropagation import STEP_CALLBACKS, Batch, StepCallback, TrainableNetwork
from nonlin.sklearn.base import BaseMLP


@contextmanager
def monitor_estimator(model: BaseEstimator, history: TrainingHistory) -> Iterator[None]:
    """Record `model`'s training in `history`. Nothing is stored on `model`, so it can still be cloned and pickled."""
    estimator = find_final_estimator(model)
    if not isinstance(estimator, BaseMLP):
        library = type(estimator).__module__.partition(".")[0]
        raise TypeError(
            "model must be an MLP from nonlin.sklearn, or a Pipeline or target transformer around one, "
            f"not {library}'s {type(estimator).__name__}"
        )
    recorder = _StepRecorder(history)

    def create_callback() -> StepCallback | None:
        is_training_model = find_innermost_caller({id(model)}) is model
        return recorder.record_step if is_training_model else None

    STEP_CALLBACKS.append(create_callback)
    try:
        yield
    finally:
        STEP_CALLBACKS.remove(create_callback)


class _StepRecorder:
    def __init__(self, history: TrainingHistory) -> None:
        self._history = history
        self._model: TrainableNetwork | None = None
        self._curves: list[ActivationCurve] = []
        self._input_rms = 1.0

    def record_step(self, batch: Batch) -> None:
        if self._history.count_step():
            with np.errstate(all="ignore"):
                if batch.model is not self._model:
                    self._start_fit(batch)
                self._history.add(self._measure_batch(batch))

    def _start_fit(self, batch: Batch) -> None:
        """Measure what is constant within one fit. The next fit may have other activations and data."""
        activations = batch.model.network.activations
        curves_by_activation = {activation: probe_curve(activation) for activation in dict.fromkeys(activations)}
        self._model = batch.model
        self._curves = [curves_by_activation[activation] for activation in activations]
        self._input_rms = compute_rms(batch.data.X[batch.indices[:MAX_ROWS]])

    def _measure_batch(self, batch: Batch) -> Measurements:
        network = batch.model.network
        rows = slice(None, None, math.ceil(batch.size / MAX_ROWS))  # An L-BFGS batch contains all rows.
        measurements = Measurements(batch.size, self._input_rms, expects_gradient=bool(batch.layers[-1].delta.any()))
        for index, (activation, curve) in enumerate(zip(network.activations, self._curves, strict=True)):
            layer = batch.layers[index]
            pre_activations = layer.product[rows] + network.intercepts[index]
            call = build_hidden_call(index, activation, outputs=batch.layers[index + 1].inputs[rows])
            call.measure(curve, pre_activations, activation.derivative(pre_activations))
            call.gradient_norm = compute_norm(layer.delta[rows])
            measurements.calls.append(call)
        return measurements
