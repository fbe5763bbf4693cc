"""The times at which a subqueue's messages arrived, checked against a model."""

from contextlib import closing
from random import Random

import pytest

from leveret.message.message import Message, make_address
from leveret.runtime.scheduler import NEVER
from leveret.storage.limits import StorageLimits
from leveret.storage.queue.arrivals import UNKNOWN
from leveret.storage.replica.catch_up import final_chunk
from leveret.storage.replica.operations import apply_operations
from tests.support.manual import ManualNode

MESSAGE = Message(make_address("", ""), b"\0\0", b"")


@pytest.mark.parametrize("seed", range(3))
def test_an_age_is_never_too_low_and_at_most_20_ms_or_a_fiftieth_too_high(seed):
    random, now_ms, arrivals, taken = Random(seed), 0, {}, []
    with closing(ManualNode(StorageLimits(reserve_bytes=16))) as node:
        subqueue = node.broker.store.backlog(1, durable=False).subqueue(0)
        for step in range(3000):
            now_ms += random.choice([0, 300, 1000, 2500])
            arrived_ms = UNKNOWN if step % 1000 in (500, 501) else now_ms
            entry = subqueue.push_at(arrived_ms, MESSAGE, NEVER, durable=False, deliveries=0)
            arrivals[entry.position] = arrived_ms
            if random.random() < 0.3:
                taken.append(subqueue.peek())
                subqueue.take(taken[-1])
            if len(taken) > 5:
                entry = taken.pop(random.randrange(len(taken)))
                subqueue.remove(entry)
                del arrivals[entry.position]
            assert subqueue.oldest_position() == next(iter(arrivals))
        for position, arrived_ms in arrivals.items():
            if arrived_ms == UNKNOWN:
                assert subqueue.arrival_ms(position) == UNKNOWN
            else:
                excess_ms = arrived_ms - subqueue.arrival_ms(position)
                assert 0 <= excess_ms <= max(20, (now_ms - arrived_ms) // 50)
        assert len(subqueue.packed_runs()) < 6144


@pytest.mark.parametrize("seed", range(3))
def test_an_arrival_lies_between_its_earliest_and_its_latest_time(seed):
    random, now_ms, arrivals = Random(seed), 0, []
    with closing(ManualNode(StorageLimits(reserve_bytes=16))) as node:
        subqueue = node.broker.store.backlog(1, durable=False).subqueue(0)
        for step in range(3000):
            now_ms += random.choice([0, 1, 7, 19, 20, 300, 2500])
            subqueue.push_at(now_ms, MESSAGE, NEVER, durable=False, deliveries=0)
            arrivals.append(now_ms)
            if step == 2000:
                subqueue.restore_runs(subqueue.packed_runs())
        for position, arrived_ms in enumerate(arrivals):
            first_ms = subqueue.arrival_ms(position)
            last_ms = subqueue.latest_arrival_ms(position, now_ms)
            assert first_ms <= arrived_ms <= last_ms
            assert last_ms - first_ms <= max(20, (now_ms - last_ms) // 50)
        assert len(subqueue.packed_runs()) < 8192


@pytest.mark.parametrize("is_catch_up", [False, True])
def test_a_follower_knows_the_arrival_only_of_what_it_is_sent_at_once(is_catch_up):
    with closing(ManualNode(StorageLimits(reserve_bytes=16))) as node:
        leader, follower = (node.broker.store.backlog(each, durable=True) for each in (1, 2))
        leader.subqueue(0).push(MESSAGE, NEVER, durable=True, deliveries=0)
        operations = final_chunk(leader, {}).out.getvalue()
        apply_operations(follower, operations, {}, is_catch_up=is_catch_up)
        expected = UNKNOWN if is_catch_up else node.broker.scheduler.now_ms
        assert follower.subqueue(0).arrival_ms(0) == expected
