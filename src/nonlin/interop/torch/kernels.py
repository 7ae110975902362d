"""Selection of the backend that runs a `KernelSpec` on real tensors."""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from nonlin.array_types import Runner
from nonlin.fork_safety import compile_lock
from nonlin.interop.torch import decomposition
from nonlin.interop.torch.devices import has_kernels
from nonlin.interop.torch.dispatch_state import is_in_memory
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.output_reduction import build_reducing_runner
from nonlin.optional_imports import require_module

logger = logging.getLogger(__name__)


@cache
def load_cpu_backend() -> Callable[[KernelSpec, bool], Runner[Tensor]]:
    """Load LLVM, register the tensor classes with native code, and return a function of `(spec, has_out)`."""
    with compile_lock:  # A child that is forked during an import would deadlock on the import lock.
        from nonlin.backends.cpu import planner
        from nonlin.interop.torch.memory import TensorInterface
    interface = TensorInterface()
    return lambda spec, has_out: planner.build_runner(spec, interface, has_out)


def build_device_runner(spec: KernelSpec, device: torch.device, forces_triton: bool) -> Runner[Tensor]:
    """Return a function that computes the outputs of `spec` on `device`, outside autograd and the dispatcher."""
    if device.type == "cpu" and not forces_triton:
        return load_cpu_backend()(spec, False)
    run_decomposed = decomposition.build_runner(spec)
    if not has_kernels(device):
        logger.debug("using decomposed operations: there are no kernels for device %s", device)
        return run_decomposed
    require_module("triton")
    from nonlin.backends import triton

    run_triton = build_reducing_runner(spec, triton.build_triton_runner)

    def run(*inputs: Tensor | float) -> Tensor | tuple[Tensor, ...]:
        if all(map(is_in_memory, inputs)):
            return run_triton(*inputs)
        logger.debug("using decomposed operations: a Triton kernel cannot read an operand from its storage")
        return run_decomposed(*inputs)

    return run
