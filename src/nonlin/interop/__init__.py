"""One module or package for each array library. Each is imported by the first call that holds one of its arrays.

Each defines `apply(call, run)`. A container (xarray, pandas, a masked array) unwraps its arrays, passes the call back
to `run`, and wraps the result. An array library runs the call through its adapter: see `operations.array_adapter`.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from nonlin.operations.calls import Call, CallResult, CallRunner
from nonlin.optional_imports import require_module

_ARRAY_API = "<Array API>"  # stands for the package of any class with `__array_namespace__`

# (package of an operand's class or base class, module that handles it). The first match among all operands is used,
# so each container precedes whatever it can hold.
_HANDLERS = (
    ("xarray", "xarray"),
    ("dask.dataframe", "dask.frames"),
    ("pandas", "pandas"),
    ("dask", "dask.arrays"),
    ("numpy.ma", "masked"),
    ("torch", "torch.tensors"),
    ("jax", "jax.arrays"),
    ("jaxlib", "jax.arrays"),
    (_ARRAY_API, "array_api"),
    ("nonlin.ir", "symbolic"),
    ("builtins", "numpy"),  # matches every class, through `object`
)


@lru_cache(maxsize=256)
def _find_handler_index(cls: type) -> int:
    module_names = [base.__module__ for base in cls.__mro__]
    if hasattr(cls, "__array_namespace__") and not issubclass(cls, np.ndarray | np.generic):
        module_names.append(_ARRAY_API)
    return next(
        index
        for index, (package, _) in enumerate(_HANDLERS)
        if any(f"{module_name}.".startswith(f"{package}.") for module_name in module_names)
    )


@lru_cache
def _load_handler(index: int) -> Callable[[Call, CallRunner], CallResult]:
    _, module_name = _HANDLERS[index]
    return require_module(f"{__name__}.{module_name}").apply


def run(call: Call) -> CallResult:
    index = min(map(_find_handler_index, map(type, call.operands.values())))
    return _load_handler(index)(call, run)
