"""Logits as a real tensor, with a `grad_fn`, whose values are computed at their first use.

Scaling, soft-capping and reshaping need no values, and `F.cross_entropy` of the result is `linear_cross_entropy`. Any
other use computes the head's output and every live tensor derived from it, which then become ordinary tensors.

In eager mode, the data is a broadcast NaN until then. Under `torch.compile`, every operation is traced as written, and
the compiler eliminates those whose results are unused.
"""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.interop.torch import dispatch_state, private_api
from nonlin.layers import linear_loss
from nonlin.torch.fusion.recompute import LinearFunction

Transform = Callable[[Tensor], Tensor]
_METADATA_FUNCTIONS = (
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.is_floating_point,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad", "is_cuda")),
)


class HeadCall:
    """The operands, grad mode and autocast state of one call of a head, shared by all tensors derived from it."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.hidden = hidden
        self.weight = weight
        self.bias = bias
        self.is_grad_enabled = torch.is_grad_enabled()
        self.autocast_dtype = dispatch_state.get_autocast_dtype(hidden.device.type, hidden.dtype)
        self.is_materialized = False
        self.was_read_by_compiler = False
        self.is_traced = torch.compiler.is_compiling()
        self.versions = self.get_versions()
        self.placeholders: list[weakref.ref[DeferredLogits]] = []  # each parent precedes its children

    def get_versions(self) -> list[int]:
        operands = [x for x in (self.hidden, self.weight, self.bias) if x is not None]
        return [len(_encode_version(x)) if self.is_traced else private_api.get_version(x) for x in operands]

    def check_versions(self) -> None:
        if not self.is_traced and self.versions != self.get_versions():
            raise RuntimeError(
                "the input, weight or bias of a fused head was modified in place before its logits were used; "
                "pass a clone of the input to the head, or use the logits first"
            )

    def restore_autocast(self) -> torch.autocast:
        dtype = self.autocast_dtype
        return torch.autocast(self.hidden.device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def materialize(self) -> None:
        """Give each live placeholder its values. Its `grad_fn` and its view relations stay."""
        if not self.is_traced and not self.is_materialized:
            self._fill_placeholders()
        self.is_materialized = True

    def _fill_placeholders(self) -> None:
        tensors = [tensor for reference in self.placeholders if (tensor := reference()) is not None]
        if tensors:
            self.check_versions()
            self.was_read_by_compiler = dispatch_state.is_compiling()
        with torch.inference_mode(False), torch.no_grad(), self.restore_autocast():
            for tensor in tensors:
                values = tensor.compute_values()
                del tensor.expression, tensor.meta_tensor, tensor.compute_values
                tensor.__class__ = Tensor  # type: ignore[assignment]
                tensor.data = values


class _Expression(NamedTuple):
    """outer * tanh(inner * linear(hidden, call.weight, call.bias)), with no tanh if `outer` is None."""

    call: HeadCall
    hidden: Tensor
    inner: float
    outer: float | None


class DeferredLogits(Tensor):
    expression: _Expression
    meta_tensor: Tensor  # has the strides that the values will have; eager mode only
    compute_values: Callable[[], Tensor]  # eager mode only
    traced_version: int  # under torch.compile only

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with private_api.disable_torch_function_subclass():
            if function in _METADATA_FUNCTIONS:
                return function(*args, **kwargs)
            if args and _is_deferrable(args[0]):
                result = _apply_deferred(function, args[0], args[1:], kwargs)
                if result is not None:
                    return result
            materialize_all((args, kwargs))
            return function(*args, **kwargs)


def _has_expression(value: object) -> TypeGuard[DeferredLogits]:
    """Dynamo materializes a placeholder by inspecting it, and then still reports its former class."""
    return isinstance(value, DeferredLogits) and hasattr(value, "expression")


def materialize_all(value: object) -> None:
    """Compute any deferred logits in `value`, which may be nested in lists, tuples and dicts."""
    if _has_expression(value):
        value.expression.call.materialize()
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            materialize_all(item)


def defer_linear(call: HeadCall) -> Tensor:
    """Return `F.linear` of the operands of `call`, with its values deferred."""
    operands = call.hidden, call.weight, call.bias
    expression = _Expression(call, call.hidden, 1.0, None)
    if call.is_traced:
        return _wrap_traced(F.linear(*operands), expression)
    placeholder = _DeferredLinear.apply(*operands, call.autocast_dtype)
    meta_tensor = torch.empty(placeholder.shape, device="meta")
    return _wrap_placeholder(placeholder, expression, meta_tensor, lambda: F.linear(*operands))


def _wrap_traced(tensor: Tensor, expression: _Expression) -> Tensor:
    logits = tensor.as_subclass(DeferredLogits)
    logits.expression = expression
    logits.traced_version = len(_encode_version(tensor))
    return logits


@torch.library.custom_op("nonlin::encode_version", mutates_args=())
def _encode_version(x: Tensor) -> Tensor:
    """Return a tensor whose length is the version counter of `x`. Dynamo can branch on a length, not a counter."""
    return x.new_empty(private_api.get_version(x))


_encode_version.register_fake(lambda x: x.new_empty(private_api.get_version(x)))
_encode_version.register_autograd(lambda ctx, grad: None)


def _wrap_placeholder(
    placeholder: Any, expression: _Expression, meta_tensor: Tensor, compute_values: Callable[[], Tensor]
) -> Tensor:
    placeholder.__class__ = DeferredLogits  # `as_subclass` would return a view
    placeholder.expression = expression
    placeholder.meta_tensor = meta_tensor
    placeholder.compute_values = compute_values
    expression.call.placeholders.append(weakref.ref(placeholder))
    return placeholder


def _create_placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), math.nan, dtype=dtype, device=device).expand(shape).detach()


class _DeferredLinear(LinearFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:  # type: ignore[override]
        LinearFunction.save_operands(ctx, x, weight, dtype, None, ())
        return _create_placeholder((*x.shape[:-1], len(weight)), dtype or x.dtype, x.device)


class _DeferredCopy(torch.autograd.Function):
    """An operation whose result has its own storage. `pullback` maps the result's gradient to that of `parent`."""

    @staticmethod
    def forward(ctx: Any, parent: Tensor, shape: torch.Size, dtype: torch.dtype, pullback: Transform) -> Tensor:
        ctx.pullback = pullback
        return _create_placeholder(shape, dtype, parent.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.pullback(grad), None, None, None


def _is_deferrable(value: object) -> bool:
    if not _has_expression(value):
        return False
    call = value.expression.call
    if call.is_materialized or call.is_grad_enabled != torch.is_grad_enabled():
        return False
    if call.is_traced != torch.compiler.is_compiling():
        return False
    if not call.is_traced:
        return True
    # Dynamo traces item assignment without calling `__torch_function__`.
    return value.traced_version == len(_encode_version(value)) and call.versions == call.get_versions()


def _apply_deferred(
    function: Callable[..., object], logits: DeferredLogits, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Tensor | None:
    """Return the result of `function`, or None if it requires the values of `logits`."""
    if function is F.cross_entropy:
        return _compute_loss(logits, *args, **kwargs)
    if function is Tensor.float and not kwargs:
        return _convert(logits, torch.float32)
    if function is Tensor.to and "copy" not in kwargs and len(args) < 3:
        converted = torch.empty(0, dtype=logits.dtype, device=logits.device).to(*args, **kwargs)
        return _convert(logits, converted.dtype) if converted.device == logits.device else None
    if function is Tensor.flatten:
        return _flatten(logits, *args, **kwargs)
    if kwargs:
        return None
    if function is Tensor.contiguous:
        return _rearrange(logits, lambda z: z.contiguous(), logits.expression.hidden)
    if function in (Tensor.view, Tensor.reshape):
        return _reshape(logits, args, is_view=function is Tensor.view)
    if function is Tensor.__getitem__:
        return _slice(logits, args[0])
    if function in (Tensor.mul, Tensor.__mul__, Tensor.__rmul__) and _is_scale(args[0]):
        return _scale(logits, lambda z: z * args[0], args[0])
    if function in (Tensor.div, Tensor.__truediv__) and _is_scale(args[0]):
        return _scale(logits, lambda z: z / args[0], 1 / args[0])
    if function in (Tensor.tanh, torch.tanh) and logits.expression.outer is None:
        return _apply_tanh(logits)
    return None


def _is_scale(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _map_elements(
    logits: DeferredLogits, transform: Transform, pullback: Transform, expression: _Expression, dtype: torch.dtype
) -> Tensor:
    if expression.call.is_traced:
        return _wrap_traced(transform(logits), expression)
    placeholder = _DeferredCopy.apply(logits, logits.shape, dtype, pullback)
    meta_tensor = torch.empty(logits.shape, device="meta")
    return _wrap_placeholder(placeholder, expression, meta_tensor, lambda: transform(logits))


def _convert(logits: DeferredLogits, dtype: torch.dtype) -> Tensor | None:
    if dtype is logits.dtype:
        return logits
    if dtype is not torch.float32:
        return None
    return _map_elements(logits, lambda z: z.to(dtype), lambda grad: grad, logits.expression, dtype)


def _scale(logits: DeferredLogits, transform: Transform, factor: float) -> Tensor:
    call, hidden, inner, outer = logits.expression
    if outer is None:
        expression = _Expression(call, hidden, inner * factor, None)
    else:
        expression = _Expression(call, hidden, inner, outer * factor)
    return _map_elements(logits, transform, transform, expression, logits.dtype)


def _apply_tanh(logits: DeferredLogits) -> Tensor:
    call, hidden, inner, _ = logits.expression
    version = None if call.is_traced else private_api.get_version(logits)

    def pull_back(grad: Tensor) -> Tensor:
        materialize_all(logits)
        if private_api.get_version(logits) != version:
            raise RuntimeError("the logits of a fused head were modified in place after tanh was applied to them")
        return torch.ops.aten.tanh_backward(grad, logits.tanh())

    return _map_elements(logits, torch.tanh, pull_back, _Expression(call, hidden, inner, 1.0), logits.dtype)


def _rearrange(logits: DeferredLogits, transform: Transform, hidden: Tensor) -> Tensor:
    """Apply a `transform` that selects or regroups rows. `hidden` has the same rows as the result."""
    call, _, inner, outer = logits.expression
    expression = _Expression(call, hidden, inner, outer)
    if call.is_traced:
        return _wrap_traced(transform(logits), expression)
    meta_tensor = transform(logits.meta_tensor)
    if meta_tensor is logits.meta_tensor:
        return logits
    if private_api.get_view_base(meta_tensor) is None:
        shape = logits.shape
        placeholder = _DeferredCopy.apply(logits, meta_tensor.shape, logits.dtype, lambda grad: grad.reshape(shape))
    else:  # a view of the placeholder, so that autograd tracks in-place operations on either tensor
        placeholder = transform(logits)
    return _wrap_placeholder(placeholder, expression, meta_tensor, lambda: transform(logits))


def _reshape(logits: DeferredLogits, args: Sequence[Any], is_view: bool) -> Tensor | None:
    shape = tuple(args[0]) if len(args) == 1 and isinstance(args[0], (tuple, list)) else tuple(args)
    if len(shape) != 2:
        return None
    row_count = math.prod(logits.shape[:-1])
    if shape[1] != logits.shape[-1] and shape != (row_count, -1):
        return None
    hidden = logits.expression.hidden
    rows = hidden.reshape(row_count, hidden.shape[-1])
    return _rearrange(logits, lambda z: z.view(shape) if is_view else z.reshape(shape), rows)


def _flatten(logits: DeferredLogits, start_dim: int = 0, end_dim: int = -1) -> Tensor | None:
    if end_dim in (-1, logits.ndim - 1):
        return None
    hidden = logits.expression.hidden.flatten(start_dim, end_dim)
    return _rearrange(logits, lambda z: z.flatten(start_dim, end_dim), hidden)


def _slice(logits: DeferredLogits, index: Any) -> Tensor | None:
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or not all(part is Ellipsis or isinstance(part, slice) for part in parts):
        return None
    keeps_classes = parts[-1] == slice(None) or (len(parts) < logits.ndim and Ellipsis not in parts)
    return _rearrange(logits, lambda z: z[index], logits.expression.hidden[index]) if keeps_classes else None


def _compute_loss(
    logits: DeferredLogits, target: Tensor, size_average: object = None, reduce: object = None, **options: object
) -> Tensor | None:
    has_class_indices = isinstance(target, Tensor) and target.dtype is torch.int64 and logits.ndim == 2
    if not has_class_indices or size_average is not None or reduce is not None:
        return None
    call, hidden, inner, outer = logits.expression
    call.check_versions()
    bias = call.bias
    scale = inner * (outer or 1)
    if abs(scale - 1) > 1e-12:
        hidden = hidden * scale
        bias = None if bias is None else bias * scale
    # Autocast runs `F.cross_entropy` in float32.
    dtype = torch.float32 if dispatch_state.get_autocast_dtype(logits.device.type, logits.dtype) else logits.dtype
    with call.restore_autocast():
        loss = linear_loss.run(hidden, call.weight, target, bias, options | {"softcap": outer}, False, dtype)
    return loss.to(dtype)
