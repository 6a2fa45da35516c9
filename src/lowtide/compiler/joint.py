"""Joins a forward program and its backward into one step."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from lowtide.autodiff import backpropagate
from lowtide.compiler.handover import Receiver, publication, with_handovers
from lowtide.fuse import FASTER_KERNELS, channels_last, fuse
from lowtide.ir import Builder, Op, Program, Value, primitives
from lowtide.ir.requests import Publish
from lowtide.passes import cleanup, insert_copies, keeps, lean, run_passes
from lowtide.passes.indices import check_unread_indices
from lowtide.passes.marked import recompute_marked
from lowtide.split import WHOLE, Split, narrow, split_forward
from lowtide.split.order import interleave
from lowtide.split.recipe import Piece
from lowtide.split.slabs import in_slabs
from lowtide.split.sums import accumulate_in_place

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
    final_bytes: int = field(default=0, kw_only=True)
    """What the host allocates once all gradients exist."""

    def key(self) -> tuple[Hashable, ...]:
        values = tuple((receiver.value, receiver.stepped) for receiver in self.receivers)
        flags = tuple((r.keeps, r.has_hooks, r.step_bytes, r.grad_dtype) for r in self.receivers)
        shape = self.forward.key((self.transient, self.targets, values))
        return shape, flags, self.is_seeded, self.final_bytes

    @cached_property
    def needed(self) -> Program:
        """The forward, with all that is handed over and then the targets as its outputs."""
        forward = self.forward
        handed = (*forward.outputs, *forward.writes.values(), *self.transient)
        program, receipts = check_unread_indices(
            Program(forward.inputs, forward.ops, (*handed, *self.targets))
        )
        program = replace(program, outputs=(*handed, *receipts, *self.targets))
        return keeps.draw_masks_as_bits(program.pruned())

    @cached_property
    def narrowed(self) -> Program:
        return narrow(self.needed, [receiver.value for receiver in self.receivers])

    def sum_gradients(self, program: Program, reached: list[int], split: Split) -> Program:
        """`program` gives the gradients of the `reached` receivers."""
        return program if split == WHOLE else accumulate_in_place(program)

    def hand_over(self, program: Program, reached: list[int]) -> tuple[Program, list[Value]]:
        """`program` with requests in place of outputs, and the values that outlive it."""
        receivers = [(i, self.receivers[i]) for i in reached]
        return with_handovers(program, self.forward, receivers, self.final_bytes)


class Joint(NamedTuple):
    program: Program
    kept: list[Value]
    """The values that outlive the step."""
    pieces: list[Piece]
    can_compact: bool
    reached: list[int]
    """The receivers that get a gradient."""


def build(job: Job, split: Split, compact: bool, least_gain: float | None) -> Joint:
    """`least_gain` is that of `fuse`, or None for no fusion."""
    wrt = [receiver.value for receiver in job.receivers]
    forward = job.needed if least_gain is None else job.narrowed
    forward, pieces = (forward, []) if split == WHOLE else split_forward(forward, split, wrt)
    if least_gain is not None:
        forward = channels_last(forward, wrt)
    program, reached = _differentiate(job, forward, wrt)
    program = job.sum_gradients(run_passes(program, _PASSES), reached, split)
    if split.tile_bytes:
        program, slabs = in_slabs(program, split.tile_bytes)
        pieces += slabs
    if least_gain is not None:
        program = run_passes(program, FASTER_KERNELS)

    in_forward = {value for op in program.ops[: publication(program)] for value in op.defined}
    program = keeps.read_the_side_that_is_kept(program, in_forward)
    program = recompute_marked(program, in_forward)
    sites = keeps.compactable(program, in_forward)
    if compact:
        program = keeps.compact(program, sites)
    if pieces:
        program = interleave(program, publication(program) + 1)
    if least_gain is not None:
        program = fuse(program, least_gain)
    return Joint(*job.hand_over(program, reached), pieces, bool(sites), reached)


def _differentiate(job: Job, forward: Program, wrt: list[Value]) -> tuple[Program, list[int]]:
    """A program that publishes and then gives gradients, and the receivers that they are for."""
    builder, count = Builder(forward.ops), len(forward.outputs) - len(job.targets)
    handed, targets = forward.outputs[:count], forward.outputs[count:]
    types = tuple(target.type.packed() for target in targets)
    seeds = tuple(map(Value, types)) if job.is_seeded else ()
    tangents = builder.call(primitives.host, Publish(), handed, () if seeds else types) or seeds
    dtypes = {each.value: each.grad_dtype for each in job.receivers if each.grad_dtype}
    gradients = backpropagate(builder, zip(targets, tangents), wrt, grad_dtypes=dtypes)
    reached = [i for i, value in enumerate(wrt) if value in gradients]
    results = tuple(gradients[wrt[i]] for i in reached)
    return replace(
        forward, inputs=(*forward.inputs, *seeds), ops=builder.ops, outputs=results
    ), reached


def passing_gradients_on(ops: list[Op], targets: tuple[Value, ...]) -> set[Value]:
    """The values that may get a gradient from within the program."""
    reached, inner = set(targets), set()
    for op in reversed(ops):
        if any(value in reached and not value.stop_gradient for value in op.defined):
            reached.update(op.operands)
            inner.update(op.operands)
    return inner
