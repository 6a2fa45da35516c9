"""Trains one model in any combination of entry point, shards, stages and offloading."""

import copy
from contextlib import nullcontext

import torch
import torch.distributed as dist
from pipelined import Language
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import lowtide
from conformance import device
from conformance.judge import peak_bytes

WIDTH, WORDS, MIB = 64, 50, 1 << 20


def offload(folder):
    return lowtide.Offload(disk=folder) if device() == "cpu" else lowtide.Offload(host="256MiB")


def batch(turn, row, rows=4, length=16, words=WORDS):
    generator = torch.Generator().manual_seed(100 * turn + row)
    return torch.randint(words, (2, rows, length), generator=generator).to(device()).unbind()


def adam(parameters):
    return torch.optim.AdamW(parameters, 1e-2, eps=1e-3)


def meshes(stages, is_sharded):
    """The mesh of all ranks, and that of this rank's stage."""
    rows = dist.get_world_size() // stages if dist.is_initialized() else 1
    if stages == 1 and not is_sharded:
        return None, None
    mesh = init_device_mesh("cpu", (rows, stages), mesh_dim_names=("dp", "pp"))
    return mesh, DeviceMesh.from_group(mesh["dp"].get_group(), device())


def assert_trains_like_eager(
    entry="step",
    stages=1,
    is_sharded=False,
    clip=None,
    parts=1,
    build=None,
    batch=batch,
    steps=2,
    **options,
):
    """`entry` is "step" with the optimizer inside, "outside" with it after, or "compile"."""
    torch.manual_seed(0)
    model = (build or (lambda: Language(4, WIDTH)))().to(device())
    reference, (mesh, shards) = copy.deepcopy(model), meshes(stages, is_sharded)
    rows, row = (mesh["dp"].size(), mesh["dp"].get_local_rank()) if mesh else (1, 0)
    if is_sharded:
        fully_shard(model, mesh=shards)
    ours, theirs, options = (
        adam(model.parameters()),
        adam(reference.parameters()),
        {"fuse": False} | options,
    )
    if stages > 1:
        options["pipeline"] = lowtide.Pipeline(micro_batches=2, group=mesh, timeout=60)
    if entry == "step":
        options |= {"optimizer": ours, "max_grad_norm": clip}
    step = (
        lowtide.compile(model, **options)
        if entry == "compile"
        else lowtide.train_step(model, **options)
    )

    def call(*args):
        losses.append(step(*args))
        if entry == "compile":
            losses[-1].backward()

    losses = []
    for turn in range(steps * parts):
        is_last, own = (turn + 1) % parts == 0, batch(turn, row)
        with step.accumulate() if entry == "step" and not is_last else nullcontext():
            peak = peak_bytes(lambda own=own: call(*own))
        assert turn < parts or peak <= step.plan.peak_bytes, f"{peak} bytes under\n{step.plan}"
        expected = [reference(*batch(turn, each)) for each in range(rows)]
        (mean := sum(expected) / rows).backward()
        assert_close(losses.pop().detach(), (mean if stages > 1 else expected[row]).detach())
        if is_last:
            norm = clip and nn.utils.clip_grad_norm_(reference.parameters(), clip)
            theirs.step(), theirs.zero_grad()
            if entry != "step":
                assert_close(clip and step.clip_grad_norm_(clip), norm)
                ours.step(), ours.zero_grad()
            elif clip:
                assert_close(step.grad_norm, norm, rtol=1e-3, atol=0)
    saver = lowtide.train_step(model) if entry == "compile" else step
    if state := saver.state_dict():
        assert_close(
            state, {k: t.cpu() for k, t in reference.state_dict().items()}, rtol=1e-3, atol=1e-4
        )
    return step
