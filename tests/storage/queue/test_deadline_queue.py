"""A subqueue that is taken by deadline, against a sorted list."""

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
waits = st.lists(st.integers(0, 4) | one_of(1999, 2500, DAY_MS, 3000 * DAY_MS), max_size=20)
takes = st.tuples(one_of(0, 1, 3, 2000, DAY_MS), one_of(1, 3, 100))


def open_agenda(node):
    return DeadlineQueue(node.broker.store.backlog(1, False).subqueue(DELAY_SUBQUEUE))


def push(agenda, deadline_ms, properties=b"\0\0"):
    message = Message(make_address("", ""), properties, b"")
    return deadline_ms, agenda.subqueue.push(message, deadline_ms, False, 0).position


def take(node, agenda, count_max, bytes_max=1 << 30):
    due = []
    while True:
        next_ms = agenda.take_due(node.host.now_ms(), due, count_max, bytes_max)
        if not agenda.awaits_read:
            break
        node.host.settle()
    for entry in due:
        agenda.subqueue.settle(entry)
    return [(entry.deadline_ms, entry.position) for entry in due], next_ms


@settings(seeded, max_examples=120)
@given(st.lists(waits | takes | one_of("spill", "load", "settle"), max_size=25))
def test_entries_leave_by_deadline_and_then_by_position_wherever_they_stand(steps):
    with closing(ManualNode()) as node:
        agenda, plain = open_agenda(node), []
        for step in [*steps, (3001 * DAY_MS, 1000)]:
            if step == "spill":
                agenda.subqueue.page_out(1 << 30)
            elif step == "load":  # As a length limit does.
                agenda.subqueue.peek()
            elif step == "settle":
                node.host.settle()
            elif isinstance(step, list):
                plain = sorted(plain + [push(agenda, node.host.now_ms() + ms) for ms in step])
            else:
                duration_ms, count_max = step
                node.host.jump(duration_ms)
                node.host.scheduler.read_clock()
                due = [row for row in plain if row[0] < node.host.now_ms()][:count_max]
                taken, next_ms = take(node, agenda, count_max)
                del plain[: len(due)]
                assert taken == due
                assert all(next_ms <= deadline_ms for deadline_ms, _ in plain)
        assert agenda.subqueue.is_empty()


def test_large_headers_count_toward_the_bytes_that_are_taken_at_once(node):
    agenda = open_agenda(node)
    for _ in range(10):
        push(agenda, node.host.now_ms() - 1, properties=bytes(1000))
    agenda.subqueue.page_out(1 << 30)
    agenda.take_due(node.host.now_ms(), [], 100, 2000)
    node.host.settle()
    assert len(take(node, agenda, 100, 2000)[0]) == 2
