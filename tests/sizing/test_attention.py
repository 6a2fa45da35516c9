"""A forecast's attention keeps its scores where the named GPU's would."""

import pytest
import torch
import torch.nn.functional as F

import lowtide
from lowtide.sizing.setup import Setup
from lowtide.support.gpus import named


@pytest.mark.parametrize(
    ("gpu", "dtype", "groups", "keeps_scores"),
    [
        ("H100", torch.bfloat16, 2, False),
        ("H100", torch.float32, 2, True),
        ("H100", torch.float32, 4, False),
        ("T4", torch.bfloat16, 4, True),
        ("T4", torch.float16, 2, True),
        ("T4", torch.float16, 4, False),
    ],
)
def test_the_kernel_follows_the_gpu_the_dtype_and_the_heads(gpu, dtype, groups, keeps_scores):
    def attend(query, key):
        return F.scaled_dot_product_attention(query, key, key, dropout_p=0.1, enable_gqa=True)

    query, key = (torch.zeros(1, heads, 8, 8, dtype=dtype) for heads in (4, groups))
    with Setup("sgd", False, 1 << 30, 1, named(gpu)).kernels():
        assert ("softmax" in str(lowtide.capture(attend, query, key))) == keeps_scores
