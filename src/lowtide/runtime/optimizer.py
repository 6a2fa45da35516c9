"""Runs the optimizer inside the backward, so that each gradient is freed right after its use."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, optim

from lowtide import _torch
from lowtide.errors import ArgumentError
from lowtide.runtime.probe import is_per_parameter
from lowtide.target import allocated, piece_bytes

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD),
)
"""Optimizers with elementwise updates, which can update a large parameter in slices."""
_TEMPORARIES = 6
"""The assumed maximum number of parameter-sized temporaries in one update."""
_GLOBAL_OPTIONS = ("max_grad_norm", "clip_grad_norm", "max_norm")


class InStepOptimizer:
    """Steps the user's optimizer one parameter at a time, as each gradient is complete."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        if not isinstance(optimizer, optim.Optimizer):
            raise ArgumentError(f"optimizer= must be an Optimizer, not {type(optimizer).__name__}")
        self._optimizer = optimizer
        self._groups: dict[int, dict[str, Any]] = {}
        self.refresh()
        if not is_per_parameter(optimizer):
            raise _refusal(
                f"{type(optimizer).__name__}, whose update of one parameter depends on the "
                "others, as with global-norm clipping or a shared counter"
            )

    def refresh(self) -> None:
        """Reread the parameter groups, and reject options that need all gradients at once."""
        optimizer = self._optimizer
        options = [
            key for key in _GLOBAL_OPTIONS if any(g.get(key) for g in optimizer.param_groups)
        ]
        if options:
            raise _refusal(f"global-norm clipping ({options[0]})")
        if _torch.has_step_hooks(optimizer):
            raise _refusal("a hook on the optimizer's step, as for global-norm clipping")
        self._groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}

    def workspace(self, parameter: Tensor) -> int | None:
        """An update's temporary bytes, or None if the optimizer does not own `parameter`."""
        if id(parameter) not in self._groups:
            return None
        rows = self._rows_per_part(parameter)
        size = parameter.nbytes if rows is None else rows * parameter.nbytes // len(parameter)
        return _TEMPORARIES * allocated(size, parameter.device) + 4 * allocated(
            64, parameter.device
        )

    def final_workspace(self, is_prompt: bool) -> int:
        """The workspace of `finish`. With `is_prompt`, it gets only gradients from earlier."""
        left = (p for p in self._parameters() if not is_prompt or p.grad is not None)
        return max((self.workspace(parameter) or 0 for parameter in left), default=0)

    def _parameters(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def _rows_per_part(self, parameter: Tensor) -> int | None:
        is_fused = self._groups[id(parameter)].get("fused")
        most = piece_bytes(parameter.device)
        if type(self._optimizer) not in _ELEMENTWISE or is_fused or parameter.nbytes <= most:
            return None
        return max(most * len(parameter) // parameter.nbytes, 1)

    def finish(self) -> None:
        """Apply the remaining gradients, such as those from before the step."""
        self.update(self._parameters())

    def discard(self) -> None:
        """Drop the remaining gradients after a failure, so the next step does not add to them."""
        for parameter in self._parameters():
            parameter.grad = None

    def update(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if id(parameter) not in self._groups or parameter.grad is None:
                continue
            rows = self._rows_per_part(parameter)
            if rows is None or parameter.grad.is_sparse:
                self._step(parameter, self._groups[id(parameter)])
            else:
                self._step_in_parts(parameter, parameter.grad, rows)
            parameter.grad = None

    def _step(self, parameter: Tensor, group: dict[str, Any]) -> None:
        optimizer = self._optimizer
        groups, members = optimizer.param_groups, group["params"]
        try:
            optimizer.param_groups, group["params"] = [group], [parameter]
            optimizer.step()
        finally:
            optimizer.param_groups, group["params"] = groups, members

    def _step_in_parts(self, parameter: Tensor, gradient: Tensor, rows: int) -> None:
        states = self._optimizer.state
        before = states.get(parameter, {})
        after = dict(before)
        for first in range(0, len(parameter), rows):
            span = slice(first, first + rows)
            part = parameter.detach()[span]
            part.grad = gradient[span]
            # Step counters, unlike moments, must advance once for the whole parameter.
            given = {key: _part_of(entry, span) for key, entry in before.items()}
            states[part] = dict(given)
            try:
                self._step(part, self._groups[id(parameter)])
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
        "freed as soon as it exists. Step the optimizer after the call instead."
    )
