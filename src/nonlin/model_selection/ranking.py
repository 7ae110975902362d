"""Rank candidates by their scores on the folds, and test which differ significantly from the best."""

import numpy as np
import pandas as pd
from scipy import special, stats

LINEAR_BASELINE = "linear baseline"
TRIVIAL_BASELINE = "trivial baseline"
BASELINES = [LINEAR_BASELINE, TRIVIAL_BASELINE]

CONFIDENCE = 0.95
MAX_COMPETITOR_DEFICIT = 3  # in standard errors
MAX_CORRELATION = 0.9  # A few folds cannot show that a correlation is higher.
_HERMITE_NODE_COUNT = 96
_CHI_QUANTILE_COUNT = 500


def rank_candidates(scores: pd.DataFrame, fit_seconds: pd.DataFrame, test_train_ratio: float) -> pd.DataFrame:
    """Summarize DataFrames that have a row for each candidate and a column for each fold, best candidate first.

    `test_train_ratio` is a fold's number of test rows over its number of training rows.
    """
    ranking = pd.DataFrame({"score": scores.mean(axis=1, skipna=False), "std": scores.std(axis=1, skipna=False)})
    is_tied = _find_ties_with_best(scores.dropna(), test_train_ratio)
    ranking["tied_with_best"] = is_tied.reindex(ranking.index, fill_value=False)
    ranking["fit_seconds"] = fit_seconds.median(axis=1)  # The first fit may include compilation.
    return ranking.sort_values("score", ascending=False, kind="stable").rename_axis("activation")


def _find_ties_with_best(scores: pd.DataFrame, test_train_ratio: float) -> pd.Series:
    """Apply Hsu's multiple comparisons with the best to paired differences, with Nadeau and Bengio's variance.

    Pairing removes the difficulty of each fold, which all candidates share. The folds share training rows, so their
    differences vary less than those of independent datasets would. The `test_train_ratio` term corrects for that.
    """
    candidate_count, fold_count = scores.shape
    if candidate_count < 2 or fold_count < 2:
        return pd.Series(True, scores.index, bool)
    best_name = scores.mean(axis=1).idxmax()
    differences = scores.loc[best_name] - scores

    # On a few small folds a difference can be constant by chance, so the networks' median variance is a lower bound.
    variances = differences.var(axis=1)
    network_variances = variances.drop(BASELINES, errors="ignore")
    min_variance = network_variances[network_variances > 0].median()
    variances[network_variances.index] = np.fmax(network_variances, min_variance)

    standard_errors = np.sqrt(variances * (1 / fold_count + test_train_ratio))
    rounding_errors = 1e-12 * scores.abs().max(axis=1) + np.finfo(float).tiny
    t_statistics = differences.mean(axis=1) / (standard_errors + rounding_errors)
    p_values = []
    for name in scores.index:
        competitor_count, correlation = _estimate_competitor_count_and_correlation(scores, name, test_train_ratio)
        p_values.append(compute_dunnett_p_value(t_statistics[name], fold_count - 1, competitor_count, correlation))
    return pd.Series(p_values, scores.index) > 1 - CONFIDENCE


def _estimate_competitor_count_and_correlation(
    scores: pd.DataFrame, name: str, test_train_ratio: float
) -> tuple[int, float]:
    """Return how many candidates could outscore `name` by chance, and the mean correlation of their differences to it.

    A candidate that is far behind had no such chance, and strongly correlated ones had little more than a single one.
    """
    differences = (scores.drop(name) - scores.loc[name]).T
    fold_count = len(differences)
    min_differences = -MAX_COMPETITOR_DEFICIT * differences.std() * np.sqrt(1 / fold_count + test_train_ratio)
    differences = differences.loc[:, differences.mean() >= min_differences]
    competitor_count = differences.shape[1]
    if competitor_count < 2:
        return 1, 0.0
    correlations = differences.corr().to_numpy()[np.triu_indices(competitor_count, 1)]
    return competitor_count, float(np.clip(np.nan_to_num(correlations).mean(), 0, MAX_CORRELATION))


def compute_dunnett_p_value(t: float, degrees_of_freedom: int, competitor_count: int, correlation: float) -> float:
    """Return the probability that the best of `competitor_count` equally good competitors leads by at least `t`."""
    # Integrate over the noise that all differences share, and over the estimated standard deviation.
    shared_noise, weights = special.roots_hermitenorm(_HERMITE_NODE_COUNT)
    quantiles = (np.arange(_CHI_QUANTILE_COUNT) + 0.5) / _CHI_QUANTILE_COUNT
    scales = stats.chi.ppf(quantiles, degrees_of_freedom)[:, None] / np.sqrt(degrees_of_freedom)
    z = (t * scales + np.sqrt(correlation) * shared_noise) / np.sqrt(1 - correlation)
    probability_all_below = special.ndtr(z) ** competitor_count
    return float(1 - probability_all_below.mean(axis=0) @ weights / weights.sum())
