"""`Activation`, which wraps any activation as a module, and named modules for the functions that `torch.nn` lacks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nonlin.core import activation as core
from nonlin.core import registry
from nonlin.formatting import format_names
from nonlin.interop.torch import private_api
from nonlin.operations.operation import OPTION_NAMES, REQUIRED
from nonlin.torch import channel_layout, constraints


class Activation(private_api.ConversionAwareModule):
    """A module that applies an activation or a loss.

    Args:
        activation: an activation, a loss or a name. A gated unit takes `(gate, up)`, or one tensor whose second half
            along `dim` is the gate.
        learn: the names of the parameters to train. They become `state_dict` keys, and are clamped to their domains.
        channels: if given, each learned parameter has one value per channel on `dim`.
        dim: the channel axis (1 by default). For a row-wise function it is also the row axis, and for a gated unit the
            axis to split (-1 by default).
        inplace: whether an elementwise activation overwrites its input.
        device, dtype: those of the tensor parameters, as in `torch.nn`.
        **parameters: the values of the activation's parameters.
    """

    # Pickles store these attributes by name.
    learned: tuple[str, ...]  # the names of the parameters that are `nn.Parameter` attributes
    held: tuple[str, ...]  # the names of all parameters that are tensor attributes: learned ones and fixed arrays
    _initial: dict[str, Tensor]  # the initial value of each learned parameter
    _limits: list[constraints.Constraint]
    _function: tuple[core.Activation]  # In a tuple, because PyTorch 2.11's Dynamo treats a bare one as a method.

    def __init__(
        self,
        activation: core.Activation | str,
        learn: Iterable[str] | str = (),
        *,
        channels: int | None = None,
        dim: int | None = None,
        inplace: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        **parameters: object,
    ) -> None:
        super().__init__()
        function = registry.get(activation)
        if dim is not None and "axis" in function.parameters:
            parameters["axis"] = dim
        function = function.bind(**parameters)
        learned_names = [learn] if isinstance(learn, str) else list(learn)
        values = {name: value for name, value in function.parameters.items() if name not in OPTION_NAMES}
        for name in learned_names:
            _validate_learned_parameter(function, values, name, channels)
        _validate_options(function, learned_names, channels, inplace)

        self.channels = channels
        self.dim = dim
        self.inplace = inplace
        self.learned = tuple(name for name in values if name in learned_names or isinstance(values[name], nn.Parameter))
        self.held = tuple(name for name in values if name in self.learned or hasattr(values[name], "shape"))
        self._initial = {}
        for name in self.held:
            self._register_tensor(name, values[name], name in function.operation.vectors, device, dtype)
        self._function = (function.unbind(*self.held),)
        self._limits = constraints.build_constraints(self.learned, function.operation.domain)

    def _register_tensor(
        self,
        name: str,
        value: object,
        is_vector: bool,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
    ) -> None:
        """Store `value` as an `nn.Parameter` if it is learned, and otherwise as a plain tensor attribute."""
        if isinstance(value, nn.Parameter):
            self.register_parameter(name, value)
            self._initial[name] = value.detach().clone()
            return

        source_device = getattr(value, "device", "cpu")
        tensor = torch.as_tensor(value, dtype=dtype or torch.get_default_dtype(), device=source_device).detach()
        default_device = torch.get_default_device() if tensor.is_cpu else tensor.device
        target_device = torch.device(device or default_device)
        if name in self.learned:
            # Keep the initial value on the CPU, so that it survives construction on the meta device.
            self._initial[name] = _expand_to_channels(tensor, self.channels, is_vector).to("cpu", copy=True)
            self.register_parameter(name, nn.Parameter(self._initial[name].to(target_device, copy=True)))
        else:
            # A non-persistent buffer would lose its values when the model is loaded through the meta device.
            setattr(self, name, tensor.to("cpu" if target_device.type == "meta" else target_device, copy=True))

    def __setstate__(self, state: dict[str, object]) -> None:
        """Restore a pickle. An older one may lack `_limits` and `_initial`."""
        super().__setstate__(state)
        self._limits = constraints.build_constraints(self.learned, self.function.operation.domain)
        if "_initial" not in state:
            self._initial = {name: getattr(self, name).detach().clone() for name in self.learned}

    def reset_parameters(self) -> None:
        """Reset each learned parameter to its initial value."""
        for name, value in self._initial.items():
            getattr(self, name).detach().copy_(value)

    def _convert_tensor_attributes(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Give the fixed arrays the module's new device and dtype, keeping their values even in `to_empty`."""
        for name in set(self.held) & vars(self).keys():
            tensor = getattr(self, name)
            converted = convert(tensor)
            device = tensor.device if converted.is_meta else converted.device
            setattr(self, name, tensor.to(device, converted.dtype))

    @property
    def function(self) -> core.Activation:
        """The activation, with its non-tensor parameters bound."""
        return self._function[0]

    def forward(self, input: Tensor, *other_inputs: Tensor, **keywords: object) -> Tensor:
        """Apply the activation. `keywords`, such as `where` and `bias`, are passed to it."""
        function = self.function
        if function.kind == "gated" and not other_inputs:
            input, up = channel_layout.split_gate_and_up(input, -1 if self.dim is None else self.dim)
            other_inputs = (up,)

        tensors = {name: getattr(self, name) for name in self.held}
        if self._limits:
            constraints.apply_constraints(tensors, self._limits, function.parameters)
        if self.channels:
            channel_dim = self._get_channel_dim()
            for name in self.learned:
                is_vector = name in function.operation.vectors
                tensors[name] = channel_layout.reshape_for_channels(tensors[name], channel_dim, input, is_vector)
        if self.inplace:
            keywords["out"] = input
        return function(input, *other_inputs, **tensors, **keywords)

    def _get_channel_dim(self) -> int:
        if self.dim is not None:
            return self.dim
        return self.function.parameters.get("axis", -1 if self.function.kind == "gated" else 1)

    def extra_repr(self) -> str:
        settings = {"learn": list(self.learned), "channels": self.channels, "inplace": self.inplace}
        return ", ".join([str(self.function), *(f"{name}={value}" for name, value in settings.items() if value)])


