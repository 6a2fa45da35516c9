"""The fine print of autograd: what a Function is given, gradients' dtypes, and transforms."""

import pytest
import torch
import torch.nn.functional as F
from oracle import FORMS, Sandwich, assert_like_eager, energy, features, mlp
from pipelined import pipelined
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import lowtide
from benchmarks.meter import peak_bytes
from conformance.ranks import on_ranks


class Optional(torch.autograd.Function):
    """Its gradient shows what it was given for each result."""

    @staticmethod
    def forward(ctx, x, materializes):
        ctx.set_materialize_grads(materializes)
        ctx.mark_non_differentiable(signs := x.sign())
        return 2 * x, None, 3 * x, signs, "text", x.argmax(1), 5 * x

    @staticmethod
    def backward(ctx, *gradients):
        given = [(i, each) for i, each in enumerate(gradients) if each is not None]
        shapes = sum((i + 1) * each.dim() for i, each in given) / 1000
        return sum(each * (i + 1) for i, each in given if each.dim() == 2) + shapes, None


@pytest.mark.parametrize("materializes", [False, True])
@pytest.mark.parametrize("used", [(0,), (2,), (0, 6), (0, 2, 6)])
def test_a_function_is_given_zeros_or_none_as_in_eager(materializes, used):
    def middle(model, h):
        results = Optional.apply(h, materializes)
        model.metric = results[6].mean()  # No gradient comes this way.
        return sum(results[i] for i in used)

    assert_like_eager(lambda: Sandwich(middle))


@pytest.mark.parametrize("used", [0, 2])
def test_the_caller_decides_which_results_of_a_function_get_none(used):
    layer, x = nn.Linear(16, 16), features()

    def gradient(forward):
        return torch.autograd.grad(forward(x)[used].sum(), layer.weight)

    def forward(x):
        return Optional.apply(layer(x), False)

    assert_close(gradient(lowtide.compile(forward)), gradient(forward))


def test_a_program_with_such_a_function_parses_back():
    x = features().requires_grad_()
    program = lowtide.capture(lambda x: sum(Optional.apply(x, False)[::2][:2]).sum(), x)
    (gradient,) = lowtide.run(lowtide.grad(lowtide.parse(str(program))), x)
    assert_close(gradient, torch.full_like(x, 1 + 3 + 0.008))


def test_a_module_s_backward_hook_gets_none_for_an_unused_result():
    class Pair(nn.Module):
        def forward(self, x):
            return 2 * x, 3 * x

    def build():
        pair = Pair()
        pair.register_full_backward_hook(lambda _, into, out: (into[0] * (2 + (out[1] is None)),))
        return Sandwich(lambda m, h: m.pair(h)[0], pair=pair)

    assert_like_eager(build)


class Reversible(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.sinh())
        return y

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().asinh().requires_grad_()
            return torch.autograd.grad(x.sinh(), x, gradient)


def test_a_backward_differentiates_from_its_own_saved_result():
    assert_like_eager(lambda: Sandwich(lambda m, h: Reversible.apply(Reversible.apply(h) / 4)))


def dual(model, h):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model.inner(forward_ad.make_dual(h, h.cos()))).tangent


class Sine(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.sin())
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, gradient: gradient * ctx.saved_tensors[0].cos())


