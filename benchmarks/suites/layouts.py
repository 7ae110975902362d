"""Methods, dtypes, shapes, strides and containers outside the standard cases, which can hit slow paths."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import dask.array
import jax
import ml_dtypes
import numpy as np
import pandas as pd
import torch
import xarray

import nonlin as nl
from benchmarks import comparisons, peers
from benchmarks.cases import MEDIUM, Case, Comparison, Shape, Suite, format_shape, sample_normal
from benchmarks.peer_expressions import SAVES_OUTPUT, TORCH_BACKWARD, Function

# One function bound by memory, one by arithmetic, and one over rows.
FUNCTIONS = ("relu", "gelu", "softmax")
ODD_SHAPES = (1_000_003,), (1021, 1019), (27_001, 37), (500_000, 2), (333_333, 3)
THREADING_THRESHOLD_SHAPES = tuple((rows, 256) for rows in (16, 32, 64, 128, 256, 512))
VIEWS: dict[str, tuple[Shape, Function]] = {
    "transposed": (MEDIUM, lambda x: x.T),
    "sliced, every other column": ((1024, 2048), lambda x: x[:, ::2]),
    "sliced, left half": ((1024, 2048), lambda x: x[:, :1024]),
    "sliced, 3 columns of 8": ((333_333, 8), lambda x: x[:, :3]),
}
JACOBIAN_INPUT_SHAPE = (1000, 32)


def build_layout_suite() -> Suite:
    cases = [
        *_generate_method_cases(),
        *_generate_dtype_cases(),
        *_generate_shape_cases(),
        *_generate_parameter_cases(),
        *_generate_container_cases(),
    ]
    return Suite("float32 unless stated, worst first", cases, worst_first=True)


def _generate_method_cases() -> Iterator[Case]:
    size = format_shape(MEDIUM)
    for name in ("sigmoid", "gelu"):
        yield Case(name, f"{size}, derivative", partial(_compare_derivative, name, 1))
        yield Case(name, f"{size}, second derivative", partial(_compare_derivative, name, 2))
    for name in FUNCTIONS:
        yield Case(name, f"{size}, vjp", partial(_compare_jacobian_product, name, "vjp"))
        yield Case(name, f"{size}, jvp", partial(_compare_jacobian_product, name, "jvp"), slow=True)
    for name in SAVES_OUTPUT:
        yield Case(name, f"{size}, vjp from_output", partial(_compare_vjp_from_output, name))
    yield Case("gelu", f"{format_shape(JACOBIAN_INPUT_SHAPE)}, jacobian", _compare_gelu_jacobian)
    yield Case("softmax", f"{format_shape(JACOBIAN_INPUT_SHAPE)}, jacobian", _compare_softmax_jacobian)


def _generate_dtype_cases() -> Iterator[Case]:
    for dtype in (np.float16, ml_dtypes.bfloat16):
        detail = f"{format_shape(MEDIUM)}, {np.dtype(dtype)}"
        for name in FUNCTIONS:
            yield Case(name, detail, partial(comparisons.compare_forward, name, MEDIUM, dtype))
        yield Case(
            "gelu", f"{detail}, with vjp", partial(comparisons.compare_value_and_vjp, "gelu", MEDIUM, dtype), slow=True
        )


def _generate_shape_cases() -> Iterator[Case]:
    for shape in ODD_SHAPES:
        for name in ("gelu", "softmax") if shape[-1] > 100 else ("softmax",):  # columns matter only to rows
            yield Case(name, f"{format_shape(shape)}, odd", partial(comparisons.compare_forward, name, shape))
    for name in FUNCTIONS:
        for shape in THREADING_THRESHOLD_SHAPES:
            yield Case(
                name,
                f"{format_shape(shape)}, threading",
                partial(comparisons.compare_forward, name, shape),
                slow=name != "gelu",
            )
        for label in VIEWS:
            yield Case(name, label, partial(_compare_strided, name, label))


def _generate_parameter_cases() -> Iterator[Case]:
    for shape in (MEDIUM, ODD_SHAPES[-1]):
        size = format_shape(shape)
        slow = shape != MEDIUM
        for name in ("relu", "gelu"):
            yield Case(name, f"{size}, bias", partial(comparisons.compare_with_bias, name, shape), slow)
        yield Case(
            "prelu",
            f"{size}, weight per column",
            partial(_compare_broadcast_parameter, "prelu", "weight", shape, shape[1:]),
            slow,
        )
        yield Case(
            "prelu",
            f"{size}, wrt weight",
            partial(_compare_parameter_gradient, "prelu", "weight", "prelu(weight)", shape),
            slow,
        )
        yield Case(
            "gelu",
            f"{size}, wrt bias",
            partial(_compare_parameter_gradient, "gelu", "bias", "gelu(x + u)", shape),
            slow,
        )
    for label, shape, beta in (("row", MEDIUM, (1024, 1)), ("channel", (16, 64, 32, 32), (64, 1, 1))):
        yield Case(
            "swish",
            f"{format_shape(shape)}, beta per {label}",
            partial(_compare_broadcast_parameter, "swish", "beta", shape, beta),
        )


def _generate_container_cases() -> Iterator[Case]:
    for name in FUNCTIONS:
        for label, compare in (
            ("pandas", _compare_on_pandas),
            ("xarray", _compare_on_xarray),
            ("Dask", _compare_on_dask),
        ):
            yield Case(name, f"{format_shape(MEDIUM)}, {label}", partial(compare, name), slow=name != "gelu")


def _build_jax_derivative(function: Function) -> Function:
    return lambda x: jax.jvp(function, (x,), (jax.numpy.ones_like(x),))[1]


def _build_torch_vjp_call(name: str, x: np.ndarray, grad: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Return a call of PyTorch's backward kernel, preceded by the forward kernel if it needs the output."""
    backward = TORCH_BACKWARD[name]
    forward = peers.get_unary_function(name, "torch")
    x_tensor = peers.as_tensor(x)
    return lambda: backward(grad, x_tensor, forward(x_tensor) if name in SAVES_OUTPUT else x_tensor)


