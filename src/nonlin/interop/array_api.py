"""Arrays of any library that implements the Array API standard, computed with that library's operations."""

from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from nonlin.array_types import Array, Operand, Runner
from nonlin.backends.evaluator import Evaluator
from nonlin.kernels import dtypes
from nonlin.kernels.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.output_reduction import build_reducing_runner
from nonlin.kernels.results import as_tuple, check_out, unwrap_single_result
from nonlin.operations.array_adapter import ArrayAdapter
from nonlin.operations.calls import Call, CallResult, CallRunner
from nonlin.operations.prepared_calls import run_on_adapter
from nonlin.operations.validation import Check, enforce_check


@dataclass(frozen=True, kw_only=True)
class ArrayApiAdapter(ArrayAdapter[Array]):
    library: ModuleType
    array_type: type
    device: object

    @property
    def xp(self) -> SimpleNamespace:
        """The library's namespace, with creation functions that allocate on `device`."""
        creation_functions = {
            name: partial(getattr(self.library, name), device=self.device) for name in ("asarray", "arange")
        }
        return SimpleNamespace(**vars(self.library) | creation_functions)

    @property
    def _widest_library_float(self) -> object:
        return getattr(self.library, self.widest_float.name)

    def asarray(self, value: object) -> Array:
        if not isinstance(value, self.array_type):
            value = np.asarray(value)
            if dtypes.get_kind(value.dtype) not in "fiub":
                return value
        is_numpy_float64 = isinstance(value, np.ndarray) and value.dtype == FLOAT64
        dtype = self._widest_library_float if is_numpy_float64 else None
        return self.library.asarray(value, dtype=dtype, device=self.device)

    def get_dtype(self, array: Array) -> DType:
        if isinstance(array, np.ndarray):
            return array.dtype
        xp = self.library
        dtype = array.dtype
        if "bfloat" in str(dtype):
            return BFLOAT16
        if xp.isdtype(dtype, "real floating"):
            return np.dtype(f"float{xp.finfo(dtype).bits}")
        if xp.isdtype(dtype, "signed integer"):
            return np.dtype(f"int{xp.iinfo(dtype).bits}")
        if xp.isdtype(dtype, "unsigned integer"):
            return np.dtype(f"uint{xp.iinfo(dtype).bits}")
        if xp.isdtype(dtype, "complex floating"):
            return np.dtype(complex)
        return np.dtype(bool if xp.isdtype(dtype, "bool") else object)

    def defer_check(self, check: Check, first: Array, *others: Operand) -> Array:
        """Run the check immediately. If it fails, raise its error for the first invalid element."""
        xp = self.library
        operands = [x if type(x) is float else xp.astype(x, self._widest_library_float) for x in (first, *others)]
        is_valid = check.is_satisfied(*operands)
        if not xp.all(is_valid):
            invalid_values = (
                x if type(x) is float else float(xp.broadcast_to(x, is_valid.shape)[~is_valid][0]) for x in operands
            )
            enforce_check(check, *invalid_values)
        return first

    def build_runner(self, spec: KernelSpec, has_out: bool) -> Runner[Array]:
        xp = self.xp
        evaluate = build_reducing_runner(
            spec, lambda part: lambda *inputs: Evaluator(xp, self.widest_float, part, inputs).run()
        )

        def run(*operands: Any) -> Array | tuple[Array, ...]:
            with np.errstate(all="ignore"):  # A library built on NumPy would warn about unselected branches.
                first_output, *other_outputs = as_tuple(evaluate(*operands[: len(spec.inputs)]))
            if not has_out:
                return unwrap_single_result([first_output, *other_outputs])
            out = operands[-1]
            check_out(out, self.array_type, f"a {self.array_type.__name__}", first_output.dtype, first_output.shape)
            out[...] = first_output
            return unwrap_single_result([out, *other_outputs])

        return run


def apply(call: Call, run: CallRunner) -> CallResult:
    array = next(
        operand
        for operand in call.operands.values()
        if hasattr(operand, "__array_namespace__") and not isinstance(operand, np.ndarray | np.generic)
    )
    xp = array.__array_namespace__()
    has_float64 = "float64" in xp.__array_namespace_info__().dtypes(device=array.device)
    adapter = ArrayApiAdapter(
        widest_float=FLOAT64 if has_float64 else FLOAT32, library=xp, array_type=type(array), device=array.device
    )
    return run_on_adapter(adapter, call)
