"""`static=True`: a recording is used again instead of running the model's Python.

The user promises that only shapes change. What is cheap to check is checked all the same, and a
difference leads to a new recording.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lowtide import _torch
from lowtide.caching import BoundedCache
from lowtide.ir import TensorType, Value, kernels, values_in
from lowtide.record.placeholder import blank
from lowtide.record.reads import Evaluator
from lowtide.record.recording import Recording, record
from lowtide.record.seen import raw_bytes

_log = logging.getLogger("lowtide")
_ATOMS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_MOST_CONSTANT_BYTES = 1 << 20
_MOST_BRANCHES = 4


class Replays:
    def __init__(self) -> None:
        self._known: BoundedCache[list[_Replay]] = BoundedCache(16)
        self._has_warned = False

    def recording(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        evaluate: Evaluator,
        model: object,
    ) -> Recording:
        leaves, layout = _torch.tree_flatten((tuple(args), dict(kwargs)))
        if strangers := [leaf for leaf in leaves if not _is_plain(leaf)]:
            self._warn(f"an argument holds a {type(strangers[0]).__name__}")
            return record(function, args, kwargs, evaluate, model)
        key = (str(layout), *_describe(leaves), *_settings())
        replays = self._known.get(key) or []
        with _torch.plain_dispatch():
            for replay in replays:
                if recording := replay.attempt(leaves, evaluate):
                    return recording
        recording = record(function, args, kwargs, evaluate, model)
        if obstacle := _obstacle(recording, leaves):
            self._warn(obstacle)
        else:
            with _torch.plain_dispatch():
                self._known.put(key, [_Replay(recording, leaves), *replays][:_MOST_BRANCHES])
        return recording

    def _warn(self, obstacle: str) -> None:
        if not self._has_warned:
            _log.warning("static=True cannot skip the recording: %s", obstacle)
        self._has_warned = True


def _is_plain(leaf: object) -> bool:
    is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
    return isinstance(leaf, _ATOMS) or (is_dense and type(leaf) in (Tensor, nn.Parameter))


def _describe(leaves: Sequence[Any]) -> list[Hashable]:
    """Types and attributes, and which tensors are one, or share memory."""
    first: dict[int, int] = {}
    return [
        (
            TensorType.of(leaf),
            leaf.requires_grad,
            first.setdefault(id(leaf), i),
            first.setdefault(_torch.storage_id(leaf), i),
        )
        if isinstance(leaf, Tensor)
        else repr(leaf)
        for i, leaf in enumerate(leaves)
    ]


def _settings() -> list[Hashable]:
    casts = [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
    return [*casts, torch.is_grad_enabled(), torch.get_default_dtype()]


def _obstacle(recording: Recording, leaves: Sequence[Any]) -> str | None:
    program = recording.program
    returned, escaped = _torch.tree_leaves(recording.result), set(map(id, recording.escaped))
    if not escaped <= set(map(id, returned)):
        return "the model leaves a tensor behind, in a cache or on a module"
    if strangers := [x for x in returned if id(x) not in escaped and not isinstance(x, _ATOMS)]:
        return f"the output holds a {type(strangers[0]).__name__} that the step did not compute"
    if recording.callbacks or not escaped.isdisjoint(map(id, recording.receivers.values())):
        return "the model hooks or asks for a gradient"
    given = {id(leaf) for leaf in leaves}
    shared = {_torch.storage_id(leaf) for leaf in leaves if isinstance(leaf, Tensor)}
    aliases = [t for t in program.state.values() if _torch.storage_id(t) in shared]
    if recording.rewritten or not given.issuperset(map(id, aliases)):
        return "the model writes to an argument that has a history or shares its memory"
    if sum(value.type.nbytes for value in recording.constants) > _MOST_CONSTANT_BYTES:
        return "the model makes large tensors from Python data"
    return None


class _Replay:
    """Holds the model's tensors, and none of the batch's or the step's."""

    def __init__(self, recording: Recording, leaves: Sequence[Any]) -> None:
        program, position = recording.program, {id(leaf): i for i, leaf in enumerate(leaves)}
        self._arguments = {
            v: position[id(t)] for v, t in program.state.items() if id(t) in position
        }
        self._constants = {
            value: bytes(raw_bytes(program.state[value]))
            for value in recording.constants - recording.generator_starts.keys()
        }
        ours = {*self._arguments, *recording.constants}
        self._resident = {v: tensor for v, tensor in program.state.items() if v not in ours}
        self._receivers = list(recording.receivers)
        self._modules = recording.modules
        self._model_state = self._members(), self._kinds()
        self._reads = [
            (read, program.cone(values_in(read.args.values()))) for read in recording.reads
        ]

        returned, self._layout = _torch.tree_flatten(recording.result)
        index = {id(tensor): i for i, tensor in enumerate(recording.escaped)}
        self._returned = [(index[id(x)], None) if id(x) in index else (None, x) for x in returned]
        self._recording = replace(
            recording,
            program=replace(program, state={}),
            result=None,
            escaped=[],
            receivers={},
            undo=lambda: None,
        )

    def _members(self) -> list[Any]:
        owned = [member for module in self._modules for member in _torch.members(module)]
        return owned + _torch.global_module_hooks()

    def _kinds(self) -> list[Hashable]:
        tensors = self._resident.values()
        return [(t.requires_grad, t.shape, t.stride(), t.dtype, t.device) for t in tensors]

    def attempt(self, leaves: Sequence[Any], evaluate: Evaluator) -> Recording | None:
        members, kinds = self._model_state
        if list(map(id, members)) != list(map(id, self._members())) or kinds != self._kinds():
            return None
        template, program = self._recording, self._recording.program
        sources = self._resident | {value: leaves[i] for value, i in self._arguments.items()}
        sources |= {value: _from_bytes(data, value) for value, data in self._constants.items()}
        sources |= {value: each.get_state() for value, each in template.generator_starts.items()}
        for read, cone in self._reads:
            cone = replace(cone, state={value: sources[value] for value in cone.inputs})
            operands = evaluate(cone, template.born_bytes, False) or []
            if not read.holds_for(dict(zip(cone.outputs, operands))):
                return None
        torch.autograd.graph.increment_version([sources[value] for value in program.writes])
        escaped = [blank(value.type) for value in program.outputs]
        returned = [atom if i is None else escaped[i] for i, atom in self._returned]
        return replace(
            template,
            program=replace(program, state={value: sources[value] for value in program.inputs}),
            result=_torch.tree_unflatten(returned, self._layout),
            escaped=escaped,
            receivers={value: sources[value] for value in self._receivers},
        )


def _from_bytes(data: bytes, value: Value) -> Tensor:
    if not data:
        return value.type.empty()
    flat = torch.frombuffer(bytearray(data), dtype=value.type.dtype)
    return kernels.copy_as(flat.view(value.type.shape), value.type)
