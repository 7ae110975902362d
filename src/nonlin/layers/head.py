"""A classifier's head and its cross-entropy, a block of rows at a time, for NumPy arrays and tensors alike."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from nonlin.core.activation import Activation
from nonlin.dispatch.methods import prepared_method
from nonlin.functions.losses import cross_entropy

FEWEST_ROWS, FEWEST_ENTRIES = 512, 2**21  # in a block; with fewer, the products slow down
CLASSES_AT_ONCE = 1024  # where a product needs a temporary
BY_ROW = ("where", "label_smoothing", "z_loss", "softcap")  # the options that may differ from row to row


class _BlockLoss(Activation):
    @prepared_method("logits", "target", "grad", out=None)
    def vjp_and_value(self, *args: Any, **parameters: Any) -> Any:
        """See `ClassLoss.vjp_and_value`."""


_block_loss = _BlockLoss(cross_entropy.operation, {"reduction": "none"})


class Head(NamedTuple):
    """A call with its leading dimensions joined. An option in `BY_ROW` is a number, or has two dimensions."""

    hidden: Any
    head: Any
    bias: Any
    target: Any
    options: Mapping[str, Any]

    @property
    def block(self) -> int:
        """Rows at a time, in blocks of about one size."""
        most = max(FEWEST_ROWS, FEWEST_ENTRIES // max(len(self.head), 1))
        return max(math.ceil(len(self.hidden) / max(math.ceil(len(self.hidden) / most), 1)), 1)

    def rows(self, chosen: Any) -> "Head":
        by_row = {k: v[chosen] for k, v in self.options.items() if k in BY_ROW and getattr(v, "shape", ())[:1] > (1,)}
        return self._replace(hidden=self.hidden[chosen], target=self.target[chosen], options={**self.options, **by_row})

    def share(self, xp: Any, reduction: str, dtype: Any) -> Any:
        """What each row's loss is multiplied by."""
        counts = xp.ones_like(self.target, dtype=dtype) * (self.target != self.options["ignore_index"])
        if (weight := self.options.get("weight")) is not None:
            counts = counts * (
                weight[xp.clip(self.target, 0, len(weight) - 1)] if getattr(weight, "ndim", 0) else weight
            )
        total = xp.sum(counts) if reduction == "mean" else xp.sum(counts[:0]) + 1
        return (total != 0) / (total + (total == 0))  # a mean over nothing is 0

    def rescale_weights(self, xp: Any, dtype: Any) -> "Head":
        """Return a call with the same mean, for which the sum of the weights and its reciprocal are finite in `dtype`.

        A mean divides the z-loss by that sum too, so `z_loss` takes the same power of two.
        """
        weight = self.options.get("weight")
        if weight is None or not getattr(weight, "ndim", 0) or not len(weight):
            return self
        ones = xp.ones_like(weight, dtype=dtype)
        weight = weight * ones
        largest, one = xp.max(abs(weight)), ones[0]
        scale = xp.where(largest > 2.0**32, one * 2.0**-64, xp.where(largest < 2.0**-32, one * 2.0**64, one))
        options = {**self.options, "weight": weight * scale}
        if "z_loss" in options:
            options["z_loss"] = options["z_loss"] * scale
        return self._replace(options=options)


def sweep(xp: Any, call: Head, grad: Any, wanted: tuple[bool, ...]) -> tuple[Any, ...]:
    """Each row's loss, and the gradients that are `wanted` in hidden, head and bias, given one for each row's loss.

    The losses and the last two gradients have the type of `grad`, which is float32 or wider.
    """
    everything, (hidden, head, bias, target, options) = call, call
    counted = xp.where(target != options["ignore_index"])[0]
    if len(counted) < len(target):
        call, grad = call.rows(counted), grad[counted]

    def zeros(like: Any, dtype: Any, is_wanted: bool = True) -> Any:
        return xp.zeros(like.shape, dtype=dtype, device=hidden.device) if is_wanted else None

    losses, d_hidden = zeros(everything.target, grad.dtype), zeros(hidden, hidden.dtype, wanted[0])
    d_head, d_bias = zeros(head, grad.dtype, wanted[1]), zeros(bias, grad.dtype, wanted[2])
    room = xp.empty((min(call.block, len(counted)), len(head)), dtype=hidden.dtype, device=hidden.device)
    for start in range(0, len(counted), call.block):
        block = call.rows(rows := slice(start, start + call.block))
        logits = xp.matmul(block.hidden, head.T, out=room[: len(block.hidden)])
        if bias is not None:
            logits += bias
        # The gradient takes the logits' place.
        _, losses[counted[rows]] = _block_loss.vjp_and_value(
            logits, block.target, grad[rows, None], out=logits, **block.options
        )
        if d_hidden is not None:
            d_hidden[counted[rows]] = logits @ head
        if d_head is not None:
            _add_product(d_head, logits.T, block.hidden)
        if d_bias is not None:
            d_bias += xp.sum(logits, 0, dtype=grad.dtype)
    return losses, d_hidden, d_head, d_bias


def _add_product(total: Any, a: Any, b: Any) -> None:
    if hasattr(total, "addmm_") and total.dtype == a.dtype:
        total.addmm_(a, b)
        return
    for start in range(0, len(total), CLASSES_AT_ONCE):
        part = total[start : start + CLASSES_AT_ONCE]
        part += a[start : start + CLASSES_AT_ONCE] @ b
