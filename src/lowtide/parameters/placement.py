"""Keeps each weight, with its gradient and optimizer state, where `offload=` has room for it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from mmap import PAGESIZE
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowtide import _torch
from lowtide.backends import backend_for
from lowtide.compiler.budget import Budget, Resident
from lowtide.compiler.compiler import Compiler
from lowtide.compiler.executable import Executable
from lowtide.compiler.spec import StepSpec
from lowtide.errors import ArgumentError, BudgetError
from lowtide.ir.placement import result_device
from lowtide.offload import Offload, Store, policy, store_of
from lowtide.offload.absent import Absent, check_present
from lowtide.offload.host import Host
from lowtide.offload.options import open_stores
from lowtide.offload.store import in_pages
from lowtide.parameters import relocation
from lowtide.parameters.counting import Residents
from lowtide.parameters.relocation import is_bulky, is_hooked, is_plain
from lowtide.runtime.call import Call
from lowtide.split.recipe import storage_bytes
from lowtide.support.sizes import format_size
from lowtide.target import allocated


class _Unit(NamedTuple):
    """A weight that can move, and the size of each tensor that moves with it."""

    weight: Tensor
    gradient: int
    state: list[int]
    future_state: list[int]

    def claim(self, device: torch.device) -> policy.Claim:
        sizes = (self.weight.nbytes, self.gradient, *self.state, *self.future_state)
        on_device = sum(allocated(size, device) for size in sizes)
        return policy.Claim(sizes[0], bool(self.gradient), on_device, sum(map(in_pages, sizes)))

    def lasting(self, device: torch.device) -> int:
        """What `Residents` counts of it, if it is on the device."""
        is_unborn = self.weight.grad is None
        return self.claim(device).on_device - is_unborn * allocated(self.gradient, device)


class Placement(Residents):
    """`Residents` that move. Each call looks again, as much may change between two steps."""

    may_move = True

    def __init__(self, compiler: Compiler, device_memory: object, offload: Offload) -> None:
        if not isinstance(offload, Offload):
            raise ArgumentError(f"offload= must be a lowtide.Offload, not {type(offload).__name__}")
        super().__init__(compiler, "auto" if device_memory is None else device_memory)
        self._host_bytes, self._file = offload.host_bytes(), offload.scratch_file()
        self.stores: list[Store] = []
        self.keeps_trained = False
        """Whether trained weights must stay, as DDP and a gradient scaler need them to."""
        self._device: torch.device | None = None
        self._room: float | None = None
        """The bytes on the device for the weights that can move."""
        self._homes: dict[int, Store | None] = {}
        self._sparse: set[int] = set()
        self._host_left = self._largest_step = 0

    def estimate(self, arguments: object) -> None:
        weights = self._weights()
        check_present([t for t in weights if isinstance(t, nn.Parameter)], allows_meta=False)
        self.settle(
            result_device([*weights, *filter(torch.is_tensor, _torch.tree_leaves(arguments))])
        )
        super().estimate(arguments)

    def fit(self, call: Call, make_spec: Callable[[], StepSpec]) -> tuple[StepSpec, Executable]:
        """Compile a recorded step, and move more weights away for as long as it does not fit."""
        relocation.check_none_is_left_behind(call.bindings.inputs.values())
        if not (self._homes or self._largest_step):  # A function's modules are seen only now.
            self._room = None
            self._resettle(call)
        if (size := int(call.trace.outline.total(storage_bytes))) > self._largest_step:
            room = self._room_beside(call, make_spec)
            self._room = min(room, self._room or 0) if self._largest_step else room
            self._largest_step = size
            self._resettle(call)
        has_failed = False
        while True:
            spec = self._with_spills(call, make_spec())
            try:
                executable = call.compile(spec)
            except BudgetError as error:
                if not self._room or all(self._homes.values()):
                    raise self._explained(error) from None
                lack = error.minimum_bytes - self._compiler.device.budget.most
                self._room = 0 if has_failed or lack <= 0 else max(self._staying() - 2 * lack, 0)
                has_failed = True
            else:
                # A sparse gradient is not sent, and its update needs the whole weight at hand.
                late = {*executable.deliveries} - {*executable.added}
                sparse = {id(call.tensors[i]) for i in late if spec.receivers[i].route}
                if sparse <= self._sparse:
                    return spec, executable
                self._sparse |= sparse
            self._resettle(call)

    def part_bytes(self, call: Call) -> int:
        device = self._compiler.device
        if device.budget.is_lowest:
            largest = max((unit.weight.nbytes for unit in self._units()), default=0)
            return policy.part_bytes(2 * largest)
        return policy.part_bytes(min(device.cap, self._compiler.budget.most) - self._held(call))

    def _held(self, call: Call) -> int:
        """The bytes that are taken throughout the step: libraries' workspaces, and constants."""
        library = self._compiler.context.costs.library_bytes(call.trace.outline.models)
        return library + call.trace.constant_bytes + self._compiler.peers.held_bytes

    def _resettle(self, call: Call) -> None:
        self.settle(result_device(call.bindings.inputs.values()))
        self._earlier_weights = 0
        self.count(call.bindings)

    def _with_spills(self, call: Call, spec: StepSpec) -> StepSpec:
        routes = (store.route._replace(room=self._spill_room(store)) for store in self.stores)
        return call.with_computed(replace(spec, spills=tuple(r for r in routes if r.room)))

    def _room_beside(self, call: Call, make_spec: Callable[[], StepSpec]) -> float:
        compiler, (units, claims) = self._compiler, self._claims()
        resident, budget = compiler.device.resident, compiler.device.budget
        assert resident and self._device

        def plain_peak() -> int:
            return compiler.plain_peak(spec := make_spec()) + call.held(spec)

        if budget.share is not None:
            away = sum(each.total for _, each in compiler.device.away)
            budget = Budget(math.ceil(budget.share * (resident.total + away + plain_peak())))
            compiler.device = compiler.device._replace(budget=budget)
        here = sum(u.lasting(self._device) for u in units if not store_of(u.weight))
        free = (budget.bytes or 0) - resident.total + here - self._held(call)
        for_the_step = min(policy.step_share(call.trace.outline), compiler.budget.most)
        room, whole = (
            policy.device_room(claims, free, for_the_step),
            sum(c.on_device for c in claims),
        )
        is_close = room < whole and not any(self._homes.values()) and here < free
        return whole if is_close and here + plain_peak() <= free else room

    def _staying(self) -> int:
        pairs = zip(*self._claims())
        return sum(claim.on_device for unit, claim in pairs if not store_of(unit.weight))

    def _explained(self, error: BudgetError) -> BudgetError:
        if watched := sum(t.nbytes for t in self._weights() if self._is_watched(t)):
            note = (
                f"{format_size(watched)} of trained weights stay, as other tensors share their "
                "memory, as a state_dict's do. Take those after the first step, or drop them."
            )
            error = BudgetError(f"{error}\n{note}", error.minimum_bytes)
        if not (staying := self._staying()):
            return error
        advice = "Offload has no room for them: raise host=, or add disk=."
        if not self.stores:
            advice = "A model that computes on the CPU offloads only to disk=."
        note = f"{format_size(staying)} of weights, gradients and state could move. {advice}"
        return BudgetError(f"{error}\n{note}", error.minimum_bytes)

    def settle(self, device: torch.device) -> None:
        """Move what is not where it belongs. Weights without data are only given a place."""
        with _torch.plain_dispatch(), torch.no_grad():
            arrivals = self._open(device)
            units, claims = self._claims()
            if self._room is None:
                self._room = self._first_room(units, claims)
            capacity = sum(store.capacity for store in self.stores if isinstance(store, Host))
            fixed = [u for u in units if is_hooked(u.weight) and store_of(u.weight)]
            names = policy.assign(claims, self._room, capacity, self._file is not None)
            stores = {store.route.name: store for store in self.stores}
            self._homes = {id(u.weight): stores.get(name or "") for u, name in zip(units, names)}
            self._homes |= {id(unit.weight): store_of(unit.weight) for unit in fixed}
            on_host = (c.on_host for c, name in zip(claims, names) if name == "host")
            self._host_left = max(capacity - sum(on_host), 0) // PAGESIZE * PAGESIZE
            # What makes room goes first.
            turns = {"disk": 0, None: 1, "host": 2}
            in_turn = sorted(zip(names, units), key=lambda pair: turns[pair[0]])
            staying = (t for t in self._weights() if t.requires_grad and self._must_stay(t))
            states = self.optimizer.state if self.optimizer else {}
            for tensor in (
                *(unit.weight for _, unit in in_turn),
                *arrivals,
                *filter(store_of, staying),
            ):
                relocation.move(tensor, states.get(tensor, {}), device, self._homes.get(id(tensor)))
            self._reserve(units)
            for store in self.stores:
                store.area_bytes = int(min(store.area_bytes, self._spill_room(store)))
                store.release()

    def _spill_room(self, store: Store) -> float:
        return self._host_left if isinstance(store, Host) else math.inf

    def _open(self, device: torch.device) -> list[Tensor]:
        """Choose the device. Returns the weights of a model that is yet to move there."""
        weights = self._weights()
        if device != self._device:
            self._device, self._room, self._largest_step = device, None, 0
            self.has_stand_ins = "host" in backend_for(device).target().routes
            self.stores = open_stores(device, self._host_bytes, self._file)
        is_elsewhere = all(tensor.device != device for tensor in weights)
        return self._weights(has_attributes=False) if is_elsewhere else []

    def _first_room(self, units: list[_Unit], claims: list[policy.Claim]) -> float:
        """The room until a step has been seen. All stay if they fit beside one more of them."""
        assert self._device
        compiler, resident = self._compiler, self._count(())
        budget = compiler.device.budget
        if budget.is_relative:
            absent = sum(u.weight.nbytes for u in units if isinstance(u.weight, Absent))
            present = resident.total - resident.future_state - absent
            budget = Budget(is_auto=True).resolved(
                backend_for(self._device).free_bytes(), 0, -present, 0
            )
            if compiler.device.budget.is_auto:
                compiler.device = compiler.device._replace(budget=budget)
        here = [u for u in units if u.weight.device == self._device and not store_of(u.weight)]
        free = (budget.bytes or 0) - resident.total + sum(u.lasting(self._device) for u in here)
        largest = max((claim.weight_bytes for claim in claims), default=0)
        if sum(unit.lasting(self._device) for unit in units) + largest <= free:
            return sum(claim.on_device for claim in claims)
        return policy.device_room(claims, free, math.inf)

    def _claims(self) -> tuple[list[_Unit], list[policy.Claim]]:
        assert self._device
        units = list(self._units())
        return units, [unit.claim(self._device) for unit in units]

    def _units(self) -> Iterator[_Unit]:
        everything = self._weights()
        is_elsewhere = all(tensor.device != self._device for tensor in everything)
        plain = [t for t in everything if is_plain(t)]
        sharers = Counter(_torch.storage_id(tensor) for tensor in plain)
        registered = {
            id(tensor) for tensor in self._weights(has_attributes=False) if tensor.is_leaf
        }
        weights = [
            tensor
            for tensor in plain
            if (is_elsewhere or tensor.device == self._device)
            and sharers[_torch.storage_id(tensor)] == 1
            and id(tensor) in registered
            and is_bulky(tensor)
            and not self._is_watched(tensor)
            and not (tensor.requires_grad and self._must_stay(tensor))
        ]
        states = self.optimizer.state if self.optimizer else {}
        trained = [t for t in weights if t.requires_grad] if self.optimizer else []
        future = {id(p): sizes for p, sizes in self._future_state(trained)}
        for weight in weights:
            state = [t.nbytes for t in states.get(weight, {}).values() if is_bulky(t)]
            coming = [size for size in future.get(id(weight), ()) if size >= policy.LEAST_BYTES]
            yield _Unit(weight, weight.nbytes * weight.requires_grad, state, coming)

    def _is_watched(self, weight: Tensor) -> bool:
        """Whether the user has an alias of it, as in a `state_dict`, which would miss updates."""
        is_here = weight.device == self._device and not store_of(weight)
        is_own = type(weight) is nn.Parameter and weight.requires_grad and is_here
        return is_own and relocation.IS_SHARD not in vars(weight) and _torch.has_aliases(weight)

    def _must_stay(self, trained: Tensor) -> bool:
        is_unmoved = is_hooked(trained) and not store_of(trained)
        return self.keeps_trained or id(trained) in self._sparse or is_unmoved

    def _reserve(self, units: list[_Unit]) -> None:
        """Take the room for gradients and state before they exist, and note what is where."""
        coming: dict[Store, list[int]] = defaultdict(list)
        away: dict[Store, Resident] = defaultdict(Resident)
        for weight, gradient, state, future in units:
            if store := self._homes[id(weight)]:
                coming[store] += [gradient * (weight.grad is None), *future]
                sizes = (weight.nbytes, gradient, sum(state), 0, sum(future))
                away[store] = Resident(*map(sum, zip(away[store], sizes)))
        for store, own in coming.items():
            store.reserve(own)
        rows = tuple((store.route.name, away[store]) for store in self.stores if store in away)
        self._compiler.device = self._compiler.device._replace(away=rows)

    def has_home(self, tensor: Tensor) -> bool:
        return self._homes.get(id(tensor)) is not None

    def fill(self, tensor: Tensor, contents: Tensor) -> None:
        """Load `contents` into a weight that `has_home`."""
        store = self._homes[id(tensor)]
        assert store
        relocation.fill(tensor, contents, store)


def residents_for(
    compiler: Compiler, device_memory: object, offload: Offload | None
) -> Residents | None:
    if offload is not None:
        return Placement(compiler, device_memory, offload)
    return None if device_memory is None else Residents(compiler, device_memory)
