"""What passes take from the sizes and scalars of ops. A family checks it again at another size.

A pass may copy such numbers, and multiply sizes. If it computes anything else from them, or if its
rewrite is right only for some, it must go through `decided`. `provenance` enforces the first, and
the conformance suite `families` looks for breaches of the second.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from lowtide.ir.outline import GIVEN
from lowtide.ir.provenance import with_origins, without_origins
from lowtide.ir.ssa import Op

T = TypeVar("T")


class Assumption(NamedTuple):
    """That `holds(*arguments, ops)` is true."""

    holds: Callable[..., bool]
    arguments: tuple[Hashable, ...]
    ops: Sequence[Op]
    is_of_scalars: bool = False
    """Whether only the first op's attributes matter, and no type does."""


_noted: ContextVar[list[Assumption] | None] = ContextVar("assumptions", default=None)


@contextmanager
def noted_in(assumptions: list[Assumption]) -> Iterator[None]:
    token = _noted.set(assumptions)
    try:
        yield
    finally:
        _noted.reset(token)


def is_noting() -> bool:
    return _noted.get() is not None


def assume(assumption: Assumption) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(assumption)


def decided(function: Callable[..., T], *ops: Op) -> T:
    """`function(*ops)`, which gives an attribute, such as a number, a flag or a tuple of those."""
    answer = without_origins(function(*ops))
    if not is_noting():
        return answer
    assume(Assumption(_gives, (function,), [*ops, holding(answer)]))
    return with_origins(answer)


def holding(answer: Any) -> Op:
    """An op that only holds an attribute, whose numbers a family then fits like any others."""
    return Op(GIVEN, {"answer": answer}, ())


def _gives(function: Callable[..., Any], ops: Sequence[Op]) -> bool:
    return repr(function(*ops[:-1])) == repr(ops[-1].args["answer"])
