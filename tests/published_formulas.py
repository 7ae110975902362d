"""Activations as their papers write them. Each takes `lib`, which is `nonlin.ops` or an equivalent for PyTorch."""

from functools import partial
from inspect import signature
from types import SimpleNamespace

import torch

import nonlin as nl
from nonlin import ops


def softpick(lib, x, eps=1e-8):
    d = lib.exp(x - lib.max(x)) - lib.exp(-lib.max(x))
    return lib.where(d > 0, d, 0) / (lib.sum(abs(d)) + eps)


def poly_norm(lib, x, weights=(0.5, 0.25, 0.25), shift=0.0):
    return sum(w * x**k * lib.rsqrt(lib.mean(x ** (2 * k)) + 1e-6) for k, w in enumerate(weights, 1)) + shift


def pade(lib, x, a=(0.03, 0.6, 2.3, 3.0, 1.5, 0.25), b=(1.1, 4.4, 0.9, 0.35)):
    return sum(c * x**k for k, c in enumerate(a)) / (1 + abs(sum(c * x**k for k, c in enumerate(b, 1))))


def quantize(lib, x, step=0.25):
    z = lib.clip(x / step, -8, 7)
    return (z + lib.stop_gradient(lib.round(z) - z)) * step


def taylor_softmax(lib, x, c=(1.0, 1.0, 0.5)):
    polynomial = c[0] + x * (c[1] + x * c[2])
    return polynomial / lib.sum(polynomial)


def min_max(lib, x, gain=1.5):
    return gain * (x - lib.min(x)) / (lib.max(x) - lib.min(x))


def soft_mean(lib, x, beta=2.0):
    """Return one value per row, through a call of a row-wise activation."""
    return lib.sum(x * lib.softmax(beta * x))


def squashed_gate(lib, gate, up, limit=1.5):
    return lib.atan(lib.sinh(gate)) * lib.clip(up, -limit, limit) / lib.cosh(gate - lib.floor(gate))


_TORCH_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
TORCH_OPS = SimpleNamespace(**vars(torch))
vars(TORCH_OPS).update({name: partial(reduce, dim=-1, keepdim=True) for name, reduce in _TORCH_REDUCTIONS.items()})
vars(TORCH_OPS).update(stop_gradient=torch.detach, softmax=partial(torch.softmax, dim=-1))
_NONLIN_OPS = SimpleNamespace(**vars(ops), softmax=nl.softmax)


def _build_activation(name, function):
    formula = partial(function, _NONLIN_OPS)
    formula.__name__ = name
    formula.__signature__ = signature(formula)
    return nl.activation(formula)


# The keys must match those in stored/format_2.pickle.
PUBLISHED_FORMULAS = {
    "softpick": softpick,
    "poly_norm": poly_norm,
    "pade": pade,
    "quantise": quantize,
    "taylor_softmax": taylor_softmax,
    "min_max": min_max,
    "soft_mean": soft_mean,
    "squashed_gate": squashed_gate,
}
PUBLISHED_ACTIVATIONS = {name: _build_activation(name, function) for name, function in PUBLISHED_FORMULAS.items()}
