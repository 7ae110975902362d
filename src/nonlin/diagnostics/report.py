"""The result of `diagnose`, and its rendering as plain text and as HTML."""

from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from itertools import groupby
from textwrap import fill
from typing import Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text

from nonlin.formatting import escape_control_codes

NetworkFault = Literal["output", "no_gradient", "linear", "dead", "saturated", "exploding", "vanishing"]
FindingKind = Literal[NetworkFault, "not_learning"]  # Causes come before their effects.
Cause = Literal[
    NetworkFault,
    "target_scale",
    "input_scale",
    "high_learning_rate",
    "little_training",
    "small_weights",
    "overfitting",
    "no_signal",
]
Severity = Literal["error", "warning"]

TEXT_HEADERS = ("layer", "activation")
NUMERIC_HEADERS = ("units", "dead", "saturated", "mean", "gradient RMS")
NO_FINDINGS_MESSAGE = "No faults found."
PARAGRAPH_WIDTH = 100
MAX_TABLE_WIDTH = 1_000_000  # large enough that rich never truncates a cell, whatever the terminal's width


@dataclass(frozen=True)
class Layer:
    """The measurements of one activation call."""

    name: str
    activation: str
    units: int
    dead: float
    """The fraction of a rectifier's units whose derivative is below 0.01 on every row."""
    saturated: float
    """The fraction of a bounded activation's inputs at which the derivative is below 1% of its maximum."""
    mean: float
    """The mean of the outputs."""
    gradient_rms: float
    """The RMS of the loss's gradient with respect to the pre-activations."""


@dataclass(frozen=True)
class Finding:
    """One detected fault, with the measured `value` and advice on fixing it."""

    kind: FindingKind
    layer: int | None
    """An index into `Report.layers`, or None if the finding concerns no single activation call."""
    value: float
    severity: Severity
    """An error means that learning has almost stopped, and a warning that it is slowed."""
    message: str
    advice: str
    cause: Cause | None = None
    """The most likely cause: always set for `not_learning`, and for other kinds if the training setup explains them."""
    step: int | None = None
    """In the findings of `watch`, the step at which the fault began."""


@dataclass(frozen=True, repr=False)
class Report:
    """A network's diagnosis, measured on `rows` rows. `findings` lists causes before their effects."""

    layers: list[Layer]
    findings: list[Finding]
    notes: list[str]
    rows: int

    def __repr__(self) -> str:
        paragraphs = [_render_text_table(self.layers)] if self.layers else []
        for advice, findings in _group_by_advice(self.findings):
            lines = [f"{finding.kind} ({_format_status(finding)}): {finding.message}" for finding in findings]
            lines.append(f"  {advice}")
            paragraphs.append("\n".join(_wrap_text(line, hanging_indent="  ") for line in lines))
        paragraphs += [_wrap_text(note) for note in self._displayed_notes]
        return "\n\n".join(paragraphs)

    def _repr_html_(self) -> str:
        parts = [_render_html_table(self.layers)] if self.layers else []
        for advice, findings in _group_by_advice(self.findings):
            items = "".join(
                f"<li><b>{finding.kind}</b> ({_format_status(finding)}): {escape(finding.message)}</li>"
                for finding in findings
            )
            parts.append(f"<ul>{items}</ul><p>{escape(advice)}</p>")
        parts.append(_render_html_elements("p", self._displayed_notes))
        return "".join(parts)

    @property
    def _displayed_notes(self) -> list[str]:
        return self.notes if self.findings else [NO_FINDINGS_MESSAGE, *self.notes]


def _group_by_advice(findings: list[Finding]) -> list[tuple[str, list[Finding]]]:
    """Group consecutive findings that have the same advice."""
    return [(advice, list(group)) for advice, group in groupby(findings, lambda finding: finding.advice)]


def _format_status(finding: Finding) -> str:
    return finding.severity if finding.step is None else f"{finding.severity}, since step {finding.step}"


def _format_cells(layer: Layer) -> tuple[str, ...]:
    """Return the layer's table row, in the order of `TEXT_HEADERS` and `NUMERIC_HEADERS`."""
    return (
        layer.name,
        layer.activation,
        str(layer.units),
        f"{layer.dead:.0%}",
        f"{layer.saturated:.0%}",
        f"{layer.mean:.3g}",
        f"{layer.gradient_rms:.1e}",
    )


def _wrap_text(text: str, hanging_indent: str = "") -> str:
    return fill(escape_control_codes(text), PARAGRAPH_WIDTH, subsequent_indent=hanging_indent)


def _render_text_table(layers: list[Layer]) -> str:
    table = Table(*TEXT_HEADERS, box=None, pad_edge=False)
    for header in NUMERIC_HEADERS:
        table.add_column(header, justify="right")
    for layer in layers:
        # Layer names come from the user. `Text` stops rich from parsing them as markup.
        table.add_row(*(Text(escape_control_codes(cell)) for cell in _format_cells(layer)))
    console = Console(width=MAX_TABLE_WIDTH, force_terminal=False, force_jupyter=False)
    # Joining the segments' text drops their styles, so the result contains no terminal codes.
    return "".join(segment.text for segment in console.render(table)).removesuffix("\n")


def _render_html_table(layers: list[Layer]) -> str:
    header_cells = _render_html_elements("th", TEXT_HEADERS + NUMERIC_HEADERS)
    rows = "".join(f"<tr>{_render_html_elements('td', _format_cells(layer))}</tr>" for layer in layers)
    return f"<table><thead><tr>{header_cells}</tr></thead><tbody>{rows}</tbody></table>"


def _render_html_elements(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
