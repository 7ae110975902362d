"""A `KernelSpec` decomposed into JAX operations, which XLA can fuse, partition and export."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from nonlin.array_types import Runner
from nonlin.backends.evaluator import Evaluator
from nonlin.ir.opcodes import Op
from nonlin.ir.reduction_schedule import MAX_ITERATIONS
from nonlin.kernels.dtypes import FLOAT64, DType
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.output_reduction import build_reducing_runner

type _LoopCarry = tuple[Array | int, list[Array], Array]  # iteration count, state, whether each row continues


def get_widest_float() -> DType:
    """Return float64 in JAX's 64-bit mode, and otherwise float32."""
    return jax.dtypes.canonicalize_dtype(FLOAT64)


def build_runner(spec: KernelSpec) -> Runner[Array]:
    return build_reducing_runner(
        spec, lambda part: lambda *inputs: _JaxEvaluator(jnp, get_widest_float(), part, inputs).run()
    )


class _JaxEvaluator(Evaluator[Array]):
    def apply_operation(self, op: Op, args: Sequence[Array]) -> Array:
        # Unlike addition, `jnp.where` does not broadcast explicit shardings.
        if op == Op.WHERE and any(jax.typeof(x).sharding.mesh.explicit_axes for x in args):
            result_type = jax.typeof(args[0] + args[1] + args[2])
            args = [jnp.broadcast_to(x, result_type.shape, out_sharding=result_type.sharding) for x in args]
        return super().apply_operation(op, args)

    def run_while_loop(
        self, step: Callable[[list[Array]], tuple[list[Array], Array]], state: list[Array]
    ) -> list[Array]:
        def should_continue(carry: _LoopCarry) -> Array:
            iteration_count, _, is_active = carry
            return (iteration_count < MAX_ITERATIONS) & jnp.any(is_active)

        def run_step(state: list[Array]) -> tuple[list[Array], Array]:
            state, is_active = step(state)
            # `while_loop` needs a constant shape and sharding, so each state variable takes those of `is_active`.
            return [jnp.where(is_active, x, x) for x in state], is_active

        def run_iteration(carry: _LoopCarry) -> _LoopCarry:
            iteration_count, state, _ = carry
            return iteration_count + 1, *run_step(state)

        initial_carry: _LoopCarry = (1, *run_step(state))
        _, state, _ = jax.lax.while_loop(should_continue, run_iteration, initial_carry)
        return state
