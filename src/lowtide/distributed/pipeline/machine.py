"""The devices that the ranks really run on."""

from __future__ import annotations

import platform

import torch

from lowtide.compiler.budget import free_bytes
from lowtide.compiler.compiler import Compiler
from lowtide.compiler.scheduler import costed
from lowtide.compiler.variants import Variant
from lowtide.distributed.pipeline.batch import Batch
from lowtide.distributed.pipeline.bodies import Body
from lowtide.distributed.pipeline.fitting import Price
from lowtide.distributed.pipeline.profile import Hardware
from lowtide.distributed.state.weights import Absent, Weights
from lowtide.distributed.transport import Links
from lowtide.ir import Program
from lowtide.ir.placement import main_device
from lowtide.lower import StepGraph


class RealMachine:
    def __init__(self, links: Links, weights: Weights, device_bytes: int | None) -> None:
        self._links, self._weights, self._device_bytes = links, weights, device_bytes

    def hardware(self, device: torch.device) -> Hardware:
        return Hardware.usual(device)

    def memory(self, device: torch.device) -> list[tuple[int, int]]:
        """Ranks on one device share it evenly. Each position gets the least of any replica."""

        def report(position: int) -> tuple[str, int, int]:
            name = (
                torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else device
            )
            present = sum(t.nbytes for t in self._weights.tensors if type(t) is not Absent)
            return f"{platform.node()} {name}", free_bytes(device), present

        reports = self._links.each("measuring free memory", report)
        devices = [name for name, _, _ in reports]
        free = [count // devices.count(name) for name, count, _ in reports]
        whole = [self._device_bytes or count + report[2] for count, report in zip(free, reports)]
        ranks = len(self._links.pipeline)
        return [(min(free[i::ranks]), min(whole[i::ranks])) for i in range(ranks)]

    def price(self, batch: Batch, room: float, hurry: bool) -> Price:
        def price(body: Body, variant: Variant) -> StepGraph:
            part = next(each.part for each in batch.micro_batches if each.body is body)
            pairs = zip(body.program.inputs, batch.parts[part].recording.program.state.values())
            tensors = {value: tensor for value, tensor in pairs if type(tensor) is not Absent}
            return costed(variant.storage, tensors, room, hurry)

        return price

    def library_bytes(self, compiler: Compiler, program: Program) -> int:
        compiler.blas.allocate(program.ops, main_device(program), on_autograd_s_thread=False)
        return compiler.blas.nbytes
