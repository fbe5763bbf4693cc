"""A commit has all the work that its client has sent, or else it fails."""

import pytest

from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10 import performatives as p
from tests.protocols.amqp10.raw import message, queue_address
from tests.support.messaging import drain, publish, wait_for_depth

pytestmark = pytest.mark.leveret_only

ROLLBACK = "amqp:transaction:rollback"


@pytest.fixture
def state(raw, queue):
    """The state for the work of a transaction, which has a message for the queue already."""
    state = raw.declare()
    assert raw.publish(raw.sender(queue_address(queue)), message(b"half"), state=state) == state
    return state


def test_a_message_on_a_link_that_the_broker_has_detached(raw, channel, queue, state):
    sender = raw.sender(queue_address(queue))
    raw.transfer(sender, b"malformed", settled=True)
    raw.transfer(sender, message(b"other half"), state=state)
    assert raw.expect_error(p.Detach) == errors.DECODE_ERROR
    assert raw.discharge(state) == ROLLBACK
    assert drain(channel, queue) == []


def test_a_message_that_detaches_its_link(raw, channel, queue, state):
    raw.send(p.Transfer(raw.sender(queue_address(queue)), state=state), message(b"has no id"))
    assert raw.expect_error(p.Detach) == errors.INVALID_FIELD
    assert raw.discharge(state) == ROLLBACK
    assert drain(channel, queue) == []


@pytest.mark.parametrize("work", ["its cause", "a later transfer", "a later outcome"])
def test_work_on_a_session_that_the_broker_has_ended(raw, channel, queue, state, work):
    raw.begin(channel=1)
    raw.send(p.Transfer(9, 0, b"t", state=state if work == "its cause" else None), channel=1)
    assert raw.expect_error(p.End) == errors.UNATTACHED_HANDLE
    if work == "a later transfer":
        raw.send(p.Transfer(0, 1, b"t", state=state), message(b"other half"), channel=1)
    elif work == "a later outcome":
        raw.send(p.Disposition(p.RECEIVER, 0, None, True, state), channel=1)
    assert raw.discharge(state) == ROLLBACK
    assert drain(channel, queue) == []


@pytest.mark.parametrize("ending", ["unfinished", "detached", "aborted"])
def test_a_message_that_is_half_sent(raw, channel, queue, state, ending):
    sender = raw.sender(queue_address(queue))
    raw.write(raw.transfer_frames(sender, message(bytes(100)), piece_bytes=50, state=state)[0])
    if ending == "detached":
        raw.detach(sender)
    elif ending == "aborted":
        raw.send(p.Transfer(sender, aborted=True))
    assert raw.discharge(state) == (None if ending == "aborted" else ROLLBACK)
    assert drain(channel, queue) == ([b"half"] if ending == "aborted" else [])


def test_a_state_that_is_malformed_is_refused_each_time(raw, channel, queue):
    sender = raw.sender(queue_address(queue))
    for _ in range(2):
        frame = raw.transfer_frames(sender, message(b"m"), state=p.TransactionalState(b"id"))[0]
        raw.write(frame.replace(b"\xa0\x02id", b"\xa1\x02id"))
        assert raw.expect(p.Disposition).state.outcome.error.condition == errors.DECODE_ERROR
    assert drain(channel, queue) == []


def test_an_outcome_for_a_delivery_that_has_timed_out(raw, channel, new_queue, queue, state):
    source = new_queue()
    publish(channel, source, b"job")
    raw.receiver(queue_address(source), credit=1, properties={"rabbitmq:consumer-timeout": 1})
    delivery = raw.receive()
    assert raw.expect_error(p.Detach) == errors.PRECONDITION_FAILED
    raw.settle(delivery.id, state)
    assert raw.discharge(state) == ROLLBACK
    assert (drain(channel, source), drain(channel, queue)) == ([b"job"], [])


def test_the_end_of_another_receiver_harms_no_outcome(raw, channel, new_queue, queue, state):
    source = new_queue()
    publish(channel, source, b"kept", b"given back")
    raw.receiver(queue_address(source), credit=1)
    kept, other = raw.receive(), raw.receiver(queue_address(source), credit=1)
    raw.receive()
    raw.detach(other)
    for settled in (False, True):
        raw.settle(kept.id, state, settled=settled)
    assert raw.discharge(state) is None
    assert (drain(channel, source), drain(channel, queue)) == ([b"given back"], [b"half"])


def test_a_rollback_requeues_what_the_client_has_settled_meanwhile(raw, channel, queue, state):
    publish(channel, queue, b"job")
    raw.receiver(queue_address(queue), credit=1)
    delivery = raw.receive()
    raw.settle(delivery.id, state, settled=False)
    raw.settle(delivery.id, p.Released())
    assert raw.discharge(state, fail=True) is None
    wait_for_depth(channel, queue, 1)
