"""The base tracer. It intercepts every operation of a forward pass, so it sees functional calls as well as modules."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nonlin.core.activation import Activation
from nonlin.diagnostics.call_stack import find_innermost_caller
from nonlin.diagnostics.measurements import ActivationCall
from nonlin.diagnostics.torch import operations
from nonlin.diagnostics.torch.dataflow import AffineCall, Provenance, WeakTensorMap, collect_tensors, merge_provenances
from nonlin.diagnostics.torch.outputs import SourceActivation

_ACTIVATION_KINDS = frozenset({"elementwise", "gated", "rowwise"})


class TracedOperation(NamedTuple):
    """An intercepted call of a PyTorch function or of a nonlin activation, which has not run yet."""

    function: Callable[..., Any]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    name: str
    kind: str | None
    operands: list[Tensor]  # all tensors among the arguments
    provenances: list[Provenance]  # those of the operands that depend on the model's input

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_with_input(self, new_input: Tensor) -> Tensor:
        """Run the call with `new_input` in place of its first operand."""
        x = self.operands[0]
        args = [new_input if value is x else value for value in self.args]
        kwargs = {name: new_input if value is x else value for name, value in self.kwargs.items()}
        return self.function(*args, **kwargs)

    def get_written_tensors(self, result: object) -> list[Tensor]:
        """Return the tensors that the call has computed. `x[index] = value` returns None, but writes to `x`."""
        return collect_tensors(self.operands[0] if self.name == "setitem" else result)

    @property
    def is_torch_function(self) -> bool:
        return not isinstance(self.function, Activation)


def reject_torchscript(modules: Iterable[nn.Module]) -> None:
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        raise TypeError("model contains a TorchScript module, which cannot be traced: pass the original nn.Module")


class Tracer(TorchFunctionMode):
    """Records the dataflow of a model without changing its results. A subclass measures the activation calls."""

    def __init__(self, model: nn.Module, inputs: object) -> None:
        super().__init__()
        self.provenances = WeakTensorMap(Provenance())  # It contains the tensors that depend on `inputs`.
        for tensor in collect_tensors(inputs):
            self.provenances[tensor] = Provenance()
        self.is_in_model = True  # False while the loss is computed
        self.calls: list[ActivationCall] = []
        self.stacked_affine_calls: list[tuple[AffineCall, AffineCall]] = []  # pairs with no nonlinearity between them
        self.has_hidden_nonlinearity = False  # whether any nonlinear operation is between two layers with weights
        self._module_paths = {id(module): path for path, module in model.named_modules(prefix="model")}
        self._call_name_counts: Counter[str] = Counter()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        operands = collect_tensors((*args, *kwargs.values()))
        provenances = [self.provenances[tensor] for tensor in operands if tensor in self.provenances]
        name, kind = operations.classify_function(func, len(operands))
        return self._trace_operation(TracedOperation(func, args, kwargs, name, kind, operands, provenances))

    def _trace_operation(self, operation: TracedOperation) -> object:
        """Run `operation`, record it, and return its result."""
        if not operation.provenances:
            return operation.run()
        if self.is_in_model and operation.kind in _ACTIVATION_KINDS and self._is_measurable(operation.operands[0]):
            return self._trace_activation(operation)
        result = operation.run()
        self._propagate_provenance(operation, result)
        return result

    def _trace_activation(self, operation: TracedOperation) -> Tensor:
        """Run an activation call, measure it, and return its result."""
        raise NotImplementedError

    def _is_measurable(self, x: Tensor) -> bool:
        return x in self.provenances and x.is_floating_point() and x.numel() > 0

    def _record_call(self, operation: TracedOperation) -> ActivationCall:
        x = operation.operands[0]
        unit_count = x.shape[operation.provenances[0].get_unit_axis(x)] if x.ndim else 1
        call_name = self._make_call_name(operation.name)
        call = ActivationCall(call_name, operation.name, unit_count, x.numel(), math.nan, is_hidden=False)
        self.calls.append(call)
        return call

    def _make_call_name(self, function_name: str) -> str:
        """Return a unique name for the current call: a leaf module's path, or `path:function_name` in a parent."""
        module = find_innermost_caller(self._module_paths)
        path = self._module_paths.get(id(module), "model")
        is_leaf_module = isinstance(module, nn.Module) and next(module.children(), None) is None
        name = path if is_leaf_module else f"{path}:{function_name}"
        self._call_name_counts[name] += 1
        count = self._call_name_counts[name]
        return name if count == 1 else f"{name} #{count}"

    def _propagate_activation_provenance(self, operation: TracedOperation, y: Tensor) -> None:
        """Set the provenance of `y`, the result of the most recently recorded activation call."""
        index = len(self.calls) - 1
        call = self.calls[index]
        is_linear = operation.kind == "elementwise" and call.curve is not None and call.curve.is_linear
        if is_linear:
            provenance = operation.provenances[0]
        else:
            provenance = merge_provenances(operation.provenances)
            provenance = provenance._replace(depth=index + 1, source_activation=SourceActivation(index, call))
        self.provenances[y] = provenance.with_activation(index) if provenance.depends_on_weights else provenance

    def _propagate_provenance(self, operation: TracedOperation, result: object) -> None:
        """Set the provenance of the result of an operation that is not measured as an activation."""
        if outputs := operation.get_written_tensors(result):
            provenance = self._infer_provenance(operation, outputs[0])
            for tensor in outputs:
                self.provenances[tensor] = provenance

    def _infer_provenance(self, operation: TracedOperation, output: Tensor) -> Provenance:
        first_provenance = operation.provenances[0]
        has_single_input = len(operation.provenances) == 1 or operation.name in operations.CASTS
        if has_single_input and operation.name in operations.REARRANGEMENTS:
            return first_provenance
        if has_single_input and operation.name in operations.LINEAR_OPERATIONS:
            return first_provenance._replace(source_activation=None)

        merged = merge_provenances(operation.provenances)
        if operation.name == "add":
            self._mark_residual_branch(operation, merged.depth)
        elif operation.name == "mul":
            self._mark_gating_branch(operation)
        weight = self._find_weight(operation)
        if weight is None or not self.is_in_model:
            return merged

        # The operation is a layer with weights, so the activations before it are hidden ones.
        for index in merged.activation_indices:
            self.calls[index].is_hidden = True
        is_affine = has_single_input and operation.name in operations.PRODUCTS
        if merged.depends_on_weights and (first_provenance.affine_call is None or not is_affine):
            self.has_hidden_nonlinearity = True
        if not is_affine:
            return Provenance(depends_on_weights=True, depth=merged.depth)
        return self._record_affine_call(operation, weight, output, merged)

    def _find_weight(self, operation: TracedOperation) -> Tensor | None:
        """Return the first operand that is a weight matrix or a convolution kernel, or None."""
        for tensor in operation.operands:
            if tensor not in self.provenances and tensor.ndim > 1:
                if tensor.requires_grad or isinstance(tensor, nn.Parameter):
                    return tensor
        return None

    def _mark_residual_branch(self, addition: TracedOperation, output_depth: int) -> None:
        """Mark the activation calls that the shallowest operand of `addition` skips."""
        depths = [provenance.depth for provenance in addition.provenances if provenance.depends_on_weights]
        if depths:
            for call in self.calls[min(depths) : output_depth]:
                call.in_residual_branch = True

    def _mark_gating_branch(self, product: TracedOperation) -> None:
        """Mark the activation calls that compute the smaller, broadcast factor, as in squeeze-and-excitation."""
        if len(product.provenances) != 2 or product.operands[0].shape == product.operands[1].shape:
            return
        if product.operands[0].numel() < product.operands[1].numel():
            gate, trunk = product.provenances
        else:
            trunk, gate = product.provenances
        if trunk.depends_on_weights:
            for call in self.calls[trunk.depth : gate.depth]:
                call.is_gate = True

    def _record_affine_call(
        self, operation: TracedOperation, weight: Tensor, output: Tensor, input_provenance: Provenance
    ) -> Provenance:
        """Record a dense or convolutional layer, and return the provenance of its output."""
        x = next(tensor for tensor in operation.operands if tensor in self.provenances)
        is_convolution = operation.name in operations.CONVOLUTIONS
        unit_axis = 1 if is_convolution else -1
        input_width = x.shape[unit_axis]
        output_width = output.shape[unit_axis]
        is_grouped = is_convolution and weight.shape[:2].numel() != input_width * output_width
        is_projection = is_convolution and input_provenance.is_grouped and weight.shape[2:].numel() == 1

        call_name = self._make_call_name(operation.name)
        affine_call = AffineCall(call_name, input_width, output_width, is_grouped, is_projection)
        if previous_call := operation.provenances[0].affine_call:
            self.stacked_affine_calls.append((previous_call, affine_call))
        return Provenance(
            depends_on_weights=True,
            depth=input_provenance.depth,
            channel_count=output_width if is_convolution else None,
            is_grouped=is_grouped,
            affine_call=affine_call,
        )
