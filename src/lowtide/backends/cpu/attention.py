"""Runs the backward of causal attention on the CPU a block of keys at a time.

ATen's kernel skips masked scores only in blocks of 512 keys, and gives a thread whole key heads.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lowtide.ir import Builder, Op, Program, TensorType, Value, operator
from lowtide.ir.registry import primitive
from lowtide.passes.rewrite import rewrite

_BACKWARD = operator("aten._scaled_dot_product_flash_attention_for_cpu_backward")
_HEADS, _TOKENS = 1, 2
_LEAST_BLOCK, _MOST_BLOCKS = 128, 8
_LEAST_TOKENS = 3 * _LEAST_BLOCK


@primitive(result_types=lambda types, **_: types, returned_slots=(None, None, None))
def causal_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    scale: float | None,
    types: Sequence[TensorType],
) -> tuple[Tensor, ...]:
    """Compute the gradients by blocks of keys, skipping the queries that precede each block."""
    samples, heads, tokens, _ = key.shape
    # Copy the keys and values for each query head if that balances the threads.
    copies = query.shape[_HEADS] // heads if samples * heads % torch.get_num_threads() else 1
    step = _LEAST_BLOCK * -(-tokens // (_LEAST_BLOCK * _MOST_BLOCKS))
    of_query, *of_pair = types[0].zeros(), types[1].empty(), types[2].empty()
    for first in range(0, tokens, step):
        grad, queries, *results = (t[:, :, first:] for t in (grad_out, query, out, logsumexp))
        pair = [t[:, :, first : first + step] for t in (key, value)]
        pair = [t.repeat_interleave(copies, _HEADS) for t in pair] if copies > 1 else pair
        parts = _BACKWARD.kernel(grad, queries, *pair, *results, 0.0, True, scale=scale)
        of_query[:, :, first:] += parts[0]
        for i, total in enumerate(of_pair, 1):
            total[:, :, first : first + step] = parts[i].unflatten(_HEADS, (heads, -1)).sum(2)
        del parts, pair
    return of_query, *of_pair


def causal_attention_in_blocks(program: Program) -> Program:
    def replace(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.operator is not _BACKWARD or not _gains(op):
            return None
        types = tuple(value.type for value in op.defined)
        return builder.call(causal_attention_backward, *op.operands, op.arg("scale"), types)

    return rewrite(program, replace)


def _gains(op: Op) -> bool:
    query, key = op.args["query"].type, op.args["key"].type
    is_plain = op.args["is_causal"] and not op.args["dropout_p"] and op.arg("attn_mask") is None
    is_long = query.shape[_TOKENS] == key.shape[_TOKENS] >= _LEAST_TOKENS and query.numel > 0
    return is_plain and is_long and query.dtype.itemsize >= 4
