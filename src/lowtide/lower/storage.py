"""A program as the planner sees it: storages, and the ops that fill them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.cost import Cost
from lowtide.cost.estimate import likely
from lowtide.ir import Op, Program, Value, collectives, kernels, substitute, values_in
from lowtide.ir.in_place import overwritable_slots
from lowtide.ir.placement import device_of
from lowtide.ir.requests import Reduce, Request
from lowtide.ir.spread.ops import peers_of
from lowtide.ir.ssa import NEVER_AGAIN
from lowtide.lower.loops import begin_loop, end_loop, laid_out
from lowtide.lower.traffic import Offloading
from lowtide.offload import factors
from lowtide.offload.activations.storing import reserved_bytes
from lowtide.planner import Graph, Node
from lowtide.target import Rates, allocated


class StepGraph(Graph):
    """The planner's graph, with the program's values and in-place choices attached."""

    buffers: list[Value | None]
    """What each buffer holds. None is a token that keeps host requests in order."""
    overwritten: dict[Op, str]
    """The slot in which each op may work in place."""


class StorageGraph:
    """Builds the planner's graph from a program, with one buffer for each storage.

    Views are not nodes: they are free, and are remade wherever they are read. Inputs and tensors on
    devices other than `device` are not counted. Values in `kept` outlive the program, like outputs.
    """

    def __init__(
        self,
        program: Program,
        device: torch.device,
        kept: Collection[Value] = (),
        offloading: Offloading | None = None,
    ) -> None:
        self.program = program = laid_out(program)
        self.reserved = reserved_bytes(program.ops)
        self.device, self.offloading = device, (offloading or Offloading()).without(self.reserved)
        self.roots = program.storage_roots()
        self.views = {v: op for op in program.ops if op.operator.view_of for v in op.defined}
        self._inputs = set(values_in(program.inputs))
        results = (*kept, *values_in(program.outputs), *program.writes.values())
        self.kept = {self.roots[value] for value in results} - self._inputs
        self.nodes = [op for op in _read_for_data(program, results) if not op.operator.view_of]
        self.stale_after: Mapping[Op, Sequence[Value]] = {}
        """Requests during which the host changes inputs, and those inputs."""

    def resident_operands(self, op: Op, tensors: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
        """The floating-point operands of `op` that are inputs, or views of them."""
        found = {}
        for value in op.data_operands:
            is_read = value not in op.totals and self.roots[value] not in self.offloading.inputs
            if is_read and value.type.is_inexact and tensors.get(self.roots[value]) is not None:
                made = {self.roots[value]: tensors[self.roots[value]]}
                for view in self.view_chain(value, made):
                    args = {slot: substitute(arg, made) for slot, arg in view.args.items()}
                    with _torch.below_autograd():
                        results = kernels.apply(view.operator, args)
                    made.update(zip(view.defined, _torch.tree_leaves(results)))
                found[value] = made[value]
        return found

    def planned_bytes(self, op: Op) -> int:
        """What the operands and results of `op` take of the program's own memory."""
        roots = {self.roots[value] for value in (*op.data_operands, *op.defined)}
        own = (root for root in roots if root not in self._inputs or root in self.offloading.inputs)
        return sum(root.type.nbytes for root in own)

    def view_chain(self, value: Value, at_hand: Collection[Value]) -> list[Op]:
        """The views that lead to `value` from something `at_hand`."""
        chain = []
        while value not in at_hand:
            chain.append(op := self.views[value])
            value = op.args[op.operator.view_of or ""]
        return chain[::-1]

    def estimated(self, rates: Rates) -> StepGraph:
        """The graph with `likely` costs: for comparing programs, never for a plan that runs."""
        return self.graph([likely(op, rates) for op in self.nodes], is_estimate=True)

    @cached_property
    def workspace_pieces(self) -> list[int]:
        return [*map(self.offloading.workspace_pieces, self.nodes)]

    @property
    def rounds(self) -> list[int]:
        """How often each node runs, for one run of the loops around it."""
        return self._reads[2]

    @cached_property
    def exchanges(self) -> bool:
        """Whether the program is one rank's part of a spread step."""
        return any(map(peers_of, self.nodes))

    @cached_property
    def _reads(self) -> tuple[list[list[Value]], list[int], list[int]]:
        """For each node: the storages that it needs, its `Node.span`, and how often it runs.

        A loop's end reads all that its body takes from outside, as each round needs that again.
        """
        reads = [[self.roots[value] for value in op.data_operands] for op in self.nodes]
        spans, rounds, begins, counts = [0] * len(reads), [], list[int](), [1]
        for at, op in enumerate(self.nodes):
            if op.operator is end_loop:
                first, _ = begins.pop(), counts.pop()
                spans[first] = at - first
                own = {value for inner in self.nodes[first:at] for value in inner.defined}
                outer = (root for roots in reads[first:at] for root in roots if root not in own)
                reads[at] += dict.fromkeys(outer)
            rounds.append(counts[-1])
            if op.operator is begin_loop:
                begins.append(at)
                counts.append(counts[-1] * op.args["count"])
        return reads, spans, rounds

    def graph(self, costs: Sequence[Cost], is_estimate: bool = False) -> StepGraph:
        reads, spans, rounds = self._reads
        readers = defaultdict(list)
        for index, roots in enumerate(reads):
            for root in roots:
                readers[root].append(index)

        contents: list[Value | None] = []
        overwritten: dict[Op, str] = {}
        number: dict[Value, int] = {}
        writable: dict[Value, int] = {}
        nodes, token = [], None
        for index, (op, cost, roots) in enumerate(zip(self.nodes, costs, reads)):
            sizes, workspace = self.bytes_of(op, cost)
            buffers = [number[root] for root in roots if root in number]
            once = op.scope.region == NEVER_AGAIN or bool(op.operator.accumulates)
            seconds, place = cost.seconds * rounds[index], op.scope.slice
            node = Node(seconds, sizes, buffers, workspace, once, slice=place, span=spans[index])
            number.update((value, len(contents) + i) for i, value in enumerate(op.defined))
            contents += op.defined
            if op.operator.effect:
                after = [i for value in self.stale_after.get(op, ()) for i in readers[value]]
                node = self._effect_node(op, node, token)._replace(after=after)
                if len(node.sizes) > len(sizes):
                    token = len(contents)
                    contents.append(None)
            else:
                slots = [slot for slot in overwritable_slots(op) if self._owns(op, slot, writable)]
                if slots:
                    targets = {slot: readers[self.roots[op.args[slot]]] for slot in slots}
                    slot = overwritten[op] = min(
                        slots, key=lambda s: (targets[s][-1], len(targets[s]))
                    )
                    if targets[slot][-1] == index:
                        seconds = cost.seconds_in_place * rounds[index]
                    node = node._replace(cost=seconds, overwrites=number[self.roots[op.args[slot]]])
                writable.update(zip(op.defined, cost.result_bytes))
            nodes.append(node)
        graph = StepGraph(nodes, [number[root] for root in self.kept])
        graph.buffers, graph.overwritten = contents, overwritten
        if self.offloading.moves:
            moving = self.offloading.traffic(self.nodes, self.roots, contents, rounds, is_estimate)
            graph.traffic, graph.workspace = moving, graph.workspace + moving.used_bytes()
        return graph

    def bytes_of(self, op: Op, cost: Cost) -> tuple[list[int], int]:
        """What counts of each of the op's results, and its workspace."""
        is_here = [value.type.device == self.device for value in op.defined]
        sizes = [size * here for size, here in zip(cost.result_bytes, is_here)]
        if collectives.is_collective(op):
            return sizes, collectives.workspace(op) * any(is_here)
        if op.operator.effect:
            handed = (max(v.type.nbytes, v.type.packed().nbytes) for v in op.operands)
            request = op.request or Request()
            work = request.host_bytes(sum(allocated(size, self.device) for size in handed))
            if isinstance(request, Reduce) and request.is_factored:
                work += factors.workspace(op.operands)
            return sizes, work + sum(sizes) if request.copies_results else work
        return sizes, cost.workspace if cost.workspace and device_of(op) == self.device else 0

    def _effect_node(self, op: Op, node: Node, token: int | None) -> Node:
        """An effect's node reads the last blocking effect's token, and makes one if it blocks."""
        request = op.request or Request()
        reads = [*node.reads] if token is None else [*node.reads, token]
        sizes = [*node.sizes, 0] if request.blocks else [*node.sizes]
        return Node(node.cost, sizes, reads, node.workspace, once=True)

    def _owns(self, op: Op, slot: str, writable: Mapping[Value, int]) -> bool:
        """Whether `op` may overwrite the operand: a whole temporary that no other operand views."""
        value = op.args[slot]
        root = self.roots[value]
        if root in self.kept or writable.get(root) != allocated(
            value.type.nbytes, value.type.device
        ):
            return False
        sharing = [other for other in op.data_operands if self.roots[other] is root]
        return set(sharing) == {value} and (len(sharing) == 1 or not op.operator.writes)


def _read_for_data(program: Program, results: Collection[Value]) -> list[Op]:
    """The ops that the results and effects need. Reading only a value's shape does not count."""
    needed, ops = set(results), []
    for op in reversed(program.ops):
        if op.operator.effect or not needed.isdisjoint(op.defined):
            needed.update(op.data_operands)
            ops.append(op)
    return ops[::-1]
