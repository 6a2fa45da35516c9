"""What a family keeps of one step that was compiled in full."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from lowtide.autodiff.templates import Instance
from lowtide.compiler.build import Variant
from lowtide.compiler.families.numbers import is_alike
from lowtide.fuse.kernels import Kernel
from lowtide.ir import Op, operator, primitives
from lowtide.ir.operators import Work
from lowtide.ir.outline import Outline, all_ops, given, wiring
from lowtide.ir.requests import Deliver
from lowtide.split.recipe import Piece, storage_bytes
from lowtide.support.caching import HashedKey

_PASS_SIZES_ON = frozenset(
    operator(f"aten.{name}")
    for name in (
        *("view", "_unsafe_view", "t", "transpose.int", "permute", "unsqueeze", "expand"),
        *("slice.Tensor", "alias", "detach", "clone", "_to_copy", "sum", "sum.dim_IntList"),
        *("index.Tensor", "index_add", "index_select", "gather", "embedding"),
        *("native_layer_norm", "_softmax", "_log_softmax", "nll_loss_forward"),
    )
)


def is_uniform(op: Op) -> bool:
    """Whether the op's derivative does no more with sizes than to copy or multiply them."""
    found = op.operator
    is_product = found.work in (Work.MATMUL, Work.BLOCKED_MATMUL)
    return found.pointwise or is_product or found in _PASS_SIZES_ON


class Derivation(NamedTuple):
    """Where a sample's list of ops holds one use of a gradient rule."""

    instance: Instance
    first: int
    """The op that was differentiated. Then come the `given` tangents, and the template's ops."""
    end: int


class Region(NamedTuple):
    """Where a sample's list of ops holds the region of one fused kernel, after its inputs."""

    kernel: Kernel
    caller: int
    """The first op that calls it."""
    first: int
    end: int


class Sample(NamedTuple):
    """A forward, and the ops that compiling made of it: the program's, the rules', the kernels'."""

    forward: Outline
    compiled: Outline
    wiring: Hashable
    derivations: list[Derivation]
    regions: list[Region]
    pieces: list[Piece]

    @staticmethod
    def of(forward: Outline, variant: Variant) -> Sample:
        program = variant.storage.program
        ops, derivations = [_anonymous(op) for op in all_ops(program)], []
        regions: dict[Kernel, Region] = {}
        for at, op in enumerate(list(ops)):
            if isinstance(kernel := op.operator.kernel, Kernel):
                if kernel not in regions:
                    ops += (own := all_ops(kernel.region))
                    regions[kernel] = Region(kernel, at, len(ops) - len(own), len(ops))
                args = {"operands": tuple(op.operands), "region": f"at {regions[kernel].caller}"}
                ops[at] = op.replace(primitives.fused, args)
        for each in variant.instances:
            if not is_uniform(each.op) or (each.op.operator.pointwise and _scalars(each.op)):
                first = len(ops)
                ops += [each.op, *given(filter(None, each.tangents)), *each.template.ops]
                derivations.append(Derivation(each, first, len(ops)))
        names = tuple([(op.args.get("loop"), op.request) for op in program.ops])
        rules = tuple([(end - first, *each.wanted) for each, first, end in derivations])
        kernels = [(wiring(each.region), each.overwritten, *each.aligned) for each in regions]
        plain = program.with_ops(ops[len(program.inputs) :][: len(program.ops)])
        key = HashedKey((wiring(plain), names, rules, len(variant.pieces), *kernels))
        return Sample(
            forward, Outline.of(ops), key, derivations, [*regions.values()], variant.pieces
        )

    def is_alike(self, other: Sample) -> bool:
        pairs = ((self.forward, other.forward), (self.compiled, other.compiled))
        return self.wiring == other.wiring and all(is_alike(*pair) for pair in pairs)


def activation_bytes(forward: Outline) -> int:
    return max(int(forward.total(storage_bytes)), 1)


def _scalars(op: Op) -> bool:
    return any(type(arg) in (int, float, complex) for arg in op.args.values())


def _anonymous(op: Op) -> Op:
    """`op` without the number of its loop or receiver, which would keep it from its class."""
    if "loop" in op.args:
        return op.replace(op.operator, {**op.args, "loop": 0})
    if isinstance(op.request, Deliver):
        return op.replace(op.operator, {**op.args, "request": replace(op.request, receiver=0)})
    return op
