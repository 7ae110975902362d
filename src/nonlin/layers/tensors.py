"""`linear_cross_entropy` on tensors.

For a scalar loss, the forward pass computes the gradients too, and the backward pass only scales them. float16 is the
exception: its range requires the upstream gradient, which carries the loss scale, to be applied before rounding.
"""

import ast
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.functions.losses import cross_entropy
from nonlin.interop.torch import dispatch_state
from nonlin.layers.head import Head, sweep

xp = torch
_NONE_WANTED = (False, False, False)


def converted(arrays: dict[str, Any]) -> dict[str, Any]:
    first = next(x for x in arrays.values() if isinstance(x, Tensor))
    tensors = {k: x if isinstance(x, Tensor) else torch.as_tensor(x, device=first.device) for k, x in arrays.items()}
    is_index = "int" in str(tensors["target"].dtype)
    return tensors | {"target": tensors["target"].long()} if is_index else tensors


def compute(call: Head, reduction: str, with_gradients: bool, dtype: Any) -> tuple[Any, Any]:
    device, product = call.hidden.device.type, torch.promote_types(call.hidden.dtype, call.head.dtype)
    product = product if product.is_floating_point else torch.get_default_dtype()
    if (narrow := dispatch_state.get_autocast_dtype(device, product)) is not None:
        product, dtype = narrow, torch.float32
    arrays = {name: value for name, value in call.options.items() if isinstance(value, Tensor)}
    if with_gradients:
        # There is no loss scale here to bring the logits' gradient into float16's range.
        compute_dtype = torch.float32 if product is torch.float16 else product
        loss, *gradients = _run(call, reduction, compute_dtype, (True, True, call.bias is not None))
        return loss.to(dtype or product), _like_operands(gradients, call)
    if not _runs_in_blocks(call, [*arrays.values()]):
        logits = call.hidden.to(product) @ call.head.to(product).T + (0 if call.bias is None else call.bias.to(product))
        logits = logits.to(dtype or product)  # a sum may fit `dtype` and overflow `product`
        return cross_entropy(logits, call.target, reduction=reduction, **call.options).to(dtype or product), ()
    numbers = repr({name: value for name, value in call.options.items() if name not in arrays})
    settings = reduction, product, numbers, ",".join(arrays)
    loss = _Function.apply(*call[:4], settings, torch.is_grad_enabled(), *arrays.values())
    return loss.to(dtype or product), ()


def _runs_in_blocks(call: Head, options: Sequence[Tensor]) -> bool:
    """Transforms, exports, subclasses and gradients in an option are left to the plain composition."""
    tensors = [x for x in (*call[:4], *options) if x is not None]
    if any(type(x) not in dispatch_state.PLAIN_TENSOR_TYPES or x.is_meta for x in tensors) or any(
        x.requires_grad for x in options
    ):
        return False
    if torch.compiler.is_dynamo_compiling():
        return not torch.compiler.is_exporting()
    return not (
        dispatch_state.is_transforming() or dispatch_state.needs_portable_graph() or dispatch_state.is_forward_mode()
    )


@torch.no_grad()
def _run(call: Head, reduction: str, product: torch.dtype, wanted: Any, grad: Tensor | None = None) -> list[Any]:
    """The loss, and the gradients of it times `grad`."""
    working = torch.promote_types(product, torch.float32)
    call = call.rescale_weights(torch, working) if reduction == "mean" else call
    share = call.share(torch, reduction, working).to(working)
    each = (share if grad is None else share * grad).expand(len(call.target))
    with torch.autocast(call.hidden.device.type, enabled=False):
        cast = call._replace(hidden=call.hidden.to(product), head=call.head.to(product))
        losses, *gradients = sweep(torch, cast, each, wanted)
    return [losses if reduction == "none" else (losses * share).sum(), *gradients]


def _like_operands(gradients: Sequence[Any], call: Head) -> list[Any]:
    return [
        y if y is None or not x.is_floating_point() else y.to(x.dtype) for y, x in zip(gradients, call[:3], strict=True)
    ]


def _head(operands: Sequence[Any], numbers: str, names: str) -> Head:
    options = ast.literal_eval(numbers.replace("inf", "1e999")) | dict(
        zip(names.split(","), operands[4:], strict=False)
    )
    return Head._make((*operands[:4], options))


@torch.library.custom_op("nonlin::linear_cross_entropy", mutates_args=())
def _operator(
    operands: Sequence[Tensor | None],
    grad: Tensor | None,
    wanted: Sequence[bool],
    reduction: str,
    product: torch.dtype,
    numbers: str,
    names: str,
) -> list[Tensor]:
    """One operator, since which rows count depends on values that torch.compile cannot see."""
    return [y for y in _run(_head(operands, numbers, names), reduction, product, wanted, grad) if y is not None]


@_operator.register_fake
def _(operands: Any, grad: Any, wanted: Any, reduction: str, product: torch.dtype, numbers: str, names: str) -> Any:
    hidden, working = operands[0], torch.promote_types(product, torch.float32)
    types = zip(operands, (product, working, working), wanted, strict=False)
    loss = hidden.new_empty(hidden.shape[:1] if reduction == "none" else (), dtype=working)
    return [loss, *(x.new_empty(x.shape, dtype=dtype) for x, dtype, is_wanted in types if is_wanted)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Any, head: Any, bias: Any, target: Any, settings: Any, trains: bool, *options: Any
    ) -> Any:
        operands, ctx.settings = [hidden, head, bias, target, *options], settings
        reduction, product = settings[:2]
        precomputes_gradients = trains and reduction != "none" and product is not torch.float16
        wanted = ctx.needs_input_grad[:3] if precomputes_gradients else _NONE_WANTED
        loss, *gradients = _operator(operands, None, wanted, *settings)
        ctx.save_for_backward(*operands)
        ctx.ready = gradients
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        operands, wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if torch.compiler.is_compiling():
            gradients = [y * grad for y in ctx.ready]
        elif torch.is_grad_enabled():
            raise RuntimeError("linear_cross_entropy has only a first derivative: for more, use cross_entropy")
        else:  # they are used up, so that they can be scaled in place and become the `.grad` with no copy
            is_one = ctx.ready and grad.is_cpu and grad.item() == 1
            gradients, ctx.ready = [y if is_one else y.mul_(grad) for y in ctx.ready], []
        found = gradients or _operator(list(operands), grad, wanted, *ctx.settings)[1:]
        placed = [found[sum(wanted[:i])].to(operands[i].dtype) if wanted[i] else None for i in range(3)]
        return *placed, *[None] * (len(operands) - 1)
