"""A dialog says what it would destroy, and destroys no more than it has said."""

import pytest
from playwright.sync_api import expect

from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


def fill(api, vhost, queue, count, **properties):
    for _ in range(count):
        api.publish(vhost, queue, **properties)


def ready(api, vhost, queue):
    return api.get(f"queues/{vhost}/{queue}")["messages_ready"]


def test_a_purge_and_a_deletion_stop_at_more_than_was_shown(console, api, vhost):
    console.page.problems.allow("status of 40[49]")
    api.put(f"queues/{vhost}/q")
    console.visit("queues", vhost, "q")
    console.click("Live", console.page)
    console.click("Purge…")
    console.expect_in_dialog("No message would be lost")
    fill(api, vhost, "q", 4)
    console.dialog.get_by_role("button", name="Purge queue").dblclick(delay=200)
    console.expect_in_dialog("nothing was done", "4 messages will be lost")
    assert ready(api, vhost, "q") == 4
    console.submit("Purge queue")
    console.expect_toast("4 messages were discarded")

    fill(api, vhost, "q", 1)
    console.click("Delete…")
    console.expect_in_dialog("1 message will be lost")
    fill(api, vhost, "q", 2)
    console.click("Delete queue", console.dialog)
    console.expect_in_dialog("3 messages will be lost")
    fill(api, vhost, "q", 2)
    console.field("Include messages that arrive meanwhile").check()
    console.submit("Delete queue")
    console.expect_toast("5 messages were discarded")


def test_what_a_down_node_holds_is_unknown(tmp_path, new_console):
    with Cluster(tmp_path, size=2) as cluster:
        api = Api.of(cluster.nodes[0])
        api.put("vhosts/shop")
        api.put("queues/shop/far", durable=True, node="n2")
        fill(api, "shop", "far", 2, delivery_mode=2)
        cluster.nodes[1].kill()
        wait_until(lambda: api.get("queues/shop/far")["state"] == "down")
        console = new_console(api)
        console.visit("vhosts", "shop")
        console.click("Delete…")
        console.expect_in_dialog("For 1 of these", "is unknown", "The queue “far”: unknown")
        expect(console.dialog).not_to_contain_text("No message")
        console.page.problems.allow("status of (404|503)")
        console.visit("queues", "shop", "far")
        console.click("Delete…")
        console.expect_in_dialog("The queue “far”: unknown")
        console.click("Delete queue", console.dialog)
        console.expect_in_dialog("The node “n2” is down")
        console.page.close()


def test_what_goes_with_an_exchange_a_binding_or_a_queue_is_named(console, api, vhost):
    api.put(f"exchanges/{vhost}/dlx", type="fanout")
    api.put(f"exchanges/{vhost}/feeder", type="fanout", auto_delete=True)
    api.put(f"exchanges/{vhost}/main", type="topic", arguments={"alternate-exchange": "dlx"})
    api.put(f"queues/{vhost}/dead")
    api.put(f"queues/{vhost}/orders", arguments={"x-dead-letter-exchange": "dlx"})
    api.post(f"bindings/{vhost}/e/feeder/e/dlx")
    api.post(f"bindings/{vhost}/e/dlx/q/dead")
    routes = ("alternate exchange of “main”", "dead letters of “orders”")

    console.visit("queues", vhost, "dead")
    console.click("Delete…")
    console.expect_in_dialog("also removes 1 binding", *routes)
    console.visit("exchanges", vhost, "dlx")
    console.click("Delete…")
    console.expect_in_dialog("1 exchange and 2 bindings", "The exchange “feeder”", *routes)
    console.visit("exchanges", vhost, "feeder")
    console.click("Unbind…")
    console.expect_in_dialog("also removes 1 exchange", "The exchange “feeder”")


def test_a_binding_is_told_by_its_arguments_and_removed_whatever_its_key(console, api, vhost):
    api.put(f"queues/{vhost}/q")
    api.post(f"bindings/{vhost}/e/amq.headers/q/q", arguments={"region": "eu"})
    for key in (".", "..", "", "~"):
        api.post(f"bindings/{vhost}/e/amq.topic/q/q", routing_key=key)
    console.visit("exchanges", vhost, "amq.headers")
    console.click("Unbind…")
    console.expect_in_dialog("region: eu")
    console.visit("exchanges", vhost, "amq.topic")
    for left in (4, 3, 2, 1):
        expect(console.rows).to_have_count(left)
        console.click("Unbind…", console.rows.first)
        console.submit("Unbind")
    assert api.get(f"bindings/{vhost}/e/amq.topic/q/q") == []


def test_every_delayed_message_with_the_id_is_counted(console, api, vhost):
    api.put(f"queues/{vhost}/q")
    fill(api, vhost, "q", 3, message_id=".", headers={"x-deliver-after": 3_600_000})
    console.visit("queues", vhost, "q", "delayed")
    console.click("Cancel delivery", console.main.locator("details").first)
    console.expect_in_dialog("3 messages will be lost")
    console.submit("Discard message")
    console.expect_toast("3 messages were discarded")


def test_a_policy_that_would_take_over_is_counted(console, api, vhost):
    api.put(f"queues/{vhost}/q")
    for name, priority, length in (("wide", 2, 100), ("strict", 1, 2)):
        definition = {"max-length": length}
        api.put(f"policies/{vhost}/{name}", pattern="q", priority=priority, definition=definition)
    fill(api, vhost, "q", 7)
    console.visit("policies", vhost=vhost, search="wide")
    console.click("Delete…")
    console.expect_in_dialog("5 messages will be lost", "“strict” takes over")
    console.submit("Delete policy")
    assert ready(api, vhost, "q") == 2


def test_closing_a_connection_counts_its_exclusive_queues(console, api, vhost, open_channel):
    channel = open_channel()
    channel.queue_declare("mine", exclusive=True)
    channel.basic_publish("", "mine", b"")
    console.visit("connections", *api.names(f"vhosts/{vhost}/connections"))
    console.click("Close…")
    console.expect_in_dialog("1 message will be lost", "The queue “mine”")


def test_a_long_form_keeps_its_losses_in_view(api, vhost, new_console):
    api.put(f"queues/{vhost}/q")
    fill(api, vhost, "q", 3)
    api.put(f"policies/{vhost}/p", pattern="q", definition={"max-length": 9, "park": False})
    console = new_console(viewport={"width": 360, "height": 560})
    console.visit("policies", vhost=vhost)
    console.click("Edit…")
    console.fill({"max-length": "1", "Pattern": "^q"})
    expect(console.dialog.get_by_text("2 messages will be lost")).to_be_in_viewport(ratio=1)


def test_a_move_promises_no_more_than_its_destination_keeps(console, api, vhost):
    for name, durable in (("from", True), ("lasting", True), ("fleeting", False)):
        api.put(f"queues/{vhost}/{name}", durable=durable)
    fill(api, vhost, "from", 1, delivery_mode=2)
    console.visit("queues", vhost, "from")
    console.click("Move…")
    console.fill({"To the queue": "lasting"})
    console.expect_in_dialog("None is lost, even in a crash")
    console.fill({"To the queue": "fleeting"})
    console.expect_in_dialog("“fleeting” is not durable")
    expect(console.dialog).not_to_contain_text("None is lost")
