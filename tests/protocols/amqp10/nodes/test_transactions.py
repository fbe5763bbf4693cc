"""Local transactions, through a coordinator."""

import pytest

from tests.support.messaging import depth, drain, publish, wait_for_depth
from tests.support.proton_client import Transaction, take

pytestmark = pytest.mark.leveret_only

ACCEPTED, REJECTED, RELEASED = 0x24, 0x25, 0x26


def test_publishes_appear_at_the_commit_or_never(client, channel, new_queue):
    queues = [new_queue(durable=True), new_queue()]
    senders = [client.sender(queue) for queue in queues]
    kept, dropped = Transaction(client), Transaction(client)
    for sender in senders:
        assert kept.send(sender, "kept", durable=True) == ACCEPTED
        assert dropped.send(sender, "dropped" * 100_000) == ACCEPTED
    assert kept.send(client.sender(None), "lost", address="/queues/absent") == RELEASED
    assert [depth(channel, queue) for queue in queues] == [0, 0]
    assert (dropped.abort(), kept.commit()) == (None, None)
    assert [drain(channel, queue) for queue in queues] == [[b"kept"]] * 2


@pytest.mark.parametrize("arguments", [{}, {"x-queue-type": "quorum"}])
def test_a_rollback_counts_as_a_failed_delivery(client, channel, new_queue, arguments):
    source, target = new_queue(arguments, durable=True), new_queue()
    publish(channel, source, b"job")
    receiver, sender = client.receiver(source), client.sender(target)
    for attempt in range(3):
        transaction = Transaction(client)
        assert receiver.receive().delivery_count == attempt
        transaction.accept(receiver)
        transaction.send(sender, f"attempt {attempt}")
        assert (transaction.commit() if attempt == 2 else transaction.abort()) is None
    client.close()
    assert (drain(channel, source), drain(channel, target)) == ([], [b"attempt 2"])


def test_an_unsettled_delivery_ends_at_a_commit_and_outlives_a_rollback(client, channel, queue):
    publish(channel, queue, b"committed", b"rolled back")
    receiver, first = client.receiver(queue), Transaction(client, settles=False)
    receiver.receive()
    delivery = first.accept(receiver)
    client.round_trip()
    assert not delivery.settled
    first.commit()
    client.wait(lambda: delivery.settled)
    second = Transaction(client)
    receiver.receive()
    second.beneath.update(receiver.fetcher.unsettled[0], ACCEPTED)
    second.abort()
    assert depth(channel, queue) == 0
    client.close()
    assert drain(channel, queue) == [b"rolled back"]


def test_a_transaction_spans_the_sessions_of_its_connection(client, channel, new_queue):
    source, target = new_queue(), new_queue()
    publish(channel, source, b"job")
    receiver = client.receiver(source)
    client.new_session()
    sender = client.sender(target)
    client.new_session()
    transaction = Transaction(client)
    receiver.receive()
    transaction.accept(receiver)
    transaction.send(sender, "result")
    receiver.close()
    assert transaction.commit() is None
    client.close()
    assert (drain(channel, source), drain(channel, target)) == ([], [b"result"])


def test_a_transaction_fails_if_a_session_ends_with_its_deliveries(client, channel, new_queue):
    source, target = new_queue(), new_queue()
    publish(channel, source, b"job")
    receiver = client.receiver(source)
    session = client.new_session()
    transaction = Transaction(client)
    receiver.receive()
    transaction.accept(receiver)
    transaction.send(client.sender(target), "result")
    client.end(session)
    assert transaction.commit().name == "amqp:transaction:rollback"
    assert (drain(channel, source), drain(channel, target)) == ([b"job"], [])


@pytest.mark.parametrize("ending", ["link", "connection"])
def test_the_end_of_the_coordinator_rolls_back(client, channel, queue, ending):
    publish(channel, queue, b"job")
    receiver, transaction = client.receiver(queue), Transaction(client)
    receiver.receive()
    transaction.accept(receiver)
    transaction.send(client.sender(queue), "result")
    if ending == "link":
        transaction.beneath.txn_ctrl.close()
        client.round_trip()
    else:
        client.close()
    wait_for_depth(channel, queue, 1)
    assert drain(channel, queue) == [b"job"]


def test_a_full_queue_refuses_the_whole_transaction(client, channel, new_queue):
    queue = new_queue({"x-max-length": 1, "x-overflow": "reject-publish"})
    publish(channel, queue, b"job")
    receiver, sender, transaction = (
        client.receiver(queue),
        client.sender(queue),
        Transaction(client),
    )
    receiver.receive()
    transaction.accept(receiver)
    for body in "12":
        transaction.send(sender, body)
    refusal = transaction.commit()
    assert refusal.name == "amqp:transaction:rollback"
    assert "a queue is full" in refusal.description
    assert take(receiver) == b"job"
    assert depth(channel, queue) == 0


def test_a_refused_publish_fails_the_commit(client, channel, queue):
    sender, transaction = client.sender(None), Transaction(client)
    assert transaction.send(sender, "half", address=queue) == ACCEPTED
    assert transaction.send(sender, "other half", address="/exchanges/absent") == REJECTED
    assert "no exchange 'absent'" in transaction.commit().description
    assert depth(channel, queue) == 0


def test_a_discharged_transaction_is_unknown(client, channel, queue):
    sender, transaction = client.sender(queue), Transaction(client)
    assert transaction.commit() is None
    assert transaction.commit().name == "amqp:transaction:unknown-id"
    assert transaction.send(sender, "late") == REJECTED
    assert depth(channel, queue) == 0
