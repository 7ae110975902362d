"""A CPU kernel as a custom call in an XLA program. Shapes are known at compile time, so the job is planned then.

A program holds only the job's digest, never an address. When XLA loads an executable, it instantiates each call:
`_instantiate` looks the digest up and gives XLA a state that owns the job, which XLA releases with the executable.
The handler is native code that needs no GIL: it copies the state's job, fills in XLA's buffers and runs it.
"""

import ctypes
import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from weakref import WeakValueDictionary

import jax
import numpy as np

from nonlin.array_types import Runner
from nonlin.backends.cpu import planner, task_lists
from nonlin.backends.cpu.codegen.llvm_ir import BOOL, I32, I64, PTR, VOID, WORD, Function, Module, Value
from nonlin.backends.cpu.codegen.structs import JobView
from nonlin.backends.cpu.plan_builder import PackedPlan
from nonlin.backends.cpu.runtime.cpython_abi import BYTES_DATA, make_immortal
from nonlin.backends.cpu.runtime.loader import compile_extension
from nonlin.caching import compute_digest
from nonlin.fork_safety import compile_lock
from nonlin.interop.jax import decomposition
from nonlin.kernels.dtypes import DType
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.operand_spec import Shape
from nonlin.kernels.output_reduction import build_reducing_runner
from nonlin.kernels.results import unwrap_single_result

logger = logging.getLogger(__name__)

# From xla/ffi/api/c_api.h of JAX 0.12. Offsets are in words; later versions only append fields to these structs.
_API_MAJOR_VERSION = 0
_API_MINOR_VERSION = 1
_FRAME_EXTENSION = 1  # XLA_FFI_CallFrame
_FRAME_API = 2
_FRAME_CONTEXT = 3
_FRAME_STAGE = 4
_FRAME_ARGUMENTS = 9
_FRAME_RESULTS = 14
_FRAME_ATTRIBUTES = 20
_API_CREATE_ERROR = 6  # XLA_FFI_Api
_API_SET_STATE = 13
_API_GET_STATE = 14
_BUFFER_DATA = 3  # XLA_FFI_Buffer
_EXTENSION_METADATA = 3  # XLA_FFI_Metadata_Extension
_ARGUMENTS_STATE = 5  # XLA_FFI_State_Set_Args and XLA_FFI_State_Get_Args
_EXTENSION_TYPE_METADATA = 1
_STAGE_INSTANTIATE = 0
_ERROR_NOT_FOUND = 5
_ERROR_RESOURCE_EXHAUSTED = 8

_OUT_OF_MEMORY_MESSAGE = b"nonlin could not allocate a kernel's scratch memory"
_UNKNOWN_JOB_MESSAGE = (
    b"this executable calls a nonlin kernel that is not in this process; compile it again, or use jax.export"
)
_STATE_JOB_ADDRESS, _STATE_IS_RELEASED = range(2)  # the words of the state that `_instantiate` creates


@dataclass(frozen=True, eq=False)
class FfiJob:
    plan: PackedPlan  # owns the machine code and everything else that `struct` points to
    struct: bytes

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """JAX pickles a lowering's keepalive objects with its executable. Addresses must not be serialized."""
        return tuple, ()


_jobs: WeakValueDictionary[str, FfiJob] = WeakValueDictionary()  # by digest
_states: dict[int, tuple[ctypes.Array[ctypes.c_int64], FfiJob]] = {}  # by address, for the executables that XLA holds
_state_type_id = ctypes.c_int64()  # assigned by XLA
# An executable may outlive this module at interpreter exit.
make_immortal((_states, _state_type_id, _OUT_OF_MEMORY_MESSAGE))


def build_runner(spec: KernelSpec, keep_alive: Callable[[FfiJob], None]) -> Runner[jax.Array]:
    """Return a function that emits `spec` on JAX tracers. `keep_alive` must hold each job until XLA has compiled."""
    _free_released_states()
    if planner.count_column_reductions(spec):
        return partial(_emit_call, spec, keep_alive)
    return build_reducing_runner(spec, lambda part: partial(_emit_call, part, keep_alive))


