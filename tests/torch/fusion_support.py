"""Hand-written models and helpers for the tests of `fuse`."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nonlin.torch as nlt

VOCABULARY_SIZE = 300
TOKENS = torch.arange(48).reshape(2, 24) * 5
LABELS = TOKENS.masked_fill(TOKENS % 7 == 0, -100)


class CustomNorm(nn.Module):
    """An RMS norm, unless `cap` is finite."""

    def __init__(self, cap=torch.inf):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(16))
        self.cap = cap

    def forward(self, x):
        return (x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).clamp(max=self.cap) * self.gain


class CustomBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = CustomNorm()
        self.packed = nn.Linear(16, 128)
        self.down = nn.Linear(64, 16)
        self.gain = 1.0

    def forward(self, x):
        gate, up = self.packed(self.norm(x)).chunk(2, -1)
        return x + F.dropout(self.down(up * F.silu(gate)), 0.2, self.training) * self.gain


class CustomLanguageModel(nn.Module):
    """Returns (logits, loss)."""

    def __init__(self, transform_logits=lambda logits: logits):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, 16)
        self.block = CustomBlock()
        self.norm = CustomNorm(cap=1.5)
        self.head = nn.Linear(16, VOCABULARY_SIZE)
        self.transform_logits = transform_logits

    def forward(self, tokens, labels):
        logits = self.transform_logits(self.head(self.norm(self.block(self.embedding(tokens)))))
        shifted_logits = logits[:, :-1].reshape(-1, logits.size(-1))
        return logits, F.cross_entropy(shifted_logits, labels[:, 1:].ravel(), label_smoothing=0.1)


def compute_custom_model_loss(model):
    _, loss = model(TOKENS, LABELS)
    return loss


def perturb_vector_parameters(model):
    """Add noise to biases and norm weights, whose initial values of 0 or 1 could hide an error. Set training mode."""
    for weight in model.parameters():
        noise = 0.3 * torch.randn_like(weight)
        if weight.ndim == 1:
            weight.data += noise
    return model.train()


def build_fused_copy(model):
    fused = copy.deepcopy(model)
    nlt.fuse(fused)
    return fused


def compute_loss_and_gradients(model, compute_loss):
    torch.manual_seed(0)
    model.zero_grad()
    loss = compute_loss(model)
    loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"loss": loss, **gradients}


def assert_same_step(stock, fused, compute_loss, tolerance=1e-4):
    """Assert that the loss and the gradients agree, relative to the largest magnitude in each tensor."""
    expected = compute_loss_and_gradients(stock, compute_loss)
    actual = compute_loss_and_gradients(fused, compute_loss)
    assert actual.keys() == expected.keys()
    for name in expected:
        atol = tolerance * (expected[name].abs().max().item() + 1e-2)
        assert_close(actual[name], expected[name], rtol=0, atol=atol, msg=lambda text, name=name: f"{name}: {text}")
