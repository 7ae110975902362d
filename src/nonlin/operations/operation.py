"""`Operation`: the mathematical definition of an activation. It is immutable, so its prepared calls stay valid."""

from __future__ import annotations

import inspect
import itertools
import operator
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from nonlin.caching import LRUCache, compute_digest
from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr, as_expr, make_variable
from nonlin.kernels.operand_spec import Axes
from nonlin.operations.call_builder import CallBuilder
from nonlin.operations.validation import Condition

if TYPE_CHECKING:
    from nonlin.operations.calls import PreparedCall

type Symbols = Mapping[str, Expr]  # the variable or constant for each input and parameter, by name

REQUIRED = inspect.Parameter.empty  # the "default" of a parameter that has none
OPTION_NAMES = frozenset({"axis", "keepdims", "reduction", "ignore_index"})  # parameters that are never arrays
TANGENT_NAMES = {"x": "tangent", "gate": "tangent_gate", "up": "tangent_up"}  # the argument of `jvp` for each input
DOMAIN_ERROR_TEMPLATE = " requires {}"  # see `Domain`
_OPERAND_ROLES = {"where": "mask", "target": "label", "bias": "parameter"}

# A traced graph cannot hold Python objects, so it refers to an operation by its token.
OPERATIONS_BY_TOKEN: WeakValueDictionary[str, Operation] = WeakValueDictionary()
# The catalog's original operations. A user's later `declare` does not change them.
BUILT_IN_OPERATIONS: dict[str, Operation] = {}
_token_numbers = itertools.count()


