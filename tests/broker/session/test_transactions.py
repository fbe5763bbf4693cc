"""Commits and rollbacks of publishes and settlements."""

import pytest

from tests.support.messaging import (
    Inbox,
    closes_channel,
    collect_returns,
    depth,
    drain,
    get,
    numbered,
    publish,
    round_trip,
    take,
    the_exchange,
    wait_for_depth,
    wait_on,
)

ROOM_FOR_ONE = {"x-max-length": 1, "x-overflow": "reject-publish"}


@pytest.fixture
def tx(connection):
    """A transactional channel."""
    channel = connection.channel()
    channel.tx_select()
    return channel


@pytest.mark.parametrize("durable", [False, True], ids=["transient", "durable"])
def test_publishes_wait_for_the_commit(channel, tx, new_queue, durable):
    queues = [new_queue(durable=durable), new_queue(durable=durable)]
    for queue in queues:
        publish(tx, queue, *numbered(3), delivery_mode=2)
    round_trip(tx)
    assert [depth(channel, queue) for queue in queues] == [0, 0]
    tx.tx_commit()
    assert [drain(channel, queue) for queue in queues] == [numbered(3)] * 2


def test_a_rollback_discards_publishes_and_the_channel_stays_transactional(channel, tx, queue):
    publish(tx, queue, b"discarded")
    tx.tx_rollback()
    publish(tx, queue, b"committed")
    tx.tx_commit()
    publish(tx, queue, b"abandoned")
    tx.close()
    assert drain(channel, queue) == [b"committed"]


def test_selecting_again_keeps_the_open_transaction(channel, tx, queue):
    publish(tx, queue, b"kept")
    tx.tx_select()
    tx.tx_commit()
    assert drain(channel, queue) == [b"kept"]


def test_an_empty_transaction_commits_and_rolls_back(tx):
    assert tx.tx_commit().method.NAME == "Tx.CommitOk"
    assert tx.tx_rollback().method.NAME == "Tx.RollbackOk"


def test_returns_wait_for_the_commit(tx, name):
    returned = collect_returns(tx)
    publish(tx, name, b"discarded", mandatory=True)
    tx.tx_rollback()
    publish(tx, name, b"returned", mandatory=True)
    round_trip(tx)
    assert returned == []
    tx.tx_commit()
    assert [message.body for message in wait_on(tx, lambda: returned)] == [b"returned"]


def test_only_committed_acks_outlive_the_channel(channel, tx, queue):
    publish(channel, queue, b"committed", b"uncommitted")
    take(tx, queue, 2)
    tx.basic_ack(1)
    tx.tx_commit()
    tx.basic_ack(2)
    tx.close()
    assert get(channel, queue).body == b"uncommitted"
    assert depth(channel, queue) == 0


def test_an_ack_makes_prefetch_room_only_at_the_commit(channel, tx, queue):
    publish(channel, queue, *numbered(2))
    tx.basic_qos(prefetch_count=1)
    inbox = Inbox(tx, queue)
    tx.basic_ack(inbox.wait_for(1)[0].tag)
    assert depth(tx, queue) == 1
    tx.tx_commit()
    assert inbox.wait_for_bodies(2) == numbered(2)


def test_rejects_wait_for_the_commit(channel, tx, new_queue, graveyard, to_graveyard):
    queue = new_queue(to_graveyard)
    publish(channel, queue, b"requeued", b"dead")
    take(tx, queue, 2)
    tx.basic_nack(1)
    tx.basic_reject(2, requeue=False)
    assert (drain(tx, queue), drain(tx, graveyard)) == ([], [])
    tx.tx_commit()
    assert (get(channel, queue).body, get(channel, graveyard).body) == (b"requeued", b"dead")


def test_a_rollback_makes_tags_outstanding_again_and_requeues_nothing(channel, tx, queue):
    publish(channel, queue, *numbered(3))
    take(tx, queue, 3)
    tx.basic_ack(2)
    tx.basic_nack(1)
    tx.tx_rollback()
    assert drain(tx, queue) == []
    tx.basic_nack(2, multiple=True)
    tx.tx_commit()
    wait_for_depth(channel, queue, 2)
    assert drain(channel, queue) == [b"0", b"1"]


def test_a_tag_cannot_be_acked_twice_in_one_transaction(channel, tx, queue):
    publish(channel, queue, b"once")
    tx.basic_ack(get(tx, queue).tag)
    with closes_channel(tx, 406, "unknown delivery tag 1"):
        tx.basic_ack(1)


def test_a_publish_to_an_absent_exchange_fails_before_the_commit(tx, name):
    with closes_channel(tx, 404, f"no {the_exchange(name)}"):
        publish(tx, "k", b"lost", exchange=name)


@pytest.mark.leveret_only
def test_a_commit_survives_the_deletion_of_one_of_its_queues(channel, tx, new_queue):
    deleted, kept = new_queue(), new_queue()
    publish(tx, deleted, b"lost")
    publish(tx, kept, b"kept")
    round_trip(tx)
    channel.queue_delete(deleted)
    tx.tx_commit()
    assert drain(channel, kept) == [b"kept"]


def test_a_transactional_channel_cannot_select_confirms(tx):
    with closes_channel(tx, 406, "cannot switch from tx to confirm mode"):
        tx.confirm_delivery()


def test_a_confirming_channel_cannot_select_transactions(channel):
    with closes_channel(channel, 406, "cannot switch from confirm to tx mode"):
        channel.tx_select()


@pytest.mark.parametrize("method", ["tx_commit", "tx_rollback"])
def test_commit_and_rollback_need_a_select(plain_channel, method):
    with closes_channel(plain_channel, 406, "channel is not transactional"):
        getattr(plain_channel, method)()


def test_a_commit_into_a_full_queue_fails(tx, new_queue):
    publish(tx, new_queue(ROOM_FOR_ONE), b"fits", b"does not")
    with closes_channel(tx, 406, "partial tx completion"):
        tx.tx_commit()


@pytest.mark.leveret_only
def test_nothing_of_a_refused_transaction_happens(channel, tx, new_queue):
    here = {"x-queue-leader-locator": "client-local"}  # In a cluster they must share a node.
    source, roomy, tight = new_queue(here), new_queue(here), new_queue(ROOM_FOR_ONE | here)
    publish(channel, source, b"input")
    tx.basic_ack(get(tx, source).tag)
    publish(tx, roomy, b"output")
    publish(tx, tight, b"fits", b"does not")
    with closes_channel(tx, 406, "partial tx completion"):
        tx.tx_commit()
    assert get(channel, source).body == b"input"
    assert (drain(channel, roomy), drain(channel, tight)) == ([], [])
