"""Asks the ranks how much memory their devices have."""

import platform

import torch

from lowtide.backends import backend_for
from lowtide.offload.absent import Absent
from lowtide.parameters.table import Weights
from lowtide.ranks.transport import Links

RankMemory = list[tuple[int, int]]
"""For each position in the pipeline: the free bytes, and those with the model's counted as free."""


def rank_memory(
    links: Links, weights: Weights, device_bytes: int | None, device: torch.device
) -> RankMemory:
    """Ranks on one device share it evenly. Each position gets the least of any replica."""

    def report(position: int) -> tuple[str, int, int]:
        backend = backend_for(device)
        present = sum(t.nbytes for t in weights.tensors if not isinstance(t, Absent))
        return f"{platform.node()} {backend.serial()}", backend.free_bytes(), present

    reports = links.each("measuring free memory", report)
    devices = [name for name, _, _ in reports]
    free = [count // devices.count(name) for name, count, _ in reports]
    whole = [device_bytes or count + report[2] for count, report in zip(free, reports)]
    ranks = len(links.pipeline)
    return [(min(free[i::ranks]), min(whole[i::ranks])) for i in range(ranks)]
