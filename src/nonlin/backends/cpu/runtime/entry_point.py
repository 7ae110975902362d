"""The entry point from Python into a kernel: native code that reads the operands, creates the outputs and runs a plan.

The cache key of a plan covers the operands' dtypes and the pattern of their strides, but no sizes. So an array of a new
length runs no Python, unless it is transposed, is reversed, or partly overlaps an output.
"""

from typing import NamedTuple

from nonlin.backends.cpu.codegen.llvm_ir import BOOL, I64, PAGE, PTR, VOID, WORD, Module, Value
from nonlin.backends.cpu.codegen.structs import (
    EXTRA_AXES,
    UNIT_AXIS,
    JobHeader,
    JobView,
    StructView,
    TilePlan,
    allocate_struct,
)
from nonlin.backends.cpu.runtime.arrays import DLPACK_CPU, ArrayInfo, create_ndarray, create_ndarray_like
from nonlin.backends.cpu.runtime.cache_table import acquire_entries, combine_hash, iterate_matching_entries, update_key
from nonlin.backends.cpu.runtime.cpython_abi import FLOAT_VALUE
from nonlin.backends.cpu.runtime.python_objects import (
    call_python,
    call_with_array,
    create_bytes,
    get_bytes_data,
    get_tuple_items,
    load_tuple_item,
    load_type,
    release_reference,
)
from nonlin.backends.cpu.runtime.tensors import is_tensor, load_tensor_field

_WORDS_PER_CLEAR = 4
_UNKNOWN_LENGTH = -1
_EMPTY_ARRAY_END = -(2**62)  # below every start address, so that an empty array overlaps nothing

# The codes of a stride in the cache key. A dense stride is 0, and one that leaves a gap is 1.
_BROADCAST_STRIDE = 2
_UNIT_LENGTH = 3
_PAGE_MULTIPLE_FLAG = 4


class KernelSignature(NamedTuple):
    """What a kernel takes. For each operand, an `OperandHeader` follows, and then the job's axis for each dimension."""

    input_count: int
    operand_count: int
    axis_count: int  # of a job
    min_pooled_bytes: int  # an output of at least this size is created by `allocate`
    # The addresses of Python objects:
    plans: int  # a table of (key, packed `TilePlan`, ...): see `caching.add_native_entry`
    add_plan: int  # add_plan(key, *operands) adds an entry to `plans`, and returns it
    allocate: int  # allocate(output_index, *inputs) returns an output
    fallback: int  # handles a call whose operands are unreadable or incompatible
    bind: int  # if it is not None, the job is not run, and the result is bind(entry, job)


class OperandHeader(NamedTuple):
    """An operand of a kernel. All fields but `ndim` describe how to create an output that the caller omits."""

    ndim: int
    itemsize: int = 0
    dtype: int = 0  # a NumPy dtype, to create a NumPy array
    allocator: int = 0  # or a Python function, which takes the prototype if there is one
    prototype_index: int = -1  # an input with the same shape


