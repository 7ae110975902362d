"""Each private PyTorch name behaves as nonlin assumes. After a PyTorch upgrade, look at these failures first."""

import copy
import ctypes
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nonlin as nl
from nonlin.interop.torch import private_api
from tests.support import run_python

HOOK_TYPES = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


def call_inside(context):
    def run(function, x):
        with context():
            function(x)

    return run


def call_with_vmap(function, x):
    torch.func.vmap(function)(x)


def call_with_functionalize(function, x):
    torch.func.functionalize(function)(x)


def call_with_jit_trace(function, x):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    torch.jit.trace(function, x, check_trace=False)


def call_with_make_fx(function, x):
    make_fx(function)(x)


def call_with_pre_dispatch(function, x):
    make_fx(function, pre_dispatch=True)(x)


def call_with_export(function, x):
    class Wrapper(nn.Module):
        def forward(self, x):
            return function(x)

    torch.export.export(Wrapper(), (x,), strict=False)


call_with_dispatch_mode = call_inside(lambda: FlopCounterMode(display=False))
call_with_forward_ad = call_inside(forward_ad.dual_level)


def is_not_plain_eager_mode():
    return not private_api.is_plain_eager_mode()


def read_dispatch_mode_flag():
    lookup, name = private_api.DISPATCH_MODE_FLAG_LOOKUP
    return lookup(name)


def read_forward_ad_level():
    lookup, name = private_api.FORWARD_AD_LEVEL_LOOKUP
    return lookup(name) >= 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
@pytest.mark.parametrize(
    ("query", "run_in_mode"),
    [
        (private_api.are_functorch_transforms_active, call_with_vmap),
        (private_api.is_jit_tracing, call_with_jit_trace),
        (private_api.count_dispatch_modes, call_with_dispatch_mode),
        (private_api.is_torch_function_mode_enabled, call_inside(TorchFunctionMode)),
        (private_api.is_any_autocast_enabled, call_inside(lambda: torch.autocast("cpu"))),
        (private_api.is_forward_ad_active, call_with_forward_ad),
        (private_api.is_pre_dispatch_active, call_with_pre_dispatch),
        (private_api.is_proxy_mode_active, call_with_make_fx),
        (private_api.is_functionalize_active, call_with_functionalize),
        (private_api.has_tracing_context, call_with_export),
        (private_api.get_saved_tensors_hooks, call_inside(torch.autograd.graph.save_on_cpu)),
        (read_dispatch_mode_flag, call_with_dispatch_mode),
        (read_forward_ad_level, call_with_forward_ad),
        (is_not_plain_eager_mode, call_with_dispatch_mode),
        (is_not_plain_eager_mode, call_with_forward_ad),
        (is_not_plain_eager_mode, call_with_vmap),
        (is_not_plain_eager_mode, call_with_jit_trace),
    ],
)
def test_state_query_is_true_only_inside_its_mode(query, run_in_mode):
    results = []

    def record_query(x):
        results.append(bool(query()))
        return x

    run_in_mode(record_query, torch.ones(2))
    assert results == [True]
    assert not query()


def test_disable_dispatch_modes_empties_the_mode_stack():
    with FlopCounterMode(display=False), private_api.disable_dispatch_modes():
        assert private_api.count_dispatch_modes() == 0


@pytest.mark.parametrize("disable", [private_api.disable_torch_function, private_api.disable_torch_function_subclass])
def test_disabling_torch_function_bypasses_subclass_overrides(disable):
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(2).as_subclass(Subclass)
    assert type(x + 1) is Subclass
    with disable():
        assert type(x + 1) is torch.Tensor


@pytest.mark.parametrize("is_enabled", [False, True])
def test_set_forward_grad_enabled_controls_tangent_propagation(is_enabled):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        with private_api.set_forward_grad_enabled(is_enabled):
            y = x.exp()
        assert (forward_ad.unpack_dual(y).tangent is not None) == is_enabled


def test_export_traces_with_fake_tensors():
    inputs = []
    call_with_export(lambda x: inputs.append(x) or x, torch.ones(2))
    assert isinstance(inputs[0], private_api.FakeTensor | private_api.FunctionalTensor)
    assert private_api.is_fake_tensor(inputs[0])
    assert not private_api.is_fake_tensor(torch.ones(2))


def test_version_counts_in_place_operations():
    x = torch.ones(2)
    assert private_api.get_version(x) == 0
    assert private_api.get_version(x.add_(1)) == 1


def test_view_base_and_modifiability():
    x = torch.ones(2, 2, requires_grad=True).clone()
    assert private_api.get_view_base(x) is None
    assert private_api.get_view_base(x[0]) is x
    assert private_api.is_modifiable_view(x[0])
    assert not private_api.is_modifiable_view(x.unbind()[0])


def test_storage_use_count_includes_each_tensor():
    storage = torch.UntypedStorage(8)
    initial_count = private_api.get_storage_use_count(storage)
    tensor = torch.empty(0).set_(storage)
    assert private_api.get_storage_use_count(storage) == initial_count + 1
    del tensor
    assert private_api.get_storage_use_count(storage) == initial_count


def test_jagged_layout_reproduces_the_shape():
    x = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
    assert torch.nested.nested_tensor_from_jagged(x.values(), *private_api.get_jagged_layout(x)).shape == x.shape


