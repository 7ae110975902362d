"""The classification of PyTorch's operations by name. An operation that is not listed counts as nonlinear."""

from collections.abc import Mapping, Sequence

from nonlin.core.activation import Activation
from nonlin.torch.function_matching import ELEMENTWISE_FUNCTION_NAMES, ROWWISE_FUNCTION_NAMES, get_function_name


def _parse_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CLAMPS = _parse_names("clamp clamp_min clip")  # These are elementwise activations if their bounds are not tensors.
SOFTMAXES = _parse_names("entmax entmax15 log_softmax softmax softmin sparsemax")  # including nonlin's
# Only the backward pass shows whether a step function blocks the gradient: in `x * (x > 0)` it does not.
STEP_FUNCTIONS = _parse_names(
    "ceil floor ge greater greater_equal gt heaviside le less less_equal lt round sgn sign trunc"
)

CONVOLUTIONS = _parse_names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
PRODUCTS = CONVOLUTIONS | _parse_names("addmm bmm einsum linear matmul mm")
SUBTRACTIONS = _parse_names("rsub sub subtract")
CASTS = _parse_names("reshape_as to type_as view_as")  # A second operand supplies only a dtype or a shape.
REARRANGEMENTS = CASTS | _parse_names(
    "bfloat16 clone contiguous cpu cuda double dropout dropout1d dropout2d dropout3d flatten float getitem half "
    "movedim permute reshape squeeze transpose unflatten unsqueeze view"
)
# These are linear if only one operand depends on the model's input.
LINEAR_OPERATIONS = REARRANGEMENTS | _parse_names(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d add avg_pool1d avg_pool2d avg_pool3d batch_norm "
    "div mean mul neg pad rsub sub sum"
)
# These convert a tensor to Python or NumPy values, which may re-enter PyTorch without an autograd history.
EXTERNAL_CONVERSIONS = _parse_names("array item numpy tolist")

LOSSES = _parse_names(
    "binary_cross_entropy_with_logits cross_entropy huber_loss l1_loss mse_loss nll_loss smooth_l1_loss"
)
BROADCASTING_LOSSES = _parse_names("huber_loss l1_loss mse mse_loss poisson_nll_loss smooth_l1_loss")
# These accept an output with a bounded range, so the output activation is not checked against them.
BOUNDED_INPUT_LOSSES = _parse_names("binary_cross_entropy kl_div poisson_nll_loss")

_KINDS_BY_NAME = {
    **dict.fromkeys(ELEMENTWISE_FUNCTION_NAMES, "elementwise"),
    **dict.fromkeys(ROWWISE_FUNCTION_NAMES, "rowwise"),
    **dict.fromkeys(STEP_FUNCTIONS, "step"),
    **dict.fromkeys(LOSSES, "loss"),
}


def classify_function(function: object, operand_count: int) -> tuple[str, str | None]:
    """Return the name of `function` and its kind: an `Activation.kind`, "step", or None for any other operation."""
    if isinstance(function, Activation):
        return function.name, function.kind
    name = get_function_name(function)
    if name in CLAMPS and operand_count == 1:
        return name, "elementwise"
    return name, _KINDS_BY_NAME.get(name)


def get_softmax_axis(function: object, args: Sequence[object], kwargs: Mapping[str, object], ndim: int) -> int | None:
    """Return the axis along which a call of one of `SOFTMAXES` normalizes, or None if it is not a single axis."""
    if isinstance(function, Activation):
        positional_arguments = dict(zip(function.parameters, args[1:], strict=False))
        axis = {**function.parameters, **positional_arguments, **kwargs}.get("axis")
    else:
        positional_axis = args[1] if len(args) > 1 else None
        axis = kwargs.get("dim", kwargs.get("axis", positional_axis))
        if axis is None:
            axis = 0 if ndim in (0, 1, 3) else 1  # PyTorch's implicit choice
    return axis if isinstance(axis, int) else None
