"""Sharded steps over NCCL, against the mean of the ranks' gradients in eager."""

import copy
import sys
import time

import pytest
import torch
import torch.distributed as dist
from sharded import Network, adam, words
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

import lowtide
from benchmarks.meter import device_peaks
from conformance.ranks import on_ranks
from lowtide.parameters.fsdp.run import ShardedRun

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")


def pair(**options):
    whole = Network().cuda()
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")  # lowtide opens NCCL itself.
    return fully_shard(copy.deepcopy(whole), mesh=mesh, **options), whole


def backward_of_the_mean(model, ids):
    batches = [None, None]
    dist.all_gather_object(batches, ids.cpu())
    sum(model(each.cuda()) / 2 for each in batches).backward()


def own_parts(tensors):
    return [each.chunk(2)[dist.get_rank()] for each in tensors]


@pytest.mark.parametrize("offload", [None, lowtide.Offload(host="16MiB")], ids=["here", "host"])
@on_ranks(2)
def test_ranks_that_plan_apart_clip_and_update(offload):
    model, whole = pair()
    options = {"optimizer": adam(model), "max_grad_norm": 0.5, "offload": offload}
    budget = {"device_memory": "min"} if offload or dist.get_rank() else {}
    step, reference = lowtide.train_step(model, **options, **budget), adam(whole)
    for turn in range(2):
        ids = words(length=16 + 16 * dist.get_rank(), seed=turn).cpu()  # The root moves it.
        peak = device_peaks(lambda: step(ids))[0]  # noqa: B023
        assert not turn or peak <= step.plan.peak_bytes
        backward_of_the_mean(whole, ids)
        assert_close(step.grad_norm, torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.5))
        reference.step()
        reference.zero_grad()
    shards = [p.detach()._local_tensor.clone() for p in model.parameters()]
    assert_close(shards, own_parts(whole.parameters()), rtol=1e-4, atol=1e-5)
    assert not torch.cuda.memory_reserved(1 - torch.cuda.current_device())


@on_ranks(2)
def test_a_mixed_precision_policy():
    model, whole = pair(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    step, ids = lowtide.train_step(model, "min"), words()
    assert device_peaks(lambda: step(ids))[0] <= step.plan.peak_bytes
    backward_of_the_mean(whole.bfloat16(), ids)
    expected = own_parts(p.grad.float() for p in whole.parameters())
    assert_close([p.grad.to_local() for p in model.parameters()], expected, rtol=0.05, atol=0.05)


@on_ranks(2)
def test_a_rank_that_fails_wakes_one_that_waits_on_nccl():
    (step := lowtide.train_step(pair()[0]))(words())
    start = time.monotonic()
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 0:
            patch.setattr(ShardedRun, "_reduce", lambda *_: 1 / 0)
        with pytest.raises(lowtide.RankError, match=r"rank 0 failed.*ZeroDivisionError"):
            step(words())
    assert time.monotonic() - start < 100, "it waited for the timeout"


@on_ranks(2)
def test_a_step_never_stops_the_host_as_fsdp_s_does_not():
    if not (mock := sys.modules.get("conformance.mockcuda")):
        return  # Only the mock counts waits.
    model, ids, nccl = pair()[0], words(), mock.distributed.ProcessGroupNCCL
    step = lowtide.train_step(model, "min", optimizer=adam(model), max_grad_norm=1.0)
    step(ids), step(ids)
    before = mock.waits(), nccl.host_waits
    step(ids)
    assert (mock.waits(), nccl.host_waits) == before
