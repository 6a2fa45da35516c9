"""Ranks' sequences merge into one that has each of them in order."""

import random

import pytest

from lowtide.errors import RankError
from lowtide.ranks.order import merged


def all_meet_at_capitals(name):
    return range(3) if name.isupper() else None


@pytest.mark.parametrize("seed", range(20))
def test_each_rank_finds_its_own_sequence_and_all_meet(seed):
    draw = random.Random(seed)

    def sequence():
        return [
            n for meeting in "ABC" for n in (*draw.choices("abcde", k=draw.randrange(9)), meeting)
        ]

    sequences = {rank: sequence() for rank in range(3)}
    stops = merged(sequences, all_meet_at_capitals)
    assert {r: [stop.name for stop in stops if r in stop.ranks] for r in sequences} == sequences
    assert [(name, len(ranks)) for name, ranks in stops if name.isupper()] == [
        (n, 3) for n in "ABC"
    ]


def test_what_ranks_share_is_sent_once():
    stops = merged({0: "abcdZ", 1: "axbcydZ", 2: "bcdZ"}, all_meet_at_capitals)
    assert "".join(stop.name for stop in stops) == "axbcydZ"


@pytest.mark.parametrize("last", ["BA", "A", "ABB"])
def test_meetings_that_do_not_match_are_an_error(last):
    with pytest.raises(RankError, match=r"rank 0 would be at .*, while rank 2 would be at"):
        merged({0: "AB", 1: "AB", 2: last}, all_meet_at_capitals)
