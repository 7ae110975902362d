"""A language model's row-wise functions: norms with a weight, and logit filters for sampling."""

from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F
import transformers

import nonlin as nl
from benchmarks import peers
from benchmarks.cases import Case, Comparison, Shape, Suite, format_shape, sample_normal
from benchmarks.peer_expressions import Function

NORMS: dict[str, tuple[Function, Function]] = {
    "rms_norm": (lambda x, w: nl.rms_norm(x, weight=w), lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
    "layer_norm": (lambda x, w, b: nl.layer_norm(x, weight=w, bias=b), lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
}
NORM_SHAPES = ((128, 768), (1024, 576), (1024, 1024), (16384, 64), (2048, 4096))
WARPERS = {
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
FILTERS = ({"top_k": 50}, {"top_p": 0.9}, {"min_p": 0.05}, {"top_k": 50, "top_p": 0.9, "min_p": 0.05})
VOCABULARIES = ((1, 50257), (1, 151936), (8, 128256))


def build_norm_suite() -> Suite:
    cases = [
        Case(name, f"{format_shape(shape)}, {np.dtype(dtype)}", partial(_compare_norm, name, shape, dtype), slow=True)
        for name in NORMS
        for dtype, shapes in ((np.float32, NORM_SHAPES), (ml_dtypes.bfloat16, NORM_SHAPES[2::2]))
        for shape in shapes
    ]
    return Suite("norms with a weight, forward plus backward through autograd", cases)


def build_filter_suite() -> Suite:
    cases = [
        Case("softmax", f"{format_shape(shape)}, {' '.join(filters)}", partial(_compare_filters, shape, filters))
        for filters in FILTERS
        for shape in VOCABULARIES
    ]
    return Suite("float32 softmax with filters, against Hugging Face's warpers followed by softmax", cases)


def _compare_norm(name: str, shape: Shape, dtype: Any) -> Comparison:
    arrays = [sample_normal(shape, dtype), sample_normal(shape[-1:], dtype, seed=2)]
    if name == "layer_norm":
        arrays.append(sample_normal(shape[-1:], dtype, seed=3))
    ours, theirs = NORMS[name]
    grad = sample_normal(shape, dtype, seed=1)
    torch.compiler.reset()  # avoids the recompilation limit
    peer_calls = {"PyTorch": theirs, "torch.compile": torch.compile(theirs, dynamic=False)}
    return Comparison(
        peers.build_autograd_call(ours, *arrays, grad=grad),
        {peer: peers.build_autograd_call(function, *arrays, grad=grad) for peer, function in peer_calls.items()},
        tolerance=0 if dtype is np.float32 else 0.1,  # PyTorch's bfloat16 gradient in a weight is 6% from float64's
    )


def _compare_filters(shape: Shape, filters: dict[str, float]) -> Comparison:
    logits = peers.as_tensor(1.5 * sample_normal(shape))
    warp = transformers.LogitsProcessorList(WARPERS[name](value) for name, value in filters.items())
    return Comparison(partial(nl.softmax, logits, **filters), {"Hugging Face": lambda: warp(None, logits).softmax(-1)})
