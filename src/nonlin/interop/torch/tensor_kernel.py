"""A `KernelSpec` on tensors: how it runs in each of PyTorch's modes, and the kernels of its derivatives."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from functools import cache, cached_property
from operator import itemgetter

import torch
from torch import Tensor, is_grad_enabled

from nonlin.array_types import Runner
from nonlin.interop.torch import autograd, custom_op, decomposition, dispatch_state, export
from nonlin.interop.torch.devices import has_kernels
from nonlin.interop.torch.dtypes import to_torch_dtype
from nonlin.interop.torch.kernels import build_device_runner, load_cpu_backend
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.results import as_tuple, check_out, unwrap_single_result
from nonlin.kernels.saved_reductions import split_with_saved_reductions

logger = logging.getLogger(__name__)

# `ctx.needs_input_grad`: a flag for the `TensorKernel`, which is the first argument of `apply`, and one per input.
type GradFlags = tuple[bool, ...]

_PLAIN_OPERAND_TYPES = (*dispatch_state.PLAIN_TENSOR_TYPES, float)


class TensorKernel:
    """A spec on one device. Its pullbacks and pushforwards are instances too, so it has derivatives of any order."""

    def __init__(self, spec: KernelSpec, device: torch.device, forces_triton: bool) -> None:
        self.spec = spec
        self.device = device
        self.forces_triton = forces_triton
        self.uses_cpu_backend = device.type == "cpu" and not forces_triton
        self.number_indices = [index for index, operand in enumerate(spec.inputs) if operand.dtype is None]
        self.can_save_reductions = spec.program.per_row == (True,) and spec.inputs[0].axes == spec.broadcast_spec.axes
        # If only the first input needs a gradient, the output can be saved for the backward pass instead of it.
        self.flags_that_save_output: GradFlags = ()
        if spec.program.from_output:
            self.flags_that_save_output = (False, True) + (False,) * (len(spec.inputs) - 1)

        self.get_pullback = cache(self._build_pullback)
        self.get_saved_reduction_kernels = cache(self._build_saved_reduction_kernels)
        self.get_pushforward = cache(lambda tangent_indices: self._derive_kernel(spec.pushforward(tangent_indices)))
        self.get_batched = cache(lambda is_batched: self._derive_kernel(spec.add_batch_axis(is_batched)))

    def _derive_kernel(self, spec: KernelSpec) -> TensorKernel:
        return TensorKernel(spec, self.device, self.forces_triton)

    def _build_pullback(
        self, needs_grad: GradFlags, cotangent_indices: tuple[int, ...]
    ) -> tuple[TensorKernel, itemgetter[tuple[int, ...]]]:
        """Return the backward kernel, and a function from `(None, *its outputs)` to a gradient for each flag."""
        if needs_grad == self.flags_that_save_output:
            spec = self.spec.pullback_from_output()
        else:
            spec = self.spec.pullback(_get_grad_indices(needs_grad), cotangent_indices)
        positions = [sum(needs_grad[: index + 1]) if is_needed else 0 for index, is_needed in enumerate(needs_grad)]
        return self._derive_kernel(spec), itemgetter(*positions)

    def _build_saved_reduction_kernels(self, needs_grad: GradFlags) -> tuple[TensorKernel, TensorKernel] | None:
        """Return a forward kernel that also outputs its row reductions, and a backward kernel that reads them."""
        if not any(needs_grad):
            return None
        specs = split_with_saved_reductions(self.spec, _get_grad_indices(needs_grad))
        if not specs:
            return None
        forward_spec, backward_spec = specs
        return self._derive_kernel(forward_spec), self._derive_kernel(backward_spec)

    @cached_property
    def run_direct(self) -> Runner[Tensor]:
        """The kernel itself, which autograd, tracers and dispatch modes do not see."""
        return build_device_runner(self.spec, self.device, self.forces_triton)

    @cached_property
    def run_direct_with_out(self) -> Runner[Tensor]:
        """The CPU kernel that writes its first output to an additional, last operand."""
        return load_cpu_backend()(self.spec, True)

    @cached_property
    def _run_decomposed(self) -> Runner[Tensor]:
        return decomposition.build_runner(self.spec)

    @cached_property
    def _operator_kernel(self) -> custom_op.OperatorKernel:
        return custom_op.register_kernel(self.spec, self.device, self.forces_triton)

    def apply(self, *operands: Tensor | float) -> Tensor | tuple[Tensor, ...]:
        """Return differentiable outputs, in any mode."""
        if dispatch_state.is_plain_eager_mode():
            if _needs_grad(operands):
                return autograd.EagerKernelFunction.apply(self, *operands)
            return self.run_direct(*operands)
        if dispatch_state.is_custom_autograd_unsupported():
            return export.run_with_taylor_terms(self, operands)
        if dispatch_state.is_transforming():
            return autograd.TransformableKernelFunction.apply(self, *operands)
        return autograd.KernelFunction.apply(self, *operands)

    def compute_outputs(self, *operands: Tensor | float) -> Tensor | tuple[Tensor, ...]:
        """Return the outputs without their declared derivatives, in any mode."""
        if not dispatch_state.is_recording() and all(type(x) in _PLAIN_OPERAND_TYPES for x in operands):
            return self.run_direct(*operands)
        reason = self._find_decomposition_reason(operands)
        if reason is None:
            return custom_op.call_operator(self._operator_kernel, operands)
        logger.debug("using decomposed operations: %s", reason)
        return self._run_decomposed(*operands)

    def _find_decomposition_reason(self, operands: Sequence[Tensor | float]) -> str | None:
        """Return why the custom operator should not be used, or None if it should."""
        if dispatch_state.needs_portable_graph():
            return "the recorded graph must run without nonlin"
        if dispatch_state.is_custom_autograd_unsupported():
            return "torch.func.functionalize is active"
        if not has_kernels(self.device):
            return f"there are no kernels for device {self.device}"
        for operand in operands:
            if isinstance(operand, Tensor) and type(operand) not in dispatch_state.STANDARD_TENSOR_TYPES:
                return f"an operand has the tensor subclass {type(operand).__name__}"
        if dispatch_state.is_compiling():
            element_count = math.prod(self.spec.compute_shape(operands))
            # A symbolic size gives a SymBool and counts as large, because converting it to bool would add a guard.
            if self.spec.should_call_kernel(element_count) is False:
                return "the call is small or memory-bound, so torch.compile can fuse it with its neighbors"
        return None

    def apply_with_out(self, *operands: Tensor | float) -> Tensor | tuple[Tensor, ...]:
        """Write the first output to the last operand. Gradients flow as through an in-place operator."""
        *inputs, out = operands
        dtype = to_torch_dtype(self.spec.outputs[0].dtype)
        allowed_dtype = getattr(out, "dtype", None) if dispatch_state.is_autocasting(self.device.type) else dtype
        check_out(out, Tensor, "a tensor", allowed_dtype, self.spec.compute_output_shape(0, inputs))
        assert isinstance(out, Tensor)
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError("out is an inference tensor, which cannot be modified outside torch.inference_mode")
        if out.dtype is dtype and self.uses_cpu_backend and dispatch_state.is_plain_eager_mode():
            if not _needs_grad(operands):
                outputs = self.run_direct_with_out(*operands)
                torch.autograd.graph.increment_version(out)
                return outputs
            is_only_tensor = inputs[0] is out and all(type(x) is float for x in inputs[1:])
            if self.flags_that_save_output and is_only_tensor and dispatch_state.can_modify_in_place(out):
                return autograd.InPlaceKernelFunction.apply(self, *inputs)
        inputs = [out.clone() if x is out else x for x in inputs]  # The backward pass needs the original values.
        first_output, *other_outputs = as_tuple(self.apply(*inputs))
        return unwrap_single_result([out.copy_(first_output), *other_outputs])


def _get_grad_indices(needs_grad: GradFlags) -> list[int]:
    return [index for index, is_needed in enumerate(needs_grad[1:]) if is_needed]


def _needs_grad(operands: Sequence[Tensor | float]) -> bool:
    return is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in operands)
