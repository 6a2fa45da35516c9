"""Runs the optimizer inside the backward, so that each gradient is freed right after its use."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, optim

from lowtide import _torch
from lowtide.errors import ArgumentError, LowtideError, OffloadError
from lowtide.ir import TensorType
from lowtide.offload import store_of
from lowtide.offload.disk import Disk
from lowtide.offload.host import Host
from lowtide.offload.policy import part_bytes
from lowtide.parameters.optimizer import masters, parts
from lowtide.parameters.optimizer.independence import (
    ELEMENTWISE,
    Independence,
    independence_of,
    is_known_elementwise,
)
from lowtide.support.interrupts import interrupts_held
from lowtide.support.patching import replaced
from lowtide.target import allocated, piece_bytes

_TEMPORARIES = 6
"""The assumed maximum number of parameter-sized temporaries in one update."""
_TEMPORARIES_OF_LISTS = 2
"""And that of all parameters together in an ordinary `step()`, which may work on whole lists."""
_SCALAR_BYTES, _NORM_CHUNK = 64, 1 << 16
"""On a GPU, the norm of many tensors takes a partial sum for each chunk of so many elements."""
_CLIPPING_EPSILON = 1e-6
_LARGEST_AWAY_PIECES = 2
_SECONDS_PER_BYTE_ON_A_THREAD, _PASSES_ON_HOST, _PASSES_INWARD = 2.5e-10, 7, 4
"""Adam reads four tensors and writes three. On the link, the writes hide behind the reads."""
_GLOBAL_OPTIONS = ("max_grad_norm", "clip_grad_norm", "max_norm")
DROPPED = "The gradients of earlier calls were dropped too. Begin this accumulation again."

Clip = Callable[[list[Tensor], float], Tensor]
"""Clips these parameters' gradients to a norm, and returns the norm that they had."""


