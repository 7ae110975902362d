"""Expressions and formulas as nested tuples of plain values, from which pickles, Dask tasks and digests are made."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr, Symbol, as_expr, make_node, make_variable, walk
from nonlin.ir.opcodes import Op

type NodeRecord = tuple[str, Any, *tuple[int, ...]]  # the operation's stored value, its detail, its arguments' indices
type NodeTable = tuple[NodeRecord, ...]  # in post-order
type FormulaReference = str | int  # the name of a built-in formula, or an index into the encoded formulas
# The name, the input names, the body, and (input index, reference) for each declared derivative.
type EncodedFormula = tuple[str, tuple[str, ...], NodeTable, tuple[tuple[int, FormulaReference], ...]]
type EncodedFormulas = tuple[int, tuple[EncodedFormula, ...]]  # the root count, and the formulas with the roots first


def flatten(
    roots: Sequence[Expr], get_reference: Callable[[Formula], FormulaReference] = repr
) -> tuple[NodeTable, tuple[int, ...]]:
    """Return the table of all nodes under `roots`, and the indices of `roots`. `get_reference` encodes a callee."""

    def encode_detail(expr: Expr) -> object:
        if expr.op == Op.VAR:
            has_default_fields = expr.detail == Symbol(expr.detail.name)
            return expr.detail.name if has_default_fields else tuple(expr.detail)
        if expr.op in (Op.CONST, Op.EXACT_CONST):
            return str(expr.detail)
        return get_reference(expr.detail) if expr.op == Op.CALL else expr.detail

    indices = {expr: index for index, expr in enumerate(walk(roots))}
    records: list[NodeRecord] = []
    for expr in indices:
        arg_indices = tuple(indices[arg] for arg in expr.args)
        records.append((expr.op.value, encode_detail(expr), *arg_indices))
    return tuple(records), tuple(indices[root] for root in roots)


def unflatten(table: NodeTable, get_formula: Callable[[FormulaReference], Formula] | None = None) -> list[Expr]:
    """Return the node for each record of `table`. A table with calls needs `get_formula` to decode their callees."""
    nodes: list[Expr] = []
    for stored_op, detail, *arg_indices in table:
        args = [nodes[index] for index in arg_indices]
        match Op(stored_op):
            case Op.VAR:
                node = make_variable(detail) if isinstance(detail, str) else make_variable(*detail)
            case Op.CONST:
                node = as_expr(float(detail))
            case Op.EXACT_CONST:
                node = make_node(Op.EXACT_CONST, detail=Fraction(detail))
            case Op.CALL:
                assert get_formula is not None
                node = get_formula(detail)(*args)
            case op:
                node = make_node(op, *args, detail=detail)
        nodes.append(node)
    return nodes


def encode(roots: Sequence[Formula], built_in: Mapping[str, Formula]) -> EncodedFormulas:
    """Encode `roots` with their callees and declared derivatives. A formula in `built_in` is stored by its key."""
    formulas = list(roots)
    stored_names = {formula: name for name, formula in built_in.items()}

    def get_reference(formula: Formula) -> FormulaReference:
        if formula in stored_names:
            return stored_names[formula]
        if formula not in formulas:
            formulas.append(formula)
        return formulas.index(formula)

    encoded: list[EncodedFormula] = []
    for formula in formulas:  # `get_reference` appends to this list during the loop
        table, _ = flatten([formula.body], get_reference)
        input_names = tuple(variable.detail.name for variable in formula.inputs)
        derivatives = tuple((index, get_reference(derivative)) for index, derivative in formula.declared.items())
        encoded.append((formula.name, input_names, table, derivatives))
    return len(roots), tuple(encoded)


def decode(stored: EncodedFormulas, built_in: Mapping[str, Formula]) -> list[Formula]:
    """Return the root formulas from the result of `encode`."""
    root_count, encoded = stored
    formulas: dict[int, Formula] = {}

    def get_formula(reference: FormulaReference) -> Formula:
        if isinstance(reference, str):
            return built_in[reference]
        if reference not in formulas:
            name, input_names, table, _ = encoded[reference]
            inputs = [make_variable(input_name) for input_name in input_names]
            formulas[reference] = Formula(name, inputs, body=unflatten(table, get_formula)[-1])
        return formulas[reference]

    for reference, (_, _, _, derivatives) in enumerate(encoded):
        get_formula(reference).declared.update((index, get_formula(derivative)) for index, derivative in derivatives)
    return [get_formula(reference) for reference in range(root_count)]