def _emit_call(
    spec: KernelSpec, keep_alive: Callable[[FfiJob], None], *inputs: jax.Array
) -> jax.Array | tuple[jax.Array, ...]:
    output_shapes = [spec.compute_output_shape(index, inputs) for index in range(len(spec.outputs))]
    output_dtypes = [jax.dtypes.canonicalize_dtype(output.dtype) for output in spec.outputs]
    shapes = [x.shape for x in inputs] + output_shapes
    dtypes = [x.dtype for x in inputs] + output_dtypes
    digest = compute_digest((spec.digest, shapes, str(dtypes)))
    job = _jobs.get(digest) or _plan_job(spec, shapes, dtypes)
    if job is None:
        logger.debug("using XLA's operations: operands of shapes %s have rows too long for one native call", shapes)
        return decomposition.build_runner(spec)(*inputs)
    with compile_lock:
        job = _jobs.setdefault(digest, job)
        target = _register_target(len(job.struct) // WORD, len(inputs), len(spec.outputs))
    keep_alive(job)
    output_types = list(map(jax.ShapeDtypeStruct, output_shapes, output_dtypes))
    return unwrap_single_result(jax.ffi.ffi_call(target, output_types)(*inputs, digest=digest))


def _plan_job(spec: KernelSpec, shapes: Sequence[Shape], dtypes: Sequence[DType]) -> FfiJob | None:
    """Return the job for contiguous inputs and outputs of these shapes, or None if one kernel cannot compute them."""
    output_specs = tuple(
        output._replace(dtype=dtype, is_result=False)
        for output, dtype in zip(spec.outputs, dtypes[len(spec.inputs) :], strict=True)
    )
    spec = KernelSpec(spec.program, spec.inputs, output_specs, spec.axes, spec.dtype)
    placeholders = map(np.empty, shapes, dtypes)  # Their memory is never accessed.
    bound = task_lists.bind_operands(task_lists.build_binder(spec), *placeholders)
    return None if bound.header.fallback else FfiJob(bound.plan, bound.job)


def _instantiate(digest_address: int, digest_length: int, output_address: int) -> None:
    """Write the address of a new state to `output_address`, if there is a job with this digest.

    A return value would be undefined after an exception, such as KeyboardInterrupt.
    """
    job = _jobs.get(ctypes.string_at(digest_address, digest_length).decode())
    if job is None:
        return
    state = (ctypes.c_int64 * 2)(id(job.struct) + BYTES_DATA, False)
    _states[ctypes.addressof(state)] = state, job
    ctypes.c_int64.from_address(output_address).value = ctypes.addressof(state)


def _free_released_states() -> None:
    """XLA may destroy an executable on any thread, even at interpreter exit, so its deleter only sets a flag."""
    for address, (state, _) in _states.copy().items():
        if state[_STATE_IS_RELEASED]:
            _states.pop(address, None)


def _free_after_full_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] == 2:
        _free_released_states()


@cache
def _register_state_type() -> int:
    """Register the state's deleter with XLA, and return the address of `_instantiate` as a C function."""
    type_info = (ctypes.c_int64 * 3)(3 * WORD, 0, compile_extension(_define_deleter, "deleter"))
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(_instantiate)
    make_immortal((type_info, callback))
    type_id_capsule = _make_capsule(ctypes.addressof(_state_type_id))
    type_info_capsule = _make_capsule(ctypes.addressof(type_info))
    jax.ffi.register_ffi_type(
        "nonlin_state", {"type_id": type_id_capsule, "type_info": type_info_capsule}, platform="cpu"
    )
    gc.callbacks.append(_free_after_full_collection)
    return ctypes.c_void_p.from_buffer(callback).value or 0


@cache
def _register_target(word_count: int, input_count: int, output_count: int) -> str:
    """Return a target's name. XLA never unregisters one, so jobs with equal struct size and operand counts share it."""
    define = partial(_define_handler, _register_state_type(), word_count, input_count, output_count)
    handler = _make_capsule(compile_extension(define, "handler"))
    name = f"nonlin_{word_count}_{input_count}_{output_count}"
    jax.ffi.register_ffi_target(name, {"instantiate": handler, "execute": handler}, platform="cpu")
    return name


