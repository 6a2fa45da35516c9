"""Computes values that Python asks for in the middle of a recording."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, compress
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import Builder, Op, Operator, Origin, Program, Value
from lowtide.ir.operators import RNG, Arguments, Work
from lowtide.ir.placement import result_device
from lowtide.ir.types import CPU
from lowtide.record.external.sending import Listeners, Outbox, Sending
from lowtide.record.origins import refusal
from lowtide.record.reading.needs import needed_bytes
from lowtide.record.reading.on_host import on_host
from lowtide.record.reading.pins import SHARE_OF_THE_ACTIVATIONS, Pinned, Related, made_bytes
from lowtide.record.reading.seen import HASHED_BYTES, digest, run_eagerly
from lowtide.record.tensors.inputs import Inputs
from lowtide.target import allocated

_CHEAP_TO_REDO = 16
"""A read of at most this many ops caches nothing for later reads."""
_SHARE_OF_THE_ROOM, _SHARE_FOR_PINS = 1 / 4, 1 / 64
"""How much of the budget reads may keep for later reads, and for the step in case it needs it."""
_SHARE_WITHOUT_A_BUDGET = SHARE_OF_THE_ACTIVATIONS / 2
"""Of the activations, for later reads. A read holds what the last one kept beside what it keeps."""
_PINS_WITHOUT_A_BUDGET = 256 << 10
_SHARE_FOR_INTERPRETING = 1 / 2
_BYTES_AN_ELEMENT = 24
"""What an op on integers may take, with copies of two operands."""
_SCATTERS = ("aten.index_add", "aten.index_put")
_PRODUCTS = (Work.MATMUL, Work.BLOCKED_MATMUL, Work.CONVOLUTION)


class Backwards:
    """What one step has learnt of the backwards of functions and operators."""

    def __init__(self) -> None:
        self.hosted: dict[object, str] = {}
        """Those that the step must run as Python, each with the reason."""
        self.last_read: str | None = None
        """The refusal of a backward's read of a value that exists only once the step runs."""
        self.first_met: dict[object, Callable[[], object]] = {}
        """For each, a weak reference to the recorder that first ran it."""


