"""The rewrite rules that replace textbook forms by numerically stable equivalents in every user-defined formula.

A pattern and its replacement are the same function, with the same derivatives. At an infinite argument the replacement
has the pattern's value, unless that is NaN. A result is matched again, so log(1 / (1 + exp(-x))) first becomes
log(sigmoid(x)), and then log_sigmoid(x).
"""

from math import inf

from nonlin.functions.shrinkage import logcosh
from nonlin.functions.sigmoidal import sigmoid, tanh
from nonlin.functions.smooth_rectifiers import log_sigmoid, softplus
from nonlin.functions.softmax_family import log_softmax, logmeanexp, logsumexp, softmax
from nonlin.ir.graph import Expr
from nonlin.ir.patterns import RewriteRule
from nonlin.ir.primitives import cos, exp, expm1, log, log1p, sin, where
from nonlin.ir.reductions import masked_mean, masked_sum
from nonlin.ir.rewrites import REWRITE_RULES
from nonlin.ir.special import cosh, erf, erfc, sinh


def _log_add_exp(u: Expr, v: Expr) -> Expr:
    larger = where(u > v, u, v)
    smaller = where(u > v, v, u)
    are_equal_infinities = (u == v) & (abs(u) == inf)  # their difference is NaN
    return where(are_equal_infinities, 0.5 * u + 0.5 * v, larger + softplus(smaller - larger))


REWRITE_RULES += [
    # Intermediate overflow with a finite result.
    RewriteRule(lambda u: log(1 + exp(u)), lambda u: softplus(u)),
    RewriteRule(lambda u: log1p(exp(u)), lambda u: softplus(u)),
    RewriteRule(lambda u: 1 / (1 + exp(u)), lambda u: sigmoid(-u)),
    RewriteRule(lambda u: exp(u) / (1 + exp(u)), lambda u: sigmoid(u)),
    RewriteRule(lambda u: expm1(u) / (1 + exp(u)), lambda u: tanh(u / 2)),
    RewriteRule(lambda u: exp(u) * sigmoid(-u), lambda u: sigmoid(u)),
    RewriteRule(lambda u: expm1(u) * sigmoid(-u), lambda u: tanh(u / 2)),
    RewriteRule(lambda u, v: (exp(u) - exp(v)) / (exp(u) + exp(v)), lambda u, v: tanh((u - v) / 2)),
    RewriteRule(lambda u, v: exp(u) / (exp(u) + exp(v)), lambda u, v: sigmoid(u - v), may_underflow=True),
    RewriteRule(lambda u: sinh(u) / cosh(u), lambda u: tanh(u)),
    RewriteRule(lambda u: log(cosh(u)), lambda u: logcosh(u)),
    RewriteRule(lambda u, v: log(exp(u) + exp(v)), lambda u, v: _log_add_exp(u, v)),
    RewriteRule(lambda u: exp(u) / masked_sum(exp(u)), lambda u: softmax(u)),
    RewriteRule(lambda u: log(masked_sum(exp(u))), lambda u: logsumexp(u)),
    RewriteRule(lambda u: log(masked_mean(exp(u))), lambda u: logmeanexp(u)),
    # Underflow before a logarithm.
    RewriteRule(lambda u: log(exp(u)), lambda u: u),
    RewriteRule(lambda u: log(sigmoid(u)), lambda u: log_sigmoid(u)),
    RewriteRule(lambda u: log(softmax(u)), lambda u: log_softmax(u)),
    # Cancellation, near 0 or in a tail.
    RewriteRule(lambda u: exp(u) - 1, lambda u: expm1(u)),
    RewriteRule(lambda u: cosh(u) - 1, lambda u: 2 * sinh(u / 2) ** 2),
    RewriteRule(lambda u: 1 - cos(u), lambda u: 2 * sin(u / 2) ** 2),
    RewriteRule(lambda u: 1 + erf(u), lambda u: erfc(-u)),
    RewriteRule(lambda u: 1 - erf(u), lambda u: erfc(u)),
    RewriteRule(lambda u: 1 + tanh(u), lambda u: 2 * sigmoid(2 * u)),
    RewriteRule(lambda u: 1 - tanh(u), lambda u: 2 * sigmoid(-2 * u)),
    RewriteRule(lambda u: 1 - tanh(u) ** 2, lambda u: tanh.derivative(u)),
    RewriteRule(lambda u: 1 - sigmoid(u), lambda u: sigmoid(-u)),
    RewriteRule(lambda u: 2 * sigmoid(u) - 1, lambda u: tanh(u / 2)),
]
