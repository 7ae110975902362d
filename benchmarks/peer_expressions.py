"""Each function in each peer library, at nonlin's default parameters. A peer's own kernel is used if it has one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import entmax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import lax, nn
from scipy import special

Function = Callable[..., Any]
aten = torch.ops.aten
LN2 = 0.6931471805599453
LAPLACE_RATE = 1 / (0.282095 * math.sqrt(2))


class PeerExpressions(NamedTuple):
    """Row-wise functions take the axis last. `onnx` is a graph from `x` and `u` to `y`, in ONNX's text syntax."""

    torch: Function
    jax: Function | None = None
    numpy: Function | None = None
    onnx: str | None = None


def _build_gated(act: PeerExpressions) -> PeerExpressions:
    return PeerExpressions(
        lambda x, u: act.torch(x).mul_(u) if not x.requires_grad else act.torch(x) * u,
        lambda x, u: act.jax(x) * u,
        lambda x, u: act.numpy(x) * u,
        act.onnx.replace("y =", "act =") + " y = Mul(act, u)",
    )


def _build_with_addend(act: PeerExpressions) -> PeerExpressions:
    """Return the expressions for act(x + u), where u is a bias or a mask of 0 and -inf."""
    return PeerExpressions(
        lambda x, u, *axis: act.torch(x + u, *axis),
        lambda x, u, *axis: act.jax(x + u, *axis),
        lambda x, u, *axis: act.numpy(x + u, *axis),
        "z = Add(x, u) " + act.onnx.replace("(x", "(z"),
    )


def _compute_numpy_softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))  # several times faster than np.logaddexp


def _compute_jax_cross_entropy(x: Any, target: Any) -> Any:
    return (nn.logsumexp(x, axis=-1) - jnp.take_along_axis(x, target[:, None], axis=-1)[:, 0]).mean()


_silu = PeerExpressions(F.silu, nn.silu, lambda x: x / (1 + np.exp(-x)), "y = com.microsoft.QuickGelu<alpha=1.0>(x)")

