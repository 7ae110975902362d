"""Random activations, methods, dtypes, shapes and layouts, against PyTorch's operators and autograd in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nonlin as nl
from tests.support import copy_to_random_layout, sample_normal

# (activation, reference, the parameter that a call may pass)
ELEMENTWISE_CASES = [
    (nl.relu, F.relu, None),
    (nl.tanh, torch.tanh, None),
    (nl.gelu, F.gelu, None),
    (nl.elu, lambda x, alpha=1: torch.where(x > 0, x, alpha * x.expm1()), "alpha"),
    (nl.swish, lambda x, beta=1: x * torch.sigmoid(beta * x), "beta"),
]
ROWWISE_CASES = [(nl.softmax, torch.softmax), (nl.log_softmax, torch.log_softmax), (nl.logsumexp, torch.logsumexp)]
DTYPES = [np.float32, np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
LENGTHS = [0, 1, 1, 2, 3, 7, 8, 16, 17, 33, 63, 64, 100, 129, 300, 2049]
MAX_ELEMENTS = 100_000


class RandomTrial:
    """A random dtype, array library and shape, and the generator for the trial's other choices."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = np.dtype(self.choose(*DTYPES))
        self.uses_tensors = self.rng.random() < 0.3
        self.shape = self.sample_shape()

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def sample_shape(self):
        while True:
            shape = tuple(self.rng.choice(LENGTHS, self.rng.integers(1, 4)).tolist())
            if np.prod(shape) <= MAX_ELEMENTS:
                return shape

    def sample_broadcastable_shape(self):
        """Return a shape with at least one dimension that broadcasts to `self.shape`."""
        first_dimension = self.rng.integers(len(self.shape))
        return [self.choose(1, length) for length in self.shape[first_dimension:]]

    def sample_array(self, shape=None, minimum=None):
        values = sample_normal(*(self.shape if shape is None else shape), seed=self.rng)
        if minimum is not None:
            values = minimum + abs(values) / 2
        return np.asarray(values).astype(self.dtype)

    def convert_argument(self, value):
        """Give an array a random layout, and convert it to a tensor if the trial uses tensors."""
        if not isinstance(value, np.ndarray):
            return value
        padded = np.pad(value, [(0, 0)] * (value.ndim - 1) + [(0, 3)])[..., :-3] if value.ndim else value
        value = self.choose(value, value, padded, copy_to_random_layout(value, self.rng))
        if not self.uses_tensors:
            return value
        if min(value.strides, default=0) < 0:  # PyTorch has no negative strides
            value = value.copy()
        if value.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(value)

    def check_call(self, method, expected_results, *args, term_count=1, **kwargs):
        """Call `method` twice, and check its results. Each of their elements sums up to `term_count` terms."""
        args = [self.convert_argument(value) for value in args]
        kwargs = {name: self.convert_argument(value) for name, value in kwargs.items()}
        for _ in range(2):
            results = method(*args, **kwargs)
            if type(results) is not tuple:
                results = (results,)
            for actual, expected in zip(results, expected_results, strict=True):
                self.assert_close(actual, expected.detach().numpy(), term_count)

    def assert_close(self, actual, expected, term_count):
        assert str(actual.dtype).removeprefix("torch.") == self.dtype.name
        actual = np.asarray(actual.double() if self.uses_tensors else np.float64(actual))
        assert actual.shape == expected.shape
        eps = float(ml_dtypes.finfo(self.dtype).eps)
        underflow_error = 1e-7 if eps > 1e-4 else 0  # for the 16-bit dtypes
        rounding_error = eps * abs(expected) + underflow_error
        arithmetic_error = 100 * min(eps, 2**-23) * term_count**0.5 * (1 + abs(expected))
        assert (abs(actual - expected) <= rounding_error + arithmetic_error).all()


def to_float64_leaf(array):
    return torch.tensor(np.float64(array), requires_grad=True)


