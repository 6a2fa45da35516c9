"""Holds a pipeline against the whole batch in one process."""

import copy

import torch
import torch.nn.functional as F
from oracle import mlp
from torch import nn
from torch.testing import assert_close

import lowtide
from benchmarks.meter import peak_bytes

VOCABULARY = 50


class Language(nn.Module):
    """Tied weights, a table of positions that all layers read, and a mean over labels."""

    def __init__(self, depth=6, width=16, dropout=0.0):
        super().__init__()
        self.embed, self.layers = nn.Embedding(VOCABULARY, width), mlp(depth, width, dropout)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def logits(self, ids):
        x, positions = self.embed(ids), torch.arange(ids.shape[1])[:, None].cos()
        for layer in self.layers:
            x = x + layer(x * positions.to(x)).cumsum(1) / 4
        return self.head(x)

    def forward(self, ids, labels):
        return F.cross_entropy(self.logits(ids).flatten(0, 1), labels.flatten())


def tokens(rows=7, length=6):
    """Each row has another number of labels, and the last has none."""
    ids, labels = torch.randint(VOCABULARY, (2, rows, length))
    kept = torch.arange(length) < torch.linspace(length, 0, rows)[:, None]
    return ids, labels.masked_fill(~kept, -100)


def pipelined(model, memory="auto", loss=None, optimizer=None, **options):
    pipeline = lowtide.Pipeline(**{"micro_batches": 4, "timeout": 60} | options)
    return lowtide.train_step(model, memory, loss=loss, optimizer=optimizer, pipeline=pipeline)


def gradients(named_parameters):
    return {name: p.grad for name, p in named_parameters}


def assert_gradients(step, reference, tolerance=1e-5):
    own, whole = gradients(step.named_parameters()), gradients(reference.named_parameters())
    assert own
    assert_close(own, {name: whole[name] for name in own}, rtol=10 * tolerance, atol=tolerance)


def assert_like_one_process(model, batches, tolerance=1e-5, **options):
    """Gradients add up over `batches`, and no step takes more than its plan says."""
    reference, step, losses = copy.deepcopy(model), pipelined(model, **options), []
    for batch in batches:
        peak = peak_bytes(lambda batch=batch: losses.append(step(*batch)))
        assert peak <= step.plan.peak_bytes, f"{peak} bytes under\n{step.plan!r}"
        (expected := reference(*batch)).backward()
        assert_close(losses.pop(), expected.detach(), rtol=10 * tolerance, atol=tolerance)
        assert_gradients(step, reference, tolerance)
    return step
