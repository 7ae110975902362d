"""Each peer's fastest form of a call. Input conversion, compilation and binding happen before timing starts."""

from functools import partial
from typing import Any

import jax
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import torch

import nonlin as nl
from benchmarks.cases import allocate_aligned
from benchmarks.peer_expressions import EXPRESSIONS, TORCH_WITH_OUT, Function
from benchmarks.timing import Call

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_cpu_enable_async_dispatch", False)  # each result is awaited, so it would only add latency


def build_forward_calls(name: str, *arrays: np.ndarray, axis: int | None = None) -> dict[str, Call]:
    """Return a call for each peer that has the function. JAX and ONNX Runtime do not support strided arrays."""
    expressions = EXPRESSIONS[name]
    axes = () if axis is None else (axis,)
    calls = {"PyTorch": partial(expressions.torch, *map(as_tensor, arrays), *axes)}
    if expressions.numpy and arrays[0].itemsize > 2:  # NumPy emulates half precision, and overflows in it
        calls["NumPy/SciPy"] = partial(expressions.numpy, *arrays, *axes)
    if all(array.flags.c_contiguous for array in arrays):
        if jax_function := expressions.jax:
            calls["JAX"] = build_jit_call(lambda *inputs: jax_function(*inputs, *axes), *arrays)
        calls |= _build_runtime_calls(name, arrays, axis)
    return calls


def build_forward_calls_with_out(name: str, x: np.ndarray, axis: int | None = None) -> dict[str, Call]:
    """Return a call for each peer that writes into a reused output."""
    expressions = EXPRESSIONS[name]
    axes = () if axis is None else (axis,)
    donating = jax.jit(lambda out, x: expressions.jax(x, *axes), donate_argnums=0, keep_unused=True)
    on_device = jax.device_put(x)
    out = jax.numpy.zeros_like(x)

    def call_jax() -> Any:
        nonlocal out
        out = donating(out, on_device).block_until_ready()
        return out

    calls = {
        "PyTorch": partial(TORCH_WITH_OUT[name], as_tensor(x), *axes, out=as_tensor(allocate_aligned(x))),
        "JAX": call_jax,
    }
    if isinstance(expressions.numpy, np.ufunc):
        calls["NumPy/SciPy"] = partial(expressions.numpy, x, out=allocate_aligned(x))
    return calls | _build_runtime_calls(name, (x,), axis)


def get_default_axis(name: str) -> int | None:
    return -1 if nl.get(name).kind == "rowwise" else None


def get_unary_function(name: str, library: str) -> Function:
    """Return a library's expression as a function of x alone, over the last axis if it is row-wise."""
    function = getattr(EXPRESSIONS[name], library)
    axis = get_default_axis(name)
    return function if axis is None else lambda x: function(x, axis)


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Return a tensor that shares the memory of `array`."""
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def build_jit_call(function: Function, *arrays: np.ndarray) -> Call:
    """Return a jitted call that has its inputs on the device and waits for its result."""
    compiled = jax.jit(function)
    inputs = jax.device_put(arrays)

    def call() -> Any:
        result = compiled(*inputs)
        (result[-1] if isinstance(result, tuple) else result).block_until_ready()  # results are ready together
        return result

    return call


def build_jax_vjp_call(function: Function, *arrays: np.ndarray, grad: np.ndarray) -> Call:
    """Return one jitted call for both passes, which lets JAX share work between them."""

    def compute_value_and_vjp(grad: Any, *inputs: Any) -> tuple[Any, ...]:
        value, pull_back = jax.vjp(function, *inputs)
        return value, *pull_back(grad)

    return build_jit_call(compute_value_and_vjp, grad, *arrays)


def build_autograd_call(function: Function, *arrays: np.ndarray, grad: np.ndarray | None = None) -> Call:
    """Return a call for the value and the inputs' gradients, through PyTorch's autograd."""
    inputs = [as_tensor(array).requires_grad_() for array in arrays]
    upstream = None if grad is None else as_tensor(grad)

    def call() -> tuple[torch.Tensor, ...]:
        value = function(*inputs)
        return value, *torch.autograd.grad(value, inputs, upstream)

    return call


def _build_runtime_calls(name: str, arrays: tuple[np.ndarray, ...], axis: int | None) -> dict[str, Call]:
    """Return calls for ONNX Runtime and OpenVINO, with the inputs and output bound in advance: their fastest form."""
    graph = EXPRESSIONS[name].onnx
    if graph is None or arrays[0].dtype == ml_dtypes.bfloat16:
        return {}
    inputs = dict(zip("xu", arrays, strict=False))
    signature = ", ".join(f"{_get_onnx_type(array)}{list(array.shape)} {key}" for key, array in inputs.items())
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} main ({signature}) => (y) {{ {graph.format(axis=axis)} }}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:  # many operators lack a float64 kernel
        return {}
    out = allocate_aligned(session.run(None, inputs)[0])
    binding = session.io_binding()
    for key, array in inputs.items():
        binding.bind_cpu_input(key, array)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(out))

    def call() -> np.ndarray:
        session.run_with_iobinding(binding)
        return out

    calls: dict[str, Call] = {"ONNX Runtime": call}
    if all(array.dtype == np.float32 for array in arrays):  # OpenVINO would compute float64 in float32
        calls["OpenVINO"] = _build_openvino_call(model, inputs, allocate_aligned(out))
    return calls


def _build_openvino_call(model: onnx.ModelProto, inputs: dict[str, np.ndarray], out: np.ndarray) -> Call:
    import openvino  # `make bench` installs it, without its telemetry package

    core = openvino.Core()
    threads = torch.get_num_threads()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    request = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings).create_infer_request()
    for key, array in {**inputs, "y": out}.items():
        request.set_tensor(key, openvino.Tensor(array, shared_memory=True))

    def call() -> np.ndarray:
        request.infer(share_outputs=True)
        return out

    return call


def _get_onnx_type(array: np.ndarray) -> str:
    return onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(array.dtype)).lower()
