"""Makes every move between devices an op of its own."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lowtide.ir import Builder, Op, Program, Value
from lowtide.ir.placement import misplaced_operands
from lowtide.passes.rewrite import rewrite


def insert_copies(program: Program) -> Program:
    """Copy each operand that is not on its op's device, at most once per value and device."""
    copies: dict[tuple[Value, torch.device], Value] = {}

    def place(builder: Builder, op: Op) -> Sequence[Value] | None:
        moves = misplaced_operands(op)
        if not moves:
            return None
        for value, device in moves.items():
            if (value, device) not in copies:
                copies[value, device] = builder.call("aten._to_copy", value, device=device)
        args = op.reading({value: copies[value, device] for value, device in moves.items()}).args
        builder.ops.append(op.replace(op.operator, args))
        return op.defined

    return rewrite(program, place)
