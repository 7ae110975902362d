"""The top-k, top-p and min-p filters for sampling. Each is a threshold on the scores, so nothing is sorted."""

from math import inf

from nonlin.functions.shifted_logits import ShiftedLogits
from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import assume_range, fast_exp, is_given, log, row_search, row_sum, same_along_row, where


@Formula.trace
def _mask_below_threshold(z: Expr, scores: Expr, threshold: Expr) -> Expr:
    return assume_range(where(scores < threshold, -inf, z), -inf, 0)


# A filtered element has a probability of 0, which already zeroes its gradient. With a derivative of 1 here, the
# gradient depends on the output alone.
_mask_below_threshold.declare()(lambda z: 1)


def filter_logits(logits: ShiftedLogits, top_k: Expr, top_p: Expr, min_p: Expr) -> Expr:
    """Return `logits.z`, with -inf for filtered elements. Each filter applies to what the previous one kept.

    Elements are ranked by their unshifted scores, since shifting and scaling can round distinct scores to one value.
    """
    k = same_along_row(top_k)
    p = same_along_row(top_p)
    min_ratio = same_along_row(min_p)
    scores, max_score, scale = logits.unshifted
    z = logits.z

    kth_score = row_search(scores, lambda t: where(scores >= t, -1, 0), -k, max_score, scale)
    z = where(is_given(top_k), _mask_below_threshold(z, scores, kth_score), z)

    candidates = where(is_given(top_k), where(scores < kth_score, -inf, scores), scores)
    # Sum the probability mass below the threshold instead of above it, which is far more accurate near p = 1.
    excluded_mass = (1 - p) * row_sum(fast_exp(z))
    top_p_score = row_search(
        candidates, lambda t: where(candidates < t, fast_exp(z), 0), excluded_mass, max_score, scale
    )
    z = where(is_given(top_p), _mask_below_threshold(z, scores, where(p >= 1, -inf, top_p_score)), z)

    # A tiny distance from the maximum can underflow to z = 0, so min_p = 1 compares the scores instead.
    ranking = where(min_ratio >= 1, scores, z)
    threshold = where(min_ratio >= 1, max_score, log(min_ratio))
    return where(is_given(min_p), _mask_below_threshold(z, ranking, threshold), z)
