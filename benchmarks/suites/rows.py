"""The softmax family, cross-entropy and swiglu, on the shapes that models give them."""

from functools import partial

import jax
import numpy as np
import torch

import nonlin as nl
from benchmarks import comparisons, peers
from benchmarks.cases import Case, Comparison, Shape, Suite, format_shape, sample_normal
from benchmarks.peer_expressions import EXPRESSIONS

SCORES = (4, 12, 256, 256)
SHAPES = {
    "short rows": ((100_000, 10), -1),
    "vocabulary": ((4, 150_000), -1),
    "attention": (SCORES, -1),
    "images, axis 1": ((8, 21, 128, 128), 1),
    "axis 0": ((1024, 1024), 0),
}
LOGITS = (100_000, 10), (1024, 1000), (64, 50_000)
HIDDEN = (512, 4096)


def build_rowwise_suite() -> Suite:
    cases = []
    for name in ("softmax", "log_softmax", "logsumexp"):
        cases += _list_cases(name, SHAPES)
        cases.append(Case(name, f"{format_shape(SCORES)}, causal mask", partial(_compare_with_causal_mask, name)))
    cases += [
        Case("cross_entropy", f"{format_shape(s)}, with gradient", partial(_compare_cross_entropy, s)) for s in LOGITS
    ]
    cases.append(Case("swiglu", format_shape(HIDDEN), partial(comparisons.compare_forward, "swiglu", HIDDEN)))
    cases.append(Case("swiglu", f"{format_shape(HIDDEN)}, with vjp", _compare_swiglu_and_vjp))
    return Suite("float32 row-wise functions, cross-entropy and swiglu", cases)


def build_sparse_suite() -> Suite:
    shapes = {label: SHAPES[label] for label in ("short rows", "vocabulary", "attention", "axis 0")}
    cases = _list_cases("sparsemax", shapes) + _list_cases("entmax15", shapes)
    return Suite("float32 sparse maps, against the entmax package on PyTorch", cases)


def _list_cases(name: str, shapes: dict[str, tuple[Shape, int]]) -> list[Case]:
    return [
        Case(
            name,
            f"{format_shape(shape)}, {label}",
            partial(comparisons.compare_forward, name, shape, axis=axis),
            slow=len(shape) > 2,
        )
        for label, (shape, axis) in shapes.items()
    ]


def _compare_with_causal_mask(name: str) -> Comparison:
    """The peers get an additive mask, as attention layers store it. JAX is also timed with its `where` argument."""
    x = sample_normal(SCORES)
    mask = np.tri(SCORES[-1], dtype=bool)
    peer_calls = peers.build_forward_calls(f"{name}(x + u)", x, np.where(mask, 0, -np.inf).astype(x.dtype), axis=-1)
    peer_calls["JAX, where="] = peers.build_jit_call(lambda x, mask: EXPRESSIONS[name].jax(x, -1, where=mask), x, mask)
    return Comparison(partial(nl.get(name), x, where=mask), peer_calls)


def _compare_cross_entropy(shape: Shape) -> Comparison:
    logits, target = comparisons.make_operands("cross_entropy", shape)
    expressions = EXPRESSIONS["cross_entropy"]
    target_tensor = peers.as_tensor(target)
    peer_calls = {
        "PyTorch": peers.build_autograd_call(lambda x: expressions.torch(x, target_tensor), logits),
        "PyTorch, by hand": partial(_compute_manual_cross_entropy, peers.as_tensor(logits), target_tensor[:, None]),
        "JAX": peers.build_jit_call(jax.value_and_grad(expressions.jax), logits, target),
    }
    return Comparison(partial(nl.cross_entropy.value_and_grad, logits, target), peer_calls)


def _compute_manual_cross_entropy(logits: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    probabilities = logits.softmax(-1)
    target_probabilities = probabilities.gather(1, target)
    return -target_probabilities.log().mean(), probabilities.scatter_(1, target, target_probabilities - 1).mul_(
        1 / len(logits)
    )


def _compare_swiglu_and_vjp() -> Comparison:
    gate, up, grad = (sample_normal(HIDDEN, seed=seed) for seed in range(3))
    peer_calls = comparisons.build_gradient_calls("swiglu", gate, up, grad=grad)
    return Comparison(lambda: (nl.swiglu(gate, up), nl.swiglu.vjp(gate, up, grad)), peer_calls)
