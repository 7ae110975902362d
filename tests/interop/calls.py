"""A call of each activation type and method, to be made with every array library. NumPy gives the expected result."""

import numpy as np

import nonlin as nl
from nonlin import ops
from tests.published_formulas import PUBLISHED_ACTIVATIONS


@nl.activation
def serf(x, scale=1.0):
    return x * ops.erf(scale * ops.softplus(x))


rng = np.random.default_rng(0)
# name: (dimensions, array). The dimension r has the 4 rows, and c the 6 columns.
OPERANDS = {
    "x": ("rc", 2 * rng.standard_normal((4, 6))),
    "y": ("rc", rng.standard_normal((4, 6))),
    "grad": ("rc", rng.standard_normal((4, 6))),
    "probabilities": ("rc", rng.dirichlet(np.ones(6), 4)),
    "mask": ("rc", (rng.random((4, 6)) < 0.7) | np.eye(4, 6, dtype=bool)),
    "weight": ("c", rng.uniform(0.5, 2, 6)),
    "row_grad": ("r", rng.standard_normal(4)),
    "label": ("r", np.array([0, 1, -100, 3])),
    "column_label": ("c", np.array([0, 1, 2, 3, 0, 1])),
}
CALLS = {
    "value": lambda args: nl.gelu(args.x),
    "custom elementwise": lambda args: serf(args.x, scale=args.weight),
    "bias": lambda args: nl.elu(args.x, alpha=0.5, bias=args.weight),
    "second derivative": lambda args: nl.tanh.derivative(args.x, order=2),
    "from output": lambda args: nl.leaky_relu.vjp(args.x, args.grad, negative_slope=args.weight, from_output=True),
    "jvp": lambda args: nl.silu.jvp(args.x, args.grad),
    "wrt": lambda args: nl.prelu.vjp(args.x, args.grad, weight=args.weight, bias=args.y, wrt=("x", "weight", "bias")),
    "wrt a scalar": lambda args: nl.elu.vjp(args.x, args.grad, wrt="alpha"),
    "jacobian": lambda args: nl.sigmoid.jacobian(args.x),
    "gated": lambda args: nl.reglu(args.x, args.y),
    "gated derivative": lambda args: nl.reglu.derivative(args.x, args.y),
    "gated vjp": lambda args: nl.swiglu.vjp(args.x, args.y, args.grad),
    "gated jvp": lambda args: nl.reglu.jvp(args.x, args.y, args.grad, args.probabilities),
    "gated jacobian": lambda args: nl.reglu.jacobian(args.x, args.y),
    "softmax": lambda args: nl.softmax(args.x, where=args.mask, temperature=0.5),
    "softmax over all axes": lambda args: nl.softmax(args.x, axis=None),
    "log_softmax vjp": lambda args: nl.log_softmax.vjp(args.x, args.grad, axis=0),
    "softmax jvp": lambda args: nl.softmax.jvp(args.x, args.grad),
    "softmax jacobian": lambda args: nl.softmax.jacobian(args.x, axis=0, where=args.mask),
    "logsumexp": lambda args: nl.logsumexp(args.x, axis=0),
    "logsumexp keepdims": lambda args: nl.logsumexp(args.x, keepdims=True),
    "logsumexp vjp": lambda args: nl.logsumexp.vjp(args.x, args.row_grad),
    "logsumexp jacobian": lambda args: nl.logsumexp.jacobian(args.x, axis=0),
    "filters and sink": lambda args: nl.softmax(args.x, top_k=4, top_p=0.9, min_p=0.1, sink=0.5),
    "layer_norm vjp": lambda args: nl.layer_norm.vjp(args.x, args.grad, weight=args.weight, wrt=("x", "weight")),
    "custom rowwise vjp": lambda args: PUBLISHED_ACTIVATIONS["softpick"].vjp(args.x, args.grad, where=args.mask),
    "custom rowwise jacobian": lambda args: PUBLISHED_ACTIVATIONS["poly_norm"].jacobian(args.x),
    "custom vector parameter": lambda args: PUBLISHED_ACTIVATIONS["pade"](args.x, b=[1.0, 2.0, 0.5, 0.25]),
    "custom gated vjp": lambda args: PUBLISHED_ACTIVATIONS["squashed_gate"].vjp(args.x, args.y, args.grad),
    "sparsemax": lambda args: nl.sparsemax(args.x),
    "entmax": lambda args: nl.entmax(args.x, axis=0, alpha=1.25),
    "cross_entropy": lambda args: nl.cross_entropy.value_and_grad(
        args.x, args.label, weight=args.weight, label_smoothing=0.1
    ),
    "cross_entropy by column": lambda args: nl.cross_entropy(args.x, args.column_label, axis=0, reduction="none"),
    "cross_entropy of probabilities": lambda args: nl.cross_entropy(
        args.x, args.probabilities, z_loss=0.1, softcap=3.0
    ),
    "binary_cross_entropy": lambda args: nl.binary_cross_entropy(
        args.x, args.probabilities, pos_weight=args.weight, reduction="none"
    ),
    "mse": lambda args: nl.mse.value_and_grad(args.x, args.y, weight=args.weight),
}


def get_operand(name):
    _, array = OPERANDS[name]
    return array


class ConvertedOperands:
    """Each attribute is `convert(array, dimensions, name)` of a copy of the operand with that name."""

    def __init__(self, convert):
        self.convert = convert

    def __getattr__(self, name):
        dims, array = OPERANDS[name]
        return self.convert(array.copy(), dims, name)


def run_call(name, convert):
    """Return the results of `CALLS[name]` on converted operands, always as a tuple."""
    results = CALLS[name](ConvertedOperands(convert))
    return results if isinstance(results, tuple) else (results,)


def assert_matches_numpy(name, results, to_numpy=np.asarray):
    for actual, expected in zip(results, run_call(name, lambda array, *_: array), strict=True):
        np.testing.assert_allclose(to_numpy(actual), expected, rtol=1e-11, atol=1e-13, strict=True)
