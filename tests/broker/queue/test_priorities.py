"""Message priorities (`x-max-priority`)."""

import pytest

from tests.support.messaging import Inbox, depth, drain, drain_messages, get, publish


@pytest.fixture
def ranked(new_queue):
    return new_queue({"x-max-priority": 5})


def publish_ranked(channel, queue, **priorities):
    for body, priority in priorities.items():
        publish(channel, queue, body.encode(), priority=priority)


def test_higher_priorities_come_first_and_each_level_is_fifo(channel, ranked):
    publish_ranked(channel, ranked, a=1, b=5, c=3, d=5, e=1)
    assert b"".join(Inbox(channel, ranked).wait_for_bodies(5)) == b"bdcae"


def test_no_priority_means_zero(channel, ranked):
    publish_ranked(channel, ranked, a=0, b=None, c=0, d=1)
    assert b"".join(drain(channel, ranked)) == b"dabc"


def test_a_priority_over_the_maximum_ranks_as_the_maximum_but_is_unchanged(channel, ranked):
    publish_ranked(channel, ranked, a=4, b=5, c=255, d=5)
    priorities = [message.properties.priority for message in drain_messages(channel, ranked)]
    assert priorities == [5, 255, 5, 4]


@pytest.mark.parametrize("arguments", [{}, {"x-max-priority": 0}], ids=str)
def test_an_ordinary_queue_ignores_priorities(channel, new_queue, arguments):
    queue = new_queue(arguments)
    publish_ranked(channel, queue, a=1, b=9)
    assert b"".join(drain(channel, queue)) == b"ab"


def test_a_requeued_message_returns_to_its_own_level(channel, ranked):
    publish_ranked(channel, ranked, a=3, b=3, c=1)
    held = get(channel, ranked)
    publish_ranked(channel, ranked, d=5)
    channel.basic_nack(held.tag)
    assert b"".join(drain(channel, ranked)) == b"dabc"


def test_an_urgent_message_overtakes_the_backlog_of_a_busy_consumer(channel, ranked):
    channel.basic_qos(prefetch_count=1)
    inbox = Inbox(channel, ranked)
    publish_ranked(channel, ranked, a=1, b=1, c=5)
    channel.basic_ack(inbox.wait_for(1)[0].tag)
    assert inbox.wait_for_bodies(2) == [b"a", b"c"]


def test_counts_and_purge_cover_every_level(channel, ranked):
    publish_ranked(channel, ranked, a=0, b=2, c=5)
    assert depth(channel, ranked) == 3
    assert channel.queue_purge(ranked).method.message_count == 3
    assert drain(channel, ranked) == []


def test_drop_head_drops_what_would_be_delivered_next(channel, new_queue):
    queue = new_queue({"x-max-priority": 5, "x-max-length": 2})
    publish_ranked(channel, queue, a=1, b=5, c=3)
    assert b"".join(drain(channel, queue)) == b"ca"
