"""Results as tables and summaries, in plain text or Markdown."""

import platform
import statistics
from collections.abc import Sequence
from importlib.metadata import version

from llvmlite.binding import get_host_cpu_name
from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.cases import Failure, Result, Suite
from benchmarks.timing import format_time

NEGLIGIBLE_LAG = 0.5e-6  # seconds: the cost of a few Python statements, not of a kernel
PACKAGES = ("nonlin", "torch", "jax", "onnxruntime", "openvino", "numpy", "scipy", "numba")


class Printer:
    def __init__(self, *, markdown: bool, verbose: bool) -> None:
        self.markdown = markdown
        self.verbose = verbose
        self.console = Console(width=240, markup=False, highlight=False, emoji=False)

    def print_environment(self, threads: int, avx2: bool) -> None:
        processor = f"{platform.machine()} {get_host_cpu_name()}{', limited to AVX2' if avx2 else ''}"
        versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
        self.console.print(f"{processor}, threads: {threads}. {versions}.")
        self.console.print("The ratio is the fastest peer's time over nonlin's: above 1, nonlin is faster.")

    def print_suite(self, name: str, suite: Suite, outcomes: Sequence[Result | Failure]) -> None:
        results = [outcome for outcome in outcomes if isinstance(outcome, Result)]
        if suite.worst_first:
            results.sort(key=lambda result: result.ratio)
        self.console.print(f"\n{'## ' if self.markdown else ''}{name}: {suite.title}")
        self.console.print(self._build_table(results))
        for label, includes in suite.summaries.items():
            if included := [result for result in results if includes(result.case)]:
                self.console.print(f"- {label}: {summarize(included, suite.max_ratio)}")
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                self.console.print(f"- FAILED {outcome.case.function} {outcome.case.detail}: {outcome.reason}")

    def _build_table(self, results: Sequence[Result]) -> Table:
        ours, theirs, ratio = (Column(header, justify="right") for header in ("nonlin", "its time", "ratio"))
        style = box.MARKDOWN if self.markdown else box.SIMPLE_HEAD
        table = Table("function", "case", ours, "fastest peer", theirs, ratio, box=style)
        notes = [self._format_note(result) for result in results]
        if any(notes):
            table.add_column("notes")
        for result, note in zip(results, notes, strict=True):
            times = format_time(result.ours), result.fastest, format_time(result.peers[result.fastest])
            cells = result.case.function, result.case.detail, *times, f"{result.ratio:.2f}x", note
            table.add_row(*cells[: len(table.columns)])
        return table

    def _format_note(self, result: Result) -> str:
        notes = [result.note] if result.note else []
        for name, seconds in result.references.items():
            notes.append(f"{seconds / result.ours:.0%} of the speed of {name} ({format_time(seconds)})")
        if self.verbose:
            notes += [f"{name} {format_time(t)}" for name, t in result.peers.items() if name != result.fastest]
        return "; ".join(notes)


def summarize(results: Sequence[Result], max_ratio: float) -> str:
    """Format the geometric mean of all ratios, and the worst ratio among the cases whose lag is not negligible."""
    mean = statistics.geometric_mean(min(result.ratio, max_ratio) for result in results)
    text = f"geometric mean {mean:.2f}x (n = {len(results)})"
    counted = [result for result in results if not 0 < result.lag < NEGLIGIBLE_LAG]
    if counted:
        worst = min(counted, key=lambda result: result.ratio)
        text += f"; worst {worst.ratio:.2f}x, {worst.case.function} {worst.case.detail}"
    if negligible_count := len(results) - len(counted):
        text += f"; not counting {negligible_count} behind by under {format_time(NEGLIGIBLE_LAG)}"
    return text