class Evaluator(Protocol):
    """Compiles and runs a forward-only program within the budget."""

    sending: Sending
    keeps_all_pins: bool
    """Whether reads keep all that the step may need of them, however large. See `pins`."""
    backwards: Backwards

    @property
    def run(self) -> Listeners: ...

    def __call__(self, program: Program, held: int, spare: int | None) -> list[Tensor] | None:
        """Run `program` on its `state` while `held` bytes of the budget are taken.

        If `spare` is given, return None unless that many bytes stay free. The caller can retry.
        """

    def room(self, device: torch.device) -> int | None:
        """The budget, or None if the peak is to be as low as it can."""

    def allows(self, peak: int) -> bool:
        """Whether a read with this peak may run."""

    def check_allows(self, peak: int, origin: Origin) -> None:
        """Raise a `BudgetError` if it may not."""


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
        self._indexed = self._made_bytes = 0
        self._kept, self._pinned = _Held(inputs), _Held(inputs)
        self._known = ChainMap(self._pinned, self._kept)
        self._unpinned: dict[Value, list[_Unpinned]] = {}
        """What reads have computed and could not keep, with those reads."""
        self._numbers: dict[Value, int] = {}
        self.outbox = Outbox(evaluate.sending, evaluate.run)
        self.peak_bytes = 0
        """The recording's peak memory, excluding the programs that it ran."""

    def number(self, value: Value) -> Any:
        """`show` for a single integer or flag. A loop over experts asks for each several times."""
        number: Any = self._numbers.get(value)
        if number is None:
            (real,) = self.show([value], anywhere=True)
            with _torch.plain_dispatch():
                number = real.item()
            if value not in self._inputs.sources:
                self._numbers[value] = number
        return number

    def show(self, wanted: Sequence[Value], spare: int = 0, anywhere: bool = False) -> list[Tensor]:
        """`fetch` for Python to see. One value may come from `anywhere`, if that spares a wait."""
        if anywhere and (number := self._numbers.get(wanted[0])) is not None:
            with _torch.plain_dispatch():
                return [wanted[0].type._replace(device=CPU).empty().fill_(number)]
        self._send_for(wanted)
        self._index()
        pins = self._new_pins(wanted)
        is_free = anywhere and not (pins or self._known)
        if is_free and (moved := on_host(self._cone(wanted, ()), wanted[0])):
            return self._run(moved[0], moved[1:], [], spare) or []
        if pins and not self._can_keep(pins):
            tensors = self.fetch(wanted, spare + HASHED_BYTES)
            self.note_work(tensors, HASHED_BYTES)
            read = _Unpinned(wanted, pins, _digests(tensors))
            for pin in pins:
                self._unpinned.setdefault(pin, []).append(read)
            return tensors
        tensors = self.fetch([*wanted, *pins], spare)
        self._pinned.add(zip(pins, tensors[len(wanted) :]))
        return tensors[: len(wanted)]

    def pinned(self) -> dict[Value, Pinned]:
        """What the step may have to take from reads."""
        return {**{pin: partial(self._pin_late, pin) for pin in self._unpinned}, **self._pinned}

    def _pin_late(self, pin: Value) -> Tensor | None:
        """Run the reads of `pin` again, and keep it. None if one now gives Python other bits."""
        self._kept.retain(())
        for read in self._unpinned.pop(pin, ()):
            values = [*read.wanted, *read.pins]
            tensors = self._run(self._cone(values, self._known), values, [], 0) or []
            if _digests(tensors[: len(read.wanted)]) != read.digests:
                return None
            self._pinned.add(zip(read.pins, tensors[len(read.wanted) :]))
        return self._pinned.get(pin)

    def _new_pins(self, wanted: Sequence[Value]) -> list[Value]:
        """The values that are related to this read, and may be used elsewhere."""
        related = Related(wanted, self._producer, self._pinned)
        if not related.rounded or all(op.operator.view_of for op in related.ops):
            return []
        first = min(self._position[op.defined[0]] for op in related.ops)
        others = (op for op in self._builder.ops[first:] if op not in related.ops)
        used = {*self._in_use(), *(value for op in others for value in op.operands)}
        return related.pins(used.__contains__)

    def _can_keep(self, pins: Sequence[Value]) -> bool:
        room = self.evaluate.room(result_device([value.type for value in pins]))
        most = max(
            SHARE_OF_THE_ACTIVATIONS * self._made_bytes,
            _SHARE_FOR_PINS * room if room else _PINS_WITHOUT_A_BUDGET,
        )
        fits = self._pinned.nbytes + sum(value.type.nbytes for value in pins) <= most
        return self.evaluate.keeps_all_pins or (fits and self._unpinned.keys().isdisjoint(pins))

    def _producer(self, value: Value) -> Op | None:
        return self._builder.ops[self._position[value]] if value in self._position else None

    def fetch(self, wanted: Sequence[Value], spare: int = 0) -> list[Tensor]:
        """Compute `wanted`, caching intermediates only if `spare` bytes of workspace stay free."""
        sources, kept, known = self._inputs.sources, self._kept, self._known
        self._send_for(wanted)
        self.note_work((), 0)
        is_here = (v in sources and not hasattr(sources[v], "is_remote") for v in wanted)
        if all(is_here) and not (kept and spare):
            with _torch.plain_dispatch():
                return [sources[value].detach() for value in wanted]
        self._index()
        ops = self._cone(wanted, known)
        if few := self._interpret(ops, wanted, spare):
            return few
        keep = self._worth_keeping(ops) if len(ops) > _CHEAP_TO_REDO else None
        new = [value for value in keep or () if value not in known]
        tensors = self._run(self._cone([*wanted, *new], known), wanted, new, spare)
        if tensors is None:
            tensors, new = self._run(ops, wanted, [], spare), []
        if tensors is None:
            kept.retain(())
            tensors = self._run(self._cone(wanted, known), wanted, [], spare)
        assert tensors is not None
        if keep is not None:
            kept.add(zip(new, tensors[len(wanted) :]))
            kept.retain(keep)
        return tensors[: len(wanted)]

    def _interpret(self, ops: list[Op], wanted: Sequence[Value], spare: int) -> list[Tensor] | None:
        """Run a few views and comparisons of integers that are at hand, without compiling them.

        A loop over experts makes several such reads in each round, with other numbers each time.
        """
        if len(ops) > _CHEAP_TO_REDO or not all(map(_is_plain_on_integers, ops)):
            return None
        given = {*wanted, *(value for op in ops for value in op.operands)}
        given.difference_update(value for op in ops for value in op.defined)
        real: dict[Value, Any] = {v: self._known.get(v, self._inputs.sources.get(v)) for v in given}
        if any(type(t) is not Tensor or hasattr(t, "is_remote") for t in real.values()):
            return None
        made = sum(op.defined[0].type.numel for op in ops if not op.operator.view_of)
        peak = self._held_bytes() + _BYTES_AN_ELEMENT * made
        if _BYTES_AN_ELEMENT * made + spare > self._scratch:
            room = self.evaluate.room(wanted[0].type.device)
            if not room or peak + spare > _SHARE_FOR_INTERPRETING * room:
                return None
        with _torch.plain_dispatch():
            for op in ops:
                (results,) = run_eagerly(op.operator, op.args, real)
                real.update(zip(op.defined, results if type(results) is tuple else [results]))
        self.peak_bytes = max(self.peak_bytes, peak)
        return [real[value] for value in wanted]

    def send_all(self) -> None:
        self.outbox.send_all(self)

    def _send_for(self, wanted: Sequence[Value]) -> None:
        if self.outbox.unsent:
            self._index()
            self.outbox.send_among(self._cone(wanted, self._known), self)

    def settle(self, value: Value, result: Tensor) -> None:
        """Make an input of a value whose op must not run again."""
        self._inputs.lend(value, result)
        self._inputs.note_constant(result)
        self._index()
        del self._position[value]

    def check_room(self, target: Operator, args: Arguments, real: Mapping[Value, Tensor]) -> None:
        """Refuse an op on `real` operands before it runs, if what it will take does not fit."""
        held = self._held_with(real.values())
        if needed := needed_bytes(target, args, real, lambda n: self.evaluate.allows(held + n)):
            self.evaluate.check_allows(held + needed, self._builder.origin)

    def note_work(self, fetched: Iterable[Tensor], nbytes: int) -> None:
        """Update the peak for `nbytes` allocated while the `fetched` tensors were alive."""
        self.peak_bytes = max(self.peak_bytes, self._held_with(fetched) + nbytes)

    def _held_with(self, fetched: Iterable[Tensor]) -> int:
        new = dict(_storages(fetched, self._inputs))
        is_new = (
            key not in self._kept.storages and key not in self._pinned.storages for key in new
        )
        return self._held_bytes() + sum(compress(new.values(), is_new))

    def forget(self, first_op: int) -> None:
        """Drop the cached values, and the index of the ops from `first_op` on."""
        self.note_work((), 0)
        self._kept.retain(())
        if self._indexed > first_op:
            self._position = {v: at for v, at in self._position.items() if at < first_op}
            self._indexed = first_op

    def _index(self) -> None:
        ops = self._builder.ops
        for at in range(self._indexed, len(ops)):
            self._position.update(dict.fromkeys(ops[at].defined, at))
            self._made_bytes += made_bytes(ops[at])
        self._indexed = len(ops)

    def _cone(self, values: Iterable[Value], known: Container[Value]) -> list[Op]:
        seen, pending, positions = set(), list(values), set()
        while pending:
            value = pending.pop()
            if value not in seen and value in self._position and value not in known:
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
        ready = {*at_hand, *self._pinned}
        needed = {v for op in self._cone(in_use, ready) for v in op.data_operands}.union(in_use)
        wanted = [value for value in at_hand if value in needed]
        made = [value.type for op in ops if not op.operator.view_of for value in op.defined]
        room = self.evaluate.room(result_device(made))
        most = _SHARE_OF_THE_ROOM * room if room else _SHARE_WITHOUT_A_BUDGET * self._made_bytes
        if room and sum(kind.nbytes for kind in made) + self._kept.nbytes <= most:
            if sum(op.operator.name.startswith(_SCATTERS) for op in ops) > 1:
                return wanted  # To keep each expert's products would tie the code to the routing.
            return [value for value in at_hand if value in needed or self._is_product(value)]
        if len(kept := self._smallest(wanted, most)) == len(wanted):
            return kept
        later = self._smallest([v for v in in_use if v in self._position and v not in ready], most)
        more = self._cone(later, ready)
        known = {*ready, *self._inputs.sources, *(value for op in more for value in op.defined)}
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
            v: self._known.get(v, self._inputs.sources.get(v)) for v in read if v not in defined
        }
        if any(tensor is None for tensor in state.values()) or any(
            op.operator.effect for op in ops
        ):
            error = refusal("a read of a gradient's value in a backward")
            self.evaluate.backwards.last_read = str(error)
            raise error
        shapes = {v: None for op in ops for v in op.operands if v not in defined}
        state = shapes | state
        program = Program(tuple(state), ops, (*wanted, *extra), state=state)
        is_optional = extra or self._kept.nbytes
        with _torch.plain_dispatch():
            free = spare + self._scratch if is_optional else None
            return self.evaluate(program, self._held_bytes(), free)

    def _held_bytes(self) -> int:
        return self._inputs.constant_bytes + self._kept.nbytes + self._pinned.nbytes


