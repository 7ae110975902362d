"""`plot`: activations and their derivatives, side by side."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, cycle
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from nonlin import optional_imports
from nonlin.array_types import FloatArray
from nonlin.core.activation import Activation
from nonlin.core.activation_arguments import label_activations
from nonlin.core.activation_types import Elementwise, Gated, Rowwise

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#8c6d31")
DASH_PATTERNS = ((0, (5, 3)), (0, (1, 2)), (0, (3, 2, 1, 4)), (3, (3, 6)), (0, (8, 4)))
LABEL_SUFFIXES = {"gated": ", with up = 1", "rowwise": ", first element of [x, 0]"}
POINT_COUNT = 801
MAX_LEGEND_ROWS = 18


class LineStyle(TypedDict):
    color: str
    linestyle: str | tuple[int, tuple[int, ...]]


def plot(
    activations: str | Activation | Iterable[str | Activation],
    *,
    xlim: tuple[float, float] = (-4.0, 4.0),
    ax: Axes | Iterable[Axes] | None = None,
) -> Figure:
    """Plot activations (left) and their derivatives (right) over `xlim`, and return the Matplotlib figure.

    `ax` is a pair of existing axes to draw on, or a single one for the values alone. A gated unit is plotted with
    `up = 1`, and a row-wise function as the first element of its result for `[x, 0]`.
    """
    activations_by_label = label_activations(activations, ("elementwise", "gated", "rowwise"))
    if not -np.inf < xlim[0] < xlim[1] < np.inf:
        raise ValueError(f"xlim must be two finite numbers in increasing order, got {xlim}")
    panels = list(np.asarray(create_figure(10, 4).subplots(1, 2) if ax is None else ax).ravel())
    if len(panels) not in (1, 2) or not all(hasattr(axes, "plot") for axes in panels):
        raise TypeError(f"ax must be one Matplotlib Axes, or two for the values and the derivatives, got {ax!r}")

    x = np.linspace(*xlim, POINT_COUNT)
    for (label, activation), style in zip(activations_by_label.items(), iterate_line_styles(), strict=False):
        suffix = LABEL_SUFFIXES.get(activation.kind, "")
        for axes, y in zip(panels, evaluate_curves(activation, x), strict=False):
            axes.plot(x, y, label=label + suffix, **style)
    for axes, title in zip(panels, ("value", "derivative"), strict=False):
        apply_axes_style(axes, title=axes.get_title() or title, xlabel="x", xlim=xlim)

    figure = panels[0].figure
    if ax is None:
        column_count = 1 + len(activations_by_label) // MAX_LEGEND_ROWS
        figure.legend(handles=panels[0].lines, loc="outside right upper", frameon=False, ncols=column_count)
    else:
        panels[0].legend(frameon=False)
    return figure


def evaluate_curves(activation: Activation, x: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the values and the derivatives along `x`, with any other inputs fixed as `plot` describes."""
    if isinstance(activation, Elementwise):
        return activation(x), activation.derivative(x)
    if isinstance(activation, Gated):
        ones = np.ones_like(x)
        return activation(x, ones), activation.vjp(x, ones, ones)[0]
    assert isinstance(activation, Rowwise)
    rows = np.column_stack([x, np.zeros_like(x)])
    values = activation(rows).reshape(len(x), -1)
    jacobians = activation.jacobian(rows).reshape(len(x), -1)
    return values[:, 0], jacobians[:, 0]


def create_figure(width: float, height: float) -> Figure:
    optional_imports.require_module("matplotlib")
    from nonlin.plotting.notebook import NotebookFigure

    return NotebookFigure((width, height), layout="constrained")


def iterate_line_styles() -> Iterator[LineStyle]:
    """Yield colorblind-safe styles. All but the first are dashed, so that coinciding curves stay visible."""
    yield {"color": COLORS[0], "linestyle": "-"}
    colors = chain(COLORS[1:], cycle(COLORS))
    for color, dash_pattern in zip(colors, cycle(DASH_PATTERNS), strict=False):
        yield {"color": color, "linestyle": dash_pattern}


def apply_axes_style(axes: Axes, **properties: Any) -> None:
    """Apply the shared style, and pass `properties` to `Axes.set`."""
    axes.set(axisbelow=True, **properties)
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
