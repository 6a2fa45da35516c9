"""A sample of each suite; `make conformance` runs them whole."""

import pytest

from conformance import Verdict, budgets, operators, pipelines, programs, zoo

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE = [
    *((operators, name) for name in operators.names()[1::32] if "sparse" not in name),
    *((operators, f"nn.functional.{name}") for name in ("rrelu", "ctc_loss", "batch_norm")),
    *((zoo, name) for name in ("gpt2", "mixtral", "bert", "t5", "resnet", "wav2vec2")),
    (pipelines, "swin"),
    *((programs, name) for name in programs.names()[:2]),
    (budgets, "unet-exact"),
]


@pytest.mark.parametrize(("suite", "name"), SAMPLE, ids=lambda x: getattr(x, "__name__", x))
def test_equal_to_eager(suite, name):
    verdict, detail = suite.check(name)
    assert verdict is Verdict.EQUAL, detail
