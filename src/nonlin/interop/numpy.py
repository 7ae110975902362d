"""NumPy arrays, and anything that `np.asarray` accepts, on the CPU backend."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from nonlin.array_types import Runner
from nonlin.fork_safety import compile_lock
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.operand_spec import OperandSpec
from nonlin.operations.array_adapter import ArrayAdapter
from nonlin.operations.calls import Call, CallResult, CallRunner
from nonlin.operations.prepared_calls import run_on_adapter


@dataclass(frozen=True)
class NumPyAdapter(ArrayAdapter[np.ndarray]):
    is_readable: bool = True
    is_serial: bool = False  # kernels use no worker threads

    def asarray(self, value: object) -> np.ndarray:
        return np.asarray(value)

    def build_runner(self, spec: KernelSpec, has_out: bool) -> Runner[np.ndarray]:
        # This loads LLVM. A child that is forked during an import would deadlock on the import lock.
        with compile_lock:
            from nonlin.backends.cpu import native_function, planner
        return planner.build_runner(spec, native_function.ArrayInterface(self.is_serial), has_out)

    def supports_native_cache(self) -> bool:
        return True

    def get_result_converter(self, operand: OperandSpec) -> Callable[[np.ndarray], object] | None:
        """Convert a 0-dimensional result to a NumPy scalar."""
        return None if operand.axes else itemgetter(())


NUMPY = NumPyAdapter()
SERIAL_NUMPY = NumPyAdapter(is_serial=True)


def apply(call: Call, run: CallRunner) -> CallResult:
    result = run_on_adapter(SERIAL_NUMPY if call.is_serial else NUMPY, call)
    if (
        isinstance(call.main_input, np.ndarray) and not call.main_input.ndim
    ):  # A 0-dimensional array gives arrays, not scalars.
        return result.wrap_arrays(lambda y, _: np.asanyarray(y))
    return result
