"""A captured CUDA graph holds only a kernel's address, so a kernel must outlive its plan and its activation."""

import gc
import weakref

import pytest
import torch

import nonlin as nl
from nonlin import caching, ops


def evict_shared_objects():
    caching._recent.clear()
    for _ in range(3):
        gc.collect()


def test_kernel_outlives_its_plan_and_is_shared_by_equal_formulas(device, executed_plans):
    references = []
    for _ in range(2):
        nl.activation(lambda x: 0.43 * ops.sin(x))(torch.zeros(64, device=device))
        references.append((weakref.ref(executed_plans[-1]), weakref.ref(executed_plans[-1].launches[0].kernel)))
        executed_plans.clear()
        evict_shared_objects()
    (plan, kernel), (_, second_kernel) = references
    assert plan() is None
    assert kernel() is not None and kernel() is second_kernel()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_graph_replays_after_its_activation_is_freed():
    activation = nl.activation(lambda x: 0.47 * ops.sin(x))
    x = torch.zeros(4096, device="cuda")
    activation(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = activation(x)
    del activation
    evict_shared_objects()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, 0.47 * x.sin())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_invalid_temperature_on_cuda_gives_nan():
    x = torch.randn(2, 40_000, device="cuda", requires_grad=True)
    y = nl.logsumexp(x, temperature=torch.tensor([[-1.0], [2.0]], device="cuda"))
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert y[0].isnan() and gradient[0].isnan().all()
    torch.testing.assert_close(gradient[1], (x[1] / 2).softmax(0) / 2)
