"""References for the elementwise catalog. Each returns (value, d1, d2): the value and its first two derivatives.

They use the textbook formulas, except where those suffer from cancellation. At a kink, the derivatives match PyTorch's.
"""

from math import inf, nan, pi

import mpmath
from mpmath import mpf

from proof.arithmetic import cos, erfc, exp, expm1, generic, log, log1p, make_constant, sin, sqrt, where
from proof.reference import Reference, make_registration_decorator

CATALOG: dict[str, Reference] = {}
register_formula = make_registration_decorator(CATALOG)

LN2 = make_constant(lambda: mpmath.ln2)
SQRT_HALF = make_constant(lambda: mpmath.sqrt(0.5))
SQRT_2_OVER_PI = make_constant(lambda: mpmath.sqrt(2 / mpmath.pi))
GELU_CUBIC = make_constant(lambda: mpf("0.044715"))
QUICK_GELU_BETA = make_constant(lambda: mpf("1.702"))
SELU_ALPHA = make_constant(lambda: mpf("1.6732632423543772848170429916717"))
STAR_SCALE = make_constant(lambda: mpf("0.8944"))
STAR_SHIFT = make_constant(lambda: mpf("-0.4472"))
XIELU_ALPHA = make_constant(lambda: mpf("0.8"))
LAPLACE_MU = make_constant(lambda: mpf("0.707107"))
LAPLACE_SIGMA = make_constant(lambda: mpf("0.282095"))
SELU_SCALE = make_constant(lambda: mpf("1.0507009873554804934193349852946"))


@generic
def apply_chain_rule(outer, inner):
    """Return (value, d1, d2) of f(g(x)), given those of f at g(x) in `outer` and those of g at x in `inner`."""
    return outer[0], outer[1] * inner[1], outer[2] * inner[1] * inner[1] + outer[1] * inner[2]


@generic
def multiply_by_x(x, f):
    """Return (value, d1, d2) of x f(x), given those of f."""
    return x * f[0], f[0] + x * f[1], 2 * f[1] + x * f[2]


@register_formula(kinks=[0])
def step(x, threshold=0):
    return where(x >= threshold, 1, 0), 0, 0


@register_formula()
def linear(x, slope=1):
    return slope * x, slope, 0


@register_formula()
def exponential(x):
    return exp(x), exp(x), exp(x)


@generic
def sign(x):
    return where(x > 0, 1, where(x < 0, -1, 0))


@register_formula()
def sigmoid(x):
    e = exp(-abs(x))
    r = 1 / (1 + e)
    return where(x < 0, e, 1) * r, e * r * r, sign(x) * expm1(-abs(x)) * e * r * r * r


@register_formula()
def tanh(x):
    e = exp(-2 * abs(x))
    r = 1 / (1 + e)
    value = -sign(x) * expm1(-2 * abs(x)) * r
    d1 = 4 * e * r * r
    return value, d1, -2 * value * d1


@register_formula()
def dyt(x, alpha=0.5, scale=1, shift=0):
    value, d1, d2 = apply_chain_rule(tanh(alpha * x), linear(x, alpha))
    return scale * value + shift, scale * d1, scale * d2


@generic
def normal_cdf(x):
    """Return (value, d1, d2) of the standard normal distribution function."""
    u = SQRT_HALF(x) * x
    density = SQRT_2_OVER_PI(x) / 2 * exp(-u * u)
    return erfc(-u) / 2, density, -x * density


@register_formula(zeros={2: [0.71]})
def laplace(x, mu=None, sigma=None):
    center = LAPLACE_MU(x) if mu is None else mu
    rate = 1 / (LAPLACE_SIGMA(x) if sigma is None else sigma)
    return apply_chain_rule(normal_cdf((x - center) * rate), linear(x, rate))


@register_formula(kinks=[0])
def softsign(x):
    r = 1 / (1 + abs(x))
    return x * r, r * r, -2 * sign(x) * r * r * r


@register_formula(kinks=[-1, 1])
def hardtanh(x, min_val=-1, max_val=1):
    return where(x < min_val, min_val, where(x > max_val, max_val, x)), where((x > min_val) & (x < max_val), 1, 0), 0


@register_formula(kinks=[-3, 3], zeros={0: [-3]})
def hardsigmoid(x):
    value, d1, _ = hardtanh(x, -3, 3)
    return (value + 3) / 6, d1 / 6, 0


