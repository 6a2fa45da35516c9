"""Follows a tape while it can, then catches up, and writes a new tape of the full recording."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor

from lowtide import _torch
from lowtide._torch import patches
from lowtide.record.interceptor import Interceptor, checked_callee
from lowtide.record.recorder import Recorder
from lowtide.record.tape.calls import REQUIRES_GRAD, UNLISTED, OffTape, State, States, thawed
from lowtide.record.tape.follower import Follower
from lowtide.record.tape.outcomes import CONSTANT, FRESH, members_of
from lowtide.record.tape.tape import Entry, Tapes
from lowtide.record.tape.writer import Writer
from lowtide.record.tensors.placeholder import Placeholder
from lowtide.record.trace import Recording


class Restart(BaseException):
    """Compiled code has taken hold of a blank placeholder. The forward must be recorded anew."""


class Taping(Interceptor):
    """An `Interceptor` that takes what it can from tapes. It is the recorder's `watcher`."""

    def __init__(self, recorder: Recorder, tapes: Tapes) -> None:
        super().__init__(recorder)
        self._tapes, self._states = tapes, States(recorder.scope)
        self._follower = Follower(recorder, tapes, self._states) if tapes.tapes else None
        self._writer: Writer | None = Writer(recorder, tapes)
        self._is_in_call = False
        self.must_restart = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in UNLISTED or (func == REQUIRES_GRAD and type(args[0]) is not Placeholder):
            return func(*args, **kwargs) if kwargs else func(*args)
        if not (type(func) in patches.COMPILED or patches.is_pytorchs(func)):
            func = checked_callee(patches.really_called(func))
        if self._is_in_call:
            return super().__torch_function__(func, types, args, kwargs)
        self._is_in_call = True
        try:
            if follower := self._follower:
                try:
                    return follower.call(func, args, kwargs)
                except OffTape:
                    pass
                self._catch_up()
            return self._in_full(func, args, kwargs, self._writer and self._states.now(func))
        finally:
            self._is_in_call = False

    def _in_full(self, func: Any, args: Any, kwargs: Any, state: Any) -> Any:
        writer, self._writer, note = self._writer, None, None
        with suppress(OffTape):
            note = writer and writer.begin(func, args, kwargs, state)
        result = super().__torch_function__(func, (), args, kwargs)
        if note:
            with suppress(OffTape), _torch.no_torch_function():
                note(result)
                self._writer = writer
        return result

    # What the function mode does not see

    def before_unseen(self, operands: Any) -> None:
        """Leave the tape for good. Compiled code is already at work on `operands`."""
        if self._is_in_call:
            return
        self._writer = None
        if self._follower:
            if any(isinstance(leaf, Placeholder) for leaf in _torch.tree_leaves(operands)):
                self._restart()
            self._is_in_call = True
            try:
                self._catch_up()
            finally:
                self._is_in_call = False

    def after_clearing_casts(self) -> None:
        self._states.clearings += not self._is_in_call

    def _restart(self) -> NoReturn:
        self.must_restart = True
        raise Restart

    # Leaving

    def _catch_up(self) -> None:
        """Record the calls so far in full, and put the results in the blank placeholders' place."""
        follower, self._follower, recorder = self._follower, None, self._recorder
        assert follower
        born, alive = follower.close(), follower.let_go()
        tensors, entries = follower.tensors, follower.tape.entries[: len(follower.patterns)]
        last_use = {slot: entry for entry in entries for slot in entry.step.slots}
        fresh, clearings = iter(follower.blanks), 0
        recorder.inputs.constant_bytes += born  # They are held until each has been made again.
        with _torch.plain_dispatch(), recorder:
            for at, (entry, pattern) in enumerate(zip(entries, follower.patterns)):
                state = State(*entry.step.state)
                if state.casts and state.casts[-1] != clearings:
                    clearings = state.casts[-1]
                    torch.clear_autocast_cache()
                members = members_of(self._again(entry, pattern, tensors))
                for i, kind in enumerate(entry.outcome.form.members):
                    if kind == FRESH:
                        slot = next(fresh)
                        held = alive[slot]() if slot in alive else None
                        result = self._in_place_of(held, members[i])
                        tensors[slot] = result if slot in last_use else None
                    elif kind == CONSTANT:
                        self._share(follower.returned[at][i], members[i])
                for slot in entry.step.slots:
                    tensors[slot] = None if last_use[slot] is entry else tensors[slot]
        recorder.inputs.constant_bytes -= born
        if clearings != self._states.clearings:
            torch.clear_autocast_cache()

    def _again(self, entry: Entry, pattern: Any, tensors: Sequence[Tensor]) -> Any:
        func, slots, plain, _ = entry.step
        args, kwargs = thawed(pattern, [tensors[slot] for slot in slots])
        state, recorder = State(*plain), self._recorder
        recorder.place = (entry.origin, state.scope)
        try:
            with self._states.restored(state):
                result = self._in_full(func, args, kwargs, plain)
        finally:
            recorder.place = None
        recorder.gradients.settle()
        return result

    def _in_place_of(self, blank: Any, recorded: Any) -> Tensor:
        """Turn `blank` into `recorded`, for all who hold it."""
        if blank is None:
            return recorded
        if (blank.shape, blank.stride()) != (recorded.shape, recorded.stride()):
            self._restart()  # A size was read from a kernel whose results vary.
        self._recorder.transfer(recorded, blank)
        if self._writer:
            self._writer.replace(recorded, blank)
        recorded.__class__, recorded.restart = _Outdated, self._restart
        return blank

    def _share(self, constant: Tensor, again: Tensor) -> None:
        if constant.shape != again.shape:
            self._restart()
        with _torch.plain_dispatch():
            constant.data = again

    # The end

    def followed(self, result: Any) -> Recording | None:
        """The recording, if the whole forward was on a tape. If not, it is now recorded in full."""
        if self.must_restart:
            raise Restart
        self._is_in_call = True
        if self._follower:
            with suppress(OffTape):
                recording, self._writer = self._follower.finish(result), None
                return recording
            self._catch_up()
        return None

    def keep(self, recording: Recording) -> None:
        """Make a tape of a full recording, if it allows of one."""
        if self._writer:
            with suppress(OffTape):
                self._tapes.add(self._writer.finish(recording))

    def close(self) -> None:
        if self._follower:
            self._follower.close()
        self._follower = self._writer = None


class _Outdated(Placeholder):
    """What compiled code is left with, if it held a blank placeholder when the tape was left."""

    restart: Any

    @property
    def owner(self) -> object:  # type: ignore[override]
        return self.restart()
