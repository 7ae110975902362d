"""Generate docs/reference.md and docs/plots/ from the catalog: python tools/make_reference.py"""

import inspect
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

import nonlin as nl
from nonlin.core.properties import Properties
from nonlin.core.registry import aliases
from nonlin.plotting.activations import COLORS, apply_axes_style, create_figure, evaluate_curves

TOOLS_DIRECTORY = Path(__file__).parent
PAGE = TOOLS_DIRECTORY.parent / "docs" / "reference.md"
PLOTS = PAGE.parent / "plots"

# The section of the page for each defining module of an element-wise function, and for each other kind of function.
FAMILY_TITLES = {
    "basic": "Basic",
    "sigmoidal": "Sigmoidal",
    "rectifiers": "Rectifiers",
    "self_gated": "Smooth rectifiers",
    "smooth_rectifiers": "Smooth rectifiers",
    "shrinkage": "Shrinkage and even",
    "periodic": "Periodic",
    "log_probabilities": "Probabilities and their logarithms",
    "gated": "Gated units",
    "rowwise": "Row-wise",
    "loss": "Losses",
}
DERIVATIVE_LABELS = {"elementwise": "Derivative", "gated": "Derivatives", "rowwise": "Jacobian", "loss": "Gradient"}
PROPERTY_FLAGS = ("monotonic", "zero_centered", "smooth", "saturates", "can_die")
OVERVIEW_NAMES = ("step", "sigmoid", "tanh", "relu", "prelu", "elu", "softplus", "gelu", "swish", "mish")


def get_family(activation: nl.Activation) -> str:
    """Return the key of `activation` in `FAMILY_TITLES`."""
    return activation.__module__.rpartition(".")[2] if activation.kind == "elementwise" else activation.kind


def group_by_family() -> dict[str, list[nl.Activation]]:
    family_order = list(FAMILY_TITLES)
    families: dict[str, list[nl.Activation]] = {}
    for activation in sorted(nl.catalog().values(), key=lambda activation: family_order.index(get_family(activation))):
        families.setdefault(FAMILY_TITLES[get_family(activation)], []).append(activation)
    return families


def format_code_list(texts: list[str]) -> str:
    return ", ".join(f"`{text}`" for text in texts)


def format_properties(properties: Properties) -> str:
    low, high = properties.range
    parts = [f"range {round(low, 4):g} to {round(high, 4):g}"]
    if not np.isnan(properties.gain):
        parts.append(f"gain {round(properties.gain, 4):g}")
    if flags := [flag for flag in PROPERTY_FLAGS if getattr(properties, flag)]:
        parts.append(format_code_list(flags))
    return "; ".join(parts)


def describe_activation(activation: nl.Activation) -> tuple[str, dict[str, str]]:
    """Return the docstring's unlabeled paragraphs, and the labeled fields: the computed ones, then the docstring's."""
    fields = {
        "Formula": f"`{activation.formula}`",
        DERIVATIVE_LABELS[activation.kind]: f"`{activation.derivative_formula}`",
        "Domain": format_code_list(activation.domain),
    }
    if activation.kind == "elementwise":
        fields["Properties"] = format_properties(activation.properties)
    fields["Also called"] = format_code_list(aliases[activation.name])
    summary_paragraphs = []
    for paragraph in activation.__doc__.split("\n\n"):
        text = " ".join(paragraph.split())
        label, colon, content = text.partition(": ")
        if colon and label.isalpha():
            fields[label] = content
        else:
            summary_paragraphs.append(text)
    return "\n\n".join(summary_paragraphs), {label: text for label, text in fields.items() if text}


