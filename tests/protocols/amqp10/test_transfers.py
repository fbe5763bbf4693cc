"""Messages in and out, frame by frame."""

from leveret.protocols.amqp10 import performatives as p
from tests.protocols.amqp10.raw import message, queue_address


def test_a_message_is_accepted_delivered_and_removed(raw, queue, channel):
    sender = raw.sender(queue_address(queue))
    assert raw.publish(sender, message(b"hello", colour="red")) == p.Accepted()
    receiver = raw.receiver(queue_address(queue), credit=5)
    delivery = raw.receive()
    assert delivery.payload.endswith(message(b"hello", colour="red"))
    assert (delivery.id, delivery.history) == (0, (True, 0))
    raw.settle(delivery.id)
    assert raw.detach(receiver) == p.Detach(receiver, closed=True)
    assert channel.queue_declare(queue, passive=True).method.message_count == 0
