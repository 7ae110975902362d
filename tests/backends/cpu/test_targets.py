"""Code for other processors compiles, calls only symbols that a Python process has, and runs if this machine can."""

import itertools
import platform
import re

import ml_dtypes
import numpy as np
import pytest

import nonlin as nl
from nonlin.backends.cpu.codegen.kernels import KernelVariant
from nonlin.backends.cpu.codegen.llvm_ir import F32, F64
from nonlin.backends.cpu.codegen.packing import PackWriter, StridePattern
from nonlin.backends.cpu.codegen.schedules import AcrossRowsWriter, AlongRowWriter
from nonlin.backends.cpu.codegen.target import Target
from nonlin.backends.cpu.runtime import loader, thread_pool
from nonlin.dispatch import native_cache
from nonlin.ir.elementary import DOUBLE, SINGLE
from nonlin.ir.program import Program
from nonlin.kernels.row_passes import RowPassSchedule, Variability
from tests.support import run_python, with_512_bit_vectors

X86 = "x86_64-unknown-linux-gnu"
ARM = "aarch64-unknown-linux-gnu"
TARGETS = [("skylake-avx512", X86, 64), ("haswell", X86, 32), ("nehalem", X86, 16), ("neoverse-n1", ARM, 16)]
SYMBOL_REFERENCE = r"movabsq\s+\$([A-Za-z_]\w*)|callq?\s+([A-Za-z_]\w*)|\tbl?\t([A-Za-z_]\w*)|:(?:got|abs_g3):(\w+)"


def find_external_symbols(target, module):
    assembly = target.emit_assembly(module)
    referenced = {name for groups in re.findall(SYMBOL_REFERENCE, assembly) for name in groups if name}
    defined = set(re.findall(r"^(\w+):", assembly, re.MULTILINE))
    return referenced - defined


def build_value_program(activation, *input_names):
    symbols = activation.operation.make_symbols(input_names)
    inputs = tuple(symbols[name] for name in input_names)
    return Program(inputs, (activation.operation.build_expression(symbols),), (False,))


def iterate_kernel_modules(target):
    """Yield kernels that cover both schedules and all elementary functions, and the 16-bit pack functions."""
    composite = nl.activation(lambda x: nl.gelu(x) * nl.ops.sin(x) + nl.ops.log(x) ** x + nl.squareplus(x))
    programs = [
        (build_value_program(composite, "x"), AlongRowWriter),
        (build_value_program(nl.entmax15, "x", "where"), AlongRowWriter),
        (build_value_program(nl.softmax, "x"), AcrossRowsWriter),
    ]
    for (program, writer_type), precision in itertools.product(programs, (SINGLE, DOUBLE)):
        schedule = RowPassSchedule(program, precision, [Variability.ELEMENT] * len(program.inputs))
        yield writer_type(target, program, precision, schedule, KernelVariant()).module
    for dtype, working_type, is_input in itertools.product((np.float16, ml_dtypes.bfloat16), (F32, F64), (True, False)):
        yield PackWriter(target, np.dtype(dtype), working_type, StridePattern.TRANSPOSED, is_input).module


@pytest.mark.parametrize("cpu, triple, vector_bytes", TARGETS)
def test_generated_code_uses_only_expected_external_symbols(cpu, triple, vector_bytes):
    target = Target.from_name(cpu, triple)
    assert target.vector_bytes == vector_bytes

    kernel_symbols = set().union(*(find_external_symbols(target, module) for module in iterate_kernel_modules(target)))
    assert kernel_symbols == {"sin", "sinf"} | ({"fma", "fmaf"} if cpu == "nehalem" else set())

    runtime = loader.build_runtime_module()
    thread_pool.define_parallel_for(runtime, target)
    native_cache.define_dispatch_cache(runtime, object)
    libc_symbols = {name for name in find_external_symbols(target, runtime) if not name.startswith("Py")}
    assert libc_symbols == {"fegetenv", "fesetenv", "getenv", "sched_yield"}


ACCURACY_CHECK = """
    import numpy as np, nonlin as nl
    from scipy import special
    for dtype, tolerance in ((np.float32, 2e-6), (np.float64, 1e-14)):
        x = np.random.default_rng(0).standard_normal((131, 77)).astype(dtype)
        x64 = x.astype(np.float64)
        np.testing.assert_allclose(nl.gelu(x, bias=x.T.copy().T), 2 * x64 * special.ndtr(2 * x64), rtol=tolerance)
        for view, axis in ((np.s_[:], 0), (np.s_[:], 1), (np.s_[:, :10], 1)):
            mask = x[view] > -1
            expected = special.softmax(np.where(mask, x64[view], -np.inf), axis)
            np.testing.assert_allclose(nl.softmax(x[view], axis, where=mask), expected, rtol=tolerance)
    half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    for slope in (1, 0.3, 700):
        expected = (half.astype(np.float32) * np.float32(slope)).astype(np.float16)
        np.testing.assert_array_equal(nl.linear(half, slope), expected)
    print("ok")
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@pytest.mark.parametrize("cpu", ["haswell", "nehalem"])
def test_kernels_for_older_processors_are_accurate(cpu):
    assert run_python(ACCURACY_CHECK, NONLIN_CPU=cpu) == "ok"


def test_kernels_with_512_bit_vectors_are_accurate():
    """LLVM splits the vectors for a narrower processor, so their loops, tails and shuffles can run on any machine."""
    assert run_python(with_512_bit_vectors(ACCURACY_CHECK)) == "ok"


def test_unknown_cpu_name_raises_instead_of_aborting():
    program = """
        import nonlin
        try:
            nonlin.relu([1.0])
        except ValueError as error:
            print(error)
    """
    assert "NONLIN_CPU=hasswell is not a processor" in run_python(program, NONLIN_CPU="hasswell")
