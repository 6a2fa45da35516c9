"""What passes take from the sizes and scalars of ops. A family checks it again at another size.

A pass may copy and multiply such numbers freely. If it computes anything else from them, or if its
rewrite is right only for some, it must go through `decided`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from lowtide.ir.outline import GIVEN
from lowtide.ir.program import Op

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


def assume(assumption: Assumption) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(assumption)


def decided(function: Callable[..., T], *ops: Op) -> T:
    """`function(*ops)`, which gives an attribute, such as a number, a flag or a tuple of those."""
    answer = function(*ops)
    assume(Assumption(_gives, (function,), [*ops, Op(GIVEN, {"answer": answer}, ())]))
    return answer


def _gives(function: Callable[..., Any], ops: Sequence[Op]) -> bool:
    return repr(function(*ops[:-1])) == repr(ops[-1].args["answer"])
