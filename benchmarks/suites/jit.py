"""Inside torch.compile and jax.jit, against the framework's own function: alone, and in whole models."""

import copy
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

import nonlin as nl
import nonlin.torch as nlt
from benchmarks import comparisons, peers
from benchmarks.cases import CORE_FUNCTIONS, MEDIUM, SMALL, Case, Comparison, Shape, Suite, format_shape, sample_normal
from benchmarks.peer_expressions import EXPRESSIONS, Function
from benchmarks.timing import Effort

FUNCTIONS = (*CORE_FUNCTIONS, "log_softmax", "swiglu", "cross_entropy")
SHAPES = (SMALL, MEDIUM, (2000, 3072))
LONG_ROUNDS = Effort(rounds=7, sample_seconds=0.1)
WIDTH = 256
HEAD_COUNT = 4
TOKEN_SHAPE = (8, 128)
ACTIVATION_MODULES = {"relu": nn.ReLU, "gelu": nn.GELU}


def build_torch_compile_suite() -> Suite:
    return Suite(
        "float32 forward plus backward, both sides under torch.compile", _list_cases(_compare_compiled), max_ratio=4
    )


def build_jax_jit_suite() -> Suite:
    return Suite("float32 forward plus backward, both sides under jax.jit", _list_cases(_compare_jitted))


def build_model_suite() -> Suite:
    builders = {"MLP, compiled": _compare_torch_mlp, "transformer, compiled": _compare_torch_transformer}
    builders |= {"MLP, jitted": _compare_jax_mlp, "transformer, jitted": _compare_jax_transformer}
    cases = [
        Case(name, detail, partial(build, name), slow=True)
        for detail, build in builders.items()
        for name in ("relu", "gelu")
    ]
    return Suite(
        "a training step with nonlin's activation, softmax and loss, against the same with the framework's", cases
    )


def _list_cases(compare: Any) -> list[Case]:
    return [Case(f, format_shape(shape), partial(compare, f, shape), slow=True) for f in FUNCTIONS for shape in SHAPES]


def _compare_compiled(name: str, shape: Shape) -> Comparison:
    functions, arrays, grad = comparisons.prepare_training_step(name, shape, "torch")
    torch.compiler.reset()  # avoids the recompilation limit
    functions[0] = lambda *inputs, ours=functions[0]: ours(*inputs)  # a plain function, as PyTorch's is
    ours, theirs = (
        peers.build_autograd_call(torch.compile(f, dynamic=False, fullgraph=True), *arrays, grad=grad)
        for f in functions
    )
    return Comparison(ours, {"torch.compile": theirs})


def _compare_jitted(name: str, shape: Shape) -> Comparison:
    functions, arrays, grad = comparisons.prepare_training_step(name, shape, "jax")
    ours, theirs = (peers.build_jax_vjp_call(f, *arrays, grad=grad) for f in functions)
    return Comparison(ours, {"jax.nn": theirs})


class _Block(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.softmax = nn.Softmax(-1)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), activation, nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        causal_mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        weights = self.softmax((q @ k.mT / q.shape[-1] ** 0.5).masked_fill(causal_mask, -torch.inf))
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def _compare_torch_mlp(name: str) -> Comparison:
    layers = (layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), ACTIVATION_MODULES[name]()))
    return _compare_torch_steps(nn.Sequential(*layers))


def _compare_torch_transformer(name: str) -> Comparison:
    return _compare_torch_steps(nn.Sequential(*(_Block(ACTIVATION_MODULES[name]()) for _ in range(2))))


def _compare_torch_steps(model: nn.Module) -> Comparison:
    x = peers.as_tensor(sample_normal((*TOKEN_SHAPE, WIDTH)))
    target = torch.arange(np.prod(TOKEN_SHAPE)) % WIDTH
    patched = copy.deepcopy(model)
    nlt.patch(patched)
    torch.compiler.reset()

    def build_step(model: nn.Module, loss: Function) -> Function:
        forward = torch.compile(lambda: loss(model(x).flatten(0, 1), target), dynamic=False, fullgraph=True)
        return lambda: torch.autograd.grad(forward(), list(model.parameters()))[:1]

    return Comparison(
        build_step(patched, nl.cross_entropy),
        {"torch.compile": build_step(model, nn.functional.cross_entropy)},
        effort=LONG_ROUNDS,
    )


def _compare_jax_mlp(name: str) -> Comparison:
    def forward(x: Any, weights: Any, act: Function, softmax: Function) -> Any:
        for weight, bias in zip(weights[::2], weights[1::2], strict=True):
            x = act(x @ weight + bias)
        return x

    return _compare_jax_steps(name, forward, [(WIDTH, WIDTH), (WIDTH,)] * 4)


def _compare_jax_transformer(name: str) -> Comparison:
    def forward(x: Any, weights: Any, act: Function, softmax: Function) -> Any:
        for qkv, out, up, bias, down in (weights[:5], weights[5:]):
            q, k, v = (jax.nn.standardize(x) @ qkv).reshape(*TOKEN_SHAPE, 3, HEAD_COUNT, -1).transpose(2, 0, 3, 1, 4)
            scores = jnp.where(jnp.tri(TOKEN_SHAPE[1], dtype=bool), q @ k.mT / q.shape[-1] ** 0.5, -jnp.inf)
            x = x + (softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ out
            x = x + act(jax.nn.standardize(x) @ up + bias) @ down
        return x

    shapes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH,), (4 * WIDTH, WIDTH)]
    return _compare_jax_steps(name, forward, shapes * 2)


def _compare_jax_steps(name: str, forward: Function, shapes: list[Shape]) -> Comparison:
    weights = [sample_normal(shape, seed=1) / 40 for shape in shapes]
    target = jnp.arange(np.prod(TOKEN_SHAPE)) % WIDTH

    def build_step(act: Function, softmax: Function, loss: Function) -> Function:
        def compute_loss(x: Any, *weights: Any) -> Any:
            return loss(forward(x, weights, act, softmax).reshape(-1, WIDTH), target)

        return peers.build_jit_call(
            jax.grad(compute_loss, tuple(range(1, len(shapes) + 1))), sample_normal((*TOKEN_SHAPE, WIDTH)), *weights
        )

    theirs = build_step(EXPRESSIONS[name].jax, jax.nn.softmax, EXPRESSIONS["cross_entropy"].jax)
    return Comparison(
        build_step(nl.get(name), nl.softmax, nl.cross_entropy), {"jax.nn": theirs}, effort=LONG_ROUNDS, tolerance=0.02
    )
