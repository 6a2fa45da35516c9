"""How ranks tell each other what they are about to do.

Nothing is sent that a round has not announced. So a rank that differs or fails is an error on all,
and a rank that waits in a round can send its shards to the value reads of the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from lowtide.errors import BudgetError, RankError
from lowtide.ranks.transport import Transport

Round = dict[int, tuple[str, Any]]
"""For each rank, its topic and what it has to say."""
Sequences = dict[int, Sequence[str]]

_READING, _FAILED = "a value read", "a failure"
_COLLECTIVE, _UNSENT = "a collective", "the end of the forward"


class Agreement:
    """One rank's side of all rounds."""

    serve: Callable[[Sequences], None]
    """Takes part in the reads of other ranks."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.is_sending = False
        """Whether the others may be waiting for data from this rank, and not in a round."""
        self._shared_failure: int | None = None

    def agree(self, topic: str, item: Any) -> dict[int, Any]:
        while True:
            there = self._serve_until_heard(topic, item)
            if all(own == topic for own, _ in there.values()):
                return {rank: item for rank, (_, item) in there.items()}
            self._check_someone_can_go(there)

    def announce_read(self, sequence: Sequence[str]) -> Sequences:
        return _reads(self._round(_READING, sequence))

    def before_collective(self, members: Sequence[int]) -> None:
        members = [rank for rank in self._transport.everyone if rank in members]
        while not _is_assembled(there := self._serve_until_heard(_COLLECTIVE, members), members):
            self._check_someone_can_go(there)

    def await_collective(self) -> bool:
        """Whether to send the next collective now, since another rank's Python waits for it."""
        while wanted := _wanted(there := self._serve_until_heard(_UNSENT, None)):
            if self._transport.rank in wanted:
                return True
            self._check_someone_can_go(there)
        return False

    @contextmanager
    def reporting(self, when: str) -> Iterator[None]:
        """Make a failure in the block one of every rank. A round must follow the block."""
        self.is_sending, self._shared_failure = False, None
        try:
            yield
        except BaseException as error:
            if isinstance(error, RankError) or id(error) == self._shared_failure:
                raise
            if self.is_sending or not isinstance(error, Exception):
                with self._transport.running(lambda: "its step"):
                    raise
            self._report(error, when)

    def _serve_until_heard(self, topic: str, item: Any) -> Round:
        while any((sequences := _reads(there := self._round(topic, item))).values()):
            self.serve(sequences)
        return there

    def _round(self, topic: str, item: Any, error: Exception | None = None) -> Round:
        answers = self._transport.all_gather_json([topic, item], f"to agree on {topic}")
        there = {rank: (own, said) for rank, (own, said) in zip(self._transport.everyone, answers)}
        if any(own == _FAILED for own, _ in there.values()):
            failure = self._failure(there, error)
            self._shared_failure = id(failure)
            raise failure
        return there

    def _report(self, error: Exception, when: str) -> NoReturn:
        least = error.minimum_bytes if isinstance(error, BudgetError) else None
        self._round(_FAILED, [f"{when}: {type(error).__name__}", str(error), least], error)
        raise error

    def _failure(self, there: Round, own: Exception | None) -> Exception:
        """What this rank raises. A budget that fails anywhere is a `BudgetError` everywhere."""
        failures = {rank: item for rank, (topic, item) in there.items() if topic == _FAILED}
        if own and all(item == failures[min(failures)] for _, item in there.values()):
            return own
        for rank, (how, text, least) in failures.items():
            if least is None:
                return self._transport.error(f"rank {rank} failed {how}: {text}")
        rank = max(failures, key=lambda rank: failures[rank][2])
        return BudgetError(f"on rank {rank}, {failures[rank][1]}", failures[rank][2])

    def _check_someone_can_go(self, there: Round) -> None:
        wanted = _wanted(there)
        for rank, (topic, item) in there.items():
            if topic == _UNSENT and (rank in wanted or not wanted):
                return
            if topic == _COLLECTIVE and _is_assembled(there, item):
                return
        firsts: dict[str, int] = {}
        for rank, (topic, _) in there.items():
            firsts.setdefault(topic, rank)
        where = ", while ".join(f"rank {rank} is at {topic}" for topic, rank in firsts.items())
        raise self._transport.error(
            f"the ranks do not agree: {where}. All must make the same calls of the step, and the "
            "same collectives in it."
        )


def _reads(there: Round) -> Sequences:
    return {rank: item if topic == _READING else () for rank, (topic, item) in there.items()}


def _wanted(there: Round) -> set[int]:
    return {rank for topic, item in there.values() if topic == _COLLECTIVE for rank in item}


def _is_assembled(there: Round, members: list[int]) -> bool:
    return all(there[rank] == (_COLLECTIVE, members) for rank in members)
