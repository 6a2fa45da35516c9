"""ATen's fused attention for one block, on the CPU and on CUDA, behind one signature."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from lowtide.ir.attention.method import Method
from lowtide.ir.registry import operator

FOR_THE_CPU = operator("aten._scaled_dot_product_flash_attention_for_cpu")
BACKWARD_FOR_THE_CPU = operator("aten._scaled_dot_product_flash_attention_for_cpu_backward")
_FLASH = operator("aten._scaled_dot_product_flash_attention")
_FLASH_BACKWARD = operator("aten._scaled_dot_product_flash_attention_backward")
_EFFICIENT = operator("aten._scaled_dot_product_efficient_attention")
_EFFICIENT_BACKWARD = operator("aten._scaled_dot_product_efficient_attention_backward")
_BIAS_ALIGNMENT, _SUMS_ALIGNMENT = 16, 32


def largest_block(device: torch.device) -> tuple[int, int]:
    """The most queries and keys of one call. A GPU needs more, to be busy."""
    return (768, 512) if device.type == "cpu" else (4096, 4096)


def as_bias(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """Flags or a bias as the kernels take them: as floats, in rows that are aligned."""
    shape = (*mask.shape[:2], query.shape[2], keys)
    width = keys if query.is_cpu else -(-keys // _BIAS_ALIGNMENT) * _BIAS_ALIGNMENT
    dtype = mask.dtype if mask.is_floating_point() else query.dtype
    bias = query.new_full((*shape[:3], width), -torch.inf, dtype=dtype)[..., :keys]
    bias = bias.copy_(mask) if mask.is_floating_point() else bias.masked_fill_(mask, 0)
    return bias if query.is_cpu else bias.expand(*query.shape[:3], keys)


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, method: Method
) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp."""
    (query, key, value), scale = map(_in_rows, (query, key, value)), method.scale
    if query.is_cpu:
        return FOR_THE_CPU.kernel(query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale)
    if method.has_flash:
        return _FLASH.kernel(query, key, value, 0.0, is_causal, scale=scale)[:2]
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    out, sums, *_ = _EFFICIENT.kernel(query, key, value, bias, True, 0.0, is_causal, scale=scale)
    return out, sums[..., : query.shape[2]]


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    sums: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    method: Method,
) -> tuple[Tensor, Tensor, Tensor]:
    """This block's terms of the gradients, given the `out` and `sums` of all keys."""
    (samples, heads), scale = key.shape[:2], method.scale
    grad, query, key, value = map(_in_rows, (grad, query, key, value))
    # The CPU's kernel gives a thread whole key heads.
    if samples * heads % torch.get_num_threads() if query.is_cpu else not method.has_flash:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    if query.is_cpu:
        args: tuple[object, ...] = (grad, query, key, value, out, sums, 0.0, is_causal)
        of_query, *of_pair = BACKWARD_FOR_THE_CPU.kernel(*args, attn_mask=bias, scale=scale)
    elif method.has_flash:
        no_seed, lengths = query.new_empty(2, dtype=torch.uint64), (query.shape[2], key.shape[2])
        args = (grad, query, key, value, out, sums.contiguous(), None, None, *lengths, 0.0)
        of_query, *of_pair = _FLASH_BACKWARD.kernel(*args, is_causal, no_seed, no_seed, scale=scale)
    else:
        sums = F.pad(sums, (0, -query.shape[2] % _SUMS_ALIGNMENT), value=torch.inf).contiguous()
        grad, out = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in (grad, out))
        no_seed = torch.zeros((), dtype=torch.int64, device="cpu")
        args = (grad, query, key, value, bias, out, sums, no_seed, no_seed, 0.0)
        wanted = [True, True, True, False]
        of_query, *of_pair, _ = _EFFICIENT_BACKWARD.kernel(*args, wanted, is_causal, scale=scale)
    if key.shape[1] > heads:
        of_pair = [term.unflatten(1, (heads, -1)).sum(2, dtype=sums.dtype) for term in of_pair]
    return of_query, of_pair[0], of_pair[1]


def _in_rows(tensor: Tensor) -> Tensor:
    """The kernels take the last stride to be one, and do not check that."""
    return tensor if tensor.stride(3) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    copies = query.shape[1] // shared.shape[1]
    return shared.repeat_interleave(copies, 1) if copies > 1 else shared
