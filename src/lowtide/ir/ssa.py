"""Values, ops and blocks of ops.

A list of tensors is a tuple of values, which may hold None. It can stand wherever a value can:
as an operand, a result, an input or an output. It has no identity and copies nothing.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lowtide.errors import IRError
from lowtide.ir.operators import Arguments, Operator
from lowtide.ir.requests import Request
from lowtide.ir.types import TensorType


class Value:
    """An SSA value: a tensor that is defined once.

    Setting `stop_gradient` keeps gradients out of it. `differentiable` says whether a gradient
    can flow from it to an input: a builder derives it for each new op, and `grad` refreshes it.
    """

    __slots__ = ("_has_source", "name", "stop_gradient", "type")

    def __init__(self, type: TensorType, name: str = "", stop_gradient: bool = False) -> None:
        self.type = type
        self.name = name
        self.stop_gradient = stop_gradient
        self._has_source = False

    @property
    def differentiable(self) -> bool:
        return self._has_source and not self.stop_gradient

    @differentiable.setter
    def differentiable(self, has_source: bool) -> None:
        self._has_source = has_source

    def retyped(self, type: TensorType) -> Value:
        """A new value of `type` that takes the same part in gradients."""
        value = Value(type, self.name, self.stop_gradient)
        value._has_source = self._has_source
        return value

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.type}>"


class Origin(NamedTuple):
    """Where in the user's model an op comes from."""

    file: str = ""
    line: int = 0
    module: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else "an unknown line"
        return f"{place} (in {self.module})" if self.module else place

    def without_folders(self) -> Origin:
        """For text that is passed on. A library's file keeps its path within the library."""
        if not os.path.isabs(self.file):
            return self
        _, is_installed, within = self.file.rpartition(f"site-packages{os.sep}")
        return self._replace(file=within if is_installed else os.path.basename(self.file))


class Scope(NamedTuple):
    """The recomputation region and the piece of a split computation that an op belongs to."""

    region: int = 0
    """`NEVER_AGAIN`, or the number of a region that is always recomputed. Zero if unmarked."""
    piece: int = 0
    """The number of the innermost tile or slice that the op is part of. Zero if none."""
    slice: int = 0
    """The number of the slice of the batch that the op works on. Zero if none."""


NOWHERE, TOP_LEVEL = Origin(), Scope()
NEVER_AGAIN = -1


def values_in(items: Iterable[Any]) -> list[Value]:
    """The values among `items`, including those inside lists."""
    found: list[Value] = []
    for item in items:
        if type(item) is Value:
            found.append(item)
        elif type(item) is tuple:
            found += [member for member in item if type(member) is Value]
    return found


def map_values(function: Callable[[Value], Any], item: Any) -> Any:
    if type(item) is Value:
        return function(item)
    if type(item) is tuple:
        return tuple([map_values(function, member) for member in item])
    return item


def substitute(item: Any, replacements: Mapping[Value, Any]) -> Any:
    return map_values(lambda value: replacements.get(value, value), item)


def signature(operator: Operator, args: Arguments) -> Hashable:
    """A key that is equal exactly for ops with the same operator, operand types and attributes."""
    return (operator, *args, *[_frozen(arg) for arg in args.values()])


def _frozen(arg: Any) -> Hashable:
    kind = type(arg)
    if kind is Value:
        return arg.type
    if kind is tuple:
        return tuple([member if type(member) is int else _frozen(member) for member in arg])
    if isinstance(arg, (float, bool, complex)):
        return repr(arg), None  # In Python, 1 == 1.0 == True and 0.0 == -0.0.
    return arg.key() if isinstance(arg, Block) else arg


