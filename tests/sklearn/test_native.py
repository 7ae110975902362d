"""The native matmul, gather and task lists, compared with NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nonlin.backends.cpu.codegen.gemm import GemmWriter
from nonlin.backends.cpu.codegen.llvm_ir import F32, F64
from nonlin.backends.cpu.codegen.target import Target
from nonlin.backends.cpu.matmul import build_gather_task, build_matmul_task, multiply_matrices
from nonlin.backends.cpu.task_lists import build_task_list_runner
from nonlin.sklearn.backpropagation import partition_rows

LAYOUTS = [np.ascontiguousarray, np.asfortranarray, lambda x: np.repeat(x[::-1], 2, axis=1)[::-1, ::2]]
DIMENSIONS = st.integers(1, 40) | st.sampled_from([144, 145, 256, 257, 530])


@settings(max_examples=200, deadline=None)
@given(
    DIMENSIONS,
    DIMENSIONS,
    DIMENSIONS,
    st.sampled_from("fd"),
    st.sampled_from(LAYOUTS),
    st.sampled_from(LAYOUTS),
    st.booleans(),
)
def test_integer_valued_matmul_is_exact_and_stays_in_bounds(
    row_count, depth, column_count, dtype, a_layout, b_layout, skip_zeros
):
    rng = np.random.default_rng(0)
    a = (rng.integers(-9, 9, (row_count, depth)) * (rng.random((row_count, depth)) < 0.2)).astype(dtype)
    b = rng.integers(-9, 9, (depth, column_count)).astype(dtype)
    padded_out = np.full((row_count + 2, column_count + 2), 0.5, dtype)
    build_task_list_runner([[build_matmul_task(a_layout(a), b_layout(b), padded_out[1:-1, 1:-1], skip_zeros)]])()
    np.testing.assert_array_equal(padded_out, np.pad(a @ b, 1, constant_values=0.5))
    np.testing.assert_array_equal(multiply_matrices(a_layout(a), b_layout(b)), a @ b)


def test_long_float32_dot_product_is_accurate():
    a = np.full((1, 100_000), 0.1, np.float32)
    assert multiply_matrices(a, np.ones_like(a).T).item() == pytest.approx(10_000, rel=1e-5)


def test_matmul_rejects_mismatched_shapes():
    with pytest.raises(ValueError, match=r"b has shape \(4, 2\)"):
        multiply_matrices(np.ones((2, 3)), np.ones((4, 2)))


def test_task_list_runs_in_order():
    source = np.arange(12.0).reshape(4, 3)
    indices = np.array([3, 0, 3])
    gathered, squared, other_gathered = np.zeros((3, 3, 3))
    build_task_list_runner(
        [
            [build_gather_task(source, indices, gathered), build_matmul_task(gathered, gathered, squared)],
            [build_gather_task(source, indices, other_gathered)],
        ]
    )()
    np.testing.assert_array_equal(squared, source[indices] @ source[indices])
    np.testing.assert_array_equal(other_gathered, source[indices])


@given(st.integers(1, 5000), st.integers(1, 256))
def test_partition_covers_every_row_once(row_count, thread_count):
    parts = [range(row_count)[part] for part in partition_rows(row_count, thread_count)]
    assert [row for part in parts for row in part] == list(range(row_count))
    assert len(parts) <= thread_count
    assert min(map(len, parts)) >= min(row_count, 16)


@pytest.mark.parametrize(
    ("cpu", "triple", "instruction"),
    [
        ("neoverse-n1", "aarch64-linux-gnu", "fmla"),
        ("skylake-avx512", "x86_64-linux-gnu", "vfmadd"),
        ("x86-64", "x86_64-linux-gnu", "mulp"),
    ],
)
def test_matmul_compiles_for_other_targets(cpu, triple, instruction):
    target = Target.from_name(cpu, triple)
    for float_type, skip_zeros in [(F32, False), (F64, True)]:
        assert instruction in target.emit_assembly(GemmWriter(target, float_type, skip_zeros).module)
