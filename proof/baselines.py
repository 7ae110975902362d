"""The catalog's functions in PyTorch, JAX and ONNX Runtime, wrapped to take and return float32 NumPy arrays.

Each `build_*_functions` returns one function per derivative order, or [] if the library lacks the activation.
"""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import torch
from onnx import TensorProto, helper
from torch.nn import functional

TORCH_NAMES = {"exponential": "exp", "swish": "silu", "log_sigmoid": "logsigmoid"}
JAX_NAMES = {
    "exponential": "exp",
    "hardsigmoid": "hard_sigmoid",
    "hardtanh": "hard_tanh",
    "hardswish": "hard_swish",
    "softsign": "soft_sign",
}

TORCH_CALLS = {
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "prelu": lambda x: functional.prelu(x, torch.tensor([0.25])),
    "threshold": partial(functional.threshold, threshold=0, value=0),
}
JAX_CALLS = {"gelu": partial(jax.nn.gelu, approximate=False), "gelu_tanh": jax.nn.gelu}
ONNX_NODES = {
    "exponential": ("Exp", {}),
    "hardsigmoid": ("HardSigmoid", {"alpha": 1 / 6}),
    "leaky_relu": ("LeakyRelu", {}),
    "swish": ("Swish", {}),
    "silu": ("Swish", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "hardswish": ("HardSwish", {}),
    "hardshrink": ("Shrink", {}),
    "softshrink": ("Shrink", {"bias": 0.5}),
    **{
        name: (name.title(), {})
        for name in ("sigmoid", "tanh", "softsign", "relu", "elu", "celu", "selu", "gelu", "mish", "softplus")
    },
}


def _find_function(name: str, *modules) -> Callable | None:
    if name == "linear":  # in these libraries it is a layer, not an activation
        return None
    return next((getattr(module, name) for module in modules if hasattr(module, name)), None)


def build_torch_functions(name: str) -> list[Callable]:
    function = TORCH_CALLS.get(name) or _find_function(TORCH_NAMES.get(name, name), functional, torch)
    if function is None:
        return []

    def derivative(x: np.ndarray) -> np.ndarray:
        leaf = torch.tensor(x, requires_grad=True)
        return torch.autograd.grad(function(leaf).sum(), leaf)[0].numpy()

    return [lambda x: function(torch.tensor(x)).numpy(), derivative]


def build_jax_functions(name: str) -> list[Callable]:
    function = JAX_CALLS.get(name) or _find_function(JAX_NAMES.get(name, name), jax.nn, jax.numpy)
    if function is None:
        return []
    value = jax.jit(function)
    derivative = jax.jit(jax.vmap(jax.grad(function)))
    return [lambda x: np.asarray(value(x)), lambda x: np.asarray(derivative(x))]


def build_onnx_functions(name: str) -> list[Callable]:
    if name not in ONNX_NODES:
        return []
    import onnxruntime  # imported here because it has no build for Python 3.15, where the other baselines still work

    operator, attributes = ONNX_NODES[name]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [None])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None])
    graph = helper.make_graph([helper.make_node(operator, ["x"], ["y"], **attributes)], name, [x], [y])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 24)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return [lambda x: session.run(None, {"x": x})[0]]


BASELINES = ((build_torch_functions, 2), (build_jax_functions, 2), (build_onnx_functions, 1))
"""Each library's builder, and the number of functions that it returns."""
