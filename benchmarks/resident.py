"""What the operating system sees of a step, and how long a new process takes to its first."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile

import psutil
import transformers

from benchmarks.meter import MIB, resident_growth, seconds
from benchmarks.steps import TARGETS, LowtideStep
from benchmarks.workloads import load

ALLOWANCE = 150
"""MiB beyond the budget, for lowtide's code, its programs and the allocator's gaps."""


def resident(name: str, steps: int) -> None:
    budget, sizes = TARGETS[name][0], []
    step = LowtideStep(load(name), budget * MIB, fuse=False)

    def run() -> None:
        for _ in range(steps):
            step()
            sizes.append(psutil.Process().memory_info().rss // MIB)

    growth, fifth = resident_growth(run) / MIB, max(steps // 5, 1)
    highest = [max(sizes[first : first + fifth]) for first in range(0, steps, fifth)]
    print(
        f"{name}: grew by {growth:.0f} of {budget + ALLOWANCE} MiB; by fifths of the run", *highest
    )


def start(name: str) -> None:
    step = LowtideStep(load(name), TARGETS[name][0] * MIB)
    print(f"{seconds(step) - min(seconds(step), seconds(step)):.1f}")


def in_new_process(*arguments: str, **environment: str) -> str:
    command = [sys.executable, "-m", __spec__.name, *arguments]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gpt", "llama", "t5", "resnet"])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--only", choices=["resident", "start"], help="in this process")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for name in args.workloads:
        if args.only:
            return start(name) if args.only == "start" else resident(name, args.steps)
        with tempfile.TemporaryDirectory() as empty:
            caches = {"LOWTIDE_CACHE_DIR": empty, "TMPDIR": empty}
            print(in_new_process(name, "--only", "resident", f"--steps={args.steps}", **caches))
            cold, warm = (in_new_process(name, "--only", "start", **caches) for _ in range(2))
        print(f"{name}: the first step takes {cold} s extra cold, and {warm} s warm", flush=True)


if __name__ == "__main__":
    main()
