"""The order and the expiry of a subqueue's entries in memory, checked against a model."""

from contextlib import closing
from random import Random

import pytest

from leveret.message.message import Message, make_address
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import READY, TAKEN, QueueEntry
from leveret.storage.limits import StorageLimits
from tests.support.manual import ManualNode


@pytest.fixture
def subqueue():
    with closing(ManualNode(StorageLimits(reserve_bytes=16))) as node:
        yield node.broker.store.backlog(1, durable=False).subqueue(0)


def push(subqueue, deadline_ms=NEVER):
    return subqueue.push(
        Message(make_address("", ""), b"\0\0", b""), deadline_ms, durable=False, deliveries=0
    )


def take(subqueue):
    entry = subqueue.peek()
    subqueue.take(entry)
    return entry


@pytest.mark.parametrize("seed", range(4))
def test_entries_are_found_and_leave_in_order_of_position(subqueue, seed):
    random, entries, expected = Random(seed), subqueue.head, {}
    for _ in range(12_000):
        position, choice = random.randrange(6000), random.random()
        if choice < 0.7:
            expected[position] = QueueEntry(subqueue, position, 0, NEVER)
            entries.add(expected[position])
        elif choice < 0.8 and position in expected:
            assert entries.find(position) is expected[position]
            assert entries.chunk_from(position)[0] is expected[position]
            expected.pop(position).state = TAKEN
        elif choice > 0.9 and entries.count:
            first = entries.first()
            entries.remove_first()
            assert first.state == TAKEN or expected.pop(min(expected)) is first
    listed = entries.to_list()
    assert len(listed) == entries.count
    assert [entry for entry in listed if entry.state == READY] == [
        expected[key] for key in sorted(expected)
    ]


def test_a_requeue_moves_a_bounded_number_of_entries(subqueue):
    taken = [push(subqueue) for _ in range(10_000)]
    assert [take(subqueue) for _ in taken] == taken
    for entry in Random(0).sample(taken, len(taken)):
        subqueue.put_back(entry)
    assert max(map(len, subqueue.head.chunks)) <= 512
    assert [take(subqueue) for _ in taken] == taken


def test_a_search_for_overdue_entries_finds_those_that_returned_behind_it(subqueue):
    entries = [push(subqueue, 5 if number % 3 else 50) for number in range(900)]
    held = [take(subqueue) for _ in range(30)]
    expired, next_ms = [], 0
    while next_ms < 10:
        next_ms = subqueue.take_expired(10, expired, len(expired) + 70)
        while held:
            subqueue.put_back(held.pop())
    assert next_ms == 50
    assert sorted(expired) == [entry for entry in entries if entry.deadline_ms == 5]


@pytest.mark.parametrize("seed", range(6))
def test_exactly_the_overdue_entries_expire_while_others_come_go_and_return(subqueue, seed):
    random, ready, held = Random(seed), set(), []
    spread_ms = random.choice([3, 100, 2000])
    for now_ms in range(1, 600):
        for _ in range(2000 if now_ms == 1 else random.choice([0, 0, 5, 60])):
            ready.add(push(subqueue, random.choice([NEVER, now_ms + random.randrange(spread_ms)])))
        for _ in range(min(random.choice([0, 3, 40]), len(ready))):
            held.append(take(subqueue))
            ready.remove(held[-1])
        for _ in range(random.randint(0, len(held))):
            entry = held.pop(random.randrange(len(held)))
            subqueue.put_back(entry)
            ready.add(entry)
        expired, next_ms = [], 0
        while next_ms < now_ms:
            next_ms = subqueue.take_expired(now_ms, expired, len(expired) + random.choice([1, 50]))
        assert sorted(expired) == sorted(entry for entry in ready if entry.deadline_ms < now_ms)
        ready.difference_update(expired)
        assert all(next_ms <= entry.deadline_ms for entry in ready)
        for entry in expired:
            subqueue.remove(entry)
