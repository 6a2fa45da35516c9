"""A small transformer with many kinds of attention and loss, and padded batches for it."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lowtide
from conformance.judge import peak_bytes

WORDS, WIDTH, HEADS, IGNORED = 37, 16, 2, -100


class Linear(torch.autograd.Function):
    """As a quantised layer is written."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0].t(), None


class BiasedBackward(Linear):
    @staticmethod
    def backward(ctx, grad):
        return F.linear(grad, *ctx.saved_tensors, ctx.saved_tensors[0][0]), None


def spelled_out(hide, query, key, value, seen, dropout):
    scores = hide(query @ key.mT / 3, seen)
    return F.dropout(scores.softmax(-1), dropout) @ value


def lowest_bias(scores, seen):
    return scores + torch.where(seen, scores.new_zeros(()), torch.finfo(scores.dtype).min)


def past_only(scores):
    return scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)


def with_gate(gate):
    return lambda self, h: h * gate(self.side(h))


ATTENTIONS = {
    "flags": lambda q, k, v, seen, p: F.scaled_dot_product_attention(q, k, v, seen, p),
    "bias": lambda q, k, v, seen, p: F.scaled_dot_product_attention(
        q, k, v, torch.where(seen, 0.0, -torch.inf).to(q.dtype)
    ),
    "causal": lambda q, k, v, seen, p: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "unmasked": lambda q, k, v, seen, p: F.scaled_dot_product_attention(q, k, v),
    "lowest bias": partial(spelled_out, lowest_bias),
    "lowest fill": partial(spelled_out, lambda s, seen: s.masked_fill(~seen, -1e35)),
    "two masks": partial(spelled_out, lambda s, seen: lowest_bias(past_only(s), seen)),
    "causal and a bias": lambda q, k, v, seen, p: F.scaled_dot_product_attention(
        q, k, v, lowest_bias(q.new_zeros(()), seen), is_causal=True
    ),
    "mild fill": partial(spelled_out, lambda s, seen: s.masked_fill(~seen, -2.0)),
}
MIDDLES = {
    "nothing": lambda self, h: h,
    "norm by hand": lambda self, h: h * (h.square().mean(-1, True) + 1e-6).rsqrt(),
    "normalize": lambda self, h: F.normalize(h, dim=-1),
    "function": lambda self, h: Linear.apply(h, self.frozen),
    "tokens first": lambda self, h: self.side(h.transpose(0, 1).contiguous()).transpose(0, 1),
    "unit length": lambda self, h: (
        (g := F.linear(h, self.side.weight)) / g.norm(dim=-1, keepdim=True)
    ),
    "logarithm": lambda self, h: F.linear(h, self.side.weight).abs().log(),
    "root": lambda self, h: F.linear(h, self.side.weight).square().sum(-1, True).sqrt() * h,
    "top three": with_gate(lambda g: g.where(g > g.topk(3)[0][..., -1:], -torch.inf).softmax(-1)),
    "above the least": with_gate(
        lambda g: g.masked_fill(g <= g.amin(-1, True), -torch.inf).softmax(-1)
    ),
    "inverse cube": with_gate(lambda g: (g.square().mean(-1, True) + 1e-110).pow(-3).tanh()),
    "narrow factor": with_gate(
        lambda g: g * (g.square().mean(-1, True) + 1e-12).rsqrt().half().double()
    ),
    "layer norm by hand": lambda self, h: (
        (h - h.mean(-1, True)) / ((h - h.mean(-1, True)).pow(2).mean(-1, True) + 1e-7).sqrt()
    ),
    "biased backward": lambda self, h: BiasedBackward.apply(self.side(h), self.frozen),
    "shifted": lambda self, h: torch.cat([h[:, -1:], self.side(h)[:, :-1]], 1),
    "centred": lambda self, h: h - self.side(h).mean(1, keepdim=True),
    "batch norm": lambda self, h: self.batch_norm(self.side(h).mT).mT,
    "hooked": lambda self, h: ((g := self.side(h)).register_hook(lambda grad: grad + 0.01), g)[1],
}


def weighted(logits, labels, real):
    losses = F.cross_entropy(logits.mT, labels.clamp(min=0), reduction="none")
    return (losses * (labels != IGNORED) * real).sum() / 7


def picked(logits, labels, real):
    return F.cross_entropy(logits[labels >= 0], labels[labels >= 0], reduction="sum")


