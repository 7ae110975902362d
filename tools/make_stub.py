"""Generate src/nonlin/__init__.pyi, which gives editors each activation's parameters: python tools/make_stub.py"""

import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

import nonlin as nl

TOOLS_DIRECTORY = Path(__file__).parent
STUB = TOOLS_DIRECTORY.parent / "src" / "nonlin" / "__init__.pyi"
METHOD_NAMES = ("__call__", "derivative", "vjp", "jvp", "jacobian", "value_and_grad")
PARAMETER_TYPES = {
    "axis": "_Axis",
    "dim": "_Axis",
    "dtype": "Any",
    "from_output": "bool",
    "ignore_index": "int",
    "keepdims": "bool",
    "order": "int",
    "out": "Any",
    "reduction": "str",
    **dict.fromkeys(("bias", "pos_weight", "softcap", "weight", "where"), "_Operand | None"),
}
# Each of these maps the type of the first input to the type of the result.
ELEMENTWISE_RESULT_TYPES = {"_Converted": "_Floats", "_Array": "_Array", "float": "np.float64"}
JACOBIAN_RESULT_TYPES = {"NDArray[Any] | Sequence[Any]": "_Floats", "_Tensor": "_Tensor", "_Operand": "Any"}
REDUCED_RESULT_TYPES = {"_Tensor": "_Tensor", "_Operand": "Any"}


def format_parameter(activation: nl.Activation, name: str, *, force_default: bool = False) -> str:
    is_optional = name in activation.parameters and activation.parameters[name] is None
    annotation = PARAMETER_TYPES.get(name, "_Operand | None" if is_optional else "_Operand")
    is_required = activation.parameters.get(name) is inspect.Parameter.empty and not force_default
    return f"{name}: {annotation}" if is_required else f"{name}: {annotation} = ..."


def format_parameters(
    activation: nl.Activation, method_keywords: Sequence[str], *, is_generic: bool = False, force_defaults: bool = False
) -> list[str]:
    """Format what follows a method's inputs. With `is_generic`, the method accepts any activation parameters."""
    names = list(activation.parameters)
    positional_names = names[: activation.operation.positional]
    keyword_names = [*names[len(positional_names) :], *method_keywords]
    if "axis" in names:
        keyword_names.append("dim")
    positional = [format_parameter(activation, name, force_default=force_defaults) for name in positional_names]
    keywords = [format_parameter(activation, name, force_default=force_defaults) for name in keyword_names]
    if is_generic:
        return ["*values: _Operand", *keywords, "**parameters: _Operand | _Axis"]
    return [*positional, "*", *keywords] if keywords else positional


def format_signature(parameters: Sequence[str], result_type: str) -> str:
    return f"({', '.join(['self', *parameters])}) -> {result_type}"


def get_result_types(activation: nl.Activation, method_name: str) -> dict[str, str]:
    if method_name == "jacobian":
        return JACOBIAN_RESULT_TYPES
    is_reduced = activation.kind == "loss" or (activation.operation.reduces and method_name != "vjp")
    return REDUCED_RESULT_TYPES if is_reduced else ELEMENTWISE_RESULT_TYPES


def generate_overloads(activation: nl.Activation, method_name: str, is_generic: bool) -> Iterator[str]:
    input_names = []
    keyword_names = []
    for name, parameter in inspect.signature(getattr(activation, method_name)).parameters.items():
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            input_names.append(name)
        elif parameter.kind is parameter.KEYWORD_ONLY and name not in activation.parameters:
            keyword_names.append(name)
    first_input, *other_inputs = input_names or activation.operation.data
    parameters = [f"{name}: _Operand" for name in other_inputs]
    parameters += format_parameters(activation, keyword_names, is_generic=is_generic)

    is_gated_derivative = activation.kind == "gated" and method_name not in ("__call__", "jvp")
    returns_pair = is_gated_derivative or method_name == "value_and_grad"
    without_wrt = [text for text in parameters if not text.startswith("wrt:")]
    for input_type, result_type in get_result_types(activation, method_name).items():
        return_type = f"tuple[{result_type}, {result_type}]" if returns_pair else result_type
        yield format_signature([f"{first_input}: {input_type}", *without_wrt], return_type)
    if "wrt" in keyword_names:  # each gradient has the type of its own operand, which no overload can express
        with_wrt = ["wrt: str | Sequence[str] | None" if text.startswith("wrt:") else text for text in parameters]
        yield format_signature([f"{first_input}: _Operand", *with_wrt], "Any")


def format_class_body(activation: nl.Activation, is_generic: bool = False) -> str:
    lines = []
    for name in METHOD_NAMES:
        if hasattr(getattr(activation, name, None), "__wrapped__"):
            signatures = generate_overloads(activation, name, is_generic)
            lines += [f"@overload\n    def {name}{signature}: ..." for signature in signatures]
    if not is_generic:
        bind_parameters = format_parameters(activation, (), force_defaults=True)
        lines.append(f"def bind{format_signature(bind_parameters, 'Self')}: ...")
    return "\n    ".join(lines)


def render_stub() -> str:
    # Activations with the same signatures share one class, which is named after the first of them.
    classes: dict[str, nl.Activation] = {}
    for activation in nl.catalog().values():
        classes.setdefault(format_class_body(activation), activation)
    source = (TOOLS_DIRECTORY / "stub.pyi.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    return template.render(nl=nl, classes=classes, format_class_body=format_class_body)


if __name__ == "__main__":
    STUB.write_text(render_stub(), encoding="utf-8")
