"""Time nonlin on a GPU beside eager PyTorch, torch.compile and a plain copy."""

import argparse
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
from rich import box
from rich.console import Console
from rich.table import Table
from triton.testing import do_bench

import nonlin as nl
from benchmarks.timing import format_time

# The targets: a fraction of a copy's bandwidth, and speedups over eager PyTorch.
MIN_BANDWIDTH_FRACTION = 0.9
MIN_PLAIN_SPEEDUP = 0.95
MIN_FUSED_SPEEDUP = 2.0
PLAIN = {
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "elu": F.elu,
    "silu": F.silu,
    "gelu": F.gelu,
    "softplus": F.softplus,
    "mish": F.mish,
    "softmax": partial(torch.softmax, dim=-1),
}
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 3e-3, "float64": 1e-9}  # PyTorch rounds after each step


class Case(NamedTuple):
    name: str
    ours: Callable
    baseline: Callable
    arguments: tuple[torch.Tensor, ...]  # those that require a gradient make it a forward and backward step
    byte_count: int  # the minimum memory traffic
    min_speedup: float


def generate_cases(dtype: torch.dtype, device: torch.device, size_divisor: int) -> Iterator[Case]:
    def sample_normal(*shape: int, requires_grad: bool = True) -> torch.Tensor:
        return torch.randn(
            [max(n // size_divisor, 2) for n in shape], dtype=dtype, device=device, requires_grad=requires_grad
        )

    x = sample_normal(16384, 8192, requires_grad=False)
    for name, baseline in PLAIN.items():
        yield Case(name, nl.get(name), baseline, (x,), 2 * x.nbytes, MIN_PLAIN_SPEEDUP)

    x = sample_normal(8192, 14336)
    yield Case(
        "swiglu",
        nl.swiglu,
        lambda gate, up: F.silu(gate) * up,
        (x, sample_normal(8192, 14336)),
        8 * x.nbytes,
        MIN_FUSED_SPEEDUP,
    )
    arguments = x, sample_normal(14336)
    yield Case(
        "bias, gelu",
        lambda x, b: nl.gelu(x, bias=b),
        lambda x, b: F.gelu(x + b),
        arguments,
        5 * x.nbytes,
        MIN_FUSED_SPEEDUP,
    )

    x = sample_normal(32, 2048, 2048)
    yield Case(
        "masked softmax",
        lambda x, mask: nl.softmax(x, where=mask),
        lambda x, mask: x.masked_fill(~mask, -torch.inf).softmax(-1),
        (x, torch.ones(x.shape[-2:], dtype=torch.bool, device=device).tril()),
        5 * x.nbytes,
        MIN_FUSED_SPEEDUP,
    )
    for class_count in (32000, 50257, 128256):
        x = sample_normal(4096, class_count)
        target = torch.randint(x.shape[1], x.shape[:1], device=device)
        yield Case("cross-entropy", nl.cross_entropy, F.cross_entropy, (x, target), 3 * x.nbytes, MIN_FUSED_SPEEDUP)


def build_step(function: Callable, case: Case) -> Callable[[], tuple[torch.Tensor, ...]]:
    trainable = [x for x in case.arguments if x.requires_grad]
    if not trainable:
        return lambda: (function(*case.arguments),)
    y = function(*case.arguments)
    cotangent = torch.randn(y.shape, dtype=y.dtype, device=y.device, generator=torch.Generator(y.device).manual_seed(0))
    return lambda: (y := function(*case.arguments), *torch.autograd.grad(y, trainable, cotangent))


def check_agreement(case: Case, tolerance: float) -> None:
    for ours, baseline in zip(build_step(case.ours, case)(), build_step(case.baseline, case)(), strict=True):
        error = (ours - baseline).norm(dtype=torch.float64) / baseline.norm(dtype=torch.float64)
        if not error <= tolerance:
            raise SystemExit(f"{case.name}: nonlin and PyTorch differ by {error:.1e} of the norm")


def time_call(call: Callable[[], object], device: torch.device) -> float:
    """Return the seconds per call. On a GPU, it is the median by the device's clock, with a cold cache."""
    call()
    return do_bench(call, return_mode="median") / 1e3 if device.type == "cuda" else timeit.timeit(call, number=1)


def measure(dtype_name: str, device: torch.device, only: list[str]) -> Table:
    dtype = getattr(torch, dtype_name)
    size_divisor = 1 if device.type == "cuda" else 512
    source = torch.randn(2**28 // size_divisor**2, device=device)
    copy_rate = 2 * source.nbytes / time_call(partial(torch.empty_like(source).copy_, source), device)
    columns = "case", "shape", "pass", "nonlin", "of copy", "vs eager", "vs compile", "missed"
    table = Table(*columns, title=f"{dtype_name}; a copy moves {copy_rate / 1e9:.4g} GB/s", box=box.MARKDOWN)
    for case in generate_cases(dtype, device, size_divisor):
        if only and not any(word in case.name for word in only):
            continue
        check_agreement(case, TOLERANCES[dtype_name])
        torch.compiler.reset()
        compiled = torch.compile(case.baseline, backend="inductor" if device.type == "cuda" else "eager", dynamic=False)
        ours, eager, fused = (time_call(build_step(f, case), device) for f in (case.ours, case.baseline, compiled))
        bandwidth_fraction = case.byte_count / ours / copy_rate
        misses = {
            f"{MIN_BANDWIDTH_FRACTION:.0%} of copy": bandwidth_fraction < MIN_BANDWIDTH_FRACTION,
            f"{case.min_speedup:g}x": eager / ours < case.min_speedup,
        }
        table.add_row(
            case.name,
            "x".join(map(str, case.arguments[0].shape)),
            "both" if case.arguments[0].requires_grad else "forward",
            format_time(ours),
            f"{bandwidth_fraction:.0%}",
            f"{eager / ours:.2f}x",
            f"{fused / ours:.2f}x",
            ", ".join(target for target, missed in misses.items() if missed),
        )
    return table


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--types", nargs="+", choices=TOLERANCES, default=["bfloat16", "float32"])
    parser.add_argument("--only", nargs="+", metavar="WORD", default=[], help="cases with one of these words: gelu")
    parser.add_argument("--rehearse", action="store_true", help="a dry run on tiny CPU tensors")
    arguments = parser.parse_args(argv)
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU; --rehearse runs without one")

    device = torch.device("cpu" if arguments.rehearse else "cuda")
    console = Console(width=120, highlight=False)
    where = "A rehearsal, whose figures mean nothing" if arguments.rehearse else torch.cuda.get_device_name()
    console.print(f"{where}. PyTorch {torch.__version__}, Triton {triton.__version__}.")
    torch.manual_seed(0)
    for dtype_name in arguments.types:
        console.print(measure(dtype_name, device, arguments.only))


if __name__ == "__main__":
    main(sys.argv[1:])