def last_token(logits, labels, real):
    places = (real * torch.arange(real.shape[1])).argmax(1)
    return logits[torch.arange(len(logits)), places].square().mean()


def flat(logits, labels, real, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum", **options)


LOSSES = {
    "ignored": flat,
    "smoothed": partial(flat, label_smoothing=0.1),
    "shifted": lambda logits, labels, real: flat(logits[:, :-1], labels[:, 1:], real),
    "by class": lambda logits, labels, real: F.cross_entropy(logits.mT, labels, reduction="sum"),
    "weighted": weighted,
    "where": lambda logits, labels, real: logits.logsumexp(-1).where(real, 0).sum(),
    "picked": picked,
    "last token": last_token,
    "first token": lambda logits, labels, real: logits[:, 0].square().mean(),
    "pooled": lambda logits, labels, real: (logits * real[..., None]).mean(1).square().sum(),
    "with padding": lambda logits, labels, real: flat(logits, labels, real) + logits.mean(1).std(),
}


class Model(nn.Module):
    def __init__(self, attention="flags", middle="nothing", loss="ignored", causal=True, drop=0.0):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.inner = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.outer = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.norm, self.side = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("frozen", torch.randn(WIDTH, WIDTH) / 4)
        self.attend, self.middle, self.loss = ATTENTIONS[attention], MIDDLES[middle], LOSSES[loss]
        self.causal, self.drop = causal, drop
        self.is_causal_itself = attention in ("two masks", "causal and a bias")

    def logits(self, ids, real):
        h, places = self.words(ids), torch.arange(ids.shape[1], device=ids.device)
        seen = real[:, None, None] & (places <= places[:, None] + (0 if self.causal else 99))
        seen = real[:, None, None] if self.is_causal_itself else seen
        for inner, outer in zip(self.inner, self.outer):
            heads = inner(self.norm(h)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = self.attend(*heads.unbind(), seen, self.drop).transpose(1, 2).flatten(2)
            h = self.middle(self, h + F.dropout(F.gelu(outer(mixed)), self.drop))
        return self.head(h)

    def forward(self, ids, labels, real):
        return self.loss(self.logits(ids, real), labels, real)


def batch(samples=4, length=12, padding="right", labelled=0.5, labels_padding=False):
    lengths, places = torch.randint(1, length + 1, (samples, 1)), torch.arange(length)
    masks = {"right": places < lengths, "left": places >= length - lengths}
    masks |= {"holes": torch.rand(samples, length) < 0.6, "none": (places >= 0).repeat(samples, 1)}
    ids, real = torch.randint(WORDS, (samples, length)), masks[padding]
    is_labelled = (torch.rand(ids.shape) < labelled) & (real | labels_padding)
    return ids, ids.masked_fill(~is_labelled, IGNORED), real


def with_a_third_real():
    ids, _, real = batch(padding="none")
    real[:, 4:] = False
    return ids, ids.masked_fill(~real, IGNORED), real


def random_case(choose):
    """A model, and a function that draws batches of one size."""
    tables = ATTENTIONS, [*MIDDLES, *["nothing"] * 4], LOSSES, (True, False), (0, 0, 0.2)
    model = Model(*(choose([*table]) for table in tables)).double()
    sizes = choose([(1, 12), (4, 12), (2, 2), (6, 6), (3, 16)])
    kinds = ("right", "left", "holes", "none"), (0, 0.2, 0.6, 1), (False, False, True)
    return model, lambda: batch(*sizes, *map(choose, kinds))


def assert_like_eager(model, batches, memory="1GiB", context=torch.enable_grad, **options):
    """Returns the last plan."""
    step = lowtide.train_step(ours := copy.deepcopy(model), memory, **options)
    for seed, args in enumerate(batches):
        torch.manual_seed(seed)
        with context():
            expected = model(*args)
        expected.backward()
        after, losses = torch.rand(2), []
        torch.manual_seed(seed)
        with context():
            peak = peak_bytes(lambda: losses.append(step(*args)))  # noqa: B023
        assert_close([losses[0], torch.rand(2)], [expected.detach(), after])
        assert_close(*([p.grad for p in each.parameters()] for each in (ours, model)))
        assert_close(ours.state_dict(), model.state_dict())
        assert peak <= step.plan.peak_bytes
    return step.plan
