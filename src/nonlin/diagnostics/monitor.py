"""`watch`: the training step at which units began to die or saturate."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Self

from nonlin import optional_imports
from nonlin.diagnostics.diagnosis import is_torch_module
from nonlin.diagnostics.history_plot import plot_history
from nonlin.diagnostics.report import Finding
from nonlin.diagnostics.training_history import TrainingHistory

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

METRICS = ("dead", "saturated", "mean", "gradient_rms")  # fields of `Layer`


def watch(model: object, every: int = 50) -> Watch:
    """Return a context manager that measures each activation while `model` trains. Training results do not change.

    Args:
        model: a `torch.nn.Module`, or one of nonlin's MLPs, optionally wrapped in pipelines and target transformers.
        every: the number of steps between measurements. A step is one forward pass in training.
    """
    if isinstance(every, bool) or not isinstance(every, Integral) or every < 1:
        raise ValueError(f"every must be an integer >= 1, got {every!r}")
    history = TrainingHistory(int(every))
    if is_torch_module(model):
        from nonlin.diagnostics.torch.monitor import monitor_module

        return Watch(history, partial(monitor_module, model, history))
    if hasattr(model, "fit"):
        from nonlin.diagnostics.sklearn.monitor import monitor_estimator

        return Watch(history, partial(monitor_estimator, model, history))
    raise TypeError(f"model must be one of nonlin's MLPs or a torch.nn.Module, not {type(model).__name__}")


class Watch:
    """The measurements so far. They can be read at any time, and entering the context again resumes the step count."""

    def __init__(self, history: TrainingHistory, create_monitor: Callable[[], AbstractContextManager[None]]) -> None:
        self._history = history
        self._create_monitor = create_monitor
        self._exit_stack = ExitStack()
        self._is_running = False

    def __enter__(self) -> Self:
        if self._is_running:
            raise RuntimeError("this watch is already running")
        self._exit_stack.enter_context(self._create_monitor())
        self._is_running = True
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._is_running = False
        self._exit_stack.close()
        if exception_type is None and self._history.step_count == 0:
            warnings.warn(
                "watch saw no training step. Fit the estimator itself, not a copy; or call the module itself, not its "
                "forward method or a compiled version, in train() mode and with gradients enabled.",
                stacklevel=2,
            )

    @property
    def history(self) -> DataFrame:
        """One row per measured step and layer, with the columns step, layer, dead, saturated, mean and gradient_rms."""
        rows = [
            (step, layer.name, *(getattr(layer, metric) for metric in METRICS))
            for step, layer in self._history.list_layer_records()
        ]
        frame = optional_imports.require_module("pandas").DataFrame(rows, columns=["step", "layer", *METRICS])
        return frame.astype({"step": int} | dict.fromkeys(METRICS, float))

    @property
    def findings(self) -> list[Finding]:
        """The findings that persist at the last measurement, each with the `step` at which it began."""
        return self._history.build_report().findings

    def plot(self) -> Figure:
        """Plot each metric against the step, with one line per layer and a marker where each finding began."""
        return plot_history(self._history.list_layer_records(), self.findings)

    def __repr__(self) -> str:
        return repr(self._history.build_report())

    def _repr_html_(self) -> str:
        return self._history.build_report()._repr_html_()
