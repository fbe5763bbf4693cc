"""Messages in and out, frame by frame: settle modes, many frames, and refusals."""

from random import Random

import pytest

from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10 import performatives as p
from leveret.protocols.amqp10.frames import UINT_MAX
from tests.protocols.amqp10.raw import message, queue_address


def ready(channel, queue):
    return channel.queue_declare(queue, passive=True).method.message_count


def outcomes(raw, count):
    """Return the ids and states of that many deliveries, as the dispositions give them."""
    found = []
    while len(found) < count:
        each = raw.expect(p.Disposition)
        found += [(number, each.state) for number in range(each.first, each.last + 1)]
    return found


def test_a_message_is_accepted_delivered_and_removed(raw, queue, channel):
    sender = raw.sender(queue_address(queue))
    assert raw.publish(sender, message(b"hello", colour="red")) == p.Accepted()
    receiver = raw.receiver(queue_address(queue), credit=5)
    delivery = raw.receive()
    assert delivery.payload.endswith(message(b"hello", colour="red"))
    assert (delivery.id, delivery.history) == (0, (True, 0))
    raw.settle(delivery.id)
    assert raw.detach(receiver) == p.Detach(receiver, closed=True)
    assert ready(channel, queue) == 0


def test_a_burst_is_settled_in_ranges_while_its_numbers_wrap(dial, new_queue):
    raw = dial().open()
    raw.next_outgoing_id = raw.next_delivery_id = UINT_MAX - 99
    sender = raw.begin().sender(
        queue_address(new_queue(durable=True)), initial_delivery_count=UINT_MAX
    )
    frames = [raw.transfer_frames(sender, message(b"m", durable=True))[0] for _ in range(200)]
    raw.write(b"".join(frames))

    ranges = []
    while sum(each.last - each.first + 1 for each in ranges) < 200:
        ranges.append(raw.expect(p.Disposition))
    settled = {number for each in ranges for number in range(each.first, each.last + 1)}
    assert settled == {*range(UINT_MAX - 99, UINT_MAX + 1), *range(100)}
    assert all(each.settled and each.state == p.Accepted() for each in ranges)
    assert len(ranges) < 20
    flow = raw.echo(sender)
    assert (flow.delivery_count, flow.next_incoming_id) == (199, 100)
    assert flow.link_credit > raw.granted.link_credit


def test_settled_messages_get_no_outcome_and_need_none(raw, queue, channel):
    sender = raw.sender(queue_address(queue), snd_settle_mode=p.SETTLED)
    raw.transfer(sender, message(b"m"), settled=True)
    receiver = raw.receiver(queue_address(queue), credit=1, snd_settle_mode=p.SETTLED)
    assert raw.receive().transfer.settled
    raw.detach(receiver)
    assert ready(channel, queue) == 0


@pytest.mark.leveret_only
def test_in_the_mode_second_the_sender_settles_first(raw, queue, channel):
    sender = raw.sender(queue_address(queue), rcv_settle_mode=p.SECOND)
    raw.transfer(sender, message(b"m"))
    assert raw.expect(p.Disposition) == p.Disposition(p.RECEIVER, 0, 0, False, p.Accepted())
    raw.send(p.Disposition(p.SENDER, 0, settled=True))

    receiver = raw.receiver(queue_address(queue), credit=1, rcv_settle_mode=p.SECOND)
    raw.settle(raw.receive().id, settled=False)
    assert raw.expect(p.Disposition) == p.Disposition(p.SENDER, 0, 0, True, p.Accepted())
    raw.detach(receiver)
    assert ready(channel, queue) == 0


