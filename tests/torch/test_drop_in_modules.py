"""A drop-in module accepts and rejects the same inputs as its `torch.nn` class, with equal result dtype and shape."""

import copy
import inspect
import itertools
import logging

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import nonlin as nl
import nonlin.torch as nlt
from nonlin.torch import drop_in_base

pytestmark = pytest.mark.filterwarnings("ignore")

DROP_IN_NAMES = sorted(set(nlt.__all__) & set(dir(nn)) - {"init"})
CONSTRUCTOR_ARGUMENTS = {
    "Threshold": (0.5, 2),
    "LayerNorm": (4,),
    "RMSNorm": (4,),
    "Softmax": (-1,),
    "LogSoftmax": (-1,),
    "Softmin": (1,),
}
OPERATOR_NAMES = {
    *("celu", "elu", "gelu", "glu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "logsigmoid"),
    *("mish", "relu", "relu6", "selu", "silu", "softplus", "softshrink", "softsign", "tanhshrink", "threshold"),
}


def call_or_return_error(module, *inputs):
    """Call `module` on copies of `inputs`, and return its result or the exception that it raised."""
    try:
        return module(*(x.clone() if isinstance(x, torch.Tensor) else x for x in inputs))
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError, AttributeError) as error:
        return error


def convert_to_comparable_layout(tensor):
    if tensor.is_nested:
        return torch.cat([row.ravel() for row in tensor.unbind()])
    return tensor.to_dense() if tensor.is_mkldnn else tensor


def assert_same_behavior(reference, drop_in, *inputs):
    """Assert that both modules raise, or that their results have the same metadata and values."""
    expected = call_or_return_error(reference, *inputs)
    actual = call_or_return_error(drop_in, *inputs)
    assert isinstance(actual, Exception) == isinstance(expected, Exception), (actual, expected, inputs)
    if isinstance(expected, Exception):
        return

    assert (actual.dtype, actual.layout, actual.device) == (expected.dtype, expected.layout, expected.device)
    actual = convert_to_comparable_layout(actual)
    expected = convert_to_comparable_layout(expected)
    assert actual.shape == expected.shape
    if not expected.is_cpu:
        return
    if expected.is_floating_point() and expected.layout is torch.strided and expected.isnan().any():
        return  # nonlin's special values differ from PyTorch's by design.

    has_16_bit_tensor = any(x.element_size() == 2 for x in (*inputs, actual))
    tolerances = {"rtol": 0.03, "atol": 0.03} if has_16_bit_tensor else {}
    assert_close(actual, expected, equal_nan=True, **tolerances)


def build_module_pair(name, *args, **keywords):
    """Return the `torch.nn` module and the drop-in module of class `name`, with equal state."""
    reference = getattr(nn, name)(*args, **keywords).eval()
    drop_in = getattr(nlt, name)(*args, **keywords).eval()
    drop_in.load_state_dict(reference.state_dict())
    return reference, drop_in


def get_operator_name(op_info):
    return op_info.name.removeprefix("nn.functional.")


def generate_tensor_variants():
    """Yield tensors of many dtypes, shapes, devices and layouts."""
    x = torch.linspace(-3, 3, 24).reshape(2, 3, 4)
    for dtype in (torch.half, torch.double, torch.int32, torch.bool, torch.complex64):
        yield x.to(dtype)
    yield from (x, x[0, 0, 0], x[:0], x[..., :0], x[0, 0])
    yield from (x.to("meta"), x.to_sparse(), x[0].to_sparse_csr(), x.to_mkldnn())
    yield torch.quantize_per_tensor(x, 0.1, 128, torch.quint8)
    for layout in (torch.strided, torch.jagged):
        yield torch.nested.nested_tensor([x[0], x[1, :2]], layout=layout)


@pytest.mark.parametrize(
    "module_info", [info for info in module_db if info.module_cls.__name__ in DROP_IN_NAMES], ids=lambda info: info.name
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_matches_torch_on_its_module_samples(module_info, dtype):
    samples = module_info.module_inputs_func(
        module_info, device="cpu", dtype=dtype, requires_grad=False, training=False
    )
    for sample in samples:
        arguments = sample.constructor_input
        reference, drop_in = build_module_pair(module_info.module_cls.__name__, *arguments.args, **arguments.kwargs)
        assert_same_behavior(reference.to(dtype), drop_in.to(dtype), *sample.forward_input.args)


@pytest.mark.parametrize(
    "op_info", [info for info in op_db if get_operator_name(info) in OPERATOR_NAMES], ids=lambda info: info.name
)
def test_matches_torch_on_its_operator_samples(op_info):
    lowercase_name = get_operator_name(op_info).replace("_", "")
    (name,) = (name for name in DROP_IN_NAMES if name.lower() == lowercase_name)
    for dtype in (torch.float32, torch.int64):
        for sample in op_info.sample_inputs("cpu", dtype):
            if sample.kwargs.get("min_val", 0) >= sample.kwargs.get("max_val", 1):
                continue  # The constructor of Hardtanh rejects these.
            assert_same_behavior(*build_module_pair(name, *sample.args, **sample.kwargs), sample.input)


@pytest.mark.parametrize("name", [name for name in DROP_IN_NAMES if not name.endswith("Loss")])
@pytest.mark.parametrize("autocast", [False, True])
def test_matches_torch_for_every_dtype_shape_and_layout(name, autocast):
    with torch.autocast("cpu", enabled=autocast):
        for x in generate_tensor_variants():
            assert_same_behavior(*build_module_pair(name, *CONSTRUCTOR_ARGUMENTS.get(name, ())), x)


@pytest.mark.parametrize("name", [name for name in DROP_IN_NAMES if name.endswith("Loss")])
@pytest.mark.parametrize("autocast", [False, True])
def test_loss_matches_torch_for_every_target_dtype_and_shape(name, autocast):
    x = torch.rand(3, 3)
    input_dtypes = (torch.float32, torch.bfloat16, torch.float64, torch.int64)
    target_dtypes = (*input_dtypes, torch.int32, torch.uint8, torch.bool)
    targets = (x, x[0] * 3, x[0] * 3 + 9, x[:2], x[0, 0])
    with torch.autocast("cpu", enabled=autocast):
        for input_dtype, target_dtype, target in itertools.product(input_dtypes, target_dtypes, targets):
            assert_same_behavior(*build_module_pair(name), x.to(input_dtype), target.to(target_dtype))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Hardshrink", [-1]),
        ("Softshrink", [-1]),
        ("CELU", [0]),
        ("ELU", [torch.inf]),
        ("Softplus", [0]),
        ("Softplus", [-2]),
        ("RReLU", [0.5, 0.1]),
        ("Softmax", [7]),
        ("GELU", ["erf"]),
        ("PReLU", [5]),
        ("LayerNorm", [5]),
        ("LayerNorm", [4, -1.0]),
    ],
    ids=str,
)
def test_matches_torch_for_out_of_domain_parameters(name, arguments):
    assert_same_behavior(*build_module_pair(name, *arguments), torch.linspace(-3, 3, 8).reshape(2, 4))


