"""Deferred logits, loss scaling and sharded parameters: a fused model against its unfused copy."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nonlin as nl
import nonlin.torch as nlt

CLASS_COUNT = 24
TOKENS = torch.arange(12).reshape(2, 6)


class LanguageModel(nn.Module):
    """The second loss term lets the backward pass succeed even if the logits have lost their graph."""

    def __init__(self, compute_loss):
        super().__init__()
        self.embedding = nn.Embedding(CLASS_COUNT, 8)
        self.head = nn.Linear(8, CLASS_COUNT)
        self.compute_loss = compute_loss

    def forward(self, tokens, labels):
        hidden = self.embedding(tokens)
        return self.compute_loss(self.head, hidden, labels) + hidden.square().mean()


def build_stock_and_fused(stock):
    """Return `stock` and a fused copy of it."""
    fused = copy.deepcopy(stock)
    assert nlt.fuse(fused)
    return stock, fused


def run_step(model):
    """Return the loss and the gradients of one training step."""
    loss = model(TOKENS, TOKENS)
    loss.backward()
    return loss, {name: parameter.grad for name, parameter in model.named_parameters()}


def compute_cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def compute_plain_loss(head, hidden, labels):
    return compute_cross_entropy(head(hidden), labels)


def compute_capped_loss(head, hidden, labels):
    logits = 2 * torch.tanh(head(hidden).float() / 2)
    return compute_cross_entropy(logits[:, :-1].contiguous(), labels[:, 1:])


def read_with_grad_disabled(head, hidden, labels, context=torch.no_grad):
    logits = head(hidden) * 2
    with context():
        accuracy = (logits.argmax(-1) == labels).float().mean()
    return compute_cross_entropy(logits, labels) + accuracy.clone()


def compute_metric_loss_first(head, hidden, labels):
    logits = head(hidden)
    with torch.no_grad():
        metric = compute_cross_entropy(logits, labels)
    return compute_cross_entropy(logits, labels) * metric


def call_head_with_grad_disabled(head, hidden, labels):
    with torch.no_grad():
        teacher = head(2 * hidden)
    return compute_cross_entropy(teacher, labels) * compute_plain_loss(head, hidden, labels)


class AddPenalty(torch.autograd.Function):
    """Return `loss`, and add the gradient of sum(logits**2) / 2. Only the backward pass reads `logits`."""

    @staticmethod
    def forward(ctx, loss, logits):
        ctx.save_for_backward(logits)
        return loss.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad * ctx.saved_tensors[0]


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits

    @staticmethod
    def backward(ctx, grad):
        return -grad


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.mark_dirty(logits)
        return logits.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def penalize_derived_logits(head, hidden, labels):
    logits = torch.tanh(head(hidden) / 2)[:, 1:].flatten(0, 1) * 3
    return AddPenalty.apply(compute_cross_entropy(logits, labels[:, 1:]), logits)


def mask_after_view(head, hidden, labels):
    logits = head(hidden)
    rows = logits.view(-1, CLASS_COUNT)
    logits[..., 16:] = -1e30
    return F.cross_entropy(rows, labels.view(-1))


def mask_through_view(head, hidden, labels):
    logits = head(hidden)
    scaled = logits * 2
    logits[:, 1:].mul_(0.5)
    return compute_cross_entropy(logits, labels) + compute_cross_entropy(scaled, labels)


def call_head_under_autocast(head, hidden, labels, compute_loss):
    with torch.autocast("cpu", torch.bfloat16):
        logits = head(hidden.bfloat16())
    return compute_loss(logits.float(), labels)


def compute_loss_under_autocast(head, hidden, labels, compute_loss):
    logits = head(hidden)
    with torch.autocast("cpu", torch.bfloat16):
        return compute_loss(logits, labels)


def checkpoint_head(head, hidden, labels, use_reentrant):
    logits = checkpoint(head, hidden, use_reentrant=use_reentrant)
    return compute_cross_entropy(logits, labels)


def penalize_gradient(head, hidden, labels):
    (gradient,) = torch.autograd.grad(head(hidden).tanh().sum(), hidden, create_graph=True)
    return gradient.square().sum()


LOSS_COMPUTATIONS = {
    "no_grad": read_with_grad_disabled,
    "inference_mode": functools.partial(read_with_grad_disabled, context=torch.inference_mode),
    "loss under no_grad": compute_metric_loss_first,
    "head under no_grad": call_head_with_grad_disabled,
    "function saves": penalize_derived_logits,
    "function returns": lambda head, x, labels: compute_cross_entropy(ReverseGradient.apply(head(x)), labels),
    "function modifies": lambda head, x, labels: compute_cross_entropy(DoubleInPlace.apply(head(x)), labels),
    "nonlin loss": lambda head, x, labels: nl.cross_entropy(head(x), labels),
    "concatenation": lambda head, x, labels: torch.cat(tensors=[head(x), head(-x)]).logsumexp(-1).mean(),
    "mask after view": mask_after_view,
    "mask through view": mask_through_view,
    "autocast at the loss": functools.partial(compute_loss_under_autocast, compute_loss=compute_cross_entropy),
    "autocast at another use": functools.partial(
        compute_loss_under_autocast, compute_loss=lambda logits, _: logits.square().mean()
    ),
    "checkpoint": functools.partial(checkpoint_head, use_reentrant=False),
    "reentrant checkpoint": functools.partial(checkpoint_head, use_reentrant=True),
    "second derivative": penalize_gradient,
}


@pytest.mark.parametrize("case", LOSS_COMPUTATIONS)
def test_logits_give_stock_gradients(case):
    stock, fused = build_stock_and_fused(LanguageModel(LOSS_COMPUTATIONS[case]))
    assert_close(run_step(fused), run_step(stock))


@pytest.mark.parametrize("case", ["no_grad", "function saves", "mask after view"])
def test_compiled_logits_give_stock_gradients(case):
    torch.compiler.reset()
    stock, fused = build_stock_and_fused(LanguageModel(LOSS_COMPUTATIONS[case]))
    fused.compile(backend="aot_eager", fullgraph=case != "function saves")
    assert_close(run_step(fused), run_step(stock))


def test_compiled_loss_function_receives_logit_values():
    torch.compiler.reset()
    compiled = torch.compile(compute_cross_entropy, backend="aot_eager", fullgraph=True)
    stock, fused = build_stock_and_fused(LanguageModel(compute_plain_loss))
    fused.compute_loss = lambda head, hidden, labels: compiled(head(hidden), labels)
    for stance in ("default", "default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_close(run_step(fused), run_step(stock))


@pytest.mark.parametrize("compute_loss", [compute_cross_entropy, lambda logits, _: logits.square().mean()])
def test_logits_keep_autocast_state_of_head_call(compute_loss):
    stock, fused = build_stock_and_fused(
        LanguageModel(functools.partial(call_head_under_autocast, compute_loss=compute_loss))
    )
    assert_close(run_step(fused), run_step(stock), rtol=2e-2, atol=2e-3)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_capped_logits_are_never_materialized(is_compiled):
    stock, fused = build_stock_and_fused(LanguageModel(compute_capped_loss))
    if is_compiled:
        torch.compiler.reset()
        fused.compile(backend="aot_eager", fullgraph=True)
    assert_close(run_step(fused), run_step(stock))
    with torch.autograd.profiler.profile() as profile:
        run_step(fused)
    operators = {event.name for event in profile.function_events}
    assert "nonlin::linear_cross_entropy" in operators
    assert not operators & {"aten::addmm", "aten::tanh"}


def test_retained_logits_use_weights_from_before_optimizer_step():
    def retain_logits(head, hidden, labels):
        retained.append(head(hidden))
        return compute_cross_entropy(retained[-1], labels)

    retained = []
    for model in build_stock_and_fused(LanguageModel(retain_logits)):
        run_step(model)
        torch.optim.SGD(model.parameters(), lr=1).step()
    expected, actual = retained
    assert type(actual) is torch.Tensor
    assert_close(actual, expected)


def test_modified_head_input_raises():
    def modify_input(head, hidden, labels):
        logits = head(hidden)
        hidden.mul_(2)
        return compute_cross_entropy(logits, labels)

    _, fused = build_stock_and_fused(LanguageModel(modify_input))
    with pytest.raises(RuntimeError, match="modified in place before its logits were used"):
        fused(TOKENS, TOKENS)


def test_offloaded_head_gives_stock_loss():
    import accelerate

    stock, fused = build_stock_and_fused(LanguageModel(compute_plain_loss))
    for model in (stock, fused):
        accelerate.cpu_offload(model.head.requires_grad_(False), execution_device="cpu")
    assert_close(run_step(fused), run_step(stock))


def test_wrapped_forward_runs_after_unpatch():
    stock, fused = build_stock_and_fused(LanguageModel(compute_plain_loss))
    fused.forward = torch.autocast("cpu", enabled=False)(fused.forward)  # as Accelerate does for mixed precision
    nlt.unpatch(fused)
    assert_close(run_step(fused), run_step(stock))


def test_grad_scaler_keeps_small_float16_gradients():
    stock = LanguageModel(compute_plain_loss)
    nn.init.constant_(stock.head.bias[12:], -15)  # softmax / 12 is below float16's smallest subnormal number
    gradients = []
    for model in build_stock_and_fused(stock):
        with torch.autocast("cpu", torch.float16):
            loss = model(TOKENS, TOKENS)
        torch.amp.GradScaler("cpu").scale(loss).backward()
        gradients.append(torch.column_stack([model.head.weight.grad, model.head.bias.grad])[12:])
    expected, actual = gradients
    assert expected.all()
    assert (actual - expected).norm() < 1e-2 * expected.norm()


def test_summed_loss_is_float32_under_float16_autocast():
    stock = LanguageModel(lambda head, hidden, labels: compute_cross_entropy(head(hidden), labels, reduction="sum"))
    nn.init.constant_(stock.head.bias[-1:], 8192)  # the sum exceeds 65504
    with torch.autocast("cpu", torch.float16):
        expected, actual = (model(TOKENS, TOKENS) for model in build_stock_and_fused(stock))
    assert 65504 < expected < torch.inf
    assert_close(actual, expected, rtol=1e-3, atol=0)


class ScaledActivation(nn.Module):
    """Its parameter is an operand of the gated kernel."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.scale = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return F.silu(self.linear(x)) * self.scale


