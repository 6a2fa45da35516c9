"""A whole pipelined step: its stages, its messages and each rank's instructions."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from lowtide.distributed.pipeline.bodies import Body
from lowtide.distributed.pipeline.layout import StageLayout
from lowtide.distributed.pipeline.memory_model import PAUSED, RUNNING, USES, RankMemoryModel
from lowtide.distributed.pipeline.profile import Profile
from lowtide.distributed.pipeline.stages import Backbone, Stage
from lowtide.ir import TensorType
from lowtide.schedules import BACKWARD, FORWARD, WEIGHTS, Job, Load, Message
from lowtide.schedules.instructions import Verb, instructions
from lowtide.schedules.orders import timetable
from lowtide.schedules.validation import validate
from lowtide.target import Target, allocated


class PipelineProgram:
    """The micro-batches cut into stages under one layout. Every rank derives the same one."""

    def __init__(
        self, bodies: Sequence[Body], layout: StageLayout, names: Sequence[str], target: Target
    ) -> None:
        self.bodies = bodies
        """The forward of each micro-batch."""
        self.stages: dict[Body, list[Stage]] = {}
        loads = {}
        for body in dict.fromkeys(bodies):
            backbone = Backbone(body)
            borders = layout.borders(backbone, names)
            self.stages[body] = stages = backbone.cut(borders)
            loads[body] = Load(Profile(backbone, target).seconds(borders), _inboxes(stages))
        self.loads = [loads[body] for body in bodies]
        table = timetable(layout.schedule, layout.ranks, layout.chunks, self.loads, target.link)
        self.table = table if bodies[0].trained else table.forward_only()
        self.instructions = instructions(self.table, self.loads, target.link)
        validate(self.table, self.loads, self.instructions)

    def programs(self, rank: int) -> Counter[tuple[Body, int]]:
        """The bodies and stages that a rank runs, and how often."""
        stages = [stage for stage, holder in enumerate(self.table.placement) if holder == rank]
        return Counter((body, stage) for body in self.bodies for stage in stages)

    def contents(self, message: Message) -> list[TensorType]:
        source, target = message.source.stage, message.target.stage
        imports = self.stages[self.bodies[message.source.micro_batch]][max(source, target)].imports
        edge = next(edge for edge in imports if edge.source == min(source, target))
        if source < target:
            return [value.type for value in edge.values]
        return [value.type.packed() for value in edge.gradients]

    def memory_model(self, rank: int, gradients: int, results: int, update: int) -> RankMemoryModel:
        """A rank's memory, from its instructions and the bytes that it holds beside its stages."""
        programs, kinds = self.programs(rank), self.table.kinds
        number = {program: i for i, program in enumerate(programs)}
        sent: dict[Job, int] = defaultdict(int)
        for job in (job for own in self.table.jobs for job in own):
            for message in self.loads[job.micro_batch].messages_for(job):
                sent[message.source] += message.nbytes
        counts, messages = np.zeros((len(programs), USES), dtype=np.int64), 0
        moments = [[0, *counts.flat]]
        for verb, subject in self.instructions[rank]:
            if verb is Verb.RUN:
                own = counts[number[self.bodies[subject.micro_batch], subject.stage]]
                turn, load = kinds.index(subject.kind), self.loads[subject.micro_batch]
                messages += sent[subject] - sum(
                    message.nbytes for message in load.messages_for(subject)
                )
                own[PAUSED + turn - 1] -= turn > 0
                is_last = subject.kind == kinds[-1]
                for part in range(turn, PAUSED if is_last else turn + 1):
                    own[RUNNING + part] += 1
                    moments.append([messages, *counts.flat])
                    own[RUNNING + part] -= 1
                if not is_last:
                    own[PAUSED + turn] += 1
            elif verb is Verb.RECEIVE:
                messages += subject.nbytes
                moments.append([messages, *counts.flat])
            elif verb is Verb.AWAIT and self.table.placement[subject.source.stage] == rank:
                messages -= subject.nbytes
        distinct = np.unique(moments, axis=0)
        uses = distinct[:, 1:].reshape(len(distinct), len(programs), USES)
        runs, defers = list(programs.values()), WEIGHTS in kinds
        return RankMemoryModel(rank, distinct[:, 0], uses, runs, gradients, results, update, defers)


def size_of(types: Iterable[TensorType]) -> int:
    return sum(allocated(kind.nbytes, kind.device) for kind in types)


def _inboxes(stages: Sequence[Stage]) -> dict[tuple[str, int], list[tuple[int, int]]]:
    inboxes = defaultdict(list)
    for source, target, values, gradients in (edge for stage in stages for edge in stage.imports):
        if values:
            inboxes[FORWARD, target].append((source, size_of(v.type for v in values)))
        if gradients:
            inboxes[BACKWARD, source].append((target, size_of(v.type.packed() for v in gradients)))
    return dict(inboxes)
