"""The models behind the stored files. Stored IR names this file's lines, so only append to it."""

import torch
from torch import nn


class Cube(torch.autograd.Function):
    """Its backward is not the true derivative, so that a lost backward shows."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.cos()


class Varied(nn.Module):
    """Writes buffers, draws, takes and gives lists, and has every kind of attribute."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))

    def forward(self, x, parts):
        h = Cube.apply(self.body(x + torch.cat(parts)))
        top, bottom = nn.functional.gelu(h, approximate="tanh").t().split(2)
        ramp = torch.arange(6, dtype=torch.float64, device="cpu").to(torch.float32)
        turned = (bottom.detach() * (1 + 2j)).conj().imag
        floor = top.masked_fill(ramp > 4, float("-inf")).softmax(-1)
        packed = top.clone(memory_format=torch.contiguous_format)
        packed[0].mul_(-1e-3)
        return (floor * bottom + packed * turned).sum(), [top, None, bottom]


def stack():
    """Of PyTorch's own classes alone, so that its pickle names nothing of the tests."""
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(*blocks)


def rows(count=8):
    return torch.arange(count * 4.0).reshape(count, 4).sin()


def energy(output):
    return output.square().mean()


class Regressor(nn.Module):
    """`stack` with its loss, as Trainer wants it."""

    def __init__(self):
        super().__init__()
        self.body = stack()

    def forward(self, x):
        return {"loss": energy(self.body(x))}


def exchanging(x):
    """Calls each kind of collective."""
    dist, total, first = torch.distributed, x.sum(0), x[0].clone()
    gathered, share, swapped = x.new_empty(2 * len(x), 4), x.new_empty(4, 4), torch.empty_like(x)
    dist.all_reduce(total)
    dist.broadcast(first, 0)
    dist.all_gather([*gathered.chunk(2)], x)
    dist.reduce_scatter(share, [*x.chunk(2)])
    dist.all_to_all_single(swapped, x)
    return total, first, gathered, share, swapped