@register_formula(kinks=[-1, 1], zeros={0: [-1]})
def sparse_sigmoid(x):
    value, d1, _ = hardtanh(x, -1, 1)
    return (value + 1) / 2, d1 / 2, 0


@register_formula(kinks=[0])
def threshold(x, threshold=0, value=0):
    return where(x > threshold, x, value), where(x > threshold, 1, 0), 0


@register_formula(kinks=[0])
def relu(x):
    return threshold(x, 0, 0)


@register_formula(kinks=[0, 6])
def relu6(x):
    return hardtanh(x, 0, 6)


@register_formula(kinks=[0])
def relu_squared(x):
    return multiply_by_x(x, relu(x))


@register_formula(kinks=[0], zeros={0: [0.71]})
def star_relu(x, scale=None, shift=None):
    value, d1, d2 = relu_squared(x)
    s = STAR_SCALE(x) if scale is None else scale
    b = STAR_SHIFT(x) if shift is None else shift
    return s * value + b, s * d1, s * d2


@register_formula(kinks=[0])
def leaky_relu(x, negative_slope=0.01):
    slope = where(x > 0, 1, negative_slope)
    return slope * x, slope, 0


@register_formula(kinks=[0])
def prelu(x, weight=0.25):
    return leaky_relu(x, weight)


@register_formula(kinks=[0])
def elu(x, alpha=1):
    left = alpha * exp(x)
    return where(x > 0, x, alpha * expm1(x)), where(x > 0, 1, left), where(x < 0, left, 0)


@register_formula(kinks=[0])
def celu(x, alpha=1):
    left = exp(x / alpha)
    return where(x > 0, x, alpha * expm1(x / alpha)), where(x > 0, 1, left), where(x < 0, left / alpha, 0)


@register_formula(kinks=[0])
def selu(x):
    value, d1, d2 = elu(x, SELU_ALPHA(x))
    return SELU_SCALE(x) * value, SELU_SCALE(x) * d1, SELU_SCALE(x) * d2


@register_formula(kinks=[0], zeros={0: [-2.43], 1: [-0.98]})
def xielu(x, alpha_p=None, alpha_n=None, beta=0.5):
    p = XIELU_ALPHA(x) if alpha_p is None else alpha_p
    n = XIELU_ALPHA(x) if alpha_n is None else alpha_n
    value = where(x > 0, p * x * x, n * (expm1(x) - x))
    d1 = where(x > 0, 2 * p * x, n * expm1(x))
    return value + beta * x, d1 + beta, where(x > 0, 2 * p, n * exp(x))


@register_formula(zeros={1: [-1.28], 2: [-2.4, 2.4]})
def swish(x, beta=1):
    return multiply_by_x(x, apply_chain_rule(sigmoid(beta * x), linear(x, beta)))


@register_formula(zeros=CATALOG["swish"].zeros)
def silu(x):
    return swish(x, 1)


@register_formula(zeros={1: [-0.75], 2: [-1.41, 1.41]})
def gelu(x):
    return multiply_by_x(x, normal_cdf(x))


@register_formula(kinks=[10], zeros=CATALOG["gelu"].zeros)
def gelu_10(x):
    value, d1, d2 = gelu(x)
    return where(x > 10, 10, value), where(x > 10, 0, d1), where(x > 10, 0, d2)


@register_formula(zeros={1: [-0.75], 2: [-1.42, 1.42]})
def gelu_tanh(x):
    k = 2 * SQRT_2_OVER_PI(x)  # (1 + tanh(u)) / 2 = sigmoid(2 u)
    c = GELU_CUBIC(x)
    cubic = k * x * (1 + c * x * x), k * (1 + 3 * c * x * x), 6 * k * c * x
    return multiply_by_x(x, apply_chain_rule(sigmoid(cubic[0]), cubic))


@register_formula(zeros={1: [-0.75], 2: [-1.41, 1.41]})
def quick_gelu(x):
    return swish(x, QUICK_GELU_BETA(x))


@register_formula()
def softplus(x, beta=1):
    d1, d2, _ = sigmoid(beta * x)
    return where(x > 0, x, 0) + log1p(exp(-abs(beta * x))) / beta, d1, beta * d2


