"""Has the backward of causal attention on the CPU run in blocks.

ATen's kernel skips masked scores only in blocks of 512 keys, and gives a thread whole key heads.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowtide.ir import Builder, Op, Program, Value
from lowtide.ir.assumptions import decided
from lowtide.ir.attention.fused import BACKWARD_FOR_THE_CPU
from lowtide.ir.attention.method import Gives, Method
from lowtide.ir.attention.ops import attend_backward
from lowtide.passes.rewrite import rewrite

_TOKENS = 2
_LEAST_TOKENS = 384


def causal_attention_in_blocks(program: Program) -> Program:
    def replace(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.operator is not BACKWARD_FOR_THE_CPU or not _gains(op):
            return None
        grad, query, key, value, out, sums = op.operands
        results = grad, out, builder.call("aten.unsqueeze", sums, -1)
        mask = (), None, None, decided(_causal, op)
        gradients = builder.call(attend_backward, *results, query, key, value, *mask)
        pairs = zip(gradients, op.defined)
        return [builder.with_strides(new, old.type.strides) for new, old in pairs]

    return rewrite(program, replace)


def _causal(op: Op) -> Method:
    return Method(Gives.NOTHING, scale=op.arg("scale"), tokens_first=True)


def _gains(op: Op) -> bool:
    query, key = op.args["query"].type, op.args["key"].type
    is_plain = op.args["is_causal"] and not op.args["dropout_p"] and op.arg("attn_mask") is None
    is_long = query.shape[_TOKENS] == key.shape[_TOKENS] >= _LEAST_TOKENS and query.numel > 0
    return is_plain and is_long and query.dtype.itemsize >= 4