def _make_capsule(address: int) -> object:
    return jax.ffi.pycapsule(ctypes.c_void_p(address))


def _define_deleter(module: Module) -> None:
    function = module.add_function("deleter", VOID, PTR)
    state = function.args[0]
    state[_STATE_IS_RELEASED] = 1
    function.emit_return()


def _fill_struct(struct: Value, fields: Sequence[Value | int]) -> None:
    """Every XLA_FFI struct begins with its size in bytes and a null extension pointer, which `fields` omits."""
    words = [(2 + len(fields)) * WORD, 0, *fields]
    for index, word in enumerate(words):
        struct[index] = word


def _build_struct(function: Function, *fields: Value | int) -> Value:
    struct = function.allocate_stack(I64, 2 + len(fields))
    _fill_struct(struct, fields)
    return struct


def _call_api(function: Function, offset: int, arguments: Value) -> Value:
    """Emit a call of the XLA_FFI_Api function at `offset`, and return its error pointer."""
    frame = function.args[0]
    return function.call(PTR, frame.load_pointer(_FRAME_API).load_pointer(offset), arguments)


def _return_error(function: Function, message: bytes, code: int) -> None:
    arguments = _build_struct(function, id(message) + BYTES_DATA, code)
    function.emit_return(_call_api(function, _API_CREATE_ERROR, arguments))


def _define_handler(
    instantiate_address: int, word_count: int, input_count: int, output_count: int, module: Module
) -> None:
    """Define `handler(frame)`, which XLA calls to query metadata, to instantiate a call and to execute it."""
    function = module.add_function("handler", PTR, PTR)
    frame = function.args[0]

    extension = frame.load_pointer(_FRAME_EXTENSION)
    with function.emit_if(extension != 0), function.emit_if((extension + WORD).load(I32) == _EXTENSION_TYPE_METADATA):
        version = extension.load_pointer(_EXTENSION_METADATA) + WORD
        _fill_struct(version, [_API_MAJOR_VERSION | _API_MINOR_VERSION << 32])
        traits = version + 3 * WORD
        traits.store(function.to_value(0, I32))
        function.emit_return(0)

    type_id_address = ctypes.addressof(_state_type_id)
    state_arguments = _build_struct(function, frame[_FRAME_CONTEXT], _STAGE_INSTANTIATE, type_id_address, 0)
    with function.emit_if((frame + _FRAME_STAGE * WORD).load(I32) == _STAGE_INSTANTIATE):
        digest = frame.load_pointer(_FRAME_ATTRIBUTES).load_pointer(0)  # (address, length)
        state_address = state_arguments + _ARGUMENTS_STATE * WORD
        function.call(VOID, function.to_value(instantiate_address, PTR), digest[0], digest[1], state_address)
        with function.emit_if(state_arguments[_ARGUMENTS_STATE] == 0):
            _return_error(function, _UNKNOWN_JOB_MESSAGE, _ERROR_NOT_FOUND)
        function.emit_return(_call_api(function, _API_SET_STATE, state_arguments))

    error = _call_api(function, _API_GET_STATE, state_arguments)
    with function.emit_if(error != 0):
        function.emit_return(error)
    job = function.allocate_stack(I64, word_count)
    job_template = state_arguments.load_pointer(_ARGUMENTS_STATE).load_pointer(_STATE_JOB_ADDRESS)
    for word_index in function.emit_for(0, word_count):
        job[word_index] = job_template[word_index]
    buffers = [(_FRAME_ARGUMENTS, index) for index in range(input_count)]
    buffers += [(_FRAME_RESULTS, index) for index in range(output_count)]
    for operand_index, (list_offset, buffer_index) in enumerate(buffers):
        data = frame.load_pointer(list_offset).load_pointer(buffer_index).load_pointer(_BUFFER_DATA)
        JobView(job).get_address_slot(operand_index).store(data)
    with function.emit_if(function.call(BOOL, "execute_job", job)):
        function.emit_return(0)
    _return_error(function, _OUT_OF_MEMORY_MESSAGE, _ERROR_RESOURCE_EXHAUSTED)
