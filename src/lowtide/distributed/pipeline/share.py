"""One rank's share of a step: its stages, planned within its budget and lowered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lowtide.compiler import describe
from lowtide.distributed.pipeline.bodies import Body
from lowtide.distributed.pipeline.fitting import Fitting
from lowtide.distributed.pipeline.ledger import Way
from lowtide.distributed.pipeline.plan import RankPlan
from lowtide.distributed.pipeline.program import PipelineProgram
from lowtide.distributed.pipeline.results import result_bytes
from lowtide.distributed.pipeline.stages import Stage
from lowtide.distributed.pipeline.totals import gradient_bytes
from lowtide.ir import TensorType
from lowtide.lower import Code, generate
from lowtide.planner import Schedule
from lowtide.runtime.optimizer import InStepOptimizer
from lowtide.split import Split

_MOST_ALIVE = 20
_SMALL_INPUTS = 2048
"""The seeds and rows of one run."""


class Share:
    """`held` are the rank's weights. The host holds `born` bytes, and needed `read_peak`."""

    def __init__(
        self,
        pipeline: PipelineProgram,
        fitting: Fitting,
        held: dict[int, Tensor],
        optimizer: InStepOptimizer | None,
        born: int,
        read_peak: int,
    ) -> None:
        self._pipeline, self._read_peak = pipeline, read_peak
        self._fitting = fitting
        trained = {body.weights[value] for body in pipeline.bodies for value in body.trained}
        tensors = [tensor for number, tensor in held.items() if number in trained]
        self.trainable_bytes = sum(tensor.nbytes for tensor in tensors)
        self.weight_bytes = sum(tensor.nbytes for tensor in held.values())
        self._gradients = sum(gradient_bytes(TensorType.of(t), t.grad_dtype) for t in tensors)
        self._update = max((optimizer.workspace(t) or 0 for t in tensors if optimizer), default=0)
        rows = sum(body.program.inputs[-1].type.nbytes + _SMALL_INPUTS for body in pipeline.bodies)
        runs = sum(self._fitting.ledger.runs) // len(pipeline.bodies)
        self._fixed = self._gradients + born + result_bytes(pipeline.bodies) + runs * rows
        self._chosen: list[Way] = []

    def _peak(self, chosen: Sequence[Way]) -> int:
        jobs = self._fitting.ledger.peak(chosen)
        return max(self._fixed + max(jobs, self._update), self._read_peak)

    def plain_peak(self) -> int:
        return self._peak(self._fitting.plain())

    @property
    def splits(self) -> list[Split]:
        return [way.variant.strategy.split for way in self._chosen]

    def fit(self, budget: int | None, known: Sequence[Split] | None) -> dict[str, Any]:
        """Choose ways, and report on them in JSON. `known` are the splits of an earlier step."""
        fitting = self._fitting
        known = known if known and len(known) == len(fitting.jobs) else None
        chosen = fitting.lowest() if budget is None else fitting.within(budget - self._fixed, known)
        self._chosen, bodies = chosen, list(self._pipeline.stages)
        total = sum(runs * way.seconds.sum() for runs, way in zip(fitting.ledger.runs, chosen))
        once = sum(runs * way.graph.cost.sum() for runs, way in zip(fitting.ledger.runs, chosen))
        stages = dict.fromkeys(stage for _, stage in fitting.programs)
        summary = RankPlan(
            peak_bytes=self._peak(chosen),
            budget_bytes=budget,
            weight_bytes=self.weight_bytes,
            stages=[f"stage {s}: {_extent(self._pipeline.stages[bodies[0]][s])}" for s in stages],
            split=describe.split([piece for way in chosen for piece in way.variant.pieces]),
            recompute_share=max(float(1 - once / total), 0.0),
            alive=self._alive(),
        )
        reached = {
            body.weights[job.receivers[index].value]
            for (body, _), job, way in zip(fitting.programs, fitting.jobs, chosen)
            for index in way.variant.reached
            if index >= job.returned
        }
        seconds = [
            (bodies.index(body), stage, way.seconds.tolist())
            for (body, stage), way in zip(fitting.programs, chosen)
        ]
        is_over = budget is not None and summary.peak_bytes > budget
        floor = self._floor() if is_over else None
        return {"summary": summary, "reached": sorted(reached), "seconds": seconds, "floor": floor}

    def _alive(self) -> list[describe.Alive]:
        """At the peak of the largest job."""
        way = max(self._chosen, key=lambda way: np.max(way.nbytes))
        alone = Schedule.of(way.graph, way.order)
        waiting = self._fitting.ledger.peak(self._chosen) - alone.peak
        rows = describe.at_the_peak(way.variant.storage, way.graph, alone, 0)[1]
        rows += [describe.Alive(self._gradients, "gradients")]
        rows += [describe.Alive(waiting, "messages and other micro-batches")] * (waiting > 0)
        return describe.shortened(sorted(rows, reverse=True), _MOST_ALIVE)

    def _floor(self) -> str:
        if self._peak(self._chosen) == self._read_peak:
            return "That peak comes from computing a value that the model's Python reads."
        return f"At that peak it holds:\n{describe.as_lines(self._alive())}"

    def codes(self, find_nan: bool) -> dict[tuple[Body, int], Code]:
        pairs = zip(self._fitting.programs, self._chosen)
        return {
            each: generate(way.variant.storage, way.graph, way.order, find_nan)
            for each, way in pairs
        }


def _extent(stage: Stage) -> str:
    imported = {value for edge in stage.imports for value in edge.values}
    names = []
    for op in stage.ops:
        if any(v in imported or v.differentiable for v in op.operands) and op.origin.module:
            names.append(op.origin.module)
    return " to ".join(dict.fromkeys(names[:1] + names[-1:])) or "(top level)"
