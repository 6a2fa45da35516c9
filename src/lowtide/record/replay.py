"""Implements `static=True`: reuses a recording instead of running the model's Python again.

The user promises that only shapes change. Every cheap check still runs, and the step is recorded
again whenever a replay cannot be shown to be correct.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lowtide import _torch
from lowtide._torch import patches
from lowtide.ir import Program, TensorType, Value, substitute, values_in
from lowtide.record.autograd import saved_hooks
from lowtide.record.reading.needs import needed_bytes
from lowtide.record.reading.reads import Evaluator
from lowtide.record.reading.seen import Read, raw_bytes
from lowtide.record.recording import record
from lowtide.record.state.draws import claim, set_state, state_bytes
from lowtide.record.tape import Tapes
from lowtide.record.tensors.placeholder import Placeholder, blank, start_of
from lowtide.record.trace import Recording
from lowtide.support.caching import BoundedCache
from lowtide.target import allocated

_log = logging.getLogger("lowtide")
_ATOMS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_MOST_CONSTANT_BYTES = 1 << 20
_MOST_BRANCHES = _SHAPES_RECORDED_AT_ONCE = 4
_MOST_OBSTACLES = 8
"""After so many recordings in a row that could not be replayed, no more are tried."""


class Replays:
    """A cache of one model's reusable recordings, keyed by argument types and global settings."""

    def __init__(self, tapes: Tapes) -> None:
        self._tapes = tapes
        self._known: BoundedCache[list[_Replay]] = BoundedCache(16)
        self._seen: BoundedCache[bool] = BoundedCache(64)
        self._obstacles = self._shapes = 0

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
            return record(function, args, kwargs, evaluate, model, tapes=self._tapes)
        key = (str(layout), _describe(leaves), *_settings())
        replays = self._known.get(key) or []
        with _torch.plain_dispatch():
            for replay in replays:
                if recording := replay.attempt(leaves, evaluate):
                    return recording
        if self._is_first_of_many(key) or self._obstacles >= _MOST_OBSTACLES:
            return record(function, args, kwargs, evaluate, model, tapes=self._tapes)
        recording = record(_with_own_results(function), args, kwargs, evaluate, model, True)
        if _describe(_torch.tree_leaves((tuple(args), dict(kwargs)))) != key[1]:
            self._warn("the model changes its arguments")
        elif obstacle := _obstacle(recording):
            self._warn(obstacle)
        else:
            with _torch.plain_dispatch():
                new = _Replay(recording, leaves)
                others = [old for old in replays if not new.supersedes(old, leaves)]
            self._obstacles = min(self._obstacles, 2)
            self._known.put(key, [new, *others][:_MOST_BRANCHES])
        return recording

    def _is_first_of_many(self, key: Hashable) -> bool:
        """Where shapes vary, one may never come again. So at first a tape serves it, if any can."""
        is_new = not self._seen.get(key)
        self._seen.put(key, True)
        self._shapes += is_new
        return is_new and self._shapes > _SHAPES_RECORDED_AT_ONCE

    def _warn(self, obstacle: str) -> None:
        """Warn at the second obstacle only, since a first step often does one-time setup."""
        self._obstacles += 1
        if self._obstacles == 2:
            _log.warning("static=True cannot skip the recording: %s", obstacle)


