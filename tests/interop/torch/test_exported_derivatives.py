"""An exported program has correct second derivatives, which a gradient penalty needs."""

import pytest
import torch
import torch.nn.functional as F

import nonlin as nl
from tests.interop.torch.function_module import FunctionModule

TARGET = torch.tensor([0, 2])
CASES = {
    "gelu": (lambda x: nl.gelu(x), F.gelu),
    "swiglu": (lambda x: nl.swiglu(x, x.flip(0)), lambda x: F.silu(x) * x.flip(0)),
    "softmax": (lambda x: nl.softmax(x), lambda x: x.softmax(-1)),
    "cross_entropy": (lambda x: nl.cross_entropy(x, TARGET), lambda x: F.cross_entropy(x, TARGET)),
}


@pytest.mark.parametrize("name", CASES)
def test_exported_hessian_matches_pytorch(name):
    function, reference = CASES[name]
    x = torch.tensor([[-1.5, 0.0, 0.5], [2.0, -0.25, 1.0]], dtype=torch.float64)
    exported = torch.export.export(FunctionModule(function), (x,)).module()
    actual = torch.autograd.functional.hessian(lambda x: exported(x).sin().sum(), x)
    expected = torch.autograd.functional.hessian(lambda x: reference(x).sin().sum(), x)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)
