"""Pipelines on two ranks of one thread each, beside the whole batch in eager on one thread."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import lowtide
from benchmarks.hand_cut import hand_cut
from benchmarks.meter import MIB, peak_bytes, seconds
from benchmarks.peers import on_eagers_matmul
from benchmarks.report import line
from benchmarks.runners import restart_keeping_the_heap
from benchmarks.workloads import Workload, load

SETTINGS = {"llama": (4, 150, 1.85), "vit": (8, 90, 1.8)}
"""Micro-batches, the budget in MiB, and the target speed-up."""


def measure(workload: Workload, run: Callable[[], object], pairs: int) -> tuple[str, int]:
    def step() -> None:
        workload.model.zero_grad()
        run()
        dist.barrier()

    def speedup() -> float:
        workload.model.zero_grad()
        alone = seconds(workload.step) if dist.get_rank() == 0 else 0.0
        dist.barrier()
        return alone / seconds(step)

    peak = torch.tensor(peak_bytes(lambda: (step(), step())))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return f"{statistics.median(speedup() for _ in range(pairs)):.2f}", round(int(peak) / MIB)


def main() -> None:
    restart_keeping_the_heap()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--schedules", nargs="+", default=["auto"])
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    row = lambda *cells: dist.get_rank() or print(line(*cells), flush=True)  # noqa: E731
    row("workload", "runner", "speed-up", "peak MiB a rank", "notes")
    row(*["---"] * 5)
    for name in args.workloads:
        (count, budget, target), workload = SETTINGS[name], load(name)
        peer = hand_cut(name, workload, 4)
        row(name, "hand-cut 1F1B", *measure(workload, peer, args.pairs), "")
        for schedule in args.schedules:
            pipeline = lowtide.Pipeline(schedule, count)
            step = lowtide.train_step(workload.model, budget * MIB, pipeline=pipeline)
            with on_eagers_matmul():
                figures = measure(workload, partial(step, **workload.batch), args.pairs)
            row(name, f"lowtide at {budget}", *figures, f"{step.plan.schedule}; target {target}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
