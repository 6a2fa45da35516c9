"""Declares the axes along which each operator can be split. An operator without a fact has none.

As in `einsum`, a fact labels the axes of the operands and results. Splitting all axes with one
label gives the matching pieces of the results. An axis labelled None cannot be split.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from lowtide.ir import Op, Operator, Value, operator, primitives, values_in
from lowtide.ir.operators import RNG
from lowtide.ir.registry import functional_variant

Labels = tuple[Hashable, ...]


class Axes(NamedTuple):
    """A label for each axis of an op's operands and results."""

    operands: Sequence[Labels]
    results: Sequence[Labels]
    reduction: int | None = None
    """How the pieces of a result without the split label combine: `SUM`, or a weighted `MEAN`."""
    adds_to_first: bool = False
    """Whether that sum includes the first operand, which must then be zero to count once."""


Fact = Callable[[Op], Axes | None]
_FACTS: dict[Operator, Fact] = {}
declared: dict[str, Fact] = {}
"""The facts from `declare_axes`, by name: an op's library may not have been imported yet."""

RESHAPES = frozenset(
    operator(f"aten.{name}")
    for name in ("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
)
"""Operators that keep the order of the elements. Their cuts follow from the shapes alone."""
_ELEMENTWISE_DRAWS = {
    *("bernoulli", "bernoulli_", "native_dropout", "uniform_", "normal_", "exponential_"),
    *("random_", "rand", "randn", "randint", "rand_like", "randn_like", "randint_like"),
    *("normal", "rrelu_with_noise"),
}


def is_reshape(op: Op) -> bool:
    if op.operator is primitives.window:  # Kernels use one to restride axes of length one.
        return not op.args["offset"] and op.operands[0].type.same_layout(op.defined[0].type)
    return op.operator in RESHAPES


def before_reshapes(value: Value, producer: Callable[[Value], Op | None]) -> tuple[Value, list[Op]]:
    """The value of which `value` is a reshaped view, and the reshapes that lead from it."""
    reshapes: list[Op] = []
    while (op := producer(value)) and op.operator.view_of and is_reshape(op):
        reshapes.insert(0, op)
        value = op.operands[0]
    return value, reshapes


def axes_of(op: Op) -> Axes | None:
    if RNG in op.args:
        return _drawn(op)
    fact = fact_of(op.operator)
    return fact(op) if fact else None


def fact_of(target: Operator) -> Fact | None:
    """The operator's fact. An in-place overload has that of the functional one."""
    if fact := _FACTS.get(target) or declared.get(target.name):
        return fact
    if target.pointwise:
        return elementwise
    functional = target.overload and target.writes and functional_variant(target)
    return fact_of(functional) if functional else None


def _drawn(op: Op) -> Axes | None:
    """The axes of a random op, whose last operand and last result are the generator's state."""
    args = {slot: arg for slot, arg in op.args.items() if slot != RNG}
    is_alike = op.operator.name.split(".")[1] in _ELEMENTWISE_DRAWS
    fact = elementwise if is_alike else fact_of(op.operator)
    axes = fact and fact(Op(op.operator, args, op.results[:-1]))
    return axes and Axes([*axes.operands, (None,)], [*axes.results, (None,)], axes.reduction)


def axis_fact(names: str, *others: Operator) -> Callable[[Fact], Fact]:
    def declare(fact: Fact) -> Fact:
        _FACTS.update(
            dict.fromkeys([*(operator(f"aten.{n}") for n in names.split()), *others], fact)
        )
        return fact

    return declare


# What facts are made of


def rank(value: Value) -> int:
    return len(value.type.shape)


def leading(value: Value, count: int) -> Labels:
    return tuple(i if i < count else None for i in range(rank(value)))


def broadcast(value: Value, shape: Sequence[int], labels: Labels) -> Labels:
    """The labels of `value`, which is broadcast to a tensor of that shape and those labels."""
    skipped = len(shape) - rank(value)
    pairs = zip(value.type.shape, shape[skipped:], labels[skipped:])
    return tuple(label if n == whole else None for n, whole, label in pairs)


def dims(op: Op, slot: str, count: int) -> set[int]:
    """The axes that an argument names, of so many. If it names none, all."""
    given: Any = op.args.get(slot, op.operator.defaults.get(slot))
    if given is None or given == () or given == []:
        return set(range(count))
    return {dim % max(count, 1) for dim in ([given] if isinstance(given, int) else given)}


def without(count: int, axes: Collection[int]) -> Labels:
    return tuple(None if i in axes else i for i in range(count))


def by_slot(op: Op, **labels: Labels) -> list[Labels]:
    """The labels of the op's operands. Those in other slots cannot be split."""
    return [
        labels.get(slot) or leading(value, 0)
        for slot, arg in op.args.items()
        for value in values_in([arg])
    ]


def elementwise(op: Op) -> Axes:
    shape = op.defined[0].type.shape
    labels = tuple(range(len(shape)))
    results = [labels if value.type.shape == shape else leading(value, 0) for value in op.defined]
    return Axes([broadcast(value, shape, labels) for value in op.operands], results)
