"""The native dispatch cache, which runs a prepared call without Python if the arguments match an earlier call's.

It has no dispatch logic of its own. It computes a key from everything that `resolver.resolve` would inspect in the
arguments, and runs the prepared call that `resolve` has stored under that key. Every other call goes to `resolve`,
with the key if the arguments have one.
"""

import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from nonlin.backends.cpu.codegen.llvm_ir import BOOL, F64, I8, I32, I64, PTR, VOID, WORD, Module, Value, ValueLike
from nonlin.backends.cpu.codegen.structs import allocate_struct
from nonlin.backends.cpu.runtime.arrays import ArrayInfo
from nonlin.backends.cpu.runtime.cache_table import acquire_entries, combine_hash, iterate_matching_entries, update_key
from nonlin.backends.cpu.runtime.call_slots import set_call_slot
from nonlin.backends.cpu.runtime.cpython_abi import FLOAT_VALUE, PYTHON_CALL_SLOT, make_immortal
from nonlin.backends.cpu.runtime.loader import compile_extension_module, create_python_function
from nonlin.backends.cpu.runtime.python_objects import (
    call_python,
    call_with_array,
    create_bytes,
    get_bytes_data,
    get_tuple_items,
    load_length,
    load_list_item,
    load_tuple_item,
    load_type,
    release_reference,
)
from nonlin.backends.cpu.runtime.tensors import is_tensor, load_tensor_field

MAX_VALUES = 64  # arguments of a call, or items of a tuple
_NO_KEY = 0  # the key of arguments that cannot be cached
_CACHE_MISS = id(NotImplemented)  # the result of a lookup that finds no entry; not a new reference
_NULL = 0  # the result after an exception


def _is_one_of(cls: Value, *types: type) -> Value:
    matches = [cls == id(candidate) for candidate in types]
    return reduce(lambda others, match: match | others, reversed(matches))


class _ArgumentHashWriter:
    """Writes hash_argument(value, special_numbers), which returns one argument's part of the key, or `_NO_KEY`."""

    def __init__(self, module: Module) -> None:
        self.fn = fn = module.add_function("hash_argument", I64, PTR, PTR)
        self.value, self.special_numbers = fn.args
        cls = load_type(self.value)
        self.info = allocate_struct(fn, ArrayInfo)
        self.key = fn.create_variable(cls.as_word())

        is_ndarray = _is_one_of(cls, np.ndarray)
        value_is_tensor = is_tensor(self.value)
        with fn.emit_if(is_ndarray | value_is_tensor):
            self._hash_array(value_is_tensor)
        is_integer = _is_one_of(cls, int, bool)
        with fn.emit_if(is_integer | _is_one_of(cls, float, np.float64, np.float32)):
            self._hash_number(is_integer)
        with fn.emit_if(_is_one_of(cls, str, type(None)) | (cls == load_tensor_field(fn, "dtype_type"))):
            fn.emit_return(combine_hash(self.key.get(), fn.call(I64, "PyObject_Hash", self.value)))
        with fn.emit_if(_is_one_of(cls, tuple)), fn.emit_if(load_length(self.value) <= MAX_VALUES):
            self._hash_tuple()
        fn.emit_return(_NO_KEY)

    def _hash_array(self, value_is_tensor: Value) -> None:
        fn = self.fn
        info = self.info
        is_unreadable = ~fn.call(BOOL, "read_array", self.value, info.address)  # such as a sparse tensor
        is_scalar = (info.ndim == 0) & ~value_is_tensor  # a 0-d NumPy array is treated as a number
        with fn.emit_if(is_unreadable | is_scalar):
            fn.emit_return(_NO_KEY)
        with fn.emit_if(value_is_tensor):
            requires_grad = fn.call(PTR, "PyObject_GetAttr", self.value, load_tensor_field(fn, "requires_grad_name"))
            update_key(self.key, release_reference(requires_grad).as_word())
        unit_dims = fn.create_variable(1)  # a leading 1, then a bit for each dimension that is set if its length is 1
        for dim in fn.emit_for(0, info.ndim):
            unit_dims.set(unit_dims.get() * 2 + (info.load_pointer("shape")[dim] == 1).resize(I64))
        for word in (info.dtype_id, info.device ^ (info.ndim << 16), unit_dims.get()):
            update_key(self.key, word)
        fn.emit_return(self.key.get())

    def _hash_number(self, is_integer: Value) -> None:
        """Hash the value of an integer, which may be an option, and of a float that is among the special numbers."""
        fn = self.fn
        number = fn.call(F64, "PyFloat_AsDouble", self.value)
        is_special = fn.create_variable(is_integer)
        with fn.emit_if(number == -1), fn.emit_if(fn.call(PTR, "PyErr_Occurred") != 0):  # an int too large for a float
            fn.call(VOID, "PyErr_Clear")
            fn.emit_return(_NO_KEY)
        for i in fn.emit_for(0, load_length(self.special_numbers)):
            has_matched = is_special.get()
            special_number = (load_tuple_item(self.special_numbers, i) + FLOAT_VALUE).load(F64)
            is_special.set(has_matched | (special_number == number))
        fn.emit_return(combine_hash(self.key.get(), is_special.get().select(number.as_bits(), -1)))

    def _hash_tuple(self) -> None:
        fn = self.fn
        for i in fn.emit_for(0, load_length(self.value)):
            with fn.emit_if(~_is_one_of(load_type(load_tuple_item(self.value, i)), int, str)):
                fn.emit_return(_NO_KEY)
            item_hash = fn.call(I64, "hash_argument", load_tuple_item(self.value, i), self.special_numbers)
            update_key(self.key, item_hash)
            with fn.emit_if(item_hash == _NO_KEY):
                fn.emit_return(_NO_KEY)
        fn.emit_return(self.key.get())


