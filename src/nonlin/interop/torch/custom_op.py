"""A `KernelSpec` as one custom operator, which is opaque to `torch.compile` and dispatch modes and has no derivative.

A graph holds the serialized spec as a string, so it can always rebuild the kernel: after the activation has been
freed, or in a later process that reads the graph from disk. The graph therefore need not keep anything alive.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from nonlin.array_types import Runner
from nonlin.caching import MAX_CACHE_ENTRIES
from nonlin.interop.torch import private_api
from nonlin.interop.torch.dispatch_state import PLAIN_TENSOR_TYPES, is_plain_eager_mode
from nonlin.interop.torch.dtypes import to_torch_dtype
from nonlin.interop.torch.kernels import build_device_runner
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.results import unwrap_single_result

# The operator's arguments are (key, operands, numbers). Each None in `operands` stands for the next of `numbers`.
type _Implementation = Callable[[str, list[Tensor | None], list[float]], list[Tensor]]


class OperatorKernel:
    """The kernel that the operator runs for one `key`. The `TensorKernel` that registered it keeps it alive."""

    def __init__(self, key: str, spec: KernelSpec, device: torch.device, forces_triton: bool) -> None:
        self.key = key
        self.spec = spec
        self.device = device
        self.forces_triton = forces_triton
        # For each output, the index of the input whose memory layout it takes, or -1.
        self.layout_indices = [spec.find_layout_input(index) for index in range(len(spec.outputs))]

    @cached_property
    def run(self) -> Runner[Tensor]:
        return build_device_runner(self.spec, self.device, self.forces_triton)


_kernels: WeakValueDictionary[str, OperatorKernel] = WeakValueDictionary()
_DIRECT_OPERAND_TYPES = frozenset([*PLAIN_TENSOR_TYPES, type(None)])


def register_kernel(spec: KernelSpec, device: torch.device, forces_triton: bool) -> OperatorKernel:
    backend = "triton" if forces_triton else "default"
    key = f"{device} {backend} {spec.serialize()}"
    return _kernels.setdefault(key, OperatorKernel(key, spec, device, forces_triton))


@lru_cache(MAX_CACHE_ENTRIES)  # keeps the kernels of graphs that have outlived their activations
def _rebuild_kernel(key: str) -> OperatorKernel:
    device, backend, serialized_spec = key.split()
    kernel = OperatorKernel(key, KernelSpec.deserialize(serialized_spec), torch.device(device), backend == "triton")
    _kernels[key] = kernel
    return kernel


def call_operator(kernel: OperatorKernel, operands: Sequence[Tensor | float]) -> Tensor | tuple[Tensor, ...]:
    tensors: list[Tensor | None] = []
    numbers = []
    for operand in operands:
        if type(operand) is float:
            tensors.append(None)
            numbers.append(operand)
        elif isinstance(operand, Tensor):
            tensors.append(operand)
        else:  # a symbolic size, such as a row count
            tensors.append(torch.full((), operand, dtype=torch.float64, device=kernel.device))
    return unwrap_single_result(torch.ops.nonlin.launch(kernel.key, tensors, numbers))


def _run_kernel(key: str, operands: list[Tensor | None], numbers: list[float]) -> list[Tensor]:
    kernel = _kernels.get(key) or _rebuild_kernel(key)
    if numbers:
        remaining_numbers = iter(numbers)
        outputs = kernel.run(*[next(remaining_numbers) if operand is None else operand for operand in operands])
    else:
        outputs = kernel.run(*operands)
    if not isinstance(outputs, tuple):
        index = kernel.layout_indices[0]
        return [_match_layout(outputs, operands[index] if index >= 0 else None)]
    return [
        _match_layout(output, operands[index] if index >= 0 else None)
        for output, index in zip(outputs, kernel.layout_indices, strict=True)
    ]


def _match_layout(output: Tensor, layout_input: Tensor | None) -> Tensor:
    """Return `output` with the strides that `_make_fake_outputs` reports. It nearly always has them already."""
    if layout_input is None or layout_input.is_contiguous():
        return output.contiguous()
    expected = torch.empty_like(layout_input, dtype=output.dtype)
    return output if output.stride() == expected.stride() else expected.copy_(output)


def _make_fake_outputs(key: str, operands: list[Tensor | None], numbers: list[float]) -> list[Tensor]:
    kernel = _kernels.get(key) or _rebuild_kernel(key)
    first_tensor = next(operand for operand in operands if operand is not None)
    outputs = []
    for output_index, layout_index in enumerate(kernel.layout_indices):
        dtype = to_torch_dtype(kernel.spec.outputs[output_index].dtype)
        layout_input = operands[layout_index] if layout_index >= 0 else None
        if layout_input is None:
            shape = kernel.spec.compute_output_shape(output_index, operands)
            outputs.append(first_tensor.new_empty(shape, dtype=dtype))
        else:
            outputs.append(torch.empty_like(layout_input, dtype=dtype))
    return outputs


def _add_dispatcher_bypass(dispatch: _Implementation) -> _Implementation:
    """Inductor's code calls the result. A round trip through the dispatcher to Python would take 3 microseconds."""

    def call(key: str, operands: list[Tensor | None], numbers: list[float]) -> list[Tensor]:
        if _DIRECT_OPERAND_TYPES.issuperset(map(type, operands)) and is_plain_eager_mode():
            return _run_kernel(key, operands, numbers)
        return dispatch(key, operands, numbers)

    return call


_library = torch.library.Library("nonlin", "DEF")
_library.define("launch(str key, Tensor?[] operands, float[] numbers) -> Tensor[]")
_library.impl("launch", _run_kernel, "CompositeExplicitAutograd")
_library.impl("launch", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("nonlin::launch", _make_fake_outputs, lib=_library)
private_api.wrap_operator_call(torch.ops.nonlin.launch.default, _add_dispatcher_bypass)