def test_fallback_after_value_error_logs_reason(caplog):
    with caplog.at_level(logging.DEBUG, drop_in_base.__name__):
        nlt.Hardshrink(-1)(torch.ones(3))
    (message,) = (record.getMessage() for record in caplog.records if record.name == drop_in_base.__name__)
    assert "Hardshrink falls back to torch.nn" in message
    assert "lambd" in message


def test_other_exceptions_do_not_trigger_fallback(monkeypatch):
    def raise_runtime_error(self, input):
        raise RuntimeError("kernel failure")

    monkeypatch.setattr(nlt.ReLU, "_compute_output", raise_runtime_error)
    with pytest.raises(RuntimeError, match="kernel failure"):
        nlt.ReLU()(torch.ones(3))


def test_mse_rejects_target_that_would_broadcast_prediction():
    for dtype in (torch.float32, torch.float64):
        with pytest.raises(ValueError, match="does not broadcast"):
            nlt.MSELoss()(torch.ones(3), torch.ones(3, 1, dtype=dtype))


def test_function_dtypes_match_torch_under_cuda_autocast():
    references = {
        nl.softplus: nn.functional.softplus,
        nl.exponential: torch.exp,
        nl.relu_squared: lambda x: x.relu() ** 2,
        nl.gelu: nn.functional.gelu,
        nl.softmax: nn.Softmax(-1),
        nlt.Softplus(): nn.Softplus(),
    }
    with FakeTensorMode():
        x = torch.empty(2, 4, dtype=torch.half, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            actual = [function(x).dtype for function in references]
            expected = [reference(x).dtype for reference in references.values()]
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert actual == expected


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Hardswish(), nn.LeakyReLU(), nn.ELU(), nn.Sigmoid()], ids=str)
def test_patched_model_quantizes_like_original(activation):
    from torch.ao import quantization

    original = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4), activation, quantization.DeQuantStub()).eval()
    original.qconfig = quantization.get_default_qconfig()
    x = torch.randn(9, 4)
    patched = copy.deepcopy(original)
    nlt.patch(patched)

    observed_models = [quantization.prepare(model) for model in (original, patched)]
    assert_close(*(model(x) for model in observed_models))
    assert_close(*(quantization.convert(model)(x) for model in observed_models))


def test_out_of_domain_parameter_falls_back_under_torch_compile():
    x = torch.linspace(-3, 3, 8)
    compiled = torch.compile(nlt.Hardshrink(-1), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), nn.Hardshrink(-1)(x))


@pytest.mark.parametrize("name", DROP_IN_NAMES)
def test_forward_accepts_torch_keyword_names(name):
    reference, drop_in = build_module_pair(name, *CONSTRUCTOR_ARGUMENTS.get(name, ()))
    keywords = {keyword: torch.rand(2, 3, 4) for keyword in inspect.signature(reference.forward).parameters}
    assert_close(drop_in(**keywords), reference(**keywords))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_result_dtype_under_autocast_matches_torch(device, dtype, monkeypatch):
    # Without this, the drop-in modules would fall back to torch.nn for fake tensors.
    monkeypatch.setattr(drop_in_base, "PLAIN_TENSOR_TYPES", (FakeTensor,))
    cases = [(name, CONSTRUCTOR_ARGUMENTS.get(name, ())) for name in DROP_IN_NAMES]
    cases += [("Softplus", (1, 10)), ("Softplus", (-1,))]

    def get_result_dtype(library, name, arguments):
        options = {"device": device} if name in ("PReLU", "LayerNorm", "RMSNorm") else {}
        module = getattr(library, name)(*arguments, **options).eval()
        x = torch.empty(2, 3, 4, dtype=dtype, device=device)
        inputs = (x, x) if name.endswith("Loss") else (x,)
        return getattr(call_or_return_error(module, *inputs), "dtype", None)

    torch.set_autocast_enabled(device, True)  # torch.autocast disables itself on a machine without CUDA.
    try:
        with FakeTensorMode(), torch.no_grad():
            expected = {case: get_result_dtype(nn, *case) for case in cases}
            actual = {case: get_result_dtype(nlt, *case) for case in cases}
    finally:
        torch.set_autocast_enabled(device, False)
    assert expected["ReLU", ()] == dtype
    assert actual == expected