class _CachedCallWriter:
    """Writes run_cached_call(activation, method, args, arg_count, keywords, key_out).

    On a hit, it returns the prepared call's result. On a miss, it sets `key_out` and returns `_CACHE_MISS`.

    `activation.native_cache` is (presets, table), and the table is [entries, special numbers]. An entry is
    (key, operand indices, function). Each index is one byte, and counts through the positional arguments, the keyword
    arguments and the presets.
    """

    def __init__(self, module: Module) -> None:
        self.fn = fn = module.add_function("run_cached_call", PTR, PTR, PTR, PTR, I64, PTR, PTR)
        activation, method, args, arg_count, keywords, key_out = fn.args
        self.values = fn.allocate_stack(I64, MAX_VALUES)
        self.operands = fn.allocate_stack(I64, MAX_VALUES)
        self.dict_item = fn.allocate_stack(I64, 2)
        self.key = fn.create_variable(method.as_word())
        self.value_count = fn.create_variable(0)
        self.has_tensors = fn.create_variable(0, BOOL)
        attribute_name = fn.to_value(make_immortal(sys.intern("native_cache")), PTR)
        self.cache = fn.call(PTR, "PyObject_GetAttr", activation, attribute_name)
        key_out[0] = _NO_KEY
        self._exit_if(self.cache == 0, _NULL)
        presets = load_tuple_item(self.cache, 0)
        table = load_tuple_item(self.cache, 1)

        for i in fn.emit_for(0, arg_count):
            self._append_value(args.load_pointer(i))
        self._append_keywords(keywords)
        self._append_keywords(presets)
        # Check PyTorch's dispatch state first: a `TorchFunctionMode` would intercept reads of a tensor's attributes.
        with fn.emit_if(self.has_tensors.get()):
            self._hash_torch_state()
        for i in fn.emit_for(0, self.value_count.get()):
            argument_hash = fn.call(I64, "hash_argument", self.values.load_pointer(i), load_list_item(table, 1))
            self._exit_if(argument_hash == _NO_KEY, _CACHE_MISS)
            update_key(self.key, argument_hash)

        entries = acquire_entries(table)
        for entry in iterate_matching_entries(entries, self.key.get()):
            result = self._call_entry(entry)
            release_reference(entries)
            release_reference(self.cache)
            fn.emit_return(result)
        release_reference(entries)
        release_reference(self.cache)
        key_out[0] = self.key.get()
        fn.emit_return(_CACHE_MISS)

    def _exit_if(self, condition: Value, result: ValueLike) -> None:
        with self.fn.emit_if(condition):
            release_reference(self.cache)
            self.fn.emit_return(result)

    def _append_value(self, value: Value) -> None:
        self._exit_if(self.value_count.get() == MAX_VALUES, _CACHE_MISS)
        self.values[self.value_count.get()] = value
        self.value_count.set(self.value_count.get() + 1)
        self.has_tensors.set(self.has_tensors.get() | is_tensor(value))

    def _append_keywords(self, keywords: Value) -> None:
        """Append the values of a dictionary, which may be null, and add its names to the key."""
        fn = self.fn
        position = fn.create_variable(0)
        with fn.emit_if(keywords != 0):
            for _ in fn.emit_for(0, load_length(keywords)):
                fn.call(I32, "PyDict_Next", keywords, position.address, self.dict_item, self.dict_item + WORD)
                self.key.set(
                    combine_hash(self.key.get(), fn.call(I64, "PyObject_Hash", self.dict_item.load_pointer(0)))
                )
                self._append_value(self.dict_item.load_pointer(1))

    def _hash_torch_state(self) -> None:
        """Add the results of the probes and the environment variable to the key: see `register_tensor_types`."""
        fn = self.fn
        key = self.key
        probes = load_tensor_field(fn, "state_probes")
        for i in fn.emit_for(0, load_length(probes)):
            probe = load_tuple_item(probes, i)
            function = load_tuple_item(probe, 1)
            args = get_tuple_items(probe) + 2 * WORD
            state = release_reference(call_with_array(function, args, load_length(probe) - 2))
            self._exit_if(state == 0, _NULL)
            key.set(combine_hash(key.get(), state.as_word()))
            with fn.emit_if((state == id(True)) & (load_tuple_item(probe, 0) != id(None))):
                details = call_python(load_tuple_item(probe, 0))
                self._exit_if(details == 0, _NULL)
                key.set(combine_hash(key.get(), fn.call(I64, "PyObject_Hash", details)))
                self._exit_if(release_reference(details) == id(None), _CACHE_MISS)
        setting = fn.call(PTR, "getenv", get_bytes_data(load_tensor_field(fn, "environment_variable")))
        with fn.emit_if(setting != 0):
            key.set(combine_hash(key.get(), setting.load(I8).resize(I64)))

    def _call_entry(self, entry: Value) -> Value:
        operand_indices = load_tuple_item(entry, 1)
        for i in self.fn.emit_for(0, load_length(operand_indices)):
            self.operands[i] = self.values[(get_bytes_data(operand_indices) + i).load(I8).resize(I64)]
        return call_with_array(load_tuple_item(entry, 2), self.operands, load_length(operand_indices))


