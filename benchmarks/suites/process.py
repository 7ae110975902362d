"""Costs of a whole program: startup, and contention with a BLAS library's threads."""

import subprocess
import sys
from functools import partial

import numpy as np

import nonlin as nl
from benchmarks.cases import Case, Comparison, Suite, format_shape, sample_normal

STARTUP_PROGRAMS = {
    "nonlin": "import numpy, nonlin; print(float(nonlin.{name}(numpy.ones(8, 'float32'))[0]))",
    "PyTorch": "import torch; print(float(torch.nn.functional.{name}(torch.ones(8), {axis})[0]))",
}
MATMUL_SHAPES = (64, 256), (256, 256), (512, 512), (4096, 256)
STEP_COUNT = 20  # timed together, since the median of single steps would hide an occasional stall


def build_startup_suite() -> Suite:
    cases = [
        Case(name, "new process", partial(_compare_startup, name), slow=name != "gelu") for name in ("gelu", "softmax")
    ]
    return Suite("from starting Python to the first result and exit", cases)


def build_contention_suite() -> Suite:
    cases = [
        Case("swish", format_shape(shape), partial(_compare_thread_counts, *shape), slow=shape == MATMUL_SHAPES[-1])
        for shape in MATMUL_SHAPES
    ]
    return Suite(f"{STEP_COUNT} steps of swish(x @ w), nonlin's default threads against one", cases)


def _compare_startup(name: str) -> Comparison:
    def run(library: str) -> float:
        program = STARTUP_PROGRAMS[library].format(name=name, axis="-1" if name == "softmax" else "")
        return float(subprocess.check_output([sys.executable, "-c", program]))

    return Comparison(partial(run, "nonlin"), {"PyTorch": partial(run, "PyTorch")})


def _compare_thread_counts(rows: int, width: int) -> Comparison:
    x, w = sample_normal((rows, width)), sample_normal((width, width), seed=1) / width**0.5
    default_thread_count = nl.get_num_threads()

    def run_steps(thread_count: int) -> np.ndarray:
        nl.set_num_threads(thread_count)
        try:
            for _ in range(STEP_COUNT):
                y = nl.swish(x @ w)
        finally:
            nl.set_num_threads(default_thread_count)
        return y

    return Comparison(partial(run_steps, default_thread_count), {"one thread": partial(run_steps, 1)})
