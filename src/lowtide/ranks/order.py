"""Merges the sequences in which ranks want to communicate into one that all of them follow.

Ranks plan apart, so each has its own sequence. Most entries are optional: a rank may want a weight
gathered when no other does, and the others then only send their shards. For the rest, a fixed set
of ranks must all be there.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from lowtide.errors import RankError


class CommOp(NamedTuple):
    """A gather, a reduction or one of the model's collectives."""

    name: str
    ranks: frozenset[int]
    """Those that want it."""


def merged(
    sequences: Mapping[int, Sequence[str]], members: Callable[[str], Collection[int] | None]
) -> list[CommOp]:
    """A short sequence that has each rank's own in order. Raises `RankError` if there is none.

    `members` gives the ranks that must all take part in an op, or None if it is optional.
    """
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, names in sequences.items():
        alike[tuple(names)].append(rank)
    groups = [_Group(names, ranks, members) for names, ranks in alike.items()]
    ops = []
    while going := [group for group in groups if group.next]:
        waiting: dict[str, list[_Group]] = defaultdict(list)
        for group in going:
            waiting[group.next].append(group)
        there = [
            CommOp(name, frozenset(rank for group in own for rank in group.ranks))
            for name, own in waiting.items()
        ]
        ready = [op for op in there if op.ranks.issuperset(members(op.name) or ())]
        if not ready:
            raise RankError(_deadlock(groups))
        # An op that another group is about to reach is worth waiting for.
        op = max(ready, key=lambda op: min(group.distance(op.name) for group in going))
        ops.append(op)
        for group in waiting[op.name]:
            group.at += 1
    return ops


class _Group:
    """The ranks that have one sequence, and how far along it they are."""

    def __init__(
        self, names: Sequence[str], ranks: Sequence[int], members: Callable[[str], object]
    ) -> None:
        self._names, self.ranks, self.at = names, ranks, 0
        self._places: dict[str, list[int]] = defaultdict(list)
        for at, name in enumerate(names):
            self._places[name].append(at)
        self._required = [at for at, name in enumerate(names) if members(name) is not None]

    @property
    def next(self) -> str:
        return self._names[self.at] if self.at < len(self._names) else ""

    def distance(self, name: str) -> float:
        """How many ops come first. Infinite if it is the next, or behind a required one."""
        place, required = self._first(self._places[name]), self._first(self._required)
        return place - self.at if self.at < place < required else float("inf")

    def _first(self, places: Sequence[int]) -> float:
        at = bisect_left(places, self.at)
        return places[at] if at < len(places) else float("inf")


def _deadlock(groups: Sequence[_Group]) -> str:
    places = (f"rank {group.ranks[0]} would be at {group.next or 'its end'}" for group in groups)
    return f"the ranks' collectives do not match: {', while '.join(places)}"
