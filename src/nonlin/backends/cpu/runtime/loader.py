"""Compilation of the runtime on first use, and of extensions, which are modules that call the runtime's functions."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from nonlin.backends.cpu.codegen import target
from nonlin.backends.cpu.codegen.llvm_ir import Module
from nonlin.backends.cpu.runtime import arrays, cpython_abi, driver, entry_point, thread_pool

_EXPORTED_FUNCTIONS = ("read_array", "run_bands", "execute_job", "allocate_scratch", "free_scratch")
_METH_FASTCALL = 0x80  # CPython's flag for a C function of (state, args, arg_count)
_NEW_FUNCTION_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


def build_runtime_module() -> Module:
    module = Module()
    arrays.define_read_array(module)
    entry_point.define_entry_point(module)
    driver.define_driver(module)
    return module


@cache
def _load_runtime() -> target.MachineCode:
    cpython_abi.check_offsets()
    return target.MachineCode(build_runtime_module(), immortal=True)


@cache
def _create_method_def(name: str, code: target.MachineCode) -> int:
    """Return the address of a PyMethodDef for the function `name` in `code`."""
    c_name = ctypes.create_string_buffer(name.encode())
    method_def = (ctypes.c_int64 * 4)(ctypes.addressof(c_name), code.get_address(name), _METH_FASTCALL, 0)
    cpython_abi.make_immortal((c_name, method_def))
    return ctypes.addressof(method_def)


def create_python_function(name: str, state: object, code: target.MachineCode | None = None) -> Callable[..., Any]:
    """Return a builtin that calls the function `name` with `state`. `code` defaults to the runtime."""
    method_def = _create_method_def(name, code or _load_runtime())
    return _NEW_FUNCTION_SIGNATURE(("PyCFunction_NewEx", ctypes.pythonapi))(method_def, state, None)


def compile_extension_module(define: Callable[[Module], None]) -> target.MachineCode:
    """Compile the functions that `define` adds to a module. They may call the runtime's, and are never freed."""
    addresses = {name: _load_runtime().get_address(name) for name in _EXPORTED_FUNCTIONS}
    module = Module(addresses)
    define(module)
    return target.MachineCode(module, immortal=True)


def compile_extension(define: Callable[[Module], None], function_name: str) -> int:
    """Compile an extension module, and return the address of one of its functions."""
    return compile_extension_module(define).get_address(function_name)


@cache
def load_parallel_for() -> int:
    """Return the address of the thread pool's `parallel_for`."""
    return compile_extension(partial(thread_pool.define_parallel_for, target=target.get_host_target()), "parallel_for")
