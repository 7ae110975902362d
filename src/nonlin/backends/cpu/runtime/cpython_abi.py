"""The offsets in CPython's and NumPy's structs that nonlin accesses directly, and a check that they are correct."""

import ctypes
import sys
from collections.abc import Iterator

import numpy as np

from nonlin.backends.cpu.codegen.llvm_ir import WORD

# Byte offsets in the public structs of CPython and NumPy 2.
_HEADER_BYTES = object.__basicsize__
OBJECT_TYPE = _HEADER_BYTES - WORD
OBJECT_SIZE = _HEADER_BYTES  # of a tuple, list, dict or bytes
FLOAT_VALUE = _HEADER_BYTES
LIST_ITEMS = _HEADER_BYTES + WORD
TUPLE_ITEMS = tuple.__basicsize__
BYTES_DATA = bytes.__basicsize__ - 1
TYPE_CALL = _HEADER_BYTES + 14 * WORD
TYPE_FLAGS = _HEADER_BYTES + 19 * WORD
ARRAY_DATA = _HEADER_BYTES
ARRAY_NDIM = _HEADER_BYTES + WORD
ARRAY_SHAPE = _HEADER_BYTES + 2 * WORD
ARRAY_STRIDES = _HEADER_BYTES + 3 * WORD
ARRAY_DTYPE = _HEADER_BYTES + 5 * WORD
ARRAY_FLAGS = _HEADER_BYTES + 6 * WORD
DTYPE_ID = _HEADER_BYTES + WORD  # the word that holds the kind, the byte order and the type number
DTYPE_ITEMSIZE = _HEADER_BYTES + 3 * WORD


class _PythonCallable:
    def __call__(self) -> None: ...


_PY_TP_CALL = 50  # the slot number of tp_call
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
PYTHON_CALL_SLOT: int = _get_slot(_PythonCallable, _PY_TP_CALL)  # of every class that defines `__call__` in Python


def check_offsets() -> None:
    """Raise RuntimeError if this Python or NumPy has another struct layout, with which kernels would corrupt memory."""
    if not all(_compare_offsets()):
        versions = f"{sys.implementation.name} {sys.version.split()[0]} with NumPy {np.__version__}"
        raise RuntimeError(f"unsupported object layout in {versions}: nonlin requires 64-bit CPython and NumPy 2")


def _compare_offsets() -> Iterator[bool]:
    """Yield whether each offset is correct. The caller must stop at the first failure: later checks follow pointers."""
    array = np.ones((3, 5), np.int16).T
    items = [array]
    text = b"text"

    def read[T](value: object, offset: int, ctype: "type[ctypes._SimpleCData[T]]") -> T:
        return ctype.from_address(id(value) + offset).value

    def read_word(value: object, offset: int) -> int:
        return read(value, offset, ctypes.c_int64)

    def read_pair(offset: int) -> list[int]:
        return list((ctypes.c_int64 * 2).from_address(read_word(array, offset)))

    yield ctypes.sizeof(ctypes.c_void_p) == WORD and sys.implementation.name == "cpython"
    yield read_word(array, OBJECT_TYPE) == id(np.ndarray)
    yield read_word((array,), TUPLE_ITEMS) == id(array)
    yield all(read_word(container, OBJECT_SIZE) == 2 for container in ((0, 1), [0, 1], {0: 0, 1: 1}, b"01"))
    yield ctypes.c_int64.from_address(read_word(items, LIST_ITEMS)).value == id(array)
    yield read(0.375, FLOAT_VALUE, ctypes.c_double) == 0.375
    yield ctypes.string_at(id(text) + BYTES_DATA, len(text)) == text
    yield read_word(_PythonCallable, TYPE_CALL) == PYTHON_CALL_SLOT
    yield read(int, TYPE_FLAGS, ctypes.c_ulong) == int.__flags__
    yield read_word(array, ARRAY_DATA) == array.ctypes.data
    yield read_word(array, ARRAY_DTYPE) == id(array.dtype)
    yield read(array, ARRAY_NDIM, ctypes.c_int) == 2
    yield read(array, ARRAY_FLAGS, ctypes.c_int) == array.flags.num
    yield read(array.dtype, DTYPE_ID, ctypes.c_char) == b"i"
    yield read_word(array.dtype, DTYPE_ITEMSIZE) == 2
    yield read_pair(ARRAY_SHAPE) == [5, 3]
    yield read_pair(ARRAY_STRIDES) == [2, 10]


def make_immortal(value: object) -> int:
    """Keep `value` alive even during interpreter shutdown, when native code may still use it. Return its address."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return id(value)


def read_capsule_word(capsule: object, name: bytes | None, index: int) -> int:
    """Return word `index` of the table that `capsule` points to."""
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    return int(table[index])
