"""Takes a model's weights over from FSDP2 for the length of a call, and gives them back."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lowtide import _torch
from lowtide._torch import c10d, fsdp
from lowtide.backends import backend_for
from lowtide.compiler.compiler import Compiler
from lowtide.errors import RankError
from lowtide.offload import store_of
from lowtide.offload.absent import check_present
from lowtide.parameters.fsdp import bucket
from lowtide.parameters.fsdp.exchange import Exchange
from lowtide.parameters.fsdp.layout import bucketed
from lowtide.parameters.fsdp.run import Team
from lowtide.parameters.fsdp.weights import ShardedWeight
from lowtide.parameters.optimizer.in_step import InStepOptimizer
from lowtide.parameters.run import Peers
from lowtide.ranks.agreement import Meetings
from lowtide.ranks.transport import Links
from lowtide.record.state.modules import ShardedModule
from lowtide.support.interrupts import cleanly_interruptible, interrupts_held

T = TypeVar("T")


class Sharding:
    """The sharded weights that one compiler's steps use. False if there are none."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._units: list[fsdp.Unit] = []
        self.weights: list[ShardedWeight] = []
        self._meetings: Meetings | None = None
        self._held = ExitStack()
        """Gives the weights and their hooks back to FSDP."""

    def __bool__(self) -> bool:
        return bool(self.weights)

    def add(self, roots: Iterable[object]) -> bool:
        """Look for FSDP's units in these modules. Returns whether any is new."""
        units, weights = list(self._units), list(self.weights)
        for root in (each for each in roots if isinstance(each, nn.Module)):
            paths = {module: path for path, module in root.named_modules()}
            known = {unit.state for unit in units}
            for unit in (u for u in fsdp.units_among(paths) if u.state not in known):
                units.append(unit)
                for managed in unit.managed():
                    module, name = managed.place
                    name = f"{paths.get(module, type(module).__name__)}.{name}".lstrip(".")
                    weights.append(ShardedWeight(managed, name, len(weights)))
                    _check(weights[-1], weights[0])
        is_new, self._units, self.weights = len(units) > len(self._units), units, weights
        return is_new

    @property
    def meetings(self) -> Meetings:
        if not self._meetings:
            first = self.weights[0].managed
            mesh = first.parameter.device_mesh
            seconds = c10d.timeout_seconds(mesh.get_group(mesh.ndim - 1), first.device)
            self._meetings = Meetings(Links(self.weights[0].grid(), seconds, RankError))
        return self._meetings

    @property
    def _may_offload(self) -> bool:
        return bool(self._compiler.residents and self._compiler.residents.may_move)

    @property
    def syncs_gradients(self) -> bool:
        return not self or any(unit.syncs_gradients for unit in self._units)

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    @cleanly_interruptible
    def around(
        self, work: Callable[[Team | None], T], optimizer: InStepOptimizer | None = None
    ) -> T:
        """Do `work` with the weights taken over. It begins anew if it finds more of them."""
        while True:
            try:
                if not self:
                    return work(None)
                with self._taken_over(optimizer) as team:
                    return work(team)
            except ShardedModule as found:
                if not self.add([found.root]):
                    raise

    @contextmanager
    def as_shards(self, optimizer: Optimizer | None) -> Iterator[None]:
        """Put plain shards in the DTensors' place, in the optimizers and in the modules."""
        residents = self._compiler.residents
        optimizers = (optimizer, residents and residents.optimizer)
        with ExitStack() as stack:
            with interrupts_held(), _torch.plain_dispatch(), torch.no_grad():
                if self:
                    self._take(stack, {id(each): each for each in optimizers if each}.values())
            yield

    def _take(self, stack: ExitStack, optimizers: Iterable[Optimizer]) -> None:
        grid, is_movable = self.meetings.links.grid, self._may_offload
        undo = ExitStack()
        stack.callback(_uninterrupted, undo.close)
        self.reshard()
        for weight in self.weights:
            weight.take(grid, is_movable)
            undo.callback(weight.give_back)
        shards = {id(weight.managed.parameter): weight.shard for weight in self.weights}
        for optimizer in optimizers:
            undo.callback(self._give_back, optimizer)
            _replace_parameters(optimizer, shards)
            for weight in self.weights:
                weight.take_state(optimizer.state)
        for weight in self.weights:
            weight.managed.show(weight.shard)
            undo.callback(weight.managed.show, weight.managed.parameter)

    def _give_back(self, optimizer: Optimizer) -> None:
        _replace_parameters(optimizer, {id(w.shard): w.managed.parameter for w in self.weights})
        for weight in self.weights:
            weight.give_back_state(optimizer.state)

    @contextmanager
    def _taken_over(self, optimizer: InStepOptimizer | None) -> Iterator[Team]:
        compiler, meetings, residents = self._compiler, self.meetings, self._compiler.residents
        exchange = Exchange(meetings.links, self.weights[0].managed.device)
        with meetings.together(), self._held, ExitStack() as stack:
            self._check_is_ready(optimizer)
            self._held.enter_context(self.as_shards(optimizer.wrapped if optimizer else None))
            small = bucketed([weight.layout for weight in self.weights])
            for weight in self.weights:
                weight.make_stand_in(exchange.interconnect, weight.number in small)
                weight.managed.show(weight.stand_in)
            for unit in self._units:
                self._held.enter_context(unit.only_casting())
            team = Team(self.weights, meetings, exchange, self._may_offload)
            stack.callback(self._leave, team)
            compiler.peers = team
            if residents:
                residents.shards = {id(each.stand_in): each.shard for each in self.weights}
            if optimizer:
                optimizer.whole_norm = exchange.whole_norm
            self._begin(team, optimizer, exchange)
            yield team
            meetings.meet("the end of a call")

    def _check_is_ready(self, optimizer: InStepOptimizer | None) -> None:
        for weight in self.weights:
            weight.check()
        check_present([weight.managed.parameter for weight in self.weights], allows_meta=False)
        for unit in self._units:
            unit.initialise()
        if optimizer:
            optimizer.check_for_shards({id(weight.managed.parameter) for weight in self.weights})

    def _begin(self, team: Team, optimizer: InStepOptimizer | None, exchange: Exchange) -> None:
        """Check that all ranks have one model and one purpose, and gather the small weights."""
        compiler, meetings, device = self._compiler, self.meetings, self.weights[0].managed.device
        facts = [_described(weight) for weight in self.weights]
        facts.append(_purpose(optimizer))
        is_open = compiler.budget.is_auto or compiler.device.budget.is_auto
        free = backend_for(device).free_bytes() if is_open else math.inf
        told = meetings.meet("the start of a call", [facts, free])
        _check_alike({rank: facts for rank, (facts, _) in told.items()})
        team.least_free = min(free for _, free in told.values())
        meetings.is_sending = True
        with _torch.plain_dispatch(), torch.no_grad():
            bucket.gather(team.bucketed, exchange)
        meetings.is_sending = False

    def _leave(self, team: Team) -> None:
        self._compiler.peers = Peers()
        if residents := self._compiler.residents:
            residents.shards = {}
        for store in {store_of(t) for w in self.weights for t in (w.shard, w.shard.grad)}:
            if store:
                store.drain()
        for weight in team.bucketed:
            weight.stand_in.grad = None
        team.close()

    def end_backward(
        self, team: Team, outer: Sequence[tuple[Tensor, Tensor]], optimizer: InStepOptimizer | None
    ) -> None:
        """Do what needs FSDP's own DTensors and hooks, once the step's gradients are summed.

        `outer` has the inputs with a history, which may lead into FSDP, and their gradients.
        """
        team.arrive()
        parameters = [weight.managed.parameter for weight in team.reached]
        for weight in (w for w in self.weights if w.managed.parameter.grad is not None):
            weight.refuse("a backward of FSDP's own within the step. Run that before or after")
        if outer or any(map(_torch.has_accumulation_hooks, parameters)):
            self._held.close()
            try:
                _call_hooks(parameters)
                if outer:
                    torch.autograd.backward([t for t, _ in outer], [grad for _, grad in outer])
            finally:
                self._held.enter_context(self.as_shards(optimizer.wrapped if optimizer else None))
                if optimizer:
                    optimizer.refresh()
        if optimizer:
            self.meetings.meet("the update")


