"""Properties of the kernels' machine code for an H100. Compiling it needs no GPU."""

import re
import subprocess

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import nonlin as nl
from nonlin import ops
from nonlin.backends.triton.planner import LaunchPlan

H100 = GPUTarget("cuda", 90, 32)
INT64_DIVISION = r"\b(?:div|rem)\.[su]64"
FAST_MATH_INSTRUCTIONS = {"ex2.approx.ftz.f32", "rcp.approx.ftz.f32", "div.full.f32"}

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="Triton cannot compile under TRITON_INTERPRET")


@pytest.fixture
def compile_kernels(monkeypatch, tmp_path):
    """Return a function that compiles a call's kernels without running them, and returns each (PTX, stack bytes)."""
    kernels = []

    def collect_kernels(plan, inputs):
        kernels.extend(launch.kernel for launch in plan.launches)
        buffers = [torch.empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in plan.allocations]
        output_count = plan.output_slice.stop - plan.output_slice.start
        return tuple(buffer.zero_() for buffer in buffers[:output_count])

    def inspect_binary(kernel):
        binary = kernel.compile(H100)
        path = tmp_path / "kernel.cubin"
        path.write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        return binary.asm["ptx"], int(re.search(r"STACK:(\d+)", usage)[1])

    def compile_call(function, *args):
        function(*args)
        return [inspect_binary(kernel) for kernel in kernels]

    monkeypatch.setattr(LaunchPlan, "run", collect_kernels)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path.parent / "triton"))
    return compile_call


def make_target(logits):
    return torch.zeros(len(logits), dtype=torch.int64)


def find_widest_accesses(ptx, mnemonic):
    """Return the size in bytes of the widest loads ("ld") or stores ("st"), and their count."""
    accesses = re.findall(rf"\b{mnemonic}\.global\S*?(?:\.v(\d))?\.b(\d+)\b", ptx)
    sizes = [int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses]
    return max(sizes), sizes.count(max(sizes))


# The input shape, the number of full-size operands that the call reads, and the call.
CALLS = {
    "gelu with bias": ((64, 4096), 1, lambda x: nl.gelu(x, bias=x[0])),
    "swiglu backward": ((64, 2000), 3, lambda x: nl.swiglu.vjp(*x.chunk(2, -1), x[:, :1000].clone())),
    "cross-entropy": ((128, 32_000), 1, lambda x: nl.cross_entropy.value_and_grad(x, make_target(x))),
    "masked softmax": ((4, 8, 16, 1000), 1, lambda x: nl.softmax(x, where=x[:, :1, :1] == 0)),
    "bias gradient": ((2048, 256), 2, lambda x: nl.gelu.vjp(x, x, bias=x[0], wrt=("x", "bias"))),
    "channel gradient": ((32, 4, 56, 56), 2, lambda x: nl.prelu.vjp(x, x, weight=x[0, :, :1, :1], wrt=("x", "weight"))),
    "softmax over channels": ((2, 21, 32, 32), 1, lambda x: nl.softmax(x, axis=1)),
    "odd length": ((100_001,), 1, nl.silu),
    "loss over all elements": ((100_001,), 2, lambda x: nl.mse.value_and_grad(x, x)),
    "sparsemax": ((8, 2048), 1, nl.sparsemax),
    "entmax15 of long rows": ((2, 40_000), 1, nl.entmax15),
}
# The first three calls are tested in every dtype, and the others alternate between two.
CASES = [(name, dtype) for name in list(CALLS)[:3] for dtype in ("float16", "bfloat16", "float32", "float64")]
CASES += [(name, ("bfloat16", "float32")[index % 2]) for index, name in enumerate(list(CALLS)[3:])]


@pytest.mark.parametrize(("name", "dtype_name"), CASES)
def test_accesses_are_vectorized_and_arithmetic_is_unchanged(name, dtype_name, compile_kernels):
    shape, input_count, call = CALLS[name]
    dtype = getattr(torch, dtype_name)
    kernels = compile_kernels(call, torch.zeros(shape, dtype=dtype))
    main_ptx = max((ptx for ptx, _ in kernels), key=lambda ptx: (find_widest_accesses(ptx, "st")[0], len(ptx)))
    load_bytes, load_count = find_widest_accesses(main_ptx, "ld")
    store_bytes, _ = find_widest_accesses(main_ptx, "st")
    assert load_bytes == store_bytes == 16
    assert load_count >= input_count
    for ptx, stack_bytes in kernels:
        assert not stack_bytes
        assert not re.findall(INT64_DIVISION, ptx)
        assert not re.findall(r"\b(?:add|sub|mul)\.f(?:32|64)", ptx)  # without .rn, ptxas may contract these to FMAs
        approximate_instructions = set(re.findall(r"\S+\.(?:approx|ftz|full)\S*", ptx))
        assert approximate_instructions <= (FAST_MATH_INSTRUCTIONS if dtype.itemsize == 2 else set())


def test_largest_formula_does_not_spill_registers(compile_kernels):
    ((_, stack_bytes),) = compile_kernels(lambda x: nl.entmax(x, alpha=1.3), torch.zeros(2, 4096))
    assert not stack_bytes


@pytest.mark.parametrize("dtype_name", ["float32", "float64"])
def test_sin_sqrt_and_integer_operands_compile_without_approximations(dtype_name, compile_kernels):
    activation = nl.activation(lambda x, k=1.0: ops.sin(ops.sqrt(x * k)))
    x = torch.zeros(8, dtype=getattr(torch, dtype_name))
    ((ptx, _),) = compile_kernels(lambda x: activation(x, k=x.to(torch.uint8)), x)
    assert "sqrt.rn" in ptx
    assert "sin.approx" not in ptx


def test_int64_indices_compile_without_division(compile_kernels, monkeypatch):
    monkeypatch.setattr("nonlin.backends.triton.tiling.MAX_INT32_INDEX", 10)
    kernels = compile_kernels(nl.log_softmax, torch.zeros(70_004))
    assert len(kernels) == 5
    assert not any(re.findall(INT64_DIVISION, ptx) for ptx, _ in kernels)
