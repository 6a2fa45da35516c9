"""Logs the tensor values that Python read during recording, so that a replay can check them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import Operator, Value, kernels, substitute, values_in
from lowtide.ir.metering import can_meter, metered
from lowtide.ir.operators import Arguments
from lowtide.ir.placement import result_device
from lowtide.record.origins import refusal

HASHED_BYTES = 32 << 10
_FEW_ELEMENTS, _MOST_BYTES_AN_ELEMENT = 64, 96
"""Up to this many elements, workspace is bounded instead of measured, which would be slower."""


class Read(NamedTuple):
    """An op that ran on real data during recording. It holds none of its results."""

    operator: Operator
    args: Arguments
    sees_contents: bool
    """Whether Python used the results' contents, and not only their shapes."""
    position: int
    """How many ops had been recorded by then."""
    fingerprint: str = ""
    """A digest of the results. Taken only if the recording may be replayed."""

    def with_fingerprint(self, results: Any) -> Read:
        def describe(tensor: Tensor) -> object:
            return tensor.shape, self.sees_contents and digest(tensor)

        with _torch.plain_dispatch():
            return self._replace(fingerprint=repr(kernels.map_tensors(describe, results)))

    def holds_for(self, real: Mapping[Value, Tensor]) -> bool:
        return self == self.with_fingerprint(run_eagerly(self.operator, self.args, real))


def raw_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data


def digest(tensor: Tensor) -> bytes:
    """A hash of the contents, which copies at most `HASHED_BYTES` at once."""
    pending, found = [tensor.detach()], hashlib.sha256()
    while pending:
        piece = pending.pop()
        is_copied = piece.is_conj() or piece.is_neg() or not piece.is_contiguous()
        if is_copied and piece.is_cpu and piece.nbytes > HASHED_BYTES:
            pending += reversed(piece.squeeze().chunk(2))
        else:
            found.update(raw_bytes(piece))
    return found.digest()


def run_eagerly(target: Operator, args: Arguments, real: Mapping[Value, Tensor]) -> list[Any]:
    given = {slot: substitute(arg, real) for slot, arg in args.items()}
    for slot in target.written_slots(args):
        given[slot] = kernels.map_tensors(Tensor.clone, given[slot])
    return kernels.apply(target, given, result_device(v.type for v in values_in(args.values())))


def measured_run(
    target: Operator, args: Arguments, real: Mapping[Value, Tensor]
) -> tuple[list[Any], int]:
    """Call `run_eagerly`, and also return its peak allocation, which can depend on the data."""
    elements = sum(value.type.numel for value in real)
    device = result_device([value.type for value in real])
    is_bounded = device.type == "cpu" or target.name == "aten._local_scalar_dense"
    if (elements > _FEW_ELEMENTS or not is_bounded) and can_meter(device):
        return metered(lambda: run_eagerly(target, args, real), device)
    results = run_eagerly(target, args, real)
    tensors = [leaf for leaf in _torch.tree_leaves(results) if isinstance(leaf, Tensor)]
    made = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
    return results, 2 * made + _MOST_BYTES_AN_ELEMENT * elements


def check_unchanged(exposed: Tensor, copy: Tensor) -> None:
    with _torch.plain_dispatch():
        if digest(exposed) != digest(copy):
            raise refusal(
                "a tensor whose memory was changed through a NumPy array",
                "Change a copy of the array instead.",
            )
