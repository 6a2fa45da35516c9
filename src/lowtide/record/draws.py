"""Threads each generator's state through the program as a value.

No dispatch mode sees `manual_seed` or `fork_rng`. So after each recorded draw the real generator
is moved to a state that it has not had, a token for "the state after that draw". Whatever Python
then saves, restores or seeds, the state found at the next draw says where the draw starts.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from lowtide import _torch
from lowtide.ir import TensorType, Value
from lowtide.ir.kernels import generator_lock
from lowtide.record.inputs import Inputs

_FAR = 2**40


@dataclass
class _Stream:
    generator: torch.Generator
    initial: torch.Generator
    """A copy from before the recording, or from the first draw if it was not known then."""
    input: Value | None = None
    tokens: dict[bytes, Value | None] = field(default_factory=dict)
    """None marks the state that the generator will have when a backward function runs."""

    def current(self) -> bytes:
        return _state_bytes(self.generator)

    def advance(self, meaning: Value | None) -> None:
        with generator_lock, _torch.plain_dispatch():
            for attempt in itertools.count():
                _jump(self.generator, attempt)
                if (token := self.current()) not in self.tokens:
                    break
        self.tokens[token] = meaning


def _jump(generator: torch.Generator, salt: int) -> None:
    """Far enough that another thread, if it draws from here, repeats none of our numbers."""
    if generator.device.type != "cpu":
        generator.set_offset((generator.get_offset() + _FAR) % 2**63)
        return
    seed = generator.initial_seed()
    generator.manual_seed(zlib.crc32(_state_bytes(generator), salt))
    state = generator.get_state()
    state.numpy()[:8].view(np.uint64)[0] = seed  # What `initial_seed` reports.
    generator.set_state(state)


def _state_bytes(generator: torch.Generator) -> bytes:
    with _torch.plain_dispatch():
        return generator.get_state().numpy().tobytes()


def _state_type(state: bytes) -> TensorType:
    return TensorType.contiguous([len(state)], torch.uint8)


class Draws:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._streams: dict[int, _Stream] = {}
        self._stream(torch.default_generator)
        if torch.cuda.is_initialized():
            self._stream(torch.cuda.default_generators[torch.cuda.current_device()])
        self.read_live: Callable[[torch.Generator, TensorType], Value] | None = None
        """Set while a backward function is recorded: emits a read of the real generator."""

    def _stream(self, generator: torch.Generator) -> _Stream:
        key = _torch.generator_id(generator)
        if key not in self._streams:
            self._streams[key] = _Stream(generator, generator.clone_state())
        return self._streams[key]

    def begin(self, generator: torch.Generator) -> tuple[Value, Callable[[Value], None]]:
        """The state that a draw starts from, and what to tell the state after it."""
        stream = self._stream(generator)
        state = stream.current()
        if start := stream.tokens.get(state):
            return start, stream.advance
        untouched = not stream.tokens and state == _state_bytes(stream.initial)
        if self.read_live and (untouched or state in stream.tokens):
            return self.read_live(generator, _state_type(state)), stream.advance
        with _torch.plain_dispatch():
            start = self._inputs.add(generator.get_state(), _state_type(state))
            self._inputs.note_born(self._inputs.sources[start])
        stream.tokens[state] = start
        if untouched:
            stream.input = start
        return start, stream.advance

    def drawn(self) -> dict[torch.Generator, Value]:
        """The generators that stand at a token, and the value that it means."""
        streams = (stream for stream in self._streams.values() if stream.tokens)
        ends = {stream.generator: stream.tokens.get(stream.current()) for stream in streams}
        return {generator: end for generator, end in ends.items() if end}

    @property
    def scratch(self) -> int:
        """The bytes that following a generator takes for a moment."""
        return max((len(token) for s in self._streams.values() for token in s.tokens), default=0)

    def starts(self) -> dict[Value, torch.Generator]:
        """The inputs that are a generator's state from before the step."""
        return {s.input: s.generator for s in self._streams.values() if s.input}

    def suspend(self) -> Callable[[], None]:
        """Let the next draws start from the state at run time. Returns what undoes this."""
        saved = [(s.generator, s.generator.clone_state()) for s in self._streams.values()]
        for stream in self._streams.values():
            if stream.tokens:
                stream.advance(None)
        known = set(self._streams)
        seen = {key: set(stream.tokens) for key, stream in self._streams.items()}

        def resume() -> None:
            for key, stream in self._streams.items():
                if key not in known:
                    saved.append((stream.generator, stream.initial))
                for token in stream.tokens.keys() - seen.get(key, set()):
                    del stream.tokens[token]
            for generator, state in saved:
                _restore(generator, state)

        return resume

    def undo(self) -> None:
        for stream in self._streams.values():
            _restore(stream.generator, stream.initial)


def _restore(generator: torch.Generator, copy: torch.Generator) -> None:
    with generator_lock, _torch.plain_dispatch():
        generator.set_state(copy.get_state())
