"""The interface between call preparation and an array library. `interop` implements it for each library."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np

from nonlin.array_types import Array, Runner
from nonlin.kernels import dtypes
from nonlin.kernels.dtypes import FLOAT64, DType
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.operand_spec import OperandSpec
from nonlin.operations.validation import Check


@dataclass(frozen=True)
class ArrayAdapter[ArrayT]:
    """An array library, together with its mode at the time of a call (device, autocast, tracing, ...).

    An adapter is part of a call's signature, so calls share a prepared call only if their adapters are equal.
    """

    xp: ClassVar[Any] = np  # the library's Array API namespace
    is_lazy: ClassVar[bool] = False  # its arrays need not fit in memory
    default_float: DType = FLOAT64
    widest_float: DType = FLOAT64
    is_readable: bool = False  # CPU kernels can read its arrays' values during the call

    def asarray(self, value: object) -> ArrayT | np.ndarray:
        """Convert `value` to the library's array. Non-numeric data becomes a NumPy array, and is rejected later."""
        raise NotImplementedError

    def build_runner(self, spec: KernelSpec, has_out: bool) -> Runner[ArrayT]:
        """Return a function that takes the inputs of `spec` and, if `has_out`, an array for its first output."""
        raise NotImplementedError

    def unstack(self, array: ArrayT) -> Sequence[ArrayT]:
        """Split `array` along its first axis."""
        indexable = cast(Array, array)
        return [indexable[index, ...] for index in range(indexable.shape[0])]

    def to_numpy_dtype(self, dtype: object) -> DType:
        """Convert one of the library's dtypes to NumPy's equivalent."""
        return self.get_dtype(self.xp.empty((0,), dtype=dtype))

    def get_dtype(self, array: ArrayT) -> DType:
        """Return the dtype of `array` as a NumPy dtype."""
        return cast(np.ndarray, array).dtype

    def supports_native_cache(self) -> bool:
        """Return whether the key of the native dispatch cache covers every field of this adapter."""
        return False

    def can_check(self, names: Collection[str]) -> bool:
        """Return whether a call can raise for invalid values of these operands. If not, such values give NaN."""
        return True

    def defer_check(self, check: Check, first: ArrayT, *others: ArrayT | float) -> ArrayT:
        """Run or schedule `check`, and return the array that replaces `first`. Only called if not `is_readable`."""
        return first

    def get_result_converter(self, operand: OperandSpec) -> Callable[[ArrayT], object] | None:
        """Return a function to apply to a result before the caller receives it, if one is needed."""
        return None

    def affects_result_dtype(self, role: str, dtype: DType) -> bool:
        """Return whether an operand takes part in dtype promotion. `Symbol` describes the roles."""
        return role in ("data", "parameter") or (role == "label" and dtypes.get_kind(dtype) == "f")

    def get_result_dtype(self, operands: Iterable[tuple[str, OperandSpec]]) -> DType:
        """Promote the dtypes of (role, operand) pairs.

        A 0-d array is ignored like a Python scalar, unless it is the first operand or a label.
        """
        result_dtype = None
        for index, (role, operand) in enumerate(operands):
            dtype = operand.dtype
            if dtype is None or not self.affects_result_dtype(role, dtype):
                continue
            if index > 0 and not operand.axes and role != "label":
                continue
            if dtypes.get_kind(dtype) != "f" and role != "parameter":
                dtype = self.default_float
            elif dtype.kind != "V":
                dtype = np.dtype(dtype.type)  # native byte order
            result_dtype = dtype if result_dtype is None else dtypes.promote(result_dtype, dtype)
        if result_dtype is None or dtypes.get_kind(result_dtype) != "f":
            result_dtype = self.default_float
        return self.widest_float if result_dtype == FLOAT64 else result_dtype