def _compare_derivative(name: str, order: int) -> Comparison:
    x = sample_normal(MEDIUM)
    derivative = _build_jax_derivative(peers.get_unary_function(name, "jax"))
    if order == 1:
        peer_calls = {
            "JAX": peers.build_jit_call(derivative, x),
            "PyTorch": _build_torch_vjp_call(name, x, torch.ones(()).expand(MEDIUM)),
        }
    else:
        peer_calls = {"JAX": peers.build_jit_call(_build_jax_derivative(derivative), x)}
    return Comparison(partial(nl.get(name).derivative, x, order=order), peer_calls)


def _compare_jacobian_product(name: str, method: str) -> Comparison:
    """These Jacobians are symmetric, so the peers' one product serves as vjp and as jvp."""
    x, vector = sample_normal(MEDIUM), sample_normal(MEDIUM, seed=1)
    function = peers.get_unary_function(name, "jax")
    peer_calls = {
        "PyTorch": _build_torch_vjp_call(name, x, peers.as_tensor(vector)),
        "JAX": peers.build_jit_call(lambda x, vector: jax.jvp(function, (x,), (vector,))[1], x, vector),
    }
    return Comparison(partial(getattr(nl.get(name), method), x, vector), peer_calls)


def _compare_vjp_from_output(name: str) -> Comparison:
    y, grad = nl.get(name)(sample_normal(MEDIUM)), sample_normal(MEDIUM, seed=1)
    kernel = partial(TORCH_BACKWARD[name], peers.as_tensor(grad), None, peers.as_tensor(y))
    return Comparison(partial(nl.get(name).vjp, y, grad, from_output=True), {"PyTorch": kernel})


def _compare_gelu_jacobian() -> Comparison:
    x = sample_normal(JACOBIAN_INPUT_SHAPE)
    jax_derivative = _build_jax_derivative(peers.get_unary_function("gelu", "jax"))
    torch_derivative = _build_torch_vjp_call("gelu", x, torch.ones(JACOBIAN_INPUT_SHAPE))
    peer_calls = {
        "PyTorch": lambda: torch.diag_embed(torch_derivative()),
        "JAX": peers.build_jit_call(jax.vmap(lambda row: jax.numpy.diag(jax_derivative(row))), x),
    }
    return Comparison(partial(nl.gelu.jacobian, x), peer_calls)


