"""`watch` for a `torch.nn.Module`. The pass is the caller's, so all measurements use copies and gradient hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nonlin.array_types import FloatArray
from nonlin.diagnostics.measurements import ActivationCall, ActivationCurve, Measurements, compute_norm
from nonlin.diagnostics.torch import probing
from nonlin.diagnostics.torch.dataflow import collect_tensors
from nonlin.diagnostics.torch.tracer import TracedOperation, Tracer, reject_torchscript
from nonlin.diagnostics.training_history import TrainingHistory
from nonlin.interop.torch import private_api
from nonlin.interop.torch.dispatch_state import get_autocast_dtype

MAX_MEASURED_ELEMENTS = 2**20  # per activation call, whose derivatives stay in memory until the backward pass
MIN_MEASURED_ROWS = 8


@contextmanager
def monitor_module(model: nn.Module, history: TrainingHistory) -> Iterator[None]:
    """Record the training steps of `model` in `history`.

    The calls are intercepted through the override that `Module.compile` uses. Unlike a hook, it is omitted from copies
    and pickles of the model.
    """
    _validate_model(model)
    previous_override = private_api.get_call_override(model)
    interceptor = _CallInterceptor(model, previous_override or private_api.get_default_call(model), history)
    private_api.set_call_override(model, interceptor)
    try:
        yield
    finally:
        interceptor.stop()
        if private_api.get_call_override(model) is interceptor:
            private_api.set_call_override(model, previous_override)


def _validate_model(model: nn.Module) -> None:
    modules = list(model.modules())
    reject_torchscript(modules)
    if any(map(_is_compiled, modules)):
        raise TypeError("model contains a compiled module, which cannot be traced: watch the uncompiled model")
    for module in modules:
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            raise TypeError(
                f"nn.DataParallel with device_ids={module.device_ids} runs replicas of the model, which cannot be "
                "traced: watch it on one device"
            )


def _is_compiled(module: nn.Module) -> bool:
    call_override = private_api.get_call_override(module)
    return private_api.is_compiled_wrapper(module) or not isinstance(call_override, _CallInterceptor | None)


class _CallInterceptor:
    """Calls the model, and traces the training steps that `history` selects for measurement."""

    def __init__(self, model: nn.Module, call_model: Callable[..., object], history: TrainingHistory) -> None:
        self.model = model
        self.call_model = call_model
        self.history = history
        self.curve_cache: dict[tuple[str, str], ActivationCurve] = {}
        self.hook_handles: list[RemovableHandle] = []
        # The scale of the inputs affects only the wording of the advice, so only the first batch is measured.
        self.input_measurements: Measurements | None = None
        self.is_active = True

    def __call__(self, *args: object, **kwargs: object) -> object:
        # Under a compiler or torch.func, tensors have no values to read.
        is_training_step = self.is_active and self.model.training and torch.is_grad_enabled()
        if is_training_step and not torch.compiler.is_dynamo_compiling():
            should_measure = self.history.count_step()
            if should_measure and private_api.is_plain_eager_mode():
                return self._measure_step(args, kwargs)
        return self.call_model(*args, **kwargs)

    def stop(self) -> None:
        self.is_active = False
        self._remove_hooks()

    def _measure_step(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        self._remove_hooks()
        if self.input_measurements is None:
            self.input_measurements = _measure_inputs((args, kwargs))
        with _MonitoringTracer(self, (args, kwargs)) as tracer:
            output = self.call_model(*args, **kwargs)

        inputs = self.input_measurements
        measurements = Measurements(inputs.row_count, inputs.input_rms, tracer.calls, in_float16=tracer.uses_float16)
        self.history.add(measurements)
        hook = partial(_on_backward_start, measurements, tracer.differentiable_calls)
        for tensor in collect_tensors(output):
            if tensor.grad_fn is not None:
                self.hook_handles.append(tensor.register_hook(hook))
        return output

    def _remove_hooks(self) -> None:
        while self.hook_handles:
            self.hook_handles.pop().remove()


class _MonitoringTracer(Tracer):
    """Measures the activation calls of one training step, without changing its autograd graph."""

    def __init__(self, interceptor: _CallInterceptor, inputs: object) -> None:
        super().__init__(interceptor.model, inputs)
        self.interceptor = interceptor
        self.differentiable_calls: list[ActivationCall] = []
        self.uses_float16 = False

    def _trace_activation(self, operation: TracedOperation) -> Tensor:
        x = operation.operands[0]
        if operation.kind == "rowwise" or not x.ndim or x.is_nested or x.layout != torch.strided:
            y = operation.run()
            self._propagate_provenance(operation, y)
            return y

        # A parameter with one value per row would not broadcast against a subset of the rows.
        parameters = operation.operands[2:] if operation.kind == "gated" else operation.operands[1:]
        has_per_row_parameter = any(parameter.ndim == x.ndim and len(parameter) > 1 for parameter in parameters)
        row_stride = 1 if has_per_row_parameter else _choose_row_stride(x)
        sampled_input = _select_rows(x.detach(), row_stride).clone()  # The call may run in place.
        y = operation.run()
        if y.shape != x.shape:
            self._propagate_provenance(operation, y)
            return y

        call = self._record_call(operation)
        if x.dtype is torch.float16 or get_autocast_dtype(x.device.type, x.dtype) is torch.float16:
            self.uses_float16 = True
        with private_api.disable_torch_function(), np.errstate(all="ignore"):  # Another watch must not trace this.
            call.mean = probing.compute_mean(y)
            derivatives = self._measure_call(operation, call, sampled_input, row_stride)
        self._propagate_activation_provenance(operation, y)
        if y.requires_grad:
            self.differentiable_calls.append(call)
            hook = partial(_record_gradient_norm, call, derivatives, row_stride)
            self.interceptor.hook_handles.append(y.register_hook(hook))
        return y

    def _measure_call(
        self, operation: TracedOperation, call: ActivationCall, sampled_input: Tensor, row_stride: int
    ) -> FloatArray:
        """Fill in `call`, and return the derivatives of its output with respect to `sampled_input`."""
        z = probing.add_bias(operation, sampled_input)
        derivatives = probing.measure_call(call, operation, self._get_curve(operation, call, z), z)
        if operation.kind != "gated":
            return derivatives
        up = operation.kwargs["up"] if "up" in operation.kwargs else operation.args[1]
        sampled_up = _select_rows(torch.as_tensor(up).expand_as(operation.operands[0]), row_stride)
        return derivatives * probing.to_numpy(sampled_up)

    def _get_curve(self, operation: TracedOperation, call: ActivationCall, z: Tensor) -> ActivationCurve:
        """Return the call's curve, which is cached because probing costs more than all other measurements."""
        if len(operation.operands) == 1 and operation.is_torch_function:  # Calls with equal arguments share a curve.
            arguments = [value for value in (*operation.args, *operation.kwargs.items()) if not collect_tensors(value)]
            cache_key = operation.name, repr(arguments)
        else:
            cache_key = operation.name, call.name
        curve_cache = self.interceptor.curve_cache
        if cache_key not in curve_cache:
            curve_cache[cache_key] = probing.probe_curve(operation, z)
        return curve_cache[cache_key]


