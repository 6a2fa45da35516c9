"""Plans a pipeline for ranks and devices that are not here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lowtide.compiler.costs import Estimated
from lowtide.compiler.options import Options
from lowtide.distributed.pipeline.batch import Batch, Model
from lowtide.distributed.pipeline.options import Pipeline
from lowtide.distributed.pipeline.plan import PipelinePlan
from lowtide.distributed.pipeline.planner import Planner
from lowtide.errors import ArgumentError
from lowtide.ir import TensorType
from lowtide.offload.stored import become
from lowtide.runtime.loss import default_loss
from lowtide.target import Hardware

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
    compiler = Options(memory, False, False, False).compiler(model, Estimated(hardware))
    subject = Model.of(model, loss or default_loss, compiler, pipeline)
    args = () if isinstance(batch, Mapping) else (batch,) if torch.is_tensor(batch) else batch
    kwargs = batch if isinstance(batch, Mapping) else {}
    team, size = _SimulatedTeam(ranks), pipeline.device_bytes or _UNBOUNDED
    try:
        with torch.enable_grad():
            recorded = Batch(subject, args, kwargs, team.grid)
        try:
            planner = Planner(subject, None, team, lambda device: [(size, size)] * ranks)
            return planner.plan(recorded, None).plan
        finally:
            recorded.undo()
    finally:
        for tensor in subject.weights.from_meta:
            become(tensor, TensorType.of(tensor)._replace(device=torch.device("meta")).empty())


class _SimulatedTeam:
    """Ranks that this process plays one after another."""

    replica = 0

    def __init__(self, ranks: int) -> None:
        self.grid = [list(range(ranks))]

    def each(self, doing: str, work: Callable[[int], Any]) -> list[Any]:
        return [work(position) for position in self.grid[0]]
