"""Peak memory and step time of lowtide and its peers, as a Markdown table and a plot."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import lowtide
from benchmarks import peers
from benchmarks.meter import MIB, peak_bytes, seconds
from benchmarks.report import Row, plot, table
from benchmarks.workloads import Workload, load

TARGETS = {
    "gpt": (107, 1.0),
    "llama": (140, 0.8),
    "long": (105, 1.05),
    "t5": (80, 1.05),
    "vit": (75, 1.0),
    "resnet": (370, 0.85),
    "unet": (67, 0.85),
    "lora": (160, 1.15),
    "distilgpt2": (420, 1.25),
}
"""For each workload, a budget in MiB and the most time at it, as a multiple of eager's."""


def lowtide_step(workload: Workload, memory: int | str, **options: object) -> peers.Step:
    train = lowtide.train_step(workload.model, memory, **options)

    def step() -> None:
        train(**workload.batch)
        workload.model.zero_grad()

    return step


def compare(name: str, chosen: list[str], rounds: int) -> list[Row]:
    """Each round runs every runner once, so that the machine's drift cancels."""
    steps, rows = {}, {}

    def add(runner: str, step: peers.Step, budget: int | None = None) -> None:
        steps[runner], first = step, seconds(step)
        rows[runner] = Row(name, runner, peak_bytes(step) / MIB, 0.0, first)
        if budget and rows[runner].peak > budget:
            sys.exit(f"{name} took {rows[runner].peak} MiB of a budget of {budget}")

    torch.compiler.reset()
    add("eager", peers.eager(load(name)))
    for peer in chosen:
        try:
            add(peer, peers.PEERS[peer](load(name)))
        except peers.NotApplicable:
            continue
    budgets = {"lowtide": TARGETS[name][0]}
    if "compile" in rows:
        budgets["lowtide at compile's peak"] = int(rows["compile"].peak)
    for runner, budget in budgets.items():
        add(runner, lowtide_step(load(name), budget * MIB), budget)
    times = [{runner: seconds(step) for runner, step in steps.items()} for _ in range(rounds)]
    return [
        row._replace(time=statistics.median(each[runner] / each["eager"] for each in times))
        for runner, row in rows.items()
    ]


def with_optimizer() -> None:
    workload = load("distilgpt2")
    step = lowtide_step(
        workload, "300MiB", optimizer=torch.optim.AdamW(workload.model.parameters())
    )
    step()  # The optimizer makes its state.
    gradients = sum(p.nbytes for p in workload.model.parameters()) / MIB
    print(f"{peak_bytes(step) / MIB:.0f} of 300 MiB; the gradients alone take {gradients:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=TARGETS, default=list(TARGETS)[:-1])
    parser.add_argument("--peers", nargs="*", choices=peers.PEERS, default=list(peers.PEERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    parser.add_argument("--optimizer", action="store_true", help="only distilgpt2, AdamW inside")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if args.optimizer:
        return with_optimizer()
    rows = []
    with tempfile.TemporaryDirectory() as cold:
        os.environ.update(LOWTIDE_CACHE_DIR=cold, TORCHINDUCTOR_CACHE_DIR=cold)
        for name in args.workloads:
            rows += (new := compare(name, args.peers, args.rounds))
            print(*new, sep="\n", file=sys.stderr, flush=True)
    print(table(rows, {name: target for name, (_, target) in TARGETS.items()}))
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
