"""The op-by-op rewriting loop that most passes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowtide.ir import Builder, Op, Program, Value

Rewriter = Callable[[Builder, Op], Sequence[Value] | None]
"""Returns values of the same types to replace `op.defined`, or None to keep the op."""


def rewrite(program: Program, rewriter: Rewriter) -> Program:
    builder = Builder()
    replacements: dict[Value, Value] = {}
    for original in program.ops:
        op = original.reading(replacements)
        builder.follow(op)
        substitutes = rewriter(builder, op)
        if substitutes is None:
            builder.ops.append(op)
        else:
            replacements.update(zip(op.defined, substitutes))
    return program.with_ops(builder.ops, replacements)


def keeping_stop(builder: Builder, old: Value, new: Value) -> Value:
    """Adapt `new` to replace `old`: give it the same strides, and stop gradients if `old` does."""
    new = builder.with_strides(new, old.type.strides)
    if old.stop_gradient and not new.stop_gradient:
        new = builder.call("aten.detach", new)
        new.stop_gradient = True
    return new
