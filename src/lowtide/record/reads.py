"""Computes values that Python asks for in the middle of a recording."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import Builder, Op, Program, Value
from lowtide.ir.operators import Work
from lowtide.ir.placement import result_device
from lowtide.record.inputs import Inputs
from lowtide.record.on_host import on_host
from lowtide.record.origins import refusal
from lowtide.record.sending import Listeners, Outbox, Sending
from lowtide.target import allocated

_CHEAP_TO_REDO = 16
"""A read of at most this many ops caches nothing for later reads."""
_SHARE_OF_THE_ROOM, _SHARE_OF_THE_WORK = 1 / 4, 1 / 32
"""How much reads may keep: of the budget, or with none, of all the bytes that a read makes."""
_PRODUCTS = (Work.MATMUL, Work.BLOCKED_MATMUL, Work.CONVOLUTION)


class Evaluator(Protocol):
    """Compiles and runs a forward-only program within the budget."""

    sending: Sending

    @property
    def peers(self) -> Listeners: ...

    def __call__(self, program: Program, held: int, spare: int | None) -> list[Tensor] | None:
        """Run `program` on its `state` while `held` bytes of the budget are taken.

        If `spare` is given, return None unless that many bytes stay free. The caller can retry.
        """

    def room(self, device: torch.device) -> int | None:
        """The budget, or None if the peak is to be as low as it can."""


class Reads:
    """Computes a value during recording, by running only the ops that it depends on.

    The step runs those ops again later, but for `products` that there is room to keep. Draws and
    writes still take effect once: both are values. A collective that a read needs is sent now.
    """

    def __init__(
        self,
        builder: Builder,
        inputs: Inputs,
        evaluate: Evaluator,
        in_use: Callable[[], list[Value]],
        scratch: int,
    ) -> None:
        """`scratch` is the bytes that the recording may need at any time, beyond cached values."""
        self._builder = builder
        self._inputs = inputs
        self.evaluate = evaluate
        self._in_use, self._scratch = in_use, scratch
        self._position: dict[Value, int] = {}
        self._indexed = 0
        self._kept: dict[Value, Tensor] = {}
        self.outbox = Outbox(evaluate.sending, evaluate.peers)
        self.peak_bytes = 0
        """The recording's peak memory, excluding the programs that it ran."""

    def fetch(self, wanted: Sequence[Value], spare: int = 0) -> list[Tensor]:
        """Compute `wanted`, caching intermediates only if `spare` bytes of workspace stay free."""
        sources = self._inputs.sources
        self._send_for(wanted)
        self.note_work((), 0)
        is_here = (v in sources and not hasattr(sources[v], "is_remote") for v in wanted)
        if all(is_here) and not (self._kept and spare):
            with _torch.plain_dispatch():
                return [sources[value].detach() for value in wanted]
        self._index()
        ops = self._cone(wanted, self._kept.keys())
        keep = self._worth_keeping(ops) if len(ops) > _CHEAP_TO_REDO else list(self._kept)
        new = [value for value in keep if value not in self._kept]
        tensors = self._run(self._cone([*wanted, *new], self._kept.keys()), wanted, new, spare)
        if tensors is None:
            keep = [value for value in keep if value in self._kept]
            tensors, new = self._run(ops, wanted, [], spare), []
        if tensors is None:
            self._kept, keep = {}, []
            tensors = self._run(self._cone(wanted, ()), wanted, [], spare)
        assert tensors is not None
        self._kept.update(zip(new, tensors[len(wanted) :]))
        self._kept = {value: self._kept[value] for value in keep}
        return tensors[: len(wanted)]

    def fetch_anywhere(self, wanted: Value, spare: int = 0) -> Tensor:
        """The contents of `wanted` on the host if that spares a wait, and else on its device."""
        self._send_for([wanted])
        self._index()
        if not self._kept and (moved := on_host(self._cone([wanted], ()), wanted)):
            return (self._run(moved[0], moved[1:], [], spare) or [])[0]
        return self.fetch([wanted], spare)[0]

    def send_all(self) -> None:
        self.outbox.send_all(self)

    def _send_for(self, wanted: Sequence[Value]) -> None:
        if self.outbox.unsent:
            self._index()
            self.outbox.send_among(self._cone(wanted, self._kept.keys()), self)

    def settle(self, value: Value, result: Tensor) -> None:
        """Make an input of a value whose op must not run again."""
        self._inputs.lend(value, result)
        self._inputs.note_born(result)
        self._index()
        del self._position[value]

    def note_work(self, fetched: Iterable[Tensor], nbytes: int) -> None:
        """Update the peak for `nbytes` allocated while the `fetched` tensors were alive."""
        held = self._inputs.born_bytes + self._own_bytes([*self._kept.values(), *fetched])
        self.peak_bytes = max(self.peak_bytes, held + nbytes)

    def forget(self, first_op: int) -> None:
        """Drop the cached values, and the index of the ops from `first_op` on."""
        self.note_work((), 0)
        self._kept = {}
        if self._indexed > first_op:
            self._position = {v: at for v, at in self._position.items() if at < first_op}
            self._indexed = first_op

    def _index(self) -> None:
        ops = self._builder.ops
        for at in range(self._indexed, len(ops)):
            self._position.update(dict.fromkeys(ops[at].defined, at))
        self._indexed = len(ops)

    def _cone(self, values: Iterable[Value], known: Iterable[Value]) -> list[Op]:
        seen, pending, positions = set(known), list(values), set()
        while pending:
            value = pending.pop()
            if value not in seen and value in self._position:
                seen.add(value)
                positions.add(self._position[value])
                pending += self._builder.ops[self._position[value]].data_operands
        return [self._builder.ops[at] for at in sorted(positions)]

    def _worth_keeping(self, ops: list[Op]) -> list[Value]:
        """The values that later reads may need. Caching them keeps reads linear in model depth.

        Where some are too large, as logits are, the small ones that follow from them are computed
        in the same pieces.
        """
        at_hand = dict.fromkeys([*self._kept, *(value for op in ops for value in op.defined)])
        in_use = self._in_use()
        needed = {v for op in self._cone(in_use, at_hand) for v in op.data_operands}.union(in_use)
        wanted = [value for value in at_hand if value in needed]
        made = [value.type for op in ops if not op.operator.view_of for value in op.defined]
        room = self.evaluate.room(result_device(made))
        most = (
            _SHARE_OF_THE_ROOM * room if room else _SHARE_OF_THE_WORK * sum(t.nbytes for t in made)
        )
        if room and sum(kind.nbytes for kind in made) + self._kept_bytes() <= most:
            return [value for value in at_hand if value in needed or self._is_product(value)]
        if len(kept := self._smallest(wanted, most)) == len(wanted):
            return kept
        later = self._smallest(
            [v for v in in_use if v in self._position and v not in at_hand], most
        )
        more = self._cone(later, at_hand)
        known = {*at_hand, *self._inputs.sources, *(value for op in more for value in op.defined)}
        is_ready = all(known.issuperset(op.data_operands) and not op.operator.effect for op in more)
        return (
            self._smallest([*wanted, *later], most)
            if is_ready and len(more) <= 2 * len(ops)
            else kept
        )

    def _is_product(self, value: Value) -> bool:
        """Whether `value` is a main result of a product, a convolution or attention."""
        op = self._builder.ops[self._position[value]]
        is_slow = op.operator.work in _PRODUCTS or "scaled_dot_product" in op.operator.name
        return is_slow and value in op.defined[:2]

    def products(self) -> dict[Value, Tensor]:
        """What is kept that the step need not compute again."""
        return {value: tensor for value, tensor in self._kept.items() if self._is_product(value)}

    def _smallest(self, values: Iterable[Value], most: float) -> list[Value]:
        """Those of `values` with the smallest storages that take `most` bytes in all."""
        roots = {value: self._root(value) for value in values}
        own = sorted({*roots.values()} & self._position.keys(), key=self._bytes_and_place)
        sums = accumulate(root.type.nbytes for root in own)
        too_large = {root for root, total in zip(own, sums) if total > most}
        return [value for value, root in roots.items() if root not in too_large]

    def _bytes_and_place(self, value: Value) -> tuple[int, int]:
        return value.type.nbytes, -self._position[value]

    def _root(self, value: Value) -> Value:
        while value in self._position:
            op = self._builder.ops[self._position[value]]
            if not op.operator.view_of:
                break
            value = op.args[op.operator.view_of]
        return value

    def _run(
        self, ops: list[Op], wanted: Sequence[Value], extra: list[Value], spare: int
    ) -> list[Tensor] | None:
        defined = {value for op in ops for value in op.defined}
        read = [*(value for op in ops for value in op.data_operands), *wanted]
        state = {
            v: self._kept.get(v, self._inputs.sources.get(v)) for v in read if v not in defined
        }
        if any(tensor is None for tensor in state.values()) or any(
            op.operator.effect for op in ops
        ):
            raise refusal("a read of a gradient's value in the backward of an autograd.Function")
        shapes = {v: None for op in ops for v in op.operands if v not in defined}
        state, kept = shapes | state, self._kept_bytes()
        program = Program(tuple(state), ops, (*wanted, *extra), state=state)
        with _torch.plain_dispatch():
            held = self._inputs.born_bytes + kept
            return self.evaluate(program, held, spare + self._scratch if extra or kept else None)

    def _kept_bytes(self) -> int:
        return self._own_bytes(list(self._kept.values()))

    def _own_bytes(self, tensors: Sequence[Tensor]) -> int:
        """The bytes of the storages of `tensors`, excluding those of inputs."""
        with _torch.plain_dispatch():
            sizes = {
                _torch.storage_id(t): allocated(t.untyped_storage().nbytes(), t.device)
                for t in tensors
            }
        return sum(size for key, size in sizes.items() if not self._inputs.has_storage(key))
