"""Declared derivatives in graphs that hold only operators: `torch.export`, `torch.jit.trace` and `functionalize`.

PyTorch may differentiate such a graph later. It would then differentiate the decomposed formula, which gives relu a
derivative of 1 at 0 and ignores surrogate derivatives. So the values are computed from detached operands, and Taylor
terms are added whose value is 0 and whose derivatives are the declared ones. A graph cannot raise an error for a
derivative beyond the last term, so a remainder term makes that derivative NaN rather than 0.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nonlin.interop.torch import decomposition
from nonlin.ir.autodiff import ZERO
from nonlin.ir.program import Program
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.results import as_tuple, unwrap_single_result

if TYPE_CHECKING:
    from nonlin.interop.torch.tensor_kernel import TensorKernel


def run_with_taylor_terms(kernel: TensorKernel, operands: Sequence[Tensor | float]) -> Tensor | tuple[Tensor, ...]:
    if torch.onnx.is_in_onnx_export():
        return kernel.compute_outputs(*operands)  # An ONNX graph is for inference only.
    spec = kernel.spec
    detached = [x.detach() if isinstance(x, Tensor) else x for x in operands]
    differentiable: dict[int, Tensor] = {}
    offsets: dict[int, Tensor] = {}  # x - x.detach(): the value is 0 and the derivative is 1
    for index, (x, value) in enumerate(zip(operands, detached, strict=True)):
        if isinstance(x, Tensor) and isinstance(value, Tensor) and x.is_floating_point():
            differentiable[index] = x
            offsets[index] = torch.where(value.isfinite(), x - value, 0)
    outputs = as_tuple(kernel.compute_outputs(*detached))

    max_order = _choose_max_order(spec, len(offsets))
    for order in range(1, max_order + 1):
        for input_indices in combinations_with_replacement(offsets, order):
            terms = _compute_taylor_terms(kernel, detached, offsets, input_indices)
            outputs = tuple(y + _replace_nan_with_zero(term) for y, term in zip(outputs, terms, strict=True))

    remainder = sum(offset.abs().pow(max_order + 0.5).sum() for offset in offsets.values())
    if spec.guard and offsets:
        remainder = remainder + _build_guard_term(spec, detached, differentiable)
    return unwrap_single_result([y + torch.as_tensor(remainder).to(y.dtype) for y in outputs])


def _choose_max_order(spec: KernelSpec, input_count: int) -> int:
    """Each order costs several times as much as the previous one, and more so with each differentiable input."""
    if torch.compiler.is_exporting() and not torch.is_grad_enabled():
        return 1  # The exported program may still be differentiated later.
    if input_count == 1 and not spec.axes:
        return 4
    return 3 if input_count <= 2 else 2


def _compute_taylor_terms(
    kernel: TensorKernel,
    detached: Sequence[Tensor | float],
    offsets: Mapping[int, Tensor],
    input_indices: Sequence[int],
) -> tuple[Tensor, ...]:
    """Return the Taylor term of each output for the mixed partial derivative with respect to `input_indices`."""
    spec = kernel.spec
    derivative_kernel = kernel
    for index in input_indices:
        derivative_kernel = derivative_kernel.get_pushforward((index,))
    tangents = [offsets[index] for index in input_indices]
    has_summed_output = any(map(spec.get_summed_axes, range(len(spec.outputs))))
    if spec.axes or has_summed_output:
        terms = as_tuple(derivative_kernel.compute_outputs(*detached, *tangents))
    else:  # Compute the derivative before multiplying, so that an unselected branch cannot leak into the gradient.
        derivatives = as_tuple(derivative_kernel.compute_outputs(*detached, *map(torch.ones_like, tangents)))
        if len(tangents) > 1:  # An infinite higher derivative would make the first derivative NaN too.
            derivatives = tuple(derivative.nan_to_num(0, 0, 0) for derivative in derivatives)
        factors = [spec.inputs[index].align_array(offsets[index]) for index in input_indices]
        terms = tuple(
            math.prod((factor.to(derivative.dtype) for factor in factors), start=derivative)
            for derivative in derivatives
        )
    denominator = math.prod(map(math.factorial, Counter(input_indices).values()))
    return tuple(term / denominator for term in terms) if denominator > 1 else terms


def _build_guard_term(spec: KernelSpec, operands: Sequence[Tensor | float], inputs: Mapping[int, Tensor]) -> Tensor:
    """Return a scalar 0 whose gradient in each of `inputs` is NaN where `spec.guard` is false, and 0 elsewhere."""
    assert spec.guard
    variables = spec.program.inputs
    per_row = tuple(not variables[index].varies for index in inputs)
    zero_program = Program(variables, (ZERO,) * len(inputs), per_row)
    gradient_specs = tuple(spec.inputs[index] for index in inputs)
    zero_spec = KernelSpec(zero_program, spec.inputs, gradient_specs, spec.axes, spec.dtype)
    gradients = as_tuple(decomposition.build_runner(zero_spec.with_guard(spec.guard.is_valid))(*operands))
    terms = (gradient * x for gradient, x in zip(gradients, inputs.values(), strict=True))
    return torch.stack([_replace_nan_with_zero(term).sum().float() for term in terms]).sum()


def _replace_nan_with_zero(term: Tensor) -> Tensor:
    return torch.where(term == term, term, 0)
