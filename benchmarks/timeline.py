"""A modelled timeline of Llamas under Trainer on an H100, as a Markdown table.

The host's time is measured, on narrow models with the true number of layers. The GPU's kernels are
those of the full size, and are priced. A model of the queue between them gives the idle share.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator

import torch
import transformers as hf

from benchmarks import llamas
from benchmarks.launch_queue import Kernels, Phases, step_seconds
from benchmarks.phases import phases
from benchmarks.report import line

_SAMPLES = {"1B": (4, 16), "8B": (4,)}
_TUNINGS = ("full", "QLoRA")
_LOGGING_STEPS = (10, 500)
"""TRL's default, and Trainer's."""
_MOST_IDLE = 0.05
_KNOWN, _WARMING = 20, (32, 31, 20)
_ROUNDS, _STEPS = 4, 2


def host_seconds(shape: llamas.Shape, tuning: str) -> dict[str, tuple[Phases, Phases]]:
    """Each runner's medians at a known length and at new ones. The runners take turns."""
    unseen = random.Random(0).sample([n for n in range(12, 29) if n != _KNOWN], _ROUNDS * _STEPS)
    known, new, trainers = defaultdict(list), defaultdict(list), {}
    with tempfile.TemporaryDirectory() as folder:
        for runner in llamas.RUNNERS:
            model = llamas.TUNINGS[tuning](llamas.llama(shape.narrow()))
            trainers[runner] = llamas.trainer(runner, model, folder, logging_steps=500, fuse=False)
            llamas.train(trainers[runner], 2, _WARMING)
        for turn in range(_ROUNDS):
            lengths = [_KNOWN] * (1 + _STEPS) + unseen[turn::_ROUNDS]
            for runner, trainer in trainers.items():
                steps = phases(trainer, 2, lengths, time.process_time)
                known[runner] += steps[:_STEPS]
                new[runner] += steps[_STEPS:]
    return {runner: (_medians(known[runner]), _medians(new[runner])) for runner in trainers}


def _medians(steps: list[Phases]) -> Phases:
    return Phases(*map(statistics.median, zip(*steps)))


def rows(name: str, tuning: str) -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.timeline_mock", name, tuning]
    gpu = json.loads(subprocess.check_output([*command, *map(str, _SAMPLES[name])]))
    hosts = host_seconds(llamas.SHAPES[name], tuning)
    for index, samples in enumerate(_SAMPLES[name]):
        title = f"{name}, {tuning}, {samples} x {llamas.LENGTH:,}"
        for runner, (waits, steps) in gpu.items():
            kernels, peak = steps[index]
            cells = _cells(hosts[runner], Phases(*waits), Kernels(*kernels), runner == "lowtide")
            yield line(title, runner, f"{peak / 2**30:.1f}", *cells)
            title = ""


def _cells(hosts: tuple[Phases, ...], waits: Phases, kernels: Kernels, marks: bool) -> list[object]:
    def ms(*times: float) -> str:
        return ", ".join(f"{1e3 * seconds:.0f}" for seconds in times)

    def idle(seconds: float) -> str:
        share = 1 - kernels.seconds / seconds
        return f"**{share:.1%}**" if marks and share >= _MOST_IDLE else f"{share:.1%}"

    times = [[step_seconds(host, waits, kernels, n) for host in hosts] for n in _LOGGING_STEPS]
    return [
        ms(*map(sum, hosts)),
        ms(*(host.load + host.prepare for host in hosts)),
        sum(waits),
        ms(kernels.seconds),
        ms(*times[0]),
        *(", ".join(map(idle, pair)) for pair in times),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_SAMPLES, default=list(_SAMPLES))
    parser.add_argument("--tunings", nargs="+", choices=_TUNINGS, default=_TUNINGS)
    args = parser.parse_args()
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # It compiles bf16 products anew for each length.
    often, rarely = _LOGGING_STEPS
    heads = (
        *("Llama", "Runner", "Modelled peak, GiB", "Host, ms", "Of that, before the kernels"),
        *("Waits", "Modelled kernels, ms", "Modelled step, ms"),
        *(f"Modelled idle, logging every {often}", f"Every {rarely}"),
    )
    table = []
    for name, tuning in itertools.product(args.models, args.tunings):
        table += (new := [*rows(name, tuning)])
        print(*new, sep="\n", file=sys.stderr, flush=True)
    print(line(*heads), line(*["---"] * len(heads)), *table, sep="\n")


if __name__ == "__main__":
    main()
