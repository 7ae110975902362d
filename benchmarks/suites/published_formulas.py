"""Formulas typed as their papers print them, with learned parameters, through autograd."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import nonlin as nl
from benchmarks import peers
from benchmarks.cases import MEDIUM, Case, Comparison, Suite, format_shape, sample_normal
from benchmarks.peer_expressions import Function
from nonlin import ops

PADE_NUMERATOR, PADE_DENOMINATOR = (0.03, 0.618, 2.32, 3.05, 1.52, 0.254), (1.14, 4.39, 0.871, 0.347)


@nl.activation
def softpick(x, eps=1e-8):
    d = ops.exp(x - ops.max(x)) - ops.exp(-ops.max(x))
    return nl.relu(d) / (ops.sum(abs(d)) + eps)


@nl.activation
def poly_norm(x, weights=(1 / 3, 1 / 3, 1 / 3), shift=0.0):
    terms = (w * x**k * ops.rsqrt(ops.mean(x ** (2 * k)) + 1e-6) for k, w in enumerate(weights, 1))
    return sum(terms) + shift


@nl.activation
def pade(x, a=PADE_NUMERATOR, b=PADE_DENOMINATOR):
    return sum(c * x**k for k, c in enumerate(a)) / (1 + abs(sum(c * x**k for k, c in enumerate(b, 1))))


@nl.activation
def quantize(x, step=0.25):
    z = ops.clip(x / step, -8, 7)
    return (z + ops.stop_gradient(ops.round(z) - z)) * step


def _compute_torch_softpick(x: torch.Tensor) -> torch.Tensor:
    maximum = x.amax(-1, keepdim=True)
    d = torch.exp(x - maximum) - torch.exp(-maximum)
    return d.relu() / (d.abs().sum(-1, keepdim=True) + 1e-8)


def _compute_torch_poly_norm(x: torch.Tensor, weights: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    powers = (x**k for k in (1, 2, 3))
    return sum(w * p * torch.rsqrt((p * p).mean(-1, True) + 1e-6) for w, p in zip(weights, powers, strict=True)) + shift


def _compute_torch_pade(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    numerator = a[0] + x * (a[1] + x * (a[2] + x * (a[3] + x * (a[4] + x * a[5]))))
    return numerator / (1 + (x * (b[0] + x * (b[1] + x * (b[2] + x * b[3])))).abs())


def _quantize_with_torch(x: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    z = (x / step).clamp(-8, 7)
    return (z + (z.round() - z).detach()) * step


class PublishedFormula(NamedTuple):
    ours: nl.Activation
    torch: Function
    learned: tuple[str, ...] = ()

    @property
    def initial_parameters(self) -> list[np.ndarray]:
        return [np.array(self.ours.parameters[name], np.float32) for name in self.learned]


FORMULAS = {
    "softpick": PublishedFormula(softpick, _compute_torch_softpick),
    "poly_norm": PublishedFormula(poly_norm, _compute_torch_poly_norm, ("weights", "shift")),
    "pade": PublishedFormula(pade, _compute_torch_pade, ("a", "b")),
    "quantize": PublishedFormula(quantize, _quantize_with_torch, ("step",)),
}


def build_published_formula_suite() -> Suite:
    cases = [
        Case(name, f"{format_shape(MEDIUM)}, {peer}", partial(_compare_formula, formula, peer), slow=peer == "compiled")
        for peer in ("eager", "compiled")
        for name, formula in FORMULAS.items()
    ]
    summaries: dict[str, Callable[[Case], bool]] = {
        "Against eager PyTorch": lambda case: case.matches(["eager"]),
        "Against torch.compile": lambda case: case.matches(["compiled"]),
    }
    return Suite("float32 formulas from papers, forward plus backward through autograd", cases, summaries)


def _compare_formula(formula: PublishedFormula, peer: str) -> Comparison:
    def build_step(function: Function) -> Callable:
        return peers.build_autograd_call(
            function, sample_normal(MEDIUM), *formula.initial_parameters, grad=sample_normal(MEDIUM, seed=1)
        )

    if peer == "eager":
        return Comparison(build_step(formula.ours), {"PyTorch": build_step(formula.torch)})
    return Comparison(
        build_step(formula.ours), {"torch.compile": build_step(torch.compile(formula.torch, dynamic=False))}
    )
