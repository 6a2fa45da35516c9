"""Job orders for V-shaped schedules: two chunks per rank, the second in reverse rank order."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, product

from lowtide.schedules.jobs import BACKWARD, FORWARD, WEIGHTS, Job, Link, Load, Timetable


def even(table: Timetable) -> list[list[Job]]:
    """The order that has no idle time when all jobs take equally long."""
    ranks = len(table.jobs)
    count = max(table.micro_batches, 2 * ranks - 1)
    jobs = []
    for rank in range(ranks):
        rest = ranks - rank
        # A small letter is a job of the first chunk, and a capital one of the second.
        opening = "f" * (2 * rest - 1) + "Ff" * rank + "FBW" * rest
        steady = "fbwFBW" * (count - opening.count("f")) + "bwFBW" * (rest - 1)
        closing = "bB" * rank + "bw" * rest + "W" * rank + "w" * rank
        own, done = [], Counter[str]()
        for letter in opening + steady + closing:
            stage = rank if letter.islower() else 2 * ranks - 1 - rank
            own.append(Job(letter.upper(), stage, done[letter]))
            done[letter] += 1
        jobs.append([job for job in own if job.micro_batch < table.micro_batches])
    return jobs


def greedy(table: Timetable, loads: Sequence[Load], link: Link, most: int) -> list[list[Job]]:
    """Each rank runs its most urgent ready job, holding at most `most` forwards' activations."""
    ranks = len(table.jobs)
    jobs: list[list[Job]] = [[] for _ in range(ranks)]
    done, free_at = Counter[tuple[str, int]](), [0.0] * ranks
    ends: dict[Job, float] = {}
    wakings = [(0.0, 0)]

    def ready_at(job: Job) -> float:
        earlier = table.before(job)
        if earlier is None:
            return 0.0
        is_remote = table.placement[earlier.stage] != table.placement[job.stage]
        return ends.get(earlier, math.inf) + link.latency * is_remote

    while wakings:
        now, rank = heapq.heappop(wakings)
        if now < free_at[rank]:
            continue
        first, second = rank, 2 * ranks - 1 - rank
        held = [done[FORWARD, stage] - done[WEIGHTS, stage] for stage in (first, second)]
        # Reserve room for one forward of the second chunk, or no backward could start.
        forwards = [second] if sum(held) < most else []
        if held[0] + max(held[1], 1) < most:
            forwards.append(first)
        wishes = [(FORWARD, stage) for stage in forwards]
        wishes += [(kind, stage) for kind in (BACKWARD, WEIGHTS) for stage in (second, first)]
        for wish in wishes:
            job = Job(*wish, done[wish])
            if job.micro_batch < table.micro_batches and ready_at(job) <= now:
                jobs[rank].append(job)
                done[wish] += 1
                end = ends[job] = free_at[rank] = now + table.seconds(job, loads[job.micro_batch])
                heapq.heappush(wakings, (end, rank))
                for other in {max(rank - 1, 0), min(rank + 1, ranks - 1)}:
                    heapq.heappush(wakings, (end + link.latency, other))
                break
    return jobs


def tight(table: Timetable) -> list[list[Job]]:
    """The low-memory order: each micro-batch repeats one compact pattern, six beats later."""
    ranks = len(table.jobs)

    def pattern(rank: int, turns: Sequence[int]) -> dict[tuple[str, int], int]:
        """Each job's beat: two per rank going down, one going up, and `turns` between sweeps."""
        up, again, last = accumulate(turns)
        second, sweep = 2 * ranks - 1 - rank, 3 * (ranks - 1)
        return {
            (FORWARD, rank): 2 * rank,
            (FORWARD, second): sweep + up - rank,
            (BACKWARD, second): sweep + again + 2 * rank,
            (BACKWARD, rank): 2 * sweep + last - rank,
        }

    def is_playable(turns: Sequence[int]) -> bool:
        return all(len({t % 6 for t in pattern(r, turns).values()}) == 4 for r in range(ranks)[:2])

    turns = min(filter(is_playable, product(range(1, 7), repeat=3)), key=sum)
    jobs = []
    for rank in range(ranks):
        beats = pattern(rank, turns)
        for stage in (2 * ranks - 1 - rank, rank):
            taken, beat = {beat % 6 for beat in beats.values()}, beats[BACKWARD, stage]
            beats[WEIGHTS, stage] = next(t for t in range(beat, beat + 6) if t % 6 not in taken)
        own = [Job(*what, j) for what in beats for j in range(table.micro_batches)]
        jobs.append(sorted(own, key=lambda job: beats[job[:2]] + 6 * job.micro_batch))
    return jobs
