"""One way to train a Llama of 1B parameters in bf16, at a batch that fills the GPU in eager.

It prints a row: allocated and reserved MiB, the step's time, and that of the first step.
"""

from __future__ import annotations

import conformance.cuda  # noqa: F401

# isort: split
import argparse
import statistics
import sys

import torch
import transformers as hf

from benchmarks import peers
from benchmarks.meter import MIB, device_peaks, seconds
from benchmarks.report import line
from benchmarks.steps import LowtideStep
from benchmarks.workloads import Workload

_EAGER_BYTES_A_SAMPLE = 8 << 30
"""With room to spare: activations of 2 GiB for each 8 layers, and logits of 1 GiB in float32."""


def llama(is_tiny: bool) -> Workload:
    width, depth, vocabulary, length = (64, 1, 256, 16) if is_tiny else (2048, 16, 128256, 2048)
    config = hf.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=depth,
        num_attention_heads=2 if is_tiny else 32,
        num_key_value_heads=1 if is_tiny else 8,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )
    samples = max((torch.cuda.mem_get_info()[1] - (10 << 30)) // _EAGER_BYTES_A_SAMPLE, 1)
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.randint(vocabulary, (64 if is_tiny else samples, length))
    return Workload(model, {"input_ids": ids, "labels": ids, "use_cache": False})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runner", help="eager, a peer, or lowtide:SHARE of eager's peak")
    parser.add_argument("--tiny", action="store_true", help="small enough for the mock")
    args = parser.parse_args()
    workload, (name, _, share) = llama(args.tiny), args.runner.partition(":")
    if not torch.version.cuda and name == "compile":  # Inductor asks for CUDA's driver.
        torch.compiler.set_stance(force_backend="aot_eager")
    eager, budget = peers.eager(workload), None
    eager()
    if name == "lowtide":
        budget = int(float(share) * device_peaks(eager)[0])
        step = LowtideStep(workload, budget)
    else:
        step = eager if name == "eager" else peers.PEERS[args.runner](llama(args.tiny))

    def took(run: peers.Step) -> float:
        return seconds(lambda: (run(), torch.cuda.synchronize()))

    firsts: list[float] = []
    first_peak, _ = device_peaks(lambda: firsts.append(took(step)))
    allocated, reserved = device_peaks(step)
    pairs = [(took(step), took(eager)) for _ in range(1 if args.tiny else 5)]
    ratio = statistics.median(ours / eagers for ours, eagers in pairs)
    print(f"{torch.cuda.get_device_name()}, batch {list(workload.batch['labels'].shape)}")
    print(line("runner", "peak MiB", "reserved MiB", "time / eager", "first step s"))
    print(line(args.runner, allocated // MIB, reserved // MIB, f"{ratio:.2f}", f"{firsts[0]:.0f}"))
    return int(budget is not None and max(first_peak, allocated) > budget)


if __name__ == "__main__":
    sys.exit(main())
