import pytest
import torch
import torch.nn.functional as F
from oracle import operators
from torch.testing import assert_close

import lowtide

LABELS = torch.tensor([0, 2, -100, 1])
COMPOSITES = {
    "softmax": lambda x, w: x.softmax(1),
    "log_softmax": lambda x, w: x.log_softmax(-1),
    "layer_norm": lambda x, w: F.layer_norm(x, [6], w, w),
    "group_norm": lambda x, w: F.group_norm(x[..., None].repeat(1, 1, 2), 2, w, w),
    "batch_norm": lambda x, w: F.batch_norm(x, None, None, w, w, training=True),
    "gelu": lambda x, w: F.gelu(x) + F.gelu(x, approximate="tanh"),
    "silu": lambda x, w: F.silu(x),
    "dropout": lambda x, w: torch.native_dropout(x, 0.3, True)[0],
    "cross_entropy": lambda x, w: F.cross_entropy(x, LABELS, w.detach().abs()),
    "cross_entropy_rows": lambda x, w: F.cross_entropy(x, LABELS, reduction="none"),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_values_and_gradients_stay(name):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((4, 6), (6,))]
    whole = lowtide.capture(lambda x, w: COMPOSITES[name](x, w).sin(), *inputs)
    spelled = lowtide.run_passes(whole, [lowtide.decompose], verify=True)
    assert set(operators(whole)) - set(operators(spelled))

    def results(program):
        torch.manual_seed(1)
        gradients = lowtide.grad(program, wrt=program.inputs[:2])
        return lowtide.run(program, *inputs), lowtide.run(gradients, *inputs)

    assert_close(results(spelled), results(whole))


def test_allow_and_deny():
    program = lowtide.capture(lambda x: F.silu(F.gelu(x)).softmax(0), torch.randn(3))

    def left(**lists):
        return set(operators(program)) & set(operators(lowtide.decompose(program, **lists)))

    assert left() == set()
    assert left(allow=["gelu"]) == {"aten.silu", "aten._softmax"}
    assert left(allow=["gelu", "aten.silu"], deny=["gelu"]) == {"aten.gelu", "aten._softmax"}
    with pytest.raises(lowtide.ArgumentError, match="no decomposition of 'relu'"):
        left(deny=["relu"])
