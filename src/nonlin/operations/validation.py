"""Checks on the values of a call's operands. Each check works on scalars, arrays and graph expressions alike."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from nonlin.formatting import format_names

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "!=": operator.ne}
_RELATIONS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    "==": operator.eq,
    "is": lambda value, infinity: abs(value) < infinity,  # "is finite"
}
_NAME_OR_NUMBER = r"([^\W\d]\w*|[-+]?[\d.]+(?:e[-+]?\d+)?)"
_COMPARISON_PATTERN = rf"\s*{_NAME_OR_NUMBER}\s*({'|'.join(_COMPARISONS)})\s*{_NAME_OR_NUMBER}\s*"
_IS_FINITE_PATTERN = rf"\s*{_NAME_OR_NUMBER}\s+(is)\s+(finite)\s*"


class Check(Protocol):
    def is_satisfied(self, *values: Any) -> Any:
        """Return whether `values` are valid, element by element: a bool, a boolean array or a condition `Expr`."""

    def format_error_message(self, *scalars: float) -> str:
        """Describe one invalid element, given each operand's value at that element."""


def enforce_check(check: Check, *values: ArrayLike) -> None:
    """Raise ValueError unless `check` holds for every element of `values`, which are scalars or NumPy arrays."""
    is_valid = check.is_satisfied(*values)
    if is_valid is True or np.all(is_valid):
        return
    first_invalid_index = np.argmin(is_valid)
    scalars = [np.broadcast_to(value, np.shape(is_valid)).flat[first_invalid_index].item() for value in values]
    raise ValueError(check.format_error_message(*scalars))


class Condition(NamedTuple):
    """A constraint such as "beta > 0", "low <= high" or "alpha is finite". "alpha == alpha" excludes NaN."""

    left: str
    relation: str
    right: str

    def __str__(self) -> str:
        return " ".join(self)

    @property
    def sides(self) -> tuple[str, str]:
        """The two arguments of the relation, each a parameter name or a numeric literal."""
        return self.left, "+inf" if self.relation == "is" else self.right

    @property
    def names(self) -> tuple[str, ...]:
        """The distinct parameter names among `sides`."""
        return tuple(dict.fromkeys(side for side in self.sides if side.isidentifier()))

    def is_satisfied(self, *values: object) -> Any:
        """Evaluate the condition on one value for each of `names`."""
        return Domain("", [self], "").is_satisfied(*values)


def parse_conditions(parameter_names: Collection[str], texts: str | Iterable[str]) -> tuple[Condition, ...]:
    """Parse one condition or several. They can refer only to `parameter_names`."""
    if isinstance(texts, str):
        texts = [texts]
    return tuple(_parse_condition(parameter_names, text) for text in texts)


def _parse_condition(parameter_names: Collection[str], text: str) -> Condition:
    match = re.fullmatch(_COMPARISON_PATTERN, text) or re.fullmatch(_IS_FINITE_PATTERN, text)
    if match:
        condition = Condition(*match.groups())
        if set(condition.names) <= set(parameter_names):
            return condition
    raise ValueError(
        f"cannot parse the domain condition {text!r}: expected '<parameter> is finite', or a comparison "
        f"({' '.join(_COMPARISONS)}) of a parameter with a number or another parameter; the parameters are "
        f"{format_names(list(parameter_names)) or 'none'}"
    )


class Domain:
    """A `Check` of several conditions, which takes one value for each of `names`.

    The error message is `operation_name` followed by `message_template`, whose one field receives the violated
    condition and its values. `names` starts with `leading_names`.
    """

    def __init__(
        self,
        operation_name: str,
        conditions: Sequence[Condition],
        message_template: str,
        leading_names: Iterable[str] = (),
    ) -> None:
        self.operation_name = operation_name
        self.conditions = conditions
        self.message_template = message_template
        condition_names = [name for condition in conditions for name in condition.names]
        self.names = tuple(dict.fromkeys([*leading_names, *condition_names]))

        # Each comparison refers to its arguments by their indices in (*values, *constants).
        literals = [side for condition in conditions for side in condition.sides if not side.isidentifier()]
        sides = [*self.names, *literals]
        self._constants = tuple(map(float, literals))
        self._comparisons = [
            (_RELATIONS[condition.relation], sides.index(condition.sides[0]), sides.index(condition.sides[1]))
            for condition in conditions
        ]

    def is_satisfied(self, *values: object) -> Any:
        values += self._constants
        is_valid = True
        for compare, left_index, right_index in self._comparisons:
            is_valid = compare(values[left_index], values[right_index]) & is_valid
        return is_valid

    def format_error_message(self, *scalars: float) -> str:
        values = dict(zip(self.names, scalars, strict=True))
        for condition in self.conditions:
            if condition.is_satisfied(*(values[name] for name in condition.names)):
                continue
            if condition.relation == "==":
                return f"{self.operation_name}'s {condition.left} must not be NaN"
            actual_values = " and ".join(f"{name} is {values[name]}" for name in condition.names)
            return self.operation_name + self.message_template.format(f"{condition}, but {actual_values}")
        raise AssertionError(f"{values} satisfies every condition")


def group_conditions(
    operation_name: str, conditions: Iterable[Condition], array_names: Collection[str], message_template: str
) -> list[Domain]:
    """Group the conditions that read the same arrays, or only scalars, so that each group takes one pass."""
    groups: dict[tuple[str, ...], list[Condition]] = {}
    for condition in conditions:
        group_names = tuple(name for name in array_names if name in condition.names)
        groups.setdefault(group_names, []).append(condition)
    return [Domain(operation_name, group, message_template, group_names) for group_names, group in groups.items()]


class ClassIndices:
    """A `Check` of (target, ignore_index, class_count): each class index is in range or ignored."""

    def is_satisfied(self, *values: Any) -> Any:
        target, ignore_index, class_count = values
        return (target == ignore_index) | ((target >= 0) & (target < class_count))

    def format_error_message(self, *scalars: float) -> str:
        class_index, ignore_index, class_count = map(int, scalars)
        return (
            f"target contains class index {class_index}, out of range for {class_count} classes "
            f"(ignore_index={ignore_index})"
        )
