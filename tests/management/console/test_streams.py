"""A stream's page shows its readers, browses from any point, and changes what the stream keeps."""

import pytest
from playwright.sync_api import expect

from tests.broker.stream.reading import SINGLE_ACTIVE, STREAM, Reader
from tests.support.messaging import numbered, publish

pytestmark = pytest.mark.leveret_only


def test_a_stream_is_watched_browsed_and_truncated(api, vhost, open_channel, console):
    channel = open_channel()
    channel.queue_declare("log", durable=True, arguments=STREAM)
    publish(channel, "log", *numbered(50))
    Reader(channel, "log", "first", SINGLE_ACTIVE, prefetch=5).wait_for(5)
    api.put(f"queues/{vhost}/log/offsets/audit", start=30)
    console.visit("queues", vhost, "log", "consumers")
    readers = console.main.get_by_role("region", name="Readers")
    expect(readers.locator("tbody td").last).to_have_text("45")

    console.click("Set…", console.rows.filter(has_text="audit"))
    console.fill({"Resume at": "25"})
    console.expect_in_dialog("“audit” will get 5 messages again.")
    console.submit("Store offset")
    expect(console.rows.filter(has_text="audit")).to_contain_text("24")
    console.click("See next", console.rows.filter(has_text="audit"))
    first = console.main.locator(".position").first
    expect(first).to_have_text("25")
    console.click("Later")
    expect(first).to_have_text("45")
    console.main.get_by_label("Offset, age or time").fill("1h")
    console.click("Show")
    expect(first).to_have_text("0")

    console.click("Truncate…")
    console.fill({"Discard the messages before": "3"})
    console.expect_in_dialog("3 messages will be lost.")
    console.submit("Truncate stream")
    expect(first).to_have_text("3")
