"""The list of passes that turns a forward into a whole step, for one strategy."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from lowtide import fuse, split
from lowtide.autodiff import backpropagate
from lowtide.backends import backend_for
from lowtide.compiler.deliveries import publication
from lowtide.compiler.spec import StepSpec, Strategy
from lowtide.fuse import losses, norms, products, upsampling
from lowtide.ir import Builder, Program, Value, primitives
from lowtide.ir.assumptions import Assumption, noted_in
from lowtide.ir.attention.method import Gives
from lowtide.ir.loops import everywhere
from lowtide.ir.provenance import Audit, with_origins, without_origins
from lowtide.ir.requests import Publish
from lowtide.lower import StorageGraph
from lowtide.offload.activations.storing import store_activations
from lowtide.offload.streaming import streamed
from lowtide.offload.streams import Stream
from lowtide.passes import (
    backward_memory,
    cleanup,
    insert_copies,
    marked,
    run_passes,
    saved_tensors,
)
from lowtide.passes.collectives import order_collectives
from lowtide.passes.indices import check_unread_indices
from lowtide.passes.loops import close_loops
from lowtide.passes.overlapping import overlap_exchanges, overlap_sums
from lowtide.passes.runner import Pass
from lowtide.split import order
from lowtide.split.attention.blocks import attention_in_blocks
from lowtide.split.attention.sums import sum_keys_in_place
from lowtide.split.recipe import Piece
from lowtide.split.routing import apply_adapters_apart, resort
from lowtide.split.skipping import mark_live_rows, skip_dead_queries, skip_dead_rows
from lowtide.split.slabs.kernels import in_slabs
from lowtide.split.sums import accumulate_in_place, sum_loops_in_place
from lowtide.target import Target

Runner = Callable[[Program, Iterable[Pass]], Program]
"""Applies passes. Tests give one that verifies the program after each."""


_SIMPLIFYING: list[Pass] = [
    cleanup.strip_marks,
    insert_copies,
    cleanup.eliminate_dead_code,
    cleanup.simplify_arithmetic,
    cleanup.fold_constants,
    cleanup.eliminate_common_subexpressions,
    backward_memory.merge_cross_entropy_backward,
    backward_memory.halve_convolution_backward,
    cleanup.eliminate_dead_code,
]


class Variant(NamedTuple):
    """A step's program under one strategy, ready to be costed and ordered."""

    strategy: Strategy
    storage: StorageGraph
    pieces: list[Piece]
    can_compact: bool
    """Whether the strategy's `compact` makes a difference."""
    reached: list[int]
    """The receivers that get a gradient."""
    added: list[int]
    """Those of them whose gradient the program adds into an input."""
    assumptions: list[Assumption]
    unexplained: str
    """If a pass has computed a number whose origin is unknown: which, in words."""
    not_skipped: str
    """Why some products keep their dead rows, if there is a cause to name."""


class _Built(NamedTuple):
    """A program, and what its passes have taken from the numbers of the recorded forward."""

    program: Program
    assumptions: list[Assumption]
    unexplained: str = ""