def render_page() -> str:
    source = (TOOLS_DIRECTORY / "reference.md.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return template.render(families=group_by_family(), describe=describe_activation, signature=inspect.signature)


def plot_activation(activation: nl.Activation) -> Figure:
    _, upper_bound = activation.properties.range
    x_limit = upper_bound + 2 if 5 < upper_bound < np.inf else 4  # wide enough to show a cap, such as relu6's
    figure = nl.plot([activation], xlim=(-x_limit, x_limit))
    figure.legends.clear()
    figure.set_size_inches(6.4, 2.1)
    for axes in figure.axes:
        axes.set_xlabel("")
        # This line keeps 0 in view, so that a small derivative is not mistaken for 0.
        axes.axhline(0, color="#999999", linewidth=0.8, zorder=1)
    return figure


def plot_overview() -> Figure:
    figure = create_figure(10, 3.9)
    x = np.linspace(-3, 3, 1201)
    for name, axes in zip(OVERVIEW_NAMES, figure.subplots(2, 5, sharex=True, sharey=True).flat, strict=True):
        value, derivative = evaluate_curves(nl.get(name), x)
        axes.plot(x, value, color=COLORS[0], linewidth=2.4, label="value")
        axes.plot(x, derivative, color=COLORS[1], linewidth=1.4, label="derivative")
        apply_axes_style(axes, title=name, xlim=(-3, 3), ylim=(-1.2, 2.2), xticks=(-2, 0, 2), yticks=(-1, 0, 1, 2))
    figure.legend(handles=axes.lines, loc="outside lower center", ncols=2, frameon=False)
    return figure


def read_table_columns(page_name: str, marker: str) -> list[tuple[str, ...]]:
    """Return the columns of the Markdown table that follows the comment `marker` in docs/`page_name`."""
    text = PAGE.with_name(page_name).read_text(encoding="utf-8")
    table = text.split(f"<!-- {marker} -->\n")[1].split("\n\n")[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    return list(zip(*rows, strict=True))


def parse_speedups(cells: Sequence[str]) -> list[float]:
    return [float(cell.partition("x")[0]) for cell in cells]


def finish_bar_chart(axes: Axes, labels: Sequence[str], xlabel: str, xmargin: float) -> Figure:
    apply_axes_style(axes, yticks=np.arange(len(labels)), yticklabels=labels, xlabel=xlabel, xmargin=xmargin)
    axes.yaxis.grid(False)
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="lower right")
    return axes.figure


def plot_speed() -> Figure:
    _, workloads, mean_cells, worst_cells = read_table_columns("benchmarks.md", "speed")
    axes = create_figure(7.5, 3.3).subplots()
    positions = np.arange(len(workloads))
    bars = axes.barh(positions, parse_speedups(mean_cells), 0.6, label="geometric mean", color=COLORS[0])
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    worst_speedups = parse_speedups(worst_cells)
    axes.plot(worst_speedups, positions, "o", color="white", markeredgecolor="black", markersize=5, label="worst case")
    axes.axvline(1, color="black", linewidth=0.8)
    labels = [workload.replace("`", "") for workload in workloads]
    return finish_bar_chart(axes, labels, xlabel="the fastest peer's time over nonlin's", xmargin=0.1)


def plot_memory() -> Figure:
    model_names, stock_cells, fused_cells, *_ = read_table_columns("memory.md", "memory")
    axes = create_figure(7.5, 2.9).subplots()
    positions = np.arange(len(model_names))
    series = [(-0.2, stock_cells, "stock", "#b0b0b0"), (0.2, fused_cells, "after nlt.fuse", COLORS[0])]
    for offset, cells, label, color in series:
        bars = axes.barh(positions + offset, list(map(int, cells)), 0.4, label=label, color=color)
        axes.bar_label(bars, padding=3, size=8)
    return finish_bar_chart(axes, model_names, xlabel="memory for one training step on 1,000 tokens, MiB", xmargin=0.08)


def save_figure(figure: Figure, name: str, dpi: int) -> None:
    """Save `figure` as a PNG with a 64-color palette, which makes a line plot about a third of the size."""
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    image = Image.open(buffer).convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE)
    image.save(PLOTS / f"{name}.png", optimize=True)


def main() -> None:
    PAGE.write_text(render_page(), encoding="utf-8")
    PLOTS.mkdir(exist_ok=True)
    save_figure(plot_overview(), "overview", dpi=160)
    save_figure(plot_speed(), "speed", dpi=110)
    save_figure(plot_memory(), "memory", dpi=110)
    for name, activation in nl.catalog().items():
        if activation.kind == "elementwise":
            save_figure(plot_activation(activation), name, dpi=90)


if __name__ == "__main__":
    main()
