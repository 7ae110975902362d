"""The supported dtypes and their promotion rules. Every array library's dtypes are represented by NumPy's."""

import numpy as np

from nonlin.ir.elementary import Precision

DType = np.dtype[np.generic]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT64: DType = np.dtype(np.int64)
# NumPy has no bfloat16, but it names a void dtype after its class and bit width, and kernels need only the name.
BFLOAT16: DType = np.dtype((type("bfloat", (np.void,), {}), 2))


def get_kind(dtype: DType) -> str:
    """Return NumPy's kind code, with "f" for bfloat16 and "g" for long double. Supported kinds are f, i, u and b."""
    if dtype.kind == "f":
        return "f" if dtype.itemsize <= 8 else "g"
    return "f" if dtype.kind == "V" and dtype.name == "bfloat16" else dtype.kind


def get_working_dtype(precision: Precision) -> DType:
    """Return the dtype in which a kernel of this precision computes."""
    return FLOAT32 if precision.bits == 32 else FLOAT64


def round_to_half(dtype: DType, value: float) -> float:
    """Round `value` to float32 and then to `dtype` (float16 or bfloat16), as a kernel does when it stores a result."""
    with np.errstate(all="ignore"):
        if dtype.name == "float16":
            return float(np.float16(np.float32(value)))
        significand, exponent = np.frexp(np.float32(value))
        return float(np.ldexp(np.rint(significand * 256) / 256, exponent))


def promote(first: DType, second: DType) -> DType:
    """Return the common dtype by NumPy's rules, extended to bfloat16."""
    if first == second:
        return first
    if "V" in (first.kind, second.kind):
        # bfloat16 represents booleans and 8-bit integers exactly. With any other dtype it promotes as float32.
        bfloat16, other = (first, second) if first.kind == "V" else (second, first)
        return bfloat16 if other.itemsize == 1 else np.promote_types(FLOAT32, other)
    return np.promote_types(first, second)