@register_formula(zeros={1: [-1.19], 2: [-2.26, 1.49]})
def mish(x):
    inner = softplus(x, 1)
    return multiply_by_x(x, apply_chain_rule(tanh(inner[0]), inner))


@generic
def clamped_exp(x):
    """Return exp(min(x, 12)), as the argument of another exponential or tanh, which is saturated at that bound."""
    return exp(where(x < 12, x, 12))


@register_formula(zeros={1: [-1.08], 2: [-2.07, 0.41]})
def telu(x):
    e = clamped_exp(x)
    return multiply_by_x(x, apply_chain_rule(tanh(e), (e, e, e)))


@register_formula(zeros={1: [-0.57], 2: [-1.07, 2.24]})
def golu(x):
    e = clamped_exp(-x)
    return multiply_by_x(x, apply_chain_rule(exponential(-e), (-e, e, -e)))


@register_formula(zeros={2: [0.92]})
def sqrtsoftplus(x):
    inner, d1, d2 = softplus(x, 1)
    root = sqrt(inner)
    rate = where(inner > 0, d1 / inner, 1) / 2  # the derivative of log(root)
    return root, root * rate, where(inner > 0, d2 / (2 * root), 0) - root * rate * rate


@register_formula(kinks=[-3, 3], zeros={0: [-3], 1: [-1.5]})
def hardswish(x):
    return multiply_by_x(x, hardsigmoid(x))


@register_formula()
def log_sigmoid(x):
    value, d1, d2 = softplus(-x, 1)
    return -value, d1, -d2


@register_formula()
def squareplus(x, b=4):
    root = sqrt(x * x + b)
    value = where(x < 0, b / (root + abs(x)), x + root) / 2
    return value, value / root, b / (2 * root * root * root)


@register_formula(kinks=[-1, 1], zeros={0: [-1], 1: [-1]})
def sparse_plus(x):
    d1, d2, _ = sparse_sigmoid(x)
    return where(x >= 1, x, d1 * d1), d1, d2


@register_formula(kinks=[-0.5, 0.5])
def hardshrink(x, lambd=0.5):
    return where(abs(x) > lambd, x, 0), where(abs(x) > lambd, 1, 0), 0


@register_formula(kinks=[-0.5, 0.5], zeros={0: [-0.5, 0.5]})
def softshrink(x, lambd=0.5):
    return where(abs(x) > lambd, x - sign(x) * lambd, 0), where(abs(x) > lambd, 1, 0), 0


@register_formula()
def tanhshrink(x):
    value, _, d2 = tanh(x)
    # Lambert's continued fraction gives tanh(x) = x / (1 + r), so x - tanh(x) = tanh(x) * r, without cancellation.
    numerator, denominator = 0 * x, 1 + 0 * x
    for odd in range(21, 1, -2):
        numerator, denominator = x * x * denominator, odd * denominator + numerator
    return where(abs(x) < 0.5, value * numerator / denominator, x - value), value * value, -d2


@register_formula(zeros={2: [-1.2, 1.2]})
def lisht(x):
    return multiply_by_x(x, tanh(x))


@register_formula()
def logcosh(x):
    d1, d2, _ = tanh(x)
    is_small = abs(x) < 1
    log_term = log1p(where(is_small, -d1 * d1, exp(-2 * abs(x))))  # cosh(x)**-2 = 1 - tanh(x)**2
    return where(is_small, -log_term / 2, abs(x) - LN2(x) + log_term), d1, d2


@register_formula(is_periodic=True, at_infinity=[inf, 1, 0], zeros={1: [-pi / 4, 3 * pi / 4], 2: [-pi / 4, pi / 4]})
def snake(x, alpha=1):
    s, c = sin(alpha * x), cos(alpha * x)
    return x + (s * s / alpha if alpha else 0), (s + c) * (s + c), 2 * alpha * (c - s) * (c + s)


@register_formula(poles=[0])
def log1mexp(x):
    p = exp(-abs(x))
    q = abs(expm1(-abs(x)))  # 1 - p
    return where(abs(x) < 1, log(q), log1p(-p)), where(x < 0, -p, p) / q, -p / q / q


@register_formula(domain=(0, 1), kinks=[1], zeros={0: [0.5], 2: [0.5]})
def logit(x):
    d1 = where((x < 0) | (x > 1), nan, 1 / (abs(x) * (1 - x)))
    return log(x) - log1p(-x), d1, (2 * x - 1) * d1 * d1
