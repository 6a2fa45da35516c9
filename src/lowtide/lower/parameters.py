"""The types and attributes that generated code takes by name, so that it serves several sizes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from lowtide.ir import Op, Value, primitives, values_in


class CodeParameters:
    """Names what differs between the sizes of a program. What has always been equal shares a name.

    `models` has, for each known size, an op of each class. With none, nothing varies.
    """

    def __init__(self, class_of: Mapping[Op, int], models: Sequence[Sequence[Op]]) -> None:
        self._class_of, self._models = class_of, models
        self._names: dict[Hashable, str] = {}
        self._places: dict[str, tuple[int, int | str | None]] = {}
        self._known: dict[tuple[int, int | str], str | None] = {}

    def of_type(self, op: Op, value: Value) -> str | None:
        """The name for the type of one of the op's operands or results, if that varies."""
        if not self._models:
            return None
        return self._name(self._class_of[op], [*op.operands, *op.defined].index(value))

    def of_attribute(self, op: Op, slot: str) -> str | None:
        is_attribute = self._models and slot in op.args and not values_in([op.args[slot]])
        return self._name(self._class_of[op], slot) if is_attribute else None

    def of_kernel(self, op: Op) -> str | None:
        """The name for a fused op's kernel. Its model is a `lowtide.fused` op."""
        if (
            not self._models
            or self._models[-1][self._class_of[op]].operator is not primitives.fused
        ):
            return None
        self._places[name := f"{op.operator.name}_{self._class_of[op]}"] = (
            self._class_of[op],
            None,
        )
        return name

    def _name(self, number: int, place: int | str) -> str | None:
        if (number, place) not in self._known:
            items = [_item(row[number], place) for row in self._models]
            name = None
            if len(set(spelled := tuple(map(repr, items)))) > 1:
                stem = "type" if type(place) is int else place
                name = self._names.setdefault(spelled, f"{stem}_{len(self._names)}")
                self._places.setdefault(name, (number, place))
            self._known[number, place] = name
        return self._known[number, place]

    def at(self, ops: Sequence[Op]) -> dict[str, Any]:
        """What the names stand for, given an op of each class."""
        return {name: _item(ops[number], place) for name, (number, place) in self._places.items()}


def _item(op: Op, place: int | str | None) -> Any:
    if place is None:
        return op.operator.kernel
    return op.args[place] if isinstance(place, str) else [*op.operands, *op.defined][place].type


FIXED = CodeParameters({}, ())
