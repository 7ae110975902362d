"""`linear_cross_entropy`: its arguments, and its NumPy form. Tensors and JAX's arrays have a file each."""

import importlib
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from nonlin.dispatch.binding import bind_arguments
from nonlin.functions.losses import cross_entropy
from nonlin.interop.numpy import NUMPY
from nonlin.kernels.operand_spec import OperandSpec
from nonlin.layers.head import BY_ROW, Head, sweep
from nonlin.operations.calls import as_array, check_parameters, is_number


class LinearCrossEntropy:
    """`cross_entropy(hidden @ head.T + bias, target)`, with its options, in which the logits never exist whole.

    `hidden` is (..., features), `head` is (classes, features), and `target` holds class indices.
    """

    def __call__(self, hidden: Any, head: Any, target: Any, bias: Any = None, **options: Any) -> Any:
        return run(hidden, head, target, bias, options, with_gradients=False)

    def value_and_grad(self, hidden: Any, head: Any, target: Any, bias: Any = None, **options: Any) -> Any:
        """The loss, and its gradients (of the losses' sum, for reduction="none") in hidden, head and any bias."""
        return run(hidden, head, target, bias, options, with_gradients=True)

    def __reduce__(self) -> str:
        return "linear_cross_entropy"

    __repr__ = __reduce__


linear_cross_entropy = LinearCrossEntropy()


def run(hidden: Any, head: Any, target: Any, bias: Any, options: Any, with_gradients: bool, dtype: Any = None) -> Any:
    """`dtype` is the loss's, if it is not to follow from the operands."""
    host = _host_of(hidden, head, bias)
    options = bind_arguments(cross_entropy.operation, (), (), options)
    reduction, axis = options.pop("reduction", "mean"), options.pop("axis", -1)
    options = {"ignore_index": -100} | {name: value for name, value in options.items() if value is not None}
    options = {name: value.item() if _is_numpy_scalar(value) else value for name, value in options.items()}
    if isinstance(target, np.ma.MaskedArray) and target.dtype.kind in "iu":
        target = np.ma.filled(target.astype(np.int64), options["ignore_index"])
    named = {"hidden": hidden, "head": head, "bias": bias, "target": target, **options}
    _check_containers(named)
    arrays = {k: v for k, v in named.items() if v is not None and (k not in options or not is_number(v))}
    named |= host.converted(arrays)
    call = Head._make([*map(named.pop, Head._fields[:4]), named])
    _check(call, reduction, axis)
    shape, rows = call.hidden.shape, math.prod(call.target.shape)

    def joined(value: Any) -> Any:
        if getattr(value, "ndim", 0) < 2:
            return value[None] if getattr(value, "ndim", 0) else value
        return host.xp.broadcast_to(value, (*shape[:-1], value.shape[-1])).reshape(rows, value.shape[-1])

    options = {name: joined(value) if name in BY_ROW else value for name, value in call.options.items()}
    flat = call._replace(hidden=call.hidden.reshape(rows, shape[-1]), target=call.target.reshape(rows), options=options)
    loss, gradients = host.compute(flat, reduction, with_gradients, dtype)
    loss = loss.reshape(shape[:-1]) if reduction == "none" else loss
    return (loss, (gradients[0].reshape(shape), *gradients[1 : 2 + (bias is not None)])) if with_gradients else loss


def _is_numpy_scalar(value: object) -> bool:
    return isinstance(value, np.generic) and is_number(value)


def _check_containers(operands: Mapping[str, object]) -> None:
    """Reject the masks and labels that conversion to a plain array would discard."""
    for name, value in operands.items():
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise TypeError(f"{name} has masked elements, but linear_cross_entropy supports a mask only on target")
    labeled = [name for name, value in operands.items() if hasattr(value, "loc")]  # pandas and xarray
    if len(labeled) > 1:
        raise TypeError(f"linear_cross_entropy does not align the labels of {labeled}; convert them with to_numpy()")


def _host_of(*arrays: Any) -> Any:
    """The module that has `xp`, `converted` and `compute` for these arrays."""
    if "torch" in sys.modules and any(isinstance(x, sys.modules["torch"].Tensor) for x in arrays):
        from nonlin.layers import tensors

        return tensors
    if "jax" in sys.modules and any(isinstance(x, sys.modules["jax"].Array) for x in arrays):
        return importlib.import_module("nonlin.layers.jax_arrays")
    return _NumPy


def _check(call: Head, reduction: str, axis: Any) -> None:
    hidden, head, bias, target, options = call
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if head.ndim != 2 or not hidden.ndim or hidden.shape[-1] != head.shape[1]:
        shapes = tuple(hidden.shape), tuple(head.shape)
        raise ValueError("hidden must be (..., features) and head (classes, features), not {} and {}".format(*shapes))
    if axis not in (-1, hidden.ndim - 1):
        raise ValueError(f"the classes are on the last axis of hidden @ head.T, so axis cannot be {axis}")
    if "int" not in str(target.dtype) and 0 not in target.shape:
        raise TypeError(f"target must hold class indices (integers), not {target.dtype}")
    needed = {
        "target": (target, hidden.shape[:-1]),
        "bias": (bias, head.shape[:1]),
        "weight": (options.get("weight"), head.shape[:1]),
    }
    for name, (value, shape) in needed.items():
        if getattr(value, "shape", shape) != shape:
            raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(value.shape)}")
    check_parameters(cross_entropy.operation, {k: float(v) for k, v in options.items() if k in BY_ROW and is_number(v)})


class _NumPy:
    xp = np

    @staticmethod
    def converted(arrays: dict[str, Any]) -> dict[str, Any]:
        return {name: as_array(NUMPY, name, value) for name, value in arrays.items()}

    @staticmethod
    def compute(call: Head, reduction: str, with_gradients: bool, dtype: Any) -> tuple[Any, Any]:
        given = [x for x in call[:3] if x is not None]
        dtype = NUMPY.get_result_dtype(("data", OperandSpec.from_shape(x.dtype, x.shape)) for x in given)
        working = np.promote_types(dtype, np.float32)  # BLAS has no half precision
        call = call._replace(
            **{name: x.astype(working, copy=False) for name, x in zip(call._fields, given, strict=False)}
        )
        call = call.rescale_weights(np, working) if reduction == "mean" else call
        share = call.share(np, reduction, working)
        grad = np.full(len(call.target), share, working)
        losses, *gradients = sweep(np, call, grad, (with_gradients, with_gradients, with_gradients and len(given) > 2))
        loss = losses if reduction == "none" else np.sum(losses * share)
        return loss.astype(dtype), [x.astype(dtype, copy=False) for x in gradients if x is not None]