@pytest.mark.parametrize(
    ("get_members", "set_members", "register", "member"),
    [
        (private_api.get_child_dict, private_api.set_child_dict, nn.Module.register_module, nn.ReLU()),
        (private_api.get_parameter_dict, private_api.set_parameter_dict, nn.Module.register_parameter, nn.Parameter()),
        (private_api.get_buffer_dict, private_api.set_buffer_dict, nn.Module.register_buffer, torch.ones(1)),
    ],
)
def test_member_dictionaries_back_attribute_access(get_members, set_members, register, member):
    module = nn.Module()
    assert not private_api.has_registered_members(module)
    register(module, "absent", None)
    assert get_members(module) == {"absent": None}
    assert private_api.has_registered_members(module)
    set_members(module, {"present": member})
    assert module.present is member


@pytest.mark.parametrize("hook_type", HOOK_TYPES)
def test_shared_module_hooks_are_removed_by_the_original_handle(hook_type):
    source, destination = nn.ReLU(), nn.Tanh()
    with getattr(source, f"register_{hook_type}")(lambda *_: None):
        assert private_api.has_hooks(source)
        assert not private_api.has_hooks(destination)
        private_api.share_hooks(source, destination)
        assert private_api.has_hooks(destination)
    assert not private_api.has_hooks(destination)


@pytest.mark.parametrize("hook_type", HOOK_TYPES)
def test_global_hooks_are_detected(hook_type, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # removing the hook does not reset it
    with getattr(nn.modules.module, f"register_module_{hook_type}")(lambda *_: None):
        assert private_api.has_global_hooks()
    assert not private_api.has_global_hooks()


def test_call_override_replaces_the_default_call_and_is_not_copied():
    module = nn.Identity()
    attribute_names = set(vars(module))
    private_api.set_call_override(module, abs)
    assert private_api.get_call_override(module) is abs
    assert module(-1) == 1
    assert private_api.get_default_call(module)(-1) == -1
    assert private_api.get_call_override(copy.deepcopy(module)) is None
    private_api.set_call_override(module, None)
    assert module(-1) == -1
    assert set(vars(module)) == attribute_names


def test_conversion_aware_module_receives_the_conversion_function():
    class Holder(private_api.ConversionAwareModule):
        tensor = torch.ones(1)

        def _convert_tensor_attributes(self, convert):
            self.tensor = convert(self.tensor)

    assert nn.Sequential(Holder()).double()[0].tensor.dtype is torch.float64


def test_registered_subclass_is_quantized_like_its_base_class(monkeypatch):
    mappings = pytest.importorskip("torch.ao.quantization.quantization_mappings")
    table = dict(mappings.DEFAULT_STATIC_QUANT_MODULE_MAPPINGS)
    monkeypatch.setattr(mappings, "DEFAULT_STATIC_QUANT_MODULE_MAPPINGS", table)

    class Subclass(nn.ELU):
        pass

    private_api.register_quantizable_subclass(Subclass, nn.ELU)
    assert mappings.get_static_quant_module_class(Subclass) is table[nn.ELU]


def test_reentrant_checkpoint_is_wrapped_only_inside_the_context():
    x = torch.ones(1, requires_grad=True)
    with private_api.wrap_reentrant_checkpoint(lambda apply: lambda *args: 2 * apply(*args)):
        assert checkpoint(torch.neg, x, use_reentrant=True) == -2
    assert checkpoint(torch.neg, x, use_reentrant=True) == -1


def test_compiled_modules_are_detected():
    module = nn.Identity()
    assert private_api.is_compiled_wrapper(torch.compile(module, backend="eager"))
    assert private_api.is_dynamo_imported()
    assert not private_api.is_compiled_wrapper(module)
    module.compile(backend="eager")
    assert private_api.get_call_override(module) is not None


def test_import_does_not_load_dynamo():
    source = """
        import torch
        from nonlin.interop.torch import private_api
        print(private_api.is_compiled_wrapper(torch.nn.ReLU()), private_api.is_dynamo_imported())
    """
    assert run_python(source) == "False False"


def test_wrapped_operator_call_intercepts_the_overload():
    library = torch.library.Library("nonlin_private_api_test", "DEF")
    library.define("negate(Tensor x) -> Tensor")
    library.impl("negate", torch.neg, "CompositeExplicitAutograd")
    overload = torch.ops.nonlin_private_api_test.negate.default
    private_api.wrap_operator_call(overload, lambda dispatch: lambda x: dispatch(2 * x))
    assert overload(torch.tensor(1.0)) == -2


def test_extension_module_can_be_loaded():
    assert hasattr(ctypes.CDLL(private_api.get_extension_path()), "PyInit__C")


def test_no_other_module_uses_private_torch_names():
    private_name = re.compile(
        r"\btorch(\.\w+)*\._[A-Za-z]"
        r"|from torch[\w.]* import .*\b_[A-Za-z]"
        r"|\._(version|base|modules|parameters|buffers|(compiled_)?call_impl|(forward|backward)(_pre)?_hooks)\b"
    )
    package = Path(nl.__file__).parent
    matches = [
        f"{path.relative_to(package)}: {line.strip()}"
        for path in package.rglob("*.py")
        if path != Path(private_api.__file__)
        for line in path.read_text(encoding="utf-8").splitlines()
        if private_name.search(line)
    ]
    # The resolver looks Dynamo up in sys.modules by name, because importing private_api would import PyTorch.
    assert [match for match in matches if not (match.startswith("dispatch") and '"torch._dynamo"' in match)] == []
