"""Tensor dtypes, layouts, memory reuse, subclasses and invalid arguments."""

import io
import multiprocessing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import nonlin as nl

POOLED_SIZE = 2**21  # float32 elements: large enough for the memory pool


@settings(max_examples=25, deadline=None)
@given(st.permutations(range(3)), st.tuples(*[st.integers(0, 5)] * 3), st.integers(1, 2), st.integers(-3, 2))
def test_strided_layouts_match_pytorch(order, shape, step, axis):
    x = torch.randn(shape, dtype=torch.float64).permute(order)[..., ::step].requires_grad_()
    cotangent = torch.randn(x.shape[1:], dtype=torch.float64).expand(x.shape)
    for actual, expected in [(nl.silu(x), F.silu(x)), (nl.softmax(x, axis), x.softmax(axis))]:
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual, x, cotangent), torch.autograd.grad(expected, x, cotangent))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_float_dtypes_are_preserved_and_rounded_once(dtype):
    x = torch.randn(5, 7).to(dtype).requires_grad_()
    target = torch.arange(5)
    for function, reference in [
        (nl.silu, F.silu),
        (lambda x: nl.cross_entropy(x, target), lambda x: F.cross_entropy(x, target)),
    ]:
        y = function(x)
        exact = reference(x.double())
        max_ulp = 8 if dtype is torch.float32 else 1
        tolerances = {"rtol": max_ulp * torch.finfo(dtype).eps, "atol": 1e-7}
        assert_close(y, exact.to(dtype), **tolerances)
        assert_close(*(torch.autograd.grad(value.sum(), x) for value in (y, exact)), **tolerances)


def test_dtype_promotion():
    x = torch.ones(3)
    double = torch.ones(3, dtype=torch.float64)
    assert nl.relu(torch.tensor([1, -2])).dtype == nl.relu(x > 0).dtype == torch.float32
    assert nl.prelu(x, double[0]).dtype == nl.prelu(x, [0.1, 0.2, 0.3]).dtype == torch.float32
    assert nl.prelu(x, double).dtype == nl.gelu(x, bias=np.ones(3)[::-1]).dtype == torch.float64
    assert nl.prelu(-double, [0.1, 0.2, 0.3]).tolist() == [-0.1, -0.2, -0.3]
    assert_close(nl.swiglu(np.ones(3, np.float32), x), F.silu(x))


def test_class_weights_keep_double_precision():
    x = torch.randn(9, 4).double()
    target = torch.randint(4, (9,))
    weight = torch.rand(4, dtype=torch.float64)
    assert_close(nl.cross_entropy(x, target, weight=weight), F.cross_entropy(x, target, weight), rtol=1e-14, atol=0)


def test_call_arguments_override_bound_parameters():
    x = torch.tensor([-1.0])
    bound = nl.leaky_relu.bind(0.5)
    for _ in range(3):
        assert [bound(x, 0.25).item(), bound(x).item(), bound(x, bias=-1).item()] == [-0.25, -0.5, -1]
        assert bound(x, 0.01).item() == pytest.approx(-0.01)
        assert nl.relu(x).item() == 0
        assert nl.relu(torch.tensor([-2j]).conj().imag).item() == 2  # negated lazily


def test_autocast_matches_pytorch_dtypes_and_values():
    x = torch.randn(4, 4, requires_grad=True)
    weight = torch.rand(4, requires_grad=True)
    with torch.autocast("cpu"):
        z = x @ x
        y = nl.prelu(z, weight)
        loss = nl.cross_entropy(z, torch.arange(4))
        assert_close(y, F.prelu(z, weight))
        assert_close(loss, F.cross_entropy(z, torch.arange(4)))
        assert nl.softmax(z).dtype == torch.bfloat16
    (y.sum() + loss).backward()
    assert_close(weight.grad, z.clamp(max=0).sum(0).float(), rtol=0.01, atol=0.01)


def test_channels_last_layout_is_preserved():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
    for y in nl.relu(x), nl.prelu(x, torch.rand(3, 1, 1)), nl.softmax(x, 1):
        assert y.stride() == torch.autograd.grad(y, x, y)[0].stride() == x.stride()


def test_meta_tensors_support_backward():
    x = torch.empty(3, 5, device="meta", dtype=torch.float16, requires_grad=True)
    loss = nl.cross_entropy(nl.entmax15(nl.gelu(x, bias=[0.0] * 5).half()), [0, 1, 2])
    loss.backward()
    assert (loss.shape, loss.dtype, x.grad.shape, x.grad.is_meta) == ((), torch.float16, (3, 5), True)


@pytest.mark.parametrize("name", nl.catalog())
def test_results_under_a_dispatch_mode_match_eager(name):
    function = nl.get(name)
    x = torch.tensor([[-100, -3, -1, -0.5, 0, 0, 1e-3, 1, 3, 6, 50]], dtype=torch.float64)
    operands = [x.requires_grad_()]
    if function.kind in ("gated", "loss"):
        operands.append(torch.rand_like(x))

    def step():
        y = function(*operands)
        return y, torch.autograd.grad(y, x, y.detach().cos())

    with FlopCounterMode(display=False):
        under_mode = step()
    assert_close(under_mode, step(), equal_nan=name in ("logit", "log1mexp"))  # These have poles among the inputs.


