"""The requests through which a step hands its results to the host."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lowtide.autodiff.templates import GradDtype
from lowtide.ir import Builder, Op, Program, Value, defined_at, primitives, values_in
from lowtide.ir.collectives import is_collective
from lowtide.ir.requests import HOOK_COPIES, Deliver, Finish, Publish, Send
from lowtide.planner.transfers import Route
from lowtide.target import allocated

_NORM_BYTES = 16 << 10
"""The workspace for the norm of a gradient, which is taken before that leaves the device."""


class Receiver(NamedTuple):
    """A tensor that wants a gradient."""

    value: Value
    keeps: bool
    """Whether the gradient outlives the step: it is not added into `.grad`, or used up."""
    has_hooks: bool
    stepped: tuple[Value, ...] = ()
    """The inputs that an optimizer changes as soon as this gradient is delivered."""
    step_bytes: int = 0
    """The optimizer's workspace for that update."""
    grad_dtype: GradDtype | None = None
    """The gradient's dtype, if it is not the tensor's own."""
    has_total: bool = False
    """Whether the program may add into the existing `.grad` itself."""
    route: Route | None = None
    """Where a dense gradient goes, if the tensor is not on the device."""
    total_route: Route | None = None
    """Where the existing `.grad` is, if such a gradient is to be added to it."""


def publication(program: Program) -> int:
    """The position of the `Publish` request, which ends the forward."""
    return next(at for at, op in enumerate(program.ops) if isinstance(op.request, Publish))


def with_handovers(
    program: Program,
    forward: Program,
    receivers: Sequence[tuple[int, Receiver]],
    totals: Mapping[int, Value],
    final_bytes: int,
) -> tuple[Program, list[Value]]:
    """`program` with its outputs delivered instead, and the values that the host keeps.

    `totals` are the inputs that gradients which leave the device are added to, by receiver.
    """
    program, outputs = _with_distinct_outputs(program, forward)
    receipts = program.outputs[len(receivers) :]
    program, gradients = _with_deliveries(program, receivers, totals)
    builder, kept = Builder(program.ops), [*outputs, *gradients, *receipts]
    if final_bytes:
        builder.call(primitives.host, Finish(final_bytes), kept, ())
    return program.with_ops(builder.ops), kept


def _with_distinct_outputs(program: Program, forward: Program) -> tuple[Program, list[Value]]:
    """Copy outputs that have come to share memory with each other, or with an input."""
    before, after, at = forward.storage_roots(), program.storage_roots(), publication(program)
    publish, builder = program.ops[at], Builder(program.ops[:at])
    handed = list(publish.args["operands"])
    owners = {value: value for value in values_in(program.inputs)}
    for i, output in enumerate(forward.outputs):
        if owners.setdefault(after[handed[i]], before[output]) is not before[output]:
            layout = output.type.packed() if output.type.overlaps else output.type
            handed[i] = builder.call(primitives.restride, handed[i], layout.strides)
    publish = Op(publish.operator, {**publish.args, "operands": tuple(handed)}, publish.results)
    ops = [*builder.ops, publish, *program.ops[at + 1 :]]
    return program.with_ops(ops), handed[: len(forward.outputs)]


def _with_deliveries(
    program: Program, receivers: Sequence[tuple[int, Receiver]], totals: Mapping[int, Value]
) -> tuple[Program, list[Value]]:
    """Hand over each of the program's outputs as soon as it exists."""
    roots, published = program.storage_roots(), publication(program)
    position = defined_at(program.ops)
    readers = Counter(roots[value] for value in program.outputs)
    readers.update(
        roots[v] for op in program.ops if not op.operator.view_of for v in op.data_operands
    )

    def is_spare(gradient: Value) -> bool:
        root = roots[gradient]
        is_ours = root in position and not program.ops[position[root]].operator.effect
        is_plain = not (gradient.type.conj or gradient.type.neg)
        is_all = root.type.nbytes == gradient.type.nbytes
        return is_ours and is_plain and is_all and readers[root] == 1

    # A delivery may set off DDP's collectives, whose place among the step's own no plan may move.
    quiet = max((at for at, op in enumerate(program.ops) if is_collective(op)), default=0)
    due: dict[int, list[tuple[int, Receiver, Value]]] = defaultdict(list)
    for (index, receiver), gradient in zip(receivers, program.outputs):
        earliest = published if receiver.stepped or receiver.route else max(published, quiet)
        due[max(position.get(gradient, 0), earliest)].append((index, receiver, gradient))
    builder, kept = Builder(), []
    for at, op in enumerate(program.ops):
        builder.ops.append(op)
        builder.follow(op)
        for index, receiver, gradient in due.get(at, ()):
            kind, is_sparse = receiver.value.type, gradient.type.is_sparse
            is_taken = receiver.keeps or receiver.has_hooks or receiver.stepped or receiver.route
            if is_taken and not is_sparse:
                # It becomes `.grad` without a copy only if it is laid out like its parameter.
                strides = (kind if kind.is_dense else kind.packed()).strides
                if is_spare(gradient):
                    gradient = builder.with_strides(gradient, strides)
                else:
                    gradient = builder.call(primitives.restride, gradient, strides)
            if receiver.route and not is_sparse:
                operands = (gradient, totals[index]) if index in totals else (gradient,)
                builder.call(primitives.host, Send(index, _NORM_BYTES), operands, ())
                continue
            if receiver.keeps or receiver.route:
                kept.append(gradient)
            size = allocated(gradient.type.nbytes, gradient.type.device)
            copies = HOOK_COPIES * size * (receiver.has_hooks or is_sparse)
            request = Deliver(index, copies + receiver.step_bytes)
            builder.call(primitives.host, request, (gradient,), ())
    return Program(program.inputs, builder.ops, ()), kept
