"""Formulas that a user writes, and fused calls: against eager PyTorch, then against the other compilers."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
import torch.nn.functional as F

import nonlin as nl
from benchmarks import comparisons, peers
from benchmarks.cases import MEDIUM, Case, Comparison, Suite, format_shape, sample_normal
from benchmarks.peer_expressions import EXPRESSIONS, Function
from benchmarks.timing import format_time
from nonlin import ops

# A Python float would make Numba compute in float64.
ONE, TWO, HALF, SQRT_HALF, ERF_DERIVATIVE_AT_ZERO = np.float32([1, 2, 0.5, 0.5**0.5, 2 / math.sqrt(math.pi)])


class Formula(NamedTuple):
    """Numba cannot differentiate, so it is given scalar code for the value and for the vjp."""

    ours: Function
    torch: Function
    value: Function
    vjp: Function


def _compute_serf_vjp(x: Any, grad: Any) -> Any:
    e = math.exp(x)
    softplus = math.log1p(e)
    return grad * (math.erf(softplus) + x * ERF_DERIVATIVE_AT_ZERO * math.exp(-softplus * softplus) * e / (ONE + e))


FORMULAS = {
    "snake": Formula(
        lambda x: x + ops.sin(x) ** 2,
        lambda x: x + torch.sin(x) ** 2,
        lambda x: x + math.sin(x) * math.sin(x),
        lambda x, grad: grad * (ONE + math.sin(TWO * x)),
    ),
    "serf": Formula(
        lambda x: x * ops.erf(ops.softplus(x)),
        lambda x: x * torch.erf(F.softplus(x)),
        lambda x: x * math.erf(math.log1p(math.exp(x))),
        _compute_serf_vjp,
    ),
}


def build_formula_suite() -> Suite:
    size = format_shape(MEDIUM)
    cases = [Case(name, f"{size}, with vjp, eager", partial(_compare_with_eager, name)) for name in FORMULAS]
    compiled = [Case(name, f"{size}, with vjp, compilers", partial(_compare_with_compilers, name)) for name in FORMULAS]
    compiled += [
        Case("gelu", f"{size}, bias, compilers", _compare_bias_gelu),
        Case("swiglu", f"{size}, compilers", _compare_swiglu),
    ]
    summaries: dict[str, Callable[[Case], bool]] = {
        "Against eager PyTorch": lambda case: case.matches(["eager"]),
        "Against compilers": lambda case: case.matches(["compilers"]),
    }
    cases += [replace(case, slow=True) for case in compiled]
    return Suite("float32 user-written and fused formulas", cases, summaries)


def _compare_with_eager(name: str) -> Comparison:
    formula = FORMULAS[name]
    x, grad = sample_normal(MEDIUM), sample_normal(MEDIUM, seed=1)
    start = time.perf_counter()
    function = nl.activation(formula.ours)

    def run_nonlin() -> tuple[np.ndarray, np.ndarray]:
        return function(x), function.vjp(x, grad)

    run_nonlin()
    note = f"compiled in {format_time(time.perf_counter() - start)}"
    return Comparison(run_nonlin, {"PyTorch": peers.build_autograd_call(formula.torch, x, grad=grad)}, note=note)


def _compare_with_compilers(name: str) -> Comparison:
    formula = FORMULAS[name]
    x, grad = sample_normal(MEDIUM), sample_normal(MEDIUM, seed=1)
    value, vjp = _compile_ufunc(formula.value), _compile_ufunc(formula.vjp)
    peer_calls = {
        "torch.compile": peers.build_autograd_call(torch.compile(formula.torch, dynamic=False), x, grad=grad),
        "Numba": lambda: (value(x), vjp(x, grad)),
    }
    return Comparison(_compare_with_eager(name).ours, peer_calls)


def _compare_bias_gelu() -> Comparison:
    scalar = _compile_ufunc(lambda x, bias: HALF * (x + bias) * (ONE + math.erf((x + bias) * SQRT_HALF)))
    return _add_compilers(comparisons.compare_with_bias("gelu", MEDIUM), "gelu(x + u)", scalar)


def _compare_swiglu() -> Comparison:
    scalar = _compile_ufunc(lambda gate, up: gate / (ONE + math.exp(-gate)) * up)
    return _add_compilers(comparisons.compare_forward("swiglu", MEDIUM), "swiglu", scalar)


def _add_compilers(comparison: Comparison, name: str, ufunc: Function) -> Comparison:
    tensors = comparison.peers["PyTorch"].args
    compilers = {
        "torch.compile": partial(torch.compile(EXPRESSIONS[name].torch, dynamic=False), *tensors),
        "Numba": partial(ufunc, *(tensor.numpy() for tensor in tensors)),
    }
    return replace(comparison, peers={**comparison.peers, **compilers})


def _compile_ufunc(scalar: Function) -> Function:
    signature = numba.float32(*[numba.float32] * scalar.__code__.co_argcount)
    return numba.vectorize([signature], target="parallel", fastmath=True)(scalar)
