"""The choice between the custom operator, ATen operators and decomposed operations, and the logging of its reason."""

import logging
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import nonlin as nl
import nonlin.torch as nlt
from nonlin import ops
from nonlin.interop.torch import devices
from tests.interop.torch.function_module import FunctionModule
from tests.support import run_python

SPECIAL_VALUES = torch.tensor([-torch.inf, -1e30, -100, -9, 0, 9, 1e30, torch.inf, torch.nan])


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators.append(str(func))
        return func(*args, **kwargs or {})


def test_dispatch_mode_sees_one_custom_operator():
    x = torch.randn(5)
    with OperatorRecorder() as mode:
        nl.gelu(x)
    assert mode.operators == ["nonlin.launch.default"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_kernels_are_bitwise_equal_to_eager_in_channels_last_layout(dynamic):
    def step(x, weight, target):
        hidden = nl.gelu(x, bias=weight[:, None, None])
        return nl.cross_entropy(nl.rms_norm(hidden, 1, weight=weight[:, None, None]), target, axis=1), hidden

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    weight = torch.randn(16, requires_grad=True)
    for batch_size in (6, 7) if dynamic else (6,):
        x = (3 * torch.randn(batch_size, 16, 12, 12)).to(memory_format=torch.channels_last).requires_grad_()
        target = torch.ones(batch_size, 12, 12).long()
        loss, hidden = compiled(x, weight, target)
        expected_loss, expected_hidden = step(x, weight, target)
        assert torch.equal(hidden, expected_hidden)
        assert hidden.stride() == x.stride()
        assert_close(loss, expected_loss)
        assert_close(torch.autograd.grad(loss, (x, weight)), torch.autograd.grad(expected_loss, (x, weight)))


@pytest.mark.parametrize("repeat_count", [1, 2000])
def test_compiled_special_values_match_eager(repeat_count):
    def apply_activations(x):
        activations = nl.relu, nl.gelu, nl.silu, nl.softplus, nl.mish
        return [activation(x) for activation in activations] + [nl.softmax(x[:, None])]

    torch.compiler.reset()
    x = SPECIAL_VALUES.repeat(repeat_count)
    assert_close(
        torch.compile(apply_activations, fullgraph=True, backend="aot_eager")(x), apply_activations(x), equal_nan=True
    )


@pytest.mark.filterwarnings("ignore:`torch.jit.script`:FutureWarning")  # PyTorch's own forward mode calls it
def test_compiled_jvp_and_vmap_of_grad_on_large_tensors():
    def compute_derivatives(x):
        _, tangent = torch.func.jvp(nl.tanh, (x,), (x,))
        return tangent, torch.func.vmap(torch.func.grad(lambda x: nl.tanh(x).sum()))(x)

    x = torch.randn(3, 9000)
    assert_close(
        torch.compile(compute_derivatives, fullgraph=True, backend="aot_eager")(x), (x / x.cosh() ** 2, x.cosh() ** -2)
    )


@pytest.mark.parametrize("name", [name for name, activation in nl.catalog().items() if activation.kind != "loss"])
def test_meta_tensors_preserve_dtype(name):
    activation = nl.get(name)
    inputs = [torch.empty(2, 3, device="meta", dtype=torch.half)] * len(activation.operation.data)
    assert activation(*inputs).dtype is torch.half


EXPORT_CASES = {  # name: (function, maximum number of graph nodes)
    "gelu": (partial(nl.gelu, bias=0.5), 2),
    "elu": (nlt.Activation("elu(alpha=0.5)"), 1),
    "in place": (lambda x: nl.tanh(y := x + 1, out=y), 4),
    "gated": (lambda x: nl.gated(nl.mish)(x, x), 2),
    "softmax": (lambda x: nl.softmax(x, where=x > 0, temperature=2), 12),
    "log_softmax": (lambda x: nl.log_softmax(x, where=x > 0).exp(), 12),
    "logsumexp": (lambda x: nl.logsumexp(x, 0, where=x < 9).exp(), 12),
    "layer_norm": (lambda x: nl.layer_norm(x, weight=x[0]), 2),
    "cross_entropy": (lambda x: nl.cross_entropy(x, torch.tensor([1, -100])), 8),
}


@pytest.mark.parametrize("name", EXPORT_CASES)
def test_export_uses_aten_operators(name):
    function, max_node_count = EXPORT_CASES[name]
    x = torch.tensor([[-1.0, -2, -3], [0.5, -1, 2]], requires_grad=True)
    program = torch.export.export(FunctionModule(function), (x,))
    assert sum(node.op == "call_function" for node in program.graph.nodes) <= max_node_count
    actual = program.module()(x)
    expected = function(x)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sin().sum(), x), torch.autograd.grad(expected.sin().sum(), x))


def test_declared_derivative_disables_the_aten_fallback_in_export():
    surrogate_relu = nl.relu.bind()
    surrogate_relu.declare()(lambda x: ops.where(x > 0, 1, 0.5))
    x = -torch.ones(2, requires_grad=True)
    y = torch.export.export(FunctionModule(surrogate_relu), (x,)).module()(x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0.5, 0.5]


