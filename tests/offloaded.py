"""Trains a model in eager and with `offload=`, on any device."""

from contextlib import nullcontext

import torch
from oracle import energy, mlp
from torch import nn, optim

import lowtide

WIDTH, ROWS, KIB = 128, 256, 1 << 10


def stack(depth=6):
    return mlp(depth, WIDTH)


def fused_adamw(parameters):
    return optim.AdamW(parameters, 1e-3, fused=True)


def batch(number, device="cpu", rows=ROWS):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(number)).to(device)


def built(build, make, device):
    torch.manual_seed(0)
    model = build().to(device)
    return model, make([p for p in model.parameters() if p.requires_grad])


def planned(offload, budget, build=stack, make=fused_adamw, device="cpu", **options):
    model, optimizer = built(build, make, device)
    options = {"loss": energy, "optimizer": optimizer, "fuse": False} | options
    return (
        model,
        optimizer,
        lowtide.train_step(model, device_memory=budget, offload=offload, **options),
    )


def eager_history(build=stack, make=fused_adamw, device="cpu", clip=None, parts=1, steps=3):
    (model, optimizer), losses = built(build, make, device), []
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for number in range(steps * parts):
        losses.append(energy(model(batch(number, device))))
        losses[-1].backward()
        if (number + 1) % parts == 0:
            if clip:
                losses.append(nn.utils.clip_grad_norm_(model.parameters(), clip))
            optimizer.step(), optimizer.zero_grad(), schedule.step()
    return [each.detach() for each in losses], contents(model, optimizer)


def history(model, optimizer, step, device="cpu", parts=1, steps=3):
    losses, schedule = [], optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for number in range(steps * parts):
        is_last = (number + 1) % parts == 0
        with nullcontext() if is_last else step.accumulate():
            losses.append(step(batch(number, device)))
        if is_last:
            losses += [] if step.grad_norm is None else [step.grad_norm]
            schedule.step()
    return losses, contents(model, optimizer)


def contents(model, optimizer):
    state = [dict(optimizer.state.get(p, {})) for p in model.parameters()]
    everything = dict(model.state_dict()), state
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.cpu().clone(), everything)


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance)
