"""The significance test for ties with the best candidate, and the recommendation that follows from it."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nonlin.model_selection.ranking import LINEAR_BASELINE, TRIVIAL_BASELINE, compute_dunnett_p_value, rank_candidates
from nonlin.model_selection.recommendation import build_recommendation

pytestmark = pytest.mark.filterwarnings("error")
FOLD_SCORES = np.array([0.70, 0.90, 0.80, 0.95, 0.65])  # The folds differ in difficulty, for every candidate alike.
NOISE = np.array([0.003, -0.003, 0.0, 0.002, -0.002])
TEST_TRAIN_RATIO = 0.25


def rank_scores(**scores):
    """Rank candidates by their scores on the folds. The keywords `linear` and `trivial` are the baselines."""
    table = pd.DataFrame(scores).T.rename(index={"linear": LINEAR_BASELINE, "trivial": TRIVIAL_BASELINE})
    return rank_candidates(table, table, TEST_TRAIN_RATIO)


def test_consistent_gap_is_significant_despite_variance_between_folds():
    ranking = rank_scores(best=FOLD_SCORES, close=FOLD_SCORES - 0.001 + NOISE, worse=FOLD_SCORES - 0.02 - NOISE)
    assert ranking["tied_with_best"].tolist() == [True, True, False]


@pytest.mark.parametrize("gap", np.linspace(0.001, 0.006, 8))
def test_two_candidates_use_corrected_paired_t_test(gap):
    other_scores = FOLD_SCORES - gap + NOISE
    t = stats.ttest_rel(FOLD_SCORES, other_scores).statistic / np.sqrt(1 + 5 * TEST_TRAIN_RATIO)
    ranking = rank_scores(best=FOLD_SCORES, other=other_scores)
    assert ranking.loc["other", "tied_with_best"] == (stats.t.sf(t, 4) > 0.05)


def test_dunnett_p_value_matches_scipy():
    control, *competitors = np.random.default_rng(0).normal([[0], [0], [0.5], [1], [1.5]], size=(5, 4))
    expected = stats.dunnett(*competitors, control=control, alternative="greater", random_state=0)
    p_values = [compute_dunnett_p_value(t, 15, 4, 0.5) for t in expected.statistic]
    assert p_values == pytest.approx(expected.pvalue, abs=2e-3)


def test_equal_candidates_rarely_differ_significantly():
    samples = np.random.default_rng(0).standard_normal((40, 6, 5))
    rankings = [rank_scores(**dict(zip("abcdef", scores, strict=True))) for scores in samples]
    assert sum(not ranking.loc["a", "tied_with_best"] for ranking in rankings) <= 2


@pytest.mark.parametrize(
    ("tanh_gap", "linear_gap", "trivial_gap", "expected"),
    [
        (0.1, 0.2, 0.5, "Use relu: it is clearly ahead"),
        (0.001, 0.2, 0.5, "The choice does not matter here"),
        (0.1, 0.001, 0.5, "A linear model is enough"),
        (0.001, 0.001, 0.001, "Nothing does clearly better than a constant guess"),
    ],
)
def test_recommendation_depends_on_gaps_to_best(tanh_gap, linear_gap, trivial_gap, expected):
    gaps = {"tanh": tanh_gap, "linear": linear_gap, "trivial": trivial_gap}
    ranking = rank_scores(relu=FOLD_SCORES, **{name: FOLD_SCORES - gap + NOISE for name, gap in gaps.items()})
    assert build_recommendation(ranking, []).startswith(expected)


def test_large_insignificant_gap_does_not_recommend_linear_model():
    ranking = rank_scores(relu=FOLD_SCORES, linear=FOLD_SCORES - 0.1 + 60 * NOISE, trivial=FOLD_SCORES * 0)
    assert ranking.loc[LINEAR_BASELINE, "tied_with_best"]
    assert "may be noise" in build_recommendation(ranking, [])
