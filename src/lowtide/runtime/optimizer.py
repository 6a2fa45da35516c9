"""Runs the optimizer inside the backward, so that each gradient is freed right after its use."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim

from lowtide import _torch
from lowtide.errors import ArgumentError
from lowtide.runtime import masters
from lowtide.runtime.probe import is_per_parameter
from lowtide.target import allocated, piece_bytes

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD),
)
"""Optimizers with elementwise updates, which can update a large parameter in slices."""
_TEMPORARIES = 6
"""The assumed maximum number of parameter-sized temporaries in one update."""
_SCALAR_BYTES, _NORM_CHUNK = 64, 1 << 16
"""On a GPU, the norm of many tensors takes a partial sum for each chunk of so many elements."""
_GLOBAL_OPTIONS = ("max_grad_norm", "clip_grad_norm", "max_norm")

Clip = Callable[[list[Tensor], float], Tensor]
"""Clips these parameters' gradients to a norm, and returns the norm that they had."""


class InStepOptimizer:
    """Steps the user's optimizer one parameter at a time, as each gradient is complete."""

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
        self._optimizer, self._max_grad_norm = optimizer, max_grad_norm
        self._has_masters, self._has_accumulated = master_weights, False
        self.is_paused = False
        self.grad_norm: Tensor | None = None
        self._groups: dict[int, dict[str, Any]] = {}
        self.refresh()
        if not is_per_parameter(optimizer):
            raise _refusal(
                f"{type(optimizer).__name__}, whose update of one parameter depends on the "
                "others, as with global-norm clipping or a shared counter"
            )

    @property
    def waits(self) -> bool:
        """Whether updates wait for `finish`. After accumulating, sooner would lower no peak."""
        return self._max_grad_norm is not None or self.is_paused or self._has_accumulated

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def refresh(self) -> None:
        """Reread the parameter groups, and reject options that need all gradients at once."""
        optimizer = self._optimizer
        options = [
            key for key in _GLOBAL_OPTIONS if any(g.get(key) for g in optimizer.param_groups)
        ]
        if options:
            raise _refusal(f"the optimizer's own global-norm clipping ({options[0]})")
        if _torch.has_step_hooks(optimizer):
            raise _refusal("a hook on the optimizer's step, as for global-norm clipping")
        self._groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}

    def workspace(self, parameter: Tensor) -> int | None:
        """An update's temporary bytes, or None if the optimizer does not own `parameter`."""
        if id(parameter) not in self._groups:
            return None
        rows, size = self._rows_per_part(parameter), self._updated_bytes(parameter)
        size = size if rows is None else rows * size // len(parameter)
        copies = _TEMPORARIES + self._has_master(parameter)
        if self._is_fused(parameter):
            copies = 0
        device = parameter.device
        return copies * allocated(size, device) + 4 * allocated(_SCALAR_BYTES, device)

    def final_workspace(self, is_prompt: bool) -> int:
        """The workspace of `finish`. With `is_prompt`, it gets only gradients from earlier."""
        if self.is_paused:
            return 0
        left = [p for p in self._parameters() if not is_prompt or p.grad is not None]
        return max([self.clipping_bytes(), *(self.workspace(each) or 0 for each in left)])

    def clipping_bytes(self) -> int:
        if self._max_grad_norm is None or not (parameters := self._parameters()):
            return 0
        largest = max(parameters, key=Tensor.numel)
        sums = 8 * len(parameters) * (math.ceil(largest.numel() / _NORM_CHUNK) + 1)
        scalars = (len(parameters) + 8) * allocated(_SCALAR_BYTES, largest.device)
        return allocated(sums, largest.device) + scalars

    def _parameters(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def _has_master(self, parameter: Tensor) -> bool:
        state = self._optimizer.state.get(parameter, {})
        return masters.is_due(parameter, state, self._has_masters)

    def _updated_bytes(self, parameter: Tensor) -> int:
        is_wide = self._has_master(parameter)
        return parameter.numel() * masters.DTYPE.itemsize if is_wide else parameter.nbytes

    def _is_fused(self, parameter: Tensor) -> bool:
        """Whether the update is one kernel of PyTorch's that works in place."""
        is_asked_for = self._groups[id(parameter)].get("fused") and not self._has_master(parameter)
        return bool(is_asked_for) and type(self._optimizer) in _ELEMENTWISE

    def _rows_per_part(self, parameter: Tensor) -> int | None:
        size, most = self._updated_bytes(parameter), piece_bytes(parameter.device)
        if type(self._optimizer) not in _ELEMENTWISE or size <= most or self._is_fused(parameter):
            return None
        return max(most * len(parameter) // size, 1)

    def finish(self, clip: Clip = torch.nn.utils.clip_grad_norm_) -> None:
        """End a step: clip and apply the remaining gradients, unless they are to accumulate."""
        self._has_accumulated = self.is_paused
        if self.is_paused:
            return
        if self._max_grad_norm is not None:
            self.grad_norm = clip(self._parameters(), self._max_grad_norm)
        self.update(self._parameters())

    def discard(self) -> None:
        """Drop the remaining gradients after a failure, so the next step does not add to them."""
        self._has_accumulated = False
        for parameter in self._parameters():
            parameter.grad = None

    def update(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            group, gradient = self._groups.get(id(parameter)), parameter.grad
            if group is None or gradient is None:
                continue
            rows = None if gradient.is_sparse else self._rows_per_part(parameter)
            if self._has_master(parameter):
                with masters.standing_in(parameter, self._optimizer.state) as master:
                    if rows is None:
                        master.grad = masters.widened(gradient)
                        self._step(master, group)
                    else:
                        self._step_in_parts(master, group, gradient, rows, masters.widened)
            elif rows is None:
                self._step(parameter, group)
            else:
                self._step_in_parts(parameter, group, gradient, rows, Tensor.detach)
            parameter.grad = None

    def _step(self, parameter: Tensor, group: dict[str, Any]) -> None:
        optimizer = self._optimizer
        groups, members = optimizer.param_groups, group["params"]
        try:
            optimizer.param_groups, group["params"] = [group], [parameter]
            optimizer.step()
        finally:
            optimizer.param_groups, group["params"] = groups, members

    def _step_in_parts(
        self,
        parameter: Tensor,
        group: dict[str, Any],
        gradient: Tensor,
        rows: int,
        convert: Callable[[Tensor], Tensor],
    ) -> None:
        states = self._optimizer.state
        before = states.get(parameter, {})
        after = dict(before)
        for first in range(0, len(parameter), rows):
            span = slice(first, first + rows)
            part = parameter.detach()[span]
            part.grad = convert(gradient[span])
            # Step counters, unlike moments, must advance once for the whole parameter.
            given = {key: _part_of(entry, span) for key, entry in before.items()}
            states[part] = dict(given)
            try:
                self._step(part, group)
            finally:
                state = states.pop(part)
            for key, entry in state.items():
                if not _is_elementwise(entry):
                    after[key] = entry
                elif entry is not given.get(key):
                    if not _is_elementwise(after.get(key)):
                        after[key] = torch.empty_like(parameter, dtype=entry.dtype)
                    after[key][span] = entry
        if after:
            states[parameter].update(after)


def _is_elementwise(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dim() > 0


def _part_of(entry: Any, span: slice) -> Any:
    if _is_elementwise(entry):
        return entry[span]
    return entry.clone() if isinstance(entry, Tensor) else entry


def _refusal(what: str) -> ArgumentError:
    return ArgumentError(
        f"optimizer= cannot honour {what}: that needs all gradients at once, and each is used and "
        "freed as soon as it exists. To clip, pass max_grad_norm= to train_step. Otherwise step "
        "the optimizer after the call."
    )
