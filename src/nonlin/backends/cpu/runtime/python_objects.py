"""Instructions that read, create and call Python objects. Each `Value` for an object is a `PyObject *`."""

from nonlin.backends.cpu.codegen.llvm_ir import I64, PTR, VOID, Value, ValueLike
from nonlin.backends.cpu.runtime.cpython_abi import BYTES_DATA, LIST_ITEMS, OBJECT_SIZE, OBJECT_TYPE, TUPLE_ITEMS


def load_type(py_object: Value) -> Value:
    return (py_object + OBJECT_TYPE).load(PTR)


def load_length(container: Value) -> Value:
    return (container + OBJECT_SIZE).load(I64)


def get_tuple_items(py_tuple: Value) -> Value:
    """Return the address of the first item."""
    return py_tuple + TUPLE_ITEMS


def load_tuple_item(py_tuple: Value, index: ValueLike) -> Value:
    return get_tuple_items(py_tuple).load_pointer(index)


def load_list_item(py_list: Value, index: ValueLike) -> Value:
    return (py_list + LIST_ITEMS).load(PTR).load_pointer(index)


def get_bytes_data(py_bytes: Value) -> Value:
    """Return the address of the first byte."""
    return py_bytes + BYTES_DATA


def create_bytes(address: Value, size: ValueLike) -> Value:
    """Return a new reference to a copy of the memory at `address`, or null."""
    return address.fn.call(PTR, "PyBytes_FromStringAndSize", address, size)


def call_with_array(function: Value, args: Value, arg_count: ValueLike) -> Value:
    """Call `function` with the array of objects at `args`. Return a new reference, or null after an exception."""
    no_keywords = function.fn.to_value(0, PTR)
    return function.fn.call(PTR, "PyObject_Vectorcall", function, args, arg_count, no_keywords)


def call_python(function: Value, *args: Value) -> Value:
    """Call `function`. Return a new reference, or null after an exception."""
    array = function.fn.allocate_stack(I64, len(args) + 1)
    for i, arg in enumerate(args):
        array[i] = arg
    return call_with_array(function, array, len(args))


def release_reference(py_object: Value) -> Value:
    """Release a reference, which may be null. Return the pointer, which is then valid only for comparisons."""
    py_object.fn.call(VOID, "Py_DecRef", py_object)
    return py_object
