import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from tests.support import import_optional, sample_normal, seeds, skip_unless_installed

torch, F = import_optional("torch"), import_optional("torch.nn.functional")
reductions = st.sampled_from(["mean", "sum", "none"])


def assert_agrees(loss, x, target, options, compute_expected):
    logits = torch.tensor(x, requires_grad=True)
    expected = compute_expected(logits)
    expected.sum().backward()
    for _ in range(3):  # the third call hits the dispatch cache
        value, gradient = loss.value_and_grad(x, target, **options)
        assert_allclose(value, expected.detach().numpy(), rtol=1e-12, atol=1e-14, strict=True)
        assert_allclose(gradient, logits.grad.numpy(), rtol=1e-11, atol=1e-14, strict=True)
        assert_allclose(loss(x, target, **options), value, rtol=1e-14)


def to_tensor(array):
    return None if array is None else torch.tensor(array)


@skip_unless_installed(torch)
@settings(max_examples=80)
@given(st.sampled_from([(5, 3), (40, 10), (3, 70), (2, 4, 9)]), seeds, st.booleans(), st.booleans(), reductions)
def test_cross_entropy_agrees_with_pytorch(shape, seed, has_soft_targets, weighted, reduction):
    rng = np.random.default_rng(seed)
    x, smoothing = sample_normal(*shape, seed=rng), [0, 0.2, 1][seed % 3]
    target = rng.random(shape) if has_soft_targets else rng.integers(shape[1], size=(shape[0], *shape[2:]))
    if not has_soft_targets:
        target[0] = -100
    options = {"label_smoothing": smoothing, "reduction": reduction}
    weight = rng.random(shape[1]) + 0.1 if weighted else None
    nonlin_options = options | {"axis": 1, "weight": weight}
    assert_agrees(
        nl.cross_entropy,
        x,
        target,
        nonlin_options,
        lambda logits: F.cross_entropy(logits, to_tensor(target), to_tensor(weight), **options),
    )


@skip_unless_installed(torch)
def test_mask_softcap_and_z_loss():
    x, target, mask = sample_normal(6, 5), np.array([0, 1, 3, -100, 4, 0]), np.arange(5) != 2

    def compute_expected(logits):
        capped, index = 3 * torch.tanh(logits[:, mask] / 3), to_tensor(np.where(target > 2, target - 1, target))
        return (
            F.cross_entropy(capped, index, label_smoothing=0.1) + 0.01 * (capped.logsumexp(1)[index >= 0] ** 2).mean()
        )

    options = {"where": mask, "softcap": 3, "z_loss": 0.01, "label_smoothing": 0.1}
    assert_agrees(nl.cross_entropy, np.where(mask, x, np.nan), target, options, compute_expected)


def test_cross_entropy_special_values():
    x = np.array([[1.0, -np.inf, 1.0]])
    assert nl.cross_entropy(x, [1]) == np.inf == nl.cross_entropy(x, [0], where=[False, True, True])
    assert nl.cross_entropy(x, [[0.5, 0, 0.5]]) == pytest.approx(np.log(2))
    assert nl.cross_entropy([np.inf, 0, np.inf], 0) == pytest.approx(np.log(2))
    for target in ([0], [[1.0, 0, 0]]):
        loss, gradient = nl.cross_entropy.value_and_grad(x, target, where=False)
        assert loss == np.inf and not gradient.any()
        assert np.isnan(nl.cross_entropy.value_and_grad([[0, np.nan, 1]], target)[1]).all()
        assert_allclose(nl.cross_entropy.value_and_grad([[50.0, 0, 0]], target)[1] / np.exp(-50), [[-2, 1, 1]])
    assert nl.cross_entropy(np.zeros((0, 3)), np.zeros(0, int)) == 0
    assert nl.cross_entropy(np.float32([[0, 3e38]] * 4), [0] * 4) == np.float32(3e38)


def test_out_of_range_class_index_raises_on_every_call():
    x, target = sample_normal(3, 4), np.array([0, 1, 2])
    nl.cross_entropy(x, target)
    for invalid_index in (4, -1, 2**40):
        target[1] = invalid_index
        with pytest.raises(ValueError, match=f"class index {invalid_index}, out of range for 4"):
            nl.cross_entropy(x, target)


@skip_unless_installed(torch)
@given(st.sampled_from([(7,), (40, 3), (2, 3, 70)]), seeds, st.booleans(), reductions)
def test_elementwise_losses_agree_with_pytorch(shape, seed, weighted, reduction):
    rng = np.random.default_rng(seed)
    x, target = sample_normal(*shape, seed=rng), rng.random(shape)
    weight, pos_weight = rng.random((2, shape[-1])) if weighted else (None, None)
    y, w = to_tensor(target), to_tensor(weight)
    options = {"weight": weight, "reduction": reduction}
    bce = F.binary_cross_entropy_with_logits
    assert_agrees(
        nl.binary_cross_entropy,
        x,
        target,
        options | {"pos_weight": pos_weight},
        lambda logits: bce(logits, y, w, reduction=reduction, pos_weight=to_tensor(pos_weight)),
    )
    expanded_weight = w.expand(shape) if weighted else None
    assert_agrees(
        nl.mse, x, target, options, lambda logits: F.mse_loss(logits, y, reduction=reduction, weight=expanded_weight)
    )


def test_binary_cross_entropy_is_accurate_in_tails_and_keeps_dtype():
    loss, gradient = nl.binary_cross_entropy.value_and_grad(np.float32([40, -40]), [1, 0], reduction="none")
    assert loss.dtype == gradient.dtype == np.float32
    assert_allclose(loss, np.exp(-40), rtol=1e-6)
    assert_allclose(gradient, np.exp(-40) * np.array([-1, 1]), rtol=1e-6)
    assert_array_equal(nl.binary_cross_entropy.value_and_grad([np.inf, -np.inf], [0, 0], reduction="sum")[1], [1, 0])


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
@pytest.mark.parametrize("dtype, scale", [("f4", 1e36), ("f4", 1e-36), ("f8", 1e306), ("f8", 1e-306)])
def test_weighted_mean_is_invariant_to_weight_scale(dtype, scale, library):
    if library == "jax.numpy" and dtype == "f8":
        pytest.skip("JAX has no float64 by default")
    asarray, x = pytest.importorskip(library).asarray, sample_normal(1000, 2, dtype=dtype)
    weights, target = np.array([1, 3], dtype), np.arange(1000) % 2
    log_p = x - np.logaddexp(x[:, :1], x[:, 1:], dtype="f8")
    squared = np.average(x.astype("f8") ** 2, weights=np.broadcast_to(weights, x.shape))
    entropy = np.average(-log_p[np.arange(1000), target], weights=weights[target])
    x, scaled = asarray(x), asarray(weights * scale)
    assert_allclose(nl.mse(x, 0 * x, weight=scaled), squared, rtol=1e-6)
    assert_allclose(nl.cross_entropy(x, asarray(target), weight=scaled), entropy, rtol=1e-6)


@pytest.mark.parametrize("dtype, large, largest", [("f4", 1e20, 3e38), ("f8", 1e155, 1e308)])
def test_representable_mean_does_not_overflow(dtype, large, largest):
    x = np.zeros(100, dtype)
    x[0] = large
    assert_allclose(nl.mse(x, 0 * x), large / 100 * large, rtol=1e-6)
    logits = np.full((100, 2), [largest, 0], dtype)
    assert_allclose(nl.binary_cross_entropy(logits, 0 * logits), largest / 2, rtol=1e-6)
    assert_allclose(nl.cross_entropy(logits, np.ones(100, int)), largest, rtol=1e-6)
