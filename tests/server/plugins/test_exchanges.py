"""A plugin's exchange type sees decoded messages, and its faults fail only one operation."""

import asyncio
from contextlib import closing

import pika
import pytest
from pika import spec
from pika.exceptions import ChannelClosedByBroker

from leveret import Broker
from leveret.embedding import BrokerControl
from leveret.plugin import ExchangeType, precondition_failed
from tests.management.client import Api
from tests.support.wire import BODY, Wire, frame, header_frame, method_frame

pytestmark = pytest.mark.leveret_only

FAILED = "406.*the plugin 'trial' failed to"


class UnprintableError(Exception):
    __str__ = None


ODD_FAULTS = {
    b"cancelled": asyncio.CancelledError,
    b"unprintable": UnprintableError,
    b"refusal without text": lambda: precondition_failed(ValueError()),
}


class Fragile(ExchangeType):
    """Routes by the header `to`, and fails wherever it meets the word "fail"."""

    def __init__(self, arguments):
        super().__init__(arguments)
        assert "fail" not in arguments

    def bind(self, binding):
        super().bind(binding)
        assert binding.key != "fail"

    def unbind(self, binding):
        assert binding.key != "fail later"
        super().unbind(binding)

    def route(self, message):
        yield from (binding for binding in self.bindings if binding.arguments == message.headers)
        assert message.body != b"fail"
        if message.body in ODD_FAULTS:
            raise ODD_FAULTS[message.body]()
        if message.body == b"nonsense":
            yield "a queue's name"


def setup_fragile(registry):
    registry.add_exchange_type("x-fragile", Fragile)


@pytest.fixture
def broker(start):
    return start(setup_fragile)


@pytest.fixture
def channel(broker, open_channel):
    channel = open_channel(broker)
    channel.exchange_declare("fragile", "x-fragile")
    channel.queue_declare("q")
    return channel


def bodies(broker, queue):
    return [message.body for message in BrokerControl(broker).messages(queue)]


def test_the_type_sees_decoded_headers_and_arguments_for_every_message(broker, channel):
    channel.queue_bind("q", "fragile", "", {"to": ["ada", 1]})
    for body, to in ((b"hers", ["ada", 1]), (b"his", "bob"), (b"hers too", ["ada", 1])):
        channel.basic_publish("fragile", "k", body, pika.BasicProperties(headers={"to": to}))
    assert bodies(broker, "q") == [b"hers", b"hers too"]


def test_a_fault_fails_the_declaration(broker, channel, caplog):
    with pytest.raises(ChannelClosedByBroker, match=f"{FAILED} make an exchange"):
        channel.exchange_declare("other", "x-fragile", arguments={"fail": 1})
    assert "other" not in Api(broker.http_url).names("exchanges")
    assert 'assert "fail" not in arguments' in caplog.text


def test_a_binding_that_failed_routes_nothing(broker, channel):
    with pytest.raises(ChannelClosedByBroker, match=f"{FAILED} add a binding"):
        channel.connection.channel().queue_bind("q", "fragile", "fail")
    channel.basic_publish("fragile", "", b"m")
    assert bodies(broker, "q") == []


def test_an_unbinding_holds_despite_a_fault(broker, channel):
    channel.queue_bind("q", "fragile", "fail later")
    channel.queue_unbind("q", "fragile", "fail later")
    channel.basic_publish("fragile", "", b"m")
    assert bodies(broker, "q") == []
    assert Api(broker.http_url).get("plugins")[0]["faults"] == 1


@pytest.mark.parametrize("body", [b"fail", b"nonsense", *ODD_FAULTS])
def test_a_fault_fails_that_publish_whole_and_not_the_next(broker, channel, body):
    channel.queue_bind("q", "amq.fanout")
    channel.exchange_bind("fragile", "amq.fanout")
    channel.queue_declare("other")
    other = channel.connection.channel()
    with pytest.raises(ChannelClosedByBroker, match=f"{FAILED} route a message"):
        channel.basic_publish("amq.fanout", "", body)
    other.basic_publish("", "other", b"next")
    assert (bodies(broker, "q"), bodies(broker, "other")) == ([], [b"next"])


def test_a_fault_fails_the_transaction(broker, channel):
    channel.queue_bind("q", "fragile")
    transaction = channel.connection.channel()
    transaction.tx_select()
    transaction.basic_publish("fragile", "", b"fine")
    transaction.basic_publish("fragile", "", b"fail")
    with pytest.raises(ChannelClosedByBroker, match=FAILED):
        transaction.tx_commit()
    assert bodies(broker, "q") == []


def test_a_dead_letter_that_the_type_fails_to_route_is_parked(broker, channel):
    channel.queue_bind("q", "fragile")
    channel.queue_declare("source", arguments={"x-dead-letter-exchange": "fragile"})
    channel.basic_publish("", "source", b"fail", pika.BasicProperties(expiration="60000"))
    BrokerControl(broker).advance_clock(60)
    assert bodies(broker, "leveret.parked") == [b"fail"]


def test_a_stored_exchange_waits_for_its_plugin_to_come_back(install, open_channel, tmp_path):
    install("trial", setup_fragile)
    with Broker(data_dir=tmp_path / "data", plugins=["trial"]) as broker:
        channel = open_channel(broker)
        channel.exchange_declare("fragile", "x-fragile", durable=True)
        channel.queue_declare("q", durable=True)
        channel.queue_bind("q", "fragile")
    with Broker(data_dir=tmp_path / "data") as broker:
        channel = open_channel(broker)
        with pytest.raises(ChannelClosedByBroker, match="unknown exchange type 'x-fragile'"):
            channel.basic_publish("fragile", "", b"refused")
    with Broker(data_dir=tmp_path / "data", plugins=["trial"]) as broker:
        open_channel(broker).basic_publish("fragile", "", b"routed")
        assert bodies(broker, "q") == [b"routed"]


def test_the_type_sees_a_small_body_even_while_the_memory_for_bodies_is_full(start, open_channel):
    seen = []

    class Recording(ExchangeType):
        def route(self, message):
            seen.append(message.body)
            return []

    broker = start(lambda registry: registry.add_exchange_type("x-recording", Recording))
    channel = open_channel(broker)
    channel.exchange_declare("recording", "x-recording")
    with closing(Wire(broker.url)) as wire:
        wire.handshake()
        for number in range(1, 17):
            wire.open_channel(number)
            wire.send(method_frame(number, spec.Basic.Publish()), header_frame(number, 1 << 20))
            wire.send(frame(BODY, number, b"begun"))
        wire.open_channel(17)  # Its reply shows that all of that has been read.
        small = bytes(range(256)) * 4096
        for body in (small, small + b"!"):
            channel.basic_publish("recording", "", body)
    assert [body and body == small for body in seen] == [True, None]
