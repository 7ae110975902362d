"""The JAX primitive that runs a `KernelSpec`. Its derivatives are the same primitive with a derived spec.

With `custom_jvp`, JAX would transpose the tangent's arithmetic for `grad`, which multiplies a zero cotangent by the
inf or NaN of an unselected branch. A primitive has its own transpose rule.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from nonlin.fork_safety import compile_lock
from nonlin.interop.jax import decomposition
from nonlin.kernels.dtypes import FLOAT64
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.results import as_tuple

logger = logging.getLogger(__name__)

MIN_FFI_JAX_VERSION = (0, 12)  # `ffi` has the struct layouts of this version.


class _PushforwardSource(NamedTuple):
    kernel: JaxKernel
    tangent_indices: tuple[int, ...]


class JaxKernel:
    """The primitive's parameter. If this kernel is a pushforward, `source` says of which kernel and in which inputs."""

    def __init__(self, spec: KernelSpec, source: _PushforwardSource | None = None) -> None:
        self.spec = spec
        self.source = source
        run = decomposition.build_runner(spec)
        self.run_decomposed = jax.jit(lambda *inputs: list(as_tuple(run(*inputs))))
        self.run_jitted = jax.jit(self)
        self.get_pullback = cache(
            lambda grad_indices, cotangent_indices: JaxKernel(spec.pullback(grad_indices, cotangent_indices))
        )
        self.get_pushforward = cache(
            lambda indices: JaxKernel(spec.pushforward(indices), _PushforwardSource(self, indices))
        )
        self.get_batched = cache(lambda is_batched: JaxKernel(spec.add_batch_axis(is_batched)))

    def __call__(self, *inputs: Array) -> list[Array]:
        return _primitive.bind(*inputs, kernel=self)

    def __repr__(self) -> str:
        input_names = ", ".join(x.detail.name for x in self.spec.program.inputs)
        return f"({input_names}) over axes {self.spec.axes}"


def _run_eagerly(*operands: Array, kernel: JaxKernel) -> list[Array]:
    with jax.disable_jit(False):  # Under `disable_jit`, the jitted function would call this one again.
        return kernel.run_jitted(*operands)


def _run_decomposed(*operands: Array, kernel: JaxKernel) -> list[Array]:
    return kernel.run_decomposed(*operands)


def _run_with_ffi(keep_alive: Callable[[object], None], *operands: Array, kernel: JaxKernel) -> list[Array]:
    with compile_lock:  # A child that is forked during an import would deadlock on the import lock.
        from nonlin.interop.jax import ffi
    return list(as_tuple(ffi.build_runner(kernel.spec, keep_alive)(*operands)))


def _infer_output_types(*operand_types: jax.core.ShapedArray, kernel: JaxKernel) -> list[jax.core.AbstractValue]:
    return list(jax.make_jaxpr(kernel.run_decomposed)(*operand_types).out_avals)


def _find_fallback_reason(context: mlir.LoweringRuleContext, spec: KernelSpec) -> str | None:
    """Return why a program for the CPU should not call nonlin's kernel, or None if it should."""
    module = context.module_context
    if module.lowering_parameters.for_export:
        return "the exported program must run without nonlin"
    if getattr(module.axis_context, "num_devices", 0) != 1:
        return "the program is sharded, and XLA cannot partition a custom call"
    if jax.__version_info__ < MIN_FFI_JAX_VERSION:
        return f"JAX {jax.__version__} has an unsupported foreign function interface"
    if spec.program.needs_float64 and decomposition.get_widest_float() != FLOAT64:
        return "the formula needs float64, and jax_enable_x64 is off"
    if not spec.should_call_kernel(math.prod(spec.compute_shape(context.avals_in))):
        return "the call is small or memory-bound, so XLA can fuse it with its neighbors"
    return None


