"""AMQP 1.0 messages whose bytes no conversion would reproduce, and a client that checks them."""

from contextlib import closing
from random import Random

from leveret.message.amqp10 import codes
from leveret.message.amqp10.sections import Sections
from leveret.message.amqp10.types import Described, Symbol, ULong
from leveret.message.amqp10.values import composite, encode
from leveret.protocols.amqp10.performatives import Accepted
from tests.protocols.amqp10.raw import RawClient, queue_address

DURABLE = encode(composite(codes.HEADER, True))
_PROPERTIES = encode(Described("amqp:properties:list", [ULong(7), None, "to", "subject"]))
_OWN = encode(Described(codes.APPLICATION_PROPERTIES, {"n": ULong(1), "s": Symbol("s")}))
_FOOTER = encode(Described(codes.FOOTER, {Symbol("x-signature"): b"signed"}))


def _data(size):
    return encode(Described(codes.DATA, Random(size).randbytes(size)))


SMALL = [
    _PROPERTIES + _OWN + b"\x00\x53\x77\xb1\x00\x00\x00\x04text" + _FOOTER,
    _OWN + _data(3) + _data(0) + _data(300),
    2 * encode(Described(codes.AMQP_SEQUENCE, [1, "two"])),
    _PROPERTIES,
]
LARGE = _PROPERTIES + _data(1_100_000) + _data(200_000) + _FOOTER  # Its body gets a file.


def send(url, queue, bare_messages, envelope=DURABLE):
    with closing(RawClient(url)) as client:
        link = client.open().begin().sender(queue_address(queue))
        for bare in bare_messages:
            assert client.publish(link, envelope + bare) == Accepted()


def receive(url, queue, count, outcome=Accepted(), **fields):  # noqa: B008
    """Return the next deliveries from a queue, once the broker has had their outcome."""
    with closing(RawClient(url)) as client:
        link = client.open().begin().receiver(queue_address(queue), count, **fields)
        deliveries = [client.receive() for _ in range(count)]
        client.settle(deliveries[0].id, outcome, deliveries[-1].id)
        client.detach(link)
    return deliveries


def bare_of(encoded):
    sections = Sections()
    sections.load(encoded, 0, len(encoded))
    return encoded[sections.bare_at :]


def receive_bare(url, queue, count, outcome=Accepted()):  # noqa: B008
    return [bare_of(delivery.payload) for delivery in receive(url, queue, count, outcome)]
