"""The ranks' work together in one call of a sharded step."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lowtide import _torch
from lowtide._torch import c10d
from lowtide.compiler.deliveries import Reduction
from lowtide.compiler.executable import Executable
from lowtide.compiler.spec import StepSpec
from lowtide.errors import RankError
from lowtide.ir.collectives import Collective
from lowtide.ir.requests import Approach, Reduce, Reduced, Request
from lowtide.lower.code import Code, CommStep
from lowtide.offload import store_of
from lowtide.offload.store import Wait
from lowtide.parameters.fsdp import bucket
from lowtide.parameters.fsdp.exchange import Exchange
from lowtide.parameters.fsdp.weights import ShardedWeight
from lowtide.parameters.optimizer.in_step import InStepOptimizer
from lowtide.parameters.relocation import check_none_is_left_behind, is_hooked
from lowtide.parameters.run import Peers
from lowtide.ranks.agreement import Meetings, Sequences
from lowtide.ranks.order import CommOp, merged
from lowtide.ranks.queue import CollectiveQueue, ShardSend
from lowtide.runtime.call import Call
from lowtide.support.caching import BoundedCache

_GATHER, _REDUCE = "gather", "reduce"
_itineraries: BoundedCache[list[CommOp]] = BoundedCache(64)


class Team(Peers):
    """The `Peers` of a sharded step. Ranks fix one order of reductions, and otherwise plan apart.

    A step calls `agree` after its recording, `depart` before it runs, and `arrive` after that.
    """

    hold_shards = True

    def __init__(
        self,
        weights: Sequence[ShardedWeight],
        meetings: Meetings,
        exchange: Exchange,
        may_offload: bool,
    ) -> None:
        self._weights, self._meetings, self._exchange = weights, meetings, exchange
        self._of = {id(weight.stand_in): weight for weight in weights}
        self.bucketed = [weight for weight in weights if weight.is_bucketed]
        staging = max(weight.staging_bytes(may_offload) for weight in weights)
        small = [weight.layout for weight in self.bucketed]
        # A shard may be staged for a loan while another is brought in for the rank's own use.
        self.held_bytes = bucket.held_bytes(small) + (1 + may_offload) * staging
        self.opening_bytes = bucket.gathering_bytes(small) + staging
        self._reached_numbers: set[int] = set()
        self._order: list[int] = []
        self._prompt: InStepOptimizer | None = None
        self._sums: dict[int, tuple[Callable[[], Tensor], int]] = {}
        self._queue = CollectiveQueue((), 0, self._loan)
        meetings.serve = self._serve_reads
        for weight in weights:
            weight.gather = self._gather

    def close(self) -> None:
        """Let go of transfers that a failure has left open, and break the reference cycles."""
        del self._queue, self._sums, self._meetings.serve
        for weight in self._weights:
            del weight.gather

    # While recording

    def before_collective(self, group: str | None) -> None:
        self._meetings.before_collective(
            _members(group) if group else self._meetings.links.everyone
        )

    def await_collective(self) -> bool:
        return self._meetings.await_collective()

    @contextmanager
    def reading(self, code: Code, inputs: Sequence[Tensor]) -> Iterator[None]:
        if code.comm_ops:
            self._set_off(self._meetings.announce_read(self._sequence(code, inputs)))
        yield
        self._halt()

    def _serve_reads(self, sequences: Sequences) -> None:
        with _torch.plain_dispatch(), torch.no_grad():
            self._set_off(sequences)
            self._halt()

    # Planning

    def agree(
        self, call: Call, optimizer: InStepOptimizer | None, has_backward: bool = True
    ) -> None:
        """Settle the order of the reductions, and whether updates may follow them at once."""
        check_none_is_left_behind(call.bindings.inputs.values())
        for value in call.trace.overwritten:
            if weight := self._of.get(id(call.bindings.inputs[value])):
                weight.refuse(
                    "a write to it in the forward, which FSDP would drop. Make it a buffer, or "
                    "change it between steps"
                )
        used = [self._of[id(t)] for t in call.tensors if id(t) in self._of and has_backward]
        for weight in used:
            if is_hooked(weight.stand_in):
                weight.refuse(
                    "a hook that the forward puts on it. Hook its DTensor instead, with "
                    "register_post_accumulate_grad_hook"
                )
        is_watched = any(_torch.has_accumulation_hooks(w.managed.parameter) for w in self._weights)
        order = [*dict.fromkeys(weight.number for weight in used if not weight.is_bucketed)][::-1]
        facts = [order, call.updates_early(optimizer) and not is_watched]
        orders, prompts = zip(*self._meetings.meet("the planning", facts).values())
        self._order, self._prompt = _common_order(orders), optimizer if all(prompts) else None

    def with_reductions(
        self, spec: StepSpec, call: Call, optimizer: InStepOptimizer | None
    ) -> StepSpec:
        receiver_of = {id(tensor): index for index, tensor in enumerate(call.tensors)}
        positions: dict[int, list[int]] = {id(weight.stand_in): [] for weight in self._weights}
        for at, tensor in enumerate(call.bindings.inputs.values()):
            positions.get(id(tensor), []).append(at)

        def reduction(weight: ShardedWeight) -> Reduction:
            key, shard = id(weight.stand_in), weight.shard
            is_away = bool(store_of(shard) or store_of(shard.grad))
            update = self._prompt.workspace(shard) if self._prompt and not is_away else None
            workspace = (update or 0) + (weight.staging_bytes(True) if is_away else 0)
            keeps = shard.grad is None and not (update or is_away)
            found = weight.layout.reduction(
                self._exchange.interconnect, weight.number, receiver_of.get(key), workspace, keeps
            )
            return found._replace(stepped=tuple(positions[key]) if self._prompt else ())

        small = [weight for weight in self.bucketed if weight.shard.requires_grad]
        final = bucket.reducing_bytes([weight.layout for weight in small])
        if optimizer:  # Whatever is not updated promptly is in `finish`, after the bucket's sum.
            late = small if self._prompt else self._weights
            updates = (optimizer.workspace(weight.shard) or 0 for weight in late)
            final += max([spec.final_bytes, *updates])
        return spec.reducing([reduction(self._weights[number]) for number in self._order], final)

    def check_fsdp_could_run(self, call: Call) -> None:
        """FSDP's own collectives match only if all ranks use the same weights in one order."""
        used = [self._of[id(t)].number for t in call.bindings.inputs.values() if id(t) in self._of]
        if any(own != used for own in self._meetings.meet("verify", used).values()):
            raise RankError(
                "verify compares with FSDP's own step, which cannot run ranks that use different "
                "weights. Give all ranks one batch for it."
            )

    # Running

    def depart(self, executable: Executable, call: Call) -> None:
        """Agree on all that the step will send. Until now, a rank may still refuse."""
        code, inputs = executable.code, list(call.bindings.inputs.values())
        own = [
            each.weight for each in code.comm_ops if isinstance(each, Reduce) and not each.is_zero
        ]
        delivered = (self._of.get(id(call.tensors[index])) for index in executable.deliveries)
        own += [weight.number for weight in delivered if weight]
        plans = self._meetings.meet("the run", [self._sequence(code, inputs), sorted(own)])
        self._reached_numbers = {number for _, numbers in plans.values() for number in numbers}
        self._set_off({rank: sequence for rank, (sequence, _) in plans.items()})

    @property
    def reached(self) -> list[ShardedWeight]:
        """The weights that any rank has a gradient for."""
        return [self._weights[number] for number in sorted(self._reached_numbers)]

    def serve(self, request: Request, operands: Sequence[Tensor]) -> list[None] | None:
        with _torch.plain_dispatch(), torch.no_grad():
            match request:
                case Approach():
                    self._queue.reach(None)
                case Reduce(number):
                    self._reduce(self._weights[number], operands[0])
                    return [None]
                case Reduced(number) if number in self._sums:
                    self._take_sum(self._weights[number])
        return None

    def arrive(self) -> None:
        """End the run's transfers, and sum the gradients of the small weights."""
        with _torch.plain_dispatch(), torch.no_grad():
            self._queue.finish()
            bucket.reduce((w for w in self.reached if w.is_bucketed), self._exchange)

    def _gather(self, weight: ShardedWeight) -> tuple[Tensor, Wait]:
        layout, stop = weight.layout, self._queue.reach(f"{_GATHER} {weight.number}")
        pieces, kind = layout.new_pieces(layout.whole.dtype), layout.whole
        own = pieces[self._exchange.position].copy_(weight.on_device())
        wait = self._exchange.gather(own, pieces, stop.ranks, f"to gather {weight.name}")
        self._queue.lend()
        if not layout.dim:
            return pieces.as_strided(kind.shape, kind.strides), wait
        whole = kind.empty()

        def finish() -> None:
            wait()
            layout.unpack(pieces, whole)

        return whole, finish

    def _reduce(self, weight: ShardedWeight, gradient: Tensor) -> None:
        self._queue.reach(f"{_REDUCE} {weight.number}")
        if weight.number in self._reached_numbers:
            what = f"to sum the gradients of {weight.name}"
            total = self._exchange.reduce(weight.layout.terms(gradient), what)
            self._sums[weight.number] = total, self._queue.loans
        self._queue.lend()

    def _take_sum(self, weight: ShardedWeight) -> None:
        total, loans = self._sums.pop(weight.number)
        weight.add_gradient(weight.layout.mean(total()))
        del total
        self._queue.call_in(loans)  # Some may be of this shard.
        if self._prompt and not (store_of(weight.shard) or store_of(weight.shard.grad)):
            self._prompt.update([weight.shard])

    def _loan(self, stop: CommOp) -> ShardSend:
        verb, _, number = stop.name.partition(" ")
        if verb != _GATHER or stop.ranks.isdisjoint(self._exchange.ranks):
            return ShardSend(lambda: lambda: None, False)
        weight = self._weights[int(number)]

        def start() -> Wait:
            return self._exchange.gather(weight.piece(), None, stop.ranks, f"to lend {weight.name}")

        return ShardSend(start, weight.staging_bytes(bool(store_of(weight.shard))) > 0)

    def _sequence(self, code: Code, inputs: Sequence[Any]) -> list[str]:
        def name(comm_op: CommStep) -> str:
            if isinstance(comm_op, Collective):
                everyone = self._meetings.links.everyone
                members = [rank for rank in _members(comm_op.group) if rank in everyone]
                return f"{comm_op.name} {json.dumps(members)}"
            if isinstance(comm_op, Reduce):
                return f"{_REDUCE} {comm_op.weight}"
            return f"{_GATHER} {inputs[comm_op].source.number}"

        return [*map(name, code.comm_ops)]

    def _set_off(self, sequences: Sequences) -> None:
        links = self._meetings.links

        def members(name: str) -> Collection[int] | None:
            verb, _, rest = name.partition(" ")
            return (
                None if verb == _GATHER else links.everyone if verb == _REDUCE else json.loads(rest)
            )

        key = tuple((rank, tuple(own)) for rank, own in sequences.items())
        stops = _itineraries.get(key) or _itineraries.put(key, merged(sequences, members))
        self._meetings.is_sending = True
        self._queue = CollectiveQueue(stops, links.rank, self._loan)
        self._queue.lend()

    def _halt(self) -> None:
        self._queue.finish()
        self._meetings.is_sending = False


def _members(group: str) -> list[int]:
    return dist.get_process_group_ranks(c10d.process_group(group))


def _common_order(orders: Sequence[Sequence[int]]) -> list[int]:
    """All the ranks' numbers, in an order close to each one's own.

    Where they conflict, a number takes its last place, so that no rank waits for a late gradient.
    """
    stops = merged({at: [*map(str, own)] for at, own in enumerate(orders)}, lambda name: None)
    return [*dict.fromkeys(int(stop.name) for stop in reversed(stops))][::-1]
