"""Row-wise functions, losses and summed gradients on every Triton schedule, compared with the CPU backend."""

import pytest
import torch

import nonlin as nl
from nonlin.backends.triton import build_triton_runner
from nonlin.backends.triton.planner import LaunchPlan
from nonlin.ir.graph import make_variable
from nonlin.ir.primitives import POSITION, row_sum
from nonlin.ir.program import Program
from nonlin.kernels.dtypes import FLOAT32, FLOAT64
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.operand_spec import OperandSpec
from tests.published_formulas import PUBLISHED_ACTIVATIONS

INF, NAN = float("inf"), float("nan")

# The shape, the axis, and the first launch's expected (is_transposed, is_looped, is_split) in float32.
SCHEDULES = {
    "short rows": ((70, 10), -1, (False, False, False)),
    "rows that fill a block": ((2, 3000), -1, (False, False, False)),
    "rows longer than a block": ((2, 17_001), -1, (False, True, False)),
    "one split row": ((62_001,), -1, (False, True, True)),
    "short middle axis": ((3, 21, 24), 1, (True, False, False)),
    "long first axis": ((700, 33), 0, (True, True, False)),
    "split first axis": ((2000, 20), 0, (True, True, True)),
    "nonadjacent axes": ((4, 3, 12), (0, 2), (False, False, False)),
    "split nonadjacent axes": ((61, 2, 1024), (0, 2), (False, True, True)),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_softmax_and_gradient_match_cpu_on_every_schedule(schedule, assert_matches_cpu, with_gradients):
    shape, axis, expected = SCHEDULES[schedule]
    tile, *_ = assert_matches_cpu(
        with_gradients(nl.softmax), 3 * torch.randn(shape), axis=axis, where=torch.rand(shape) < 0.8
    )
    assert (tile.is_transposed, tile.is_looped, tile.is_split) == expected


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("function", [nl.logsumexp, nl.sparsemax], ids=str)
def test_per_row_outputs_and_loops_match_cpu_on_every_schedule(function, schedule, assert_matches_cpu):
    shape, axis, _ = SCHEDULES[schedule]
    assert_matches_cpu(function, 3 * torch.randn(shape), axis=axis)


@pytest.mark.parametrize("name", [name for name, function in nl.catalog().items() if function.kind == "rowwise"])
def test_catalog_matches_cpu_on_nonfinite_and_masked_rows(name, assert_matches_cpu, with_gradients):
    x = torch.randn(7, 12)
    mask = torch.rand(7, 12) < 0.8
    x[1] = -INF
    x[2, :2] = INF
    x[3, 4], mask[3, 4] = NAN, True
    x[4, 5], mask[4, 5] = NAN, False
    mask[5] = False
    options = {"alpha": 1.3} if name == "entmax" else {}
    options["weight" if name.endswith("norm") else "temperature"] = 0.5 + torch.rand(7, 1)
    assert_matches_cpu(with_gradients(nl.get(name)), x, where=mask, **options)


@pytest.mark.parametrize("shape", [(2, 17_000), (62_000,)])
def test_nonfinite_values_in_long_rows_match_cpu(shape, assert_matches_cpu):
    for special in (INF, NAN):
        x = torch.randn(shape)
        x.view(-1)[5] = special
        assert_matches_cpu(nl.logsumexp, x)
        assert_matches_cpu(nl.mse, x, torch.zeros(shape))


@pytest.mark.parametrize(("shape", "axis"), [((3, 0), -1), ((0, 3), -1), ((3, 1), -1), ((1, 1), None), ((0, 3), 0)])
def test_empty_and_single_element_rows_match_cpu(shape, axis, assert_matches_cpu):
    assert_matches_cpu(nl.softmax, torch.randn(shape), axis=axis)
    assert_matches_cpu(nl.logsumexp, torch.randn(shape), axis=axis, keepdims=True)


def test_rowwise_functions_and_losses_match_cpu_in_every_dtype(dtype, assert_matches_cpu, with_gradients):
    x = (3 * torch.randn(3, 40)).to(dtype)
    target = torch.tensor([3, -100, 39])
    assert_matches_cpu(nl.log_softmax, x)
    assert_matches_cpu(nl.softmax.vjp, x, x.flip(0))
    assert_matches_cpu(nl.entmax15, x)
    assert_matches_cpu(with_gradients(nl.cross_entropy), x, target)
    assert_matches_cpu(nl.binary_cross_entropy.value_and_grad, x, torch.rand(3, 40).to(dtype))


@pytest.mark.parametrize("shape", [(5, 10), (2, 17_003), (1, 62_000)])
def test_cross_entropy_with_all_options_matches_cpu(shape, assert_matches_cpu):
    logits = 3 * torch.randn(shape)
    target = torch.full(shape[:1], shape[1] - 1)
    options = {"weight": torch.rand(shape[1]), "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0}
    assert_matches_cpu(nl.cross_entropy.value_and_grad, logits, target, **options)


def test_cross_entropy_on_axis_1_matches_cpu_for_both_target_types(assert_matches_cpu):
    logits = torch.randn(2, 5, 12)
    assert_matches_cpu(nl.cross_entropy.value_and_grad, logits, logits.flip(0).softmax(1), axis=1, reduction="none")
    assert_matches_cpu(nl.cross_entropy.value_and_grad, logits, torch.randint(5, (2, 12)), axis=1, reduction="sum")


@pytest.mark.parametrize("count", [0, 7, 40_001])
def test_loss_over_all_elements_is_split_only_when_large(count, assert_matches_cpu):
    tile, *_ = assert_matches_cpu(nl.mse.value_and_grad, torch.randn(count), torch.randn(count))
    assert tile.is_split == (count > 10_000)


@pytest.mark.parametrize(
    ("shape", "weight_shape"),
    [((1100, 40), (40,)), ((9, 2, 60, 60), (2, 1, 1)), ((3, 4, 7, 7), (4, 1, 1)), ((5, 6), ())],
)
def test_parameter_gradients_match_cpu(shape, weight_shape, assert_matches_cpu):
    x = torch.randn(shape)
    grad = torch.rand(shape)
    weight = torch.rand(weight_shape)
    assert_matches_cpu(nl.prelu.vjp, x, grad, weight=weight, wrt=("x", "weight"))


def test_second_derivatives_and_jacobians_match_cpu(assert_matches_cpu):
    x = torch.randn(2, 5)
    assert_matches_cpu(nl.softmax.jacobian, x)
    assert_matches_cpu(
        lambda x: torch.autograd.functional.hvp(lambda x: nl.logsumexp(nl.gelu(x)).sum(), x, x.flip(0)), x
    )


def build_spec(program, x, axis, dtype):
    operand = OperandSpec.from_shape(dtype, x.shape)
    reduced = operand.reduce_axes((axis,), keepdims=False)
    outputs = tuple(reduced if per_row else operand for per_row in program.per_row)
    return KernelSpec(program, (operand,), outputs, (axis,), dtype)


def test_split_reduction_reuses_previous_pass_results(device):
    x = make_variable("x")
    values = torch.rand(62_000, dtype=torch.float64, device=device)
    normalized = x / row_sum(x)
    program = Program((x,), (row_sum(normalized * normalized), normalized), (True, False))
    actual = build_triton_runner(build_spec(program, values, -1, FLOAT64))(values)
    expected = values / values.sum()
    torch.testing.assert_close(actual, (expected.square().sum(), expected), rtol=1e-12, atol=0)


def test_long_sum_is_compensated(device, monkeypatch):
    monkeypatch.setattr("nonlin.backends.triton.tiling.MIN_SPLIT_TILES", 10**9)
    x = make_variable("x")
    tenths = torch.full((12_800, 32), 0.1, device=device)
    total = build_triton_runner(build_spec(Program((x,), (row_sum(x),), (True,)), tenths, -2, FLOAT32))(tenths)
    assert (total.double() / (12_800 * tenths[0].double()) - 1).abs().max() <= 2**-22


def test_positions_above_float32_range_use_float64(device):
    x = make_variable("x")
    program = Program((x,), (row_sum(x * POSITION),), (True,))
    for length, working_dtype in ((2**24, torch.float32), (2**24 + 1, torch.float64)):
        ones = torch.ones(1, device=device).expand(length)
        plan = LaunchPlan(build_spec(program, ones, -1, FLOAT32), [ones])
        assert plan.allocations[-1].dtype == working_dtype  # the buffer for the partial sums


def test_tensors_on_different_devices_raise():
    with pytest.raises(ValueError, match="up is not usable: it is on meta, but the input is on cpu"):
        nl.swiglu(torch.ones(2), torch.ones(2, device="meta"))


@pytest.mark.parametrize("name", PUBLISHED_ACTIVATIONS)
def test_published_formulas_match_cpu(name, assert_matches_cpu, with_gradients):
    activation = PUBLISHED_ACTIVATIONS[name]
    data = [torch.randn(3, 40, dtype=torch.float64) for _ in activation.operation.data]
    parameters = [
        torch.tensor(value).double() for key, value in activation.parameters.items() if key not in ("axis", "keepdims")
    ]
    assert_matches_cpu(with_gradients(activation), *data, *parameters)


def test_layer_norm_and_logit_filters_match_cpu(assert_matches_cpu, with_gradients):
    x = torch.randn(5, 70) + torch.arange(5)[:, None] ** 4
    weight = torch.randn(70)
    assert_matches_cpu(
        with_gradients(lambda x, weight, bias: nl.layer_norm(x, weight=weight, bias=bias)), x, weight, -weight
    )
    assert_matches_cpu(with_gradients(nl.softmax), x, top_k=20, top_p=0.9, min_p=0.01)


def test_growing_row_length_compiles_few_kernels(device):
    kernels = set()

    def collect_kernels(plan, inputs):
        kernels.update(launch.kernel for launch in plan.launches)
        return inputs[:1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LaunchPlan, "run", collect_kernels)
        for length in range(1, 2049, 3):
            nl.softmax(torch.empty(8, length, dtype=torch.bfloat16, device=device))
    assert len(kernels) <= 13


@pytest.mark.parametrize("length", [300, 20_003])
def test_loss_backward_reuses_saved_reductions(length, monkeypatch, assert_matches_cpu, with_gradients, executed_plans):
    monkeypatch.setattr("nonlin.interop.torch.autograd.MIN_ELEMENTS_TO_SAVE_REDUCTIONS", 0)
    logits = 3 * torch.randn(3, length)
    target = torch.tensor([7, -100, length - 1])
    for dtype in (torch.bfloat16, torch.float32):
        *_, backward_tile = assert_matches_cpu(with_gradients(nl.cross_entropy), logits.to(dtype), target)
        assert len(executed_plans[-1].launches) == 1 and not backward_tile.is_looped
        assert_matches_cpu(with_gradients(nl.logsumexp), logits.to(dtype).T, axis=0)
