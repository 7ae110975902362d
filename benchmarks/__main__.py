"""Time nonlin beside its peers, side by side and with equal threads."""

import argparse
import os
import pkgutil
import sys

from benchmarks.timing import KEEPING_ALLOCATOR

# Each suite's module and function. The modules import the peers, so they are imported after the environment is set.
SUITES = {
    "forward32": "standard:build_forward32_suite",
    "forward64": "standard:build_forward64_suite",
    "backward": "standard:build_backward_suite",
    "autograd": "standard:build_autograd_suite",
    "bfloat16": "standard:build_bfloat16_suite",
    "catalogue": "standard:build_catalog_suite",
    "rows": "rows:build_rowwise_suite",
    "sparse": "rows:build_sparse_suite",
    "formulas": "formulas:build_formula_suite",
    "compiled": "jit:build_torch_compile_suite",
    "jitted": "jit:build_jax_jit_suite",
    "whole-models": "jit:build_model_suite",
    "papers": "published_formulas:build_published_formula_suite",
    "norms": "language_models:build_norm_suite",
    "cuts": "language_models:build_filter_suite",
    "layouts": "layouts:build_layout_suite",
    "new-calls": "overhead:build_new_call_suite",
    "small-tensors": "overhead:build_small_tensor_suite",
    "startup": "process:build_startup_suite",
    "between-products": "process:build_contention_suite",
}
THREAD_VARIABLES = ("NONLIN_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "PJRT_NPROC")
AVX2_ENVIRONMENT = {
    "NONLIN_CPU": "haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
}


def parse_arguments() -> argparse.Namespace:
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="cases with one of these words: gelu, 1024x1024")
    parser.add_argument("--threads", type=int, default=core_count, metavar="N", help="for every library (default: all)")
    parser.add_argument("--avx2", action="store_true", help="limit every library to AVX2, except ONNX Runtime")
    parser.add_argument("--page-faults", action="store_true", help="use malloc's defaults, which unmap large blocks")
    parser.add_argument("--quick", action="store_true", help="one short round, without the slow cases")
    parser.add_argument("--markdown", action="store_true", help="print Markdown tables")
    parser.add_argument("--verbose", action="store_true", help="show the slower peers' times too")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")
    if arguments.threads < 1:
        parser.error("--threads must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    if not arguments.page_faults and not KEEPING_ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEPING_ALLOCATOR)  # malloc reads these at startup
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(arguments.threads)), JAX_PLATFORMS="cpu")
    if arguments.avx2:
        os.environ.update(AVX2_ENVIRONMENT)

    from benchmarks import cases, report, timing

    cases.warm_up_allocator()
    effort = timing.QUICK if arguments.quick else timing.THOROUGH
    printer = report.Printer(markdown=arguments.markdown, verbose=arguments.verbose)
    printer.print_environment(arguments.threads, arguments.avx2)
    outcomes = []
    for name in arguments.suites or SUITES:
        suite = pkgutil.resolve_name(f"benchmarks.suites.{SUITES[name]}")()
        selected = [
            case for case in suite.cases if case.matches(arguments.only) and not (arguments.quick and case.slow)
        ]
        if selected:
            cases.set_thread_count(suite.threads or arguments.threads)
            results = [cases.measure(case, effort) for case in selected]
            printer.print_suite(name, suite, results)
            outcomes += results
    if not outcomes:
        sys.exit("No case was selected: check --only, and note that --quick excludes the slow cases.")
    return int(any(isinstance(outcome, cases.Failure) for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