class InStepOptimizer:
    """Steps the user's optimizer one parameter at a time, as each gradient is complete.

    One that does not allow that gets a single ordinary `step()` after the backward.
    """

    def __init__(
        self,
        optimizer: optim.Optimizer,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
    ) -> None:
        if not isinstance(optimizer, optim.Optimizer):
            raise ArgumentError(f"optimizer= must be an Optimizer, not {type(optimizer).__name__}")
        is_number = isinstance(max_grad_norm, numbers.Real) and not isinstance(max_grad_norm, bool)
        if max_grad_norm is not None and not (is_number and max_grad_norm > 0):
            raise ArgumentError(f"max_grad_norm={max_grad_norm!r} must be a positive number")
        if not isinstance(master_weights, bool):
            raise ArgumentError(f"master_weights={master_weights!r} must be True or False")
        if isinstance(optimizer, optim.LBFGS):
            raise ArgumentError(
                "optimizer= cannot honour LBFGS, which runs the step again itself. Call the step "
                "in the closure that you pass to optimizer.step."
            )
        self.wrapped, self._max_grad_norm = optimizer, max_grad_norm
        self.has_masters, self._has_accumulated = master_weights, False
        self.is_paused = False
        self.caller_updates = False
        """Whether the caller runs `clip` and `update` itself, after the step."""
        self.is_half_updated = False
        """Whether updates have begun and not ended. Between steps, a failure has cut them short."""
        self._is_in_step = False
        self._interrupt: KeyboardInterrupt | None = None
        self.is_exact, self.part_bytes = False, part_bytes(0)
        self.norms: dict[int, Tensor] = {}
        """The norms of gradients that have left the device in this step, by their weights' ids."""
        self._scale: Tensor | None = None
        """What clipping has yet to multiply such gradients by."""
        self.grad_norm: Tensor | None = None
        self.whole_norm: Callable[[Tensor], Tensor] = lambda norm: norm
        """The norm of all ranks' gradients, given that of this rank's."""
        self._groups: dict[int, dict[str, Any]] = {}
        self._is_known_elementwise = is_known_elementwise(optimizer)
        self._independence, self._group_count = Independence.NONE, 0
        self.coupling = ""
        """Why the optimizer needs all gradients at once, if it may."""
        self.refresh()
        if master_weights:
            masters.keep_through_loading(optimizer)

    @property
    def waits(self) -> bool:
        """Whether updates wait for `finish`. After accumulating, sooner would lower no peak."""
        return self.may_clip or self.is_paused or self._has_accumulated or bool(self.coupling)

    @property
    def may_clip(self) -> bool:
        return self._max_grad_norm is not None or self.caller_updates

    @property
    def has_state(self) -> bool:
        return any(not isinstance(each, dict) or each for each in self.wrapped.state.values())

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def refresh(self) -> None:
        """Reread the parameter groups, and whether the update needs all gradients at once."""
        optimizer, groups = self.wrapped, self.wrapped.param_groups
        if len(groups) != self._group_count:
            self._independence, self._group_count = independence_of(optimizer), len(groups)
        self._groups = {id(p): group for group in groups for p in group["params"]}
        self.coupling = ""
        if options := [key for key in _GLOBAL_OPTIONS if any(g.get(key) for g in groups)]:
            self.coupling = f"the optimizer's own global-norm clipping ({options[0]})"
        elif _torch.has_step_hooks(optimizer):
            self.coupling = "a hook on the optimizer's step, as for global-norm clipping,"
        elif self._independence is Independence.NONE:
            name = type(optimizer).__name__
            self.coupling = f"{name}, whose update of one parameter may depend on the others,"

    def check_is_ready(self) -> None:
        """Refuse an update that would go wrong, before the step that leads to it."""
        masters.check_unrounded(self.wrapped.state.values())
        if self.coupling and any(p.requires_grad and store_of(p) for p in self.parameters()):
            self.check_is_per_weight("once trained weights have been offloaded")

    def check_is_per_weight(self, where: str) -> None:
        if self.coupling:
            raise ArgumentError(
                f"optimizer= cannot honour {self.coupling} {where}: that needs all weights and "
                "gradients at once. To clip, pass max_grad_norm= to train_step."
            )

    def check_is_whole(self) -> None:
        if self.is_half_updated:
            kind = OffloadError if any(map(store_of, self.parameters())) else LowtideError
            raise kind(
                "an earlier update or load failed halfway, so the weights are not all of one step. "
                "Go back to a checkpoint with step.load(path)."
            )

    def check_for_shards(self, sharded: Collection[int]) -> None:
        """Refuse what cannot be done on each rank's shards alone. `sharded` has their ids."""
        self.refresh()
        if self._independence is not Independence.ELEMENT:
            raise ArgumentError(
                f"optimizer= cannot honour {type(self.wrapped).__name__} on a sharded model: its "
                "update of one element may depend on others, which other ranks hold. Step the "
                "optimizer after the call."
            )
        self.check_is_per_weight("on a sharded model")
        if self.may_clip and any(
            p.requires_grad and id(p) not in sharded for p in self.parameters()
        ):
            raise ArgumentError(
                "gradients cannot be clipped while some trained weights are outside fully_shard: "
                "no rank averages those, so there is no one norm. Shard the root module too."
            )

    def forget_meta_state(self) -> None:
        """Drop state that was made for weights on the meta device. An update makes it anew."""
        for state in (each for each in self.wrapped.state.values() if isinstance(each, dict)):
            if any(isinstance(entry, Tensor) and entry.is_meta for entry in state.values()):
                state.clear()

    def workspace(self, parameter: Tensor) -> int | None:
        """An update's temporary bytes, or None if the optimizer does not own `parameter`."""
        if id(parameter) not in self._groups:
            return None
        elements, size = self._elements_per_part(parameter), self._updated_bytes(parameter)
        size = size if elements is None else min(elements * size // parameter.numel(), size)
        copies = 0 if self._is_fused(parameter) else _TEMPORARIES + self._has_master(parameter)
        device, each = parameter.device, allocated(size, parameter.device)
        if store := store_of(parameter):
            copies += parts.MOST_IN_FLIGHT if elements else parts.MOST_TENSORS
            each += store.route.padding
        return copies * each + 4 * allocated(_SCALAR_BYTES, device)

    def final_workspace(self, updates_early: bool) -> int:
        """The workspace of `finish`. With `updates_early`, it gets only what that leaves out."""
        if self.is_paused:
            return 0
        if self.coupling:
            return max(self.clipping_bytes(), self._ordinary_workspace())
        left = [
            p for p in self.parameters() if not updates_early or p.grad is not None or store_of(p)
        ]
        sizes = (self.workspace(each) or 0 for each in left if each.requires_grad)
        return max([self.clipping_bytes(), *sizes])

    def _ordinary_workspace(self) -> int:
        trained = [p for p in self.parameters() if p.requires_grad]
        sizes = [allocated(self._updated_bytes(p) + _SCALAR_BYTES, p.device) for p in trained]
        widened = sum(size for size, p in zip(sizes, trained) if self._has_master(p))
        return _TEMPORARIES * max(sizes, default=0) + _TEMPORARIES_OF_LISTS * sum(sizes) + widened

    def clipping_bytes(self) -> int:
        if not self.may_clip or not (parameters := self.parameters()):
            return 0
        largest = max(parameters, key=Tensor.numel)
        sums = 8 * len(parameters) * (math.ceil(largest.numel() / _NORM_CHUNK) + 1)
        scalars = (len(parameters) + 8) * allocated(_SCALAR_BYTES, largest.device)
        return allocated(sums, largest.device) + scalars

    def parameters(self) -> list[Tensor]:
        return [p for group in self.wrapped.param_groups for p in group["params"]]

    def _has_master(self, parameter: Tensor) -> bool:
        state = self.wrapped.state.get(parameter, {})
        return masters.is_due(parameter, state, self.has_masters)

    def _updated_bytes(self, parameter: Tensor) -> int:
        is_wide = self._has_master(parameter)
        return parameter.numel() * masters.DTYPE.itemsize if is_wide else parameter.nbytes

    def _is_fused(self, parameter: Tensor) -> bool:
        """Whether the update is one kernel of PyTorch's that works in place."""
        is_asked_for = self._groups[id(parameter)].get("fused") and not self._has_master(parameter)
        return bool(is_asked_for) and self._is_known_elementwise

    def _elements_per_part(self, parameter: Tensor) -> int | None:
        """None if the parameter is updated in one piece."""
        size, most = self._updated_bytes(parameter), piece_bytes(parameter.device)
        if store_of(parameter):
            most = min(self.part_bytes, _LARGEST_AWAY_PIECES * most)
        elif size <= most or self._is_fused(parameter):
            return None
        kind, state = TensorType.of(parameter), self.wrapped.state.get(parameter, {})
        entries = filter(parts.is_elementwise, state.values())
        is_flat = kind.is_dense and all(parts.has_layout(each, kind) for each in entries)
        can_be_cut = is_flat and self._is_known_elementwise
        return most * kind.numel // size if can_be_cut else None

    def _is_cheaper_on_host(self, parameter: Tensor) -> bool:
        """Whether the host's threads pass over the state sooner than the link would bring it."""
        store, group = store_of(parameter), self._groups[id(parameter)]
        if self.is_exact or not isinstance(store, Host) or not self._is_fused(parameter):
            return False
        if group.get("capturable") or any(map(torch.is_tensor, group.values())):
            return False
        state = filter(parts.is_elementwise, self.wrapped.state.get(parameter, {}).values())
        seconds = _PASSES_ON_HOST * _SECONDS_PER_BYTE_ON_A_THREAD / torch.get_num_threads()
        is_there = all(store_of(each) is store for each in (parameter.grad, *state))
        return is_there and seconds < _PASSES_INWARD * store.route.per_byte

    def finish(self, clip: Clip | None = None) -> None:
        """End a step: clip and apply the remaining gradients, unless they are to accumulate."""
        self._has_accumulated = self.is_paused
        if self.is_paused or self.caller_updates:
            return
        if self._max_grad_norm is not None:
            self.grad_norm = (clip or self.clip)(self.parameters(), self._max_grad_norm)
        self.update(self.parameters())

    def clip(self, parameters: Iterable[Tensor], max_norm: float) -> Tensor:
        """`clip_grad_norm_`. Gradients that are not on the device are scaled in their update."""

        def measured(parameter: Tensor, gradient: Tensor) -> Tensor:
            if not store_of(gradient):
                return gradient
            if id(parameter) in self.norms:
                return self.norms[id(parameter)]
            return parts.norm_in_parts(gradient, self.part_bytes // gradient.itemsize)

        pairs = [(p, p.grad) for p in parameters if p.grad is not None]
        norm = self.whole_norm(torch.nn.utils.get_total_norm([measured(*pair) for pair in pairs]))
        torch.nn.utils.clip_grads_with_norm_(
            [p for p, g in pairs if not store_of(g)], max_norm, norm
        )
        if any(store_of(gradient) for _, gradient in pairs):
            self._scale = (max_norm / (norm + _CLIPPING_EPSILON)).clamp(max=1.0)
        return norm

    def scale_now(self) -> None:
        """Finish clipping the gradients that are not on the device, for someone who reads them."""
        scale, self._scale = self._scale, None
        for gradient in (parameter.grad for parameter in self.parameters()):
            if scale is not None and gradient is not None and store_of(gradient):
                parts.scale_in_parts(gradient, scale, self.part_bytes // gradient.itemsize)

    def discard(self, error: BaseException) -> None:
        """Drop the remaining gradients after a failure, so the next step does not add to them."""
        if self._has_accumulated:
            error.add_note(DROPPED)
        self._has_accumulated, self._scale = False, None
        for parameter in self.parameters():
            parameter.grad = None

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Around one step's updates. Once they begin Ctrl-C waits, and a failure is remembered.

        The block must `check_is_whole` first, in a way that all ranks hear of.
        """
        if self._is_in_step:
            yield
            return
        self._interrupt = None
        with (
            interrupts_held(when=lambda: self.is_half_updated),
            replaced(self, "_is_in_step", True),
        ):
            yield
            if self.is_half_updated:
                self.is_half_updated, self._scale, self.norms = False, None, {}
        if self._interrupt:
            raise self._interrupt

    def update(self, parameters: Iterable[Tensor]) -> None:
        if due := [p for p in parameters if id(p) in self._groups and p.grad is not None]:
            if not self._is_in_step:
                self.check_is_whole()
            with self.all_or_none():
                self.is_half_updated = True
                if self.coupling:
                    self._update_at_once(due)
                else:
                    self._update(due)

    def _update_at_once(self, parameters: list[Tensor]) -> None:
        optimizer, states = self.wrapped, self.wrapped.state
        with ExitStack() as stack:
            updated = {
                id(p): stack.enter_context(masters.standing_in(p, states, self.has_masters))
                for p in parameters
            }
            for members in (group["params"] for group in optimizer.param_groups):
                stack.callback(members.__setitem__, slice(None), list(members))
                members[:] = [updated.get(id(p), p) for p in members]
            optimizer.step()
        for parameter in parameters:
            parameter.grad = None

    def _update(self, parameters: list[Tensor]) -> None:
        states, streamed = self.wrapped.state, []
        for parameter in parameters:
            is_sparse = parameter.grad is not None and parameter.grad.is_sparse
            elements = None if is_sparse else self._elements_per_part(parameter)
            if elements and store_of(parameter):
                streamed.append((parameter, elements))
            elif elements or store_of(parameter) or store_of(parameter.grad):
                update = parts.Update(parameter, states, elements)
                parts.run_updates([update], states, self._step_part, 0)
            else:
                self._step(parameter, self._groups[id(parameter)])
                parameter.grad = None
        if streamed:
            size = max(min(n, p.numel()) * self._updated_bytes(p) // p.numel() for p, n in streamed)
            updates = (parts.Update(p, states, n, self._is_cheaper_on_host(p)) for p, n in streamed)
            is_light = all(self._is_fused(p) and isinstance(store_of(p), Disk) for p, _ in streamed)
            with _on_one_thread() if is_light else nullcontext():
                parts.run_updates(updates, states, self._step_part, size)

    def _step_part(self, parameter: Tensor, part: Tensor) -> None:
        if self._scale is not None and part.grad is not None and store_of(parameter.grad):
            part.grad.mul_(self._scale.to(part.device))
        self._step(part, self._groups[id(parameter)])

    def _step(self, parameter: Tensor, group: dict[str, Any]) -> None:
        optimizer = self.wrapped
        with masters.standing_in(parameter, optimizer.state, self.has_masters) as updated:
            if type(optimizer) is optim.Adagrad and not optimizer.state[updated]:
                # In torch 2.11, only its constructor makes state.
                start = group["initial_accumulator_value"]
                twin = optim.Adagrad(
                    [group | {"params": [updated]}], initial_accumulator_value=start
                )
                optimizer.state[updated].update(twin.state[updated])
            groups, members = optimizer.param_groups, group["params"]
            try:
                optimizer.param_groups, group["params"] = [group], [updated]
                self._step_despite_an_interrupt(updated, group)
            finally:
                optimizer.param_groups, group["params"] = groups, members

    def _step_despite_an_interrupt(self, parameter: Tensor, group: dict[str, Any]) -> None:
        """Put off a `KeyboardInterrupt` that no signal has brought, if nothing was written yet.

        Only PyTorch's unfused updates are known to show all their writes in versions.
        """
        optimizer = self.wrapped

        def versions() -> list[int]:
            tensors = (parameter, *optimizer.state.get(parameter, {}).values())
            return [_torch.version(each) for each in tensors if torch.is_tensor(each)]

        shows_writes = isinstance(optimizer, ELEMENTWISE) and not group.get("fused")
        before = versions() if shows_writes else None
        try:
            optimizer.step()
        except KeyboardInterrupt as interrupt:
            if versions() != before:
                raise
            self._interrupt = interrupt
            optimizer.step()


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """One keeps up with a disk. The others would spin between parts, and slow a virtual one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
