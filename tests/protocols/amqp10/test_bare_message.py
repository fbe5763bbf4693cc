"""The bare message stays byte for byte, wherever the broker takes it, and all features read it."""

import time
from contextlib import closing

import pika
import pytest

from leveret.message.amqp10 import codes
from leveret.message.amqp10.types import Described, Symbol, Timestamp
from leveret.message.amqp10.values import composite, encode
from leveret.protocols.amqp10 import performatives as p
from tests.management.client import Api
from tests.protocols.amqp10.raw import RawClient, message, queue_address
from tests.support.bare_messages import DURABLE, LARGE, SMALL, bare_of, receive, receive_bare, send
from tests.support.messaging import depth
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

ALL = [*SMALL, LARGE]
HOUR_MS = 3_600_000


@pytest.fixture
def url(next_url):
    return next_url()


def due(ms):
    due_at = {Symbol("x-opt-delivery-time"): Timestamp(1000 * time.time() + ms)}
    return DURABLE + encode(Described(codes.MESSAGE_ANNOTATIONS, due_at))


def with_properties(**fields):
    listed = [fields.get("id"), *[None] * 9, fields.get("group")]
    return encode(composite(codes.PROPERTIES, *listed)) + message(fields.get("body", b""))


def test_it_survives_a_delay_dead_lettering_a_restart_a_move_and_a_replay(tmp_path):
    with BrokerProcess(tmp_path) as broker:
        api = Api.of(broker)
        dead_letters = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
        api.put("queues/%2F/work", durable=True, arguments=dead_letters | {"x-history": "1h"})
        api.put("queues/%2F/dead", durable=True, arguments={"x-queue-type": "quorum"})
        send(broker.url, "work", ALL, due(20))
        assert receive_bare(broker.url, "work", len(ALL), p.Rejected()) == ALL
        wait_until(lambda: api.get("queues/%2F/dead")["messages"] == len(ALL))
        broker.stop()
        broker.start()
        assert receive_bare(broker.url, "dead", len(ALL), p.Released()) == ALL
        Api.of(broker).post("queues/%2F/dead/move")
        moved = receive(broker.url, "work", len(ALL))
        Api.of(broker).post(
            "queues/%2F/work/replay", where={"state": "rejected"}, destination="dead"
        )
        assert receive_bare(broker.url, "dead", len(ALL)) == ALL
    assert [bare_of(each.payload) for each in moved] == ALL
    assert moved[0].annotations["x-opt-deaths"].items[0]["reason"] == "rejected"


def test_it_survives_a_stream(url, new_queue):
    stream = new_queue({"x-queue-type": "stream"}, durable=True)
    sent = [*ALL, encode(Described("amqp:data:binary", bytes(1_100_000)))]
    send(url, stream, sent)
    first = {"rabbitmq:stream-offset-spec": Described("rabbitmq:stream-offset-spec", "first")}
    with closing(RawClient(url)) as client:
        source = p.Source(queue_address(stream), filter=first)
        client.flow(client.open().begin().attach(p.RECEIVER, source, p.Target()), 0, len(sent))
        assert [bare_of(client.receive().payload) for _ in sent] == sent


def test_a_delivery_time_and_an_application_property_delay_it(url, channel, new_queue):
    queue = new_queue()
    send(url, queue, [message(b"later")], due(HOUR_MS))
    send(url, queue, [message(b"later", **{"x-deliver-after": HOUR_MS}), message(b"now")])
    assert (depth(channel, queue), channel.basic_get(queue)[2]) == (1, b"now")


def test_a_group_id_orders_its_messages(url, channel, new_queue):
    queue = new_queue({"x-message-groups": True})
    send(url, queue, [with_properties(group=g, body=g.encode()) for g in "aab"])
    assert [channel.basic_get(queue)[2] for _ in range(3)] == [b"a", b"b", None]


def test_an_id_of_any_type_tells_a_duplicate(url, channel, new_queue):
    queue = new_queue({"x-message-deduplication": True, "x-deduplication-property": "message_id"})
    send(url, queue, [with_properties(id=each) for each in 2 * ["a", b"\xff", "long" * 100]])
    assert depth(channel, queue) == 3


def test_0_9_1_gets_plain_bytes_and_answers_with_a_data_section(url, channel, new_queue):
    queue = new_queue()
    send(url, queue, SMALL[:1])
    _, properties, body = channel.basic_get(queue, auto_ack=True)
    assert (body, properties.message_id) == (b"text", "7")
    assert properties.headers == {"n": 1, "s": "s", "x-subject": "subject"}
    channel.basic_publish("", queue, body, pika.BasicProperties(headers=properties.headers))
    (answer,) = receive(url, queue, 1)
    assert (answer.body, answer.section(codes.PROPERTIES)[3]) == (b"text", "subject")
