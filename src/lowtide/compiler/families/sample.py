"""What a family keeps of one step that was compiled in full."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from lowtide.compiler.build import Variant
from lowtide.compiler.families.numbers import is_alike
from lowtide.fuse.kernels import Kernel
from lowtide.ir import Op, primitives
from lowtide.ir.assumptions import Assumption
from lowtide.ir.outline import Outline, all_ops, wiring
from lowtide.ir.provenance import without_origins
from lowtide.ir.requests import Deliver, DeliverAll
from lowtide.split.recipe import Piece, storage_bytes
from lowtide.support.caching import HashedKey


class Evidence(NamedTuple):
    """Where a sample's list of ops holds those of one assumption."""

    assumption: Assumption
    first: int
    end: int


class KernelSpan(NamedTuple):
    """Where a sample's list of ops holds the region of one fused kernel, after its inputs."""

    kernel: Kernel
    caller: int
    """The first op that calls it."""
    first: int
    end: int


class Sample(NamedTuple):
    """A forward, and the ops that came of it: the program's, kernels', assumptions'."""

    forward: Outline
    compiled: Outline
    wiring: Hashable
    evidence: list[Evidence]
    regions: list[KernelSpan]
    pieces: list[Piece]
    unexplained: str

    @staticmethod
    def of(forward: Outline, variant: Variant) -> Sample:
        program = variant.storage.program
        ops, evidence = [_anonymous(op) for op in all_ops(program)], []
        regions: dict[Kernel, KernelSpan] = {}
        for at, op in enumerate(list(ops)):
            if isinstance(kernel := op.operator.kernel, Kernel):
                if kernel not in regions:
                    ops += (own := all_ops(kernel.region))
                    regions[kernel] = KernelSpan(kernel, at, len(ops) - len(own), len(ops))
                args = {"operands": tuple(op.operands), "region": f"at {regions[kernel].caller}"}
                ops[at] = op.replace(primitives.fused, args)
        for assumption in variant.assumptions:
            ops += map(_anonymous, map(without_origins, assumption.ops))
            evidence.append(Evidence(assumption, len(ops) - len(assumption.ops), len(ops)))
        names = tuple([(op.args.get("loop"), op.request) for op in program.ops])
        rules = tuple(
            [(assumption.holds, len(assumption.ops)) for assumption in variant.assumptions]
        )
        kernels = [
            (wiring(region.region), region.overwritten, *region.aligned) for region in regions
        ]
        plain = program.with_ops(ops[len(program.inputs) :][: len(program.ops)])
        key = HashedKey((wiring(plain), names, rules, len(variant.pieces), *kernels))
        found = (evidence, [*regions.values()], variant.pieces, variant.unexplained)
        return Sample(forward, Outline.of(ops), key, *found)

    def is_alike(self, other: Sample) -> bool:
        pairs = ((self.forward, other.forward), (self.compiled, other.compiled))
        return self.wiring == other.wiring and all(is_alike(*pair) for pair in pairs)


def activation_bytes(forward: Outline) -> int:
    return max(int(forward.total(storage_bytes)), 1)


def _anonymous(op: Op) -> Op:
    """`op` without the number of its loop or receiver, which would keep it from its class."""
    if "loop" in op.args:
        return op.replace(op.operator, {**op.args, "loop": 0})
    if isinstance(op.request, Deliver):
        return op.replace(op.operator, {**op.args, "request": replace(op.request, receiver=0)})
    if isinstance(op.request, DeliverAll):
        return op.replace(op.operator, {**op.args, "request": replace(op.request, receivers=())})
    return op
