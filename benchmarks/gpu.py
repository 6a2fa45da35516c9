"""A Llama of about 1B parameters in bf16 on a GPU, beside the peers. It downloads nothing."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time

import torch
import transformers as hf

from benchmarks import peers
from benchmarks.meter import MIB, device_peaks, peak_bytes, seconds
from benchmarks.report import line
from benchmarks.steps import lowtide_step
from benchmarks.workloads import Workload

_SECONDS = 300
"""No peer is begun after this, so that the whole check ends within eight minutes."""


def llama(is_tiny: bool) -> Workload:
    width, depth, vocabulary, length = (64, 2, 512, 64) if is_tiny else (2048, 16, 128256, 2048)
    config = hf.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=depth,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )
    with torch.device("cpu" if is_tiny else "cuda"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.randint(vocabulary, (4, length))
    return Workload(model, {"input_ids": ids, "labels": ids, "use_cache": False})


def compare(is_tiny: bool, deadline: float) -> bool:
    """Whether the budgets held."""
    peaks = (lambda run: [peak_bytes(run)] * 2) if is_tiny else device_peaks
    workload, held = llama(is_tiny), True
    eager = peers.eager(workload)

    def took(step: peers.Step) -> float:
        return seconds(lambda: (step(), is_tiny or torch.cuda.synchronize()))

    def show(runner: str, step: peers.Step) -> int:
        first, (allocated, reserved) = took(step), peaks(step)
        ratio = statistics.median(took(step) / took(eager) for _ in range(3))
        print(line(runner, allocated // MIB, reserved // MIB, f"{ratio:.2f}", f"{first:.0f}"))
        return allocated

    print(line("runner", "peak MiB", "reserved MiB", "time / eager", "first step s"))
    whole = show("eager", eager)
    for budget in (whole // 2,) if is_tiny else (whole // 2, whole // 5):
        held &= show(f"lowtide at {budget // MIB}", lowtide_step(workload, budget)) <= budget
    for peer in ("checkpoint", "accumulate") if is_tiny else peers.PEERS:
        if time.monotonic() < deadline:
            show(peer, peers.PEERS[peer](llama(is_tiny)))
        else:
            print(line(peer, "left out for lack of time"))
    return held


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--with-tests", action="store_true", help="run the GPU tests first")
    parser.add_argument("--tiny", action="store_true", help="try this script on the CPU")
    args, deadline = parser.parse_args(), time.monotonic() + _SECONDS
    if not (args.tiny or torch.cuda.is_available()):
        print("skipped: PyTorch sees no GPU")
        return 0
    tests = [sys.executable, "-m", "pytest", "tests/test_cuda.py"]
    failures = subprocess.call(tests) if args.with_tests else 0
    return int(not compare(args.tiny, deadline) or bool(failures))


if __name__ == "__main__":
    sys.exit(main())
