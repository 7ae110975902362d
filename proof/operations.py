"""References for `nonlin.ops`. Each returns (value, d1, d2): the value and its first two derivatives.

Operations with several arguments use the constants in `targets.BOUND_OPERATIONS`.
"""

from math import inf, pi

from proof import arithmetic, catalog
from proof.arithmetic import TWO_OVER_SQRT_PI, where
from proof.reference import Reference, make_registration_decorator

OPERATIONS: dict[str, Reference] = {
    "ops.exp": catalog.CATALOG["exponential"],
    **{f"ops.{name}": catalog.CATALOG[name] for name in ("sigmoid", "tanh", "softplus")},
}
register_formula = make_registration_decorator(OPERATIONS, prefix="ops.")

SINE_ZEROS = [-pi, pi]
COSINE_ZEROS = [-pi / 2, pi / 2]


@register_formula()
def expm1(x):
    return arithmetic.expm1(x), arithmetic.exp(x), arithmetic.exp(x)


@register_formula(domain=(0, inf), zeros={0: [1]})
def log(x):
    return arithmetic.log(x), 1 / x, -1 / (x * x)


@register_formula(domain=(-1, inf), kinks=[-1])
def log1p(x):
    return arithmetic.log1p(x), 1 / (1 + x), -1 / ((1 + x) * (1 + x))


@register_formula(domain=(0, inf))
def sqrt(x):
    root = arithmetic.sqrt(x)
    return root, 1 / (2 * root), -1 / (4 * root * root * root)


@register_formula(domain=(0, inf))
def rsqrt(x):
    r = 1 / arithmetic.sqrt(x)
    return r, -r / x / 2, 3 * r / x / x / 4


@register_formula()
def atan(x):
    d1 = 1 / (1 + x * x)
    return arithmetic.atan(x), d1, -2 * x * d1 * d1


@register_formula()
def sinh(x):
    value = (arithmetic.expm1(x) - arithmetic.expm1(-x)) / 2
    return value, (arithmetic.exp(x) + arithmetic.exp(-x)) / 2, value


@register_formula()
def cosh(x):
    d1, value, _ = sinh(x)
    return value, d1, value


@register_formula(kinks=[-1, 1])
def floor(x):
    return arithmetic.floor(x), 0, 0


@register_formula(kinks=[-0.5, 0.5, 2**22 + 0.5, 2**51 + 0.5])
def round_(x):
    return arithmetic.rint(x), 0, 0


@register_formula()
def erf(x):
    d1 = TWO_OVER_SQRT_PI(x) * arithmetic.exp(-x * x)
    return arithmetic.erf(x), d1, -2 * x * d1


@register_formula()
def erfc(x):
    _, d1, d2 = erf(x)
    return arithmetic.erfc(x), -d1, -d2


@register_formula(is_periodic=True, zeros={0: SINE_ZEROS, 1: COSINE_ZEROS, 2: SINE_ZEROS})
def sin(x):
    return arithmetic.sin(x), arithmetic.cos(x), -arithmetic.sin(x)


@register_formula(is_periodic=True, zeros={0: COSINE_ZEROS, 1: SINE_ZEROS, 2: COSINE_ZEROS})
def cos(x):
    return arithmetic.cos(x), -arithmetic.sin(x), -arithmetic.cos(x)


@register_formula(kinks=[0])
def abs_(x):
    return abs(x), catalog.sign(x), 0


@register_formula(kinks=[0])
def sign(x):
    return catalog.sign(x), 0, 0


@register_formula(kinks=[1])
def minimum(x):
    return where(x < 1, x, 1), (1 - catalog.sign(x - 1)) / 2, 0


@register_formula(kinks=[1])
def maximum(x):
    return where(x > 1, x, 1), (1 + catalog.sign(x - 1)) / 2, 0


@register_formula(kinks=[-1, 2])
def clip(x):
    return catalog.hardtanh(x, -1, 2)[0], where((x >= -1) & (x <= 2), 1, 0), 0


@register_formula(kinks=[1])
def where_(x):
    return where(x < 1, -x, x), where(x < 1, -1, 1), 0
