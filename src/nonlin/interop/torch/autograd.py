"""The `autograd.Function` classes that give a `TensorKernel` its declared derivatives, one for each mode.

Their arguments are `(kernel, *operands)`, where an operand is a tensor or a float.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling

from nonlin.interop.torch import private_api
from nonlin.interop.torch.dispatch_state import is_in_memory, is_plain_eager_mode

if TYPE_CHECKING:
    from nonlin.interop.torch.tensor_kernel import GradFlags, TensorKernel

type _Outputs = Tensor | tuple[Tensor, ...]

# Below either size, the backward kernel recomputes the row reductions, which costs less than saving them.
MIN_ELEMENTS_TO_SAVE_REDUCTIONS = 2**16
MIN_ROW_LENGTH_TO_SAVE_REDUCTIONS = 256


class _SavedReductions(NamedTuple):
    """A forward kernel's row reductions, with the identity of the tensors that they were computed from.

    They cannot go through `save_for_backward`, where a hook may round them independently of the logits.
    """

    values: Sequence[Tensor]
    sources: Sequence[tuple[int, weakref.ref[Tensor], int]]  # operand index, tensor, data pointer

    @classmethod
    def from_operands(cls, values: Sequence[Tensor], operands: Sequence[Tensor | float]) -> _SavedReductions:
        sources = [(index, weakref.ref(x), x.data_ptr()) for index, x in enumerate(operands) if isinstance(x, Tensor)]
        return cls(values, sources)

    def is_valid_for(self, operands: Sequence[Tensor]) -> bool:
        """Autograd unpacks the original tensor object unless a hook, such as a checkpoint's, has replaced its data."""
        return all(
            operands[index] is reference() and operands[index].data_ptr() == address
            for index, reference, address in self.sources
        )


def _should_save_reductions(kernel: TensorKernel, operands: Sequence[Tensor | float]) -> bool:
    x = operands[0]
    return (
        isinstance(x, Tensor)
        and x.numel() >= MIN_ELEMENTS_TO_SAVE_REDUCTIONS
        and kernel.spec.get_row_length(x.shape) >= MIN_ROW_LENGTH_TO_SAVE_REDUCTIONS
        and all(map(is_in_memory, operands))
    )


class _Context(Protocol):
    """Autograd's `ctx`, with the attribute that `_save_for_derivatives` adds."""

    # The kernel, its float operands by index, and any saved reductions. One attribute is faster to set than three.
    call: tuple[TensorKernel, dict[int, Tensor | float] | None, _SavedReductions | None]
    needs_input_grad: GradFlags
    saved_tensors: Sequence[Any]  # None at the index of a float operand

    def save_for_backward(self, *tensors: object) -> None: ...
    def save_for_forward(self, *tensors: object) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...
    def mark_dirty(self, *tensors: object) -> None: ...


def _save_for_derivatives(
    ctx: _Context,
    kernel: TensorKernel,
    operands: Sequence[Tensor | float],
    outputs: _Outputs,
    supports_jvp: bool = False,
    saved_reductions: _SavedReductions | None = None,
) -> None:
    numbers = None
    tensors: Sequence[object] = operands
    if kernel.number_indices:
        numbers = {index: operands[index] for index in kernel.number_indices}
        tensors = list(tensors)
        for index in kernel.number_indices:
            tensors[index] = None
    ctx.call = kernel, numbers, saved_reductions
    if supports_jvp:
        ctx.save_for_forward(*tensors)
    if supports_jvp or type(outputs) is tuple:
        ctx.set_materialize_grads(False)
    if ctx.needs_input_grad == kernel.flags_that_save_output:
        tensors = outputs, *tensors[1:]
    ctx.save_for_backward(*tensors)


