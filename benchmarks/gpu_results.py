"""A Llama of 1B parameters in bf16 on a GPU: lowtide's results and peak against eager's.

Rounding differs between any two bf16 programs. So both are held against eager in float32, and
lowtide's error may be twice eager's. It prints a line of JSON unfused, and one fused.
"""

from __future__ import annotations

import conformance.cuda

# isort: split
import argparse
import copy
import json
import math
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

import lowtide
from benchmarks import llamas
from benchmarks.meter import MIB
from conformance import device
from conformance.interpreted import interpreted
from conformance.judge import peak_bytes

_SHARE = 0.6
_LEAST_ERROR = 1e-3
"""Eager's loss can be right by chance."""


def error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """The largest relative error of any of these tensors. NaN if one has a NaN."""
    errors = [(ours.float() - true).norm() / true.norm() for ours, true in zip(actual, expected)]
    return torch.stack(errors).max().item()


class Measured:
    """The results and the peak of one step. The model is left without gradients."""

    def __init__(self, model: nn.Module, step: Callable[[], Tensor]) -> None:
        losses, start = [], time.perf_counter()
        self.peak = peak_bytes(lambda: losses.append(step().detach()))
        self.loss, self.seconds = losses[0].item(), time.perf_counter() - start
        self.gradients = [weight.grad for weight in model.parameters()]
        model.zero_grad()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small enough for the mock")
    args = parser.parse_args()
    shape, length = llamas.SHAPES["1B"], llamas.LENGTH
    if args.tiny:
        shape, length = shape.narrow()._replace(layers=2), 64
    torch.manual_seed(0)
    with torch.device(device()):
        model, batch = llamas.llama(shape), llamas.padded(4, length, shape.vocabulary)

    def eager(model: nn.Module) -> Measured:
        def step() -> Tensor:
            (loss := model(**batch).loss).backward()
            return loss

        return Measured(model, step)

    true, plain = eager(copy.deepcopy(model).float()), eager(model)
    held = True
    for fuse in (False, True):
        # The mock runs a fused region op by op, which takes more memory.
        budget = plain.peak if fuse and conformance.cuda.IS_MOCK else int(_SHARE * plain.peak)
        step = lowtide.train_step(model, budget, fuse=fuse)
        first, second = (Measured(model, lambda step=step: step(**batch)) for _ in range(2))
        losses = [abs(each.loss / true.loss - 1) for each in (plain, first, second)]
        gradients = [error(each.gradients, true.gradients) for each in (plain, first, second)]
        errors = [(ours, eagers) for eagers, *rest in (losses, gradients) for ours in rest]
        row = {
            "fused": fuse,
            "results hold": all(ours <= 2 * max(eagers, _LEAST_ERROR) for ours, eagers in errors),
            "budget holds": max(first.peak, second.peak) <= budget,
            "MiB: eager, budget, first step, second": [
                round(size / MIB, 3) for size in (plain.peak, budget, first.peak, second.peak)
            ],
            "errors of the loss: eager, first step, second": losses,
            "errors of the gradients": gradients,
            "first step, s": math.ceil(first.seconds),
        }
        print(step.plan, json.dumps(row), sep="\n")
        held &= row["results hold"] and row["budget holds"]
    return int(not held)


if __name__ == "__main__":
    # On the mock, Triton's interpreter would take minutes a step.
    with interpreted() if conformance.cuda.IS_MOCK else nullcontext():
        sys.exit(main())