def _lower_to_xla_operations(
    context: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    kernel: JaxKernel,
    reason: str = "there are kernels for JAX only on the CPU",
) -> Sequence[mlir.ir.Value]:
    logger.debug("using XLA's operations: %s", reason)
    return mlir.lower_fun(_run_decomposed, multiple_results=True)(context, *operands, kernel=kernel)


def _lower_for_cpu(
    context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, kernel: JaxKernel
) -> Sequence[mlir.ir.Value]:
    if reason := _find_fallback_reason(context, kernel.spec):
        return _lower_to_xla_operations(context, *operands, kernel=kernel, reason=reason)
    run = partial(_run_with_ffi, context.module_context.add_keepalive)
    return mlir.lower_fun(run, multiple_results=True)(context, *operands, kernel=kernel)


def _compute_jvp(
    operands: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, kernel: JaxKernel
) -> tuple[list[Array], list[Array]]:
    nonzero_tangents = {index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    outputs = kernel(*operands)
    output_tangents = kernel.get_pushforward(tuple(nonzero_tangents))(*operands, *nonzero_tangents.values())
    return outputs, list(map(_match_sharding, output_tangents, outputs))


def _match_sharding(value: Array, reference: Array) -> Array:
    """Return `value` sharded like `reference`. An output that ignores an operand does not inherit its sharding."""
    return value if jax.typeof(value) == jax.typeof(reference) else value + jnp.zeros_like(reference)


def _transpose(
    cotangents: Sequence[Array | ad.Zero], *operands: Array | ad.UndefinedPrimal, kernel: JaxKernel
) -> list[Array | None]:
    linear_operands = {index: x for index, x in enumerate(operands) if isinstance(x, ad.UndefinedPrimal)}
    grad_indices = tuple(linear_operands)
    if kernel.source:
        source_kernel, tangent_indices = kernel.source
        primal_count = len(source_kernel.spec.inputs)
        if grad_indices[0] >= primal_count:  # The transpose of a pushforward in its tangents is the source's pullback.
            kernel = source_kernel
            grad_indices = tuple(tangent_indices[index - primal_count] for index in linear_operands)
    nonzero_cotangents = {index: x for index, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    results: list[Array | None] = [None] * len(operands)
    if not nonzero_cotangents:
        return results
    primals = [
        ad.zeros_like_aval(x.aval) if isinstance(x, ad.UndefinedPrimal) else x
        for x in operands[: len(kernel.spec.inputs)]
    ]
    gradients = kernel.get_pullback(grad_indices, tuple(nonzero_cotangents))(*primals, *nonzero_cotangents.values())
    for (index, operand), gradient in zip(linear_operands.items(), gradients, strict=True):
        results[index] = _sum_over_devices(gradient, operand.aval)
    return results


def _sum_over_devices(gradient: Array, operand_type: jax.core.AbstractValue) -> Array:
    """Return `gradient` summed over the devices to which `shard_map` has replicated the operand, if any."""
    operand = ad.zeros_like_aval(operand_type)
    gradient = _match_sharding(gradient.astype(operand.dtype), operand)
    return jax.linear_transpose(partial(_match_sharding, reference=gradient), operand)(gradient)[0]


def _run_batched(
    operands: Sequence[Array], batch_dims: Sequence[int | None], *, kernel: JaxKernel
) -> tuple[list[Array], list[int]]:
    batch_first = (x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, batch_dims, strict=True))
    is_batched = tuple(dim is not None for dim in batch_dims)
    outputs = kernel.get_batched(is_batched)(*batch_first)
    return outputs, [0] * len(outputs)


_primitive = Primitive("nonlin")
_primitive.multiple_results = True
_primitive.def_impl(_run_eagerly)
_primitive.def_abstract_eval(_infer_output_types)
mlir.register_lowering(_primitive, _lower_to_xla_operations)
mlir.register_lowering(_primitive, _lower_for_cpu, platform="cpu")
ad.primitive_jvps[_primitive] = _compute_jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _run_batched
