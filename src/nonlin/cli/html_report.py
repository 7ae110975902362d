"""The HTML report of a comparison: a single file with no scripts and no external resources."""

from base64 import b64encode
from io import BytesIO
from typing import Literal

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from pandas import DataFrame

from nonlin.core.activation import Activation
from nonlin.model_selection.cross_validation import CrossValidator, FoldResult
from nonlin.model_selection.ranking import TRIVIAL_BASELINE
from nonlin.plotting.activations import COLORS, apply_axes_style, create_figure, evaluate_curves, iterate_line_styles

_CHART_SIZE = (3.6, 2.4)  # in inches: about the width of a phone, so that the labels are not scaled down there
_MAX_SHORT_NAME_LENGTH = 10  # Three such names fit in one row of the narrow chart's legend.

type _Limits = tuple[float, float]


def render_report(validator: CrossValidator, ranking: DataFrame, title: str) -> str:
    """Return the HTML for `ranking`, the result of `validator.run`."""
    network_names = [name for name in ranking.index if name in validator.activations]
    score_min, score_max = _compute_score_limits(ranking)

    def format_position(score: float) -> str:
        fraction = np.clip((score - score_min) / (score_max - score_min), 0, 1)
        return f"{100 * fraction:.1f}%"

    environment = Environment(
        loader=PackageLoader("nonlin.cli"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["number"] = _format_number
    environment.filters["position"] = format_position
    return environment.get_template("report.html").render(
        title=title,
        rows=list(ranking.itertuples()),
        networks=_build_network_sections(validator, network_names),
        validation_charts=_render_validation_charts(validator, network_names),
        score_min=score_min,
        score_max=score_max,
        **ranking.attrs,
    )


def _format_number(value: float, digits: int = 4) -> str:
    return f"{value:.{digits}f}" if np.isfinite(value) else "none"


def _compute_score_limits(ranking: DataFrame) -> _Limits:
    """Return round limits for the score axis, which cover one standard deviation around each score."""
    if not ranking.loc[TRIVIAL_BASELINE, "tied_with_best"]:
        # Its much lower score would compress the differences between the other candidates.
        ranking = ranking.drop(index=TRIVIAL_BASELINE)
    std = ranking["std"].fillna(0)
    lower = (ranking["score"] - std).min()
    upper = (ranking["score"] + std).max()
    if upper > lower:
        ticks = MaxNLocator(10).tick_values(lower, upper)
        return ticks[0], ticks[-1]
    return lower - 1, upper + 1


def _build_network_sections(validator: CrossValidator, names: list[str]) -> dict[str, dict[str, object]]:
    """Return the template variables of each network. All training loss charts have the same axis limits."""
    curves = [result.training_losses for results in validator.results.values() for result in results]
    positive_losses = [loss for curve in curves for loss in curve if loss > 0]
    epoch_count = max(map(len, curves))
    loss_limits = (min(positive_losses) / 1.2, max(positive_losses) * 1.2) if positive_losses else None

    sections: dict[str, dict[str, object]] = {}
    for name in names:
        activation = validator.activations[name]
        results = validator.results[name]
        sections[name] = {
            "formula": activation.formula,
            "activation_chart": _render_activation_chart(activation),
            "loss_chart": _render_training_loss_chart(results, epoch_count, loss_limits) if loss_limits else None,
            "diagnosis": results[0].diagnosis,
        }
    return sections


def _render_validation_charts(validator: CrossValidator, names: list[str]) -> dict[str, str] | None:
    """Plot all validation losses of the first fold, which use the same rows, for a wide and for a narrow screen."""
    curves = {name: curve for name in names if (curve := validator.results[name][0].validation_losses)}
    if not curves:
        return None
    narrow_legend_columns = 3 if max(map(len, curves)) <= _MAX_SHORT_NAME_LENGTH else 1
    return {
        "wide": _render_validation_chart(curves, (9.6, 3.6), "outside right upper", 1),
        "narrow": _render_validation_chart(curves, (3.6, 4), "outside lower center", narrow_legend_columns),
    }


def _render_validation_chart(
    curves: dict[str, list[float]],
    size: tuple[float, float],
    legend_location: Literal["outside right upper", "outside lower center"],
    legend_columns: int,
) -> str:
    figure = create_figure(*size)
    axes = figure.subplots()
    for (name, curve), style in zip(curves.items(), iterate_line_styles(), strict=False):
        axes.plot(_get_epoch_numbers(curve), curve, label=name, linewidth=1.4, **style)
        axes.plot(np.argmin(curve) + 1, min(curve), "o", color=style["color"])
    loss_limits = _compute_validation_loss_limits(list(curves.values()))
    apply_axes_style(axes, xlabel="epoch", ylabel="validation loss", xscale="log", ylim=loss_limits)
    axes.xaxis.set_major_formatter("{x:g}")
    figure.legend(loc=legend_location, ncols=legend_columns, frameon=False, columnspacing=1, handlelength=2.5)
    return _encode_data_url(figure)


def _compute_validation_loss_limits(curves: list[list[float]]) -> _Limits:
    """Return limits around the curves' minima. The high losses of the first epochs would hide their differences."""
    minima = [min(curve) for curve in curves]
    best_loss = min(minima)
    median_decrease = np.median([curve[0] - min(curve) for curve in curves])
    min_span = float(np.clip(median_decrease / 3, abs(best_loss) / 10, 2 * abs(best_loss)))
    span = max(2 * (max(minima) - best_loss), min_span, 1e-6)
    return best_loss - span / 15, best_loss + span


def _get_epoch_numbers(losses: list[float]) -> range:
    return range(1, len(losses) + 1)


def _render_activation_chart(activation: Activation) -> str:
    figure = create_figure(*_CHART_SIZE)
    axes = figure.subplots()
    x = np.linspace(-4, 4, 401)
    values, derivatives = evaluate_curves(activation, x)
    axes.plot(x, values, color=COLORS[0], label="value")
    axes.plot(x, derivatives, "--", color=COLORS[1], label="derivative")
    axes.legend(frameon=False, loc="upper left")
    apply_axes_style(axes, xlabel="x", xlim=(-4, 4))
    return _encode_data_url(figure)


def _render_training_loss_chart(results: list[FoldResult], epoch_count: int, loss_limits: _Limits) -> str:
    """Plot one network's training loss, with a curve for each fold."""
    figure = create_figure(*_CHART_SIZE)
    axes = figure.subplots()
    for result in results:
        losses = result.training_losses
        axes.plot(_get_epoch_numbers(losses), losses, color=COLORS[0], alpha=0.6, linewidth=1.2)
    apply_axes_style(
        axes, xlabel="epoch", ylabel="training loss", yscale="log", xlim=(0, epoch_count), ylim=loss_limits
    )
    return _encode_data_url(figure)


def _encode_data_url(figure: Figure) -> str:
    image = BytesIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"