def test_exported_derivatives_are_correct_to_order_four_and_then_nan():
    sine = nl.activation(lambda x: ops.sin(2 * x))
    x = torch.linspace(0.1, 1, 4).double().requires_grad_()
    y = torch.export.export(FunctionModule(sine), (x,)).module()(x)
    for order in range(1, 6):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        expected = 2**order * (2 * x + order * torch.pi / 2).sin()
        assert_close(y, expected if order < 5 else expected * torch.nan, equal_nan=True)


def test_jagged_tensor_preserves_lengths():
    x = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(5, 2)], layout=torch.jagged)
    assert_close(nl.tanh(x).to_padded_tensor(0.0), x.tanh().to_padded_tensor(0.0))


def test_fixed_arrays_and_initial_values_survive_the_meta_device():
    with torch.device("meta"):
        module = nlt.Activation(nl.dyt, learn=["alpha"], alpha=2, scale=np.array([1.0, 3.0]))
    assert module.alpha.is_meta
    module.to_empty(device="cpu").double().reset_parameters()
    x = torch.ones(2).double()
    assert_close(module(x), (2 * x).tanh() * torch.tensor([1, 3]))
    assert list(module.state_dict()) == ["alpha"]
    assert module.scale.dtype is torch.float64


def test_unusable_triton_warns_once(monkeypatch):
    def raise_compiler_error(device):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "find_spec", lambda name: True)
    monkeypatch.setattr(devices, "_launch_test_kernel", raise_compiler_error)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert not any(devices.has_kernels(torch.device("cuda", 77)) for _ in range(2))
    assert ["C compiler" in str(warning.message) for warning in caught] == [True]


def test_dtensor_values_and_gradients_match_local_ones():
    program = """
        import torch, torch.distributed as dist, nonlin as nl
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
        x = torch.randn(4, 5)
        target = torch.tensor([0, 4, 1, -100])
        mesh = init_device_mesh("cpu", (1,))
        functions = (
            lambda x, target: nl.cross_entropy(x, target),
            lambda x, target: nl.cross_entropy(x, target, z_loss=0.1),
            lambda x, _: nl.softmax(nl.gelu(x)),
            lambda x, _: nl.lisht(x),
        )
        for function in functions:
            sharded_x = distribute_tensor(x, mesh, [Shard(0)]).requires_grad_()
            local_x = x.clone().requires_grad_()
            actual = function(sharded_x, distribute_tensor(target, mesh, [Shard(0)])).full_tensor()
            expected = function(local_x, target)
            actual.square().sum().backward()
            expected.square().sum().backward()
            torch.testing.assert_close((actual, sharded_x.grad.full_tensor()), (expected, local_x.grad))
        print("passed")
    """
    assert run_python(program, GLOO_SOCKET_IFNAME="lo") == "passed"


def test_forked_child_does_not_deadlock_and_new_thread_respects_thread_count():
    program = """
        import os, signal, threading, torch, nonlin as nl
        x = torch.randn(1000, 1000).exp()  # This starts OpenMP's threads before nonlin's first call.
        child_pid = os.fork()
        if child_pid == 0:
            signal.alarm(60)
            nl.gelu(x)
            os._exit(0)
        torch.set_num_threads(1)
        nl.gelu(x)
        def run_in_thread():
            initial_thread_count = len(os.listdir("/proc/self/task"))
            nl.gelu(x)
            _, child_status = os.waitpid(child_pid, 0)
            print(child_status, len(os.listdir("/proc/self/task")) - initial_thread_count)
        threading.Thread(target=run_in_thread).start()
    """
    assert run_python(program) == "0 0"


def call_on_meta_device(activation):
    activation(torch.ones(3, device="meta"))


def call_with_make_fx(activation):
    make_fx(lambda x: activation(x))(torch.ones(3))


def call_with_functionalize(activation):
    with OperatorRecorder():  # Without functionalize, a dispatch mode would see the custom operator.
        torch.func.functionalize(lambda x: activation(x))(torch.ones(3))


def call_with_compile(activation):
    torch.compiler.reset()
    torch.compile(lambda x: activation(x), fullgraph=True, backend="aot_eager")(torch.ones(3))


def call_with_lazy_negation(activation):
    activation(torch.tensor([1j]).conj().imag)


@pytest.mark.parametrize(
    ("call", "has_aten_operator", "message"),
    [
        (call_on_meta_device, True, "using ATen operators for gelu: there are no kernels for device meta"),
        (call_with_make_fx, True, "using ATen operators for gelu: the recorded graph must run without nonlin"),
        (call_on_meta_device, False, "using decomposed operations: there are no kernels for device meta"),
        (call_with_make_fx, False, "using decomposed operations: the recorded graph must run without nonlin"),
        (call_with_functionalize, False, "using decomposed operations: torch.func.functionalize is active"),
        (call_with_compile, False, "using decomposed operations: the call is small or memory-bound"),
        (call_with_lazy_negation, False, "using decomposed operations: a CPU kernel cannot read an operand"),
    ],
)
def test_fallback_logs_its_reason(call, has_aten_operator, message, caplog):
    caplog.set_level(logging.DEBUG, "nonlin.interop")
    call(nl.gelu if has_aten_operator else nl.activation(lambda x: x * x))
    assert message in caplog.text


def test_kernel_call_logs_no_fallback(caplog):
    caplog.set_level(logging.DEBUG, "nonlin.interop")
    nl.gelu(torch.ones(3, requires_grad=True)).sum().backward()
    assert not caplog.records
