"""An administrator moves and converts a queue from its page."""

import pytest
from playwright.sync_api import expect

from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.support.messaging import get, publish
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


def test_a_queue_is_moved_kept_back_and_converted(tmp_path, new_console):
    settings = {"size": 2, "lease": 30, "password_hashing": "sha256"}
    with Cluster(tmp_path, **settings) as cluster, cluster.nodes[0].connect() as connection:
        api, channel = Api.of(cluster.nodes[0]), connection.channel()
        channel.queue_declare("orders", durable=True)
        publish(channel, "orders", b"held", b"ready")
        held = get(channel, "orders")
        console = new_console(api)
        console.visit("queues", "/", "orders")

        console.click("Change node…")
        console.submit("Move queue")
        console.expect_text("waits for its consumers to settle 1 message, and then moves to node")
        console.click("Cancel the move…")
        console.submit("Keep it there")
        wait_until(lambda: api.get("queues/%2F/orders")["members"] == ["n1"])
        channel.basic_ack(held.tag)

        console.click("Convert to quorum…")
        console.submit("Convert queue")
        console.expect_text("n2: In sync")
        expect(console.tile("Ready")).to_have_text("1")
        expect(console.main.get_by_role("button", name="Change node…")).to_have_count(0)
        console.page.close()
