"""The interface between CPU tensors and native kernels: reading their memory, and allocating outputs."""

import logging
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from nonlin.backends.cpu import memory_pool
from nonlin.backends.cpu.native_function import ArrayInterface
from nonlin.backends.cpu.runtime.tensors import register_tensor_types
from nonlin.interop.torch import decomposition, dispatch_state, openmp, private_api
from nonlin.interop.torch.devices import FORCE_TRITON_VARIABLE
from nonlin.interop.torch.dtypes import NUMPY_DTYPES, to_torch_dtype
from nonlin.kernels.dtypes import DType
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.operand_spec import OperandSpec, Shape
from nonlin.kernels.results import as_tuple, unwrap_single_result

logger = logging.getLogger(__name__)

_EMPTY_TENSOR_ADDRESS = 64  # An empty tensor's data pointer is null, which NumPy does not accept.

register_tensor_types(
    (*dispatch_state.PLAIN_TENSOR_TYPES, torch.dtype),
    Tensor.is_neg,
    dispatch_state.CACHE_KEY_PROBES,
    "requires_grad",
    FORCE_TRITON_VARIABLE.encode(),
)


class _StorageBlock(memory_pool.Block):
    """A storage in the memory pool. It is replaced if a tensor resizes it or shares it with another process."""

    def __init__(self, size: int) -> None:
        self._allocate_storage(size)
        self._counts_when_free = self._get_reference_counts()

    def _allocate_storage(self, size: int) -> None:
        self.size = size
        self.storage = UntypedStorage(size, device="cpu")

    def _get_reference_counts(self) -> tuple[int, int]:
        """A tensor on the storage increments the first count, and a Python reference to the storage the second."""
        return private_api.get_storage_use_count(self.storage), sys.getrefcount(self.storage)

    def is_free(self) -> bool:
        if self._get_reference_counts() != self._counts_when_free:
            return False
        if self.storage.nbytes() != self.size or self.storage.is_shared() or not self.storage.resizable():
            self._allocate_storage(self.size)
        return True

    def make_tensor_like(self, meta_tensor: Tensor) -> Tensor:
        if self.size != meta_tensor.nbytes:  # torch.save would write the stale bytes at the end of a longer storage.
            self._allocate_storage(meta_tensor.nbytes)
        return meta_tensor.new_empty(0, device="cpu").set_(self.storage, 0, meta_tensor.shape, meta_tensor.stride())


class TensorInterface(ArrayInterface):
    min_pooled_bytes = 2**23  # below this, moving a tensor to a pooled storage costs a tenth of a cheap kernel

    def get_parallel_for_address(self) -> int:
        return openmp.compile_parallel_for() or super().get_parallel_for_address()

    def as_numpy(self, array: Tensor | NDArray[np.generic]) -> NDArray[np.generic]:
        """Return a NumPy view of the tensor. `Tensor.numpy` would make its storage permanently non-resizable."""
        if not isinstance(array, Tensor):
            return array
        itemsize = array.element_size()
        interface = {
            "data": (array.data_ptr() or _EMPTY_TENSOR_ADDRESS, False),
            "typestr": f"<u{itemsize}",
            "version": 3,
            "shape": tuple(array.shape),
            "strides": tuple(itemsize * stride for stride in array.stride()),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).view(NUMPY_DTYPES[array.dtype])

    def get_fast_allocator(self, output: OperandSpec, layout_input: OperandSpec | None) -> Callable[..., Tensor] | None:
        dtype = to_torch_dtype(output.dtype)
        if layout_input is not None:  # `empty_like` preserves the input's memory format, such as channels-last.
            return torch.empty_like if layout_input.dtype == output.dtype else partial(torch.empty_like, dtype=dtype)
        if output.spanned_axes:
            return None
        return partial(torch.empty_like, torch.empty([1] * len(output.axes), dtype=dtype, device="cpu"))

    def allocate(self, shape: Shape, dtype: DType, layout_input: object) -> Tensor:
        """Allocate an output. A large one reuses the storage of a freed output, whose pages are already mapped."""
        allocate: Callable[..., Tensor]
        if isinstance(layout_input, Tensor):
            allocate = partial(torch.empty_like, layout_input)
        else:
            allocate = partial(torch.empty, shape)
        byte_count = math.prod(shape) * dtype.itemsize
        if not self.min_pooled_bytes <= byte_count <= memory_pool.MAX_POOL_BYTES or memory_pool.pool_users:
            return allocate(dtype=to_torch_dtype(dtype), device="cpu")
        meta_tensor = allocate(dtype=to_torch_dtype(dtype), device="meta")
        return memory_pool.use_block(_StorageBlock, byte_count, lambda block: block.make_tensor_like(meta_tensor))

    def check_out(self, spec: KernelSpec, inputs: Sequence[object], out: object) -> None:
        """Do nothing: `TensorKernel.apply_with_out` has checked `out`."""

    def run_fallback(self, spec: KernelSpec, *operands: Tensor) -> Tensor | tuple[Tensor, ...]:
        logger.debug("using decomposed operations: a CPU kernel cannot read an operand from its storage")
        input_count = len(spec.inputs)
        first_output, *other_outputs = as_tuple(decomposition.build_runner(spec)(*operands[:input_count]))
        if len(operands) > input_count:
            first_output = operands[-1].copy_(first_output)
        return unwrap_single_result([first_output, *other_outputs])
