import random

import pytest
import torch

import lowtide
from benchmarks.meter import MIB, peak_bytes
from lowtide.ir import kernels, operator
from lowtide.ir.types import CPU
from lowtide.record.reading.needs import needed_bytes

ELEMENTS, SCALARS = 1 << 16, 4 << 10
DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int32, torch.int64]


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def column(rng, dtypes):
    """Random values, from a narrow range or nearly all distinct, with or without gaps."""
    dtype, gap = rng.choice(dtypes), rng.choice([1, 2])
    high = 1 << 24 if dtype.is_floating_point else rng.choice([2, 5])
    return torch.randint(high, (ELEMENTS, gap)).to(dtype)[:, 0]


def matrix(rng, dtypes=DTYPES):
    flat = column(rng, dtypes)
    return flat.view(-1, 256) if rng.random() < 0.5 else flat.view(256, -1).T


def extras(rng):
    return {"return_inverse": rng.random() < 0.5, "return_counts": rng.random() < 0.5}


WIDE, COUNTS = [torch.float32, torch.int64], [torch.int32, torch.int64]
OPERANDS = {
    "nonzero": lambda rng: {"self": matrix(rng)},
    "masked_select": lambda rng: {
        "self": matrix(rng),
        "mask": matrix(rng, [torch.bool])[:, : rng.choice([1, None])],
    },
    "_unique2": lambda rng: {
        "self": matrix(rng, [torch.bool, torch.uint8, *WIDE]),
        **extras(rng),
    },
    "unique_dim": lambda rng: {"self": matrix(rng, WIDE), "dim": rng.randrange(2), **extras(rng)},
    "unique_consecutive": lambda rng: {
        "self": matrix(rng),
        "dim": rng.choice([None, 0, -1]),
        **extras(rng),
    },
    "repeat_interleave.Tensor": lambda rng: {"repeats": column(rng, COUNTS) // rng.choice([1, 9])},
    "bincount": lambda rng: {
        "self": column(rng, [torch.uint8, *COUNTS]),
        "weights": rng.choice([None, column(rng, DTYPES[1:])]),
        "minlength": rng.choice([0, ELEMENTS]),
    },
}


@pytest.mark.parametrize("name", OPERANDS)
def test_the_formulas_are_what_the_kernels_take(name, threads):
    target, rng = operator(f"aten.{name}"), random.Random(0)
    for _ in range(20):
        given = OPERANDS[name](rng)
        peak = peak_bytes(lambda given=given: kernels.apply(target, given, CPU))
        needed = needed_bytes(target, given, {}, lambda nbytes: False)
        assert peak - SCALARS <= needed <= 1.01 * peak + SCALARS
        assert needed <= needed_bytes(target, given, {}, lambda nbytes: True)


def test_large_repeats_do_not_overflow():
    given = {"repeats": torch.full((2,), 1 << 30, dtype=torch.int32)}
    assert needed_bytes(operator("aten.repeat_interleave.Tensor"), given, {}, bool) >= 8 << 30


def counting(read, budget, **options):
    weight = torch.ones(1, requires_grad=True)
    return lowtide.train_step(lambda x: weight.sum() * len(read(x)), budget, **options)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.masked_select(torch.ones(3, dtype=torch.bool)),
        lambda x: x.masked_select(x),
        lambda x: x[0].unique(dim=0),
        lambda x: x[0].unique_consecutive(dim=0),
        lambda x: x.bincount(),
        lambda x: x.abs().bincount(torch.ones(3)),
        lambda x: x.to(torch.uint16).bincount(),
        lambda x: torch.repeat_interleave(x),
        lambda x: torch.repeat_interleave(x[1]),
        lambda x: torch.repeat_interleave(x.abs().float()),
    ],
)
def test_bad_operands_raise_the_ops_own_error(read):
    x = torch.tensor([-1, 1 << 24])
    with pytest.raises((RuntimeError, IndexError)) as eager:
        read(x)
    with pytest.raises(type(eager.value)) as caught:
        counting(read, 20 * MIB)(x)
    assert str(eager.value) in str(caught.value)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.unique(return_counts=True)[1],
        lambda x: (x > 6).unique(),
        lambda x: x.masked_select(x > 6),
        lambda x: torch.repeat_interleave(x // 7),
    ],
)
@pytest.mark.parametrize("elements", [1 << 17, 2 << 20])
def test_a_budget_that_the_op_fits_is_not_refused(read, elements):
    x = torch.randint(8, (elements,))
    lowest = counting(read, "min")
    budget = peak_bytes(lambda: lowest(x)) + MIB // 4
    assert lowest.plan.peak_bytes <= budget
    step = counting(read, budget)
    assert peak_bytes(lambda: step(x)) <= budget


def test_a_static_step_replays_a_read_of_a_view_of_a_large_input():
    calls = []
    step = counting(lambda x: calls.append(1) or x[0].nonzero(), 20 * MIB, static=True)
    x = torch.eye(2, 8 << 20)
    step(x)
    recorded = len(calls)
    step(x)
    assert len(calls) == recorded