# Modules whose output the next linear layer recomputes in its backward pass.
PRODUCERS = {
    "rms_norm": lambda: nn.RMSNorm(8),
    "layer_norm": lambda: nn.LayerNorm(8),
    "gated parameter": ScaledActivation,
    "learned activation": lambda: nlt.Activation("swish", learn="beta"),
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_recomputation_does_not_read_parameters_of_another_module(producer):
    """Like FSDP, make the producer's parameters valid only during its own passes, but with NaN and not freed memory."""

    def invalidate_parameters(module, args, output):
        values = [parameter.detach().clone() for parameter in module.parameters()]

        def restore_parameters(grad):
            for parameter, value in zip(module.parameters(), values, strict=True):
                parameter.data.copy_(value)

        for parameter in module.parameters():
            parameter.data.fill_(torch.nan)
        output.register_hook(restore_parameters)

    x = torch.randn(3, 8)
    gradients = []
    for model in build_stock_and_fused(nn.Sequential(PRODUCERS[producer](), nn.Linear(8, 2))):
        model[0].register_forward_hook(invalidate_parameters)
        gradients.append(torch.autograd.grad(model(x).square().sum(), list(model.parameters())))
    expected, actual = gradients
    assert_close(actual, expected)


def test_fsdp2_with_separately_sharded_norm_gives_stock_gradients(monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    stock, fused = build_stock_and_fused(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)))
    x = torch.randn(3, 8)
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        mesh = dist.init_device_mesh("cpu", (1,))
        for module in (fused[1], fused):
            fully_shard(module, mesh=mesh)
        for model in (stock, fused):
            model(x).square().sum().backward()
        actual = [parameter.grad.full_tensor() for parameter in fused.parameters()]
        assert_close(actual, [parameter.grad for parameter in stock.parameters()])
    finally:
        dist.destroy_process_group()
