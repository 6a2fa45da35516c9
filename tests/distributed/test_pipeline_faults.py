"""Faults end every rank with an error that names the rank and the job."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from oracle import Sandwich, features, mlp
from pipelined import Language, assert_like_one_process, pipelined, tokens

import lowtide
from conformance.ranks import on_ranks
from lowtide.distributed.pipeline.runtime import Runtime


def at_job(rank, job, fault):
    """Returns what takes the fault away again."""
    run = Runtime._run

    def faulty(self, subject):
        if dist.get_rank() == rank and subject == job:
            fault()
        run(self, subject)

    Runtime._run = faulty
    return lambda: setattr(Runtime, "_run", run)


@on_ranks(3)
def test_a_killed_rank():
    at_job(2, ("B", 2, 1), lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(lowtide.PipelineError, match=r"rank 2 is gone: .* job [FB]\d\.\d"):
        pipelined(Language(), schedule="1f1b")(*tokens())


@pytest.mark.slow
@on_ranks(2)
def test_a_stuck_rank():
    step = pipelined(Language(), schedule="1f1b", timeout=5)
    step(*tokens())
    at_job(1, ("F", 1, 1), lambda: time.sleep(7))
    with pytest.raises(lowtide.PipelineError, match=r"rank 1 did not answer in 5 s: .* job"):
        step(*tokens())


@on_ranks(3)
def test_an_exception_on_one_rank_reaches_all_and_the_next_step_works():
    model, mend = Language(), at_job(1, ("B", 1, 2), lambda: 1 / 0)
    step = pipelined(model, schedule="1f1b")
    with pytest.raises(lowtide.PipelineError, match=r"rank 1 failed in job B1\.2 .*ZeroDivision"):
        step(*tokens())
    assert all(p.grad is None for p in model.parameters())
    mend()
    batch = tokens()
    torch.testing.assert_close(step(*batch), model(*batch).detach())


@on_ranks(2)
def test_ranks_that_disagree():
    rank, step = dist.get_rank(), pipelined(Language())
    ids, labels = tokens()
    with pytest.raises(lowtide.PipelineError, match=r"shapes .* rank 1 has \[6, 6\]"):
        step(ids[rank:], labels[rank:])
    with pytest.raises(lowtide.PipelineError, match="different batch contents"):
        step(ids.roll(rank), labels)
    with pytest.raises(lowtide.PipelineError, match=r"rank 1 failed while recording.*TypeError"):
        step(*[ids, labels][: 2 - rank])
    with pytest.raises(lowtide.PipelineError, match=r"rank \d failed in job F0\.0.*index"):
        step(ids + 1000, labels)
    assert_like_one_process(Language(), [(ids, labels)])


@on_ranks(2)
def test_what_a_pipeline_cannot_do_is_named():
    def fails(model, message, **options):
        with pytest.raises(lowtide.LowtideError, match=message):
            pipelined(model, **options)(features(4))

    fails(
        mlp(1),
        "has 4 stages on 2 ranks, but the model can fill only 3",
        schedule="zbv",
        loss=torch.sum,
    )
    fails(Sandwich(), "no module of that name", cuts=["nowhere"])
    fails(Sandwich(), "makes 3 stages for 2 ranks", cuts=["lower.1", "upper"])
    fails(Sandwich(lambda _, h: h * (h.sum() > 0).item()), "depends on trained weights")
    fails(Sandwich(lambda _, h: h.register_hook(abs) and h), "a gradient hook")
    with pytest.raises(lowtide.ArgumentError, match=r"call step\.prepare"):
        list(pipelined(Sandwich()).parameters())


@pytest.mark.parametrize(
    "options",
    [{"schedule": "gpipe"}, {"micro_batches": 0}, {"schedule": "zbv", "chunks": 3}, {"timeout": 0}],
)
def test_bad_options(options):
    with pytest.raises(lowtide.ArgumentError, match=str([*options.values()][-1])):
        lowtide.Pipeline(**options)


def test_a_pipeline_needs_a_process_group():
    with pytest.raises(lowtide.ArgumentError, match="torchrun"):
        pipelined(Language())
