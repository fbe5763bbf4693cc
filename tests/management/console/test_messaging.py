"""Queues, their messages, exchanges and the map."""

import json

import pika
import pytest
from playwright.sync_api import expect

from tests.management.client import escaped
from tests.management.console.driver import ODD

pytestmark = pytest.mark.leveret_only


def test_the_overview_follows_the_broker_and_names_what_is_wrong(new_user, vhost, api, new_console):
    api.put(f"queues/{vhost}/orders", arguments={"x-max-length": 2})
    console = new_console(new_user("management", vhost))
    console.visit()
    console.expect_text("No queue needs attention")
    expect(console.main.locator(".chart canvas")).to_have_count(2)
    for _ in range(3):
        api.publish(vhost, "orders")
    expect(console.tile("Ready")).to_have_text("2")
    console.expect_text("The queue is full")
    expect(console.main.get_by_role("region", name="Discards")).to_contain_text("length limit1")


def test_a_queue_is_declared_filled_purged_and_deleted(console, api, vhost):
    console.page.problems.allow("status of 40[04]")
    path = f"queues/{vhost}/{escaped(ODD)}"
    console.visit("queues", vhost=vhost)
    console.click("New queue")
    for name in ("x-message-ttl", "x-message-groups", "?"):
        console.choose("Add an argument", name)
    console.fill({"Name": ODD, "x-message-ttl": "-1", "Key": "id", "Value": str(2**62 + 1)})
    console.dialog.locator(".own select").select_option("number")
    console.click("Create queue", console.dialog)
    console.expect_field_error("x-message-ttl", "It must be at least 0.")
    console.fill({"x-message-ttl": "5400000"})
    expect(console.dialog).to_contain_text("1 hr 30 min · A message expires")
    console.submit("Create queue")
    console.expect_heading(ODD)
    console.expect_text(str(2**62 + 1))
    arguments = {"x-message-ttl": 5400000, "x-message-groups": True, "id": 2**62 + 1}
    assert api.get(f"{path}?columns=durable,arguments") == {"durable": True, "arguments": arguments}

    api.publish(vhost, ODD, headers={"x-deliver-after": 3_600_000})
    console.click("Publish…")
    console.fill({"Body": "héllo"})
    console.submit("Publish message")
    assert [message["payload"] for message in api.get(f"{path}/messages")] == ["héllo"]
    console.click("Delete…")
    expect(console.dialog).to_contain_text("2 messages will be lost")
    console.submit("Cancel")
    console.click("Purge…")
    expect(console.dialog).to_contain_text("2 messages will be lost")
    console.submit("Purge queue")
    assert api.get(path)["discards"]["purged"] == 2
    console.click("Delete…")
    console.submit("Delete queue")
    console.page.go_back()
    console.expect_text("It does not exist, or it has been deleted.")


def test_a_list_is_searched_sorted_and_paged_in_its_address(console, api, vhost):
    queues = [{"name": f"q{number:03}", "durable": False} for number in range(120)]
    api.post(f"definitions/{vhost}", queues=queues)
    api.publish(vhost, "q077")
    console.page.problems.allow("status of 400")
    console.visit("queues", vhost=vhost, page=99)
    console.expect_text("1\N{EN DASH}50 of 120")
    console.click("Next page")
    expect(console.rows.first).to_contain_text("q050")
    console.click("Ready")
    expect(console.rows.first).to_contain_text("q077")
    console.main.get_by_label("Search").fill("Q07")
    expect(console.rows).to_have_count(10)
    console.page.reload()
    expect(console.rows).to_have_count(10)
    expect(console.rows.first).to_contain_text("q077")
    console.click("Needs attention")
    expect(console.rows).to_have_count(1)
    expect(console.rows).to_contain_text("No consumer")

    console.visit("map", vhost=vhost, key="q119")
    expect(console.main.locator(".node b")).to_have_text(["(default)", "q119"])

    api.put(f"queues/{vhost}/%2E%2E")
    console.visit("queues", vhost, "..")
    expect(console.tile("Ready")).to_have_text("0")


def test_bodies_are_shown_as_they_are_and_stay_in_the_queue(console, api, vhost, open_channel):
    channel, large = open_channel(), bytes(range(256)) * 300
    channel.queue_declare("q")
    document = b'{"id":9007199254740993,"price":1.10,"tags":[],"<b>":"a,\\"b"}'
    headers = {ODD: b"\xff", "x-death": [7, {"queue": "q", "time": 1 << 62, "count": {}}]}
    for body in (document, ODD.encode(), b"\xff\x00AB", large):
        channel.basic_publish("", "q", body, pika.BasicProperties(headers=headers))
    console.visit("queues", vhost, "q", "messages")
    messages = console.main.locator("details")
    expect(messages).to_have_count(4)
    for summary in messages.locator("summary").all()[1:]:
        summary.click()
    expect(messages.locator("pre")).to_have_count(4)
    pretty, text, binary, _ = messages.locator("pre").all_text_contents()
    assert pretty.splitlines() == [
        "{", '  "id": 9007199254740993,', '  "price": 1.10,', '  "tags": [],',
        '  "<b>": "a,\\"b"', "}",
    ]  # fmt: skip
    assert (text, binary.split()) == (ODD, ["00000000", "ff", "00", "41", "42", "..AB"])
    expect(messages.last).to_contain_text("The first 64 KiB of 75 KiB are shown.")
    expect(console.main.locator("img")).to_have_count(0)
    with console.page.expect_download() as download:
        console.click("Download", messages.last)
    assert download.value.path().read_bytes() == large
    assert [message["redelivered"] for message in api.take(vhost, "q")] == [False] * 4