class StepBuilder:
    """Builds the variants of one spec. The passes that all of them share run once."""

    def __init__(self, spec: StepSpec, target: Target, run: Runner = run_passes) -> None:
        self._spec, self._target, self._run = spec, target, run
        self._backend = backend_for(target.stands_for or target.device)
        self._not_skipped = ""

    @property
    def forward(self) -> Program:
        """What is needed of the forward. Its outputs are all that is handed over, then targets."""
        return self._needed.program

    @cached_property
    def _needed(self) -> _Built:
        recorded = _Built(with_origins(self._spec.forward), [])
        return self._after(recorded, [self.keep_what_is_used, *self._backend.exact_passes])

    @cached_property
    def _marked(self) -> _Built:
        """The forward with its live rows marked. A spread one has been, while it was whole."""
        is_wanted = self._spec.skips and not self._spec.trace.spread
        return self._after(self._needed, [self.mark_live_rows] if is_wanted else [])

    @cached_property
    def _reduced(self) -> _Built:
        """The forward of fused steps, which does less work and so rounds differently."""
        passes = [self.narrow, products.scale_thin_factors, upsampling.convolve_before_doubling]
        if self._backend.skips_hidden_scores:
            passes.append(self.skip_hidden_scores)
        return self._after(self._adapted, [] if self._must_save_alike else passes)

    @cached_property
    def _adapted(self) -> _Built:
        """The forward of steps that are short of memory, and may round differently."""
        return self._after(
            self._marked, [] if self._must_save_alike else [self.apply_adapters_apart]
        )

    @cached_property
    def _must_save_alike(self) -> bool:
        """Whether the model writes to a saved tensor, so that it matters which ones are saved."""
        return any(op.operator is primitives.overwritten for op in self.forward.ops)

    def _after(self, start: _Built, passes: Iterable[Pass]) -> _Built:
        audit, assumptions = Audit(), list(start.assumptions)
        with noted_in(assumptions):
            program = self._run(start.program, map(audit.of, passes))
        return _Built(program, assumptions, start.unexplained or audit.finding)

    def keep_what_is_used(self, forward: Program) -> Program:
        handed = (*forward.outputs, *forward.writes.values(), *self._spec.transient)
        program, tokens = check_unread_indices(
            Program(forward.inputs, forward.ops, (*handed, *self._spec.targets))
        )
        return replace(program, outputs=(*handed, *tokens, *self._spec.targets)).pruned()

    def mark_live_rows(self, forward: Program) -> Program:
        """A step that has waited for its reads finds the device idle, and may wait once more."""
        forward, self._not_skipped = mark_live_rows(forward, self._spec.wrt, self._spec.trace.waits)
        return forward

    def apply_adapters_apart(self, forward: Program) -> Program:
        return apply_adapters_apart(forward, {*self._spec.wrt, *primitives.hooked(forward.ops)})

    def skip_hidden_scores(self, forward: Program) -> Program:
        return attention_in_blocks(forward, self._spec.wrt, [Gives.FLAGS])

    def narrow(self, forward: Program) -> Program:
        return split.narrow(forward, self._spec.wrt)

    def build(self, strategy: Strategy) -> Variant:
        passes, spec = _Passes(self._spec, strategy, self._target), self._spec
        if strategy.fusion.is_on:
            forward = self._reduced
        elif spec.streams or strategy.split != split.WHOLE:
            forward = self._adapted
        else:
            forward = self._marked
        built = self._after(forward, passes.all())
        program = without_origins(built.program)
        program = fuse.with_kernels(program, self._target, self._backend.dialect)
        storage = StorageGraph(
            program, self._target.device, passes.kept, spec.offloading(passes.totals)
        )
        storage.stale_after = {
            op: spec.stale_after(op.request) for op in storage.nodes if op.request
        }
        return Variant(
            strategy,
            storage,
            passes.pieces,
            passes.can_compact,
            passes.reached,
            passes.added,
            built.assumptions,
            built.unexplained,
            self._not_skipped,
        )


