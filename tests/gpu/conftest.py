"""These tests run on CUDA if a GPU is available, and otherwise in Triton's interpreter."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from nonlin.backends.triton.planner import LaunchPlan  # noqa: E402

# Relative to the largest element. The backends add in different orders, and may round a 16-bit result differently.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}

# What each compiler hint asserts about `runs`, the indices reshaped to (-1, length).
HINT_PREDICATES = {
    "multiple_of": lambda runs, length: not (runs[:, 0] % length).any(),
    "max_contiguous": lambda runs, length: (runs == runs[:, :1] + np.arange(length)).all(),
    "max_constancy": lambda runs, length: (runs == runs[:, :1]).all(),
}


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def executed_plans(monkeypatch):
    """Route all tensors to Triton, and record the plans that run."""
    monkeypatch.setenv("NONLIN_FORCE_TRITON", "1")
    torch.manual_seed(0)
    plans = []
    original_run = LaunchPlan.run

    def record_and_run(plan, inputs):
        plans.append(plan)
        return original_run(plan, inputs)

    monkeypatch.setattr(LaunchPlan, "run", record_and_run)
    return plans


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    """Fill new buffers with a sentinel, so that an element that no kernel writes cannot look correct."""
    allocate = torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", lambda *args, **kwargs: allocate(*args, **kwargs).fill_(12345))


@pytest.fixture(autouse=True)
def checked_hints(monkeypatch):
    """Verify the compiler hints. The interpreter ignores them, but a false one would cause wrong loads on a GPU."""
    from nonlin.backends.triton.interpreter import INTERPRETER_GLOBALS

    def make_checked_hint(predicate):
        def check_hint(indices, length):
            assert predicate(indices.handle.data.reshape(-1, length), length)
            return indices

        return check_hint

    for name, predicate in HINT_PREDICATES.items():
        monkeypatch.setitem(vars(INTERPRETER_GLOBALS["tl"]), name, make_checked_hint(predicate))


@pytest.fixture
def to_device(device):
    """Return a function that copies a tensor to the device, preserving its strides and storage offset."""

    def copy_to_device(x):
        if not isinstance(x, torch.Tensor):
            return x
        storage = x.untyped_storage().clone().to(device=device)
        return torch.empty(0, dtype=x.dtype, device=device).set_(storage, x.storage_offset(), x.shape, x.stride())

    return copy_to_device


@pytest.fixture
def assert_matches_cpu(monkeypatch, executed_plans, to_device):
    """Return a function that compares a call on Triton with the CPU backend, and returns the tile of each launch."""

    def call_as_tuple(function, args, kwargs):
        results = function(*args, **kwargs)
        return results if isinstance(results, tuple) else (results,)

    def compare_backends(function, *args, **kwargs):
        executed_plans.clear()
        with monkeypatch.context() as patch:
            patch.delenv("NONLIN_FORCE_TRITON")
            cpu_results = call_as_tuple(function, args, kwargs)
        assert not executed_plans

        device_kwargs = {name: to_device(value) for name, value in kwargs.items()}
        triton_results = call_as_tuple(function, [*map(to_device, args)], device_kwargs)
        assert executed_plans
        for actual, expected in zip(triton_results, cpu_results, strict=True):
            largest = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
            info = torch.finfo(expected.dtype)
            tolerance = TOLERANCES[expected.dtype] * largest + info.tiny * info.eps
            torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=tolerance, equal_nan=True)
        return [launch.grid.tile for plan in executed_plans for launch in plan.launches]

    return compare_backends


@pytest.fixture(scope="session")
def with_gradients():
    """Return a decorator that makes a function also return the autograd gradients of its floating-point arguments."""

    def decorator(function):
        def run_forward_and_backward(*args, **kwargs):
            args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
            y = function(*args, **kwargs)
            cotangent = torch.arange(y.numel()).cos().reshape(y.shape).to(y)
            return y.detach(), *torch.autograd.grad(y, [x for x in args if x.requires_grad], cotangent)

        return run_forward_and_backward

    return decorator
