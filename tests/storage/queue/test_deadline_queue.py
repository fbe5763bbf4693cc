"""`DeadlineQueue`, checked against a sorted list."""

from contextlib import closing

from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.message.message import Message, make_address
from leveret.storage.queue.deadline_queue import DeadlineQueue
from leveret.storage.subqueue_keys import DELAY_SUBQUEUE
from tests.broker.queue.model.runs import one_of
from tests.support.manual import ManualNode
from tests.support.strategies import seeded

DAY_MS = 86_400_000
delays = st.lists(st.integers(0, 4) | one_of(1999, 2500, DAY_MS, 3000 * DAY_MS), max_size=20)
takes = st.tuples(one_of(0, 1, 3, 2000, DAY_MS), one_of(1, 3, 100))


def open_deadline_queue(node):
    return DeadlineQueue(node.broker.store.backlog(1, durable=False).subqueue(DELAY_SUBQUEUE))


def push(queue, deadline_ms, properties=b"\0\0"):
    message = Message(make_address("", ""), properties, b"")
    return deadline_ms, queue.subqueue.push(
        message, deadline_ms, durable=False, deliveries=0
    ).position


def take(node, queue, count_max, bytes_max=1 << 30):
    due = []
    while True:
        next_ms = queue.take_due(node.host.now_ms(), due, count_max, bytes_max)
        if not queue.awaits_read:
            break
        node.host.settle()
    for entry in due:
        queue.subqueue.remove(entry)
    return [(entry.deadline_ms, entry.position) for entry in due], next_ms


@settings(seeded, max_examples=120)
@given(st.lists(delays | takes | one_of("page out", "load", "settle"), max_size=25))
def test_entries_leave_by_deadline_and_then_by_position_wherever_they_stand(steps):
    with closing(ManualNode()) as node:
        queue, expected = open_deadline_queue(node), []
        for step in [*steps, (3001 * DAY_MS, 1000)]:
            if step == "page out":
                queue.subqueue.page_out(1 << 30)
            elif step == "load":  # As a length limit does.
                queue.subqueue.peek()
            elif step == "settle":
                node.host.settle()
            elif isinstance(step, list):
                expected = sorted(expected + [push(queue, node.host.now_ms() + ms) for ms in step])
            else:
                duration_ms, count_max = step
                node.host.jump(duration_ms)
                node.host.scheduler.read_clock()
                due = [row for row in expected if row[0] < node.host.now_ms()][:count_max]
                taken, next_ms = take(node, queue, count_max)
                del expected[: len(due)]
                assert taken == due
                assert all(next_ms <= deadline_ms for deadline_ms, _ in expected)
        assert queue.subqueue.is_empty()


def test_large_headers_count_toward_the_bytes_that_are_taken_at_once(node):
    queue = open_deadline_queue(node)
    for _ in range(10):
        push(queue, node.host.now_ms() - 1, properties=bytes(1000))
    queue.subqueue.page_out(1 << 30)
    queue.take_due(node.host.now_ms(), [], 100, 2000)
    node.host.settle()
    assert len(take(node, queue, 100, 2000)[0]) == 2
