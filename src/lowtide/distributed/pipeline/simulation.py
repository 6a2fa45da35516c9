"""Plans a pipeline for ranks and devices that are not here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lowtide.distributed.pipeline.batch import Batch, Model
from lowtide.distributed.pipeline.plan import PipelinePlan
from lowtide.distributed.pipeline.planner import Planner

UNBOUNDED = 2**60


def pipeline_plan(
    model: Model, args: Sequence[Any], kwargs: Mapping[str, Any], ranks: int
) -> PipelinePlan:
    team, size = _SimulatedTeam(ranks), model.options.device_bytes or UNBOUNDED
    try:
        with torch.enable_grad():
            recorded = Batch(model, args, kwargs, team.grid)
        try:
            planner = Planner(model, None, team, lambda device: [(size, size)] * ranks)
            return planner.plan(recorded, None).plan
        finally:
            recorded.undo()
    finally:
        model.weights.return_to_meta()


class _SimulatedTeam:
    """Ranks that this process plays one after another."""

    replica = 0

    def __init__(self, ranks: int) -> None:
        self.grid = [list(range(ranks))]

    def each(self, doing: str, work: Callable[[int], Any]) -> list[Any]:
        return [work(position) for position in self.grid[0]]
