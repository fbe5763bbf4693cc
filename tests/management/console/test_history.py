"""A queue's History tab shows what has left, and replays it."""

import pytest
from playwright.sync_api import expect

from tests.support.messaging import drain, get, numbered, publish

pytestmark = pytest.mark.leveret_only


def test_a_purge_is_undone(vhost, open_channel, console):
    channel = open_channel()
    channel.queue_declare("orders", durable=True, arguments={"x-history": "1h"})
    publish(channel, "orders", *numbered(4))
    get(channel, "orders", auto_ack=True)
    channel.queue_purge("orders")
    console.visit("queues", vhost, "orders", "history")
    expect(console.main).to_contain_text("Reaches back to")

    console.click("Replay…")
    console.expect_in_dialog("4 messages will be enqueued again")
    console.choose("How they left", "purged")
    console.expect_in_dialog("3 messages will be enqueued again")
    console.submit("Replay messages")

    assert drain(channel, "orders") == numbered(4)[1:]

    console.follow("Search the history")
    console.click("Replay all…")
    console.expect_in_dialog("7 messages will be enqueued again")
