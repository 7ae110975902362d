"""A function's maximum errors, over every code generation target that this processor can run."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import nonlin as nl
from nonlin.backends.cpu.codegen import target
from proof import samples
from proof.exhaustive import scan_float32
from proof.targets import REFERENCES, get_functions
from proof.ulps import DTYPES, MaxError

SECOND_DERIVATIVE_STRIDE = 61  # 70 million inputs
QUICK_STRIDE = 4099
SAMPLE_SIZE = 2**22
QUICK_SAMPLE_SIZE = 2**16


def measure_function(name: str, quick: bool) -> dict[str, list[MaxError]]:
    """Return the maximum error of each derivative order, by dtype name."""
    reference = REFERENCES[name]
    functions = get_functions(name)
    # The 16-bit dtypes need no sample, and the float32 sample only supplements the scans below.
    sample_sizes = {"float32": QUICK_SAMPLE_SIZE, "float64": QUICK_SAMPLE_SIZE if quick else SAMPLE_SIZE}
    errors = {
        dtype_name: samples.search_max_errors(reference, functions, dtype, sample_sizes.get(dtype_name, 0))
        for dtype_name, dtype in DTYPES.items()
    }
    value_error, first_error = scan_float32(reference, functions, stride=QUICK_STRIDE if quick else 1)
    second_stride = QUICK_STRIDE if quick else SECOND_DERIVATIVE_STRIDE
    _, second_error = scan_float32(reference, functions, order=1, stride=second_stride)
    errors["float32"] = list(map(max, errors["float32"], [value_error, first_error, second_error]))
    return errors


def _initialize_worker(environment: dict[str, str]) -> None:
    os.environ.update(environment)
    nl.set_num_threads(1)


def start_target_processes() -> list[ProcessPoolExecutor]:
    """Return a process for the host CPU. If that uses the AVX-512 table for exp, add one for the portable version."""
    environments: list[dict[str, str]] = [{}]
    if target.get_host_target().has_feature("avx512f"):
        environments.append({"NONLIN_CPU": "haswell"})
    context = get_context("spawn")
    return [ProcessPoolExecutor(1, context, _initialize_worker, (environment,)) for environment in environments]


def measure_on_all_targets(processes: list[ProcessPoolExecutor], name: str, quick: bool) -> dict[str, list[MaxError]]:
    """Run `measure_function` in every process, and return the largest errors of any."""
    futures = [process.submit(measure_function, name, quick) for process in processes]
    results = [future.result() for future in futures]
    return {
        dtype_name: [max(errors) for errors in zip(*(result[dtype_name] for result in results), strict=True)]
        for dtype_name in DTYPES
    }
