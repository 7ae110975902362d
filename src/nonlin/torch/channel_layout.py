"""The `torch.nn` layout conventions for per-channel parameters and packed gated inputs.

The functions branch on shapes, so `fx.wrap` makes symbolic tracing record each as a single call.
"""

from torch import Tensor, fx


@fx.wrap
def reshape_for_channels(values: Tensor, dim: int, input: Tensor, is_vector: bool = False) -> Tensor:
    """Reshape `values`, whose last axis has one element or one per channel, to broadcast along `dim` of `input`.

    If `is_vector`, the first axis of `values` indexes the coefficients of a vector parameter, and stays first.
    """
    vector_shape = values.shape[:1] if is_vector else ()
    channel_count = values.shape[-1]
    if channel_count == 1:
        return values.reshape(vector_shape)
    if not -input.ndim <= dim < input.ndim or input.shape[dim] != channel_count:
        raise ValueError(f"expected {channel_count} channels on dim {dim}, got an input of shape {tuple(input.shape)}")
    trailing_dim_count = input.ndim - 1 - dim % input.ndim
    return values.reshape(*vector_shape, channel_count, *[1] * trailing_dim_count)


@fx.wrap
def split_gate_and_up(packed: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return (gate, up). As in `nn.GLU`, the gate is the second half of `packed` along `dim`."""
    if packed.shape[dim] % 2:
        raise ValueError(f"a gated unit requires an even size on dim {dim}, got shape {tuple(packed.shape)}")
    up, gate = packed.chunk(2, dim)
    return gate, up
