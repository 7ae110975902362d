"""The subcommands that describe the catalog: list, show, eval and plot."""

import inspect
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.table import Table

from nonlin.array_types import FloatArray
from nonlin.cli.terminal import make_console, print_line, print_table
from nonlin.core import registry
from nonlin.core.activation import Activation
from nonlin.core.activation_types import Elementwise, Gated
from nonlin.plotting import plot

NameArgument = Annotated[str, typer.Argument(help="An activation, such as gelu or 'leaky_relu(negative_slope=0.2)'.")]

_PROPERTY_LABELS = {  # for each boolean property: its label if true, and if false
    "monotonic": ("monotonic", "not monotonic"),
    "zero_centered": ("zero-centered", "not zero-centered"),
    "smooth": ("smooth", "not smooth"),
    "saturates": ("saturates", "unbounded"),
    "can_die": ("can die", "cannot die"),
}
_GAIN_EXPLANATION = (
    "Initial weights with a standard deviation of gain / sqrt(fan_in) preserve the scale from layer to layer."
)
_DYING_EXPLANATION = (
    "The derivative is exactly 0 for large negative inputs, so a unit with only such inputs gets no gradient and "
    "cannot recover."
)


def list_activations() -> None:
    """List every activation with its formula."""
    catalog = registry.catalog()
    names = sorted(catalog, key=lambda name: (catalog[name].kind, name))
    print_table(("name", "kind", "formula"), ((name, catalog[name].kind, catalog[name].formula) for name in names))


def show_activation(name: NameArgument) -> None:
    """Show an activation's formula, properties, uses and drawbacks."""
    activation = registry.get(name)
    paragraphs = inspect.cleandoc(activation.__doc__ or "").split("\n\n")
    summary, *sections = (" ".join(paragraph.split()) for paragraph in paragraphs)

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for heading, text in [*_describe_activation(activation), *map(_split_heading, sections)]:
        table.add_row(heading, text)
    print_line(str(activation), style="bold")
    make_console().print(summary, "", table, sep="\n")


def _split_heading(section: str) -> tuple[str, str]:
    """Split a docstring paragraph such as "Use: ..." into its heading, which may be empty, and its text."""
    heading, separator, text = section.partition(": ")
    return (heading, text) if separator and heading.isalpha() else ("", section)


def _describe_activation(activation: Activation) -> list[tuple[str, str]]:
    rows = [("Formula", activation.formula), ("Derivative", activation.derivative_formula), ("Kind", activation.kind)]
    if activation.parameters:
        rows.append(("Parameters", ", ".join(f"{name}={value}" for name, value in activation.parameters.items())))
    if isinstance(activation, Elementwise):
        properties = activation.properties
        labels = [
            true_label if getattr(properties, name) else false_label
            for name, (true_label, false_label) in _PROPERTY_LABELS.items()
        ]
        minimum, maximum = properties.range
        rows.append(("Range", f"{minimum:.4g} to {maximum:.4g}"))
        rows.append(("Properties", ", ".join(labels)))
        rows.append(("Gain", f"{properties.gain:.4g}. {_GAIN_EXPLANATION}"))
        if properties.can_die:
            rows.append(("Can die", _DYING_EXPLANATION))
    return rows


def evaluate_activation(
    name: NameArgument,
    numbers: Annotated[
        list[float], typer.Argument(help="The inputs. For a gated unit: the gate values, then the up values.")
    ],
    derivative: Annotated[bool, typer.Option("--derivative", help="Print the derivatives.")] = False,
    jacobian: Annotated[bool, typer.Option("--jacobian", help="Print the Jacobian, a row for each output.")] = False,
) -> None:
    """Evaluate an activation, its derivative or its Jacobian, in float64."""
    activation = registry.get(name)
    if derivative and jacobian:
        raise ValueError("--derivative and --jacobian are mutually exclusive")
    if activation.kind == "loss":
        raise ValueError(f"{activation} is a loss, which needs targets: call nl.{activation.name} from Python")
    if derivative and activation.kind != "elementwise":
        raise ValueError(f"--derivative requires an elementwise activation, got {activation}: use --jacobian")

    x = np.array(numbers)
    if activation.kind == "gated":
        result = _evaluate_gated(activation, x, jacobian)
    elif jacobian:
        result = activation.jacobian(x)
    elif derivative:
        result = activation.derivative(x)
    else:
        result = activation(x)
    _print_matrix(np.atleast_2d(result))


def _evaluate_gated(activation: Gated, x: FloatArray, jacobian: bool) -> FloatArray:
    if len(x) % 2:
        raise ValueError(f"{activation} requires an even number of inputs (gate values, then up values), got {len(x)}")
    gate, up = np.split(x, 2)
    if not jacobian:
        return activation(gate, up)
    partial_derivatives = activation.vjp(gate, up, np.ones_like(up))
    return np.hstack([np.diag(partial_derivative) for partial_derivative in partial_derivatives])


def _print_matrix(matrix: FloatArray) -> None:
    rows = [[repr(value) for value in row] for row in matrix.tolist()]
    column_width = max(len(cell) for row in rows for cell in row) if len(rows) > 1 else 0
    for row in rows:
        print_line(" ".join(cell.rjust(column_width) for cell in row))


def plot_activations(
    names: Annotated[list[str], typer.Argument(help="The activations to plot.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The image file to write: .png, .svg or .pdf.")],
    xlim: Annotated[tuple[float, float], typer.Option("--range", help="The minimum and maximum of x.")] = (-4.0, 4.0),
) -> None:
    """Plot activations and their derivatives."""
    if not output.suffix:
        raise ValueError(f"--output needs a file extension that selects the format, such as .png, got {output}")
    plot(names, xlim=xlim).savefig(output, dpi=150)
    print_line(f"Wrote {output}")
