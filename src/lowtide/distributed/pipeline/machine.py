"""The devices that the ranks really run on."""

from __future__ import annotations

import platform

import torch

from lowtide.backends import backend_for
from lowtide.compiler.build import Variant
from lowtide.compiler.compiler import Compiler
from lowtide.compiler.scheduler import costed
from lowtide.distributed.pipeline.batch import Batch
from lowtide.distributed.pipeline.bodies import Body
from lowtide.distributed.pipeline.fitting import Price
from lowtide.distributed.state.weights import Absent, Weights
from lowtide.distributed.transport import Links
from lowtide.ir import Program
from lowtide.lower import StepGraph
from lowtide.target import Target


class RealMachine:
    def __init__(self, links: Links, weights: Weights, device_bytes: int | None) -> None:
        self._links, self._weights, self._device_bytes = links, weights, device_bytes

    def target(self, device: torch.device) -> Target:
        return backend_for(device).target()

    def memory(self, device: torch.device) -> list[tuple[int, int]]:
        """Ranks on one device share it evenly. Each position gets the least of any replica."""

        def report(position: int) -> tuple[str, int, int]:
            backend = backend_for(device)
            present = sum(t.nbytes for t in self._weights.tensors if type(t) is not Absent)
            return f"{platform.node()} {backend.serial()}", backend.free_bytes(), present

        reports = self._links.each("measuring free memory", report)
        devices = [name for name, _, _ in reports]
        free = [count // devices.count(name) for name, count, _ in reports]
        whole = [self._device_bytes or count + report[2] for count, report in zip(free, reports)]
        ranks = len(self._links.pipeline)
        return [(min(free[i::ranks]), min(whole[i::ranks])) for i in range(ranks)]

    def price(self, batch: Batch, room: float, hurry: bool) -> Price:
        def price(body: Body, variant: Variant) -> StepGraph:
            part = next(each.part for each in batch.micro_batches if each.body is body)
            pairs = zip(body.program.inputs, batch.parts[part].bindings.inputs.values())
            tensors = {value: tensor for value, tensor in pairs if type(tensor) is not Absent}
            return costed(variant.storage, tensors, room, hurry)

        return price

    def library_bytes(self, compiler: Compiler, program: Program) -> int:
        compiler._allocate_blas(program, False)
        return compiler.library_bytes
