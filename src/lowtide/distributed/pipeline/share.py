"""One rank's share of a step: its stages, planned within its budget and lowered."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lowtide.compiler import describe
from lowtide.compiler.budget import Limits
from lowtide.distributed.pipeline.bodies import Body
from lowtide.distributed.pipeline.memory_model import StageCandidate
from lowtide.distributed.pipeline.plan import RankPlan
from lowtide.distributed.pipeline.program import PipelineProgram
from lowtide.distributed.pipeline.results import result_bytes
from lowtide.distributed.pipeline.stage_spec import StageSpec
from lowtide.distributed.pipeline.stages import Stage
from lowtide.distributed.pipeline.totals import gradient_bytes
from lowtide.ir import TensorType
from lowtide.lower import Code, generate
from lowtide.parameters.optimizer.in_step import InStepOptimizer

_SMALL_INPUTS = 2048
"""The bytes of one run's seeds."""


class Share:
    """A rank's specs and memory model for the search, and what it makes of the result."""

    def __init__(
        self,
        pipeline: PipelineProgram,
        rank: int,
        weights: dict[int, Tensor],
        optimizer: InStepOptimizer | None,
    ) -> None:
        self._pipeline, self._programs, bodies = pipeline, pipeline.programs(rank), pipeline.bodies
        self.specs = [StageSpec.of(body, pipeline.stages[body][s]) for body, s in self._programs]
        numbers = {body.weights[value] for body in bodies for value in body.trained}
        trained = [tensor for number, tensor in weights.items() if number in numbers]
        self.trainable_bytes = sum(tensor.nbytes for tensor in trained)
        self.weight_bytes = sum(tensor.nbytes for tensor in weights.values())
        rows = sum(body.program.inputs[-1].type.nbytes + _SMALL_INPUTS for body in bodies)
        self.memory_model = pipeline.memory_model(
            rank,
            gradients=sum(gradient_bytes(TensorType.of(t), t.grad_dtype) for t in trained),
            results=result_bytes(bodies) + self._programs.total() // len(bodies) * rows,
            update=max(
                [optimizer.clipping_bytes(), *(optimizer.workspace(t) or 0 for t in trained)]
            )
            if optimizer
            else 0,
        )

    def report(self, chosen: Sequence[StageCandidate], limits: Limits) -> dict[str, Any]:
        """What the other ranks need to know of this one's plan, as JSON."""
        memory_model, bodies = self.memory_model, list(self._pipeline.stages)
        total = sum(runs * each.seconds.sum() for runs, each in zip(memory_model.runs, chosen))
        once = sum(runs * each.graph.cost.sum() for runs, each in zip(memory_model.runs, chosen))
        stages = dict.fromkeys(stage for _, stage in self._programs)
        summary = RankPlan(
            peak_bytes=limits.peak(memory_model.peak(chosen)),
            budget_bytes=limits.budget.bytes,
            weight_bytes=self.weight_bytes,
            stages=[f"stage {s}: {_extent(self._pipeline.stages[bodies[0]][s])}" for s in stages],
            split=describe.split([piece for each in chosen for piece in each.variant.pieces]),
            recompute_share=max(float(1 - once / total), 0.0),
            alive=memory_model.at_the_peak(chosen, limits.held)[1],
        )
        reached = {
            body.weights[spec.receivers[index].value]
            for (body, _), spec, each in zip(self._programs, self.specs, chosen)
            for index in each.variant.reached
            if index >= spec.returned
        }
        seconds = [
            (bodies.index(body), stage, each.seconds.tolist())
            for (body, stage), each in zip(self._programs, chosen)
        ]
        return {"summary": summary, "reached": sorted(reached), "seconds": seconds}

    def codes(
        self, chosen: Sequence[StageCandidate], find_nan: bool
    ) -> dict[tuple[Body, int], Code]:
        return {
            program: generate(each.variant.storage, each.graph, each.schedule, find_nan)
            for program, each in zip(self._programs, chosen)
        }


def _extent(stage: Stage) -> str:
    """The first and the last module of a stage."""
    imported = {value for edge in stage.imports for value in edge.values}
    names = []
    for op in stage.ops:
        if any(v in imported or v.differentiable for v in op.operands) and op.origin.module:
            names.append(op.origin.module)
    return " to ".join(dict.fromkeys(names[:1] + names[-1:])) or "(top level)"
