"""Code from other fields works, or is refused with its line and the true reason."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import FORMS, Sandwich, assert_like_eager, energy, features
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils import dlpack

import lowtide
from lowtide.passes import cleanup
from lowtide.record import tracer


def counted(model, h):
    model.count += 1
    return h * torch.tensor([model.count])


LISTS = {
    "tensor": lambda m, h: h * torch.tensor([h.max(), 2.0, *h[0, :14]]),
    "as_tensor": lambda m, h: h * torch.as_tensor([[h[0].argmax()], [h[1].argmax()]]).sum(),
    "new_tensor": lambda m, h: h * h.new_tensor([h.sum() > 0]),
    "a legacy constructor": lambda m, h: (
        h * torch.LongTensor([h.argmax()]) / torch.Tensor([h.max()])
    ),
    "an index": lambda m, h: h + h[:, [h[0].argmax(), 3]].sum(),
    "sizes": lambda m, h: torch.cat(h.tensor_split(torch.arange(1, 3) + (h.sum() > 0))[::-1]),
    "a buffer that has changed": counted,
    "apply_": lambda m, h: h * h.detach().clone().apply_(abs),
    "map_": lambda m, h: h * h.detach().neg().map_(h.detach(), max),
}


@pytest.mark.parametrize("name", LISTS)
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_computed_scalars_in_a_list(name, static):
    assert_like_eager(lambda: Sandwich(LISTS[name], count=torch.ones(())), static=static)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("static", [False, True])
def test_packed_sequences(layer, batch_first, static):
    class Model(layer):
        def forward(self, x, lengths):
            packed = rnn.pack_padded_sequence(x.sin(), lengths, batch_first, enforce_sorted=False)
            output, _ = super().forward(packed)
            padded, counts = rnn.pad_packed_sequence(output, batch_first, 0.5, total_length=6)
            return energy(F.dropout(padded)) * counts[0]

    def batch():
        return torch.randn(5, 5, 4, requires_grad=True), torch.randperm(5) + 1

    assert_like_eager(lambda: Model(4, 8, bidirectional=True), batch, static=static)


def test_a_packed_argument_with_other_lengths_is_not_replayed():
    class Model(nn.GRU):
        def forward(self, packed):
            return energy(super().forward(packed)[1])

    lengths = iter([(3, 3), (4, 2), (5, 1)] * 3)

    def batch():
        return (rnn.pack_sequence([torch.randn(n, 4) for n in next(lengths)]),)

    assert_like_eager(lambda: Model(4, 8), batch, static=True)


def test_an_empty_buffer_is_an_out_argument():
    def middle(model, h):
        return h * torch.mean(h.detach(), 0, out=model.mean) * (1 + h.is_shared())

    assert_like_eager(lambda: Sandwich(middle, mean=torch.empty(0)))


def lazy():
    layers = nn.Sequential(nn.Dropout(), nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(16))
    return Sandwich(lambda m, h: m.layers(h), layers=layers)


def test_lazy_layers_get_eager_s_weights():
    assert_like_eager(lazy)


def test_prepare_leaves_a_lazy_layer_lazy():
    model, x = lazy(), features()
    step = lowtide.train_step(model)
    step.prepare(x)
    assert model.layers[1].has_uninitialized_params()
    step(x)
    assert type(model.layers[1]) is nn.Linear and model.layers[1].weight.grad.shape == (8, 16)


class Tagged(torch.Tensor):
    pass


class WithSpacing(torch.Tensor):
    """Hands its metadata on to each result, as MONAI's images do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        sources = [arg for arg in args if isinstance(arg, WithSpacing)]
        if isinstance(result, WithSpacing) and sources:
            result.__dict__ = copy.deepcopy(vars(sources[0]))
        return result


def test_a_batch_of_a_tagging_subclass():
    assert_like_eager(Sandwich, lambda: (features().as_subclass(Tagged),))


def test_activations_and_results_carry_the_subclass_s_metadata():
    layer, x = nn.Linear(16, 16), features().as_subclass(WithSpacing)
    x.spacing = 0.25

    def forward(x):
        hidden = layer(x).relu_()
        return hidden * hidden.spacing, hidden.as_subclass(torch.Tensor)

    (ours, plain), (eagers, _) = lowtide.compile(forward)(x), forward(x)
    assert (type(ours), ours.spacing, type(plain)) == (WithSpacing, 0.25, torch.Tensor)
    assert_close(
        *([each, *torch.autograd.grad(each.sum(), layer.weight)] for each in (ours, eagers))
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda m, h: h.untyped_storage().resize_(0), "storage that is resized"),
        (lambda m, h: m.lower[0][1].weight.untyped_storage().resize_(0), "storage that is resized"),
        (lambda m, h: h.untyped_storage().data_ptr(), "reads a tensor's memory"),
        (lambda m, h: torch.Tensor._make_subclass(Tagged, h), "another class"),
        (lambda m, h: Tagged(h), "another class"),
        (lambda m, h: h * dlpack.from_dlpack(dlpack.to_dlpack(h.detach())), "without memory"),
        (lambda m, h: torch.quantize_per_tensor(h, 0.1, 0, torch.qint8), "a quantized tensor"),
    ],
)
def test_what_a_placeholder_cannot_do_is_refused_by_name(form, middle, reason):
    model = Sandwich(middle)
    with pytest.raises(lowtide.CaptureError, match=rf"{reason}.* at .*ordinary_code.py:\d+"):
        form(model)(features())
    assert model.lower[0][1].weight.untyped_storage().nbytes()


@pytest.mark.parametrize(("module", "name"), [(tracer, "paste"), (cleanup, "_evaluate")])
def test_a_fault_in_lowtide_names_the_user_s_line(module, name, monkeypatch):
    monkeypatch.setattr(module, name, {}.__getitem__)
    with pytest.raises(lowtide.CaptureError, match=r"ordinary_code.py:\d+.*a fault in lowtide"):
        lowtide.train_step(Sandwich(lambda m, h: h.mul_(torch.ones(16).exp())))(features())


@pytest.mark.parametrize(
    ("middle", "error"),
    [(lambda m, h: h @ h, RuntimeError), (lambda m, h: h[torch.ones(3).bool()], IndexError)],
)
def test_the_model_s_own_mistakes_raise_what_eager_does(middle, error):
    with pytest.raises(error) as caught:
        lowtide.train_step(Sandwich(middle))(features())
    assert not isinstance(caught.value, lowtide.LowtideError)


def test_the_cpu_may_be_named_with_an_index():
    assert_like_eager(lambda: Sandwich(lambda m, h: h.to("cpu:0") + torch.ones(1, device="cpu:0")))