EXPRESSIONS = {
    "step": PeerExpressions(
        lambda x: (x >= 0).to(x.dtype), lambda x: (x >= 0).astype(x.dtype), lambda x: (x >= 0).astype(x.dtype)
    ),
    "linear": PeerExpressions(lambda x: x * 1.0, lambda x: x * 1.0, lambda x: x * 1.0, "y = Identity(x)"),
    "exponential": PeerExpressions(torch.exp, jnp.exp, np.exp, "y = Exp(x)"),
    "sigmoid": PeerExpressions(torch.sigmoid, nn.sigmoid, special.expit, "y = Sigmoid(x)"),
    "tanh": PeerExpressions(torch.tanh, jnp.tanh, np.tanh, "y = Tanh(x)"),
    "softsign": PeerExpressions(F.softsign, nn.soft_sign, lambda x: x / (1 + np.abs(x)), "y = Softsign(x)"),
    "hardsigmoid": PeerExpressions(F.hardsigmoid, nn.hard_sigmoid, onnx="y = HardSigmoid<alpha=0.16666667>(x)"),
    "hardtanh": PeerExpressions(F.hardtanh, nn.hard_tanh, lambda x: x.clip(-1, 1)),
    "sparse_sigmoid": PeerExpressions(lambda x: F.hardtanh(x).add_(1).mul_(0.5), nn.sparse_sigmoid),
    "relu": PeerExpressions(torch.relu, nn.relu, lambda x: np.maximum(x, 0), "y = Relu(x)"),
    "relu6": PeerExpressions(F.relu6, nn.relu6, lambda x: x.clip(0, 6)),
    "relu_squared": PeerExpressions(
        lambda x: x.relu().square_(), lambda x: nn.relu(x) ** 2, onnx="r = Relu(x) y = Mul(r, r)"
    ),
    "leaky_relu": PeerExpressions(F.leaky_relu, nn.leaky_relu, lambda x: np.maximum(x, 0.01 * x), "y = LeakyRelu(x)"),
    "prelu": PeerExpressions(
        lambda x: F.leaky_relu(x, 0.25), lambda x: nn.leaky_relu(x, 0.25), onnx="y = LeakyRelu<alpha=0.25>(x)"
    ),
    "elu": PeerExpressions(F.elu, nn.elu, lambda x: np.maximum(x, np.expm1(np.minimum(x, 0))), "y = Elu(x)"),
    "celu": PeerExpressions(torch.celu, nn.celu, onnx="y = Celu(x)"),
    "selu": PeerExpressions(torch.selu, nn.selu, onnx="y = Selu(x)"),
    "threshold": PeerExpressions(
        lambda x: F.threshold(x, 0, 0), lambda x: jnp.where(x > 0, x, 0), onnx="y = ThresholdedRelu<alpha=0.0>(x)"
    ),
    "swish": _silu,
    "silu": _silu,
    "gelu": PeerExpressions(F.gelu, partial(nn.gelu, approximate=False), lambda x: x * special.ndtr(x), "y = Gelu(x)"),
    "gelu_tanh": PeerExpressions(partial(F.gelu, approximate="tanh"), nn.gelu, onnx='y = Gelu<approximate="tanh">(x)'),
    "quick_gelu": PeerExpressions(
        lambda x: (1.702 * x).sigmoid_().mul_(x),
        lambda x: x * nn.sigmoid(1.702 * x),
        onnx="y = com.microsoft.QuickGelu(x)",
    ),
    "mish": PeerExpressions(F.mish, nn.mish, lambda x: x * np.tanh(_compute_numpy_softplus(x)), "y = Mish(x)"),
    "hardswish": PeerExpressions(F.hardswish, nn.hard_swish, onnx="y = HardSwish(x)"),
    "softplus": PeerExpressions(F.softplus, nn.softplus, _compute_numpy_softplus, "y = Softplus(x)"),
    "log_sigmoid": PeerExpressions(F.logsigmoid, nn.log_sigmoid, lambda x: -_compute_numpy_softplus(-x)),
    "squareplus": PeerExpressions(lambda x: (x * x).add_(4).sqrt_().add_(x).mul_(0.5), nn.squareplus),
    "sparse_plus": PeerExpressions(lambda x: torch.where(x >= 1, x, (x + 1).relu_().square_() / 4), nn.sparse_plus),
    "hardshrink": PeerExpressions(F.hardshrink, lambda x: jnp.where(abs(x) > 0.5, x, 0), onnx="y = Shrink(x)"),
    "softshrink": PeerExpressions(F.softshrink, lambda x: x - jnp.clip(x, -0.5, 0.5), onnx="y = Shrink<bias=0.5>(x)"),
    "tanhshrink": PeerExpressions(
        F.tanhshrink, lambda x: x - jnp.tanh(x), lambda x: x - np.tanh(x), "t = Tanh(x) y = Sub(x, t)"
    ),
    "lisht": PeerExpressions(
        lambda x: x.tanh().mul_(x), lambda x: x * jnp.tanh(x), lambda x: x * np.tanh(x), "t = Tanh(x) y = Mul(x, t)"
    ),
    "logcosh": PeerExpressions(lambda x: torch.logaddexp(x, -x).sub_(LN2), lambda x: x + nn.softplus(-2 * x) - LN2),
    "star_relu": PeerExpressions(
        lambda x: x.relu().square_().mul_(0.8944).sub_(0.4472), lambda x: 0.8944 * nn.relu(x) ** 2 - 0.4472
    ),
    "xielu": PeerExpressions(
        lambda x: torch.where(x > 0, x * x, x.expm1().sub_(x)).mul_(0.8).add_(x, alpha=0.5),
        lambda x: 0.8 * jnp.where(x > 0, x * x, jnp.expm1(x) - x) + 0.5 * x,
    ),
    "dyt": PeerExpressions(lambda x: (0.5 * x).tanh_(), lambda x: jnp.tanh(0.5 * x), lambda x: np.tanh(0.5 * x)),
    "laplace": PeerExpressions(
        lambda x: (x - 0.707107).mul_(LAPLACE_RATE).erf_().add_(1).mul_(0.5),
        lambda x: 0.5 + 0.5 * lax.erf((x - 0.707107) * LAPLACE_RATE),
    ),
    "gelu_10": PeerExpressions(
        lambda x: F.gelu(x).clamp_(-10, 10), lambda x: nn.gelu(x, approximate=False).clip(-10, 10)
    ),
    "telu": PeerExpressions(
        lambda x: x.exp().tanh_().mul_(x),
        lambda x: x * jnp.tanh(jnp.exp(x)),
        onnx="e = Exp(x) t = Tanh(e) y = Mul(x, t)",
    ),
    "golu": PeerExpressions(lambda x: x.neg().exp_().neg_().exp_().mul_(x), lambda x: x * jnp.exp(-jnp.exp(-x))),
    "sqrtsoftplus": PeerExpressions(
        lambda x: F.softplus(x).sqrt_(), lambda x: jnp.sqrt(nn.softplus(x)), onnx="s = Softplus(x) y = Sqrt(s)"
    ),
    "snake": PeerExpressions(
        lambda x: x.sin().square_().add_(x), lambda x: x + jnp.sin(x) ** 2, lambda x: x + np.sin(x) ** 2
    ),
    "log1mexp": PeerExpressions(lambda x: x.abs().neg_().expm1_().neg_().log_(), lambda x: nn.log1mexp(abs(x))),
    "logit": PeerExpressions(torch.logit, lambda x: jnp.log(x / (1 - x)), special.logit),
    "clamped_swiglu": PeerExpressions(
        lambda x, u: ((g := x.clamp(max=7)) * 1.702).sigmoid_().mul_(g).mul_(u.clamp(-7, 7).add_(1)),
        lambda x, u: (g := jnp.minimum(x, 7)) * nn.sigmoid(1.702 * g) * (u.clip(-7, 7) + 1),
    ),
    "rms_norm": PeerExpressions(
        lambda x, axis: F.rms_norm(x, x.shape[axis:], eps=1e-6),
        lambda x, axis: x * lax.rsqrt((x * x).mean(axis, keepdims=True) + 1e-6),
    ),
    "layer_norm": PeerExpressions(lambda x, axis: F.layer_norm(x, x.shape[axis:]), nn.standardize),
    "logmeanexp": PeerExpressions(lambda x, axis: torch.logsumexp(x, axis) - math.log(x.shape[axis]), nn.logmeanexp),
    "softmax": PeerExpressions(torch.softmax, nn.softmax, special.softmax, "y = Softmax<axis={axis}>(x)"),
    "log_softmax": PeerExpressions(
        torch.log_softmax, nn.log_softmax, special.log_softmax, "y = LogSoftmax<axis={axis}>(x)"
    ),
    "softmin": PeerExpressions(
        F.softmin, lambda x, axis: nn.softmax(-x, axis), onnx="n = Neg(x) y = Softmax<axis={axis}>(n)"
    ),
    "logsumexp": PeerExpressions(
        torch.logsumexp,
        nn.logsumexp,
        special.logsumexp,
        "a = Constant<value_ints=[{axis}]>() y = ReduceLogSumExp(x, a)",
    ),
    "sparsemax": PeerExpressions(entmax.sparsemax),
    "entmax15": PeerExpressions(entmax.entmax15),
    "entmax": PeerExpressions(entmax.entmax15),  # at the default alpha, the package's sort is faster than its bisection
    "cross_entropy": PeerExpressions(
        F.cross_entropy, _compute_jax_cross_entropy, onnx="y = SoftmaxCrossEntropyLoss(x, u)"
    ),
    "binary_cross_entropy": PeerExpressions(
        F.binary_cross_entropy_with_logits, lambda x, u: (nn.softplus(x) - x * u).mean()
    ),
    "mse": PeerExpressions(
        F.mse_loss, lambda x, u: ((x - u) ** 2).mean(), lambda x, u: np.vdot(d := x - u, d) / x.size
    ),
    "prelu(weight)": PeerExpressions(F.prelu, lambda x, u: jnp.where(x > 0, x, x * u), onnx="y = PRelu(x, u)"),
    "swish(beta)": PeerExpressions(
        lambda x, u: (x * u).sigmoid_().mul_(x),
        lambda x, u: x * nn.sigmoid(x * u),
        onnx="z = Mul(x, u) s = Sigmoid(z) y = Mul(x, s)",
    ),
}
for _name, _act in {"glu": "sigmoid", "reglu": "relu", "geglu": "gelu", "swiglu": "silu"}.items():
    EXPRESSIONS[_name] = _build_gated(EXPRESSIONS[_act])
