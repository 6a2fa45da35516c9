"""Asks the ranks how much memory their devices have."""

import platform

import torch

from lowtide.backends import backend_for
from lowtide.offload.absent import has_data
from lowtide.parameters.table import Parameters

RankMemory = list[tuple[int, int]]
"""For each place in the pipeline: the free bytes, and those with the model's counted as free."""


def rank_memory(table: Parameters, device_bytes: int | None, device: torch.device) -> RankMemory:
    """Ranks on one device share it evenly. Each place gets the least of any replica."""

    def report() -> tuple[str, int, int]:
        backend = backend_for(device)
        present = sum(param.stored.nbytes for param in table.params if has_data(param.stored))
        return f"{platform.node()} {backend.serial()}", backend.free_bytes(), present

    reports = table.ranks.each("measuring free memory", report)
    devices = [name for name, _, _ in reports]
    free = [count // devices.count(name) for name, count, _ in reports]
    whole = [device_bytes or count + report[2] for count, report in zip(free, reports)]
    ranks = len(table.ranks.stages)
    return [(min(free[i::ranks]), min(whole[i::ranks])) for i in range(ranks)]
