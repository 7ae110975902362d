"""Whether speed depends on the values: the time for each kind of input, over the time for ordinary ones.

Run as `python -m benchmarks.special_values [NAME...]`.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

import nonlin as nl

MAX_SLOWDOWN = 1.5
SHAPE = (16, 1024)  # small enough to stay in the cache, where memory cannot hide a slow instruction
ROUNDS = 25
DTYPES = ("float32", "float64")


def generate_inputs(dtype: str) -> dict[str, np.ndarray]:
    """Return inputs of each category, with both signs. With "underflow", an exponential or a square is subnormal."""
    rng = np.random.default_rng(0)
    info = np.finfo(dtype)
    signs = rng.choice([-1.0, 1.0], SHAPE)
    spread = rng.uniform(0, 1, SHAPE)
    smallest = float(info.smallest_normal)
    exponent = -np.log(smallest) + 20 * spread - 5
    underflows = [exponent, exponent / 2, np.sqrt(2 * exponent), np.exp(-exponent / 2)]
    inputs = {
        "ordinary": abs(rng.normal(size=SHAPE)),
        "huge": float(info.max) ** (0.1 + 0.9 * spread),
        "tiny": smallest ** (0.1 + 0.9 * spread),
        "subnormal": smallest * spread,
        "underflow": np.choose(np.arange(SHAPE[0])[:, None] % len(underflows), underflows),
        "inf": np.inf,
        "NaN": np.nan,
    }
    return {category: (signs * magnitudes).astype(dtype) for category, magnitudes in inputs.items()}


def measure_slowdowns(call: Callable[..., object], dtype: str) -> dict[str, float]:
    """Return each category's relative time. They are interleaved in one buffer, so load and alignment affect all."""
    inputs = generate_inputs(dtype)
    x, out = np.empty((2, *SHAPE), dtype)
    best = dict.fromkeys(inputs, np.inf)
    for _ in range(ROUNDS):
        for category, values in inputs.items():
            x[:] = values
            start = time.perf_counter()
            call(x, out=out)
            best[category] = min(best[category], time.perf_counter() - start)
    ordinary = best.pop("ordinary")
    return {category: seconds / ordinary for category, seconds in best.items()}


def measure(name: str) -> dict[str, dict[str, float]]:
    """Return the larger of the two dtypes' slowdowns, by method and input category."""
    function = nl.get(name)
    worst: dict[str, dict[str, float]] = {}
    for dtype in DTYPES:
        calls = {"value": function, "vjp": partial(function.vjp, grad=np.ones(SHAPE, dtype))}
        if function.kind == "elementwise":
            calls["derivative"] = function.derivative
        for method, call in calls.items():
            previous = worst.get(method, {})
            worst[method] = {
                category: max(ratio, previous.get(category, 0))
                for category, ratio in measure_slowdowns(call, dtype).items()
            }
    return worst


def main(names: Annotated[list[str] | None, typer.Argument(help="All element-wise functions if none.")] = None) -> None:
    """Time huge, tiny, subnormal, infinite and NaN inputs, on one thread."""
    nl.set_num_threads(1)
    names = names or [name for name, function in nl.catalog().items() if function.kind == "elementwise"]
    slowdowns = {name: measure(name) for name in names}
    columns = (Column(category, justify="right") for category in list(generate_inputs(DTYPES[0]))[1:])
    table = Table("function", "method", *columns, box=box.SIMPLE_HEAD)
    console = Console(width=120, highlight=False)
    peaks: dict[str, dict[str, float]] = {}
    for name, methods in slowdowns.items():
        for method, by_category in methods.items():
            table.add_row(name, method, *(f"{ratio:.2f}" for ratio in by_category.values()))
            peaks.setdefault(method, {})[name] = max(by_category.values())
    console.print(table)
    for method, by_name in peaks.items():
        slow_names = ", ".join(name for name, ratio in by_name.items() if ratio > MAX_SLOWDOWN) or "none"
        console.print(f"{method}: worst {max(by_name.values()):.2f}x; beyond {MAX_SLOWDOWN}x: {slow_names}")


if __name__ == "__main__":
    typer.run(main)