def test_inputs_and_pooled_outputs_are_resizable_and_serializable():
    x = torch.randn(POOLED_SIZE)
    for _ in range(3):
        y = nl.relu(x)
        assert y._base is None
        assert y.untyped_storage().nbytes() == y.nbytes
        file = io.BytesIO()
        torch.save(y.mul_(2), file)
        assert torch.equal(torch.load(io.BytesIO(file.getvalue())), 2 * x.relu())
        assert torch.equal(y.resize_(POOLED_SIZE + 8)[:POOLED_SIZE], 2 * x.relu())
    assert x.resize_(2 * POOLED_SIZE).numel() == 2 * POOLED_SIZE


STORAGE_REFERENCES = {  # name: function from an output to (an object that references its storage, its address)
    "tensor": lambda y: (y, y.data_ptr()),
    "view": lambda y: (y.detach()[5:], y.data_ptr()),
    "array": lambda y: (y.detach().numpy(), y.data_ptr()),
    "storage": lambda y: (y.untyped_storage(), y.data_ptr()),
    "graph": lambda y: (y.sum(), y.data_ptr()),
}


@pytest.mark.parametrize("reference_type", STORAGE_REFERENCES)
def test_pooled_storage_is_reused_only_when_unreferenced(reference_type):
    nl.release_memory()
    x = torch.randn(POOLED_SIZE, requires_grad=True)
    reference, address = STORAGE_REFERENCES[reference_type](nl.relu(x))
    other = nl.relu(x)
    assert other.data_ptr() != address
    del reference
    assert reference_type == "array" or nl.relu(x).data_ptr() == address


def test_output_storage_has_exactly_the_output_size():
    x = torch.randn(POOLED_SIZE + 64)
    nl.relu(x)
    y = nl.relu(x[:POOLED_SIZE])
    assert y.untyped_storage().nbytes() == y.nbytes
    assert nl.relu(x[:POOLED_SIZE]).data_ptr() != y.data_ptr()


def test_shared_storage_is_not_reused():
    x = torch.randn(POOLED_SIZE)
    assert nl.relu(x).share_memory_().is_shared()
    assert not nl.relu(x).is_shared()


def exit_with_comparison_status(x, expected):
    raise SystemExit(not np.array_equal(nl.gelu(x).numpy(), expected))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_openmp_matches_numpy_and_forked_child_does_not_deadlock():
    x = torch.randn(1001, 1003)
    expected = nl.gelu(x.numpy())
    assert np.array_equal(nl.gelu(x).numpy(), expected)
    assert np.array_equal(nl.softmax(x, 0).numpy(), nl.softmax(x.numpy(), 0))
    child = multiprocessing.get_context("fork").Process(
        target=exit_with_comparison_status, args=(x, expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_torch_function_mode_sees_one_call():
    class FunctionRecorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            functions.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.tensor([-1.0, 2.0])
    functions = []
    bound = nl.elu.bind(2)
    nl.gelu(x)
    with FunctionRecorder():
        nl.gelu(x)
        nl.swiglu(x, x)
        nl.softmax(x, 0)
        nl.mse(x, x)
        y = bound(x, alpha=1)
    assert functions == [nl.gelu, nl.swiglu, nl.softmax, nl.mse, bound]
    assert_close(y, F.elu(x))


def test_tensor_subclass_is_preserved():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(3)
    for y, expected in [(nl.tanh(x.as_subclass(Tagged)), x.tanh()), (nl.relu.derivative(x.as_subclass(Tagged)), x > 0)]:
        assert type(y) is Tagged
        assert_close(y.as_subclass(torch.Tensor), expected.float())


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_support_only_elementwise_activations(layout):
    x = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=layout)
    assert_close((nl.gelu(x) + x).unbind(), [F.gelu(component) + component for component in x.unbind()])
    with pytest.raises(TypeError, match="nested"):
        nl.softmax(x)


ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nl.relu(ONES * 1j), TypeError, "x must hold real numbers"),
        (lambda: nl.relu(ONES.to_sparse()), TypeError, "only dense"),
        (lambda: nl.gelu(ONES, bias="a"), TypeError, "bias"),
        (lambda: nl.gelu(ONES, bias=torch.ones(2)), ValueError, "bias has shape"),
        (lambda: nl.gelu(ONES, bias=ONES.to("meta")), ValueError, "bias.*on meta"),
        (lambda: nl.softplus(ONES, -ONES), ValueError, "beta > 0"),
        (lambda: nl.softmax(ONES, 2), ValueError, "axis 2"),
        (lambda: nl.softmax(ONES, where=ONES), TypeError, "boolean"),
        (lambda: nl.cross_entropy(ONES, torch.tensor([0, 3])), ValueError, "class index 3"),
        (lambda: nl.relu(ONES, out=ONES.double()), TypeError, "out has type"),
        (lambda: nl.relu(ONES, out=torch.ones(3)), ValueError, "out has shape"),
        (lambda: nl.relu(ONES, out=np.ones((2, 3))), TypeError, "out must be"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
