"""References for the row-wise functions and their vector-Jacobian products, in long double, along the last axis."""

import numpy as np


def _sum_rows(x: np.ndarray) -> np.ndarray:
    return x.sum(-1, keepdims=True)


def subtract_row_max(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.longdouble)
    return x - x.max(-1, keepdims=True)


def log_softmax(x: np.ndarray) -> np.ndarray:
    other_terms = np.exp(subtract_row_max(x))
    np.put_along_axis(other_terms, x.argmax(-1, keepdims=True), 0, -1)  # log1p adds the maximum's term, which is 1
    return subtract_row_max(x) - np.log1p(_sum_rows(other_terms))


def softmax(x: np.ndarray) -> np.ndarray:
    terms = np.exp(subtract_row_max(x))
    return terms / _sum_rows(terms)


def logsumexp(x: np.ndarray) -> np.ndarray:
    return x.max(-1) - log_softmax(x).max(-1)


def entmax(x: np.ndarray, alpha: float) -> np.ndarray:
    """Return max((alpha - 1) x - threshold, 0) ** (1 / (alpha - 1)), bisecting the threshold so that rows sum to 1."""
    scale = np.longdouble(alpha) - 1
    scaled = scale * subtract_row_max(x)
    threshold = np.full_like(_sum_rows(scaled), -1)
    for step in 0.5 ** np.arange(1, 80):
        is_too_low = _sum_rows(np.maximum(scaled - (threshold + step), 0) ** (1 / scale)) >= 1
        threshold += np.where(is_too_low, step, 0)
    return np.maximum(scaled - threshold, 0) ** (1 / scale)


def _subtract_weighted_mean(weights: np.ndarray, grad: np.ndarray) -> np.ndarray:
    """Return weights * (grad - its weighted mean).

    `grad` is first shifted to be 0 at the largest weight, which avoids cancellation if that weight dominates the row.
    """
    grad = grad.astype(np.longdouble)
    grad = grad - np.take_along_axis(grad, weights.argmax(-1, keepdims=True), -1)
    return weights * (grad - _sum_rows(weights * grad) / _sum_rows(weights))


def softmax_vjp(x: np.ndarray, grad: np.ndarray) -> np.ndarray:
    return _subtract_weighted_mean(softmax(x), grad)


def log_softmax_vjp(x: np.ndarray, grad: np.ndarray) -> np.ndarray:
    """Return grad - softmax * sum(grad), separating each element's own term from the sum to avoid cancellation."""
    grad = grad.astype(np.longdouble)
    return -grad * np.expm1(log_softmax(x)) - softmax(x) * (_sum_rows(grad) - grad)


def entmax_vjp(x: np.ndarray, grad: np.ndarray, alpha: float) -> np.ndarray:
    y = entmax(x, alpha)
    weights = np.power(y, 2 - np.longdouble(alpha), out=np.zeros_like(y), where=y > 0)
    return _subtract_weighted_mean(weights, grad)