def _with_own_results(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to return aliases, so that a result the model also stores is detected."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        leaves, layout = _torch.tree_flatten(result)
        own = {
            id(leaf): leaf.view_as(leaf)
            for leaf in leaves
            if type(leaf) is Placeholder and not (leaf.is_leaf and leaf.requires_grad)
        }
        return _torch.tree_unflatten([own.get(id(x), x) for x in leaves], layout) if own else result

    return forward


def _is_plain(leaf: object) -> bool:
    is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
    return isinstance(leaf, _ATOMS) or (is_dense and type(leaf) in (Tensor, nn.Parameter))


def _describe(leaves: Sequence[Any]) -> Hashable:
    """A cache key for arguments: tensor types and flags, repeated tensors, and other values."""
    first: dict[int, int] = {}
    return tuple(
        (TensorType.of(leaf), leaf.requires_grad, leaf.is_leaf, first.setdefault(id(leaf), i))
        if isinstance(leaf, Tensor)
        else repr(leaf)
        for i, leaf in enumerate(leaves)
    )


def _sharing(tensors: Sequence[Tensor], is_written: bool) -> list[Hashable]:
    """Which tensors are identical or share storage, with their offsets if the step writes any."""
    same: dict[int, int] = {}
    first: dict[int, int] = {}
    found: list[Hashable] = []
    for i, tensor in enumerate(tensors):
        if (j := first.setdefault(_torch.storage_id(tensor), i)) != i:
            distance = is_written and start_of(tensor) - start_of(tensors[j])
            found.append((i, j, same.get(id(tensor)), distance))
        same.setdefault(id(tensor), i)
    return found


def _settings() -> list[Hashable]:
    """The global settings that decide which ops a forward dispatches."""
    casts = [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
    kernels = [get() for get, _ in _torch.KERNEL_CHOICES]
    others = (patches.find_overrides(), saved_hooks.foreign())
    return [*casts, *kernels, torch.is_grad_enabled(), torch.get_default_dtype(), others]


def _obstacle(recording: Recording) -> str | None:
    trace, bindings = recording
    returned, escaped = _torch.tree_leaves(bindings.result), set(map(id, bindings.escaped))
    if not escaped <= set(map(id, returned)):
        return "the model leaves a tensor behind, in a cache or on a module"
    if strangers := [x for x in returned if id(x) not in escaped and not isinstance(x, _ATOMS)]:
        return f"the output holds a {type(strangers[0]).__name__} that the step did not compute"
    if tagged := [x for x in bindings.escaped if type(x) is not Placeholder]:
        return f"the output holds a {type(tagged[0]).__name__}"
    if bindings.callbacks or not escaped.isdisjoint(map(id, bindings.receivers.values())):
        return "the model hooks or asks for a gradient"
    if trace.side_effects:
        return trace.side_effects[0]
    if bindings.rewritten or trace.overwritten != trace.program.writes.keys():
        return "the model writes to a tensor that has a history or shares its memory"
    if sum(value.type.nbytes for value in trace.constants) > _MOST_CONSTANT_BYTES:
        return "the model makes large tensors from Python data"
    return None


class _Replay:
    """A recording and the conditions for reusing it. Keeps only the modules' own tensors alive."""

    def __init__(self, recording: Recording, leaves: Sequence[Any]) -> None:
        trace, bindings = recording
        position = {id(leaf): i for i, leaf in enumerate(leaves)}
        self._modules = bindings.modules
        self._members = self._members_now()
        self._arguments = {
            v: position[id(t)] for v, t in bindings.inputs.items() if id(t) in position
        }
        self._suspects = {i: weakref.ref(leaves[i]) for i in self._arguments.values()}
        """Arguments that the model may also reach another way, such as through an attribute."""
        self._constants = {
            value: bytes(raw_bytes(_memory_of(bindings.inputs[value])))
            for value in trace.constants - bindings.generator_starts.keys()
        }
        ours, owned = {*self._arguments, *trace.constants}, set(map(id, self._members))
        self._resident = {
            value: _reference(tensor, id(tensor) in owned)
            for value, tensor in bindings.inputs.items()
            if value not in ours
        }
        self._receivers = list(bindings.receivers)
        self._reads = _reads_with_pins(recording)
        self._reads_bytes = [_results_bytes(cone) for _, cone in self._reads]

        returned, self._layout = _torch.tree_flatten(bindings.result)
        index = {id(tensor): i for i, tensor in enumerate(bindings.escaped)}
        self._returned = [(index[id(x)], None) if id(x) in index else (None, x) for x in returned]
        self._trace = trace
        self._bindings = replace(
            bindings,
            inputs={},
            result=None,
            escaped=[],
            receivers={},
            undo=lambda: None,
            computed={},
            pinned={},
        )
        self._surroundings = self._describe(self._tensors(leaves))

    def _members_now(self) -> list[Any]:
        tables = (table for module in self._modules for table in _torch.tables(module))
        return [
            member for table in tables for member in table.values()
        ] + _torch.global_module_hooks()

    def _tensors(self, leaves: Sequence[Any]) -> dict[Value, Any]:
        resident = {value: reference() for value, reference in self._resident.items()}
        return resident | {value: leaves[i] for value, i in self._arguments.items()}

    def _describe(self, sources: Mapping[Value, Tensor]) -> object:
        tensors = list(sources.values())
        kinds = [(t.requires_grad, t.shape, t.stride(), t.dtype, t.device) for t in tensors]
        return kinds, _sharing(tensors, bool(self._trace.program.writes))

    def supersedes(self, old: _Replay, leaves: Sequence[Any]) -> bool:
        """Whether `old` is the same recording. If so, arguments that differ leave `_suspects`."""

        def identity(replay: _Replay) -> object:
            places = tuple(replay._arguments), tuple(replay._resident)
            return (
                replay._trace.key,
                replay._trace.numbered(places),
                [*replay._arguments.values(), *replay._constants.values()],
                [id(reference()) for reference in replay._resident.values()],
                [read.fingerprint for read, _ in replay._reads],
                replay._surroundings,
            )

        if identity(self) != identity(old):
            return False
        self._suspects = {i: ref for i, ref in old._suspects.items() if ref() is leaves[i]}
        return True

    def _is_as_recorded(self, leaves: Sequence[Any], sources: Mapping[Value, Any]) -> bool:
        suspects = ((reference(), leaves[i]) for i, reference in self._suspects.items())
        return (
            all(old is None or old is new for old, new in suspects)
            and list(map(id, self._members)) == list(map(id, self._members_now()))
            and all(tensor is not None for tensor in sources.values())
            and self._surroundings == self._describe(sources)
        )

    def attempt(self, leaves: Sequence[Any], evaluate: Evaluator) -> Recording | None:
        sources = self._tensors(leaves)
        if not self._is_as_recorded(leaves, sources):
            return None
        template, program = self._bindings, self._trace.program
        sources |= {
            value: claim(generator)[0] for value, generator in template.generator_starts.items()
        }
        states = {
            generator: state_bytes(sources[v]) for v, generator in template.generator_starts.items()
        }

        def undo() -> None:
            for generator, state in states.items():
                set_state(generator, state)

        pinned = None
        try:
            pinned = self._pins_if_reads_hold(sources, evaluate)
        finally:
            if pinned is None:
                undo()
        if pinned is None:
            return None
        sources |= self._made(self._constants)
        torch.autograd.graph.increment_version([sources[value] for value in program.writes])
        escaped = [blank(value.type) for value in program.outputs]
        returned = [atom if i is None else escaped[i] for i, atom in self._returned]
        bindings = replace(
            template,
            inputs={value: sources[value] for value in program.inputs},
            result=_torch.tree_unflatten(returned, self._layout),
            escaped=escaped,
            receivers={value: sources[value] for value in self._receivers},
            undo=undo,
            pinned={**pinned},
        )
        return Recording(self._trace, bindings)

    def _made(self, values: Iterable[Value]) -> dict[Value, Tensor]:
        """Rebuild the constants among `values`. A read gets only those it needs, as recorded."""
        return {v: _from_bytes(self._constants[v], v) for v in values if v in self._constants}

    def _pins_if_reads_hold(
        self, sources: Mapping[Value, Tensor], evaluate: Evaluator
    ) -> dict[Value, Tensor] | None:
        states, pinned = self._bindings.generator_starts, dict[Value, Tensor]()
        for (read, cone), results_bytes in zip(self._reads, self._reads_bytes):
            made = pinned | self._made(cone.inputs)
            cone = replace(cone, state={v: made.get(v, sources.get(v)) for v in cone.inputs})
            held = sum(allocated(v.type.nbytes, v.type.device) for v in (*made, *states))
            results = [*zip(cone.outputs, evaluate(cone, held, None) or [])]
            held += results_bytes
            if not (_fits(read, dict(results), held, evaluate) and read.holds_for(dict(results))):
                return None
            pinned.update(results[len(values_in(read.args.values())) :])
        return pinned


def _results_bytes(program: Program) -> int:
    """The bytes of the storages that `program` makes and returns."""
    roots = program.storage_roots()
    made = {roots[value] for value in program.outputs}.difference(program.inputs)
    return sum(allocated(root.type.nbytes, root.type.device) for root in made)


def _fits(read: Read, real: Mapping[Value, Tensor], held: int, evaluate: Evaluator) -> bool:
    """Whether the read's op has room on new data. If not, a new recording will tell."""

    def fits(nbytes: int) -> bool:
        return evaluate.allows(held + nbytes)

    needed = needed_bytes(read.operator, read.args, real, fits)
    return not needed or fits(needed)


def _reads_with_pins(recording: Recording) -> list[tuple[Read, Program]]:
    """Each read, and a program for its operands and then its pins, which takes earlier pins."""
    trace, kept = recording.trace, recording.bindings.pinned
    program, chosen, found = trace.program, set(trace.chosen_pins(kept) if kept else ()), []
    for at, read in enumerate(trace.reads):
        pins = [value for value in trace.pins[at].values if value in chosen] if chosen else []
        found.append((read, program.cone([*values_in(read.args.values()), *pins])))
        if pins:
            chosen.difference_update(pins)
            unread = {pin: Value(pin.type) for pin in pins}
            ops = [
                op.replace(op.operator, op.args, substitute(op.results, unread))
                if not unread.keys().isdisjoint(op.defined)
                else op
                for op in program.ops
            ]
            program = replace(program, inputs=(*program.inputs, *pins), ops=ops)
    return found


def _reference(tensor: Tensor, is_owned: bool) -> Callable[[], Tensor | None]:
    """A strong reference if a module owns `tensor`. Otherwise weak, to notice its replacement."""
    return (lambda: tensor) if is_owned else weakref.ref(tensor)


def _memory_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided([TensorType.of(tensor).extent], [1])


def _from_bytes(data: bytes, value: Value) -> Tensor:
    tensor = value.type.empty()
    if data:
        _memory_of(tensor).copy_(torch.frombuffer(bytearray(data), dtype=tensor.dtype))
    return tensor
