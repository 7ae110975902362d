"""Turn a ranking into a recommendation of a few sentences."""

from collections.abc import Sequence

import pandas as pd

from nonlin.formatting import format_names
from nonlin.model_selection.ranking import BASELINES, LINEAR_BASELINE, TRIVIAL_BASELINE

# Score differences that do not matter, as fractions of the best score's lead over the trivial baseline, so that they
# mean the same for every scorer.
MAX_NEGLIGIBLE_GAP = 0.01  # even if it is statistically significant
MAX_NEGLIGIBLE_TIED_GAP = 0.03  # if it is not


def build_recommendation(ranking: pd.DataFrame, unconverged: Sequence[str]) -> str:
    """Recommend a model from the result of `rank_candidates`. `unconverged` names the networks that hit `max_iter`."""
    scores = ranking["score"].dropna()
    network_scores = scores.drop(BASELINES, errors="ignore")
    if network_scores.empty:
        return "No network could be scored, so there is nothing to recommend."
    recommendation = _choose_model(ranking, scores, network_scores)
    if unconverged:
        recommendation += f" Training reached max_iter for {format_names(unconverged)}, so more epochs may change this."
    return recommendation


def _choose_model(ranking: pd.DataFrame, scores: pd.Series, network_scores: pd.Series) -> str:
    """Recommend a baseline if one suffices, and otherwise an activation."""
    best_name = scores.index[0]
    best_network = network_scores.index[0]
    if ranking["std"].isna().all():
        return f"{best_name} scores highest, but one split cannot show whether its lead is noise: use more folds."

    is_tied = ranking["tied_with_best"]
    lead_over_trivial = scores.iloc[0] - scores.get(TRIVIAL_BASELINE, scores.min())
    if is_tied[TRIVIAL_BASELINE]:
        detail = ""
        if lead_over_trivial > 0:
            detail = f" ({best_name} scores {_format_scores(scores, best_name, TRIVIAL_BASELINE)})"
        return (
            f"Nothing does clearly better than a constant guess{detail}, so this ranking says little. "
            "More rows, more folds or other columns may show a pattern."
        )

    gaps = scores.iloc[0] - scores
    is_small_tie = is_tied[scores.index] & (gaps <= MAX_NEGLIGIBLE_TIED_GAP * lead_over_trivial)
    is_equivalent = (gaps <= MAX_NEGLIGIBLE_GAP * lead_over_trivial) | is_small_tie
    if is_equivalent.get(LINEAR_BASELINE, False):
        comparison = _format_scores(scores, LINEAR_BASELINE, best_network)
        return f"A linear model is enough: it scores {comparison} for the best network, {best_network}."

    recommendation = _choose_activation(network_scores, is_tied, is_equivalent)
    if LINEAR_BASELINE not in scores:
        return recommendation
    if is_tied[LINEAR_BASELINE]:
        comparison = _format_scores(scores, best_network, LINEAR_BASELINE)
        return f"{recommendation} Its lead over a linear model, {comparison}, may be noise: try more folds."
    return f"{recommendation} A linear model is clearly worse, at {scores[LINEAR_BASELINE]:.4g}."


def _choose_activation(scores: pd.Series, is_tied: pd.Series, is_equivalent: pd.Series) -> str:
    """Recommend the first of the networks' sorted `scores`, and state how clear its lead is."""
    best_name = scores.index[0]
    best_score = scores.iloc[0]
    other_names = scores.index[1:]
    if other_names.empty:
        return f"Use {best_name}, which scores {best_score:.4g}."
    if is_equivalent[other_names].all():
        return (
            f"The choice does not matter here: every activation scores from {scores.iloc[-1]:.4g} to "
            f"{best_score:.4g}. Use {best_name}, or the one that you prefer."
        )

    comparison = _format_scores(scores, best_name, other_names[0])
    if is_tied[other_names].all():
        return f"No activation is clearly best. Use {best_name}, which leads with {comparison}."
    close_names = [name for name in other_names if is_tied[name] or is_equivalent[name]]
    if not close_names:
        return f"Use {best_name}: it is clearly ahead, with {comparison} for {other_names[0]}."
    recommendation = f"Use {best_name}, which scores {best_score:.4g}. Not clearly worse: {format_names(close_names)}."
    if worse_names := [name for name in other_names if name not in close_names]:
        recommendation += f" Clearly worse: {format_names(worse_names)}."
    return recommendation


def _format_scores(scores: pd.Series, first_name: str, second_name: str) -> str:
    return f"{scores[first_name]:.4g} against {scores[second_name]:.4g}"
