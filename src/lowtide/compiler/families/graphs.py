"""Gives the planner's graph the costs and sizes that its program has at another size."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lowtide.compiler.costs import Measured
from lowtide.compiler.families.monomials import NoFit
from lowtide.ir import Op, TensorType, Value, values_in
from lowtide.ir.in_place import overwritable_slots
from lowtide.lower import StepGraph, StorageGraph
from lowtide.lower.calling import gives_its_type
from lowtide.target import allocated


class GraphResizer:
    """Gathers a graph's arrays from the costs of its distinct ops."""

    def __init__(self, storage: StorageGraph, graph: StepGraph, class_of: dict[Op, int]) -> None:
        self._storage, self._graph = storage, graph
        models = {class_of[op]: op for op in storage.nodes}
        self._classes, self._models = list(models), list(models.values())
        place = {number: at for at, number in enumerate(models)}
        self._kinds = np.array([place[class_of[op]] for op in storage.nodes])
        """For each node, the position of its class among `_classes`."""
        self._in_place = np.array([op in graph.overwritten for op in storage.nodes], np.int64)
        self._loops = [(at, class_of[storage.nodes[at]]) for at in np.flatnonzero(graph.span)]
        self._result = np.arange(len(graph.size)) - graph.first_write[graph.producer]
        """For each buffer, its position among its node's results."""
        self._width = int(self._result.max(initial=0)) + 1
        self._loaded_bytes = graph.traffic.used_bytes() if graph.traffic else 0
        self._traits = [*map(_traits, self._models)]
        self._overwrites = {
            (self._kinds[graph.producer[buffer]], self._result[buffer], class_of[op], slot)
            for buffer, reader in zip(graph.read[graph.overwrites], graph.reader[graph.overwrites])
            if (slot := graph.overwritten.get(op := storage.nodes[reader]))
        }

    def at(
        self, ops: Sequence[Op], inputs: Sequence[Tensor], costs: Measured, room: float
    ) -> StepGraph:
        """The graph for these `ops`, one of each class. Measuring may read `inputs`."""
        storage, graph = self._storage, self._graph
        nodes = [ops[number] for number in self._classes]
        if [*map(_traits, nodes)] != self._traits:
            raise NoFit("a kernel would be called in another way")
        old = dict(zip(nodes, self._models))

        def resident(op: Op) -> dict[Value, Tensor]:
            given = dict(zip(values_in(storage.program.inputs), inputs))
            roots = (
                root for value in old[op].data_operands if (root := storage.roots[value]) in given
            )
            same = {root: given[root] for root in roots if TensorType.of(given[root]) == root.type}
            found, pairs = (
                storage.resident_operands(old[op], same),
                zip(op.operands, old[op].operands),
            )
            return {new: found[v] for new, v in pairs if v in found and new.type == v.type}

        found = costs.of_ops(nodes, storage.device, resident, room, quick=True)
        for kind, result, number, slot in self._overwrites:
            operand = ops[number].args[slot].type
            if found[kind].result_bytes[result] != allocated(operand.nbytes, operand.device):
                raise NoFit("an operand that is overwritten would not fill its memory")
        sizes, workspaces = np.zeros((len(nodes), self._width + 1), np.int64), []
        values = np.full(sizes.shape, None)
        for at, (op, cost) in enumerate(zip(nodes, found)):
            own, workspace = storage.bytes_of(op, cost)
            sizes[at, : len(own)], values[at, : len(own)] = own, op.defined
            workspaces.append(workspace)
        seconds = np.array([cost[:2] for cost in found])[self._kinds, self._in_place]
        rounds = np.ones(len(graph), np.int64)
        for first, number in self._loops:
            rounds[first + 1 : first + graph.span[first]] *= ops[number].args["count"]
        buffers = (self._kinds[graph.producer], self._result)
        workspace = np.array(workspaces, np.int64)[self._kinds] + self._loaded_bytes
        graph = graph.resized(seconds * rounds, workspace, sizes[buffers])
        graph.traffic = graph.traffic and graph.traffic._replace(rounds=rounds.tolist())
        graph.buffers = values[buffers].tolist()
        return graph


def _traits(op: Op) -> object:
    """What the graph and the generated code take from an op's sizes, other than numbers."""
    return overwritable_slots(op), gives_its_type(op)
