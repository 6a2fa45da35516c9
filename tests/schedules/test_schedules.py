import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lowtide import PipelineError
from lowtide.schedules import Job, Link, Load
from lowtide.schedules.instructions import Verb, instructions
from lowtide.schedules.orders import SCHEDULES, timetable
from lowtide.schedules.simulation import simulate
from lowtide.schedules.validation import validate


def planned(name, ranks, micro_batches, chunks=2, rng=None):
    """With `rng`, times are uneven, links are slow, and some values skip stages."""
    chunks = SCHEDULES[name].chunks or chunks
    stages, inbox = ranks * chunks, {}
    edges = {(s - 1, s) for s in range(1, stages)}
    edges |= {(rng.randrange(s), s) for s in range(1, stages) if rng and rng.random() < 0.2}
    for source, target in sorted(edges):
        inbox.setdefault(("F", target), []).append((source, 8))
        inbox.setdefault(("B", source), []).append((target, 8))
    seconds = {(k, s): rng.uniform(0.1, 3) if rng else 1 for k in "FBW" for s in range(stages)}
    loads, link = [Load(seconds, inbox)] * micro_batches, Link(rng.random() if rng else 0)
    return timetable(name, ranks, chunks, loads, link), loads, link


@pytest.mark.parametrize("name", SCHEDULES)
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 16), st.integers(1, 20), st.integers(1, 4), st.randoms(use_true_random=True))
@example(5, 7, 2, None)
@example(64, 67, 2, None)
def test_every_schedule_is_valid(name, ranks, micro_batches, chunks, rng):
    table, loads, link = planned(name, ranks, micro_batches, chunks, rng)
    validate(table, loads, instructions(table, loads, link))
    forward = table.forward_only()
    validate(forward, loads, instructions(forward, loads, link))
    assert sum(map(len, table.jobs)) == len(table.kinds) * len(table.placement) * micro_batches


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("fthenb", "F0.0 F0.1 F0.2 F0.3 B0.0 B0.1 B0.2 B0.3"),
        ("1f1b", "F0.0 F0.1 B0.0 F0.2 B0.1 F0.3 B0.2 B0.3"),
        ("eager1f1b", "F0.0 F0.1 F0.2 B0.0 F0.3 B0.1 B0.2 B0.3"),
        ("vpp", "F0.0 F0.1 F2.0 F2.1 F0.2 B2.0 F0.3 B2.1 F2.2 B0.0 F2.3 B0.1 B2.2 B2.3 B0.2 B0.3"),
    ],
)
def test_the_first_of_two_ranks_runs_the_usual_order(name, order):
    assert " ".join(f"{k}{s}.{j}" for k, s, j in planned(name, 2, 4)[0].jobs[0]) == order


@pytest.mark.parametrize(("p", "m"), [(2, 4), (4, 8), (8, 24), (64, 128)])
def test_idle_times_are_the_published_ones(p, m):
    one, zbh1, zbv = (simulate(*planned(name, p, m)) for name in ("1f1b", "zbh1", "zbv"))
    assert one.idle_share == pytest.approx((p - 1) / (m + p - 1))
    assert zbh1.seconds - 3 * m == (one.seconds - 3 * m) / 3
    for rank in range(p):
        own = [span for span in zbv.spans if span.rank == rank]
        assert own[-1].end - own[0].start == 6 * m


def most_under_way(table):
    most = 0
    for jobs in table.jobs:
        held = 0
        for job in jobs:
            held += (job.kind == "F") - (job.kind == table.kinds[-1])
            most = max(most, held)
    return most * len(table.jobs) / len(table.placement)


def test_zbv_holds_what_1f1b_does_and_vhalf_about_half():
    held = {name: most_under_way(planned(name, 16, 48)[0]) for name in ("1f1b", "zbv", "vhalf")}
    assert held["1f1b"] == held["zbv"] == 16 and held["vhalf"] <= 16 / 2 + 2


def swap_first(lists, verb):
    i, j = [at for at, each in enumerate(lists[0]) if each.verb is verb][:2]
    lists[0][i], lists[0][j] = lists[0][j], lists[0][i]


def receive_out_of_order(lists):
    first, second = [each for each in lists[1] if each.verb is Verb.RECEIVE][:2]
    lists[1].remove(second)
    lists[1].insert(lists[1].index(first), second)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lists: lists[0].pop(0), "never runs job F0.0"),
        (lambda lists: lists[0].append(lists[0][0]), "once too often"),
        (lambda lists: swap_first(lists, Verb.SEND), "before it has run"),
        (receive_out_of_order, "deadlocks on the transfer"),
    ],
)
def test_the_validator_rejects(damage, message):
    table, loads, link = planned("1f1b", 2, 4)
    damage(lists := instructions(table, loads, link))
    with pytest.raises(PipelineError, match=message):
        validate(table, loads, lists)


def test_a_deadlock_names_its_job():
    table, loads, link = planned("1f1b", 2, 1)
    with pytest.raises(PipelineError, match="deadlocks: on rank"):
        simulate(table._replace(jobs=[[Job("B", 0), Job("F", 0)], table.jobs[1]]), loads, link)
