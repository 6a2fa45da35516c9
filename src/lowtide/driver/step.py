"""`train_step`: forward, loss and backward as one program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.driver import chain
from lowtide.driver.call import Call
from lowtide.driver.compiler import Compiled
from lowtide.driver.execution import Execution
from lowtide.driver.joint import Job
from lowtide.driver.loss import checked, checked_scale, scalar_in
from lowtide.driver.optimizer import PromptOptimizer
from lowtide.driver.options import Options
from lowtide.driver.plan import Plan, Point
from lowtide.errors import ArgumentError
from lowtide.ir import Value


class TrainStep:
    def __init__(
        self,
        model: Callable[..., Any],
        loss: Callable[[Any], Any],
        optimizer: torch.optim.Optimizer | None,
        options: Options,
    ) -> None:
        self._compiler = options.compiler(model)
        self._model = model
        self._loss = loss
        self._optimizer = None if optimizer is None else PromptOptimizer(optimizer)
        self.loss_scale: float | Tensor = 1.0
        """Multiplies the gradients, not the returned loss."""
        self.plan: Plan | None = None
        """The plan last used."""

    def prepare(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Plan a step for these arguments, and leave the model as it was."""
        call = Call(self._compiler, self._model, self._forward, args, kwargs)
        try:
            return self._compile(call)[1].plan
        finally:
            call.recording.undo()

    def frontier(self, /, *args: Any, **kwargs: Any) -> list[Point]:
        """Peak against time over all budgets, from the lowest peak up. Changes nothing."""
        call = Call(self._compiler, self._model, self._forward, args, kwargs)
        try:
            return call.frontier(self._job(call))
        finally:
            call.recording.undo()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Add the gradients into `.grad`. Returns what the loss function did, detached."""
        call = Call(self._compiler, self._model, self._forward, args, kwargs)
        execution = None
        try:
            with _torch.plain_dispatch():
                try:
                    job, compiled = self._compile(call)
                    seed = self._seed(job.targets[0])
                    execution = Execution(
                        compiled, [*call.inputs(), seed], call.recording.callbacks
                    )
                    with torch.no_grad():
                        call.publish(execution, attach=lambda bases: {})
                except BaseException:
                    call.recording.undo()
                    raise
                prompt = self._optimizer if self._optimizer and call.is_foreseen() else None
                backward = _SeededBackward(execution, call.tensors, prompt)
                (end,) = chain.attach(
                    backward, [seed], call.tensors, job.receivers, compiled.deliveries
                )
            with _torch.no_autocast():
                end.backward(seed)
                if self._optimizer:
                    self._optimizer.finish()
        finally:
            if execution:
                execution.close()
        return call.recording.result

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            raise ArgumentError("a training step was called under no_grad or inference_mode")
        return checked(self._loss(self._model(*args, **kwargs)))

    def _job(self, call: Call) -> Job:
        recording = call.recording
        loss = scalar_in(recording.result)
        index = next(i for i, tensor in enumerate(recording.escaped) if tensor is loss)
        if self._optimizer:
            self._optimizer.refresh()
        return call.job([recording.program.outputs[index]], True, self._optimizer)

    def _compile(self, call: Call) -> tuple[Job, Compiled]:
        job = self._job(call)
        compiled = call.compile(job)
        self.plan = compiled.plan
        return job, compiled

    def _seed(self, loss: Value) -> Tensor:
        scale = checked_scale(self.loss_scale, self._optimizer is not None)
        seed = loss.type.packed().empty()
        return (
            seed.copy_(scale.detach().view(())) if isinstance(scale, Tensor) else seed.fill_(scale)
        )


class _SeededBackward:
    def __init__(
        self, execution: Execution, tensors: Sequence[Tensor], optimizer: PromptOptimizer | None
    ) -> None:
        self._execution, self._tensors, self._optimizer = execution, tensors, optimizer
        self._delivered: Sequence[int] = ()

    def start(self, tangents: Sequence[Tensor | None]) -> None:
        """The seed was an input."""

    def gradients(self, receivers: Sequence[int], finish: bool) -> list[Tensor | None]:
        """By now, autograd has put the gradients that it was last given into `.grad`."""
        if self._optimizer:
            self._optimizer.update(self._tensors[i] for i in self._delivered)
        self._delivered = receivers
        return self._execution.gradients(receivers, finish)