TRANSFORMS = {
    "vmap of a Function": lambda m, h: torch.func.vmap(Sine.apply)(h),
    "grad of a Function": lambda m, h: torch.func.grad(lambda x: Sine.apply(x).square().sum())(h),
    "grad": lambda m, h: torch.func.grad(lambda x: m.inner(x).sum())(h),
    "vjp": lambda m, h: torch.func.vjp(m.inner, h)[1](h.sin())[0],
    "vmap of jacrev": lambda m, h: torch.func.vmap(torch.func.jacrev(m.inner))(h).sum(1),
    "jvp": lambda m, h: torch.func.jvp(m.inner, (h,), (h.sin(),))[1],
    "hessian": lambda m, h: h @ torch.func.hessian(lambda x: m.inner(x).sum())(h[0]),
    "dual numbers": dual,
    "grad of func.grad": lambda m, h: torch.autograd.grad(
        torch.func.grad(lambda x: m.inner(x).sum())(h).square().sum(), h, create_graph=True
    )[0],
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_transform_in_the_forward_is_trained_through(name):
    def build():
        return Sandwich(TRANSFORMS[name], inner=nn.Sequential(nn.Linear(16, 16), nn.Tanh()))

    assert_like_eager(build, tolerance=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_a_hook_that_differentiates_through_an_activation_is_refused(form):
    def middle(model, h):
        point = h.detach().requires_grad_()
        image = point.tanh()
        h.register_hook(lambda g: g + torch.autograd.grad(image, point, g)[0])
        return h

    with pytest.raises(lowtide.CaptureError, match=r"hook that differentiates.*contract.py:\d+"):
        form(Sandwich(middle))(features())


def test_a_hook_may_differentiate_a_graph_of_its_own():
    def middle(model, h):
        def solve(gradient):
            with torch.enable_grad():
                point = h.detach().requires_grad_()
                return gradient + torch.autograd.grad(point.tanh(), point, gradient)[0]

        (result := h * 1).register_hook(solve)
        return result

    assert_like_eager(lambda: Sandwich(middle))


class Recurrent(nn.Module):
    def __init__(self, dtype, grad_dtype):
        super().__init__()
        self.cell, self.gain = nn.Linear(16, 16), nn.Parameter(torch.rand(16))
        for parameter in self.to(dtype).parameters():
            parameter.grad_dtype = grad_dtype

    def forward(self, x):
        for _ in range(8):
            x = (self.cell(x.to(self.gain.dtype)).float() * self.gain).tanh()
        return energy(x)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "dtypes",
    [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16), (torch.bfloat16, None)],
)
def test_gradients_are_summed_in_their_grad_dtype(form, dtypes):
    model, x = Recurrent(*dtypes), features()
    expected = torch.autograd.grad(model(x), list(model.parameters()))
    form(model, exact=True)(x)
    assert_close([p.grad for p in model.parameters()], list(expected), rtol=0, atol=0)


@pytest.mark.parametrize("exact", [False, True])
def test_wide_gradients_count_against_the_budget(exact):
    model, x = mlp(4, 128).bfloat16(), features(2048, 128).bfloat16()
    for parameter in model.parameters():
        parameter.grad_dtype = torch.float32
    expected = torch.autograd.grad(energy(model(x)), list(model.parameters()))
    step = lowtide.train_step(model, "min", loss=energy, exact=exact)
    assert peak_bytes(lambda: step(x)) <= step.plan.peak_bytes
    assert_close([p.grad for p in model.parameters()], list(expected), rtol=0.05, atol=5e-3)


@on_ranks(1)
def test_a_pipeline_keeps_the_grad_dtype():
    model, x = Recurrent(torch.bfloat16, torch.float32), features()
    expected = torch.autograd.grad(2 * model(x), list(model.parameters()))
    step = pipelined(model)
    step(x), step(x)
    assert_close([p.grad for p in model.parameters()], list(expected), rtol=0.05, atol=2e-3)


READS = {
    "the first token of an embedding": lambda m, ids: m.head(m.table(ids))[:, 0],
    "the first of what is gathered": lambda m, ids: m.head(
        m.head(m.table(ids * 0)).gather(2, ids[..., None].expand(-1, -1, 32))
    )[:, 0],
    "no embedding": lambda m, ids: (m.table(ids), m.head.weight)[1],
    "nothing that is indexed": lambda m, ids: (m.table.weight[ids + 0], m.head.weight)[1],
    "no loss": lambda m, ids: (F.cross_entropy(m.head.weight[:16], ids[0]), m.head.weight)[1],
}


@pytest.mark.parametrize("read", READS)
def test_a_bad_index_fails_even_where_nothing_reads_the_result(read):
    model = nn.ModuleDict({"table": nn.Embedding(9, 32), "head": nn.Linear(32, 32)})
    ids = torch.ones(8, 16, dtype=torch.long)
    step = lowtide.train_step(lambda ids: READS[read](model, ids).sum(), fuse=True)
    assert_close(step(ids), READS[read](model, ids).sum().detach())
    ids[0, 5] = 99
    with pytest.raises((IndexError, RuntimeError)) as eagers:
        READS[read](model, ids)
    with pytest.raises(eagers.type, match=r"contract.py:\d+"):
        step(ids)
