"""The peer for pipelines: `torch.distributed.pipelining`, on forwards rewritten in two pieces."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from benchmarks.workloads import Workload


class Llama(nn.Module):
    """The head costs as much as all layers, so the second rank has nothing else."""

    def __init__(self, model: nn.Module, is_first: bool) -> None:
        super().__init__()
        self.model, self.is_first = model, is_first

    def forward(self, x: Tensor, labels: Tensor, count: int) -> Tensor:
        body = self.model.model
        if not self.is_first:
            logits = self.model.lm_head(body.norm(x))
            return self.model.loss_function(logits, labels, logits.shape[-1], count)
        x = body.embed_tokens(x)
        tables = body.rotary_emb(x, torch.arange(x.shape[1])[None])
        for layer in body.layers:
            x = layer(x, position_embeddings=tables)
        return x


class Vit(nn.Module):
    def __init__(self, model: nn.Module, is_first: bool) -> None:
        super().__init__()
        layers, half = [*model.vit.layers], len(model.vit.layers) // 2
        first, second = (
            [model.vit.embeddings, *layers[:half]],
            [*layers[half:], model.vit.layernorm],
        )
        self.body = nn.Sequential(*(first if is_first else second))
        self.head = None if is_first else model.classifier

    def forward(self, x: Tensor, labels: Tensor, count: int) -> Tensor:
        if self.head is None:
            return self.body(x)
        logits = self.head(self.body(x)[:, 0])
        return nn.functional.cross_entropy(logits, labels, reduction="sum") / count


def hand_cut(name: str, workload: Workload, micro_batches: int) -> Callable[[], None]:
    rank, model, labels = dist.get_rank(), workload.model, workload.batch["labels"]
    piece = {"llama": Llama, "vit": Vit}[name](model, rank == 0)
    stage = pipelining.PipelineStage(piece, rank, 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, micro_batches, lambda x, _: x, scale_grads=False)
    inputs = [] if rank else [next(iter(workload.batch.values()))]
    count = (labels[:, 1:] if name == "llama" else labels).numel()

    def step() -> None:
        schedule.step(*inputs, labels=labels, count=count, target=labels, return_outputs=False)
        if name == "llama":  # Both ranks have a part of the tied weight's gradient.
            dist.all_reduce(model.lm_head.weight.grad)

    return step
