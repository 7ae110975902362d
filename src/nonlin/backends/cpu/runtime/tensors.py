"""The table through which native code recognizes and reads PyTorch's tensors, once PyTorch has been imported."""

import ctypes
from collections.abc import Sequence

from nonlin.backends.cpu.codegen.llvm_ir import PTR, Function, Value
from nonlin.backends.cpu.runtime.cpython_abi import make_immortal, read_capsule_word
from nonlin.backends.cpu.runtime.python_objects import load_type

_FIELDS = (
    "tensor_type",
    "parameter_type",
    "dtype_type",
    "to_dltensor",
    "is_negated",
    "state_probes",
    "requires_grad_name",
    "environment_variable",
)
_table = (ctypes.c_int64 * len(_FIELDS))()  # all null until `register_tensor_types` is called
make_immortal(_table)

# Word indices in DLPackExchangeAPI.
_DLPACK_VERSION = 0
_DLPACK_TO_DLTENSOR = 5


def register_tensor_types(
    types: Sequence[type],
    is_negated: object,
    state_probes: object,
    requires_grad_name: str,
    environment_variable: bytes,
) -> None:
    """Let native code read tensors through DLPack's exchange API.

    `types` has the two exact tensor types to accept, and then the type of their dtypes. `is_negated(tensor)` returns
    whether a tensor's memory holds its negated values.

    The dispatch cache's key then includes each tensor's attribute `requires_grad_name`, the `environment_variable`, and
    the identity of each probe's result. `state_probes` is a tuple of (get_details, function, *args). If
    `function(*args)` is True and `get_details` is not None, the key also includes the hash of `get_details()`; if that
    returns None, the call is not cached.
    """
    capsule = types[0].__dlpack_c_exchange_api__  # type: ignore[attr-defined]
    major_version = read_capsule_word(capsule, b"dlpack_exchange_api", _DLPACK_VERSION) & 0xFFFFFFFF
    to_dltensor = read_capsule_word(capsule, b"dlpack_exchange_api", _DLPACK_TO_DLTENSOR) if major_version == 1 else 0
    if not to_dltensor:
        raise RuntimeError("nonlin requires version 1 of DLPack's exchange API, which this PyTorch does not provide")
    objects = is_negated, state_probes, requires_grad_name, environment_variable
    _table[3:] = [to_dltensor, *map(make_immortal, objects)]
    _table[:3] = [*map(make_immortal, types)]  # last, since other threads use the table as soon as a type matches


def load_tensor_field(fn: Function, name: str) -> Value:
    return fn.to_value(ctypes.addressof(_table), PTR).load_pointer(_FIELDS.index(name))


def is_tensor(py_object: Value) -> Value:
    has_tensor_type = load_type(py_object) == load_tensor_field(py_object.fn, "tensor_type")
    has_parameter_type = load_type(py_object) == load_tensor_field(py_object.fn, "parameter_type")
    return has_tensor_type | has_parameter_type
