"""Plans a pipeline for ranks and devices that are not here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lowtide.compiler.compiler import Compiler
from lowtide.compiler.options import Options
from lowtide.distributed.pipeline.batch import Batch, Model
from lowtide.distributed.pipeline.fitting import Price
from lowtide.distributed.pipeline.options import Pipeline
from lowtide.distributed.pipeline.plan import PipelinePlan
from lowtide.distributed.pipeline.planner import Planner
from lowtide.distributed.state.weights import become
from lowtide.errors import ArgumentError
from lowtide.ir import Program, TensorType
from lowtide.runtime.loss import default_loss
from lowtide.target import Hardware, Target

_UNBOUNDED = 2**60


def simulate(
    model: Callable[..., Any],
    batch: Mapping[str, Any] | Sequence[Any] | torch.Tensor,
    *,
    ranks: int,
    hardware: Hardware,
    pipeline: Pipeline | None = None,
    memory: int | str = "auto",
    loss: Callable[[Any], Any] | None = None,
) -> PipelinePlan:
    """The plan that `train_step` would make, with estimated costs. It runs no layer.

    `batch` holds the model's arguments, by name or by position. `model` may be on the meta device.
    """
    if type(ranks) is not int or ranks < 1:
        raise ArgumentError(f"ranks={ranks!r} must be a positive whole number")
    if not isinstance(hardware, Hardware):
        raise ArgumentError(f"hardware= must be a lowtide.Hardware, not {type(hardware).__name__}")
    pipeline = pipeline or Pipeline()
    subject = Model.of(model, loss or default_loss, Options(memory, False, False, False), pipeline)
    args = () if isinstance(batch, Mapping) else (batch,) if torch.is_tensor(batch) else batch
    kwargs = batch if isinstance(batch, Mapping) else {}
    world = _World(ranks, hardware, pipeline.device_bytes or _UNBOUNDED)
    try:
        with torch.enable_grad():
            recorded = Batch(subject, args, kwargs, world.grid)
        try:
            return Planner(subject, None, world, world).plan(recorded, None).plan
        finally:
            recorded.undo()
    finally:
        for tensor in subject.weights.from_meta:
            become(tensor, TensorType.of(tensor)._replace(device=torch.device("meta")).empty())


class _World:
    replica = 0

    def __init__(self, ranks: int, hardware: Hardware, device_bytes: int) -> None:
        self.grid = [list(range(ranks))]
        self._hardware, self._device_bytes = hardware, device_bytes

    def each(self, doing: str, work: Callable[[int], Any]) -> list[Any]:
        return [work(position) for position in self.grid[0]]

    def target(self, device: torch.device) -> Target:
        return Target(device, self._hardware.rates, self._hardware.link)

    def memory(self, device: torch.device) -> list[tuple[int, int]]:
        return [(self._device_bytes, self._device_bytes)] * len(self.grid[0])

    def library_bytes(self, compiler: Compiler, program: Program) -> int:
        return 0

    def price(self, batch: Batch, room: float, hurry: bool) -> Price:
        return lambda _, form: form.storage.estimated(self._hardware.rates)
