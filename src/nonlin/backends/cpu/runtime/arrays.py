"""Native code that reads the metadata of a NumPy array or a tensor, and creates NumPy arrays."""

from typing import NamedTuple

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from nonlin.backends.cpu.codegen.llvm_ir import BOOL, I32, I64, PTR, VOID, Function, Module, Value
from nonlin.backends.cpu.codegen.structs import StructView
from nonlin.backends.cpu.runtime import cpython_abi
from nonlin.backends.cpu.runtime.python_objects import load_type
from nonlin.backends.cpu.runtime.tensors import is_tensor, load_tensor_field

DLPACK_CPU = 1

# The words of a DLTensor. The third has ndim in its low half, and the dtype (code, bits, lanes) in its high half.
_DL_DATA, _DL_DEVICE, _DL_NDIM_AND_DTYPE, _DL_SHAPE, _DL_STRIDES, _DL_BYTE_OFFSET = _DL_WORDS = range(6)

_NPY_ARRAY_WRITEABLE = 0x0400
_NPY_KEEPORDER = 2
# Indices in NumPy's table of C functions.
_PYARRAY_NEW_FROM_DESCR = 94
_PYARRAY_NEW_LIKE_ARRAY = 277


class ArrayInfo(NamedTuple):
    """The metadata of a NumPy array or a tensor."""

    data: int
    ndim: int
    shape: int
    strides: int
    stride_unit: int  # in bytes
    itemsize: int
    dtype_id: int  # a word that differs between dtypes
    device: int
    is_writeable: int


def define_read_array(module: Module) -> None:
    """Define read_array(object, info), which fills in an `ArrayInfo`. It returns false for an unsupported object."""
    fn = module.add_function("read_array", BOOL, PTR, PTR)
    py_object = fn.args[0]
    info = StructView(ArrayInfo, fn.args[1])
    with fn.emit_if(is_tensor(py_object)):
        _read_tensor(fn, py_object, info)
    _read_ndarray(fn, py_object, info)


def _read_tensor(fn: Function, tensor: Value, info: StructView) -> None:
    dltensor = fn.allocate_stack(I64, len(_DL_WORDS))
    with fn.emit_if(fn.call(I32, load_tensor_field(fn, "to_dltensor"), tensor, dltensor) != 0):
        fn.call(VOID, "PyErr_Clear")
        fn.emit_return(0)
    itemsize = (dltensor[_DL_NDIM_AND_DTYPE] >> 43) & 0x1F  # the dtype's `bits`, at bit 40, divided by 8
    ndim = dltensor[_DL_NDIM_AND_DTYPE] & 0xFFFFFFFF
    data = dltensor[_DL_DATA] + dltensor[_DL_BYTE_OFFSET]
    info.set(data=data, ndim=ndim, shape=dltensor[_DL_SHAPE], strides=dltensor[_DL_STRIDES], stride_unit=itemsize)
    info.set(
        itemsize=itemsize, dtype_id=dltensor[_DL_NDIM_AND_DTYPE] >> 32, device=dltensor[_DL_DEVICE], is_writeable=1
    )
    fn.emit_return(1)


def _read_ndarray(fn: Function, array: Value, info: StructView) -> None:
    cls = load_type(array)
    ndarray = fn.to_value(id(np.ndarray), PTR)
    with fn.emit_if(cls != ndarray), fn.emit_if(fn.call(I32, "PyType_IsSubtype", cls, ndarray) == 0):
        fn.emit_return(0)
    data = (array + cpython_abi.ARRAY_DATA).load(PTR)
    shape = (array + cpython_abi.ARRAY_SHAPE).load(PTR)
    strides = (array + cpython_abi.ARRAY_STRIDES).load(PTR)
    dtype = (array + cpython_abi.ARRAY_DTYPE).load(PTR)
    ndim = (array + cpython_abi.ARRAY_NDIM).load(I32).resize(I64)
    flags = (array + cpython_abi.ARRAY_FLAGS).load(I32).resize(I64)
    itemsize = (dtype + cpython_abi.DTYPE_ITEMSIZE).load(I64)
    info.set(data=data, ndim=ndim, shape=shape, strides=strides, stride_unit=1, itemsize=itemsize)
    dtype_id = (dtype + cpython_abi.DTYPE_ID).load(I64)
    info.set(dtype_id=dtype_id, device=DLPACK_CPU, is_writeable=flags & _NPY_ARRAY_WRITEABLE)
    fn.emit_return(1)


def _get_numpy_function(fn: Function, index: int) -> Value:
    return fn.to_value(cpython_abi.read_capsule_word(_multiarray_umath._ARRAY_API, None, index), PTR)


def create_ndarray(dtype: Value, ndim: Value, shape: Value) -> Value:
    """Return a new C-contiguous array, or null. Steals a reference to `dtype`."""
    fn = dtype.fn
    function = _get_numpy_function(fn, _PYARRAY_NEW_FROM_DESCR)
    ndarray = fn.to_value(id(np.ndarray), PTR)
    null = fn.to_value(0, PTR)
    flags = fn.to_value(0, I32)
    return fn.call(PTR, function, ndarray, dtype, ndim.resize(I32), shape, null, null, flags, null)


def create_ndarray_like(prototype: Value, dtype: Value) -> Value:
    """Return a new array with the shape and memory order of `prototype`, or null. Steals a reference to `dtype`."""
    fn = dtype.fn
    function = _get_numpy_function(fn, _PYARRAY_NEW_LIKE_ARRAY)
    keep_subclass = fn.to_value(0, I32)
    return fn.call(PTR, function, prototype, fn.to_value(_NPY_KEEPORDER, I32), dtype, keep_subclass)
