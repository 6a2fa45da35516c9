"""Joins a forward program and its backward into one step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lowtide.autodiff import backpropagate
from lowtide.ir import Builder, Op, Program, Value, primitives, values_in
from lowtide.passes import cleanup, insert_copies, lean, run_passes

PUBLISH = "publish"
"""The request that hands over the forward's results and, unless seeded, gets their gradients."""
DELIVER = "deliver"
"""The request `(DELIVER, receiver, copies)` hands over a gradient; hooks may make `copies`."""

_HOOK_COPIES = 3
_PASSES = (
    cleanup.strip_marks,
    insert_copies,
    cleanup.eliminate_dead_code,
    cleanup.simplify_arithmetic,
    cleanup.fold_constants,
    cleanup.eliminate_common_subexpressions,
    lean.merge_cross_entropy_backward,
    lean.halve_convolution_backward,
    cleanup.eliminate_dead_code,
)


class Receiver(NamedTuple):
    """A tensor that wants a gradient."""

    value: Value
    keeps: bool
    """The gradient outlives the step, for it is not added into an existing one."""
    has_hooks: bool


@dataclass
class Job:
    """What a step must do."""

    forward: Program
    """Its outputs outlive the step; its write-backs are handed over with them."""
    transient: tuple[Value, ...]
    """Further values to hand over, which the host does not keep."""
    targets: tuple[Value, ...]
    """The values whose gradients come from outside."""
    is_seeded: bool
    """Those gradients are known from the start, as the last inputs."""
    receivers: tuple[Receiver, ...]
    watched: tuple[Value, ...]
    """Values of which the host must know whether a gradient reaches them from within."""

    def key(self) -> Hashable:
        receivers = tuple(receiver.value for receiver in self.receivers)
        flags = tuple(receiver[1:] for receiver in self.receivers)
        return (
            self.forward.key((self.transient, self.targets, self.watched, receivers)),
            flags,
            self.is_seeded,
        )


class Joint(NamedTuple):
    program: Program
    kept: list[Value]
    inner_targets: frozenset[int]
    """The watched values that get a gradient from within the program."""


def build(job: Job) -> Joint:
    forward = job.forward.pruned([*job.transient, *job.targets])
    builder = Builder(forward.ops)
    handed = (*forward.outputs, *forward.writes.values(), *job.transient)
    types = tuple(target.type.packed() for target in job.targets)
    seeds = tuple(map(Value, types)) if job.is_seeded else ()
    tangents = builder.call(primitives.host, PUBLISH, handed, () if seeds else types) or seeds
    wrt = [receiver.value for receiver in job.receivers]
    gradients = backpropagate(builder, zip(job.targets, tangents), wrt)
    given = dict(zip(job.targets, tangents))
    inner = [gradients.get(value) is not given.get(value) for value in job.watched]

    reached = [i for i, value in enumerate(wrt) if value in gradients]
    results = tuple(gradients[wrt[i]] for i in reached)
    program = run_passes(Program((*forward.inputs, *seeds), builder.ops, results), _PASSES)
    program, outputs = _with_distinct_outputs(program, forward)
    program, kept = _with_deliveries(program, reached, job.receivers)
    return Joint(program, outputs + kept, frozenset(i for i, flag in enumerate(inner) if flag))


def _with_distinct_outputs(program: Program, forward: Program) -> tuple[Program, list[Value]]:
    """Copy outputs that have come to share memory with each other, or with an input."""
    before, after = forward.storage_roots(), program.storage_roots()
    at = next(i for i, op in enumerate(program.ops) if op.args.get("request") == PUBLISH)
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
    program: Program, reached: Sequence[int], receivers: Sequence[Receiver]
) -> tuple[Program, list[Value]]:
    """Hand over each of the program's outputs as soon as it exists."""
    roots = program.storage_roots()
    position = {value: at for at, op in enumerate(program.ops) for value in op.defined}
    published = next(i for i, op in enumerate(program.ops) if op.args.get("request") == PUBLISH)
    readers = Counter(roots[value] for value in program.outputs)
    readers.update(
        roots[v] for op in program.ops if not op.operator.view_of for v in op.data_operands
    )

    def is_spare(gradient: Value) -> bool:
        root = roots[gradient]
        is_ours = root in position and not program.ops[position[root]].operator.effect
        return is_ours and readers[root] == 1 and root.type.nbytes == gradient.type.nbytes

    due: dict[int, list[tuple[int, Value]]] = defaultdict(list)
    for index, gradient in zip(reached, program.outputs):
        due[max(position.get(gradient, 0), published)].append((index, gradient))
    builder, kept = Builder(), []
    for at, op in enumerate(program.ops):
        builder.ops.append(op)
        builder.origin = op.origin
        for index, gradient in due.get(at, ()):
            value, keeps, has_hooks = receivers[index]
            if (keeps or has_hooks) and not gradient.type.is_sparse:
                # It becomes `.grad` without a copy only if it is laid out like its parameter.
                strides = (value.type if value.type.is_dense else value.type.packed()).strides
                if is_spare(gradient) and not (gradient.type.conj or gradient.type.neg):
                    gradient = builder.with_strides(gradient, strides)
                else:
                    gradient = builder.call(primitives.restride, gradient, strides)
            if keeps:
                kept.append(gradient)
            copies = _HOOK_COPIES if has_hooks or gradient.type.is_sparse else 0
            builder.call(primitives.host, (DELIVER, index, copies), (gradient,), ())
    return Program(program.inputs, builder.ops, ()), kept
