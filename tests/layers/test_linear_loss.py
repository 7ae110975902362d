"""`linear_cross_entropy` on each array library, against PyTorch's float64 cross-entropy of the materialized logits."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from torch.testing import assert_close

import nonlin as nl
from nonlin.layers import head as head_module
from tests.support import sample_normal

HIDDEN = sample_normal(3, 7, 5)
HEAD = sample_normal(11, 5, seed=1)
BIAS = sample_normal(11, seed=2)
WEIGHT = abs(sample_normal(11, seed=3))
TARGET = np.where(sample_normal(3, 7, seed=4) > -1, np.arange(21).reshape(3, 7) % 11, -100)
MASK = (sample_normal(3, 7, 11, seed=5) > -1) | (TARGET[..., None] == np.arange(11))
OPTIONS = {
    "plain": {},
    "sum": {"reduction": "sum", "label_smoothing": 0.1},
    "none": {"reduction": "none", "z_loss": 0.01},
    "weights": {"weight": WEIGHT, "softcap": 3.0},
    "mask": {"where": MASK},
}


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    for name, value in {"FEWEST_ROWS": 4, "FEWEST_ENTRIES": 0, "CLASSES_AT_ONCE": 4}.items():
        monkeypatch.setattr(head_module, name, value)


def make_leaves(*arrays):
    return [torch.tensor(array, requires_grad=True) for array in arrays]


def compute_reference_loss(
    hidden, head, bias, target=TARGET, softcap=None, z_loss=0, where=None, weight=None, **options
):
    logits = F.linear(hidden, head, bias).flatten(0, -2)
    target = torch.tensor(target).ravel()
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    logits = logits if where is None else logits.masked_fill(~torch.tensor(where).flatten(0, -2), -torch.inf)
    loss = F.cross_entropy(logits, target, weight if weight is None else torch.tensor(weight), **options)
    return (loss + z_loss * logits.logsumexp(-1) ** 2 * (target >= 0)).reshape(hidden.shape[:-1]) if z_loss else loss


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray], ids=["numpy", "torch", "jax"])
def test_loss_and_gradients_match_pytorch(name, convert):
    operands = make_leaves(HIDDEN, HEAD, BIAS)
    expected = compute_reference_loss(*operands, **OPTIONS[name])
    with jax.enable_x64():
        arguments = [*map(convert, (HIDDEN, HEAD, TARGET, BIAS))]
        loss_only = nl.linear_cross_entropy(*arguments, **OPTIONS[name])
        loss, gradients = nl.linear_cross_entropy.value_and_grad(*arguments, **OPTIONS[name])
    references = expected.detach(), expected.detach(), *torch.autograd.grad(expected.sum(), operands)
    for actual, reference in zip((loss_only, loss, *gradients), references, strict=True):
        assert_allclose(np.asarray(actual), reference.numpy(), rtol=1e-10, atol=1e-12, strict=True)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("compiled", [False, True])
def test_autograd_matches_pytorch_on_repeated_backward(name, compiled):
    def compute_loss(hidden, head, bias):
        return nl.linear_cross_entropy(hidden, head, target, bias, **options).sin().sum()

    torch.compiler.reset()
    target = torch.tensor(TARGET)
    options = {key: torch.tensor(value) if np.ndim(value) else value for key, value in OPTIONS[name].items()}
    operands = make_leaves(HIDDEN, HEAD, BIAS)
    if compiled:
        compute_loss = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    loss = compute_loss(*operands)
    expected = torch.autograd.grad(compute_reference_loss(*operands, **OPTIONS[name]).sin().sum(), operands)
    for retain_graph in (False,) if compiled else (True, False):
        assert_close(torch.autograd.grad(loss, operands, retain_graph=retain_graph), expected)


def test_higher_derivative_is_correct_or_raises():
    hidden, head = make_leaves(HIDDEN, HEAD)
    target = torch.tensor(TARGET)
    with pytest.raises(RuntimeError, match="only a first derivative"):
        torch.autograd.grad(nl.linear_cross_entropy(hidden, head, target), head, create_graph=True)
    expected = torch.func.hessian(lambda head: compute_reference_loss(hidden.detach(), head, None))(head.detach())
    assert_close(
        torch.func.hessian(lambda head: nl.linear_cross_entropy(hidden.detach(), head, target))(head.detach()), expected
    )
    with jax.enable_x64():
        assert_allclose(
            jax.jit(jax.hessian(lambda head: nl.linear_cross_entropy(HIDDEN, head, TARGET)))(HEAD), expected, atol=1e-12
        )


def test_ignored_rows_and_frozen_head_skip_matrix_products(monkeypatch):
    row_counts = []
    matmul = torch.matmul
    monkeypatch.setattr(torch, "matmul", lambda a, b, out: row_counts.append(len(a)) or matmul(a, b, out=out))
    monkeypatch.setattr(head_module, "_add_product", None)
    hidden = torch.tensor(np.where(TARGET[..., None] < 0, np.nan, HIDDEN), requires_grad=True)
    nl.linear_cross_entropy(hidden, torch.tensor(HEAD), torch.tensor(TARGET)).backward()
    assert sum(row_counts) == (TARGET >= 0).sum()
    assert not hidden.grad[TARGET < 0].any()


def test_half_precision_sums_in_float32():
    hidden, head = torch.ones(4000, 2).bfloat16(), torch.zeros(2, 2).bfloat16().requires_grad_()
    loss = nl.linear_cross_entropy(hidden, head, torch.zeros(4000).long(), reduction="sum")
    loss.backward()
    assert loss == torch.tensor(4000 * np.log(2)).bfloat16()
    assert head.grad.tolist() == [[-2000] * 2, [2000] * 2]
    with torch.autocast("cpu"):
        assert nl.linear_cross_entropy(hidden[:2].float(), head.float(), [0, 1]).dtype is torch.float32


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray], ids=["numpy", "torch", "jax"])
@pytest.mark.parametrize("row_count", [0, 3])
def test_mean_over_no_targets_is_zero(convert, row_count):
    loss, gradients = nl.linear_cross_entropy.value_and_grad(
        *map(convert, (HIDDEN[:row_count], HEAD, 0 * TARGET[:row_count] - 100))
    )
    assert loss == 0
    assert not any(np.asarray(gradient).any() for gradient in gradients)


def test_logits_are_never_materialized():
    hidden, head, target = sample_normal(2000, 4), sample_normal(1000, 4), np.arange(2000) // 2
    nl.linear_cross_entropy.value_and_grad(hidden, head, target)
    tracemalloc.start()
    nl.linear_cross_entropy.value_and_grad(hidden, head, target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 1000 * 8 / 20


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"head": HEAD.T}, ValueError, "classes, features"),
        ({"target": TARGET[0]}, ValueError, "target must have shape"),
        ({"target": TARGET + 0.0}, TypeError, "class indices"),
        ({"target": abs(TARGET)}, ValueError, "class index 100"),
        ({"bias": BIAS[1:]}, ValueError, "bias must have shape"),
        ({"smoothing": 0.1}, TypeError, "label_smoothing"),
        ({"softcap": -1}, ValueError, "softcap > 0"),
    ],
)
def test_invalid_arguments_raise(overrides, error, message):
    with pytest.raises(error, match=message):
        nl.linear_cross_entropy(**{"hidden": HIDDEN, "head": HEAD, "target": TARGET} | overrides)


def compute_relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize("mode", ["autocast", "float16 weights", "compiled"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_float16_gradients_are_rounded_after_loss_scaling(reduction, mode, monkeypatch):
    """Classes 4 and above have a probability of about 1e-8, which underflows float16 unless it is scaled first."""

    def compute_loss(hidden, head, bias):
        with torch.autocast("cpu", torch.float16, enabled=mode != "float16 weights"):
            return nl.linear_cross_entropy(hidden, head, target, bias, reduction=reduction)

    monkeypatch.setattr(head_module, "FEWEST_ROWS", 16)
    target = torch.arange(32) % 2
    arrays = 0.2 * sample_normal(32, 4), 0.1 * sample_normal(12, 4, seed=1), np.where(np.arange(12) < 4, 0.0, -17.0)
    dtype = torch.float16 if mode == "float16 weights" else torch.float32
    operands = [torch.tensor(array).half().to(dtype).requires_grad_() for array in arrays]
    references = [x.detach().double().requires_grad_() for x in operands]
    if mode == "compiled":
        torch.compiler.reset()
        compute_loss = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    loss_scale = 2.0**15 if reduction == "mean" else 2.0**12
    (compute_loss(*operands).float().sum() * loss_scale).backward()
    (F.cross_entropy(F.linear(*references), target, reduction=reduction).sum() * loss_scale).backward()
    for actual, expected in zip(operands, references, strict=True):
        assert compute_relative_error(actual.grad, expected.grad) < 2e-3
        assert compute_relative_error(actual.grad[4:], expected.grad[4:]) < 1e-2


@pytest.mark.parametrize(("loss_scale", "is_finite"), [(2.0**-6, True), (2.0**17, False)])
def test_float16_summed_gradient_overflows_only_after_loss_scaling(loss_scale, is_finite):
    hidden, head = torch.full((4, 1), 60000.0), torch.zeros(2, 1, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        loss = nl.linear_cross_entropy(hidden, head, torch.zeros(4).long(), reduction="sum")
    (loss * loss_scale).backward()
    magnitude = 4 * 60000 * 0.5 * loss_scale if is_finite else np.inf
    assert head.grad.tolist() == [[-magnitude], [magnitude]]


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray], ids=["numpy", "torch", "jax"])
def test_float16_value_and_grad_keeps_small_probabilities(convert):
    hidden, head, bias = np.full((4, 1), 4096, "f2"), np.zeros((2, 1), "f2"), np.array([0, -17], "f2")
    _, gradients = nl.linear_cross_entropy.value_and_grad(*map(convert, (hidden, head, np.zeros(4, int), bias)))
    assert_allclose(np.asarray(gradients[1])[1], 4096 / (1 + np.exp(17)), rtol=2e-3)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray], ids=["numpy", "torch", "jax"])
@pytest.mark.parametrize("weight_scale", [2.0**-126, 2.0**127])
def test_weighted_mean_is_independent_of_weight_scale(convert, weight_scale):
    if convert is not jnp.asarray and weight_scale < 1:  # XLA flushes subnormal numbers
        weight_scale = 2.0**-140
    weight = np.full(11, weight_scale, "f4")
    loss = nl.linear_cross_entropy(*map(convert, (HIDDEN.astype("f4"), HEAD.astype("f4"), TARGET)), weight=weight)
    assert_allclose(float(loss), compute_reference_loss(torch.tensor(HIDDEN), torch.tensor(HEAD), None), rtol=1e-5)


def test_rescaled_weights_preserve_z_loss():
    operands = torch.tensor(HIDDEN), torch.tensor(HEAD)
    loss = nl.linear_cross_entropy(*operands, TARGET, weight=np.full(11, 2.0**-40), z_loss=2.0**-42)
    expected = compute_reference_loss(*operands, None, z_loss=0.25, reduction="none").sum() / (TARGET >= 0).sum()
    assert_close(loss, expected)


def test_jax_does_not_wrap_ignore_index_to_a_narrow_target_dtype():
    hidden = sample_normal(2, 3)
    head = sample_normal(200, 3, seed=1)
    target = np.array([156, 7], np.uint8)  # -100 wraps to 156
    expected = compute_reference_loss(torch.tensor(hidden), torch.tensor(head), None, target.astype(int))
    assert_allclose(nl.linear_cross_entropy(*map(jnp.asarray, (hidden, head, target))), expected, rtol=1e-5)


def test_jax_head_gradient_excludes_nan_in_ignored_rows():
    hidden, head = make_leaves(HIDDEN, HEAD)
    (expected,) = torch.autograd.grad(compute_reference_loss(hidden, head, None), head)
    padded = jnp.asarray(np.where(TARGET[..., None] < 0, np.nan, HIDDEN))
    assert_allclose(nl.linear_cross_entropy.value_and_grad(padded, HEAD, TARGET)[1][1], expected, atol=1e-5)


@pytest.mark.parametrize("class_index", [-1, 11])
def test_eager_jax_rejects_out_of_range_class_index(class_index):
    with pytest.raises(ValueError, match=f"class index {class_index} in target is out of range"):
        nl.linear_cross_entropy(jnp.asarray(HIDDEN), HEAD, np.where(TARGET == 3, class_index, TARGET))


def test_masked_targets_are_ignored():
    target = np.ma.masked_array(np.maximum(TARGET, 0).astype(np.uint8), TARGET < 0)
    assert_allclose(
        nl.linear_cross_entropy(HIDDEN, HEAD, target), compute_reference_loss(*map(torch.tensor, (HIDDEN, HEAD)), None)
    )


def test_masks_and_labels_are_not_discarded():
    with pytest.raises(TypeError, match="hidden has masked elements"):
        nl.linear_cross_entropy(np.ma.masked_less(HIDDEN, 0), HEAD, TARGET)
    with pytest.raises(TypeError, match="does not align the labels"):
        nl.linear_cross_entropy(pd.DataFrame(HIDDEN[0]), HEAD, pd.Series(TARGET[0])[::-1])


def test_tensors_accept_numpy_scalar_options():
    operands = torch.tensor(HIDDEN), torch.tensor(HEAD)
    loss = nl.linear_cross_entropy(*operands, TARGET, label_smoothing=np.float32(0.25), ignore_index=np.int64(-100))
    assert_close(loss, compute_reference_loss(*operands, None, label_smoothing=0.25))


def test_function_is_pickled_by_reference():
    assert pickle.loads(pickle.dumps(nl.linear_cross_entropy)) is nl.linear_cross_entropy
