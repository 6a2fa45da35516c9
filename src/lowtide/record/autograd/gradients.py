"""Mirrors autograd's graph in the IR, so that gradients flow as they do in eager.

Autograd still builds its graph over the placeholders, and that graph is authoritative. Each edge
has a carrier: the IR value that receives its gradient, usually the tensor's own contents. Where the
two differ (`no_grad`, `detach`, `.data`, a custom `Function`, an unpacked saved tensor), a `graft`
or `detach` op records the difference.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lowtide import _torch
from lowtide.ir import Op, TensorType, Value, primitives
from lowtide.record.origins import refusal
from lowtide.record.tensors.placeholder import Placeholder, start_of
from lowtide.record.tensors.windows import cut
from lowtide.record.tracer import Tracer


class Gradients:
    """Maps each edge of autograd's graph to its carrier during a recording."""

    def __init__(self, tracer: Tracer, new_input: Callable[[Tensor], Value]) -> None:
        self.receivers: dict[Value, Tensor] = {}
        """The real tensors that require a gradient, keyed by carrier."""
        self.opaque: list[tuple[Any, Op]] = []
        """Autograd nodes that no recorded op made, and their unfinished `custom` ops."""
        self.finished: dict[Op, list[Op]] = {}
        """What takes the place of those whose backwards have been recorded."""
        self._tracer = tracer
        self._new_input = new_input
        self._carriers: dict[tuple[Any, int], Value] = {}
        self._awaiting: list[tuple[Tensor, Value, int]] = []
        self._first_node = _torch.next_sequence_number()

    def forget_graph(self) -> None:
        self.opaque, self._carriers, self._awaiting = [], {}, []

    def expect_node(self, tensor: Tensor, value: Value, sources: int) -> None:
        """Note that autograd is about to give `tensor` the node of the op that made `value`.

        `sources` is the number of that op's operands that require a gradient.
        """
        self._awaiting.append((tensor, value, sources))

    def settle(self) -> None:
        """Link the nodes that autograd attached since the last op to their carriers."""
        awaiting, self._awaiting = self._awaiting, []
        for tensor, value, sources in awaiting:
            node = tensor.grad_fn
            is_builtin = not isinstance(node, _torch.PythonNode)
            # With more edges, the op was rewritten below autograd, as one on a conjugate is.
            if node and is_builtin and _count_edges(node) <= sources:
                self.link(tensor, value)
            else:
                value.stop_gradient = True

    def link(self, tensor: Tensor, carrier: Value) -> None:
        self._carriers[tensor.grad_fn, tensor.output_nr] = carrier
        carrier.stop_gradient, carrier.differentiable = False, True

    def receive(self, tensor: Tensor, value: Value) -> None:
        """Register `value` as the input for a real tensor that requires a gradient."""
        node = tensor.grad_fn
        if isinstance(node, _torch.PythonNode) and (
            self._first_node <= _torch.sequence_number(node) < _torch.next_sequence_number()
        ):
            raise refusal(
                f"{node.name()}, which returned a tensor from outside the step", "Return a clone."
            )
        value.stop_gradient, value.differentiable = False, True
        self.receivers[value] = tensor
        if tensor.grad_fn is None:
            self._tracer.binding(tensor).carrier = (-1, value)
        else:
            self.link(tensor, value)

    def operand(self, tensor: Tensor, data: Value) -> Value:
        """A value with the contents `data` and the gradient flow of `tensor`."""
        if not tensor.requires_grad:
            return self._stopped(data) if data.differentiable else data
        carrier = self.carrier(tensor)
        if carrier is data:
            return data
        return self._tracer.builder.call(primitives.graft, data, carrier)

    def carrier(self, tensor: Tensor) -> Value:
        binding = self._tracer.binding(tensor)
        version = binding.storage.version
        if binding.born != version:
            base = _torch.view_base(tensor)
            if base is not None and base.requires_grad:
                # Reading `grad_fn` of a stale view would dispatch ops from within an op.
                if not binding.carrier or binding.carrier[0] != version:
                    binding.carrier = (version, self._view_carrier(tensor, base))
                return binding.carrier[1]
        node = tensor.grad_fn
        if node is None:
            return self._leaf(tensor)
        return self._carriers.get((node, tensor.output_nr)) or self._splice(node, tensor.output_nr)

    def _view_carrier(self, view: Tensor, base: Tensor) -> Value:
        builder, whole = self._tracer.builder, self.operand(base, self._tracer.data(base))
        part = cut(builder, whole, TensorType.of(view), start_of(view) - start_of(base))
        return builder.call("aten.alias", part)

    def _leaf(self, tensor: Tensor) -> Value:
        binding = self._tracer.binding(tensor)
        if binding.carrier:
            return binding.carrier[1]
        if not isinstance(tensor, Placeholder):  # Unfrozen after its first use.
            value = self._new_input(tensor)
            self.receive(tensor, value)
            return value
        node = _torch.accumulator(tensor)
        if node is not None and node.variable is not tensor:  # A saved leaf, unpacked.
            return self._leaf(node.variable)
        stopped = self._stopped(self._tracer.data(tensor))
        binding.carrier = (-1, self._passing(self._tracer.builder.call("aten.alias", stopped)))
        return binding.carrier[1]

    def op_of(self, node: Any) -> Op:
        """The unfinished op of an opaque node, which is made now if no result has been used."""
        if (node, 0) not in self._carriers:
            self._splice(node, 0)
        return next(op for own, op in self.opaque if own is node)

    def _splice(self, last: Any, result: int) -> Value:
        """Give `last`, and each unknown node before it, a `custom` op."""
        pending = [last]
        while pending:
            node = pending[-1]
            if _torch.sequence_number(node) < self._first_node:
                raise refusal(
                    f"the gradient of a tensor from outside the step ({node.name()}) that only "
                    "an autograd.Function sees",
                    "Pass that tensor as an argument.",
                )
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            unknown = [edge[0] for edge in edges if not self._known(edge)]
            if unknown:
                pending.append(unknown[0])
                continue
            pending.pop()
            inputs = tuple(self._known(edge) if edge[0] else None for edge in node.next_functions)
            types = [TensorType.contiguous(*parts) for parts in _torch.node_result_types(node)]
            carriers = tuple(self._passing(Value(type)) for type in types)
            op = self._tracer.builder.define(primitives.custom, {"inputs": inputs}, (carriers,))
            self.opaque.append((node, op))
            self._carriers.update({(node, i): carrier for i, carrier in enumerate(carriers)})
        return self._carriers[last, result]

    def _known(self, edge: tuple[Any, int]) -> Value | None:
        if hasattr(edge[0], "variable") and not isinstance(edge[0], _torch.PythonNode):
            return self._leaf(edge[0].variable)
        return self._carriers.get(edge)

    def _stopped(self, value: Value) -> Value:
        stopped = self._tracer.builder.call("aten.detach", value)
        stopped.stop_gradient = True
        return stopped

    @staticmethod
    def _passing(value: Value) -> Value:
        value.differentiable = True
        return value


def _count_edges(node: Any) -> int:
    return sum([source is not None for source, _ in node.next_functions])
