"""Calls with a JAX array operand: the array adapter, and which operands can be validated."""

from collections.abc import Collection
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from nonlin.array_types import Runner
from nonlin.interop.jax.decomposition import get_widest_float
from nonlin.interop.jax.primitive import JaxKernel
from nonlin.kernels.dtypes import DType
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.results import unwrap_single_result
from nonlin.operations.array_adapter import ArrayAdapter
from nonlin.operations.calls import Call, CallResult, CallRunner
from nonlin.operations.prepared_calls import run_on_adapter
from nonlin.operations.validation import Check, enforce_check


@dataclass(frozen=True)
class JaxAdapter(ArrayAdapter[jax.Array]):
    unreadable_names: frozenset[str] = frozenset()  # of parameters and targets that are traced or not on the CPU

    # Outside JAX's 64-bit mode, requesting int64 emits a warning. Python's `int` selects the widest available dtype.
    xp = SimpleNamespace(**vars(jnp) | {"int64": int})

    def asarray(self, value: object) -> jax.Array | np.ndarray:
        """NumPy arrays are not converted, so that their values can be validated under `jit` too."""
        if isinstance(value, jax.Array):
            return value
        array = np.asarray(value)
        return array if array.dtype.isnative else array.astype(array.dtype.type)

    def get_dtype(self, array: jax.Array | np.ndarray) -> DType:
        """Return `object` for an extended dtype, such as that of a random key."""
        return array.dtype if isinstance(array.dtype, np.dtype) else np.dtype(object)

    def can_check(self, names: Collection[str]) -> bool:
        return self.unreadable_names.isdisjoint(names)

    def defer_check(self, check: Check, first: jax.Array, *others: jax.Array | float) -> jax.Array:
        enforce_check(check, *map(np.asarray, (first, *others)))
        return first

    def build_runner(self, spec: KernelSpec, has_out: bool) -> Runner[jax.Array]:
        if has_out:
            raise TypeError("out cannot be used with JAX, whose arrays are immutable")
        kernel = JaxKernel(spec)
        return jax.jit(lambda *inputs: unwrap_single_result(kernel(*inputs)))


def _is_readable(value: object) -> bool:
    if not isinstance(value, jax.Array):
        return True
    # Under jit, anything that is computed from an array is traced, even if the array is concrete.
    if isinstance(value, jax.core.Tracer) or isinstance(value == value, jax.core.Tracer):
        return False
    return all(device.platform == "cpu" for device in value.devices())


def apply(call: Call, run: CallRunner) -> CallResult:
    validated_names = call.operands.keys() & {*call.operation.defaults, "target"}
    unreadable_names = frozenset(name for name in validated_names if not _is_readable(call.operands[name]))
    adapter = JaxAdapter(widest_float=get_widest_float(), unreadable_names=unreadable_names)
    with np.errstate(over="ignore"):  # Outside JAX's 64-bit mode, a large float64 overflows to inf.
        return run_on_adapter(adapter, call)