def _expand_to_channels(value: Tensor, channels: int | None, is_vector: bool) -> Tensor:
    """Return `value` with shape (channels,), or (coefficient count, channels) for a vector parameter."""
    if not channels:
        return value
    if is_vector:
        return value.reshape(len(value), -1).expand(-1, channels).clone()
    return value.expand(channels).clone()


def _validate_learned_parameter(
    function: core.Activation, values: Mapping[str, object], name: str, channels: int | None
) -> None:
    learnable_names = [key for key in values if key != "where"]
    if name not in learnable_names:
        available = format_names(learnable_names, len(learnable_names)) or "none"
        raise ValueError(f"{function.name} has no parameter {name!r} to learn: it has {available}")
    if values[name] is None or values[name] is REQUIRED:
        raise ValueError(f"learning {name} requires an initial value: pass {name}=...")
    if function.kind != "loss" and not function.operation.has_gradient(name):
        raise ValueError(
            f"{name} cannot be learned, because the derivative of {function.name} with respect to it is 0 everywhere: "
            f"define a surrogate derivative with declare(wrt={name!r}) or ops.stop_gradient"
        )

    shape = tuple(getattr(values[name], "shape", ()))
    channel_shape = shape[1:] if name in function.operation.vectors else shape
    if channels and channel_shape not in ((), (1,), (channels,)):
        raise ValueError(f"{name} must have one value or one value per channel ({channels=}), got shape {shape}")


def _validate_options(function: core.Activation, learned_names: list[str], channels: int | None, inplace: bool) -> None:
    if channels is not None:
        if not learned_names or function.kind == "loss":
            raise ValueError(
                f"{channels=} requires an activation with parameters to learn, "
                f"got {function.name} (kind={function.kind!r}) with learn={learned_names}"
            )
        if not channels > 0:
            raise ValueError(f"channels must be >= 1, got {channels}")
    if inplace and function.kind != "elementwise":
        raise ValueError(
            f"inplace=True requires an elementwise activation, got {function.name} (kind={function.kind!r})"
        )


class _NamedActivation(Activation):
    """The module of the catalog function `name`. It takes that function's parameters and `Activation`'s keywords."""

    name: ClassVar[str]

    def __init__(self, *values: object, **keywords: Any) -> None:
        super().__init__(registry.get(self.name).bind(*values), **keywords)


class _NamedGatedUnit(_NamedActivation):
    """A gated unit without parameters, with the constructor of `nn.GLU`."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim=dim)


class ClampedSwiGLU(_NamedActivation):
    name = "clamped_swiglu"


class DyT(_NamedActivation):
    name = "dyt"


class Entmax(_NamedActivation):
    name = "entmax"


class Entmax15(_NamedActivation):
    name = "entmax15"


class Exponential(_NamedActivation):
    name = "exponential"


class GeGLU(_NamedGatedUnit):
    name = "geglu"


class GELU10(_NamedActivation):
    name = "gelu_10"


class GELUTanh(_NamedActivation):
    name = "gelu_tanh"


class GoLU(_NamedActivation):
    name = "golu"


class Laplace(_NamedActivation):
    name = "laplace"


class LinearActivation(_NamedActivation):
    name = "linear"


class LiSHT(_NamedActivation):
    name = "lisht"


class Log1mExp(_NamedActivation):
    name = "log1mexp"


class LogCosh(_NamedActivation):
    name = "logcosh"


class Logit(_NamedActivation):
    name = "logit"


class LogMeanExp(_NamedActivation):
    name = "logmeanexp"


class LogSumExp(_NamedActivation):
    name = "logsumexp"


class QuickGELU(_NamedActivation):
    name = "quick_gelu"


class ReGLU(_NamedGatedUnit):
    name = "reglu"


class ReLUSquared(_NamedActivation):
    name = "relu_squared"


class Snake(_NamedActivation):
    name = "snake"


class Sparsemax(_NamedActivation):
    name = "sparsemax"


class SparsePlus(_NamedActivation):
    name = "sparse_plus"


class SparseSigmoid(_NamedActivation):
    name = "sparse_sigmoid"


class SqrtSoftplus(_NamedActivation):
    name = "sqrtsoftplus"


class Squareplus(_NamedActivation):
    name = "squareplus"


class StarReLU(_NamedActivation):
    name = "star_relu"


class Step(_NamedActivation):
    name = "step"


class SwiGLU(_NamedGatedUnit):
    name = "swiglu"


class Swish(_NamedActivation):
    name = "swish"


class TeLU(_NamedActivation):
    name = "telu"


class XIELU(_NamedActivation):
    name = "xielu"