for _act in ("relu", "gelu", "softmax", "log_softmax", "logsumexp"):
    EXPRESSIONS[f"{_act}(x + u)"] = _build_with_addend(EXPRESSIONS[_act])

# PyTorch's kernels that write into `out`.
TORCH_WITH_OUT = {
    "relu": partial(torch.clamp_min, min=0),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "elu": aten.elu.out,
    "swish": aten.silu.out,
    "softmax": torch.softmax,
    "gelu": aten.gelu.out,
    "softplus": aten.softplus.out,
    "mish": aten.mish.out,
}

# The kernels that PyTorch's autograd calls, as functions of the gradient, the input and the output.
TORCH_BACKWARD = {
    "relu": lambda g, x, y: aten.threshold_backward.default(g, y, 0),
    "sigmoid": lambda g, x, y: aten.sigmoid_backward.default(g, y),
    "tanh": lambda g, x, y: aten.tanh_backward.default(g, y),
    "elu": lambda g, x, y: aten.elu_backward.default(g, 1, 1, 1, False, x),
    "swish": lambda g, x, y: aten.silu_backward.default(g, x),
    "softmax": lambda g, x, y: torch._softmax_backward_data(g, y, -1, y.dtype),
    "gelu": lambda g, x, y: aten.gelu_backward.default(g, x),
    "softplus": lambda g, x, y: aten.softplus_backward.default(g, x, 1, 20),
    "mish": lambda g, x, y: aten.mish_backward.default(g, x),
}
SAVES_OUTPUT = ("sigmoid", "tanh", "softmax")  # relu does too, but its input serves as well
