"""The zoo's architectures on two ranks, without dropout, against the whole batch in eager."""

from __future__ import annotations

import torch
import transformers as hf

import lowtide
from conformance import Outcome, fuse, zoo
from conformance.judge import OverBudget, judge, peak_bytes, worst
from conformance.ranks import run_ranks

UNPROVEN = ["bloom"]
"""It treats each sample on its own, but through ops that do not show it."""


def names() -> list[str]:
    return [name for name in zoo.names() if name != "rwkv"]  # It has no backward in eval mode.


def _on_one_rank(name: str) -> Outcome:
    hf.logging.set_verbosity_error()
    reference, batch = zoo.build(name).eval(), zoo.batch_for(name)
    (loss := reference(**batch).loss).backward()
    whole = {key: p.grad for key, p in reference.named_parameters()}
    largest = max(g.abs().max() for g in whole.values() if g is not None)

    def shares(gradients: dict[str, torch.Tensor | None]) -> dict[str, torch.Tensor | None]:
        return {key: None if g is None else g / largest for key, g in gradients.items()}

    def run() -> object:
        pipeline, losses = lowtide.Pipeline("zbv", 2, per_micro_batch=name in UNPROVEN), []
        step = lowtide.train_step(zoo.build(name).eval(), pipeline=pipeline, fuse=fuse())
        peak = peak_bytes(lambda: losses.append(step(**batch)))
        if peak > step.plan.peak_bytes:
            raise OverBudget(f"{peak} bytes, and {step.plan.peak_bytes} were predicted")
        return losses[0], shares(whole | {key: p.grad for key, p in step.named_parameters()})

    return judge(run, (loss.detach(), shares(whole)))


def check(name: str) -> Outcome:
    return worst(run_ranks(2, _on_one_rank, name))
