"""Merges the sequences in which ranks want to communicate into one that all of them follow.

Ranks plan apart, so each has its own sequence of *stops*. Most stops are optional: a rank may want
a weight gathered when no other does, and the others then only lend their shards. At the rest, a
fixed set of ranks must meet.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from lowtide.errors import RankError


class Stop(NamedTuple):
    name: str
    ranks: frozenset[int]
    """Those that want it."""


def merged(
    sequences: Mapping[int, Sequence[str]], members: Callable[[str], Collection[int] | None]
) -> list[Stop]:
    """A short sequence that has each rank's own in order. Raises `RankError` if there is none.

    `members` gives the ranks that must meet at a stop, or None if it is optional.
    """
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, names in sequences.items():
        alike[tuple(names)].append(rank)
    parties = [_Party(names, ranks, members) for names, ranks in alike.items()]
    stops = []
    while going := [party for party in parties if party.next]:
        waiting: dict[str, list[_Party]] = defaultdict(list)
        for party in going:
            waiting[party.next].append(party)
        there = [
            Stop(name, frozenset(rank for party in own for rank in party.ranks))
            for name, own in waiting.items()
        ]
        ready = [stop for stop in there if stop.ranks.issuperset(members(stop.name) or ())]
        if not ready:
            raise RankError(_deadlock(parties))
        # A stop that another party is about to reach is worth waiting for.
        stop = max(ready, key=lambda stop: min(party.distance(stop.name) for party in going))
        stops.append(stop)
        for party in waiting[stop.name]:
            party.at += 1
    return stops


class _Party:
    """The ranks that have one sequence, and how far along it they are."""

    def __init__(
        self, names: Sequence[str], ranks: Sequence[int], members: Callable[[str], object]
    ) -> None:
        self._names, self.ranks, self.at = names, ranks, 0
        self._places: dict[str, list[int]] = defaultdict(list)
        for at, name in enumerate(names):
            self._places[name].append(at)
        self._meetings = [at for at, name in enumerate(names) if members(name) is not None]

    @property
    def next(self) -> str:
        return self._names[self.at] if self.at < len(self._names) else ""

    def distance(self, name: str) -> float:
        """How many stops lie before this one. Infinite if it is the next, or beyond a meeting."""
        place, meeting = self._first(self._places[name]), self._first(self._meetings)
        return place - self.at if self.at < place < meeting else float("inf")

    def _first(self, places: Sequence[int]) -> float:
        at = bisect_left(places, self.at)
        return places[at] if at < len(places) else float("inf")


def _deadlock(parties: Sequence[_Party]) -> str:
    places = (f"rank {party.ranks[0]} would be at {party.next or 'its end'}" for party in parties)
    return f"the ranks' collectives do not match: {', while '.join(places)}"
