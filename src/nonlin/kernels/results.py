"""Conventions for a kernel's results: one array or a tuple, the `out` argument, and keys for intermediate values."""

from __future__ import annotations

from collections.abc import Sequence

from nonlin.ir.graph import Expr
from nonlin.kernels.operand_spec import Shape, get_shape

# Identifies a value when a kernel is divided into several: a variable that a later kernel reads, or the index of an
# output of the original kernel.
type ValueKey = Expr | int


def check_out(out: object, array_class: type, class_description: str, dtype: object, shape: Shape) -> None:
    """Raise unless `out` is an `array_class` with the result's `shape` and `dtype` (the array library's own)."""
    if not isinstance(out, array_class):
        raise TypeError(f"out must be {class_description} to match the input, got {type(out).__name__}")
    out_dtype = out.dtype  # type: ignore[attr-defined]
    if getattr(out_dtype, "type", out_dtype) != getattr(dtype, "type", dtype):  # ignores NumPy's byte order
        raise TypeError(f"out has type {out_dtype}, but the result has dtype {dtype}")
    if get_shape(out) != shape:
        raise ValueError(f"out has shape {get_shape(out)}, but the result has shape {shape}")


def as_tuple[ArrayT](results: ArrayT | tuple[ArrayT, ...]) -> tuple[ArrayT, ...]:
    """Normalize a runner's return value, which is one array or a tuple of several, to a tuple."""
    return results if type(results) is tuple else (results,)  # type: ignore[return-value]


def unwrap_single_result[ArrayT](results: Sequence[ArrayT]) -> ArrayT | tuple[ArrayT, ...]:
    """Convert `results` to a runner's return value. This is the inverse of `as_tuple`."""
    return tuple(results) if len(results) > 1 else results[0]
