"""Back-pressure, limits and paging, on a broker that the test steps by hand."""

from contextlib import closing
from dataclasses import replace

import pytest

from fuzz.frames import require_nothing_left
from leveret.broker.limits import BrokerLimits
from leveret.broker.queue.feature import ADMIT, Feature
from leveret.broker.queue.features.registry import FEATURES
from leveret.broker.queue.local.local_queue import local_queue
from leveret.broker.session.client import Client
from leveret.broker.session.queue_operations import declare_queue
from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10 import performatives as p
from leveret.protocols.amqp10.connection import Connection
from leveret.runtime.future import Future
from leveret.storage.layout import BODIES
from tests.protocols.amqp10.raw import RawClient, message
from tests.support.manual import TINY_STORAGE, ManualNode, ManualSocket

pytestmark = pytest.mark.leveret_only

LIMITS = BrokerLimits(body_bytes_max=200_000, held_frame_bytes=1 << 20)


class ManualClient(RawClient):
    """A raw client whose broker does all that it can after each write, and never waits."""

    def __init__(self, node, *, is_slow=False):
        self.host, self.link = node.host, ManualSocket(node.broker, is_slow, Connection)
        self._start("amqp://guest:guest@localhost/")

    def write(self, data):
        self.link.connection.feed(data)
        self.host.settle()

    def read_bytes(self, count):
        self.host.settle()
        data = bytes(self.link.output[:count])
        del self.link.output[:count]
        return data

    def close(self):
        self.link.connection.lost()
        self.host.settle()


class Pause(Feature):
    """Holds up a queue's publishers, as a replica or an owner node that is behind does."""

    def __init__(self):
        self.over = Future()

    def admit(self, message, options, outcome):
        outcome.add_pause(self.over)
        return ADMIT


@pytest.fixture
def node():
    storage = replace(TINY_STORAGE, unsynced_bytes_max=1 << 30, checkpoint_bytes=1 << 30)
    with closing(ManualNode(storage, LIMITS)) as node:
        operator = Client(node.broker.vhosts["/"], node.broker.users.local_operator)
        for name in "ab":
            node.host.scheduler.spawn(declare_queue(operator, name, durable=True))
        node.queues = node.broker.vhosts["/"].queues
        yield node
        require_nothing_left(node.broker)


@pytest.fixture
def pause(node):
    FEATURES.append(Pause)
    yield local_queue(node.queues["a"]).add_feature(Pause())
    FEATURES.remove(Pause)


@pytest.fixture
def raw(node):
    with closing(ManualClient(node)) as client:
        yield client.open().begin()


def test_a_slow_queue_stops_its_link_and_no_other(node, raw, pause):
    slow, fast = raw.sender("/queues/a"), raw.sender("/queues/b")
    credit = raw.granted.link_credit
    for number in range(credit):
        raw.transfer(slow, message(b"%d" % number), settled=True)

    assert not raw.link.output  # No more credit.
    assert raw.publish(fast, message(b"m")) == p.Accepted()
    assert node.queues["a"].ready() == 1
    pause.over.resolve()
    flow = raw.expect_flow(slow)
    assert (flow.delivery_count, node.queues["a"].ready()) == (credit, credit)
    assert flow.link_credit > 0


def test_a_client_that_ignores_credit_is_not_read_and_then_loses_its_link(node, raw, pause):
    sender, sent = raw.sender("/queues/a"), 0
    while raw.link.reading:
        raw.transfer(sender, message(b"", padding="x" * 2000), settled=True)
        sent += 1
        assert sent * 2000 < 2 * LIMITS.held_frame_bytes

    pause.over.resolve()
    assert raw.expect_error(p.Detach) == errors.TRANSFER_LIMIT_EXCEEDED
    assert node.queues["a"].ready() == raw.granted.link_credit
    assert raw.link.reading


def test_an_alarm_closes_the_window_while_acks_flow(node, raw):
    sender = raw.sender("/queues/a")
    raw.publish(sender, message(b"before"))
    raw.receiver("/queues/a", credit=1)
    delivery = raw.receive()

    node.broker.flow_control.set_low_on_memory(True)
    assert raw.expect_flow().incoming_window == 0
    raw.transfer(sender, message(b"on its way"))
    raw.settle(delivery.id)
    assert (node.queues["a"].unacked, node.queues["a"].ready()) == (0, 0)
    assert raw.begin(channel=1).begun.incoming_window > 0  # It has no publisher.

    node.broker.flow_control.set_low_on_memory(False)
    assert raw.expect_flow().incoming_window > 0
    assert raw.expect(p.Disposition).state == p.Accepted()


