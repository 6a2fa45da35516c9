"""A sample of each suite; `make conformance` runs them whole."""

import pytest

from conformance import Verdict, budgets, families, operators, pipelines, programs, zoo

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE = [
    *((operators, name) for name in operators.names()[1::32] if "sparse" not in name),
    *((operators, f"nn.functional.{name}") for name in ("rrelu", "ctc_loss", "batch_norm")),
    *((zoo, name) for name in ("gpt2", "mixtral", "bert", "t5", "resnet")),
    pytest.param(zoo, "wav2vec2", marks=pytest.mark.slow),
    (pipelines, "swin"),
    (programs, "0"),
    *(pytest.param(programs, name, marks=pytest.mark.slow) for name in ("1", "55")),
    (families, "resnet"),
    *(pytest.param(families, name, marks=pytest.mark.slow) for name in ("llama", "55")),
    pytest.param(budgets, "unet-exact", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("suite", "name"), SAMPLE, ids=lambda x: getattr(x, "__name__", x))
def test_equal_to_eager(suite, name):
    verdict, detail = suite.check(name)
    assert verdict is Verdict.EQUAL, detail