class Op:
    """One application of an operator. `args` maps slot names to operands and attributes."""

    __slots__ = (
        "_signature",
        "args",
        "defined",
        "operands",
        "operator",
        "origin",
        "results",
        "scope",
    )

    def __init__(
        self,
        operator: Operator,
        args: Arguments,
        results: tuple[Any, ...],
        origin: Origin = NOWHERE,
        scope: Scope = TOP_LEVEL,
        known_signature: Hashable = None,
    ) -> None:
        self.operator = operator
        self.args = args
        self.results = results
        self.origin, self.scope = origin, scope
        self.operands = values_in(args.values())
        self.defined = values_in(results)
        self._signature = known_signature

    @property
    def signature(self) -> Hashable:
        if self._signature is None:
            self._signature = signature(self.operator, self.args)
        return self._signature

    @property
    def data_operands(self) -> list[Value]:
        """The operands whose contents matter: those in any slot that is not shape-only."""
        unread = self.operator.shape_slots(self.args)
        if not unread:
            return self.operands
        return values_in(arg for slot, arg in self.args.items() if slot not in unread)

    @property
    def gradient_operands(self) -> list[Value]:
        """The operands that a gradient of the results can reach."""
        slots = self.operator.gradient_slots
        return self.operands if slots is None else values_in(self.args[slot] for slot in slots)

    @property
    def totals(self) -> list[Value]:
        """The operands that the op adds into."""
        return values_in([self.args[slot]]) if (slot := self.operator.accumulates) else []

    @property
    def request(self) -> Request | None:
        return self.args.get("request") if self.operator.effect else None

    def arg(self, slot: str) -> Any:
        return self.args[slot] if slot in self.args else self.operator.defaults[slot]

    def reading(self, replacements: Mapping[Value, Value]) -> Op:
        """This op with operands replaced by others of the same types."""
        if replacements.keys().isdisjoint(self.operands):
            return self
        args = {slot: substitute(arg, replacements) for slot, arg in self.args.items()}
        return Op(self.operator, args, self.results, self.origin, self.scope, self._signature)

    def applied(self, operands: list[Value], defined: list[Value], like: Op) -> Op:
        """This op on other values of the same types, with the origin and scope of `like`."""
        op = object.__new__(Op)
        op.operator, op.origin, op.scope = self.operator, like.origin, like.scope
        op.operands, op.defined, op._signature = operands, defined, self.signature
        op.args = dict(zip(self.args, _refilled(self.args.values(), operands)))
        op.results = tuple(_refilled(self.results, defined))
        return op

    def replace(self, operator: Operator, args: Arguments, results: Any = None) -> Op:
        """Another op with this one's origin and scope, and by default with its results."""
        results = self.results if results is None else results
        return Op(operator, args, results, self.origin, self.scope)

    def __repr__(self) -> str:
        return f"<{self.operator.name} at {self.origin}>"


def _refilled(items: Iterable[Any], values: Iterable[Value]) -> list[Any]:
    """`items` with `values`, in order, in place of their own."""
    take = iter(values).__next__
    return [
        take()
        if type(item) is Value
        else tuple([take() if type(member) is Value else member for member in item])
        if type(item) is tuple
        else item
        for item in items
    ]


def defined_at(ops: Iterable[Op]) -> dict[Value, int]:
    """For each value, the position of the op that defines it."""
    return {value: at for at, op in enumerate(ops) for value in op.defined}


def in_dependency_order(ops: Sequence[Op]) -> list[Op]:
    """Each of `ops` once, at its first place, with the ops that it needs moved ahead of it."""
    unplaced = {value: op for op in ops for value in op.defined}
    placed: dict[Op, None] = {}
    pending, waiting = list(reversed(ops)), set[Op]()
    while pending:
        if (op := pending[-1]) in placed:
            pending.pop()
        elif needed := [unplaced[value] for value in op.operands if value in unplaced]:
            if op in waiting:
                raise IRError(f"{op.operator.name} at {op.origin} needs its own result")
            waiting.add(op)
            pending += reversed(needed)
        else:
            placed[op] = None
            for value in op.defined:
                del unplaced[value]
    return list(placed)


@dataclass(eq=False)
class Block:
    """Ops in order, between inputs and outputs. It is all that IR text holds of a `Program`."""

    inputs: tuple[Any, ...]
    ops: list[Op]
    outputs: tuple[Any, ...]
    writes: dict[Value, Value] = field(default_factory=dict)
    """Write-backs: for an input that the model changed in place, its final contents."""

    def values(self) -> list[Value]:
        return values_in(self.inputs) + [value for op in self.ops for value in op.defined]

    def key(self, also: tuple[Any, ...] = ()) -> Hashable:
        """A cache key that ignores names and origins. `also` adds values of the block to it."""
        values = self.values()
        number = {value: i for i, value in enumerate(values)}.__getitem__
        return (
            tuple([(value.type, value.stop_gradient) for value in values]),
            tuple([(op.signature, op.scope.region, *map(number, op.operands)) for op in self.ops]),
            map_values(number, (self.inputs, self.outputs, tuple(self.writes.items()), also)),
        )
