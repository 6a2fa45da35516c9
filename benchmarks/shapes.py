"""What a length not seen before costs, and whether hundreds of them grow the process."""

from __future__ import annotations

import argparse
import gc
import random
import statistics
import sys

import psutil
import torch
import transformers

import lowtide
from benchmarks.meter import MIB, peak_bytes, seconds
from benchmarks.workloads import load


def new_lengths(budget: int) -> bool:
    workload = load("llama")
    step = lowtide.train_step(workload.model, budget * MIB)

    def batch(length: int) -> dict[str, object]:
        ids = workload.batch["input_ids"][:, :length].contiguous()
        return {"input_ids": ids, "labels": ids, "use_cache": False}

    def run(length: int) -> None:
        step(**batch(length))
        workload.model.zero_grad()

    def extra(length: int) -> float:
        first, again = (seconds(lambda: step.prepare(**batch(length))) for _ in range(2))
        return first - again

    run(512)
    lengths = random.Random(0).sample(range(64, 512), 20)
    extras = [extra(length) for length in lengths[:15]]
    peak = max(peak_bytes(lambda length=length: run(length)) for length in lengths[15:])
    print(
        f"llama at {budget} MiB: a new length costs {statistics.median(extras):.2f} s extra "
        f"({max(extras):.2f} s at most), and peaks at {peak / MIB:.0f} MiB"
    )
    return peak <= budget * MIB


def growth(steps: int) -> None:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=512, **sizes)
    model, chance = transformers.LlamaForCausalLM(config), random.Random(0)
    step, resident = lowtide.train_step(model, "4MiB"), []
    for number in range(1, steps + 1):
        ids = torch.randint(512, (2, chance.randrange(8, 400)))
        step(input_ids=ids, labels=ids, use_cache=False)
        model.zero_grad()
        if number % (steps // 5) == 0:
            gc.collect()
            resident.append(round(psutil.Process().memory_info().rss / MIB))
    print(f"resident MiB after each {steps // 5} steps over 392 lengths:", *resident)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budgets", nargs="*", type=int, default=[520, 140], help="MiB")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    held = [new_lengths(budget) for budget in args.budgets]
    if args.steps:
        growth(args.steps)
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