@dataclass(frozen=True, eq=False, kw_only=True)
class Operation:
    """The base class of the operations.

    For each public method of its activation, a subclass has a method of the same name (`value` for `__call__`). That
    method adds its steps to a `CallBuilder` and returns a `ResultSpec`, or a tuple of them.
    """

    kind: ClassVar[str]
    name: str
    doc: str
    text: str  # the formula, for display
    data: tuple[str, ...] = ("x",)  # the names of the inputs, which precede the parameters
    defaults: Mapping[str, Any]  # for each parameter: a float, an array, a vector's tuple, an option, None or REQUIRED
    domain: tuple[Condition, ...] = ()
    positional: int | None = None  # the number of parameters that can be passed by position; None for all
    signature_cache: LRUCache[PreparedCall] = field(default_factory=LRUCache, init=False, repr=False)
    program_cache: LRUCache[Any] = field(default_factory=LRUCache, init=False, repr=False)  # for the estimators
    # The table of the native dispatch cache: [entries, the special values of all parameters].
    native_cache: list[tuple[object, ...]] = field(default_factory=list, init=False, repr=False)
    token: str = field(default_factory=lambda: f"operation {next(_token_numbers)}", init=False, repr=False)

    def __post_init__(self) -> None:
        OPERATIONS_BY_TOKEN[self.token] = self
        all_special_values = tuple(itertools.chain.from_iterable(self.special_values.values()))
        self.native_cache.extend([(), all_special_values])

    def serialize(self, built_in_formulas: Mapping[str, Formula]) -> Hashable:
        """Return plain data that identifies this operation. Each of `built_in_formulas` is referred to by name."""
        return self.name

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.serialize({}))

    @property
    def derivative_formula(self) -> str:
        """The derivative, for display."""
        raise NotImplementedError

    @property
    def vectors(self) -> Mapping[str, int]:
        """The length of each vector parameter, whose coefficients lie along its first axis."""
        return {}

    def get_symbol_names(self, name: str) -> list[str]:
        """Return the symbol names of a parameter: one for each coefficient of a vector, and otherwise `[name]`."""
        if name not in self.vectors:
            return [name]
        return [f"{name}[{index}]" for index in range(self.vectors[name])]

    @cached_property
    def constants(self) -> dict[str, float]:
        """The value that is compiled in for each parameter or vector coefficient that a call omits."""
        return {name: value for name, value in self.defaults.items() if type(value) is float}

    @cached_property
    def special_values(self) -> dict[str, tuple[float, ...]]:
        """The values of each parameter that are compiled in even when a call passes them."""
        return {name: (value,) for name, value in self.defaults.items() if type(value) is float}

    def get_positional_names(self, input_names: Iterable[str]) -> list[str]:
        return [*input_names, *list(self.defaults)[: self.positional]]

    def has_input_bias(self, operand_names: Collection[str]) -> bool:
        """Return whether `operand_names` has a `bias` to add to the first input, as opposed to a parameter `bias`."""
        return "bias" in operand_names and "bias" not in self.defaults

    def get_conditions(self, passed_names: Collection[str]) -> list[Condition]:
        """Return the conditions to check when `passed_names` are passed. Defaults were checked at definition."""
        not_nan_conditions = [
            Condition(name, "==", name) for name in passed_names if name in self.defaults and name != "where"
        ]
        available_names = {*passed_names, *(name for name, value in self.defaults.items() if type(value) is float)}
        domain_conditions = [
            condition
            for condition in self.domain
            if available_names.issuperset(condition.names) and not {*condition.names}.isdisjoint(passed_names)
        ]
        return not_nan_conditions + domain_conditions

    def get_role(self, name: str) -> str:
        """Return an operand's role in dtype promotion. `Symbol` describes the roles."""
        is_parameter = name.partition("[")[0] in self.defaults and name != "where"
        return "parameter" if is_parameter else _OPERAND_ROLES.get(name, "data")

    def make_symbols(
        self, names: Iterable[str], per_row: Collection[str] = (), constants: Mapping[str, float] | None = None
    ) -> dict[str, Expr]:
        """Return a variable for each of `names`, and a constant for each other parameter.

        The variables in `per_row` have one value per row. `constants` defaults to the operation's.
        """
        constant_symbols = {name: as_expr(value) for name, value in (constants or self.constants).items()}
        variables = {name: make_variable(name, self.get_role(name), name in per_row) for name in names}
        return constant_symbols | variables

    # The methods below map operands to a call's axes. Containers use them too, to align labels and masks.

    def get_row_axes(self, options: Mapping[str, object], ndim: int) -> Axes:
        """Return the axes of a row, for a main input with `ndim` dimensions."""
        return ()

    def is_per_row(self, name: str, is_float: bool) -> bool:
        """Return whether the operand `name` always has one value per row, as class indices do."""
        return False

    def get_operand_axes(
        self, name: str, is_float: bool, options: Mapping[str, object], row_axes: Axes, ndim: int
    ) -> Axes:
        """Return the axes, out of `ndim`, that the operand's dimensions are aligned with, starting from the last."""
        omits_row_axes = self.is_per_row(name, is_float) and not options.get("keepdims")
        return tuple(axis for axis in range(-ndim, 0) if not (omits_row_axes and axis in row_axes))

    def align_operand(self, builder: CallBuilder, name: str, is_float: bool = True) -> None:
        """Move the dimensions of the operand `name` to the axes that `get_operand_axes` returns."""
        operand = builder.operands[name]
        ndim = len(operand.spec.axes)
        axes = self.get_operand_axes(name, is_float, builder.options, builder.row_axes, ndim + len(builder.row_axes))
        builder.operands[name] = operand.move_axes(axes[len(axes) - ndim :])


def normalize_axes(axis: object, ndim: int) -> Axes:
    """Convert an `axis` argument to sorted, negative axes."""
    if axis is None:
        return tuple(range(-ndim, 0))
    indices = []
    for item in axis if isinstance(axis, tuple | list) else (axis,):
        if isinstance(item, bool) or not hasattr(item, "__index__"):
            raise TypeError(f"axis must be an int, a tuple of ints or None, got {axis!r}")
        indices.append(operator.index(item))
    if not all(-ndim <= index < ndim for index in indices):
        raise np.exceptions.AxisError(f"axis {axis} is out of range for an input with ndim={ndim}")
    axes = sorted({index % ndim - ndim for index in indices})
    if len(axes) < len(indices):
        raise ValueError(f"axis {axis} refers to the same dimension twice")
    return tuple(axes)
