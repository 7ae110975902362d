"""A pool of memory for large outputs. Page faults on new memory can cost several times as much as the computation."""

import math
import sys
import threading
from collections.abc import Callable, Sequence
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from nonlin.fork_safety import hold_across_fork
from nonlin.kernels.dtypes import DType

MIN_POOLED_BYTES = 2**20  # of one output
MAX_POOL_BYTES = 2**28  # of all blocks together
_ALIGNMENT = 64


class Block:
    """Memory for a NumPy array. A subclass holds the storage of a tensor."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = np.empty(size + _ALIGNMENT, np.uint8)
        self.offset = -self.memory.ctypes.data % _ALIGNMENT
        self._free_refcount = sys.getrefcount(self.memory)  # each array or view in the block adds a reference

    def is_free(self) -> bool:
        return sys.getrefcount(self.memory) == self._free_refcount


_blocks: list[Block] = []  # the most recently used is last
# While this set is not empty, tensors bypass the pool: an idle block would add to a training step's peak memory.
pool_users: WeakSet[object] = WeakSet()
_lock = threading.RLock()
hold_across_fork(_lock)


def use_block[B: Block, T](block_type: type[B], size: int, create_array: Callable[[B], T]) -> T:
    """Call `create_array` on a free or new block of at least `size` bytes. Its result must keep the block in use."""
    max_size = size + size // 8
    with _lock:
        for block in reversed(_blocks):
            if type(block) is block_type and size <= block.size <= max_size and block.is_free():
                _blocks.remove(block)
                break
        else:
            while size + sum(block.size for block in _blocks) > MAX_POOL_BYTES:
                del _blocks[0]
            block = block_type(size)
        _blocks.append(block)
        return create_array(block)


def allocate(shape: Sequence[int], dtype: DType, strides: Sequence[int] | None = None) -> NDArray[np.generic]:
    """Return an uninitialized array, from the pool if its size is in the pool's range."""
    size = math.prod(shape) * dtype.itemsize
    if not MIN_POOLED_BYTES <= size <= MAX_POOL_BYTES:
        return np.ndarray(shape, dtype, strides=strides)
    return use_block(Block, size, lambda block: np.ndarray(shape, dtype, block.memory, block.offset, strides))


def release_memory() -> None:
    """Free the memory, at most 256 MiB, that nonlin keeps from large outputs that are no longer in use."""
    with _lock:
        _blocks.clear()