class _EntryPointWriter:
    """Writes call_kernel(state, args, arg_count). `state` is a tuple that starts with a packed `KernelSignature`."""

    def __init__(self, module: Module) -> None:
        self.fn = fn = module.add_function("call_kernel", PTR, PTR, PTR, I64)
        state, self.args, self.arg_count = fn.args
        self.signature = StructView(KernelSignature, get_bytes_data(load_tuple_item(state, 0)))
        self.input_count = self.signature.input_count
        self.operand_count = self.signature.operand_count
        self.null = fn.to_value(0, PTR)
        self.owned_end = fn.create_variable(self.input_count)  # the outputs before this index are owned references
        self._allocate_job()
        self.key = fn.create_variable(0)
        self.has_gaps = fn.create_variable(0, BOOL)
        self.needs_exact_plan = fn.create_variable(0, BOOL)
        self.is_reordered = fn.create_variable(0, BOOL)
        self._read_operands()
        entry, entry_owner = self._find_plan()
        self._run_plan(entry, entry_owner)

    def _allocate_job(self) -> None:
        """Allocate the job on the stack, followed by three arrays with a word for each operand."""
        fn = self.fn
        array_words = self.signature.axis_count * (self.operand_count + JobView.ARRAYS_BEFORE_STRIDES)
        self.job_words = array_words + len(JobHeader._fields)
        memory = fn.allocate_stack(I64, self.job_words + self.operand_count * 3 + _WORDS_PER_CLEAR)
        for word in fn.emit_for(0, self.job_words, _WORDS_PER_CLEAR):  # a stride is 0 along any axis an operand lacks
            (memory + word * WORD).store(fn.to_value(0, I64.with_lanes(_WORDS_PER_CLEAR)))
        StructView(JobHeader, memory).set(axis_count=self.signature.axis_count)
        self.job = JobView(memory)
        # The word before `operands` is free, for the first argument in `_call_callback`.
        self.operands, self.start_addresses, self.end_addresses = (
            memory + (self.job_words + self.operand_count * i + 1) * WORD for i in range(3)
        )

    def _release_outputs(self) -> None:
        self.fn.call(VOID, "release_references", self.operands, self.input_count, self.owned_end.get())

    def _exit_if(self, condition: Value, *, use_fallback: bool = False) -> None:
        """If `condition` holds, release the outputs, and return the fallback's result or propagate the exception."""
        with self.fn.emit_if(condition):
            self._release_outputs()
            fallback = self.signature.load_pointer("fallback")
            self.fn.emit_return(call_with_array(fallback, self.args, self.arg_count) if use_fallback else self.null)

    def _call_callback(self, field: str, first_arg: Value, operand_count: Value) -> Value:
        """Call a function of the signature with `first_arg`, a new reference or null, and the first operands."""
        self._exit_if(first_arg == 0)
        self.operands[-1] = first_arg
        result = call_with_array(self.signature.load_pointer(field), self.operands + -WORD, operand_count + 1)
        release_reference(first_arg)
        self._exit_if(result == 0)
        return result

    def _read_operands(self) -> None:
        fn = self.fn
        job = self.job
        for axis in fn.emit_for(0, job.axis_count):
            job.shape[axis] = (axis == job.axis_count - len(EXTRA_AXES) + UNIT_AXIS).select(1, _UNKNOWN_LENGTH)
        next_header = fn.create_variable(self.signature.end)
        info = allocate_struct(fn, ArrayInfo)
        for i in fn.emit_for(0, self.operand_count):
            header = StructView(OperandHeader, next_header.get())
            operand = fn.create_variable(id(None), PTR)
            next_header.set(header.end + header.ndim * WORD)
            with fn.emit_if(i < self.arg_count):
                operand.set(self.args.load_pointer(i))
            is_new = (i >= self.input_count) & (operand.get() == id(None))
            with fn.emit_if(is_new):
                operand.set(self._create_output(i, header))
            self.operands[i] = operand.get()
            with fn.emit_if((i >= self.input_count) & ~is_new):
                fn.call(VOID, "Py_IncRef", operand.get())
            self.owned_end.set(i + 1)

            # Treat the operand as a Python float first. If it is an array, these values are overwritten.
            is_float = (load_type(operand.get()) == id(float)) & (header.ndim == 0) & (i < self.input_count)
            job.get_address_slot(i).store(operand.get() + FLOAT_VALUE)
            self.start_addresses[i] = self.end_addresses[i] = 0
            update_key(self.key, is_float.resize(I64))
            with fn.emit_if(~is_float):
                self._exit_if(~fn.call(BOOL, "read_array", operand.get(), info.address), use_fallback=True)
                self._exit_if((info.ndim != header.ndim) | (info.device != DLPACK_CPU), use_fallback=True)
                self._record_layout(i, info, header.end)
                with fn.emit_if(~is_new):
                    self._check_memory(i, operand.get(), info)

    def _record_layout(self, index: Value, info: StructView, axes: Value) -> None:
        """Copy an array's address, shape and strides to the job, and add its dtype and stride pattern to the key."""
        job = self.job
        dense_stride = self.fn.create_variable(info.itemsize)
        job.get_address_slot(index).store(info.data)
        dtype_and_flags = info.dtype_id ^ info.is_writeable
        misalignment = info.data & (info.itemsize - 1)
        update_key(self.key, dtype_and_flags ^ (misalignment << 1))
        for i in self.fn.emit_for(0, info.ndim):
            dim = info.ndim - 1 - i
            length = info.load_pointer("shape")[dim]
            expected_length = job.shape[axes[dim]]
            self._exit_if((expected_length >= 0) & (expected_length != length), use_fallback=True)
            stride = (length == 1).select(0, info.load_pointer("strides")[dim] * info.stride_unit)
            job.shape[axes[dim]] = length
            job.get_strides(index)[axes[dim]] = stride
            # A regular stride is 0, continues the inner dimensions densely, or leaves a gap after them.
            has_gap = stride > dense_stride.get()
            is_reordered = (stride != 0) & (stride < dense_stride.get())
            code = (length == 1).select(_UNIT_LENGTH, (stride == 0).select(_BROADCAST_STRIDE, has_gap.resize(I64)))
            update_key(self.key, code + ((stride & (PAGE - 1)) == 0).select(_PAGE_MULTIPLE_FLAG, 0))
            self.has_gaps.set(self.has_gaps.get() | has_gap)
            self.is_reordered.set(self.is_reordered.get() | is_reordered)
            self.needs_exact_plan.set(self.needs_exact_plan.get() | is_reordered | (length == 0))
            dense_stride.set((stride == 0).select(dense_stride.get(), stride * length))

    def _compute_address_range(self, index: Value, info: StructView) -> None:
        start = info.data
        end = info.data + info.itemsize
        self.start_addresses[index] = start
        self.end_addresses[index] = end
        for dim in self.fn.emit_for(0, info.ndim):
            length = info.load_pointer("shape")[dim]
            extent = (length - 1) * info.load_pointer("strides")[dim] * info.stride_unit
            self.start_addresses[index] += extent.min(0)
            self.end_addresses[index] = (length == 0).select(
                _EMPTY_ARRAY_END, self.end_addresses[index] + extent.max(0)
            )

    def _check_memory(self, index: Value, operand: Value, info: StructView) -> None:
        """Check that a caller's array has its values in memory. For an output, add any overlaps to the key."""
        fn = self.fn
        starts = self.start_addresses
        ends = self.end_addresses
        with fn.emit_if((self.arg_count > self.input_count) | (info.data == 0)):  # otherwise the range is not used
            self._compute_address_range(index, info)
        with fn.emit_if(is_tensor(operand)):  # a tensor may be lazily negated, or have no storage
            is_negated = call_python(load_tensor_field(fn, "is_negated"), operand)
            self._exit_if(is_negated == 0)
            has_no_storage = (info.data == 0) & (starts[index] < ends[index])
            self._exit_if((release_reference(is_negated) != id(False)) | has_no_storage, use_fallback=True)
        for other in fn.emit_for(0, (index < self.input_count).select(0, index)):
            with fn.emit_if((starts[index] < ends[other]) & (starts[other] < ends[index])):
                offset = info.data - self.job.get_address_slot(other).load(I64)
                update_key(self.key, combine_hash(~other, offset))
                self.needs_exact_plan.set(self.needs_exact_plan.get() | (offset != 0) | self.has_gaps.get())

    def _create_output(self, index: Value, header: StructView) -> Value:
        """Return a new output. If it is large, or its fast allocator is missing or fails, call `allocate`."""
        fn = self.fn
        byte_count = fn.create_variable(header.itemsize)
        output = fn.create_variable(self.null)
        shape = self.job.loop_lengths  # free until a plan is chosen
        has_prototype = header.prototype_index >= 0
        for dim in fn.emit_for(0, header.ndim):
            length = self.job.shape[header.end[dim]]
            shape[dim] = length
            byte_count.set(byte_count.get().multiply_saturating(length))
        prototype_slot = self.operands + header.prototype_index * WORD
        dtype = header.load_pointer("dtype")
        with fn.emit_if(byte_count.get() < self.signature.min_pooled_bytes):
            with fn.emit_if(header.allocator != 0):
                output.set(call_with_array(header.load_pointer("allocator"), prototype_slot, has_prototype.resize(I64)))
            with fn.emit_if(dtype != 0):
                fn.call(VOID, "Py_IncRef", dtype)  # the new array steals this reference
                follows_prototype = has_prototype & self.is_reordered.get()
                with fn.emit_if(follows_prototype):
                    output.set(create_ndarray_like(prototype_slot.load(PTR), dtype))
                with fn.emit_if(~follows_prototype):
                    output.set(create_ndarray(dtype, header.ndim, shape))
        with fn.emit_if(output.get() == 0):
            fn.call(VOID, "PyErr_Clear")
            output_index = fn.call(PTR, "PyLong_FromLongLong", index - self.input_count)
            output.set(self._call_callback("allocate", output_index, self.input_count))
        return output.get()

    def _try_plan(self, entry: Value) -> Value:
        return self.fn.call(BOOL, "apply_plan", self.job.address, _get_plan_address(entry))

    def _find_plan(self) -> tuple[Value, Value]:
        """Apply a plan to the job. Return its entry in the table, and a new reference that keeps the entry alive."""
        fn = self.fn
        job = self.job
        match = fn.create_variable(self.null)
        with fn.emit_if(self.needs_exact_plan.get()):
            for axis in fn.emit_for(0, job.axis_count - len(EXTRA_AXES)):
                update_key(self.key, job.shape[axis])
                for i in fn.emit_for(0, self.operand_count):
                    update_key(self.key, job.get_strides(i)[axis])
        owner = fn.create_variable(acquire_entries(self.signature.load_pointer("plans")))
        for entry in iterate_matching_entries(owner.get(), self.key.get()):
            with fn.emit_if(match.get() == 0), fn.emit_if(self._try_plan(entry)):
                match.set(entry)
        with fn.emit_if(match.get() == 0):
            release_reference(owner.get())
            match.set(self._call_callback("add_plan", create_bytes(self.key.address, WORD), self.operand_count))
            owner.set(match.get())
            self._try_plan(match.get())
        return match.get(), owner.get()

    def _run_plan(self, entry: Value, entry_owner: Value) -> None:
        """Run or bind the job, and return from the generated function with one output or a tuple."""
        fn = self.fn
        output_count = self.operand_count - self.input_count
        plan = StructView(TilePlan, _get_plan_address(entry))
        succeeded = fn.create_variable(1, BOOL)
        with fn.emit_if(self.signature.bind != id(None)):
            job_bytes = create_bytes(self.job.address, self.job_words * WORD)
            self._exit_if(job_bytes == 0)
            result = call_python(self.signature.load_pointer("bind"), entry, job_bytes)
            release_reference(job_bytes)
            release_reference(entry_owner)
            fn.call(VOID, "release_references", self.operands, self.input_count, self.operand_count)
            fn.emit_return(result)
        with fn.emit_if(plan.fallback != 0):
            result = call_with_array(plan.load_pointer("fallback"), self.operands, self.operand_count)
            succeeded.set(release_reference(result) != 0)
        with fn.emit_if(plan.fallback == 0):
            succeeded.set(fn.call(BOOL, "execute_job_from_python", self.job.address))
        release_reference(entry_owner)
        self._exit_if(~succeeded.get())
        with fn.emit_if(output_count == 1):
            fn.emit_return(self.operands.load_pointer(self.input_count))
        outputs = fn.call(PTR, "PyTuple_New", output_count)
        self._exit_if(outputs == 0)
        for i in fn.emit_for(0, output_count):
            get_tuple_items(outputs)[i] = self.operands[self.input_count + i]
        fn.emit_return(outputs)


def _get_plan_address(entry: Value) -> Value:
    return get_bytes_data(load_tuple_item(entry, 1))


def define_entry_point(module: Module) -> None:
    fn = module.add_function("release_references", VOID, PTR, I64, I64)
    objects, start, stop = fn.args
    for i in fn.emit_for(start, stop):
        release_reference(objects.load_pointer(i))
    _EntryPointWriter(module)
