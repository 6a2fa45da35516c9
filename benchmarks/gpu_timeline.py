"""The timeline, measured on a GPU: one Llama under Trainer, with a line of JSON for each runner.

A runner trains for four logging intervals: to warm up, on new lengths, on those again, and once
more under the profiler. The last gives only the kernels' time, as the profiler slows the host.
"""

from __future__ import annotations

import conformance.cuda

# isort: split
import argparse
import gc
import importlib.util
import json
import logging
import os
import random
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext

import torch
import transformers as hf
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import llamas
from benchmarks.meter import MIB, covered
from conformance import device
from conformance.interpreted import interpreted

_IS_REAL = not conformance.cuda.IS_MOCK and device() == "cuda"


class Intervals(hf.TrainerCallback):
    """Notes the time of each log, which has waited for the GPU, and profiles the last interval."""

    def __init__(self) -> None:
        self.ends, self.losses = [time.perf_counter()], []
        activity = ProfilerActivity.CUDA if _IS_REAL else ProfilerActivity.CPU
        self._profiler = profile(activities=[activity])

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "loss" not in logs:
            return
        self.ends.append(time.perf_counter())
        self.losses.append(float(logs["loss"]))
        print(f"interval {len(self.losses)}: {self.ends[-1] - self.ends[-2]:.2f} s")
        if len(self.losses) == 3:
            self._profiler.start()
        elif len(self.losses) == 4:
            self._profiler.stop()

    def busy_seconds(self) -> float:
        """How long kernels and copies ran. In a rehearsal the host's ops stand in for them."""
        kind = DeviceType.CUDA if _IS_REAL else DeviceType.CPU
        events = self._profiler.profiler.kineto_results.events()
        chosen = (e for e in events if e.device_type() == kind and not e.is_user_annotation())
        return covered((event.start_ns(), event.end_ns()) for event in chosen) / 1e9


def measured(
    runner: str, shape: llamas.Shape, tuning: str, samples: int, lengths: Sequence[int]
) -> dict[str, object]:
    """The first half of `lengths` warms up. A pair is for known lengths, and then for new ones."""
    steps = len(lengths) // 2
    torch.manual_seed(0)
    with torch.device(device()):
        model = llamas.llama(shape)
    model = llamas.TUNINGS[tuning](model)
    if _IS_REAL:
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        # By default, most lengths are fused only after the first minutes of training.
        trainer = llamas.trainer(runner, model, folder, logging_steps=steps, fuse=True)
        trainer.add_callback(intervals := Intervals())
        llamas.train(trainer, samples, [*lengths, *2 * lengths[steps:]])
    print(getattr(trainer, "plan", ""))
    start, warm, new, known, _ = intervals.ends
    busy, times = intervals.busy_seconds(), (known - new, new - warm)
    return {
        "logging steps": steps,
        "step, ms": [round(1e3 * seconds / steps, 1) for seconds in times],
        "idle share": [round(1 - busy / seconds, 3) for seconds in times] if busy else None,
        "kernels, ms": round(1e3 * busy / steps, 1),
        "peak with weights, MiB": torch.cuda.max_memory_allocated() // MIB if _IS_REAL else None,
        "warming up, s": round(warm - start),
        "losses": intervals.losses,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=llamas.SHAPES)
    parser.add_argument("tuning", choices=llamas.TUNINGS)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--tiny", action="store_true", help="small enough for the mock")
    args = parser.parse_args()
    logging.basicConfig(format="%(relativeCreated).0f ms: %(message)s")
    logging.getLogger("lowtide").setLevel(logging.INFO)
    shape, longest, steps, tuning = llamas.SHAPES[args.model], llamas.LENGTH, 10, args.tuning
    if args.tiny:
        shape, longest, steps = shape.narrow()._replace(layers=2), 32, 2
    if conformance.cuda.IS_MOCK:
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cuda:0"
    has_4_bits = importlib.util.find_spec("bitsandbytes") and not conformance.cuda.IS_MOCK
    if tuning == "QLoRA" and not has_4_bits:
        print("bitsandbytes cannot run here, so the adapters get a base in bf16")
        tuning = "LoRA"
    # The longest comes first, since the first step turns lowtide's share into bytes.
    lengths = [longest, *random.Random(0).sample(range(3 * longest // 4, longest), 2 * steps - 1)]
    name = torch.cuda.get_device_name() if device() == "cuda" else "CPU"
    for runner in llamas.RUNNERS:
        row = {"device": name, "model": args.model, "tuning": tuning, "runner": runner}
        try:
            row |= measured(runner, shape, tuning, args.samples, lengths)
        except torch.OutOfMemoryError:
            if runner == "lowtide":
                raise
            row["out of memory"] = True
        print(json.dumps(row | {"batch": [args.samples, longest]}))
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    # On the mock, Triton's interpreter would take minutes a step.
    with interpreted() if conformance.cuda.IS_MOCK else nullcontext():
        main()
