"""What Python learned of tensors' contents while it was recorded."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import Operator, Value, kernels, substitute
from lowtide.ir.operators import Arguments


class Read(NamedTuple):
    """An op that ran at once. It holds none of its results."""

    operator: Operator
    args: Arguments
    sees_contents: bool
    """Otherwise only the results' shapes were used."""
    fingerprint: str

    @staticmethod
    def of(operator: Operator, args: Arguments, results: Any, sees_contents: bool = True) -> Read:
        def describe(tensor: Tensor) -> object:
            return tensor.shape, sees_contents and hashlib.sha256(raw_bytes(tensor)).digest()

        with _torch.plain_dispatch():
            return Read(operator, args, sees_contents, repr(kernels.map_tensors(describe, results)))

    def holds_for(self, real: Mapping[Value, Tensor]) -> bool:
        results = run_at_once(self.operator, self.args, real)
        return self == Read.of(self.operator, self.args, results, self.sees_contents)


def raw_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data


def run_at_once(target: Operator, args: Arguments, real: Mapping[Value, Tensor]) -> list[Any]:
    given = {slot: substitute(arg, real) for slot, arg in args.items()}
    for slot in target.written_slots(args):
        given[slot] = kernels.map_tensors(Tensor.clone, given[slot])
    return kernels.apply(target, given)
