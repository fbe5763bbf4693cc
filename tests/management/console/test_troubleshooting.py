"""Finding who holds a message, and reading messages and names for what they are."""

from datetime import UTC, datetime
from decimal import Decimal

import pika
import pytest
from playwright.sync_api import expect

from tests.management.client import escaped

pytestmark = pytest.mark.leveret_only


def dies_into(target, **more):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": target} | more


def button(console, name):
    return console.main.get_by_role("button", name=name)


def test_a_consumer_that_never_acknowledges_needs_attention(console, api, vhost, open_channel):
    channel = open_channel(client_properties={"connection_name": "hoarder"})
    channel.queue_declare("jobs")
    channel.basic_consume("jobs", print)
    api.publish(vhost, "jobs")
    console.visit("queues", vhost=vhost, attention="true")
    expect(console.rows).to_contain_text("Not acknowledging")
    console.follow("jobs")
    console.follow("See its consumers")
    expect(console.rows).to_contain_text("hoarder")


def test_messages_without_a_consumer_lead_to_their_holder(console, api, vhost, open_channel):
    getter, quitter = (
        open_channel(client_properties={"connection_name": name}) for name in ("getter", "quitter")
    )
    getter.queue_declare("jobs")
    for _ in range(3):
        api.publish(vhost, "jobs")
    getter.basic_get("jobs")
    received = []
    tag = quitter.basic_consume("jobs", lambda *delivery: received.append(delivery))
    while len(received) < 2:
        quitter.connection.process_data_events(1)
    quitter.basic_cancel(tag)
    console.visit("queues", vhost, "jobs")
    console.follow("See who holds them")
    expect(console.rows.filter(has_text="getter")).to_contain_text("basic.get1")
    holder = console.rows.filter(has_text="quitter")
    expect(holder).to_contain_text(f"A cancelled consumer {tag}2")
    holder.get_by_role("link").click()
    expect(console.tile("Unacknowledged")).to_have_text("2")


def test_a_list_of_messages_never_contradicts_the_count_in_silence(console, api, vhost):
    api.put(f"queues/{vhost}/q")
    console.visit("queues", vhost, "q", "messages")
    console.expect_text("No message is ready")
    api.publish(vhost, "q", "first")
    messages = console.main.locator("details")
    expect(messages).to_have_count(1)
    api.take(vhost, "q")
    console.expect_text("there was 1 when it was read, and there are 0 now")
    expect(messages).to_contain_text("first")
    console.click("Refresh")
    console.expect_text("No message is ready")

    console.click("Live", console.page)
    console.follow("Overview")
    expect(console.tile("Ready")).to_have_text("0")
    api.publish(vhost, "q", "second")
    console.follow("Messages 0")
    expect(messages).to_contain_text("second")
    console.expect_text("Messages 1")
    expect(console.main).not_to_contain_text("out of date")


def test_send_back_is_offered_for_dead_letters_beyond_the_first_page(console, api, vhost):
    api.put(f"queues/{vhost}/dead")
    api.put(f"queues/{vhost}/orders", arguments=dies_into("dead"))
    for queue in ["dead"] * 21 + ["orders"]:
        api.publish(vhost, queue)
    api.take(vhost, "orders", ackmode="reject_requeue_false")
    console.visit("queues", vhost, "dead", "messages")
    expect(button(console, "Send back…")).to_be_visible()
    api.delete(f"queues/{vhost}/orders")
    console.click("Refresh")
    console.expect_text("The queue that these dead letters died in is gone")
    expect(button(console, "Send back…")).to_have_count(0)


def test_send_back_is_not_offered_where_it_would_only_cycle(console, api, vhost):
    api.put(f"queues/{vhost}/work")
    api.put(f"queues/{vhost}/wait", arguments=dies_into("work", **{"x-message-ttl": 1}))
    api.publish(vhost, "wait")
    console.visit("queues", vhost, "work", "messages")
    console.expect_text("would only return here")
    expect(button(console, "Send back…")).to_have_count(0)


def test_values_are_shown_by_their_type(new_console, vhost, open_channel):
    channel = open_channel()
    channel.queue_declare("q", arguments={"text": "5", "number": 5, "word": "five"})
    headers = {
        "text": "5",
        "number": 5,
        "binary": b"\xff\x00A",
        "price": Decimal("1.15"),
        "when": datetime(2024, 3, 1, 12, 30, tzinfo=UTC),
        "nested": {"list": [True, "true", None]},
    }
    properties = pika.BasicProperties(
        headers=headers, timestamp=1_700_000_000, correlation_id=b"\xfe\x01"
    )
    channel.basic_publish("", "q", b"", properties)
    console = new_console(timezone_id="UTC")

    def expect_values(values):
        for name, text in values.items():
            value = console.main.locator(f"dt:has(code:text-is('{name}')) + dd > code")
            expect(value).to_have_text(text)

    console.visit("queues", vhost, "q")
    expect_values({"text": '"5"', "number": "5", "word": "five"})
    console.follow("Messages 1")
    expect_values(
        {
            "binary": "<ff 00 41>",
            "text": '"5"',
            "number": "5",
            "price": "1.15",
            "when": "Mar 1, 2024, 12:30:00 PM UTC",
            "nested": '{list: [true, "true", null]}',
            "timestamp": "Nov 14, 2023, 10:13:20 PM UTC",
            "correlation_id": "<fe 01>",
        }
    )


def test_a_name_with_stray_spaces_does_not_look_like_its_twin(console, api, vhost, open_channel):
    channel = open_channel(client_properties={"connection_name": "worker "})
    for name in (" orders", "orders", "orders ", "orders\N{ZERO WIDTH SPACE}"):
        channel.queue_declare(name, arguments={"x-dead-letter-exchange": "dead "})
    channel.queue_bind("orders ", "amq.direct", "key ")
    console.visit("queues", vhost=vhost)
    marked = ["␣orders", "orders", "orders␣", "orders\\u{200b}"]
    expect(console.rows.get_by_role("link")).to_have_text(marked)
    console.follow("orders␣")
    console.expect_heading("orders␣")
    console.expect_text("The dead-letter exchange 'dead␣' does not exist")
    console.visit("bindings", vhost=vhost)
    expect(console.rows).to_contain_text("orders␣key␣")
    console.visit("connections", vhost=vhost)
    expect(console.rows).to_contain_text("worker␣")
    console.visit("map", vhost=vhost, exchange="amq.direct")
    expect(console.main.locator(".node b")).to_have_text(["amq.direct", "orders␣"])
    expect(console.main.locator(".map text")).to_contain_text("key␣")
    api.put(f"vhosts/{escaped(vhost + ' ')}")
    try:
        console.visit("queues", vhost=f"{vhost} ")
        expect(console.main.locator("option:checked")).to_have_text(f"{vhost}␣")
        console.page.close()
    finally:
        api.delete(f"vhosts/{escaped(vhost + ' ')}")


def test_a_fair_queue_shows_who_has_the_most(console, api, vhost):
    api.put(f"queues/{vhost}/jobs", arguments={"x-fair-by": "customer"})
    for headers in ({}, *[{"customer": "<b>acme</b>"}] * 2):
        api.publish(vhost, "jobs", headers=headers)
    console.visit("queues", vhost, "jobs")
    expect(console.main.locator(".counts dt")).to_have_text(["<b>acme</b>", "Without the header"])
