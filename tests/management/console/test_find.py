"""A message is found from any page, and is then exported, moved, released or removed."""

import json

import pytest
from playwright.sync_api import expect

from tests.management.console.driver import ODD

pytestmark = pytest.mark.leveret_only


def test_a_message_is_found_from_any_page_and_acted_on(api, vhost, console):
    for name in ("orders", "held"):
        api.put(f"queues/{vhost}/{name}", durable=True)
    later = {"x-deliver-after": 3_600_000}
    for key, headers in [("orders", later), ("orders", {}), ("orders", {}), ("nowhere", {})]:
        api.publish(vhost, key, ODD, correlation_id="4711", headers=headers, delivery_mode=2)
    console.visit("queues", vhost, "held")
    console.page.get_by_label("Find a message").fill("4711")
    console.page.keyboard.press("Enter")
    console.expect_text("4 matches.")
    expect(console.main.get_by_label("Correlation ID")).to_have_value("4711")
    matches = console.main.locator("details.message")
    expect(matches.last).to_contain_text("Matched no binding")
    with console.page.expect_download() as download:
        console.click("Export")
    lines = download.value.path().read_text().splitlines()
    assert [json.loads(line)["payload"] for line in lines] == [ODD] * 3

    matches.first.locator("summary").click()
    console.click("Release now…")
    console.submit("Release")
    expect(matches.first).to_contain_text("Ready")
    matches.first.locator("summary").click()
    console.click("Move message…")
    console.fill({"To the queue": "held"})
    console.expect_in_dialog("up to 1 message")
    console.submit("Move")
    console.visit("queues", vhost, "held", "messages")
    console.click("Remove message…")
    console.expect_in_dialog("1 message will be lost")
    console.submit("Remove")
    console.expect_text("No message is ready")

    console.visit("find", vhost=vhost, queue="orders", body="img")
    console.click("Remove all…")
    console.expect_in_dialog("2 messages will be lost")
    console.submit("Remove")
    console.expect_text("No message matches")
    console.page.problems.allow("status of 400")
    console.main.get_by_label("SQL filter").fill("a = AND")
    console.click("Find")
    console.expect_text("not valid at character 5")
