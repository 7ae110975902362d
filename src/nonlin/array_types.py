"""Static types for the arrays of any library."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Array(Protocol):
    """What the call path uses of a NumPy, PyTorch, JAX, Dask or Array API array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int: ...

    @property
    def dtype(self) -> object: ...

    def __getitem__(self, index: Any, /) -> Any: ...


type Operand = Array | float  # an input of a kernel
type FloatArray = NDArray[np.floating]

# Runs a kernel or a prepared call on its operands, and returns one array or a tuple of arrays.
type Runner[ArrayT] = Callable[..., ArrayT | tuple[ArrayT, ...]]
