"""An in-place call that PyTorch rejects leaves its operand unchanged."""

import pytest
import torch

import nonlin as nl

VALUES = [-1.0, 2.0, -3.0, 4.0]


def make_leaf():
    return torch.tensor(VALUES, requires_grad=True)


def make_in_mode(mode, make_tensor):
    with mode():
        return make_tensor()


UNMODIFIABLE_TENSORS = {
    "leaf": make_leaf,
    "view of a leaf": lambda: make_leaf()[:],
    "output of a multi-view operator": lambda: (make_leaf() * 1).chunk(1)[0],
    "view created under no_grad": lambda: make_in_mode(torch.no_grad, lambda base=make_leaf() * 1: base[:]),  # noqa: B008
    "inference tensor": lambda: make_in_mode(torch.inference_mode, lambda: torch.tensor(VALUES)),
}


@pytest.mark.parametrize("make_tensor", UNMODIFIABLE_TENSORS.values(), ids=UNMODIFIABLE_TENSORS)
@pytest.mark.parametrize("activation", [nl.relu, nl.gelu, nl.softmax], ids=repr)
def test_rejected_call_does_not_modify_its_operand(activation, make_tensor):
    with pytest.raises(RuntimeError):
        torch.relu_(make_tensor())
    for _ in range(3):
        x = make_tensor()
        with pytest.raises(RuntimeError):
            activation(x, out=x)
        assert x.tolist() == VALUES
