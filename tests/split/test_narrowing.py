import random

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_like_eager, energy
from pipelined import assert_gradients
from torch import nn

import lowtide
from conformance.ranks import on_ranks
from lowtide.compiler import fusing
from lowtide.compiler.spec import Fusion
from lowtide.cost.estimate import multiplications
from lowtide.split import narrow

TOKENS, WIDTH = 12, 16


@pytest.fixture(autouse=True)
def narrowed_without_regions(monkeypatch):
    monkeypatch.setattr(fusing.Fusing, "choices", lambda *_: [Fusion(True, least_gain=1e9)])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad + grad.roll(1, 1)


def attend(h, layer, **options):
    q, k = (x.unflatten(-1, (2, -1)).transpose(1, 2) for x in (layer(h), h))
    return F.scaled_dot_product_attention(q, k, k, **options).transpose(1, 2).flatten(2)


def hooked(h, layer):
    h = layer(h)
    h.register_hook(lambda grad: grad + 0.01)
    return h


def partly_stopped(h, layer):
    with torch.no_grad():
        scale = h.sigmoid()
    return layer(h) * scale + h.detach()


def overwritten(h, layer):
    h = layer(h)
    h[..., :4] *= 2
    return h.relu_()


LAYERS = (
    lambda h, layer: h + F.gelu(layer(h)),
    lambda h, layer: F.layer_norm(h, [WIDTH], layer.bias),
    lambda h, layer: F.dropout(layer(h), 0.2),
    lambda h, layer: layer(h.transpose(0, 1)).transpose(0, 1),
    lambda h, layer: layer(h.flatten(0, 1)).softmax(-1).view(h.shape),
    lambda h, layer: h * layer.weight[:TOKENS],
    lambda h, layer: layer(h.cumsum(1) / 4),
    lambda h, layer: layer(h - h.mean(1, keepdim=True)),
    lambda h, layer: layer(Doubled.apply(h)),
    lambda h, layer: attend(h, layer),
    lambda h, layer: attend(h, layer, is_causal=True),
    lambda h, layer: attend(h, layer, attn_mask=layer.weight.detach()[:TOKENS, :TOKENS]),
    hooked,
    partly_stopped,
    overwritten,
)
PICKS = (
    lambda h: h[:, 0],
    lambda h: h[:, -1].detach() * h[:, -1],
    lambda h: h[:, 3:7].reshape(-1, WIDTH),
    lambda h: F.dropout(h[:, -2:], 0.3),
    lambda h: h[1].t().contiguous().t(),
    lambda h: h[:, 2, None].expand(-1, 3, -1),
    lambda h: h[:, 0] + h[:, 1],
    lambda h: h[:, :, None].expand(-1, -1, 3, -1)[:, 0].repeat(1, 2, 1),
    lambda h: h[..., 5, None] * torch.ones(WIDTH),
    lambda h: h[:, 4].as_strided((2, WIDTH), (TOKENS * WIDTH, 1)) if h.is_contiguous() else h,
)


class Classifier(nn.Module):
    def __init__(self, moves, pick=PICKS[0]):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(len(moves) + 2))
        self.moves, self.pick = moves, pick

    def forward(self, x):
        h = self.layers[0](x)
        for move, layer in zip(self.moves, self.layers[1:]):
            h = move(h, layer)
        return energy(self.layers[-1](self.pick(h)))


def sequences(count=4):
    return [torch.randn(count, TOKENS, WIDTH)]


@pytest.mark.parametrize("seed", range(3 * len(LAYERS)))
def test_narrowed_steps_equal_eager(seed):
    chance = random.Random(seed)
    moves = [*chance.choices(LAYERS, k=2), LAYERS[seed % len(LAYERS)]]
    pick = PICKS[seed // 2 % len(PICKS)]
    assert_like_eager(lambda: Classifier(moves, pick), sequences, steps=2, memory="100%")


@pytest.mark.parametrize("pick", PICKS)
def test_each_pick_equals_eager(pick):
    assert_like_eager(lambda: Classifier(LAYERS[:1], pick), sequences, steps=1, memory="100%")


def test_the_last_block_works_on_one_token():
    def work(program):
        return sum(map(multiplications, program.ops))

    program = lowtide.capture(Classifier([LAYERS[9], LAYERS[2], LAYERS[0]]), *sequences())
    each_token, each_query = 4 * WIDTH * WIDTH, 2 * 4 * TOKENS * WIDTH
    assert work(program) - work(narrow(program, ())) == (TOKENS - 1) * (3 * each_token + each_query)


def test_a_narrowed_step_is_still_sliced():
    model, batch = Classifier([LAYERS[9], LAYERS[0]] * 4), sequences(1024)
    step = lowtide.train_step(model, "min")
    assert "slices" in str(step.prepare(*batch))
    step.verify(*batch)


@on_ranks(2)
def test_a_pipeline_is_narrowed_before_it_is_cut():
    model, reference = (Classifier([LAYERS[0], LAYERS[9], LAYERS[0]]) for _ in range(2))
    reference.load_state_dict(model.state_dict())
    step, batch = lowtide.train_step(model, pipeline=lowtide.Pipeline("1f1b", 2)), sequences()
    (expected := reference(*batch)).backward()
    torch.testing.assert_close(step(*batch), expected.detach())
    assert_gradients(step, reference)
