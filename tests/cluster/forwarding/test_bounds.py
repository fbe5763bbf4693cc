"""What a node holds for a link, for clients that do not read, and for a leader."""

from functools import partial

import pytest
from msgspec.structs import replace

from leveret.broker.definitions.restore import restore_queue
from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.limits import BrokerLimits
from leveret.broker.queue.local.factory import make_local_queue
from leveret.broker.queue.publishing import PublishOptions, PublishOutcome
from leveret.broker.records import PermissionRecord, QueueRecord
from leveret.broker.session.client import Client
from leveret.broker.session.null_sink import NullSink
from leveret.broker.session.session import Session
from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.cluster.forwarding.server.staged_transaction import StagedTransaction
from leveret.message.message import Message, make_address
from leveret.message.table import encode_table
from tests.cluster.pair import link, two_nodes

pytestmark = pytest.mark.leveret_only

KIB, MIB = 1 << 10, 1 << 20


class Remote:
    """A queue at its owner, and consumers on another node."""

    def __init__(self):
        owner, self.client_node = two_nodes(prepare=Forwarding)
        self.queue = restore_queue(owner.vhost, QueueRecord(1, "/", "q", False, b""), durable=False)
        restore_queue(
            self.client_node.vhost, QueueRecord(1, "/", "q", False, b"", "owner"), durable=False
        )
        self.forwarding = self.client_node.broker.registry.placement
        ends = (
            partial(owner.broker.registry.placement.connect, "client_node"),
            partial(self.forwarding.connect, "owner"),
        )
        self.deliveries, _ = link(owner.host, *ends)
        self.received = []

    def connect(self, consumers):
        client = self.client_node.connect()
        channel = client.open_channel()
        channel.on_delivery = lambda delivery: self.received.append(delivery.body[0])
        for _ in range(consumers):
            channel.consume("q", auto_ack=True)
        self.client_node.run_until(channel.is_answered, "the consumers")
        self.client_node.host.run_for(10)
        return client

    def fill(self, count, size):
        for number in range(count):
            message = Message(make_address("", "q"), bytes(2), bytes([number]) * size)
            self.queue.publish(message, PublishOptions(), PublishOutcome())
        self.client_node.host.run_for(2000)

    def assert_all_arrive(self, count):
        self.client_node.run_until(lambda: len(self.received) >= count, "every message")
        assert sorted(self.received) == list(range(count))


def test_a_link_that_is_not_read_leaves_the_backlog_at_owner():
    remote = Remote()
    remote.connect(consumers=80)  # The credit of each is good for one message of any size.
    remote.deliveries.is_stopped = True

    remote.fill(80, MIB)

    assert remote.queue.ready() == 16
    remote.deliveries.resume()
    remote.assert_all_arrive(80)


def test_the_inboxes_of_all_clients_that_do_not_read_share_one_limit():
    remote = Remote()
    inboxes = remote.forwarding.limits.inboxes
    inboxes.limit = 256 * KIB
    clients = [remote.connect(consumers=10) for _ in range(4)]
    for client in clients:
        client.connection.client.set_writable(False)

    remote.fill(200, 16 * KIB)

    assert 0 < inboxes.used <= inboxes.limit + len(clients) * 17 * KIB
    assert remote.queue.ready() >= 180
    for client in clients:
        client.connection.client.set_writable(True)
    remote.assert_all_arrive(200)
    assert inboxes.used == 0


def test_what_many_queues_have_held_is_sent_to_their_leader_a_little_at_a_time():
    owner, client_node = two_nodes(prepare=Forwarding)
    forwarding, outcome, queues = client_node.broker.registry.placement, PublishOutcome(), []
    messages = [Message(make_address("", ""), bytes(2), bytes(size)) for size in (1, MIB)]
    for number in range(1, 21):
        record = QueueRecord(number, "/", str(number), False, b"")
        queues.append(restore_queue(owner.vhost, record, durable=False))
        forwarding.forward_to_leader(
            restore_queue(client_node.vhost, record, durable=False), "owner", 0
        )
    for message in messages:
        for queue in client_node.vhost.queues.values():
            queue.publish(message, PublishOptions(), outcome)

    ends = (
        partial(forwarding.connect, "owner"),
        partial(owner.broker.registry.placement.connect, "client_node"),
    )
    publishes, _ = link(owner.host, *ends)

    owner.host.run_until(lambda: all(queue.ready() == 2 for queue in queues), "the messages")
    assert publishes.largest_write < 10 * MIB