def _define_dispatch(module: Module) -> None:
    """Define dispatch(descriptor, activation, method, args, keywords), for Python to call.

    Its state is `resolve`, which it calls on a miss with the last four arguments, and with the key if there is one.
    """
    fn = module.add_function("dispatch", PTR, PTR, PTR, I64)
    resolve, arguments, _ = fn.args
    key = fn.allocate_stack(I64)
    descriptor, *resolve_args = map(arguments.load_pointer, range(5))
    activation, _, args, keywords = resolve_args
    result = fn.call(
        PTR, "run_cached_call", activation, descriptor, get_tuple_items(args), load_length(args), keywords, key
    )
    with fn.emit_if(result != _CACHE_MISS):
        fn.emit_return(result)
    with fn.emit_if(key[0] == _NO_KEY):
        fn.emit_return(call_python(resolve, *resolve_args))
    key_bytes = create_bytes(key, WORD)
    with fn.emit_if(key_bytes == 0):
        fn.emit_return(_NULL)
    result = call_python(resolve, *resolve_args, key_bytes)
    release_reference(key_bytes)
    fn.emit_return(result)


def _define_call_slot(module: Module, descriptor_type: type) -> None:
    """Define call_slot(self, args, keywords), the `tp_call` of an activation's class and of `descriptor_type`.

    It calls the Python function only on a miss, since that takes longer than a small call's arithmetic.
    """
    fn = module.add_function("call_slot", PTR, PTR, PTR, PTR)
    callee, args, keywords = fn.args
    is_method = load_type(callee) == id(descriptor_type)
    with fn.emit_if(load_length(args) > 0):
        skipped_count = is_method.resize(I64)  # a method's first argument is the activation
        activation = is_method.select(load_tuple_item(args, 0), callee)
        method = is_method.select(callee, id(None))
        call_args = get_tuple_items(args) + skipped_count * WORD
        arg_count = load_length(args) - skipped_count
        unused_key = fn.allocate_stack(I64)
        result = fn.call(PTR, "run_cached_call", activation, method, call_args, arg_count, keywords, unused_key)
        with fn.emit_if(result != _CACHE_MISS):
            fn.emit_return(result)
    fn.emit_return(fn.call(PTR, fn.to_value(PYTHON_CALL_SLOT, PTR), callee, args, keywords))


def define_dispatch_cache(module: Module, descriptor_type: type) -> None:
    """Define the cache and its two entry points. A method is identified by its descriptor, and `__call__` by None."""
    _ArgumentHashWriter(module)
    _CachedCallWriter(module)
    _define_dispatch(module)
    _define_call_slot(module, descriptor_type)


def load_native_cache(
    resolve: Callable[..., object], descriptor_type: type
) -> tuple[Callable[..., Any], Callable[[type], None]]:
    """Return the native `dispatch` function, and a function that installs the cache in the call slot of a class."""
    code = compile_extension_module(partial(define_dispatch_cache, descriptor_type=descriptor_type))
    install_call_slot = partial(set_call_slot, function_address=code.get_address("call_slot"))
    install_call_slot(descriptor_type, is_method=True)
    return create_python_function("dispatch", resolve, code), install_call_slot