def check_elementwise(trial):
    activation, reference, parameter_name = trial.choose(*ELEMENTWISE_CASES)
    x = trial.sample_array()
    vector = trial.sample_array()
    kwargs = {}
    if trial.choose(True, False):
        kwargs["bias"] = trial.sample_array(trial.sample_broadcastable_shape())
    if parameter_name and trial.choose(True, False):
        kwargs[parameter_name] = trial.choose(0.75, trial.sample_array(trial.sample_broadcastable_shape(), minimum=0.5))

    leaves = {name: to_float64_leaf(value) for name, value in {"x": x, **kwargs}.items()}
    parameters = [leaves[parameter_name]] if parameter_name in leaves else []
    y = reference(leaves["x"] + leaves.get("bias", 0), *parameters)
    gradients = torch.autograd.grad(y, [*leaves.values()], to_float64_leaf(vector))
    match trial.choose("value", "jvp", "vjp"):
        case "value":
            trial.check_call(activation, [y], x, **kwargs)
        case "jvp":
            trial.check_call(activation.jvp, gradients[:1], x, vector, **kwargs)
        case "vjp":
            trial.check_call(activation.vjp, gradients, x, vector, wrt=tuple(leaves), term_count=x.size + 1, **kwargs)


def check_gated(trial):
    gate = trial.sample_array()
    up = trial.sample_array(trial.choose(trial.shape, trial.sample_broadcastable_shape()))
    grad = trial.sample_array()
    gate_leaf = to_float64_leaf(gate)
    up_leaf = to_float64_leaf(up)
    y = F.silu(gate_leaf) * up_leaf
    trial.check_call(nl.swiglu, [y], gate, up)
    gradients = torch.autograd.grad(y, (gate_leaf, up_leaf), to_float64_leaf(grad))
    trial.check_call(nl.swiglu.vjp, gradients, gate, up, grad, term_count=gate.size + 1)


def check_rowwise(trial):
    activation, reference = trial.choose(*ROWWISE_CASES)
    x = trial.sample_array()
    axis = int(trial.rng.integers(-x.ndim, x.ndim))
    temperature = trial.choose(1, 1, 0.5)
    row_length = x.shape[axis]
    if row_length == 0 and activation is nl.logsumexp:
        return
    leaf = to_float64_leaf(x)
    y = reference(leaf / temperature, axis)
    if trial.choose(True, False):
        trial.check_call(activation, [y], x, axis, temperature=temperature)
        return
    grad = trial.sample_array(y.shape)
    gradients = torch.autograd.grad(y, leaf, to_float64_leaf(grad))
    trial.check_call(activation.vjp, gradients, x, grad, axis=axis, temperature=temperature, term_count=row_length + 1)


def check_loss(trial):
    x = trial.sample_array()
    reduction = trial.choose("mean", "sum", "none")
    if not x.size:
        return
    leaf = to_float64_leaf(x)
    kwargs = {"reduction": reduction}
    if trial.choose(True, False):
        loss = nl.mse
        target = trial.sample_array()
        y = F.mse_loss(leaf, to_float64_leaf(target), reduction=reduction)
    else:
        loss = nl.cross_entropy
        class_axis = min(1, x.ndim - 1)
        kwargs["axis"] = class_axis
        target = np.asarray(trial.rng.integers(x.shape[class_axis], size=np.delete(x.shape, class_axis)))
        y = F.cross_entropy(leaf, torch.tensor(target), reduction=reduction)
    if y.max() < 60_000:  # representable in float16
        trial.check_call(loss.value_and_grad, [y, *torch.autograd.grad(y.sum(), leaf)], x, target, **kwargs)


@pytest.mark.parametrize("check", [check_elementwise, check_gated, check_rowwise, check_loss])
@pytest.mark.parametrize("trial_count", [100, pytest.param(5000, marks=pytest.mark.slow)])
def test_random_calls_match_pytorch(check, trial_count):
    for seed in range(trial_count):
        trial = RandomTrial(seed)
        try:
            check(trial)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {trial.dtype}, shape {trial.shape}") from error
