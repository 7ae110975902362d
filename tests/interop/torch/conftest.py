import pytest
import torch


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def raise_on_warnings():
    """Override the parent directory's fixture, because PyTorch's tracers emit their own `UserWarning`s."""
