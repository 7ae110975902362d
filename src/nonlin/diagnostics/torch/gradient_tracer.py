"""The tracer of `diagnose`. It owns its pass, so it may modify the autograd graph to read each call's gradient."""

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from nonlin.diagnostics.measurements import ActivationCall
from nonlin.diagnostics.report import Finding
from nonlin.diagnostics.torch import operations, outputs, probing
from nonlin.diagnostics.torch.dataflow import merge_provenances
from nonlin.diagnostics.torch.parameter_dependencies import ParameterDependencies
from nonlin.diagnostics.torch.tracer import TracedOperation, Tracer


class GradientTracer(Tracer):
    """Measures activation calls, and also records step functions, loss calls and findings about the output."""

    def __init__(self, model: nn.Module, inputs: object, batch_size: int) -> None:
        super().__init__(model, inputs)
        self.batch_size = batch_size
        self.dependencies = ParameterDependencies(model)
        self.gradient_edges: dict[int, GradientEdge] = {}  # the edge of each call's input, by the call's index
        self.step_indices: set[int] = set()  # the calls that count as activations only if they block the gradient
        self.loss_operations: list[TracedOperation] = []
        self.findings: list[Finding] = []

    def _trace_operation(self, operation: TracedOperation) -> object:
        is_measurable = bool(operation.provenances) and self._is_measurable(operation.operands[0])
        if is_measurable:
            self._check_input(operation)
        if operation.name in operations.SUBTRACTIONS and len(operation.operands) == 2:
            self._check_subtraction(operation.operands)

        result: object
        if is_measurable and self.is_in_model and operation.kind == "step" and operation.operands[0].requires_grad:
            result = self._trace_step_function(operation)
        else:
            result = super()._trace_operation(operation)

        is_softmax = operation.kind == "rowwise" and operation.name in operations.SOFTMAXES
        if is_measurable and is_softmax and isinstance(result, Tensor):
            self._check_softmax_axis(operation, result)
        self.dependencies.record_operation(operation, result)
        return result

    def _trace_activation(self, operation: TracedOperation) -> Tensor:
        # A private copy of the input receives only this call's gradient, even if this or a later call is in place.
        x = operation.operands[0]
        private_input = x.clone()
        if torch.is_grad_enabled():
            private_input.requires_grad_(True)
        writable_input = private_input.clone()
        y = operation.run_with_input(writable_input)
        if y is writable_input:  # The call is in place, so the caller expects the result in x.
            y = x.copy_(y)

        call = self._record_call_and_edge(operation, private_input, y)
        if operation.kind != "rowwise":
            z = probing.add_bias(operation, private_input)
            probing.measure_call(call, operation, probing.probe_curve(operation, z), z)
        self._propagate_activation_provenance(operation, y)
        return y

    def _trace_step_function(self, operation: TracedOperation) -> Tensor:
        # The derivative is 0, so detaching changes no gradient, but a blocked gradient then appears as None.
        y = operation.run().detach()
        index = len(self.calls)
        call = self._record_call_and_edge(operation, operation.operands[0], y)
        call.curve = probing.STEP_CURVE
        self.step_indices.add(index)
        self.provenances[y] = merge_provenances(operation.provenances).with_activation(index)
        return y

    def _record_call_and_edge(self, operation: TracedOperation, x: Tensor, y: Tensor) -> ActivationCall:
        if x.requires_grad:
            self.gradient_edges[len(self.calls)] = get_gradient_edge(x)
        call = self._record_call(operation)
        call.mean = probing.compute_mean(y)
        return call

    def _check_input(self, operation: TracedOperation) -> None:
        """Check the input of a row-wise function or of a loss, and record the call of a loss."""
        name = operation.name
        operands = operation.operands
        source = operation.provenances[0].source_activation
        if operation.kind == "rowwise" and name != "glu":
            self._add_finding(outputs.check_softmax_input(name, source))
        elif operation.kind == "loss":
            self._add_finding(outputs.check_loss_input(name, source, *operands[:2]))

        is_loss = operation.kind == "loss" or name in operations.BOUNDED_INPUT_LOSSES
        if is_loss and len(operands) > 1:
            self.loss_operations.append(operation)
            if name in operations.BROADCASTING_LOSSES:
                self._add_finding(outputs.check_target_shape(name, operands[0], operands[1]))

    def _check_subtraction(self, operands: list[Tensor]) -> None:
        """Check the shapes in a hand-written loss, which subtracts a target that depends on no weights."""
        target, prediction = sorted(operands, key=lambda tensor: self.provenances[tensor].depends_on_weights)
        if target in self.provenances:
            is_target = not self.provenances[target].depends_on_weights
        else:
            is_target = not self.is_in_model  # Inside the model, such a tensor is a constant or a parameter.
        if is_target and self.provenances[prediction].depends_on_weights and target.numel() == prediction.numel():
            self._add_finding(outputs.check_target_shape("the loss", prediction, target))

    def _check_softmax_axis(self, operation: TracedOperation, y: Tensor) -> None:
        """Attach a finding about the axis to `y`. A later layer discards it, because attention may use any axis."""
        x = operation.operands[0]
        axis = operations.get_softmax_axis(operation.function, operation.args, operation.kwargs, x.ndim)
        if axis is None:
            return
        call_name = self.calls[-1].name if self.is_in_model else operation.name
        call_index = len(self.calls) - 1 if self.is_in_model else None
        is_affine_output = operation.provenances[0].affine_call is not None
        if finding := outputs.check_softmax_axis(call_name, call_index, x, axis, self.batch_size, is_affine_output):
            provenance = self.provenances[y]
            self.provenances[y] = provenance._replace(pending_findings=provenance.pending_findings | {finding})

    def _add_finding(self, finding: Finding | None) -> None:
        if finding and finding not in self.findings:
            self.findings.append(finding)
