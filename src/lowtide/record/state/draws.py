"""Records random draws, passing each generator's state through the program as a value.

No dispatch mode sees `manual_seed` or `fork_rng`. So each recorded draw sets the real generator to
a unique state, a token that stands for "the state after this draw". Whatever Python then saves,
restores or seeds, the state found at the next draw identifies where that draw starts.

A tensor that holds a token, from `get_state`, is taken to be overwritten with the true state, as
soon as an op reads it or else if it outlives the forward.

Another thread, such as a data loader's, may use the same generator meanwhile. It draws from the
token states, and no generator is ever reset to a state from which that thread has drawn.
"""

from __future__ import annotations

import gc
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lowtide import _torch
from lowtide.ir import TensorType, Value
from lowtide.ir.kernels import generator_lock
from lowtide.record.tensors.inputs import Inputs

_FAR = 2**40
_TWISTER = slice(3, 3 + 624)
"""The Mersenne twister's words, among the 64-bit words of a CPU generator's state."""
DRAW_SCRATCH = 2 * torch.Generator().get_state().nbytes
_token_numbers = itertools.count(1)


def claim(generator: torch.Generator) -> tuple[Tensor, bytes]:
    """Move `generator` to a new token. Returns the state that it had, and the token."""
    with generator_lock, _torch.plain_dispatch():
        token = _unseen_state(generator)
        found = generator.get_state()
        generator.set_state(token)
        return found, state_bytes(token)


def _unseen_state(generator: torch.Generator) -> Tensor:
    seed, number = generator.initial_seed(), next(_token_numbers)
    other = torch.Generator(generator.device).manual_seed(seed)
    if generator.device.type != "cpu":
        other.set_offset((generator.get_offset() + number * _FAR) % 2**63)
        return other.get_state()
    state = other.get_state()
    words = state.numpy().view(np.uint64)[_TWISTER]
    words[:] = np.random.PCG64([seed, number]).random_raw(len(words)) >> 32
    return state


def state_bytes(state: Tensor) -> bytes:
    return state.numpy().tobytes()


def _state_of(generator: torch.Generator) -> bytes:
    with _torch.plain_dispatch():
        return state_bytes(generator.get_state())


def set_state(generator: torch.Generator, state: bytes) -> None:
    with generator_lock, _torch.plain_dispatch():
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


@dataclass(eq=False)
class _Stream:
    """The state of one generator during a recording."""

    generator: torch.Generator
    before: torch.Generator
    """A copy from before the recording, or from its first draw if it was not known then."""
    restored: bytes | None = None
    """The state that `undo` restores. Set at the first claim."""
    input: Value | None = None
    tokens: dict[bytes, Value | None] = field(default_factory=dict)
    """The state value that each token stands for. None means the live state during a backward."""
    ahead: deque[tuple[bytes, bytes]] = field(default_factory=deque)
    """The claims that were made for draws that have not been recorded yet."""
    claimed: set[bytes] = field(default_factory=set)
    """All its tokens. The keys of `tokens` include true states that a draw has started from."""

    @property
    def initial(self) -> bytes:
        return _state_of(self.before)

    def claim(self) -> tuple[bytes, bytes]:
        """Move to a new token. Returns the old state, and the token."""
        start, token = claim(self.generator)
        with _torch.plain_dispatch():
            state = state_bytes(start)
        self.restored = self.restored or self.without_our_changes(state)
        self.claimed.add(token)
        return state, token

    def is_just_seeded(self, state: bytes) -> bool:
        generator = self.generator
        twin = torch.Generator(generator.device).manual_seed(generator.initial_seed())
        return state == _state_of(twin)

    def without_our_changes(self, state: bytes) -> bytes:
        """The initial state, unless only another thread's draws can have led to `state`."""
        is_theirs = (
            state != self.initial
            and threading.active_count() > 1
            and self.generator.initial_seed() == self.before.initial_seed()
            and not self.is_just_seeded(state)
        )
        return state if is_theirs else self.initial

    def undo(self) -> None:
        state = _state_of(self.generator)
        if (restored := self.restored or self.without_our_changes(state)) != state:
            set_state(self.generator, restored)


