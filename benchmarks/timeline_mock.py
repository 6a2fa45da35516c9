"""The timeline's figures for the GPU, from the mock: each runner's waits and priced kernels.

The mock must be loaded before torch, so this is a process of its own. It prints JSON.
"""

from __future__ import annotations

import conformance.cuda

# isort: split
import json
import os
import sys
import tempfile

import transformers as hf

from benchmarks import llamas
from benchmarks.launch_queue import Phases
from benchmarks.phases import phases
from benchmarks.pricing import priced


def waits(runner: str, shape: llamas.Shape, tuning: str) -> Phases:
    """The most waits in each phase of a step that does not log, at known and new lengths.

    The mock cannot run bitsandbytes' kernels, so the base is not quantised.
    """
    from conformance import mockcuda

    tuned = llamas.TUNINGS["full" if tuning == "full" else "LoRA"]
    model = tuned(llamas.llama(shape.narrow()._replace(layers=2)).cuda())
    with tempfile.TemporaryDirectory() as folder:
        trainer = llamas.trainer(runner, model, folder, logging_steps=500, fuse=False)
        steps = phases(trainer, 2, [32, 31, 20, 32, 17], mockcuda.waits)
    return Phases(*map(max, zip(*steps[-2:])))


def main() -> None:
    if not conformance.cuda.IS_MOCK:
        sys.exit("the timeline needs the mock, and so PyTorch's CPU build")
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cuda:0"
    hf.logging.set_verbosity_error()
    name, tuning, *batches = sys.argv[1:]
    shape, found = llamas.SHAPES[name], {}
    for runner in llamas.RUNNERS:
        steps = [priced(runner, shape, tuning, int(samples)) for samples in batches]
        found[runner] = waits(runner, shape, tuning), steps
    print(json.dumps(found))


if __name__ == "__main__":
    main()
