"""Lets the readers of a view with gaps take a dense tensor instead, where there is one.

A value keeps its strides, so that no other op has to change. But to give the first token of each
sequence its strides back takes as much memory as all the tokens had.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from lowtide.autodiff.templates import registered_rules
from lowtide.ir import Builder, Op, Program, Value, operator, primitives, values_in
from lowtide.ir.infer import NeedsData
from lowtide.ir.operators import RNG
from lowtide.split.axes import is_reshape
from lowtide.split.pieces import reshape

_ALIAS = operator("aten.alias")


def watched_in(program: Program) -> set[Value]:
    """The activations whose own gradient is asked for: by a hook, or as leaves of autograd."""
    hooked = primitives.hooked(program.ops)
    aliases = (op for op in program.ops if op.operator is _ALIAS and op.defined[0].differentiable)
    return hooked | {op.defined[0] for op in aliases if op.operands[0].stop_gradient}


def define_as(builder: Builder, old: Value, new: Value) -> None:
    """Append ops that define `old`, with its strides, as the contents of `new`."""
    same = builder.with_strides(new, old.type.strides)
    builder.ops.append(Op(_ALIAS, {"self": same}, (old,), builder.origin, builder.scope))


def close_gaps(program: Program, watched: Collection[Value]) -> Program:
    """Bypass the copies with gaps that `define_as` has made. `watched` values keep readers."""
    builder, spread, dense = Builder(), dict[Value, Value](), dict[Value, Value]()
    for op in program.ops:
        builder.follow(op)
        if not dense.keys().isdisjoint(op.operands) and _takes_any_strides(op, dense):
            for old, new in zip(op.defined, _on_dense(builder, op, dense)):
                new.stop_gradient = old.stop_gradient
                define_as(builder, old, new)
                if not old.type.is_dense and old not in watched:
                    dense[old] = new
            continue
        builder.ops.append(op)
        if op.operator is primitives.restride and not op.defined[0].type.is_dense:
            spread[op.defined[0]] = op.operands[0]
        elif op.operator is _ALIAS and op.operands[0] in spread and op.defined[0] not in watched:
            dense[op.defined[0]] = bypass = builder.call(_ALIAS, spread[op.operands[0]])
            bypass.stop_gradient = op.defined[0].stop_gradient
    return program.with_ops(builder.ops).pruned() if dense else program


def _on_dense(builder: Builder, op: Op, dense: dict[Value, Value]) -> Sequence[Value]:
    if is_reshape(op):
        return [reshape(builder, dense[op.operands[0]], op.defined[0].type.shape)]
    return builder.append(op.operator, op.reading(dense).args).defined


def _takes_any_strides(op: Op, dense: Collection[Value]) -> bool:
    if op.operator in registered_rules or any(value.type.overlaps for value in op.defined):
        return False
    written = values_in(op.args[slot] for slot in op.operator.written_slots(op.args))
    is_plain = RNG not in op.args and not any(value in dense for value in written)
    sees_strides = "as_strided" in op.operator.name or not op.operator.name.startswith("aten.")
    if is_reshape(op) or not is_plain or sees_strides:
        return is_reshape(op)
    try:
        Builder().append(op.operator, op.args)
    except NeedsData:
        return False
    return True
