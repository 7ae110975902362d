"""Execution of kernels in Triton's interpreter, for tests without a GPU.

The source is the same as on a GPU, but `tl` is a proxy that overrides the functions that the interpreter gets wrong.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from nonlin.array_types import FloatArray
from nonlin.backends.cpu.planner import build_kernel
from nonlin.ir.graph import make_variable
from nonlin.ir.primitives import fma
from nonlin.ir.program import Program
from nonlin.kernels.dtypes import DType
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.operand_spec import OperandSpec

_FMA_INPUTS = tuple(map(make_variable, "abc"))
_FMA_PROGRAM = Program(_FMA_INPUTS, (fma(*_FMA_INPUTS),), (False,))
_PTX_FUNCTIONS: dict[str, np.ufunc] = {"ex2": np.exp2, "rcp": np.reciprocal}
_MIN_NORMAL_FLOAT32 = 2.0**-126
_BFLOAT16_NAN_BITS = 0x7FFF
_interpreter_lock = threading.Lock()  # the interpreter patches `triton.language` while it runs


@cache
def _build_fma_kernel(dtype: DType) -> Callable[..., FloatArray]:
    vector = OperandSpec.from_shape(dtype, (2,))
    return build_kernel(KernelSpec(_FMA_PROGRAM, (vector,) * 3, (vector,), (), dtype))


def _wrap_array(data: NDArray[np.number], dtype: tl.dtype) -> tl.tensor:
    triton_type = tl.block_type(dtype, list(data.shape)) if data.ndim else dtype
    return tl.tensor(TensorHandle(np.atleast_1d(data), dtype), triton_type)


class _LanguageProxy:
    """`triton.language`, with the arithmetic of a GPU."""

    def __getattr__(self, name: str) -> object:
        return getattr(tl, name)

    def fma(self, *blocks: tl.tensor) -> tl.tensor:
        """Round once. The interpreter of Triton 3.6 rounds twice."""
        a, b, c = np.broadcast_arrays(*(block.handle.data for block in blocks))
        result = _build_fma_kernel(a.dtype)(a.ravel(), b.ravel(), c.ravel())
        return _wrap_array(result.reshape(a.shape), blocks[0].dtype)

    def cast(self, x: tl.tensor | int, dtype: tl.dtype) -> tl.tensor:
        """Round to the nearest bfloat16. The interpreter rounds toward 0, and misreads subnormal bfloat16 values."""
        if isinstance(x, int):
            return tl.full([], x, dtype)
        if dtype == tl.bfloat16:
            bits = x.handle.data.view(np.uint32)
            rounded_bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # ties to even
            rounded_bits = np.where(np.isnan(x.handle.data), _BFLOAT16_NAN_BITS, rounded_bits)
            return _wrap_array(rounded_bits.astype(np.uint16), dtype)
        if x.dtype == tl.bfloat16:
            return _wrap_array((x.handle.data.astype(np.uint32) << 16).view(np.float32), dtype)
        return x.to(dtype)

    def inline_asm_elementwise(self, assembly: str, constraints: str, blocks: list[tl.tensor], *_: object) -> tl.tensor:
        """Emulate `ex2` and `rcp`, which flush subnormal results to 0. The interpreter rejects inline assembly."""
        mnemonic = assembly.split(".")[0]
        result = _PTX_FUNCTIONS[mnemonic](blocks[0].handle.data)
        return _wrap_array(np.where(abs(result) < _MIN_NORMAL_FLOAT32, 0 * result, result), tl.float32)

    # Triton's own reductions can be interpreted only if TRITON_INTERPRET was set before Triton was imported.

    def sum(self, x: tl.tensor, axis: int | None = None, keep_dims: bool = False) -> tl.tensor:
        """Sum pairwise along either axis, which approximates the order of additions on a GPU."""
        if axis is None:
            return _wrap_array(x.handle.data.sum(), x.dtype)
        total = np.ascontiguousarray(np.moveaxis(x.handle.data, axis, -1)).sum(-1)
        return _wrap_array(np.expand_dims(total, axis) if keep_dims else total, x.dtype)

    def max(self, x: tl.tensor, axis: int | None = None, keep_dims: bool = False) -> tl.tensor:
        maximum = np.fmax.reduce(x.handle.data, axis)
        return _wrap_array(np.expand_dims(maximum, axis or 0) if keep_dims else maximum, x.dtype)

    def range(self, stop: tl.tensor) -> range:
        """With NumPy 2.4, the interpreter of Triton 3.6 cannot use a kernel argument as a loop bound."""
        return range(stop.handle.data.item())


# The interpreter requires the real `triton.language` module among a kernel's globals.
INTERPRETER_GLOBALS = {"tl": _LanguageProxy(), "libdevice": tl, "language": tl}


class InterpretedKernel:
    """A `LoadedKernel` that runs on CPU tensors."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = InterpretedFunction(function)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*arguments: object) -> None:
            with _interpreter_lock, np.errstate(all="ignore"):
                self._function[grid](*arguments)

        return launch