class KernelFunction(torch.autograd.Function):
    """For every mode except `torch.func`, which rejects this faster form without `setup_context`."""

    @staticmethod
    def forward(ctx: _Context, kernel: TensorKernel, *operands: Tensor | float) -> _Outputs:
        outputs = kernel.compute_outputs(*operands)
        _save_for_derivatives(ctx, kernel, operands, outputs, supports_jvp=True)
        return outputs

    @staticmethod
    def backward(ctx: _Context, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():  # A compiled training step may call this for a forward pass that ran eagerly.
            return torch.compiler.disable(KernelFunction.backward)(ctx, *cotangents)
        kernel, numbers, saved_reductions = ctx.call
        operands = ctx.saved_tensors
        if numbers:
            operands = [*map(numbers.get, range(len(operands)), operands)]
        cotangent_indices: tuple[int, ...] = (0,)
        if len(cotangents) > 1 or cotangents[0] is None:  # An unused output has the cotangent None.
            cotangent_indices = tuple(index for index, cotangent in enumerate(cotangents) if cotangent is not None)
            if not cotangent_indices:
                return (None,) * (1 + len(operands))
            cotangents = tuple(cotangents[index] for index in cotangent_indices)

        pullback, arrange_gradients = kernel.get_pullback(ctx.needs_input_grad, cotangent_indices)
        if is_grad_enabled() or not is_plain_eager_mode():
            # A higher derivative must differentiate through the reductions, so the saved ones cannot be used.
            gradients = pullback.apply(*operands, *cotangents)
        elif saved_reductions and saved_reductions.is_valid_for(operands) and is_in_memory(cotangents[0]):
            kernels = kernel.get_saved_reduction_kernels(ctx.needs_input_grad)
            assert kernels
            _, backward_kernel = kernels
            gradients = backward_kernel.run_direct(*operands, *cotangents, *saved_reductions.values)
        else:
            gradients = pullback.run_direct(*operands, *cotangents)
        return arrange_gradients((None, *gradients) if type(gradients) is tuple else (None, gradients))

    @staticmethod
    def jvp(ctx: _Context, _kernel_tangent: None, *tangents: Tensor | None) -> _Outputs:
        kernel, numbers, _ = ctx.call
        numbers = numbers or {}
        tangents_by_index = {index: tangent for index, tangent in enumerate(tangents) if tangent is not None}
        # PyTorch disables forward mode inside `jvp`, which would hide this computation from an enclosing jvp.
        with private_api.set_forward_grad_enabled(True):
            primals = [
                numbers[index] if x is None else unpack_dual(x, level=0).primal
                for index, x in enumerate(ctx.saved_tensors)
            ]
            return kernel.get_pushforward(tuple(tangents_by_index)).apply(*primals, *tangents_by_index.values())


class EagerKernelFunction(KernelFunction):
    """For plain eager mode, where the kernel is called directly."""

    @staticmethod
    def forward(ctx: _Context, kernel: TensorKernel, *operands: Tensor | float) -> _Outputs:
        if kernel.can_save_reductions and _should_save_reductions(kernel, operands):
            kernels = kernel.get_saved_reduction_kernels(ctx.needs_input_grad)
            if kernels:
                forward_kernel, _ = kernels
                output, *reductions = forward_kernel.run_direct(*operands)
                saved_reductions = _SavedReductions.from_operands(reductions, operands)
                _save_for_derivatives(ctx, kernel, operands, output, saved_reductions=saved_reductions)
                return output
        outputs = kernel.run_direct(*operands)
        _save_for_derivatives(ctx, kernel, operands, outputs)
        return outputs


# `EagerKernelFunction.apply` without its checks for torch.func, for callers that know the mode to be plain eager.
apply_in_plain_eager_mode = super(torch.autograd.Function, EagerKernelFunction).apply


class InPlaceKernelFunction(KernelFunction):
    """Overwrites the first operand, for a function whose derivative can be computed from its output."""

    @staticmethod
    def forward(ctx: _Context, kernel: TensorKernel, *operands: Tensor | float) -> _Outputs:
        output = kernel.run_direct_with_out(*operands, operands[0])
        ctx.mark_dirty(output)
        _save_for_derivatives(ctx, kernel, operands, output)
        return output


class TransformableKernelFunction(KernelFunction):
    """For the transforms of `torch.func`."""

    @staticmethod
    def forward(kernel: TensorKernel, *operands: Tensor | float) -> _Outputs:  # type: ignore[override]
        return kernel.compute_outputs(*operands)

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[Any, ...], output: _Outputs) -> None:
        _save_for_derivatives(ctx, inputs[0], inputs[1:], output, supports_jvp=True)

    @staticmethod
    def vmap(
        info: object, in_dims: tuple[int | None, ...], kernel: TensorKernel, *operands: Tensor
    ) -> tuple[_Outputs, int]:
        batch_dims = in_dims[1:]
        batch_first = (x if dim is None else x.movedim(dim, 0) for x, dim in zip(operands, batch_dims, strict=True))
        is_batched = tuple(dim is not None for dim in batch_dims)
        return kernel.get_batched(is_batched).apply(*batch_first), 0
