"""Plans a pipeline for ranks and devices that are not here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lowtide import _torch
from lowtide.distributed.pipeline.batch import Batch, Model
from lowtide.distributed.pipeline.plan import PipelinePlan
from lowtide.distributed.pipeline.planner import Planner
from lowtide.ir.placement import result_device
from lowtide.ranks.mesh import SimulatedRanks

UNBOUNDED = 2**60


def pipeline_plan(
    model: Model, args: Sequence[Any], kwargs: Mapping[str, Any], ranks: int
) -> PipelinePlan:
    table, size = model.step.table, model.options.device_bytes or UNBOUNDED
    table.ranks, table.is_pipeline = SimulatedRanks(ranks), True
    with table.off_meta(result_device(filter(torch.is_tensor, _torch.tree_leaves((args, kwargs))))):
        with torch.enable_grad():
            recorded = Batch(model, args, kwargs)
        try:
            return Planner(model, lambda device: [(size, size)] * ranks).plan(recorded).plan
        finally:
            recorded.undo()
