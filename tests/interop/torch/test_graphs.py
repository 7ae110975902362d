"""torch.compile, torch.export, ONNX and the older tracers give the eager values and derivatives."""

import gc
import io
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nonlin as nl
import nonlin.torch as nlt
from nonlin import ops
from nonlin.interop.torch import custom_op
from tests.interop.torch.function_module import FunctionModule
from tests.support import list_activations

ELEMENTWISE = list_activations("elementwise")
DYNAMIC_BATCH = torch.export.Dim.DYNAMIC


@nl.activation
def positive_sqrt(x):
    return ops.where(x > 0, ops.sqrt(x), 0)


def make_batch(row_count=3):
    """The first row has equal elements, and the second has points where derivatives are discontinuous."""
    return torch.cat([torch.zeros(1, 6), torch.tensor([[-3, -1, 0.5, 1, 3, 6]]), torch.randn(row_count - 2, 6)])


def apply_mixed_calls(x):
    loss = nl.cross_entropy(x, (x[:, 0] > 0).long(), label_smoothing=0.1)
    return nl.relu(x), nl.softmax(x, where=x > -1), nl.sparsemax(x), positive_sqrt(x), loss


def assert_matches_eager(traced, eager, x):
    x.requires_grad_()
    for actual, expected in zip(traced(x), eager(x), strict=True):
        cotangent = torch.randn_like(expected)
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(y, x, cotangent, retain_graph=True) for y in (actual, expected)))


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    with torch._functorch.config.patch(donated_buffer=False):  # so that a graph can be differentiated twice
        yield


def test_inductor_matches_eager():
    assert_matches_eager(torch.compile(apply_mixed_calls, fullgraph=True), apply_mixed_calls, make_batch())


