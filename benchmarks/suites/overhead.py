"""Calls so small that their overhead dominates: new shapes, new parameters and small tensors."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import special

import nonlin as nl
from benchmarks import comparisons, peers
from benchmarks.cases import CORE_FUNCTIONS, Case, Comparison, Suite, format_shape, sample_normal
from benchmarks.peer_expressions import EXPRESSIONS, Function
from benchmarks.timing import Effort

SHAPES = list(itertools.product(range(1, 33), range(20, 621)))
BATCH_SIZE = 1000  # calls in one timing
SINGLE_USE_EFFORT = Effort(
    rounds=6, sample_seconds=0
)  # two batches a round and one for the check, so that no shape repeats
SMALL = (32, 128)
FUNCTIONS = (*CORE_FUNCTIONS, "log_softmax", "swiglu", "cross_entropy")


def build_new_call_suite() -> Suite:
    cases = []
    for library in ("NumPy", "tensor"):
        cases += [
            Case(name, f"new shape, {library}", partial(_compare_new_shapes, name, library))
            for name in ("relu", "gelu", "softmax")
        ]
        cases += [
            Case(name, f"new {key}, {library}", partial(_compare_new_values, name, key, library))
            for name, key in _PARAMETERS
        ]
        cases.append(Case("gated", f"made inline, {library}", partial(_compare_inline_gated_unit, library)))
    return Suite("float32 calls with a new shape or parameter value each, on one thread", cases, threads=1)


def build_small_tensor_suite() -> Suite:
    cases = [
        Case(
            name,
            f"{format_shape(SMALL)}, {'autograd' if backward else 'forward'}",
            partial(_compare_small_tensor, name, backward),
        )
        for backward in (False, True)
        for name in FUNCTIONS
    ]
    summaries = {"All": lambda case: True, "Forward": lambda case: "forward" in case.detail}
    summaries["Through autograd"] = lambda case: "autograd" in case.detail
    return Suite("float32 tensors of 4,096 elements, on one thread", cases, summaries, threads=1)


def _build_batched_call(function: Function, arguments: list[Any]) -> Callable[[], Any]:
    """Return a call that applies `function` to the next `BATCH_SIZE` arguments, and raises if none are left."""
    batches: Iterator[list[Any]] = iter(
        [arguments[i : i + BATCH_SIZE] for i in range(0, len(arguments) - BATCH_SIZE, BATCH_SIZE)]
    )

    def call() -> Any:
        for argument in next(batches):
            result = function(argument)
        return result

    return call


def _compare_new_shapes(name: str, library: str) -> Comparison:
    memory = sample_normal((math.prod(SHAPES[-1]),))
    order = np.random.default_rng(0).permutation(SHAPES)
    arrays = [memory[: rows * cols].reshape(rows, cols) for rows, cols in order]
    tensors = list(map(peers.as_tensor, arrays))
    peer_calls = {
        "NumPy/SciPy": _build_batched_call(peers.get_unary_function(name, "numpy"), arrays),
        "PyTorch": _build_batched_call(peers.get_unary_function(name, "torch"), tensors),
    }
    return Comparison(
        _build_batched_call(nl.get(name), arrays if library == "NumPy" else tensors),
        peer_calls,
        call_count=BATCH_SIZE,
        effort=SINGLE_USE_EFFORT,
    )


_PARAMETERS = {
    ("softmax", "temperature"): (lambda x, t: special.softmax(x / t, -1), lambda x, t: torch.softmax(x / t, -1)),
    ("elu", "alpha"): (lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)), F.elu),
}


def _compare_new_values(name: str, key: str, library: str) -> Comparison:
    function = nl.get(name)
    x = sample_normal(SMALL)
    tensor = peers.as_tensor(x)
    values = np.random.default_rng(0).uniform(0.5, 2, len(SHAPES)).tolist()
    on_numpy, on_torch = _PARAMETERS[name, key]
    ours = x if library == "NumPy" else tensor
    call = (lambda v: function(ours, temperature=v)) if key == "temperature" else (lambda v: function(ours, alpha=v))
    peer_calls = {
        "NumPy/SciPy": _build_batched_call(lambda v: on_numpy(x, v), values),
        "PyTorch": _build_batched_call(lambda v: on_torch(tensor, v), values),
    }
    return Comparison(_build_batched_call(call, values), peer_calls, call_count=BATCH_SIZE, effort=SINGLE_USE_EFFORT)


def _compare_inline_gated_unit(library: str) -> Comparison:
    arrays = comparisons.make_operands("geglu", SMALL)
    gate, up = arrays if library == "NumPy" else map(peers.as_tensor, arrays)
    return Comparison(lambda: nl.gated("gelu")(gate, up), peers.build_forward_calls("geglu", *arrays))


def _compare_small_tensor(name: str, backward: bool) -> Comparison:
    x, *others = arrays = comparisons.make_operands(name, SMALL)
    ours, theirs = nl.get(name), peers.get_unary_function(name, "torch")
    if not backward:
        tensors = [*map(peers.as_tensor, arrays)]
        axes = [-1] if "softmax" in name else []
        return Comparison(partial(ours, *tensors), {"PyTorch": partial(EXPRESSIONS[name].torch, *tensors, *axes)})
    if name == "cross_entropy":
        target = peers.as_tensor(others[0])
        return Comparison(
            peers.build_autograd_call(lambda x: ours(x, target), x),
            {"PyTorch": peers.build_autograd_call(lambda x: theirs(x, target), x)},
        )
    step = partial(peers.build_autograd_call, grad=sample_normal(SMALL, seed=2))
    return Comparison(step(ours, *arrays), {"PyTorch": step(theirs, *arrays)})
