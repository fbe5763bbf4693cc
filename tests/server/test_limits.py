"""Each stated limit is refused in plain words, and harms no other client."""

import resource
import struct

import psutil
import pytest
from pika import spec

from tests.management.health.outputs import expect, failing_checks
from tests.support.messaging import (
    Inbox,
    closes_channel,
    depth,
    get,
    numbered,
    publish,
    round_trip,
    take,
)
from tests.support.running import KIB, MIB, bodies_in, fill, padded, store
from tests.support.waiting import wait_until
from tests.support.wire import (
    METHOD,
    HungUpError,
    header_frame,
    headers_property,
    method_frame,
    publish_frames,
    sized,
    table,
)

pytestmark = pytest.mark.leveret_only


def try_to_connect(broker):
    try:
        return broker.socket().handshake()
    except (HungUpError, ConnectionError):
        return None


def test_connections_are_refused_before_descriptors_run_out(faults, start):
    faults.set("files_max", 100)
    broker = start(message_memory_bytes=MIB)
    channel = broker.channel()
    channel.queue_declare("q", durable=True)

    admitted = [wire for _ in range(120) if (wire := try_to_connect(broker))]

    assert 10 < len(admitted) < 100
    assert "Refused a connection: the limit on open files allows" in broker.log()
    expect(broker, "connection_limit")
    assert failing_checks(broker) == {"below-node-connection-limit", "ready-to-serve-clients"}
    bodies = [*padded(30, 100 * KIB), *padded(1, 2 * MIB)]
    store(channel, "q", *bodies)
    assert [message.body for message in take(channel, "q", len(bodies))] == bodies
    admitted.pop().close()
    wait_until(lambda: try_to_connect(broker))
    assert bodies_in(broker.restart("stop"), "q") == bodies


def test_storage_waits_while_no_descriptor_is_left(start):
    broker = start(message_memory_bytes=MIB)
    bodies = padded(40, 100 * KIB)
    fill(broker, "q", bodies)
    channel = broker.channel()
    limits = resource.prlimit(broker.pid, resource.RLIMIT_NOFILE)
    held = psutil.Process(broker.pid).num_fds()

    resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, (held // 2, limits[1]))
    inbox = Inbox(channel, "q")
    channel.queue_declare("declared-meanwhile")
    resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, limits)

    assert inbox.wait_for_bodies(len(bodies)) == bodies
    assert bodies_in(broker.restart("stop"), "q") == bodies


@pytest.mark.parametrize(
    ("channels", "body_size", "properties"),
    [
        (9, 128 * MIB, b"\0\0"),
        (42, 1, headers_property(table({b"big": b"S" + sized(bytes(100 * KIB))}))),
    ],
    ids=["bodies", "properties"],
)
def test_half_sent_messages_are_bounded(broker, channels, body_size, properties):
    wire = broker.socket().handshake()
    numbers = range(1, channels + 1)
    for number in numbers:
        wire.open_channel(number)
    for number in numbers:
        publish_method = method_frame(number, spec.Basic.Publish(routing_key="q"))
        wire.send(publish_method, header_frame(number, body_size, properties))

    assert wire.read_close()[:2] == (
        506,
        "RESOURCE_ERROR - half-sent messages on one connection may have 1073741824 bytes of"
        " bodies and 4194304 bytes of properties; finish some first",
    )
    round_trip(broker.channel())


def test_a_body_is_refused_by_its_announced_size(start):
    wire = start(body_bytes_max=1000).wire()
    wire.send(method_frame(1, spec.Basic.Publish(routing_key="q")), header_frame(1, 1001))

    assert wire.read_close(spec.Channel)[:2] == (
        406,
        "PRECONDITION_FAILED - message size 1001 is larger than configured max size 1000",
    )


def test_a_handshake_frame_is_refused_by_its_announced_size(broker):
    wire = broker.socket()
    wire.greet()
    wire.send(struct.pack(">BHI", METHOD, 0, 20_000))

    close = wire.read_close()
    assert close.code == 501
    assert "{frame_too_large,20000,16376}" in close.text


def test_unacked_messages_are_bounded(start):
    broker = start(unacked_max=150)
    fill(broker, "q", numbered(400))
    greedy = broker.channel()
    inbox = Inbox(greedy, "q")
    inbox.wait_for(150)
    assert depth(greedy, "q") == 250

    modest = broker.channel()
    take(modest, "q", 100)  # Its share, which no other client can use up.
    detail = (
        "the broker's limit of 150 unacknowledged messages is reached;"
        " acknowledge some before getting more"
    )
    with closes_channel(modest, 406, detail):
        get(modest, "q")

    greedy.basic_ack(inbox.messages[-1].tag, multiple=True)
    inbox.wait_for(300)


def test_open_transactions_are_bounded_in_bytes(start):
    broker = start(transaction_bytes_max=MIB)
    channel = broker.connect().channel()
    channel.queue_declare("q")
    channel.tx_select()
    for _ in range(2):
        publish(channel, "q", *padded(9, 100 * KIB))
        channel.tx_commit()

    detail = "open transactions may hold 1048576 bytes in all; commit more often"
    with closes_channel(channel, 406, detail):
        publish(channel, "q", *padded(11, 100 * KIB))
    assert depth(broker.channel(), "q") == 18


def test_a_transaction_is_bounded_in_operations(broker):
    channel = broker.channel()
    for number in range(100):
        channel.queue_declare(f"q{number}")
        channel.queue_bind(f"q{number}", "amq.fanout")
    wire = broker.wire()
    wire.call(1, spec.Tx.Select())
    wire.send(publish_frames("", b"", exchange="amq.fanout") * 1001)

    assert wire.read_close(spec.Channel)[:2] == (
        406,
        "PRECONDITION_FAILED - a transaction may hold 100000 operations; commit more often",
    )
    assert depth(channel, "q0") == 0
