"""Length limits, and each kind of overflow."""

import pytest
from pika.exceptions import NackError

from tests.support.messaging import Inbox, drain, get, numbered, publish, take


def is_accepted(channel, queue, body):
    try:
        publish(channel, queue, body)
    except NackError:
        return False
    return True


@pytest.mark.parametrize("limit", [{"x-max-length": 2}, {"x-max-length-bytes": 2}], ids=str)
@pytest.mark.parametrize(
    ("overflow", "accepted", "kept", "dead"),
    [
        pytest.param(None, 4, b"23", b"01", id="default"),
        pytest.param("drop-head", 4, b"23", b"01", id="drop-head"),
        pytest.param("reject-publish", 2, b"01", b"", id="reject-publish"),
        pytest.param("reject-publish-dlx", 2, b"01", b"23", id="reject-publish-dlx"),
    ],
)
def test_the_overflow_mode_decides_what_a_full_queue_gives_up(
    channel, new_queue, graveyard, to_graveyard, limit, overflow, accepted, kept, dead
):
    queue = new_queue(to_graveyard | limit | ({"x-overflow": overflow} if overflow else {}))
    assert sum(is_accepted(channel, queue, body) for body in numbered(4)) == accepted
    assert b"".join(drain(channel, queue)) == kept
    dead_letters = take(channel, graveyard, len(dead))
    assert b"".join(dead_letter.body for dead_letter in dead_letters) == dead
    assert all(
        dead_letter.headers["x-first-death-reason"] == "maxlen" for dead_letter in dead_letters
    )
    assert drain(channel, graveyard) == []


def test_the_byte_limit_counts_bodies_only(channel, new_queue):
    queue = new_queue({"x-max-length-bytes": 4})
    publish(channel, queue, b"aa", b"bb", b"", headers={"padding": "p" * 100})
    assert drain(channel, queue) == [b"aa", b"bb", b""]


def test_a_large_message_pushes_out_as_many_as_it_needs(channel, new_queue):
    queue = new_queue({"x-max-length-bytes": 4})
    publish(channel, queue, b"a", b"b", b"c", b"ddd")
    assert drain(channel, queue) == [b"c", b"ddd"]
    publish(channel, queue, b"a", b"over the limit")
    assert drain(channel, queue) == []


def test_reject_publish_takes_whatever_still_fits(channel, new_queue):
    queue = new_queue({"x-max-length-bytes": 5, "x-overflow": "reject-publish"})
    verdicts = [is_accepted(channel, queue, body) for body in (b"aaa", b"bbb", b"cc")]
    assert verdicts == [True, False, True]


def test_both_limits_apply_together(channel, new_queue):
    queue = new_queue({"x-max-length": 2, "x-max-length-bytes": 4})
    publish(channel, queue, b"a", b"b", b"c")
    assert drain(channel, queue) == [b"b", b"c"]
    publish(channel, queue, b"aaa", b"bbb")
    assert drain(channel, queue) == [b"bbb"]


@pytest.mark.parametrize("limit", ["x-max-length", "x-max-length-bytes"])
def test_unacked_and_purged_messages_do_not_count(channel, new_queue, limit):
    queue = new_queue({limit: 1, "x-overflow": "reject-publish"})
    assert [is_accepted(channel, queue, body) for body in (b"a", b"b")] == [True, False]
    get(channel, queue)
    assert is_accepted(channel, queue, b"c")
    channel.queue_purge(queue)
    assert is_accepted(channel, queue, b"d")


@pytest.mark.parametrize(
    ("overflow", "kept"), [("drop-head", [b"1", b"2"]), ("reject-publish", [b"0", b"1", b"2"])]
)
def test_a_requeue_into_a_full_queue_follows_the_mode(channel, new_queue, overflow, kept):
    queue = new_queue({"x-max-length": 2, "x-overflow": overflow})
    publish(channel, queue, b"0")
    held = get(channel, queue)
    publish(channel, queue, b"1", b"2")
    channel.basic_nack(held.tag)
    assert drain(channel, queue) == kept


def test_without_confirms_a_refused_publish_is_dropped_quietly(plain_channel, new_queue):
    queue = new_queue({"x-max-length": 1, "x-overflow": "reject-publish"})
    publish(plain_channel, queue, b"kept", b"dropped")
    assert drain(plain_channel, queue) == [b"kept"]


@pytest.mark.parametrize("overflow", ["drop-head", "reject-publish"])
def test_a_ready_consumer_gets_a_whole_burst_through_a_short_queue(
    wire, channel, new_queue, overflow
):
    queue = new_queue({"x-max-length": 5, "x-overflow": overflow})
    inbox = Inbox(channel, queue)
    wire.publish_burst(queue, numbered(100))
    assert inbox.wait_for_bodies(100) == numbered(100)
