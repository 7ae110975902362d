"""The plot of a training run that `watch` recorded."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from nonlin.diagnostics.findings import DEFAULT_THRESHOLDS
from nonlin.diagnostics.report import Finding, Layer
from nonlin.plotting.activations import COLORS, apply_axes_style, create_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType

# The keys are fields of `Layer`.
PANEL_TITLES = {
    "dead": "dead units",
    "saturated": "saturated inputs",
    "mean": "mean output",
    "gradient_rms": "gradient RMS",
}
FRACTION_THRESHOLDS = {
    "dead": DEFAULT_THRESHOLDS.max_dead_fraction,
    "saturated": DEFAULT_THRESHOLDS.max_saturated_fraction,
}
MAX_LEGEND_LAYERS = 12
DENSE_POINT_COUNT = 30  # A line with at least this many points is drawn without markers.
GRAY = "#666666"


def plot_history(records: list[tuple[int, Layer]], findings: list[Finding]) -> Figure:
    """Plot each metric against the step, with one line per layer. `records` contains (step, layer) pairs."""
    if not records:
        raise ValueError("there is nothing to plot: no activation was measured during training")
    figure = create_figure(10, 6)
    panels = dict(zip(PANEL_TITLES, figure.subplots(2, 2, sharex=True).ravel(), strict=True))
    _draw_layers(panels, records)
    layer_lines = list(panels["mean"].lines)

    for metric, axes in panels.items():
        is_bottom_row = metric in ("mean", "gradient_rms")
        apply_axes_style(axes, title=PANEL_TITLES[metric], xlabel="step" if is_bottom_row else "")
        axes.xaxis.get_major_locator().set_params(integer=True)
    for metric, threshold in FRACTION_THRESHOLDS.items():
        panels[metric].set_ylim(-0.03, 1.03)
        panels[metric].yaxis.set_major_formatter("{x:.0%}")
        panels[metric].axhline(threshold, color=GRAY, linewidth=0.8, linestyle=":")
    if any(0 < layer.gradient_rms < math.inf for _, layer in records):
        panels["gradient_rms"].set_yscale("log")
    _mark_onsets(panels, findings)

    legend_indices = np.unique(np.linspace(0, len(layer_lines) - 1, MAX_LEGEND_LAYERS).round().astype(int))
    figure.legend(handles=[layer_lines[index] for index in legend_indices], loc="outside right upper", frameon=False)
    return figure


def _draw_layers(panels: dict[str, Axes], records: list[tuple[int, Layer]]) -> None:
    records_by_name = defaultdict(list)
    for step, layer in records:
        records_by_name[layer.name].append((step, layer))
    for (name, layer_records), color in zip(records_by_name.items(), _choose_colors(len(records_by_name)), strict=True):
        steps, layers = zip(*layer_records, strict=True)
        marker = "." if len(steps) < DENSE_POINT_COUNT else ""
        label = f"{name} ({layers[0].activation})"
        for metric, axes in panels.items():
            values = np.array([getattr(layer, metric) for layer in layers])
            axes.plot(steps, np.where(np.isfinite(values), values, np.nan), color=color, marker=marker, label=label)


def _choose_colors(layer_count: int) -> list[ColorType]:
    """Return distinct colors, or a gradient by depth if there are too many layers for that."""
    from matplotlib import colormaps

    if layer_count <= len(COLORS):
        return list(COLORS[:layer_count])
    return list(colormaps["viridis"](np.linspace(0, 0.9, layer_count)))


def _mark_onsets(panels: dict[str, Axes], findings: list[Finding]) -> None:
    """Draw a vertical line at the first step of each kind of finding, and add that step to the panel's title."""
    onsets_by_metric: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for finding in sorted(findings, key=lambda finding: finding.step or 0):
        metric = finding.kind if finding.kind in panels else "gradient_rms"
        onsets_by_metric[metric].setdefault(finding.kind, finding.step or 0)
    for name, onsets in onsets_by_metric.items():
        axes = panels[name]
        for step in onsets.values():
            axes.axvline(step, color=GRAY, linewidth=1, linestyle="--")
        if name in onsets:
            axes.set_title(f"{PANEL_TITLES[name]}: a fault since step {onsets[name]:,}")
        else:
            subtitle = ", ".join(f"{kind} since step {step:,}" for kind, step in onsets.items())
            axes.set_title(f"{PANEL_TITLES[name]}\n{subtitle}")
