"""Elementwise and gated Triton kernels, compared with the CPU backend."""

import pytest
import torch

import nonlin as nl
from nonlin import ops
from nonlin.backends.triton import tiling

INF, NAN = float("inf"), float("nan")


@pytest.mark.parametrize(
    "name", [name for name, function in nl.catalog().items() if function.kind in ("elementwise", "gated")]
)
def test_catalog_values_and_gradients_match_cpu(name, assert_matches_cpu, with_gradients):
    activation = nl.get(name)
    x = torch.cat([3 * torch.randn(200), torch.tensor([0, -0.0, 0.5, 1, -1, 3, -3, 6, INF, -INF, NAN])])
    inputs = [x, torch.randn_like(x)] if activation.kind == "gated" else [x]
    assert_matches_cpu(with_gradients(activation), *inputs)


def test_bias_and_packed_gates_match_cpu_in_every_dtype(dtype, assert_matches_cpu, with_gradients):
    x = torch.randn(5, 144).to(dtype)
    bias = torch.randn(144).to(dtype)
    assert_matches_cpu(nl.gelu, x, bias=bias)
    assert_matches_cpu(nl.gelu.vjp, x, x.flip(0), bias=bias, wrt=("x", "bias"))
    assert_matches_cpu(with_gradients(nl.swiglu), *x.chunk(2, -1))


LAYOUTS = {
    "scalar": lambda: (torch.randn(()), torch.randn(())),
    "empty": lambda: (torch.randn(3, 0), torch.randn(0)),
    "several tiles and a partial one": lambda: (torch.randn(2051), torch.randn(2051)),
    "misaligned": lambda: (torch.randn(65)[1:], torch.randn(64)),
    "stride 3": lambda: (torch.randn(99)[::3], torch.randn(33)),
    "padded rows": lambda: (torch.randn(5, 608)[:, :601], torch.randn(601)),
    "one transposed": lambda: (torch.randn(40, 70), torch.randn(70, 40).T),
    "both broadcast": lambda: (torch.randn(37, 1), torch.randn(3)),
    "expanded": lambda: (torch.randn(1, 1).expand(4, 6), torch.randn(4, 1)),
    "channels last": lambda: (torch.randn(2, 5, 7, 8).permute(0, 3, 1, 2), torch.randn(8, 1, 1)),
    "no coalescible axes": lambda: (torch.randn(3, 4, 5, 6, 7), torch.randn(3, 1, 5, 1, 7)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layouts_match_cpu(layout, assert_matches_cpu):
    assert_matches_cpu(nl.reglu, *LAYOUTS[layout]())


def test_output_has_input_memory_format(device):
    x = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert nl.relu(x).stride() == x.stride()


def test_plan_is_reused_only_for_same_layout_and_alignment(executed_plans, device):
    x = torch.randn(72, device=device)
    for view in (x[:64], x[4:68], x[1:65]):
        torch.testing.assert_close(nl.relu(view), view.relu())
    assert executed_plans[0] is executed_plans[1] is not executed_plans[2]


def test_different_sizes_share_one_kernel(executed_plans, device):
    for rows, cols in ((3, 512), (7, 1024)):
        nl.relu(torch.randn(rows, cols, device=device), bias=torch.randn(cols, device=device))
    assert executed_plans[0].launches[0].kernel is executed_plans[1].launches[0].kernel


@pytest.mark.parametrize(
    "dtype_name", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16"]
)
def test_operands_of_every_dtype_are_converted(dtype_name, device):
    start = -5 if dtype_name.startswith("int") else 0
    counts = torch.arange(start, 9).to(getattr(torch, dtype_name))
    x = torch.tensor(0.25, device=device)
    torch.testing.assert_close(nl.reglu(x, counts.to(device)).cpu(), 0.25 * counts.float(), rtol=0, atol=0)


def test_scalar_parameter_keeps_float64_precision(device):
    x = torch.tensor([-1.0], dtype=torch.float64, device=device)
    assert nl.leaky_relu(x, negative_slope=0.1).item() == -0.1


def test_signed_zeros_and_subnormals_are_preserved(dtype, device):
    tiny = torch.finfo(dtype).tiny / 4
    x = torch.tensor([0.0, -0.0, tiny, -tiny], dtype=dtype)
    y = nl.activation(lambda x: -x / 2)(x.to(device)).cpu()
    assert y.tolist() == [0, 0, -tiny / 2, tiny / 2]
    assert y.signbit().tolist() == [True, False, True, False]


def test_bfloat16_is_rounded_to_nearest(device):
    x = torch.randn(1000).bfloat16()
    assert torch.equal(nl.linear(x.to(device), slope=1.3).cpu(), (x.float() * 1.3).bfloat16())


def test_division_by_parameter_is_exact_in_half_precision(device):
    x = torch.arange(1.0, 100, dtype=torch.float16, device=device)
    assert not nl.activation(lambda x, k=1.0: x / k - 1)(x, k=x).any()


def test_custom_formula_with_mixed_operations_matches_cpu(dtype, assert_matches_cpu, with_gradients):
    @nl.activation
    def mixed_operations(x, power=1.3):
        return ops.sin(x) * ops.cos(0.5 * x) + ops.sqrt(ops.abs(x) + 1) / (2 + ops.exp(-x * x) ** power)

    large_inputs = torch.tensor([3e4, 1e15 if dtype.itemsize > 2 else 1e2])
    assert_matches_cpu(mixed_operations, torch.cat([torch.randn(50), large_inputs]).to(dtype))


def test_offsets_above_int32_range_are_addressed_correctly(device):
    """On the CPU, only the accessed pages of the 4 GiB buffer use memory."""
    x = torch.empty(2**32 + 8, dtype=torch.int8, device=device).as_strided((3, 4), (2**31, 1))
    values = torch.arange(-6, 6).reshape(3, 4)
    x.copy_(values)
    torch.testing.assert_close(nl.relu(x).cpu(), values.relu().float())
    torch.testing.assert_close(nl.softmax(x, axis=0).cpu(), values.float().softmax(0))


def test_int64_indices_and_3d_grids_match_cpu(monkeypatch, assert_matches_cpu):
    monkeypatch.setattr(tiling, "MAX_INT32_INDEX", 10)
    monkeypatch.setattr(tiling, "MAX_GRID_YZ", 2)
    assert assert_matches_cpu(nl.relu, torch.randn(3, 3, 523), bias=torch.randn(3, 1, 523))[0].has_int64_indices
    assert assert_matches_cpu(nl.logsumexp, torch.randn(70_003))[0].has_int64_indices


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter would take hours")
def test_element_count_above_int32_range_is_supported():
    x = torch.full((2**31 + 5,), -1.0, dtype=torch.bfloat16, device="cuda")
    x[-1] = 40
    y = nl.relu(x)
    assert y[-1] == 40
    assert y.sum() == 40
    assert nl.logsumexp(x) == 40


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_loss_and_gradient_can_be_captured_in_cuda_graph():
    """Capture fails if a call synchronizes with the GPU or uses another stream."""
    logits = torch.randn(4, 100_000, device="cuda")
    target = torch.arange(4, device="cuda")
    nl.cross_entropy.value_and_grad(logits, target)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss, _ = nl.cross_entropy.value_and_grad(logits, target)
    logits.normal_()
    graph.replay()
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits, target))
