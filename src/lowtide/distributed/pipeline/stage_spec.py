"""One stage on one micro-batch, as a program that pauses between its jobs.

    Import  forward  Export  Pause  backward  Export  Pause  weight gradients

`Import` gets the earlier stages' values, and the first `Pause` the later stages' gradients. What
one job leaves for another stays in the paused program, which frees it at its last use.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from lowtide.compiler.deliveries import GradTarget, publication
from lowtide.compiler.spec import StepSpec
from lowtide.distributed.pipeline.bodies import Body
from lowtide.distributed.pipeline.stages import Stage
from lowtide.errors import CaptureError
from lowtide.ir import Builder, Op, Program, Value, primitives
from lowtide.ir.requests import Export, Import, Pause
from lowtide.planner.traffic import Route
from lowtide.record import Trace
from lowtide.split import Split
from lowtide.split.sums import into_totals, total_type


@dataclass(frozen=True, eq=False)
class StageSpec(StepSpec):
    """A stage to compile. Inputs: the body's, the gradient totals, and a seed if it is the last."""

    returned: int
    """How many receivers are imports whose gradients go back. The trained weights follow them."""

    @staticmethod
    def of(body: Body, stage: Stage, routes: Mapping[int, Route] | None = None) -> StageSpec:
        """`routes` has the ways to the offloaded weights and their totals, by their numbers."""
        remote = {value: routes[n] for value, n in body.weights.items() if routes and n in routes}
        imports = tuple(value for edge in stage.imports for value in edge.values)
        returned = [value for edge in stage.imports for value in edge.gradients]
        builder = Builder()
        for value in stage.hollow:
            builder.blank(value.type)
            builder.ops[-1] = Op(builder.ops[-1].operator, builder.ops[-1].args, (value,))
        request = {"request": Import(), "operands": (), "types": tuple(v.type for v in imports)}
        ops = [Op(primitives.host, request, (imports,)), *builder.ops, *stage.ops]
        totals = [Value(total_type(value.type), stop_gradient=True) for value in body.trained]
        exports = [value for edge in stage.exports for value in edge.values]
        targets = dict.fromkeys(value for edge in stage.exports for value in edge.gradients)
        is_seeded = bool(stage.loss and body.trained)
        return StageSpec(
            trace=Trace(Program((*body.program.inputs, *totals), ops, ())),
            outputs=(),
            transient=(*exports, *stage.results.values()),
            targets=(stage.loss,) if stage.loss and is_seeded else tuple(targets),
            is_seeded=is_seeded,
            receivers=tuple(
                GradTarget(value, False, False, route=remote.get(value))
                for value in (*returned, *body.trained)
            ),
            remote=tuple(remote.items()),
            returned=len(returned),
        )

    def with_totals(
        self, program: Program, reached: list[int], split: Split
    ) -> tuple[Program, dict[int, Value]]:
        for gradient in program.outputs:
            if gradient.type.is_sparse:
                origin = program.producers()[gradient].origin
                raise CaptureError(f"a pipeline needs dense gradients; {origin} gives a sparse one")
        totals = self.forward.inputs[::-1]
        into = {
            at: totals[len(self.receivers) - 1 - index]
            for at, index in enumerate(reached)
            if index >= self.returned
        }
        return into_totals(program, into, publication(program)), {
            reached[at]: total for at, total in into.items()
        }

    def hand_over(
        self, program: Program, reached: list[int]
    ) -> tuple[Program, list[Value], dict[int, Value]]:
        at = publication(program)
        publish, builder = program.ops[at], Builder(program.ops[:at])
        builder.call(primitives.host, Export(), publish.args["operands"], ())
        pause = {**publish.args, "request": Pause(), "operands": ()}
        builder.ops += [Op(primitives.host, pause, publish.results), *program.ops[at + 1 :]]
        found = dict(zip(reached, program.outputs))
        gradients = [
            found.get(index) or builder.full(receiver.value.type, 0)
            for index, receiver in enumerate(self.receivers[: self.returned])
        ]
        builder.call(primitives.host, Export(), gradients, ())
        builder.call(primitives.host, Pause(), (), ())
        return Program(program.inputs, builder.ops, ()), list(program.outputs[len(found) :]), {}
