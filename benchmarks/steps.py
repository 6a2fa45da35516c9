"""Peak memory and step time of lowtide and its peers, as a Markdown table."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile

import torch
import transformers

import lowtide
from benchmarks import peers
from benchmarks.meter import MIB, peak_bytes, seconds, time_ratio
from benchmarks.workloads import WORKLOADS, load

TARGETS = {
    "gpt": {214: 1.2, 107: 1.3},
    "llama": {520: 1.05, 140: 1.05},
    "long": {105: 1.3},
    "vit": {228: 1.08, 75: 1.25},
    "t5": {608: 1.05, 125: 1.25},
    "resnet": {370: 1.12},
    "unet": {392: 1.05, 125: 0.95},
    "distilgpt2": {616: 1.25, 420: 1.25},
    "lora": {160: 1.4},
}
"""For each workload, budgets in MiB and the most time at each, as a multiple of eager's."""
WITH_OPTIMIZER = {"distilgpt2": [300]}
COLUMNS = ("workload", "runner", "peak MiB", "time / eager", "first step s", "notes")


def show(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def measure(step: peers.Step, baseline: peers.Step, pairs: int) -> tuple[int, float, float]:
    first = seconds(step)
    return peak_bytes(step), time_ratio(step, baseline, pairs), first


def run_peer(name: str, peer: str, baseline: peers.Step, pairs: int) -> None:
    try:
        peak, ratio, first = measure(peers.PEERS[peer](load(name)), baseline, pairs)
    except peers.NotApplicable as reason:
        show(name, peer, "", "", "", reason)
    else:
        show(name, peer, round(peak / MIB), f"{ratio:.2f}", f"{first:.1f}", "")


def run_lowtide(name: str, budget: int, baseline: peers.Step, pairs: int) -> bool:
    """Whether the budget held."""
    workload = load(name)
    train = lowtide.train_step(workload.model, memory=budget * MIB)

    def step() -> None:
        train(**workload.batch)
        workload.model.zero_grad()

    with tempfile.TemporaryDirectory() as os.environ["LOWTIDE_CACHE_DIR"]:
        peak, ratio, first = measure(step, baseline, pairs)
    plan, target = train.plan, TARGETS[name].get(budget)
    took = min(seconds(step) for _ in range(2))
    notes = (
        f"predicted {plan.peak_bytes / peak:.3f} of the peak, {plan.seconds / took:.2f} of the time"
    )
    if target:
        notes += f"; target {target}" + " MISSED" * (ratio > target)
    show(name, f"lowtide at {budget}", round(peak / MIB), f"{ratio:.2f}", f"{first:.1f}", notes)
    return peak <= budget * MIB


def run_with_optimizer(name: str, budget: int) -> bool:
    workload = load(name)
    optimizer = torch.optim.AdamW(workload.model.parameters())
    train = lowtide.train_step(workload.model, memory=budget * MIB, optimizer=optimizer)
    train(**workload.batch)  # The optimizer makes its state.
    peak = peak_bytes(lambda: train(**workload.batch))
    gradients = sum(p.nbytes for p in workload.model.parameters()) / MIB
    notes = f"the gradients alone take {gradients:.0f}"
    show(name, f"lowtide at {budget}, AdamW inside", round(peak / MIB), "", "", notes)
    return peak <= budget * MIB


def main() -> int:
    runners = ["lowtide", "optimizer", *peers.PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=runners, default=runners)
    parser.add_argument("--budgets", nargs="+", type=int, help="MiB; by default the targets'")
    parser.add_argument("--pairs", type=int, default=5, help="alternating timings for each ratio")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    show(*COLUMNS)
    show(*["---"] * len(COLUMNS))
    held = []
    for name in args.workloads:
        baseline = peers.eager(load(name))
        first, peak = seconds(baseline), peak_bytes(baseline)
        show(name, "eager", round(peak / MIB), "1.00", f"{first:.1f}", f"{seconds(baseline):.2f} s")
        for peer in args.peers:
            if peer == "lowtide":
                budgets = args.budgets or TARGETS[name]
                held += [run_lowtide(name, budget, baseline, args.pairs) for budget in budgets]
            elif peer == "optimizer":
                held += [run_with_optimizer(name, each) for each in WITH_OPTIMIZER.get(name, ())]
            else:
                run_peer(name, peer, baseline, args.pairs)
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
