"""The map tells what the broker would do now."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.leveret_only


@pytest.fixture
def channel(open_channel):
    return open_channel()


def bind(channel, queue, exchange, key="", arguments=None, **queue_arguments):
    channel.queue_declare(queue, arguments=queue_arguments)
    channel.queue_bind(queue, exchange, key, arguments)


def test_the_verdict_follows_the_bindings_and_its_question_is_in_the_address(
    console, vhost, channel
):
    bind(channel, "orders", "amq.topic", "order.*")
    console.visit("map", vhost=vhost)
    console.main.get_by_label("Routing key").fill("order.paid")
    console.expect_text("would reach 1 queue: orders")
    channel.queue_unbind("orders", "amq.topic", "order.*")
    for key in ("order.paid", "other"):  # This exchange would now be the one suggested.
        channel.queue_bind("orders", "amq.direct", key)
    console.expect_text("would reach no queue")
    console.page.reload()
    expect(console.main.get_by_label("Exchange")).to_have_value("amq.topic")
    console.expect_text("would reach no queue")


def test_a_publish_that_would_be_refused_has_no_path(console, api, vhost, channel):
    channel.exchange_declare("inner", "fanout", internal=True)
    bind(channel, "orders", "inner")
    bind(channel, "full", "amq.fanout", **{"x-max-length": 1, "x-overflow": "reject-publish"})
    for probe in ({"from": "inner"}, {"from": "amq.fanout", "headers": '{"CC": "orders"}'}):
        console.visit("map", vhost=vhost, **probe)
        console.expect_text("The broker would refuse this message")
        expect(console.main.locator(".lit")).to_have_count(0)
    console.main.get_by_label("Headers").fill("")
    console.expect_text("would reach 1 queue: full")
    api.publish(vhost, "full")
    console.expect_text("It would be refused by what is full: full")


def test_alternate_and_dead_letter_routes_lead_into_a_node(console, vhost, channel):
    channel.exchange_declare("rest", "fanout")
    channel.exchange_declare("events", "topic", arguments={"alternate-exchange": "rest"})
    channel.queue_declare("orders", arguments={"x-dead-letter-exchange": "rest"})
    bind(channel, "leftovers", "rest")
    console.visit("map", vhost=vhost, queue="leftovers")
    for via in ("alternate", "dead_letter"):
        expect(console.main.locator(f".edge.{via}")).to_have_count(1)
    names = console.main.locator(".node b").all_text_contents()
    assert sorted(names) == ["events", "leftovers", "orders", "rest"]


def test_a_long_label_keeps_the_part_that_differs(console, vhost, channel):
    shared = {"x-match": "all", "application": "the-shop", "format": "pdf", "type": "invoice"}
    for region in ("eu", "us"):
        bind(channel, region, "amq.headers", "", shared | {"region": region})
        key = f"company.department.service.{region}.orders.created.version.one"
        bind(channel, f"{region}-orders", "amq.topic", key)
    console.visit("map", vhost=vhost)
    labels = console.main.locator(".map text")
    expect(labels).to_have_count(4)
    shown = labels.evaluate_all("all => all.map((each) => each.firstChild.textContent)")
    assert sorted(text.strip("…") for text in shown) == ["eu", "region: eu", "region: us", "us"]