class _Passes:
    """The passes of one variant, and what they learn on the way."""

    def __init__(self, spec: StepSpec, strategy: Strategy, target: Target) -> None:
        self._spec, self._strategy, self._target = spec, strategy, target
        self._backend = backend_for(target.stands_for or target.device)
        self._for_fusing = (strategy.fusion.least_gain, target, self._backend.dialect)
        self.pieces: list[Piece] = []
        self.reached: list[int] = []
        self.added: list[int] = []
        self.kept: list[Value] = []
        self.totals: dict[int, Value] = {}
        self._streamed: dict[Value, Stream] = {}
        self.can_compact = False

    def all(self) -> list[Pass]:
        is_split, is_fused = self._strategy.split != split.WHOLE, self._strategy.fusion.is_on
        passes: list[Pass] = []
        if is_split:
            passes.append(self.split_forward)
        passes.append(resort)
        if is_fused:
            passes.append(self.channels_last)
        passes.append(self.differentiate)
        if self._spec.given:
            passes.append(self.take_given)
        passes += _SIMPLIFYING
        if is_fused:
            passes.append(self.losses_from_logits)
        if is_split:
            passes.append(self.convolve_in_slabs)
        passes += [self.read_the_side_that_is_kept, self.recompute_marked, self.compact]
        if is_split:
            passes.append(self.order_pieces)
        if self._spec.banks:
            passes.append(self.factor_banks)
        passes += [order_collectives, self.add_into_totals]
        if is_split:
            passes += [everywhere(sum_loops_in_place), everywhere(accumulate_in_place)]
        if self._spec.streams:
            passes.append(self.stream)
        if self._strategy.split.in_chunks:
            passes.append(everywhere(sum_keys_in_place))
        if self._strategy.split.off_device:
            passes.append(self.store_activations)
        passes += [overlap_sums, everywhere(overlap_exchanges)]
        if is_split or is_fused or self._spec.trace.spread:
            passes += map(everywhere, self._backend.piece_passes)
        if is_fused:
            passes += map(everywhere, (products.add_thin_products, *self._backend.tuned_passes))
        passes += map(everywhere, (skip_dead_queries, skip_dead_rows))
        if is_fused:
            passes += map(everywhere, (self.norms_from_statistics, self.fuse_regions))
        return [*passes, self.hand_over]

    def split_forward(self, forward: Program) -> Program:
        forward, self.pieces = split.split_forward(forward, self._strategy.split, self._spec.wrt)
        return forward

    def channels_last(self, forward: Program) -> Program:
        return fuse.channels_last(forward, self._spec.wrt, self._backend.dialect)

    def differentiate(self, forward: Program) -> Program:
        """Append the publication of the forward's results and the backward. Gives gradients."""
        spec, builder, wrt = self._spec, Builder(forward.ops), self._spec.wrt
        count = len(forward.outputs) - len(spec.targets)
        handed, targets = forward.outputs[:count], forward.outputs[count:]
        types = tuple(target.type.packed() for target in targets)
        seeds = tuple(map(Value, types)) if spec.is_seeded else ()
        tangents = builder.call(primitives.host, Publish(), handed, () if seeds else types) or seeds
        dtypes = {
            receiver.value: receiver.grad_dtype
            for receiver in spec.receivers
            if receiver.grad_dtype
        }
        gradients = backpropagate(builder, zip(targets, tangents), wrt, grad_dtypes=dtypes)
        self.reached = [i for i, value in enumerate(wrt) if value in gradients]
        results = tuple(gradients[wrt[i]] for i in self.reached)
        return Program((*forward.inputs, *seeds), builder.ops, results)

    def take_given(self, program: Program) -> Program:
        """Read inputs in place of the given values, whose ops then serve no further purpose."""
        inputs = {value: Value(value.type) for value in self._spec.given}
        program = program.with_ops([op.reading(inputs) for op in program.ops], inputs)
        return replace(program, inputs=(*program.inputs, *inputs.values()))

    def losses_from_logits(self, program: Program) -> Program:
        return losses.losses_from_logits(program, *self._for_fusing)

    def convolve_in_slabs(self, program: Program) -> Program:
        if limit := self._strategy.split.tile_bytes:
            program, pieces = in_slabs(program, limit)
            self.pieces += pieces
        return program

    def read_the_side_that_is_kept(self, program: Program) -> Program:
        return saved_tensors.read_the_side_that_is_kept(program, _forward_values(program))

    def recompute_marked(self, program: Program) -> Program:
        return marked.recompute_marked(program, _forward_values(program))

    def compact(self, program: Program) -> Program:
        sites = saved_tensors.compactable(program, _forward_values(program))
        self.can_compact = bool(sites)
        return saved_tensors.compact(program, sites) if self._strategy.compact else program

    def order_pieces(self, program: Program) -> Program:
        """Bring each piece's backward to its forward: unrolled pieces, and then loops."""
        forward = _forward_values(program)
        return close_loops(order.interleave(program, publication(program) + 1), forward)

    def factor_banks(self, program: Program) -> Program:
        return self._spec.with_factors(program, self.reached)

    def add_into_totals(self, program: Program) -> Program:
        program, totals = self._spec.with_totals(program, self.reached, self._strategy.split)
        self.added, self._streamed = list(totals), self._spec.streamed(totals)
        return program

    def stream(self, program: Program) -> Program:
        return streamed(program, self._streamed)

    def store_activations(self, program: Program) -> Program:
        return store_activations(program, self._spec.spills, self._strategy.split.tile_bytes or 0)

    def norms_from_statistics(self, program: Program) -> Program:
        return norms.norms_from_statistics(program, *self._for_fusing)

    def fuse_regions(self, program: Program) -> Program:
        return fuse.fuse(program, *self._for_fusing)

    def hand_over(self, program: Program) -> Program:
        delivered = sorted({*self.reached} - {*self.added})
        program, self.kept, self.totals = self._spec.hand_over(program, delivered)
        self.added += self.totals
        return program


def _forward_values(program: Program) -> set[Value]:
    return {value for op in program.ops[: publication(program)] for value in op.defined}
