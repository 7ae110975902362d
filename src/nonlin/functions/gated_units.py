"""The named gated units. Pass the two halves of a packed array as views: they are read without a copy."""

from nonlin.core.decorators import activation
from nonlin.core.registry import register
from nonlin.functions.rectifiers import relu
from nonlin.functions.self_gated import gelu, silu, swish
from nonlin.functions.sigmoidal import sigmoid
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import clamp_max, clip


@register()
@activation(formula="sigmoid(gate) * up")
def glu(gate: Expr, up: Expr) -> Expr:
    """`up`, gated by the sigmoid of `gate`.

    Use: convolutional sequence models, where the gate selects features.

    Drawbacks: the preceding layer needs twice as many outputs.

    Elsewhere: PyTorch and JAX take one packed array, and gate with its second half.

    Source: Dauphin et al., Language Modeling with Gated Convolutional Networks (2016), arXiv:1612.08083.
    """
    return sigmoid(gate) * up


@register()
@activation(formula="relu(gate) * up")
def reglu(gate: Expr, up: Expr) -> Expr:
    """`up`, gated by the relu of `gate`.

    Use: the cheapest gated feed-forward block for a transformer.

    Drawbacks: the preceding layer needs twice as many outputs, and the product can be large.

    Source: Shazeer, GLU Variants Improve Transformer (2020), arXiv:2002.05202.
    """
    return relu(gate) * up


@register()
@activation(formula="gelu(gate) * up")
def geglu(gate: Expr, up: Expr) -> Expr:
    """`up`, gated by the gelu of `gate`.

    Use: transformers' feed-forward blocks. T5 1.1 uses `gated("gelu_tanh")`.

    Drawbacks: the preceding layer needs twice as many outputs, and the product can be large.

    Source: Shazeer, GLU Variants Improve Transformer (2020), arXiv:2002.05202.
    """
    return gelu(gate) * up


@register()
@activation(formula="silu(gate) * up")
def swiglu(gate: Expr, up: Expr) -> Expr:
    """`up`, gated by the silu of `gate`.

    Use: the feed-forward blocks of most recent language models.

    Drawbacks: the preceding layer needs twice as many outputs, and the product can be large.

    Source: Shazeer, GLU Variants Improve Transformer (2020), arXiv:2002.05202.
    """
    return silu(gate) * up


@register("swiglu_oai", "gpt_oss_swiglu")
@activation(
    formula="swish(min(gate, limit), alpha) * (clip(up, -limit, limit) + 1)",
    derivative_formula="in gate, swish'(gate, alpha) * (clip(up, -limit, limit) + 1) if gate <= limit else 0; "
    "in up, swish(min(gate, limit), alpha) if abs(up) <= limit else 0",
    domain=["limit >= 0"],
)
def clamped_swiglu(gate: Expr, up: Expr, alpha: float = 1.702, limit: float = 7.0) -> Expr:
    """The SwiGLU of gpt-oss: both inputs are clamped, and `up` is shifted by 1, so that an `up` of 0 passes the gate.

    Use: feed-forward blocks whose outputs must stay small enough to quantize.

    Drawbacks: an input beyond the limit gets no gradient.

    Kinks: at a limit, the derivative is the one from within the limits.

    Elsewhere: gpt-oss interleaves its two inputs, so pass `packed[..., ::2]` and `packed[..., 1::2]`.

    Source: the experts of the gpt-oss model in Hugging Face Transformers.
    """
    return swish(clamp_max(gate, limit), alpha) * (clip(up, -limit, limit) + 1)
