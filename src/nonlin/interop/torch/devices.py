"""Detection of the devices for which nonlin can generate kernels."""

import warnings
from functools import cache
from importlib.util import find_spec

import torch

from nonlin.interop.torch import private_api
from nonlin.ir.graph import make_variable
from nonlin.ir.primitives import exp
from nonlin.ir.program import Program
from nonlin.kernels.dtypes import FLOAT32
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.operand_spec import OperandSpec

FORCE_TRITON_VARIABLE = "NONLIN_FORCE_TRITON"  # if this environment variable is 1, CPU tensors use Triton too


@cache
def has_kernels(device: torch.device) -> bool:
    """Return whether a backend supports `device`.

    Triton can be installed but unusable, without a C compiler or on an old GPU, so this launches a test kernel.
    """
    if device.type != "cuda":
        return device.type == "cpu"
    if not (torch.cuda.is_available() and find_spec("triton")):
        return False
    try:
        with private_api.disable_dispatch_modes():
            _launch_test_kernel(device)
    except Exception as error:  # Triton's failures have no common base class.
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"Triton cannot run on {device}, so nonlin uses PyTorch's operations there. {reason}", stacklevel=2
        )
        return False
    return True


def _launch_test_kernel(device: torch.device) -> None:
    from nonlin.backends import triton

    x = make_variable("x")
    operand_specs = (OperandSpec.from_shape(FLOAT32, (2,)),)
    spec = KernelSpec(Program((x,), (exp(x),), (False,)), operand_specs, operand_specs, (), FLOAT32)
    triton.build_triton_runner(spec)(torch.zeros(2, dtype=torch.float32, device=device))
