"""Helpers that several test files share."""

import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

import nonlin as nl

seeds = st.integers(0, 2**32 - 1)


def import_optional(name):
    """Import a module, or return None if it is not installed."""
    return importlib.import_module(name) if importlib.util.find_spec(name.partition(".")[0]) else None


def skip_unless_installed(module):
    return pytest.mark.skipif(module is None, reason="the peer to compare with is not installed")


def list_activations(kind):
    return [f for f in nl.catalog().values() if f.kind == kind]


def sample_normal(*shape, seed=0, dtype=np.float64):
    return np.asarray(2 * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def copy_to_random_layout(array, rng):
    """Return a copy whose axes are randomly permuted, reversed and strided in memory."""
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, 1, -1, 2], array.ndim)
    buffer = np.zeros([array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)], array.dtype)
    view = buffer[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = array
    return view


def with_512_bit_vectors(source):
    """Return a program whose kernels have AVX-512's width on any processor. LLVM splits the vectors where it must."""
    widen = """
        import dataclasses
        from nonlin.backends.cpu.codegen import target
        wide_target = dataclasses.replace(target.get_host_target(), vector_bytes=64)
        target.get_host_target, target.Target.register_constraint = lambda: wide_target, ""
    """
    return textwrap.dedent(widen) + textwrap.dedent(source)


def run_python(source, **environment):
    """Run `source` in a subprocess, and return its standard output."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    search_path = os.pathsep.join([str(Path(__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    environment = os.environ | {"PYTHONPATH": search_path} | environment
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def map_into_domain(f, x):
    """Map `x` into (0, 1) for `logit`, which is defined only there. Other functions take `x` as it is."""
    return 0.5 + 0.4 * x / (1 + abs(x)) if f.name == "logit" else x
