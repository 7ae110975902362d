"""`linear_cross_entropy` in JAX: a scan over blocks of rows, whose logits are computed again for the gradient."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nonlin.functions.losses import cross_entropy
from nonlin.layers.head import Head

xp = jnp


def converted(arrays: dict[str, Any]) -> dict[str, Any]:
    result = {name: jnp.asarray(value) for name, value in arrays.items()}
    if jnp.issubdtype(result["target"].dtype, jnp.integer):  # ignore_index would wrap around in a narrow type
        result["target"] = result["target"].astype(int)
    return result


def compute(call: Head, reduction: str, with_gradients: bool, dtype: Any) -> tuple[Any, Any]:
    _check_class_indices(call)

    def loss(*operands: Any) -> tuple[Any, Any]:
        found = _loss(Head._make((*operands, *call[3:])), reduction)
        return found.sum(), found

    if not with_gradients:
        return _loss(call, reduction), ()
    gradients, found = jax.grad(loss, (0, 1, 2), has_aux=True)(*call[:3])
    return found, gradients


def _check_class_indices(call: Head) -> None:
    """The scan traces `target`, so `cross_entropy` cannot check its values there."""
    if isinstance(call.target, jax.core.Tracer) or not call.target.is_fully_addressable:
        return
    target, class_count = np.asarray(call.target), len(call.head)
    invalid = target[(target != call.options["ignore_index"]) & ((target < 0) | (target >= class_count))]
    if len(invalid):
        raise ValueError(f"class index {invalid[0]} in target is out of range for {class_count} classes")


def _loss(call: Head, reduction: str) -> Any:
    dtype = jnp.result_type(float, *(x for x in call[:3] if x is not None))
    working, ignored = jnp.promote_types(dtype, jnp.float32), call.options["ignore_index"]
    call = call.rescale_weights(jnp, working) if reduction == "mean" else call
    count, block = len(call.target), call.block
    head = call.head.astype(working)  # so that its gradient is summed in that type
    bias = 0 if call.bias is None else call.bias.astype(working)
    # The ignored rows go last, where whole blocks of them are skipped. The last block is filled up with copies.
    order = jnp.argsort(call.target == ignored, stable=True)
    places = jnp.pad(order, (0, -count % block), mode="edge" if count else "constant").reshape(-1, block)

    def losses_of(rows: Any) -> Any:
        own = call.rows(rows)
        # An ignored row may hold NaN, which its zero gradient would not cancel in the head's gradient.
        hidden = jnp.where((own.target == ignored)[:, None], 0, own.hidden)
        logits = jnp.matmul(hidden.astype(dtype), head.astype(dtype).T, preferred_element_type=working) + bias
        return cross_entropy(logits, own.target, reduction="none", **own.options).astype(working)

    @jax.checkpoint
    def step(rows: Any) -> Any:
        return jax.lax.cond(call.target[rows[0]] == ignored, lambda _: jnp.zeros(block, working), losses_of, rows)

    losses = jnp.zeros(count, working)
    losses = losses.at[order].set(jax.lax.map(step, places).ravel()[:count]) if count else losses
    return (losses if reduction == "none" else jnp.sum(losses * call.share(jnp, reduction, working))).astype(dtype)
