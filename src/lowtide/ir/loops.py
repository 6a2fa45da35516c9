"""Loops: the `loop` op, and the four ops that mark an open loop's borders.

An open loop's body stands in the program once, among the other ops, so that differentiation and
the passes need not know of loops. Values enter it through `part` and `each`, and leave it through
`joined` and `summed`, which are their adjoints. All four take the loop's number and its count.
`passes.loops.close_loops` then gathers each body into a `loop` op.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide.errors import IRError
from lowtide.ir.operators import Work
from lowtide.ir.primitives import has_no_kernel
from lowtide.ir.program import Program
from lowtide.ir.registry import primitive
from lowtide.ir.ssa import Op, Value
from lowtide.ir.types import TensorType


def part_type(whole: TensorType, dim: int, count: int) -> TensorType:
    shape = whole.shape
    return whole._replace(shape=(*shape[:dim], shape[dim] // count, *shape[dim + 1 :]))


def _gathered_type(piece: TensorType, dim: int | None, count: int) -> TensorType:
    if dim is None:
        return piece.packed()
    shape = (*piece.shape[:dim], piece.shape[dim] * count, *piece.shape[dim + 1 :])
    return TensorType.contiguous(shape, piece.dtype, piece.device).in_format(piece.suggested_format)


@primitive(
    view_of="value",
    result_types=lambda value, dim, count, loop: (part_type(value.type, dim, count),),
)
def part(value: Tensor, dim: int, count: int, loop: int) -> Tensor:
    """In round i, the i-th of `count` equal parts along `dim`. The kernel gives the first."""
    return value.narrow(dim, 0, value.shape[dim] // count)


@primitive(view_of="value", result_types=lambda value, **_: (value.type,))
def each(value: Tensor, count: int, loop: int) -> Tensor:
    """The whole of `value`, in each round."""
    return value


@primitive(result_types=lambda value, dim, count, loop: (_gathered_type(value.type, dim, count),))
def joined(value: Tensor, dim: int, count: int, loop: int) -> Tensor:
    """All rounds' values, concatenated along `dim`."""
    has_no_kernel()


@primitive(result_types=lambda value, **_: (value.type.packed(),))
def summed(value: Tensor, count: int, loop: int) -> Tensor:
    """The sum of all rounds' values."""
    has_no_kernel()


ENTRIES, EXITS = (part, each), (joined, summed)


TOKEN = TensorType.contiguous([0], torch.uint8)
"""The type of the empty tensor that stands for a loop's having run."""


def _loop_types(
    operands: Any, axes: Any, totals: Any, joins: Any, count: int, body: Program
) -> tuple[Any, ...]:
    if count < 1 or len(axes) != len(operands) or len(body.outputs) < len(joins):
        raise IRError("a loop needs a round, an axis for each operand and an output for each join")
    given = [value.type for value in (*operands, *totals)]
    for at, axis in enumerate(axes):
        if axis is not None:
            if axis < 0 or given[at].shape[axis] % count:
                raise IRError(f"{given[at]} has no {count} equal parts along axis {axis}")
            given[at] = part_type(given[at], axis, count)
    if given != [value.type for value in body.inputs] or body.writes:
        raise IRError(f"the body should only read inputs of types {', '.join(map(str, given))}")
    results = [_gathered_type(value.type, dim, count) for value, dim in zip(body.outputs, joins)]
    return tuple(results), TOKEN


@primitive(
    accumulates="totals", returned_slots=(None, None), result_types=_loop_types, work=Work.NONE
)
def loop(
    operands: Sequence[Tensor],
    axes: Any,
    totals: Sequence[Tensor],
    joins: Any,
    count: int,
    body: Any,
) -> Any:
    """Runs `body` on each of `count` parts of `operands`, and gives its results and a token.

    An operand whose axis is None goes to each round whole. The body's first outputs are
    concatenated along `joins`, or summed for None. Its others are tokens for `totals`.
    """
    has_no_kernel()


class Loop(NamedTuple):
    """The arguments of a `loop` op."""

    operands: tuple[Value, ...]
    axes: tuple[int | None, ...]
    totals: tuple[Value, ...]
    joins: tuple[int | None, ...]
    count: int  # type: ignore[assignment]
    body: Program


def everywhere(run: Callable[[Program], Program]) -> Callable[[Program], Program]:
    """The pass that applies `run` to a program, and then to the bodies of its loops."""

    def inside(op: Op) -> Op:
        return op.replace(loop, {**op.args, "body": run_everywhere(op.args["body"])})

    @wraps(run)
    def run_everywhere(program: Program) -> Program:
        program = run(program)
        return program.with_ops([inside(op) if op.operator is loop else op for op in program.ops])

    return run_everywhere