class Draws:
    """Tracks the generators that a recording draws from, and maps their states to IR values."""

    def __init__(self, inputs: Inputs, held: Sequence[torch.Generator]) -> None:
        self._held = held
        """The generators that the model and its arguments are known to hold."""
        self._inputs, self._collections = inputs, gc.get_count()[1:]
        self._streams: dict[int, _Stream] = {}
        self._stream(torch.default_generator)
        if torch.cuda.is_initialized():
            self._stream(torch.cuda.default_generators[torch.cuda.current_device()])
        for generator in held:
            self._stream(generator)
        self._known_before, self._has_read_states = list(self._streams.values()), False
        self._set_states: list[tuple[_Stream, bytes]] = []
        """Start states of draws that are neither initial nor left by a draw, as after seeding."""
        self.read_live: Callable[[torch.Generator, TensorType], Value] | None = None
        """Set while a backward function is recorded: emits a read of the real generator."""

    def _stream(self, generator: torch.Generator) -> _Stream:
        key = _torch.generator_id(generator)
        if key not in self._streams:
            self._streams[key] = _Stream(generator, generator.clone_state())
        return self._streams[key]

    def begin(self, generator: torch.Generator) -> tuple[Value, Callable[[Value], None]]:
        """Return a draw's start state, and a callback that takes the state after the draw."""
        stream = self._stream(generator)
        state, token = stream.ahead.popleft() if stream.ahead else stream.claim()
        self._has_read_states = True
        known = stream.tokens.get(state) or self._value_of(state)
        stream.tokens[token] = start = known or self._start(stream, state)
        return start, lambda end: stream.tokens.update({token: end})

    def _value_of(self, state: bytes) -> Value | None:
        """What `state` stands for, if it is a token. It may have been set on another generator."""
        streams = (stream for stream in self._streams.values() if state in stream.claimed)
        return next((stream.tokens.get(state) for stream in streams), None)

    def true_state(self, tensor: Tensor) -> Value | None:
        """The state that a real tensor would hold in eager, if it holds a token instead."""
        return self._value_of(state) if (state := self._as_a_state(tensor)) else None

    def is_like_a_state(self, tensor: Tensor) -> bool:
        """Whether it is real, no op has used it, and it could be a drawing generator's state."""
        with _torch.no_torch_function():
            return bool(self._as_a_state(tensor)) and not self._inputs.known(tensor)

    def _as_a_state(self, tensor: Tensor) -> bytes:
        """The tensor's bytes, if it is like the state of a generator that has been drawn from."""
        if not (tensor.dtype is torch.uint8 and type(tensor) is Tensor and tensor.is_cpu):
            return b""
        shapes = {(len(next(iter(s.claimed))),) for s in self._streams.values() if s.claimed}
        if tensor.layout is not torch.strided or tensor.shape not in shapes:
            return b""
        with _torch.plain_dispatch():
            return state_bytes(tensor)

    def copies_of_tokens(self) -> list[weakref.ref[Tensor]]:
        """The tensors that hold a token. No mode sees `get_state`, but the collector does."""
        tokens = set[bytes]().union(*(stream.claimed for stream in self._streams.values()))
        if not tokens:
            return []
        is_all_young = gc.get_count()[1:] == self._collections
        objects = gc.get_objects(0) if is_all_young else gc.get_objects()
        with _torch.no_torch_function():
            tensors = [tensor for tensor in objects if type(tensor) is Tensor]
            return [weakref.ref(tensor) for tensor in tensors if self._as_a_state(tensor) in tokens]

    def claim_ahead(self, generator: torch.Generator) -> bool:
        """Claim for a draw that may be recorded later. True if it starts where the last ended."""
        stream, self._has_read_states = self._stream(generator), True
        expected = stream.ahead[-1][1] if stream.ahead else stream.initial
        stream.ahead.append(stream.claim())
        return stream.ahead[-1][0] == expected

    def is_as_claimed(self) -> bool:
        """Whether the generators are where the last claims ahead have left them."""
        streams = (stream for stream in self._streams.values() if stream.ahead)
        is_left = all(_state_of(stream.generator) == stream.ahead[-1][1] for stream in streams)
        return is_left and not self._set_to_another_s_token()

    def states(self) -> dict[torch.Generator, bytes]:
        return {stream.generator: _state_of(stream.generator) for stream in self._streams.values()}

    @contextmanager
    def set_back(self, earlier: Mapping[torch.Generator, bytes]) -> Iterator[None]:
        """For the block, undo what has been done to the generators since they had these states."""
        changed = {g: now for g, state in earlier.items() if (now := _state_of(g)) != state}
        for generator in changed:
            set_state(generator, earlier[generator])
        yield
        for generator, state in changed.items():
            set_state(generator, state)

    def initial_state(self, generator: torch.Generator) -> Tensor:
        with _torch.plain_dispatch():
            return self._stream(generator).before.get_state()

    def _start(self, stream: _Stream, state: bytes) -> Value:
        kind = TensorType.contiguous([len(state)], torch.uint8)
        is_first = not stream.tokens
        if self.read_live and (state in stream.tokens or (is_first and state == stream.restored)):
            return self.read_live(stream.generator, kind)
        with _torch.plain_dispatch():
            tensor = torch.frombuffer(bytearray(state), dtype=torch.uint8).clone()
            stream.tokens[state] = start = self._inputs.add(tensor, kind)
            self._inputs.note_constant(tensor)
        if is_first and state == stream.initial:
            stream.input = start
        else:
            self._set_states.append((stream, state))
        return start

    def drawn(self) -> dict[torch.Generator, Value]:
        """The generators whose current state is a token, each with the value it stands for."""
        streams = (stream for stream in self._streams.values() if stream.tokens)
        ends = {
            stream.generator: stream.tokens.get(_state_of(stream.generator)) for stream in streams
        }
        ends |= {
            generator: self._value_of(_state_of(generator))
            for generator in self._set_to_another_s_token()
        }
        return {generator: end for generator, end in ends.items() if end}

    def _set_to_another_s_token(self) -> list[torch.Generator]:
        claimed = {key: stream.claimed for key, stream in self._streams.items() if stream.claimed}
        return [
            generator
            for generator in (*(stream.generator for stream in self._streams.values()), *self._held)
            for key, tokens in claimed.items()
            if key != _torch.generator_id(generator) and _state_of(generator) in tokens
        ]

    @property
    def scratch(self) -> int:
        """The temporary bytes needed to read and set a generator's state."""
        return DRAW_SCRATCH * self._has_read_states

    def starts(self) -> dict[Value, torch.Generator]:
        """The inputs that are a generator's state from before the step."""
        return {s.input: s.generator for s in self._streams.values() if s.input}

    def has_seeded(self) -> bool:
        """Whether a draw starts from a seed that the forward itself has set, or may have."""
        late = [(s, s.initial) for s in self._streams.values() if s not in self._known_before]
        return any(stream.is_just_seeded(state) for stream, state in (*self._set_states, *late))

    def can_be_replayed(self) -> bool:
        """Whether a replay, given the start and end states, would reproduce all generator use."""
        self._has_read_states = True
        if self._set_to_another_s_token():
            return False
        for stream in self._streams.values():
            state = _state_of(stream.generator)
            if stream.tokens and not stream.tokens.get(state):
                return False
            if not stream.tokens and stream.without_our_changes(state) != state:
                return False
            # This generator was first seen at its draw, so the forward may have seeded it.
            if stream not in self._known_before and stream.is_just_seeded(stream.initial):
                return False
        return all(stream.is_just_seeded(state) for stream, state in self._set_states)

    def suspend(self) -> Callable[[], None]:
        """Make later draws start from the run-time state. Returns a function that undoes this."""
        drawn: dict[_Stream, tuple[bytes, dict[bytes, Value | None]]] = {}
        untouched: dict[_Stream, torch.Generator] = {}
        for stream in self._streams.values():
            if stream.tokens:
                state, token = stream.claim()
                drawn[stream] = state, dict(stream.tokens)
                stream.tokens[token] = None
            else:  # The forward may have seeded it.
                untouched[stream], stream.before = stream.before, stream.generator.clone_state()

        def resume() -> None:
            for stream in self._streams.values():
                if stream in drawn:
                    state, stream.tokens = drawn[stream]
                    set_state(stream.generator, state)
                    continue
                if stream.tokens or stream.generator.initial_seed() != stream.before.initial_seed():
                    stream.undo()
                stream.before = untouched.get(stream, stream.before)
                stream.restored, stream.tokens = None, {}

        return resume

    def undo(self) -> None:
        for stream in self._streams.values():
            stream.undo()
