"""Replacing the call slot (`tp_call`) of one of nonlin's classes with native code."""

import ctypes

from nonlin.backends.cpu.runtime.cpython_abi import TYPE_CALL, TYPE_FLAGS

_PY_TPFLAGS_METHOD_DESCRIPTOR = 1 << 17


def set_call_slot(cls: type, function_address: int, is_method: bool = False) -> None:
    """Make calls of the instances of `cls` run native code. `cls.__call__` is unchanged; assigning to it undoes this.

    With `is_method`, the interpreter may run `obj.method(x)` as `method(obj, x)`, without creating a bound method.
    """
    ctypes.c_int64.from_address(id(cls) + TYPE_CALL).value = function_address
    if is_method:
        ctypes.c_ulong.from_address(id(cls) + TYPE_FLAGS).value |= _PY_TPFLAGS_METHOD_DESCRIPTOR
