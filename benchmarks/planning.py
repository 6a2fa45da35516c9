"""How long planning takes, and how much memory: as graphs grow, and for a 70B model."""

from __future__ import annotations

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
import time

from benchmarks.meter import MIB, resident_growth
from lowtide.planner import Graph, Node, Schedule
from lowtide.planner.search import QUICK, frontier


def training_graph(forward: list[tuple[int, float, list[int]]]) -> Graph:
    """Nodes of (size, cost, inputs), then for each a gradient that reads its inputs."""
    count = len(forward)
    readers: list[list[int]] = [[] for _ in forward]
    for index, (_, _, inputs) in enumerate(forward):
        for source in inputs:
            readers[source].append(2 * count - 1 - index)
    backward = [
        Node(2 * cost, [size], (readers[index] or [index]) + inputs)
        for index, (size, cost, inputs) in reversed(list(enumerate(forward)))
    ]
    return Graph([Node(cost, [size], inputs) for size, cost, inputs in forward] + backward)


def stack_of_blocks(ops: int) -> Graph:
    chance = random.Random(0)
    block = [(chance.choice([1, 1, 4, 8]) * MIB, chance.choice([1, 1, 2, 20])) for _ in range(24)]
    forward = [(MIB, 1.0, [])]
    while 2 * len(forward) < ops:
        skip = len(forward) - 1
        for size, cost in block:
            forward.append((size, cost, [len(forward) - 1]))
        forward.append((MIB, 1.0, [skip, len(forward) - 1]))
    return training_graph(forward)


def without_repetition(ops: int) -> Graph:
    chance = random.Random(0)

    def node(index: int) -> tuple[int, float, list[int]]:
        earlier = [max(index - 1 - int(chance.expovariate(0.1)), 0) for _ in range(2)]
        inputs = [index - 1, *earlier[: chance.randrange(3)]] if index else []
        return chance.randint(1, 64) << 16, chance.uniform(1, 20), inputs

    return training_graph([node(index) for index in range(ops // 2)])


TARGET_SECONDS = [
    (stack_of_blocks, 2_000, 2),
    (stack_of_blocks, 20_000, 10),
    (stack_of_blocks, 100_000, 30),
    (without_repetition, 5_000, 30),
]


def forecast_of_70b() -> None:
    import transformers

    config = transformers.LlamaConfig(
        **{"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80},
        **{"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256},
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        options = ["--batch=64", "--length=2048", "--lora=16", "--memory=180GiB"]
        command, start = [sys.executable, "-m", "lowtide", "plan", folder], time.perf_counter()
        environment = os.environ | {"LOWTIDE_CACHE_DIR": os.path.join(folder, "cache")}
        subprocess.check_output([*command, *options], env=environment)
    took, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"lowtide plan of a 70B Llama with adapters at batch 64: {took:.0f} s, {peak >> 10} MiB")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile-only", action="store_true", help="fill Numba's cache and stop")
    compile_only = parser.parse_args().compile_only
    frontier(stack_of_blocks(100), QUICK)
    if compile_only:
        return 0
    forecast_of_70b()
    print("| graph | ops | seconds | target | MiB | extra cost at 20% | lowest peak |")
    print("| --- " * 7 + "|")
    for build, ops, target in TARGET_SECONDS:
        graph, front, start = build(ops), [], time.perf_counter()
        grown = resident_growth(
            lambda graph=graph, front=front: front.extend(frontier(graph, QUICK, 3))
        )
        took, plain = time.perf_counter() - start, Schedule.plain(graph)
        extra = min(each.cost for each in front if each.peak <= 0.2 * plain.peak) / plain.cost - 1
        cells = [build.__name__.replace("_", " "), ops, f"{took:.1f}", target, round(grown / MIB)]
        cells += [f"{extra:.1%}", f"{front[0].peak / plain.peak:.1%}"]
        print("|", " | ".join(map(str, cells)), "|" + " MISSED" * (took > target), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
