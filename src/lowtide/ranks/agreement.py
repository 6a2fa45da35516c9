"""The points at which the ranks of a sharded step tell each other what they are about to do.

Nothing is sent that a meeting has not announced. So a rank that differs or fails is an error on
all, and a rank that waits at a meeting can lend its shards to the value reads of the others.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from lowtide.errors import BudgetError, RankError
from lowtide.ranks.transport import Links

Attendance = dict[int, tuple[str, Any]]
"""For each rank, where it is and what it has to say."""
Sequences = dict[int, Sequence[str]]

_READING, _FAILED = "a value read", "a failure"
_COLLECTIVE, _UNSENT = "a collective", "the end of the forward"
_MOST_KNOWN = 512


class Meetings:
    """One rank's side of all meetings. What is said travels only the first time."""

    serve: Callable[[Sequences], None]
    """Takes part in the reads of other ranks."""

    def __init__(self, links: Links) -> None:
        self.links, self.is_sending = links, False
        self._known: dict[str, Any] = {}
        self._shared_failure: BaseException | None = None

    def meet(self, place: str, item: Any = None) -> dict[int, Any]:
        """Wait until all ranks are at `place`. Returns each one's `item`, which is JSON data."""
        while True:
            there = self._attend(place, item)
            if all(own == place for own, _ in there.values()):
                return {rank: item for rank, (_, item) in there.items()}
            _check_someone_can_go(there)

    def announce_read(self, sequence: Sequence[str]) -> Sequences:
        return _reads(self._round(_READING, sequence))

    def before_collective(self, members: Sequence[int]) -> None:
        members = [rank for rank in self.links.everyone if rank in members]
        while not _is_assembled(there := self._attend(_COLLECTIVE, members), members):
            _check_someone_can_go(there)

    def await_collective(self) -> bool:
        """Whether to send the next collective now, since another rank's Python waits for it."""
        while wanted := _wanted(there := self._attend(_UNSENT, None)):
            if self.links.rank in wanted:
                return True
            _check_someone_can_go(there)
        return False

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make a failure in the block one of every rank."""
        self.is_sending = False
        try:
            yield
        except RankError:
            raise
        except BaseException as error:
            if error is self._shared_failure:
                raise
            if self.is_sending or not isinstance(error, Exception):
                with self.links.running(lambda: "its step"):
                    raise
            self._report(error)
        finally:
            self._shared_failure = None

    def _attend(self, place: str, item: Any) -> Attendance:
        while any((sequences := _reads(there := self._round(place, item))).values()):
            self.serve(sequences)
        return there

    def _round(self, place: str, item: Any, error: Exception | None = None) -> Attendance:
        doing, digest = f"meeting at {place}", hashlib.sha256(json.dumps(item).encode()).hexdigest()
        places, digests = zip(*self.links.each(doing, lambda _: (place, digest)))
        known = {digest: item} if len(set(digests)) == 1 else self._learn(digests, item, doing)
        there = {r: (p, known[d]) for r, p, d in zip(self.links.everyone, places, digests)}
        if _FAILED in places:
            self._shared_failure = failure = _failure(there, error)
            raise failure
        return there

    def _learn(self, digests: Sequence[str], item: Any, doing: str) -> Mapping[str, Any]:
        """What the digests stand for. The first rank to have one that any lacks tells all."""
        own = self.links.everyone.index(self.links.rank)
        if len(known := self._known) > _MOST_KNOWN:
            known.clear()
        lacking = sorted({digests.index(digest) for digest in digests if digest not in known})
        if tellers := {at for each in self.links.each(doing, lambda _: lacking) for at in each}:
            items = self.links.each(doing, lambda _: item if own in tellers else None)
            known |= {digests[at]: items[at] for at in tellers}
        return known

    def _report(self, error: Exception) -> NoReturn:
        least = error.minimum_bytes if isinstance(error, BudgetError) else None
        self._round(_FAILED, [type(error).__name__, str(error), least], error)
        raise error


def _reads(there: Attendance) -> Sequences:
    return {rank: item if place == _READING else () for rank, (place, item) in there.items()}


def _wanted(there: Attendance) -> set[int]:
    return {rank for place, item in there.values() if place == _COLLECTIVE for rank in item}


def _is_assembled(there: Attendance, members: list[int]) -> bool:
    return all(there[rank] == (_COLLECTIVE, members) for rank in members)


def _check_someone_can_go(there: Attendance) -> None:
    wanted = _wanted(there)
    for rank, (place, item) in there.items():
        if place == _UNSENT and (rank in wanted or not wanted):
            return
        if place == _COLLECTIVE and _is_assembled(there, item):
            return
    firsts: dict[str, int] = {}
    for rank, (place, _) in there.items():
        firsts.setdefault(place, rank)
    where = ", while ".join(f"rank {rank} waits at {place}" for place, rank in firsts.items())
    raise RankError(
        f"the ranks do not agree: {where}. All must make the same calls of the step, and the "
        "same collectives in it."
    )


def _failure(there: Attendance, own: Exception | None) -> Exception:
    """What this rank raises. A budget that fails anywhere is a `BudgetError` everywhere."""
    failures = {rank: item for rank, (place, item) in there.items() if place == _FAILED}
    if own and all(there[rank][1] == failures[min(failures)] for rank in there):
        return own
    for rank, (kind, text, least) in failures.items():
        if least is None:
            return RankError(f"rank {rank} failed before anything more was sent: {kind}: {text}")
    rank = max(failures, key=lambda rank: failures[rank][2])
    return BudgetError(f"on rank {rank}, {failures[rank][1]}", failures[rank][2])