def test_a_healthy_queue_does_not_lift_the_pause_that_another_has_set():
    owner, client_node = two_nodes(prepare=Forwarding)
    for number, node in enumerate(("lagging", "healthy"), 1):
        record = QueueRecord(number, "/", node, False, b"")
        restore_queue(owner.vhost, record, durable=False)
        restore_queue(client_node.vhost, replace(record, owner_node=node), durable=False)
    pipes = {
        node: link(
            owner.host,
            partial(client_node.broker.registry.placement.connect, node),
            partial(owner.broker.registry.placement.connect, f"to {node}"),
        )[0]
        for node in ("lagging", "healthy")
    }
    pipes["lagging"].is_stopped = True
    outcome = PublishOutcome()
    for _ in range(5):
        message = Message(make_address("", ""), bytes(2), bytes(MIB))
        for queue in client_node.vhost.queues.values():
            queue.publish(message, PublishOptions(), outcome)

    owner.host.run_for(1000)

    assert owner.vhost.queues["healthy"].ready() == 5
    assert not outcome.pause.done
    pipes["lagging"].resume()
    owner.host.run_until(lambda: outcome.pause.done, "the pause to end")


def test_a_move_that_was_held_for_a_leader_pushes_no_message_out():
    node, _ = two_nodes(prepare=Forwarding)
    record = QueueRecord(1, "/", "q", False, encode_table({"x-max-length": 1}))
    queue, forwarding = (
        restore_queue(node.vhost, record, durable=False),
        node.broker.registry.placement,
    )
    backlog = queue.backlog
    backlog.index = 1  # As a replica that has stored something.
    queue.publish(
        Message(make_address("", "q"), bytes(2), b"resident"), PublishOptions(), PublishOutcome()
    )
    forwarding.forward_to_leader(queue, "", 0)
    options, outcome = PublishOptions(is_move=True, refuse_if_full=True), PublishOutcome()
    options.sender_keeps_copy = options.wants_commit = True
    queue.try_publish(Message(make_address("", "q"), bytes(2), b"moved"), options, outcome)

    forwarding.lead(queue, make_local_queue(queue, backlog), 1)

    assert "full" in str(outcome.commit.error)
    assert queue.backend.main_subqueue.peek().message.body == b"resident"


def test_a_queue_that_is_down_does_not_refuse_a_move_as_if_it_were_full():
    remote = Remote()
    remote.queue.mark_down("its disk is lost")
    options = PublishOptions(is_move=True, sender_keeps_copy=True, wants_commit=True)
    outcome, message = PublishOutcome(), Message(make_address("", "q"), bytes(2), b"moved")

    remote.client_node.vhost.queues["q"].try_publish(message, options, outcome)

    remote.client_node.run_until(lambda: outcome.commit.done, "the refusal")
    assert outcome.commit.error.code == ReplyCode.RESOURCE_LOCKED


def test_a_permission_that_is_withdrawn_while_the_owner_is_asked_refuses_the_consume():
    remote = Remote()
    node = remote.client_node
    session = Session(Client(node.vhost, node.broker.users.by_name["guest"]), NullSink(), 0)
    request = node.broker.scheduler.spawn(session.subscribe("q"))

    node.broker.put_definition(PermissionRecord(0, "guest", "/", ".*", ".*", "^$"))

    node.run_until(lambda: request.done, "the refusal")
    assert request.error.code == ReplyCode.ACCESS_REFUSED
    node.run_until(lambda: not remote.queue.consumers.all, "the consumer to end")


def test_a_consume_that_is_abandoned_leaves_no_consumer_at_the_owner():
    remote = Remote()
    node = remote.client_node
    session = Session(Client(node.vhost, node.broker.users.local_operator), NullSink(), 0)
    remote.deliveries.is_stopped = True
    request = node.broker.scheduler.spawn(session.subscribe("q"))
    node.run_until(lambda: remote.queue.consumers.all, "the consumer")

    request.cancel()

    node.run_until(lambda: not remote.queue.consumers.all, "the consumer to end")
    assert not session.remote_consumers


def test_each_copy_of_a_staged_fan_out_counts_toward_the_limit():
    limits = BrokerLimits(transaction_operations_max=3)
    node, _ = two_nodes(prepare=Forwarding, broker_limits=limits)
    staging = StagedTransaction(
        node.broker.registry.placement.served,
        lambda _: Client(node.vhost, node.broker.users.local_operator),
    )
    message = Message(make_address("", ""), bytes(2), b"")
    for number in range(1, 5):
        restore_queue(node.vhost, QueueRecord(number, "/", str(number), False, b""), durable=False)
        staging.publish(number, message, is_replicated=False)

    with pytest.raises(RefusalError, match="may hold 3 operations"):
        node.broker.scheduler.spawn(staging.commit()).result()