def is_one_integer(value: Value) -> bool:
    return value.type.numel == 1 and not value.type.is_inexact


def _is_plain_on_integers(op: Op) -> bool:
    target = op.operator
    is_plain = target.name.startswith("aten.") and not (target.writes or RNG in op.args)
    is_exact = not any(value.type.is_inexact for value in (*op.operands, *op.defined))
    return (
        is_plain and is_exact and len(op.results) == 1 and bool(target.view_of or target.pointwise)
    )


class _Unpinned(NamedTuple):
    """A read whose pins were too large to keep, with digests of what Python has seen."""

    wanted: Sequence[Value]
    pins: Sequence[Value]
    digests: list[bytes]


def _digests(tensors: Iterable[Tensor]) -> list[bytes]:
    with _torch.plain_dispatch():
        return [digest(tensor) for tensor in tensors]


class _Held(dict[Value, Tensor]):
    """Tensors that reads have computed, and the bytes of their storages."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._storage_of: dict[Value, tuple[int, int]] = {}
        self.storages: dict[int, int] = {}
        self.nbytes = 0

    def add(self, pairs: Iterable[tuple[Value, Tensor]]) -> None:
        new = dict(pairs)
        self.update(new)
        for value, (key, nbytes) in zip(new, _storages(new.values(), self._inputs)):
            self._storage_of[value] = key, nbytes
            self.nbytes += nbytes - self.storages.get(key, 0)
            self.storages[key] = nbytes

    def retain(self, values: Iterable[Value]) -> None:
        for value in self.keys() - values:
            del self[value], self._storage_of[value]
        self.storages = dict(self._storage_of.values())
        self.nbytes = sum(self.storages.values())


def _storages(tensors: Iterable[Tensor], inputs: Inputs) -> list[tuple[int, int]]:
    """The id of each tensor's storage, and its bytes unless it is an input's."""
    with _torch.plain_dispatch():
        found = [(_torch.storage_id(t), t.untyped_storage().nbytes(), t.device) for t in tensors]
    return [(key, 0 if inputs.has_storage(key) else allocated(n, at)) for key, n, at in found]
