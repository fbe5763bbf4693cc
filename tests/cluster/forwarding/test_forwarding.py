"""Messages between the nodes of a healthy cluster. `pytest --spread` covers the rest."""

import os

import pytest
from pika import spec
from pika.exceptions import NackError

from leveret.protocols.amqp10.performatives import Rejected
from tests.broker.queue.features.helpers import (
    GROUPS,
    UNIQUE,
    after,
    keyed,
    now_ms,
    publish_in_groups,
)
from tests.cluster.clients import (
    DELAYED,
    api_of,
    consume_all,
    dead_letters_to,
    durable,
    fresh,
    refused,
)
from tests.cluster.harness import Cluster
from tests.support.bare_messages import LARGE, SMALL, receive_bare, send
from tests.support.messaging import (
    HOUR_MS,
    Inbox,
    depth,
    drain,
    get,
    is_routed,
    numbered,
    publish,
    queue_exists,
    reject_next,
    round_trip,
    take,
    wait_for_depth,
    wait_on,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

MIB = 1 << 20
PARKED = "leveret.parked"
REPLY_TO = "amq.rabbitmq.reply-to"
FULL = {"x-max-length": 0, "x-overflow": "reject-publish"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("forwarding")) as cluster:
        yield cluster


@pytest.fixture
def channels(cluster, on):
    return [on(node) for node in cluster.nodes]


@pytest.fixture
def transaction(cluster, on):
    """A channel in transaction mode, on the third node."""
    channel = on(cluster.nodes[2], confirms=False)
    channel.tx_select()
    return channel


def body_files(cluster):
    return [
        path
        for node in cluster.nodes[:3]
        for path in node.data_dir.glob("bodies/**/*")
        if path.is_file()
    ]


def test_an_exclusive_queue_is_reached_from_everywhere_and_used_by_its_owner(channels):
    owner, publisher, stranger = channels
    connection, queue = stranger.connection, fresh()
    owner.queue_declare(queue, exclusive=True)
    publish(publisher, queue, b"for the owner")

    for use in ("basic_get", "queue_purge", "queue_delete", "queue_declare"):
        with refused(405):
            getattr(connection.channel(), use)(queue)
    assert drain(owner, queue) == [b"for the owner"]
    owner.connection.close()
    assert not is_routed(publisher, queue)
    connection.channel().queue_declare(queue, exclusive=True)


def test_a_direct_reply_finds_its_way_back(channels):
    owner, caller, responder = channels
    queue, replies = durable(owner), Inbox(caller, REPLY_TO, auto_ack=True)
    publish(caller, queue, b"question", reply_to=REPLY_TO)
    address = get(responder, queue, auto_ack=True).properties.reply_to
    publish(responder, address, b"answer")

    assert replies.wait_for_bodies(1) == [b"answer"]
    caller.connection.close()
    assert not queue_exists(responder.connection, address)


def test_delays_hold_from_any_node(channels):
    owner, publisher, consumer = channels
    queue, exchange = durable(owner), fresh()
    consumer.exchange_declare(exchange, **DELAYED)
    consumer.queue_bind(queue, exchange)
    inbox, began_ms = Inbox(consumer, queue), now_ms()
    publish(publisher, queue, b"not yet", headers=after(HOUR_MS))
    publish(publisher, "", b"not yet", exchange=exchange, headers={"x-delay": HOUR_MS})
    publish(publisher, queue, b"by the queue", headers=after(200))
    publish(publisher, "", b"by the exchange", exchange=exchange, headers={"x-delay": 200})

    inbox.wait_for(1)
    assert now_ms() - began_ms >= 199
    assert sorted(inbox.wait_for_bodies(2)) == [b"by the exchange", b"by the queue"]


def test_a_group_has_one_message_out_in_the_whole_cluster(channels):
    owner, first, second = channels
    queue = durable(owner, GROUPS)
    publish_in_groups(second, queue, b"a1", b"a2", b"b1")
    held, inbox = get(first, queue), Inbox(second, queue)

    assert (held.body, inbox.wait_for_bodies(1)) == (b"a1", [b"b1"])
    first.basic_ack(held.tag)
    assert inbox.wait_for_bodies(2) == [b"b1", b"a2"]


def test_a_move_to_another_node_takes_whole_groups(cluster, channels):
    queue, other = durable(channels[0], GROUPS), durable(channels[1])
    publish_in_groups(channels[2], queue, b"a1", b"a2", b"a3")
    api_of(cluster.nodes[2]).post(f"queues/%2F/{queue}/move", destination=other)
    assert drain(channels[2], other) == [b"a1", b"a2", b"a3"]


def test_a_duplicate_is_known_whichever_node_it_comes_through(channels):
    queue = durable(channels[0], UNIQUE)
    for number, channel in enumerate(reversed(channels)):
        publish(channel, queue, b"%d" % number, headers=keyed("once"))
    assert drain(channels[1], queue) == [b"0"]


def test_a_large_body_crosses_whole_and_leaves_no_file(cluster, channels, transaction):
    first, second, third = channels
    graveyard, exchange = durable(second), fresh()
    queues = [durable(first, dead_letters_to(graveyard)), durable(first), durable(second)]
    third.exchange_declare(exchange, "fanout")
    for queue in queues:
        third.queue_bind(queue, exchange)
    body = os.urandom(3 * MIB + 1)
    publish(third, "", body, exchange=exchange, delivery_mode=2)
    publish(transaction, "", body, exchange=exchange)
    transaction.tx_commit()
    assert body_files(cluster)

    reject_next(third, queues[0])
    assert get(first, graveyard, auto_ack=True).body == body
    assert drain(second, queues[0]) == [body]
    assert consume_all(third, queues[1]) == [body, body]
    Inbox(first, queues[2]).wait_for(1)
    first.connection.close()
    assert drain(third, queues[2]) == [body, body]
    wait_until(lambda: not body_files(cluster))


@pytest.mark.parametrize("consumers", [1, 300])
def test_a_consumer_that_does_not_read_leaves_the_backlog_at_owner(
    cluster, on, channels, consumers
):
    owner, client_node, _ = channels
    queue, other, body, count = durable(owner), durable(owner), bytes(MIB // 4), 300
    deaf = on.wire(cluster.nodes[1])
    for _ in range(consumers):
        deaf.call(1, spec.Basic.Consume(queue=queue, no_ack=True))
    publisher = on.wire(cluster.nodes[2])
    for _ in range(count):
        publisher.publish_in_frames(queue, body)
    publisher.call(1, spec.Queue.Declare(queue=queue, passive=True))

    publish(client_node, other, b"gets by")
    assert drain(client_node, other) == [b"gets by"]
    wait_until(lambda: depth(owner, queue) > count // 2)
    for _ in range(count):
        deaf.expect(spec.Basic.Deliver)
        assert sum(map(len, deaf.read_content()[1])) == len(body)


def test_what_a_consumer_was_not_given_is_not_lost_with_it(channels):
    owner, publisher, consumer = channels
    queue = durable(owner)
    publish(publisher, queue, *numbered(20))
    consumer.basic_qos(prefetch_count=5)
    consumer.basic_ack(Inbox(consumer, queue).wait_for(5)[0].tag)
    consumer.connection.close()
    assert drain(publisher, queue) == numbered(20)[1:]


def test_one_full_queue_on_another_node_makes_a_nack(channels):
    owner, other, publisher = channels
    queues, exchange = [durable(owner, FULL), durable(other)], fresh()
    publisher.exchange_declare(exchange, "fanout")
    for queue in queues:
        publisher.queue_bind(queue, exchange)
    with pytest.raises(NackError):
        publish(publisher, "", b"half", exchange=exchange)
    assert [drain(publisher, queue) for queue in queues] == [[], [b"half"]]


def test_a_transaction_on_one_other_node_is_atomic(channels, transaction):
    owner = channels[0]
    source, target, full = durable(owner), durable(owner), durable(owner, FULL)
    publish(owner, source, b"moved")
    transaction.basic_ack(get(transaction, source).tag)
    publish(transaction, target, b"moved")
    publish(transaction, full, b"refused")
    with refused(406, "partial tx completion"):
        transaction.tx_commit()

    wait_for_depth(owner, source, 1)
    assert drain(owner, target) == []


@pytest.mark.parametrize("owners", [(0, 0), (0, 1), (0, 2), (2, 0)])
def test_a_transaction_takes_effect_at_its_commit(channels, transaction, owners):
    graveyard = durable(channels[1])
    source = durable(channels[owners[0]], dead_letters_to(graveyard))
    target, watcher = durable(channels[owners[1]]), channels[1]
    publish(watcher, source, b"acked", b"rejected", b"kept")
    acked, rejected, _ = take(transaction, source, 3)
    for end in (transaction.tx_rollback, transaction.tx_commit):
        transaction.basic_ack(acked.tag)
        transaction.basic_reject(rejected.tag, requeue=False)
        publish(transaction, target, b"made", delivery_mode=2)
        round_trip(transaction)
        assert depth(watcher, target) == 0
        end()

    assert drain(watcher, target) == [b"made"]
    assert get(watcher, graveyard).body == b"rejected"
    transaction.close()
    assert drain(watcher, source) == [b"kept"]


def test_a_transaction_that_a_node_refuses_settles_nothing(channels, transaction):
    source, full = durable(channels[0]), durable(channels[1], FULL)
    publish(channels[0], source, b"kept")
    transaction.basic_ack(get(transaction, source).tag)
    publish(transaction, full, b"refused")
    with refused(406, "partial tx completion"):
        transaction.tx_commit()
    assert get(channels[1], source).body == b"kept"


def test_dead_letters_cross_nodes_in_order_and_are_parked_if_they_cannot(channels):
    first, second, third = channels
    third.queue_declare(PARKED, durable=True)
    graveyard, full = durable(second), durable(second, FULL)
    expiring = durable(first, dead_letters_to(graveyard) | {"x-message-ttl": 0})
    publish(third, expiring, *numbered(50))
    assert Inbox(third, graveyard).wait_for_bodies(50) == numbered(50)

    for target, reason in ((full, "target_full"), ("missing", "no_route")):
        publish(third, durable(first, dead_letters_to(target) | {"x-message-ttl": 0}), b"lost")
        assert get(second, PARKED, auto_ack=True).headers["x-parked-reason"] == reason


def test_local_random_stays_on_its_node_and_modulus_hash_agrees_on_all(channels):
    first, second, third = channels
    local, hashed, queues = fresh(), fresh(), [durable(first), durable(second)]
    for exchange, kind in ((local, "x-local-random"), (hashed, "x-modulus-hash")):
        first.exchange_declare(exchange, kind)
        for queue in queues:
            first.queue_bind(queue, exchange, "")

    publish(first, "", *[b"first"] * 20, exchange=local)
    publish(second, "", *[b"second"] * 20, exchange=local)
    assert not is_routed(third, "", local)
    assert [drain(third, queue) for queue in queues] == [[b"first"] * 20, [b"second"] * 20]

    for channel in channels:
        publish(channel, "one key", b"", exchange=hashed)
    assert sorted(depth(third, queue) for queue in queues) == [0, 3]


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_an_amqp_1_0_message_is_forwarded_byte_for_byte(cluster, channels, queue_type):
    dead = durable(channels[1])
    queue = durable(channels[0], {"x-queue-type": queue_type} | dead_letters_to(dead))
    sent, (_, second, third) = [*SMALL, LARGE], [node.url for node in cluster.nodes[:3]]
    send(second, queue, sent)
    assert receive_bare(third, queue, len(sent), Rejected()) == sent
    assert receive_bare(third, dead, len(sent)) == sent


def test_an_alarm_on_one_node_blocks_publishers_on_all(cluster, on, channels):
    owner, publisher = channels[0], on(cluster.nodes[1], confirms=False)
    queue, notices = durable(owner), []
    publish(owner, queue, b"earlier")
    publisher.connection.add_on_connection_blocked_callback(lambda _, frame: notices.append(frame))
    alarmed = cluster.add(memory_alarm_bytes=1).start()

    def publish_until_blocked():
        publish(publisher, "nowhere", b"")
        return notices

    wait_on(publisher, publish_until_blocked)
    publish(publisher, queue, b"blocked")
    assert notices[0].method.reason == "low on memory on node 'n4'"
    assert drain(channels[2], queue) == [b"earlier"]
    alarmed.stop()
    assert get(channels[2], queue).body == b"blocked"
