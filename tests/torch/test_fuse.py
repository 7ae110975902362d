"""`fuse` on hand-written and `torch.nn` models: it changes what they save for backward, but not their results."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nonlin.torch as nlt
from benchmarks.models import count_saved_bytes
from tests.support import run_python
from tests.torch.fusion_support import (
    LABELS,
    TOKENS,
    CustomBlock,
    CustomLanguageModel,
    assert_same_step,
    build_fused_copy,
    compute_custom_model_loss,
    perturb_vector_parameters,
)


def test_custom_language_model_matches_stock_and_saves_less():
    stock = perturb_vector_parameters(CustomLanguageModel())
    fused = copy.deepcopy(stock)
    fused_names = nlt.fuse(fused)
    assert {"", "block", "block.norm", "head"} <= set(fused_names)
    assert "norm" not in fused_names  # It clamps its output, so it is not an RMS norm.
    assert_same_step(stock, fused, compute_custom_model_loss)

    stock.block.gain = fused.block.gain = 0.5
    assert_same_step(stock, fused, compute_custom_model_loss)
    assert fused(TOKENS, LABELS)[0] is None
    stock_bytes = count_saved_bytes(stock, compute_custom_model_loss)
    assert count_saved_bytes(fused, compute_custom_model_loss) < 0.4 * stock_bytes


def divide_in_place_and_ignore_result(logits):
    logits.div_(2)
    return logits


@pytest.mark.parametrize(
    "transform_logits",
    [
        lambda logits: 5 * torch.tanh(logits / 2) / 3,
        lambda logits: -logits,
        lambda logits: logits * logits.mean(),
        lambda logits: logits.mul_(2),
        lambda logits: logits[..., :290] + 1,
        divide_in_place_and_ignore_result,
    ],
)
def test_transformed_logits_match_stock(transform_logits):
    stock = CustomLanguageModel(transform_logits)
    assert_same_step(stock, build_fused_copy(stock), compute_custom_model_loss)


def test_in_place_dropout_and_second_derivative_match_stock():
    stock = nn.Sequential(
        nn.Linear(4, 4),
        nn.GELU(),
        nn.Dropout(0.5, True),
        nn.Linear(4, 4),
        nn.LayerNorm(4),
        nn.Linear(4, 4),
        nn.Mish(),
        nn.Linear(4, 1),
    )
    x = torch.randn(8, 4, requires_grad=True)

    def compute_gradient_penalty(model):
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return gradient.square().sum()

    assert_same_step(stock, build_fused_copy(stock), compute_gradient_penalty)


def test_linear_output_can_be_modified_in_place():
    stock = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.ReLU(True))
    x = torch.randn(2, 3, 4)
    assert_same_step(stock, build_fused_copy(stock), lambda model: model(x).sum())


def test_export_transforms_and_patch_work_after_fuse():
    stock = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4))
    x = torch.randn(3, 4)
    fused = build_fused_copy(stock)
    assert_close(torch.export.export(fused, (x,)).module()(x), stock(x))
    assert_close(*(torch.func.vmap(torch.func.jacrev(model))(x) for model in (fused, stock)))

    for model in (fused, stock):
        assert nlt.patch(model, {"gelu": "mish"}) == ["2"]
    assert_same_step(stock, fused, lambda model: model(x).sum())
    nlt.unpatch(fused)
    assert [type(module) for module in fused] == [nn.LayerNorm, nn.Linear, nn.GELU, nn.Linear]


def test_distributed_data_parallel_matches_stock():
    program = """
        import torch.distributed as dist
        from torch.nn.parallel import DistributedDataParallel
        from tests.torch import fusion_support as support
        dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
        stock = support.CustomLanguageModel()
        models = [DistributedDataParallel(model) for model in (stock, support.build_fused_copy(stock))]
        for _ in range(2):
            support.assert_same_step(*models, support.compute_custom_model_loss)
        print("passed")
    """
    assert run_python(program, GLOO_SOCKET_IFNAME="lo") == "passed"


class ScaledBlock(nn.Module):
    """A gated block whose output is multiplied by `get_scale(self)`."""

    def __init__(self, get_scale):
        super().__init__()
        self.gate = nn.Linear(4, 8)
        self.up = nn.Linear(4, 8)
        self.down = nn.Linear(8, 4)
        self.get_scale = get_scale

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x)) * self.get_scale(self)


# The ways to store a block's scale: (set_scale, get_scale).
SCALE_ACCESSORS = {
    "tuple": (lambda block, scale: setattr(block, "scale", (scale,)), lambda block: block.scale[0]),
    "list in a dict": (
        lambda block, scale: vars(block).setdefault("options", {"scales": [0]})["scales"].insert(0, scale),
        lambda block: block.options["scales"][0],
    ),
    "config": (
        lambda block, scale: setattr(vars(block).setdefault("config", SimpleNamespace()), "scale", scale),
        lambda block: block.config.scale,
    ),
    "child": (lambda block, scale: setattr(block.up, "scale", scale), lambda block: block.up.scale),
    "child's mode": (lambda block, scale: block.up.train(scale == 2), lambda block: 1 + block.up.training),
    "buffer": (
        lambda block, scale: block.register_buffer("scale", torch.tensor(scale)),
        lambda block: block.scale.item(),
    ),
    "array": (lambda block, scale: setattr(block, "scale", np.array([scale])), lambda block: block.scale.item()),
    "tensor": (lambda block, scale: setattr(block, "scale", torch.tensor([scale])), lambda block: block.scale.item()),
}


@pytest.mark.parametrize("storage", SCALE_ACCESSORS)
def test_blocks_of_same_class_use_their_current_settings(storage):
    set_scale, get_scale = SCALE_ACCESSORS[storage]
    block_class = type("Block", (ScaledBlock,), {})  # A new class, because `fuse` caches its traces by class.
    stock = nn.Sequential(block_class(get_scale), block_class(get_scale))
    x = torch.randn(3, 4)
    set_scale(stock[0], 2.0)
    set_scale(stock[1], 5.0)
    fused = copy.deepcopy(stock)
    fused_names = nlt.fuse(fused)
    assert "1" in fused_names or storage in ("array", "tensor")
    assert_same_step(stock, fused, lambda model: model(x).square().sum())

    for model in (stock, fused):
        set_scale(model[0], 3.0)
    assert_same_step(stock, fused, lambda model: model(x).square().sum())


def test_failure_on_meta_device_is_not_cached_for_class():
    block_class = type("Block", (CustomBlock,), {})
    with torch.device("meta"):
        assert "" not in nlt.fuse(block_class())
    assert "" in nlt.fuse(block_class())


def test_linear_cross_entropy_compiles_as_full_graph_on_first_call():
    program = """
        import torch, nonlin as nl
        hidden = torch.randn(4, 3)
        head = torch.randn(5, 3)
        target = torch.arange(4)
        compiled_loss = torch.compile(nl.linear_cross_entropy.__call__, backend="aot_eager", fullgraph=True)
        actual = compiled_loss(hidden, head, target, label_smoothing=0.1)
        expected = torch.nn.functional.cross_entropy(hidden @ head.T, target, label_smoothing=0.1)
        print(torch.allclose(actual, expected))
    """
    assert run_python(program) == "True"