@pytest.mark.parametrize(("size", "frame_bytes"), [(3000, 512), (3_000_000, 50_000)])
def test_a_large_message_obeys_the_frame_size_and_the_window(dial, queue, size, frame_bytes):
    raw = dial().open(max_frame_size=frame_bytes).begin(incoming_window=2)
    sent = message(Random(0).randbytes(size), colour="red")
    sender = raw.sender(queue_address(queue))
    assert raw.publish(sender, sent, piece_bytes=size // 29) == p.Accepted()
    raw.receiver(queue_address(queue), credit=1)

    pieces, transfer = [], p.Transfer(0, more=True)
    while transfer.more:
        if len(pieces) == 2:
            assert raw.echo_with_window(0).next_outgoing_id == 2
        if pieces and len(pieces) % 2 == 0:
            raw.flow()
        transfer = raw.expect(p.Transfer)
        assert raw.frame_size <= frame_bytes
        pieces.append(raw.payload)
    assert b"".join(pieces).endswith(sent)


@pytest.mark.leveret_only
def test_an_aborted_message_is_dropped_and_links_may_interleave(raw, queue):
    first, second = (raw.sender(queue_address(queue)) for _ in range(2))
    aborted = raw.transfer_frames(first, message(bytes(2_000_000)))
    whole = raw.transfer_frames(second, message(b"second link"), piece_bytes=9)
    raw.write(b"".join([*aborted[:15], whole[0], aborted[15], *whole[1:]]))
    raw.send(p.Transfer(first, aborted=True))
    raw.transfer(first, message(b"first link"))

    assert sorted(number for number, _ in outcomes(raw, 2)) == [1, 2]
    deliveries, _ = raw.drain(raw.receiver(queue_address(queue)), 0, 9)
    assert [each.body for each in deliveries] == [b"second link", b"first link"]


@pytest.mark.leveret_only
def test_a_message_too_large_for_a_receiver_ends_its_link_and_is_kept(raw, queue):
    raw.publish(raw.sender(queue_address(queue)), message(bytes(1000)))
    raw.receiver(queue_address(queue), 1, max_message_size=500, snd_settle_mode=p.SETTLED)
    assert raw.receive().transfer.aborted
    assert raw.expect_error(p.Detach) == errors.MESSAGE_SIZE_EXCEEDED

    raw.receiver(queue_address(queue), credit=1, max_message_size=(1 << 64) - 1)
    delivery = raw.receive()
    assert (delivery.id, delivery.body) == (1, bytes(1000))


def test_a_full_queue_rejects_with_its_name(raw, new_queue):
    queue = new_queue({"x-max-length": 1, "x-overflow": "reject-publish"})
    sender = raw.sender(queue_address(queue))
    assert raw.publish(sender, message(b"1")) == p.Accepted()
    error = raw.publish(sender, message(b"2")).error
    assert error.condition == errors.RESOURCE_LIMIT_EXCEEDED
    assert error.info == {"queue": queue, "reason": "maxlen"}


@pytest.mark.leveret_only
@pytest.mark.parametrize("piece_bytes", [3, 1000])
def test_a_malformed_message_is_rejected_or_else_ends_its_link(raw, queue, piece_bytes):
    sender, malformed = raw.sender(queue_address(queue)), b"\x00\x53\x75\xa1\x05text, not data"
    outcome = raw.publish(sender, malformed, piece_bytes=piece_bytes)
    assert outcome.error.condition == errors.DECODE_ERROR
    assert raw.publish(sender, message(b"m")) == p.Accepted()

    raw.transfer(sender, malformed, piece_bytes=piece_bytes, settled=True)
    assert raw.expect_error(p.Detach) == errors.DECODE_ERROR
    assert raw.publish(raw.sender(queue_address(queue)), message(b"m")) == p.Accepted()


def test_deleting_a_queue_ends_its_links_and_no_other(raw, new_queue, channel):
    queue, other = new_queue(), new_queue()
    handles = {raw.sender(queue_address(queue)), raw.receiver(queue_address(queue), credit=1)}
    channel.queue_delete(queue)

    detaches = [raw.expect(p.Detach) for _ in handles]
    assert {each.handle for each in detaches} == handles
    assert {each.error.condition for each in detaches} == {errors.RESOURCE_DELETED}
    assert raw.publish(raw.sender(queue_address(other)), message(b"m")) == p.Accepted()
