"""Estimates an op's cost from its types, without running it. `estimate` overstates workspaces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import torch

from lowtide.ir import Op, TensorType
from lowtide.ir.in_place import piece_workspace
from lowtide.ir.operators import RNG, Work
from lowtide.ir.placement import device_of
from lowtide.support.caching import BoundedCache
from lowtide.target import WIDEST_VECTOR, Rates, allocated

CALL_SECONDS = 3e-6
LAUNCH_SECONDS = 1e-5
"""The host's time for an op beyond its kernel: the call, views and checks."""
_BYTES_LIKE_A_DRAW = 50
_CAUSAL_SHARE = 2 / 3
"""A GPU skips half of causal attention, and does the rest more slowly than a matrix product."""
_SMALL_BUFFERS = 16 << 10
_MIB = 1 << 20
_HALF = (torch.float16, torch.bfloat16)


class Cost(NamedTuple):
    """The time and memory of one op. `workspace` is the bytes beyond its operands and results."""

    seconds: float
    seconds_in_place: float
    workspace: int
    result_bytes: tuple[int, ...]
    """The size of each result's storage, which can be more than its type needs."""


def typed_result_bytes(op: Op) -> tuple[int, ...]:
    if op.operator.result_bytes:
        return op.operator.result_bytes(op.args)
    return tuple(allocated(value.type.nbytes, value.type.device) for value in op.defined)


def _swept(op: Op) -> TensorType:
    """The tensor of a convolution for each of whose elements a filter is applied once."""
    if op.args.get("transposed"):
        return op.args["input"].type
    return (op.args.get("grad_output") or op.args.get("grad") or op.defined[0]).type


def _sweep(op: Op) -> int:
    """The multiplications for one result of a convolution or its backward."""
    return math.prod(op.args["weight"].type.shape[1:]) * _swept(op).numel


def multiplications(op: Op) -> int:
    if op.operator.streams:
        return op.operator.streams(op.args).multiplications
    if op.operator.work in (Work.MATMUL, Work.BLOCKED_MATMUL):
        return op.operands[-2].type.numel * op.operands[-1].type.shape[-1]
    if op.operator.work is Work.QUANTIZED_MATMUL:
        return op.args["A"].type.numel * op.defined[0].type.shape[-1]
    if op.operator.work is Work.GROUPED_MATMUL:
        left, right = op.args["self"].type, op.args["mat2"].type
        shares_columns = len(left.shape) > len(right.shape)
        return left.numel * right.shape[-1] // (left.shape[0] if shares_columns else 1)
    if op.operator.work is Work.CONVOLUTION:
        return _sweep(op) * sum(op.args.get("output_mask", (True,))[:2])
    if op.operator.work is Work.SLABS:
        return _sweep(op) * sum(map(bool, op.args["types"][:2]))
    if "query" in op.args and "key" in op.args:  # Attention: two products forward, five backward.
        products = 2 if op.operands[0] is op.args["query"] else 5
        return products * op.args["query"].type.numel * op.args["key"].type.shape[-2]
    return 0


def work_seconds(op: Op, rates: Rates | None = None) -> float:
    per_byte, per_multiplication, is_asynchronous, half_speedup = rates or Rates.usual(
        device_of(op)
    )
    if any(value.type.dtype in _HALF for value in op.data_operands):
        per_multiplication /= half_speedup
    moved = sum(value.type.nbytes for value in (*op.data_operands, *op.defined))
    if RNG in op.args:
        moved += _BYTES_LIKE_A_DRAW * op.defined[0].type.numel
    waiting = op.operator.streams(op.args).transfer_seconds if op.operator.streams else 0
    if is_asynchronous and (op.args.get("is_causal") or "method" in op.args):
        per_multiplication *= _CAUSAL_SHARE
    return moved * per_byte + multiplications(op) * per_multiplication + waiting


def overhead(ops: int, nbytes: int, rates: Rates) -> float:
    """The time to start so many ops, and to move so many bytes."""
    return ops * LAUNCH_SECONDS + nbytes * rates[0]


def _threads(op: Op) -> int:
    """How many of the host's threads run the op with buffers of their own."""
    return 0 if Rates.usual(device_of(op)).is_asynchronous else torch.get_num_threads()


