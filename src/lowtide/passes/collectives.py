"""Keeps a step's collectives in the one order that all ranks share."""

from __future__ import annotations

from lowtide.ir import Op, Program
from lowtide.ir.collectives import BACKWARD, Turn, is_collective
from lowtide.ir.requests import Publish
from lowtide.ir.ssa import in_dependency_order


def order_collectives(program: Program) -> Program:
    """Put each collective in its turn. Splitting reorders ops, and ranks may split differently."""
    turns: dict[Op, Turn] = {op: op.args["turn"] for op in program.ops if is_collective(op)}
    if not turns:
        return program
    turns |= {op: (BACKWARD, -1) for op in program.ops if isinstance(op.request, Publish)}
    due = iter(sorted(turns, key=turns.__getitem__))
    ops = [next(due) if op in turns else op for op in program.ops]
    return program.with_ops(in_dependency_order(ops))
