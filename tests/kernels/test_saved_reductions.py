"""On long rows, the backward pass reuses the row reductions that the forward pass saved."""

import gc
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nonlin as nl

ROWS = 220
CLASSES = 300
TARGET = (torch.arange(ROWS) * 7 % CLASSES).index_fill(0, torch.tensor([3, 9]), -100)


def compute_gradients(function, *operands, order=1):
    operands = [x.detach().requires_grad_() for x in operands]
    results = [function(*operands)]
    for current_order in range(1, order + 1):
        y = results[0]
        cotangent = torch.arange(y.numel(), dtype=y.dtype).cos().reshape(y.shape)
        results = torch.autograd.grad(y, operands, cotangent, create_graph=current_order < order)
    return results


@settings(max_examples=16)
@given(
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from([0.0, 0.1]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([1, 2]),
)
def test_cross_entropy_derivatives_match_torch(reduction, smoothing, is_weighted, is_transposed, order):
    logits = 5 * torch.randn(ROWS, CLASSES, dtype=torch.float64)
    logits = logits.T.contiguous().T if is_transposed else logits
    weight = torch.rand(CLASSES, dtype=torch.float64) if is_weighted else None
    options = {"reduction": reduction, "label_smoothing": smoothing, "weight": weight}
    actual = compute_gradients(lambda x: nl.cross_entropy(x, TARGET, **options), logits, order=order)
    expected = compute_gradients(lambda x: F.cross_entropy(x, TARGET, **options), logits, order=order)
    assert_close(actual, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("shape", [(ROWS, CLASSES), (1, 300_001)])
def test_parameter_gradient_matches_torch_with_and_without_checkpointing(shape):
    x = torch.randn(shape, dtype=torch.float64)
    temperature = 0.5 + torch.rand(shape[0], 1, dtype=torch.float64)
    expected = compute_gradients(lambda x, temperature: (x / temperature).logsumexp(-1), x, temperature)

    def compute_logsumexp(x, temperature):
        return nl.logsumexp(x, temperature=temperature)

    assert_close(compute_gradients(compute_logsumexp, x, temperature), expected)
    checkpointed = partial(checkpoint, compute_logsumexp, use_reentrant=False)
    assert_close(compute_gradients(checkpointed, x, temperature), expected)


def test_nonfinite_rows_have_same_gradient_in_repeated_backward():
    logits = torch.zeros(ROWS, CLASSES)
    logits[0] = -torch.inf
    logits[1, :2] = torch.inf
    logits[2, 0] = 60
    expected = torch.full_like(logits, 1 / CLASSES)
    expected[:3] = 0
    expected[1, :2] = 0.5
    expected[2] = logits[2].double().softmax(0)
    total = nl.logsumexp(logits.requires_grad_()).sum()
    for _ in range(2):
        assert_close(torch.autograd.grad(total, logits, retain_graph=True)[0], expected, rtol=1e-5, atol=0)


def test_batched_cotangents_give_batched_gradients():
    x = torch.randn(ROWS, CLASSES, requires_grad=True)
    cotangents = torch.randn(2, ROWS)
    (gradients,) = torch.autograd.grad(nl.logsumexp(x), x, cotangents, is_grads_batched=True)
    assert_close(gradients, cotangents[..., None] * x.softmax(-1))


def compute_expected_gradient(logits):
    return compute_gradients(lambda x: F.cross_entropy(x, TARGET, reduction="sum"), logits.double())[0].float()


@pytest.mark.parametrize("replacement", ["default_hooks", "hooks_after_forward", "data_assignment"])
def test_gradient_matches_the_logits_that_backward_unpacks(replacement):
    logits = (30 * torch.randn(ROWS, CLASSES)).requires_grad_()
    rounded = logits.detach().bfloat16().float()
    hooks = (
        lambda x: x.detach().bfloat16() if x.is_floating_point() else x,
        lambda x: x.float() if x.is_floating_point() else x,
    )
    with torch.autograd.graph.saved_tensors_hooks(*hooks) if replacement == "default_hooks" else nullcontext():
        loss = nl.cross_entropy(logits, TARGET, reduction="sum")
    if replacement == "hooks_after_forward":
        loss.grad_fn._raw_saved_tensors[0].register_hooks(*hooks)
    elif replacement == "data_assignment":
        logits.data = rounded
    assert_close(torch.autograd.grad(loss, logits)[0], compute_expected_gradient(rounded))


def test_gradient_matches_the_logits_that_a_checkpoint_recomputes():
    x = torch.randn(ROWS, CLASSES, requires_grad=True)
    scales = iter([1, 5])
    checkpoint(lambda x: nl.logsumexp(x + x.detach() * next(scales)).sum(), x, use_reentrant=False).backward()
    assert_close(x.grad, (6 * x.detach()).softmax(-1))


def test_backward_uses_saved_reductions_without_hooks():
    loss = nl.cross_entropy(torch.randn(ROWS, CLASSES, requires_grad=True) * 2, TARGET)
    gc.collect()
    _, _, reductions = loss.grad_fn.call
    assert reductions.is_valid_for(loss.grad_fn.saved_tensors)