def test_a_close_does_not_overtake_messages_that_are_held(node, raw, pause):
    sender = raw.sender("/queues/a")
    for _ in range(3):
        raw.transfer(sender, message(b"m"), settled=True)
    for last in (p.Detach(sender, True), p.End(), p.Close()):
        raw.send(last)
    assert not raw.link.output

    pause.over.resolve()
    assert [raw.expect(kind).error for kind in (p.Detach, p.End, p.Close)] == [None] * 3
    assert node.queues["a"].ready() == 3


def test_a_commit_fails_if_its_held_message_is_dropped(node, raw, pause):
    slow, other, state = raw.sender("/queues/a"), raw.sender("/queues/b"), raw.declare()
    raw.publish(other, message(b"half"), state=state)
    raw.transfer(slow, message(b"pauses the link"), settled=True)
    raw.transfer(slow, message(b"other half"), state=state)

    node.broker.vhosts["/"].delete_queue(node.queues["a"])
    assert raw.expect_error(p.Detach) == errors.RESOURCE_DELETED
    assert raw.discharge(state) == "amqp:transaction:rollback"
    assert node.queues["b"].ready() == 0


def test_a_commit_waits_for_a_message_that_its_session_and_then_its_link_holds(node, raw, pause):
    state, attaching = raw.declare(), Future()
    raw.begin(channel=1).send(p.Attach("slow", 0, p.SENDER, target=p.Target("a")), channel=1)
    raw.expect(p.Attach)
    raw.send(p.Transfer(0, 0, b"0", 0, True), message(b"pauses the link"), channel=1)
    raw.link.connection.sessions[1].holder.wait_for(attaching)
    raw.send(p.Transfer(0, 1, b"1", 0, True, state=state), message(b"m"), channel=1)
    raw.send_to_coordinator(p.Discharge(state.txn_id))

    attaching.resolve()
    raw.echo()  # No outcome yet.
    pause.over.resolve()
    assert raw.expect(p.Disposition).state == p.Accepted()
    assert node.queues["a"].ready() == 2


def test_a_drain_has_every_message_of_a_queue_that_is_paged_out(node, raw):
    sender, bodies = raw.sender("/queues/a"), [bytes([size]) * size for size in range(100)]
    for body in bodies:
        raw.publish(sender, message(body, durable=True))
    assert node.broker.store.memory.used < 100 * 320

    deliveries, flow = raw.drain(raw.receiver("/queues/a"), 0, 1000)
    assert [each.body for each in deliveries] == bodies
    assert (flow.delivery_count, flow.available) == (1000, 0)


def test_a_client_that_never_reads_is_sent_little(node, raw):
    sender = raw.sender("/queues/a")
    for _ in range(30):
        raw.publish(sender, message(bytes(150_000)))
    with closing(ManualClient(node, is_slow=True)) as stalled:
        stalled.open().begin().receiver("/queues/a", credit=1000)
        stalled.link.drain()
        node.host.settle()
        assert 0 < node.queues["a"].unacked < 10
        assert len(stalled.link.output) < 1 << 20
    assert node.queues["a"].ready() == 30


def test_a_message_above_max_message_size_ends_its_link(raw):
    sender = raw.sender("/queues/a")
    assert raw.attached.max_message_size == LIMITS.body_bytes_max
    raw.transfer(sender, message(bytes(LIMITS.body_bytes_max)))
    assert raw.expect_error(p.Detach) == errors.MESSAGE_SIZE_EXCEEDED


def test_many_small_sections_reach_a_file_in_large_chunks(node, raw):
    body = b"\x00\x53\x76\x45" * 2000
    assert raw.publish(raw.sender("/queues/a"), body) == p.Accepted()
    (size,) = node.disk.sizes(BODIES).values()
    assert size < len(body) + 100
    raw.receiver("/queues/a", credit=1)
    assert raw.receive().payload.endswith(body)


def test_delivery_ids_wrap(node, raw):
    sender = raw.sender("/queues/a")
    for _ in range(4):
        raw.publish(sender, message(b"m"))
    raw.link.connection.sessions[0].core.last_tag = (1 << 32) - 2
    raw.receiver("/queues/a", credit=4)
    ids = [raw.receive().id for _ in range(4)]
    assert ids == [0xFFFFFFFE, 0xFFFFFFFF, 0, 1]
    raw.settle(ids[1], last=ids[2])
    assert node.queues["a"].unacked == 2


def test_a_silent_client_is_closed_after_twice_the_idle_time_out(node, raw):
    node.host.advance(2 * raw.opened.idle_time_out)
    assert not raw.link.output
    node.host.advance(raw.opened.idle_time_out)
    assert raw.expect_error(p.Close) == errors.RESOURCE_LIMIT_EXCEEDED
    assert raw.link.closed
