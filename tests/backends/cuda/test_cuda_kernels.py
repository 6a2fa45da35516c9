"""What CUDA's kernels take for granted, or do otherwise than the CPU's."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_like_eager, energy, whole_step
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import lowtide
from benchmarks.meter import device_peaks
from lowtide.compiler.ranking import Ranking
from lowtide.cost import table
from lowtide.cost.estimate import likely
from lowtide.ir import Builder, TensorType, Value, operator
from lowtide.split import Split
from lowtide.split.adders import add_narrow_product
from lowtide.support.gpus import reported_as

HALF = {"device": "cuda", "dtype": torch.bfloat16}


class Attends(nn.Linear):
    def __init__(self, after=lambda mixed: mixed):
        super().__init__(16, 128, **HALF)
        self.after = after

    def forward(self, x, mask=None):
        q = super().forward(x).unflatten(2, (2, 64)).transpose(1, 2)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return energy(self.after(F.scaled_dot_product_attention(q, q, q, mask)).float())


def test_the_mock_prefers_cudnn_s_attention(mock):
    q = torch.zeros(1, 2, 16, 64, **HALF)
    program = lowtide.capture(lambda q: F.scaled_dot_product_attention(q, q, q), q)
    assert "_scaled_dot_product_cudnn_attention" in str(program)


def test_slices_of_a_mask_of_odd_length_are_aligned_within_the_budget(monkeypatch):
    monkeypatch.setattr(Ranking, "lowest", Split(3))
    batch = [torch.randn(3, 63, 16, **HALF), torch.randn(3, 1, 63, 63, **HALF)]
    assert_like_eager(Attends, lambda: batch, [whole_step], 1e-2, steps=1, fuse=False)
    step = lowtide.train_step(Attends(), "min", fuse=False)
    assert "slices" in str(step.prepare(*batch))
    assert device_peaks(lambda: step(*batch))[0] <= step.plan.peak_bytes


def test_cudnn_s_cached_backward_meets_one_layout_of_gradient():
    """In eager, the second layout would be read with the first one's strides."""
    x, gradients = torch.randn(2, 24, 16, **HALF), []
    for after in (lambda mixed: mixed.transpose(1, 2).contiguous(), torch.Tensor.contiguous):
        torch.manual_seed(0)
        lowtide.train_step(model := Attends(after), fuse=False)(x)
        gradients.append(model.weight.grad)
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("is_eager_first", [False, True])
def test_cudnn_s_cached_backward_is_not_shared_with_eager(samples, is_eager_first):
    """Eager's gradient has the heads first here, and the output the tokens."""
    model, gradients = Attends(torch.Tensor.contiguous), []
    x = torch.randn(samples, 40 + 8 * is_eager_first, 16, **HALF)  # A length of its own.
    compiled = lowtide.compile(model, fuse=False)
    for forward in (model, compiled) if is_eager_first else (compiled, model):
        model.zero_grad()
        forward(x).backward()
        gradients.append(model.weight.grad)
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("split", [Split(2), Split(1, 16 << 10)], ids=str)
def test_an_embedding_s_gradient_is_not_rounded_row_by_row(split, monkeypatch):
    class Model(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).float().exp().mean() + self.weight.float().sum() / 4096

    monkeypatch.setattr(Ranking, "lowest", split)
    model, ids = Model(2, 16, **HALF), torch.randint(2, (2048,), device="cuda")
    (expected,) = torch.autograd.grad(model(ids), model.weight)
    lowtide.train_step(model, "min", fuse=False)(ids)
    torch.testing.assert_close(model.weight.grad, expected, rtol=3e-2, atol=0)


def test_a_grouped_product_is_charged_no_copy_of_its_bank():
    bank, x = torch.zeros(8, 512, 512, **HALF), torch.zeros(128, 512, **HALF, requires_grad=True)
    ends = torch.arange(16, 129, 16, dtype=torch.int32, device="cuda")
    for _ in range(2):  # The first also counts cuBLAS's workspace.
        step = lowtide.train_step(lambda x: torch._grouped_mm(x, bank, ends).float().sum(), "min")
        plan = step.prepare(x)
    assert device_peaks(lambda: step(x))[0] <= plan.peak_bytes < bank.nbytes


def test_the_suites_compare_convolutions_without_tf32(mock):
    x, weight = torch.randn(1, 8, 6, 6), torch.randn(4, 8, 3, 3)

    def error():
        return (F.conv2d(x.cuda(), weight.cuda()).cpu() - F.conv2d(x, weight)).abs().max()

    assert error() < 1e-5
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert error() > 1e-4


def test_rates_are_those_of_the_gpu_s_name_and_the_dtype(mock):
    def seconds(dtype):
        large = Value(TensorType.contiguous([8192, 8192], dtype, torch.device("cuda", 0)))
        return likely(Builder().append(operator("aten.mm"), {"self": large, "mat2": large})).seconds

    assert 2 * 8192**3 / seconds(torch.bfloat16) == pytest.approx(989e12 / 2, rel=0.15)
    assert 2 * 8192**3 / seconds(torch.float32) == pytest.approx(67e12 / 2, rel=0.15)
    names = (
        "NVIDIA A100-SXM4-80GB",
        "Tesla V100-SXM2-16GB",
        "NVIDIA A10",
        "NVIDIA GeForce RTX 4090",
    )
    assert [reported_as(n).name for n in names] == ["A100-80GB", "V100-32GB", "A10", "RTX-4090"]
    assert not reported_as("NVIDIA RTX A4000")


def test_a_product_goes_into_a_float32_total_unrounded_and_without_a_copy():
    left, right = torch.randn(256, 64, **HALF), torch.randn(64, 256, **HALF)
    total, expected = torch.zeros(256, 256, device="cuda"), left.float() @ right.float()
    add_narrow_product.kernel(total, left, right)
    assert device_peaks(lambda: add_narrow_product.kernel(total, left, right))[0] < left.nbytes
    torch.testing.assert_close(total, 2 * expected, rtol=1e-4, atol=1e-4)


def test_a_new_length_measures_no_product_in_half_precision(monkeypatch):
    model = nn.Sequential(nn.Linear(72, 88), nn.Tanh(), nn.Linear(88, 72)).to(**HALF)
    step = lowtide.train_step(model, "1GiB", loss=lambda y: energy(y.float()), fuse=False)
    for rows in (96, 128, 104):
        step(torch.randn(rows, 72, **HALF))
    measured, measure = [], table.measure
    monkeypatch.setattr(
        table, "measure", lambda op, *a, **k: measured.append(op) or measure(op, *a, **k)
    )
    x = torch.randn(112, 72, **HALF)
    assert device_peaks(lambda: step(x))[0] <= step.plan.peak_bytes
    assert not [op for op in measured if op.operator.name.endswith("mm")]


def test_a_read_may_keep_the_results_of_an_attention_without_gradients():
    def forward(q, weight):
        with torch.no_grad():
            for _ in range(20):
                q = F.scaled_dot_product_attention(q, q, q)
        return (q * weight).sum() * q.float().sum().item()

    q, weight = torch.randn(1, 2, 8, 16, **HALF), torch.ones(16, **HALF, requires_grad=True)
    loss = lowtide.train_step(forward, "1GiB", fuse=False)(q, weight)
    torch.testing.assert_close(loss, forward(q, weight).detach())