def test_dynamic_batch_size_does_not_recompile():
    layers = (
        nlt.ReLU(True),
        nlt.PReLU(6),
        nlt.ELU(0.3, True),
        nlt.Swish(learn="beta", channels=6),
        nlt.GLU(),
        nlt.Softmax(1),
    )
    model = nn.Sequential(nn.Linear(6, 6), *layers)

    def compute_loss(x):
        return [nl.mse(model(x), x[:, :3])]

    compiled = torch.compile(compute_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_matches_eager(compiled, compute_loss, make_batch(4))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_eager(compiled, compute_loss, make_batch(7))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`:FutureWarning")  # PyTorch's own forward mode calls it
def test_compiled_jvp_and_vmap_of_grad_use_declared_derivatives():
    def compute_derivatives(x):
        _, tangent = torch.func.jvp(nl.relu, (x,), (x + 1,))
        return tangent, torch.func.vmap(torch.func.grad(nl.relu))(x)

    x = torch.tensor([-1.0, 0, 2])
    forward, reverse = torch.compile(compute_derivatives, fullgraph=True, backend="aot_eager")(x)
    assert forward.tolist() == [0, 0, 3]
    assert reverse.tolist() == [0, 0, 1]


def test_dynamo_does_not_trace_the_backward_of_an_eager_call():
    x = torch.randn(3, requires_grad=True)
    graphs = []
    loss = nl.tanh(x).sum() + nl.tanh(x, bias=x).sum()
    torch.compile(lambda: loss.backward(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert not graphs
    assert_close(x.grad, 1 / x.cosh() ** 2 + 2 / (2 * x).cosh() ** 2)


@pytest.mark.slow
def test_first_call_can_be_compiled():
    code = "import nonlin, torch; torch.compile(lambda x: nonlin.gelu(x), fullgraph=True)(torch.ones(3))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "functions",
    [[nl.relu, nl.softplus, nl.hardtanh, nl.softshrink], pytest.param(ELEMENTWISE, marks=pytest.mark.slow)],
    ids=["some", "all"],
)
def test_compiled_and_exported_derivatives_match_eager_at_kinks(functions):
    model = FunctionModule(lambda x: [function(x) for function in functions])
    assert_matches_eager(torch.compile(model, fullgraph=True, backend="aot_eager"), model, make_batch())
    assert_matches_eager(torch.export.export(model, (make_batch(),), strict=True).module(), model, make_batch())


def test_exported_program_has_no_nonlin_operators():
    program = torch.export.export(
        FunctionModule(apply_mixed_calls), (make_batch(),), dynamic_shapes=[{0: DYNAMIC_BATCH}]
    )
    assert not any("nonlin" in str(node.target) for node in program.graph.nodes)
    file = io.BytesIO()
    torch.export.save(program, file)
    assert_matches_eager(torch.export.load(io.BytesIO(file.getvalue())).module(), apply_mixed_calls, make_batch(5))


def test_export_under_no_grad_omits_higher_derivatives():
    with torch.no_grad():
        program = torch.export.export(FunctionModule(nl.lisht), (make_batch(),))
    assert (
        len(program.graph.nodes) < len(torch.export.export(FunctionModule(nl.lisht), (make_batch(),)).graph.nodes) / 2
    )
    x = make_batch()
    assert_close(program.module()(x), x * x.tanh())
    (gradient,) = torch.autograd.grad(program.module()(x.requires_grad_()).sum(), x, create_graph=True)
    assert_close(gradient, x.tanh() + x / x.cosh() ** 2)
    assert torch.autograd.grad(gradient.sum(), x)[0].isnan().all()


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_export_keeps_surrogate_derivatives_and_stop_gradient(grad_mode):
    spike = nl.activation(lambda x: x >= 0, derivative=lambda x: 1 / (1 + x * x))
    scaled = nl.activation(lambda x: x * ops.stop_gradient(x))
    centered = nl.activation(lambda x: x - ops.stop_gradient(ops.mean(x)))
    x = make_batch()
    with grad_mode():
        program = torch.export.export(FunctionModule(lambda x: (spike(x), scaled(x), centered(x))), (x,))
    values = (x >= 0).float(), x * x, x - x.mean(-1, keepdim=True)
    derivatives = 1 / (1 + x * x), x.clone(), torch.ones_like(x)
    for y, value, derivative in zip(program.module()(x.requires_grad_()), values, derivatives, strict=True):
        assert_close(y, value)
        assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], derivative)


def test_compiled_graph_runs_after_its_activation_is_freed():
    activation = nl.activation(lambda x: ops.sin(x) * ops.exp(-0.41 * x * x))
    operation = weakref.ref(activation.operation)
    initial_keys = set(custom_op._kernels)
    x = torch.randn(100, 100, requires_grad=True)
    y = torch.compile(lambda function, x: function(x), fullgraph=True, backend="aot_eager")(activation, x)
    keys = set(custom_op._kernels) - initial_keys
    assert len(keys) == 2  # forward and backward
    del activation
    torch.compiler.reset()
    for _ in range(3):
        gc.collect()
    assert operation() is None
    assert keys.isdisjoint(custom_op._kernels)
    expected = (x.cos() - 0.82 * x * x.sin()) * (-0.41 * x * x).exp()
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


def test_patched_model_exports_to_standard_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    model = nn.Sequential(nn.Linear(6, 6), nn.GELU(), nn.PReLU(6), nn.ReLU(True), nn.Softmax(1)).eval()
    nlt.patch(model)
    nlt.patch(model, {"relu": nl.elu, "softmax": nl.sparsemax})
    exported = torch.onnx.export(
        model, (make_batch(),), dynamic_shapes=[{0: DYNAMIC_BATCH}], opset_version=20, verbose=False
    )
    nodes = exported.model_proto.graph.node
    x = make_batch(5)
    assert {node.domain for node in nodes} == {""}
    assert {"Gelu", "PRelu"} <= {node.op_type for node in nodes}
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    assert_close(torch.from_numpy(session.run(None, {"input": x.numpy()})[0]), model(x))


def build_traceable_model():
    return nn.Sequential(nlt.PReLU(6), nlt.Activation("relu"), nlt.SwiGLU(), nlt.Softmax(1))


def test_fx_symbolic_trace_matches_eager():
    model = build_traceable_model()
    assert_matches_eager(torch.fx.symbolic_trace(model), model, make_batch(4))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace:DeprecationWarning")
def test_jit_trace_matches_eager_and_rejects_loops():
    model = build_traceable_model()
    assert_matches_eager(torch.jit.trace(model, make_batch()), model, make_batch(4))
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.trace(nlt.Sparsemax(), make_batch())


def test_bound_and_unbound_methods_compile_without_graph_breaks():
    bound = nl.tanh.derivative
    x = make_batch()

    def call_methods(x):
        loss, gradient = nl.mse.value_and_grad(x, torch.zeros_like(x))
        return nl.tanh.vjp(x, x), bound(x), nl.tanh.jvp(*(x, x)), loss, gradient

    derivative = 1 / x.cosh() ** 2
    for function in (call_methods, call_methods, torch.compile(call_methods, fullgraph=True, backend="aot_eager")):
        assert_close(function(x), (x * derivative, derivative, x * derivative, x.square().mean(), 2 * x / x.numel()))
    for function, expected in ((nl.tanh, x.tanh()), (bound, derivative)):
        assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), expected)
