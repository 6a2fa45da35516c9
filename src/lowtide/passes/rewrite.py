"""The op-by-op rewriting loop that most passes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowtide.ir import Builder, Op, Program, Value

Rewriter = Callable[[Builder, Op], Sequence[Value] | None]
"""Returns values of the same types to replace `op.defined`, or None to keep the op."""

Producer = Callable[[Value], Op | None]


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


def rewrite_chains(
    program: Program, rewriter: Callable[[Builder, Op, Producer], Sequence[Value] | None]
) -> Program:
    """Rewrite ops together with those that feed them alone, and drop what is then unread.

    The rewriter's third argument gives a value's producer, if the value has only one use.
    """
    uses, sole = program.use_counts(), dict[Value, Op]()

    def tracking(builder: Builder, op: Op) -> Sequence[Value] | None:
        sole.update((value, op) for value in op.defined if uses[value] == 1)
        return rewriter(builder, op, sole.get)

    return rewrite(program, tracking).pruned()


def keeping_stop(builder: Builder, old: Value, new: Value) -> Value:
    """Adapt `new` to replace `old`: give it the same strides, and stop gradients if `old` does."""
    new = builder.with_strides(new, old.type.strides)
    if old.stop_gradient and not new.stop_gradient:
        new = builder.call("aten.detach", new)
        new.stop_gradient = True
    return new
