"""Contiguous matrices at the four standard sizes: forward, backward, through autograd, and the whole catalog."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch

import nonlin as nl
from benchmarks import comparisons, peers
from benchmarks.cases import (
    CLASSIC_FUNCTIONS,
    CORE_FUNCTIONS,
    LARGE,
    MEDIUM,
    SIZES,
    SMALL,
    TINY,
    Case,
    Comparison,
    Shape,
    Suite,
    allocate_aligned,
    format_shape,
    sample_normal,
)
from benchmarks.peer_expressions import SAVES_OUTPUT

LARGE_DETAIL, OUT_DETAIL = format_shape(LARGE), f"{format_shape(LARGE)}, out="


def build_forward32_suite() -> Suite:
    return _build_forward_suite(np.float32)


def build_forward64_suite() -> Suite:
    return _build_forward_suite(np.float64)


def build_backward_suite() -> Suite:
    return Suite("float32 forward plus vjp", _list_cases(_compare_value_and_vjp, CORE_FUNCTIONS, SIZES))


def build_autograd_suite() -> Suite:
    tiny = format_shape(TINY)
    summaries = {"Large tensors": lambda case: case.detail != tiny, "Tiny calls": lambda case: case.detail == tiny}
    cases = _list_cases(_compare_through_autograd, CORE_FUNCTIONS, (TINY, MEDIUM, LARGE))
    return Suite("float32 CPU tensors, forward plus backward through autograd", cases, summaries)


def build_bfloat16_suite() -> Suite:
    cases = _list_cases(
        partial(_compare_through_autograd, dtype=ml_dtypes.bfloat16),
        (*CORE_FUNCTIONS, "swiglu", "cross_entropy"),
        (MEDIUM, LARGE),
    )
    return Suite("bfloat16 CPU tensors, forward plus backward through autograd", cases)


def build_catalog_suite() -> Suite:
    others = [name for name in nl.catalog() if name not in CORE_FUNCTIONS]
    return Suite(
        "float32 forward, every other function", _list_cases(comparisons.compare_forward, others, (SMALL, MEDIUM))
    )


def _list_cases(
    compare: Callable[[str, Shape], Comparison], names: Sequence[str], shapes: tuple[Shape, ...]
) -> list[Case]:
    """Return a case for each function and shape. `--quick` skips the largest shape."""
    return [
        Case(name, format_shape(shape), partial(compare, name, shape), slow=shape == shapes[-1])
        for name in names
        for shape in shapes
    ]


def _build_forward_suite(dtype: Any) -> Suite:
    cases = []
    for name in CORE_FUNCTIONS:
        cases += _list_cases(partial(comparisons.compare_forward, dtype=dtype), [name], SIZES)
        cases.append(Case(name, OUT_DETAIL, partial(_compare_with_out, name, dtype), slow=True))
    summaries = {
        "All nine, plain calls": lambda case: case.detail != OUT_DETAIL,
        "All nine, out= for the largest": lambda case: case.detail != LARGE_DETAIL,
        "The first six, plain calls": lambda case: case.function in CLASSIC_FUNCTIONS and case.detail != OUT_DETAIL,
        "The first six, out= for the largest": lambda case: (
            case.function in CLASSIC_FUNCTIONS and case.detail != LARGE_DETAIL
        ),
    }
    return Suite(f"{np.dtype(dtype)} forward; with out=, every library reuses its output", cases, summaries)


def _compare_with_out(name: str, dtype: Any) -> Comparison:
    x = sample_normal(LARGE, dtype)
    out = allocate_aligned(x)
    copy = partial(torch.Tensor.copy_, peers.as_tensor(out), peers.as_tensor(x))
    peer_calls = peers.build_forward_calls_with_out(name, x, peers.get_default_axis(name))
    return Comparison(partial(nl.get(name), x, out=out), peer_calls, references={"a threaded copy": copy})


def _compare_value_and_vjp(name: str, shape: Shape) -> Comparison:
    """nonlin is ranked on vjp(x, grad). Where PyTorch works from the saved output, that form is shown too."""
    comparison = comparisons.compare_value_and_vjp(name, shape)
    if name not in SAVES_OUTPUT:
        return comparison
    function = nl.get(name)
    x, grad = sample_normal(shape), sample_normal(shape, seed=1)
    return replace(
        comparison, references={"from_output": lambda: (y := function(x), function.vjp(y, grad, from_output=True))}
    )


def _compare_through_autograd(name: str, shape: Shape, dtype: Any = np.float32) -> Comparison:
    functions, arrays, grad = comparisons.prepare_training_step(name, shape, "torch", dtype)
    ours, theirs = (peers.build_autograd_call(function, *arrays, grad=grad) for function in functions)
    return Comparison(ours, {"PyTorch": theirs}, tolerance=0 if dtype is np.float32 else 0.05)