@pytest.mark.parametrize("holder", ["dead", "leveret.parked"])
def test_dead_letters_show_their_history_and_are_sent_back(console, api, vhost, holder):
    api.put(f"queues/{vhost}/dead")
    key = "dead" if holder == "dead" else "nowhere"
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": key}
    api.put(f"queues/{vhost}/orders", arguments=arguments)
    for body in "abc":
        api.publish(vhost, "orders", body)
    api.take(vhost, "orders", ackmode="reject_requeue_false")
    console.visit("queues", vhost, holder, "messages")
    history = console.main.locator(".history li")
    expect(history).to_contain_text(["Rejected"] if key == "dead" else ["No binding", "Rejected"])
    expect(history.last.get_by_role("link", name="orders")).to_be_visible()
    console.click("Send back…")
    expect(console.dialog).to_contain_text("up to 3 messages")
    console.fill({"How many": "2"})
    console.submit("Send back")
    expect(console.main.locator("details")).to_have_count(1)
    assert [message["payload"] for message in api.take(vhost, "orders")] == ["a", "b"]
    console.click("Move…")
    console.fill({"To the queue": "orders"})
    console.submit("Move")
    console.expect_text("No message is ready")


def test_a_delayed_exchange_is_declared_bound_and_a_message_cancelled(console, api, vhost):
    api.put(f"queues/{vhost}/{escaped(ODD)}")
    console.visit("exchanges", vhost=vhost)
    console.click("New exchange")
    console.fill({"Name": "later"})
    console.choose("Type", "x-delayed-message")
    console.choose("x-delayed-type", "topic")
    console.submit("Create exchange")
    console.click("New binding")
    expect(console.dialog).to_contain_text("* stands for one word")
    console.fill({"Destination": ODD, "Binding key": ODD})
    console.submit("Bind")
    expect(console.rows).to_contain_text(ODD + ODD)

    console.click("Publish…")
    console.choose("Add a header", "x-delay")
    console.choose("Add a property", "message_id")
    console.fill({"Routing key": ODD, "x-delay": "7200000", "message_id": ODD})
    console.submit("Publish message")
    console.click("Delete…")
    expect(console.dialog).to_contain_text("1 message will be lost")
    console.submit("Cancel")
    console.follow("Delayed 1")
    expect(console.main.locator("details")).to_contain_text("Due in")
    console.click("Cancel delivery")
    console.submit("Discard message")
    console.expect_text("No message is waiting")
    assert api.get("discards")["vhosts"][vhost]["cancelled"] == 1

    console.visit("bindings", vhost=vhost)
    console.click("Unbind…")
    console.submit("Unbind")
    console.expect_text("No bindings")
    console.visit("exchanges", vhost, "later")
    console.page.problems.allow("status of 404")
    console.click("Delete…")
    console.submit("Delete exchange")
    assert "later" not in api.names(f"exchanges/{vhost}")


def test_a_routing_key_lights_up_its_path(console, vhost, open_channel):
    channel = open_channel()
    channel.exchange_declare("events", "topic")
    channel.exchange_declare("regions", "headers")
    channel.exchange_bind("regions", "events", "order.#")
    channel.exchange_bind("events", "regions", "", {"loop": True})
    channel.exchange_bind("events", "events", "self")
    for name, exchange, key, arguments in (
        (ODD, "events", "order.*", None),
        ("mail", "events", "user.*", None),
        ("europe", "regions", "", {"region": "eu"}),
    ):
        channel.queue_declare(name, arguments={"x-dead-letter-exchange": "events"})
        channel.queue_bind(name, exchange, key, arguments)
    console.visit("map", vhost=vhost)
    lit = console.main.locator(".node.lit b")
    expect(console.main.locator(".node")).to_have_count(5)
    console.main.get_by_label("Routing key").fill("order.paid")
    console.expect_text(f"This message would reach 1 queue: {ODD}")
    assert set(lit.all_text_contents()) == {"events", "regions", ODD}
    console.main.get_by_label("Headers").fill(json.dumps({"region": "eu"}))
    console.expect_text("would reach 2 queues")
    expect(console.main.locator(".edge.lit")).to_have_count(3)
    corners = [(n.bounding_box()["x"], n.bounding_box()["y"]) for n in lit.all()]
    assert len(set(corners)) == 4
    console.main.get_by_label("Routing key").fill("other")
    console.expect_text("would reach no queue")
    console.main.locator(".node", has_text="mail").click()
    console.expect_heading("mail")


def test_a_stuck_consumer_is_traced_to_its_connection_and_closed(console, api, vhost, open_channel):
    channel = open_channel(client_properties={"connection_name": "stuck-worker"})
    channel.queue_declare("jobs")
    channel.basic_qos(prefetch_count=2)
    channel.basic_consume("jobs", print)
    for _ in range(3):
        api.publish(vhost, "jobs")
    console.visit("queues", vhost, "jobs")
    console.expect_text("reached their prefetch limit with 2 messages unacknowledged")
    console.follow("See its consumers")
    expect(console.rows).to_contain_text("stuck-worker")
    (name,) = api.names(f"vhosts/{vhost}/connections")
    console.follow(f"{name} (1)")
    expect(console.tile("Unacknowledged")).to_have_text("2")
    console.follow(name)
    console.page.problems.allow("status of 404")
    console.click("Close…")
    expect(console.dialog).to_contain_text("2 unacknowledged messages are requeued")
    console.submit("Close connection")
    assert api.get(f"queues/{vhost}/jobs")["messages_ready"] == 3
