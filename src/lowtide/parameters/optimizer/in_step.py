"""Runs the optimizer inside the backward, so that each gradient is freed right after its use."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, optim

from lowtide import _torch
from lowtide.errors import ArgumentError, LowtideError, OffloadError
from lowtide.offload import store_of
from lowtide.parameters.clipping import Clipping
from lowtide.parameters.optimizer import masters
from lowtide.parameters.optimizer.independence import Independence, Inspector, is_wrapped
from lowtide.parameters.optimizer.sizes import UpdateSizes
from lowtide.parameters.optimizer.updates import Updates
from lowtide.parameters.table import Parameters
from lowtide.support.interrupts import interrupts_held
from lowtide.support.patching import replaced

_GLOBAL_OPTIONS = ("max_grad_norm", "clip_grad_norm", "max_norm")
DROPPED = "The gradients of earlier calls were dropped too. Begin this accumulation again."


class InStepOptimizer:
    """Steps the user's optimizer one parameter at a time, as each gradient is complete.

    One that does not allow that gets a single ordinary `step()` after the backward.
    """

    def __init__(
        self,
        table: Parameters,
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
        table.optimizer, table.has_masters = optimizer, master_weights
        table.clips = max_grad_norm is not None
        self.wrapped, self._max_grad_norm = optimizer, max_grad_norm
        self.sizes, self.clipping = UpdateSizes(table, optimizer), Clipping(table)
        self.updates = Updates(optimizer, self.sizes, self.clipping, master_weights)
        self.has_accumulated = False
        self.is_paused = False
        self.caller_updates = False
        """Whether the caller runs `clip` and `update` itself, after the step."""
        self.is_half_updated = False
        """Whether updates have begun and not ended. Between steps, a failure has cut them short."""
        self._is_in_step = False
        self.grad_norm: Tensor | None = None
        self._inspector, self._independence = Inspector(optimizer), Independence.NONE
        self.coupling = ""
        """Why the optimizer needs all gradients at once, if it may."""
        self.refresh()
        if master_weights:
            masters.keep_through_loading(optimizer)

    @property
    def waits(self) -> bool:
        """Whether updates wait for `finish`. After accumulating, sooner would lower no peak."""
        return self.may_clip or self.is_paused or self.has_accumulated or bool(self.coupling)

    @property
    def may_clip(self) -> bool:
        return self._max_grad_norm is not None or self.caller_updates

    @property
    def has_state(self) -> bool:
        return any(not isinstance(state, dict) or state for state in self.wrapped.state.values())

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
        self._independence = self._inspector.independence()
        self.sizes.groups = {id(p): group for group in groups for p in group["params"]}
        self.coupling = ""
        if options := [key for key in _GLOBAL_OPTIONS if any(g.get(key) for g in groups)]:
            self.coupling = f"the optimizer's own global-norm clipping ({options[0]})"
        elif _torch.has_step_hooks(optimizer):
            self.coupling = "a hook on the optimizer's step, as for global-norm clipping,"
        elif is_wrapped(optimizer):
            self.coupling = "a function in the place of the optimizer's own step,"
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
        for state in (state for state in self.wrapped.state.values() if isinstance(state, dict)):
            if any(isinstance(entry, Tensor) and entry.is_meta for entry in state.values()):
                state.clear()

    def final_workspace(self, updates_early: bool) -> int:
        """The workspace of `finish`. With `updates_early`, it gets only what that leaves out."""
        if self.is_paused:
            return 0
        parameters = self.parameters()
        clipping = self.clipping.workspace(parameters) if self.may_clip else 0
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        if self.coupling:
            return max(clipping, self.sizes.ordinary_workspace(trained))
        left = [p for p in trained if not updates_early or p.grad is not None or store_of(p)]
        return max([clipping, *(self.sizes.workspace(parameter) or 0 for parameter in left)])

    def parameters(self) -> list[Tensor]:
        return [p for group in self.wrapped.param_groups for p in group["params"]]

    def finish(self, room: int = 0) -> None:
        """End a step: clip and apply the remaining gradients, unless they are to accumulate.

        Small weights share a call as far as so much `room` allows.
        """
        self.has_accumulated = self.is_paused
        if self.is_paused or self.caller_updates:
            return
        if self._max_grad_norm is not None:
            self.grad_norm = self.clipping.clip(self.parameters(), self._max_grad_norm)
        self.update(self.parameters(), room)

    def discard(self, error: BaseException | None = None) -> None:
        """Drop the gradients after a failure or a load, so the next step does not add to them."""
        if error and self.has_accumulated:
            error.add_note(DROPPED)
        self.has_accumulated, self.clipping.scale = False, None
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
        self.updates.interrupt = None
        with (
            interrupts_held(when=lambda: self.is_half_updated),
            replaced(self, "_is_in_step", True),
        ):
            yield
            if self.is_half_updated:
                self.is_half_updated = False
                self.clipping.scale, self.clipping.norms = None, {}
        if self.updates.interrupt:
            raise self.updates.interrupt

    def update(self, parameters: Iterable[Tensor], room: int = 0) -> None:
        if due := [p for p in parameters if id(p) in self.sizes.groups and p.grad is not None]:
            if not self._is_in_step:
                self.check_is_whole()
            with self.all_or_none():
                self.is_half_updated = True
                if self.coupling:
                    self.updates.at_once(due)
                else:
                    self.updates.one_by_one(due, room)