def _compare_softmax_jacobian() -> Comparison:
    def compute_jacobian(library: str, x: Any, identity: Any) -> Any:
        p = peers.get_unary_function("softmax", library)(x)
        return p[:, :, None] * (identity - p[:, None, :])

    arrays = sample_normal(JACOBIAN_INPUT_SHAPE), np.eye(JACOBIAN_INPUT_SHAPE[-1], dtype=np.float32)
    peer_calls = {
        "PyTorch": partial(compute_jacobian, "torch", *map(peers.as_tensor, arrays)),
        "JAX": peers.build_jit_call(partial(compute_jacobian, "jax"), *arrays),
    }
    return Comparison(partial(nl.softmax.jacobian, arrays[0]), peer_calls)


def _compare_strided(name: str, label: str) -> Comparison:
    """JAX has no views, so it takes the view inside its compiled call."""
    shape, view = VIEWS[label]
    base = sample_normal(shape)
    x = view(base)
    on_torch, on_jax = peers.get_unary_function(name, "torch"), peers.get_unary_function(name, "jax")
    x_tensor = peers.as_tensor(x)
    peer_calls = peers.build_forward_calls(name, x, axis=peers.get_default_axis(name))
    peer_calls["PyTorch, after a copy"] = lambda: on_torch(x_tensor.contiguous())
    peer_calls["JAX"] = peers.build_jit_call(lambda base: on_jax(view(base)), base)
    return Comparison(partial(nl.get(name), x), peer_calls)


def _compare_broadcast_parameter(name: str, parameter: str, shape: Shape, parameter_shape: Shape) -> Comparison:
    x, value = sample_normal(shape), sample_normal(parameter_shape, seed=1)
    return Comparison(
        partial(nl.get(name), x, **{parameter: value}), peers.build_forward_calls(f"{name}({parameter})", x, value)
    )


def _compare_parameter_gradient(name: str, parameter: str, expression_name: str, shape: Shape) -> Comparison:
    """Compare the value, and the gradients of x and of a parameter with one value per column."""
    function = nl.get(name)
    x, grad = sample_normal(shape), sample_normal(shape, seed=1)
    value = sample_normal(shape[1:], seed=2)
    keywords = {parameter: value}
    return Comparison(
        lambda: (function(x, **keywords), function.vjp(x, grad, wrt=("x", parameter), **keywords)),
        comparisons.build_gradient_calls(expression_name, x, value, grad=grad),
    )


def _compare_on_container(name: str, ours: Callable[[], Any], apply: Callable[[Function], Any]) -> Comparison:
    """No peer takes containers, so `apply` unwraps one, calls a function of NumPy arrays and wraps the result."""
    on_tensor = peers.get_unary_function(name, "torch")
    functions = {
        "NumPy/SciPy": peers.get_unary_function(name, "numpy"),
        "PyTorch": lambda x: on_tensor(peers.as_tensor(x)).numpy(),
    }
    return Comparison(ours, {library: partial(apply, function) for library, function in functions.items()})


def _compare_on_pandas(name: str) -> Comparison:
    frame = pd.DataFrame(sample_normal(MEDIUM))

    def apply(function: Function) -> pd.DataFrame:
        values = frame.to_numpy()
        values.flags.writeable = True  # or PyTorch warns
        return pd.DataFrame(function(values), frame.index, frame.columns, copy=False)

    return _compare_on_container(name, partial(nl.get(name), frame), apply)


def _compare_on_xarray(name: str) -> Comparison:
    array = xarray.DataArray(sample_normal(MEDIUM), dims=("row", "column"))
    return _compare_on_container(
        name, partial(nl.get(name), array), lambda f: array.copy(deep=False, data=f(array.data))
    )


def _compare_on_dask(name: str) -> Comparison:
    array = dask.array.from_array(sample_normal(MEDIUM), chunks=(256, -1))
    function = nl.get(name)
    compute = partial(dask.compute, num_workers=torch.get_num_threads())
    return _compare_on_container(
        name,
        lambda: compute(function(array)),
        lambda f: compute(array.map_blocks(f, meta=np.empty((0, 0), array.dtype))),
    )
