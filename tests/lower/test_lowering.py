import pytest
import torch
import torch.nn.functional as F
from oracle import Sandwich, assert_like_eager, features, operators
from torch import nn
from torch.testing import assert_close

import lowtide
from benchmarks.meter import MIB, peak_bytes
from lowtide.backends import backend_for
from lowtide.backends.cpu import resident
from lowtide.cost import table
from lowtide.cost.estimate import estimate
from lowtide.cost.measure import measure
from lowtide.ir.types import CPU
from lowtide.lower import StorageGraph


def planner_view(program):
    storage = StorageGraph(program, CPU)
    return storage, storage.graph([estimate(op) for op in storage.nodes])


class TestShapeOnlyReads:
    def test_the_value_is_freed_in_the_forward_and_not_recomputed(self):
        x = torch.randn(1, 1, 512, 512, requires_grad=True)
        step = lowtide.train_step(lambda x: F.avg_pool2d(x * 2, 64).square().sum(), "min")
        step(x)
        assert not step.plan.recompute_seconds and step.plan.peak_bytes < 1.5 * x.nbytes
        assert_close(x.grad, torch.autograd.grad(F.avg_pool2d(x * 2, 64).square().sum(), x)[0])

    def test_a_value_in_a_shape_slot_and_a_data_slot_is_data(self):
        def f(x):
            y = x.sin()
            return torch.ops.aten.avg_pool2d_backward(y, y, [1, 1], [1, 1], [0, 0], False, True, 2)

        x = torch.randn(1, 4, 4)
        program = lowtide.capture(f, x)
        assert program.ops[-1].data_operands == program.ops[0].defined
        assert_close(lowtide.run(program, x), (f(x),))


class TestLists:
    TEXT = """lowtide-ir 1
    program([%0: float32[2], %1: float32[2] on "meta", %2: float32[2]]) {
      %3: float32[6] on "meta" = aten.cat([%0, %1, %2])
      return %3
    }"""

    def test_each_element_is_placed(self):
        program = lowtide.parse(self.TEXT)
        placed = lowtide.run_passes(program, ["place"], verify=True)
        assert operators(placed) == ["aten._to_copy", "aten._to_copy", "aten.cat"]
        (result,) = lowtide.run(program, [torch.ones(2)] * 3)
        assert result.is_meta and result.shape == (6,)

    def test_no_element_is_freed_before_its_last_reader(self):
        def f(xs):
            ys = [x.sin() for x in xs]
            return torch.cat(ys).sum() + ys[0].cos() * xs[1]

        xs = [torch.randn(3), torch.randn(3)]
        program = lowtide.capture(f, xs)
        for _ in range(2):
            assert_close(lowtide.run(program, xs), (f(xs),))

    def test_the_planner_sees_elements(self):
        def f(x):
            pieces = torch.split_with_sizes_copy(x, [1, 3])
            return torch.cat(pieces), pieces[0].sin()

        _, graph = planner_view(lowtide.capture(f, torch.randn(4)))
        assert graph.size.tolist() == [4, 12, 16, 4]
        assert graph.read.tolist() == [0, 1, 0]


def test_a_plan_s_time_comes_from_the_stopwatch(monkeypatch, tmp_path):
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(table, "measure", measure)
    monkeypatch.setattr(type(backend_for(CPU)), "stopwatch", lambda self: lambda: 2.0)
    plan = lowtide.train_step(torch.dot, fuse=False).prepare(*torch.ones(2, 8, requires_grad=True))
    assert plan.seconds == pytest.approx(3 * 2.0, abs=0.01), "a product and two gradients"


def test_inputs_and_parameters_cost_nothing_to_keep():
    model, x = nn.Linear(1024, 1024).requires_grad_(False), features(1024, 1024)
    scale = torch.ones((), requires_grad=True)
    step = lowtide.train_step(lambda x: (model(x[:8]) * scale).sum(), memory=MIB)
    assert peak_bytes(lambda: step(x)) < MIB / 4


def test_dead_buffers_are_reused_in_place_and_inputs_never():
    x = torch.randn(MIB // 4)
    before = x.clone()
    program = lowtide.capture(lambda x: (x.sin().exp() + 1).tanh(), x)
    assert peak_bytes(lambda: lowtide.run(program, x)) < 1.1 * MIB
    assert torch.equal(x, before)


def test_a_kernels_error_names_the_users_line():
    table = nn.Embedding(4, 3)

    def model(ids):
        return table(ids).sum()

    line = model.__code__.co_firstlineno + 1
    with pytest.raises(lowtide.KernelError, match=rf"embedding failed at .*lowering.py:{line}"):
        lowtide.train_step(model)(torch.tensor([9]))
    with pytest.raises(IndexError):
        lowtide.train_step(model)(torch.tensor([9]))


def test_a_step_returns_the_gaps_that_outgrow_its_budget(monkeypatch):
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    trims, gaps = [], resident.Gaps(100 << 20)
    monkeypatch.setattr(resident, "_trim", trims.append)

    def step(*sizes):
        before = len(trims)
        for at, size in enumerate(sizes):
            readings = iter([size << 20, 500 << 20])  # The second follows a trim.
            monkeypatch.setattr(resident, "_resident", readings.__next__)
            gaps.watch(0, 8 << 20) if at else gaps.begin()
        return len(trims) - before

    assert step(520, 520, 590, 700, 600) == 2
    assert [step(630, 600) + step(600, 620, 600) for _ in range(20)] == [0] * 20
    assert step(600, 640, 600) == 1, "small growth between steps must not add up"
    assert step(900, 850, 700) == 0
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", str(1 << 30))
    gaps = resident.Gaps(100 << 20)
    assert step(520, 520) == 1 and step(520, 1500) == 0


@pytest.mark.parametrize("fuse", [False, True])
def test_no_step_lets_gaps_pile_up(fuse):
    step = lowtide.train_step(torch.nn.Linear(8, 1024), loss=torch.sum, fuse=fuse)
    assert step.prepare(torch.ones(4096, 8))._details.code.watched


def test_a_hook_may_give_a_weight_other_strides():
    def middle(self, h):
        def turn(_):
            self.square.data = self.square.data.t().contiguous().t()

        (h := h @ self.square).register_hook(turn)
        return h

    def build():
        return Sandwich(middle, square=torch.nn.Parameter(torch.randn(16, 16) / 4))

    assert_like_eager(build, memory="1GiB")
