"""CUDA calls in a training program: `torch.compile`, autocast, streams, CUDA graphs and `fuse`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nonlin as nl
import nonlin.torch as nlt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def compute_nonlin_loss(x, up, bias, target):
    hidden = nl.rms_norm(nl.swiglu(nl.gelu(x, bias=bias), up), weight=bias)
    return nl.cross_entropy(hidden, target) + nl.softmax(hidden)[:, 0].sum()


def compute_torch_loss(x, up, bias, target):
    hidden = F.rms_norm(F.silu(F.gelu(x + bias)) * up, bias.shape, bias, eps=1e-6)
    return F.cross_entropy(hidden, target) + hidden.softmax(-1)[:, 0].sum()


def make_operands(rows=300):
    x, up, bias = (torch.randn(shape, device="cuda") for shape in ((rows, 1000), (rows, 1000), (1000,)))
    return x, up, bias, torch.randint(1000, (rows,), device="cuda")


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_compiled_step_matches_torch(options, with_gradients):
    torch.compiler.reset()
    compiled = torch.compile(compute_nonlin_loss, fullgraph=True, **options)
    for rows in (300, 300, 300, 300, 77):  # a CUDA graph is recorded on the third call, and then replayed
        arguments = make_operands(rows)
        expected = with_gradients(compute_torch_loss)(*arguments)
        assert_close(with_gradients(compiled)(*arguments), expected, rtol=1e-4, atol=1e-5)


def test_kernels_launch_on_current_stream(with_gradients):
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            arguments = make_operands()
            torch.cuda._sleep(10**7)  # a kernel on another stream would not wait for the in-place update below
            arguments[0].mul_(2)
            actual = with_gradients(compute_nonlin_loss)(*arguments)
            assert_close(actual, with_gradients(compute_torch_loss)(*arguments), rtol=1e-4, atol=1e-5)


def test_calls_do_not_synchronize():
    x, up, bias, target = make_operands()
    compute_nonlin_loss(x.requires_grad_(), up, bias, target).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        compute_nonlin_loss(x, up, bias, target).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


MODULE_ARGUMENTS = {
    "ReLU": (),
    "GELU": (),
    "SiLU": (),
    "Softplus": (),
    "Softmax": (-1,),
    "LogSoftmax": (-1,),
    "PReLU": (),
    "LayerNorm": (64,),
    "RMSNorm": (64,),
    "GLU": (),
}


@pytest.mark.parametrize("use_autocast", [False, True])
@pytest.mark.parametrize("name", MODULE_ARGUMENTS)
def test_drop_in_modules_match_torch_dtypes_and_values(name, use_autocast, with_gradients):
    x = torch.randn(32, 64, device="cuda", dtype=torch.float16 if use_autocast else torch.float32)
    with torch.autocast("cuda", enabled=use_autocast):
        actual = with_gradients(getattr(nlt, name)(*MODULE_ARGUMENTS[name]).cuda())(x)
        expected = with_gradients(getattr(nn, name)(*MODULE_ARGUMENTS[name]).cuda())(x)
    assert_close(actual, expected, **({"rtol": 4e-3, "atol": 4e-3} if use_autocast else {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_linear_cross_entropy_matches_torch(dtype, with_gradients):
    hidden, head = (0.3 * torch.randn(rows, 64, device="cuda").to(dtype) for rows in (3000, 5003))
    target = torch.randint(5003, (3000,), device="cuda")
    target[::7] = -100
    results = with_gradients(nl.linear_cross_entropy)(hidden, head, target)
    reference = with_gradients(lambda hidden, head, target: F.cross_entropy(hidden @ head.T, target))
    for actual, expected in zip(results, reference(hidden.double(), head.double(), target), strict=True):
        assert (actual - expected).norm() <= (1e-5 if dtype is torch.float32 else 1e-2) * expected.norm()


@pytest.mark.parametrize("use_autocast", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_fused_model_has_same_loss_and_gradients(family, use_autocast):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 999, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).cuda().train()
    fused = copy.deepcopy(model)
    assert nlt.fuse(fused)
    tokens = torch.randint(999, (2, 40), device="cuda")
    results = []
    for variant in (model, fused):
        torch.manual_seed(0)
        with torch.autocast("cuda", torch.bfloat16, enabled=use_autocast):
            loss = variant(tokens, labels=tokens).loss
        results.append([loss, *torch.autograd.grad(loss, [*variant.parameters()])])
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() <= (3e-2 if use_autocast else 1e-4) * expected.norm()


def test_diagnose_reports_dead_layer():
    model = nn.Sequential(nn.Linear(8, 32), nlt.ReLU(), nn.Linear(32, 2)).cuda()
    nn.init.constant_(model[0].bias, -100)
    assert "dead" in str(nl.diagnose(model, torch.randn(256, 8, device="cuda")))