def _convolution_elements(op: Op) -> int:
    """Padded copies of the operands and results, the unfolded input, and each thread's buffers.

    Channels fill whole vectors, and oneDNN's half-precision kernels take rows in pairs of strides.
    """
    weight, threads = op.args["weight"].type.shape, _threads(op)
    stride, _, groups = _geometry(op)
    shapes = (value.type.shape for value in (*op.operands, *op.defined))
    copies = sum(
        math.prod((batch, _round_up(channels), *sizes[:-1], _round_up(sizes[-1], 2 * stride[-1])))
        for batch, channels, *sizes in (shape for shape in shapes if len(shape) == len(weight))
    )
    columns = _sweep(op) * groups // max(weight[0], 1)
    filters = math.prod((*map(_round_up, weight[:2]), *weight[2:]))
    return 2 * copies + max(columns, threads * _thread_s_buffer(op)) + (threads + 2) * filters


def _thread_s_buffer(op: Op) -> int:
    """The elements that oneDNN may give each thread of a convolution, even one without work.

    They hold an unfolded plane, or a sample with its halo.
    """
    (_, channels, *taps), (_, filters, *sizes) = op.args["weight"].type.shape, _swept(op).shape
    stride, dilation, groups = _geometry(op)
    halos = ((n - 1) * step for n, step in zip(taps, cycle(dilation)))
    sample = math.prod(size + halo for size, halo in zip(sizes, halos))
    plane = math.prod((_round_up(channels), *map(max, taps, cycle(stride)), *sizes[-2:]))
    return max(plane, groups * _round_up(filters // groups) * sample)


def _geometry(op: Op) -> tuple[Sequence[int], Sequence[int], int]:
    """A convolution's stride, dilation and groups."""
    if "geometry" in op.args:
        stride, _, dilation, *_, groups = op.args["geometry"]
        return stride, dilation, groups
    return op.args["stride"], op.args["dilation"], op.args.get("groups", 1)


def _round_up(size: int, multiple: int = WIDEST_VECTOR) -> int:
    return size + -size % multiple


def _workspace(op: Op) -> int:
    if op.operator.scratch:
        return op.operator.scratch(op.args)
    if op.operator.streams:
        return op.operator.streams(op.args).workspace
    # A kernel may copy each operand into another layout and a wider dtype, and each result back.
    widest = max([4, *(value.type.dtype.itemsize for value in (*op.operands, *op.defined))])
    copies = sum(max(v.type.numel * widest, v.type.nbytes) for v in (*op.operands, *op.defined))
    if op.operator.work in (Work.CONVOLUTION, Work.SLABS):
        return _convolution_elements(op) * widest + _threads(op) * _MIB
    if op.operator.work is Work.GROUPED_MATMUL:  # It takes one matrix of a bank at a time.
        matrices = (math.prod(value.type.shape[-2:]) for value in (*op.operands, *op.defined))
        return sum(matrices) * widest + _MIB
    if op.operator.work is Work.BLOCKED_MATMUL:
        return copies + _threads(op) * _MIB  # Blocks fit a core's cache.
    return 2 * copies if op.operator.work in (Work.UNKNOWN, Work.QUANTIZED_MATMUL) else copies


def estimate(op: Op) -> Cost:
    if op.operator.work is Work.NONE:
        return Cost(CALL_SECONDS, CALL_SECONDS, 0, typed_result_bytes(op))
    seconds = CALL_SECONDS + work_seconds(op)
    workspace = _workspace(op) + op.operator.more_workspace(op.args) + _SMALL_BUFFERS
    return Cost(seconds, seconds, workspace, typed_result_bytes(op))


_likely: BoundedCache[Cost] = BoundedCache(4096)


def likely(op: Op, rates: Rates | None = None) -> Cost:
    """The most likely cost, for comparing programs. Its workspace is not a safe bound."""
    if op.operator.work is Work.NONE:
        return Cost(LAUNCH_SECONDS, LAUNCH_SECONDS, 0, typed_result_bytes(op))
    rates = rates or Rates.usual(device_of(op))
    if known := _likely.get(key := (op.signature, rates)):
        return known
    work, workspace = work_seconds(op, rates), piece_workspace(op)
    if op.operator.work is Work.MATMUL:
        workspace += op.operator.more_workspace(op.args)
    seconds = max(LAUNCH_SECONDS, work) if rates.is_asynchronous else LAUNCH_SECONDS + work
    if op.operator.streams:
        workspace = op.operator.streams(op.args).workspace
    elif op.operator.work in (Work.CONVOLUTION, Work.SLABS):
        workspace = sum(value.type.nbytes for value in (*op.operands, *op.defined))
        workspace = 2 * workspace // op.args["slabs"] if "slabs" in op.args else workspace
    return _likely.put(key, Cost(seconds, seconds, workspace, typed_result_bytes(op)))