def _check(weight: ShardedWeight, first: ShardedWeight) -> None:
    weight.check()
    if (grid := weight.grid(), weight.managed.device) != (first.grid(), first.managed.device):
        weight.refuse(
            f"its mesh, which is not that of {first.name}, as in expert parallelism. Shard all "
            "weights on one mesh"
        )
    if not any(row[weight.managed.position] == dist.get_rank() for row in grid):
        weight.refuse("a mesh whose ranks do not rise. Make it with init_device_mesh")


def _call_hooks(parameters: Iterable[Tensor]) -> None:
    with torch.no_grad():
        for parameter in parameters:
            for hook in list(_torch.accumulation_hooks(parameter).values()):
                hook(parameter)


def _replace_parameters(optimizer: Optimizer, new: Mapping[int, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [new.get(id(each), each) for each in group["params"]]


def _uninterrupted(work: Callable[[], None]) -> None:
    with interrupts_held(), _torch.plain_dispatch(), torch.no_grad():
        work()


def _described(weight: ShardedWeight) -> str:
    layout, role = weight.layout, "trains" if weight.shard.requires_grad else "has frozen"
    return (
        f"{role} {weight.name}, a {layout.whole._replace(device=torch.device('cpu'))} cut along "
        f"axis {layout.dim}, whose gradients are summed in {layout.reduced} over {layout.divisor}"
    )


def _purpose(optimizer: InStepOptimizer | None) -> str:
    if optimizer is None or optimizer.is_paused or optimizer.caller_updates:
        return "updates nothing in this call"
    return f"{'clips and updates' if optimizer.may_clip else 'updates'} in this call"


def _check_alike(facts: dict[int, Any]) -> None:
    (first, expected), *others = facts.items()
    for rank, own in others:
        if own is not expected and own != expected:
            theirs, ours = next(pair for pair in zip(expected, own) if pair[0] != pair[1])
            raise RankError(
                f"the ranks do not agree: rank {first} {theirs}, but rank {rank} {ours}"
            )
