"""Conversion between PyTorch dtypes and the NumPy dtypes that the rest of nonlin uses."""

from collections.abc import Callable

import numpy as np
import torch

from nonlin.kernels.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType

_SHARED_NAMES = (
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
NUMPY_DTYPES: dict[torch.dtype, DType] = {getattr(torch, name): np.dtype(name) for name in _SHARED_NAMES}
NUMPY_DTYPES[torch.bfloat16] = BFLOAT16
_TORCH_DTYPES: dict[DType | None, torch.dtype] = {dtype: torch_dtype for torch_dtype, dtype in NUMPY_DTYPES.items()}

to_torch_dtype: Callable[[DType | None], torch.dtype] = _TORCH_DTYPES.__getitem__


def get_widest_float(device: torch.device) -> DType:
    return FLOAT32 if device.type == "mps" else FLOAT64
