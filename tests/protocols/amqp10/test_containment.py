"""A connection's faults and its end spare the others, on a broker that the test steps by hand."""

from itertools import pairwise

import pytest

from fuzz.frames import require_nothing_left
from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10 import performatives as p
from leveret.protocols.amqp10.nodes import connection_nodes
from leveret.runtime.future import Future, next_turn
from tests.protocols.amqp10.test_pressure import ManualClient

pytestmark = pytest.mark.leveret_only


@pytest.fixture
def raw(node):
    node.host.scheduler.is_strict = False
    return ManualClient(node).open().begin()


def attach_after_a_wait(monkeypatch, open_source):
    async def open_later(*arguments):
        await next_turn()
        return await open_source(*arguments)

    monkeypatch.setattr(connection_nodes, "open_source", open_later)
    return p.frame(0, p.Attach("late", 0, p.RECEIVER, source=p.Source("q")))


def test_a_fault_after_a_wait_ends_only_its_connection(node, raw, monkeypatch, caplog):
    raw.write(attach_after_a_wait(monkeypatch, lambda *_: 1 // 0))

    assert raw.expect_error(p.Close) == errors.INTERNAL_ERROR
    assert "ZeroDivisionError" in caplog.text
    raw.close()
    require_nothing_left(node.broker)


def test_a_fault_in_a_frame_that_was_held_ends_only_its_connection(node, raw, monkeypatch):
    held = p.frame(0, p.Attach("held", 1, p.SENDER, target=p.Target("q")))
    monkeypatch.setattr(connection_nodes, "open_target", lambda *_: 1 // 0)

    raw.write(attach_after_a_wait(monkeypatch, connection_nodes.open_source) + held)

    raw.expect(p.Attach)
    assert raw.expect_error(p.Close) == errors.INTERNAL_ERROR
    raw.close()
    require_nothing_left(node.broker)


def test_a_fault_that_cuts_a_change_short_stops_the_broker(node, raw, monkeypatch):
    async def change(*_):
        future = Future()
        future.then(lambda: 1 // 0)
        future.resolve()  # Its other callbacks would never run.

    with pytest.raises(ZeroDivisionError):
        raw.write(attach_after_a_wait(monkeypatch, change))

    assert node.host.scheduler.failure is not None


@pytest.mark.parametrize("source", [p.Source(dynamic=True), p.Source("/topic/t")])
def test_the_queues_of_many_links_are_deleted_over_several_turns(node, raw, source):
    for channel in range(1, 4):
        raw.begin(channel=channel)
        for handle in range(200):
            raw.send(p.Attach(f"{handle}", handle, p.RECEIVER, source=source), channel=channel)
            raw.expect(p.Attach)
    queues = node.broker.vhosts["/"].queues
    counts = [len(queues)]

    raw.link.connection.lost()
    counts.append(len(queues))
    while node.host.step():
        counts.append(len(queues))

    assert counts[0] == 600
    assert max(before - after for before, after in pairwise(counts)) <= 256
    require_nothing_left(node.broker)