def _on_backward_start(measurements: Measurements, calls: list[ActivationCall], gradient: Tensor | None) -> None:
    """Change unknown gradient norms to 0, which remains the norm of each call that the backward pass does not reach."""
    measurements.expects_gradient = gradient is not None and private_api.is_plain_eager_mode() and bool(gradient.any())
    for call in calls:
        if call.gradient_norm is None:
            call.gradient_norm = 0.0


def _record_gradient_norm(
    call: ActivationCall, derivatives: FloatArray, row_stride: int, output_gradient: Tensor | None
) -> None:
    """Set the gradient norm at the call's input by the chain rule, extrapolated from the sampled rows to all rows."""
    if output_gradient is not None and private_api.is_plain_eager_mode():
        with np.errstate(all="ignore"):
            sample_norm = compute_norm(probing.to_numpy(_select_rows(output_gradient, row_stride)) * derivatives)
        call.gradient_norm = sample_norm * (call.size / derivatives.size) ** 0.5


def _choose_row_stride(x: Tensor) -> int:
    """Return the step between measured rows that limits the sample to about `MAX_MEASURED_ELEMENTS`."""
    if x.numel() <= MAX_MEASURED_ELEMENTS:
        return 1
    measured_row_count = max(MIN_MEASURED_ROWS, MAX_MEASURED_ELEMENTS * len(x) // x.numel())
    return (len(x) + measured_row_count - 1) // measured_row_count


def _select_rows(x: Tensor, row_stride: int) -> Tensor:
    return x if row_stride == 1 else x[::row_stride]


def _measure_inputs(inputs: object) -> Measurements:
    """Return the row count and the RMS of the first input tensor. The RMS is 1 unless it is a dense float tensor."""
    tensors = (tensor for tensor in collect_tensors(inputs) if tensor.ndim and not tensor.is_nested)
    first = next(tensors, torch.empty(0))
    if not (first.is_floating_point() and first.numel() and first.layout == torch.strided):
        return Measurements(len(first), 1.0)
    values = probing.to_numpy(_select_rows(first, _choose_row_stride(first)))
    return Measurements(len(first), compute_norm(values) / values.size**0.5)
